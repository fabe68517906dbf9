//! Which bytes of a buffer take part in an operation, and in what order.

mod nested;

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use self::nested::Nested;
use super::{Shape, Shaped, ShapedRef};
use crate::{Error, ErrorKind, Result, strided::StridedBlocks};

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

    /// All its blocks, if they are of one length and evenly spaced, as a row or a column is.
    #[inline]
    pub(crate) fn as_run(&self) -> Option<StridedBlocks> {
        match &self.form {
            &Form::Strided { start, block, ref dims } => match dims[..] {
                [Dim { count, stride }] => {
                    Some(StridedBlocks { start, block_len: block, count, stride })
                }
                _ => None,
            },
            Form::Pieces(pieces) => match pieces[..] {
                [Piece { start, len, .. }] => Some(StridedBlocks::single(start, len)),
                _ => None,
            },
            Form::Nested(_) => None,
        }
    }

    /// Where the byte numbered `from` is, and how much of its block is left from there.
    pub(super) fn block_at(&self, from: usize) -> (usize, usize) {
        match &self.form {
            Form::Pieces(pieces) => {
                let Piece { start, len, before } =
                    pieces[pieces.partition_point(|piece| piece.before <= from) - 1];
                (start + from - before, len + before - from)
            }
            &Form::Strided { start, block, ref dims } => (
                Odometer::at(start, dims, from / block).offset + from % block,
                block - from % block,
            ),
            Form::Nested(nested) => nested.block_at(from),
        }
    }

    /// Visits the bytes numbered `from..from + len`, which must be among those selected, in order.
    #[inline]
    pub(crate) fn walk(&self, from: usize, mut len: usize, mut visit: impl FnMut(StridedBlocks)) {
        assert!(from <= self.len && len <= self.len - from);
        if len == 0 {
            return;
        }
        if let Some(run) = self.as_run().filter(|_| len == self.len) {
            return visit(run);
        }
        match &self.form {
            Form::Pieces(pieces) => {
                let mut index = pieces.partition_point(|piece| piece.before <= from) - 1;
                let mut skip = from - pieces[index].before;
                while len > 0 {
                    let take = len.min(pieces[index].len - skip);
                    visit(StridedBlocks::single(pieces[index].start + skip, take));
                    index += 1;
                    skip = 0;
                    len -= take;
                }
            }
            &Form::Strided { start, block, ref dims } => {
                let mut odometer = Odometer::at(start, dims, from / block);
                let mut skip = from % block;
                while len > 0 {
                    let Dim { count, stride } = dims[0];
                    let run = if skip > 0 || len < block {
                        StridedBlocks::single(odometer.offset + skip, len.min(block - skip))
                    } else {
                        let row = count - odometer.index[0];
                        let count = if row * block <= len { row } else { len / block };
                        StridedBlocks { start: odometer.offset, block_len: block, count, stride }
                    };
                    visit(run);
                    skip = 0;
                    len -= run.len();
                    odometer.advance(dims, run.count);
                }
            }
            Form::Nested(nested) => nested.walk(from, len, &mut visit),
        }
    }
}

/// The position of one block in a strided layout.
struct Odometer {
    index: [usize; Layout::MAX_DIMENSIONS],
    offset: usize,
}

impl Odometer {
    #[inline]
    fn at(start: usize, dims: &[Dim], mut block: usize) -> Self {
        let mut odometer = Self { index: [0; _], offset: start };
        for (index, dim) in odometer.index.iter_mut().zip(dims) {
            if block == 0 {
                break;
            }
            *index = block % dim.count;
            block /= dim.count;
            odometer.offset += *index * dim.stride;
        }
        odometer
    }

