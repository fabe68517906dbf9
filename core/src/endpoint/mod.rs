//! The API: an endpoint, and the ways to run an operation on it.

pub mod action;
mod blocking;
mod close;
mod collectives;
mod completion;
mod counters;
mod one_sided;
mod op;
mod posted;
mod prepared;
mod probe;
mod scope;
mod segments;

use std::{fmt, io::Write, mem::ManuallyDrop, time::Duration};

pub use close::Undelivered;
pub use completion::Completion;
pub use op::{Op, Refused};
pub use prepared::Prepared;
pub use probe::Claim;
pub use scope::{Scope, Ticket};

use crate::{
    Address, Buf, Error, Group, Peer, Result,
    engine::{Engine, progress, wait},
    protocol::connection,
    setup::Setup,
};

/// One end of every connection that a thread has, with its queues and its registered memory.
///
/// It makes progress only inside its own calls, and takes no lock; each thread that communicates
/// has an endpoint of its own. An [`Op`] runs on it in one of four ways:
///
/// | Way | Buffer | Calls |
/// |---|---|---|
/// | blocking | borrowed | [`send`](Self::send), [`recv`](Self::recv), [`run`](Self::run) |
/// | scoped | borrowed | [`scope`](Self::scope) |
/// | posted | owned | [`post`](Self::post), then [`poll`](Self::poll) or [`wait`](Self::wait) |
/// | prepared | owned, reused | [`prepare`](Self::prepare), [`start`](Self::start), [`finish`](Self::finish) |
///
/// Dropping it is [`close`](Self::close) with the `linger` setting as the deadline.
pub struct Endpoint {
    engine: ManuallyDrop<Box<Engine>>,
    /// The process that opened it. A forked child's copy must not speak for it.
    process: u32,
}

impl Endpoint {
    /// Opens an endpoint and makes it known to its job.
    #[doc(hidden)]
    pub fn open(setup: Setup) -> Result<(Self, Group)> {
        let engine = ManuallyDrop::new(Box::new(Engine::new(setup)?));
        let mut endpoint = Self { engine, process: std::process::id() };
        let address = endpoint.address();
        let e = endpoint.engine();
        e.directory.as_mut().map(|directory| directory.publish(&address)).transpose()?;
        if e.peers.me.index() == 0 {
            let _ = std::io::stderr().write_all(e.config.collectives.listing().as_bytes());
        }
        let group = Group::new(e.groups.job(), e.orphans.clone());
        Ok((endpoint, group))
    }

    #[inline(always)]
    fn engine(&mut self) -> &mut Engine {
        &mut self.engine
    }

    /// The handle by which this endpoint sends to itself.
    pub fn me(&self) -> Peer {
        self.engine.peers.me
    }

    /// What another endpoint needs, besides the same secret, to [`connect`](Self::connect) here.
    pub fn address(&self) -> Address {
        let providers = self.engine.net.providers.iter();
        let parts = providers.map(|provider| (provider.name().into(), provider.address()));
        Address { id: self.engine.peers.id, parts: parts.collect() }
    }

    /// The handle of the endpoint at `address`, which need not be of this job. The connection is
    /// made in the background; if that fails, so do the operations that name the peer.
    pub fn connect(&mut self, address: &Address) -> Peer {
        let e = self.engine();
        let peer = e.peers.meet(address.id);
        if peer != e.peers.me && e.peers.link(peer).is_none() && e.peers.lost(peer).is_none() {
            connection::connect(e, peer, address);
        }
        peer
    }

    /// Fails if `peer` is known to be lost. From this call on its loss is noticed, as that of a
    /// peer which an operation has named is.
    pub fn watch(&mut self, peer: Peer) -> Result<()> {
        let e = self.engine();
        e.peers.check(peer)?;
        progress::advance(e);
        connection::watch(e, peer)
    }

    /// Cuts `peer` off for good, and fails the operations that name it. What has arrived from it can
    /// still be received.
    ///
    /// A [`Buf`] that the peer is in the middle of writing to is withheld: its receive says so, and
    /// gives back an empty one.
    pub fn disconnect(&mut self, peer: Peer) -> Result<()> {
        let e = self.engine();
        e.peers.check(peer)?;
        if peer == e.peers.me {
            return Err(Error::invalid("an endpoint cannot disconnect from itself"));
        }
        if peer != Peer::NULL {
            progress::advance(e);
            connection::take_last_frames(e, peer);
            connection::disconnect(e, peer, "the program cut it off");
        }
        Ok(())
    }

    /// The name of the provider that connects this endpoint with `peer`, while one does.
    pub fn provider(&mut self, peer: Peer) -> Option<&'static str> {
        let e = self.engine();
        let route = e.peers.link(peer)?.route?;
        Some(e.net.providers[route.provider].name())
    }

    /// Running totals that the providers keep, by name, such as the work requests posted to a device.
    pub fn statistics(&self) -> Vec<(&'static str, u64)> {
        self.engine.net.providers.iter().flat_map(|provider| provider.statistics()).collect()
    }

    /// Allocates `len` zeroed bytes of registered memory, aligned to 64 bytes, or to 4096 if there
    /// are that many.
    pub fn alloc(&mut self, len: usize) -> Result<Buf> {
        Ok(Buf::new(self.engine.heap.allocate(len)?, len))
    }

    /// Makes progress for a while.
    pub(crate) fn idle(&mut self, time: Duration) {
        wait::until(self.engine(), time.into(), |_| false);
    }

    /// Moves whatever can move without waiting, and returns whether anything did.
    pub fn progress(&mut self) -> bool {
        progress::advance(self.engine())
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({})", self.engine.peers.name(self.me()))
    }
}
