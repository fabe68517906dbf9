//! Type maps, and the three ways in which every constructor combines them: repeating, joining and resizing.

use std::{ops::Range, rc::Rc};

use matchwire::Layout;

use super::predefined::{self, Basic, Element};
use crate::{
    abi::constants::*,
    error::{Error, Result},
};

#[derive(Clone)]
pub struct TypeMap {
    /// Its data in bytes.
    pub size: i64,
    pub lb: i64,
    pub ub: i64,
    /// The bounds of the data alone.
    pub true_lb: i64,
    pub true_ub: i64,
    /// Where the data is, counted from `true_lb`.
    pub layout: Layout,
    /// Whether the bytes of one element are adjacent and in order.
    pub is_dense: bool,
    /// Whether those of any number are.
    pub is_contiguous: bool,
    pub signature: Rc<Signature>,
    alignment: i64,
    /// Whether the program has set its upper bound, so that a structure which ends with it gets no padding.
    is_resized: bool,
    /// Whether `MPI_LB`, and `MPI_UB`, are in it. The bounds of a structure are then theirs alone.
    has_markers: [bool; 2],
}

/// The sequence of basic types.
pub struct Signature {
    pub size: i64,
    /// How many basic types there are. A pair counts as two.
    pub elements: i64,
    /// The predefined type that all of it is made of, if there is one.
    pub uniform: Option<&'static Basic>,
    /// Each with its number of repeats. A basic type has none.
    parts: Vec<(i64, Rc<Signature>)>,
}

impl Signature {
    fn of(parts: impl IntoIterator<Item = (i64, Rc<Self>)>) -> Result<Rc<Self>> {
        let mut merged = Vec::<(i64, Rc<Self>)>::new();
        let mut size = 0i64;
        let mut elements = 0;
        for (count, part) in parts.into_iter().filter(|(count, part)| *count > 0 && part.size > 0) {
            size = fits(count.checked_mul(part.size).and_then(|more| size.checked_add(more)))?;
            elements += count * part.elements;
            match merged.last_mut() {
                Some((repeats, last)) if Rc::ptr_eq(last, &part) => *repeats += count,
                _ => merged.push((count, part)),
            }
        }
        if let [(1, only)] = &merged[..] {
            return Ok(only.clone());
        }
        let first = merged.first().and_then(|(_, part)| part.uniform);
        let uniform = first.filter(|first| {
            merged
                .iter()
                .all(|(_, part)| part.uniform.is_some_and(|basic| basic.handle == first.handle))
        });
        Ok(Rc::new(Self { size, elements, uniform, parts: merged }))
    }

    /// How many basic types the first `bytes` of any number of repeats have, unless they end inside one.
    pub fn elements_in(&self, bytes: i64) -> Option<i64> {
        if self.size == 0 {
            return (bytes == 0).then_some(0);
        }
        let mut elements = bytes / self.size * self.elements;
        let mut left = bytes % self.size;
        for (count, part) in &self.parts {
            let taken = left.min(count * part.size);
            elements += part.elements_in(taken)?;
            left -= taken;
        }
        (left == 0).then_some(elements)
    }

    /// How many bytes the first `elements` basic types of any number of repeats have.
    pub fn bytes_of(&self, elements: i64) -> i64 {
        if self.elements == 0 {
            return 0;
        }
        let mut bytes = (elements / self.elements).saturating_mul(self.size);
        let mut left = elements % self.elements;
        for (count, part) in &self.parts {
            let taken = left.min(count * part.elements);
            bytes = bytes.saturating_add(part.bytes_of(taken));
            left -= taken;
        }
        bytes
    }

    /// Visits the runs of one basic type in some repeats of it, in order, until `visit` returns false.
    pub fn visit_runs(
        &self,
        repeats: usize,
        visit: &mut dyn FnMut(&'static Basic, usize) -> bool,
    ) -> bool {
        match self.uniform {
            Some(basic) if !matches!(basic.element, Element::Pair(..)) => {
                visit(basic, repeats * self.elements as usize)
            }
            _ if self.size == 0 => true,
            _ => (0..repeats).all(|_| {
                self.parts.iter().all(|(count, part)| part.visit_runs(*count as usize, visit))
            }),
        }
    }
}

fn fits<T>(value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::new(ERR_COUNT, "the datatype reaches beyond any address"))
}

