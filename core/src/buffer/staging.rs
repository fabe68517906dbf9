//! A collective's buffer as the contiguous elements that its steps work on, where it is not those already.

use std::ops::Range;

use matchwire_transport::{Bytes, Room};

use super::{Cursor, Layout, Span};
use crate::{Result, reduce::HalfFloat};

/// The elements that are converted at a time.
const PIECE: usize = 2048;

/// Which of a buffer's elements take part, and in what form.
#[derive(Clone, Debug, Default)]
pub(crate) struct Presentation {
    pub(crate) layout: Option<Layout>,
    /// Its elements, if the steps work on them as `f32`.
    pub(crate) half: Option<HalfFloat>,
}

impl Presentation {
    /// The bytes that the steps have of a buffer of `len` bytes. Fails if that does not suit the layout.
    pub(crate) fn check(&self, len: usize, is_written: bool) -> Result<usize> {
        if let Some(layout) = &self.layout {
            layout.byte_layout().check(len, is_written)?;
        }
        Ok(self.layout.as_ref().map_or(len, Layout::len) << u32::from(self.half.is_some()))
    }

    /// The bytes of a contiguous buffer that the steps can work on where they are, if they can.
    pub(super) fn in_place(&self, buffer: &Span) -> Option<Bytes> {
        let range = self.layout.as_ref().map_or(Some(0..buffer.len), Layout::as_range)?;
        let part = buffer.part(range.start, range.len());
        self.half.is_none().then_some(Bytes { ptr: part.ptr, len: part.len })
    }

    /// The span is valid for as long as this and the buffer's are.
    fn select(&self, buffer: &Span) -> Span {
        let Some(layout) = &self.layout else { return *buffer };
        assert!(buffer.is_contiguous() && layout.byte_layout().extent <= buffer.len);
        Span { ptr: buffer.ptr, len: layout.len(), shape: layout.shape() }
    }

    /// Fills some bytes of the copy from the buffer.
    pub(super) fn load(&self, buffer: &Span, copy: &mut [u8], bytes: Range<usize>) {
        let span = self.select(buffer);
        let Some(half) = self.half else {
            return span.pack(&mut Cursor::at(bytes.start), Room::from(&mut copy[bytes]));
        };
        let mut cursor = Cursor::at(bytes.start / 2);
        let mut bits = [0u16; PIECE];
        for wide in bytemuck::cast_slice_mut::<_, f32>(&mut copy[bytes]).chunks_mut(PIECE) {
            let bits = &mut bits[..wide.len()];
            span.pack(&mut cursor, Room::from(bytemuck::cast_slice_mut(bits)));
            half.widen(bits, wide);
        }
    }

    /// Puts some bytes of the copy back in a sink.
    pub(super) fn store(&self, buffer: &Span, copy: &[u8], bytes: Range<usize>) {
        let span = self.select(buffer);
        let Some(half) = self.half else {
            return span.unpack(&mut Cursor::at(bytes.start), copy[bytes].into());
        };
        let mut cursor = Cursor::at(bytes.start / 2);
        let mut bits = [0u16; PIECE];
        for wide in bytemuck::cast_slice::<_, f32>(&copy[bytes]).chunks(PIECE) {
            let bits = &mut bits[..wide.len()];
            half.narrow(wide, bits);
            span.unpack(&mut cursor, bytemuck::cast_slice::<_, u8>(bits).into());
        }
    }
}
