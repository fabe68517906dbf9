//! Chooses libfabric's provider, domain and address among those described. It asks nothing of the machine.

use std::{cmp::Reverse, net::IpAddr};

use matchwire_transport::wireup::Interface;

use crate::Options;

/// The providers that are known, best first. Any other comes last, and has the last name.
const RANKING: [&str; 12] = [
    "fabric:cxi",
    "fabric:efa",
    "fabric:opx",
    "fabric:psm3",
    "fabric:psm2",
    "fabric:verbs",
    "fabric:net",
    "fabric:tcp",
    "fabric:udp",
    "fabric:sockets",
    "fabric:shm",
    "fabric",
];
/// How many of them, from the first, have a device.
const WITH_DEVICES: usize = 6;

/// One way to open an endpoint, as plain data.
#[derive(Clone)]
pub(crate) struct Candidate {
    /// Such as `tcp;ofi_rxm`.
    pub(crate) provider: String,
    pub(crate) domain: String,
    /// Its own address, if it has one in IP.
    pub(crate) ip: Option<IpAddr>,
    pub(crate) capabilities: u32,
    /// Whether its device is on the NUMA node of the core that described it.
    pub(crate) is_near: bool,
}

impl Candidate {
    pub(crate) fn core(&self) -> &str {
        self.provider.split(';').next().unwrap_or_default()
    }

    pub(crate) fn is_stream(&self) -> bool {
        matches!(self.core(), "tcp" | "net" | "sockets")
    }

    fn place(&self) -> usize {
        let known =
            RANKING.iter().position(|name| name.strip_prefix("fabric:") == Some(self.core()));
        known.unwrap_or(RANKING.len() - 1)
    }

    /// What users and addresses call it.
    pub(crate) fn name(&self) -> &'static str {
        RANKING[self.place()]
    }

    /// What a peer's death can do to its process, if that makes it unfit to be chosen unasked.
    fn hazard(&self) -> Option<&'static str> {
        match self.core() {
            // These share locks between processes.
            "shm" | "sm2" | "lnx" => Some("a killed peer can hang"),
            // Their first send waits for the peer, and calls `abort` if that takes too long.
            "psm2" | "psm3" => Some("a killed or stopped peer can abort"),
            _ => None,
        }
    }
}

/// Why nothing was chosen.
#[derive(Debug)]
pub(crate) enum Refusal {
    /// Only providers that must be asked for by name suit, as this says.
    Unasked(String),
    NoneSuits,
}

/// What the choice depends on.
pub(crate) struct Criteria<'a> {
    pub(crate) options: &'a Options,
    /// The addresses that the settings allow, best first.
    pub(crate) interfaces: &'a [Interface],
    /// The value of `FI_PROVIDER`.
    pub(crate) fi_provider: &'a str,
}

impl Criteria<'_> {
    /// The place of the best candidate.
    pub(crate) fn choose(&self, all: &[Candidate]) -> Result<usize, Refusal> {
        let suitable = (0..all.len()).filter(|&place| self.suits(&all[place]));
        let (allowed, unasked): (Vec<_>, Vec<_>) = suitable
            .partition(|&place| all[place].hazard().is_none() || self.is_named(&all[place]));
        let Some(&best) = allowed.iter().min_by_key(|&&place| self.rank(&all[place])) else {
            let first = unasked.first().map(|&place| &all[place]).ok_or(Refusal::NoneSuits)?;
            let name = first.core();
            let hazard = first.hazard().unwrap_or_default();
            return Err(Refusal::Unasked(format!(
                "{hazard} libfabric's {name}, so it is used only with MATCHWIRE_PROVIDER=fabric:{name}"
            )));
        };
        // Every device of these reaches every other, so the ranks of a node take turns among the near ones.
        if !matches!(all[best].core(), "cxi" | "efa") {
            return Ok(best);
        }
        let mut equals = allowed;
        equals.retain(|&place| {
            all[place].provider == all[best].provider
                && self.rank(&all[place]) == self.rank(&all[best])
        });
        if equals.iter().any(|&place| all[place].is_near) {
            equals.retain(|&place| all[place].is_near);
        }
        equals.sort_by_key(|&place| (all[place].domain.len(), &all[place].domain));
        equals.dedup_by_key(|place| &all[*place].domain);
        Ok(equals[self.options.local_ranks.turn(equals.len())])
    }

    fn is_named(&self, candidate: &Candidate) -> bool {
        self.options.is_provider_asked_for
            || !self.fi_provider.starts_with('^')
                && self
                    .fi_provider
                    .split(',')
                    .any(|name| name.eq_ignore_ascii_case(candidate.core()))
    }

    fn suits(&self, candidate: &Candidate) -> bool {
        let Self { options, .. } = self;
        let Candidate { provider, domain, ip, .. } = candidate;
        let has_device = candidate.place() < WITH_DEVICES;
        let is_device =
            |name: &String| domain.split(['-', '/']).next() == Some(name) || domain == name;
        options.provider.as_ref().is_none_or(|name| name == candidate.core() || name == provider)
            && (options.devices.is_empty() || !has_device || options.devices.iter().any(is_device))
            && (has_device || !options.wants_device)
            && !(options.skips_verbs && candidate.core() == "verbs")
            && (ip.is_none()
                || !options.selection.restricts()
                || self.place_of_address(candidate).is_some())
    }

    fn place_of_address(&self, candidate: &Candidate) -> Option<usize> {
        self.interfaces.iter().position(|interface| Some(interface.ip()) == candidate.ip)
    }

    /// The least is best. A provider that is reliable by itself beats one under a layer.
    fn rank(&self, candidate: &Candidate) -> impl Ord + use<> {
        let Self { options, interfaces, .. } = self;
        let ip = candidate.ip;
        let upper = candidate.provider.split(';').nth(1).unwrap_or_default();
        let layer = ["", "ofi_rxm"].iter().position(|&layer| layer == upper);
        let is_misplaced = ip.is_some_and(|ip| ip.is_loopback() != options.is_local);
        let is_link_local = matches!(ip, Some(IpAddr::V6(ip)) if ip.is_unicast_link_local());
        let place = self.place_of_address(candidate);
        let preference = place.and_then(|at| options.selection.place(&interfaces[at].name, ip));
        (
            (layer.is_none(), candidate.place(), layer),
            (ip.is_none(), is_link_local, is_misplaced, place.is_none()),
            (preference, options.near.is_some() && ip != options.near, place),
            Reverse(candidate.capabilities),
        )
    }
}

