//! The order in which a caller tries a peer's addresses.

use std::{
    fmt,
    net::{IpAddr, SocketAddr, SocketAddrV6},
};

use hashbrown::{HashMap, HashSet};
use ipnet::IpNet;

use super::{
    Interface, Options, Route, Selection,
    interfaces::{interfaces, is_link_local},
    route::{UnixName, network_id, node_id},
};

/// The most machines whose working path is remembered.
const REMEMBERED: usize = 1 << 14;
/// The most pairs of a peer's address and one of this machine's that are tried, of each sort, beyond one for each
/// of the peer's addresses.
const MAX_PAIRS: usize = 128;

/// How far a TCP address is believed to lead to the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// It is the peer's machine: an endpoint of that has answered there.
    Proven,
    Plausible,
    /// It is also tried from another source address, or on another link.
    Alternative,
    /// This machine has it too, as hosts with a container bridge do. It is right only if the two are one machine
    /// after all, whose containers hide that.
    Own,
}

/// A TCP connection that could be made.
#[derive(Clone, Copy, Debug)]
pub(super) struct Path {
    /// The address to call from, unless the kernel is to choose.
    pub(super) from: Option<IpAddr>,
    pub(super) to: SocketAddr,
    pub(super) standing: Standing,
}

impl Path {
    /// Whether the two differ at most in their ports, and so lead to one machine.
    fn is_like(&self, other: &Self) -> bool {
        let mut to = self.to;
        to.set_port(other.to.port());
        self.from == other.from && to == other.to
    }
}

/// One way to reach a peer's control thread.
#[derive(Clone, Copy, Debug)]
pub(super) enum Candidate {
    Unix(UnixName),
    Tcp(Path),
}

impl Candidate {
    pub(super) fn path(self) -> Option<Path> {
        match self {
            Self::Unix(_) => None,
            Self::Tcp(path) => Some(path),
        }
    }

    /// Whether the two are to one TCP address.
    pub(super) fn has_address_of(self, other: Self) -> bool {
        self.path().zip(other.path()).is_some_and(|(first, second)| first.to == second.to)
    }

    pub(super) fn standing(self) -> Standing {
        self.path().map_or(Standing::Proven, |path| path.standing)
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(_) => f.write_str("its Unix socket"),
            Self::Tcp(Path { to, from: None, .. }) => to.fmt(f),
            Self::Tcp(Path { to, from: Some(from), .. }) => write!(f, "{to} from {from}"),
        }
    }
}

/// This machine's addresses, as a caller needs them.
struct Machine {
    all: Vec<IpAddr>,
    /// The addresses that the settings allow, but for the link-local ones. The most wanted come first, except that the
    /// first of each subnet comes before any further one.
    allowed: Vec<IpNet>,
    /// The scope of each link that has an allowed link-local address.
    links: Vec<u32>,
    /// Whether the settings choose the address to call from.
    is_restricted: bool,
}

impl Machine {
    fn new(all: &[Interface], selection: &Selection) -> Self {
        let (link_local, allowed): (Vec<_>, Vec<_>) =
            selection.among(all).into_iter().partition(|own| is_link_local(own.ip()));
        let mut links = Vec::from_iter(link_local.iter().map(Interface::scope));
        links.dedup();
        // A peer that cannot answer one address seldom can answer another of its subnet.
        let mut subnets = HashSet::new();
        let (mut allowed, further): (Vec<_>, Vec<_>) =
            allowed.iter().map(|own| own.net).partition(|net| subnets.insert(net.trunc()));
        allowed.extend(further);
        Self {
            all: all.iter().map(Interface::ip).collect(),
            allowed,
            links,
            is_restricted: selection.restricts(),
        }
    }

    fn is_on_link(&self, ip: IpAddr) -> bool {
        self.allowed.iter().any(|net| net.contains(&ip))
    }

