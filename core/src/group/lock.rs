//! The shared and exclusive locks on the parts of a window.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    time::Duration,
};

use super::Window;
use crate::{Endpoint, Error, ErrorKind, Flush, Remote, Result};

/// A lock is a word, and then a byte for each rank that is set while that rank may hold it shared. The
/// word counts those ranks, below the rank and one of whoever holds it, or is next to, exclusively.
const WRITER: u64 = 1 << 32;
pub(super) const HOLDERS: usize = 8;
/// Waits for a lock double up to this. After each of that length, the holders are checked for being lost.
const LONGEST_WAIT: Duration = Duration::from_millis(1);

/// How a [`Window`] is locked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lock {
    /// Beside other shared holders.
    Shared,
    /// Alone. It goes ahead of shared ones that ask later.
    Exclusive,
}

impl Window {
    /// Waits for the lock on the part of `rank`. Fails if a rank is lost while it holds that lock.
    ///
    /// The lock holds up only those who ask for it. It needs the progress of `rank` where atomics do.
    pub fn lock<'a>(
        &'a self,
        ep: &'a mut Endpoint,
        rank: usize,
        how: Lock,
    ) -> Result<LockGuard<'a>> {
        let (data, lock) = (self.attach(ep, rank, 0)?, self.attach(ep, rank, 1)?);
        if !self.locked.borrow_mut().insert(rank) {
            return Err(Error::invalid(format_args!(
                "this rank already holds the lock of rank {rank}"
            )));
        }
        let mut guard =
            LockGuard { window: self, ep, rank, data, lock, added: 0, is_listed: false };
        match how {
            Lock::Shared => guard.take_shared(),
            Lock::Exclusive => guard.take_exclusive(),
        }
        .map(|()| guard)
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
}

impl LockGuard<'_> {
    /// The part that is locked.
    pub fn remote(&self) -> Remote {
        self.data
    }

    /// Waits until this rank's operations on the part are visible, and gives up the lock.
    pub fn unlock(mut self) -> Result<()> {
        self.give_up()
    }

    fn give_up(&mut self) -> Result<()> {
        let flushed = self.ep.flush(Flush::Peer(self.data.owner()));
        let released = self.add(self.added.wrapping_neg());
        self.added = 0;
        flushed.and(released).and(self.list(false))
    }

    fn add(&mut self, amount: u64) -> Result<u64> {
        let old = if amount == 0 { 0 } else { self.ep.fetch_add(self.lock.at(0), amount)? };
        self.added = self.added.wrapping_add(amount);
        Ok(old)
    }

    fn list(&mut self, is_listed: bool) -> Result<()> {
        match std::mem::replace(&mut self.is_listed, is_listed) == is_listed {
            true => Ok(()),
            false => self
                .ep
                .put(self.lock.at(HOLDERS + self.window.group.rank()), &[u8::from(is_listed)]),
        }
    }

    /// Reads the word until `is_over` accepts it.
    fn wait(&mut self, is_over: fn(u64) -> bool) -> Result<u64> {
        let mut pause = Duration::from_micros(1);
        loop {
            let word = self.ep.fetch_add(self.lock.at(0), 0u64)?;
            if is_over(word) {
                return Ok(word);
            }
            self.ep.idle(pause);
            pause = (2 * pause).min(LONGEST_WAIT);
            if pause == LONGEST_WAIT {
                self.check_holders()?;
            }
        }
    }

    fn holders(&mut self) -> Result<Vec<usize>> {
        let mut readers = vec![0u8; self.window.group.size()];
        self.ep.get(self.lock.at(HOLDERS), &mut readers)?;
        let writer = (self.ep.fetch_add(self.lock.at(0), 0u64)? / WRITER).checked_sub(1);
        Ok((0..readers.len())
            .filter(|&rank| readers[rank] != 0 || Some(rank as u64) == writer)
            .collect())
    }

    fn check_holders(&mut self) -> Result<()> {
        for rank in self.holders()? {
            // The second look rules out a holder that let go and then left in good order.
            if let Err(lost) = self.ep.watch(self.window.group.peer(rank))
                && self.holders()?.contains(&rank)
            {
                let text = format_args!("a window's lock will never be given up: {lost}");
                return Err(
                    Error::new(ErrorKind::Poisoned, text).with_peer(self.window.group.peer(rank))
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
        let (mine, mut expected) = ((self.window.group.rank() as u64 + 1) * WRITER, 0);
        loop {
            match self.ep.compare_swap(self.lock.at(0), expected, expected + mine)? {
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
