//! The steady state allocates nothing.

use matchwire::{CountUnit, Flush, Layout, Level, Op, Reduce, Reduction, Sharing};

use crate::harness::{allocations, *};

in_processes! {
    no_form_of_operation_allocates_once_warm: Job::of(2),
    one_sided_operations_allocate_nothing_on_either_path: Job::of(2).set_on(1, "one_sided", "emulated"),
    collectives_allocate_nothing: Job::of(3),
    sleeping_allocates_nothing: Job::of(2).set("wait", "sleep"),
}

fn no_form_of_operation_allocates_once_warm(mut r: Rank) {
    let (other, from) = (r.other, r.from(1));
    for len in [8, 5000, LONG] {
        let (source, mut sink, mut owned) = (pattern(len, 1), vec![0u8; len], vec![0u8; len]);
        let (registered, mut registered_sink) = (r.registered(&source), r.ep.alloc(len).unwrap());
        let mut prepared =
            r.ep.prepare(Op::send(other, 1, source.clone()).until(Level::Matched)).unwrap();
        let mut round = |r: &mut Rank| {
            for turn in 0..2 {
                match turn == r.rank {
                    true => r.ep.send(other, 1, &source).unwrap(),
                    false => _ = r.ep.recv(from, &mut sink).unwrap(),
                }
            }
            r.ep.send_recv(Op::send(other, 1, &registered), Op::recv(from, &mut registered_sink))
                .unwrap();
            r.ep.start(&mut prepared).unwrap();
            r.ep.probe(from).unwrap();
            let id = r.ep.post(Op::recv(from, std::mem::take(&mut owned))).unwrap();
            owned = r.ep.wait(id).unwrap().take_vec().unwrap();
            r.ep.finish(&mut prepared).unwrap();
        };
        assert_steady(|| round(&mut r));
    }
}

/// A queue grows when it is first as long as it will ever be, which is a matter of timing. So some
/// stretches may allocate, but most must not.
#[track_caller]
fn assert_steady(mut round: impl FnMut()) {
    let quiet = (0..20).filter(|_| {
        let before = allocations::calls();
        (0..50).for_each(|_| round());
        allocations::calls() == before
    });
    assert!(quiet.count() >= 12);
}

fn one_sided_operations_allocate_nothing_on_either_path(mut r: Rank) {
    let (segment, remote) = r.neighbours(2 * LONG, Sharing::new());
    let (mut values, layout) =
        (vec![1u32; LONG / 4], Layout::strided::<u32>(0, 5, &[(LONG / 20, 10)]).unwrap());
    let (counter, range) =
        (r.ep.alloc_counter(CountUnit::Operations), segment.range(..LONG).unwrap());
    assert_steady(|| {
        r.ep.post_to(counter, Op::put(remote.at(0), range.clone()).after(counter, 1).notify(2, 0))
            .unwrap();
        r.ep.run(
            Op::get_accumulate(remote.at(0).layout(&layout), &mut values, Reduce::<u32>::Max)
                .report_to(counter),
        )
        .0
        .unwrap();
        r.ep.get(remote.at(0), &mut values).unwrap();
        r.ep.fetch_add(remote.at(0), 1u64).unwrap();
        r.ep.recv(r.from(2), &mut [0u8; 0]).unwrap();
        r.ep.flush(Flush::All).unwrap();
        r.ep.reset_counter(counter).unwrap();
    });
    r.barrier();
}

fn collectives_allocate_nothing(mut r: Rank) {
    let greatest = Reduction::commutative(u64::max);
    for len in [3, 3 * LONG / 10] {
        let (source, mut sink, mut owned) = (vec![1u64; len], vec![0; len], vec![0u64; len]);
        assert_steady(|| {
            r.ep.barrier(&r.world).unwrap();
            r.ep.allreduce(&r.world, &mut sink, &greatest).unwrap();
            r.ep.run(Op::alltoall(&r.world, &mut sink).source(&source)).0.unwrap();
            let id = r.ep.post(Op::broadcast(&r.world, 1, std::mem::take(&mut owned))).unwrap();
            owned = r.ep.wait(id).unwrap().take_vec().unwrap();
        });
    }
}

fn sleeping_allocates_nothing(r: Rank) {
    no_form_of_operation_allocates_once_warm(r);
}
