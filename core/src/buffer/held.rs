//! What the endpoint owns on behalf of an operation until that operation is collected.

use std::{
    any::{Any, TypeId},
    marker::PhantomData,
    mem::ManuallyDrop,
    sync::Arc,
};

use bytemuck::Pod;
use matchwire_transport::Bytes;

use super::{Boxed, Buf, KeptPin, Layout, SegmentRange, SharedBuf};

/// An operation's buffer, if it gave one away, and the layout over it.
#[derive(Debug, Default)]
pub struct Held {
    /// It is dropped first.
    pub(crate) pin: Option<Arc<KeptPin>>,
    pub(crate) buffer: Owned,
    pub(crate) layout: Option<Layout>,
}

impl From<Owned> for Held {
    #[inline]
    fn from(buffer: Owned) -> Self {
        Self { pin: None, buffer, layout: None }
    }
}

impl Held {
    /// Whether the program can still reach the memory, through a borrow, a pointer or another range of a segment.
    #[inline(always)]
    pub(crate) fn is_reachable(held: &Option<Self>) -> bool {
        held.as_ref().is_none_or(|held| {
            matches!(held.buffer, Owned::Nothing | Owned::Range(_) | Owned::Raw(_))
        })
    }

    /// Drops what is held, with no call in the common case that there is nothing.
    #[inline(always)]
    pub(super) fn discard(held: Option<Self>) {
        match held {
            Some(held) => drop(held),
            None => std::mem::forget(held),
        }
    }

    /// Whether the memory is in a segment.
    #[inline(always)]
    pub(crate) fn is_segment(held: &Option<Self>) -> bool {
        matches!(held, Some(Self { buffer: Owned::Range(_), .. }))
    }
}

/// A buffer that an operation owns.
#[derive(Debug, Default)]
pub(crate) enum Owned {
    #[default]
    Nothing,
    Vec(AnyVec),
    Buf(Buf),
    Shared(SharedBuf),
    Range(SegmentRange),
    /// Any other owner of bytes.
    Other(Boxed),
    /// The elements of a `&'static` slice.
    Static(Place),
    /// The bytes of a `RawBuf`.
    Raw(Place),
    /// A collective's buffer and its source.
    Pair(Box<Pair>),
    /// What an operation with no buffer has made for its caller, such as a group.
    Made(Box<dyn Any + Send + Sync>),
}

/// Where some elements are. It gives no access to them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub(crate) ptr: *mut u8,
    pub(crate) count: usize,
}

// SAFETY: it is only an address.
unsafe impl Send for Place {}
// SAFETY: as above.
unsafe impl Sync for Place {}

#[derive(Debug)]
pub(crate) struct Pair {
    pub(super) buffer: Option<Held>,
    pub(super) source: Option<Held>,
    pub(super) source_bytes: Place,
}

impl Owned {
    pub(crate) fn is_nothing(&self) -> bool {
        matches!(self, Self::Nothing)
    }

    /// What a completion gives back, which of a pair is only the parts that are owned.
    #[inline]
    pub(crate) fn returnable(self) -> Self {
        let Self::Pair(pair) = self else { return self };
        let is_copy = |held: &Option<Held>| {
            matches!(held, Some(Held { buffer: Self::Static(_) | Self::Raw(_), .. }))
        };
        match (is_copy(&pair.buffer), is_copy(&pair.source)) {
            (false, false) => Self::Pair(pair),
            (_, true) => pair.buffer.unwrap_or_default().buffer,
            (true, false) => pair.source.unwrap_or_default().buffer,
        }
    }

    /// Takes the vector out, if this is one with elements of `T`.
    #[inline]
    pub(crate) fn take_vec<T: Pod>(&mut self) -> Option<Vec<T>> {
        let &mut Self::Vec(AnyVec { ptr, len, capacity, element }) = self else { return None };
        if element.id != TypeId::of::<T>() {
            return None;
        }
        std::mem::forget(std::mem::take(self));
        // SAFETY: these are the parts of a `Vec<T>`, which nothing else will free.
        Some(unsafe { Vec::from_raw_parts(ptr.cast(), len, capacity) })
    }

