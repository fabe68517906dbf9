//! The memory that unexpected messages may take.

use matchwire::{ErrorKind, Match, Op, internal::MAX_OPEN_SENDS};

use crate::harness::*;

on_every_provider! {
    the_default_budget_holds_ten_thousand_small_messages: Job::of(2).seeds(4),
    a_flood_stops_at_the_budget_and_the_last_tag_is_still_matched: Job::of(3).set("unexpected_budget", "256k").seeds(8),
    a_budget_of_nothing_still_delivers: Job::of(2).set("unexpected_budget", "0"),
    expected_messages_do_not_use_up_a_small_budget: Job::of(2).set("unexpected_budget", "8k").seeds(8),
    idle_peers_give_their_credit_back: Job::of(24).set("unexpected_budget", "256k").seeds(4),
    too_many_open_sends_are_refused_and_the_connection_stays: Job::of(2).set("unexpected_budget", "0").seeds(1),
}

fn the_default_budget_holds_ten_thousand_small_messages(mut r: Rank) {
    (0..10_000).for_each(|tag| r.ep.send(r.other, tag, &pattern(256, tag)).unwrap());
    r.barrier();
    (0..10_000).for_each(|tag| _ = r.expect(Match::any(), 256, tag));
}

fn a_flood_stops_at_the_budget_and_the_last_tag_is_still_matched(mut r: Rank) {
    const COUNT: u64 = 400;
    const REPORT: u64 = 1 << 40;
    let receiver = r.world.peer(0);
    // The second round shows that the budget comes back.
    for _ in 0..2 {
        if r.rank != 0 {
            (0..COUNT).for_each(|tag| {
                _ = r.ep.post(Op::send(receiver, tag, pattern(1024, tag))).unwrap()
            });
            r.barrier();
            let completed = std::iter::from_fn(|| r.ep.poll()).count() as u64;
            r.ep.send(receiver, REPORT, &[completed]).unwrap();
            (completed..COUNT).for_each(|_| _ = r.ep.wait_next().unwrap().result().unwrap());
        } else {
            r.barrier();
            let held: u64 =
                (1..3).map(|_| r.ep.recv_vec::<u64>(Match::tag(REPORT)).unwrap().0[0]).sum();
            assert!((100..256).contains(&held), "{held} messages of 1 KiB were held");
            for (tag, rank) in (0..COUNT).rev().flat_map(|tag| [(tag, 1), (tag, 2)]) {
                r.expect(Match::tag(tag).from(r.world.peer(rank)), 1024, tag);
            }
        }
        r.barrier();
    }
}

fn a_budget_of_nothing_still_delivers(mut r: Rank) {
    for (mark, len) in (0..).zip(SIZES) {
        let mut sink = vec![0u8; len];
        r.ep.send_recv(Op::send(r.other, 1, &pattern(len, mark)), Op::recv(r.from(1), &mut sink))
            .unwrap();
        assert!(sink == pattern(len, mark));
    }
}

fn expected_messages_do_not_use_up_a_small_budget(mut r: Rank) {
    for round in 0..1000 {
        // Each send returns before its receive is posted, which it could not without credit.
        r.ep.send(r.other, 1, &pattern(SHORT, round)).unwrap();
        r.expect(r.from(1), SHORT, round);
    }
}

fn too_many_open_sends_are_refused_and_the_connection_stays(mut r: Rank) {
    let last = MAX_OPEN_SENDS as u64 - 1;
    if r.rank == 0 {
        (0..=last).for_each(|tag| _ = r.ep.post(Op::send(r.other, tag, Vec::<u8>::new())).unwrap());
        let refused = r.ep.post(Op::send(r.other, 0, Vec::<u8>::new())).unwrap_err();
        assert_eq!(refused.error().kind(), ErrorKind::Limit);
        r.stage.raise("refused");
        (0..=last).for_each(|_| _ = r.ep.wait_next().unwrap().result().unwrap());
    } else {
        r.ep.probe(r.from(last)).unwrap();
        r.stage.await_flag("refused");
        (0..=last).rev().for_each(|tag| _ = r.expect(r.from(tag), 0, 0));
    }
    r.barrier();
}

/// Each in turn is left holding credit for a long message. Together that is more than the budget.
fn idle_peers_give_their_credit_back(mut r: Rank) {
    let receiver = r.world.peer(0);
    if r.rank == 0 {
        for rank in 1..24 {
            let from = Match::any().from(r.world.peer(rank));
            let ids = [(); 20].map(|()| r.ep.post(Op::recv(from, vec![0u8; 16_000])).unwrap());
            r.ep.send(r.world.peer(rank), 2, &NOTHING).unwrap();
            ids.into_iter().for_each(|id| _ = r.ep.wait(id).unwrap().result().unwrap());
            // This one must be taken before its receive is posted.
            r.progress_until(&format!("sent-{rank}"));
            r.expect(from, 16_000, 1);
        }
        return (1..24).for_each(|rank| r.ep.send(r.world.peer(rank), 2, &NOTHING).unwrap());
    }
    r.expect(Match::tag(2), 0, 0);
    (0..21).for_each(|_| r.ep.send(receiver, 1, &pattern(16_000, 1)).unwrap());
    r.stage.raise(&format!("sent-{}", r.rank));
    r.expect(Match::tag(2), 0, 0);
}
