//! A wrong host that answers at a shared address is only a failed try.

use std::{
    io::Write,
    net::{TcpListener, TcpStream},
};

use super::lab::{Hosts, Settings, builder, failure, greet};

on_hosts! {
    one_that_refuses: 3,
    one_that_stays_silent: 3,
    one_that_hangs_up: 3,
    one_that_speaks_another_protocol: 3,
    one_that_is_always_busy: 3,
    another_endpoint: 3,
}

const PORT: Settings<'static> = &[("tcp_ports", "7000")];

/// For `n0`, the likeliest address of `n1` leads to `n2`, as to a container of its own.
fn build(hosts: &Hosts) {
    hosts.build(
        "wire 0 docker0 2 eth0; address 0 docker0 172.17.0.1/16; address 2 eth0 172.17.0.2/16
        wire 1 docker0 1 inner; address 1 docker0 172.17.0.2/16
        lan",
    );
}

/// Checks that the right host is found, and returns the error when it cannot be.
fn assert_passed_over(hosts: &Hosts) -> String {
    assert!(hosts.call(0, 1, PORT).contains("10.9.0.2:7000"));
    hosts.sh("ip -n n0 route add unreachable 10.9.0.2");
    let listener = hosts.open(1, PORT);
    failure(&mut hosts.open(0, &[("keepalive", "1s")]), &listener.address())
}

/// Has `n2` treat every caller in one way.
fn serve(hosts: &Hosts, mut treat: impl FnMut(TcpStream) + Send + 'static) {
    let listener = hosts.on(2, || TcpListener::bind("172.17.0.2:7000")).unwrap();
    std::thread::spawn(move || listener.incoming().flatten().take(10_000).for_each(&mut treat));
}

#[track_caller]
fn assert_blames(error: &str, reason: &str) {
    assert!(error.contains(&format!("at 172.17.0.2:7000, {reason}")), "{error}");
    assert!(error.contains("at 10.9.0.2:7000, No route to host"), "{error}");
}

fn one_that_refuses(hosts: &Hosts) {
    build(hosts);
    assert_blames(&assert_passed_over(hosts), "the connection was refused");
}

fn one_that_stays_silent(hosts: &Hosts) {
    build(hosts);
    let mut held = Vec::new();
    serve(hosts, move |stream| held.push(stream));
    assert_blames(&assert_passed_over(hosts), "it accepted, and said nothing");
}

fn one_that_hangs_up(hosts: &Hosts) {
    build(hosts);
    serve(hosts, drop);
    assert_blames(&assert_passed_over(hosts), "it hung up");
}

fn one_that_speaks_another_protocol(hosts: &Hosts) {
    build(hosts);
    serve(hosts, |mut stream| drop(stream.write_all(b"SSH-2.0\r\n")));
    assert_blames(&assert_passed_over(hosts), "the two sides speak different protocols");
}

fn one_that_is_always_busy(hosts: &Hosts) {
    build(hosts);
    // A packet of two bytes: a refusal, for being busy.
    serve(hosts, |mut stream| drop(stream.write_all(b"mwdoor\x02\0\x02\0\x03\x02")));
    assert_blames(&assert_passed_over(hosts), "it is busy");
}

fn another_endpoint(hosts: &Hosts) {
    build(hosts);
    let mut other = hosts.on(2, || builder(PORT).secret("another job's").open()).unwrap();
    assert_blames(&assert_passed_over(hosts), "another endpoint is at that address");
    let mut its_peer = hosts.on(0, || builder(&[]).secret("another job's").open()).unwrap();
    let peer = its_peer.connect(&other.address());
    greet(&mut its_peer, peer, &mut other);
}
