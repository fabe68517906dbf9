//! What only libfabric can show.

mod machines;
mod relay;

use std::{net::SocketAddr, time::Duration};

use matchwire::{Builder, ErrorKind, Op, Sharing};
use procfs::{
    net::{TcpNetEntry, TcpState},
    process::{FDTarget, Process},
};

use crate::{
    contract::idling::a_rank_that_waits_or_sleeps_uses_next_to_no_processor as a_rank_rests_on_the_best_fabric_too,
    harness::{pids::*, processes::*, *},
};

on! { [fabric]
    a_job_on_one_machine_stays_on_loopback: Job::of(2).set("provider", "fabric:tcp").set("interface", "auto"),
    a_rank_rests_on_the_best_fabric_too: Job::of(3).set("provider", "fabric"),
    an_endpoint_dropped_during_a_read_closes_once_that_ends: Job::of(2).set("provider", "fabric:tcp"),
    libfabric_listens_within_the_ports: Job::of(2).set("provider", devices::fabric()).set("tcp_ports", "20000-20999"),
    unlike_address_families_decline_with_the_reason: Job::of(1).set("provider", "fabric:tcp"),
    libfabric_is_not_loaded_where_it_could_find_no_device: on_two_nodes().set("provider", "auto"),
    a_stopped_peer_that_is_killed_with_a_ping_unread_is_lost: on_two_nodes().set("provider", "fabric:tcp").losing(1),
}

fn on_two_nodes() -> Job {
    Job::of(2).set_on(0, "node", "first").set_on(1, "node", "second")
}

fn own_tcp_sockets() -> Vec<TcpNetEntry> {
    let me = Process::myself().unwrap();
    let files: Vec<_> = me.fd().unwrap().flatten().map(|file| file.target).collect();
    let sockets = me.tcp().unwrap().into_iter().chain(me.tcp6().unwrap_or_default());
    sockets.filter(|socket| files.contains(&FDTarget::Socket(socket.inode))).collect()
}

fn a_job_on_one_machine_stays_on_loopback(mut r: Rank) {
    r.barrier();
    let own = own_tcp_sockets();
    assert!(
        own.len() >= 2 && own.iter().all(|socket| socket.local_address.ip().is_loopback()),
        "{own:?}"
    );
    r.barrier();
}

fn libfabric_listens_within_the_ports(mut r: Rank) {
    r.barrier();
    let listeners = own_tcp_sockets().into_iter().filter(|socket| socket.state == TcpState::Listen);
    let places: Vec<SocketAddr> = listeners.map(|socket| socket.local_address).collect();
    assert!(places.iter().all(|place| (20000..21000).contains(&place.port())), "{places:?}");
    assert_eq!(places.is_empty(), devices::fabric() == "fabric:shm");
    r.barrier();
}

fn libfabric_is_not_loaded_where_it_could_find_no_device(mut r: Rank) {
    r.barrier();
    if devices::rdma().is_empty() {
        assert_eq!(r.ep.provider(r.other), Some("tcp"));
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric"));
    }
    r.barrier();
}

/// Its machine then resets the control connection, as that of a living peer could.
fn a_stopped_peer_that_is_killed_with_a_ping_unread_is_lost(mut r: Rank) {
    let pids = exchange_pids(&mut r);
    if r.rank == 1 {
        r.stage.raise("idle");
        return r.stage.await_flag("never");
    }
    r.stage.await_flag("idle");
    stop(pids[1]);
    r.ep.send(r.other, 1, &NOTHING).unwrap();
    let waited = r.ep.probe_timeout(r.from(1), Duration::from_millis(2500));
    assert_eq!(kind_of(waited), ErrorKind::TimedOut);
    rustix::process::kill_process(pids[1], rustix::process::Signal::KILL).unwrap();
    assert_eq!(kind_of(r.ep.probe_timeout(r.from(1), Duration::from_secs(5))), ErrorKind::PeerLost);
}

fn an_endpoint_dropped_during_a_read_closes_once_that_ends(mut r: Rank) {
    let (_segment, remote) = r.neighbours(LONG, Sharing::new());
    let pids = exchange_pids(&mut r);
    if r.rank == 1 {
        r.stage.raise("idle");
        return r.stage.await_flag("closed");
    }
    r.stage.await_flag("idle");
    stop(pids[1]);
    let sink = r.ep.alloc(LONG).unwrap();
    r.ep.post(Op::get(remote.at(0), sink)).unwrap();
    let _ = r.ep.close(Duration::ZERO);
    resume(pids[1]);
    eventually(|| own_tcp_sockets().is_empty().then_some(()));
    r.stage.raise("closed");
}

fn unlike_address_families_decline_with_the_reason(r: Rank) {
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    if devices::can_run("unlike_address_families_decline_with_the_reason", has_ipv6, "IPv6") {
        let [mut caller, listener] =
            ["127.0.0.1", "::1"].map(|ip| r.outsider("s").set("address", ip).open().unwrap());
        let peer = caller.connect(&listener.address());
        let error = caller.send(peer, 1, &NOTHING).unwrap_err().to_string();
        assert!(error.contains("different families"), "{error}");
    }
}

#[test]
fn the_choice_of_a_fabric_follows_the_settings_or_says_why_not() {
    if !devices::has_fabric("the_choice_of_a_fabric_follows_the_settings_or_says_why_not") {
        return;
    }
    for (provider, variable, value, expected) in [
        ("fabric", "FI_PROVIDER", "shm", "over fabric:shm"),
        (" Fabric : TCP ", "MATCHWIRE_INTERFACE", "lo", "over fabric:tcp"),
        ("fabric:tcp", "FI_PROVIDER", "shm", "it offers shm on shm"),
        ("fabric:tpc", "MATCHWIRE_INTERFACE", "lo", "tcp on lo"),
        ("fabric", "MATCHWIRE_INTERFACE", "absent0", "lo at 127.0.0.1"),
    ] {
        let mut command = matchwire();
        command.args(["bench", "get", "8", "--provider", provider]).env(variable, value);
        let Ended { status, stdout, stderr } = Running::start(&mut command).finish();
        assert!(
            if status.success() { &stdout } else { &stderr }.contains(expected),
            "{stdout}{stderr}"
        );
    }
}

#[test]
fn one_process_is_not_joined_to_itself_by_the_shm_of_libfabric() {
    if devices::has_fabric("one_process_is_not_joined_to_itself_by_the_shm_of_libfabric") {
        let builder =
            Builder::new().set("provider", "fabric:shm").set("interface", "lo").secret("s");
        let [mut a, b] = [(); 2].map(|()| builder.clone().open().unwrap());
        let peer = a.connect(&b.address());
        assert!(a.send(peer, 1, &NOTHING).unwrap_err().to_string().contains("of one process"));
    }
}
