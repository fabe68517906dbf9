//! The wait for a lock that others want too: Lamport's bakery, with tickets from a fetch-add.
//!
//! A rank waits for each rank whose mode conflicts with its own and whose ticket is earlier. Nobody
//! hands the lock on, so a waiter that leaves or is lost has nothing to pass to the others.

use std::time::{Duration, Instant};

use hashbrown::HashSet;

use super::{
    LockMode,
    memory::{LockMemory, Seat, SeatWords},
};
use crate::{Endpoint, Error, ErrorKind, Group, Result, api::window::runner::Runner};

/// The pause between looks is this fraction of the time that the wait is likely to go on.
const PAUSES: u32 = 4;
const SHORTEST_PAUSE: Duration = Duration::from_micros(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Once the queue has stood still for this long, those at its head are connected to, so that their
/// loss is noticed.
const SUSPICION: Duration = Duration::from_millis(2);

pub(super) struct Queue<'a> {
    memory: &'a LockMemory,
    group: &'a Group,
    mode: LockMode,
    /// Whether a holder that is lost is passed over, and its seat emptied.
    recovers: bool,
    ticket: u64,
    seats: Vec<SeatWords>,
    /// The ranks that may be ahead of this one. One that is seen not to be can only come back behind it.
    ahead: Vec<usize>,
    /// The ranks that were known to be lost before the seats were last read.
    lost: HashSet<usize>,
}

impl<'a> Queue<'a> {
    /// Takes a place in the queue, for a rank that is arriving.
    pub(super) async fn join(
        runner: &mut Runner<'_>,
        memory: &'a LockMemory,
        group: &'a Group,
        mode: LockMode,
        recovers: bool,
    ) -> Result<Self> {
        let ticket = memory.take_ticket(runner).await?;
        let seats = vec![SeatWords::default(); group.size()];
        Ok(Self {
            memory,
            group,
            mode,
            recovers,
            ticket,
            seats,
            ahead: Vec::new(),
            lost: HashSet::new(),
        })
    }

    /// Waits until this rank holds the lock.
    pub(super) async fn take_lock(
        mut self,
        runner: &mut Runner<'_>,
        deadline: Option<Instant>,
    ) -> Result<()> {
        loop {
            self.memory.sit(runner, Seat::Waiting { mode: self.mode, ticket: self.ticket }).await?;
            self.ahead.extend(self.others());
            self.await_turn(runner, deadline).await?;
            self.memory.sit(runner, Seat::Holding(self.mode)).await?;
            // A rank that was passed over as lost may only be cut off from this one, and have gone on.
            self.look(runner).await?;
            if !self
                .others()
                .any(|rank| matches!(self.seat(rank), Seat::Holding(_)) && self.is_ahead(rank))
            {
                return self.unseat_lost_holders(runner).await;
            }
        }
    }

    /// The lock must be held alone, so that no other rank does the same.
    async fn unseat_lost_holders(&self, runner: &mut Runner<'_>) -> Result<()> {
        for &rank in self.lost.iter().filter(|_| self.recovers) {
            if let Seat::Holding(mode) = self.seat(rank) {
                self.memory.seat(runner, rank, Seat::Empty).await?;
                self.memory.add_to_counts(runner, mode.weight().wrapping_neg()).await?;
            }
        }
        Ok(())
    }

    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let me = self.group.rank();
        (0..self.group.size()).filter(move |&rank| rank != me)
    }

    async fn look(&mut self, runner: &mut Runner<'_>) -> Result<()> {
        self.seats = self.memory.look(runner, std::mem::take(&mut self.seats)).await?;
        Ok(())
    }

    fn seat(&self, rank: usize) -> Seat {
        Seat::decode(self.seats[rank])
    }

    fn is_ahead(&self, rank: usize) -> bool {
        match self.seat(rank) {
            Seat::Empty => false,
            Seat::Holding(_) if self.recovers && self.lost.contains(&rank) => false,
            Seat::Holding(mode) => mode.excludes(self.mode),
            Seat::Arriving | Seat::Waiting { .. } if self.lost.contains(&rank) => false,
            Seat::Arriving => true,
            Seat::Waiting { mode, ticket } => mode.excludes(self.mode) && ticket < self.ticket,
        }
    }

    async fn await_turn(
        &mut self,
        runner: &mut Runner<'_>,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let mut pace = Pace::new(runner.now());
        loop {
            self.look(runner).await?;
            let mut ahead = std::mem::take(&mut self.ahead);
            ahead.retain(|&rank| self.is_ahead(rank));
            self.ahead = ahead;
            if self.ahead.is_empty() {
                return Ok(());
            }
            let now = runner.now();
            let quiet = pace.note(now, self.ahead.len());
            let left = deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(now));
            if runner.with(|ep| self.notice_losses(ep, quiet >= SUSPICION || left.is_zero()))? {
                continue;
            }
            if left.is_zero() {
                return Err(Error::TIMED_OUT);
            }
            runner.rest(pace.pause(now).min(left)).await;
        }
    }

    /// Returns whether a rank ahead has just been found to be lost. The seats must then be read again,
    /// since it may have let go and then left in good order.
    fn notice_losses(&mut self, ep: &mut Endpoint, is_suspicious: bool) -> Result<bool> {
        let place = |&rank: &usize| match self.seat(rank) {
            Seat::Waiting { ticket, .. } => Some(ticket),
            Seat::Empty | Seat::Arriving | Seat::Holding(_) => None,
        };
        let first_waiting = self.ahead.iter().filter_map(place).min();
        let mut newly_lost = Vec::new();
        for rank in &self.ahead {
            let peer = self.group.peer(*rank);
            let is_at_head = place(rank).is_none_or(|ticket| Some(ticket) == first_waiting);
            let loss = if is_suspicious && is_at_head {
                ep.watch(peer).err()
            } else {
                ep.view().known_loss(peer)
            };
            let Some(loss) = loss else { continue };
            // Of those that were known to be lost, only holders are still ahead.
            if self.lost.contains(rank) {
                let text = format_args!(
                    "a window's lock will never be given up, unless `recover_lock` takes it: {loss}"
                );
                return Err(Error::new(ErrorKind::Poisoned, text).with_peer(peer));
            }
            newly_lost.push(*rank);
        }
        self.lost.extend(&newly_lost);
        Ok(!newly_lost.is_empty())
    }
}

/// How fast a queue moves, which decides how often to look at it.
struct Pace {
    start: Instant,
    last_move: Instant,
    /// How many ranks were ahead at first, and are now.
    first_ahead: usize,
    ahead: usize,
}

impl Pace {
    fn new(now: Instant) -> Self {
        Self { start: now, last_move: now, first_ahead: 0, ahead: 0 }
    }

    /// Notes how many ranks are ahead, and returns for how long that has not changed.
    fn note(&mut self, now: Instant, ahead: usize) -> Duration {
        if ahead != self.ahead {
            self.last_move = now;
            self.ahead = ahead;
            self.first_ahead = self.first_ahead.max(ahead);
        }
        now - self.last_move
    }

    /// The present turn is taken to last as long again, and each after it as long as those so far did.
    fn pause(&self, now: Instant) -> Duration {
        let turns = (self.first_ahead - self.ahead).max(1) as u32;
        let queued = ((self.last_move - self.start) / turns).saturating_mul(self.ahead as u32 - 1);
        ((now - self.last_move).max(queued) / PAUSES).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }
}
