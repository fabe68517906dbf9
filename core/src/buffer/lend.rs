//! What can be sent from and received into, and how each lends its memory to the endpoint.

use bytemuck::Pod;

use super::{
    Buf, Held, Owned, Shape, SharedBuf, Span,
    held::{AnyVec, Place},
};
use crate::Result;

/// Memory that an operation can use: a [`Source`], a [`Sink`] or both. Like the other traits of
/// buffers, it is sealed.
pub trait Buffer: Lend<Back = <Self as Buffer>::Returned> {
    /// What the caller gets back when the operation has ended. It is the buffer itself, but without
    /// any layout, source or type that was added to it; for [`Fresh`](crate::Fresh) it is the vector.
    type Returned;
}

impl<B: Lend> Buffer for B {
    type Returned = B::Back;
}

/// A sink whose contents the caller can still reach after a call that does not give it back: any but
/// an owned `Vec<T>` or [`Buf`], and [`Fresh`](crate::Fresh). Those go to [`run`](crate::Endpoint::run).
#[diagnostic::on_unimplemented(
    message = "this call would drop `{Self}`, and the data with it",
    note = "pass `&mut buffer`, or use `run`, which returns the buffer"
)]
pub trait BorrowedSink: Sink {}

impl<'a, T: ?Sized> BorrowedSink for &'a mut T where &'a mut T: Sink {}

/// A buffer that a posted operation or a future can keep: any source or sink that borrows nothing, or a `&'static`
/// slice, array or string.
#[diagnostic::on_unimplemented(
    message = "an operation that outlasts its call cannot keep `{Self}`",
    note = "give it a buffer to own, or post it in a `scope`"
)]
pub trait OwnedBuffer: Buffer + Portable + 'static {}

impl<B: Portable + 'static> OwnedBuffer for B {}

/// What can be sent: any [`Sink`] that is not a reference or [`Fresh`](crate::Fresh); `&[T]`, `&[T; N]`, `&Vec<T>`,
/// `Arc<[T]>` or `Arc<Vec<T>>` of plain data ([`Pod`]); `&str` or `String`; `bytes::Bytes`; `&`[`Buf`], [`SharedBuf`] or a
/// reference to that; an [`Owner`](crate::Owner) of anything else; [`Slices`](crate::Slices); or a
/// [`Layout`](crate::Layout) over one of the contiguous ones.
pub trait Source: Buffer {}

/// What can be received into, up to its present length, which does not change: `&mut [T]`, `&mut [T; N]`, `&mut Vec<T>`,
/// `Vec<T>`, `Box<[T]>` or `[T; N]` of plain data ([`Pod`]); `bytes::BytesMut`; [`Buf`] or `&mut Buf`; an
/// [`OwnerMut`](crate::OwnerMut) of anything else; [`RawBuf`](crate::RawBuf); [`Fresh`](crate::Fresh);
/// [`SlicesMut`](crate::SlicesMut); [`SegmentRange`](crate::SegmentRange); [`Cells`](crate::Cells);
/// [`Packed`](crate::Packed); or a [`Layout`](crate::Layout) over one of the contiguous ones.
pub trait Sink: Buffer {}

/// The sealed workings of [`OwnedBuffer`]: all that is needed to give it back stays with the endpoint.
pub trait Portable: Lend {
    /// The loan that [`Lend::park`] has left.
    fn unpark(held: &Option<Held>) -> Self::Loan;

    /// Takes it out of what an operation that has ended held, if that is one.
    fn take_from(_held: &mut Held) -> Option<Self> {
        None
    }

    /// # Safety
    ///
    /// `held` must come from one call of `lend` and then `park`, whose operation has ended.
    #[inline(always)]
    unsafe fn reclaim_parked(held: Option<Held>) -> Self::Back {
        // SAFETY: the caller vouches for the parts.
        unsafe { Self::reclaim(Self::unpark(&held), held) }
    }
}

/// A buffer taken apart for the length of an operation.
pub struct Lent<L> {
    pub(crate) span: Span,
    /// Stays with the endpoint, so that forgetting a handle cannot free it.
    pub(crate) held: Option<Held>,
    /// Stays with the caller. It has only raw pointers, since a reference would claim the memory.
    pub(crate) loan: L,
}

/// The sealed workings of [`Buffer`].
pub trait Lend: Sized {
    /// What the caller gets back when the operation has ended.
    type Back;
    /// What the caller keeps meanwhile, to rebuild a borrowed buffer from.
    type Loan;

    /// Whether it has no memory until its message arrives.
    const IS_FRESH: bool = false;

    /// Whether the program or a peer can reach its bytes while an operation owns it.
    const IS_REACHABLE: bool = false;

