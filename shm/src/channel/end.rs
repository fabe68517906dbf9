//! One side's end of a channel: it sends on one ring and receives on the other.

use std::sync::Arc;

use matchwire_transport::{Bytes, Payload, Room, Stores};

use super::{
    epochs::ConnectionEpochs,
    memory::{Flags, PeerMappings},
    ready_set::WakeRequest,
    ring::{self, Consumer, Producer, RingFrame},
    staging::{self, Draft, Fill, Reader, Shortage, StagingPool},
    sync::{AtomicU64, Ordering, fence},
};

/// Set in `gone` by a side that has evicted the other.
const EVICTING: u64 = 2;

/// Set in the first word of a frame whose payload is in the sender's staging memory. The ring then
/// carries one word: the length above the offset.
const STAGED: u64 = 1 << 15;

/// What the two sides agreed in their handshake.
#[derive(Clone, Copy, Debug)]
pub struct Wiring {
    /// This channel's bit in the peer's ready set.
    pub peer_ready_bit: u32,
    /// Whether either side lacks the heavy barrier.
    pub is_fenced: bool,
}

/// A connection through shared memory.
pub struct ShmChannel {
    tx: Producer,
    rx: Consumer,
    ours: *const Flags,
    theirs: *const Flags,
    peer_staging: Bytes,
    peer_epochs: *const ConnectionEpochs,
    reader: Reader,
    fill: Fill,
    stores: Stores,
    wiring: Wiring,
    signature: u64,
    /// The position of `rx` when `is_idle` was last called.
    last_position: u64,
    /// Whether frames have been requested, and the look that must follow the barrier is still due.
    pub(super) is_arming: bool,
    peer: Arc<PeerMappings>,
}

// SAFETY: every pointer is into memory that `peer` keeps alive.
unsafe impl Send for ShmChannel {}

impl ShmChannel {
    /// The longest payload that travels in the ring itself.
    pub const INLINE: usize = ring::MAX_PAYLOAD;

    /// The longest payload of a frame that fills one slot of the ring.
    pub const SHORT: usize = ring::SHORT;

    /// The longest payload.
    pub const LONGEST: usize = staging::BLOCK;

    /// Opens one side's end. Each side does so once.
    pub fn new(peer: Arc<PeerMappings>, wiring: Wiring) -> Self {
        let ours = peer.ours();
        let theirs = peer.theirs();
        if wiring.is_fenced {
            theirs.flags.wants_frames.demand_fences();
            theirs.flags.wants_room.demand_fences();
        }
        // SAFETY: the ring has its words, which `peer` keeps alive.
        let tx = unsafe { Producer::new(ours.outgoing.as_ptr()) };
        // SAFETY: as above.
        let rx = unsafe { Consumer::new(theirs.outgoing.as_ptr()) };
        Self {
            reader: Reader::new(peer.clone()),
            tx,
            rx,
            ours: &ours.flags,
            theirs: &theirs.flags,
            peer_staging: peer.segment().staging(),
            peer_epochs: peer.segment().epochs(),
            fill: Fill::default(),
            stores: Stores::default(),
            wiring,
            signature: peer.segment().epochs().sign(wiring.peer_ready_bit),
            last_position: 0,
            is_arming: false,
            peer,
        }
    }

    #[inline(always)]
    pub(super) fn ours(&self) -> &Flags {
        // SAFETY: `peer` keeps the channel's memory alive.
        unsafe { &*self.ours }
    }

    #[inline(always)]
    pub(super) fn theirs(&self) -> &Flags {
        // SAFETY: `peer` keeps the channel's memory alive.
        unsafe { &*self.theirs }
    }

    pub(super) fn peer(&self) -> &Arc<PeerMappings> {
        &self.peer
    }

    #[inline(always)]
    pub(super) fn is_fenced(&self) -> bool {
        self.wiring.is_fenced
    }

