//! A segment's lock, in memory that its owner shares with everyone who accesses the segment directly.
//!
//! Whoever finds the lock free takes it, which is fastest. A waiter that has been passed over for a
//! millisecond names itself the heir, unless an older waiter has, and nobody else takes the lock
//! until the heir has had it. An heir must keep renewing its claim, so one that has given up, is
//! computing or was killed delays the others only for a moment.

#![forbid(unsafe_code)]

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, SystemTime},
};

use crossbeam_utils::Backoff;

use super::retry::LockRetry;
use crate::conn::{Fate, LockHolderId};

/// How often to look at a lock, backing off, before giving way: about as long as a short hold lasts.
const LOOKS: u32 = 7;
/// How long a new heir spins: about as long as the longest hold lasts.
const HEIR_SPINS: u32 = 1024;
/// How long a waiter lets others overtake it.
const PATIENCE: Duration = Duration::from_millis(1);
/// How long an heir's claim lasts. It is many times the nap of an endpoint that waits.
const LEASE: Duration = Duration::from_millis(20);

#[repr(C)]
pub(super) struct Lock {
    /// The signature of whoever holds it with the bit of its [`Hold`], or zero.
    holder: AtomicU64,
    /// When the heir began to wait, which also names it, or zero.
    heir: AtomicU64,
    /// When the heir last claimed it.
    claimed: AtomicU64,
}

/// What is done under the lock.
#[derive(Clone, Copy)]
#[repr(u64)]
pub(super) enum Hold {
    /// One store at most, so a holder that dies has done all or nothing.
    Word = 0,
    /// An accumulate, which a holder that dies leaves half done.
    Elements = 1 << 31,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Obstacle {
    Busy,
    Poisoned,
}

/// Nanoseconds on a clock that all the processes of a node share, and never zero. If that clock is set, one
/// waiter at most loses its turn.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64 | 1
}

fn between(earlier: u64, later: u64) -> Duration {
    Duration::from_nanos(earlier.abs_diff(later))
}

impl Lock {
    #[inline(always)]
    fn try_take(&self, holder: u64) -> bool {
        self.holder.compare_exchange(0, holder, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    #[inline(always)]
    pub(super) fn release(&self) {
        self.holder.store(0, Ordering::Release);
    }

    /// Takes the lock from a holder that has gone. Returns false if a lost holder may still be running.
    pub(super) fn clear_poison(&self, signer: LockHolderId<'_>) -> bool {
        let holder = self.holder.load(Ordering::Relaxed);
        let fate = if holder == 0 {
            Fate::Connected
        } else {
            signer.fate_of(holder & !(Hold::Elements as u64))
        };
        match fate {
            Fate::Connected => true,
            Fate::Gone => {
                let _ =
                    self.holder.compare_exchange(holder, 0, Ordering::AcqRel, Ordering::Relaxed);
                true
            }
            Fate::CutOff | Fate::Unknown => self.holder.load(Ordering::Relaxed) != holder,
        }
    }

    /// Ends the claim of `heir`, unless another has replaced it.
    fn disinherit(&self, heir: u64) {
        let _ = self.heir.compare_exchange(heir, 0, Ordering::Relaxed, Ordering::Relaxed);
    }

    /// Takes the lock if it comes free soon and no other waiter is its heir.
    #[inline(never)]
    fn contend(&self, taker: u64, ticket: u64, signer: LockHolderId<'_>) -> Result<(), Obstacle> {
        let backoff = Backoff::new();
        for _ in 0..LOOKS {
            let heir = self.heir.load(Ordering::Acquire);
            if self.holder.load(Ordering::Relaxed) != 0 {
                backoff.spin();
            } else if heir != 0 && heir != ticket {
                if between(self.claimed.load(Ordering::Relaxed), now()) < LEASE {
                    return Err(Obstacle::Busy);
                }
                self.disinherit(heir);
            } else if self.try_take(taker) {
                if heir != 0 {
                    self.disinherit(heir);
                }
                return Ok(());
            }
        }
        self.take_from_the_dead(taker, signer)
    }

    /// Takes the lock from a holder that has gone, unless that left an accumulate half done.
    fn take_from_the_dead(&self, taker: u64, signer: LockHolderId<'_>) -> Result<(), Obstacle> {
        let holder = self.holder.load(Ordering::Relaxed);
        let signature = holder & !(Hold::Elements as u64);
        let is_on_a_word = signature == holder;
        let fate = if holder == 0 { Fate::Connected } else { signer.fate_of(signature) };
        match fate {
            Fate::Connected => Err(Obstacle::Busy),
            Fate::CutOff if is_on_a_word => Err(Obstacle::Busy),
            Fate::Gone if is_on_a_word => self
                .holder
                .compare_exchange(holder, taker, Ordering::Acquire, Ordering::Relaxed)
                .map(drop)
                .map_err(|_| Obstacle::Busy),
            // The second look rules out a holder that let go and then left in good order.
            Fate::CutOff | Fate::Gone | Fate::Unknown => {
                let has_let_go = self.holder.load(Ordering::Relaxed) != holder;
                Err(if has_let_go { Obstacle::Busy } else { Obstacle::Poisoned })
            }
        }
    }
}

/// Who takes a lock.
#[derive(Clone, Copy)]
pub(super) struct Locker<'a> {
    signer: LockHolderId<'a>,
    /// Its name as an heir, or zero if it has not waited.
    ticket: u64,
}

impl<'a> Locker<'a> {
    #[inline(always)]
    pub(super) fn new(signer: LockHolderId<'a>) -> Self {
        Self { signer, ticket: 0 }
    }

