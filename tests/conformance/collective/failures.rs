//! A collective that cannot go on fails on every member that depends on it.

use std::time::Duration;

use matchwire::{ErrorKind, Op, Reduce, Reduction};

use crate::harness::*;

on_every_provider! {
    a_dead_member_fails_every_survivor_and_they_regroup: Job::of(6).losing(3),
    a_member_that_dies_before_any_collective_is_named: Job::of(4).losing(3),
    a_timeout_poisons_only_its_own_group: Job::of(4),
    different_arguments_are_an_error_everywhere: Job::of(3),
    different_settings_are_an_error_everywhere: Job::of(4).set_on(2, "coll_allreduce", "ring"),
    a_panic_in_a_reduction_fails_the_collective: Job::of(3),
    bad_arguments_are_refused_and_harm_nothing: Job::of(2),
}

fn a_dead_member_fails_every_survivor_and_they_regroup(mut r: Rank) {
    let others = r.ep.subset(&r.world, &[0, 1, 2, 4, 5]).unwrap();
    let (len, rounds) = ([1, 50_000][r.seed as usize % 2], r.seed % 3);
    r.barrier();
    let outcome = (0..10).try_for_each(|round| {
        if r.rank == 3 && round == rounds {
            r.ep.post(Op::allreduce(&r.world, vec![1u64; len], Reduce::Sum)).unwrap();
            (0..r.seed % 5).for_each(|_| _ = r.ep.progress());
            r.stage.die();
        }
        let mut ones = vec![1u64; len];
        r.ep.allreduce(&r.world, &mut ones, Reduce::Sum).map(|()| assert!(ones == vec![6; len]))
    });
    for error in [outcome.unwrap_err(), r.ep.barrier(&r.world).unwrap_err()] {
        assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(r.world.peer(3))));
        assert!(error.to_string().starts_with("rank 3 "), "{error}");
    }
    let mut count = [1];
    r.ep.allreduce(&others.unwrap(), &mut count, Reduce::Sum).unwrap();
    assert_eq!(count, [5u32]);
}

fn a_member_that_dies_before_any_collective_is_named(mut r: Rank) {
    if r.rank == 3 {
        r.stage.die();
    }
    assert_eq!(r.ep.barrier(&r.world).unwrap_err().peer(), Some(r.world.peer(3)));
    r.stage.raise(&format!("failed-{}", r.rank));
    (0..3).for_each(|rank| r.progress_until(&format!("failed-{rank}")));
}

fn a_timeout_poisons_only_its_own_group(mut r: Rank) {
    let group = r.ep.duplicate(&r.world).unwrap();
    r.ep.barrier(&r.world).unwrap();
    if r.rank == 1 {
        let outcome = r.ep.run_timeout(Op::barrier(&group), Duration::from_millis(5)).0;
        assert_eq!(kind_of(outcome), ErrorKind::TimedOut);
        r.stage.raise("gave up");
    } else {
        (r.rank == 2).then(|| r.progress_until("gave up"));
        let error = (0..2).try_for_each(|_| r.ep.barrier(&group)).unwrap_err();
        assert_eq!((error.kind(), error.peer()), (ErrorKind::GroupFailed, Some(r.world.peer(1))));
    }
    r.ep.barrier(&r.world).unwrap();
}

fn different_arguments_are_an_error_everywhere(mut r: Rank) {
    for case in 0..5 {
        let (group, is_odd) = (r.ep.duplicate(&r.world).unwrap(), r.rank == 1);
        // Some of the calls are then repeats, whichever rank makes them.
        for _ in 0..case % 2 + r.seed as usize % 2 {
            r.ep.allreduce(&group, &mut [0u64; 2], Reduce::Max).unwrap();
            r.ep.allreduce(&group, &mut [0u64; 2], Reduce::Sum).unwrap();
            r.ep.barrier(&group).unwrap();
            r.barrier();
        }
        let outcome = match case {
            0 if is_odd => r.ep.allreduce(&group, &mut [0u64; 3], Reduce::Sum),
            1 if is_odd => r.ep.allreduce(&group, &mut [0u64; 2], Reduce::Max),
            2 if is_odd => r.ep.allreduce(&group, &mut [0f64; 2], Reduce::Sum),
            3 if is_odd => r.ep.barrier(&group),
            4 if is_odd => r.ep.allreduce(&group, &mut vec![0u64; LONG], Reduce::Sum),
            _ => r.ep.allreduce(&group, &mut [0u64; 2], Reduce::Sum),
        };
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{case}: {error}");
        let text = error.to_string();
        assert!(text.contains("another length") || text.contains("arguments"), "{case}: {text}");
    }
    r.ep.barrier(&r.world).unwrap();
}

fn different_settings_are_an_error_everywhere(mut r: Rank) {
    for _ in 0..2 {
        let error = r.ep.allreduce(&r.world, &mut [1u8], Reduce::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidSetting);
        assert!(error.to_string().contains("COLL_ALLREDUCE differs between rank 0 and rank 2"));
    }
}

fn a_panic_in_a_reduction_fails_the_collective(mut r: Rank) {
    let faulty = Reduction::commutative(|_: u8, _| std::panic::resume_unwind(Box::new(())));
    let text = r.ep.allreduce(&r.world, &mut [1], faulty).unwrap_err().to_string();
    assert!(text.contains("panicked") || text.contains("failed in a collective"), "{text}");
    r.barrier();
}

fn bad_arguments_are_refused_and_harm_nothing(mut r: Rank) {
    let (ep, world, mut four) = (&mut r.ep, &r.world, [0f32; 4]);
    let stranger = matchwire::Builder::new().open().unwrap().barrier(world);
    for (outcome, complaint) in [
        (stranger, "another endpoint"),
        (ep.broadcast(world, 2, &mut four), "the root is 2"),
        (ep.allreduce(world, &mut four, Reduce::Xor), "cannot reduce with"),
        (ep.allreduce(world, &mut four, Reduce::Replace), "cannot reduce with"),
        (ep.subset(world, &[1, 1]).map(drop), "listed twice"),
        (ep.run(Op::allgather(world, &mut four[..3])).0.map(drop), "evenly"),
        (ep.run(Op::allgather(world, &mut four).counts(&[4])).0.map(drop), "has 1 counts"),
        (ep.run(Op::allgather(world, &mut four).counts(&[4, 1])).0.map(drop), "should have 20"),
        (ep.run(Op::alltoall(world, &mut four).counts(&[1, usize::MAX])).0.map(drop), "add up"),
        (ep.run(Op::scan(world, &mut four, Reduce::Sum).source(&[0.0])).0.map(drop), "source"),
        (ep.run(Op::barrier(world).counts(&[0, 0])).0.map(drop), "no such counts"),
    ] {
        let error = outcome.unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
    ep.barrier(world).unwrap();
}
