//! Listening on a port, and dialling it.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    process::Command,
    time::Duration,
};

use matchwire::{Builder, Endpoint, ErrorKind, Match, Peer, PeerEvent, Rights, Sharing};
use procfs::{net::TcpState, process::Process};
use rustix::net::{AddressFamily, SocketType};

use crate::harness::{devices::has_fabric, executor::block_on, processes::Running, *};

on_real_providers! {
    a_restarted_server_is_reached_at_the_same_place: Job::of(1),
}

in_processes! {
    nothing_listens_beyond_loopback_unasked: Job::of(1),
    strangers_are_refused_and_hold_few_descriptors: Job::of(1),
    a_flood_of_strangers_keeps_no_honest_caller_out: Job::of(1),
    a_vanished_machine_is_found_by_keepalive: Job::of(1).after(|_| leave_the_network()),
}

fn builder() -> Builder {
    Builder::new().secret("s").set("interface", "lo")
}

fn server() -> Endpoint {
    builder().set("provider", "shm").listen("127.0.0.1:0").open().unwrap()
}

/// Returns the client, as the server knows it.
pub(super) fn greet(client: &mut Endpoint, peer: Peer, server: &mut Endpoint) -> Peer {
    client.send(peer, 1, "hello").unwrap();
    let (bytes, envelope) = server.recv_vec::<u8>(Match::tag(1)).unwrap();
    assert_eq!(bytes, b"hello");
    envelope.peer()
}

fn a_restarted_server_is_reached_at_the_same_place(r: Rank) {
    // No other test could take the port at this address while it is free.
    let (mut place, mut client, mut peers) = ("127.0.0.77:0".to_owned(), r.open("s"), Vec::new());
    for _ in 0..2 {
        let mut server = r.outsider("s").listen(&place).open().unwrap();
        place = server.listening().unwrap().to_string();
        let peer = client.dial(&place).unwrap();
        assert!(!peers.contains(&peer) && client.dial(&place).unwrap() == peer);
        peers.push(peer);
        greet(&mut client, peer, &mut server);
        assert_eq!(kind_of(r.open("t").dial(&place)), ErrorKind::Rejected);
        drop(server);
        assert_eq!(kind_of(client.probe(Match::any().from(peer))), ErrorKind::PeerLost);
        assert_eq!(kind_of(client.dial(&place)), ErrorKind::Unreachable);
    }
}

#[test]
fn the_two_ends_use_the_best_provider_that_they_share() {
    let mut server = builder().listen("localhost:0").open().unwrap();
    let far = builder().set("node", "elsewhere").listen("127.0.0.1:0").open().unwrap();
    let (mut client, place) = (builder().open().unwrap(), server.listening().unwrap());
    let peer = client.dial(place).unwrap();
    assert_eq!(client.provider(peer), Some("shm"));
    greet(&mut client, peer, &mut server);

    // The client opens its network provider only now, after it has made a key.
    let segment = client.alloc_segment(8, Sharing::new()).unwrap();
    let (key, client) =
        (client.grant(&segment, .., Rights::ALL).unwrap(), client.into_handle().unwrap());
    let (peer, mut far) = (block_on(client.dial(far.listening().unwrap())).unwrap(), far);
    assert_eq!(client.provider(peer), Some("tcp"));
    assert!(matches!(far.wait_peer_event().unwrap(), PeerEvent::Joined(_)));
    let remote = far.attach(&key).unwrap();
    far.put(remote.at(0), &[7u8]).unwrap();
    assert_eq!(contents(&segment)[0], 7);

    let error = builder()
        .set("provider", "shm")
        .open()
        .unwrap()
        .dial(far.listening().unwrap())
        .unwrap_err();
    assert!(error.to_string().contains("no provider connects (tcp: MATCHWIRE_PROVIDER"), "{error}");
}

