//! The order in which a caller tries a peer's addresses.

use std::{
    fmt,
    net::{IpAddr, SocketAddr, SocketAddrV6},
};

use hashbrown::HashMap;

use super::{
    Interface, Options, Route, Selection,
    interfaces::{interfaces, is_link_local},
    route::{UnixName, network_id, node_id},
};

/// The most machines whose working address is remembered.
const REMEMBERED: usize = 1 << 14;

/// One way to reach a peer's control thread.
#[derive(Clone, Copy, Debug)]
pub(super) enum Candidate {
    Unix(UnixName),
    Tcp {
        /// The kernel chooses the address to call from, unless the settings have.
        from: Option<IpAddr>,
        to: SocketAddr,
        /// Whether an endpoint of the peer's machine has answered at that IP address.
        is_proven: bool,
    },
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(_) => f.write_str("its Unix socket"),
            Self::Tcp { to, .. } => to.fmt(f),
        }
    }
}

/// What is known of this machine, and of the addresses at which others have answered.
pub(super) struct Planner {
    selection: Selection,
    /// Its `node_id`, unless it uses no Unix socket.
    node: Option<u64>,
    network: u64,
    /// The machine's addresses. They are listed when a call first needs them, and again after one has failed.
    own: Option<Vec<Interface>>,
    /// By the `network_id` of the other machine.
    proven: HashMap<u64, IpAddr>,
}

impl Planner {
    pub(super) fn new(options: &Options) -> Self {
        let node = options.takes_unix.then(|| node_id(&options.node));
        Self {
            selection: options.selection.clone(),
            node,
            network: network_id(),
            own: None,
            proven: HashMap::new(),
        }
    }

    pub(super) fn note_success(&mut self, network: u64, ip: IpAddr) {
        if self.proven.len() == REMEMBERED {
            self.proven.clear();
        }
        self.proven.insert(network, ip);
    }

    pub(super) fn note_failure(&mut self) {
        self.own = None;
    }

    /// The route to an endpoint that has answered at `address`, which a gateway may have made differ from any that
    /// it knows.
    pub(super) fn through(&self, route: &Route, address: Option<SocketAddr>) -> Route {
        Route { unix: route.unix, network: self.network, addresses: Vec::from_iter(address) }
    }

    /// The ways to try, likeliest first, and why the route's other addresses are of no use.
    pub(super) fn plan(&mut self, route: &Route) -> (Vec<Candidate>, Vec<String>) {
        let unix = route.unix.filter(|name| Some(name.node) == self.node);
        let mut candidates = Vec::from_iter(unix.map(Candidate::Unix));
        if route.addresses.is_empty() {
            let why = "it listens only on its own node; give it MATCHWIRE_PROVIDER=tcp, or have it listen at a port";
            return (candidates, Vec::from_iter(unix.is_none().then(|| why.to_owned())));
        }
        let own = self.own.get_or_insert_with(|| interfaces().unwrap_or_default());
        let is_here = route.network == self.network;
        let proven = self.proven.get(&route.network).copied();
        let (mut addresses, useless) =
            order(&route.addresses, own, &self.selection, is_here, proven);
        candidates.append(&mut addresses);
        (candidates, useless)
    }
}