    /// Whether its bytes are somewhere else each time that it is lent.
    const MOVES: bool = false;

    /// Refuses a length in bytes that is not of whole elements, if a type has been given to bare memory.
    const CHECK_ELEMENTS: fn(usize) -> Result<()> = |_| Ok(());

    /// The length in bytes, if the memory is one contiguous run.
    fn contiguous_len(&self) -> Option<usize>;

    /// The bytes that it has, or has room for, once `check` has passed.
    #[inline(always)]
    fn byte_len(&self) -> usize {
        self.contiguous_len().unwrap_or(0)
    }

    /// The length of what a collective reads, if that is not the buffer itself.
    #[inline(always)]
    fn source_len(&self) -> Option<usize> {
        None
    }

    /// The bytes that a collective reads, if they are not the buffer itself, once the buffer has been lent.
    #[inline(always)]
    fn lent_source(_loan: &Self::Loan, _held: &Option<Held>) -> Option<Span> {
        None
    }

    /// Leaves a copy of the loan with the endpoint, for an operation whose caller keeps nothing. Only a [`Portable`]
    /// buffer is asked.
    #[inline(always)]
    fn park(_loan: &Self::Loan, _held: &mut Option<Held>) {}

    /// Refuses a buffer whose span would be invalid. It is called before the span is used.
    #[inline(always)]
    fn check(&self, _written: bool) -> Result<()> {
        Ok(())
    }

    /// Takes the buffer apart. Its span is valid until the other parts are reclaimed or dropped.
    fn lend(self) -> Lent<Self::Loan>;

    /// What is returned when no operation has taken place.
    fn give_back(self) -> Self::Back {
        let Lent { held, loan, .. } = self.lend();
        // SAFETY: the span is not used, and the other parts are as `lend` made them.
        unsafe { Self::reclaim(loan, held) }
    }

    /// # Safety
    ///
    /// The parts must come from one call of `lend`, whose operation has ended.
    unsafe fn reclaim(loan: Self::Loan, held: Option<Held>) -> Self::Back;
}

#[inline(always)]
pub(super) fn plain<T>(ptr: *const T, count: usize) -> Span {
    Span { ptr: ptr.cast_mut().cast(), len: count * size_of::<T>(), shape: Shape::Plain }
}

#[inline(always)]
fn registered(buf: &Buf) -> Span {
    Span { ptr: buf.ptr.as_ptr(), len: buf.len, shape: buf.shape() }
}

/// Implements `Lend` for a reference, given how to get its span from the raw pointer to it.
macro_rules! lend_reference {
    ($role:ident [$($generics:tt)*] & $($mut:ident)? ($target:ty), |$raw:ident| $span:expr $(, $park:item)?) => {
        impl<$($generics)*> $role for &$($mut)? $target {}

        impl<$($generics)*> Lend for &$($mut)? $target {
            type Back = Self;
            type Loan = *mut $target;

            #[inline(always)]
            fn contiguous_len(&self) -> Option<usize> {
                Some(size_of_val(&self[..]))
            }

            #[inline(always)]
            fn lend(self) -> Lent<Self::Loan> {
                let loan = lend_reference!(@raw self $($mut)?);
                // SAFETY: the pointer has just come from a reference of this kind.
                let $raw = unsafe { &$($mut)? *loan };
                Lent { span: $span, held: None, loan }
            }

            $($park)?

            #[inline(always)]
            unsafe fn reclaim(loan: Self::Loan, held: Option<Held>) -> Self {
                Held::discard(held);
                // SAFETY: the borrow is still in force, and the endpoint has finished with it.
                unsafe { &$($mut)? *loan }
            }
        }
    };
    (@raw $reference:ident) => { std::ptr::from_ref($reference).cast_mut() };
    (@raw $reference:ident mut) => { std::ptr::from_mut($reference) };
}

/// Implements `Lend` for a shared reference that an operation can keep if it is `'static`, given how to rebuild the
/// pointer.
macro_rules! lend_slice {
    ([$($generics:tt)*] $target:ty, |$ptr:ident, $count:pat_param| $pointer:expr) => {
        lend_reference!(
            Source [$($generics)*] &($target),
            |items| plain(items.as_ptr(), items.len()),
            #[inline]
            fn park(&loan: &Self::Loan, held: &mut Option<Held>) {
                // SAFETY: the pointer has just come from a reference.
                let place = Place { ptr: loan.cast(), count: unsafe { &*loan }.len() };
                held.get_or_insert_default().buffer = Owned::Static(place);
            }
        );

        impl<$($generics)*> Portable for &'static $target {
            fn unpark(held: &Option<Held>) -> *mut $target {
                let &Some(Held { buffer: Owned::Static(Place { ptr: $ptr, count: $count }), .. }) = held else {
                    unreachable!("a source is never withheld")
                };
                $pointer
            }
        }
    };
}

