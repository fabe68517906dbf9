//! Finds the path from this endpoint's port to a peer's, from their two addresses alone.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use crate::port::{Gid, GidEntry, IbAddress, LinkLayer, Port};

/// The bits of a P_Key that name its partition. The other is set for a full member.
pub(crate) const PARTITION: u16 = 0x7fff;
const DEFAULT_PARTITION: u16 = 0x7fff;
/// The LIDs above these are multicast.
const UNICAST_LIDS: std::ops::Range<u16> = 1..0xc000;
/// The most GIDs that are offered to a peer.
const MAX_GIDS: usize = 32;

/// What a peer is told of a port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum PortAddress {
    InfiniBand(IbAddress),
    /// Best first.
    Roce(Vec<Gid>),
}

/// How a QP's packets are addressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Path {
    /// With the peer's GID if packets need a global route header (GRH).
    InfiniBand {
        dlid: u16,
        dgid: Option<[u8; 16]>,
        pkey_index: u16,
    },
    Roce {
        sgid_index: u8,
        sgid: Gid,
        dgid: Gid,
    },
}

impl PortAddress {
    pub(crate) fn of(port: &Port) -> Result<Self, String> {
        match &port.link_layer {
            LinkLayer::Unsupported(what) => Err(format!("{port} is {what}")),
            LinkLayer::InfiniBand { .. } | LinkLayer::Roce(_) if !port.is_active => {
                Err(format!("{port} is down"))
            }
            LinkLayer::InfiniBand { address, .. } => Ok(Self::InfiniBand(address.clone())),
            LinkLayer::Roce(gids) => {
                Ok(Self::Roce(gids.iter().take(MAX_GIDS).map(|entry| entry.gid).collect()))
            }
        }
    }
}

impl Path {
    /// The best path from a port to a peer's. On RoCE it starts at `sgid`, if the peer has chosen one.
    pub(crate) fn find(port: &Port, to: &PortAddress, sgid: Option<Gid>) -> Result<Self, String> {
        match (&port.link_layer, to) {
            (LinkLayer::InfiniBand { address, pkey_indices, .. }, PortAddress::InfiniBand(to)) => {
                over_infiniband(address, pkey_indices, to)
            }
            (LinkLayer::Roce(gids), PortAddress::Roce(to)) => {
                over_roce(gids, &to[..to.len().min(MAX_GIDS)], sgid)
            }
            (LinkLayer::InfiniBand { .. }, PortAddress::Roce(_))
            | (LinkLayer::Roce(_), PortAddress::InfiniBand(_)) => Err(
                "one port is InfiniBand and the other is RoCE; MATCHWIRE_DEVICE chooses a device"
                    .to_owned(),
            ),
            (LinkLayer::Unsupported(what), _) => Err(format!("{port} is {what}")),
        }
    }

    /// Whether it is known to need no router, from this port.
    pub(crate) fn is_within_subnet(&self, port: &Port) -> bool {
        match (self, &port.link_layer) {
            (Self::InfiniBand { dgid, .. }, LinkLayer::InfiniBand { address, .. }) => {
                dgid.is_none_or(|gid| gid[..8] == address.gid[..8])
            }
            (Self::Roce { sgid, dgid, .. }, LinkLayer::Roce(gids)) => gids.iter().any(|entry| {
                entry.gid == *sgid && entry.subnet.is_some_and(|subnet| subnet.contains(&dgid.ip()))
            }),
            _ => false,
        }
    }

    /// The peer's LID or GID, for a person.
    pub(crate) fn destination(&self) -> String {
        match self {
            Self::InfiniBand { dlid, .. } => format!("LID {dlid}"),
            Self::Roce { dgid, .. } => dgid.to_string(),
        }
    }
}

fn is_unicast(gid: [u8; 16]) -> bool {
    let ip = Ipv6Addr::from(gid).to_canonical();
    !ip.is_multicast() && !ip.is_unspecified()
}

