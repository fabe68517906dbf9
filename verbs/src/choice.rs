//! Chooses the ports of the rails among those described, and on RoCE the GIDs that it may use.

use std::cmp::Reverse;

use matchwire_transport::wireup::Interface;

use crate::{
    Options,
    port::{GidEntry, LinkLayer, Port},
};

/// How early `MATCHWIRE_INTERFACE` and `MATCHWIRE_ADDRESS` list something.
type Place = (usize, usize);

/// A port that is more than this many times slower than the first is no rail.
const SLOWEST_RAIL: u64 = 8;

/// What the choice of a port depends on.
pub(crate) struct Criteria<'a> {
    pub(crate) options: &'a Options,
    /// All of the machine's addresses.
    pub(crate) interfaces: &'a [Interface],
}

fn is_further_rail(port: &Port, first: &Port) -> bool {
    let is_alike = match (&port.link_layer, &first.link_layer) {
        (LinkLayer::Roce(ours), LinkLayer::Roce(theirs)) => {
            ours[0].gid.is_link_local() == theirs[0].gid.is_link_local()
        }
        (ours, theirs) => std::mem::discriminant(ours) == std::mem::discriminant(theirs),
    };
    is_alike
        && (&port.device, port.number) != (&first.device, first.number)
        && port.line_rate.map(|rate| rate.saturating_mul(SLOWEST_RAIL)) >= first.line_rate
}

impl Criteria<'_> {
    /// How early `MATCHWIRE_DEVICE` lists a port's device.
    fn place_of_device(&self, port: &Port) -> Option<usize> {
        self.options.devices.iter().position(|name| name.eq_ignore_ascii_case(&port.device))
    }

    /// The port that carries frames and those of the further rails, or else what is wrong with each.
    pub(crate) fn choose(&self, ports: &[Port]) -> Result<(Port, Vec<Port>), Vec<String>> {
        let is_ipoib_named = self.place_of_unnamed().is_none()
            && ports.iter().any(|port| {
                matches!(port.link_layer, LinkLayer::InfiniBand { .. })
                    && self.place(port).is_some()
            });
        let mut usable = Vec::new();
        let mut obstacles = Vec::new();
        for port in ports {
            match self.obstacle(port, is_ipoib_named) {
                Some(obstacle) => obstacles.push(format!("{port} {obstacle}")),
                None => usable.push(self.narrow(port.clone())),
            }
        }
        usable.sort_by_key(|port| (port.device.clone(), port.number));
        let best = usable.iter().min_by_key(|port| self.rank(port)).ok_or(obstacles)?;
        // The ranks of a node take turns among the ports that are as good, and that reach the same peers.
        let is_equal = |port: &&Port| {
            std::ptr::eq(*port, best)
                || self.rank(port) == self.rank(best) && port.shares_subnet_with(best)
        };
        let equals = Vec::from_iter(usable.iter().filter(is_equal));
        let first = equals[self.options.rank as usize % equals.len()].clone();
        usable.retain(|port| is_further_rail(port, &first));
        Ok((first, usable))
    }

    /// Leaves a RoCE port only the GIDs that the settings allow, best first.
    pub(crate) fn narrow(&self, mut port: Port) -> Port {
        if let LinkLayer::Roce(gids) = &mut port.link_layer {
            gids.retain(|entry| self.place_of_gid(entry).is_some());
            gids.sort_by_key(|entry| {
                (
                    entry.gid.is_link_local(),
                    entry.gid.version,
                    self.place_of_gid(entry),
                    self.options.near != Some(entry.gid.ip()),
                    entry.subnet.is_none(),
                    entry.gid.ip().is_ipv6(),
                )
            });
        }
        port
    }

    fn obstacle(&self, port: &Port, is_ipoib_named: bool) -> Option<String> {
        let Options { devices, port: number, .. } = self.options;
        if !devices.is_empty() && self.place_of_device(port).is_none() {
            return Some("is not of the device in MATCHWIRE_DEVICE".to_owned());
        }
        if number.is_some_and(|number| number != port.number) {
            return Some("is not the one in MATCHWIRE_PORT".to_owned());
        }
        let is_left_out = match &port.link_layer {
            LinkLayer::Unsupported(what) => return Some(format!("is {what}")),
            LinkLayer::Roce(_) | LinkLayer::InfiniBand { .. } if !port.is_active => {
                return Some("is down".to_owned());
            }
            LinkLayer::Roce(gids) if gids.is_empty() => return Some("has no GID".to_owned()),
            LinkLayer::Roce(_) => self.place(port).is_none(),
            LinkLayer::InfiniBand { .. } if is_ipoib_named => self.place(port).is_none(),
            // The settings may name a management network, which is only for the control connections.
            LinkLayer::InfiniBand { .. } => self.allows_only_loopback(),
        };
        is_left_out.then(|| "is left out by MATCHWIRE_INTERFACE or MATCHWIRE_ADDRESS".to_owned())
    }

    fn allows_only_loopback(&self) -> bool {
        let selection = &self.options.selection;
        let mut allowed = self
            .interfaces
            .iter()
            .filter(|interface| selection.place(&interface.name, Some(interface.ip())).is_some());
        self.place_of_unnamed().is_none() && allowed.all(|interface| interface.ip().is_loopback())
    }

    /// The place of something that has neither a name nor an address. It has one unless the settings list what
    /// they want.
    fn place_of_unnamed(&self) -> Option<Place> {
        self.options.selection.place("", None)
    }

    fn place_of_gid(&self, entry: &GidEntry) -> Option<Place> {
        self.options.selection.place(&entry.netdev, Some(entry.gid.ip()))
    }

    /// The best place of a port's GIDs, or of its IPoIB interfaces.
    fn place(&self, port: &Port) -> Option<Place> {
        let selection = &self.options.selection;
        match &port.link_layer {
            LinkLayer::Roce(gids) => gids.iter().filter_map(|entry| self.place_of_gid(entry)).min(),
            LinkLayer::InfiniBand { ipoib, .. } if ipoib.is_empty() => self.place_of_unnamed(),
            LinkLayer::InfiniBand { ipoib, .. } => {
                let by_name = ipoib.iter().filter_map(|name| selection.place(name, None));
                let by_address = self
                    .interfaces
                    .iter()
                    .filter(|interface| ipoib.contains(&interface.name))
                    .filter_map(|interface| selection.place(&interface.name, Some(interface.ip())));
                by_name.chain(by_address).min()
            }
            LinkLayer::Unsupported(_) => None,
        }
    }

    fn has_preferred_address(&self, port: &Port) -> bool {
        let near = self.options.near;
        match &port.link_layer {
            LinkLayer::Roce(gids) => gids.iter().any(|entry| near == Some(entry.gid.ip())),
            LinkLayer::InfiniBand { ipoib, .. } => self
                .interfaces
                .iter()
                .any(|interface| near == Some(interface.ip()) && ipoib.contains(&interface.name)),
            LinkLayer::Unsupported(_) => false,
        }
    }

    /// The least is best. The link layer counts for more than the NUMA node, so that all the ranks of a machine
    /// with InfiniBand and a RoCE-capable management port choose the same kind.
    fn rank(&self, port: &Port) -> impl Ord + use<> {
        let place = self.place(port);
        let best_gid = match &port.link_layer {
            LinkLayer::Roce(gids) => gids.first().map(|entry| entry.gid),
            LinkLayer::InfiniBand { .. } | LinkLayer::Unsupported(_) => None,
        };
        (
            self.place_of_device(port),
            place.is_none(),
            place,
            !self.has_preferred_address(port),
            best_gid.map(|gid| (gid.is_link_local(), gid.version)),
            !port.is_on_this_numa_node,
            Reverse(port.line_rate),
            best_gid.is_some_and(|gid| gid.ip().is_ipv6()),
        )
    }
}

