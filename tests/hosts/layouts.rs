//! Hosts find the network that they share, with no settings.

use super::lab::Hosts;

on_hosts! {
    a_container_bridge_with_one_address_on_every_host: 2,
    subnets_that_a_router_joins: 3,
    many_black_holes_ahead_of_the_good_address: 2,
    only_ipv6: 2,
    only_link_local_ipv6_among_other_links: 2,
    addresses_that_are_still_checked_for_duplicates: 2,
    ipv6_disabled: 2,
    point_to_point_addresses: 2,
    addresses_on_loopback: 2,
    a_default_route_that_leads_nowhere: 2,
    a_default_source_that_the_peer_cannot_answer: 2,
    each_pair_of_three_shares_another_network: 3,
}

fn a_container_bridge_with_one_address_on_every_host(hosts: &Hosts) {
    hosts.build(
        "for host in 0 1; do wire $host docker0 $host inner; address $host docker0 172.17.0.1/16; done
        lan",
    );
    hosts.assert_joined(&[]);
}

fn subnets_that_a_router_joins(hosts: &Hosts) {
    hosts.build(
        "for host in 0 1; do
            wire $host eth0 2 eth$host
            address $host eth0 10.$host.0.1/24 fe80::1/64
            address 2 eth$host 10.$host.0.254/24
            ip -n n$host route add default via 10.$host.0.254
        done
        on 2 sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'",
    );
    hosts.assert_joined(&[]);
}

/// They are on a subnet of the caller's own, and the good address is behind a route.
fn many_black_holes_ahead_of_the_good_address(hosts: &Hosts) {
    hosts.build(
        "wire 0 eth0 1 eth0
        for host in 0 1; do
            wire $host dead $host end
            address $host dead $(seq -f 10.7.$host.%g/16 70)
            address $host eth0 $(seq -f 10.6.$host.%g/16 70) 10.9.$host.1/24
            ip -n n$host route add 10.9.$((1 - host)).0/24 dev eth0 src 10.9.$host.1
            ip -n n$host route add 10.6.$((1 - host)).0/24 dev dead
        done",
    );
    assert!(hosts.call(0, 1, &[]).contains("10.9.1.1:"));
    hosts.assert_joined(&[]);
}

fn only_ipv6(hosts: &Hosts) {
    hosts.build(
        "wire 0 eth0 1 eth0; address 0 eth0 10.9.0.1/24 fd00::1/64; address 1 eth0 fd00::2/64",
    );
    hosts.assert_joined(&[]);
}

fn only_link_local_ipv6_among_other_links(hosts: &Hosts) {
    hosts.build(
        "for host in 0 1; do
            for n in 1 2 3; do wire $host dead$n $host end$n; address $host dead$n fe80::$n:$host/64; done
        done
        wire 0 eth0 1 eth0; address 0 eth0 fe80::1/64; address 1 eth0 fe80::2/64",
    );
    hosts.assert_joined(&[]);
    hosts.assert_joined(&[("interface", "eth0")]);
}

fn addresses_that_are_still_checked_for_duplicates(hosts: &Hosts) {
    hosts.build("wire 0 eth0 1 eth0; address 1 eth0 fe80::2/64");
    hosts.sh(
        "on 0 sh -c 'echo 1 >/proc/sys/net/ipv6/conf/eth0/accept_dad'; address 0 eth0 fe80::1/64",
    );
    hosts.call(0, 1, &[]);
}

fn ipv6_disabled(hosts: &Hosts) {
    hosts.build(
        "lan; address 0 eth0 fd00::1/64
        on 1 sh -c 'echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6'",
    );
    hosts.assert_joined(&[]);
}

fn point_to_point_addresses(hosts: &Hosts) {
    hosts.build(
        "wire 0 eth0 1 eth0
        address 0 eth0 '10.1.0.1 peer 10.2.0.1/32'; address 1 eth0 '10.2.0.1 peer 10.1.0.1/32'",
    );
    hosts.assert_joined(&[]);
    hosts.assert_joined(&[("interface", "eth0")]);
}

/// Both have the first, as servers behind a load balancer do. The link between them has no address.
fn addresses_on_loopback(hosts: &Hosts) {
    hosts.build(
        "wire 0 eth0 1 eth0
        for host in 0 1; do
            address $host lo 10.255.0.1/32 10.$host.0.1/32
            ip -n n$host route add 10.$((1 - host)).0.1 dev eth0
        done",
    );
    hosts.assert_joined(&[]);
}

fn a_default_route_that_leads_nowhere(hosts: &Hosts) {
    hosts.build(
        "for host in 0 1; do
            wire $host wan $host end
            address $host wan 192.168.$host.1/24
            ip -n n$host route add default via 192.168.$host.254
            mute $host wan 192.168.$host.254
        done
        wire 0 eth0 1 eth0
        for host in 0 1; do
            address $host eth0 10.$host.0.1/32
            ip -n n$host route add 10.$((1 - host)).0.1 dev eth0
        done",
    );
    hosts.assert_joined(&[]);
}

/// Black holes come first, so that not every pair of addresses can be tried.
fn a_default_source_that_the_peer_cannot_answer(hosts: &Hosts) {
    hosts.build(
        "wire 0 eth0 1 eth0
        for host in 0 1; do
            wire $host dead $host end
            address $host dead $(seq -f 10.7.$host.%g/16 30)
            address $host eth0 192.168.$host.1/24 10.$host.0.1/32
            ip -n n$host route add 10.$((1 - host)).0.1 dev eth0 src 192.168.$host.1
        done",
    );
    hosts.assert_joined(&[]);
}

fn each_pair_of_three_shares_another_network(hosts: &Hosts) {
    hosts.build(
        "wire 0 to1 1 to0; address 0 to1 10.1.0.1/24; address 1 to0 10.1.0.2/24
        wire 1 to2 2 to1; address 1 to2 fd00::1/64; address 2 to1 fd00::2/64
        wire 2 to0 0 to2; address 2 to0 fe80::1/64; address 0 to2 fe80::2/64",
    );
    for (from, to) in [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)] {
        hosts.call(from, to, &[]);
    }
    hosts.assert_job_runs(3, &[]);
}
