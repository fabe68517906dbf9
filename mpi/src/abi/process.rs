//! What the library asks of the C program around it.

use std::sync::OnceLock;

use nix::libc;

use crate::engine::lock;

/// Whether Open MPI's library is in this process, so that the program's handles are that library's pointers.
pub fn has_open_mpi() -> bool {
    // SAFETY: with these flags it only looks among the libraries that are loaded.
    !unsafe { libc::dlopen(c"libmpi.so.40".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
        .is_null()
}

/// Has `work` run as a call of MPI when this process exits, but not when a forked child does. Only the first is kept.
pub fn at_exit(work: fn()) {
    static WORK: OnceLock<(u32, fn())> = OnceLock::new();
    extern "C" fn run() {
        if let Some((_, work)) = WORK.get().filter(|(process, _)| *process == std::process::id()) {
            lock::acquire();
            work();
            lock::release();
        }
    }
    if WORK.set((std::process::id(), work)).is_ok() {
        // SAFETY: the C library calls it before this library is unloaded.
        unsafe { libc::atexit(run) };
    }
}
