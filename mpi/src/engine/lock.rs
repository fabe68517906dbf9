//! The one lock around the library's state. It is taken only while several threads may call: before MPI is initialized,
//! with `MPI_THREAD_MULTIPLE`, and while there is a progress thread.

#![allow(unsafe_code)]

use std::{
    ops::Deref,
    sync::atomic::{
        AtomicBool, AtomicU32,
        Ordering::{Relaxed, SeqCst},
    },
    task::Waker,
};

use parking_lot::{
    Mutex, RawMutex,
    lock_api::{RawMutex as _, RawMutexFair},
};

static LOCK: RawMutex = RawMutex::INIT;
/// It changes only under the lock. A thread that is inside the library holds the lock exactly when this is set.
static IS_SHARED: AtomicBool = AtomicBool::new(true);
/// How many reasons there are to share. At first there is one: the level of threading is not yet known.
static SHARERS: AtomicU32 = AtomicU32::new(1);
static CONTENDERS: AtomicU32 = AtomicU32::new(0);
/// Ends the wait of a thread that holds the lock and waits in the endpoint.
static INTERRUPTER: Mutex<Option<Waker>> = Mutex::new(None);

/// State that only a thread inside the library may use.
pub struct Global<T>(T);

// SAFETY: it is reached only from the exported functions that take the lock, and from the progress thread, which does
// too. When there is no lock, the program has promised that one thread calls at a time.
unsafe impl<T> Sync for Global<T> {}

impl<T> Global<T> {
    pub const fn new(state: T) -> Self {
        Self(state)
    }
}

impl<T> Deref for Global<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

#[inline(always)]
pub fn is_shared() -> bool {
    IS_SHARED.load(Relaxed)
}

pub fn is_contended() -> bool {
    CONTENDERS.load(SeqCst) > 0
}

pub fn set_interrupter(waker: Option<Waker>) {
    *INTERRUPTER.lock() = waker;
}

#[inline(always)]
pub fn acquire() {
    if is_shared() {
        lock();
    }
}

#[inline(never)]
fn lock() {
    if !LOCK.try_lock() {
        CONTENDERS.fetch_add(1, SeqCst);
        if let Some(waker) = &*INTERRUPTER.lock() {
            waker.wake_by_ref();
        }
        LOCK.lock();
        CONTENDERS.fetch_sub(1, SeqCst);
    }
    if !is_shared() {
        unlock();
    }
}

/// For the progress thread, which exists only while the lock is in use.
pub fn try_acquire() -> bool {
    !is_contended() && LOCK.try_lock()
}

#[inline(always)]
pub fn release() {
    if is_shared() {
        unlock();
    }
}

#[inline(never)]
fn unlock() {
    // SAFETY: this thread is inside the library.
    unsafe { LOCK.unlock() }
}

/// Leaves the library for the length of `work`. No state may be borrowed meanwhile.
pub fn unlocked<T>(work: impl FnOnce() -> T) -> T {
    struct Reentry;
    impl Drop for Reentry {
        fn drop(&mut self) {
            acquire();
        }
    }
    release();
    let _reentry = Reentry;
    work()
}

/// Gives up the core, and the lock to a thread that waits for it.
pub fn give_way() {
    if is_shared() {
        // SAFETY: this thread is inside the library.
        unsafe { LOCK.unlock_fair() }
    }
    std::thread::yield_now();
    acquire();
}

/// Adds a reason to take the lock.
pub fn start_sharing() {
    if SHARERS.fetch_add(1, Relaxed) == 0 {
        LOCK.lock();
        IS_SHARED.store(true, SeqCst);
    }
}

pub fn stop_sharing() {
    if SHARERS.fetch_sub(1, Relaxed) == 1 {
        IS_SHARED.store(false, SeqCst);
        unlock();
    }
}
