//! Windows, their fences and their locks.

use std::time::Duration;

use matchwire::{ErrorKind, LockMode, Op, Sharing};

use crate::harness::*;

on_every_path! {
    a_fence_makes_every_ranks_puts_visible: Job::of(4),
    writers_exclude_each_other_and_readers: Job::of(4).seeds(8),
    readers_share_a_lock: Job::of(3),
    a_lock_that_times_out_is_not_held: Job::of(3),
    a_dead_writer_is_an_error_for_those_who_wait: Job::of(3).losing(2),
    a_dead_reader_is_an_error_for_those_who_wait: Job::of(3).losing(2),
    one_ranks_failure_to_allocate_fails_all: Job::of(3).seeds(2),
}

fn a_fence_makes_every_ranks_puts_visible(mut r: Rank) {
    let block = |rank| 3000 * rank;
    let window = r.ep.alloc_window(&r.world, 4 * block(r.rank), Sharing::new()).unwrap();
    for round in 0..3 {
        for rank in 0..4 {
            let target = r.ep.remote(&window, rank).unwrap().at(r.rank * block(rank));
            r.ep.post(Op::put(target, pattern(block(rank), round + r.rank as u64))).unwrap();
        }
        r.ep.fence(&window).unwrap();
        let expected: Vec<_> =
            (0..4).flat_map(|rank| pattern(block(r.rank), round + rank)).collect();
        assert!(contents(window.segment()) == expected);
        r.ep.fence(&window).unwrap();
    }
    assert_eq!(kind_of(r.ep.remote(&window, 4)), ErrorKind::InvalidInput);
    r.ep.free_window(window).unwrap();
}

fn writers_exclude_each_other_and_readers(mut r: Rank) {
    let window = r.ep.alloc_window(&r.world, 16, Sharing::new()).unwrap();
    let (rounds, mut pair) = (if r.is_fast() { 600 } else { 12 }, [0u64; 2]);
    for round in 0..rounds {
        let writes = (round + r.rank as u64).is_multiple_of(2);
        let how = if writes { LockMode::Exclusive } else { LockMode::Shared };
        let mut guard = r.ep.lock(&window, 1, how).unwrap();
        let remote = guard.part();
        guard.get(remote.at(0), &mut pair).unwrap();
        assert_eq!(pair[0], pair[1]);
        for at in [0, 8].into_iter().filter(|_| writes) {
            guard.put(remote.at(at), &[pair[0] + 1]).unwrap();
        }
    }
    r.ep.fence(&window).unwrap();
    let remote = r.ep.remote(&window, 1).unwrap();
    r.ep.get(remote.at(0), &mut pair).unwrap();
    assert_eq!(pair, [2 * rounds; 2]);
    r.ep.free_window(window).unwrap();
}

fn readers_share_a_lock(mut r: Rank) {
    let window = r.ep.alloc_window(&r.world, 0, Sharing::new()).unwrap();
    let mut guard = r.ep.lock(&window, 0, LockMode::Shared).unwrap();
    guard.barrier(&r.world).unwrap();
    let again = guard.lock(&window, 0, LockMode::Exclusive).unwrap_err();
    assert!(again.to_string().contains("already holds"), "{again}");
    guard.lock(&window, 1, LockMode::Exclusive).unwrap().unlock().unwrap();
    guard.unlock().unwrap();
    r.ep.free_window(window).unwrap();
}

fn a_lock_that_times_out_is_not_held(mut r: Rank) {
    let window = r.ep.alloc_window(&r.world, 8, Sharing::new()).unwrap();
    // Attaching is then over, and only the wait for the lock is timed.
    r.ep.lock(&window, 0, LockMode::Shared).unwrap().unlock().unwrap();
    use LockMode::*;
    for (held, wanted) in [(Exclusive, Shared), (Shared, Exclusive), (Exclusive, Exclusive)] {
        r.barrier();
        if r.rank == 1 {
            let mut guard = r.ep.lock(&window, 0, held).unwrap();
            (0..2).for_each(|_| guard.barrier(&r.world).unwrap());
        } else {
            r.ep.barrier(&r.world).unwrap();
            let late = r.ep.lock_timeout(&window, 0, wanted, Duration::from_millis(3));
            assert_eq!(kind_of(late), ErrorKind::TimedOut);
            r.ep.barrier(&r.world).unwrap();
        }
        r.ep.lock_timeout(&window, 0, Exclusive, PATIENCE).unwrap().unlock().unwrap();
    }
    if r.rank != 0 {
        r.progress_until("late");
    }
    let fenced = r.ep.fence_timeout(&window, if r.rank == 0 { Duration::ZERO } else { PATIENCE });
    r.stage.raise("late");
    assert_eq!(
        kind_of(fenced),
        if r.rank == 0 { ErrorKind::TimedOut } else { ErrorKind::GroupFailed }
    );
    r.barrier();
}

fn holder_dies(mut r: Rank, how: LockMode) {
    let window = r.ep.alloc_window(&r.world, 8, Sharing::new()).unwrap();
    r.barrier();
    if r.rank == 2 {
        let _guard = r.ep.lock(&window, 0, how).unwrap();
        r.stage.raise("held");
        r.stage.die();
    }
    r.progress_until("held");
    let error = r.ep.lock(&window, 0, LockMode::Exclusive).unwrap_err();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::Poisoned, Some(r.world.peer(2))));
    r.stage.raise(&format!("failed-{}", r.rank));
    r.progress_until(&format!("failed-{}", 1 - r.rank));
}

fn a_dead_writer_is_an_error_for_those_who_wait(r: Rank) {
    holder_dies(r, LockMode::Exclusive);
}

fn a_dead_reader_is_an_error_for_those_who_wait(r: Rank) {
    holder_dies(r, LockMode::Shared);
}

fn one_ranks_failure_to_allocate_fails_all(mut r: Rank) {
    let len = if r.rank == 1 { usize::MAX } else { 8 };
    let error = r.ep.alloc_window(&r.world, len, Sharing::new()).unwrap_err();
    assert_eq!(error.peer(), (r.rank != 1).then(|| r.world.peer(1)), "{error}");
    r.ep.barrier(&r.world).unwrap();
}
