//! Data that the program packs and unpacks itself, a piece at a time.

use matchwire_transport::{Payload, Room};

use super::{Boxed, Cursor, Held, Lend, Lent, Owned, Portable, Shape, Sink, Source, Span};
use crate::unwind;

/// The most bytes that one callback is given.
const PIECE: usize = 4096;

/// Data that travels as bytes which it does not hold in that form. [`Packed`] makes a buffer of it.
///
/// The callbacks run while the endpoint makes progress, and a panic in one aborts the process. A piece may start and
/// end at any byte, and may be asked for again.
pub trait Packable {
    /// How many bytes it travels as, or has room for. It is asked once.
    fn packed_len(&self) -> usize;

    /// Fills `bytes` with those from `offset` on. After an `unpack`, it gives the same bytes back.
    fn pack(&self, offset: usize, bytes: &mut [u8]);

    /// Takes the bytes from `offset` on.
    fn unpack(&mut self, offset: usize, bytes: &[u8]);
}

/// A [`Packable`] as a source or a sink, which is never held whole as bytes. A mutable reference to it is one too.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// # let peer = ep.me();
/// use matchwire::buffer::{Packable, Packed};
///
/// struct Flags(Vec<bool>);
///
/// impl Packable for Flags {
///     fn packed_len(&self) -> usize {
///         self.0.len()
///     }
///
///     fn pack(&self, offset: usize, bytes: &mut [u8]) {
///         bytes.iter_mut().zip(&self.0[offset..]).for_each(|(byte, &flag)| *byte = flag.into());
///     }
///
///     fn unpack(&mut self, offset: usize, bytes: &[u8]) {
///         self.0[offset..].iter_mut().zip(bytes).for_each(|(flag, &byte)| *flag = byte != 0);
///     }
/// }
///
/// ep.send(peer, 1, Packed::new(Flags(vec![true, false])))?;
/// let mut sink = Packed::new(Flags(vec![false; 2]));
/// ep.recv(Match::tag(1), &mut sink)?;
/// assert_eq!(sink.into_inner().0, [true, false]);
/// # Ok::<(), matchwire::Error>(())
/// ```
#[doc(alias = "generic datatype", alias = "pack callbacks")]
#[derive(Debug)]
pub struct Packed<P> {
    len: usize,
    data: P,
}

impl<P: Packable> Packed<P> {
    /// Wraps `data`.
    pub fn new(data: P) -> Self {
        Self { len: data.packed_len().min(isize::MAX as usize), data }
    }

    /// Gives the data back.
    pub fn into_inner(self) -> P {
        self.data
    }

    /// # Safety
    ///
    /// `this` must stay valid, and otherwise unused, for as long as the span is used.
    unsafe fn span(this: *mut Self) -> Span {
        // SAFETY: the caller vouches for the pointer, and so for the lifetime that is erased.
        unsafe {
            let data: *mut (dyn Packable + '_) = &raw mut (*this).data;
            let data = std::mem::transmute::<*mut (dyn Packable + '_), *mut dyn Packable>(data);
            Span::new(std::ptr::dangling_mut(), (*this).len, Shape::Callbacks(data))
        }
    }
}

impl<P: Packable + Send + 'static> Source for Packed<P> {}
impl<P: Packable + Send + 'static> Sink for Packed<P> {}

impl<P: Packable + Send + 'static> Portable for Packed<P> {
    fn unpark(_: &Option<Held>) {}

    fn take_from(held: &mut Held) -> Option<Self> {
        held.buffer.take_other().map(|boxed| *boxed)
    }
}

impl<P: Packable + Send + 'static> Lend for Packed<P> {
    type Back = Self;
    type Loan = ();

    fn contiguous_len(&self) -> Option<usize> {
        None
    }

    fn byte_len(&self) -> usize {
        self.len
    }

    fn lend(self) -> Lent<()> {
        let (boxed, this) = Boxed::new(Box::new(self));
        // SAFETY: the operation holds the box.
        Lent { span: unsafe { Self::span(this) }, held: Some(Owned::Other(boxed).into()), loan: () }
    }

    unsafe fn reclaim((): (), held: Option<Held>) -> Self {
        held.and_then(|mut held| Self::take_from(&mut held))
            .expect("no peer has access to it, so it is never withheld")
    }
}

impl<P: Packable> Source for &mut Packed<P> {}
impl<P: Packable> Sink for &mut Packed<P> {}

impl<P: Packable> Lend for &mut Packed<P> {
    type Back = Self;
    type Loan = *mut Packed<P>;

    fn contiguous_len(&self) -> Option<usize> {
        None
    }

    fn byte_len(&self) -> usize {
        self.len
    }

    fn lend(self) -> Lent<Self::Loan> {
        let loan = std::ptr::from_mut(self);
        // SAFETY: the borrow lasts until the operation has ended.
        Lent { span: unsafe { Packed::span(loan) }, held: None, loan }
    }

    unsafe fn reclaim(loan: Self::Loan, _: Option<Held>) -> Self {
        // SAFETY: the borrow is still in force, and the endpoint has finished with it.
        unsafe { &mut *loan }
    }
}

/// A peer may write a frame at any time, so a callback gets a copy.
impl Span {
    /// Gives `take` the next `len` bytes of a span whose callbacks are `data`'s, a piece at a time.
    #[cold]
    pub(super) fn pack_pieces(
        &self,
        data: *mut dyn Packable,
        cursor: &mut Cursor,
        len: usize,
        take: &mut dyn FnMut(usize, Payload<'_>),
    ) {
        assert!(len <= self.len - cursor.done);
        let mut piece = [0; PIECE];
        for start in (0..len).step_by(PIECE) {
            let piece = &mut piece[..PIECE.min(len - start)];
            // SAFETY: the operation holds or borrows the data.
            unwind::or_abort(|| unsafe { &*data }.pack(cursor.done + start, piece));
            take(start, piece[..].into());
        }
        cursor.done += len;
    }

    #[cold]
    pub(super) fn unpack_pieces(
        &self,
        data: *mut dyn Packable,
        cursor: &mut Cursor,
        payload: Payload<'_>,
    ) {
        assert!(payload.len() <= self.len - cursor.done);
        let mut piece = [0; PIECE];
        for start in (0..payload.len()).step_by(PIECE) {
            let piece = &mut piece[..PIECE.min(payload.len() - start)];
            let part = payload.range(start as u64, piece.len()).expect("it is within the payload");
            Room::from(&mut *piece).copy_from(part);
            // SAFETY: the operation holds the data, or borrows it exclusively.
            unwind::or_abort(|| unsafe { &mut *data }.unpack(cursor.done + start, piece));
        }
        cursor.done += payload.len();
    }
}
