//! Who is in the middle of a direct access, by loads and stores to a mapped segment.
//!
//! An origin publishes the key that it is using, like a hazard pointer, and signs any lock that it takes.
//! So an owner can tell when a revoked key is out of use, and anyone can tell that a lock's holder has gone.

use std::{
    ptr::NonNull,
    sync::atomic::{Ordering, fence},
};

use hashbrown::HashSet;
use matchwire_shm::{
    ConnectionEpochs, ControlSegment, Fate, HazardWatch, KeyHazard, KeyRefusal, RevocationScan,
    ready_bit,
};
use matchwire_transport::Room;

use super::{Blocked, Connections, EndedLink, Header, Link, LinkTx, Traffic, link::Path};
use crate::Peer;

/// What this endpoint writes in the locks of one owner's segments, and how it judges what others wrote.
#[derive(Clone, Copy)]
pub(crate) struct LockHolderId<'a> {
    signature: u64,
    /// The owner's connection epochs, unless it has no shm and so no other holders.
    epochs: Option<&'a ConnectionEpochs>,
}

impl<'a> LockHolderId<'a> {
    #[inline(always)]
    fn owner(epochs: Option<&'a ConnectionEpochs>) -> Self {
        Self { signature: ConnectionEpochs::OWNER, epochs }
    }

    /// The id of an owner that shares memory with nobody.
    #[cfg(test)]
    pub(crate) fn alone() -> Self {
        Self::owner(None)
    }

    /// It is never zero, and its bit 31 is clear.
    #[inline(always)]
    pub(crate) fn signature(self) -> u64 {
        self.signature
    }

    /// What has become of the holder that made a signature.
    pub(crate) fn fate_of(self, signature: u64) -> Fate {
        self.epochs.map_or(Fate::Connected, |epochs| epochs.fate(signature))
    }
}

/// What any thread needs in order to take the locks of this endpoint's own segments.
pub(crate) struct OwnerId(Option<ControlSegment>);

impl OwnerId {
    pub(crate) fn signer(&self) -> LockHolderId<'_> {
        LockHolderId::owner(self.0.as_ref().map(ControlSegment::epochs))
    }
}

/// A use of a key, which keeps its owner from finishing a revocation until it is [left](Self::leave).
#[must_use]
pub(crate) struct KeyUse<'a> {
    /// Absent for this endpoint's own key, which cannot be revoked meanwhile.
    hazard: Option<KeyHazard<'a>>,
    signer: LockHolderId<'a>,
}

impl<'a> KeyUse<'a> {
    #[inline(always)]
    pub(crate) fn signer(&self) -> LockHolderId<'a> {
        self.signer
    }

    /// Ends the use of the key. `publish` adds a full fence after what was written. What was read always gets an
    /// acquire fence, since a get may have fetched a signal.
    #[inline(always)]
    pub(crate) fn leave(self, publish: bool) {
        match self.hazard {
            Some(hazard) => hazard.leave(publish),
            None if publish => fence(Ordering::SeqCst),
            None => fence(Ordering::Acquire),
        }
    }
}

/// A peer that was, or may have been, in the middle of a direct access when its link was ended.
pub(crate) struct CutPeer {
    watch: HazardWatch,
    ready_bit: u32,
}

impl CutPeer {
    /// The key that it was using, or `None` if that may be any.
    pub(crate) fn active_key(&self) -> Option<u64> {
        self.watch.active_key()
    }

    /// Whether it is known to have finished that access.
    pub(crate) fn has_left(&self) -> bool {
        self.watch.has_left()
    }
}

impl Connections {
    /// Starts to use a key whose segment is mapped here. `is_valid` loads the owner's record of the key.
    /// Also returns the counters of the traffic with that owner. One that is closing lets accesses end, and no new one
    /// begin.
    #[inline(always)]
    pub(crate) fn enter_key(
        &mut self,
        owner: Peer,
        key: u64,
        is_new_access: bool,
        is_valid: impl FnOnce() -> bool,
    ) -> Result<(KeyUse<'_>, &mut Traffic), KeyRefusal> {
        let me = self.peers.me();
        if let Some(Link { path: Path::Shm(path), traffic, shutdown, .. }) =
            self.peers.link_mut(owner)
        {
            if is_new_access && shutdown.is_some() {
                return Err(KeyRefusal::Gone);
            }
            let channel = &path.channel;
            let signer = LockHolderId {
                signature: channel.signature(),
                epochs: Some(channel.peer_epochs()),
            };
            let hazard = KeyHazard::enter(channel, key, is_valid)?;
            return Ok((KeyUse { hazard: Some(hazard), signer }, traffic));
        }
        std::hint::cold_path();
        // A put may be the signal that earlier reads and writes are done.
        fence(Ordering::Release);
        if owner != me {
            return Err(KeyRefusal::Gone);
        }
        if !is_valid() {
            return Err(KeyRefusal::Revoked);
        }
        let signer = LockHolderId::owner(self.providers.local.epochs());
        Ok((KeyUse { hazard: None, signer }, &mut self.past_traffic.own))
    }

    /// How this endpoint takes the locks of its own segments.
    pub(crate) fn own_signer(&self) -> LockHolderId<'_> {
        LockHolderId::owner(self.providers.local.epochs())
    }

    /// What another thread needs in order to take the locks of this endpoint's own segments.
    pub(crate) fn owner_id(&self) -> OwnerId {
        OwnerId(self.providers.local.segment())
    }

    /// The keys that connected peers are using now. Any other whose revocation `scan` has noted will never
    /// be used for a direct access again. Returns `None` if that cannot be told yet.
    pub(crate) fn active_keys(&self, scan: &mut RevocationScan) -> Option<HashSet<u64>> {
        let channels = self.peers.links().filter_map(Link::channel);
        Some(scan.active_keys(&self.providers.local, channels)?.collect())
    }

    /// The peer of an ended link, unless it will never load from or store to a segment again. If
    /// [`finish_cut`](Self::finish_cut) is told that it is running, [`note_stopped`](Self::note_stopped)
    /// must follow.
    pub(crate) fn watch_cut_peer(&self, ended: &EndedLink) -> Option<CutPeer> {
        let Path::Shm(path) = &ended.path else { return None };
        if ended.has_stopped {
            return None;
        }
        let watch = HazardWatch::after_close(&self.providers.local, &path.channel)?;
        Some(CutPeer { watch, ready_bit: ready_bit(path.id) })
    }

    /// Lets others take a lock from a peer that has left its access, or died.
    pub(crate) fn note_stopped(&self, peer: CutPeer) {
        if let Some(epochs) = self.providers.local.epochs() {
            epochs.stopped(peer.ready_bit);
        }
    }
}

impl LinkTx<'_> {
    /// [`write_with`](Self::write_with), for a frame that is filled under the lock of one of this endpoint's
    /// own segments.
    #[inline]
    pub(crate) fn write_as_owner(
        &mut self,
        want: usize,
        fill: impl FnOnce(Room<'_>, LockHolderId<'_>) -> Option<(Header, usize)>,
    ) -> Result<(), Blocked> {
        let epochs = self.providers.local.epochs().map(NonNull::from_ref);
        // SAFETY: the epochs are atomics in shared memory, which the borrowed providers keep mapped.
        let signer = LockHolderId::owner(epochs.map(|epochs| unsafe { epochs.as_ref() }));
        self.write_with(want, |room| fill(room, signer))
    }
}
