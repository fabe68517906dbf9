//! A second mapping of shared pages, which can be taken from under a transfer.
//!
//! A provider in software checks a key only when a transfer starts, and then copies to or from the
//! address for as long as the peer takes. So closing an MR stops nothing, but remapping its address does.

use std::{
    ffi::c_void,
    sync::atomic::{AtomicUsize, Ordering},
};

use matchwire_transport::Bytes;
use nix::libc;

/// The most aliases in a process: an eighth of the kernel's default limit on mappings.
const MOST: usize = 8192;

static COUNT: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Alias {
    start: *mut c_void,
    len: usize,
    /// The bytes that it was made for, at their new address.
    pub(super) bytes: Bytes,
}

impl Alias {
    /// Returns `None` if there are too many, or if the bytes are not in a shared mapping.
    pub(super) fn new(bytes: Bytes) -> Option<Self> {
        if COUNT.load(Ordering::Relaxed) >= MOST {
            return None;
        }
        let page = rustix::param::page_size();
        let offset = bytes.ptr.addr() % page;
        let first_page = bytes.ptr.wrapping_sub(offset).cast();
        let len = (offset + bytes.len).next_multiple_of(page);
        // SAFETY: with an old size of zero, mremap(2) leaves the old mapping as it is.
        let start = unsafe { libc::mremap(first_page, 0, len, libc::MREMAP_MAYMOVE) };
        if start == libc::MAP_FAILED {
            return None;
        }
        COUNT.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the mapping is this one's own. A core dump has its pages at their first address.
        unsafe { libc::madvise(start, len, libc::MADV_DONTDUMP) };
        let bytes = Bytes { ptr: start.cast::<u8>().wrapping_add(offset), len: bytes.len };
        Some(Self { start, len, bytes })
    }

    /// Puts blank pages at its address, where a late transfer does no harm. Returns false if it cannot.
    pub(super) fn blank(&mut self) -> bool {
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: it replaces only its own mapping, to which nothing holds a reference.
        unsafe { libc::mmap(self.start, self.len, access, flags, -1, 0) != libc::MAP_FAILED }
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        // SAFETY: the mapping is its own, and its owner has seen to it that no transfer uses it.
        unsafe { libc::munmap(self.start, self.len) };
        COUNT.fetch_sub(1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use matchwire_transport::SharedFile;

    use super::*;

    #[test]
    fn a_write_through_an_alias_lands_only_until_that_is_blanked() {
        let file = SharedFile::create("test", 1 << 20).unwrap();
        let bytes = file.mapping.bytes().range(70_001, 100_000).unwrap();
        let mut alias = Alias::new(bytes).unwrap();
        // SAFETY: both mappings have these bytes.
        unsafe {
            alias.bytes.ptr.add(99_999).write_volatile(1);
            assert!(alias.blank());
            alias.bytes.ptr.add(99_999).write_volatile(2);
            assert_eq!(bytes.ptr.add(99_999).read_volatile(), 1);
        }
    }
}
