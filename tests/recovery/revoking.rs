//! Revoking a group.

use matchwire::{Channel, CountUnit, ErrorKind, Level, Match, Op};

use crate::harness::*;

on_every_provider! {
    every_pending_and_later_operation_fails_on_every_member: Job::of(3),
    the_news_passes_members_that_are_dead: Job::of(6).losing_the_doomed(),
    revoking_the_world_ends_waits_on_the_default_channel_alone: Job::of(2),
}

in_processes! {
    revoking_the_world_spares_peers_from_outside: Job::of(1),
}

fn every_pending_and_later_operation_fails_on_every_member(mut r: Rank) {
    let group = r.ep.duplicate(&r.world).unwrap();
    let channel = group.channel();
    let never = r.ep.alloc_counter(CountUnit::Operations);
    let send = |tag, len| Op::send(r.other, tag, vec![0u8; len]).channel(channel);
    let registered = r.ep.alloc(LONG).unwrap();
    let mut ids = vec![
        r.ep.post(Op::recv(Match::tag(1).channel(channel), vec![0u8; 8])).unwrap(),
        r.ep.post(Op::recv(Match::tag(1).from(r.other).channel(channel), vec![0u8; LONG])).unwrap(),
        r.ep.post(Op::recv_many(Match::tag(2).channel(channel), vec![0u8; 64], 8)).unwrap(),
        r.ep.post(send(3, LONG)).unwrap(),
        r.ep.post(send(3, SHORT).until(Level::Matched)).unwrap(),
        r.ep.post(send(3, SHORT).after(never, 1)).unwrap(),
        r.ep.post(Op::send(r.other, 3, registered).channel(channel)).unwrap(),
        r.ep.post(Op::send(r.ep.me(), 3, vec![0u8; LONG]).channel(channel).until(Level::Matched))
            .unwrap(),
    ];
    if r.rank != 0 {
        ids.push(r.ep.post(Op::barrier(&group)).unwrap());
    }
    r.stage.raise(&format!("posted-{}", r.rank));
    if r.rank == 0 {
        (1..3).for_each(|rank| r.progress_until(&format!("posted-{rank}")));
        r.ep.revoke_group(&group).unwrap();
    }
    let waiting = Match::tag(9).channel(channel);
    assert_eq!(kind_of(r.ep.probe(waiting)), ErrorKind::GroupRevoked);
    for (place, id) in ids.into_iter().enumerate() {
        let error = r.ep.wait(id).unwrap().result().unwrap_err();
        assert_eq!(
            (error.kind(), error.peer()),
            (ErrorKind::GroupRevoked, Some(r.world.peer(0))),
            "{place}: {error}"
        );
    }
    assert_eq!(
        kind_of(r.ep.run(Op::send(r.other, 1, &[0u8]).channel(channel)).0),
        ErrorKind::GroupRevoked
    );
    assert_eq!(kind_of(r.ep.recv(waiting, &mut [0u8])), ErrorKind::GroupRevoked);
    assert_eq!(kind_of(r.ep.barrier(&group)), ErrorKind::GroupRevoked);
    r.ep.check_invariants();
    let fresh = r.ep.shrink(&group).unwrap();
    r.ep.barrier(&fresh).unwrap();
    r.barrier();
    r.ep.barrier(&r.world).unwrap();
    assert_eq!(r.ep.statistics().total().unexpected(), 0);
}

/// The ranks that die are all those that rank 0 tells at first.
fn the_news_passes_members_that_are_dead(mut r: Rank) {
    if [1, 2, 4].contains(&r.rank) {
        r.stage.raise(&format!("doomed-{}", r.rank));
        r.stage.die();
    }
    if r.rank == 0 {
        r.ep.revoke_group(&r.world).unwrap();
    }
    assert_eq!(kind_of(r.ep.recv(Match::any(), &mut [0u8])), ErrorKind::GroupRevoked);
    r.stage.raise(&format!("heard-{}", r.rank));
    r.progress_until("heard-3");
    r.progress_until("heard-5");
}

fn revoking_the_world_ends_waits_on_the_default_channel_alone(mut r: Rank) {
    let private = Channel::new(3);
    let spared = r.ep.post(Op::recv(Match::any().channel(private), vec![0u8])).unwrap();
    if r.rank == 0 {
        r.ep.revoke_group(&r.world).unwrap();
    }
    assert_eq!(kind_of(r.ep.recv(r.from(1), &mut [0u8])), ErrorKind::GroupRevoked);
    r.ep.run(Op::send(r.other, 1, &[7u8]).channel(private)).0.unwrap();
    assert_eq!(r.ep.wait(spared).unwrap().take_vec(), Some(vec![7u8]));
}

fn revoking_the_world_spares_peers_from_outside(r: Rank) {
    let mut outsider = r.open("s");
    let (mut ep, world) = r.outsider("s").index(1).init().unwrap();
    let peer = ep.connect(&outsider.address());
    ep.revoke_group(&world).unwrap();
    ep.send(peer, 1, "still").unwrap();
    assert_eq!(outsider.recv_vec::<u8>(Match::any()).unwrap().0, b"still");
    assert_eq!(kind_of(ep.send(ep.me(), 1, "no")), ErrorKind::GroupRevoked);
}
