//! Hints to the processor's cache.

/// Starts to fetch a cache line for reading. Any address will do.
#[inline(always)]
pub fn prefetch<T>(_line: *const T) {
    // SAFETY: a prefetch has no effect that a program can see, and never faults.
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
}

/// Starts to take a cache line from whichever core last read it. Any address will do.
#[inline(always)]
pub fn prefetch_for_writing<T>(_line: *const T) {
    // SAFETY: as in `prefetch`.
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
}
