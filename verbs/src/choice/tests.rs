//! The choice on described machines, among them the kinds of node that clusters have.

use matchwire_transport::{
    LocalRanks,
    wireup::{Filter, Selection},
};

use super::*;
use crate::port::examples::*;

fn machine() -> Vec<Interface> {
    let addresses = [
        ("lo", "127.0.0.1/8"),
        ("eno1", "192.168.0.1/24"),
        ("ib1", "10.1.0.1/16"),
        ("eth0", "10.8.0.1/24"),
        ("eth1", "10.9.0.1/24"),
    ];
    Vec::from(addresses.map(|(name, net)| Interface {
        name: name.to_owned(),
        net: net.parse().unwrap(),
        is_running: true,
    }))
}

fn as_rank(index: u32) -> Options {
    Options { local_ranks: LocalRanks { index, count: 8 }, ..Options::default() }
}

fn selecting(interface: &str) -> Options {
    let interface = Filter::parse(interface, true).unwrap();
    Options { selection: Selection { interface, ..Default::default() }, ..Default::default() }
}

fn choose(ports: &[Port], options: &Options) -> Result<Port, String> {
    let chosen = Criteria { options, interfaces: &machine() }.choose(ports, |_, _| false);
    chosen.map(|(first, _)| first).map_err(|why| why.join("; "))
}

/// The devices of all the rails, the ordered one first.
fn rails(ports: &[Port], options: &Options) -> String {
    let (first, further) =
        Criteria { options, interfaces: &machine() }.choose(ports, |_, _| false).unwrap();
    Vec::from_iter([first].into_iter().chain(further).map(|port| port.device)).join(" ")
}

#[test]
fn ranks_take_turns_among_the_near_ports_of_one_subnet() {
    let mut ports =
        [1, 2, 3].map(|host| roce(&format!("r{host}"), &[("eth0", &format!("10.8.0.{host}/24"))]));
    ports[0].is_on_this_numa_node = false;
    let of_rank = |ports: &[Port], rank| rails(ports, &as_rank(rank));
    assert_eq!([0, 1, 2].map(|rank| of_rank(&ports, rank)), ["r2 r1 r3", "r3 r1 r2", "r3 r1 r2"]);
    assert_eq!(of_rank(&two_roce(), 1), "mlx5_2 mlx5_3");
    assert_eq!(of_rank(&two_infiniband(), 1), "mlx5_0 mlx5_1");
    let listed = Options { devices: vec!["r3".into(), "r1".into()], ..as_rank(1) };
    assert_eq!(rails(&ports, &listed), "r3 r1");
}

#[test]
fn a_port_of_another_kind_or_a_far_slower_one_is_no_rail() {
    let mut ports = [two_infiniband(), two_roce()].concat();
    assert_eq!(rails(&ports, &Options::default()), "mlx5_0 mlx5_1");
    ports[1].line_rate = Some(10);
    assert_eq!(rails(&ports, &Options::default()), "mlx5_0");
}

fn device(ports: &[Port], options: &Options) -> String {
    choose(ports, options).unwrap().device
}

fn two_infiniband() -> [Port; 2] {
    [
        infiniband("mlx5_0", ib_address(1, &[0xffff]), &["ib0"]),
        infiniband("mlx5_1", ib_address(2, &[0xffff]), &["ib1"]),
    ]
}

fn two_roce() -> [Port; 2] {
    [
        roce("mlx5_2", &[("eth0", "fe80::1/64"), ("eth0", "10.8.0.1/24")]),
        roce("mlx5_3", &[("eth1", "fd00::1/64"), ("eth1", "10.9.0.1/24")]),
    ]
}

#[test]
fn infiniband_needs_no_ipoib_and_is_preferred_to_a_nearer_roce_port() {
    let mut bare = infiniband("mlx5_9", ib_address(1, &[0xffff]), &[]);
    bare.is_on_this_numa_node = false;
    let [ethernet, _] = two_roce();
    let ports = [ethernet, bare];
    for selection in ["auto", "^docker0", "eno1"] {
        assert_eq!(device(&ports, &selecting(selection)), "mlx5_9", "{selection}");
    }
    assert_eq!(device(&ports, &selecting("eth0")), "mlx5_2");
}

