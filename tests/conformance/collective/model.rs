//! The built-in collectives against a serial model, in place and from a source.

use std::ops::Range;

use matchwire::{Op, Reduce, Reduction};

use crate::harness::*;

on_every_provider! {
    short_ones_equal_the_model_at_every_root: Job::of(5).seeds(4),
    long_ones_equal_the_model: Job::of(3).seeds(2),
    a_barrier_waits_for_each_rank: Job::of(4),
    sums_of_floats_have_the_same_bits_everywhere: Job::of(3),
}

/// What a buffer holds where nothing has been received.
const BLANK: u64 = 0xb1a2c;

fn values(rank: usize, places: Range<usize>) -> Vec<u64> {
    let value = |at| ((rank as u64) << 32 | at as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    places.map(|at| value(at + 1).rotate_left(29) | 1 << 32).collect()
}

/// Composes two maps `x * high + low`, which is associative and not commutative.
fn compose(first: u64, second: u64) -> u64 {
    let [(a, b), (c, d)] = [first, second].map(|map| ((map >> 32) as u32, map as u32));
    u64::from(a.wrapping_mul(c)) << 32 | u64::from(b.wrapping_mul(c).wrapping_add(d))
}

type Serial = fn(u64, u64) -> u64;

fn reductions() -> [(Reduction<u64>, Serial); 3] {
    [
        (Reduce::Sum.into(), u64::wrapping_add),
        (Reduction::commutative(u64::wrapping_mul), u64::wrapping_mul),
        (Reduction::ordered(compose), compose),
    ]
}

fn fold(ranks: usize, places: Range<usize>, serial: Serial) -> Vec<u64> {
    let combine = |a: Vec<_>, b| a.into_iter().zip(b).map(|(a, b)| serial(a, b)).collect();
    (0..ranks).map(|rank| values(rank, places.clone())).reduce(combine).unwrap()
}

/// Runs a collective on `$buffer`, with counts if there are any, and compares what it leaves there.
macro_rules! check {
    ($r:ident, $name:ident($($before:expr),*; $buffer:expr $(, $after:expr)?) $(.from($source:expr))?, $counts:expr, $expected:expr) => {{
        let (mut buffer, counts): (Vec<u64>, Option<&[usize]>) = ($buffer, $counts);
        let op = Op::$name(&$r.world, $($before,)* &mut buffer $(, $after)?);
        let op = counts.into_iter().fold(op, Op::counts);
        let what = format!("{} of {}, at {:?}", stringify!($name $(from $source)?), $r.rank, ($($before,)* counts));
        $r.ep.run(op $(.source(&$source))?).0.expect(&what);
        assert!(buffer == $expected, "{what}");
    }};
}

fn whole_vectors(r: &mut Rank, len: usize, roots: Range<usize>) {
    let (rank, size) = (r.rank, r.world.size());
    let (own, blank) = (values(rank, 0..len), vec![BLANK; len]);
    for root in roots {
        check!(r, broadcast(root; own.clone()), None, values(root, 0..len));
        check!(r, broadcast(root; blank.clone()).from(own), None, values(root, 0..len));
        for (reduction, serial) in reductions() {
            let sum = (rank == root).then(|| fold(size, 0..len, serial));
            let [kept, unused] = [&own, &blank].map(|other| sum.as_ref().unwrap_or(other));
            check!(r, reduce(root; own.clone(), &reduction), None, *kept);
            check!(r, reduce(root; blank.clone(), &reduction).from(own), None, *unused);
        }
    }
    for (reduction, serial) in reductions() {
        let [sum, so_far] = [size, rank + 1].map(|ranks| fold(ranks, 0..len, serial));
        check!(r, allreduce(; own.clone(), &reduction), None, sum);
        check!(r, allreduce(; blank.clone(), &reduction).from(own), None, sum);
        check!(r, scan(; own.clone(), &reduction), None, so_far);
        check!(r, scan(; blank.clone(), &reduction).from(own), None, so_far);
    }
}

/// With counts unless all the blocks are equal.
fn blocks(r: &mut Rank, lens: &[usize], roots: Range<usize>) {
    let (rank, size, total) = (r.rank, r.world.size(), lens.iter().sum());
    let counts = lens.iter().any(|&len| len != lens[0]).then_some(lens);
    let block = |rank| lens[..rank].iter().sum()..lens[..=rank].iter().sum();
    let all: Vec<_> = (0..size).flat_map(|rank| values(rank, block(rank))).collect();
    let (own, whole) = (values(rank, block(rank)), values(rank, 0..total));
    let (blank, blank_block) = (vec![BLANK; total], vec![BLANK; own.len()]);
    let with_block = |mut all: Vec<u64>, values: &[u64]| {
        all[block(rank)].copy_from_slice(values);
        all
    };
    for root in roots {
        let share = values(root, block(rank));
        if rank == root {
            check!(r, gather(root; with_block(blank.clone(), &own)), counts, all);
            check!(r, gather(root; blank.clone()).from(own), counts, all);
            check!(r, scatter(root; whole.clone()), counts, whole);
            check!(r, scatter(root; blank_block.clone()).from(whole), counts, share);
        } else {
            check!(r, gather(root; own.clone()), counts, own);
            check!(r, gather(root; vec![]).from(own), counts, [0u64; 0]);
            check!(r, scatter(root; blank_block.clone()), counts, share);
            check!(r, scatter(root; blank_block.clone()).from([]), counts, share);
        }
    }
    check!(r, allgather(; with_block(blank.clone(), &own)), counts, all);
    check!(r, allgather(; blank.clone()).from(own), counts, all);
    for (reduction, serial) in reductions() {
        let sum = fold(size, block(rank), serial);
        check!(r, reduce_scatter(; whole.clone(), &reduction), counts, with_block(whole.clone(), &sum));
        check!(r, reduce_scatter(; blank_block.clone(), &reduction).from(whole), counts, sum);
    }
}

fn alltoalls(r: &mut Rank, len: usize) {
    let (rank, size) = (r.rank, r.world.size());
    // The counts and the data of what this rank sends, and of what it receives.
    let sides = |count: &dyn Fn(usize, usize) -> usize| {
        [true, false].map(|sends| {
            let pairs = (0..size).map(|other| if sends { (rank, other) } else { (other, rank) });
            let blocks = pairs.map(|(from, to)| values(from * size + to, 0..count(from, to)));
            let blocks: Vec<_> = blocks.collect();
            (blocks.iter().map(Vec::len).collect::<Vec<_>>(), blocks.concat())
        })
    };
    let [(_, sent), (_, received)] = sides(&|_, _| len);
    check!(r, alltoall(; sent.clone()), None, received);
    check!(r, alltoall(; vec![BLANK; sent.len()]).from(sent), None, received);
    let [(counts, sent), (_, received)] = sides(&|from, to| (from + to) % 3 * len);
    check!(r, alltoall(; sent), Some(&counts), received);
    let [(source_counts, sent), (counts, received)] = sides(&|from, to| (2 * from + to) % 4 * len);
    let op = Op::alltoall(&r.world, vec![BLANK; received.len()]).source(&sent);
    let (outcome, found) = r.ep.run(op.counts(&counts).source_counts(&source_counts));
    assert!(outcome.is_ok() && found == received, "{outcome:?}");
}

pub fn short_ones_equal_the_model_at_every_root(mut r: Rank) {
    let size = r.world.size();
    let (every, last) = (0..size, size - 1..size);
    whole_vectors(&mut r, 2 * size + 3, every.clone());
    blocks(&mut r, &Vec::from_iter((0..size).map(|rank| (rank * 5 + 2) % 4)), every.clone());
    blocks(&mut r, &vec![2; size], every);
    whole_vectors(&mut r, 0, last.clone());
    whole_vectors(&mut r, 1, last.clone());
    blocks(&mut r, &vec![0; size], last);
    [0, 3].into_iter().for_each(|len| alltoalls(&mut r, len));
}

/// Long enough to be announced, and to go in several slices.
pub fn long_ones_equal_the_model(mut r: Rank) {
    let size = r.world.size();
    whole_vectors(&mut r, 140_001, 1..2);
    blocks(&mut r, &Vec::from_iter((0..size).map(|rank| rank * 7001 % 9000)), 1..2);
    blocks(&mut r, &vec![3000; size], 0..1);
    alltoalls(&mut r, 2500);
}

pub fn a_barrier_waits_for_each_rank(mut r: Rank) {
    r.ep.barrier(&r.world).unwrap();
    for late in 0..r.world.size() {
        if r.rank == late {
            (0..3).for_each(|_| r.nap());
            r.stage.raise(&format!("in-{late}"));
        }
        r.ep.barrier(&r.world).unwrap();
        assert!(r.stage.is_raised(&format!("in-{late}")));
    }
}

/// Floats of such different sizes that every order of adding them rounds differently, and some NaNs.
pub fn sum_of_floats(r: &mut Rank, len: usize) -> Vec<u64> {
    let float = |(at, bits): (usize, u64)| match at % 50 {
        49 => f64::from_bits(f64::NAN.to_bits() | bits >> 20),
        _ => (bits >> 11) as f64 * 0.9f64.powi(bits as i32 % 64),
    };
    let mut sum: Vec<_> = values(r.rank, 0..len).into_iter().enumerate().map(float).collect();
    r.ep.allreduce(&r.world, &mut sum, Reduce::Sum).unwrap();
    sum.into_iter().map(f64::to_bits).collect()
}

pub fn sums_of_floats_have_the_same_bits_everywhere(mut r: Rank) {
    for len in [100, 5000] {
        let ours = sum_of_floats(&mut r, len);
        let mut first = ours.clone();
        r.ep.broadcast(&r.world, 0, &mut first).unwrap();
        assert!(ours == first);
    }
}
