//! How the time passes until something happens: spin, then yield, then sleep.

use std::time::{Duration, Instant};

use matchwire_transport::{Sleep, nap_after};

use super::{Worker, report::Stall};
use crate::{
    Deadline, Error, Result,
    conn::Connections,
    context::{Context, PendingWork},
    setup::WaitMode,
    unwind,
};

/// Idle passes before the first yield: a few microseconds.
const SPINS: u32 = 256;
/// Passes between looks at the clock, while spinning or busy.
const CLOCK_PASSES: u32 = 256;
/// How long to go on yielding before a sleep, which takes about this long to enter and leave.
const YIELDING: Duration = Duration::from_micros(200);
/// A yield that takes longer than this let another thread run.
const SWITCHED: Duration = Duration::from_nanos(1500);
/// A yield that takes longer than this lost a whole time slice.
const STARVED: Duration = Duration::from_micros(700);
/// Yields in a row that must find the core free before spinning resumes.
const CALM_YIELDS: u32 = 8;
/// Waits that skip yielding after one was starved. A sleeper that is woken gets the core at once.
const WARY_WAITS: u32 = 64;

/// What recent waits have shown about the competition for this core.
pub(super) struct Pace {
    /// `SWITCHED`, or more on a machine that is slow at everything, such as an emulated one.
    switched: Duration,
    calm_yields: u32,
    wary_waits: u32,
    starved_lately: u32,
}

impl Pace {
    pub(super) fn new(cx: &mut Context) -> Self {
        let readings = (0..8).map(|_| cx.host.now()).map(|start| cx.host.now() - start);
        let switched = (40 * readings.min().unwrap_or_default()).clamp(SWITCHED, STARVED / 4);
        cx.spins = if cx.config.wait == WaitMode::Sleep { 0 } else { SPINS };
        Self { switched, calm_yields: 0, wary_waits: 0, starved_lately: 0 }
    }

    /// Adjusts how long waits spin for, by how long a yield has taken.
    fn learn(&mut self, yielded_for: Duration, spins: &mut u32) {
        if yielded_for < self.switched {
            self.calm_yields = self.calm_yields.saturating_add(1);
            if self.calm_yields >= CALM_YIELDS {
                *spins = SPINS;
                self.starved_lately = 0;
            }
            return;
        }
        *spins = 0;
        self.calm_yields = 0;
        if yielded_for < STARVED {
            self.starved_lately = 0;
        } else {
            // One long yield may be an accident; a run of them is a thread that never blocks.
            self.wary_waits = WARY_WAITS * self.starved_lately;
            self.starved_lately = (2 * self.starved_lately + 1).min(63);
        }
    }
}

/// What a wait does next, once it has spun in vain.
enum Pause {
    Over,
    /// The deadline has passed.
    Late,
    /// It sleeps for at most `timeout`, or `nap` if the sleep must be light.
    Sleep {
        timeout: Option<Duration>,
        nap: Duration,
    },
}

impl Worker {
    /// Makes progress until `done`, or until the deadline, in which case it returns false.
    #[inline]
    pub(crate) fn wait_until(
        &mut self,
        deadline: Deadline,
        done: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        unwind::or_abort(|| self.pass_time(deadline, done))
    }

    /// Makes progress until `look` finds an outcome, or times out.
    #[inline]
    pub(crate) fn wait_for_outcome<T>(
        &mut self,
        deadline: Deadline,
        mut look: impl FnMut(&mut Self) -> Option<Result<T>>,
    ) -> Result<T> {
        let mut outcome = None;
        self.wait_until(deadline, |worker| {
            outcome = look(worker);
            outcome.is_some()
        });
        outcome.unwrap_or(Err(Error::TIMED_OUT))
    }

    #[inline(always)]
    fn pass_time(&mut self, deadline: Deadline, mut done: impl FnMut(&mut Self) -> bool) -> bool {
        if done(self) {
            return true;
        }
        let end = deadline.moment(&*self.cx.host);
        let mut passes = 0u32;
        let mut idle_passes = 0;
        let mut yielding_since = None;
        let mut stall = Stall::Unset;
        loop {
            if self.progress() {
                idle_passes = 0;
                yielding_since = None;
            } else if idle_passes < self.cx.spins {
                self.cx.conn.relax();
                idle_passes += 1;
            } else {
                match self.pause(end, &mut yielding_since, &mut stall) {
                    Pause::Over => {}
                    Pause::Late => return done(self),
                    Pause::Sleep { timeout, nap } => {
                        let sleep = self.prepare_to_sleep();
                        // Its last pass may have ended the wait without moving anything, as an
                        // acknowledgement does.
                        let is_done = sleep != Sleep::No && done(self);
                        self.sleep(if is_done { Sleep::No } else { sleep }, timeout, nap);
                        if is_done {
                            return true;
                        }
                    }
                }
            }
            if done(self) {
                return true;
            }
            if passes.is_multiple_of(CLOCK_PASSES)
                && end.is_some_and(|end| self.cx.host.now() >= end)
            {
                return false;
            }
            passes = passes.wrapping_add(1);
        }
    }

    /// Gives up the core for a while.
    #[inline(never)]
    fn pause(
        &mut self,
        end: Option<Instant>,
        yielding_since: &mut Option<Instant>,
        stall: &mut Stall,
    ) -> Pause {
        let until_report = stall.check(self);
        let mode = self.cx.config.wait;
        if mode == WaitMode::Spin {
            return Pause::Over;
        }
        let now = self.cx.host.now();
        if end.is_some_and(|end| now >= end) {
            return Pause::Late;
        }
        let until_tick = self.tick_at(|_| now);
        let idle = now - *yielding_since.get_or_insert(now);
        if mode == WaitMode::Sleep || idle >= YIELDING || self.pace.wary_waits > 0 {
            self.pace.wary_waits = self.pace.wary_waits.saturating_sub(1);
            let until_end = end.map(|end| end - now);
            let timeout = [until_end, until_report, until_tick].into_iter().flatten().min();
            return Pause::Sleep { timeout, nap: nap_after(idle) };
        }
        self.cx.host.yield_now();
        self.pace.learn(self.cx.host.now() - now, &mut self.cx.spins);
        Pause::Over
    }

    /// Asks to be woken, makes one more pass, and tells how the endpoint may then sleep as far as its own
    /// state goes. [`wake_up`](Self::wake_up) must follow.
    #[inline(never)]
    pub(crate) fn prepare_to_sleep(&mut self) -> Sleep {
        let last_pass =
            |worker: &mut Self| worker.retry(worker.cx.conn.retry_all()) || worker.progress();
        let sleep = Connections::prepare_to_sleep(self, last_pass);
        if self.cx.pending_work.intersects(PendingWork::POLL_RMA | PendingWork::POLL_FENCES) {
            sleep.min(Sleep::Lightly)
        } else {
            sleep
        }
    }

    /// Says that the endpoint is awake.
    pub(crate) fn wake_up(&self) {
        self.cx.conn.wake_up();
    }

    #[inline(never)]
    fn sleep(&mut self, sleep: Sleep, timeout: Option<Duration>, nap: Duration) {
        if sleep != Sleep::No {
            // The caller's last look may have left something to poll for.
            let is_light = sleep == Sleep::Lightly
                || self
                    .cx
                    .pending_work
                    .intersects(PendingWork::POLL_RMA | PendingWork::POLL_FENCES);
            let timeout = [timeout, is_light.then_some(nap)].into_iter().flatten().min();
            self.cx.host.sleep(self.cx.conn.sleep_set(), timeout, nap);
        }
        self.wake_up();
    }
}
