//! Buffers that count in elements, as collectives and accumulates need.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::{
    BorrowedSink, Buf, Buffer, Cells, Held, Lend, Lent, Owned, OwnerMut, Portable, RawBuf, Shaped,
    ShapedRef, Sink, Source, Span,
    buf::unsuitable,
    held::{Pair, Place},
    lend::plain,
};
use crate::{Error, Result};

/// A buffer whose elements have a known type: a slice, array, `Vec` or [`Cells`], registered memory
/// that has been [`Typed`], or a [`Layout`](crate::Layout) over one of those.
#[diagnostic::on_unimplemented(
    message = "the elements of `{Self}` have no known type",
    note = "for registered memory, use `as_slice::<T>()`, `as_mut_slice::<T>()` or `typed::<T>()`"
)]
pub trait Elements: Buffer {
    /// That type.
    type Item: Pod;
}

/// What a collective works on: a mutable reference to a slice, an array or a `Vec` of plain data ([`Pod`]); a `Vec`,
/// a boxed slice or an array of it; `bytes::BytesMut`; or a [`Typed`] [`Buf`], [`OwnerMut`] or [`RawBuf`].
pub trait Values: Elements + Sink {}

macro_rules! elements {
    ($([$($generics:tt)*] $buffer:ty,)*) => {$(
        impl<T: Pod, $($generics)*> Elements for $buffer {
            type Item = T;
        }
    )*};
}

elements! {
    [] &[T],
    [] &mut [T],
    [const N: usize] &[T; N],
    [const N: usize] &mut [T; N],
    [] &Vec<T>,
    [] &mut Vec<T>,
    [] Vec<T>,
    [] Cells<'_, T>,
    [B: Lend] Typed<T, B>,
}

impl<B: Elements> Elements for Shaped<B> {
    type Item = B::Item;
}

impl<B: Elements> Elements for ShapedRef<'_, B> {
    type Item = B::Item;
}

impl<T: Pod> Values for &mut [T] {}
impl<T: Pod, const N: usize> Values for &mut [T; N] {}
impl<T: Pod> Values for &mut Vec<T> {}
impl<T: Pod> Values for Vec<T> {}
impl<T: Pod> Values for Typed<T, Buf> {}
impl<T: Pod> Values for Typed<T, RawBuf> {}
impl<T: Pod, O: 'static> Values for Typed<T, OwnerMut<O>> {}

/// Registered memory that holds elements of `T`, from [`Buf::typed`] or the like. Its operation is
/// refused unless they are whole, and returns the bare buffer.
#[derive(Clone, Copy, Debug)]
pub struct Typed<T, B>(B, PhantomData<fn() -> T>);

impl<T, B> Typed<T, B> {
    pub(super) fn new(buffer: B) -> Self {
        Self(buffer, PhantomData)
    }

    /// The buffer itself.
    pub fn into_inner(self) -> B {
        self.0
    }
}

impl<T: Pod, B: Source> Source for Typed<T, B> {}
impl<T: Pod, B: Sink> Sink for Typed<T, B> {}
impl<T: Pod, B: BorrowedSink> BorrowedSink for Typed<T, B> {}

impl<T: Pod, B: Portable> Portable for Typed<T, B> {
    #[inline(always)]
    fn unpark(held: &Option<Held>) -> B::Loan {
        B::unpark(held)
    }
}

impl<T: Pod, B: Lend> Lend for Typed<T, B> {
    type Back = B::Back;
    type Loan = B::Loan;

    const IS_REACHABLE: bool = B::IS_REACHABLE;
    const CHECK_ELEMENTS: fn(usize) -> Result<()> = |len| {
        if len.is_multiple_of(size_of::<T>()) { Ok(()) } else { Err(unsuitable::<T>(len)) }
    };

    fn contiguous_len(&self) -> Option<usize> {
        self.0.contiguous_len()
    }

    fn check(&self, written: bool) -> Result<()> {
        self.0.check(written)?;
        Self::CHECK_ELEMENTS(self.byte_len())
    }

    fn lend(self) -> Lent<B::Loan> {
        self.0.lend()
    }

    fn park(loan: &B::Loan, held: &mut Option<Held>) {
        B::park(loan, held);
    }

    unsafe fn reclaim(loan: B::Loan, held: Option<Held>) -> B::Back {
        // SAFETY: these are the inner buffer's parts.
        unsafe { B::reclaim(loan, held) }
    }
}