    /// Room in the ring for a payload of `len` bytes, unless the ring is full or `len` is above
    /// [`Self::INLINE`].
    #[inline(always)]
    pub fn reserve_inline(&mut self, len: usize) -> Option<Room<'_>> {
        let ptr = self.tx.reserve(len)?;
        // SAFETY: the ring has that many bytes there.
        Some(unsafe { Room::from_raw(Bytes { ptr, len }) })
    }

    /// Sends the first `len` bytes of the room that `reserve_inline` last gave. The first word of the
    /// header must leave its low 16 bits clear.
    #[inline(always)]
    pub fn commit_inline(&mut self, header: [u64; 3], len: usize) {
        self.tx.publish(header, len);
        self.notify_if(&self.theirs().wants_frames);
    }

    /// Room for `want` bytes of payload, or for as many as one frame can carry now. It may be left unused.
    #[inline(always)]
    pub fn reserve<'a>(
        &'a mut self,
        pool: &'a mut StagingPool,
        want: usize,
    ) -> Option<Reservation<'a>> {
        if want > Self::INLINE {
            self.tx.reserve(8)?;
            match pool.reserve(&self.reader, &mut self.fill, want.min(Self::LONGEST)) {
                Ok(bytes) => return Some(Reservation { channel: self, pool: Some(pool), bytes }),
                Err(Shortage::Behind) => return None,
                Err(Shortage::Crowded) => {}
            }
        }
        let bytes = self.reserve_inline(want.min(Self::INLINE))?.bytes();
        Some(Reservation { channel: self, pool: None, bytes })
    }

    /// Staging memory for the first `len` bytes of a rendezvous `send`, which the caller fills while it
    /// waits for the CTS, and does not commit.
    pub fn start_draft<'a>(
        &'a mut self,
        pool: &'a mut StagingPool,
        send: u64,
        len: usize,
    ) -> Option<Reservation<'a>> {
        let reservation = self.reserve(pool, len).filter(Reservation::is_staged)?;
        reservation.channel.fill.draft = Some(Draft { send, len: reservation.len() });
        Some(reservation)
    }

    /// Reserves the room of `start_draft` again, if it still holds those bytes.
    pub fn take_draft<'a>(
        &'a mut self,
        pool: &'a mut StagingPool,
        send: u64,
    ) -> Option<Reservation<'a>> {
        let len = pool.drafted(&self.reader, &self.fill, send)?;
        self.reserve(pool, len)
    }

    /// The next frame, if it has arrived.
    #[inline(always)]
    pub fn peek(&self) -> Option<RingFrame> {
        self.rx.peek()
    }

    /// The payload of the frame that `peek` returned, unless the frame places it outside the shared
    /// memory. The sender leaves its bytes in place until the frame is consumed.
    #[inline(always)]
    pub fn payload(&self, frame: &RingFrame) -> Option<Payload<'_>> {
        self.payload_at(&self.rx, frame)
    }

    /// `rx` is this channel's consumer, or a duplicate of it.
    #[inline(always)]
    fn payload_at(&self, rx: &Consumer, frame: &RingFrame) -> Option<Payload<'_>> {
        let bytes = if frame.words[0] & STAGED == 0 {
            (frame.len <= Self::INLINE).then_some(Bytes { ptr: rx.payload(), len: frame.len })?
        } else {
            // SAFETY: every slot has an aligned word of payload.
            let place = unsafe { rx.payload().cast::<u64>().read_volatile() };
            self.peer_staging.range(place & 0xffff_ffff, (place >> 32) as usize)?
        };
        // SAFETY: the bytes are inside the ring or the peer's staging memory, which `peer` keeps alive.
        Some(unsafe { Payload::from_raw(bytes) })
    }

    /// Gives the frame that `peek` returned back to the sender.
    #[inline(always)]
    pub fn consume(&mut self, frame: &RingFrame) {
        self.rx.pass(frame.len);
        self.release();
    }

    /// Starts to fetch what follows the next frame, which is likely to be there already.
    #[inline]
    pub fn prefetch(&self) {
        self.rx.prefetch_first(usize::MAX);
    }

    /// Starts to read a run of frames.
    #[inline(always)]
    pub fn burst(&mut self) -> Burst<'_> {
        Burst { rx: self.rx.duplicate(), channel: self }
    }

    #[inline(always)]
    fn release(&mut self) {
        self.rx.release();
        self.notify_if(&self.theirs().wants_room);
    }

    /// Notifies the peer of the change that has just been made, if it has asked for that.
    #[inline(always)]
    fn notify_if(&self, request: &WakeRequest) {
        if request.may_be_raised() {
            self.notify(request);
        }
    }

    #[cold]
    fn notify(&self, request: &WakeRequest) {
        if request.take() {
            self.peer.notify(self.wiring.peer_ready_bit);
        }
    }

    /// Whether no frame has been consumed since the last call.
    pub(super) fn is_idle(&mut self) -> bool {
        std::mem::replace(&mut self.last_position, self.rx.position()) == self.rx.position()
    }

    /// Offers the peer the copy named `ticket`, which is not zero. Exactly one of `retract_offer` here and
    /// `accept` there then succeeds.
    #[inline]
    pub fn offer(&self, ticket: u64) {
        self.ours().offer.store(ticket, Ordering::Release);
    }

    /// Takes back an offer, unless the peer has accepted it.
    #[inline]
    pub fn retract_offer(&self, ticket: u64) -> bool {
        take_offer(&self.ours().offer, ticket)
    }

    /// Accepts the peer's offer, unless it has been withdrawn.
    #[inline]
    pub fn accept(&self, ticket: u64) -> bool {
        take_offer(&self.theirs().offer, ticket)
    }

    /// What this side writes in the locks of its peer's segments.
    #[inline(always)]
    pub fn signature(&self) -> u64 {
        self.signature
    }

    /// The epochs by which the signatures in those locks are judged.
    #[inline(always)]
    pub fn peer_epochs(&self) -> &ConnectionEpochs {
        // SAFETY: `peer` keeps the peer's control segment alive.
        unsafe { &*self.peer_epochs }
    }

    /// Whether the peer has closed or died. If it has not, all that was read from its memory before
    /// this call was read before it reused that memory.
    #[inline]
    pub fn is_peer_gone(&self) -> bool {
        fence(Ordering::Acquire);
        self.theirs().gone.load(Ordering::Relaxed) != 0
    }

    /// Whether the peer has gone by evicting this side.
    pub fn is_evicted(&self) -> bool {
        self.theirs().gone.load(Ordering::Relaxed) & EVICTING != 0
    }

    /// Closes, and tells the peer that it is evicted.
    pub fn evict(&self) {
        self.ours().gone.store(EVICTING, Ordering::Release);
        self.close();
    }

    /// Tells the peer that this side has closed, before any buffer that the peer knows of is reused.
    pub fn close(&self) {
        self.ours().gone.fetch_or(1, Ordering::Release);
        fence(Ordering::SeqCst);
    }
}

