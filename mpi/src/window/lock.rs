//! A shared or exclusive lock in three of a rank's words, which is taken with atomics alone.
//!
//! Writers queue by ticket, and the first of them marks the lock as wanted. Readers then hold back, but only for a while:
//! those that hold the lock may be waiting for one that does not yet.

use std::time::{Duration, Instant};

use super::Window;
use crate::{
    abi::constants::*,
    engine::waiting,
    error::{Result, ensure},
};

pub const WORDS: usize = 3;
/// It has the flags below, and under them the number of readers.
const STATE: usize = 0;
const TICKETS: usize = 1;
const SERVING: usize = 2;

const HELD: u64 = 1 << 62;
const WANTED: u64 = 1 << 61;

/// How long a reader lets writers go first.
const COURTESY: Duration = Duration::from_millis(10);
const LONGEST_REST: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub struct Lock<'a> {
    pub window: &'a Window,
    pub rank: usize,
    /// The first of its words.
    pub place: usize,
}

impl Lock<'_> {
    fn add(self, word: usize, amount: u64) -> Result<u64> {
        self.window.words.add(self.rank, self.place + word, amount)
    }

    fn replace_state(self, expected: u64, new: u64) -> Result<bool> {
        self.window.words.replace(self.rank, self.place + STATE, expected, new)
    }

    /// Tries until `attempt` succeeds, which is told how long that has taken. A rank that has failed may hold the lock.
    fn retry(self, mut attempt: impl FnMut(Duration) -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        let comm = &self.window.comm;
        while !attempt(start.elapsed())? {
            let waited = start.elapsed();
            if waited > 10 * COURTESY {
                comm.look_for_failures()?;
                let failed = comm.unacknowledged_failure();
                ensure!(
                    failed.is_none(),
                    ERR_PROC_FAILED,
                    "rank {} has failed, and may hold the lock",
                    failed.unwrap_or(0)
                );
            }
            waiting::rest((waited / 16).min(LONGEST_REST));
        }
        Ok(())
    }

    fn try_shared(self, obstacles: u64) -> Result<bool> {
        let is_free = self.add(STATE, 1)? & obstacles == 0;
        Ok(is_free || self.unlock_shared().map(|()| false)?)
    }

    pub fn lock_shared(self) -> Result<()> {
        if self.try_shared(HELD | WANTED)? {
            return Ok(());
        }
        self.retry(|waited| {
            let obstacles = if waited < COURTESY { HELD | WANTED } else { HELD };
            Ok(self.add(STATE, 0)? & obstacles == 0 && self.try_shared(obstacles)?)
        })
    }

    pub fn unlock_shared(self) -> Result<()> {
        self.add(STATE, 1u64.wrapping_neg()).map(drop)
    }

    pub fn lock_exclusive(self) -> Result<()> {
        if self.replace_state(0, HELD)? {
            return Ok(());
        }
        let ticket = self.add(TICKETS, 1)?;
        self.retry(|_| Ok(self.add(SERVING, 0)? == ticket))?;
        self.add(STATE, WANTED)?;
        self.retry(|_| self.replace_state(WANTED, HELD))?;
        self.add(SERVING, 1).map(drop)
    }

    pub fn unlock_exclusive(self) -> Result<()> {
        self.add(STATE, HELD.wrapping_neg()).map(drop)
    }
}