/// Both sides come to the same partition: the default one if they can use it, and otherwise the lowest.
fn over_infiniband(ours: &IbAddress, indices: &[u16], theirs: &IbAddress) -> Result<Path, String> {
    let needs_grh = ours.needs_grh || theirs.needs_grh || ours.gid[..8] != theirs.gid[..8];
    if !UNICAST_LIDS.contains(&theirs.lid) {
        return Err(format!("{} is not the LID of a port", theirs.lid));
    }
    if needs_grh && !is_unicast(theirs.gid) {
        return Err(format!("{} is not the GID of a port", Ipv6Addr::from(theirs.gid)));
    }
    let is_full_member = |pkey: u16| pkey & !PARTITION != 0;
    // Two limited members of a partition cannot reach each other.
    let is_shared = |our: u16| {
        let fits =
            |&their: &u16| their & PARTITION == our & PARTITION && is_full_member(our | their);
        theirs.pkeys.iter().any(fits)
    };
    let shared = ours.pkeys.iter().zip(indices).filter(|&(&pkey, _)| is_shared(pkey));
    let best = shared.min_by_key(|&(&pkey, _)| {
        (pkey & PARTITION != DEFAULT_PARTITION, pkey & PARTITION, !is_full_member(pkey))
    });
    let (_, &pkey_index) =
        best.ok_or("the two ports share no partition (P_Key) of which either is a full member")?;
    Ok(Path::InfiniBand { dlid: theirs.lid, dgid: needs_grh.then_some(theirs.gid), pkey_index })
}

