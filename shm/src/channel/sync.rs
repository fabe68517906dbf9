//! The atomics of the lock-free code: the real ones, or loom's. And its hints to the cache.

#[cfg(not(loom))]
pub use std::sync::atomic::{AtomicU64, Ordering, fence};

#[cfg(loom)]
pub use loom::sync::atomic::{AtomicU64, Ordering, fence};

#[cfg(loom)]
thread_local! {
    /// Whether the side that waits has a heavy barrier. All of loom's threads share one real thread.
    pub(super) static HEAVY_BARRIER: std::cell::Cell<bool> = const { std::cell::Cell::new(true) };
}

/// The cheap half of an asymmetric fence. Against a heavy barrier it acts as a full fence, which is
/// how loom is told to see it.
#[inline(always)]
pub(super) fn light_fence() {
    #[cfg(not(loom))]
    std::sync::atomic::compiler_fence(Ordering::SeqCst);
    #[cfg(loom)]
    if HEAVY_BARRIER.get() {
        fence(Ordering::SeqCst);
    }
}

/// Starts to fetch a cache line for reading. Any address will do.
#[inline(always)]
pub(super) fn prefetch<T>(_line: *const T) {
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

/// The longest copy that is faster after `prefetch_for_writing`. On AMD's processors a longer one
/// overwrites whole lines without fetching them, and the prefetches more than double its time.
pub(super) fn worth_prefetching() -> usize {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    if std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu" {
        return usize::MAX;
    }
    2 << 10
}
