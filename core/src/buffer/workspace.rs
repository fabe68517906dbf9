//! The memory that the steps of a collective work on, with every access checked against its bounds.

use std::ops::Range;

use matchwire_transport::{Bytes, Heap, Payload, Room, copy};

use super::{Buf, Presentation, Shape, Span};
use crate::{
    Error, Result,
    reduce::{Fusion, Reducer},
};

/// It fills a word, since an [`Extent`] that had padding would be moved through memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub(crate) enum Area {
    /// The operation's buffer.
    Sink,
    /// What it was given to read.
    Source,
    Scratch,
}

/// Some bytes of an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) area: Area,
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Extent {
    pub(crate) const EMPTY: Self = Self::whole(Area::Sink, 0);

    #[inline(always)]
    pub(crate) const fn whole(area: Area, len: usize) -> Self {
        Self { area, start: 0, len }
    }

    /// Its bytes, if it is in `area`, and otherwise none.
    pub(crate) fn within(self, area: Area) -> Range<usize> {
        if self.area == area { self.start..self.start + self.len } else { 0..0 }
    }

    pub(crate) fn part(self, bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= self.len);
        Self { area: self.area, start: self.start + bytes.start, len: bytes.len() }
    }
}

const NOTHING: Bytes = Bytes { ptr: std::ptr::dangling_mut(), len: 0 };

/// A collective's sink, source and scratch memory, and the reduction that it applies to them. An extent
/// that is outside its area, or a write to the source, is a panic.
///
/// Its sink and source are valid for as long as the spans that they came from. The spans and fusions that it
/// gives out point into it, as a request's span points into what the request holds: until their requests
/// have ended, it must stay where it is and keep its scratch memory, words and reducer.
pub(crate) struct Workspace {
    /// By [`Area`].
    areas: [Bytes; 3],
    reducer: Reducer,
    /// Whether the scratch area is `registered`, and not `private`.
    is_shared: bool,
    private: Vec<u128>,
    registered: Buf,
    /// The sink of a pooling.
    words: Vec<u64>,
    /// The copies of a sink and a source that the steps cannot work on where they are.
    copies: [Vec<u128>; 2],
}

impl Default for Workspace {
    fn default() -> Self {
        Self {
            areas: [NOTHING; _],
            reducer: Reducer::None,
            is_shared: false,
            private: Vec::new(),
            registered: Buf::default(),
            words: Vec::new(),
            copies: Default::default(),
        }
    }
}

impl Workspace {
    /// Works on an operation's buffers from now on. One that is not contiguous counts as empty.
    #[inline(always)]
    pub(crate) fn bind(&mut self, sink: &Span, source: &Span) {
        self.areas[Area::Sink as usize] = sink.room().map_or(NOTHING, |room| room.bytes());
        self.areas[Area::Source as usize] = source.payload().map_or(NOTHING, |all| all.bytes());
    }

    /// Works on a presentation of the sink or the source, through a copy if need be. Only the bytes in `needed` are
    /// then read, or all of them. The buffer must have passed the presentation's check.
    pub(crate) fn present(
        &mut self,
        area: Area,
        buffer: &Span,
        presentation: &Presentation,
        needed: Option<Range<usize>>,
    ) -> Result<()> {
        self.areas[area as usize] = match presentation.in_place(buffer) {
            Some(bytes) => bytes,
            None => {
                let len = presentation.check(buffer.len, false)?;
                let copy = &mut self.copies[area as usize];
                if size_of_val(&copy[..]) < len {
                    *copy = allocate(len)?;
                }
                presentation.load(buffer, bytemuck::cast_slice_mut(copy), needed.unwrap_or(0..len));
                Bytes { ptr: copy.as_mut_ptr().cast(), len }
            }
        };
        Ok(())
    }