#[cfg(test)]
mod tests {
    use matchwire_transport::LocalRanks;

    use super::*;

    /// Each device has its NUMA node beside it. libfabric lists a device once for each set of capabilities.
    fn node(provider: &str, devices: &[(String, u32)], numa_node: u32) -> Vec<Candidate> {
        let tcp = Candidate {
            provider: "tcp".to_owned(),
            domain: "eth0".to_owned(),
            ip: "10.0.0.1".parse().ok(),
            capabilities: 3,
            is_near: true,
        };
        let of = |capabilities| {
            devices.iter().map(move |(domain, node)| Candidate {
                provider: provider.to_owned(),
                domain: domain.clone(),
                ip: None,
                capabilities,
                is_near: *node == numa_node,
            })
        };
        [tcp].into_iter().chain(of(3)).chain(of(3)).chain(of(1)).collect()
    }

    fn choose(all: &[Candidate], options: &Options, fi_provider: &str) -> Result<String, Refusal> {
        let place = Criteria { options, interfaces: &[], fi_provider }.choose(all)?;
        Ok(all[place].domain.clone())
    }

    /// How many ranks each device gets, if each NUMA node has `each` adjacent ones.
    fn loads(provider: &str, devices: &[(String, u32)], ranks: u32, each: u32) -> Vec<usize> {
        let of_rank = |index| {
            let options =
                Options { local_ranks: LocalRanks { index, count: ranks }, ..Options::default() };
            choose(&node(provider, devices, index / each), &options, "").unwrap()
        };
        let chosen = Vec::from_iter((0..ranks).map(of_rank));
        let load =
            |(device, _): &(String, u32)| chosen.iter().filter(|&other| other == device).count();
        devices.iter().map(load).collect()
    }

    #[test]
    fn four_slingshot_nics_get_as_many_ranks_each() {
        let nics = |node_of: fn(u32) -> u32| {
            Vec::from_iter((0..4).map(|n| (format!("cxi{n}"), node_of(n))))
        };
        assert_eq!(loads("cxi", &nics(|n| n), 64, 16), [16; 4]);
        // Here no NIC is on any rank's NUMA node.
        assert_eq!(loads("cxi", &nics(|_| 9), 64, 16), [16; 4]);
    }

    #[test]
    fn many_efa_devices_are_all_used_unless_the_settings_name_one() {
        let devices = Vec::from_iter((0..32).map(|n| (format!("rdmap{}s0-rdm", 79 + n), n / 16)));
        assert_eq!(loads("efa", &devices, 96, 48), [3; 32]);
        let options = Options { devices: vec!["rdmap100s0".to_owned()], ..Options::default() };
        assert_eq!(choose(&node("efa", &devices, 0), &options, "").unwrap(), "rdmap100s0-rdm");
    }

    #[test]
    fn psm_is_chosen_only_by_name() {
        for psm in ["psm2", "psm3"] {
            let all = node(psm, &[("nic0".to_owned(), 0)], 0);
            let auto = Options { wants_device: true, ..Options::default() };
            assert_eq!(choose(&all, &Options::default(), "").unwrap(), "eth0");
            assert!(
                matches!(choose(&all, &auto, ""), Err(Refusal::Unasked(why)) if why.contains(psm))
            );
            assert_eq!(choose(&all, &auto, psm).unwrap(), "nic0");
        }
    }
}
