//! An operation's view of its memory: where it is, how it is laid out, and what kind it is.

use std::{ops::Range, ptr, sync::Arc};

use matchwire_transport::{Allocator, Arena, Block, Bytes, Fence, Payload, Room};

use super::{
    Buf, ByteLayout, Cursor, Held, Owned, Packable, Store,
    held::{AnyVec, Element},
};
use crate::strided::StridedBlocks;

/// The memory of one operation. It stays valid until the operation's request has ended, as
/// [`Span::new`] requires, and its safe methods rely on that. Only a sink's span is written to.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub(super) ptr: *mut u8,
    /// Bytes in the message, or room for them.
    pub(super) len: usize,
    pub(super) shape: Shape,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Shape {
    /// Contiguous ordinary memory.
    Plain,
    /// Contiguous memory that the program may use meanwhile, so only its own thread may touch it.
    Aliased,
    /// A `Buf` that is only read, or that the endpoint holds.
    Registered(*const Block),
    /// A `Buf` that is borrowed for writing.
    Borrowed(*mut Buf),
    /// A layout, with the block of the `Buf` beneath it, or null.
    Layout(*const ByteLayout, *const Block),
    /// `ptr` is an array of this many `iovec`s.
    Slices(usize),
    /// This many runs, counted from `ptr`.
    Runs(*const StridedBlocks, usize),
    /// No memory: the program packs and unpacks the bytes.
    Callbacks(*mut dyn Packable),
    /// No memory until the message's length is known.
    Fresh(&'static Element),
    /// No memory: a sink for bytes that nobody wants any more.
    Discard,
}

/// What kind of memory a span is in, which decides who can reach it.
#[derive(Clone, Copy)]
enum MemoryKind<'a> {
    /// Ordinary host memory, which only this process can touch.
    Host,
    /// Host memory in an arena, which a peer can map and a NIC can register.
    Registered(&'a Block),
}

impl Span {
    pub(crate) const EMPTY: Self = Self { ptr: ptr::dangling_mut(), len: 0, shape: Shape::Plain };

    /// # Safety
    ///
    /// The memory, and all that `shape` points to, must stay valid and otherwise unused for as long as the
    /// span or a copy of it is used: for a request's span, until the request has ended. The memory must be
    /// readable, and a sink's writable.
    #[inline(always)]
    pub(crate) unsafe fn new(ptr: *mut u8, len: usize, shape: Shape) -> Self {
        Self { ptr, len, shape }
    }

    /// A sink that takes `len` bytes and drops them.
    #[inline]
    pub(crate) fn discard(len: usize) -> Self {
        Self { len, shape: Shape::Discard, ..Self::EMPTY }
    }

    /// The whole of a vector, and what keeps that alive.
    #[inline]
    pub(super) fn owning(vec: AnyVec) -> (Self, Held) {
        let Bytes { ptr, len } = vec.bytes();
        (Self { ptr, len, shape: Shape::Plain }, Owned::Vec(vec).into())
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn is_contiguous(&self) -> bool {
        use Shape::{Aliased, Borrowed, Plain, Registered};
        matches!(self.shape, Plain | Aliased | Registered(_) | Borrowed(_))
    }

    #[inline(always)]
    pub(crate) fn is_layout(&self) -> bool {
        matches!(self.shape, Shape::Layout(..))
    }

    #[inline]
    pub(crate) fn is_discard(&self) -> bool {
        matches!(self.shape, Shape::Discard)
    }

    #[inline]
    pub(crate) fn is_aliased(&self) -> bool {
        matches!(self.shape, Shape::Aliased)
    }

    /// Whether its bytes are only copied in order, since their addresses are costly to find or do not exist.
    #[inline]
    pub(crate) fn is_sequential(&self) -> bool {
        matches!(self.shape, Shape::Slices(_) | Shape::Callbacks(_))
    }

    /// The memory for reading, if it is contiguous.
    #[inline(always)]
    pub(crate) fn payload(&self) -> Option<Payload<'_>> {
        let bytes = Bytes { ptr: self.ptr, len: self.len };
        // SAFETY: a contiguous span is readable for its whole length.
        if self.is_contiguous() { Some(unsafe { Payload::from_raw(bytes) }) } else { None }
    }

    /// The memory of a sink, if it is contiguous.
    #[inline(always)]
    pub(crate) fn room(&self) -> Option<Room<'_>> {
        let bytes = Bytes { ptr: self.ptr, len: self.len };
        // SAFETY: a contiguous sink is writable for its whole length.
        if self.is_contiguous() { Some(unsafe { Room::from_raw(bytes) }) } else { None }
    }

    /// Where the bytes of a contiguous span are.
    pub(crate) fn place(&self) -> super::Place {
        super::Place { ptr: self.ptr, count: if self.is_contiguous() { self.len } else { 0 } }
    }

    /// The `len` bytes from `offset`. Panics unless the span is contiguous and has them.
    #[inline]
    pub(crate) fn part(&self, offset: usize, len: usize) -> Self {
        assert!(self.is_contiguous() && offset <= self.len && len <= self.len - offset);
        Self { ptr: self.ptr.wrapping_add(offset), len, shape: self.shape }
    }

    /// Its first `len` bytes, or all if it has fewer.
    #[inline]
    pub(crate) fn truncated(self, len: usize) -> Self {
        Self { len: self.len.min(len), ..self }
    }

    /// This contiguous span, marked as memory that the program may read while the operation goes on.
    pub(crate) fn aliased(self) -> Self {
        assert!(self.is_contiguous());
        Self { shape: Shape::Aliased, ..self }
    }

    /// This span as if its memory were not registered, so that no peer or NIC is given access to it.
    #[inline(always)]
    pub(crate) fn unexposed(self) -> Self {
        let shape = match self.shape {
            Shape::Registered(_) | Shape::Borrowed(_) => Shape::Plain,
            Shape::Layout(plan, _) => Shape::Layout(plan, ptr::null()),
            Shape::Plain
            | Shape::Aliased
            | Shape::Slices(_)
            | Shape::Runs(..)
            | Shape::Callbacks(_)
            | Shape::Fresh(_)
            | Shape::Discard => self.shape,
        };
        Self { shape, ..self }
    }

    /// The span as the sink of an RDMA read. A borrowed `Buf` beneath a layout could not be
    /// [quarantined](Self::quarantine), so the NIC is not given access to it.
    #[inline]
    pub(crate) fn for_rdma_read(self, held: &Option<Held>) -> Self {
        let hides_borrowed_buf = matches!(self.shape, Shape::Layout(..))
            && held.as_ref().is_none_or(|held| held.buffer.is_nothing());
        if hides_borrowed_buf { self.unexposed() } else { self }
    }

    /// The block of registered memory that it is in, or null.
    #[inline]
    pub(super) fn block(&self) -> *const Block {
        match self.shape {
            Shape::Registered(block) | Shape::Layout(_, block) => block,
            // SAFETY: the buffer outlives the operation.
            Shape::Borrowed(buf) => unsafe { (*buf).block_ptr() },
            Shape::Plain
            | Shape::Aliased
            | Shape::Slices(_)
            | Shape::Runs(..)
            | Shape::Callbacks(_)
            | Shape::Fresh(_)
            | Shape::Discard => ptr::null(),
        }
    }

    fn memory_kind(&self) -> MemoryKind<'_> {
        // SAFETY: the buffer, and so its block, outlives the operation.
        unsafe { self.block().as_ref() }.map_or(MemoryKind::Host, MemoryKind::Registered)
    }

    /// The arena that the memory is in, if it is registered.
    pub(crate) fn arena(&self) -> Option<&Arc<Arena>> {
        match self.memory_kind() {
            MemoryKind::Host => None,
            MemoryKind::Registered(block) => Some(block.arena()),
        }
    }

    /// The arena that the memory is in, if it is registered and contiguous, and the offset there.
    pub(crate) fn contiguous_in_arena(&self) -> Option<(&Arc<Arena>, u64)> {
        let arena = self.arena().filter(|_| self.is_contiguous())?;
        Some((arena, arena.offset_of(self.ptr)))
    }

    /// The bytes, if they are contiguous ordinary memory that the program leaves alone meanwhile.
    #[inline]
    pub(crate) fn plain(&self) -> Option<Bytes> {
        matches!(self.shape, Shape::Plain).then_some(Bytes { ptr: self.ptr, len: self.len })
    }

    /// The allocation that such bytes are in, if it is the [`Allocator`]'s, and their offset there.
    #[inline]
    pub(crate) fn in_allocation(&self) -> Option<(Arc<Arena>, u64)> {
        let arena = Allocator::arena_of(self.plain()?)?;
        let offset = arena.offset_of(self.ptr);
        Some((arena, offset))
    }

    /// Moves a cursor past `len` bytes.
    pub(crate) fn skip(&self, cursor: &mut Cursor, len: usize) {
        self.walk(cursor, len, |_, _| {});
    }

    /// Up to `max_len` adjacent bytes from the one numbered `from`, in a contiguous span or a layout.
    pub(crate) fn block_at(&self, from: usize, max_len: usize) -> Bytes {
        let (start, len) = if let Shape::Layout(plan, _) = self.shape {
            // SAFETY: the operation holds the layout.
            unsafe { &*plan }.block_at(from)
        } else {
            (from, self.len - from)
        };
        Bytes { ptr: self.ptr.wrapping_add(start), len: len.min(max_len) }
    }

    /// `len` bytes of the library's own, with a copy of the span's bytes in `needed` and zeros elsewhere.
    /// Fails if memory is short.
    pub(crate) fn private_copy(&self, len: usize, needed: Range<usize>) -> Option<(Self, Held)> {
        let mut copy = bytemuck::allocation::try_zeroed_vec::<u8>(len).ok()?;
        let mut cursor = Cursor::default();
        self.skip(&mut cursor, needed.start);
        self.pack(&mut cursor, Room::from(&mut copy[needed]));
        Some(Self::owning(AnyVec::new(copy)))
    }

    /// Takes a sink's `Buf` or container from its owner until `fence`, since a lost peer or the NIC may still write to it.
    /// If the sink is in a segment, returns that for the caller to quarantine.
    pub(crate) fn quarantine(self, held: &mut Option<Held>, fence: &Fence) -> Option<Arc<Store>> {
        let owned = held.as_mut().map(|held| &mut held.buffer);
        if let Shape::Borrowed(buf) = self.shape {
            // SAFETY: the operation still borrows the `Buf`.
            fence.quarantine(std::mem::take(unsafe { &mut *buf }));
        } else if let Some(Owned::Buf(buf)) = owned {
            fence.quarantine(std::mem::take(buf));
        } else if let Some(owner @ (Owned::Vec(_) | Owned::Other(_))) = owned {
            fence.quarantine(std::mem::take(owner));
        } else if let Some(Owned::Range(range)) = owned {
            return Some(range.store.clone());
        }
        None
    }
}
