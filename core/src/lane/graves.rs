//! How a process tells that the holder of a segment's lock has gone, without knowing that holder.
//!
//! Everyone who can reach a segment directly has a lane with its owner. The owner's provider counts
//! the ends of the connections on each bell, and a holder signs the lock with its bell and that count.

use std::sync::atomic::{AtomicU32, Ordering};

use super::bell::BELLS;

/// The signature of a segment's owner, whose end its peers learn from their own lanes.
pub(crate) const OWNER: u64 = 1;

/// For each bell, how many connections have ended.
#[repr(transparent)]
pub struct Graves([AtomicU32; BELLS as usize]);

impl Graves {
    fn count(&self, bell: u64) -> &AtomicU32 {
        &self.0[bell as usize % self.0.len()]
    }

    /// Notes that the connection with this bell has ended.
    pub fn dig(&self, bell: u32) {
        self.count(bell.into()).fetch_add(1, Ordering::Release);
    }

    /// The signature of the connection that has this bell now. It is never zero or [`OWNER`].
    pub(super) fn signature(&self, bell: u32) -> u64 {
        let count = self.count(bell.into()).load(Ordering::Acquire);
        u64::from(count) << 32 | u64::from(bell % BELLS) << 2 | 2
    }

    pub(crate) fn holds(&self, signature: u64) -> bool {
        signature != OWNER
            && self.count(signature >> 2).load(Ordering::Acquire) != (signature >> 32) as u32
    }
}