/// The least range that has both, of which the first may be absent.
fn widen(range: &mut Option<(i64, i64)>, (low, high): (i64, i64)) {
    *range = Some(range.map_or((low, high), |(first, end)| (first.min(low), end.max(high))));
}

/// Layouts can be nested only so deep. One that is at the limit is replaced by the list of its blocks.
fn nest(inner: &Layout, around: impl Fn(&Layout) -> matchwire::Result<Layout>) -> Result<Layout> {
    Ok(around(inner).or_else(|_| around(&flattened(inner)?))?)
}

fn flattened(layout: &Layout) -> matchwire::Result<Layout> {
    let mut blocks = Vec::new();
    layout.for_each_block(0..layout.len(), |block| blocks.push(block));
    Layout::pieces::<u8>(blocks)
}

impl TypeMap {
    fn empty() -> Result<Self> {
        Ok(Self {
            size: 0,
            lb: 0,
            ub: 0,
            true_lb: 0,
            true_ub: 0,
            layout: Layout::pieces::<u8>([])?,
            is_dense: true,
            is_contiguous: true,
            signature: Signature::of([])?,
            alignment: 1,
            is_resized: false,
            has_markers: [false; 2],
        })
    }

    pub fn of(basic: &'static Basic) -> Result<Self> {
        let size = basic.size() as i64;
        match basic.element {
            Element::Bound => {
                Ok(Self { has_markers: [basic.handle == LB, basic.handle == UB], ..Self::empty()? })
            }
            Element::Pair(value, index) => {
                let value = Self::of(predefined::get(value))?;
                let index = Self::of(predefined::get(index))?;
                let map =
                    Self::join([(0, 1, &value), (value.size.max(index.alignment), 1, &index)])?
                        .padded()?;
                let parts = vec![(1, value.signature), (1, index.signature)];
                Ok(Self {
                    signature: Rc::new(Signature {
                        size,
                        elements: 2,
                        uniform: Some(basic),
                        parts,
                    }),
                    ..map
                })
            }
            _ => Ok(Self {
                size,
                ub: size,
                true_ub: size,
                layout: Layout::contiguous::<u8>(0..basic.size())?,
                signature: Rc::new(Signature {
                    size,
                    elements: 1,
                    uniform: Some(basic),
                    parts: Vec::new(),
                }),
                alignment: basic.alignment() as i64,
                ..Self::empty()?
            }),
        }
    }

    #[inline(always)]
    pub fn extent(&self) -> i64 {
        self.ub - self.lb
    }

    /// Whether it has neither data nor bounds, and so adds nothing to a type that it is in.
    fn is_void(&self) -> bool {
        self.size == 0 && !self.is_resized && self.has_markers == [false; 2]
    }

    fn finished(mut self) -> Result<Self> {
        fits(self.ub.checked_sub(self.lb).and(self.true_ub.checked_sub(self.true_lb)))?;
        self.is_contiguous = self.is_dense && self.extent() == self.size;
        Ok(self)
    }

    /// How far two bounds reach when they are repeated.
    fn spread((low, high): (i64, i64), count: i64, stride: i64) -> Result<(i64, i64)> {
        let last = fits((count - 1).max(0).checked_mul(stride))?;
        fits(low.checked_add(last.min(0)).zip(high.checked_add(last.max(0))))
    }

    /// The bounds of the data in some copies of it.
    pub fn reach(&self, count: i64, stride: i64) -> Result<(i64, i64)> {
        if count == 0 || self.size == 0 {
            Ok((0, 0))
        } else {
            Self::spread((self.true_lb, self.true_ub), count, stride)
        }
    }

    pub fn repeated_layout(&self, count: i64, stride: i64) -> Result<Layout> {
        let start = if count == 0 || self.size == 0 {
            0
        } else {
            self.true_lb - self.reach(count, stride)?.0
        };
        nest(&self.layout, |layout| {
            layout.repeated::<u8>(start as usize, count as usize, stride as isize)
        })
    }

