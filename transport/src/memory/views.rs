//! Borrowed bytes with safe methods. A peer may change them at any time, so neither view ever gives out
//! a slice: bytes are only copied in or out.

use std::marker::PhantomData;

use super::bytes::{Bytes, copy, copy_short};

/// Bytes that can be read for `'a`.
#[derive(Clone, Copy, Debug)]
pub struct Payload<'a> {
    bytes: Bytes,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Payload<'a> {
    /// No bytes.
    pub const EMPTY: Self =
        Self { bytes: Bytes { ptr: std::ptr::dangling_mut(), len: 0 }, borrow: PhantomData };

    /// # Safety
    ///
    /// The bytes must be readable for `'a`.
    #[inline(always)]
    pub unsafe fn from_raw(bytes: Bytes) -> Self {
        Self { bytes, borrow: PhantomData }
    }

    /// How many bytes it has.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.bytes.len
    }

    /// Whether it has none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.bytes.len == 0
    }

    /// Its raw form.
    #[inline(always)]
    pub fn bytes(&self) -> Bytes {
        self.bytes
    }

    /// The first `N` little-endian words, and the bytes that follow them.
    #[inline(always)]
    pub fn words<const N: usize>(self) -> Option<([u64; N], Payload<'a>)> {
        // SAFETY: a payload is readable.
        let (words, bytes) = unsafe { self.bytes.words() }?;
        Some((words, Self { bytes, ..self }))
    }

    /// The `len` bytes from `offset`, if all of them are inside.
    #[inline(always)]
    pub fn range(self, offset: u64, len: usize) -> Option<Payload<'a>> {
        Some(Self { bytes: self.bytes.range(offset, len)?, ..self })
    }
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    #[inline(always)]
    fn from(slice: &'a [u8]) -> Self {
        Self { bytes: Bytes::of(slice), borrow: PhantomData }
    }
}

/// Bytes that can be written for `'a`.
#[derive(Debug)]
pub struct Room<'a> {
    bytes: Bytes,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Room<'a> {
    /// # Safety
    ///
    /// The bytes must be writable, with any values, for `'a`.
    #[inline(always)]
    pub unsafe fn from_raw(bytes: Bytes) -> Self {
        Self { bytes, borrow: PhantomData }
    }

    /// How many bytes it has.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.bytes.len
    }

    /// Whether it has none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.bytes.len == 0
    }

    /// Its raw form.
    #[inline(always)]
    pub fn bytes(&self) -> Bytes {
        self.bytes
    }

    /// Borrows this room, for a call that consumes one.
    #[inline(always)]
    pub fn reborrow(&mut self) -> Room<'_> {
        Room { bytes: self.bytes, borrow: PhantomData }
    }

    /// Writes little-endian words at its start, and returns the rest. Panics if they do not fit.
    #[inline(always)]
    pub fn put_words(self, words: &[u64]) -> Room<'a> {
        assert!(size_of_val(words) <= self.len(), "the words do not fit their room");
        // SAFETY: the room is writable, and long enough.
        let ptr = unsafe { Bytes::put_words(self.bytes.ptr, words) };
        Self { bytes: Bytes { ptr, len: self.len() - size_of_val(words) }, ..self }
    }

    /// The `len` bytes from `offset`, if all of them are inside.
    #[inline(always)]
    pub fn range(self, offset: u64, len: usize) -> Option<Room<'a>> {
        Some(Self { bytes: self.bytes.range(offset, len)?, ..self })
    }

    /// Copies a payload to its start. Panics if that does not fit.
    #[inline(always)]
    pub fn copy_from(self, payload: Payload<'_>) {
        assert!(payload.len() <= self.len(), "the payload does not fit its room");
        // SAFETY: the payload is readable, and the room is writable and long enough.
        unsafe { copy(payload.bytes.ptr, self.bytes.ptr, payload.len()) }
    }

    /// [`copy_from`](Self::copy_from) for a few bytes, with no call.
    #[inline(always)]
    pub fn copy_short_from(self, payload: Payload<'_>) {
        assert!(payload.len() <= self.len(), "the payload does not fit its room");
        // SAFETY: the payload is readable, and the room is writable and long enough.
        unsafe { copy_short(payload.bytes.ptr, self.bytes.ptr, payload.len()) }
    }
}

impl<'a> From<&'a mut [u8]> for Room<'a> {
    #[inline(always)]
    fn from(slice: &'a mut [u8]) -> Self {
        Self { bytes: Bytes { ptr: slice.as_mut_ptr(), len: slice.len() }, borrow: PhantomData }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_and_bytes_come_out_as_they_went_in() {
        let mut frame = [0; 19];
        Room::from(&mut frame[..]).put_words(&[1, 2]).copy_from(b"abc"[..].into());
        let (words, rest) = Payload::from(&frame[..]).words().unwrap();
        let mut tail = [0; 2];
        Room::from(&mut tail[..]).copy_from(rest.range(1, 2).unwrap());
        assert_eq!((words, &tail), ([1, 2], b"bc"));
        assert!(rest.words::<1>().is_none() && rest.range(u64::MAX, 2).is_none());
    }

    #[test]
    #[should_panic = "does not fit"]
    fn a_payload_longer_than_its_room_is_not_copied() {
        Room::from(&mut [0; 2][..]).copy_from(b"abc"[..].into());
    }
}
