//! The sockets at which an endpoint listens, and the route that names them.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6},
    ops::RangeInclusive,
};

use hashbrown::HashSet;
use rustix::{
    io::Errno,
    net::{self, sockopt},
};

use super::{
    Interface, Options, Route, Selection, Stream,
    interfaces::is_link_local,
    route::{UnixName, network_id, node_id},
};
use crate::{Error, ErrorKind, Result, random};

/// The most addresses in a route that are not link-local, and the most that are.
const MAX_ADDRESSES: usize = 480;
const MAX_LINK_LOCAL: usize = 32;

/// From where an endpoint takes calls over TCP, beside those at a service's port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    /// From nowhere.
    #[default]
    None,
    /// From this machine.
    Loopback,
    /// From any machine.
    Network,
}

/// The TCP ports at which to listen. By default the kernel chooses.
#[derive(Clone, Debug, Default)]
pub struct Ports(pub Vec<RangeInclusive<u16>>);

impl Ports {
    /// The ports to try, from a random one on, so that the ranks of a node seldom try the same.
    pub fn to_try(&self) -> Vec<u16> {
        let mut ports = Vec::from_iter(self.0.iter().cloned().flatten());
        if ports.is_empty() {
            return vec![0];
        }
        let first = random().map_or(0, usize::from_le_bytes) % ports.len();
        ports.rotate_left(first);
        ports
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges = self.0.iter().map(|range| format!("{}-{}", range.start(), range.end()));
        f.write_str(&Vec::from_iter(ranges).join(","))
    }
}

fn bind(address: SocketAddr) -> rustix::io::Result<Stream> {
    let stream = Stream::tcp(address.ip())?;
    sockopt::set_socket_reuseaddr(&stream, true)?;
    if address.ip() == Ipv6Addr::UNSPECIFIED {
        sockopt::set_ipv6_v6only(&stream, false)?;
    }
    net::bind(&stream, &address)?;
    net::listen(&stream, i32::MAX)?;
    Ok(stream)
}

/// Listens at an address, or if its port is 0 at one of `ports`, and returns the address that it got. IPv6's
/// wildcard takes both families.
pub fn listen_at(mut address: SocketAddr, ports: &Ports) -> Result<(Stream, SocketAddr)> {
    let asked = address;
    let is_ranged = asked.port() == 0 && !ports.0.is_empty();
    // Two processes that start to listen at one port at the same moment can both fail, so each is tried twice.
    for port in if is_ranged { ports.to_try().repeat(2) } else { vec![asked.port()] } {
        address.set_port(port);
        match bind(address) {
            Ok(stream) => {
                address.set_port(stream.local_address().map_or(port, |bound| bound.port()));
                return Ok((stream, address));
            }
            Err(Errno::ADDRINUSE | Errno::ACCESS) if is_ranged => {}
            Err(cause) => return Err(Error::system(format_args!("listen at {asked}"), cause)),
        }
    }
    let ip = asked.ip();
    let text = format_args!(
        "cannot listen at {ip}: none of the ports {ports} is free; MATCHWIRE_TCP_PORTS needs one for each endpoint of a machine"
    );
    Err(Error::new(ErrorKind::System, text))
}

/// The addresses that an endpoint which listens for other machines tells them of, the likeliest first.
pub fn published(selection: &Selection) -> Result<Vec<Interface>> {
    let mut routable = 0..MAX_ADDRESSES;
    let mut link_local = 0..MAX_LINK_LOCAL;
    let mut seen = HashSet::new();
    let mut allowed = selection.interfaces()?;
    allowed.retain(|found| {
        let room = if is_link_local(found.ip()) { &mut link_local } else { &mut routable };
        // One link-local address on two links needs a listener on each, if it is bound.
        let link = (selection.restricts() && is_link_local(found.ip())).then(|| found.name.clone());
        seen.insert((found.ip(), link)) && room.next().is_some()
    });
    Ok(allowed)
}

fn any_port_of(interface: &Interface) -> SocketAddr {
    match interface.ip() {
        IpAddr::V6(ip) if is_link_local(ip.into()) => {
            SocketAddrV6::new(ip, 0, 0, interface.scope()).into()
        }
        ip => SocketAddr::new(ip, 0),
    }
}

