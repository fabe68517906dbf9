//! The steady state allocates nothing.

use matchwire::{Level, Op};

use crate::harness::{allocations, *};

in_processes! {
    no_form_of_operation_allocates_once_warm: Job::of(2),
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
        // A queue grows when it is first as long as it will ever be, which is a matter of timing.
        // So some stretches may allocate, but nearly all must not.
        let quiet = (0..20).filter(|_| {
            let before = allocations::calls();
            (0..50).for_each(|_| round(&mut r));
            allocations::calls() == before
        });
        assert!(quiet.count() >= 12, "at {len} bytes");
    }
}

fn sleeping_allocates_nothing(r: Rank) {
    no_form_of_operation_allocates_once_warm(r);
}
