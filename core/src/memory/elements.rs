//! The buffers of collectives, which count in elements.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::{Buf, Bytes, Held, Lend, Lent, Sink, Span};
use crate::Group;

/// What a collective works on: `&mut [T]`, `&mut [T; N]`, `&mut Vec<T>` or `Vec<T>` of plain data
/// ([`Pod`]), or the bytes of a [`Buf`].
pub trait Elements: Sink {
    /// The type of its elements.
    type Item: Pod;
}

impl<T: Pod> Elements for &mut [T] {
    type Item = T;
}

impl<T: Pod, const N: usize> Elements for &mut [T; N] {
    type Item = T;
}

impl<T: Pod> Elements for &mut Vec<T> {
    type Item = T;
}

impl<T: Pod> Elements for Vec<T> {
    type Item = T;
}

impl Elements for Buf {
    type Item = u8;
}

/// A collective's buffer, and the slice that it [reads](crate::Op::from). It returns the bare buffer.
#[derive(Debug)]
pub struct WithSource<'a, B> {
    pub(crate) buffer: B,
    pub(crate) source: &'a [u8],
}

impl<'a, B: Lend> Lend for WithSource<'a, B> {
    type Returned = B::Returned;
    type Loan = (B::Loan, PhantomData<&'a [u8]>);

    #[inline(always)]
    fn contiguous_len(&self) -> Option<usize> {
        self.buffer.contiguous_len()
    }

    #[inline(always)]
    fn source(&self) -> Option<Bytes> {
        Some(Bytes::of(self.source))
    }

    #[inline(always)]
    fn lend(self) -> Lent<Self::Loan> {
        let Lent { span, held, loan } = self.buffer.lend();
        Lent { span, held, loan: (loan, PhantomData) }
    }

    #[inline(always)]
    unsafe fn reclaim((loan, _): Self::Loan, held: Option<Held>) -> B::Returned {
        // SAFETY: these are the inner buffer's parts.
        unsafe { B::reclaim(loan, held) }
    }
}

/// Where an operation that makes a group puts it. That returns the group, if this rank is in one.
#[derive(Clone, Copy, Debug)]
pub struct NewGroup(pub(crate) ());

impl Lend for NewGroup {
    type Returned = Option<Group>;
    type Loan = ();
    const IS_FRESH: bool = true;

    fn contiguous_len(&self) -> Option<usize> {
        Some(0)
    }

    fn lend(self) -> Lent<()> {
        Lent { span: Span::EMPTY, held: None, loan: () }
    }

    unsafe fn reclaim((): (), held: Option<Held>) -> Option<Group> {
        held?.buffer.take_group()
    }
}
