//! Opens this endpoint's memory to peers' one-sided access: as MRs for their NICs, or as mappings on shm.

use std::sync::Arc;

use matchwire_transport::{Arena, Bytes, LocalAtomics, MemoryRegions, MrAccess, RemoteAddr};

use super::{Connections, NetworkId};
use crate::Result;

/// An MR that this endpoint has registered for remote access.
#[derive(Clone, Copy)]
pub(crate) struct Mr {
    network: NetworkId,
    start: RemoteAddr,
}

impl Mr {
    /// Its rkey, and the address of its first byte.
    pub(crate) fn start(&self) -> RemoteAddr {
        self.start
    }
}

impl Connections {
    /// The network that registers the MRs of new keys, if any can.
    pub(crate) fn mr_network(&self) -> Option<NetworkId> {
        self.providers.with_mrs
    }

    /// How many times that network's CQ has been found empty. When this changes, every frame that had
    /// arrived there before has been handled.
    pub(crate) fn cq_empty_count(&self) -> u64 {
        self.providers.cq_empty_count
    }

    /// Whether a network's NIC can do atomics, for peers and for this endpoint.
    pub(crate) fn has_atomics(&mut self, network: NetworkId) -> bool {
        self.providers.network(network).capabilities().has_atomics
    }

    fn regions(&mut self, network: NetworkId) -> &mut dyn MemoryRegions {
        let regions = self.providers.network(network).rdma().and_then(|rdma| rdma.regions());
        regions.expect("the network has said that it has MRs")
    }

    /// Registers an MR with the [network for that](Self::mr_network).
    ///
    /// # Safety
    ///
    /// The bytes must stay valid, and be open to change at any time, until `deregister_mr` succeeds.
    pub(crate) unsafe fn register_mr(
        &mut self,
        network: NetworkId,
        bytes: Bytes,
        access: MrAccess,
        is_of_arena: bool,
    ) -> Result<Mr> {
        // SAFETY: the caller vouches for the bytes.
        let start = unsafe { self.regions(network).register_mr(bytes, access, is_of_arena) }?;
        Ok(Mr { network, start })
    }

    /// Returns false if a NIC might still touch the MR's bytes. The MR is then still registered.
    pub(crate) fn deregister_mr(&mut self, mr: Mr) -> bool {
        self.regions(mr.network).deregister_mr(mr.start)
    }

    /// What does atomics in an MR through the NIC, so that they are atomic with those of peers.
    pub(crate) fn local_atomics(&mut self, mr: Mr) -> Option<Arc<dyn LocalAtomics>> {
        self.providers.network(mr.network).rdma()?.local_atomics()
    }

    /// Lets the NICs that can use `mr` read an arena too. Returns the rkey and address of `offset` there.
    pub(crate) fn register_beside(
        &mut self,
        mr: Mr,
        (arena, offset): (&Arc<Arena>, u64),
    ) -> Option<RemoteAddr> {
        Some(self.providers.network(mr.network).rdma()?.register_arena(arena)?.offset(offset))
    }

    /// Lets the peers on this node map an arena. Returns how they name `offset` there.
    pub(crate) fn export_for_mapping(
        &mut self,
        (arena, offset): (&Arc<Arena>, u64),
    ) -> Option<RemoteAddr> {
        Some(self.providers.shared_memory()?.export(arena)?.offset(offset))
    }
}
