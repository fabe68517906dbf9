//! Bytes that another process may change at any moment, and so are only ever copied.

use std::{
    ffi::c_void,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
};

/// A run of bytes, with no claim to exclusive or unchanging access.
#[derive(Clone, Copy, Debug)]
pub struct Bytes {
    /// The first byte.
    pub ptr: *mut u8,
    /// How many there are.
    pub len: usize,
}

/// A value at any address. A volatile access moves it in one piece, and would move an array byte by byte.
#[repr(C, packed)]
struct Unaligned<T>(T);

impl Bytes {
    /// The bytes of a slice, for reading.
    #[inline]
    pub fn of(slice: &[u8]) -> Self {
        Self { ptr: slice.as_ptr().cast_mut(), len: slice.len() }
    }

    /// The `len` bytes from `start`, if all of them are inside.
    #[inline]
    pub fn range(self, start: u64, len: usize) -> Option<Self> {
        let start = usize::try_from(start).ok()?;
        (start.checked_add(len)? <= self.len)
            .then(|| Self { ptr: self.ptr.wrapping_add(start), len })
    }

    /// The first `N` little-endian words, and the bytes that follow them.
    ///
    /// # Safety
    ///
    /// The bytes must be readable.
    #[inline]
    pub unsafe fn words<const N: usize>(self) -> Option<([u64; N], Self)> {
        let rest = self.range(8 * N as u64, self.len.checked_sub(8 * N)?)?;
        // SAFETY: the words are inside. The reads are volatile so that a value cannot be fetched
        // again after it has been checked.
        let word =
            |index| unsafe { self.ptr.cast::<Unaligned<u64>>().add(index).read_volatile() }.0;
        Some((std::array::from_fn(|index| u64::from_le(word(index))), rest))
    }

    /// Writes little-endian words at `to`, and returns the place after them.
    ///
    /// # Safety
    ///
    /// `to` must have room for them.
    #[inline]
    pub unsafe fn put_words(to: *mut u8, words: &[u64]) -> *mut u8 {
        for (index, word) in words.iter().enumerate() {
            // SAFETY: the caller vouches for the room.
            unsafe { to.cast::<u64>().add(index).write_unaligned(word.to_le()) };
        }
        to.wrapping_add(size_of_val(words))
    }
}

/// `memmove`, without the call for the commonest small size.
///
/// A peer or a device may write either side meanwhile. The compiler sees only volatile accesses or a
/// call to unknown code, so it assumes nothing of the bytes, and a race costs only their values. That
/// rests on the compiler and the processor: Rust's memory model does not count either as atomic.
///
/// # Safety
///
/// `from` must be readable and `to` writable for `len` bytes.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each access is within the `len` bytes that the caller vouches for.
    unsafe {
        if len == 8 {
            copy_word::<u64>(from, to);
        } else if len != 0 {
            copy_opaquely(from, to, len);
        }
    }
}

/// The C library's `memmove`, through a pointer that hides from the compiler what is called.
#[inline(always)]
unsafe fn copy_opaquely(from: *const u8, to: *mut u8, len: usize) {
    unsafe extern "C" {
        fn memmove(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void;
    }
    static MEMMOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
        memmove;
    if cfg!(miri) {
        // SAFETY: the caller vouches for the bytes. Miri has no `memmove`, and no peer to race with.
        return unsafe { from.copy_to(to, len) };
    }
    // SAFETY: the caller vouches for the bytes.
    unsafe { (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), len) };
}

/// [`copy`] from bytes that other threads of the program may write meanwhile. Rust itself touches
/// those only by atomics.
///
/// # Safety
///
/// `shared` must be readable and writable, and `to` writable, for that many bytes.
#[inline]
pub unsafe fn read_shared(shared: Bytes, to: *mut u8) {
    let Bytes { ptr, len } = shared;
    // SAFETY: the caller vouches for the bytes, and the atomics are aligned.
    unsafe {
        match len {
            4 if ptr.addr().is_multiple_of(4) => {
                to.cast::<u32>().write_unaligned(AtomicU32::from_ptr(ptr.cast()).load(Relaxed))
            }
            8 if ptr.addr().is_multiple_of(8) => {
                to.cast::<u64>().write_unaligned(AtomicU64::from_ptr(ptr.cast()).load(Relaxed))
            }
            0 => {}
            _ => copy_opaquely(ptr, to, len),
        }
    }
}