fn over_roce(ours: &[GidEntry], theirs: &[Gid], sgid: Option<Gid>) -> Result<Path, String> {
    let are_alike = |our: Gid, their: Gid| {
        our.version == their.version
            && our.ip().is_ipv4() == their.ip().is_ipv4()
            && our.is_link_local() == their.is_link_local()
    };
    let pairs = ours
        .iter()
        .filter(|our| sgid.is_none_or(|sgid| sgid == our.gid))
        .flat_map(|our| theirs.iter().map(move |&their| (our, their)))
        .filter(|&(our, their)| is_unicast(their.raw) && are_alike(our.gid, their));
    // The first of equals is taken, which keeps the order of both lists.
    let best = pairs.min_by_key(|(our, their)| {
        let is_in_subnet = our.subnet.is_some_and(|subnet| subnet.contains(&their.ip()));
        (our.gid.is_link_local(), our.gid.version, !is_in_subnet)
    });
    let Some((our, dgid)) = best else {
        let ours = Vec::from_iter(ours.iter().map(|entry| entry.gid.to_string())).join(", ");
        let theirs = Vec::from_iter(theirs.iter().map(Gid::to_string)).join(", ");
        return Err(format!(
            "the two ports have no GIDs of one RoCE version and address family: [{ours}] and [{theirs}]"
        ));
    };
    Ok(Path::Roce { sgid_index: our.index, sgid: our.gid, dgid })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::port::{RoceVersion, examples::*};

    fn between(from: &Port, to: &Port) -> Result<Path, String> {
        Path::find(from, &PortAddress::of(to)?, None)
    }

    fn ib_path(from: &IbAddress, to: &IbAddress) -> Result<Path, String> {
        between(&infiniband("a", from.clone(), &[]), &infiniband("b", to.clone(), &[]))
    }

    fn roce_port(subnets: &[&str]) -> Port {
        roce("mlx5_0", &Vec::from_iter(subnets.iter().map(|&subnet| ("eth0", subnet))))
    }

    #[test]
    fn infiniband_has_a_grh_only_between_subnets_or_if_either_port_needs_one() {
        let plain = ib_address(1, &[0xffff]);
        let neighbour = ib_address(2, &[0xffff]);
        let path = Path::InfiniBand { dlid: 2, dgid: None, pkey_index: 0 };
        assert_eq!(ib_path(&plain, &neighbour), Ok(path));
        let mut distant = neighbour.clone();
        distant.gid[7] = 1;
        for other in [distant, IbAddress { needs_grh: true, ..neighbour }] {
            for (from, to) in [(&plain, &other), (&other, &plain)] {
                let path = Path::InfiniBand { dlid: to.lid, dgid: Some(to.gid), pkey_index: 0 };
                assert_eq!(ib_path(from, to), Ok(path));
            }
        }
    }

    #[test]
    fn both_sides_choose_the_same_partition() {
        let index = |ours: &[u16], theirs: &[u16]| match ib_path(
            &ib_address(1, ours),
            &ib_address(2, theirs),
        )
        .ok()?
        {
            Path::InfiniBand { pkey_index, .. } => Some(pkey_index),
            Path::Roce { .. } => None,
        };
        let indices = |first, second| index(first, second).zip(index(second, first));
        assert_eq!(indices(&[0x8001, 0xffff], &[0x7fff, 0x8001]), Some((1, 0)));
        assert_eq!(indices(&[0x7fff, 0x8002, 0x8001], &[0x7fff, 0x0001, 0x8002]), Some((2, 1)));
        assert_eq!(indices(&[0x7fff, 0xffff], &[0x7fff, 0xffff]), Some((1, 1)));
        assert_eq!(indices(&[0x7fff, 0x8001], &[0x7fff, 0x8002]), None);
    }

    #[test]
    fn roce_prefers_v2_in_one_subnet_and_takes_link_local_last() {
        let ours = roce_port(&["fe80::1/64", "10.1.0.1/24", "10.2.0.1/24", "fd00::1/64"]);
        for (theirs, expected) in [
            (&["fe80::2/64", "10.3.0.2/24", "10.2.0.2/24"][..], "10.2.0.1 to 10.2.0.2"),
            (&["10.3.0.2/24", "fd00::2/64"], "fd00::1 to fd00::2"),
            (&["fe80::2/64", "10.3.0.2/24"], "10.1.0.1 to 10.3.0.2"),
            (&["fe80::2/64"], "fe80::1 to fe80::2"),
        ] {
            let theirs = roce_port(theirs);
            let Ok(Path::Roce { sgid, dgid, .. }) = between(&ours, &theirs) else { panic!() };
            assert_eq!(format!("{sgid} to {dgid}"), expected);
            let back = Path::find(&theirs, &PortAddress::Roce(vec![sgid]), Some(dgid));
            assert!(matches!(back, Ok(Path::Roce { sgid: from, .. }) if from == dgid));
        }
    }

    #[test]
    fn roce_v1_is_used_if_a_peer_has_nothing_else() {
        let old = Gid {
            raw: Ipv6Addr::from([0xfd00, 0, 0, 0, 0, 0, 0, 2]).octets(),
            version: RoceVersion::V1,
        };
        let path = Path::find(&roce_port(&["fd00::1/64"]), &PortAddress::Roce(vec![old]), None);
        assert!(matches!(path, Ok(Path::Roce { sgid_index: 0, .. })), "{path:?}");
    }

    #[test]
    fn unlike_ports_and_impossible_addresses_are_declined() {
        let ethernet = roce_port(&["10.1.0.1/24"]);
        let ib = |lid| infiniband("mlx5_1", ib_address(lid, &[0xffff]), &[]);
        for (from, to, reason) in [
            (&ethernet, &ib(1), "InfiniBand and the other is RoCE"),
            (&ib(1), &ethernet, "InfiniBand and the other is RoCE"),
            (&ib(1), &ib(0), "0 is not the LID"),
            (&ib(1), &ib(0xc000), "is not the LID"),
            (&ethernet, &roce_port(&["fd00::2/64"]), "fd00::2"),
            (&ethernet, &roce_port(&["224.0.0.1/24", "0.0.0.0/0"]), "no GIDs"),
            (&ethernet, &roce_port(&[]), "no GIDs"),
            (&ethernet, &Port { is_active: false, ..ethernet.clone() }, "is down"),
        ] {
            let why = between(from, to).unwrap_err();
            assert!(why.contains(reason), "{why}");
        }
    }
}
