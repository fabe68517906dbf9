//! Operations through a handle, on each executor and each way of driving it.

use std::time::Duration;

use matchwire::{
    Buf, CountUnit, ErrorKind, Flush, Fresh, Group, Handle, Key, Level, Match, Op, Reduce, Rights,
    Sharing,
    task::{Driver, Run},
};
use tokio::{io::unix::AsyncFd, runtime};

use crate::harness::{executor::*, *};

on_real_providers! {
    every_operation_runs_on_a_minimal_executor: Job::of(2),
    tasks_on_several_threads_share_a_handle: Job::of(2).set_on(0, "wait", "sleep"),
    the_progress_thread_serves_a_program_that_computes: Job::of(2).set("one_sided", "emulated"),
}

in_processes! {
    cancelling_tells_the_outcome_and_returns_the_buffer: Job::of(2),
    a_deadline_needs_nothing_of_a_silent_peer: Job::of(2),
    closing_ends_what_other_tasks_wait_for: Job::of(2),
    a_warm_ping_pong_allocates_nothing: Job::of(2).set_on(0, "wait", "sleep"),
}

const _: () = {
    const fn is_shared<T: Send + Sync>() {}
    is_shared::<(
        Handle,
        Driver,
        Run<'_, Buf>,
        matchwire::task::Messages<u8>,
        matchwire::task::PeerEvents,
    )>();
};

async fn every_operation(h: Handle, world: Group) {
    let (rank, other) = (world.rank() as u64, world.peer(1 - world.rank()));
    for len in [0, SHORT, LONG] {
        let sent = h.run(Op::send(other, 1, pattern(len, rank)).until(Level::Matched));
        assert_eq!(h.probe(Match::tag(1)).await.unwrap().len(), len);
        let claim = h.claim(Match::tag(1)).await.unwrap();
        let (result, buf) = h.run(Op::recv_claimed(claim, h.alloc(len).unwrap())).await;
        assert!(result.is_ok() && buf[..] == pattern(len, 1 - rank));
        assert!(matches!(sent.await, (Ok(_), bytes) if bytes == pattern(len, rank)));
    }

    let segment = h.alloc_segment(8 + LONG, Sharing::new()).unwrap();
    h.send(other, 2, h.grant(&segment, .., Rights::ALL).unwrap().to_bytes()).await.unwrap();
    let key = Key::from_bytes(&h.recv_vec(Match::tag(2)).await.unwrap().0).unwrap();
    let (remote, counter) = (h.attach(&key).await.unwrap(), h.alloc_counter(CountUnit::Bytes));
    let put =
        h.run(Op::put(remote.at(8), pattern(LONG, 3)).until(Level::Reusable).report_to(counter));
    h.wait_count(counter, LONG as u64).await.unwrap();
    h.flush(Flush::Peer(other)).await.unwrap();
    put.await.0.unwrap();
    assert!(h.run(Op::get(remote.at(8), vec![0u8; LONG])).await.1 == pattern(LONG, 3));
    for before in [0u64, 5] {
        assert_eq!(
            h.run(Op::fetch_op(remote.at(0), 5u64, Reduce::Sum)).await.0.unwrap().fetched::<u64>(),
            before
        );
    }
    assert_eq!(
        kind_of(h.run(Op::get(remote.at(9), vec![0u8; LONG])).await.0),
        ErrorKind::OutOfRange
    );

    let twin = h.run(Op::duplicate(&world)).await.1.unwrap();
    assert_eq!(h.run(Op::allreduce(&twin, vec![rank + 1; 3000], Reduce::Sum)).await.1, [3; 3000]);
    assert_eq!(h.reclaim(segment).await.unwrap()[0], 10);
    h.run(Op::barrier(&world)).await.0.unwrap();
    h.close(PATIENCE).await.unwrap();
}

fn every_operation_runs_on_a_minimal_executor(r: Rank) {
    block_on(every_operation(r.ep.into_handle().unwrap(), r.world));
}

pub fn every_operation_runs_from_an_event_loop(r: Rank) {
    let (handle, driver) = r.ep.into_driven().unwrap();
    runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
        let driving = tokio::spawn(async {
            // SAFETY: a driver has one descriptor for its whole life.
            let mut driver = unsafe { AsyncFd::register(driver) }.unwrap();
            loop {
                let mut ready = driver.readable_mut().await.unwrap();
                ready.clear_ready();
                if !ready.get_inner_mut().drive() {
                    return;
                }
            }
        });
        tokio::spawn(every_operation(handle, r.world)).await.unwrap();
        driving.await.unwrap();
    });
}

fn tasks_on_several_threads_share_a_handle(r: Rank) {
    let (handle, other, rank) = (r.ep.into_handle().unwrap(), r.other, r.rank as u64);
    let runtime = runtime::Builder::new_multi_thread().worker_threads(3).build().unwrap();
    let tasks = Vec::from_iter((0..8u64).map(|task| {
        let h = handle.clone();
        runtime.spawn(async move {
            for round in 0..20 {
                let (len, mark) = ([8, 2000, 20_000][round as usize % 3], 1000 * task + 2 * round);
                let sent = h.send(other, task, pattern(len, mark + rank));
                assert!(
                    h.recv_vec::<u8>(Match::tag(task)).await.unwrap().0
                        == pattern(len, mark + 1 - rank)
                );
                sent.await.unwrap();
            }
        })
    }));
    tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
}

