//! A service knows its clients: who they are, which keys they have, and when they are evicted.

use std::collections::HashSet;

use matchwire::{
    Endpoint, ErrorKind, Identity, Key, Match, Op, Peer, PeerEvent, Remote, Result, Rights, Sharing,
};

use crate::harness::{executor::block_on, *};

on_real_providers! {
    a_server_knows_and_admits_its_callers: Job::of(1),
    an_evicted_client_can_tell_and_its_key_ends_with_it: Job::of(1),
    a_server_stops_listening_and_drains: Job::of(1),
}

on_every_path! {
    a_key_for_one_peer_works_for_no_other: Job::of(3),
}

on_every_provider! {
    abandoned_replies_are_discarded_before_and_after_they_come: Job::of(2),
}

in_processes! {
    a_policy_that_panics_refuses_and_a_long_credential_is_refused: Job::of(1),
}

fn policy(caller: &Identity) -> Result<(), String> {
    if caller.credential().starts_with(b"friend") { Ok(()) } else { Err("only friends".to_owned()) }
}

fn a_server_knows_and_admits_its_callers(r: Rank) {
    let mut server = r.outsider("s").listen("127.0.0.1:0").admit(policy).open().unwrap();
    let place = server.listening().unwrap();
    server.poll_peer_event();
    let mut stranger = r.outsider("s").credential("foe").open().unwrap();
    let error = stranger.dial(place).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Rejected && error.to_string().contains("only friends"),
        "{error}"
    );
    let peer = stranger.connect(&server.address());
    assert_eq!(kind_of(stranger.recv(Match::any().from(peer), &mut [0u8])), ErrorKind::PeerLost);
    assert!(server.poll_peer_event().is_none());

    let credential = [&b"friend"[..], &[0xff; 4090]].concat();
    let mut client = r.outsider("s").credential(credential.clone()).open().unwrap();
    client.dial(place).unwrap();
    let PeerEvent::Joined(caller) = server.wait_peer_event().unwrap() else { panic!() };
    drop(client);
    assert!(matches!(server.wait_peer_event().unwrap(), PeerEvent::Left(..)));
    let identity = server.identity(caller).unwrap();
    assert_eq!(identity.credential(), credential);
    match identity.address() {
        Some(address) => assert!(address.ip().is_loopback() && identity.user().is_none()),
        None => assert_eq!(
            (identity.user(), identity.process()),
            (Some(rustix::process::geteuid().as_raw()), Some(std::process::id()))
        ),
    }
}

fn an_evicted_client_can_tell_and_its_key_ends_with_it(r: Rank) {
    let server = r.outsider("s").listen("127.0.0.1:0").open().unwrap().into_handle().unwrap();
    let place = server.listening().unwrap();
    let segment = server.alloc_segment(8, Sharing::new()).unwrap();
    let greet = |client: &mut Endpoint| -> (Peer, Peer) {
        let peer = client.dial(place).unwrap();
        client.send(peer, 1, &NOTHING).unwrap();
        (peer, block_on(server.recv_vec::<u8>(Match::any())).unwrap().1.peer())
    };
    let mut client = r.open("s");
    let (peer, caller) = greet(&mut client);
    let key = server.grant_to(caller, &segment, .., Rights::ALL).unwrap();
    let remote = client.attach(&key).unwrap();
    client.put(remote.at(0), &[1u64]).unwrap();

    server.disconnect(caller).unwrap();
    let error = client.get(remote.at(0), &mut [0u8]).unwrap_err();
    assert!(error.is_eviction() || error.kind() == ErrorKind::Revoked, "{error}");
    let error = client.recv(Match::any().from(peer), &mut [0u8]).unwrap_err();
    assert!(error.kind() == ErrorKind::PeerLost && error.is_eviction(), "{error}");
    assert_eq!(kind_of(server.grant_to(caller, &segment, .., Rights::ALL)), ErrorKind::PeerLost);
    let (peer, _) = greet(&mut client);
    let again = client.attach(&key).and_then(|remote| client.put(remote.at(0), &[2u64]));
    assert_eq!((kind_of(again), segment.load::<u64>(0).unwrap()), (ErrorKind::Revoked, 1));

    block_on(server.close(PATIENCE)).unwrap();
    let error = client.recv(Match::any().from(peer), &mut [0u8]).unwrap_err();
    assert!(error.kind() == ErrorKind::PeerLost && !error.is_eviction(), "{error}");
}