#[test]
fn listening_needs_a_secret_and_a_free_port() {
    for builder in [Builder::new(), Builder::new().secret("")] {
        assert!(
            builder
                .listen("127.0.0.1:0")
                .open()
                .unwrap_err()
                .to_string()
                .contains("needs a secret")
        );
    }
    let first = server();
    let error = builder().listen(first.listening().unwrap()).open().unwrap_err();
    assert!(error.to_string().contains("cannot listen at 127.0.0.1:"), "{error}");
}

fn nothing_listens_beyond_loopback_unasked(_: Rank) {
    let listeners = || {
        let me = Process::myself().unwrap();
        let sockets = Vec::from_iter(me.fd().unwrap().flatten().map(|file| file.target));
        let all = [me.tcp().unwrap(), me.tcp6().unwrap()].concat().into_iter();
        let own = all.filter(|at| {
            at.state == TcpState::Listen
                && sockets.contains(&procfs::process::FDTarget::Socket(at.inode))
        });
        Vec::from_iter(own.map(|at| at.local_address))
    };
    let _alone = Builder::new().secret("s").open().unwrap();
    assert_eq!(listeners(), []);
    let _server = Builder::new().secret("s").listen("127.0.0.1:0").open().unwrap();
    assert!(
        !listeners().is_empty() && listeners().iter().all(|at| at.ip().is_loopback()),
        "{:?}",
        listeners()
    );
}

/// A connection that has been accepted, and has read its challenge.
fn stranger(place: SocketAddr) -> TcpStream {
    let mut stream = TcpStream::connect(place).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut challenge = [0; 27];
    stream.read_exact(&mut challenge).unwrap();
    assert!(challenge.starts_with(b"mwdoor\x02\0\x11\0\0"));
    stream
}

fn strangers_are_refused_and_hold_few_descriptors(_: Rank) {
    let (mut server, descriptors) = (server(), || Process::myself().unwrap().fd_count().unwrap());
    let (place, before) = (server.listening().unwrap(), descriptors());
    // A hello with a nonce, an id, no wish for any one endpoint, no credential and a proof, which are all zeros.
    let wrong_proof = [&b"mwdoor\x02\0\x35\0\x01"[..], &[0; 52]].concat();
    let wrong_secret = b"mwdoor\x02\0\x02\0\x03\0";
    for (bytes, last_words) in [
        (&b"GET / HTTP/1.1\r\n\r\n"[..], &[][..]),
        (b"mwdoor\x09\0", &[]),
        (b"mwdoor\x02\0\xff\xff", &[]),
        (&wrong_proof, wrong_secret),
    ] {
        let mut stream = stranger(place);
        stream.write_all(bytes).unwrap();
        let mut answer = Vec::new();
        let ended = stream.read_to_end(&mut answer);
        assert!(ended.is_ok() || ended.unwrap_err().kind() == std::io::ErrorKind::ConnectionReset);
        assert_eq!(answer, last_words);
    }
    let silent = Vec::from_iter((0..400).map(|_| stranger(place)));
    assert!(descriptors() <= before + silent.len() + 130);
    let mut client = builder().open().unwrap();
    let peer = client.dial(place).unwrap();
    greet(&mut client, peer, &mut server);
}

/// The honest caller is on another address, and is slower than any number of strangers.
fn a_flood_of_strangers_keeps_no_honest_caller_out(_: Rank) {
    let server = builder().listen("127.0.0.1:0").open().unwrap();
    let place = server.listening().unwrap();
    let gateway = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = builder().set("keepalive", "100s").open().unwrap();
    std::thread::scope(|threads| {
        let dialling = threads.spawn(|| client.dial(gateway.local_addr().unwrap()));
        let (mut outer, _) = gateway.accept().unwrap();
        let inner = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        rustix::net::bind(&inner, &SocketAddr::from(([127, 0, 0, 2], 0))).unwrap();
        rustix::net::connect(&inner, &place).unwrap();
        let mut inner = TcpStream::from(inner);
        outer.write_all(&read_packet(&mut inner)).unwrap();
        let hello = read_packet(&mut outer);
        let _flood = Vec::from_iter((0..400).map(|_| stranger(place)));
        inner.write_all(&hello).unwrap();
        let welcome = read_packet(&mut inner);
        assert_eq!(welcome[10], 2, "it is no welcome");
        outer.write_all(&welcome).unwrap();
        // The link is made over the Unix socket, while the strangers are still there.
        dialling.join().unwrap().unwrap();

        let mut replayer = stranger(place);
        replayer.write_all(&hello).unwrap();
        assert_eq!(read_packet(&mut replayer)[10..], [3, 0], "a hello is good for one challenge");
    });
}

