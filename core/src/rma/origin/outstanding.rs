//! Counts what is under way to each owner, so that a flush knows when that has drained and what to report.
//!
//! A put or accumulate may complete early, as soon as its buffer is reusable. An emulated one is then still
//! outstanding until its reply, and one through the NIC until a later flush WR has completed.

#![forbid(unsafe_code)]

use std::{
    collections::BTreeMap,
    sync::atomic::{Ordering, fence},
};

use hashbrown::HashMap;
use matchwire_transport::{RdmaOp, RemoteAddr};

use crate::{
    Error, Peer, Result,
    conn::{Purpose, TypedWrId},
    context::{Context, PendingWork},
};

/// Which one-sided operations a [flush](crate::Endpoint::flush) waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flush {
    /// All of them, until they have completed and their buffers are free.
    Local,
    /// The operations to one owner, until they have completed and are visible there.
    Peer(Peer),
    /// All of them, until they have completed and are visible at their targets.
    All,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    /// The accesses that are running.
    accesses: usize,
    /// The emulated requests that await a reply.
    unanswered: usize,
    /// All the puts that have completed while the NIC still had their writes.
    early_puts: usize,
    /// How many of those the latest flush WR stands for.
    flushing: usize,
    /// How many of them are known to be visible.
    visible: usize,
    /// A byte of the owner's that stays readable, for flush WRs.
    readable: RemoteAddr,
    /// Whether the owner is among those `to_flush`.
    is_listed: bool,
}

impl Counts {
    fn is_unflushed(&self) -> bool {
        self.visible < self.early_puts
    }
}

/// For each owner, the first failure of an operation that had already completed.
#[derive(Default)]
struct Failures {
    /// By their age, which counts up.
    in_order: BTreeMap<u64, (Peer, Error)>,
    ages: HashMap<Peer, u64>,
}

impl Failures {
    fn keep(&mut self, owner: Peer, error: Error) {
        let age = self.in_order.keys().next_back().map_or(0, |newest| newest + 1);
        if self.ages.try_insert(owner, age).is_ok() {
            self.in_order.insert(age, (owner, error));
        }
    }

    fn oldest(&self) -> Option<Peer> {
        self.in_order.values().next().map(|&(owner, _)| owner)
    }

    fn take(&mut self, owner: Peer) -> Option<Error> {
        self.in_order.remove(&self.ages.remove(&owner)?).map(|(_, error)| error)
    }
}

#[derive(Default)]
pub(super) struct Outstanding {
    /// By the owner's index, as far as the highest that has been used.
    by_owner: Vec<Counts>,
    /// The emulated requests to any owner that await a reply.
    unanswered: usize,
    /// How many owners have early puts that are not known to be visible.
    unflushed: usize,
    /// The indices of the owners that may have early puts for which no flush WR has been posted.
    to_flush: Vec<u32>,
    failures: Failures,
}

impl Outstanding {
    #[inline]
    fn get(&self, owner: Peer) -> Option<&Counts> {
        self.by_owner.get(owner.index() as usize)
    }

    #[inline]
    fn of(&mut self, owner: Peer) -> &mut Counts {
        let index = owner.index() as usize;
        if self.by_owner.len() <= index {
            self.by_owner.resize(index + 1, Counts::default());
        }
        &mut self.by_owner[index]
    }

    pub(super) fn add_access(&mut self, owner: Peer) {
        self.of(owner).accesses += 1;
    }

    pub(super) fn remove_access(&mut self, owner: Peer) {
        self.of(owner).accesses -= 1;
    }

    pub(super) fn has_accesses(&self, owner: Peer) -> bool {
        self.get(owner).is_some_and(|counts| counts.accesses > 0)
    }

    pub(super) fn unanswered(&self, owner: Peer) -> usize {
        self.get(owner).map_or(0, |counts| counts.unanswered)
    }

    pub(super) fn await_reply(&mut self, owner: Peer) {
        self.of(owner).unanswered += 1;
        self.unanswered += 1;
    }

    /// Returns false if none was awaited.
    pub(super) fn take_reply(&mut self, owner: Peer) -> bool {
        if self.unanswered(owner) == 0 {
            return false;
        }
        self.of(owner).unanswered -= 1;
        self.unanswered -= 1;
        true
    }

    /// How many puts to an owner have ever completed while the NIC still had their writes.
    pub(super) fn locally_completed_puts(&self, owner: Peer) -> usize {
        self.get(owner).map_or(0, |counts| counts.early_puts)
    }

