//! Descriptors that a forked child closes. If it kept one, the kernel would keep its parent's
//! connections up after the parent's death.

use std::{
    os::fd::{AsRawFd, BorrowedFd},
    sync::{
        Once,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use nix::libc;

/// A bit for each descriptor, up to the kernel's default limit on them.
static MARKS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];
/// One more than the highest descriptor that has ever been marked.
static MARKED_END: AtomicUsize = AtomicUsize::new(0);

/// Sets or clears a descriptor's mark, and tells whether it had one.
fn replace_mark(descriptor: usize, is_marked: bool) -> bool {
    let Some(word) = MARKS.get(descriptor / 64) else { return false };
    let bit = 1 << (descriptor % 64);
    MARKED_END.fetch_max(descriptor + 1, Relaxed);
    let before =
        if is_marked { word.fetch_or(bit, Relaxed) } else { word.fetch_and(!bit, Relaxed) };
    before & bit != 0
}

extern "C" fn close_marked() {
    for descriptor in 0..MARKED_END.load(Relaxed) {
        if replace_mark(descriptor, false) {
            // SAFETY: a child never uses its parent's endpoints, not even to drop them.
            unsafe { libc::close(descriptor as i32) };
        }
    }
}

/// Has children close a descriptor. It must be dropped before that descriptor is closed here.
pub struct ParentOnly(usize);

impl ParentOnly {
    /// Marks `file`, which has just been opened, and raises the limit on descriptors if it is near.
    pub fn new(file: BorrowedFd<'_>) -> Self {
        super::limits::keep_headroom(file);
        static HOOK: Once = Once::new();
        // SAFETY: the handler only closes descriptors.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_marked)) });
        let number = file.as_raw_fd() as usize;
        replace_mark(number, true);
        Self(number)
    }
}

impl Drop for ParentOnly {
    fn drop(&mut self) {
        replace_mark(self.0, false);
    }
}