#[inline]
fn take_offer(offer: &AtomicU64, ticket: u64) -> bool {
    offer.compare_exchange(ticket, 0, Ordering::AcqRel, Ordering::Acquire).is_ok()
}

/// Room for one frame's payload, in the ring or in staging memory. Dropping it sends nothing.
pub struct Reservation<'a> {
    channel: &'a mut ShmChannel,
    /// The pool that has the bytes, unless the ring has.
    pool: Option<&'a mut StagingPool>,
    bytes: Bytes,
}

#[expect(clippy::len_without_is_empty)]
impl Reservation<'_> {
    /// How many bytes of payload it has room for.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.bytes.len
    }

    /// Whether the room is in staging memory.
    #[inline(always)]
    pub fn is_staged(&self) -> bool {
        self.pool.is_some()
    }

    /// The room.
    #[inline(always)]
    pub fn room(&mut self) -> Room<'_> {
        // SAFETY: the channel and the pool keep their memory alive.
        unsafe { Room::from_raw(self.bytes) }
    }

    /// Copies a payload to `offset` in the room, in the way that has lately been fastest for this peer.
    /// Panics if it does not fit.
    #[inline(always)]
    pub fn stage(&mut self, offset: usize, payload: Payload<'_>) {
        let bytes = self.bytes.range(offset as u64, payload.len());
        // SAFETY: the channel and the pool keep their memory alive.
        let room = unsafe { Room::from_raw(bytes.expect("the payload fits its room")) };
        self.channel.stores.copy(payload, room);
    }

    /// Sends the first `len` bytes of the room. The first word of the header must leave its low 16
    /// bits clear.
    #[inline(always)]
    pub fn commit(self, mut header: [u64; 3], len: usize) {
        debug_assert!(len <= self.len());
        let channel = self.channel;
        let Some(pool) = self.pool else { return channel.commit_inline(header, len) };
        let place = (len as u64) << 32 | channel.fill.offset() as u64;
        let word = channel.tx.reserve(8).expect("`reserve` found a slot");
        // SAFETY: a payload is aligned to a word, and this one has room for one.
        unsafe { word.cast::<u64>().write(place) };
        header[0] |= STAGED;
        channel.commit_inline(header, 8);
        pool.commit(&mut channel.fill, len.min(self.bytes.len), channel.tx.position());
    }
}

/// Reads a run of frames, and gives them back to the sender together.
pub struct Burst<'a> {
    rx: Consumer,
    channel: &'a mut ShmChannel,
}

impl Burst<'_> {
    /// Starts to fetch the first frames together, if as many as `expected` may be there.
    #[inline(always)]
    pub fn prefetch(&self, expected: usize) {
        self.rx.prefetch_first(expected);
    }

    /// The next frame that has not been passed.
    #[inline(always)]
    pub fn peek(&self) -> Option<RingFrame> {
        self.rx.peek()
    }

    /// As [`ShmChannel::payload`].
    #[inline(always)]
    pub fn payload(&self, frame: &RingFrame) -> Option<Payload<'_>> {
        self.channel.payload_at(&self.rx, frame)
    }

    /// The payload of a frame that fills one slot of the ring.
    #[inline(always)]
    pub fn short_payload(&self, frame: &RingFrame) -> Option<Payload<'_>> {
        let bytes = Bytes { ptr: self.rx.payload(), len: frame.len };
        // SAFETY: the bytes are inside the slot.
        is_short(frame).then(|| unsafe { Payload::from_raw(bytes) })
    }

    /// Moves past a frame. A long one is given back at once, since the sender may be waiting for room.
    #[inline(always)]
    pub fn pass(&mut self, frame: &RingFrame) {
        self.rx.pass(frame.len);
        self.rx.prefetch();
        if !is_short(frame) {
            self.end();
        }
    }

    /// Gives back the frames that have been passed. Without this they would be read again.
    #[inline(always)]
    pub fn end(&mut self) {
        if self.rx.position() != self.channel.rx.position() {
            self.channel.rx = self.rx.duplicate();
            self.channel.release();
        }
    }
}

#[inline(always)]
fn is_short(frame: &RingFrame) -> bool {
    frame.len <= ring::SHORT && frame.words[0] & STAGED == 0
}