    /// Puts some bytes of the sink's copy, if it has one, in the buffer. No step may be under way.
    pub(crate) fn write_back(
        &mut self,
        buffer: &Span,
        presentation: &Presentation,
        bytes: Range<usize>,
    ) {
        if presentation.in_place(buffer).is_none() {
            presentation.store(
                buffer,
                bytemuck::cast_slice(&self.copies[Area::Sink as usize]),
                bytes,
            );
        }
    }

    /// Divides each float in an extent, where one has `size` bytes, by `count`.
    pub(crate) fn divide(&mut self, extent: Extent, size: usize, count: usize) {
        fn each<T: Copy>(Bytes { ptr, len }: Bytes, divide: impl Fn(T) -> T) {
            for place in (0..len / size_of::<T>()).map(|at| ptr.cast::<T>().wrapping_add(at)) {
                // SAFETY: the element is inside a writable area, and any bytes are a float.
                unsafe { place.write_unaligned(divide(place.read_unaligned())) };
            }
        }
        match size {
            4 => each(self.writable(extent), |value: f32| value / count as f32),
            _ => each(self.writable(extent), |value: f64| value / count as f64),
        }
    }

    /// Works on some words of its own from now on, as its sink.
    pub(crate) fn bind_words(&mut self, words: Vec<u64>) {
        self.words = words;
        let len = size_of_val(&self.words[..]);
        self.areas[Area::Sink as usize] = Bytes { ptr: self.words.as_mut_ptr().cast(), len };
    }

    /// Gives those words back, and is left with no sink.
    pub(crate) fn take_words(&mut self) -> Vec<u64> {
        self.areas[Area::Sink as usize] = NOTHING;
        std::mem::take(&mut self.words)
    }

    pub(crate) fn set_reducer(&mut self, reducer: Reducer) {
        self.reducer = reducer;
    }

    /// The bytes of scratch memory that it owns.
    pub(crate) fn scratch_len(&self) -> usize {
        let words = self.copies.iter().chain([&self.private]).map(Vec::len).sum::<usize>();
        words * size_of::<u128>() + self.registered.bytes().len
    }

    /// Makes the scratch area `len` bytes or more of registered memory, or returns false.
    pub(crate) fn use_registered_scratch(&mut self, len: usize, heap: &mut Heap) -> bool {
        if self.registered.bytes().len < len {
            self.set_scratch(NOTHING, false);
            self.registered = Buf::default();
            let Ok(memory) = heap.allocate(len) else { return false };
            self.registered = Buf::new(memory, len);
        }
        self.set_scratch(self.registered.bytes(), true);
        true
    }

    /// Makes the scratch area `len` bytes or more of ordinary memory.
    #[inline]
    pub(crate) fn use_private_scratch(&mut self, len: usize) -> Result<()> {
        if size_of_val(&self.private[..]) < len {
            self.private = allocate(len)?;
        }
        let len = size_of_val(&self.private[..]);
        let ptr = self.private.as_mut_ptr().cast();
        self.set_scratch(Bytes { ptr, len }, false);
        Ok(())
    }

    fn set_scratch(&mut self, bytes: Bytes, is_shared: bool) {
        self.areas[Area::Scratch as usize] = bytes;
        self.is_shared = is_shared;
    }

    /// Whether peers can read an extent themselves.
    #[inline(always)]
    pub(crate) fn is_shared(&self, extent: Extent) -> bool {
        self.is_shared && extent.area == Area::Scratch
    }

    #[inline(always)]
    fn readable(&self, Extent { area, start, len }: Extent) -> Bytes {
        let all = self.areas[area as usize];
        if start.checked_add(len).is_none_or(|end| end > all.len) {
            out_of_bounds();
        }
        Bytes { ptr: all.ptr.wrapping_add(start), len }
    }

    #[inline(always)]
    fn writable(&self, extent: Extent) -> Bytes {
        if extent.area == Area::Source {
            out_of_bounds();
        }
        self.readable(extent)
    }

    /// The span of a send, as ordinary memory.
    #[inline(always)]
    pub(crate) fn outgoing(&self, extent: Extent) -> Span {
        plain(self.readable(extent))
    }

