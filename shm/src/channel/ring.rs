//! A single-producer, single-consumer ring of frames, in memory that the other side may corrupt.
//!
//! A frame is three header words and a payload, rounded up to whole slots. The consumer polls the
//! first word itself, so a small frame costs one cache line and nothing else. That word is valid
//! when its `LAP` bit differs from that of its position. A frame may run past the end of the
//! ring into spare room, and the next one then starts at the beginning.

use matchwire_transport::{prefetch, prefetch_for_writing};

use super::sync::{AtomicU64, Ordering};

const SLOT: u64 = 32;
const HEADER: usize = 24;
/// How many slots ahead each end prefetches, in a run of short frames. Two slots fill a cache line.
const PREFETCH_SLOTS: u64 = 8;
/// The longest payload of a frame that fills one slot.
pub(super) const SHORT: usize = SLOT as usize - HEADER;
/// The ring's size in bytes, and so the bit of a position that changes with each lap.
const LAP: u64 = if cfg!(loom) { 128 } else { 1 << 14 };
/// The longest payload.
pub const MAX_PAYLOAD: usize = if cfg!(loom) { 40 } else { 1064 };
/// The bits of the first word that hold the payload's length.
const LEN: u64 = if cfg!(loom) { 127 } else { (1 << 13) - 1 };
/// The consumed position comes first, with two cache lines to itself.
const PREFIX: usize = if cfg!(loom) { 1 } else { 16 };
/// The words that one ring occupies.
pub const WORDS: usize =
    (PREFIX + (LAP as usize + HEADER + MAX_PAYLOAD) / 8).next_multiple_of(PREFIX);

/// The word of a ring in which its consumer publishes the position up to which it has read.
pub(super) fn consumed_word(ring: &[AtomicU64; WORDS]) -> &AtomicU64 {
    &ring[0]
}

/// The position after a frame with `len` bytes of payload.
#[inline(always)]
fn after(position: u64, len: usize) -> u64 {
    if len <= SHORT {
        return position + SLOT;
    }
    let size = ((HEADER + len) as u64 + SLOT - 1) & !(SLOT - 1);
    (position + size).min((position | (LAP - 1)) + 1)
}

#[derive(Clone, Copy)]
struct Memory(*const AtomicU64);

impl Memory {
    #[inline(always)]
    fn consumed(&self) -> &AtomicU64 {
        // SAFETY: the constructors' callers keep `WORDS` words alive.
        unsafe { &*self.0 }
    }

    /// Word `index`, of at most 3, of the frame at `position`.
    #[inline(always)]
    fn word(&self, position: u64, index: usize) -> *const AtomicU64 {
        self.0.wrapping_add(PREFIX + (position & (LAP - SLOT)) as usize / 8 + index)
    }

    #[inline(always)]
    fn header(&self, position: u64) -> &[AtomicU64; 3] {
        // SAFETY: every slot is inside the ring.
        unsafe { &*self.word(position, 0).cast() }
    }
}

/// The writing end.
pub struct Producer {
    memory: Memory,
    position: u64,
    /// No frame may end beyond this, as far as is known without asking the consumer.
    limit: u64,
    /// Before this position, a slot may start with an old payload that looks like a valid word.
    dirty_until: u64,
}

impl Producer {
    /// # Safety
    ///
    /// `memory` must point to [`WORDS`] words, zero at first, that outlive the producer.
    pub unsafe fn new(memory: *const AtomicU64) -> Self {
        Self { memory: Memory(memory), position: 0, limit: LAP - SLOT, dirty_until: 0 }
    }