fn a_server_stops_listening_and_drains(r: Rank) {
    let server = r.outsider("s").listen("127.0.0.1:0").open().unwrap().into_handle().unwrap();
    let place = server.listening().unwrap();
    let mut requests = server.messages(Match::any(), matchwire::Fresh::<u8>::new());
    let mut client = r.open("s");
    let peer = client.dial(place).unwrap();
    client.send(peer, 1, "first").unwrap();
    assert_eq!(block_on(requests.recv()).unwrap().unwrap().0, b"first");
    server.stop_listening();
    assert_eq!(server.listening(), None);

    let mut late = r.open("s");
    assert_eq!(kind_of(late.dial(place)), ErrorKind::Unreachable);
    let refused = late.connect(&server.address());
    assert_eq!(kind_of(late.recv(Match::any().from(refused), &mut [0u8])), ErrorKind::PeerLost);
    client.send(peer, 1, "last").unwrap();
    drop(client);
    assert_eq!(block_on(requests.recv()).unwrap().unwrap().0, b"last");
    assert_eq!(kind_of(block_on(requests.recv()).unwrap()), ErrorKind::PeerLost);
    assert!(block_on(requests.recv()).is_none());
}

fn a_key_for_one_peer_works_for_no_other(mut r: Rank) {
    if r.rank == 0 {
        let segment = r.ep.alloc_segment(8, Sharing::new()).unwrap();
        let key = r.ep.grant_to(r.world.peer(1), &segment, .., Rights::ALL).unwrap();
        let other = r.ep.grant(&segment, .., Rights::ALL).unwrap();
        assert_eq!(
            HashSet::from([key.clone(), Key::from_bytes(&key.to_bytes()).unwrap(), other]).len(),
            2
        );
        (1..3).for_each(|rank| r.ep.send(r.world.peer(rank), 1, key.to_bytes()).unwrap());
        r.barrier();
        return assert_eq!(segment.load::<u64>(0).unwrap(), 1);
    }
    let bytes = r.ep.recv_vec::<u8>(Match::tag(1)).unwrap().0;
    let mut write =
        |key: &Key| r.ep.attach(key).and_then(|remote: Remote| r.ep.put(remote.at(0), &[r.rank]));
    let key = Key::from_bytes(&bytes).unwrap();
    if r.rank == 1 {
        write(&key).unwrap();
    } else {
        assert_eq!(kind_of(write(&key)), ErrorKind::Forbidden);
        let for_anybody = forge(&bytes, 4, |flags| flags << 24 >> 24);
        assert!(matches!(kind_of(write(&for_anybody)), ErrorKind::Forbidden | ErrorKind::Revoked));
    }
    r.barrier();
}

fn abandoned_replies_are_discarded_before_and_after_they_come(mut r: Rank) {
    if r.rank == 0 {
        r.ep.discard_next(r.from(1)).unwrap();
        r.ep.discard_next(r.from(2)).unwrap();
        let never = r.ep.discard_next(r.from(5)).unwrap();
        r.ep.cancel(never);
    }
    r.barrier();
    if r.rank == 1 {
        for (tag, len) in [(1, SHORT), (2, LONG), (3, SHORT), (4, LONG), (5, SHORT)] {
            r.ep.post(Op::send(r.other, tag, pattern(len, tag))).unwrap();
        }
        return (0..5).for_each(|_| _ = r.ep.wait_next().unwrap().result().unwrap());
    }
    r.ep.probe(r.from(5)).unwrap();
    r.ep.discard_next(r.from(3)).unwrap();
    r.ep.discard_next(r.from(4)).unwrap();
    r.expect(Match::any(), SHORT, 5);
    assert_eq!(kind_of(r.ep.recv(Match::any().from(r.other), &mut [0u8])), ErrorKind::PeerLost);
}

fn a_policy_that_panics_refuses_and_a_long_credential_is_refused(r: Rank) {
    let server = r
        .outsider("s")
        .listen("127.0.0.1:0")
        .admit(|_| panic!("a policy of the program's"))
        .open()
        .unwrap();
    for _ in 0..2 {
        assert_eq!(kind_of(r.open("s").dial(server.listening().unwrap())), ErrorKind::Rejected);
    }
    assert_eq!(kind_of(r.outsider("s").credential(vec![0; 4097]).open()), ErrorKind::InvalidInput);
}
