//! Layouts that are made of other layouts. They take memory for their description, however many blocks they have.

use std::sync::{Arc, OnceLock};

use super::{ByteLayout, Form, Layout, too_large};
use crate::{Error, Result, strided::StridedBlocks};

/// The most layouts that can be inside each other.
const MAX_DEPTH: usize = 64;

#[derive(Debug)]
pub(super) struct Nested {
    parts: Parts,
    depth: usize,
}

/// None of them is empty.
#[derive(Debug)]
enum Parts {
    Repeated { inner: Layout, start: usize, stride: isize },
    Joined(Vec<Member>),
}

#[derive(Debug)]
struct Member {
    layout: Layout,
    origin: usize,
    /// Bytes in the members before this one.
    before: usize,
}

impl Layout {
    /// `count` copies of it. The first is moved up by `start` elements, and each is `stride` further than the last. That
    /// may be negative, so long as no copy is moved down.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// # let peer = ep.me();
    /// // The two ends of each of three rows, from the last row back.
    /// let ends = Layout::pieces::<u8>([0..1, 3..4])?.repeated::<u8>(8, 3, -4)?;
    /// ep.send(peer, 1, ends.over(b"a..bc..de..f"))?;
    /// assert_eq!(ep.recv_vec::<u8>(Match::tag(1))?.0, b"efcdab");
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    #[doc(alias = "MPI_Type_create_hvector")]
    pub fn repeated<T>(&self, start: usize, count: usize, stride: isize) -> Result<Self> {
        if count == 0 || self.is_empty() {
            return Self::pieces::<u8>([]);
        }
        let inner = &*self.0;
        let start = start.checked_mul(size_of::<T>()).ok_or_else(too_large)?;
        let stride = stride.checked_mul(size_of::<T>() as isize).ok_or_else(too_large)?;
        let stride = if count == 1 { 0 } else { stride };
        let reach = stride.unsigned_abs().checked_mul(count - 1).ok_or_else(too_large)?;
        if stride < 0 && reach > start {
            return Err(Error::invalid("the layout's last copy would start before its buffer"));
        }
        if let Some(flat) =
            usize::try_from(stride).ok().and_then(|stride| inner.flatten(start, count, stride))
        {
            return Ok(Self(Arc::new(flat)));
        }
        let highest = if stride < 0 { Some(start) } else { start.checked_add(reach) };
        let is_spaced = count == 1 || stride.unsigned_abs() >= inner.extent;
        Ok(Self(Arc::new(ByteLayout {
            len: inner.len.checked_mul(count).ok_or_else(too_large)?,
            extent: highest
                .and_then(|origin| origin.checked_add(inner.extent))
                .ok_or_else(too_large)?,
            first: start + inner.first,
            distances: inner.distances | stride as usize,
            lengths: inner.lengths,
            disjoint: if is_spaced && inner.disjoint.get() == Some(&true) {
                true.into()
            } else {
                OnceLock::new()
            },
            form: Nested::around(
                inner.depth(),
                Parts::Repeated { inner: self.clone(), start, stride },
            )?,
        })))
    }

    /// Some layouts one after another, each moved up by a number of elements.
    ///
    /// ```
    /// # use matchwire::*;
    /// let column = Layout::strided::<f64>(0, 1, &[(3, 4)])?;
    /// let edges = Layout::joined::<f64>([(0, column.clone()), (3, column)])?;
    /// assert_eq!(edges.len(), 6 * 8);
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    #[doc(alias = "MPI_Type_create_struct")]
    pub fn joined<T>(parts: impl IntoIterator<Item = (usize, Layout)>) -> Result<Self> {
        let mut members = Vec::new();
        let mut len = 0usize;
        let mut extent = 0;
        for (origin, layout) in parts.into_iter().filter(|(_, layout)| !layout.is_empty()) {
            let origin = origin.checked_mul(size_of::<T>()).ok_or_else(too_large)?;
            extent = origin.checked_add(layout.0.extent).ok_or_else(too_large)?.max(extent);
            let before = len;
            len = len.checked_add(layout.len()).ok_or_else(too_large)?;
            members.push(Member { layout, origin, before });
        }
        let range_of = |it: &Member| {
            it.layout.as_range().map(|range| it.origin + range.start..it.origin + range.end)
        };
        if let Some(ranges) = members.iter().map(range_of).collect::<Option<Vec<_>>>() {
            return Self::pieces::<u8>(ranges);
        }
        let first_of = |member: &Member| member.origin + member.layout.0.first;
        let first = first_of(&members[0]);
        let distances_of =
            |member: &Member| member.layout.0.distances | first_of(member).wrapping_sub(first);
        let depth = members.iter().map(|member| member.layout.0.depth()).max().unwrap_or(0);
        Ok(Self(Arc::new(ByteLayout {
            len,
            extent,
            first,
            distances: members.iter().fold(0, |bits, member| bits | distances_of(member)),
            lengths: members.iter().fold(0, |bits, member| bits | member.layout.0.lengths),
            disjoint: OnceLock::new(),
            form: Nested::around(depth, Parts::Joined(members))?,
        })))
    }
}