/// A collective's buffer, and the slice that it [reads](crate::Op::source). It returns the bare buffer.
#[derive(Debug)]
pub struct WithSource<'a, B> {
    pub(crate) buffer: B,
    pub(crate) source: &'a [u8],
}

impl<'a, B: Lend> Lend for WithSource<'a, B> {
    type Back = B::Back;
    type Loan = (B::Loan, &'a [u8]);

    #[inline(always)]
    fn contiguous_len(&self) -> Option<usize> {
        self.buffer.contiguous_len()
    }

    #[inline(always)]
    fn check(&self, written: bool) -> Result<()> {
        self.buffer.check(written)
    }

    #[inline(always)]
    fn source_len(&self) -> Option<usize> {
        Some(self.source.len())
    }

    #[inline(always)]
    fn lent_source((_, source): &Self::Loan, _: &Option<Held>) -> Option<Span> {
        Some(plain(source.as_ptr(), source.len()))
    }

    #[inline(always)]
    fn lend(self) -> Lent<Self::Loan> {
        let Lent { span, held, loan } = self.buffer.lend();
        Lent { span, held, loan: (loan, self.source) }
    }

    #[inline(always)]
    unsafe fn reclaim((loan, _): Self::Loan, held: Option<Held>) -> B::Back {
        // SAFETY: these are the inner buffer's parts.
        unsafe { B::reclaim(loan, held) }
    }
}

fn pair_in(held: &Option<Held>) -> &Pair {
    match held {
        Some(Held { buffer: Owned::Pair(pair), .. }) => pair,
        _ => unreachable!("a collective's buffers are never withheld"),
    }
}

impl<B: Portable, S: Portable> Portable for (B, S) {
    fn unpark(held: &Option<Held>) -> Self::Loan {
        let pair = pair_in(held);
        (B::unpark(&pair.buffer), S::unpark(&pair.source))
    }

    fn take_from(held: &mut Held) -> Option<Self> {
        let Owned::Pair(pair) = &mut held.buffer else { return None };
        let buffer = B::take_from(pair.buffer.as_mut()?)?;
        let Some(source) = pair.source.as_mut().and_then(S::take_from) else {
            pair.buffer = buffer.lend().held;
            return None;
        };
        held.buffer = Owned::Nothing;
        Some((buffer, source))
    }
}

/// A collective's buffer, and the buffer that it [reads](crate::Op::source_buffer).
impl<B: Lend, S: Lend> Lend for (B, S) {
    type Back = (B::Back, S::Back);
    type Loan = (B::Loan, S::Loan);

    const CHECK_ELEMENTS: fn(usize) -> Result<()> = B::CHECK_ELEMENTS;

    fn contiguous_len(&self) -> Option<usize> {
        self.0.contiguous_len()
    }

    fn check(&self, written: bool) -> Result<()> {
        if self.source_len().is_none() {
            return Err(Error::invalid(
                "a collective's source must be contiguous; give it a `source_layout`",
            ));
        }
        self.0.check(written).and(self.1.check(false))
    }

    fn source_len(&self) -> Option<usize> {
        self.1.contiguous_len()
    }

    fn lent_source(_: &Self::Loan, held: &Option<Held>) -> Option<Span> {
        let Place { ptr, count } = pair_in(held).source_bytes;
        Some(plain(ptr, count))
    }

    fn lend(self) -> Lent<Self::Loan> {
        let buffer = self.0.lend();
        let source = self.1.lend();
        let source_bytes = Place { ptr: source.span.ptr, count: source.span.len };
        let pair = Pair { buffer: buffer.held, source: source.held, source_bytes };
        Lent {
            span: buffer.span,
            held: Some(Owned::Pair(pair.into()).into()),
            loan: (buffer.loan, source.loan),
        }
    }

    fn park(loan: &Self::Loan, held: &mut Option<Held>) {
        if let Some(Held { buffer: Owned::Pair(pair), .. }) = held {
            B::park(&loan.0, &mut pair.buffer);
            S::park(&loan.1, &mut pair.source);
        }
    }

    unsafe fn reclaim(loan: Self::Loan, held: Option<Held>) -> Self::Back {
        let Some(Held { buffer: Owned::Pair(pair), .. }) = held else {
            unreachable!("a collective's buffers are never withheld")
        };
        // SAFETY: these are each buffer's parts.
        unsafe { (B::reclaim(loan.0, pair.buffer), S::reclaim(loan.1, pair.source)) }
    }
}
