//! Spares each process that loads libfabric its reading of the kernel's symbols, which takes longer than
//! most tests. It only looks there for GPU support.

use std::ffi::{CStr, c_char};

use nix::libc::{self, FILE};

#[unsafe(no_mangle)]
unsafe extern "C" fn fopen(path: *const c_char, mode: *const c_char) -> *mut FILE {
    // SAFETY: both are strings, and this is the same call by its other name.
    unsafe {
        let is_spared = CStr::from_ptr(path) == c"/proc/kallsyms";
        libc::fopen64(if is_spared { c"/dev/null".as_ptr() } else { path }, mode)
    }
}