    #[inline(always)]
    pub(super) fn waiting_as(self, waiter: &Waiter) -> Self {
        Self { ticket: waiter.since, ..self }
    }

    #[inline(always)]
    pub(super) fn take(self, lock: &Lock, hold: Hold) -> Result<(), Obstacle> {
        let taker = self.signer.signature() | hold as u64;
        if lock.heir.load(Ordering::Relaxed) == 0 && lock.try_take(taker) {
            return Ok(());
        }
        std::hint::cold_path();
        lock.contend(taker, self.ticket, self.signer)
    }
}

/// One access's wait for a lock.
#[derive(Clone, Copy, Default)]
pub(super) struct Waiter {
    /// When it first found the lock busy, or zero.
    since: u64,
    /// The holder and the heir as it last saw them, and when they last changed.
    holder: u64,
    heir: u64,
    changed: u64,
}

impl Waiter {
    /// Notes that the lock was busy, claims it if this waiter's turn has come, and tells when to try again.
    #[cold]
    pub(super) fn passed_over(&mut self, lock: &Lock) -> LockRetry {
        let now = now();
        if self.since == 0 {
            self.since = now;
            self.changed = now;
        }
        let holder = lock.holder.load(Ordering::Relaxed);
        let heir = lock.heir.load(Ordering::Relaxed);
        if holder != self.holder || heir != self.heir {
            self.holder = holder;
            self.heir = heir;
            self.changed = now;
        }
        if between(self.since, now) >= PATIENCE && (heir == 0 || heir >= self.since) {
            lock.claimed.store(now, Ordering::Relaxed);
            if heir != self.since && self.inherit(lock, heir) {
                return LockRetry::Now;
            }
        }
        LockRetry::after_quiet(between(self.changed, now))
    }

    /// Takes the place of `heir`, and returns whether the lock came free while this waiter looked on.
    fn inherit(&mut self, lock: &Lock, heir: u64) -> bool {
        let swap =
            lock.heir.compare_exchange(heir, self.since, Ordering::Release, Ordering::Relaxed);
        self.heir = swap.map_or_else(|other| other, |_| self.since);
        swap.is_ok()
            && (0..HEIR_SPINS).any(|_| {
                std::hint::spin_loop();
                lock.holder.load(Ordering::Relaxed) == 0
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free_lock() -> Lock {
        Lock { holder: 0.into(), heir: 0.into(), claimed: 0.into() }
    }

    /// A waiter that has been passed over since `since`, and has claimed the lock if it could.
    fn starving(lock: &Lock, since: u64) -> Waiter {
        let mut waiter = Waiter { since, ..Waiter::default() };
        waiter.passed_over(lock);
        waiter
    }

    #[test]
    fn the_oldest_waiter_is_the_heir() {
        let lock = free_lock();
        let locker = Locker::new(LockHolderId::alone());
        assert!(locker.take(&lock, Hold::Word).is_ok());
        let [young, old, _] = [30, 10, 20].map(|since| starving(&lock, since));
        lock.release();
        assert_eq!(lock.heir.load(Ordering::Relaxed), old.since);
        assert!(locker.waiting_as(&old).take(&lock, Hold::Word).is_ok());
        assert_eq!(starving(&lock, young.since).heir, young.since);
    }

    #[test]
    fn the_claim_of_an_heir_that_has_gone_lapses() {
        let lock = free_lock();
        let locker = Locker::new(LockHolderId::alone());
        starving(&lock, 10);
        lock.claimed.fetch_sub(2 * LEASE.as_nanos() as u64, Ordering::Relaxed);
        assert!(locker.take(&lock, Hold::Word).is_ok());
        assert_eq!(lock.heir.load(Ordering::Relaxed), 0);
    }
}
