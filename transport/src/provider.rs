//! What a provider does for the core: links, events, and ordered frames for each peer.

use std::{os::fd::BorrowedFd, sync::Arc, time::Instant};

use crate::{
    budget::InitialCredit,
    fence::Unfenced,
    id::{EndpointId, LinkId},
    info::ProviderInfo,
    memory::{Payload, Room},
    rdma::{Rdma, WrId},
    sleep::Sleep,
    stream::{Bulk, Responders},
};

/// The least that [`Capabilities::max_frame`] may be on a network.
pub const MIN_FRAME: usize = 128;

/// What a network, or one of its connections, can do. Shared memory has the default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    /// The longest frame that [`Network::reserve`] can give.
    pub max_frame: usize,
    /// The most bytes in one [`Rdma::post`], or 0 without RDMA.
    pub max_transfer: usize,
    /// The most pieces of registered memory (SGEs) in one [`Rdma::post`].
    pub max_gather: usize,
    /// Whether it has [`Rdma::regions`], and RDMA writes as well as reads.
    pub has_mrs: bool,
    /// Whether a device does the writes, into [sinks](Rdma::register_sink) and [pins](Rdma::pin), with nothing
    /// asked of either processor.
    pub has_sinks: bool,
    /// Whether a pin can be [revocable](crate::PinUse::is_revocable).
    pub has_revocable_pins: bool,
    /// Whether it has remote atomics, and [`Rdma::local_atomics`].
    pub has_atomics: bool,
    /// Whether RDMA reads, its own and its peers', can outlast their link.
    pub reads_outlast_link: bool,
    /// Whether it is a byte stream, which has [`Network::bulk`] and uses [`Responders`].
    pub has_bulk: bool,
}

/// A connection that is ready for frames.
pub struct Connection {
    /// Who is at the other end.
    pub peer: EndpointId,
    /// The provider's name for the connection.
    pub link: LinkId,
    /// What both ends can do.
    pub capabilities: Capabilities,
    /// The credit that this side gave the peer in the handshake.
    pub granted: InitialCredit,
    /// The credit that the peer gave this side.
    pub credit: u64,
    /// What the wire-up has learnt of the peer.
    pub identity: crate::Identity,
    /// How either end tells the other that it is evicted.
    pub eviction: crate::Eviction,
}

/// What a provider reports. Its payloads borrow the provider's buffers.
pub enum Event<'a> {
    /// A connection was made, by either side. An earlier one with the same peer has ended, though
    /// that may be reported later.
    Connected(Box<Connection>),
    /// The next frame of a network's link. The provider leaves its bytes in place until the next `poll`.
    Frame(LinkId, Payload<'a>),
    /// Up to this many bytes of the payload of a bulk frame with this header can be [received](Bulk::receive)
    /// straight into their sink. If they are not, they come as frames.
    Bulk(LinkId, [u64; 3], usize),
    /// Shared memory has the answer to a pending request to map a peer's arena.
    Mapped(LinkId),
    /// A WR has completed, with the bytes that it fetched if it was staged. The provider leaves those
    /// in place until the next `poll`. One that has MRs completes a flush after the link's earlier WRs. A
    /// frame that follows the completion of a write arrives once that is visible.
    Completed(LinkId, WrId, Option<Payload<'a>>),
    /// A write from a revocable pin, or into any pin of the peer's, has had an unknown part of its effect, and will
    /// have no more. Any other WR that fails loses its link.
    Failed(LinkId, WrId),
    /// The link has ended for this reason, after all of its frames. A peer on shared memory will never
    /// again write to this process's memory.
    Lost(LinkId, String),
}

/// What every provider does. No method waits for a peer.
pub trait Provider: Send {
    /// The name by which users choose it.
    fn name(&self) -> &'static str;

    /// What it runs on, for a person.
    fn describe(&self) -> ProviderInfo {
        ProviderInfo::new(self.name(), "memory", None, [])
    }

    /// Ends a link; called once for each. Returns what may still touch local memory. The provider wakes
    /// the endpoint when it passes one of those fences.
    fn disconnect(&mut self, link: LinkId) -> Unfenced;

    /// The next event.
    fn poll(&mut self) -> Option<Event<'_>>;

    /// Running totals of what it has done, by name.
    fn statistics(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }

    /// Prepares for sleep, so that an event after the next `poll` makes a descriptor readable.
    fn arm(&mut self) {}

    /// What another thread calls to end a sleep on this provider, or to prevent the next.
    fn waker(&self) -> Option<Box<dyn Fn() + Send + Sync>> {
        None
    }

    /// Names the descriptors to sleep on, and tells how far they can be relied on.
    fn sleep_on<'a>(&'a self, _watch: &mut dyn FnMut(BorrowedFd<'a>)) -> Sleep {
        Sleep::Lightly
    }
}

/// A provider that carries frames itself, reliably and in order on each link.
pub trait Network: Provider {
    /// What it can do, with a peer that can do as much.
    fn capabilities(&self) -> Capabilities;

    /// Room for a frame of exactly `len` bytes, at most the link's `max_frame`, or `None` for now. The
    /// room may be left unused.
    fn reserve(&mut self, link: LinkId, len: usize) -> Option<Room<'_>>;

    /// Sends the first `len` bytes of the room that was last reserved.
    fn commit(&mut self, link: LinkId, len: usize);

    /// Sends three header words and a payload as one frame, of at most the link's `max_frame`.
    /// Returns false if it cannot now.
    #[inline]
    fn send(&mut self, link: LinkId, header: &[u64; 3], payload: Payload<'_>) -> bool {
        send_in_room(self, link, header, payload)
    }

    /// Makes room, if it can, for this many more of the peer's frames to arrive while nothing is polled. The next
    /// frame tells the peer.
    fn expect_frames(&mut self, _link: LinkId, _count: usize) {}

    /// While this is on, frames and WRs may be held back to be posted together.
    fn batch(&mut self, _on: bool) {}

    /// Whether every committed frame would arrive even if this process ended now.
    fn is_flushed(&mut self) -> bool {
        true
    }

    /// Whether the peer has shown that it still had the link at some time after `since`. If not it is
    /// asked, which needs no progress from it, and its answer or [`Event::Lost`] will wake the endpoint.
    fn is_confirmed(&mut self, _link: LinkId, _since: Instant) -> bool {
        true
    }

    /// Its way of carrying long data without a copy, if it is a byte stream.
    fn bulk(&mut self) -> Option<&mut dyn Bulk> {
        None
    }

    /// Gives it the means to answer one-sided requests while the program computes. One that takes them offers every
    /// frame to its link's responder first.
    fn set_responders(&mut self, _responders: Arc<dyn Responders>) {}

    /// Its RDMA, if it has any.
    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        None
    }
}

/// [`Network::send`] by way of `reserve` and `commit`.
#[inline(never)]
pub fn send_in_room(
    network: &mut (impl Network + ?Sized),
    link: LinkId,
    header: &[u64; 3],
    payload: Payload<'_>,
) -> bool {
    let len = size_of_val(header) + payload.len();
    let Some(room) = network.reserve(link, len) else { return false };
    room.put_words(header).copy_from(payload);
    network.commit(link, len);
    true
}
