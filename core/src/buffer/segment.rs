//! Memory that peers may write at any time, and that therefore gives out no references.

use std::{
    fmt,
    ops::{Bound, RangeBounds},
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering, fence},
    },
};

use bytemuck::Pod;
use matchwire_transport::{Block, Bytes, read_shared, write_shared};

use super::{
    BorrowedSink, Boxed, Buf, Held, Lend, Lent, Owned, Portable, Shape, Sink, Source, Span, Typed,
};
use crate::{Error, ErrorKind, Number, Result, drop_queue::DropQueue};

/// Which atomic operations a segment allows. That decides how all of them are done, by every peer
/// and by its owner, since different mechanisms are not atomic with each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomics {
    /// Atomics on words and accumulates, each under the segment's lock.
    #[default]
    All,
    /// Only atomics on words. They take no lock, so a peer that stops or dies holds up no other.
    Words,
    /// None at all.
    None,
    /// Only addition and compare-and-swap on 64-bit integers, which is what network cards can do.
    /// Where the segment can be reached through one, it does them for everybody; otherwise this is
    /// like `Words`.
    AddAndCompare,
}

/// What a segment declares when it is made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Sharing {
    pub(crate) atomics: Atomics,
    pub(crate) node_only: bool,
}

impl Sharing {
    /// All atomics, and reachable from anywhere.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows only these atomics.
    pub fn atomics(self, atomics: Atomics) -> Self {
        Self { atomics, ..self }
    }

    /// Refuses peers that do not share memory with this endpoint.
    pub fn node_only(self) -> Self {
        Self { node_only: true, ..self }
    }
}

/// What keeps a segment's bytes alive. With neither, they are foreign.
#[derive(Debug, Default)]
pub(crate) struct Backing {
    /// It is never dereferenced.
    pub(crate) buf: Buf,
    /// A value of the program's.
    pub(crate) owner: Option<Boxed>,
    pub(crate) is_read_only: bool,
}

impl From<Buf> for Backing {
    fn from(buf: Buf) -> Self {
        Self { buf, owner: None, is_read_only: false }
    }
}

/// A segment's memory, which its keys and ranges keep alive.
#[derive(Debug)]
pub(crate) struct Store {
    pub(crate) bytes: Bytes,
    pub(crate) backing: Backing,
    /// Holds the lock of atomics and accumulates.
    pub(crate) lock: Block,
    pub(crate) sharing: Sharing,
    /// How many quarantines it is in, each for a transfer that may outlast its connection.
    pub(crate) quarantines: AtomicUsize,
}

// SAFETY: the bytes are only ever copied, or used atomically.
unsafe impl Send for Store {}
// SAFETY: as above.
unsafe impl Sync for Store {}

impl Store {
    /// A number that no other segment has while this one lasts.
    pub(crate) fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[inline]
    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.backing.is_read_only {
            return Err(Error::new(ErrorKind::Forbidden, "the segment is read-only"));
        }
        Ok(())
    }

    /// Keeps the memory for good, since nothing will tell when a peer that was cut off has stopped using it.
    pub(crate) fn quarantine_forever(self: &Arc<Self>) {
        self.quarantines.fetch_add(1, Ordering::Relaxed);
        std::mem::forget(self.clone());
    }
}

/// Some of a segment's bytes. It is cheap to clone, can go to other threads, and is a source and a
/// sink for any operation.
///
/// A copy that races with a write to the same bytes may see a mix of old and new, and does no other
/// harm. One aligned word of 32 or 64 bits is copied by a relaxed atomic. Anything else is copied by the
/// C library's `memmove`, called so that the compiler can assume nothing of it: Rust has no atomic
/// `memmove`, so this rests on the processor, on which a race costs only the bytes' values.
#[derive(Clone)]
pub struct SegmentRange {
    pub(crate) store: Arc<Store>,
    start: usize,
    len: usize,
}

/// Memory that peers can read and write through [keys](crate::Endpoint::grant). It dereferences to
/// the [`SegmentRange`] of all its bytes. Dropping it revokes its keys.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// # let peer = ep.me();
/// let segment = ep.alloc_segment(4096, Sharing::new())?;
/// let key = ep.grant(&segment, .., Rights::ALL)?;
/// ep.send(peer, 1, &key.to_bytes())?;
///
/// // The peer:
/// let (bytes, _) = ep.recv_vec::<u8>(Match::tag(1))?;
/// let remote = ep.attach(&Key::from_bytes(&bytes)?)?;
/// ep.put(remote.at(8), &[7u64])?;
///
/// assert_eq!(segment.load::<u64>(8)?, 7);
/// # Ok::<(), matchwire::Error>(())
/// ```
#[doc(alias = "MR", alias = "memory region", alias = "ibv_mr", alias = "ucp_mem_h")]
#[must_use = "dropping a segment revokes its keys"]
pub struct Segment {
    pub(crate) all: SegmentRange,
    /// Where its endpoint hears that it has been dropped.
    pub(crate) drops: Arc<DropQueue<Weak<Store>>>,
}

impl Segment {
    pub(crate) fn new(store: Store, drops: Arc<DropQueue<Weak<Store>>>) -> Self {
        let all = SegmentRange { start: 0, len: store.bytes.len, store: Arc::new(store) };
        Self { all, drops }
    }
}

impl std::ops::Deref for Segment {
    type Target = SegmentRange;

