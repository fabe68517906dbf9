//! What an endpoint does, spawned tasks do through a handle.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use matchwire::{CountUnit, ErrorKind, Flush, Key, LockMode, Match, Op, Reduce, Rights, Sharing};
use tokio::{runtime::Runtime, spawn};

use crate::harness::{executor::poll_once, *};

on_real_providers! {
    tasks_take_turns_at_a_windows_lock: Job::of(2),
    a_lock_that_is_dropped_at_any_point_is_given_up: Job::of(2),
    a_persistent_receive_gives_its_messages_in_place: Job::of(2),
    counters_prepared_operations_claims_and_sharing_are_spawned: Job::of(2),
}

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap()
}

fn tasks_take_turns_at_a_windows_lock(r: Rank) {
    let handle = r.ep.into_handle().unwrap();
    runtime().block_on(async {
        let window = Arc::new(
            spawn(handle.alloc_window(&r.world, 8, Sharing::new())).await.unwrap().unwrap(),
        );
        let count_up = |_| {
            let (handle, window) = (handle.clone(), window.clone());
            spawn(async move {
                for round in 0..10 {
                    let lock = handle.lock(&window, 0, LockMode::Exclusive).await.unwrap();
                    let (_, [count]) = handle.run(Op::get(lock.part().at(0), [0u64])).await;
                    let put =
                        Op::put(lock.part().at(0), [count + 1]).until(matchwire::Level::Reusable);
                    handle.run(put).await.0.unwrap();
                    if round % 2 == 0 {
                        lock.unlock().await.unwrap();
                    }
                }
            })
        };
        for task in Vec::from_iter((0..4).map(count_up)) {
            task.await.unwrap();
        }
        spawn(handle.fence(&window)).await.unwrap().unwrap();
        let first = spawn(handle.remote(&window, 0)).await.unwrap().unwrap();
        assert_eq!(handle.run(Op::get(first.at(0), [0u64])).await.1, [80]);
        spawn(handle.free_window(Arc::into_inner(window).unwrap())).await.unwrap().unwrap();
    });
}

fn a_lock_that_is_dropped_at_any_point_is_given_up(r: Rank) {
    let handle = r.ep.into_handle().unwrap();
    runtime().block_on(async {
        let window = handle.alloc_window(&r.world, 8, Sharing::new()).await.unwrap();
        for micros in (0..40).map(|step| 25 * step) {
            let attempt = handle.timeout(
                Duration::from_micros(micros),
                handle.lock(&window, 1, LockMode::Exclusive),
            );
            if let Ok(lock) = attempt.await {
                let _ = poll_once(lock.unwrap().unlock());
            }
        }
        for _ in 0..2 {
            let lock = handle
                .timeout(PATIENCE, handle.lock(&window, 1, LockMode::Exclusive))
                .await
                .unwrap();
            lock.unwrap().unlock().await.unwrap();
            handle.fence(&window).await.unwrap();
        }
        handle.free_window(window).await.unwrap();
    });
}

fn a_persistent_receive_gives_its_messages_in_place(r: Rank) {
    let handle = r.ep.into_handle().unwrap();
    runtime().block_on(async {
        let read = |tag: u64| {
            let mut packed = handle
                .recv_many(Op::recv_many(Match::tag(tag), vec![0u8; 20 * 104], SHORT))
                .unwrap();
            spawn(async move {
                let mut count = 0;
                while let Some(message) = packed.recv().await {
                    assert!(message.unwrap().0 == pattern(SHORT, tag + count));
                    count += 1;
                }
                (count, packed.take_buffer::<Vec<u8>>().unwrap().len())
            })
        };
        let readers = [read(0), read(100)];
        drop(handle.recv_many(Op::recv_many(Match::tag(7), vec![0u8; 64], 8)).unwrap());
        handle.run(Op::barrier(&r.world)).await.0.unwrap();
        for (tag, count) in (0..20).flat_map(|count| [(0, count), (100, count)]) {
            handle.send(r.other, tag, Bytes::from(pattern(SHORT, tag + count))).await.unwrap();
        }
        handle.send(r.other, 7, "next").await.unwrap();
        for reader in readers {
            assert_eq!(reader.await.unwrap(), (20, 20 * 104));
        }
        assert_eq!(handle.recv_vec::<u8>(Match::tag(7)).await.unwrap().0, b"next");

        let segment = handle.alloc_segment(64, Sharing::new()).unwrap();
        let refused = handle
            .recv_many(Op::recv_many(Match::any(), segment.range(..).unwrap(), 8))
            .unwrap_err();
        assert_eq!(refused.error().kind(), ErrorKind::InvalidInput);
        let mut endless = handle.recv_many(Op::recv_many(Match::any(), vec![0u8; 64], 8)).unwrap();
        handle.run(Op::barrier(&r.world)).await.0.unwrap();
        if r.rank == 0 {
            assert_eq!(kind_of(endless.recv().await.unwrap()), ErrorKind::PeerLost);
        } else {
            handle.close(PATIENCE).await.unwrap();
        }
        assert!(endless.recv().await.is_none());
    });
}

fn counters_prepared_operations_claims_and_sharing_are_spawned(r: Rank) {
    let handle = r.ep.into_handle().unwrap();
    runtime().block_on(async {
        let segment = handle.share_owned(vec![0u8; 8], Sharing::new()).unwrap();
        let key = handle.grant_to(r.other, &segment, .., Rights::ALL).unwrap();
        let sent = spawn(handle.send(r.other, 1, key.to_bytes()));
        let claim = spawn(handle.claim(Match::tag(1))).await.unwrap().unwrap();
        let (_, bytes) = spawn(handle.run(Op::recv_claimed(claim, matchwire::Fresh::<u8>::new())))
            .await
            .unwrap();
        sent.await.unwrap().unwrap();
        let remote =
            spawn(handle.attach(&Key::from_bytes(&bytes).unwrap())).await.unwrap().unwrap();
        let counter = handle.alloc_counter(CountUnit::Operations);
        handle.post_to(counter, Op::put(remote.at(0), b"a static")).unwrap();
        spawn(handle.wait_count(counter, 1)).await.unwrap().unwrap();
        spawn(handle.flush(Flush::All)).await.unwrap().unwrap();

        let mut sum = handle
            .prepare(Op::allreduce(&r.world, [0u32], Reduce::Sum).source_buffer(&[4u32]))
            .unwrap();
        for _ in 0..3 {
            handle.start(&mut sum).unwrap();
            if poll_once(handle.finish(&mut sum)).is_pending() {
                handle.finish(&mut sum).await.unwrap();
            }
            assert_eq!(sum.buffer(), Some(&([8], &[4])));
        }
        assert_eq!(
            spawn(handle.reclaim_owned::<Vec<u8>>(segment)).await.unwrap().unwrap(),
            b"a static"
        );
        handle.run(Op::barrier(&r.world)).await.0.unwrap();
        spawn(handle.close(PATIENCE)).await.unwrap().unwrap();
    });
}
