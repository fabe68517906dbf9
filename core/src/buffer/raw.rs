//! Memory that the program vouches for.

use bytemuck::Pod;

use super::{
    BorrowedSink, Held, Lend, Lent, Owned, Portable, Sink, Source, Typed, held::Place, lend::plain,
};

/// Bytes that something other than Rust owns, such as a C caller. It is a source and a sink, in every way of running
/// an operation, and costs no allocation.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// # let peer = ep.me();
/// let mut word = 0u64;
/// // SAFETY: `word` is left alone until the receive has been collected.
/// let sink = unsafe { RawBuf::new((&raw mut word).cast(), 8) };
/// let id = ep.post(Op::recv(Match::tag(1), sink))?;
/// ep.send(peer, 1, &[7u64])?;
/// ep.wait(id)?.result()?;
/// assert_eq!(word, 7);
/// # Ok::<(), matchwire::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct RawBuf(Place);

impl RawBuf {
    /// The `len` bytes at `start`, which need not be initialised. If there are none, `start` may be null.
    ///
    /// # Safety
    ///
    /// From the start of each operation that is given it until that has ended, the bytes must be readable, and
    /// written by nothing else. If it is a sink they must also be writable, and read by nothing else. Under a
    /// [`Layout`](crate::Layout), that holds only for the bytes that it selects.
    ///
    /// An operation has ended when its outcome is returned or counted. One whose future or [`Prepared`](crate::Prepared)
    /// is dropped before that goes on until the endpoint has been dropped. The bytes must also outlive a `Prepared`.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self(Place { ptr: if len == 0 { std::ptr::dangling_mut() } else { start }, count: len })
    }

    /// Says what its elements are, for a collective or an accumulate.
    pub fn typed<T: Pod>(self) -> Typed<T, Self> {
        Typed::new(self)
    }
}

impl Source for RawBuf {}
impl Sink for RawBuf {}
impl BorrowedSink for RawBuf {}

impl Portable for RawBuf {
    #[inline]
    fn unpark(held: &Option<Held>) -> Self {
        match held {
            Some(Held { buffer: Owned::Raw(place), .. }) => Self(*place),
            _ => Self(Place { ptr: std::ptr::dangling_mut(), count: 0 }),
        }
    }
}

impl Lend for RawBuf {
    type Back = Self;
    type Loan = Self;

    #[inline(always)]
    fn contiguous_len(&self) -> Option<usize> {
        Some(self.0.count)
    }

    #[inline(always)]
    fn lend(self) -> Lent<Self> {
        Lent { span: plain(self.0.ptr, self.0.count), held: None, loan: self }
    }

    #[inline(always)]
    fn park(loan: &Self, held: &mut Option<Held>) {
        held.get_or_insert_default().buffer = Owned::Raw(loan.0);
    }

    #[inline(always)]
    unsafe fn reclaim(loan: Self, held: Option<Held>) -> Self {
        Held::discard(held);
        loan
    }
}
