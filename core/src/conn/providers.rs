//! An endpoint's providers, and the peer behind each of their links.

#![forbid(unsafe_code)]

use std::{collections::BTreeMap, sync::Arc};

use matchwire_shm::{SharedMemory, ShmLocal};
use matchwire_transport::{EndpointId, LinkId, Network, Provider, Rdma, Responders};

use super::{Connections, NetworkId, link::Path, loans::Lender, polling::DeferredEvent};
use crate::{Peer, setup::AnyProvider};

pub(super) struct Providers {
    /// Whose they are.
    pub(super) endpoint: EndpointId,
    /// What the shm channels share. It is detached if there is no shm provider.
    pub(super) local: ShmLocal,
    /// Best first.
    pub(super) all: Vec<AnyProvider>,
    /// For each of those, the peer behind each of its links, or the null peer.
    routes: Vec<Vec<Peer>>,
    pub(super) lender: Lender,
    /// Where the shm provider is among them.
    pub(super) shm: Option<usize>,
    /// Whether any is a network, and so must be polled on every pass.
    pub(super) has_networks: bool,
    /// The network that registers MRs for one-sided access to segments.
    pub(super) with_mrs: Option<NetworkId>,
    /// How many times that network has been polled and found to have no event.
    pub(super) cq_empty_count: u64,
    /// An event that was taken from a network and is not yet handled. None is polled meanwhile.
    pub(super) deferred: Option<DeferredEvent>,
    /// What each network is given, once there is a one-sided layer.
    responders: Option<Arc<dyn Responders>>,
}

impl Providers {
    pub(super) fn new(
        endpoint: EndpointId,
        all: Vec<AnyProvider>,
        register_from: Option<usize>,
    ) -> Self {
        let mut providers = Self {
            endpoint,
            local: ShmLocal::detached(),
            all: Vec::new(),
            routes: Vec::new(),
            lender: Lender::new(register_from),
            shm: None,
            has_networks: false,
            with_mrs: None,
            cq_empty_count: 0,
            deferred: None,
            responders: None,
        };
        for provider in all {
            providers.add(provider, true);
        }
        providers
    }

    fn add(&mut self, mut provider: AnyProvider, may_serve_keys: bool) {
        let position = self.all.len();
        match &mut provider {
            AnyProvider::Shm(shm) => {
                self.local = shm.local();
                self.shm = Some(position);
            }
            AnyProvider::Network(network) => {
                self.has_networks = true;
                if let Some(responders) = &self.responders {
                    network.set_responders(responders.clone());
                }
                if may_serve_keys && network.capabilities().has_mrs {
                    self.with_mrs.get_or_insert(NetworkId(position));
                }
            }
        }
        self.all.push(provider);
        self.routes.push(Vec::new());
    }

    #[inline(always)]
    pub(super) fn network(&mut self, NetworkId(position): NetworkId) -> &mut dyn Network {
        match &mut self.all[position] {
            AnyProvider::Network(network) => &mut **network,
            AnyProvider::Shm(_) => unreachable!("only a network is given a `NetworkId`"),
        }
    }

    pub(super) fn rdma_and_lender(
        &mut self,
        NetworkId(position): NetworkId,
    ) -> Option<(&mut dyn Rdma, &mut Lender)> {
        match &mut self.all[position] {
            AnyProvider::Network(network) => Some((network.rdma()?, &mut self.lender)),
            AnyProvider::Shm(_) => None,
        }
    }

    pub(super) fn shared_memory(&mut self) -> Option<&mut dyn SharedMemory> {
        match &mut self.all[self.shm?] {
            AnyProvider::Shm(shm) => Some(&mut **shm),
            AnyProvider::Network(_) => None,
        }
    }

    /// The provider of a path, by its position, and its name for the link.
    pub(super) fn of_path(&self, path: &Path) -> Option<(usize, LinkId)> {
        match path {
            Path::Pending => None,
            Path::Network(path) => Some((path.network.0, path.id)),
            Path::Shm(path) => Some((self.shm?, path.id)),
        }
    }

    /// The peers behind a provider's links, by their ids.
    pub(super) fn routes(&self, provider: usize) -> &[Peer] {
        &self.routes[provider]
    }

    #[inline]
    pub(super) fn peer_on(&self, provider: usize, link: LinkId) -> Option<Peer> {
        self.routes[provider].get(link.0 as usize).copied().filter(|&peer| peer != Peer::NULL)
    }

    pub(super) fn set_route(&mut self, provider: usize, link: LinkId, peer: Peer) {
        let routes = &mut self.routes[provider];
        routes.resize(routes.len().max(link.0 as usize + 1), Peer::NULL);
        routes[link.0 as usize] = peer;
    }
}

impl Connections {
    /// The providers, best first.
    pub(crate) fn providers(&self) -> impl Iterator<Item = &dyn Provider> {
        self.providers.all.iter().map(AnyProvider::as_provider)
    }

    /// The providers, for the host to sleep on.
    pub(crate) fn sleep_set(&self) -> &[AnyProvider] {
        &self.providers.all
    }

    /// The name of the provider that a peer is connected through.
    pub(crate) fn provider_of(&self, peer: Peer) -> Option<&'static str> {
        let (provider, _) = self.providers.of_path(&self.link(peer)?.path)?;
        Some(self.providers.all[provider].as_provider().name())
    }

    /// What the providers count, summed by name.
    pub(crate) fn provider_statistics(&self) -> BTreeMap<&'static str, u64> {
        let mut sums = BTreeMap::new();
        for (name, count) in self.providers().flat_map(Provider::statistics) {
            *sums.entry(name).or_default() += count;
        }
        sums
    }

    /// Lets the networks that can do so serve emulated accesses without the worker.
    pub(crate) fn set_responders(&mut self, responders: Arc<dyn Responders>) {
        for provider in &mut self.providers.all {
            if let AnyProvider::Network(network) = provider {
                network.set_responders(responders.clone());
            }
        }
        self.providers.responders = Some(responders);
    }

    /// Adds a network that has been opened for a peer. Its MRs are used only if no key has been made without them.
    pub(crate) fn add_network(&mut self, network: Box<dyn Network>, has_keys: bool) {
        self.providers.add(AnyProvider::Network(network), !has_keys);
    }

    /// Whether every frame that has been sent would arrive even if this process ended now.
    pub(crate) fn is_flushed(&mut self) -> bool {
        self.providers.all.iter_mut().all(|provider| match provider {
            AnyProvider::Network(network) => network.is_flushed(),
            AnyProvider::Shm(_) => true,
        })
    }

    /// Whether a connected peer has shown that it still had its link at some time after `since`. If not it is
    /// asked, and its answer or its loss will wake the endpoint.
    pub(crate) fn is_confirmed(&mut self, peer: Peer, since: std::time::Instant) -> bool {
        match self.peers.link(peer).map(|link| &link.path) {
            Some(Path::Shm(path)) => !path.channel.is_peer_gone(),
            Some(Path::Network(path)) => {
                self.providers.network(path.network).is_confirmed(path.id, since)
            }
            Some(Path::Pending) | None => false,
        }
    }
}

impl super::Connections {
    pub(crate) fn has_shm(&self) -> bool {
        self.providers.shm.is_some()
    }
}
