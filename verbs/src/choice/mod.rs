//! Chooses the ports of the rails among those described, and on RoCE the GIDs that it may use.

use std::cmp::Reverse;

use matchwire_transport::wireup::Interface;

use crate::{
    Options,
    path::PARTITION,
    port::{Gid, GidEntry, LinkLayer, Port, RoceVersion},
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

fn best_gid(port: &Port) -> Option<Gid> {
    match &port.link_layer {
        LinkLayer::Roce(gids) => gids.first().map(|entry| entry.gid),
        LinkLayer::InfiniBand { .. } | LinkLayer::Unsupported(_) => None,
    }
}

/// The least is best. A port with at most half the rate of the fastest is taken to be for management or storage.
/// Among the rest, InfiniBand comes before RoCE.
fn class(port: &Port, fastest: Option<u64>) -> impl Ord + use<> {
    let is_slow = port.line_rate.zip(fastest).is_some_and(|(rate, fastest)| rate <= fastest / 2);
    (is_slow, best_gid(port).map(|gid| gid.ip().is_ipv6()))
}

impl Criteria<'_> {
    /// How early `MATCHWIRE_DEVICE` lists a port's device.
    fn place_of_device(&self, port: &Port) -> Option<usize> {
        self.options.devices.iter().position(|name| name.eq_ignore_ascii_case(&port.device))
    }

    /// The port that carries frames and those of the further rails, or else what is wrong with each.
    /// `are_joined` tells whether a packet gets from one of the machine's ports to another.
    pub(crate) fn choose(
        &self,
        ports: &[Port],
        mut are_joined: impl FnMut(&Port, &Port) -> bool,
    ) -> Result<(Port, Vec<Port>), Vec<String>> {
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
        usable.sort_by_key(|port| (port.device.len(), port.device.clone(), port.number));
        // Every rank of a node, and of every node like it, comes to the same anchor.
        let fastest =
            usable.iter().min_by_key(|port| (self.standing(port), Reverse(port.line_rate)));
        let fastest = fastest.ok_or(obstacles)?.line_rate;
        let class = |port: &Port| (self.standing(port), class(port, fastest));
        let anchor = usable.iter().min_by_key(|port| (class(port), Reverse(port.line_rate)));
        let anchor = anchor.expect("one is the fastest");
        // They take turns among the near ports that are as good, if those reach the same peers.
        let may_serve = |port: &&Port| {
            std::ptr::eq(*port, anchor)
                || class(port) == class(anchor)
                    && (port.shares_subnet_with(anchor) || port.may_share_fabric_with(anchor))
        };
        let (mut near, mut far): (Vec<_>, Vec<_>) =
            usable.iter().filter(may_serve).partition(|port| port.is_on_this_numa_node);
        for ports in [&mut near, &mut far] {
            let turn = self.options.local_ranks.turn(ports.len());
            ports.rotate_left(turn);
        }
        let serves = |port: &&Port| {
            std::ptr::eq(*port, anchor)
                || port.shares_subnet_with(anchor)
                || are_joined(port, anchor)
        };
        let first = near.into_iter().chain(far).find(serves).unwrap_or(anchor).clone();
        usable.retain(|port| is_further_rail(port, &first));
        Ok((first, usable))
    }

    /// Leaves a port only the GIDs and P_Keys that the settings allow, with the best GID first.
    pub(crate) fn narrow(&self, mut port: Port) -> Port {
        if let LinkLayer::InfiniBand { address, pkey_indices, .. } = &mut port.link_layer {
            let entries = address.pkeys.iter().copied().zip(pkey_indices.iter().copied());
            (address.pkeys, *pkey_indices) =
                entries.filter(|&(pkey, _)| self.allows_pkey(pkey)).unzip();
        }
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

    fn allows_pkey(&self, pkey: u16) -> bool {
        self.options.partition_key.is_none_or(|wanted| wanted & PARTITION == pkey & PARTITION)
    }

    fn allows_gid_index(&self, entry: &GidEntry) -> bool {
        self.options.gid_index.is_none_or(|wanted| wanted == entry.index)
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
            LinkLayer::Roce(gids) if !gids.iter().any(|entry| self.allows_gid_index(entry)) => {
                let used =
                    Vec::from_iter(gids.iter().map(|entry| entry.index.to_string())).join(" ");
                return Some(format!("has no GID at MATCHWIRE_GID_INDEX, but only at {used}"));
            }
            LinkLayer::InfiniBand { address, .. }
                if !address.pkeys.iter().any(|&pkey| self.allows_pkey(pkey)) =>
            {
                let pkeys = Vec::from_iter(address.pkeys.iter().map(|pkey| format!("{pkey:#06x}")));
                return Some(format!(
                    "lacks MATCHWIRE_PARTITION_KEY among its P_Keys [{}]",
                    pkeys.join(" ")
                ));
            }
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
        let place = self.options.selection.place(&entry.netdev, Some(entry.gid.ip()));
        place.filter(|_| self.allows_gid_index(entry))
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

    /// How far the settings want a port, and whether it has been set up for routing. The least is best.
    fn standing(&self, port: &Port) -> impl Ord + use<> {
        let place = self.place(port);
        let gid = best_gid(port);
        (
            self.place_of_device(port),
            place.is_none(),
            place,
            !self.has_preferred_address(port),
            gid.is_some_and(Gid::is_link_local),
            gid.is_some_and(|gid| gid.version == RoceVersion::V1),
        )
    }
}

#[cfg(test)]
mod tests;