#[test]
fn an_ipoib_interface_picks_its_port_and_a_management_network_leaves_all() {
    let mut ports = two_infiniband();
    for (selection, expected) in [
        ("ib1", "mlx5_1"),
        ("10.1.0.0/16", "mlx5_1"),
        ("ib1,ib0", "mlx5_1"),
        ("!ib0", "mlx5_1"),
        ("eno1,ib0", "mlx5_0"),
        ("eno1", "mlx5_0"),
    ] {
        assert_eq!(device(&ports, &selecting(selection)), expected, "{selection}");
    }
    ports[1].is_active = false;
    let why = choose(&ports, &selecting("ib1")).unwrap_err();
    assert!(why.contains("mlx5_0 port 1 is left out") && why.contains("mlx5_1 port 1 is down"));
}

#[test]
fn loopback_alone_allows_no_port() {
    let ports = [two_infiniband(), two_roce()].concat();
    for selection in ["lo", "127.0.0.1"] {
        assert!(choose(&ports, &selecting(selection)).is_err(), "{selection}");
    }
}

#[test]
fn on_roce_the_selection_binds_and_orders_the_gids() {
    let gids = |selection| {
        let port = choose(&two_roce(), &selecting(selection)).unwrap();
        let LinkLayer::Roce(gids) = port.link_layer else { unreachable!() };
        Vec::from_iter(gids.iter().map(|entry| entry.gid.to_string())).join(", ")
    };
    assert_eq!(gids("auto"), "10.8.0.1, 10.8.0.1 (RoCE v1), fe80::1, fe80::1 (RoCE v1)");
    assert_eq!(gids("10.9.*,eth0"), "10.9.0.1, 10.9.0.1 (RoCE v1)");
    assert!(gids("fd00::/8,eth1").starts_with("fd00::1, 10.9.0.1, "));
    assert!(choose(&two_roce(), &selecting("eno1")).is_err());
}

#[test]
fn the_settings_then_the_preferred_address_then_the_rate_decide() {
    let mut ports = two_roce();
    let mut options = Options::default();
    ports[0].line_rate = Some(400);
    ports[0].is_on_this_numa_node = false;
    assert_eq!(device(&ports, &options), "mlx5_2");
    options.near = "10.9.0.1".parse().ok();
    assert_eq!(device(&ports, &options), "mlx5_3");
    options.devices = vec!["MLX5_2".to_owned()];
    assert_eq!(device(&ports, &options), "mlx5_2");
    options.port = Some(2);
    assert!(choose(&ports, &options).unwrap_err().contains("MATCHWIRE_PORT"));
}

#[test]
fn an_unsupported_port_is_passed_over_with_its_reason() {
    let iwarp = port("cxgb4_0", LinkLayer::Unsupported("iWARP"));
    let [ethernet, _] = two_roce();
    assert_eq!(device(&[iwarp.clone(), ethernet], &Options::default()), "mlx5_2");
    assert_eq!(choose(&[iwarp], &Options::default()).unwrap_err(), "cxgb4_0 port 1 is iWARP");
}

/// The port that each of eight ranks takes, of which the first four are on socket 0. Each port has its socket and
/// its fabric beside it.
fn of_each_rank(node: &[(Port, u32, &str)]) -> Vec<String> {
    let fabric =
        |port: &Port| node.iter().find(|(other, ..)| other.device == port.device).unwrap().2;
    let of_rank = |rank: u32| {
        let seen = |(port, socket, _): &(Port, u32, &str)| Port {
            is_on_this_numa_node: *socket == rank / 4,
            ..port.clone()
        };
        let ports = Vec::from_iter(node.iter().map(seen));
        let criteria = Criteria { options: &as_rank(rank), interfaces: &[] };
        criteria.choose(&ports, |a, b| fabric(a) == fabric(b)).unwrap().0.device
    };
    (0..8).map(of_rank).collect()
}

fn at_rate(gigabits: u64, port: Port) -> Port {
    Port { line_rate: Some(gigabits), ..port }
}

fn connectx(number: u16, gigabits: u64) -> Port {
    at_rate(
        gigabits,
        infiniband(&format!("mlx5_{number}"), ib_address(10 + number, &[0xffff]), &[]),
    )
}

