//! Machines that cannot be reached or go silent, and peers that are only stopped.

use std::{
    io::{Read, Write},
    net::TcpListener,
    time::{Duration, Instant},
};

use matchwire::{Endpoint, ErrorKind, Level, Match, Op, Peer};
use rustix::process::{Pid, Signal, kill_process};

use super::lab::{Hosts, PROMPTLY, SINK_PLACE, builder, failure, greet};
use crate::harness::processes::{Running, eventually};

on_hosts! {
    a_failure_lists_each_address_with_its_reason: 2,
    a_failure_lists_each_provider_with_its_reason: 2,
    a_job_with_no_shared_network_ends_and_says_why: 2,
    a_machine_that_goes_silent_while_idle_is_lost: 2,
    a_machine_that_goes_silent_in_a_transfer_is_lost: 2,
    a_machine_that_goes_silent_in_the_handshake_is_lost: 2,
    a_stopped_peer_is_not_lost: 2,
    busy_and_idle_links_outlive_a_flap: 2,
    all_of_many_idle_links_with_a_silent_machine_are_lost: 2,
}

const BRIEF: (&str, &str) = ("keepalive", "1s");
const SILENCE: &str = "mute 0 eth0 10.9.0.2; mute 1 eth0 10.9.0.1";
/// More than the sockets of a link hold.
const HUGE: usize = 64 << 20;

fn a_failure_lists_each_address_with_its_reason(hosts: &Hosts) {
    hosts.build(
        "lan; mute 0 eth0 10.9.0.2
        address 1 eth0 10.1.0.2/24 10.2.0.2/24 fe80::2/64
        ip -n n0 route add prohibit 10.2.0.2",
    );
    let listener = hosts.open(1, &[("tcp_ports", "7000")]);
    let error = failure(&mut hosts.open(0, &[BRIEF]), &listener.address());
    for part in [
        "at 10.9.0.2:7000, no answer came",
        "at 10.1.0.2:7000, Network is unreachable",
        "at 10.2.0.2:7000, Permission denied",
        "[fe80::2]:7000 has no address here",
    ] {
        assert!(error.contains(part), "{error}");
    }
    assert!(!error.contains("process has ended"), "{error}");
}

fn a_failure_lists_each_provider_with_its_reason(hosts: &Hosts) {
    hosts.build("lan");
    let listener = hosts.open(1, &[]);
    let error = failure(&mut hosts.open(0, &[("provider", "shm")]), &listener.address());
    assert!(error.contains("at 10.9.0.2:") && error.contains("tcp: MATCHWIRE_PROVIDER"), "{error}");
}

fn a_job_with_no_shared_network_ends_and_says_why(hosts: &Hosts) {
    hosts.build("wire 0 eth0 1 eth0; address 0 eth0 10.1.0.1/24; address 1 eth0 10.1.1.1/24");
    let ended = hosts.job(2, "exec ip netns exec n$PMI_RANK", &[BRIEF]);
    let is_named =
        ended.stderr.contains("at 10.1.") && ended.stderr.contains("Network is unreachable");
    assert!(!ended.status.success() && is_named, "{ended:?}");
}

/// A client that has a link with a process on the other host.
struct Pair {
    sink: Running,
    client: Endpoint,
    peer: Peer,
}

impl Pair {
    fn new(hosts: &Hosts) -> Self {
        hosts.build("lan");
        let sink = hosts.start_sink();
        let mut client = hosts.open(0, &[BRIEF]);
        // A dial has only `keepalive`, which a busy machine can miss.
        let peer = eventually(|| client.dial(SINK_PLACE).ok());
        client.run(Op::send(peer, 1, "hello").until(Level::Matched)).0.unwrap();
        Self { sink, client, peer }
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.sink.child), signal).unwrap();
    }

    fn assert_lost(&mut self) {
        let start = Instant::now();
        let error = self.client.probe_timeout(Match::any().from(self.peer), PROMPTLY).unwrap_err();
        assert!(error.to_string().contains("its machine does not answer"), "{error}");
        assert!(start.elapsed() < Duration::from_secs(15));
    }
}

fn a_machine_that_goes_silent_while_idle_is_lost(hosts: &Hosts) {
    let mut pair = Pair::new(hosts);
    hosts.sh(SILENCE);
    pair.assert_lost();
}

