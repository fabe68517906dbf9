//! Pack and unpack: the copies between a span of any shape and contiguous bytes.

use matchwire_transport::{Bytes, Payload, Room, copy, copy_past_cache, copy_word};

use super::{Shape, Span};
use crate::strided::StridedBlocks;

/// How much of a span has been copied.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    pub(crate) done: usize,
    /// For slices or runs, the one that holds the next byte.
    piece: usize,
    /// The bytes in the pieces before that one.
    before: usize,
}

impl Cursor {
    /// A cursor part of the way through a contiguous span or a layout.
    #[inline(always)]
    pub(crate) fn at(done: usize) -> Self {
        Self { done, ..Self::default() }
    }

    /// Moves on from a slice or run of `len` bytes, all of which have been copied.
    #[inline(always)]
    fn leave_piece(&mut self, len: usize) {
        self.piece += 1;
        self.before += len;
    }
}

/// The layout of `IoSlice` and `IoSliceMut`, which std guarantees on Unix.
#[derive(Clone, Copy)]
#[repr(C)]
struct IoVec {
    ptr: *mut u8,
    len: usize,
}

impl Span {
    /// Fills a room with the span's next bytes. Panics if it has too few.
    #[inline]
    pub(crate) fn pack(&self, cursor: &mut Cursor, mut room: Room<'_>) {
        if let Shape::Callbacks(data) = self.shape {
            return self.pack_pieces(data, cursor, room.len(), &mut |start, piece| {
                room.reborrow()
                    .range(start as u64, piece.len())
                    .expect("it is within the room")
                    .copy_from(piece);
            });
        }
        let mut packed = room.bytes().ptr;
        // SAFETY: the runs lie in the span, and add up to the length of the room, which is writable.
        self.walk(cursor, room.len(), |base, run| unsafe {
            copy_blocks(base.add(run.start), run.stride, packed, run.block_len, run);
            packed = packed.add(run.len());
        });
    }

    /// Copies a payload into a sink, as its next bytes. Panics if it has too little room.
    #[inline]
    pub(crate) fn unpack(&self, cursor: &mut Cursor, payload: Payload<'_>) {
        if let Shape::Callbacks(data) = self.shape {
            return self.unpack_pieces(data, cursor, payload);
        }
        let mut packed = payload.bytes().ptr;
        // SAFETY: the runs lie in the span, which is a sink's, and add up to the payload's length.
        self.walk(cursor, payload.len(), |base, run| unsafe {
            copy_blocks(packed, run.block_len, base.add(run.start), run.stride, run);
            packed = packed.add(run.len());
        });
    }

    /// [`unpack`](Self::unpack) with non-temporal stores, if the sink is contiguous.
    #[inline]
    pub(crate) fn unpack_past_cache(&self, cursor: &mut Cursor, payload: Payload<'_>) {
        if !self.is_contiguous() {
            return self.unpack(cursor, payload);
        }
        let sink = self.part(cursor.done, payload.len());
        // SAFETY: the payload is readable, and the part is a sink's and as long.
        unsafe { copy_past_cache(payload.bytes().ptr, sink.ptr, sink.len) };
        cursor.done += sink.len;
    }

    /// Copies the first `len` bytes of `source` into a sink.
    pub(crate) fn copy_from(&self, source: &Span, len: usize) {
        let mut cursor = Cursor::default();
        if let Some(room) = self.room().and_then(|room| room.range(0, len)) {
            return source.pack(&mut cursor, room);
        }
        if let Shape::Callbacks(data) = source.shape {
            let unpack = &mut |_, piece: Payload<'_>| self.unpack(&mut cursor, piece);
            return source.pack_pieces(data, &mut Cursor::default(), len, unpack);
        }
        source.walk(&mut Cursor::default(), len, |base, run| {
            for block in 0..run.count {
                let ptr = base.wrapping_add(run.start + block * run.stride);
                // SAFETY: the block lies in the source.
                let payload = unsafe { Payload::from_raw(Bytes { ptr, len: run.block_len }) };
                self.unpack(&mut cursor, payload);
            }
        });
    }

    /// Sets the first `len` bytes of a sink to zero.
    pub(crate) fn wipe(&self, len: usize) {
        static ZEROS: [u8; 4096] = [0; _];
        let mut cursor = Cursor::default();
        while cursor.done < len {
            let zeros = &ZEROS[..(len - cursor.done).min(ZEROS.len())];
            self.unpack(&mut cursor, zeros.into());
        }
    }

    /// Visits the next `len` bytes, as runs that are each counted from a pointer. A span with no memory has none.
    #[inline(always)]
    pub(crate) fn walk(
        &self,
        cursor: &mut Cursor,
        mut len: usize,
        mut visit: impl FnMut(*mut u8, StridedBlocks),
    ) {
        let from = cursor.done;
        assert!(len <= self.len - from);
        cursor.done += len;
        match self.shape {
            Shape::Plain
            | Shape::Aliased
            | Shape::Registered(_)
            | Shape::Borrowed(_)
            | Shape::Fresh(_) => visit(self.ptr, StridedBlocks::single(from, len)),
            // SAFETY: the operation holds the layout.
            Shape::Layout(plan, _) => unsafe { &*plan }.walk(from, len, |run| visit(self.ptr, run)),
            Shape::Slices(count) => {
                // SAFETY: the operation borrows the array.
                let slices = unsafe { std::slice::from_raw_parts(self.ptr.cast::<IoVec>(), count) };
                let mut skip = from - cursor.before;
                while len > 0 {
                    let slice = slices[cursor.piece];
                    let take = len.min(slice.len - skip);
                    visit(slice.ptr, StridedBlocks::single(skip, take));
                    if skip + take == slice.len {
                        cursor.leave_piece(slice.len);
                    }
                    skip = 0;
                    len -= take;
                }
            }
            Shape::Runs(runs, count) => {
                // SAFETY: whoever made the span keeps the runs.
                let runs = unsafe { std::slice::from_raw_parts(runs, count) };
                while len > 0 {
                    let run = &runs[cursor.piece];
                    let skip = cursor.done - len - cursor.before;
                    let part = run.part(skip, len);
                    visit(self.ptr, part);
                    len -= part.len();
                    if skip + part.len() == run.len() {
                        cursor.leave_piece(run.len());
                    }
                }
            }
            Shape::Discard | Shape::Callbacks(_) => {}
        }
    }
}

/// Copies a run's blocks. Common element sizes get a loop of their own, with no call per block.
///
/// # Safety
///
/// `from` must be readable, and `to` writable, for `run.count` blocks at their steps.
#[inline(always)]
unsafe fn copy_blocks(
    from: *const u8,
    from_step: usize,
    to: *mut u8,
    to_step: usize,
    run: StridedBlocks,
) {
    let blocks = (0..run.count)
        .map(|block| (from.wrapping_add(block * from_step), to.wrapping_add(block * to_step)));
    // SAFETY: the caller vouches for every block.
    unsafe {
        match run.block_len {
            _ if run.count == 1 => copy(from, to, run.block_len),
            4 => blocks.for_each(|(from, to)| copy_word::<u32>(from, to)),
            8 => blocks.for_each(|(from, to)| copy_word::<u64>(from, to)),
            16 => blocks.for_each(|(from, to)| copy_word::<u128>(from, to)),
            len => blocks.for_each(|(from, to)| copy(from, to, len)),
        }
    }
}
