//! How a handle that is dropped away from its endpoint, on any thread, has the endpoint clean up after it.
//!
//! Each layer keeps a [`DropQueue`] for each kind of handle that it gives out. All the queues of an endpoint
//! share one [`DropSignal`], so that the progress loop reads a single flag.

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, Ordering},
};

use crate::{Error, Result};

/// Tells an endpoint that one of its drop queues, or its connector, has an entry.
pub(crate) struct DropSignal {
    is_raised: AtomicBool,
    /// Whether the program has woken the endpoint's waker since a wait last ended for that.
    is_woken: AtomicBool,
    /// The endpoint may be asleep, waiting for what a peer does once the handle has been cleaned up.
    waker: Option<Box<dyn Fn() + Send + Sync>>,
    /// The endpoint's process. In a forked child, another thread may have held a queue's lock at the fork.
    process: u32,
}

impl DropSignal {
    pub(crate) fn new(waker: Option<Box<dyn Fn() + Send + Sync>>) -> Arc<Self> {
        Arc::new(Self {
            is_raised: false.into(),
            is_woken: false.into(),
            waker,
            process: std::process::id(),
        })
    }

    #[inline(always)]
    pub(crate) fn is_raised(&self) -> bool {
        self.is_raised.load(Ordering::Relaxed)
    }

    pub(crate) fn raise(&self) {
        self.is_raised.store(true, Ordering::Release);
        self.wake();
    }

    /// Must come before the queues are emptied, so that a later entry raises the signal again.
    pub(crate) fn lower(&self) {
        self.is_raised.swap(false, Ordering::Acquire);
    }

    #[inline(always)]
    pub(crate) fn take_wakeup(&self) -> bool {
        self.is_woken.load(Ordering::Relaxed) && self.is_woken.swap(false, Ordering::Acquire)
    }

    /// Ends the endpoint's sleep, or prevents its next.
    pub(crate) fn wake(&self) {
        if let Some(wake) = &self.waker {
            wake();
        }
    }
}

impl std::task::Wake for DropSignal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_woken.swap(true, Ordering::AcqRel) {
            DropSignal::wake(self);
        }
    }
}

/// The handles of one kind that have been dropped, oldest first.
pub(crate) struct DropQueue<T> {
    entries: Mutex<Vec<T>>,
    signal: Arc<DropSignal>,
}

impl<T> DropQueue<T> {
    pub(crate) fn new(signal: &Arc<DropSignal>) -> Arc<Self> {
        Arc::new(Self { entries: Mutex::default(), signal: signal.clone() })
    }

    fn entries(&self) -> MutexGuard<'_, Vec<T>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails unless a handle that holds `theirs` was made by the endpoint that has this queue.
    pub(crate) fn check_owner(&self, theirs: &Self, what_it_did: &str) -> Result<()> {
        if std::ptr::eq(self, theirs) {
            return Ok(());
        }
        Err(Error::invalid(format_args!("another endpoint {what_it_did}")))
    }

    pub(crate) fn push(&self, entry: T) {
        if self.signal.process != std::process::id() {
            return;
        }
        self.entries().push(entry);
        self.signal.raise();
    }

    pub(crate) fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.entries())
    }
}
