//! How a future waits: it makes progress itself, yielding to its executor, and then goes to sleep.

use std::{
    future::poll_fn,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use super::{
    Handle,
    shared::{Guard, State},
};
use crate::{Deadline, Error, ErrorKind, Result, setup::WaitMode, unwind, worker::Worker};

/// How long a future makes progress: about what it costs to sleep and be woken through the driver.
pub(super) const SPINNING: Duration = Duration::from_micros(50);
/// After this long it also lets other threads have the core.
const YIELD_AFTER: Duration = Duration::from_micros(5);
/// The passes in one poll of the only future that spins: a microsecond or two.
const PASSES: u32 = 256;
/// The passes before a new wait reads the clock, which can take as long as a quick answer does.
const QUICK_PASSES: u32 = 64;

#[derive(Clone, Copy, Default)]
enum Phase {
    #[default]
    New,
    Spinning {
        since: Instant,
    },
    Asleep,
}

/// The state of one future's wait. It must [`leave`](Self::leave) before it is dropped.
#[derive(Default)]
pub(super) struct Waiter {
    phase: Phase,
    /// Its key among the sleepers.
    key: Option<usize>,
    /// The number of its last turn at spinning.
    turn: u32,
}

/// What one poll of a wait has come to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Done,
    /// The deadline has passed.
    Late,
    /// It is to be polled again at once, after other threads have had the core if it `yields`.
    Again {
        yields: bool,
    },
    /// It sleeps, and whatever it waits for must wake this key.
    Sleep {
        key: usize,
    },
}

impl Verdict {
    /// Ends a poll that has no outcome.
    #[inline]
    pub(super) fn pend<T>(self, guard: Guard<'_>, task: &Context<'_>) -> Poll<T> {
        drop(guard);
        if let Self::Again { yields } = self {
            if yields {
                std::thread::yield_now();
            }
            task.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

/// Makes progress until the wait is done or another task is to be woken, and returns whether it is done.
#[inline(always)]
fn spin(state: &mut State, passes: u32, is_done: &mut impl FnMut(&mut State) -> bool) -> bool {
    for _ in 0..passes {
        if state.worker().progress() && (is_done(state) || state.collect_wakeups()) {
            break;
        }
    }
    is_done(state)
}

impl Waiter {
    /// One that has its key among the sleepers from the start.
    pub(super) fn with_key(key: usize) -> Self {
        Self { phase: Phase::New, key: Some(key), turn: 0 }
    }

    /// Does one poll's share of the wait.
    #[inline(always)]
    pub(super) fn step(
        &mut self,
        guard: &mut Guard<'_>,
        task: &Context<'_>,
        deadline: Option<Instant>,
        mut is_done: impl FnMut(&mut State) -> bool,
    ) -> Verdict {
        if matches!(self.phase, Phase::Spinning { .. }) {
            guard.are_turns_shared = guard.turns != self.turn;
        }
        if is_done(guard) {
            return Verdict::Done;
        }
        let is_new = matches!(self.phase, Phase::New);
        if is_new && guard.may_skip_clock() && spin(guard, QUICK_PASSES, &mut is_done) {
            return Verdict::Done;
        }
        let now = guard.worker().now();
        let mode = guard.worker().config().wait;
        if deadline.is_some_and(|deadline| now >= deadline) {
            return Verdict::Late;
        }
        if is_new && mode != WaitMode::Sleep {
            self.phase = Phase::Spinning { since: now };
            guard.spinners += 1;
        }
        let since = match self.phase {
            Phase::Spinning { since } if mode == WaitMode::Spin || now < since + SPINNING => since,
            Phase::New | Phase::Spinning { .. } | Phase::Asleep => {
                return self.sleep(guard, task, deadline);
            }
        };
        guard.lease(now);
        guard.sleepers.expire(now);
        self.turn = guard.turns.wrapping_add(1);
        guard.turns = self.turn;
        let is_alone = guard.spinners <= 1 || !guard.are_turns_shared;
        if spin(guard, if is_alone { PASSES } else { 1 }, &mut is_done) {
            return Verdict::Done;
        }
        let yields = mode == WaitMode::Auto && is_alone && now > since + YIELD_AFTER;
        Verdict::Again { yields }
    }

    #[inline(never)]
    fn sleep(
        &mut self,
        guard: &mut Guard<'_>,
        task: &Context<'_>,
        deadline: Option<Instant>,
    ) -> Verdict {
        if self.stop_spinning(guard) && guard.spinners == 0 {
            guard.wake_driver();
        }
        self.phase = Phase::Asleep;
        let key = *self.key.get_or_insert_with(|| guard.sleepers.add());
        guard.needs_rearming |= guard.sleepers.park(key, task.waker(), deadline);
        Verdict::Sleep { key }
    }

    /// Returns whether it was spinning. Its next wait starts afresh.
    #[inline]
    pub(super) fn stop_spinning(&mut self, guard: &mut Guard<'_>) -> bool {
        let was_spinning = matches!(std::mem::take(&mut self.phase), Phase::Spinning { .. });
        // The count may be zero, since the driver resets it when a lease runs out.
        guard.spinners = guard.spinners.saturating_sub(was_spinning.into());
        was_spinning
    }

    #[inline]
    pub(super) fn leave(&mut self, guard: &mut Guard<'_>) {
        self.stop_spinning(guard);
        if let Some(key) = self.key.take() {
            guard.sleepers.remove(key);
        }
    }
}

/// A waiter that leaves when it is dropped.
struct ScopedWaiter<'a> {
    handle: &'a Handle,
    waiter: Waiter,
}

impl Drop for ScopedWaiter<'_> {
    fn drop(&mut self) {
        self.waiter.leave(&mut self.handle.shared().lock_passively());
    }
}

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint has been closed")
}