fn a_machine_that_goes_silent_in_a_transfer_is_lost(hosts: &Hosts) {
    let mut pair = Pair::new(hosts);
    hosts.sh("on 0 tc qdisc add dev eth0 root tbf rate 8mbit burst 64k latency 100ms");
    let send = pair.client.post(Op::send(pair.peer, 1, vec![1u8; HUGE])).unwrap();
    eventually(|| {
        pair.client.progress();
        let queued = hosts.sh("on 0 ss -Htn state established | awk '{ print $2 }'");
        queued.trim().parse().is_ok_and(|bytes: usize| bytes > 10_000).then_some(())
    });
    hosts.sh(SILENCE);
    pair.assert_lost();
    assert_eq!(pair.client.wait(send).unwrap().result().unwrap_err().kind(), ErrorKind::PeerLost);
}

/// The caller's hello is never acknowledged, and the kernel sends no keepalive meanwhile.
fn a_machine_that_goes_silent_in_the_handshake_is_lost(hosts: &Hosts) {
    hosts.build("lan");
    let address = hosts
        .on(1, || builder(&[("tcp_ports", "7000"), ("interface", "eth0")]).open())
        .unwrap()
        .address();
    let listener = hosts.on(1, || TcpListener::bind("10.9.0.2:7000")).unwrap();
    let mut caller = hosts.open(0, &[("keepalive", "3s")]);
    let peer = caller.connect(&address);
    let (mut stream, _) = listener.accept().unwrap();
    hosts.sh("mute 0 eth0 10.9.0.2");
    stream.write_all(&[&b"mwdoor\x02\0\x11\0"[..], &[0; 17]].concat()).unwrap();
    let error = caller.probe_timeout(Match::any().from(peer), PROMPTLY).unwrap_err();
    assert!(error.to_string().contains("no answer came"), "{error}");
    stream.set_nonblocking(true).unwrap();
    assert!(stream.read(&mut [0]).is_err(), "the hello has arrived");
}

/// Endpoints on the second host, each with its handle at the hub on the first.
fn spokes(hosts: &Hosts, hub: &mut Endpoint, count: usize) -> Vec<(Endpoint, Peer)> {
    let spoke = |_| {
        let mut spoke = hosts.open(1, &[("keepalive", "30s")]);
        let peer = hub.connect(&spoke.address());
        greet(hub, peer, &mut spoke);
        (spoke, peer)
    };
    (0..count).map(spoke).collect()
}

fn busy_and_idle_links_outlive_a_flap(hosts: &Hosts) {
    hosts.build("lan");
    let mut hub = hosts.open(0, &[("keepalive", "10s")]);
    let mut spokes = spokes(hosts, &mut hub, 2);
    // A link is weakest just before its next probe.
    assert_eq!(
        hub.probe_timeout(Match::any(), Duration::from_millis(4500)).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    hosts.sh(SILENCE);
    hub.send(spokes[0].1, 9, "during").unwrap();
    let silence = hub.probe_timeout(Match::any(), Duration::from_millis(6500));
    hosts.sh("ip -n n0 neighbour del 10.9.0.2 dev eth0; ip -n n1 neighbour del 10.9.0.1 dev eth0");
    assert_eq!(silence.unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(spokes[0].0.recv_vec::<u8>(Match::tag(9)).unwrap().0, b"during");
    for (spoke, peer) in &mut spokes {
        greet(&mut hub, *peer, spoke);
    }
}

/// Only one of them is probed every second.
fn all_of_many_idle_links_with_a_silent_machine_are_lost(hosts: &Hosts) {
    hosts.build("lan");
    let mut hub = hosts.open(0, &[("keepalive", "3s")]);
    let spokes = spokes(hosts, &mut hub, 70);
    hosts.sh(SILENCE);
    for (_, peer) in &spokes {
        let error = hub.probe_timeout(Match::any().from(*peer), PROMPTLY).unwrap_err();
        assert!(error.to_string().contains("its machine does not answer"), "{error}");
    }
    hosts.sh("ip -n n0 neighbour del 10.9.0.2 dev eth0; ip -n n1 neighbour del 10.9.0.1 dev eth0");
}

/// It reads nothing for several times `keepalive`.
fn a_stopped_peer_is_not_lost(hosts: &Hosts) {
    let mut pair = Pair::new(hosts);
    pair.signal(Signal::STOP);
    let Pair { client, peer, .. } = &mut pair;
    let post = |_| client.post(Op::send(*peer, 1, vec![1u8; 8000]).until(Level::Matched)).unwrap();
    let sends = Vec::from_iter((0..200).map(post));
    let error = client.probe_timeout(Match::any().from(*peer), Duration::from_secs(5)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
    pair.signal(Signal::CONT);
    for send in sends {
        pair.client.wait(send).unwrap().result().unwrap();
    }
}
