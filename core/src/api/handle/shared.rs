//! The lock around a shared endpoint, and whether its driver or a task is to make progress.

use std::{
    ops::{Deref, DerefMut},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, TryLockError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use super::{sleepers::Sleepers, timer::Timer};
use crate::{Endpoint, foreign, unwind, worker::Worker};

/// How long the driver leaves progress to tasks that have been making it. It is also the most that
/// anything is delayed if those tasks stop polling.
const LEASE: Duration = Duration::from_micros(400);
/// One wait in this many reads the clock, to renew the lease.
const WAITS_PER_CLOCK_READ: u8 = 8;
/// A thread that finds the lock taken tries it again after this long, and sleeps on it after that many tries.
const BACK_OFF: Duration = Duration::from_micros(10);
const TRIES: u32 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DriverState {
    /// The driver sleeps. Any event will wake it, unless the endpoint is used meanwhile.
    Armed,
    /// The driver is running, or its timer has fired.
    Awake,
    /// Tasks make the progress. The driver sleeps until then, and peers need not wake it.
    Leased(Instant),
}

pub(in crate::api) struct State {
    pub(super) endpoint: Endpoint,
    pub(super) sleepers: Sleepers,
    pub(super) driver: DriverState,
    /// How many futures are making progress.
    pub(super) spinners: usize,
    /// How many turns they have had.
    pub(super) turns: u32,
    /// Whether the last to come back found that another had had a turn meanwhile. If not, the others are on threads
    /// that are not running, and lose nothing by a long turn.
    pub(super) are_turns_shared: bool,
    waits_until_clock_read: u8,
}

impl State {
    #[inline(always)]
    pub(super) fn worker(&mut self) -> &mut Worker {
        self.endpoint.worker()
    }

    pub(in crate::api) fn endpoint(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }

    pub(super) fn set_driver(&mut self, driver: DriverState) {
        if std::mem::replace(&mut self.driver, driver) == DriverState::Armed {
            self.worker().wake_up();
        }
    }

    fn wake_driver(&mut self, timer: &Timer) {
        if self.driver != DriverState::Awake {
            self.set_driver(DriverState::Awake);
            timer.fire();
        }
    }

    /// Notes which tasks to wake for what has happened, and returns whether there are any.
    #[inline]
    pub(super) fn collect_wakeups(&mut self) -> bool {
        self.sleepers.collect_wakeups(self.endpoint.worker())
    }
}

pub(super) struct Shared {
    state: Mutex<State>,
    /// Set while the driver holds the lock, which it never takes twice in a row.
    pub(super) is_driving: AtomicBool,
    pub(super) timer: Arc<Timer>,
}

impl Shared {
    pub(super) fn new(endpoint: Endpoint, timer: Arc<Timer>) -> Self {
        timer.fire();
        let state = State {
            endpoint,
            sleepers: Sleepers::default(),
            driver: DriverState::Awake,
            spinners: 0,
            turns: 0,
            are_turns_shared: false,
            waits_until_clock_read: 0,
        };
        Self { state: state.into(), is_driving: false.into(), timer }
    }

    /// Takes the lock for a call that may change what the endpoint waits for.
    #[inline]
    pub(super) fn lock(&self) -> Guard<'_> {
        let mut guard = self.lock_passively();
        guard.needs_rearming = true;
        guard
    }

    /// Takes the lock and leaves the driver asleep: for the driver itself, or a call that starts nothing.
    #[inline]
    pub(super) fn lock_passively(&self) -> Guard<'_> {
        let address = std::ptr::from_ref(self).addr();
        let outer_lock = foreign::replace_held_lock(address);
        assert!(outer_lock != address, "a reduction's function cannot use the handle that runs it");
        let state = self.state.try_lock().unwrap_or_else(|refusal| self.wait_for_lock(refusal));
        Guard { state: Some(state), timer: &self.timer, outer_lock, needs_rearming: false }
    }

    /// Keeps away from the lock for a while before each try. Its holder can then make many calls in a row, whereas
    /// passing the endpoint from core to core for each would take several times as long as the calls.
    #[cold]
    fn wait_for_lock<'a>(
        &'a self,
        mut refusal: TryLockError<MutexGuard<'a, State>>,
    ) -> MutexGuard<'a, State> {
        for _ in 0..TRIES {
            if let TryLockError::Poisoned(poisoned) = refusal {
                return self.recover(poisoned);
            }
            if self.is_driving.load(Ordering::Relaxed) {
                break;
            }
            let end = Instant::now() + BACK_OFF;
            while Instant::now() < end {
                std::thread::yield_now();
            }
            refusal = match self.state.try_lock() {
                Ok(state) => return state,
                Err(refusal) => refusal,
            };
        }
        drop(refusal);
        self.state.lock().unwrap_or_else(|poisoned| self.recover(poisoned))
    }

    /// Goes on after a waker's panic, which changes nothing. Any other has left the state unfit for use.
    #[cold]
    fn recover<'a>(&self, poisoned: PoisonError<MutexGuard<'a, State>>) -> MutexGuard<'a, State> {
        let mut state = poisoned.into_inner();
        if !state.sleepers.take_waker_panic() {
            unwind::abort();
        }
        self.state.clear_poison();
        state
    }
}

/// The lock. When it is dropped it wakes the tasks, and the driver, that its holder's work concerns.
pub(in crate::api) struct Guard<'a> {
    /// Absent only while the guard is being dropped.
    state: Option<MutexGuard<'a, State>>,
    timer: &'a Timer,
    /// The address of the lock that this thread held before.
    outer_lock: usize,
    /// Whether what the driver has asked to be woken for may no longer be enough.
    pub(super) needs_rearming: bool,
}

impl Guard<'_> {
    /// Keeps the driver asleep for a while, since this task makes progress.
    #[inline]
    pub(super) fn lease(&mut self, now: Instant) {
        self.waits_until_clock_read = WAITS_PER_CLOCK_READ;
        if !matches!(self.driver, DriverState::Leased(end) if end > now + LEASE / 4) {
            self.set_driver(DriverState::Leased(now + LEASE));
            self.timer.fire_after(Some(LEASE));
        }
    }

    /// Whether a new wait may spin under the present lease without reading the clock.
    #[inline]
    pub(super) fn may_skip_clock(&mut self) -> bool {
        self.waits_until_clock_read = self.waits_until_clock_read.saturating_sub(1);
        self.waits_until_clock_read > 0
            && (self.spinners == 0 || !self.are_turns_shared)
            && matches!(self.driver, DriverState::Leased(_))
    }

    pub(super) fn wake_driver(&mut self) {
        let timer = self.timer;
        State::wake_driver(self, timer);
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let Some(mut state) = self.state.take() else { return };
        let has_news =
            self.needs_rearming && (state.collect_wakeups() || state.driver == DriverState::Armed);
        foreign::replace_held_lock(self.outer_lock);
        if has_news | state.sleepers.has_wakeups() | foreign::has_postponed() {
            unlock_and_wake(state, self.needs_rearming.then_some(self.timer));
        }
    }
}

/// A waker may run any code, so the lock is given up first. An armed driver is woken through `timer`.
#[inline(never)]
fn unlock_and_wake(mut state: MutexGuard<'_, State>, timer: Option<&Timer>) {
    if let Some(timer) = timer
        && state.driver == DriverState::Armed
    {
        state.wake_driver(timer);
    }
    let wakeups = state.sleepers.take_wakeups();
    drop(state);
    drop(wakeups);
    foreign::drop_postponed();
}

impl Deref for Guard<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        self.state.as_ref().expect("the guard holds the lock")
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("the guard holds the lock")
    }
}
