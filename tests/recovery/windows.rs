//! A window outlives a lost member.

use std::time::Duration;

use matchwire::{ErrorKind, Level, LockMode, Op, Reduce, Sharing};

use crate::harness::*;

on_every_provider! {
    a_dead_holders_lock_is_recovered_and_the_window_freed: Job::of(4).losing(3),
    a_window_is_freed_without_a_fence_that_could_never_end: Job::of(3).losing(0),
}

in_processes! {
    an_unlock_that_times_out_is_finished_later: Job::of(2).set("one_sided", "emulated"),
    a_segment_that_a_dead_accumulate_has_poisoned_is_recovered: Job::of(2).losing(1),
}

fn a_dead_holders_lock_is_recovered_and_the_window_freed(mut r: Rank) {
    let window = r.ep.alloc_window(&r.world, 8, Sharing::new()).unwrap();
    r.barrier();
    let doomed_part = r.ep.remote(&window, 3).unwrap();
    r.barrier();
    if r.rank == 3 {
        let _guard = r.ep.lock(&window, 1, LockMode::Exclusive).unwrap();
        r.stage.raise("locked");
        r.stage.die();
    }
    r.progress_until("locked");
    _ = r.ep.run(Op::put(doomed_part.at(0), &[1u8]).until(Level::Reusable));
    assert_eq!(kind_of(r.ep.lock(&window, 1, LockMode::Shared)), ErrorKind::Poisoned);
    assert_eq!(kind_of(r.ep.lock(&window, 3, LockMode::Shared)), ErrorKind::PeerLost);
    let rest = r.ep.shrink(&r.world).unwrap();
    window.fence_among(&rest);
    for round in 0..5 {
        let mut guard = match round {
            0 => r.ep.recover_lock(&window, 1).unwrap(),
            _ => r.ep.lock(&window, 1, LockMode::Exclusive).unwrap(),
        };
        let part = guard.part();
        let mut count = [0u64];
        guard.get(part.at(0), &mut count).unwrap();
        guard.put(part.at(0), &[count[0] + 1]).unwrap();
    }
    r.ep.fence(&window).unwrap();
    assert_eq!(window.segment().load::<u64>(0).unwrap(), if r.rank == 1 { 15 } else { 0 });
    r.ep.free_window(window).unwrap();
}

fn a_window_is_freed_without_a_fence_that_could_never_end(mut r: Rank) {
    let window = r.ep.alloc_window(&r.world, 8, Sharing::new()).unwrap();
    r.stage.raise(&format!("ready-{}", r.rank));
    if r.rank == 0 {
        (1..3).for_each(|rank| r.progress_until(&format!("ready-{rank}")));
        r.stage.die();
    }
    assert_eq!(kind_of(r.ep.fence(&window)), ErrorKind::PeerLost);
    r.ep.free_window(window).unwrap();
}

/// The victim holds the lock for most of its time.
fn a_segment_that_a_dead_accumulate_has_poisoned_is_recovered(mut r: Rank) {
    let (segment, remote) = r.first_ranks_segment(4096, Sharing::new());
    let Some(segment) = segment else {
        r.stage.die_after(std::time::Duration::from_millis(20));
        let operands = vec![1u64; 512];
        loop {
            r.ep.accumulate(remote.at(0), &operands, Reduce::Sum).unwrap();
        }
    };
    assert_eq!(kind_of(r.ep.recv(r.from(1), &mut [0u8])), ErrorKind::PeerLost);
    if let Err(error) = r.ep.fetch_add(remote.at(0), 1u64) {
        assert_eq!(error.kind(), ErrorKind::Poisoned);
    }
    r.ep.recover_segment(&segment).unwrap();
    r.ep.fetch_add(remote.at(0), 1u64).unwrap();
}

fn an_unlock_that_times_out_is_finished_later(mut r: Rank) {
    let window = r.ep.alloc_window(&r.world, 8, Sharing::new()).unwrap();
    if r.rank == 0 {
        r.progress_until("locked");
        r.stage.raise("computing");
        r.stage.await_flag("dropped");
    } else {
        let mut guard = r.ep.lock(&window, 0, LockMode::Exclusive).unwrap();
        r.stage.raise("locked");
        r.stage.await_flag("computing");
        let part = guard.part();
        guard.run(Op::put(part.at(0), &[7u64]).until(Level::Reusable)).0.unwrap();
        assert_eq!(kind_of(guard.unlock_timeout(Duration::from_millis(1))), ErrorKind::TimedOut);
        r.stage.raise("dropped");
    }
    let mut guard = r.ep.lock(&window, 0, LockMode::Exclusive).unwrap();
    let (part, mut word) = (guard.part(), [0u64]);
    guard.get(part.at(0), &mut word).unwrap();
    assert_eq!((word, guard.unlock().is_ok()), ([7], true));
    r.ep.free_window(window).unwrap();
}
