//! Any owner of bytes as a buffer.

use std::{
    fmt,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use bytemuck::Pod;

use super::{
    Boxed, Held, KeptPin, Lend, Lent, Owned, Portable, Sink, Source, Typed, held::Place,
    lend::plain,
};

/// Boxes an owner, and returns its bytes. They stay valid until the box is dropped or opened, since it is borrowed
/// for that long.
pub(crate) fn hand_over<O: Send + 'static>(
    owner: O,
    bytes_of: fn(&mut O) -> *mut [u8],
) -> (Boxed, *mut [u8]) {
    let (boxed, owner) = Boxed::new(Box::new(owner));
    // SAFETY: it has just been boxed, and nothing else refers to it.
    (boxed, bytes_of(unsafe { &mut *owner }))
}

pub(crate) fn readable<O: AsRef<[u8]>>(owner: &mut O) -> *mut [u8] {
    std::ptr::from_ref((*owner).as_ref()).cast_mut()
}

pub(crate) fn writable<O: AsMut<[u8]>>(owner: &mut O) -> *mut [u8] {
    std::ptr::from_mut((*owner).as_mut())
}

/// Its parameters keep one kind from being taken for another.
struct Inner<O, const IS_WRITABLE: bool> {
    /// It is dropped before the owner.
    pin: Arc<KeptPin>,
    bytes: Place,
    /// Absent if it has been withheld.
    owner: Option<Boxed>,
    kind: PhantomData<fn(O) -> O>,
}

impl<O: 'static, const IS_WRITABLE: bool> Inner<O, IS_WRITABLE> {
    fn new(owner: Option<Boxed>, bytes: *mut [u8]) -> Box<Self> {
        let bytes = Place { ptr: bytes.cast(), count: bytes.len() };
        Box::new(Self { pin: Arc::default(), bytes, owner, kind: PhantomData })
    }

    fn into_owner(self) -> Option<O> {
        self.pin.release();
        self.owner?.downcast().ok().map(|owner| *owner)
    }
}

/// Makes a source of anything that owns bytes, such as the mapping of a file. A network registers them once, for all
/// the operations that it is used in.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// # let peer = ep.me();
/// let page = Owner::new(std::borrow::Cow::from(&b"hello"[..]));
/// let (outcome, page) = ep.run(Op::send(peer, 1, page));
/// assert_eq!((outcome?.len(), &page.into_inner()[..]), (5, &b"hello"[..]));
/// # Ok::<(), matchwire::Error>(())
/// ```
pub struct Owner<O>(Box<Inner<O, false>>);

/// Like [`Owner`], for bytes that can be written. It is a sink as well as a source.
pub struct OwnerMut<O>(Box<Inner<O, true>>);

impl<O: AsRef<[u8]> + Send + 'static> Owner<O> {
    /// Asks `owner` for its bytes, once.
    pub fn new(owner: O) -> Self {
        let (owner, bytes) = hand_over(owner, readable);
        Self(Inner::new(Some(owner), bytes))
    }

    /// Ends any registration, and gives the owner back.
    pub fn into_inner(self) -> O {
        self.0.into_owner().expect("a source is never withheld")
    }
}

impl<O: AsMut<[u8]> + Send + 'static> OwnerMut<O> {
    /// Asks `owner` for its bytes, once.
    pub fn new(owner: O) -> Self {
        let (owner, bytes) = hand_over(owner, writable);
        Self(Inner::new(Some(owner), bytes))
    }

    /// Ends any registration, and gives the owner back, unless an operation's error has said that it is withheld.
    pub fn into_inner(self) -> Option<O> {
        self.0.into_owner()
    }
}

impl<O> DerefMut for OwnerMut<O> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the owner is borrowed exclusively for as long as it is kept.
        unsafe { std::slice::from_raw_parts_mut(self.0.bytes.ptr, self.0.bytes.count) }
    }
}

impl<O: 'static> Sink for OwnerMut<O> {}

macro_rules! owners {
    ($($wrapper:ident)*) => {$(
        impl<O> $wrapper<O> {
            /// Says what its elements are, for a collective or an accumulate.
            pub fn typed<T: Pod>(self) -> Typed<T, Self> {
                Typed::new(self)
            }
        }

        impl<O> Deref for $wrapper<O> {
            type Target = [u8];

            fn deref(&self) -> &[u8] {
                // SAFETY: the owner is borrowed for as long as it is kept.
                unsafe { std::slice::from_raw_parts(self.0.bytes.ptr, self.0.bytes.count) }
            }
        }

        impl<O> fmt::Debug for $wrapper<O> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({} bytes)", stringify!($wrapper), self.len())
            }
        }

        impl<O: 'static> Source for $wrapper<O> {}

        impl<O: 'static> Portable for $wrapper<O> {
            fn unpark(_: &Option<Held>) {}

            fn take_from(held: &mut Held) -> Option<Self> {
                held.buffer.take_other().map(Self)
            }
        }

        impl<O: 'static> Lend for $wrapper<O> {
            type Back = Self;
            type Loan = ();

            fn contiguous_len(&self) -> Option<usize> {
                Some(self.0.bytes.count)
            }

            fn lend(self) -> Lent<()> {
                let span = plain(self.0.bytes.ptr, self.0.bytes.count);
                let pin = Some(self.0.pin.clone());
                let held = Held { pin, buffer: Owned::Other(Boxed::new(self.0).0), layout: None };
                Lent { span, held: Some(held), loan: () }
            }

            unsafe fn reclaim((): (), held: Option<Held>) -> Self {
                let kept = held.and_then(|mut held| Self::take_from(&mut held));
                kept.unwrap_or_else(|| Self(Inner::new(None, &mut [])))
            }
        }
    )*};
}

owners!(Owner OwnerMut);
