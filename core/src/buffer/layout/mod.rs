//! Which bytes of a buffer take part in an operation, and in what order.

mod nested;
#[cfg(test)]
mod tests;
mod walk;

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use self::nested::Nested;
use super::{Shape, Shaped, ShapedRef};
use crate::{Error, ErrorKind, Result};

/// The parts of a buffer that an operation uses, in the order in which they travel.
///
/// Each constructor counts in elements of the type that it is given. The two ends of a message need
/// not have the same layout. Cloning is cheap.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// # let peer = ep.me();
/// let grid = [0.0f64, 1.0, 2.0, 3.0, 4.0, 5.0];
/// // Column 1 of 2 rows of 3: blocks of 1 element from element 1, twice, 3 apart.
/// let column = Layout::strided::<f64>(1, 1, &[(2, 3)])?;
/// ep.send(peer, 7, column.over(&grid))?;
/// assert_eq!(ep.recv_vec::<f64>(Match::tag(7))?.0, [1.0, 4.0]);
/// # Ok::<(), matchwire::Error>(())
/// ```
#[doc(alias = "datatype", alias = "MPI_Datatype")]
#[derive(Clone, Debug)]
pub struct Layout(Arc<ByteLayout>);

/// A layout in bytes, with what is needed to check and to walk it.
#[derive(Debug)]
pub struct ByteLayout {
    form: Form,
    /// Bytes in all the pieces.
    pub(crate) len: usize,
    /// One past the last byte that is touched.
    pub(crate) extent: usize,
    /// Where the first block starts.
    pub(crate) first: usize,
    /// The bitwise OR of the other blocks' distances from the first. Its low zeros give their alignment.
    pub(crate) distances: usize,
    /// The bitwise OR of the blocks' lengths.
    pub(crate) lengths: usize,
    /// Whether it is known to select no byte twice, and so can be written to. A nested one may find out when it is asked.
    disjoint: OnceLock<bool>,
}

#[derive(Debug)]
enum Form {
    /// `dims` is never empty.
    Strided {
        start: usize,
        block: usize,
        dims: Vec<Dim>,
    },
    Pieces(Vec<Piece>),
    Nested(Nested),
}

#[derive(Clone, Copy, Debug)]
struct Dim {
    count: usize,
    stride: usize,
}

#[derive(Clone, Copy, Debug)]
struct Piece {
    start: usize,
    len: usize,
    /// Bytes in the pieces before this one.
    before: usize,
}

fn too_large() -> Error {
    Error::invalid("the layout reaches beyond the largest possible buffer")
}

impl Layout {
    /// The most dimensions that [`strided`](Self::strided) takes.
    const MAX_DIMENSIONS: usize = 16;

    /// One range of elements.
    pub fn contiguous<T>(range: Range<usize>) -> Result<Self> {
        Self::pieces::<T>([range])
    }

    /// Blocks of `block` elements, the first at element `start`, repeated along each dimension.
    /// A dimension is a `(count, stride)` pair, and the first one varies fastest.
    pub fn strided<T>(start: usize, block: usize, dims: &[(usize, usize)]) -> Result<Self> {
        if dims.len() > Self::MAX_DIMENSIONS {
            let given = dims.len();
            let limit = Self::MAX_DIMENSIONS;
            return Err(Error::invalid(format_args!(
                "the layout has {given} dimensions, and the limit is {limit}"
            )));
        }
        if block == 0 || size_of::<T>() == 0 || dims.iter().any(|&(count, _)| count == 0) {
            return Self::pieces::<T>([]);
        }
        let plan = ByteLayout::strided(size_of::<T>(), start, block, dims).ok_or_else(too_large)?;
        Ok(Self(Arc::new(plan)))
    }

    /// Ranges of elements, in the order given.
    pub fn pieces<T>(ranges: impl IntoIterator<Item = Range<usize>>) -> Result<Self> {
        let mut pieces = Vec::<Piece>::new();
        let mut total = 0usize;
        let mut extent = 0;
        for range in ranges {
            if range.start > range.end {
                return Err(Error::invalid(format_args!(
                    "the piece {range:?} ends before it starts"
                )));
            }
            let end = range.end.checked_mul(size_of::<T>()).ok_or_else(too_large)?;
            let start = range.start * size_of::<T>();
            let len = end - start;
            if len == 0 {
                continue;
            }
            let before = total;
            total = total.checked_add(len).ok_or_else(too_large)?;
            match pieces.last_mut() {
                Some(last) if last.start + last.len == start => last.len += len,
                _ => pieces.push(Piece { start, len, before }),
            }
            extent = extent.max(end);
        }
        let mut sorted = pieces.clone();
        sorted.sort_unstable_by_key(|piece| piece.start);
        let disjoint = sorted.windows(2).all(|pair| pair[0].start + pair[0].len <= pair[1].start);
        let first = pieces.first().map_or(0, |piece| piece.start);
        let distances = pieces.iter().fold(0, |bits, piece| bits | piece.start.wrapping_sub(first));
        let lengths = pieces.iter().fold(0, |bits, piece| bits | piece.len);
        let form = Form::Pieces(pieces);
        Ok(Self(Arc::new(ByteLayout {
            form,
            len: total,
            extent,
            first,
            distances,
            lengths,
            disjoint: disjoint.into(),
        })))
    }

