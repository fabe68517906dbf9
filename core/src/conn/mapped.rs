//! What a link offers when its two ends can map each other's registered memory.

use std::sync::Arc;

use matchwire_shm::{Mapped, ShmChannel};
use matchwire_transport::{Mapping, Payload, RemoteAddr, Room};

use super::{Connections, LinkTx, link::Path};

/// Whether a peer's registered memory can be reached by loads and stores.
pub(crate) enum MapResult {
    Mapped(PeerMemory),
    /// It has been asked for, and [`Event::Mapped`](super::Event::Mapped) will follow.
    Pending,
    Unavailable,
}

/// An extent of a peer's, which stays mapped for as long as this is kept.
pub(crate) struct PeerMemory(Arc<Mapping>);

impl PeerMemory {
    /// The `len` bytes at `place`, if all of them are inside.
    pub(crate) fn payload(&self, place: RemoteAddr, len: usize) -> Option<Payload<'_>> {
        // SAFETY: the bytes are mapped while this is borrowed.
        Some(unsafe { Payload::from_raw(self.0.bytes().range(place.addr, len)?) })
    }

    /// The `len` bytes at `place`, to write to, if all of them are inside.
    pub(crate) fn room(&self, place: RemoteAddr, len: usize) -> Option<Room<'_>> {
        // SAFETY: the bytes are mapped for writing while this is borrowed, and are the peer's memory.
        Some(unsafe { Room::from_raw(self.0.bytes().range(place.addr, len)?) })
    }

    pub(crate) fn into_mapping(self) -> Arc<Mapping> {
        self.0
    }
}

impl LinkTx<'_> {
    /// Maps the memory that the peer has exposed under `rkey`.
    pub(crate) fn map(&mut self, rkey: u64) -> MapResult {
        let Path::Shm(path) = &self.link.path else { return MapResult::Unavailable };
        match self.providers.shared_memory().map(|shm| shm.map(path.id, rkey)) {
            Some(Mapped::Ready(mapping)) => MapResult::Mapped(PeerMemory(mapping.clone())),
            Some(Mapped::Pending) => MapResult::Pending,
            Some(Mapped::No) | None => MapResult::Unavailable,
        }
    }

    /// Offers the peer half of the copy into the receive `receive_id`, which is not zero. Exactly one of
    /// `retract_coop_copy` here and `accept_coop_copy` there then succeeds.
    pub(crate) fn offer_coop_copy(&self, receive_id: u64) {
        if let Some(channel) = self.link.channel() {
            channel.offer(receive_id);
        }
    }

    pub(crate) fn retract_coop_copy(&self, receive_id: u64) -> bool {
        self.link.channel().is_none_or(|channel| channel.retract_offer(receive_id))
    }

    pub(crate) fn accept_coop_copy(&self, receive_id: u64) -> bool {
        self.link.channel().is_some_and(|channel| ShmChannel::accept(channel, receive_id))
    }
}

impl Connections {
    /// Copies a payload to the start of registered memory that several peers will map and read, in the way
    /// that has lately been fastest.
    #[inline]
    pub(crate) fn copy_for_peers(&mut self, payload: Payload<'_>, room: Room<'_>) {
        self.providers.local.stage(payload, room);
    }
}
