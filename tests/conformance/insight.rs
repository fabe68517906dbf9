//! Counters and stall reports.

use matchwire::{
    Channel, Match, Op, Sharing,
    insight::{Protocol, Traffic},
};

use crate::harness::*;

on_every_provider! {
    both_ends_count_each_protocol: Job::of(2).seeds(8),
}

on! { [shm, simulated]
    a_report_sets_what_is_awaited_beside_what_has_come: Job::of(2).seeds(2),
    a_flood_counts_its_depth_and_its_stalls: Job::of(2).set("unexpected_budget", "20k").seeds(2),
}

fn with_other(r: &mut Rank) -> Traffic {
    r.ep.statistics().peers().find(|(peer, _)| *peer == r.other).unwrap().1.clone()
}

fn both_ends_count_each_protocol(mut r: Rank) {
    use Protocol::*;
    let (_segment, remote) = r.neighbours(LONG, Sharing::new());
    let (registered, before) = (r.registered(&pattern(LONG, 1)), with_other(&mut r));
    r.stage.raise(&format!("counted-{}", r.rank));
    r.stage.await_flag(&format!("counted-{}", 1 - r.rank));
    if r.rank == 0 {
        (0..3).for_each(|_| r.ep.send(r.other, 7, &pattern(SHORT, 1)).unwrap());
        r.ep.send(r.other, 7, &pattern(LONG, 1)).unwrap();
        r.ep.send(r.other, 7, &registered).unwrap();
        r.ep.put(remote.at(0), &registered).unwrap();
        r.stage.raise("put");
    } else {
        [SHORT, SHORT, SHORT, LONG, LONG]
            .into_iter()
            .for_each(|len| _ = r.expect(r.from(7), len, 1));
        r.progress_until("put");
    }
    let (after, side) = (with_other(&mut r), [Traffic::sent, Traffic::received][r.rank]);
    r.stage.raise(&format!("again-{}", r.rank));
    r.stage.await_flag(&format!("again-{}", 1 - r.rank));
    let grown = |protocols: &[Protocol]| {
        let each =
            protocols.iter().map(|&protocol| [side(&before, protocol), side(&after, protocol)]);
        each.fold((0, 0), |sum, [old, new]| {
            (sum.0 + new.count - old.count, sum.1 + (new.bytes - old.bytes) as usize)
        })
    };
    assert_eq!(
        (grown(&[Eager]), grown(&[Streamed, Mapped, Read, Written])),
        ((3, 3 * SHORT), (2, 2 * LONG))
    );
    assert_eq!(grown(&[Direct, Device, Emulated]), [(1, LONG), (0, 0)][r.rank]);
    assert!(after.copies() >= before.copies() + 3);
    if let Some(provider @ ("shm" | "verbs")) = r.ep.provider(r.other) {
        let [long, put] = if provider == "shm" { [Mapped, Direct] } else { [Read, Device] };
        assert!(
            grown(&[long]).0 == 1
                && grown(&[put]).0 == 1 - r.rank as u64
                && r.ep.statistics().registrations() > 0
        );
    }
    r.barrier();
}

fn a_flood_counts_its_depth_and_its_stalls(mut r: Rank) {
    r.barrier();
    if r.rank == 1 {
        (0..100).for_each(|tag| _ = r.ep.post(Op::send(r.other, tag, pattern(1000, tag))).unwrap());
        (0..100).for_each(|_| _ = r.ep.wait_next().unwrap());
        return assert!(with_other(&mut r).credit_stalls() > 0);
    }
    r.ep.probe(r.from(99)).unwrap();
    assert_eq!(with_other(&mut r).unexpected(), 100);
    (0..100).for_each(|tag| _ = r.expect(r.from(tag), 1000, tag));
    let statistics = r.ep.statistics();
    assert_eq!((statistics.total().unexpected(), statistics.most_unexpected()), (0, 100));
}

fn a_report_sets_what_is_awaited_beside_what_has_come(mut r: Rank) {
    r.ep.barrier(&r.world).unwrap();
    if r.rank == 1 {
        r.ep.send(r.other, 71, &pattern(SHORT, 1)).unwrap();
        r.progress_until("reported");
        return;
    }
    r.ep.post(Op::recv(r.from(17), vec![0u8])).unwrap();
    r.ep.post(Op::recv(Match::tag(0x10000).ignore(0xff).channel(Channel::new(3)), vec![0u8]))
        .unwrap();
    let long = r.ep.post(Op::send(r.other, 5, pattern(LONG, 1))).unwrap();
    r.ep.post(Op::barrier(&r.world)).unwrap();
    r.ep.probe(r.from(71)).unwrap();
    (0..20).for_each(|_| r.nap());
    let report = r.ep.stall_report();
    for line in [
        "a send of tag 5, 100000 bytes, to rank 1, which has not received it",
        "collective 2 of the world (barrier), which waits for rank 1",
        "tag 17 from rank 1",
        "tag 0x10000 ignoring 0xff on channel 3 from any source",
        "tag 71, 100 bytes, from rank 1",
    ] {
        assert!(report.lines().any(|found| found.trim() == line), "{line}\n{report}");
    }
    r.ep.cancel(long);
    _ = r.ep.wait(long).unwrap();
    r.stage.raise("reported");
}