    /// The span of a send, as registered memory if the extent [is shared](Self::is_shared).
    pub(crate) fn exposed(&self, extent: Extent) -> Span {
        let Bytes { ptr, len } = self.readable(extent);
        let shape = if self.is_shared(extent) { self.registered.shape() } else { Shape::Plain };
        // SAFETY: the bytes are inside an area, which outlives the request.
        unsafe { Span::new(ptr, len, shape) }
    }

    /// The span of a receive.
    #[inline(always)]
    pub(crate) fn incoming(&mut self, extent: Extent) -> Span {
        plain(self.writable(extent))
    }

    /// What combines a message into `sum`.
    pub(crate) fn fusion(&mut self, sum: Extent) -> Fusion {
        // SAFETY: the bytes are inside a writable area, and the workspace stays until the request has ended.
        unsafe { Fusion::new(&self.reducer, self.writable(sum)) }
    }

    /// Copies as many bytes as `to` has. The two may overlap.
    #[inline(always)]
    pub(crate) fn copy(&mut self, from: Extent, to: Extent) {
        let from = self.readable(Extent { len: to.len, ..from });
        let to = self.writable(to);
        // SAFETY: both are inside their areas.
        unsafe { copy(from.ptr, to.ptr, to.len) }
    }

    /// Both sides of a copy from one area to another, for the caller to make.
    pub(crate) fn sides(&mut self, from: Extent, to: Extent) -> (Payload<'_>, Room<'_>) {
        assert_ne!(from.area, to.area);
        // SAFETY: both are inside their areas.
        unsafe { (Payload::from_raw(self.readable(from)), Room::from_raw(self.writable(to))) }
    }

    /// Replaces each value in `left` with its combination with the one at its place in `right`.
    #[inline(always)]
    pub(crate) fn combine(&mut self, left: Extent, right: Extent) -> Result<()> {
        let right = self.readable(Extent { len: left.len, ..right });
        let left = self.writable(left);
        // SAFETY: both are inside their areas, and of one length.
        unsafe { self.reducer.apply(left.ptr, right) }
    }
}

#[inline(always)]
fn plain(Bytes { ptr, len }: Bytes) -> Span {
    // SAFETY: the bytes are inside an area of a workspace, which outlives the request.
    unsafe { Span::new(ptr, len, Shape::Plain) }
}

#[cold]
fn allocate(len: usize) -> Result<Vec<u128>> {
    bytemuck::allocation::try_zeroed_vec(len.div_ceil(size_of::<u128>())).map_err(|()| {
        let what = format_args!("allocate {len} bytes for a collective");
        Error::system(what, rustix::io::Errno::NOMEM)
    })
}

#[cold]
#[inline(never)]
fn out_of_bounds() -> ! {
    panic!("a step of a collective reaches outside the memory that it may use")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_words(words: &[u64]) -> Workspace {
        let mut workspace = Workspace::default();
        workspace.bind_words(words.to_vec());
        workspace
    }

    #[test]
    fn bytes_go_through_scratch_memory_and_back() {
        let mut workspace = with_words(&[7, 0]);
        workspace.use_private_scratch(8).unwrap();
        let sink = Extent::whole(Area::Sink, 16);
        let scratch = Extent::whole(Area::Scratch, 8);
        workspace.copy(sink.part(0..8), scratch);
        workspace.copy(scratch, sink.part(8..16));
        assert_eq!(workspace.take_words(), [7, 7]);
    }

    #[test]
    #[should_panic(expected = "reaches outside")]
    fn an_extent_past_the_end_of_its_area_is_refused() {
        with_words(&[0]).outgoing(Extent { area: Area::Sink, start: 1, len: 8 });
    }

    #[test]
    #[should_panic(expected = "reaches outside")]
    fn the_source_is_never_written() {
        with_words(&[0]).incoming(Extent::whole(Area::Source, 0));
    }
}
