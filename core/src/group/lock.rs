//! The shared and exclusive locks on the parts of a window.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    time::Duration,
};

use super::Window;
use crate::{
    Buffer, Deadline, Endpoint, Envelope, Error, ErrorKind, Flush, Op, Reduce, Remote, Result,
    action::Single,
};

/// A lock is a word, and then a byte for each rank that is set while that rank may hold it shared. The
/// word counts those ranks, below the rank and one of whoever holds it, or is next to, exclusively.
const WRITER: u64 = 1 << 32;
pub(super) const HOLDERS: usize = 8;
/// Waits for a lock double up to this. After each of that length, the holders are checked for being lost.
const LONGEST_WAIT: Duration = Duration::from_millis(1);

/// How a [`Window`] is locked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LockMode {
    /// Beside other shared holders.
    Shared,
    /// Alone. It goes ahead of shared ones that ask later.
    Exclusive,
}

impl Endpoint {
    /// Waits for the lock on the part of a window that `rank` has. Fails with
    /// [`Poisoned`](ErrorKind::Poisoned) if a rank is lost while it holds that lock.
    ///
    /// The lock holds up only those who ask for it. It needs the progress of `rank` where atomics do.
    pub fn lock<'a>(
        &'a mut self,
        window: &'a Window,
        rank: usize,
        mode: LockMode,
    ) -> Result<LockGuard<'a>> {
        self.lock_timeout(window, rank, mode, Deadline::NEVER)
    }

    /// Like [`lock`](Self::lock), with a deadline. If `rank` must make progress and is silent for the
    /// `grace` setting beyond that, it is disconnected.
    pub fn lock_timeout<'a>(
        &'a mut self,
        window: &'a Window,
        rank: usize,
        mode: LockMode,
        deadline: impl Into<Deadline>,
    ) -> Result<LockGuard<'a>> {
        let deadline = deadline.into().fixed(&*self.view().host);
        let data = window.attach(self, rank, 0, deadline)?;
        let lock = window.attach(self, rank, 1, deadline)?;
        if !window.locked.borrow_mut().insert(rank) {
            let text = format_args!("this rank already holds the lock of rank {rank}");
            return Err(Error::new(ErrorKind::Busy, text));
        }
        let mut guard =
            LockGuard { window, ep: self, rank, data, lock, added: 0, is_listed: false, deadline };
        match mode {
            LockMode::Shared => guard.take_shared()?,
            LockMode::Exclusive => guard.take_exclusive()?,
        }
        guard.deadline = Deadline::NEVER;
        Ok(guard)
    }
}

/// A lock that is held. It dereferences to the endpoint, and dropping it is [`unlock`](Self::unlock).
#[must_use = "the lock is given up when this is dropped"]
pub struct LockGuard<'a> {
    window: &'a Window,
    ep: &'a mut Endpoint,
    rank: usize,
    data: Remote,
    lock: Remote,
    /// What this rank has added to the word.
    added: u64,
    is_listed: bool,
    /// That of taking it.
    deadline: Deadline,
}

