//! Makes a shared endpoint's progress whenever no task does, and prepares its sleep.

use std::{
    fmt,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    sync::{Arc, Weak, atomic::Ordering},
    time::Instant,
};

use matchwire_transport::{Sleep, nap_after};

use super::{
    shared::{DriverState, Guard, Shared},
    timer::Timer,
    waiter::SPINNING,
};
use crate::{Endpoint, Error, ErrorKind, Refused, Result, setup::WaitMode, worker::Worker};

/// The most passes while the lock is held.
const PASSES: u32 = 64;

/// What drives a [`Handle`](crate::Handle) from the program's event loop: call [`drive`](Self::drive)
/// whenever its descriptor is readable. Without that, futures that have gone to sleep stay so.
///
/// The descriptor never changes, covers deadlines too, and suits both level- and edge-triggered loops.
///
/// ```
/// # use matchwire::*;
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// # let (ep, _) = init()?;
/// use tokio::io::unix::AsyncFd;
///
/// let (handle, driver) = ep.into_driven()?;
/// let mut driver = AsyncFd::new(driver).unwrap();
/// tokio::spawn(async move {
///     while let Ok(mut ready) = driver.readable_mut().await {
///         ready.clear_ready();
///         if !ready.get_inner_mut().drive() {
///             break;
///         }
///     }
/// });
/// let silence = handle.timeout(std::time::Duration::from_millis(5), handle.probe(Match::any()));
/// assert_eq!(silence.await.unwrap_err().kind(), ErrorKind::TimedOut);
/// # Ok::<(), Error>(()) }).unwrap();
/// ```
pub struct Driver {
    shared: Weak<Shared>,
    timer: Arc<Timer>,
    last_moved: Instant,
    /// Whether what last moved was for a peer and woke no task, so that more is likely to follow.
    is_serving: bool,
}

impl Driver {
    pub(super) fn new(mut endpoint: Endpoint) -> Result<(Arc<Shared>, Self), Refused<Endpoint>> {
        let worker = endpoint.worker();
        if worker.requests().expected_completions() > 0 {
            let text = "a handle has no means to collect posted operations; collect them first";
            return Err(Refused { op: endpoint, error: Error::new(ErrorKind::Busy, text) });
        }
        let timer = match Timer::new() {
            Ok(timer) => Arc::new(timer),
            Err(error) => return Err(Refused { op: endpoint, error }),
        };
        worker.unsubscribe_own_reader();
        let last_moved = worker.now();
        let shared = Arc::new(Shared::new(endpoint, timer.clone()));
        let driver = Self { shared: Arc::downgrade(&shared), timer, last_moved, is_serving: false };
        Ok((shared, driver))
    }

    /// Does a bounded amount of work, without waiting, and wakes the tasks that it concerns. The
    /// descriptor becomes readable again if there is more. Returns false once every handle is gone.
    pub fn drive(&mut self) -> bool {
        self.timer.clear(false);
        self.work()
    }

    /// The body of the progress thread.
    pub(super) fn run(mut self) {
        while self.work() {
            if self.is_serving {
                std::thread::yield_now();
            }
            self.timer.clear(true);
        }
    }

    /// Makes some progress unless tasks are, and sets the timer. Returns false once every handle is gone.
    fn work(&mut self) -> bool {
        let Some(shared) = self.shared.upgrade().filter(|_| !self.timer.is_stopped()) else {
            return false;
        };
        let mut guard = shared.lock_passively();
        shared.is_driving.store(true, Ordering::Relaxed);
        self.take_turn(&mut guard);
        shared.is_driving.store(false, Ordering::Relaxed);
        true
    }

    fn take_turn(&mut self, guard: &mut Guard<'_>) {
        let now = guard.worker().now();
        let mode = guard.worker().config().wait;
        match guard.driver {
            DriverState::Leased(end) if now < end => {
                self.is_serving = false;
                return;
            }
            DriverState::Leased(_) => guard.spinners = 0,
            DriverState::Armed | DriverState::Awake => {}
        }
        guard.set_driver(DriverState::Awake);
        guard.sleepers.expire(now);
        let mut moved = false;
        for _ in 0..PASSES {
            let has_moved = guard.worker().progress();
            moved |= has_moved;
            if guard.collect_wakeups() || !has_moved && !self.is_serving {
                break;
            }
        }
        if moved {
            self.last_moved = now;
            self.is_serving = !guard.sleepers.has_wakeups();
        }
        self.is_serving &= mode == WaitMode::Auto && now < self.last_moved + SPINNING;
        if mode == WaitMode::Spin || self.is_serving || !self.arm(guard, now) {
            self.timer.fire();
        }
    }

    /// Has the timer fire at the next event or deadline, or returns false if there is work now.
    fn arm(&self, guard: &mut Guard<'_>, now: Instant) -> bool {
        let until_tick = guard.worker().tick();
        let mut sleep = guard.worker().prepare_to_sleep();
        guard.driver = DriverState::Armed;
        let state = &mut **guard;
        state.sleepers.test_all(state.endpoint.worker());
        guard.collect_wakeups();
        if sleep != Sleep::No {
            sleep = sleep.min(self.watch_providers(guard.worker()));
        }
        if sleep == Sleep::No {
            guard.set_driver(DriverState::Awake);
            return false;
        }
        let deadline = guard.sleepers.next_deadline();
        let until_deadline = deadline.map(|deadline| deadline.saturating_duration_since(now));
        let is_light = sleep == Sleep::Lightly || guard.worker().polls_for_rma();
        let nap = is_light.then(|| nap_after(now - self.last_moved));
        self.timer.fire_after([until_deadline, nap, until_tick].into_iter().flatten().min());
        true
    }

    /// Has the timer fire when a provider's descriptor is readable, and tells how far that can be relied on.
    fn watch_providers(&self, worker: &Worker) -> Sleep {
        let mut are_all_watched = true;
        let mut watch = |file| are_all_watched &= self.timer.fire_when_readable(file).is_ok();
        let sleeps = worker.conn().providers().map(|provider| provider.sleep_on(&mut watch));
        let sleep = sleeps.min().unwrap_or(Sleep::No);
        if are_all_watched { sleep } else { sleep.min(Sleep::Lightly) }
    }
}

impl AsFd for Driver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}

impl AsRawFd for Driver {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Driver({})", self.as_raw_fd())
    }
}
