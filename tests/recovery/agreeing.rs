//! Agreeing and shrinking.

use std::time::Duration;

use matchwire::{ErrorKind, Match, Op, Reduce};

use crate::harness::{executor::block_on, *};

on_every_provider! {
    every_member_gets_the_and_of_the_values_in_the_order_of_the_calls: Job::of(3),
    the_survivors_of_a_dead_root_agree_and_shrink: Job::of(4).losing(0),
    a_member_that_has_dropped_the_group_or_closed_has_failed: Job::of(4),
    a_member_that_one_has_disconnected_is_excluded_and_cut_off_from_all: Job::of(4),
    a_disconnected_member_is_excluded_whatever_it_hears_first: Job::of(4),
    a_shrink_beside_an_agreement_is_a_mismatch_on_all: Job::of(3),
    a_call_that_has_timed_out_is_taken_over_by_the_next: Job::of(3),
}

on_real_providers! {
    tasks_agree_and_shrink: Job::of(3).losing(1),
}

on! { [simulated]
    a_large_group_survives_its_inner_members: Job::of(40).losing_the_doomed().seeds(6),
}

fn every_member_gets_the_and_of_the_values_in_the_order_of_the_calls(mut r: Rank) {
    let ids = Vec::from_iter(
        (0..20).map(|round| r.ep.post(Op::agree(&r.world, !(1 << (r.rank + round)))).unwrap()),
    );
    r.ep.barrier(&r.world).unwrap();
    for (round, id) in ids.into_iter().enumerate().rev() {
        let agreement = r.ep.wait(id).unwrap().take_agreement().unwrap();
        assert_eq!((agreement.value(), agreement.failed()), (!(7 << round), &[][..]));
    }
    let same = r.ep.shrink(&r.world).unwrap();
    assert!(same.peers().eq(r.world.peers()) && same.channel() != r.world.channel());
}

fn the_survivors_of_a_dead_root_agree_and_shrink(mut r: Rank) {
    r.barrier();
    if r.rank == 0 {
        (1..4).for_each(|rank| r.stage.await_flag(&format!("ready-{rank}")));
        r.stage.die();
    }
    r.stage.raise(&format!("ready-{}", r.rank));
    let source = [r.rank as u64; 3000];
    let mut sum = [0; 3000];
    let failed = r.ep.run(Op::allreduce(&r.world, &mut sum, Reduce::Sum).source(&source)).0;
    assert_eq!(kind_of(failed), ErrorKind::PeerLost);
    assert_eq!(r.ep.failed_members(&r.world).unwrap(), [0]);
    assert_eq!(r.ep.agree(&r.world, 5).unwrap().failed(), [0]);
    let rest = r.ep.shrink(&r.world).unwrap();
    assert_eq!((rest.size(), rest.rank()), (3, r.rank - 1));
    assert!(r.ep.failed_members(&rest).unwrap().is_empty());
    r.ep.run(Op::allreduce(&rest, &mut sum, Reduce::Sum).source(&source)).0.unwrap();
    assert_eq!(sum, [6; 3000]);
    let node = r.ep.node_group(&rest).unwrap();
    r.ep.barrier(&node).unwrap();
}

fn a_member_that_has_dropped_the_group_or_closed_has_failed(mut r: Rank) {
    let group = r.ep.duplicate(&r.world).unwrap();
    r.barrier();
    match r.rank {
        1 => {
            drop(group);
            // It is not cut off for that.
            r.ep.recv(Match::tag(1).from(r.world.peer(0)), &mut [0u8; 0]).unwrap();
        }
        2 => {}
        _ => {
            assert_eq!(r.ep.agree(&group, 1).unwrap().failed(), [1, 2]);
            let rest = r.ep.shrink(&group).unwrap();
            r.ep.barrier(&rest).unwrap();
            assert_eq!(rest.size(), 2);
            if r.rank == 0 {
                r.ep.send(r.world.peer(1), 1, &NOTHING).unwrap();
            }
        }
    }
}

