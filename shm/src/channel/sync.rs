//! The atomics of the lock-free code: the real ones, or loom's.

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
