//! What the library asks of the C program around it.

use std::{
    ffi::{c_int, c_void},
    sync::OnceLock,
};

use nix::libc;

use crate::engine::lock;

/// Whether Open MPI's library is in this process, so that the program's handles are that library's pointers.
pub fn has_open_mpi() -> bool {
    // SAFETY: with these flags it only looks among the libraries that are loaded.
    !unsafe { libc::dlopen(c"libmpi.so.40".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
        .is_null()
}

/// Has `work` run as a call of MPI when this process exits with status 0, but not when a forked child does.
/// Only the first is kept.
pub fn at_successful_exit(work: fn()) {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    static WORK: OnceLock<(u32, fn())> = OnceLock::new();
    extern "C" fn run(status: c_int, _: *mut c_void) {
        if let Some((process, work)) = WORK.get()
            && *process == std::process::id()
            && status as u8 == 0
        {
            lock::acquire();
            work();
            lock::release();
        }
    }
    if WORK.set((std::process::id(), work)).is_ok() {
        // SAFETY: the declaration is that of on_exit(3), and this library is linked never to be unloaded.
        unsafe { on_exit(run, std::ptr::null_mut()) };
    }
}
