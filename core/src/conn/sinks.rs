//! The memory that a peer may read or write without this side's processor, and the words by which a sender claims
//! a receive that has been advertised.
//!
//! Each advert has two words in its receiver's memory. The first has the receive's id while the advert is open.
//! The sender stores that id in the second, and then reads the first. The receiver clears the first, and then reads
//! the second. At least one sees what the other did, and neither waits.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering, fence},
};

use matchwire_transport::{Arena, Block, Heap, RdmaOp, RemoteAddr};

use super::{Blocked, LinkTx, MapResult, TypedWrId, link::Path};
use crate::request::{Lending, Request};

/// The most adverts that one peer has at once.
pub(crate) const ADVERTS: usize = 32;
const WORD: usize = size_of::<u64>();

/// The words of one peer's adverts.
pub(crate) struct AdvertWords(Block);

impl AdvertWords {
    pub(crate) fn new(heap: &mut Heap) -> Option<Self> {
        heap.allocate(ADVERTS * 2 * WORD).ok().map(Self)
    }

    fn of(&self, slot: usize) -> &[AtomicU64; 2] {
        // SAFETY: the block is that long and aligned, and its words are only ever used atomically.
        let all = unsafe { &*self.0.ptr().cast::<[[AtomicU64; 2]; ADVERTS]>() };
        &all[slot]
    }

    pub(crate) fn open(&self, slot: usize, receive: u64) {
        self.of(slot)[0].store(receive, Ordering::Release);
    }

    /// Starts to fetch a slot's words and the frames that follow its RTS. A sender that has claimed it has written
    /// them all, and each would be a cache miss of its own.
    pub(crate) fn prefetch(&self, slot: usize, link: &super::Link) {
        if let Some(channel) = link.channel() {
            matchwire_transport::prefetch_for_writing(self.of(slot));
            channel.prefetch();
        }
    }

    /// Lets no later claim succeed, and returns whether the sender has made one.
    pub(crate) fn close(&self, slot: usize, receive: u64) -> bool {
        let [open, claimed] = self.of(slot);
        open.store(0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        claimed.load(Ordering::Acquire) == receive
    }
}

/// What has come of a claim.
pub(crate) enum Claimed {
    Won,
    Lost,
    /// The read of the first word has been posted.
    Posted,
    /// The receiver's memory has yet to be mapped.
    AwaitsMapping,
    /// It could not be made.
    Impossible,
}

impl LinkTx<'_> {
    /// Whether the peer can write to this side's registered memory.
    pub(crate) fn has_sinks(&self) -> bool {
        self.link.can_map() || self.link.capabilities().has_sinks
    }

    /// Lets the peer write to an arena. Returns the rkey and address of its first byte.
    fn expose_for_writing(&mut self, arena: &Arc<Arena>) -> Option<RemoteAddr> {
        match self.link.path {
            Path::Network(path) if path.capabilities.has_sinks => {
                self.providers.network(path.network).rdma()?.register_sink(arena)
            }
            Path::Shm(_) => self.expose(arena),
            Path::Network(_) | Path::Pending => None,
        }
    }

    /// Gives `expose` the arena of a request's memory, if that is contiguous and the peer may be let at it.
    #[inline]
    fn expose_with(
        &mut self,
        request: &Request,
        expose: impl FnOnce(&mut Self, &Arc<Arena>) -> Option<RemoteAddr>,
    ) -> Option<RemoteAddr> {
        if let Some((arena, offset)) = request.span.contiguous_in_arena() {
            return Some(expose(self, arena)?.offset(offset));
        }
        // A device is given no more of the allocator's memory than a transfer needs, so there it is pinned.
        let may_map = self.link.can_map() && request.lending() == Lending::ToPeer;
        let (arena, offset) = may_map.then(|| request.span.in_allocation())??;
        Some(expose(self, &arena)?.offset(offset))
    }

    /// Lets the peer read a send's source itself, and returns where that is.
    #[inline]
    pub(crate) fn expose_source(&mut self, request: &Request) -> Option<RemoteAddr> {
        self.expose_with(request, Self::expose)
    }

    /// Lets the peer write to a receive's sink with nothing more from this side, and returns where that is.
    #[inline]
    pub(crate) fn expose_sink(&mut self, request: &Request) -> Option<RemoteAddr> {
        self.expose_with(request, Self::expose_for_writing)
    }

    /// Lets the peer write to the words of the advert in `slot`, and returns where they are.
    pub(crate) fn expose_words(&mut self, words: &AdvertWords, slot: usize) -> Option<RemoteAddr> {
        let (arena, offset) = words.0.place();
        Some(self.expose_for_writing(arena)?.offset(offset + (slot * 2 * WORD) as u64))
    }

    /// Makes sure that the peer can reach a place that has been exposed, even if this process stops.
    pub(crate) fn hand_over(&mut self, place: RemoteAddr) {
        if let (Path::Shm(path), Some(shm)) = (&self.link.path, self.providers.shared_memory()) {
            shm.give(path.id, place.rkey);
        }
    }

    /// Makes room for the frames of the messages that take so many adverts: an RTS and a `Written` each.
    pub(crate) fn expect_claims(&mut self, adverts: usize) {
        if let Path::Network(path) = self.link.path {
            self.providers.network(path.network).expect_frames(path.id, 2 * adverts);
        }
    }

    /// Claims the advert of `receive`, whose words are at `words`. A call that is blocked is made again with the
    /// same `has_stored`.
    pub(crate) fn claim(
        &mut self,
        receive: u64,
        [words, sink]: [RemoteAddr; 2],
        has_stored: &mut bool,
        work: TypedWrId,
    ) -> Result<Claimed, Blocked> {
        if self.link.capabilities().has_sinks {
            if !*has_stored {
                self.post_word(words.offset(WORD as u64), receive)?;
                *has_stored = true;
                self.order_next();
            }
            self.post_unbuffered(RdmaOp::Read, words, WORD, work)?;
            return Ok(Claimed::Posted);
        }
        let memory = match (self.map(words.rkey), self.map(sink.rkey)) {
            (MapResult::Mapped(memory), MapResult::Mapped(_)) => memory,
            (MapResult::Unavailable, _) | (_, MapResult::Unavailable) => {
                return Ok(Claimed::Impossible);
            }
            (MapResult::Pending, _) | (_, MapResult::Pending) => return Ok(Claimed::AwaitsMapping),
        };
        let pair =
            memory.room(words, 2 * WORD).map(|room| room.bytes().ptr.cast::<[AtomicU64; 2]>());
        let Some(pair) = pair.filter(|pair| pair.is_aligned()) else {
            return Ok(Claimed::Impossible);
        };
        // SAFETY: the words are mapped and aligned, and this process only uses them atomically.
        let [open, claimed] = unsafe { &*pair };
        claimed.store(receive, Ordering::Release);
        fence(Ordering::SeqCst);
        Ok(if open.load(Ordering::Acquire) == receive { Claimed::Won } else { Claimed::Lost })
    }
}
