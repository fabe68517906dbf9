//! Sources and sinks that are not simply one slice.

use std::{
    cell::Cell,
    io::{IoSlice, IoSliceMut},
};

use bytemuck::Pod;

use super::{BorrowedSink, Held, Layout, Lend, Lent, Portable, Shape, Sink, Source, Span};
use crate::{Error, Result};

/// A buffer with a layout over it, from [`Layout::over`]. Its operation returns the bare buffer.
#[derive(Clone, Debug)]
pub struct Shaped<B> {
    pub(super) buffer: B,
    pub(super) layout: Layout,
}

impl<B> Shaped<B> {
    /// The buffer beneath the layout.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

impl<B: Source> Source for Shaped<B> {}
impl<B: Sink> Sink for Shaped<B> {}
impl<B: BorrowedSink> BorrowedSink for Shaped<B> {}

impl<B: Portable> Portable for Shaped<B> {
    #[inline(always)]
    fn unpark(held: &Option<Held>) -> B::Loan {
        B::unpark(held)
    }
}

impl<B: Lend> Lend for Shaped<B> {
    type Back = B::Back;
    type Loan = B::Loan;

    const CHECK_ELEMENTS: fn(usize) -> Result<()> = B::CHECK_ELEMENTS;

    fn contiguous_len(&self) -> Option<usize> {
        None
    }

    fn byte_len(&self) -> usize {
        self.layout.len()
    }

    fn check(&self, written: bool) -> Result<()> {
        check_beneath(&self.layout, &self.buffer, written)
    }

    fn lend(self) -> Lent<B::Loan> {
        let Lent { span, held, loan } = self.buffer.lend();
        let span = select(&self.layout, span);
        let held = Held { layout: Some(self.layout), ..held.unwrap_or_default() };
        Lent { span, held: Some(held), loan }
    }

    fn park(loan: &B::Loan, held: &mut Option<Held>) {
        B::park(loan, held);
    }

    unsafe fn reclaim(loan: B::Loan, held: Option<Held>) -> B::Back {
        // SAFETY: these are the inner buffer's parts, with a layout added that it ignores.
        unsafe { B::reclaim(loan, held) }
    }
}

/// A buffer with a borrowed layout over it, from [`Layout::over_ref`].
#[derive(Clone, Debug)]
pub struct ShapedRef<'a, B> {
    pub(super) buffer: B,
    pub(super) layout: &'a Layout,
}

impl<B: Source> Source for ShapedRef<'_, B> {}
impl<B: Sink> Sink for ShapedRef<'_, B> {}
impl<B: BorrowedSink> BorrowedSink for ShapedRef<'_, B> {}

impl<B: Lend> Lend for ShapedRef<'_, B> {
    type Back = B::Back;
    type Loan = B::Loan;

    const CHECK_ELEMENTS: fn(usize) -> Result<()> = B::CHECK_ELEMENTS;

    fn contiguous_len(&self) -> Option<usize> {
        None
    }

    fn byte_len(&self) -> usize {
        self.layout.len()
    }

    #[inline(always)]
    fn check(&self, written: bool) -> Result<()> {
        check_beneath(self.layout, &self.buffer, written)
    }

    #[inline(always)]
    fn lend(self) -> Lent<B::Loan> {
        let Lent { span, held, loan } = self.buffer.lend();
        // An operation that owns its buffer may go on after the borrow has ended.
        let held = held.map(|held| Held { layout: Some(self.layout.clone()), ..held });
        Lent { span: select(self.layout, span), held, loan }
    }

    unsafe fn reclaim(loan: B::Loan, held: Option<Held>) -> B::Back {
        // SAFETY: these are the inner buffer's parts, with any layout added that it ignores.
        unsafe { B::reclaim(loan, held) }
    }
}

#[inline(always)]
fn check_beneath(layout: &Layout, buffer: &impl Lend, written: bool) -> Result<()> {
    let len = buffer.contiguous_len();
    let len = len.ok_or_else(|| Error::invalid("a layout needs one contiguous buffer"))?;
    buffer.check(written)?;
    layout.byte_layout().check(len, written)
}

/// The bytes that a layout selects from a span which has passed [`check_beneath`].
#[inline(always)]
fn select(layout: &Layout, span: Span) -> Span {
    let shape = Shape::Layout(layout.byte_layout(), span.block());
    Span { ptr: span.ptr, len: layout.len(), shape }
}

