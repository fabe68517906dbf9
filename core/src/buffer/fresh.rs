//! A sink that has no memory until the length of its message is known.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::{
    Held, Lend, Lent, Portable, Shape, Sink, Span,
    held::{AnyVec, Element},
};

/// Asks for a `Vec<T>` of the message's own length, allocated when it matches. A message that is not
/// of whole elements is consumed, and fails with [`Misaligned`](crate::ErrorKind::Misaligned). The vector
/// then has its bytes, and zeros for the rest of the last element.
#[derive(Clone, Copy, Debug)]
pub struct Fresh<T = u8> {
    limit: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Fresh<T> {
    /// Takes a message of any length.
    pub fn new() -> Self {
        Self::up_to_bytes(usize::MAX)
    }

    /// Truncates a message that is longer than `bytes`, to as many whole elements as fit.
    pub fn up_to_bytes(bytes: usize) -> Self {
        Self { limit: bytes, element: PhantomData }
    }
}

impl<T: Pod> Default for Fresh<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Pod> Sink for Fresh<T> {}

impl<T: Pod> Portable for Fresh<T> {
    #[inline(always)]
    fn unpark(_: &Option<Held>) {}
}

impl<T: Pod> Lend for Fresh<T> {
    type Back = Vec<T>;
    type Loan = ();
    const IS_FRESH: bool = true;

    fn contiguous_len(&self) -> Option<usize> {
        None
    }

    fn lend(self) -> Lent<()> {
        let sink = FreshSink { element: Element::of::<T>(), limit: self.limit };
        Lent { span: sink.span(), held: None, loan: () }
    }

    unsafe fn reclaim((): (), held: Option<Held>) -> Vec<T> {
        // SAFETY: what is held, if anything, is the vector that was made for the message.
        unsafe { Vec::reclaim((), held) }
    }
}

/// A [`Fresh`] whose type has been erased.
#[derive(Clone, Copy)]
pub(crate) struct FreshSink {
    element: &'static Element,
    limit: usize,
}

impl Span {
    /// What is to be allocated, if this is a sink that has no memory yet.
    #[inline(always)]
    pub(crate) fn fresh(&self) -> Option<FreshSink> {
        let Shape::Fresh(element) = self.shape else { return None };
        Some(FreshSink { element, limit: self.len })
    }
}

impl FreshSink {
    pub(crate) fn element_size(self) -> usize {
        self.element.size
    }

    pub(crate) fn element_name(self) -> &'static str {
        (self.element.name)()
    }

    /// The most bytes that it takes.
    pub(crate) fn limit(self) -> usize {
        self.limit
    }

    /// The span that it had before anything was allocated.
    #[inline]
    pub(crate) fn span(self) -> Span {
        Span { len: self.limit, shape: Shape::Fresh(self.element), ..Span::EMPTY }
    }

    /// The whole of the shortest zeroed vector that holds `bytes`, unless memory is short.
    pub(crate) fn allocate(self, bytes: usize) -> Option<(Span, Held)> {
        AnyVec::zeroed(self.element, bytes).map(Span::owning)
    }
}
