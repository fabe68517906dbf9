//! A description of one port of an RDMA device, as plain data.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::sys;

/// A port, as it was when it was queried.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub(crate) device: String,
    pub(crate) number: u8,
    pub(crate) is_active: bool,
    pub(crate) mtu: sys::ibv_mtu,
    pub(crate) max_msg_sz: u32,
    pub(crate) line_rate: Option<u64>,
    /// Whether it is on the NUMA node of the core that queried it.
    pub(crate) is_on_this_numa_node: bool,
    pub(crate) link_layer: LinkLayer,
}

#[derive(Clone, Debug)]
pub(crate) enum LinkLayer {
    InfiniBand {
        address: IbAddress,
        /// The index in the port's table of each of the address's P_Keys.
        pkey_indices: Vec<u16>,
        /// The names of its IPoIB interfaces.
        ipoib: Vec<String>,
        /// The LID of its subnet manager.
        sm_lid: u16,
    },
    /// With the entries of its GID table that are in use.
    Roce(Vec<GidEntry>),
    /// Why RC QPs cannot be connected on it by their numbers.
    Unsupported(&'static str),
}

/// What a peer needs in order to reach an InfiniBand port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct IbAddress {
    pub(crate) lid: u16,
    /// The first in its table: the subnet prefix, and then the port's GUID.
    pub(crate) gid: [u8; 16],
    pub(crate) needs_grh: bool,
    pub(crate) pkeys: Vec<u16>,
}

/// The better version is the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum RoceVersion {
    V2,
    V1,
}

/// A RoCE GID, which is an IPv6 address or a mapped IPv4 one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Gid {
    pub(crate) raw: [u8; 16],
    pub(crate) version: RoceVersion,
}

/// An entry in a RoCE port's GID table.
#[derive(Clone, Debug)]
pub(crate) struct GidEntry {
    pub(crate) index: u8,
    pub(crate) gid: Gid,
    pub(crate) netdev: String,
    /// Absent if no interface that this process can see has the address.
    pub(crate) subnet: Option<IpNet>,
}

impl Gid {
    pub(crate) fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.raw).to_canonical()
    }

    pub(crate) fn is_link_local(self) -> bool {
        match self.ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.version {
            RoceVersion::V2 => write!(out, "{}", self.ip()),
            RoceVersion::V1 => write!(out, "{} (RoCE v1)", self.ip()),
        }
    }
}

impl Port {
    /// Whether whatever reaches this port is known to reach the other. Separate InfiniBand fabrics often have the
    /// same, default, subnet prefix.
    pub(crate) fn shares_subnet_with(&self, other: &Self) -> bool {
        const DEFAULT_PREFIX: [u8; 8] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0];
        match (&self.link_layer, &other.link_layer) {
            (
                LinkLayer::InfiniBand { address: ours, .. },
                LinkLayer::InfiniBand { address: theirs, .. },
            ) => ours.gid[..8] == theirs.gid[..8] && ours.gid[..8] != DEFAULT_PREFIX,
            (LinkLayer::Roce(ours), LinkLayer::Roce(theirs)) => {
                ours.first().zip(theirs.first()).is_some_and(|(ours, theirs)| {
                    !ours.gid.is_link_local()
                        && ours.subnet.is_some_and(|subnet| subnet.contains(&theirs.gid.ip()))
                })
            }
            _ => false,
        }
    }

    /// Whether two InfiniBand ports look as if they were on one fabric, which only a packet can prove.
    pub(crate) fn may_share_fabric_with(&self, other: &Self) -> bool {
        let marks = |port: &Self| match &port.link_layer {
            LinkLayer::InfiniBand { address, sm_lid, .. } => {
                Some((address.gid[..8].to_vec(), *sm_lid))
            }
            LinkLayer::Roce(_) | LinkLayer::Unsupported(_) => None,
        };
        marks(self).is_some() && marks(self) == marks(other)
    }

    /// Its LID or its first GID, for a person.
    pub(crate) fn address_text(&self) -> String {
        match &self.link_layer {
            LinkLayer::InfiniBand { address, .. } => format!("LID {}", address.lid),
            LinkLayer::Roce(gids) => {
                gids.first().map_or_else(|| "no GID".to_owned(), |entry| entry.gid.to_string())
            }
            LinkLayer::Unsupported(_) => "no address".to_owned(),
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} port {}", self.device, self.number)
    }
}

/// Ports for the tests of the pure functions.
#[cfg(test)]
pub(crate) mod examples {
    use super::*;

    pub(crate) fn port(device: &str, link_layer: LinkLayer) -> Port {
        Port {
            device: device.to_owned(),
            number: 1,
            is_active: true,
            mtu: sys::IBV_MTU_4096,
            max_msg_sz: 1 << 30,
            line_rate: Some(100),
            is_on_this_numa_node: true,
            link_layer,
        }
    }

    pub(crate) fn ib_address(lid: u16, pkeys: &[u16]) -> IbAddress {
        let gid = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, lid).octets();
        IbAddress { lid, gid, needs_grh: false, pkeys: pkeys.to_vec() }
    }

    pub(crate) fn infiniband(device: &str, address: IbAddress, ipoib: &[&str]) -> Port {
        let pkey_indices = (0..address.pkeys.len() as u16).collect();
        let ipoib = ipoib.iter().map(|&name| name.to_owned()).collect();
        port(device, LinkLayer::InfiniBand { address, pkey_indices, ipoib, sm_lid: 1 })
    }

    /// As on a ConnectX, each address has a RoCE v1 entry and then a RoCE v2 one.
    pub(crate) fn roce(device: &str, addresses: &[(&str, &str)]) -> Port {
        let mut gids = Vec::new();
        for &(netdev, subnet) in addresses {
            let subnet: IpNet = subnet.parse().unwrap();
            let raw = match subnet.addr() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                IpAddr::V6(ip) => ip.octets(),
            };
            for version in [RoceVersion::V1, RoceVersion::V2] {
                gids.push(GidEntry {
                    index: gids.len() as u8,
                    gid: Gid { raw, version },
                    netdev: netdev.to_owned(),
                    subnet: Some(subnet),
                });
            }
        }
        port(device, LinkLayer::Roce(gids))
    }
}
