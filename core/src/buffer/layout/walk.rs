//! Goes through the blocks of a layout.

use super::{ByteLayout, Dim, Form, Layout, Piece};
use crate::strided::StridedBlocks;

impl ByteLayout {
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
    pub(in crate::buffer) fn block_at(&self, from: usize) -> (usize, usize) {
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
