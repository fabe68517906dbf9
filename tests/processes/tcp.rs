//! What the `tcp` provider promises beyond the contract: few system calls, and work while the program computes.

use matchwire::{Atomics, Layout, Level, Match, Op, Reduce, Rights, Sharing};

use crate::harness::{processes::eventually, *};

on! { [tcp = "tcp"]
    a_burst_takes_few_writes_and_leaves_while_its_sender_computes: Job::of(2),
    more_than_the_sockets_hold_leaves_while_both_compute: Job::of(2),
    every_kind_of_access_completes_on_a_target_that_computes: Job::of(2),
    an_access_gets_past_a_long_message_that_the_target_is_not_reading: Job::of(2),
    data_that_is_sent_before_its_cts_lands_once_or_is_sent_again: Job::of(2),
}

on! { [tcp]
    idle_peers_cost_the_shm_path_no_system_call: Job::of(3).set("port", "255").set("wait", "spin").set_on(2, "node", "far"),
}

fn count(r: &Rank, name: &str) -> u64 {
    r.ep.statistics().providers().find(|(found, _)| *found == name).unwrap().1
}

fn a_burst_takes_few_writes_and_leaves_while_its_sender_computes(mut r: Rank) {
    const BURST: u64 = 500;
    let mut fewest = u64::MAX;
    // A sender that loses its core for a while writes more often, so the best round counts.
    for round in 0..20 {
        r.barrier();
        if r.rank == 0 {
            let before = count(&r, "socket_writes");
            (0..BURST).for_each(|n| r.ep.send(r.other, 1, &[n]).unwrap());
            r.stage.await_flag(&round.to_string());
            fewest = fewest.min(count(&r, "socket_writes") - before);
        } else {
            (0..BURST).for_each(|n| assert_eq!(r.ep.recv_vec::<u64>(r.from(1)).unwrap().0, [n]));
            r.stage.raise(&round.to_string());
        }
    }
    assert!(r.rank == 1 || fewest < BURST / 10, "{fewest}");
}

fn more_than_the_sockets_hold_leaves_while_both_compute(mut r: Rank) {
    const LEN: usize = 12 << 20;
    let id = r.ep.post(Op::recv(r.from(1), vec![0u8; LEN])).unwrap();
    r.barrier();
    let send = r.ep.post(Op::send(r.other, 1, pattern(LEN, r.rank as u64))).unwrap();
    if r.rank == 1 {
        r.ep.wait(send).unwrap().result().unwrap();
        r.stage.raise("sent");
        r.stage.await_flag("received");
    }
    assert!(r.ep.wait(id).unwrap().take_vec::<u8>().unwrap() == pattern(LEN, 1 - r.rank as u64));
    r.stage.raise("received");
    r.barrier();
}

fn every_kind_of_access_completes_on_a_target_that_computes(mut r: Rank) {
    const WORDS: usize = 3 << 20;
    let (segment, remote) = r.first_ranks_segment(8 * WORDS, Sharing::new().atomics(Atomics::All));
    if let Some(segment) = segment {
        r.stage.await_flag("done");
        assert_eq!([0, 8, 16].map(|at| segment.load::<u64>(at).unwrap()), [17, 7, 12]);
        return assert_eq!(r.ep.recv_vec::<u8>(Match::tag(4)).unwrap().0, b"kept");
    }
    assert!(!remote.needs_progress(Rights::ALL));
    r.ep.send(r.other, 4, "kept").unwrap();
    r.ep.put(remote.at(0), &vec![3u64; WORDS]).unwrap();
    r.ep.accumulate(remote.at(0), &vec![4u64; WORDS], Reduce::Sum).unwrap();
    let every_other = Layout::strided::<u64>(0, 1, &[(WORDS / 2, 2)]).unwrap();
    r.ep.accumulate(remote.at(0).layout(&every_other), &vec![5u64; WORDS / 2], Reduce::Sum)
        .unwrap();
    let mut words = vec![0u64; WORDS];
    r.ep.run_timeout(Op::get(remote.at(0), &mut words), PATIENCE).0.unwrap();
    assert!(words.chunks(2).all(|pair| pair == [12, 7]));
    assert_eq!(r.ep.fetch_add(remote.at(0), 5u64).unwrap(), 12);
    r.stage.raise("done");
}

fn an_access_gets_past_a_long_message_that_the_target_is_not_reading(mut r: Rank) {
    const LEN: usize = 64 << 20;
    let (segment, remote) = r.first_ranks_segment(8, Sharing::new());
    if let Some(segment) = segment {
        r.ep.probe(r.from(1)).unwrap();
        let id = r.ep.post(Op::recv(r.from(1), vec![0u8; LEN])).unwrap();
        r.stage.await_flag("done");
        assert_eq!(segment.load::<u64>(0).unwrap(), 9);
        return assert!(r.ep.wait(id).unwrap().take_vec::<u8>().unwrap() == pattern(LEN, 1));
    }
    r.ep.send(r.other, 1, &pattern(LEN, 1)).unwrap();
    r.ep.put(remote.at(0), &[9u64]).unwrap();
    r.stage.raise("done");
}

/// A sender expects its peer to do as it last did, so each way of receiving follows each other.
fn data_that_is_sent_before_its_cts_lands_once_or_is_sent_again(mut r: Rank) {
    let mut rng = fastrand::Rng::with_seed(r.seed);
    for mark in 0..300 {
        let len = [20_000, 1 << 20, (1 << 20) + 1, 1_500_000][rng.usize(..4)];
        let level = [Level::Reusable, Level::Delivered, Level::Matched][rng.usize(..3)];
        let room = if rng.u8(..4) == 0 { rng.usize(..len) } else { len };
        let is_posted_first = rng.u8(..3) > 0;
        if r.rank == 0 {
            r.barrier();
            r.ep.run(Op::send(r.other, 1, &pattern(len, mark)).until(level)).0.unwrap();
            continue;
        }
        if !is_posted_first {
            r.barrier();
            r.ep.probe(r.from(1)).unwrap();
        }
        let id = r.ep.post(Op::recv(r.from(1), vec![0u8; room])).unwrap();
        if is_posted_first {
            r.barrier();
        }
        let mut done = r.ep.wait(id).unwrap();
        assert_eq!(done.result().is_ok(), room == len);
        assert!(done.take_vec::<u8>().unwrap() == pattern(len, mark)[..room], "message {mark}");
    }
}

fn idle_peers_cost_the_shm_path_no_system_call(mut r: Rank) {
    r.barrier();
    if r.rank == 2 {
        return r.stage.await_flag("measured");
    }
    assert_eq!(r.ep.provider(r.world.peer(2)), Some("tcp"));
    let near = r.world.peer(1 - r.rank);
    // The program looks at its sockets until the control thread has seen that they are idle.
    eventually(|| {
        let before = count(&r, "socket_polls");
        r.ep.progress();
        (count(&r, "socket_polls") == before).then_some(())
    });
    let before = count(&r, "socket_polls");
    for n in 0..100u64 {
        r.ep.send(near, 1, &[n]).unwrap();
        assert_eq!(r.ep.recv_vec::<u64>(Match::tag(1)).unwrap().0, [n]);
    }
    assert_eq!(count(&r, "socket_polls"), before);
    r.ep.send_recv(Op::send(near, 2, &NOTHING), Op::recv(Match::tag(2), &mut [0u8])).unwrap();
    r.stage.raise("measured");
}
