//! The memory of the lock on one part of a window, and the accesses to it.
//!
//! It holds a word that counts the ranks that want the lock, a word that gives out tickets, and a
//! seat for each rank, which only that rank writes for as long as it is not lost.

use std::time::{Duration, Instant};

use super::LockMode;
use crate::{
    Deadline, Op, Reduce, Remote, Result,
    action::{Atomic, Put},
    api::{
        accept::Caller,
        window::runner::{Runner, leave_running},
    },
    worker::Worker,
};

const COUNTS: usize = 0;
const TICKETS: usize = 8;
const SEATS: usize = 16;

/// How long after a deadline the accesses of an attempt may still take. Without it, a deadline that
/// has passed could not take even a free lock over a network.
const COURTESY: Duration = Duration::from_millis(50);

/// The bytes of the lock of a group of `ranks`.
pub(in crate::api::window) fn bytes_for(ranks: usize) -> usize {
    SEATS + ranks * size_of::<SeatWords>()
}

/// What a rank has to do with a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Seat {
    Empty,
    /// It has asked, and does not yet know its place.
    Arriving,
    Waiting {
        mode: LockMode,
        ticket: u64,
    },
    Holding(LockMode),
}

/// A value and its hash, since a get that races with a put may see a mix of old and new bytes.
pub(super) type SeatWords = [u64; 2];

fn hash(value: u64) -> u64 {
    let product = u128::from(value) * 0x9e37_79b9_7f4a_7c15;
    (product as u64 ^ (product >> 64) as u64).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

impl Seat {
    fn encode(self) -> SeatWords {
        let exclusive = |mode| u64::from(mode == LockMode::Exclusive) << 2;
        let value = match self {
            Self::Empty => 0,
            Self::Arriving => 1,
            Self::Waiting { mode, ticket } => 2 | exclusive(mode) | ticket << 3,
            Self::Holding(mode) => 3 | exclusive(mode),
        };
        [value, hash(value)]
    }

    /// A seat that is being written counts as arriving, which makes others look again.
    pub(super) fn decode([value, check]: SeatWords) -> Self {
        let mode = if value & 4 == 0 { LockMode::Shared } else { LockMode::Exclusive };
        match value & 3 {
            _ if check != hash(value) => Self::Arriving,
            0 => Self::Empty,
            1 => Self::Arriving,
            2 => Self::Waiting { mode, ticket: value >> 3 },
            _ => Self::Holding(mode),
        }
    }
}

/// One rank's way to a lock. No access to a lock is ever cancelled: one that is late goes on without
/// its caller, and later ones are ordered behind it, so its effect is never in doubt.
#[derive(Clone, Copy)]
pub(super) struct LockMemory {
    remote: Remote,
    rank: usize,
    /// When to stop waiting for an access.
    limit: Option<Instant>,
}

impl LockMemory {
    pub(super) fn new(
        runner: &mut Runner<'_>,
        remote: Remote,
        rank: usize,
        deadline: Option<Instant>,
    ) -> Self {
        let limit = deadline.and_then(|end| end.max(runner.now()).checked_add(COURTESY));
        Self { remote, rank, limit }
    }

    pub(super) fn set_limit(&mut self, limit: Option<Instant>) {
        self.limit = limit;
    }

    pub(super) fn limit(&self) -> Option<Instant> {
        self.limit
    }

    /// Adds to the counts, and returns what they were.
    pub(super) async fn add_to_counts(&self, runner: &mut Runner<'_>, amount: u64) -> Result<u64> {
        self.fetch_add(runner, COUNTS, amount).await
    }

    pub(super) async fn take_ticket(&self, runner: &mut Runner<'_>) -> Result<u64> {
        self.fetch_add(runner, TICKETS, 1).await
    }

    async fn fetch_add(&self, runner: &mut Runner<'_>, offset: usize, amount: u64) -> Result<u64> {
        let op = runner.with(|ep| self.addition(ep.view(), offset, amount));
        Ok(runner.access(op, self.limit).await?.0.fetched())
    }

    fn addition(&self, worker: &Worker, offset: usize, amount: u64) -> Op<Atomic, ()> {
        let op = Op::fetch_op(self.remote.at(offset), amount, Reduce::Sum);
        if self.may_overtake(worker) { op.ordered() } else { op }
    }

    fn seating<B: crate::Source>(&self, worker: &Worker, rank: usize, words: B) -> Op<Put, B> {
        let target = self.remote.at(SEATS + rank * size_of::<SeatWords>());
        Op::put(target, words).ordered_if(self.may_overtake(worker))
    }

    /// Writes this rank's seat, and waits until that is visible.
    pub(super) async fn sit(&self, runner: &mut Runner<'_>, seat: Seat) -> Result<()> {
        self.seat(runner, self.rank, seat).await
    }

    /// Writes the seat of `rank`, and waits until that is visible.
    pub(super) async fn seat(
        &self,
        runner: &mut Runner<'_>,
        rank: usize,
        seat: Seat,
    ) -> Result<()> {
        let words = seat.encode();
        if let (Runner::Blocking(ep), None) = (&mut *runner, self.limit) {
            return ep.run(self.seating(ep.view(), rank, &words)).0.map(drop);
        }
        let op = runner.with(|ep| self.seating(ep.view(), rank, words));
        runner.access(op, self.limit).await.map(drop)
    }

    /// Reads every rank's seat into `seats`, which it gives back.
    pub(super) async fn look(
        &self,
        runner: &mut Runner<'_>,
        seats: Vec<SeatWords>,
    ) -> Result<Vec<SeatWords>> {
        Ok(runner.access(Op::get(self.remote.at(SEATS), seats), self.limit).await?.1)
    }

    /// Empties this rank's seat if it `is_seated`, and takes `counted` off the counts, with nobody waiting for either.
    pub(super) fn leave_unattended(&self, worker: &mut Worker, is_seated: bool, counted: u64) {
        if is_seated
            && let op = self.seating(worker, self.rank, Seat::Empty.encode())
            && let Ok((accepted, ())) = op.accept(worker, Caller::Task, Deadline::NEVER)
        {
            leave_running(worker, accepted.id());
        }
        if counted != 0
            && let op = self.addition(worker, COUNTS, counted.wrapping_neg())
            && let Ok((accepted, ())) = op.accept(worker, Caller::Task, Deadline::NEVER)
        {
            leave_running(worker, accepted.id());
        }
    }

    fn may_overtake(&self, worker: &Worker) -> bool {
        worker.has_accesses_to(self.remote.owner())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seat_that_is_half_written_is_never_taken_for_a_third() {
        let waiting = |ticket| Seat::Waiting { mode: LockMode::Exclusive, ticket };
        let seats = [
            Seat::Empty,
            Seat::Arriving,
            waiting(255),
            waiting(1 << 40),
            Seat::Holding(LockMode::Shared),
        ];
        for (old, new) in seats.iter().flat_map(|&old| seats.map(|new| (old, new))) {
            let [before, after] =
                [old, new].map(|seat| bytemuck::cast::<_, [u8; 16]>(seat.encode()));
            assert_eq!(Seat::decode(new.encode()), new);
            for landed in 0..=u16::MAX {
                let byte = |at: usize| if landed >> at & 1 == 1 { after[at] } else { before[at] };
                let mixed: [u8; 16] = std::array::from_fn(byte);
                assert!([old, new, Seat::Arriving].contains(&Seat::decode(bytemuck::cast(mixed))));
            }
        }
    }
}
