//! Holds up `exit` until the networks have delivered what was sent.
//!
//! A network provider's frames are lost if its process ends before the peer has them, and `exit` drops
//! no endpoint. So an exit handler asks each control thread to finish delivering, and waits for that.

use std::{
    process,
    sync::{
        Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicU32, Ordering},
        mpsc::{self, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use slab::Slab;

/// How many seconds every control thread must have been silent for `exit` to go on without them. A
/// thread cannot work if a signal handler has called `exit` in the middle of a call to its provider.
const SILENT_SECONDS: u32 = 5;

struct Listener {
    process: u32,
    linger: Duration,
    tell: Box<dyn Fn(Exit) + Send>,
}

static LISTENERS: Mutex<Slab<Listener>> = Mutex::new(Slab::new());
/// The process that last added a listener. In a forked child, the lock above may be held for ever.
static LAST_PROCESS: AtomicU32 = AtomicU32::new(0);

fn listeners() -> MutexGuard<'static, Slab<Listener>> {
    LISTENERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A call of `exit`, which waits until this and all its clones are dropped.
#[derive(Clone)]
pub struct Exit {
    heartbeat: mpsc::Sender<()>,
    since: Instant,
    linger: Duration,
    is_failure: bool,
}

impl Exit {
    /// Whether to go on delivering to a peer. A rank of the job is waited for as long as it lives, unless
    /// the exit status is a failure, which the launcher must hear of. Otherwise the limit is `linger`.
    pub fn waits_for(&self, is_rank: bool) -> bool {
        is_rank && !self.is_failure || self.since.elapsed() < self.linger
    }

    /// Shows that the control thread is at work, as it must about once a second.
    pub fn keep_waiting(&self) {
        let _ = self.heartbeat.send(());
    }
}

/// Has `exit` call a function, until this is dropped.
pub(super) struct AtExit(usize);

impl AtExit {
    pub(super) fn new(linger: Duration, tell: Box<dyn Fn(Exit) + Send>) -> Self {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(register_handler);
        LAST_PROCESS.store(process::id(), Ordering::Relaxed);
        Self(listeners().insert(Listener { process: process::id(), linger, tell }))
    }
}

impl Drop for AtExit {
    fn drop(&mut self) {
        listeners().remove(self.0);
    }
}

fn deliver_all(is_failure: bool) {
    if LAST_PROCESS.load(Ordering::Relaxed) != process::id() {
        return;
    }
    let (heartbeat, heartbeats) = mpsc::channel();
    let since = Instant::now();
    for (_, listener) in
        listeners().iter().filter(|(_, listener)| listener.process == process::id())
    {
        let heartbeat = heartbeat.clone();
        (listener.tell)(Exit { heartbeat, since, linger: listener.linger, is_failure });
    }
    drop(heartbeat);
    // Seconds are counted one by one, so that a spell in which this process is stopped is only one.
    let mut silent_seconds = 0;
    while silent_seconds < SILENT_SECONDS {
        match heartbeats.recv_timeout(Duration::from_secs(1)) {
            Ok(()) => silent_seconds = 0,
            Err(RecvTimeoutError::Timeout) => silent_seconds += 1,
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

#[cfg(target_env = "gnu")]
fn register_handler() {
    use std::ffi::{c_int, c_void};
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        deliver_all(status as u8 != 0);
    }
    // SAFETY: the declaration is that of on_exit(3), and the handler ignores its argument.
    unsafe { on_exit(handler, std::ptr::null_mut()) };
}

/// Other C libraries do not tell a handler the status.
#[cfg(not(target_env = "gnu"))]
fn register_handler() {
    extern "C" fn handler() {
        deliver_all(false);
    }
    // SAFETY: the handler is a function of this program.
    unsafe { nix::libc::atexit(handler) };
}
