//! Reductions in which every rank plays the same part.
//!
//! An allreduce gives the same bits everywhere: each element is either combined by one rank alone, or
//! by several with the lower ranks' values on the left.

use super::exchanges;
use crate::collective::plan::{Blocks, Draft, Stretch};

/// Runs `body` on a power of two of ranks, of which the first few stand for their right neighbours too.
/// It is given this rank's number among those, their count, their ranks, where its values are, and
/// scratch memory.
fn on_power_of_two(
    d: &mut Draft<'_>,
    input: Stretch,
    sum: Stretch,
    body: impl FnOnce(&mut Draft<'_>, usize, usize, &dyn Fn(usize) -> usize, [Stretch; 2]),
) {
    let (count, me) = (1 << d.size.ilog2(), d.me);
    let pairs = d.size - count;
    if me < 2 * pairs && me % 2 == 1 {
        d.send(me - 1, input);
        d.wait();
        d.receive(me - 1, sum);
        return d.wait();
    }
    let (mut ours, theirs) = (input, d.scratch(sum.len));
    if me < 2 * pairs {
        d.copy(std::mem::replace(&mut ours, sum), sum);
        d.receive(me + 1, theirs);
        d.wait();
        d.merge(sum, theirs, false);
    }
    body(d, me - (me / 2).min(pairs), count, &|number| number + number.min(pairs), [ours, theirs]);
    if me < 2 * pairs {
        d.send(me + 1, sum);
        d.wait();
    }
}

pub(super) fn recursive_doubling(d: &mut Draft<'_>, input: Stretch, sum: Stretch) {
    on_power_of_two(d, input, sum, |d, number, count, rank_of, [mut ours, spare]| {
        for partner in (0..count.ilog2()).map(|bit| rank_of(number ^ 1 << bit)) {
            d.send(partner, ours);
            // The left side takes the result, so the source cannot be that.
            if partner > d.me && ours != spare {
                d.copy(std::mem::replace(&mut ours, sum), sum);
            }
            let theirs = if ours == sum { spare } else { sum };
            d.receive(partner, theirs);
            d.wait();
            let (left, right) = if partner < d.me { (theirs, ours) } else { (ours, theirs) };
            d.merge(left, right, false);
            ours = left;
        }
        d.copy(ours, sum);
    });
}

/// A reduce-scatter by halving the data, and an allgather back along the same pairs.
pub(super) fn halve_and_double(d: &mut Draft<'_>, unit: usize, input: Stretch, sum: Stretch) {
    on_power_of_two(d, input, sum, |d, number, count, rank_of, [ours, spare]| {
        d.copy(ours, sum);
        let (mut kept, mut halvings) = (sum, Vec::new());
        for partner in (0..count.ilog2()).map(|bit| rank_of(number ^ 1 << bit)) {
            let middle = kept.len / unit / 2 * unit;
            let (low, high, given);
            (low, high) = (kept.part(0..middle), kept.part(middle..kept.len));
            (kept, given) = if d.me < partner { (low, high) } else { (high, low) };
            d.exchange((partner, given), (partner, spare.part(0..kept.len)));
            d.merge(kept, spare.part(0..kept.len), partner < d.me && !d.commutes);
            halvings.push((partner, kept, given));
        }
        halvings
            .into_iter()
            .rev()
            .for_each(|(partner, kept, given)| d.exchange((partner, kept), (partner, given)));
    });
}

pub(super) fn ring(d: &mut Draft<'_>, blocks: Blocks<'_>, input: Stretch, sum: Stretch) {
    let spare = d.scratch(blocks.one(0).len());
    d.copy(input, sum);
    for round in 1..d.size {
        let [outgoing, ours] = [round, round + 1].map(|back| sum.part(blocks.one(d.before(back))));
        d.exchange((d.after(1), outgoing), (d.before(1), spare.part(0..ours.len)));
        d.merge(ours, spare.part(0..ours.len), false);
    }
    exchanges::allgather_by_ring(d, blocks, sum);
}

/// Each rank sends every other its block, one distance after another.
pub(super) fn reduce_scatter(d: &mut Draft<'_>, blocks: Blocks<'_>, input: Stretch, own: Stretch) {
    let theirs = d.scratch(own.len);
    d.copy(input.part(blocks.one(d.me)), own);
    for distance in 1..d.size {
        d.exchange(
            (d.after(distance), input.part(blocks.one(d.after(distance)))),
            (d.before(distance), theirs),
        );
        d.merge(own, theirs, false);
    }
}

/// Each rank lays its values out in shared memory, combines its own block straight from the others', and
/// lays the result out in turn. That goes a slice at a time, so that it stays in the caches.
pub(super) fn direct(d: &mut Draft<'_>, unit: usize, input: Stretch, sum: Stretch) {
    const BLOCK: usize = 128 << 10;
    const LEAST_SLICE: usize = 512 << 10;
    let slice = (BLOCK.max(LEAST_SLICE / d.size) / unit).max(1) * unit * d.size;
    let (staging, spare) = (d.scratch(sum.len.min(slice)), d.scratch(sum.len.min(slice / d.size)));
    d.plan.shares_scratch = true;
    for start in (0..sum.len.max(1)).step_by(slice) {
        let (bytes, size) = (start..sum.len.min(start + slice), d.size);
        let (input, sum) = (input.part(bytes.clone()), sum.part(bytes));
        let of = |all: Stretch, rank| {
            all.part(Blocks::Even { len: sum.len, unit, ranks: size }.one(rank))
        };
        for rank in (1..size).map(|distance| (d.me + distance) % size).collect::<Vec<_>>() {
            d.copy(of(input, rank), of(staging, rank));
            d.send(rank, of(staging, rank));
        }
        let (own, result) = (of(sum, d.me), of(staging, d.me));
        d.copy(of(input, d.me), own);
        (1..size).for_each(|distance| d.absorb(d.before(distance), spare, own));
        d.copy(own, result);
        (1..size).for_each(|distance| d.send(d.after(distance), result));
        (1..size).for_each(|distance| d.receive(d.before(distance), of(sum, d.before(distance))));
        d.wait();
    }
}

/// Along a chain, or by doubling the distance that each rank's value reaches back.
pub(super) fn scan(d: &mut Draft<'_>, is_chain: bool, input: Stretch, sum: Stretch) {
    let theirs = d.scratch(sum.len);
    d.copy(input, sum);
    let pass_on = |d: &mut Draft<'_>, distance| {
        (d.me + distance < d.size).then(|| d.send(d.me + distance, sum))
    };
    for distance in d.doublings().take(if is_chain { 1 } else { usize::MAX }) {
        (!is_chain).then(|| pass_on(d, distance));
        if let Some(lower) = d.me.checked_sub(distance) {
            d.receive(lower, theirs);
            d.wait();
            d.merge(sum, theirs, !d.commutes);
        }
        is_chain.then(|| pass_on(d, distance));
        d.wait();
    }
}