/// `is_here` tells that the peer has the same addresses as this process.
fn order(
    addresses: &[SocketAddr],
    own: &[Interface],
    selection: &Selection,
    is_here: bool,
    proven: Option<IpAddr>,
) -> (Vec<Candidate>, Vec<String>) {
    let allowed = Vec::from_iter(
        own.iter().filter(|own| selection.place(&own.name, Some(own.ip())).is_some()),
    );
    let is_on_link =
        |ip: IpAddr| !is_link_local(ip) && allowed.iter().any(|own| own.net.contains(&ip));
    let mut sorted = addresses.to_vec();
    sorted.sort_by_cached_key(|to| (Some(to.ip()) != proven, !is_on_link(to.ip())));
    let mut candidates = Vec::new();
    let mut useless = Vec::new();
    for to in sorted {
        let ip = to.ip();
        let is_proven = Some(ip) == proven;
        let before = candidates.len();
        // Two machines that each have a container bridge often share its address.
        if !is_here
            && (ip.is_loopback() || !is_link_local(ip) && own.iter().any(|own| own.ip() == ip))
        {
            useless.extend(
                (!ip.is_loopback() || addresses.len() == 1)
                    .then(|| format!("{to} is this machine's address too")),
            );
            continue;
        }
        match to {
            SocketAddr::V6(to) if is_link_local(ip) => {
                let links = allowed.iter().filter(|own| is_link_local(own.ip()));
                let scoped =
                    links.map(|own| SocketAddrV6::new(*to.ip(), to.port(), 0, own.scope()).into());
                candidates.extend(scoped.map(|to| Candidate::Tcp { from: None, to, is_proven }));
            }
            _ if ip.is_loopback() || !selection.restricts() => {
                candidates.push(Candidate::Tcp { from: None, to, is_proven })
            }
            _ => {
                let sources = allowed.iter().filter(|own| {
                    own.ip().is_ipv4() == ip.is_ipv4()
                        && !is_link_local(own.ip())
                        && (is_here || !own.ip().is_loopback())
                        && (own.net.contains(&ip) || !is_on_link(ip))
                });
                candidates.extend(sources.map(|own| Candidate::Tcp {
                    from: Some(own.ip()),
                    to,
                    is_proven,
                }));
            }
        }
        if candidates.len() == before {
            useless.push(format!("{to} has no address here to be called from"));
        }
    }
    (candidates, useless)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wireup::Filter;

    fn tried(
        addresses: &[&str],
        interface: &str,
        is_here: bool,
        proven: Option<&str>,
    ) -> Vec<String> {
        let own = [
            ("lo", "127.0.0.1/8"),
            ("eth0", "10.9.0.1/24"),
            ("eth1", "10.8.0.1/24"),
            ("docker0", "172.17.0.1/16"),
        ]
        .map(|(name, net)| Interface {
            name: name.to_owned(),
            net: net.parse().unwrap(),
            is_running: true,
        });
        let addresses =
            Vec::from_iter(addresses.iter().map(|ip| SocketAddr::new(ip.parse().unwrap(), 7)));
        let selection = Selection {
            interface: Filter::parse(interface, true).unwrap(),
            ..Selection::default()
        };
        let (candidates, _) =
            order(&addresses, &own, &selection, is_here, proven.map(|ip| ip.parse().unwrap()));
        let describe = |candidate| match candidate {
            Candidate::Tcp { from: Some(from), to, .. } => format!("{from}>{}", to.ip()),
            Candidate::Tcp { from: None, to, .. } => to.ip().to_string(),
            Candidate::Unix(_) => unreachable!(),
        };
        candidates.into_iter().map(describe).collect()
    }

    #[test]
    fn a_shared_subnet_comes_first_and_a_shared_address_never() {
        let theirs = ["127.0.0.1", "192.168.1.2", "172.17.0.1", "10.9.0.2"];
        assert_eq!(tried(&theirs, "auto", false, None), ["10.9.0.2", "192.168.1.2"]);
        assert_eq!(tried(&theirs, "auto", false, Some("192.168.1.2")), ["192.168.1.2", "10.9.0.2"]);
        assert_eq!(tried(&theirs, "auto", true, None)[0], "127.0.0.1");
    }

    #[test]
    fn calls_leave_only_from_the_addresses_that_the_settings_allow() {
        let theirs = ["192.168.1.2", "10.8.0.2", "fd00::2"];
        assert_eq!(
            tried(&theirs, "eth*", false, None),
            ["10.8.0.1>10.8.0.2", "10.9.0.1>192.168.1.2", "10.8.0.1>192.168.1.2"]
        );
        assert!(tried(&theirs, "lo", false, None).is_empty());
    }
}