    fn deref(&self) -> &SegmentRange {
        &self.all
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if Arc::strong_count(&self.all.store) > 1 {
            self.drops.push(Arc::downgrade(&self.all.store));
        }
    }
}

#[cold]
pub(crate) fn out_of_range(offset: usize, len: usize, what: &str, size: usize) -> Error {
    let text = format_args!("{len} bytes at offset {offset} are outside {what} of {size} bytes");
    Error::new(ErrorKind::OutOfRange, text)
}

#[cold]
pub(crate) fn misaligned(offset: usize, name: &str, alignment: usize) -> Error {
    let text = format_args!(
        "at offset {offset}, elements of {name} would not be whole and aligned to {alignment} bytes"
    );
    Error::new(ErrorKind::Misaligned, text)
}

impl SegmentRange {
    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte. Others may write there at any time, so it must never become a reference.
    pub fn as_ptr(&self) -> *mut u8 {
        self.store.bytes.ptr.wrapping_add(self.start)
    }

    fn part(&self, offset: usize, len: usize) -> Result<Bytes> {
        let all = Bytes { ptr: self.as_ptr(), len: self.len };
        all.range(offset as u64, len)
            .ok_or_else(|| out_of_range(offset, len, "a segment", self.len))
    }

    /// Some of its bytes.
    pub fn range(&self, bytes: impl RangeBounds<usize>) -> Result<Self> {
        let start = match bytes.start_bound() {
            Bound::Unbounded => 0,
            Bound::Included(&first) => first,
            Bound::Excluded(before) => before.saturating_add(1),
        };
        let end = match bytes.end_bound() {
            Bound::Unbounded => self.len,
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
        };
        let Some(len) = end.checked_sub(start) else {
            let text = format_args!("the range {start}..{end} runs backwards");
            return Err(Error::new(ErrorKind::OutOfRange, text));
        };
        self.part(start, len)?;
        Ok(Self { store: self.store.clone(), start: self.start + start, len })
    }

    /// Says what its elements are, for an accumulate.
    pub fn typed<T: Pod>(self) -> Typed<T, Self> {
        Typed::new(self)
    }

    /// Fills `values` from the bytes at `offset`.
    pub fn read<T: Pod>(&self, offset: usize, values: &mut [T]) -> Result<()> {
        let from = self.part(offset, size_of_val(values))?;
        // SAFETY: both have that many bytes, and any bytes are a `T`.
        unsafe { read_shared(from, values.as_mut_ptr().cast()) };
        Ok(())
    }

    /// Copies `values` to the bytes at `offset`.
    pub fn write<T: Pod>(&self, offset: usize, values: &[T]) -> Result<()> {
        self.store.check_writable()?;
        let to = self.part(offset, size_of_val(values))?;
        // SAFETY: both have that many bytes.
        unsafe { write_shared(values.as_ptr().cast(), to) };
        Ok(())
    }

    /// Reads the aligned word of 32 or 64 bits at `offset` whole. Whatever had completed before the atomic or put that
    /// wrote it is visible afterwards.
    pub fn load<T: Number>(&self, offset: usize) -> Result<T> {
        const { assert!(matches!(size_of::<T>(), 4 | 8), "a word has 32 or 64 bits") };
        let word = self.part(offset, size_of::<T>())?.ptr;
        if !word.addr().is_multiple_of(size_of::<T>()) {
            return Err(misaligned(offset, std::any::type_name::<T>(), size_of::<T>()));
        }
        // SAFETY: the word is inside the segment, and aligned. Only a relaxed load may read memory that is read-only.
        let value = unsafe {
            match size_of::<T>() {
                4 => bytemuck::pod_read_unaligned(
                    &AtomicU32::from_ptr(word.cast()).load(Ordering::Relaxed).to_ne_bytes(),
                ),
                _ => bytemuck::pod_read_unaligned(
                    &AtomicU64::from_ptr(word.cast()).load(Ordering::Relaxed).to_ne_bytes(),
                ),
            }
        };
        fence(Ordering::Acquire);
        Ok(value)
    }

    pub(crate) fn span(&self) -> Span {
        Span {
            ptr: self.as_ptr(),
            len: self.len,
            shape: Shape::Registered(self.store.backing.buf.block_ptr()),
        }
    }
}

impl Source for SegmentRange {}
impl Sink for SegmentRange {}
impl BorrowedSink for SegmentRange {}

impl Portable for SegmentRange {
    #[inline(always)]
    fn unpark(_: &Option<Held>) {}

    fn take_from(held: &mut Held) -> Option<Self> {
        held.buffer.take_range()
    }
}

impl Lend for SegmentRange {
    type Back = Self;
    type Loan = ();
    const IS_REACHABLE: bool = true;

    fn contiguous_len(&self) -> Option<usize> {
        Some(self.len)
    }

    fn check(&self, written: bool) -> Result<()> {
        if written { self.store.check_writable() } else { Ok(()) }
    }

    fn lend(self) -> Lent<()> {
        Lent { span: self.span(), held: Some(Owned::Range(self).into()), loan: () }
    }

    unsafe fn reclaim((): (), held: Option<Held>) -> Self {
        held.and_then(|mut held| held.buffer.take_range()).expect("a range is always given back")
    }
}

impl fmt::Debug for SegmentRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SegmentRange({}..{})", self.start, self.start + self.len)
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Segment({} bytes)", self.len)
    }
}
