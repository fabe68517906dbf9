//! The host and port at which a job's members meet, and the addresses at which its root listens.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
};

use matchwire_transport::wireup::{Filter, Ports, Selection};

use crate::{Error, ErrorKind, Result, dialer::resolve};

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// IPv6's takes both families, if the machine has it.
const WILDCARD: [IpAddr; 2] =
    [IpAddr::V6(Ipv6Addr::UNSPECIFIED), IpAddr::V4(Ipv4Addr::UNSPECIFIED)];

#[derive(Clone)]
pub(crate) struct Place {
    /// In lower case. An IPv6 address has its brackets.
    host: String,
    /// The root takes the first that is free, and callers try each. There is at least one.
    ports: Vec<u16>,
}

fn is_own(mut address: SocketAddr) -> bool {
    address.set_port(0);
    UdpSocket::bind(address).is_ok()
}

/// Connecting a UDP socket sends nothing, and has the kernel choose its address.
fn source_for(target: SocketAddr) -> Option<IpAddr> {
    let wildcard = WILDCARD.into_iter().find(|ip| ip.is_ipv4() == target.is_ipv4())?;
    let socket = UdpSocket::bind((wildcard, 0)).ok()?;
    socket.connect(target).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// The ports that are allowed but for one, unless that is the only one.
pub(crate) fn without(allowed: &Ports, taken: u16) -> Ports {
    let ranges = allowed.0.iter().flat_map(|range| {
        let below = taken.checked_sub(1).map(|last| *range.start()..=last.min(*range.end()));
        let above = taken.checked_add(1).map(|first| first.max(*range.start())..=*range.end());
        below.into_iter().chain(above).filter(|range| !range.is_empty())
    });
    let ranges = Vec::from_iter(ranges);
    if ranges.is_empty() { allowed.clone() } else { Ports(ranges) }
}

impl Place {
    /// A name is not looked up, since it may not exist yet.
    pub(crate) fn new(host: &str, ports: Vec<u16>) -> Option<Self> {
        let bare = host.trim().trim_start_matches('[').trim_end_matches(']').to_lowercase();
        let is_name = !bare.is_empty()
            && bare.chars().all(|symbol| symbol.is_alphanumeric() || "-._".contains(symbol));
        let host = if bare.contains(':') { format!("[{bare}]") } else { bare };
        Some(Self { host, ports }).filter(|place| is_name || place.literal(0).is_some())
    }

    pub(crate) fn loopback(port: u16) -> Self {
        Self { host: Ipv4Addr::LOCALHOST.to_string(), ports: vec![port] }
    }

    /// Reads `host:port`.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let place = text.rsplit_once(':').and_then(|(host, port)| {
            let port = port.trim().parse().ok().filter(|&port| port != 0)?;
            let is_ambiguous = host.contains(':') && !host.trim().ends_with(']');
            Self::new(host, vec![port]).filter(|_| !is_ambiguous)
        });
        place.ok_or_else(|| {
            let text = format_args!(
                "{text:?} is not a host and a port, such as node0:7000, 10.0.0.1:7000 or [fd00::1]:7000"
            );
            Error::new(ErrorKind::InvalidInput, text)
        })
    }

    pub(super) fn ports(&self) -> &[u16] {
        &self.ports
    }

    /// What to dial at the attempt with this number.
    pub(super) fn target(&self, attempt: usize) -> String {
        self.at(self.ports[attempt % self.ports.len()])
    }

    pub(super) fn at(&self, port: u16) -> String {
        format!("{}:{port}", self.host)
    }

    fn literal(&self, port: u16) -> Option<SocketAddr> {
        self.at(port).parse().ok()
    }

    /// Whether no other machine can be meant to reach it. A machine's own name does not count, although
    /// it often resolves to 127.0.1.1 there.
    pub(crate) fn is_loopback(&self) -> bool {
        self.host == "localhost"
            || self.literal(0).is_some_and(|address| address.ip().to_canonical().is_loopback())
    }

    /// Whether it is certain that whoever dials it reaches this machine.
    pub(super) fn is_here(&self) -> bool {
        self.is_loopback() || self.literal(0).is_some_and(is_own)
    }

    /// The addresses that a caller may use. The settings often choose a fast network, and the place is on
    /// another, so the address from which the kernel would call the place is added to theirs.
    pub(super) fn sources(&self, selection: &Selection) -> Selection {
        if self.is_loopback() {
            return Selection::default();
        }
        let allowed = selection.restricts().then(|| selection.interfaces().ok()).flatten();
        let Some(allowed) = allowed else { return selection.clone() };
        let routed =
            resolve(&self.target(0)).unwrap_or_default().into_iter().filter_map(source_for);
        let all = allowed.iter().map(|own| own.ip()).chain(routed).map(|ip| ip.to_string());
        match Filter::parse(&Vec::from_iter(all).join(","), false) {
            Some(address) => Selection { address, ..Selection::default() },
            None => selection.clone(),
        }
    }

    /// Where the root listens: at the first of these that it can. Other machines may resolve a name
    /// differently, and a gateway may own an address, so those need the wildcard.
    pub(super) fn listeners(&self, port: u16, selection: &Selection) -> Vec<SocketAddr> {
        let with_port = |ips: [IpAddr; 2]| Vec::from(ips.map(|ip| SocketAddr::new(ip, port)));
        if self.is_here() {
            return Vec::from_iter(
                self.literal(port)
                    .or_else(|| with_port(LOOPBACK).into_iter().find(|&address| is_own(address))),
            );
        }
        if selection.restricts() {
            let allowed = selection.interfaces().unwrap_or_default();
            let is_confined = allowed.iter().all(|interface| interface.ip().is_loopback());
            let mut found = resolve(&self.at(port)).unwrap_or_default();
            found
                .retain(|&address| is_own(address) && (is_confined || !address.ip().is_loopback()));
            found.sort_by_key(|address| allowed.iter().all(|own| own.ip() != address.ip()));
            if let Some(&best) = found.first() {
                return vec![best];
            }
        }
        with_port(WILDCARD)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.target(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_are_read_as_people_type_them() {
        for (text, expected) in [
            (" Node0 : 7000\n", "node0:7000"),
            ("[FD00::1]:7", "[fd00::1]:7"),
            ("10.0.0.1:7", "10.0.0.1:7"),
        ] {
            assert_eq!(Place::parse(text).unwrap().to_string(), expected);
        }
        for text in ["", "7000", ":7000", "a", "a:0", "a:70000", "::1:7000", "tcp://a:1", "a b:1"] {
            assert!(Place::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_a_place_that_is_spelled_as_loopback_keeps_the_root_there() {
        let first =
            |host| Place::new(host, vec![7]).unwrap().listeners(7, &Selection::default())[0];
        for host in ["LocalHost", "127.0.1.1", "::1"] {
            assert!(first(host).ip().is_loopback(), "{host}");
        }
        assert!(first("node0").ip().is_unspecified());
    }
}
