//! Registered buffers.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    ptr::NonNull,
    slice,
    sync::Arc,
};

use bytemuck::Pod;
use matchwire_transport::{Block, Bytes};

use super::{Shape, Typed};
use crate::{Error, ErrorKind, Result};

/// Registered memory with one owner, from [`Endpoint::alloc`](crate::Endpoint::alloc). A large
/// message sent from it is copied once, straight into the receive's buffer.
///
/// It dereferences to `[u8]`. An operation sees that it is registered when given `buf`, `&buf` or
/// `&mut buf`; a slice of it counts as ordinary memory.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// # let peer = ep.me();
/// let (mut source, mut sink) = (ep.alloc(1 << 20)?, ep.alloc(1 << 20)?);
/// source.as_mut_slice::<f64>()?.fill(0.5);
/// ep.send_recv(Op::send(peer, 1, &source), Op::recv(Match::tag(1), &mut sink))?;
/// assert_eq!(sink.as_slice::<f64>()?[1000], 0.5);
/// # Ok::<(), matchwire::Error>(())
/// ```
#[doc(alias = "registered memory", alias = "pinned")]
pub struct Buf {
    pub(super) ptr: NonNull<u8>,
    pub(super) len: usize,
    block: Option<Arc<Block>>,
}

// SAFETY: a `Buf` is the only owner of its bytes, as a `Box<[u8]>` is.
unsafe impl Send for Buf {}
// SAFETY: as above.
unsafe impl Sync for Buf {}

impl Buf {
    pub(crate) fn new(block: Block, len: usize) -> Self {
        let ptr = NonNull::new(block.ptr()).expect("a mapping is not at address zero");
        Self { ptr, len, block: Some(Arc::new(block)) }
    }

    /// The bytes as values of `T`. Fails if the length or the alignment does not suit `T`.
    pub fn as_slice<T: Pod>(&self) -> Result<&[T]> {
        bytemuck::try_cast_slice(self).map_err(|_| unsuitable::<T>(self.len))
    }

    /// The bytes as values of `T`. Fails if the length or the alignment does not suit `T`.
    pub fn as_mut_slice<T: Pod>(&mut self) -> Result<&mut [T]> {
        let len = self.len;
        bytemuck::try_cast_slice_mut(self).map_err(|_| unsuitable::<T>(len))
    }

    /// Says what its elements are, for a collective or an accumulate that is to own it.
    pub fn typed<T: Pod>(self) -> Typed<T, Self> {
        Typed::new(self)
    }

    /// Keeps the first `at` bytes and returns the rest, with no copy and no new registration.
    pub fn split_off(&mut self, at: usize) -> Result<Buf> {
        let Some(len) = self.len.checked_sub(at) else {
            let len = self.len;
            let text = format_args!("cannot split {len} bytes at byte {at}");
            return Err(Error::new(ErrorKind::OutOfRange, text));
        };
        self.len = at;
        // SAFETY: `at` is within the buffer or at its end.
        Ok(Buf { ptr: unsafe { self.ptr.add(at) }, len, block: self.block.clone() })
    }

    /// The first `len` bytes that start at a multiple of `alignment`, which it must have.
    pub(crate) fn aligned(mut self, len: usize, alignment: usize) -> Result<Buf> {
        let mut aligned = self.split_off(self.ptr.addr().get().wrapping_neg() % alignment)?;
        drop(aligned.split_off(len)?);
        Ok(aligned)
    }

    /// Undoes [`split_off`](Self::split_off). Returns `tail` if it is not what follows this buffer.
    pub fn rejoin(&mut self, mut tail: Buf) -> Result<(), Buf> {
        let follows = self.ptr.as_ptr().wrapping_add(self.len) == tail.ptr.as_ptr();
        if !follows || self.block_ptr() != tail.block_ptr() {
            return Err(tail);
        }
        self.len += std::mem::take(&mut tail.len);
        Ok(())
    }

    /// Makes it read-only and shareable, so that many sends can use it at once.
    #[must_use]
    pub fn freeze(self) -> SharedBuf {
        SharedBuf(Arc::new(self))
    }

    #[inline]
    pub(crate) fn bytes(&self) -> Bytes {
        Bytes { ptr: self.ptr.as_ptr(), len: self.len }
    }

    #[inline]
    pub(crate) fn shape(&self) -> Shape {
        Shape::Registered(self.block_ptr())
    }

    #[inline]
    pub(super) fn block_ptr(&self) -> *const Block {
        self.block.as_ref().map_or(std::ptr::null(), Arc::as_ptr)
    }
}

pub(super) fn unsuitable<T>(len: usize) -> Error {
    let name = std::any::type_name::<T>();
    let size = size_of::<T>();
    let align = align_of::<T>();
    Error::new(
        ErrorKind::Misaligned,
        format_args!(
            "cannot view {len} bytes as {name}, which needs a multiple of {size} bytes aligned to {align}"
        ),
    )
}

/// An empty buffer.
impl Default for Buf {
    fn default() -> Self {
        Self { ptr: NonNull::<u128>::dangling().cast(), len: 0, block: None }
    }
}

impl Drop for Buf {
    #[inline]
    fn drop(&mut self) {
        if let Some(block) = &self.block
            && Arc::strong_count(block) > 1
        {
            // SAFETY: the other owners of the block are the other parts of a split.
            unsafe { block.drop_part(self.bytes()) };
        }
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block keeps the bytes mapped, and no other `Buf` covers them.
        unsafe { slice::from_raw_parts(self.ptr.as_ptr(), self.len) }
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.ptr.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for Buf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buf {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buf({} bytes)", self.len)
    }
}

/// A read-only [`Buf`] that is cheap to clone.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// let news = ep.alloc(64)?.freeze();
/// for rank in 0..world.size() {
///     ep.post(Op::send(world.peer(rank), 1, news.clone()))?;
/// }
/// assert_eq!(ep.recv_vec::<u8>(Match::tag(1))?.0.len(), 64);
/// # Ok::<(), matchwire::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SharedBuf(Arc<Buf>);

impl SharedBuf {
    /// Says what its elements are, for an accumulate that is to own it.
    pub fn typed<T: Pod>(self) -> Typed<T, Self> {
        Typed::new(self)
    }

    /// Makes it writable again. Returns it unchanged while a clone exists.
    pub fn thaw(self) -> Result<Buf, Self> {
        Arc::try_unwrap(self.0).map_err(Self)
    }
}

impl Deref for SharedBuf {
    type Target = Buf;

    #[inline]
    fn deref(&self) -> &Buf {
        &self.0
    }
}

impl AsRef<[u8]> for SharedBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