    /// The ways to call an address, of which the first is the likeliest. The kernel's choice of a source may be one
    /// that the peer has no route to, so the others follow it.
    fn paths_to(&self, to: SocketAddr, is_here: bool) -> Vec<Path> {
        let path = |from, to| Path { from, to, standing: Standing::Alternative };
        let ip = to.ip();
        if let SocketAddr::V6(to) = to
            && is_link_local(ip)
        {
            let on = |&scope| path(None, SocketAddrV6::new(*to.ip(), to.port(), 0, scope).into());
            return self.links.iter().take(MAX_PAIRS).map(on).collect();
        }
        if ip.is_loopback() || !self.is_restricted && self.all.contains(&ip) {
            return vec![path(None, to)];
        }
        let suits = |net: &&IpNet| {
            net.addr().is_ipv4() == ip.is_ipv4() && (is_here || !net.addr().is_loopback())
        };
        let mut sources = Vec::from_iter(self.allowed.iter().filter(suits));
        sources.sort_by_key(|net| !net.contains(&ip));
        let bound = sources.iter().take(MAX_PAIRS).map(|net| path(Some(net.addr()), to));
        if self.is_restricted {
            return bound.collect();
        }
        let has_choice = sources.iter().filter(|net| !net.addr().is_loopback()).count() > 1;
        [path(None, to)].into_iter().chain(bound.filter(|_| has_choice)).collect()
    }

    /// The paths to try, likeliest first, and why the other addresses are of no use. `is_here` tells that the peer
    /// has the same addresses as this process.
    fn order(
        &self,
        addresses: &[SocketAddr],
        is_here: bool,
        proven: Option<&Path>,
    ) -> (Vec<Path>, Vec<String>) {
        let mut sorted = addresses.to_vec();
        sorted.sort_by_cached_key(|to| !self.is_on_link(to.ip()));
        let mut firsts = Vec::new();
        let mut own = Vec::new();
        let mut alternatives = Vec::new();
        let mut useless = Vec::new();
        for (place, to) in sorted.into_iter().enumerate() {
            let ip = to.ip();
            let is_own = ip.is_loopback() || !is_link_local(ip) && self.all.contains(&ip);
            let mut paths = self.paths_to(to, is_here).into_iter();
            let Some(first) = paths.next() else {
                useless.push(format!("{to} has no address here to be called from"));
                continue;
            };
            if is_own && !is_here {
                own.push(Path { standing: Standing::Own, ..first });
            } else {
                let standing = if is_own { Standing::Proven } else { Standing::Plausible };
                firsts.push(Path { standing, ..first });
                let is_on_link = self.is_on_link(ip);
                let ranked =
                    paths.enumerate().map(|(turn, path)| ((is_on_link, place + turn), path));
                alternatives.extend(ranked);
            }
        }
        // The kernel's source is seldom wrong on a shared subnet, so routed addresses come first, and among them
        // pairs of likely ones. Neither sort crowds the other out.
        alternatives.sort_by_key(|&(rank, _)| rank);
        let (links, sources): (Vec<_>, Vec<_>) =
            alternatives.into_iter().map(|(_, path)| path).partition(|path| path.from.is_none());
        let mut paths = firsts;
        paths.extend(sources.into_iter().take(MAX_PAIRS));
        paths.extend(links.into_iter().take(MAX_PAIRS));
        paths.extend(own);
        if let Some(place) = proven.and_then(|it| paths.iter().position(|path| path.is_like(it))) {
            paths[place].standing = Standing::Proven;
            paths[..=place].rotate_right(1);
        }
        (paths, useless)
    }
}

/// What is known of this machine, and of the paths by which others have answered.
pub(super) struct Planner {
    selection: Selection,
    /// Its `node_id`, unless it uses no Unix socket.
    node: Option<u64>,
    network: u64,
    /// It is read when a call first needs it, and again after one has failed.
    machine: Option<Machine>,
    /// By the `network_id` of the other machine.
    proven: HashMap<u64, Path>,
}

impl Planner {
    /// This machine's `network_id`.
    pub(super) fn network(&self) -> u64 {
        self.network
    }

    pub(super) fn new(options: &Options) -> Self {
        let node = options.takes_unix.then(|| node_id(&options.node));
        Self {
            selection: options.selection.clone(),
            node,
            network: network_id(),
            machine: None,
            proven: HashMap::new(),
        }
    }

    pub(super) fn note_success(&mut self, network: u64, path: Path) {
        if self.proven.len() == REMEMBERED {
            self.proven.clear();
        }
        self.proven.insert(network, path);
    }

    pub(super) fn note_failure(&mut self) {
        self.machine = None;
    }

