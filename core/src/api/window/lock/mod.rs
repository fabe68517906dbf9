//! The shared and exclusive locks on the parts of a window.
//!
//! A rank marks its seat in the lock's `memory` as arriving, and counts itself among those that want the
//! lock. If that shows no rival it holds the lock, and otherwise it joins the `queue`. Either way it marks
//! its seat as holding before it acts, so the seat of a lost rank tells whether it can have left the part
//! half changed. A lost waiter stays counted, which only sends later ranks through the queue.

mod guards;
mod memory;
mod queue;

use std::{sync::Arc, time::Instant};

pub use guards::{LockGuard, WindowLock};
pub(super) use memory::bytes_for;
use memory::{LockMemory, Seat};
use queue::Queue;

use super::{Content, Parts, runner::Runner};
use crate::{Error, ErrorKind, Flush, Remote, Result, worker::Worker};

/// The counts have the exclusive ranks above the shared ones.
const ONE_EXCLUSIVE: u64 = 1 << 32;

/// How a [`Window`](crate::Window) is locked. Ranks whose modes exclude each other get a lock in the order in which
/// they asked for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LockMode {
    /// Beside other shared holders.
    Shared,
    /// Alone. It goes ahead of shared ones that ask later.
    Exclusive,
}

impl LockMode {
    fn excludes(self, other: Self) -> bool {
        self == Self::Exclusive || other == Self::Exclusive
    }

    /// What a rank adds to the counts.
    fn weight(self) -> u64 {
        match self {
            Self::Shared => 1,
            Self::Exclusive => ONE_EXCLUSIVE,
        }
    }

    fn has_rival_among(self, counts: u64) -> bool {
        match self {
            Self::Shared => counts >= ONE_EXCLUSIVE,
            Self::Exclusive => counts != 0,
        }
    }
}

/// A rank has one seat at each lock, which this stands for while it is in use.
struct Reservation {
    window: Arc<Parts>,
    rank: usize,
}

impl Reservation {
    fn new(window: &Arc<Parts>, rank: usize) -> Option<Self> {
        let is_free = window.state().locked.insert(rank);
        is_free.then(|| Self { window: window.clone(), rank })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.window.state().locked.remove(&self.rank);
    }
}

/// One rank's claim on one lock, and what it must undo to give that up. Each of those is marked as done when its access
/// starts, since no access to a lock is cancelled.
struct Tenure {
    reservation: Reservation,
    data: Remote,
    memory: LockMemory,
    /// Whether the lock has been held, and this rank's operations on the part may not be visible.
    needs_flush: bool,
    is_seated: bool,
    /// What this rank has added to the counts.
    counted: u64,
}

impl Tenure {
    /// One that has not asked yet. Tasks that share a handle wait for each other here.
    async fn new(
        runner: &mut Runner<'_>,
        window: &Arc<Parts>,
        rank: usize,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let data = window.attach(runner, rank, Content::Data, deadline).await?;
        let lock = window.attach(runner, rank, Content::Lock, deadline).await?;
        let reservation = match Reservation::new(window, rank) {
            Some(reservation) => reservation,
            None => {
                let window = window.clone();
                let is_blocking = matches!(runner, Runner::Blocking(_));
                let reserve = move |worker: &mut Worker| match Reservation::new(&window, rank) {
                    // An unlock that has timed out may have left its work to the endpoint.
                    None if is_blocking && !worker.has_leftovers() => {
                        let text = format_args!("this rank already holds the lock of rank {rank}");
                        Some(Err(Error::new(ErrorKind::Busy, text)))
                    }
                    reservation => reservation.map(Ok),
                };
                runner.until(deadline, reserve).await?
            }
        };
        let memory = LockMemory::new(runner, lock, window.group.rank(), deadline);
        Ok(Self { reservation, data, memory, needs_flush: false, is_seated: false, counted: 0 })
    }

    async fn take(
        &mut self,
        runner: &mut Runner<'_>,
        mode: LockMode,
        recovers: bool,
        deadline: Option<Instant>,
    ) -> Result<()> {
        self.is_seated = true;
        self.memory.sit(runner, Seat::Arriving).await?;
        self.counted = mode.weight();
        if mode.has_rival_among(self.memory.add_to_counts(runner, self.counted).await?) {
            let queue =
                Queue::join(runner, &self.memory, &self.reservation.window.group, mode, recovers)
                    .await?;
            queue.take_lock(runner, deadline).await?;
        } else {
            self.memory.sit(runner, Seat::Holding(mode)).await?;
        }
        self.memory.set_limit(None);
        self.needs_flush = true;
        Ok(())
    }

    /// If that is not over within the memory's limit, the rest is for [`give_up_unattended`](Self::give_up_unattended).
    async fn give_up(&mut self, runner: &mut Runner<'_>) -> Result<()> {
        let mut outcome = Ok(());
        if self.needs_flush {
            outcome = runner.flush(Flush::Peer(self.data.owner()), self.memory.limit()).await;
            if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
                return outcome;
            }
            self.needs_flush = false;
        }
        if std::mem::take(&mut self.is_seated) {
            outcome = outcome.and(self.memory.sit(runner, Seat::Empty).await);
        }
        if let counted @ 1.. = std::mem::take(&mut self.counted) {
            outcome = outcome
                .and(self.memory.add_to_counts(runner, counted.wrapping_neg()).await.map(drop));
        }
        outcome
    }

    fn is_given_up(&self) -> bool {
        !self.needs_flush && !self.is_seated && self.counted == 0
    }

    /// Gives it up with no caller to wait for that. Returns false if it must be called again, after more progress.
    fn give_up_unattended(&self, worker: &mut Worker) -> bool {
        let which = Flush::Peer(self.data.owner());
        if self.needs_flush && worker.check_flush(which).is_ok() && !worker.has_drained(which) {
            return false;
        }
        self.memory.leave_unattended(worker, self.is_seated, self.counted);
        true
    }
}
