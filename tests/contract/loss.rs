//! A peer that dies.

use matchwire::{ErrorKind, Fresh, Level, Match, Op, Result};

use crate::harness::*;

on_every_provider! {
    every_kind_of_operation_fails_by_name_and_the_survivors_go_on: Job::of(3).losing(2),
    a_peer_that_is_merely_awaited_is_watched: Job::of(3).losing(2),
    what_had_arrived_stays_matchable: Job::of(2).losing(1),
    a_death_in_the_middle_of_a_transfer_ends_it_both_ways: Job::of(2).losing(1),
}

#[track_caller]
fn names<T: std::fmt::Debug>(r: &Rank, rank: usize, result: Result<T>) {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(r.world.peer(rank))));
    assert!(error.to_string().starts_with(&format!("rank {rank} ")), "{error}");
}

fn every_kind_of_operation_fails_by_name_and_the_survivors_go_on(mut r: Rank) {
    r.barrier();
    if r.rank == 2 {
        r.stage.raise("computing");
        (0..2).for_each(|rank| r.stage.await_flag(&format!("posted-{rank}")));
        r.stage.die();
    }
    r.stage.await_flag("computing");
    let (victim, friend) = (r.world.peer(2), r.world.peer(1 - r.rank));
    let (from, registered) = (Match::tag(1).from(victim), r.ep.alloc(LONG).unwrap());
    let wildcard = r.ep.post(Op::recv(Match::tag(1), Fresh::<u8>::new())).unwrap();
    let ids = [
        r.ep.post(Op::recv(from, vec![0u8; 8])).unwrap(),
        r.ep.post(Op::recv_many(from, vec![0u8; 64], 8)).unwrap(),
        r.ep.post(Op::send(victim, 1, pattern(8, 0)).until(Level::Delivered)).unwrap(),
        r.ep.post(Op::send(victim, 1, pattern(8, 0)).until(Level::Matched)).unwrap(),
        r.ep.post(Op::send(victim, 1, pattern(LONG, 0))).unwrap(),
        r.ep.post(Op::send(victim, 1, registered)).unwrap(),
    ];
    let mut prepared = r.ep.prepare(Op::recv(from, vec![0u8; 8])).unwrap();
    r.ep.start(&mut prepared).unwrap();
    r.stage.raise(&format!("posted-{}", r.rank));
    // This fills the queue to the victim, and then blocks.
    let flood = (0..1_000_000).try_for_each(|_| r.ep.send(victim, 1, &[0u8; 64]));
    names(&r, 2, flood);
    for id in ids {
        let mut done = r.ep.wait(id).unwrap();
        names(&r, 2, done.result());
        assert!(
            done.take_vec::<u8>().is_some() || done.take_buf().is_some_and(|buf| buf.len() == LONG)
        );
    }
    let later = [r.ep.finish(&mut prepared), r.ep.probe(from), r.ep.recv(from, &mut [0u8])];
    later.into_iter().for_each(|result| names(&r, 2, result));
    r.ep.send(friend, 1, &pattern(LONG, 5)).unwrap();
    assert!(r.ep.wait(wildcard).unwrap().take_vec::<u8>().unwrap() == pattern(LONG, 5));
    r.ep.close(PATIENCE).unwrap();
}

fn a_peer_that_is_merely_awaited_is_watched(mut r: Rank) {
    let from = Match::any().from(r.world.peer(2));
    let result = match r.rank {
        0 => {
            let id = r.ep.post(Op::recv(from, vec![0u8])).unwrap();
            r.stage.raise("waiting");
            r.ep.wait(id).unwrap().result().inspect_err(|_| r.stage.raise("dead"))
        }
        1 => {
            r.stage.await_flag("dead");
            r.ep.probe(from)
        }
        _ => {
            r.stage.await_flag("waiting");
            r.stage.die()
        }
    };
    names(&r, 2, result);
}

fn what_had_arrived_stays_matchable(mut r: Rank) {
    if r.rank == 1 {
        r.ep.post(Op::send(r.other, 1, pattern(LONG, 1))).unwrap();
        (2..6).for_each(|tag| r.ep.send(r.other, tag, &pattern(5000, tag)).unwrap());
        r.stage.await_flag("arrived");
        r.stage.die();
    }
    r.ep.probe(r.from(5)).unwrap();
    r.stage.raise("arrived");
    let result = r.ep.recv(r.from(9), &mut [0u8]);
    names(&r, 1, result);
    (2..6).rev().for_each(|tag| _ = r.expect(r.from(tag), 5000, tag));
    // Only the header of this one had come.
    let result = r.ep.recv(Match::any(), &mut [0u8]);
    names(&r, 1, result);
    assert_eq!(r.ep.try_probe(Match::any()).unwrap(), None);
}

fn a_death_in_the_middle_of_a_transfer_ends_it_both_ways(mut r: Rank) {
    const LEN: usize = 256 << 20;
    let send = r.ep.post(Op::send(r.other, 1, vec![0u8; LEN])).unwrap();
    r.ep.probe(r.from(1)).unwrap();
    r.barrier();
    let recv = r.ep.post(Op::recv(r.from(1), vec![0u8; LEN])).unwrap();
    // Neither transfer can go on while the other rank makes no progress, so they take turns.
    for turn in 0..4 {
        if turn % 2 == r.rank {
            r.ep.progress();
            r.stage.raise(&turn.to_string());
        }
        r.stage.await_flag(&turn.to_string());
    }
    if r.rank == 1 {
        r.stage.die();
    }
    for id in [send, recv] {
        let result = r.ep.wait(id).unwrap().result();
        names(&r, 1, result);
    }
}