/// Rank 3 disconnects rank 2, and the others shrink the world. Rank 2 hears of the one or the other first.
fn exclude_a_disconnected_member(mut r: Rank, hears_before_the_shrink: bool) {
    r.barrier();
    let outcast = r.world.peer(2);
    if r.rank == 3 {
        (0..3).for_each(|rank| r.progress_until(&format!("ready-{rank}")));
        r.ep.disconnect(outcast).unwrap();
        r.stage.raise("cut");
    }
    r.stage.raise(&format!("ready-{}", r.rank));
    r.stage.await_flag("cut");
    if r.rank == 2 {
        let error = r.ep.recv(Match::any().from(r.world.peer(3)), &mut [0u8]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
        // One that learns first that it is excluded ends its links itself.
        assert!(error.is_eviction() || !hears_before_the_shrink, "{error}");
        r.stage.raise("heard");
        assert_eq!(kind_of(r.ep.shrink(&r.world)), ErrorKind::Excluded);
        assert_eq!(kind_of(r.ep.agree(&r.world, 0)), ErrorKind::Excluded);
        return assert_eq!(kind_of(r.ep.watch(r.world.peer(0))), ErrorKind::PeerLost);
    }
    if hears_before_the_shrink {
        r.progress_until("heard");
    }
    let rest = r.ep.shrink(&r.world).unwrap();
    assert!(rest.size() == 3 && rest.rank_of(outcast).is_none());
    assert_eq!(kind_of(r.ep.watch(outcast)), ErrorKind::PeerLost);
    r.ep.barrier(&rest).unwrap();
}

fn a_member_that_one_has_disconnected_is_excluded_and_cut_off_from_all(r: Rank) {
    exclude_a_disconnected_member(r, true);
}

fn a_disconnected_member_is_excluded_whatever_it_hears_first(r: Rank) {
    exclude_a_disconnected_member(r, false);
}

fn a_shrink_beside_an_agreement_is_a_mismatch_on_all(mut r: Rank) {
    let outcome = if r.rank == 1 {
        r.ep.shrink(&r.world).map(drop)
    } else {
        r.ep.agree(&r.world, 1).map(drop)
    };
    assert_eq!(kind_of(outcome), ErrorKind::Mismatch);
    assert_eq!(r.ep.agree(&r.world, 1).unwrap().value(), 1);
}

fn a_call_that_has_timed_out_is_taken_over_by_the_next(mut r: Rank) {
    if r.rank == 0 {
        assert_eq!(
            kind_of(r.ep.agree_timeout(&r.world, 6, Duration::from_millis(5))),
            ErrorKind::TimedOut
        );
        r.stage.raise("timed-out");
    }
    r.progress_until("timed-out");
    assert_eq!(r.ep.agree(&r.world, 3).unwrap().value(), 2);
    assert_eq!(r.ep.agree(&r.world, 3).unwrap().value(), 3);
}

fn tasks_agree_and_shrink(r: Rank) {
    if r.rank == 1 {
        r.stage.die();
    }
    let handle = r.ep.into_handle().unwrap();
    handle.revoke_group(&r.world).unwrap();
    assert_eq!(block_on(handle.agree(&r.world, 1)).unwrap().failed(), [1]);
    assert_eq!(handle.failed_members(&r.world).unwrap(), [1]);
    let rest = block_on(handle.shrink(&r.world)).unwrap();
    let (outcome, count) = block_on(handle.run(Op::allreduce(&rest, [1u8], Reduce::Sum)));
    assert_eq!((outcome.unwrap().len(), count), (1, [2]));
}

fn a_large_group_survives_its_inner_members(mut r: Rank) {
    assert!(r.ep.agree(&r.world, 1).is_ok());
    if r.rank < 12 {
        r.stage.raise(&format!("doomed-{}", r.rank));
        r.stage.die();
    }
    let rest = r.ep.shrink(&r.world).unwrap();
    let mut count = [1usize];
    r.ep.allreduce(&rest, &mut count, Reduce::Sum).unwrap();
    assert_eq!(count, [28]);
}
