//! The command's global allocator, which is matchwire's only for the buffers of `--memory allocator`.

#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use matchwire::Allocator;

thread_local! {
    static IS_OPTED_IN: Cell<bool> = const { Cell::new(false) };
}

struct Switched;

#[global_allocator]
static ALLOCATOR: Switched = Switched;

// SAFETY: each call is passed on as it is. matchwire's allocator gives what is not its own back to the system's.
unsafe impl GlobalAlloc for Switched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller vouches for the layout.
        unsafe { if IS_OPTED_IN.get() { Allocator.alloc(layout) } else { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: the caller vouches for the allocation.
        unsafe { Allocator.dealloc(ptr, layout) }
    }
}

/// Runs `allocate` as a program would that has opted in to matchwire's allocator, or has not.
pub(super) fn opted_in<T>(is_opted_in: bool, allocate: impl FnOnce() -> T) -> T {
    IS_OPTED_IN.set(is_opted_in);
    let allocated = allocate();
    IS_OPTED_IN.set(false);
    allocated
}