    /// Notes one more of those. `readable` is a byte of the owner's at which a flush WR can be aimed.
    pub(super) fn add_unflushed_put(&mut self, owner: Peer, readable: RemoteAddr) {
        let counts = self.of(owner);
        let was_flushed = !counts.is_unflushed();
        counts.early_puts += 1;
        counts.readable = readable;
        if !std::mem::replace(&mut counts.is_listed, true) {
            self.to_flush.push(owner.index());
        }
        self.unflushed += usize::from(was_flushed);
    }

    /// Whether a flush WR has been posted after the first `puts` early puts to an owner.
    pub(super) fn is_flushing(&self, owner: Peer, puts: usize) -> bool {
        self.get(owner).map_or(0, |counts| counts.flushing) >= puts
    }

    /// Whether an owner can see the first `puts` early puts. If not, a flush WR is posted unless one has been.
    pub(super) fn are_visible(&mut self, cx: &mut Context, owner: Peer, puts: usize) -> bool {
        let counts = self.of(owner);
        if counts.flushing < puts
            && let Some(mut tx) = cx.conn.tx(owner)
        {
            let work = TypedWrId { offset: counts.early_puts, ..TypedWrId::new(Purpose::Flush, 0) };
            match tx.post_unbuffered(RdmaOp::Flush, counts.readable, 1, work) {
                Ok(()) => counts.flushing = counts.early_puts,
                Err(_blocked) => cx.pending_work.insert(PendingWork::POLL_RMA),
            }
        }
        counts.visible >= puts
    }

    pub(super) fn flush_completed(&mut self, owner: Peer, work: TypedWrId) {
        let counts = self.of(owner);
        let was_unflushed = counts.is_unflushed();
        counts.visible = counts.visible.max(work.offset);
        if was_unflushed && !counts.is_unflushed() {
            self.unflushed -= 1;
        }
    }

    /// Whether everything to one owner has completed and is visible there.
    pub(super) fn has_drained(&mut self, cx: &mut Context, owner: Peer) -> bool {
        let Counts { accesses, unanswered, early_puts, .. } = *self.of(owner);
        accesses == 0 && unanswered == 0 && self.are_visible(cx, owner, early_puts)
    }

    /// Whether all that completed early is visible at its owner.
    pub(super) fn have_all_drained(&mut self, cx: &mut Context) -> bool {
        if self.unanswered > 0 {
            return false;
        }
        let mut to_flush = std::mem::take(&mut self.to_flush);
        to_flush.retain(|&index| {
            let owner = cx.conn.peers().handle(index as usize);
            let puts = self.locally_completed_puts(owner);
            self.are_visible(cx, owner, puts);
            let must_retry = !self.is_flushing(owner, puts);
            self.of(owner).is_listed = must_retry;
            must_retry
        });
        self.to_flush = to_flush;
        self.unflushed == 0
    }

    /// Keeps the failure of an operation that had already completed, for a flush to report.
    pub(super) fn keep_failure(&mut self, owner: Peer, error: Error) {
        self.failures.keep(owner, error);
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.unanswered == 0 && self.unflushed == 0 && self.failures.in_order.is_empty()
    }

    /// What a flush that has drained reports.
    pub(super) fn outcome(&mut self, which: Flush) -> Result<()> {
        let failed = match which {
            Flush::Local => return Ok(()),
            Flush::Peer(owner) => Some(owner),
            Flush::All => self.failures.oldest(),
        };
        // Direct puts that completed early have had no fence of their own.
        fence(Ordering::SeqCst);
        failed.and_then(|owner| self.failures.take(owner)).map_or(Ok(()), Err)
    }

    /// Notes that an owner will answer no more requests, and confirm no more puts.
    pub(super) fn owner_lost(&mut self, owner: Peer, error: &Error) {
        let Some(counts) = self.by_owner.get_mut(owner.index() as usize) else { return };
        let unanswered = std::mem::take(&mut counts.unanswered);
        let was_unflushed = counts.is_unflushed();
        counts.flushing = counts.early_puts;
        counts.visible = counts.early_puts;
        self.unanswered -= unanswered;
        self.unflushed -= usize::from(was_unflushed);
        if was_unflushed || unanswered > 0 {
            self.keep_failure(owner, error.clone());
        }
    }

    /// Drops the failure of an owner that has lost its entry, unless a flush of all would then miss it.
    pub(super) fn forget(&mut self, owner: Peer) {
        if self.failures.oldest() != Some(owner) {
            self.failures.take(owner);
        }
    }
}