impl LockGuard<'_> {
    /// The part that is locked.
    pub fn part(&self) -> Remote {
        self.data
    }

    /// Waits until this rank's operations on the part are visible, and gives up the lock.
    pub fn unlock(mut self) -> Result<()> {
        self.give_up()
    }

    fn give_up(&mut self) -> Result<()> {
        let flushed = match self.deadline {
            Deadline::NEVER => self.ep.flush(Flush::Peer(self.data.owner())),
            // It was never taken, so nothing has been done under it.
            _ => Ok(()),
        };
        let released = self.add(self.added.wrapping_neg());
        self.added = 0;
        flushed.and(released).and(self.list(false))
    }

    /// An access to the lock is not given up at the deadline, since that could leave it held.
    fn access(&mut self, op: Op<impl Single, impl Buffer>) -> Result<Envelope> {
        let e = self.ep.view();
        let end = self.deadline.moment(&*e.host).map(|end| end.max(e.host.now()));
        let end = end.and_then(|end| end.checked_add(e.config.grace));
        let outcome = self.ep.run_timeout(op, end).0;
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
            self.ep.disconnect(self.lock.owner())?;
        }
        outcome
    }

    fn fetch_add(&mut self, amount: u64) -> Result<u64> {
        Ok(self.access(Op::fetch_op(self.lock.at(0), amount, Reduce::Sum))?.fetched())
    }

    fn add(&mut self, amount: u64) -> Result<u64> {
        let old = if amount == 0 { 0 } else { self.fetch_add(amount)? };
        self.added = self.added.wrapping_add(amount);
        Ok(old)
    }

    fn list(&mut self, is_listed: bool) -> Result<()> {
        match std::mem::replace(&mut self.is_listed, is_listed) == is_listed {
            true => Ok(()),
            false => {
                let place = self.lock.at(HOLDERS + self.window.group().rank());
                self.access(Op::put(place, &[u8::from(is_listed)])).map(drop)
            }
        }
    }

    /// Reads the word until `is_over` accepts it.
    fn wait(&mut self, is_over: fn(u64) -> bool) -> Result<u64> {
        let mut pause = Duration::from_micros(1);
        loop {
            let word = self.fetch_add(0)?;
            if is_over(word) {
                return Ok(word);
            }
            if self.deadline.has_passed(&*self.ep.view().host) {
                return Err(Error::TIMED_OUT);
            }
            self.ep.idle(pause);
            pause = (2 * pause).min(LONGEST_WAIT);
            if pause == LONGEST_WAIT {
                self.check_holders()?;
            }
        }
    }

    fn holders(&mut self) -> Result<Vec<usize>> {
        let mut readers = vec![0u8; self.window.group().size()];
        self.access(Op::get(self.lock.at(HOLDERS), &mut readers))?;
        let writer = (self.fetch_add(0)? / WRITER).checked_sub(1);
        Ok((0..readers.len())
            .filter(|&rank| readers[rank] != 0 || Some(rank as u64) == writer)
            .collect())
    }

    fn check_holders(&mut self) -> Result<()> {
        for rank in self.holders()? {
            // The second look rules out a holder that let go and then left in good order.
            if let Err(lost) = self.ep.watch(self.window.group().peer(rank))
                && self.holders()?.contains(&rank)
            {
                let text = format_args!("a window's lock will never be given up: {lost}");
                return Err(
                    Error::new(ErrorKind::Poisoned, text).with_peer(self.window.group().peer(rank))
                );
            }
        }
        Ok(())
    }

    fn take_shared(&mut self) -> Result<()> {
        self.list(true)?;
        while self.add(1)? >= WRITER {
            self.add(u64::MAX)?;
            self.wait(|word| word < WRITER)?;
        }
        Ok(())
    }

    fn take_exclusive(&mut self) -> Result<()> {
        let (mine, mut expected) = ((self.window.group().rank() as u64 + 1) * WRITER, 0);
        loop {
            let swap = Op::compare_swap(self.lock.at(0), expected, expected + mine);
            match self.access(swap)?.fetched::<u64>() {
                found if found == expected => break,
                found if found < WRITER => expected = found,
                _ => expected = self.wait(|word| word < WRITER)?,
            }
        }
        self.added = mine;
        if expected == 0 { Ok(()) } else { self.wait(|word| word.is_multiple_of(WRITER)).map(drop) }
    }
}

impl Drop for LockGuard<'_> {
    fn drop(&mut self) {
        if self.added != 0 || self.is_listed {
            let _ = self.give_up();
        }
        self.window.locked.borrow_mut().remove(&self.rank);
    }
}

impl Deref for LockGuard<'_> {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        self.ep
    }
}

impl DerefMut for LockGuard<'_> {
    fn deref_mut(&mut self) -> &mut Endpoint {
        self.ep
    }
}

impl fmt::Debug for LockGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LockGuard(rank {})", self.rank)
    }
}
