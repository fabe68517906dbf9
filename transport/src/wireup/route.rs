//! Where an endpoint listens, as it tells its peers.

use std::{net::SocketAddr, sync::OnceLock};

use rustix::net::SocketAddrUnix;
use serde::{Deserialize, Serialize};

use crate::{Result, random};

fn digest(node: Option<&str>) -> u64 {
    static BOOT: OnceLock<Vec<u8>> = OnceLock::new();
    // A read that fails, as for want of a descriptor, is tried again next time.
    let read = || std::fs::read("/proc/sys/kernel/random/boot_id").ok();
    let boot = BOOT.get().or_else(|| read().map(|boot| BOOT.get_or_init(|| boot)));
    let namespace =
        rustix::fs::stat("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.st_ino);
    let mut hasher = blake3::Hasher::new();
    hasher
        .update(boot.map_or(&[], Vec::as_slice))
        .update(&namespace.to_le_bytes())
        .update(node.unwrap_or_default().as_bytes());
    let mut bytes = [0; 8];
    hasher.finalize_xof().fill(&mut bytes);
    u64::from_le_bytes(bytes)
}

/// A number that is the same for the processes that have one loopback interface.
pub fn network_id() -> u64 {
    digest(None)
}

/// A number that is the same for those of them that are on the node with this name.
pub fn node_id(node: &str) -> u64 {
    digest(Some(node))
}

/// A Unix socket in the abstract namespace, which leaves no file behind.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct UnixName {
    /// The [`node_id`] of those who may call it.
    pub(super) node: u64,
    socket: [u8; 16],
}

impl UnixName {
    pub(super) fn new(node: u64) -> Result<Self> {
        Ok(Self { node, socket: random()? })
    }

    pub(super) fn address(&self) -> rustix::io::Result<SocketAddrUnix> {
        let name = format!("matchwire-{:032x}", u128::from_be_bytes(self.socket));
        SocketAddrUnix::new_abstract_name(name.as_bytes())
    }
}

/// The sockets at which an endpoint may be reached.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Route {
    pub(super) unix: Option<UnixName>,
    /// The [`network_id`] of those for whom its loopback addresses hold.
    pub(super) network: u64,
    /// The likeliest first.
    pub(super) addresses: Vec<SocketAddr>,
    /// Whether it has just answered a dial at its one address, which is then called in the same way.
    pub(super) is_dialled: bool,
}

impl Route {
    /// Its TCP addresses.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// The route as bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("a route is plain data")
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}
