//! The memory that unexpected messages may take.

use matchwire::{ErrorKind, Match, Op, internal::MAX_OPEN_SENDS};

use crate::harness::*;

on_every_provider! {
    the_default_budget_holds_ten_thousand_small_messages: Job::of(2).seeds(4),
    idle_peers_give_their_credit_back: Job::of(24).set("unexpected_budget", "256k").seeds(4),
    too_many_open_sends_are_refused_and_the_connection_stays: Job::of(2).set("unexpected_budget", "0").seeds(1),
}

fn the_default_budget_holds_ten_thousand_small_messages(mut r: Rank) {
    (0..10_000).for_each(|tag| r.ep.send(r.other, tag, &pattern(256, tag)).unwrap());
    r.barrier();
    (0..10_000).for_each(|tag| _ = r.expect(Match::any(), 256, tag));
}

fn too_many_open_sends_are_refused_and_the_connection_stays(mut r: Rank) {
    let last = MAX_OPEN_SENDS as u64 - 1;
    // An emulated device would take minutes to answer them all.
    let taken = (0..=last).rev().step_by(if devices::is_guest() { 64 } else { 1 });
    if r.rank == 0 {
        (0..=last).for_each(|tag| _ = r.ep.post(Op::send(r.other, tag, Vec::<u8>::new())).unwrap());
        let refused = r.ep.post(Op::send(r.other, 0, Vec::<u8>::new())).unwrap_err();
        assert_eq!(refused.error().kind(), ErrorKind::Limit);
        r.stage.raise("refused");
        taken.for_each(|_| _ = r.ep.wait_next().unwrap().result().unwrap());
    } else {
        r.ep.probe(r.from(last)).unwrap();
        r.stage.await_flag("refused");
        taken.for_each(|tag| _ = r.expect(r.from(tag), 0, 0));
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
