//! The progress thread, which serves other ranks' accesses to this one's memory while the program computes. It exists
//! only while some window needs it.

use std::{
    cell::RefCell,
    rc::{Rc, Weak},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use nix::sys::signal::SigSet;

use super::{
    endpoint,
    lock::{self, Global},
    tasks, transfer,
};
use crate::{
    abi::constants::ERR_OTHER,
    error::{Error, Result},
};

/// How long it goes on polling after it has served anything, since more is likely to follow.
const LINGER: Duration = Duration::from_micros(100);
const SHORTEST_NAP: Duration = Duration::from_micros(50);
/// The longest that an access waits for a target that is computing.
const LONGEST_NAP: Duration = Duration::from_millis(1);

static CURRENT: Global<RefCell<Weak<Helper>>> = Global::new(RefCell::new(Weak::new()));

/// The thread runs until the last clone of this is dropped.
pub struct Helper {
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Helper {
    pub fn get() -> Result<Rc<Self>> {
        if let Some(helper) = CURRENT.borrow().upgrade() {
            return Ok(helper);
        }
        lock::start_sharing();
        let mut helper = Self { is_stopped: Arc::default(), thread: None };
        let is_stopped = helper.is_stopped.clone();
        let thread = thread::Builder::new()
            .name("mpi-progress".to_owned())
            .spawn(move || serve(&is_stopped));
        helper.thread = Some(thread.map_err(|cause| {
            Error::new(ERR_OTHER, format_args!("cannot start a progress thread: {cause}"))
        })?);
        let helper = Rc::new(helper);
        CURRENT.replace(Rc::downgrade(&helper));
        Ok(helper)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.is_stopped.store(true, Relaxed);
        // It never waits for the lock, which this thread holds.
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
        lock::stop_sharing();
    }
}

fn serve(is_stopped: &AtomicBool) {
    // Signals are for the program's threads.
    let _ = SigSet::all().thread_block();
    let mut last_served = Instant::now() - LINGER;
    while !is_stopped.load(Relaxed) {
        if lock::try_acquire() {
            let has_moved = endpoint().is_ok_and(|mut endpoint| endpoint.progress());
            if has_moved | transfer::collect() | tasks::run_services() {
                last_served = Instant::now();
            }
            lock::release();
        }
        let idle = last_served.elapsed();
        if idle < LINGER {
            thread::yield_now();
        } else {
            thread::park_timeout((idle / 4).clamp(SHORTEST_NAP, LONGEST_NAP));
        }
    }
}