#[test]
fn eight_nics_beside_eight_gpus_get_a_rank_each_and_those_for_storage_none() {
    let compute =
        [0, 3, 4, 5, 6, 9, 10, 11].map(|n| (connectx(n, 400), u32::from(n > 5), "compute"));
    let storage = [1, 7].map(|n| (connectx(n, 200), u32::from(n > 5), "storage"));
    let management = (at_rate(100, roce("mlx5_2", &[("eth0", "10.8.0.1/24")])), 0, "management");
    let mut node = [&compute[..], &storage, &[management]].concat();
    let expected = [0, 3, 4, 5, 9, 10, 11, 6].map(|n| format!("mlx5_{n}"));
    assert_eq!(of_each_rank(&node), expected);
    // Only a packet tells a storage fabric that is as fast from the other.
    node[8..10].iter_mut().for_each(|(port, ..)| port.line_rate = Some(400));
    assert!(of_each_rank(&node).iter().all(|device| expected.contains(device)));
}

#[test]
fn a_roce_capable_management_port_on_the_other_socket_gets_no_rank() {
    let management = (at_rate(25, roce("irdma0", &[("eno1", "192.168.0.1/24")])), 1, "management");
    let fast_roce = at_rate(200, roce("mlx5_0", &[("eth0", "10.8.0.1/24")]));
    for fabric in [connectx(0, 200), fast_roce] {
        assert_eq!(of_each_rank(&[(fabric, 0, "compute"), management.clone()]), ["mlx5_0"; 8]);
    }
}

#[test]
fn fast_roce_is_preferred_to_slow_infiniband() {
    let compute = at_rate(400, roce("mlx5_1", &[("eth0", "10.8.0.1/24")]));
    assert_eq!(
        of_each_rank(&[(connectx(0, 100), 0, "storage"), (compute, 1, "compute")]),
        ["mlx5_1"; 8]
    );
}

#[test]
fn with_rails_on_separate_subnets_both_sockets_order_their_frames_on_one() {
    let [first, second] = two_roce();
    assert_eq!(of_each_rank(&[(first, 0, "a"), (second, 1, "b")]), ["mlx5_2"; 8]);
    assert_eq!(
        of_each_rank(&[(connectx(0, 200), 0, "a"), (connectx(1, 200), 1, "b")]),
        ["mlx5_0"; 8]
    );
}

fn first_gid(ports: &[Port], options: &Options) -> (u8, String) {
    let LinkLayer::Roce(gids) = choose(ports, options).unwrap().link_layer else { unreachable!() };
    (gids[0].index, gids[0].gid.to_string())
}

#[test]
fn a_bonded_port_is_preferred_to_a_faster_one_that_has_no_address() {
    // A bond has the link-local GIDs of its members, and shows the rate of one.
    let bond = roce(
        "mlx5_bond_0",
        &[("eth0", "fe80::1/64"), ("eth1", "fe80::2/64"), ("bond0", "10.8.0.1/24")],
    );
    let ports = [at_rate(400, roce("mlx5_2", &[("eth2", "fe80::3/64")])), bond];
    assert_eq!(rails(&ports, &Options::default()), "mlx5_bond_0");
    assert_eq!(first_gid(&ports, &selecting("bond0")), (5, "10.8.0.1".to_owned()));
}

#[test]
fn a_container_takes_the_gid_of_its_own_virtual_function() {
    let mut function = roce(
        "mlx5_7",
        &[("ens1v3", "10.1.0.9/16"), ("net1", "fe80::7/64"), ("net1", "10.244.0.7/16")],
    );
    let LinkLayer::Roce(gids) = &mut function.link_layer else { unreachable!() };
    // This address is the host's, and no interface of the container has it.
    gids[..2].iter_mut().for_each(|entry| entry.subnet = None);
    let ports = [roce("mlx5_0", &[]), function];
    assert_eq!(first_gid(&ports, &Options::default()), (5, "10.244.0.7".to_owned()));
}

#[test]
fn a_gid_index_or_a_partition_key_narrows_a_port_or_rules_it_out() {
    let at = |index| Options { gid_index: Some(index), ..Options::default() };
    assert_eq!(first_gid(&two_roce(), &at(2)), (2, "10.8.0.1 (RoCE v1)".to_owned()));
    assert!(choose(&two_roce(), &at(9)).unwrap_err().contains("GID_INDEX, but only at 0 1 2 3"));
    let ports = [infiniband("mlx5_0", ib_address(1, &[0xffff, 0x8005]), &[])];
    let within = |pkey| choose(&ports, &Options { partition_key: Some(pkey), ..at(9) });
    let LinkLayer::InfiniBand { pkey_indices, .. } = within(5).unwrap().link_layer else {
        unreachable!()
    };
    assert_eq!(pkey_indices, [1]);
    assert!(within(6).unwrap_err().contains("[0xffff 0x8005]"));
}
