//! Networks that let only some connections through.

use std::net::{Shutdown, TcpListener, TcpStream};

use super::lab::{Hosts, PROMPTLY, builder, greet};

on_hosts! {
    a_job_stays_within_its_range_of_ports: 2,
    a_job_runs_if_calls_get_through_in_one_direction: 2,
    a_service_needs_only_its_one_port: 2,
    a_dial_goes_where_it_is_told_whatever_the_settings_prefer: 2,
    a_service_is_reached_through_a_forwarded_port: 3,
}

fn admit_only(hosts: &Hosts, ports: &str) {
    hosts.build(&format!(
        "lan
        for host in 0 1; do
            ip -n n$host rule add pref 10 ipproto tcp dport {ports} lookup main
            ip -n n$host rule add pref 11 ipproto tcp sport {ports} lookup main
            ip -n n$host rule add pref 12 ipproto tcp prohibit
        done"
    ));
}

fn a_job_stays_within_its_range_of_ports(hosts: &Hosts) {
    admit_only(hosts, "7000-7002");
    let settings = [("tcp_ports", "7000-7002")];
    hosts.assert_joined(&settings);
    let ended = hosts.job(6, "exec ip netns exec n$((PMI_RANK % 2))", &settings);
    assert!(ended.status.success(), "{ended:?}");
}

fn a_job_runs_if_calls_get_through_in_one_direction(hosts: &Hosts) {
    hosts.build("lan; wire 0 dead 0 end; wire 1 dead 1 end");
    for host in 0..2 {
        hosts.sh(&format!("ip -n n{host} route add default dev dead table 9"));
        // The first drops the host's calls, and the second rejects them.
        for action in ["lookup 9", "prohibit"] {
            let rule = format!("pref 10 ipproto tcp dport 7000 {action}");
            hosts.sh(&format!("ip -n n{host} rule add {rule}"));
            hosts.assert_job_runs(2, &[("tcp_ports", "7000")]);
            hosts.sh(&format!("ip -n n{host} rule delete {rule}"));
        }
    }
}

/// With the providers that are the default.
fn assert_served(hosts: &Hosts, listen: &str, dial: &str) {
    let builder = builder(&[("provider", "auto")]);
    let mut server = hosts.on(1, || builder.clone().listen(listen).open()).unwrap();
    let mut client = hosts.on(0, || builder.open()).unwrap();
    let peer = client.dial_timeout(dial, PROMPTLY).unwrap();
    let back = greet(&mut client, peer, &mut server);
    greet(&mut server, back, &mut client);
    assert_eq!(client.provider(peer), Some("tcp"));
    assert_eq!(hosts.sh("on 0 ss -Htln; on 1 ss -Htln").lines().count(), 1);
}

fn a_service_needs_only_its_one_port(hosts: &Hosts) {
    admit_only(hosts, "7000");
    for listen in ["0.0.0.0:7000", "[::]:7000", "10.9.0.2:7000"] {
        assert_served(hosts, listen, "10.9.0.2:7000");
    }
}

fn a_dial_goes_where_it_is_told_whatever_the_settings_prefer(hosts: &Hosts) {
    admit_only(hosts, "7000");
    let mut server = hosts.on(1, || builder(&[]).listen("10.9.0.2:7000").open()).unwrap();
    let mut client = hosts.on(0, || builder(&[("interface", "lo")]).open()).unwrap();
    let peer = client.dial_timeout("10.9.0.2:7000", PROMPTLY).unwrap();
    greet(&mut client, peer, &mut server);
    assert_eq!(hosts.on(0, move || client.providers())[0].device(), "eth0");
}

/// The client has no route to the server, and has the server's address itself.
fn a_service_is_reached_through_a_forwarded_port(hosts: &Hosts) {
    hosts.build(
        "wire 0 eth0 2 outer; address 0 eth0 10.1.0.1/24 10.2.0.1/32; address 2 outer 10.1.0.254/24
        wire 1 eth0 2 inner; address 1 eth0 10.2.0.1/24; address 2 inner 10.2.0.254/24",
    );
    let forward = |outer: TcpStream| {
        let inner = TcpStream::connect("10.2.0.1:7000").unwrap();
        for (from, to) in [(&outer, &inner), (&inner, &outer)] {
            let mut from = from.try_clone().unwrap();
            let mut to = to.try_clone().unwrap();
            std::thread::spawn(move || {
                let _ = std::io::copy(&mut from, &mut to);
                let _ = to.shutdown(Shutdown::Write);
            });
        }
    };
    hosts.on(2, || {
        let gateway = TcpListener::bind("10.1.0.254:443").unwrap();
        std::thread::spawn(move || gateway.incoming().flatten().take(100).for_each(forward));
    });
    assert_served(hosts, "0.0.0.0:7000", "10.1.0.254:443");
}