    /// Moves on by `steps`, which do not pass the end of the first dimension.
    #[inline]
    fn advance(&mut self, dims: &[Dim], mut steps: usize) {
        for (index, dim) in self.index.iter_mut().zip(dims) {
            if *index + steps < dim.count {
                *index += steps;
                self.offset += steps * dim.stride;
                return;
            }
            self.offset -= *index * dim.stride;
            *index = 0;
            steps = 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn walked(layout: &Layout, from: usize, len: usize) -> Vec<usize> {
        let mut bytes = vec![];
        layout.0.walk(from, len, |run| {
            for start in (0..run.count).map(|n| run.start + n * run.stride) {
                bytes.extend(start..start + run.block_len);
            }
        });
        bytes
    }

    fn agrees(layout: &Layout, model: &[usize], (from, len): (usize, usize)) {
        assert_eq!(layout.len(), model.len());
        assert_eq!(layout.0.extent, model.iter().max().map_or(0, |last| last + 1));
        let from = from % (model.len() + 1);
        let len = len % (model.len() - from + 1);
        assert_eq!(walked(layout, from, len), model[from..from + len]);
        let distinct = model.iter().collect::<std::collections::HashSet<_>>().len();
        assert!(!layout.0.is_disjoint() || distinct == model.len());
    }

    proptest! {
        #[test]
        fn a_strided_walk_equals_nested_loops(
            start in 0..5usize, block in 0..4usize, cut: (usize, usize),
            dims in prop::collection::vec((0..4usize, 0..13usize), 0..5),
        ) {
            let mut model: Vec<usize> = (2 * start..2 * (start + block)).collect();
            for &(count, stride) in &dims {
                model = (0..count).flat_map(|n| model.iter().map(move |at| at + 2 * n * stride)).collect();
            }
            agrees(&Layout::strided::<u16>(start, block, &dims).unwrap(), &model, cut);
        }

        #[test]
        fn a_nested_walk_equals_shifted_copies(
            pieces in prop::collection::vec((0..9usize, 0..3usize), 0..3), cut: (usize, usize),
            levels in prop::collection::vec((0..4usize, -9..9isize, 0..5usize, any::<bool>()), 1..4),
        ) {
            let mut model: Vec<usize> = pieces.iter().flat_map(|&(at, len)| at..at + len).collect();
            let mut layout = Layout::pieces::<u8>(pieces.iter().map(|&(at, len)| at..at + len)).unwrap();
            for (count, stride, start, joins) in levels {
                let start = start + (-stride).max(0) as usize * count.saturating_sub(1);
                let origins = Vec::from_iter((0..count).map(|n| start.wrapping_add_signed(n as isize * stride)));
                model = origins.iter().flat_map(|origin| model.iter().map(move |at| origin + at)).collect();
                layout = match joins {
                    true => Layout::joined::<u8>(origins.iter().map(|&origin| (origin, layout.clone()))).unwrap(),
                    false => layout.repeated::<u8>(start, count, stride).unwrap(),
                };
            }
            agrees(&layout, &model, cut);
            let distinct = model.iter().collect::<std::collections::HashSet<_>>().len();
            assert_eq!(layout.0.is_disjoint(), distinct == model.len());
            for (from, &at) in model.iter().enumerate() {
                let (start, len) = layout.0.block_at(from);
                assert_eq!(model[from..from + len], Vec::from_iter(at..start + len));
                assert_eq!(start, at);
            }
        }

        #[test]
        fn a_walk_over_pieces_equals_their_concatenation(
            pieces in prop::collection::vec((0..30usize, 0..5usize), 0..8), cut: (usize, usize),
        ) {
            let model: Vec<usize> = pieces.iter().flat_map(|&(at, len)| 2 * at..2 * (at + len)).collect();
            let layout = Layout::pieces::<u16>(pieces.iter().map(|&(at, len)| at..at + len));
            agrees(&layout.unwrap(), &model, cut);
        }
    }

    #[test]
    fn sizes_that_overflow_are_refused() {
        assert!(Layout::strided::<u64>(0, 1, &[(usize::MAX, 2)]).is_err());
        assert!(Layout::strided::<u8>(usize::MAX, 1, &[]).is_err());
        assert!(Layout::pieces::<u8>([0..usize::MAX, 0..2]).is_err());
        assert!(Layout::strided::<u8>(0, 1, &[(1, 1); 17]).is_err());
    }
}