pub(super) struct Listener {
    pub(super) stream: Stream,
    pub(super) is_unix: bool,
    /// Whether it is the port that the program has asked for.
    pub(super) is_service: bool,
}

#[derive(Default)]
pub(super) struct Listeners {
    pub(super) all: Vec<Listener>,
    pub(super) route: Route,
    pub(super) service: Option<SocketAddr>,
}

impl Listeners {
    pub(super) fn open(options: &Options) -> Result<Self> {
        let mut listeners = Self::default();
        listeners.route.network = network_id();
        if options.takes_unix {
            listeners.open_unix(UnixName::new(node_id(&options.node))?)?;
        }
        if !options.service.is_empty() {
            listeners.open_service(options)?;
        }
        // A service needs only its one port, unless that is of no use to its job.
        match options.scope {
            Scope::None => {}
            Scope::Loopback if listeners.service.is_some() => {}
            Scope::Network if listeners.service.is_some_and(|it| it.ip().is_unspecified()) => {}
            Scope::Loopback | Scope::Network => listeners.open_tcp(options)?,
        }
        Ok(listeners)
    }

    fn open_unix(&mut self, name: UnixName) -> Result<()> {
        let opened = Stream::unix().and_then(|stream| {
            net::bind(&stream, &name.address()?)?;
            net::listen(&stream, i32::MAX).map(|()| stream)
        });
        let stream = opened.map_err(|cause| Error::system("listen at a Unix socket", cause))?;
        self.all.push(Listener { stream, is_unix: true, is_service: false });
        self.route.unix = Some(name);
        Ok(())
    }

    fn open_service(&mut self, options: &Options) -> Result<()> {
        let bound = self.add_first(options.service.iter().copied(), options, true)?;
        self.service = Some(bound);
        Ok(())
    }

    fn open_tcp(&mut self, options: &Options) -> Result<()> {
        if options.scope == Scope::Network && !options.selection.restricts() {
            let wildcards = [Ipv6Addr::UNSPECIFIED.into(), IpAddr::from(Ipv4Addr::UNSPECIFIED)];
            return self
                .add_first(wildcards.map(|ip| SocketAddr::new(ip, 0)), options, false)
                .map(drop);
        }
        let allowed = published(&options.selection)?;
        // Loopback has a second address only in case the first is missing.
        let (loopback, others): (Vec<_>, Vec<_>) =
            allowed.iter().map(any_port_of).partition(|it| it.ip().is_loopback());
        let near = (!loopback.is_empty()).then(|| self.add_first(loopback, options, false));
        let mut far: Option<Result<SocketAddr>> = None;
        if options.scope == Scope::Network || near.is_none() {
            for any in others {
                // One port for all the addresses spares a narrow range.
                let mut shared = any;
                shared
                    .set_port(far.iter().chain(&near).flatten().next().map_or(0, SocketAddr::port));
                // An address may be unusable, as IPv6's are while they are checked for duplicates.
                let outcome = self.add_first([shared, any], options, false);
                far = Some(match far {
                    Some(Ok(bound)) => Ok(bound),
                    Some(Err(first)) => outcome.or(Err(first)),
                    None => outcome,
                });
            }
        }
        // Loopback alone is no success if other machines are to call.
        far.or(near).transpose().map(drop)
    }

    /// Listens at the first of some addresses that will have it, and adds that to the route.
    fn add_first(
        &mut self,
        addresses: impl IntoIterator<Item = SocketAddr>,
        options: &Options,
        is_service: bool,
    ) -> Result<SocketAddr> {
        let mut outcome = Err(Error::invalid("there is no address to listen at"));
        for address in addresses {
            outcome = outcome.or_else(|_| listen_at(address, &options.ports));
        }
        let (stream, bound) = outcome?;
        self.all.push(Listener { stream, is_unix: false, is_service });
        if bound.ip().is_unspecified() {
            let allowed = published(&options.selection)?;
            let taken =
                allowed.iter().map(Interface::ip).filter(|ip| bound.is_ipv6() || ip.is_ipv4());
            self.route.addresses.extend(taken.map(|ip| SocketAddr::new(ip, bound.port())));
        } else {
            self.route.addresses.push(SocketAddr::new(bound.ip().to_canonical(), bound.port()));
        }
        Ok(bound)
    }
}