    /// Where to put the next frame's payload of `len` bytes, if there is room.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Option<*mut u8> {
        // In this order, a short frame pays nothing for the test of its length.
        let end = if len <= SHORT {
            self.position + SLOT
        } else if len <= MAX_PAYLOAD {
            after(self.position, len)
        } else {
            return None;
        };
        if end > self.limit {
            // One slot stays free, for `publish` to invalidate.
            self.limit = self.consumed().wrapping_add(LAP - SLOT);
            if end > self.limit {
                return None;
            }
        }
        Some(self.memory.word(self.position, 3).cast_mut().cast())
    }

    /// Sends the frame for which at least `len` bytes have been reserved.
    #[inline(always)]
    pub fn publish(&mut self, [first, second, third]: [u64; 3], len: usize) {
        let start = self.position;
        let end = after(start, len);
        if end < self.dirty_until {
            self.memory.header(end)[0].store(end & LAP, Ordering::Relaxed);
        }
        let header = self.memory.header(start);
        header[1].store(second, Ordering::Relaxed);
        header[2].store(third, Ordering::Relaxed);
        header[0].store(first | len as u64 | (!start & LAP), Ordering::Release);
        self.position = end;
        if len > SHORT {
            self.dirty_until = end + LAP;
        } else {
            // The consumer has read that line. Stores that waited for it one by one would fill the store queue.
            prefetch_for_writing(self.memory.word(start + PREFETCH_SLOTS * SLOT, 0));
        }
    }

    /// The position after the last frame that was published.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The position up to which the consumer has finished reading.
    #[inline(always)]
    pub fn consumed(&self) -> u64 {
        self.memory.consumed().load(Ordering::Acquire)
    }
}

/// A frame that is still in the ring.
#[derive(Clone, Copy)]
pub struct RingFrame {
    /// The header. The ring keeps the `LEN` and `LAP` bits of the first word for itself.
    pub words: [u64; 3],
    /// The payload's length according to the producer.
    pub len: usize,
}

/// The reading end.
pub struct Consumer {
    memory: Memory,
    position: u64,
}

impl Consumer {
    /// # Safety
    ///
    /// `memory` must point to [`WORDS`] words, zero at first, that outlive the consumer.
    pub unsafe fn new(memory: *const AtomicU64) -> Self {
        Self { memory: Memory(memory), position: 0 }
    }

    /// The next frame, if it has been published.
    #[inline(always)]
    pub fn peek(&self) -> Option<RingFrame> {
        let header = self.memory.header(self.position);
        let first = header[0].load(Ordering::Acquire);
        if (first ^ self.position) & LAP == 0 {
            return None;
        }
        Some(RingFrame {
            words: [first, header[1].load(Ordering::Relaxed), header[2].load(Ordering::Relaxed)],
            len: (first & LEN) as usize,
        })
    }

    /// The payload of the frame that `peek` returned. At most [`MAX_PAYLOAD`] bytes can be read.
    #[inline(always)]
    pub fn payload(&self) -> *mut u8 {
        self.memory.word(self.position, 3).cast_mut().cast()
    }

    /// Gives back the frame that `peek` returned, whose length was `len`.
    #[inline(always)]
    pub fn consume(&mut self, len: usize) {
        self.pass(len);
        self.release();
    }

    /// Starts to fetch frames that are likely to be there already, in the middle of a burst.
    #[inline(always)]
    pub(super) fn prefetch(&self) {
        prefetch(self.memory.word(self.position + PREFETCH_SLOTS * SLOT, 0));
    }

    /// Starts to fetch the frames that `prefetch` skips, at the start of a burst of up to `expected` frames.
    #[inline(always)]
    pub(super) fn prefetch_first(&self, expected: usize) {
        if expected as u64 >= PREFETCH_SLOTS {
            for line in 1..=PREFETCH_SLOTS / 2 {
                prefetch(self.memory.word(self.position + line * 2 * SLOT, 0));
            }
        }
    }

    /// Moves past the frame that `peek` returned, without giving it back yet.
    #[inline(always)]
    pub(super) fn pass(&mut self, len: usize) {
        self.position = after(self.position, len);
    }

    /// Gives back the frames that have been passed.
    #[inline(always)]
    pub(super) fn release(&self) {
        self.memory.consumed().store(self.position, Ordering::Release);
    }

    /// A copy, for a loop to keep in registers and then write back.
    #[inline(always)]
    pub(super) fn duplicate(&self) -> Self {
        Self { memory: self.memory, position: self.position }
    }

    /// The position after the last frame that was consumed.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.position
    }
}
