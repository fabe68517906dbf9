//! Opens providers. Only this file knows which of them the build has.

use std::{
    net::IpAddr,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use matchwire_core::setup::{AnyProvider, WaitMode};
use matchwire_shm::Shm;
use matchwire_transport::{
    self as transport, LocalRanks, log, unavailable,
    wireup::{Control, Interface, Opener, Ports, Selection},
};

use crate::{Error, ErrorKind, Result, adapters::Adapters, settings::Values};

pub(crate) const SHM: &str = "shm";
pub(crate) const TCP: &str = "tcp";
/// A heavy barrier interrupts every core that runs a rank. With more ranks than this on a machine, each would do that
/// to all the others whenever it slept, so their frames have a fence each instead.
const MOST_RANKS_FOR_BARRIERS: u32 = 8;
const NAMES: [&str; 4] = [SHM, "verbs", "fabric", TCP];

/// What the network providers are opened with. Every build accepts all of their settings.
#[derive(Clone, Debug, Default)]
pub(crate) struct Network {
    pub(crate) devices: Vec<String>,
    pub(crate) selection: Selection,
    pub(crate) tcp_ports: Ports,
    /// The address to prefer.
    pub(crate) near: Option<IpAddr>,
    pub(crate) keepalive: Duration,
    /// The size of the job.
    pub(crate) ranks: u32,
    pub(crate) local_ranks: LocalRanks,

    // Only for verbs.
    pub(crate) port: Option<u8>,
    pub(crate) traffic_class: u8,
    pub(crate) inline: usize,
    pub(crate) depth: usize,
    pub(crate) uses_srq: bool,
    pub(crate) service_level: u8,
    pub(crate) partition_key: Option<u16>,
    pub(crate) gid_index: Option<u8>,
    pub(crate) relaxes_ordering: bool,

    // Only for libfabric.
    pub(crate) fabric_provider: Option<String>,
    /// Whether every peer is known to be on this machine.
    pub(crate) is_local: bool,
}

pub(crate) fn check(values: &Values) -> Result<()> {
    let Some(wanted) = values.provider.as_deref().filter(|wanted| !NAMES.contains(wanted)) else {
        return Ok(());
    };
    let names = NAMES.join(", ");
    let text = format_args!(
        "the provider {wanted:?} is unavailable: MATCHWIRE_PROVIDER accepts auto, {names} or fabric:NAME"
    );
    Err(Error::new(ErrorKind::Unavailable, text))
}

/// A provider's name, and for libfabric that of its own provider.
fn split(name: &str) -> (&str, Option<&str>) {
    name.split_once(':').map_or((name, None), |(outer, inner)| (outer, Some(inner)))
}

/// The providers that an endpoint may have: it opens some at its start, and others when a peer has them.
pub(crate) struct Catalogue {
    values: Values,
    /// The providers that could not be opened at the start, each with the reason.
    failures: Vec<(String, transport::Error)>,
    /// Whether a provider registers the MRs of keys. A key has one, so only the first that can does.
    has_mrs: AtomicBool,
}

impl Catalogue {
    pub(crate) fn new(values: Values) -> Self {
        Self { values, failures: Vec::new(), has_mrs: false.into() }
    }

    pub(crate) fn failures(&self) -> Vec<String> {
        self.failures.iter().map(|(_, error)| error.to_string()).collect()
    }

    /// Opens those of some providers that can be opened, of which there must be one.
    pub(crate) fn open_all(
        &mut self,
        control: &Control,
        names: &[&str],
    ) -> Result<Vec<AnyProvider>> {
        let mut providers = Vec::new();
        for &name in names {
            // Loading libfabric takes long, and verbs serves the same devices.
            if name == "fabric"
                && *self.has_mrs.get_mut()
                && !Adapters::of_this_machine().need_fabric()
            {
                continue;
            }
            let opened = if name == SHM {
                let is_crowded = self.values.network.local_ranks.count > MOST_RANKS_FOR_BARRIERS;
                Shm::open(control, is_crowded || self.values.config.wait == WaitMode::Sleep)
                    .map(|shm| AnyProvider::Shm(Box::new(shm)))
            } else {
                self.open_network(control, name, self.values.network.clone())
                    .map(AnyProvider::Network)
            };
            match opened {
                Ok(provider) => {
                    let opened = provider.as_provider();
                    log!(
                        debug,
                        provider = opened.name(),
                        device = opened.describe().device(),
                        "opened"
                    );
                    providers.push(provider);
                }
                // The peers that would have needed it get the reason in their error.
                Err(error) => {
                    log!(info, "{error}");
                    self.failures.push((name.to_owned(), error));
                }
            }
        }
        match self.failures.first() {
            Some((_, error)) if providers.is_empty() => Err(error.clone().into()),
            _ => Ok(providers),
        }
    }

    fn open_network(
        &self,
        control: &Control,
        name: &str,
        network: Network,
    ) -> transport::Result<Box<dyn transport::Network>> {
        let opened: Box<dyn transport::Network> = match split(name) {
            (TCP, None) => {
                let is_likely = |found: &Interface| {
                    network.near.map_or(found.ip().is_loopback() == network.is_local, |near| {
                        near == found.ip()
                    })
                };
                let allowed = network.selection.interfaces()?;
                let interface = allowed
                    .iter()
                    .find(|found| is_likely(found))
                    .unwrap_or(&allowed[0])
                    .name
                    .clone();
                let options = matchwire_tcp::Options {
                    keepalive: network.keepalive,
                    linger: self.values.config.linger,
                    interface,
                };
                Box::new(matchwire_tcp::Tcp::open(control, options)?)
            }
            #[cfg(feature = "verbs")]
            ("verbs", None) => {
                let options = matchwire_verbs::Options {
                    devices: network.devices,
                    ranks: network.ranks,
                    local_ranks: network.local_ranks,
                    port: network.port,
                    selection: network.selection,
                    near: network.near,
                    keepalive: network.keepalive,
                    traffic_class: network.traffic_class,
                    inline: network.inline,
                    depth: network.depth,
                    uses_srq: network.uses_srq,
                    service_level: network.service_level,
                    partition_key: network.partition_key,
                    gid_index: network.gid_index,
                    relaxes_ordering: network.relaxes_ordering,
                };
                Box::new(matchwire_verbs::Verbs::open(control, options)?)
            }
            #[cfg(feature = "fabric")]
            ("fabric", inner) => {
                let options = matchwire_fabric::Options {
                    is_provider_asked_for: network.fabric_provider.is_some(),
                    wants_device: inner.is_none() && self.values.provider.is_none(),
                    skips_verbs: inner.is_none()
                        && self.values.provider.is_none()
                        && network.fabric_provider.is_none()
                        && (self.has_mrs.load(Ordering::Relaxed)
                            || Adapters::of_this_machine().need_fabric()),
                    local_ranks: network.local_ranks,
                    provider: inner.map(str::to_owned).or(network.fabric_provider),
                    devices: network.devices,
                    selection: network.selection,
                    ports: network.tcp_ports,
                    near: network.near,
                    keepalive: network.keepalive,
                    is_local: network.is_local,
                    registers_mrs: !self.has_mrs.load(Ordering::Relaxed),
                };
                Box::new(matchwire_fabric::Fabric::open(control, &options)?)
            }
            (outer, _) if NAMES[1..].contains(&outer) => {
                let why = format_args!(
                    "this build leaves it out; build with matchwire's Cargo feature `{outer}`"
                );
                return Err(unavailable(outer, why));
            }
            (outer, _) => return Err(unavailable(outer, "this release does not have it")),
        };
        self.has_mrs.fetch_or(opened.capabilities().has_mrs, Ordering::Relaxed);
        Ok(opened)
    }
}

impl Opener for Catalogue {
    fn obstacle(&self, name: &str) -> Option<String> {
        let (outer, inner) = split(name);
        let Values { provider, network, .. } = &self.values;
        let is_allowed = provider.as_ref().is_none_or(|only| only == outer)
            && network.fabric_provider.as_ref().is_none_or(|only| only.split(';').next() == inner);
        if !is_allowed {
            return Some("MATCHWIRE_PROVIDER names another provider here".to_owned());
        }
        let failure = self.failures.iter().find(|(failed, _)| failed == name);
        failure.map(|(_, error)| error.to_string())
    }

    fn open(
        &self,
        control: &Control,
        name: &str,
        near: Option<IpAddr>,
    ) -> transport::Result<Box<dyn transport::Network>> {
        let is_local = near.is_none_or(|ip| ip.is_loopback());
        self.open_network(control, name, Network { near, is_local, ..self.values.network.clone() })
    }
}