/// A slice that several operations, and the program, can use at once: the edge columns, ghost
/// columns and interior of one grid, say.
///
/// The endpoint touches it only inside its own calls, so this is safe even where the parts overlap,
/// though what is then sent or kept is unspecified.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// # let peer = ep.me();
/// let mut row = [0.0f64, 1.0, 2.0, 0.0];
/// let (edge, ghost) = (Layout::contiguous::<f64>(2..3)?, Layout::contiguous::<f64>(0..1)?);
/// let cells = Cells::new(&mut row);
/// ep.scope(|s| {
///     s.post(Op::recv(Match::tag(1), ghost.over(cells)))?;
///     s.post(Op::send(peer, 1, edge.over(cells)))?;
///     cells[1].set(9.0);
///     Ok(())
/// })?;
/// assert_eq!(row, [2.0, 9.0, 2.0, 0.0]);
/// # Ok::<(), matchwire::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Cells<'a, T>(&'a [Cell<T>]);

impl<'a, T: Pod> Cells<'a, T> {
    /// Shares `slice` for as long as it is borrowed.
    pub fn new(slice: &'a mut [T]) -> Self {
        Self(Cell::from_mut(slice).as_slice_of_cells())
    }
}

impl<T> std::ops::Deref for Cells<'_, T> {
    type Target = [Cell<T>];

    fn deref(&self) -> &[Cell<T>] {
        self.0
    }
}

impl<T: Pod> Source for Cells<'_, T> {}
impl<T: Pod> Sink for Cells<'_, T> {}
impl<T: Pod> BorrowedSink for Cells<'_, T> {}

impl<T> std::fmt::Debug for Cells<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Cells({} elements)", self.len())
    }
}

impl<T: Pod> Lend for Cells<'_, T> {
    type Back = Self;
    type Loan = Self;

    fn contiguous_len(&self) -> Option<usize> {
        Some(size_of_val(self.0))
    }

    fn lend(self) -> Lent<Self> {
        let ptr = self.0.as_ptr().cast_mut().cast();
        let span = Span { ptr, len: size_of_val(self.0), shape: Shape::Aliased };
        Lent { span, held: None, loan: self }
    }

    unsafe fn reclaim(loan: Self, _: Option<Held>) -> Self {
        loan
    }
}

/// Several separate slices, sent as one message.
#[doc(alias = "iovec", alias = "gather")]
#[derive(Clone, Copy, Debug)]
pub struct Slices<'a>(&'a [IoSlice<'a>]);

impl<'a> Slices<'a> {
    /// Sends `slices` in order.
    pub fn new(slices: &'a [IoSlice<'a>]) -> Self {
        Self(slices)
    }

    /// The total length, unless it overflows, as it can if one slice is named many times.
    fn len(&self) -> Option<usize> {
        self.0.iter().try_fold(0usize, |sum, slice| sum.checked_add(slice.len()))
    }
}

impl Source for Slices<'_> {}

impl Lend for Slices<'_> {
    type Back = Self;
    type Loan = Self;

    fn contiguous_len(&self) -> Option<usize> {
        None
    }

    fn byte_len(&self) -> usize {
        self.len().unwrap_or(0)
    }

    fn check(&self, _written: bool) -> Result<()> {
        if self.len().is_none_or(|len| isize::try_from(len).is_err()) {
            return Err(Error::invalid("the slices' total length overflows"));
        }
        Ok(())
    }

    fn lend(self) -> Lent<Self> {
        let ptr = self.0.as_ptr().cast_mut().cast();
        let span = Span { ptr, len: self.byte_len(), shape: Shape::Slices(self.0.len()) };
        Lent { span, held: None, loan: self }
    }

    unsafe fn reclaim(loan: Self, _: Option<Held>) -> Self {
        loan
    }
}

/// Several separate slices, filled from one message. Its operation returns the slices.
#[doc(alias = "iovec", alias = "scatter")]
#[derive(Debug)]
pub struct SlicesMut<'a, 'b>(&'a mut [IoSliceMut<'b>]);

impl<'a, 'b> SlicesMut<'a, 'b> {
    /// Fills `slices` in order.
    pub fn new(slices: &'a mut [IoSliceMut<'b>]) -> Self {
        Self(slices)
    }
}

impl Sink for SlicesMut<'_, '_> {}
impl BorrowedSink for SlicesMut<'_, '_> {}

impl<'a, 'b> Lend for SlicesMut<'a, 'b> {
    type Back = &'a mut [IoSliceMut<'b>];
    type Loan = *mut [IoSliceMut<'b>];

    fn contiguous_len(&self) -> Option<usize> {
        None
    }

    fn byte_len(&self) -> usize {
        self.0.iter().map(|slice| slice.len()).sum()
    }

    fn lend(self) -> Lent<Self::Loan> {
        let len = self.byte_len();
        let loan = std::ptr::from_mut(self.0);
        let span = Span { ptr: loan.cast(), len, shape: Shape::Slices(loan.len()) };
        Lent { span, held: None, loan }
    }

    unsafe fn reclaim(loan: Self::Loan, _: Option<Held>) -> Self::Back {
        // SAFETY: the borrow is still in force, and the endpoint has finished with it.
        unsafe { &mut *loan }
    }
}
