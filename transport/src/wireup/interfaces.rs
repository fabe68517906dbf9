//! The machine's IP addresses.

use std::{cmp::Reverse, net::IpAddr, path::Path};

use hashbrown::HashMap;
use ipnet::IpNet;
use nix::{
    net::if_::{InterfaceFlags, if_nametoindex},
    sys::socket::SockaddrStorage,
};

use crate::{Error, Result, line_rate};

/// One address of a network interface that is up.
#[derive(Clone, Debug)]
pub struct Interface {
    /// The interface's name.
    pub name: String,
    /// The address, with the length of its subnet's prefix.
    pub net: IpNet,
    /// Whether the interface has a carrier.
    pub is_running: bool,
}

pub(super) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

impl Interface {
    /// The address.
    pub fn ip(&self) -> IpAddr {
        self.net.addr()
    }

    /// The scope that a link-local address needs if it is to be reached through this interface.
    pub(super) fn scope(&self) -> u32 {
        if_nametoindex(&*self.name).unwrap_or(0)
    }

    /// The least is the likeliest to reach another machine, and the fastest. A bridge is often only for containers.
    fn rank(&self) -> impl Ord + use<> {
        let is_bridge = Path::new("/sys/class/net").join(&self.name).join("bridge").exists();
        let ip = self.ip();
        (
            !ip.is_loopback(),
            is_link_local(ip),
            !self.is_running,
            is_bridge,
            Reverse(line_rate(&self.name, 1)),
            ip.is_ipv6(),
        )
    }
}

fn ip_of(address: SockaddrStorage) -> Option<IpAddr> {
    let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
    v4.or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

/// The machine's addresses: loopback's, and then the others from the most promising.
pub fn interfaces() -> Result<Vec<Interface>> {
    let all = nix::ifaddrs::getifaddrs().map_err(|cause| Error::system("list addresses", cause))?;
    let up = all.filter(|found| found.flags.contains(InterfaceFlags::IFF_UP)).filter_map(|found| {
        let net = IpNet::with_netmask(ip_of(found.address?)?, ip_of(found.netmask?)?).ok()?;
        let is_running = found.flags.contains(InterfaceFlags::IFF_RUNNING);
        Some(Interface { name: found.interface_name, net, is_running })
    });
    // An interface's further addresses come after every other's first, in case the list must be cut.
    let mut counts = HashMap::<_, u32>::new();
    let mut ranked = Vec::from_iter(up.map(|interface| {
        let ip = interface.ip();
        let count =
            counts.entry((interface.name.clone(), ip.is_ipv6(), is_link_local(ip))).or_default();
        *count += 1;
        ((is_link_local(ip), *count > 1, interface.rank()), interface)
    }));
    ranked.sort_by(|(first, _), (second, _)| first.cmp(second));
    Ok(ranked.into_iter().map(|(_, interface)| interface).collect())
}
