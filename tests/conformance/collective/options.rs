//! Layouts, displacements, counts at the root, owned sources, exclusive scans, averages and 16-bit floats.

use half::{bf16, f16};
use matchwire::{Complex32, ErrorKind, Layout, Op, Reduce, Reduction};

use crate::harness::*;

on_every_provider! {
    half_floats_are_summed_in_f32_and_rounded_once: Job::of(5),
    an_average_divides_each_ranks_result: Job::of(4),
    an_exclusive_scan_keeps_its_order_and_leaves_rank_0_alone: Job::of(5),
    only_the_root_need_know_counts_and_displacements: Job::of(4),
    blocks_are_where_their_displacements_say: Job::of(3),
    ranks_have_layouts_of_their_own: Job::of(3),
    an_owned_source_is_posted_and_prepared_with_every_option: Job::of(3),
    a_wrong_count_at_the_root_is_a_mismatch: Job::of(2),
}

in_processes! {
    options_that_do_not_suit_are_refused_and_harm_nothing: Job::of(2),
}

fn half_floats_are_summed_in_f32_and_rounded_once(mut r: Rank) {
    for len in [3, 50_000] {
        // Any partial sum with the large value would round the small ones away.
        let mut values = vec![bf16::from_f32(if r.rank == 2 { 256.0 } else { 0.5 }); len];
        r.ep.allreduce(&r.world, &mut values, Reduce::Sum).unwrap();
        assert!(values.iter().all(|value| value.to_f32() == 258.0));
        // The sum is beyond the range of `f16`.
        let mut values = vec![f16::from_f32(60_000.0); len];
        r.ep.allreduce(&r.world, &mut values, Reduce::Average).unwrap();
        assert!(values.iter().all(|value| value.to_f32() == 60_000.0));
    }
    let counts = [1, 0, 2, 1, 1];
    let mut own = vec![f16::ZERO; counts[r.rank]];
    let source = [0.0, 1.0, 2.0, 3.0, 4.0].map(f16::from_f32);
    r.ep.run(Op::reduce_scatter(&r.world, &mut own, Reduce::Sum).source(&source).counts(&counts))
        .0
        .unwrap();
    let first: usize = counts[..r.rank].iter().sum();
    assert!((first..).zip(own).all(|(at, value)| value.to_f32() == 5.0 * at as f32));
}

fn an_average_divides_each_ranks_result(mut r: Rank) {
    let mine = r.rank as f64;
    let mut values = [mine; 4];
    r.ep.reduce_scatter(&r.world, &mut values, Reduce::Average).unwrap();
    assert_eq!(values, std::array::from_fn(|at| if at == r.rank { 1.5 } else { mine }));
    let mut value = [Complex32 { re: mine as f32, im: 2.0 }];
    r.ep.reduce(&r.world, 1, &mut value, Reduce::Average).unwrap();
    assert_eq!(value, [Complex32 { re: if r.rank == 1 { 1.5 } else { mine as f32 }, im: 2.0 }]);
    let reduction = if r.rank == 0 { Reduce::Average } else { Reduce::Sum };
    assert_eq!(kind_of(r.ep.allreduce(&r.world, &mut values, reduction)), ErrorKind::Mismatch);
}

fn an_exclusive_scan_keeps_its_order_and_leaves_rank_0_alone(mut r: Rank) {
    let append = Reduction::ordered(|[a, width]: [u64; 2], [b, more]: [u64; 2]| {
        [a * more + b, width * more]
    });
    let mut digits = vec![[r.rank as u64 + 1, 10]; 3000];
    r.ep.exclusive_scan(&r.world, &mut digits, append).unwrap();
    assert!(digits.iter().all(|&[number, _]| number == [1, 1, 12, 123, 1234][r.rank]));
    let mut offset = [f16::MAX];
    r.ep.run(Op::exclusive_scan(&r.world, &mut offset, Reduce::Sum).source(&[f16::ONE])).0.unwrap();
    assert_eq!(offset, [if r.rank == 0 { f16::MAX } else { f16::from_f32(r.rank as f32) }]);
}

fn only_the_root_need_know_counts_and_displacements(mut r: Rank) {
    let is_root = r.rank == 2;
    let (counts, starts) =
        if is_root { (&[1, 0, 2, 3][..], &[7, 0, 4, 0][..]) } else { (&[][..], &[][..]) };
    let own = vec![r.rank as u16 + 1; [1, 0, 2, 3][r.rank]];
    let mut all = vec![9; if is_root { 8 } else { 0 }];
    r.ep.run(
        Op::gather(&r.world, 2, &mut all).source(&own).root_counts(counts).displacements(starts),
    )
    .0
    .unwrap();
    assert!(!is_root || all == [4, 4, 4, 9, 3, 3, 9, 1]);
    let mut back = vec![0; own.len()];
    r.ep.run(
        Op::scatter(&r.world, 2, &mut back)
            .source(&all)
            .root_counts(counts)
            .source_displacements(starts),
    )
    .0
    .unwrap();
    assert_eq!(back, own);
}