    #[inline]
    pub(crate) fn take_buf(&mut self) -> Option<Buf> {
        match std::mem::take(self) {
            Self::Buf(buf) => Some(buf),
            other => self.put_back(other),
        }
    }

    #[inline]
    pub(crate) fn take_shared(&mut self) -> Option<SharedBuf> {
        match std::mem::take(self) {
            Self::Shared(buf) => Some(buf),
            other => self.put_back(other),
        }
    }

    pub(crate) fn take_range(&mut self) -> Option<SegmentRange> {
        match std::mem::take(self) {
            Self::Range(range) => Some(range),
            other => self.put_back(other),
        }
    }

    /// Takes out the owner of the bytes, if that is a `T`.
    pub(super) fn take_other<T: Any>(&mut self) -> Option<Box<T>> {
        match std::mem::take(self) {
            Self::Other(boxed) => {
                boxed.downcast().map_or_else(|boxed| self.put_back(Self::Other(boxed)), Some)
            }
            other => self.put_back(other),
        }
    }

    /// Takes out what the operation has made, if that is a `T`.
    pub(crate) fn take_made<T: Any>(&mut self) -> Option<T> {
        match std::mem::take(self) {
            Self::Made(made) if made.is::<T>() => made.downcast().ok().map(|made| *made),
            other => self.put_back(other),
        }
    }

    fn put_back<T>(&mut self, other: Self) -> Option<T> {
        *self = other;
        None
    }
}

/// What is needed to make and free vectors of a type that is no longer known.
#[derive(Debug)]
pub struct Element {
    id: TypeId,
    pub(super) name: fn() -> &'static str,
    pub(super) size: usize,
    free: unsafe fn(*mut u8, usize),
    zeroed: fn(usize) -> Option<AnyVec>,
}

struct ElementOf<T>(PhantomData<T>);

impl<T: Pod> ElementOf<T> {
    const ELEMENT: &'static Element = &Element {
        id: TypeId::of::<T>(),
        name: std::any::type_name::<T>,
        size: size_of::<T>(),
        // SAFETY: `AnyVec` passes the pointer and capacity of the `Vec<T>` that it was made from.
        free: |ptr, capacity| drop(unsafe { Vec::<T>::from_raw_parts(ptr.cast(), 0, capacity) }),
        zeroed: |count| bytemuck::allocation::try_zeroed_vec::<T>(count).ok().map(AnyVec::new),
    };
}

impl Element {
    pub(super) fn of<T: Pod>() -> &'static Self {
        ElementOf::<T>::ELEMENT
    }
}

/// A `Vec` of any plain data. Unlike a boxed trait object, it costs no allocation.
#[derive(Debug)]
pub(crate) struct AnyVec {
    ptr: *mut u8,
    len: usize,
    capacity: usize,
    element: &'static Element,
}

// SAFETY: it owns its elements, and a `Pod` type is nothing but bytes.
unsafe impl Send for AnyVec {}
// SAFETY: as above.
unsafe impl Sync for AnyVec {}

impl AnyVec {
    #[inline]
    pub(crate) fn new<T: Pod>(vec: Vec<T>) -> Self {
        let mut vec = ManuallyDrop::new(vec);
        Self {
            len: vec.len(),
            capacity: vec.capacity(),
            ptr: vec.as_mut_ptr().cast(),
            element: Element::of::<T>(),
        }
    }

    /// The shortest zeroed vector that holds `bytes`, unless memory is short.
    pub(crate) fn zeroed(element: &Element, bytes: usize) -> Option<Self> {
        (element.zeroed)(if element.size == 0 { 0 } else { bytes.div_ceil(element.size) })
    }

    #[inline]
    pub(crate) fn bytes(&self) -> Bytes {
        Bytes { ptr: self.ptr, len: self.len * self.element.size }
    }
}

impl Drop for AnyVec {
    fn drop(&mut self) {
        // SAFETY: these are the parts that `new` took from a vector of this element.
        unsafe { (self.element.free)(self.ptr, self.capacity) }
    }
}
