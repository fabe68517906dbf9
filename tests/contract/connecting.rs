//! Who gets a connection, and how many.

use matchwire::{Address, Endpoint, ErrorKind, Match, Peer, Rights, Sharing};

use crate::{harness::*, service::churn::either_side_can_disconnect_and_the_client_come_back};

on_real_providers! {
    a_dial_never_returns_a_peer_that_either_side_has_disconnected: Job::of(1),
    either_side_can_disconnect_and_the_client_come_back: Job::of(1),
}

on! { [shm, tcp = "tcp", verbs = "verbs", fabric = devices::fabric()]
    calls_that_cross_make_one_connection: Job::of(1),
}

on_networks! {
    a_wrong_secret_and_a_restarted_peer_are_refused: Job::of(1),
}

fn a_wrong_secret_and_a_restarted_peer_are_refused(r: Rank) {
    let (mut server, mut client, mut stranger) = (r.open("s"), r.open("s"), r.open("t"));
    let refused = stranger.connect(&server.address());
    assert!(
        stranger.send(refused, 1, &NOTHING).unwrap_err().to_string().contains("different secrets")
    );
    let (before, segment) = (server.address(), server.alloc_segment(8, Sharing::new()).unwrap());
    let (old, key) = (client.connect(&before), server.grant(&segment, .., Rights::ALL).unwrap());
    let remote = client.attach(&key).unwrap();
    drop(server);
    let mut server = r.open("s");
    let new = client.connect(&server.address());
    assert_eq!(kind_of(client.probe(Match::any().from(old))), ErrorKind::PeerLost);
    assert_eq!(
        [kind_of(client.put(remote.at(0), &[1u8])), kind_of(client.attach(&key))],
        [ErrorKind::PeerLost; 2]
    );
    client.send(new, 1, "new").unwrap();
    assert_eq!(server.recv_vec::<u8>(Match::any()).unwrap().0, b"new");
    // What the old address would be, had the new endpoint been given the same port.
    const IDENTITY: usize = 13;
    let same_port =
        [&before.to_bytes()[..IDENTITY], &server.address().to_bytes()[IDENTITY..]].concat();
    let mut latecomer = r.open("s");
    let stale = latecomer.connect(&Address::from_bytes(&same_port).unwrap());
    assert!(
        latecomer.send(stale, 1, &NOTHING).unwrap_err().to_string().contains("another endpoint")
    );
}

fn calls_that_cross_make_one_connection(r: Rank) {
    let start = std::time::Instant::now();
    for _ in (0..200).take_while(|&round| round < 5 || start.elapsed().as_secs() < 2) {
        let (mut a, mut b) = (r.open("s"), r.open("s"));
        let (to_b, to_a) = (a.connect(&b.address()), b.connect(&a.address()));
        a.send(to_b, 1, "a").unwrap();
        b.send(to_a, 1, "b").unwrap();
        assert_eq!(a.recv_vec::<u8>(Match::any().from(to_b)).unwrap().0, b"b");
        assert_eq!(b.recv_vec::<u8>(Match::any().from(to_a)).unwrap().0, b"a");
    }
}

/// Returns the client, as the server knows it.
fn greet(client: &mut Endpoint, peer: Peer, server: &mut Endpoint) -> Peer {
    client.send(peer, 1, &NOTHING).unwrap();
    server.recv_timeout(Match::tag(1), &mut [0u8], PATIENCE).unwrap().peer()
}

fn a_dial_never_returns_a_peer_that_either_side_has_disconnected(r: Rank) {
    let mut server = r.outsider("s").listen("127.0.0.1:0").open().unwrap();
    let (place, mut client) = (server.listening().unwrap(), r.open("s"));
    let mut peer = client.dial(place).unwrap();
    for round in 0..if devices::rdma().is_empty() { 60 } else { 6 } {
        let known_as = greet(&mut client, peer, &mut server);
        assert_eq!(client.dial(place).unwrap(), peer);
        match round % 3 {
            0 => client.disconnect(peer).unwrap(),
            _ => server.disconnect(known_as).unwrap(),
        }
        let old = std::mem::replace(&mut peer, client.dial(place).unwrap());
        assert_ne!(peer, old);
    }
}