impl Handle {
    /// Waits until `look` gives an outcome. Whoever makes progress calls it.
    pub(in crate::api) async fn until<T: Send + 'static>(
        &self,
        deadline: Option<Instant>,
        mut look: impl FnMut(&mut Worker) -> Option<Result<T>> + Send + 'static,
    ) -> Result<T> {
        let condition = move |worker: &mut Worker| {
            let outcome = if worker.is_closed() { Err(closed()) } else { look(worker)? };
            Some(Box::new(outcome) as _)
        };
        let key = self.state().sleepers.add_with_condition(Box::new(condition));
        let mut scoped = ScopedWaiter { handle: self, waiter: Waiter::with_key(key) };
        poll_fn(|task| {
            let mut guard = self.state();
            let is_done = |state: &mut State| state.sleepers.test(key, state.endpoint.worker());
            match scoped.waiter.step(&mut guard, task, deadline, is_done) {
                Verdict::Done | Verdict::Late => {
                    let found = guard.sleepers.take_found(key);
                    let outcome = found.and_then(|found| found.downcast().ok());
                    Poll::Ready(outcome.map_or(Err(Error::TIMED_OUT), |outcome| *outcome))
                }
                verdict @ (Verdict::Again { .. } | Verdict::Sleep { .. }) => {
                    verdict.pend(guard, task)
                }
            }
        })
        .await
    }

    /// Has whoever makes progress call `attempt` until that returns true, unless the endpoint closes first.
    pub(in crate::api) fn leave_to_driver(
        &self,
        mut attempt: impl FnMut(&mut Worker) -> bool + Send + 'static,
    ) {
        let mut guard = self.state();
        if unwind::or_abort(|| attempt(guard.worker())) {
            // What it owns is dropped under the lock, whose release looks at those that wait for it.
            return drop(attempt);
        }
        let condition = move |worker: &mut Worker| {
            (worker.is_closed() || attempt(worker)).then(|| Box::new(()) as _)
        };
        guard.sleepers.add_detached(Box::new(condition));
    }

    /// Runs any future until the deadline, when it is dropped and this fails with
    /// [`TimedOut`](ErrorKind::TimedOut). It needs no timer from the executor.
    ///
    /// To get an operation's buffer back, use [`run_timeout`](Self::run_timeout).
    pub fn timeout<F: Future, D: Into<Deadline>>(
        &self,
        deadline: D,
        future: F,
    ) -> impl Future<Output = Result<F::Output>> + use<F, D> {
        let deadline = self.moment(deadline.into());
        let handle = self.clone();
        async move {
            let mut future = std::pin::pin!(future);
            let waiter = Waiter { phase: Phase::Asleep, key: None, turn: 0 };
            let mut scoped = ScopedWaiter { handle: &handle, waiter };
            poll_fn(|task| {
                if let Poll::Ready(output) = future.as_mut().poll(task) {
                    return Poll::Ready(Ok(output));
                }
                let mut guard = handle.shared().lock_passively();
                if scoped.waiter.step(&mut guard, task, deadline, |_| false) == Verdict::Late {
                    Poll::Ready(Err(Error::TIMED_OUT))
                } else {
                    Poll::Pending
                }
            })
            .await
        }
    }

    /// The moment of a deadline, with a duration counted from now.
    pub(super) fn moment(&self, deadline: Deadline) -> Option<Instant> {
        deadline.moment(self.shared().lock_passively().worker().host())
    }
}