fn blocks_are_where_their_displacements_say(mut r: Rank) {
    let mut all = [0u32; 7];
    r.ep.run(
        Op::allgather(&r.world, &mut all)
            .source(&[r.rank as u32 + 1; 2])
            .counts(&[2; 3])
            .displacements(&[5, 2, 0]),
    )
    .0
    .unwrap();
    assert_eq!(all, [3, 3, 2, 2, 0, 1, 1]);

    // Each rank sends rank n the first n + 1 elements of one source.
    let source = [0, 1, 2].map(|at| 10 * r.rank as u32 + at);
    let mut sink = [99; 12];
    let op = Op::alltoall(&r.world, &mut sink)
        .source(&source)
        .counts(&[r.rank + 1; 3])
        .displacements(&[8, 4, 0]);
    r.ep.run(op.source_counts(&[1, 2, 3]).source_displacements(&[0; 3])).0.unwrap();
    assert_eq!(
        sink,
        std::array::from_fn(|at| if at % 4 <= r.rank {
            (20 - at / 4 * 10 + at % 4) as u32
        } else {
            99
        })
    );
}

fn ranks_have_layouts_of_their_own(mut r: Rank) {
    const COUNT: usize = 10_000;
    let stride = r.rank + 1;
    let layout = Layout::strided::<u32>(1, 1, &[(COUNT, stride)]).unwrap();
    let is_selected = |at: usize| at > 0 && (at - 1).is_multiple_of(stride);
    let mut values = Vec::from_iter(
        (0..1 + COUNT * stride)
            .map(|at| if is_selected(at) { ((at - 1) / stride) as u32 } else { 7 }),
    );
    let before = values.clone();
    r.ep.run(Op::allreduce(&r.world, &mut values, Reduce::Sum).layout(&layout)).0.unwrap();
    assert!(
        (0..values.len()).all(|at| values[at] == if is_selected(at) { 3 * before[at] } else { 7 })
    );
    let mut packed = vec![0; COUNT];
    r.ep.run(Op::broadcast(&r.world, 2, &mut packed).source(&before).source_layout(&layout))
        .0
        .unwrap();
    assert!(packed.into_iter().eq(0..COUNT as u32));
}

fn an_owned_source_is_posted_and_prepared_with_every_option(mut r: Rank) {
    let op = Op::allgather(&r.world, vec![0u8; 5])
        .source_buffer([0u8, 0])
        .source_layout(&Layout::contiguous::<u8>(1..2).unwrap());
    let mut prepared = r.ep.prepare(op.counts(&[1; 3]).displacements(&[4, 2, 0])).unwrap();
    for round in 1..4 {
        prepared.buffer_mut().unwrap().1[1] = round + r.rank as u8;
        r.ep.start(&mut prepared).unwrap();
        r.ep.finish(&mut prepared).unwrap();
        assert_eq!(prepared.buffer().unwrap().0, [round + 2, 0, round + 1, 0, round]);
    }
    let id = r
        .ep
        .post(Op::allreduce(&r.world, vec![0u64; LONG], Reduce::Sum).source_buffer(vec![2; LONG]))
        .unwrap();
    let mut done = r.ep.wait(id).unwrap();
    assert!(done.take::<(Vec<u64>, Vec<u8>)>().is_none());
    assert!(done.take() == Some((vec![6u64; LONG], vec![2u64; LONG])));

    let op = Op::allreduce(&r.world, vec![0u64], Reduce::Sum).source_buffer(&[1u64]);
    let id = r.ep.post(op).unwrap();
    assert_eq!(r.ep.wait(id).unwrap().take_vec(), Some(vec![3u64]));
}

fn a_wrong_count_at_the_root_is_a_mismatch(mut r: Rank) {
    let mut all = vec![0u8; if r.rank == 0 { 3 } else { 0 }];
    let outcome = r.ep.run(Op::gather(&r.world, 0, &mut all).source(&[1]).root_counts(&[1, 2])).0;
    assert!(r.rank == 1 || kind_of(outcome) == ErrorKind::Mismatch);
}

fn options_that_do_not_suit_are_refused_and_harm_nothing(mut r: Rank) {
    let world = &r.world;
    let gather = || Op::allgather(world, vec![0u32; 4]);
    let bytes = |range| Layout::contiguous::<u8>(range).unwrap();
    let refused = [
        gather().displacements(&[0, 2]),
        gather().counts(&[2, 2]).displacements(&[0]),
        gather().counts(&[2, 2]).displacements(&[0, 1]),
        gather().counts(&[2, 2]).displacements(&[0, usize::MAX]),
        gather().root_counts(&[2, 2]),
        gather().layout(&bytes(0..7)),
        gather().source_layout(&bytes(0..8)),
        Op::allreduce(world, vec![1], Reduce::Average),
        Op::allreduce(world, vec![1, 2], Reduce::Sum).displacements(&[0, 1]),
    ];
    for (place, op) in refused.into_iter().enumerate() {
        assert_eq!(kind_of(r.ep.run(op).0), ErrorKind::InvalidInput, "{place}");
    }
    assert_eq!(kind_of(r.ep.run(gather().layout(&bytes(8..24))).0), ErrorKind::OutOfRange);
    assert_eq!(kind_of(r.ep.scan(world, &mut [1f32], Reduce::Average)), ErrorKind::InvalidInput);
    r.ep.barrier(world).unwrap();
}