lend_slice!([T: Pod] [T], |ptr, count| std::ptr::slice_from_raw_parts_mut(ptr.cast(), count));
lend_slice!([T: Pod, const N: usize] [T; N], |ptr, _| ptr.cast());
lend_slice!([] str, |ptr, count| std::ptr::slice_from_raw_parts_mut(ptr, count) as *mut str);
lend_reference!(Source [T: Pod] &(Vec<T>), |items| plain(items.as_ptr(), items.len()));
lend_reference!(Source [] &(Buf), |buf| registered(buf));
lend_reference!(Source [] &(SharedBuf), |buf| registered(buf));
lend_reference!(Sink [T: Pod] &mut ([T]), |items| plain(items.as_mut_ptr(), items.len()));
lend_reference!(Sink [T: Pod, const N: usize] &mut ([T; N]), |items| plain(items.as_mut_ptr(), N));
lend_reference!(Sink [T: Pod] &mut (Vec<T>), |items| plain(items.as_mut_ptr(), items.len()));
lend_reference!(Sink [] &mut (Buf), |buf| {
    Span { ptr: buf.ptr.as_ptr(), len: buf.len, shape: Shape::Borrowed(buf) }
});

impl Portable for () {
    #[inline(always)]
    fn unpark(_: &Option<Held>) {}
}

/// The buffer of an operation that has none.
impl Lend for () {
    type Back = ();
    type Loan = ();

    #[inline(always)]
    fn contiguous_len(&self) -> Option<usize> {
        Some(0)
    }

    #[inline(always)]
    fn lend(self) -> Lent<()> {
        Lent { span: Span::EMPTY, held: None, loan: () }
    }

    #[inline(always)]
    unsafe fn reclaim((): (), held: Option<Held>) {
        Held::discard(held);
    }
}

impl<T: Pod> Source for Vec<T> {}
impl<T: Pod> Sink for Vec<T> {}

impl<T: Pod> Portable for Vec<T> {
    #[inline(always)]
    fn unpark(_: &Option<Held>) {}

    fn take_from(held: &mut Held) -> Option<Self> {
        held.buffer.take_vec()
    }
}

impl<T: Pod> Lend for Vec<T> {
    type Back = Self;
    type Loan = ();

    #[inline]
    fn contiguous_len(&self) -> Option<usize> {
        Some(size_of_val(&self[..]))
    }

    #[inline]
    fn lend(self) -> Lent<()> {
        let (span, held) = Span::owning(AnyVec::new(self));
        Lent { span, held: Some(held), loan: () }
    }

    #[inline]
    unsafe fn reclaim((): (), held: Option<Held>) -> Self {
        held.and_then(|mut held| held.buffer.take_vec()).unwrap_or_default()
    }
}

impl Source for Buf {}
impl Sink for Buf {}

impl Portable for Buf {
    #[inline(always)]
    fn unpark(_: &Option<Held>) {}

    fn take_from(held: &mut Held) -> Option<Self> {
        held.buffer.take_buf()
    }
}

impl Lend for Buf {
    type Back = Self;
    type Loan = ();

    #[inline]
    fn contiguous_len(&self) -> Option<usize> {
        Some(self.len)
    }

    #[inline]
    fn lend(self) -> Lent<()> {
        Lent { span: registered(&self), held: Some(Owned::Buf(self).into()), loan: () }
    }

    #[inline]
    unsafe fn reclaim((): (), held: Option<Held>) -> Self {
        held.and_then(|mut held| held.buffer.take_buf()).unwrap_or_default()
    }
}

impl Source for SharedBuf {}

impl Portable for SharedBuf {
    #[inline(always)]
    fn unpark(_: &Option<Held>) {}

    fn take_from(held: &mut Held) -> Option<Self> {
        held.buffer.take_shared()
    }
}

impl Lend for SharedBuf {
    type Back = Self;
    type Loan = ();

    #[inline]
    fn contiguous_len(&self) -> Option<usize> {
        Some(self.len)
    }

    #[inline]
    fn lend(self) -> Lent<()> {
        Lent { span: registered(&self), held: Some(Owned::Shared(self).into()), loan: () }
    }

    #[inline]
    unsafe fn reclaim((): (), held: Option<Held>) -> Self {
        let shared = held.and_then(|mut held| held.buffer.take_shared());
        shared.unwrap_or_else(|| Buf::default().freeze())
    }
}