impl ByteLayout {
    fn depth(&self) -> usize {
        if let Form::Nested(nested) = &self.form { nested.depth } else { 0 }
    }

    /// Its copies as one strided layout, which is the fastest to walk, if they are that and can be written to.
    fn flatten(&self, start: usize, count: usize, stride: usize) -> Option<Self> {
        let (block, mut dims) = match &self.form {
            Form::Strided { block, dims, .. } if dims.len() < Layout::MAX_DIMENSIONS => {
                (*block, dims.iter().map(|dim| (dim.count, dim.stride)).collect())
            }
            Form::Pieces(pieces) if pieces.len() == 1 => (self.len, Vec::new()),
            Form::Strided { .. } | Form::Pieces(_) | Form::Nested(_) => return None,
        };
        dims.push((count, stride));
        Self::strided(1, start.checked_add(self.first)?, block, &dims).filter(Self::is_disjoint)
    }

    /// It may take time in proportion to the blocks, once.
    pub(super) fn is_disjoint(&self) -> bool {
        *self.disjoint.get_or_init(|| {
            if self.len == 0 || self.len > self.extent {
                return self.len == 0;
            }
            let mut count = 0;
            self.walk(0, self.len, |run| count += run.count);
            let unit = 1 << (self.first | self.distances | self.lengths).trailing_zeros();
            // Whichever takes less memory: a bit for each unit of the extent, or two words for each block.
            if self.extent / unit / 128 <= count {
                self.marks_no_unit_twice(unit)
            } else {
                self.has_no_block_in_the_next()
            }
        })
    }

    fn for_each_block(&self, mut visit: impl FnMut(usize, usize)) {
        self.walk(0, self.len, |run| {
            (0..run.count).for_each(|block| visit(run.start + block * run.stride, run.block_len))
        });
    }

    fn marks_no_unit_twice(&self, unit: usize) -> bool {
        let mut marks = fixedbitset::FixedBitSet::with_capacity(self.extent.div_ceil(unit));
        self.for_each_block(|start, len| marks.insert_range(start / unit..(start + len) / unit));
        marks.count_ones(..) == self.len / unit
    }

    fn has_no_block_in_the_next(&self) -> bool {
        let mut blocks = Vec::new();
        self.for_each_block(|start, len| blocks.push((start, len)));
        blocks.sort_unstable();
        blocks.array_windows().all(|&[(start, len), (next, _)]| start + len <= next)
    }
}

impl Nested {
    fn around(inner_depth: usize, parts: Parts) -> Result<Form> {
        if inner_depth == MAX_DEPTH {
            return Err(Error::invalid(format_args!(
                "layouts can be nested {MAX_DEPTH} deep, which is the limit"
            )));
        }
        Ok(Form::Nested(Self { parts, depth: inner_depth + 1 }))
    }

    /// The part that has the byte numbered `from`, how far that is moved up, and the byte's number in it.
    fn part_at(&self, from: usize) -> (&ByteLayout, usize, usize) {
        match &self.parts {
            Parts::Repeated { inner, start, stride } => {
                let distance = ((from / inner.len()) as isize).wrapping_mul(*stride);
                (&inner.0, start.wrapping_add_signed(distance), from % inner.len())
            }
            Parts::Joined(members) => {
                let member = &members[members.partition_point(|member| member.before <= from) - 1];
                (&member.layout.0, member.origin, from - member.before)
            }
        }
    }

    pub(super) fn block_at(&self, from: usize) -> (usize, usize) {
        let (part, origin, from) = self.part_at(from);
        let (start, len) = part.block_at(from);
        (origin + start, len)
    }

    pub(super) fn walk(&self, mut from: usize, len: usize, visit: &mut dyn FnMut(StridedBlocks)) {
        let end = from + len;
        while from < end {
            let (part, origin, skip) = self.part_at(from);
            let take = (end - from).min(part.len - skip);
            part.walk(skip, take, |run| visit(StridedBlocks { start: origin + run.start, ..run }));
            from += take;
        }
    }
}
