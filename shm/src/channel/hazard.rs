//! Keeps the owner of a segment from reusing it while a peer is loading or storing through a key.
//!
//! It works like a hazard pointer. The peer publishes the key, and then checks that the key is valid
//! and the channel open. The owner revokes or closes, runs the heavy barrier, and then reads what each
//! peer has published. At least one of the two sees the other.

use std::sync::Arc;

use super::{
    end::ShmChannel,
    local::ShmLocal,
    memory::PeerMappings,
    ready_set::EVENTS_BIT,
    sync::{AtomicU64, Ordering, fence, light_fence},
};

/// Why a key cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyRefusal {
    /// Its owner has closed the channel, or died.
    Gone,
    /// Its owner has revoked it.
    Revoked,
}

/// A use of one of the peer's keys, which holds up its revocation until it is [left](Self::leave).
#[must_use]
pub struct KeyHazard<'a> {
    active_key: &'a AtomicU64,
}

impl<'a> KeyHazard<'a> {
    /// Starts to use `key`, which is not zero. `is_valid` loads the owner's record of it.
    #[inline(always)]
    pub fn enter(
        channel: &'a ShmChannel,
        key: u64,
        is_valid: impl FnOnce() -> bool,
    ) -> Result<Self, KeyRefusal> {
        // A put may be the signal that earlier reads and writes are done. This is free on x86.
        fence(Ordering::Release);
        let hazard = Self { active_key: &channel.ours().active_key };
        hazard.active_key.store(key, Ordering::Release);
        if channel.is_fenced() {
            std::hint::cold_path();
            fence(Ordering::SeqCst);
        }
        light_fence();
        let is_open = channel.theirs().gone.load(Ordering::Relaxed) == 0;
        if is_open && is_valid() {
            return Ok(hazard);
        }
        std::hint::cold_path();
        hazard.leave(false);
        Err(if is_open { KeyRefusal::Revoked } else { KeyRefusal::Gone })
    }

    /// With `publish`, what was written is visible before whatever this thread reads next. What was
    /// read always comes before what it does next, since a get may have fetched a signal.
    #[inline(always)]
    pub fn leave(self, publish: bool) {
        if publish {
            fence(Ordering::SeqCst);
        } else {
            fence(Ordering::Acquire);
        }
        self.active_key.store(0, Ordering::Release);
    }
}

/// The owner's search for peers that are still using revoked keys. One barrier serves many keys.
#[derive(Default)]
pub struct RevocationScan {
    needs_barrier: bool,
}

impl RevocationScan {
    /// Notes that the record of a key has just been made invalid.
    pub fn note_revoked(&mut self) {
        self.needs_barrier = true;
    }

    /// The keys that the peers on `channels`, which must be all that are open, are using. Any other
    /// that has been noted will never be used again. Returns `None` if that cannot be told yet.
    pub fn active_keys<'a>(
        &mut self,
        local: &ShmLocal,
        channels: impl Iterator<Item = &'a ShmChannel>,
    ) -> Option<impl Iterator<Item = u64>> {
        if self.needs_barrier && !local.barrier() {
            return None;
        }
        self.needs_barrier = false;
        // A peer can be using a key before the event of its connection has been taken.
        if local.ready_set().is_set(EVENTS_BIT) {
            // Peers can write the set. A bit that its summary does not show would never be taken.
            let _is_asleep = local.ready_set().set(EVENTS_BIT);
            return None;
        }
        let keys = channels.map(|channel| channel.theirs().active_key.load(Ordering::Acquire));
        Some(keys.filter(|&key| key != 0))
    }
}

/// A peer that was, or may have been, using a key when its channel was closed. It outlives the channel.
pub struct HazardWatch {
    peer: Arc<PeerMappings>,
    active_key: Option<u64>,
}

impl HazardWatch {
    /// Looks at a channel that has just been [closed](ShmChannel::close). Returns `None` if its peer
    /// will never use a key again.
    pub fn after_close(local: &ShmLocal, channel: &ShmChannel) -> Option<Self> {
        if channel.is_peer_gone() {
            return None;
        }
        let active_key =
            local.barrier().then(|| channel.theirs().active_key.load(Ordering::Acquire));
        (active_key != Some(0)).then(|| Self { peer: channel.peer().clone(), active_key })
    }

    /// The key that the peer was using, or `None` if the barrier failed, so that it may be any.
    pub fn active_key(&self) -> Option<u64> {
        self.active_key
    }

    /// Whether the peer is known to have finished its access.
    pub fn has_left(&self) -> bool {
        let flags = &self.peer.theirs().flags;
        flags.gone.load(Ordering::Acquire) != 0
            || self.active_key.is_some() && flags.active_key.load(Ordering::Acquire) == 0
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_ready_set_does_not_hold_a_revocation_up_for_ever() {
        let local = ShmLocal::detached();
        let _is_asleep = local.ready_set().set(EVENTS_BIT);
        local.ready_set().erase_summary();
        let mut scan = RevocationScan::default();
        assert!(scan.active_keys(&local, std::iter::empty()).is_none());
        local.ready_set().drain(|_| {});
        assert!(scan.active_keys(&local, std::iter::empty()).is_some());
    }
}