    /// `count` copies, each `stride` bytes after the last.
    pub fn repeat(&self, count: i64, stride: i64) -> Result<Self> {
        if count == 0 || self.is_void() {
            return Self::empty();
        }
        if count == 1 {
            return Ok(self.clone());
        }
        let signature = Signature::of([(count, self.signature.clone())])?;
        let (lb, ub) = Self::spread((self.lb, self.ub), count, stride)?;
        let (true_lb, true_ub) = self.reach(count, stride)?;
        let layout = self.repeated_layout(count, stride)?;
        let is_dense = self.size == 0 || self.is_dense && stride == self.size;
        Self {
            size: signature.size,
            lb,
            ub,
            true_lb,
            true_ub,
            layout,
            is_dense,
            signature,
            ..*self
        }
        .finished()
    }

    pub fn contiguous(&self, count: i64) -> Result<Self> {
        self.repeat(count, self.extent())
    }

    /// Blocks, each given as its displacement in bytes, its number of elements, and their type.
    pub fn join<'a>(
        blocks: impl IntoIterator<Item = (i64, i64, &'a Self), IntoIter: Clone>,
    ) -> Result<Self> {
        let blocks = blocks.into_iter().filter(|(_, count, map)| *count > 0 && !map.is_void());
        let mut joined = Self::empty()?;
        let mut bounds = None;
        let mut marked = [None; 2];
        let mut data = None;
        let mut is_each_dense = true;
        for (at, count, map) in blocks.clone() {
            let moved =
                |(low, high): (i64, i64)| fits(low.checked_add(at).zip(high.checked_add(at)));
            let own = moved(Self::spread((map.lb, map.ub), count, map.extent())?)?;
            if bounds.is_none_or(|(_, high)| own.1 >= high) {
                joined.is_resized = map.is_resized;
            }
            widen(&mut bounds, own);
            for side in (0..2).filter(|&side| map.has_markers[side]) {
                widen(&mut marked[side], own);
            }
            joined.alignment = joined.alignment.max(map.alignment);
            if map.size > 0 {
                let own = moved(map.reach(count, map.extent())?)?;
                is_each_dense &= map.is_contiguous || map.is_dense && count == 1;
                joined.is_dense &= is_each_dense && data.is_none_or(|(_, end)| end == own.0);
                widen(&mut data, own);
            }
        }
        let [lower, upper] = marked;
        joined.has_markers = marked.map(|range| range.is_some());
        joined.lb = lower.or(bounds).map_or(0, |(low, _)| low);
        joined.ub = upper.or(bounds).map_or(0, |(_, high)| high);
        (joined.true_lb, joined.true_ub) = data.unwrap_or_default();
        joined.signature =
            Signature::of(blocks.clone().map(|(_, count, map)| (count, map.signature.clone())))?;
        joined.size = joined.signature.size;
        joined = joined.finished()?;

        let blocks = blocks.filter(|(_, _, map)| map.size > 0);
        let place = |at: i64, count, map: &Self| -> Result<Range<usize>> {
            let (first, end) = map.reach(count, map.extent())?;
            Ok((at + first - joined.true_lb) as usize..(at + end - joined.true_lb) as usize)
        };
        joined.layout = if is_each_dense {
            Layout::pieces::<u8>(
                blocks.map(|(at, count, map)| place(at, count, map)).collect::<Result<Vec<_>>>()?,
            )?
        } else {
            let parts = blocks.map(|(at, count, map)| {
                Ok((place(at, count, map)?.start, map.contiguous(count)?.layout))
            });
            let parts = parts.collect::<Result<Vec<_>>>()?;
            Layout::joined::<u8>(parts.iter().cloned()).or_else(|_| {
                let flat = parts.iter().map(|(start, layout)| Ok((*start, flattened(layout)?)));
                Layout::joined::<u8>(flat.collect::<matchwire::Result<Vec<_>>>()?)
            })?
        };
        Ok(joined)
    }

    /// With the padding that a C structure has at its end.
    pub fn padded(mut self) -> Result<Self> {
        if !self.is_resized && self.has_markers == [false; 2] {
            self.ub = fits(self.ub.checked_add((-self.extent()).rem_euclid(self.alignment)))?;
        }
        self.finished()
    }

    pub fn resized(&self, lb: i64, extent: i64) -> Result<Self> {
        Self {
            lb,
            ub: fits(lb.checked_add(extent))?,
            is_resized: true,
            has_markers: [false; 2],
            ..self.clone()
        }
        .finished()
    }
}
