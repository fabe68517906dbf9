//! The settings that choose among addresses and ports.

use super::lab::{Hosts, builder};

on_hosts! {
    lists_patterns_exclusions_and_subnets_choose_the_network: 2,
    nothing_listens_at_an_address_that_is_excluded: 2,
    a_list_that_fits_nothing_names_what_there_is: 2,
    a_full_range_of_ports_is_named: 2,
}

/// The hosts have different names for their second network.
fn build(hosts: &Hosts) {
    hosts.build("lan; wire 0 eth1 1 eno1; address 0 eth1 10.8.0.1/24; address 1 eno1 10.8.0.2/24");
}

fn lists_patterns_exclusions_and_subnets_choose_the_network(hosts: &Hosts) {
    build(hosts);
    for setting in [
        ("interface", " eth1, ENO1 "),
        ("interface", "e*1"),
        ("interface", "^lo,eth0"),
        ("interface", "e*,!eth0"),
        ("interface", "10.8.0.0/24"),
        ("address", "10.8.0.0/24"),
        ("address", "10.8.0.1,10.8.0.2"),
        ("address", "10.8.*"),
        ("address", "10.0.0.0/8,!10.9.0.0/16"),
    ] {
        let ends = hosts.call(0, 1, &[setting]);
        assert!(ends.contains("10.8.0.2:") && !ends.contains("10.9."), "{setting:?}: {ends}");
    }
    hosts.assert_job_runs(2, &[("interface", "eth1,eno1")]);
}

fn nothing_listens_at_an_address_that_is_excluded(hosts: &Hosts) {
    build(hosts);
    let _endpoint = hosts.open(0, &[("interface", "!eth0"), ("tcp_ports", "7000")]);
    let listening = hosts.sh("on 0 ss -Htln | awk '{ print $4 }' | sort");
    assert_eq!(listening, "10.8.0.1:7000\n127.0.0.1:7000\n");
}

fn a_list_that_fits_nothing_names_what_there_is(hosts: &Hosts) {
    build(hosts);
    let ended = hosts.job(2, "exec ip netns exec n$PMI_RANK", &[("interface", "eth1")]);
    let is_named = ended.stderr.contains("MATCHWIRE_INTERFACE")
        && ended.stderr.contains("eno1 at 10.8.0.2/24");
    assert!(!ended.status.success() && is_named, "{ended:?}");
}

fn a_full_range_of_ports_is_named(hosts: &Hosts) {
    build(hosts);
    let ports = ("tcp_ports", "7000-7001");
    let _both = [(); 2].map(|()| hosts.open(0, &[ports, ("interface", "eth0")]));
    // A port that is free only on loopback is of no use.
    for interface in ["auto", "eth0", "lo,eth0"] {
        let error = hosts.on(0, || builder(&[ports, ("interface", interface)]).open()).unwrap_err();
        assert!(error.to_string().contains("none of the ports 7000-7001 is free"), "{error}");
    }
}
