//! The control side of shared memory, as a trait, so that a simulator can supply it inside one process.

use std::sync::Arc;

use matchwire_transport::{Arena, LinkId, Mapping, Provider, RemoteAddr};

use crate::channel::{ShmChannel, ShmLocal};

/// Whether a peer's arena can be reached by loads and stores.
#[derive(Clone, Copy)]
pub enum Mapped<'a> {
    /// This is the mapping of its extent, which the provider keeps until its next `poll` or `disconnect`.
    Ready(&'a Arc<Mapping>),
    /// It has been asked for, and [`Event::Mapped`](matchwire_transport::Event::Mapped) will follow.
    Pending,
    /// It cannot be mapped.
    No,
}

/// A provider whose frames the core moves itself, through channels. It is polled only when it sets
/// [`EVENTS_BIT`](crate::EVENTS_BIT) in the ready set.
pub trait SharedMemory: Provider {
    /// What its channels share; asked once.
    fn local(&mut self) -> ShmLocal;

    /// The channel of a link that has been reported as connected; asked once for each.
    fn take_channel(&mut self, link: LinkId) -> Option<ShmChannel>;

    /// Lets peers map an arena, and returns the rkey and address of its first byte.
    fn export(&mut self, arena: &Arc<Arena>) -> Option<RemoteAddr>;

    /// Sends a peer an extent that has been exported, so that it can map that even if this process stops now.
    fn give(&mut self, _link: LinkId, _rkey: u64) {}

    /// Maps the memory that the peer exported under `rkey`.
    fn map(&mut self, link: LinkId, rkey: u64) -> Mapped<'_>;
}
