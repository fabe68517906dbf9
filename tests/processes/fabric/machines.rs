//! Two machines, played by network namespaces, with the control connection on one cable and libfabric's
//! `tcp` on another.

use std::{
    fs::File,
    os::fd::AsRawFd,
    process::Command,
    time::{Duration, Instant},
};

use matchwire::{Builder, Endpoint, ErrorKind, Match, Peer};
use nix::libc;

use super::relay::{Chunk, Fate, relay};
use crate::harness::{processes::eventually, *};

const KEEPALIVE: Duration = Duration::from_secs(2);
/// What noticing a silence may take beyond `KEEPALIVE`, on a busy machine.
const SLACK: Duration = Duration::from_secs(4);

/// A network namespace.
struct Machine(File);

impl Machine {
    /// Makes one, and moves this thread into it.
    fn new() -> Option<Self> {
        // SAFETY: only this thread, and those that it starts, get the new network.
        let is_made = unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0;
        is_made.then(|| Self(File::open("/proc/thread-self/ns/net").unwrap()))
    }

    /// libfabric makes its sockets in whichever thread calls it.
    fn enter(&self) {
        // SAFETY: as above.
        assert_eq!(unsafe { libc::setns(self.0.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
    }

    fn ip(&self, arguments: &str) {
        self.enter();
        assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success());
    }

    /// Whether both cables count as running, which libfabric requires and the kernel takes a while over.
    fn is_wired(&self) -> bool {
        self.enter();
        let links = Command::new("ip").args(["link", "show"]).output().unwrap().stdout;
        String::from_utf8_lossy(&links).matches("state UP").count() == 2
    }

    /// Whether it has an established connection over `control`, whose addresses are 10.1.0.*.
    fn has_control_connection(&self) -> bool {
        self.enter();
        let sockets = std::fs::read_to_string("/proc/thread-self/net/tcp").unwrap();
        sockets.lines().any(|line| line.contains("00010A:") && line.contains(" 01 "))
    }
}

struct Host {
    machine: Machine,
    endpoint: Endpoint,
}

impl Host {
    fn ep(&mut self) -> &mut Endpoint {
        self.machine.enter();
        &mut self.endpoint
    }
}

/// A client and a server, if the test can run. libfabric takes the first interface of the list, and
/// the server's port is on the other.
fn hosts(test: &str) -> Option<(Host, Host)> {
    if !devices::has_fabric(test) {
        return None;
    }
    let machines = Machine::new().zip(Machine::new());
    devices::can_run(test, machines.is_some(), "a network namespace");
    let (client, server) = machines?;
    let far = format!("/proc/{}/fd/{}", std::process::id(), server.0.as_raw_fd());
    for (subnet, cable) in [(1, "control"), (2, "data")] {
        client.ip(&format!("link add name {cable} type veth peer name {cable} netns {far}"));
        for (number, machine) in [(1, &client), (2, &server)] {
            machine.ip(&format!("address add 10.{subnet}.0.{number}/24 dev {cable}"));
            machine.ip(&format!("link set dev {cable} up"));
        }
    }
    client.ip("link set lo up");
    eventually(|| (client.is_wired() && server.is_wired()).then_some(()));
    let builder = Builder::new()
        .set("provider", "fabric:tcp")
        .set("interface", "data,control")
        .set("keepalive", format!("{}s", KEEPALIVE.as_secs()))
        .secret("s");
    let open = |machine: Machine, builder: Builder| {
        machine.enter();
        Host { endpoint: builder.open().unwrap(), machine }
    };
    Some((
        open(client, builder.clone().set("node", "client")),
        open(server, builder.set("node", "server").listen("10.1.0.2:0")),
    ))
}

/// Sends a message from the client to the server.
fn greet(client: &mut Host, peer: Peer, server: &mut Host) {
    client.ep().send(peer, 1, "hello").unwrap();
    assert_eq!(server.ep().recv_vec::<u8>(Match::any()).unwrap().0, b"hello");
}

fn connect(client: &mut Host, server: &mut Host) -> Peer {
    let peer = client.ep().dial(server.endpoint.listening().unwrap()).unwrap();
    greet(client, peer, server);
    peer
}

/// Cuts the control connection's cable, and checks that the link is well long after.
fn outlive_control_connection(client: &mut Host, peer: Peer, server: &mut Host) {
    assert!(client.machine.has_control_connection());
    server.machine.ip("link set dev control down");
    for machine in [&client.machine, &server.machine] {
        eventually(|| (!machine.has_control_connection()).then_some(()));
    }
    let waited = client.ep().probe_timeout(Match::any().from(peer), 2 * KEEPALIVE);
    assert_eq!(kind_of(waited), ErrorKind::TimedOut);
    greet(client, peer, server);
}

fn assert_lost(client: &mut Host, peer: Peer, reason: &str) {
    let error = client.ep().probe_timeout(Match::any().from(peer), KEEPALIVE + SLACK).unwrap_err();
    assert!(error.to_string().contains(reason), "{error}");
}

#[test]
fn a_silent_machine_is_noticed_over_fabric() {
    let Some((mut client, mut server)) = hosts("a_silent_machine_is_noticed") else { return };
    let peer = connect(&mut client, &mut server);
    server.machine.ip("link set dev control down");
    server.machine.ip("link set dev data down");
    // A ping follows this message, and must not hold up the control connection's end.
    client.ep().send(peer, 1, &NOTHING).unwrap();
    assert_lost(&mut client, peer, "its machine does not answer");
    let _ = server.endpoint.close(Duration::ZERO);
}

#[test]
fn a_link_without_its_control_connection_lasts_until_the_fabric_is_silent_too() {
    let Some((mut client, mut server)) = hosts("a_link_without_its_control") else { return };
    let peer = connect(&mut client, &mut server);
    outlive_control_connection(&mut client, peer, &mut server);
    server.machine.ip("link set dev data down");
    assert_lost(&mut client, peer, "its machine does not answer");
    let _ = server.endpoint.close(Duration::ZERO);
}

#[test]
fn a_link_without_its_control_connection_is_disconnected_through_the_fabric() {
    let Some((mut client, mut server)) = hosts("a_link_without_its_control") else { return };
    let peer = connect(&mut client, &mut server);
    outlive_control_connection(&mut client, peer, &mut server);
    let other = server.endpoint.connect(&client.endpoint.address());
    server.ep().disconnect(other).unwrap();
    assert_lost(&mut client, peer, "closed its endpoint, or the connection");
}

#[test]
fn a_fabric_that_carries_nothing_fails_its_probe() {
    let Some((mut client, server)) = hosts("a_fabric_that_carries_nothing") else { return };
    server.machine.ip("link set dev data down");
    let start = Instant::now();
    let error = client.ep().dial(server.endpoint.listening().unwrap()).unwrap_err().to_string();
    assert!(error.contains("fabric:tcp: its process answers, but nothing comes"), "{error}");
    assert!(start.elapsed() < KEEPALIVE + SLACK);
}

/// The server answers the offer, and then nothing on either cable, as if it had been stopped.
#[test]
fn a_peer_that_answers_nothing_for_a_while_does_not_fail_the_fabrics_probe() {
    let Some((mut client, server)) = hosts("a_peer_that_answers_nothing") else { return };
    server.machine.ip("link set dev data down");
    client.machine.enter();
    let decide = |chunk: Chunk| {
        if chunk.is_from_caller || chunk.number <= 2 { Fate::Pass } else { Fate::Drop }
    };
    let place = relay(server.endpoint.listening().unwrap(), decide);
    std::thread::scope(|threads| {
        threads.spawn(|| {
            std::thread::sleep(2 * KEEPALIVE);
            server.machine.ip("link set dev data up");
        });
        client.ep().dial(place).unwrap();
    });
}