fn read_packet(stream: &mut TcpStream) -> Vec<u8> {
    let mut packet = vec![0; 10];
    stream.read_exact(&mut packet).unwrap();
    packet.resize(10 + usize::from(u16::from_le_bytes([packet[8], packet[9]])), 0);
    stream.read_exact(&mut packet[10..]).unwrap();
    packet
}

#[test]
fn what_is_no_endpoint_or_says_nothing_fails_a_dial() {
    let (listener, mut client) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), builder().open().unwrap());
    let place = listener.local_addr().unwrap();
    for (bytes, reason) in
        [(&b"SSH-2.0\r\n"[..], "different protocols"), (b"mwdoor\x01\x00", "versions 2 and 1")]
    {
        let error = std::thread::scope(|threads| {
            threads.spawn(|| listener.accept().unwrap().0.write_all(bytes).unwrap());
            client.dial(place).unwrap_err()
        });
        assert!(
            error.kind() == ErrorKind::Rejected && error.to_string().contains(reason),
            "{error}"
        );
    }
    assert_eq!(kind_of(client.dial_timeout(place, Duration::from_millis(5))), ErrorKind::TimedOut);
    assert_eq!(
        kind_of(builder().set("keepalive", "1s").open().unwrap().dial(place)),
        ErrorKind::Unreachable
    );
    assert_eq!(kind_of(client.dial("7000")), ErrorKind::InvalidInput);
}

/// Gives this thread, and those that it starts, a network of their own, if it may have one.
fn leave_the_network() {
    // SAFETY: it shares its descriptors as before.
    let _forbidden =
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) };
}

fn a_vanished_machine_is_found_by_keepalive(_: Rank) {
    let namespace = |task| std::fs::read_link(format!("/proc/{task}/ns/net")).unwrap();
    let name = "a_vanished_machine_is_found_by_keepalive";
    if !has_fabric(name)
        || !devices::can_run(
            name,
            namespace("self") != namespace("thread-self"),
            "a network namespace",
        )
    {
        return;
    }
    let lo = |state| {
        assert!(Command::new("ip").args(["link", "set", "lo", state]).status().unwrap().success())
    };
    lo("up");
    let builder = builder().set("provider", "fabric:tcp").set("keepalive", "1s");
    let mut server = builder.clone().listen("127.0.0.1:0").open().unwrap();
    // On one node, a Unix socket would outlast the network.
    let mut client = builder.set("node", "elsewhere").open().unwrap();
    let peer = client.dial(server.listening().unwrap()).unwrap();
    greet(&mut client, peer, &mut server);
    assert!(matches!(server.poll_peer_event(), Some(PeerEvent::Joined(_))));
    lo("down");
    let PeerEvent::Left(_, why) = server.wait_peer_event_timeout(PATIENCE).unwrap() else {
        panic!()
    };
    assert!(why.to_string().contains("its machine does not answer"), "{why}");
}

#[test]
fn the_cache_example_outlives_its_clients() {
    let example =
        std::path::Path::new(env!("CARGO_BIN_EXE_matchwire")).with_file_name("examples/cache");
    if devices::can_run(
        "the_cache_example_outlives_its_clients",
        example.exists(),
        "`cargo build --examples`",
    ) {
        let ended = Running::start(Command::new(example).arg("10")).finish();
        assert!(
            ended.status.success() && ended.stdout.contains("10 clients were killed"),
            "{ended:?}"
        );
    }
}