fn the_progress_thread_serves_a_program_that_computes(mut r: Rank) {
    let (segment, remote) = r.first_ranks_segment(8, Sharing::new());
    if r.rank == 1 {
        r.stage.await_flag("computing");
        r.expect(r.from(2), LONG, 1);
        assert_eq!(remote.needs_progress(Rights::ATOMIC), r.ep.provider(r.other) != Some("tcp"));
        r.ep.fetch_add(remote.at(0), 7u64).unwrap();
        return r.stage.raise("served");
    }
    let handle = r.ep.into_handle().unwrap();
    let mut sent = handle.run(Op::send(r.other, 2, pattern(LONG, 1)));
    // It takes over progress, and then never comes back.
    assert!(poll_once(&mut sent).is_pending());
    r.stage.raise("computing");
    r.stage.await_flag("served");
    assert_eq!(contents(&segment.unwrap())[0], 7);
    block_on(sent).0.unwrap();
}

fn cancelling_tells_the_outcome_and_returns_the_buffer(r: Rank) {
    let (h, other) = (r.ep.into_handle().unwrap(), r.other);
    block_on(async {
        let (result, bytes) = h.run(Op::recv(Match::tag(1), vec![9u8; 3])).cancel().await;
        assert_eq!((kind_of(result), bytes), (ErrorKind::Cancelled, vec![9; 3]));
        let [unwanted, dropped, wanted] =
            [2, 3, 4].map(|tag| h.run(Op::send(other, tag, pattern(LONG, tag))));
        let claim = h.claim(Match::tag(4)).await.unwrap();
        h.run(Op::barrier(&r.world)).await.0.unwrap();
        drop(dropped);
        let (result, bytes) = unwanted.cancel().await;
        assert!(kind_of(result) == ErrorKind::Cancelled && bytes == pattern(LONG, 2));
        let too_late = wanted.cancel();
        assert!(h.run(Op::recv_claimed(claim, Fresh::<u8>::new())).await.1 == pattern(LONG, 4));
        too_late.await.0.unwrap();
        assert!(h.try_probe(Match::any()).unwrap().is_none());
        std::mem::forget(h.run(Op::recv(Match::tag(5), vec![0u8; 8])));
        h.run(Op::barrier(&r.world)).await.0.unwrap();
    });
}

fn a_deadline_needs_nothing_of_a_silent_peer(mut r: Rank) {
    r.barrier();
    if r.rank == 1 {
        r.stage.raise("silent");
        return r.stage.await_flag("timed out");
    }
    r.stage.await_flag("silent");
    let (h, soon) = (r.ep.into_handle().unwrap(), Duration::from_millis(5));
    block_on(async {
        let (result, bytes) = h.run_timeout(Op::recv(Match::any(), vec![9u8]), soon).await;
        assert_eq!((kind_of(result), bytes), (ErrorKind::TimedOut, vec![9]));
        assert_eq!(kind_of(h.timeout(soon, h.probe(Match::any())).await), ErrorKind::TimedOut);
        assert_eq!(h.timeout(PATIENCE, async { 1 }).await.unwrap(), 1);
        let (result, bytes) = h.run_timeout(Op::send(r.other, 1, pattern(LONG, 1)), soon).await;
        assert!(kind_of(result) == ErrorKind::TimedOut && bytes == pattern(LONG, 1));
        h.watch(r.other).unwrap();
    });
    r.stage.raise("timed out");
}

fn closing_ends_what_other_tasks_wait_for(mut r: Rank) {
    if r.rank == 1 {
        r.expect(r.from(1), LONG, 1);
        return assert_eq!(kind_of(r.ep.probe(r.from(2))), ErrorKind::PeerLost);
    }
    let h = r.ep.into_handle().unwrap();
    let (mut messages, mut events) =
        (h.messages(Match::any(), Fresh::<u8>::new()), h.peer_events());
    let (sent, received) = (h.send(r.other, 1, pattern(LONG, 1)), h.recv_vec::<u8>(Match::any()));
    std::thread::scope(|threads| {
        threads.spawn(|| assert_eq!(kind_of(block_on(h.probe(Match::any()))), ErrorKind::Closed));
        threads.spawn(|| assert_eq!(block_on(messages.recv()).map(kind_of), None));
        threads.spawn(|| assert_eq!(std::iter::from_fn(|| block_on(events.recv())).count(), 2));
        block_on(h.close(PATIENCE)).unwrap();
    });
    block_on(sent).unwrap();
    assert_eq!(kind_of(block_on(received)), ErrorKind::Cancelled);
    let (result, bytes) = block_on(h.run(Op::send(h.me(), 1, vec![7u8])));
    assert_eq!((kind_of(result), bytes), (ErrorKind::Closed, vec![7]));
}

fn a_warm_ping_pong_allocates_nothing(r: Rank) {
    let (h, other) = (r.ep.into_handle().unwrap(), r.other);
    block_on(async {
        let (mut word, mut counts) = (vec![0u64], Vec::with_capacity(20));
        for _ in 0..20 {
            let before = allocations::calls();
            for _ in 0..50 {
                word = h.run(Op::send(other, 1, word)).await.1;
                word = h.run(Op::recv(Match::tag(1), word)).await.1;
            }
            counts.push(allocations::calls() - before);
        }
        // A queue grows when it is first used, which may be in any round.
        assert!(counts[1..].iter().sum::<u64>() < 10, "{counts:?}");
    });
}