    /// The route to an endpoint that has answered at `address`, which a gateway may have made differ from any that
    /// it knows.
    pub(super) fn through(&self, unix: Option<UnixName>, address: Option<SocketAddr>) -> Route {
        Route { unix, network: self.network, addresses: Vec::from_iter(address), is_dialled: true }
    }

    /// The ways to try, likeliest first, and why the route's other addresses are of no use.
    pub(super) fn plan(&mut self, route: &Route) -> (Vec<Candidate>, Vec<String>) {
        let unix = route.unix.filter(|name| Some(name.node) == self.node);
        let mut candidates = Vec::from_iter(unix.map(Candidate::Unix));
        if route.addresses.is_empty() {
            let why = "it listens only on its own node; give it MATCHWIRE_PROVIDER=tcp, or have it listen at a port";
            return (candidates, Vec::from_iter(unix.is_none().then(|| why.to_owned())));
        }
        if let (true, &[to]) = (route.is_dialled, &route.addresses[..]) {
            candidates.push(Candidate::Tcp(Path { from: None, to, standing: Standing::Proven }));
            return (candidates, Vec::new());
        }
        let machine = self.machine.get_or_insert_with(|| {
            Machine::new(&interfaces().unwrap_or_default(), &self.selection)
        });
        let is_here = route.network == self.network;
        let (paths, useless) =
            machine.order(&route.addresses, is_here, self.proven.get(&route.network));
        candidates.extend(paths.into_iter().map(Candidate::Tcp));
        (candidates, useless)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wireup::Filter;

    fn machine(interface: &str) -> Machine {
        let own = [("lo", "127.0.0.1/8"), ("eth0", "10.9.0.1/24"), ("docker0", "172.17.0.1/16")]
            .map(|(name, net)| Interface {
                name: name.to_owned(),
                net: net.parse().unwrap(),
                is_running: true,
            });
        let interface = Filter::parse(interface, true).unwrap();
        Machine::new(&own, &Selection { interface, ..Selection::default() })
    }

    fn paths(machine: &Machine, ips: &[&str], is_here: bool, proven: Option<&Path>) -> Vec<Path> {
        let addresses = ips.iter().map(|ip| SocketAddr::new(ip.parse().unwrap(), 7));
        machine.order(&Vec::from_iter(addresses), is_here, proven).0
    }

    fn describe(paths: &[Path]) -> String {
        let one = |path: &Path| match path.from {
            Some(from) => format!("{from}>{}", path.to.ip()),
            None => path.to.ip().to_string(),
        };
        Vec::from_iter(paths.iter().map(one)).join(" ")
    }

    #[test]
    fn a_shared_subnet_comes_first_then_other_sources_and_a_shared_address_last() {
        let machine = machine("auto");
        let theirs = ["127.0.0.1", "192.168.1.2", "172.17.0.1", "10.9.0.2"];
        let found = paths(&machine, &theirs, false, None);
        assert_eq!(
            describe(&found),
            "10.9.0.2 192.168.1.2 10.9.0.1>192.168.1.2 172.17.0.1>192.168.1.2 10.9.0.1>10.9.0.2 \
             172.17.0.1>10.9.0.2 127.0.0.1 172.17.0.1"
        );
        let again = paths(&machine, &theirs, false, Some(&found[2]));
        assert_eq!(describe(&again[..2]), "10.9.0.1>192.168.1.2 10.9.0.2");
        assert_eq!(describe(&paths(&machine, &theirs, true, None)[..1]), "127.0.0.1");
    }

    #[test]
    fn calls_leave_only_from_the_addresses_that_the_settings_allow() {
        let theirs = ["192.168.1.2", "10.9.0.2", "fd00::2"];
        assert_eq!(
            describe(&paths(&machine("eth*"), &theirs, false, None)),
            "10.9.0.1>10.9.0.2 10.9.0.1>192.168.1.2"
        );
        assert!(paths(&machine("lo"), &theirs, false, None).is_empty());
    }

    #[test]
    fn two_machines_with_many_links_do_not_try_every_pair() {
        let machine = Machine { links: (1..=100).collect(), ..machine("auto") };
        let theirs = Vec::from_iter((1..=30).map(|host| format!("fe80::{host}")));
        let theirs = Vec::from_iter(theirs.iter().map(String::as_str));
        assert_eq!(paths(&machine, &theirs, false, None).len(), theirs.len() + MAX_PAIRS);
    }
}