    /// How many bytes it selects.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it selects nothing.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// Visits the places in a buffer of some of the bytes that it selects, in order. Any of `selected` that are beyond its
    /// length are left out.
    ///
    /// ```
    /// let mut blocks = Vec::new();
    /// matchwire::Layout::strided::<u8>(0, 2, &[(3, 10)])?.for_each_block(1..4, |block| blocks.push(block));
    /// assert_eq!(blocks, [1..2, 10..12]);
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    pub fn for_each_block(&self, selected: Range<usize>, mut visit: impl FnMut(Range<usize>)) {
        let end = selected.end.min(self.len());
        let from = selected.start.min(end);
        self.0.walk(from, end - from, |run| {
            for start in (0..run.count).map(|block| run.start + block * run.stride) {
                visit(start..start + run.block_len);
            }
        });
    }

    /// Applies it to a buffer, for an operation to use.
    pub fn over<B>(&self, buffer: B) -> Shaped<B> {
        Shaped { buffer, layout: self.clone() }
    }

    /// Like [`over`](Self::over), for a blocking call or a scope. It borrows the layout, which saves counting a
    /// reference to it.
    #[inline]
    pub fn over_ref<B>(&self, buffer: B) -> ShapedRef<'_, B> {
        ShapedRef { buffer, layout: self }
    }

    #[inline(always)]
    pub(crate) fn byte_layout(&self) -> &ByteLayout {
        &self.0
    }

    /// The bytes that it selects, if they are adjacent and in order.
    pub(crate) fn as_range(&self) -> Option<Range<usize>> {
        let (start, len) = if self.is_empty() { (0, 0) } else { self.0.block_at(0) };
        (len == self.len()).then_some(start..start + len)
    }

    /// The shape of a span over it, which must not outlast it.
    #[inline(always)]
    pub(crate) fn shape(&self) -> Shape {
        Shape::Layout(Arc::as_ptr(&self.0), std::ptr::null())
    }
}

impl ByteLayout {
    /// Refuses a buffer of this length that it does not fit, or in which it would write some byte twice.
    #[inline(always)]
    pub(crate) fn check(&self, buffer: usize, written: bool) -> Result<()> {
        if self.len.max(self.extent) <= buffer.min(isize::MAX as usize)
            && (!written || self.disjoint.get() == Some(&true))
        {
            return Ok(());
        }
        self.check_in_full(buffer, written)
    }

    fn check_in_full(&self, buffer: usize, written: bool) -> Result<()> {
        let extent = self.extent;
        if self.len > isize::MAX as usize {
            return Err(too_large());
        }
        if extent > buffer {
            return Err(Error::new(
                ErrorKind::OutOfRange,
                format_args!(
                    "the layout needs a buffer of {extent} bytes, and this one has {buffer}"
                ),
            ));
        }
        if written && !self.is_disjoint() {
            return Err(Error::invalid(
                "cannot write to a layout whose pieces overlap or whose dimensions interleave",
            ));
        }
        Ok(())
    }

    fn strided(unit: usize, start: usize, block: usize, given: &[(usize, usize)]) -> Option<Self> {
        let start = start.checked_mul(unit)?;
        let mut block = block.checked_mul(unit)?;
        let mut len = block;
        let mut extent = start.checked_add(block)?;
        let mut dims = Vec::<Dim>::new();
        for &(count, stride) in given.iter().filter(|(count, _)| *count > 1) {
            let stride = stride.checked_mul(unit)?;
            len = len.checked_mul(count)?;
            extent = extent.checked_add(stride.checked_mul(count - 1)?)?;
            // A dimension that merely continues the one before it makes that one longer.
            match dims.last_mut() {
                None if stride == block => block *= count,
                Some(last) if last.stride.checked_mul(last.count) == Some(stride) => {
                    last.count *= count;
                }
                _ => dims.push(Dim { count, stride }),
            }
        }
        let mut sorted = dims.clone();
        sorted.sort_unstable_by_key(|dim| dim.stride);
        let nested = sorted.iter().try_fold(block, |inner, dim| {
            (dim.stride >= inner).then(|| inner + dim.stride * (dim.count - 1))
        });
        if dims.is_empty() {
            dims.push(Dim { count: 1, stride: 0 });
        }
        Some(Self {
            distances: dims.iter().fold(0, |bits, dim| bits | dim.stride),
            form: Form::Strided { start, block, dims },
            len,
            extent,
            first: start,
            lengths: block,
            disjoint: nested.is_some().into(),
        })
    }
}