#[cfg(test)]
mod tests {
    use matchwire_transport::wireup::{Filter, Selection};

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

    fn selecting(interface: &str) -> Options {
        let interface = Filter::parse(interface, true).unwrap();
        Options { selection: Selection { interface, ..Default::default() }, ..Default::default() }
    }

    fn choose(ports: &[Port], options: &Options) -> Result<Port, String> {
        let chosen = Criteria { options, interfaces: &machine() }.choose(ports);
        chosen.map(|(first, _)| first).map_err(|why| why.join("; "))
    }

    /// The devices of all the rails, the ordered one first.
    fn rails(ports: &[Port], options: &Options) -> String {
        let (first, further) = Criteria { options, interfaces: &machine() }.choose(ports).unwrap();
        Vec::from_iter([first].into_iter().chain(further).map(|port| port.device)).join(" ")
    }

    #[test]
    fn ranks_take_turns_among_the_near_ports_of_one_subnet() {
        let mut ports = [1, 2, 3]
            .map(|host| roce(&format!("r{host}"), &[("eth0", &format!("10.8.0.{host}/24"))]));
        ports[0].is_on_this_numa_node = false;
        let of_rank = |ports: &[Port], rank| rails(ports, &Options { rank, ..Options::default() });
        assert_eq!(
            [0, 1, 2].map(|rank| of_rank(&ports, rank)),
            ["r2 r1 r3", "r3 r1 r2", "r2 r1 r3"]
        );
        assert_eq!(of_rank(&two_roce(), 1), "mlx5_2 mlx5_3");
        assert_eq!(of_rank(&two_infiniband(), 1), "mlx5_0 mlx5_1");
        let listed =
            Options { devices: vec!["r3".into(), "r1".into()], rank: 1, ..Options::default() };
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
    fn the_preferred_address_then_the_numa_node_then_the_rate_decide() {
        let mut ports = two_roce();
        let mut options = Options::default();
        ports[1].line_rate = Some(400);
        assert_eq!(device(&ports, &options), "mlx5_3");
        ports[1].is_on_this_numa_node = false;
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
}