/// [`read_shared`] in the other direction.
///
/// # Safety
///
/// `from` must be readable, and `shared` readable and writable, for that many bytes.
#[inline]
pub unsafe fn write_shared(from: *const u8, shared: Bytes) {
    let Bytes { ptr, len } = shared;
    // SAFETY: the caller vouches for the bytes, and the atomics are aligned.
    unsafe {
        match len {
            4 if ptr.addr().is_multiple_of(4) => {
                AtomicU32::from_ptr(ptr.cast()).store(from.cast::<u32>().read_unaligned(), Relaxed)
            }
            8 if ptr.addr().is_multiple_of(8) => {
                AtomicU64::from_ptr(ptr.cast()).store(from.cast::<u64>().read_unaligned(), Relaxed)
            }
            0 => {}
            _ => copy_opaquely(from, ptr, len),
        }
    }
}

/// [`copy`] for a few bytes, with no call.
///
/// # Safety
///
/// As for [`copy`].
#[inline(always)]
pub unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each access is within the `len` bytes that the caller vouches for.
    unsafe {
        match len {
            8 => copy_word::<u64>(from, to),
            4 => copy_word::<u32>(from, to),
            _ => {
                for offset in 0..len {
                    copy_word::<u8>(from.add(offset), to.add(offset));
                }
            }
        }
    }
}

/// [`copy`] for the size of `T`, in one piece.
///
/// # Safety
///
/// As for [`copy`], and any bits must be a valid `T`.
#[inline(always)]
pub unsafe fn copy_word<T: Copy>(from: *const u8, to: *mut u8) {
    // The compiler passes an unaligned volatile value through the stack, which delays a small message or put.
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    if size_of::<T>() == 8 {
        // SAFETY: the caller vouches for the bytes.
        return unsafe {
            std::arch::asm!(
                "mov {word}, [{from}]",
                "mov [{to}], {word}",
                from = in(reg) from,
                to = in(reg) to,
                word = out(reg) _,
                options(nostack, preserves_flags),
            )
        };
    }
    // SAFETY: the caller vouches for that many bytes, and the type needs no alignment.
    unsafe { to.cast::<Unaligned<T>>().write_volatile(from.cast::<Unaligned<T>>().read_volatile()) }
}

/// A copy that does not bring `to` into the cache, which saves reading it from memory first.
///
/// # Safety
///
/// `from` must be readable and `to` writable for `len` bytes. If they overlap, `to` gets
/// unspecified values.
pub unsafe fn copy_past_cache(from: *const u8, to: *mut u8, len: usize) {
    let head = to.align_offset(64).min(len);
    let body = if cfg!(target_arch = "x86_64") { (len - head) & !63 } else { 0 };
    // SAFETY: the three parts add up to `len`, and the middle one is whole aligned lines of `to`.
    unsafe {
        copy(from, to, head);
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
            let from = from.add(head).cast::<__m128i>();
            let to = to.add(head).cast::<__m128i>();
            for line in (0..body / 16).step_by(4) {
                let parts = [0, 1, 2, 3].map(|part| _mm_loadu_si128(from.add(line + part)));
                for (part, value) in parts.into_iter().enumerate() {
                    _mm_stream_si128(to.add(line + part), value);
                }
            }
            _mm_sfence();
        }
        copy(from.add(head + body), to.add(head + body), len - head - body);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_past_the_cache_is_exact_at_every_alignment() {
        let source: Vec<u8> = (1..=255).collect();
        for (start, len) in (0..70).flat_map(|start| (0..255).map(move |len| (start, len))) {
            let mut sink = [0; 400];
            let mut model = [0; 400];
            model[start..start + len].copy_from_slice(&source[..len]);
            // SAFETY: both have room.
            unsafe { super::copy_past_cache(source.as_ptr(), sink[start..].as_mut_ptr(), len) };
            assert_eq!(sink, model);
        }
    }
}
