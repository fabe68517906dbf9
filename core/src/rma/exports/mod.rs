//! An owner's segments and the keys to them, from granting to the moment when no peer can be using one.
//!
//! A peer that maps a segment checks the key's record before each access, and publishes the key for the
//! length of that access. So revoking waits only for accesses that are under way. A peer that goes through
//! its NIC must acknowledge the revocation instead, before the key's MR is deregistered.

mod exported_key;
mod quarantine;
mod revocation;
mod segments;
mod served;

use std::sync::{Arc, Weak};

use hashbrown::{HashMap, HashSet};
use matchwire_transport::{Bytes, EndpointId, Fence, Heap, random};

pub(super) use self::{
    exported_key::ExportedKey,
    served::{ServedKey, ServedKeys},
};
use self::{
    exported_key::LOCK_OFFSET,
    quarantine::Quarantine,
    revocation::{Revocations, RevokedKey},
    segments::Segments,
};
use super::{
    Key, Rights,
    key::{Grantee, KeyAttributes},
    key_frames::KeyFrames,
    local_target::LocalTarget,
    lock::Lock,
    record::RECORD_BYTES,
};
use crate::{
    Atomics, Envelope, Error, ErrorKind, Peer, Result, Segment, SegmentRange, Sharing,
    buffer::{Backing, Store},
    conn::{Connections, EndedLink, Kind, Violation},
    context::Context,
    drop_queue::{DropQueue, DropSignal},
    request::{RequestIndex, State},
};

/// Some of this endpoint's keys.
#[derive(Clone, Copy, Debug)]
pub enum Keys {
    Named(u64),
    /// All those of the segment with this id.
    OfSegment(usize),
}

impl Keys {
    /// Just `key`, if the endpoint `me` granted it.
    pub(crate) fn granted_by(me: EndpointId, key: &Key) -> Result<Self> {
        if key.owner != me {
            return Err(Error::invalid("only the endpoint that granted a key can revoke it"));
        }
        Ok(Self::Named(key.id))
    }
}

pub(crate) struct Exports {
    /// The memory of the keys' records and of the segments' locks.
    records: Heap,
    valid: HashMap<u64, ExportedKey>,
    served: ServedKeys,
    /// The keys, valid or revoked, among whose holders each peer is.
    held_by: HashMap<Peer, HashSet<u64>>,
    /// The valid keys that are for each peer alone.
    granted_to: HashMap<Peer, HashSet<u64>>,
    revocations: Revocations,
    segments: Segments,
    quarantine: Quarantine,
    dropped: Arc<DropQueue<Weak<Store>>>,
    /// How many MRs have been registered.
    registrations: u64,
}

/// Granting.
impl Exports {
    pub(super) fn new(drops: &Arc<DropSignal>) -> Self {
        Self {
            records: Heap::for_records(),
            valid: HashMap::new(),
            served: ServedKeys::default(),
            held_by: HashMap::new(),
            granted_to: HashMap::new(),
            revocations: Revocations::default(),
            segments: Segments::default(),
            quarantine: Quarantine::new(drops),
            dropped: DropQueue::new(drops),
            registrations: 0,
        }
    }

    /// Makes a segment of `bytes`. It takes their `backing` if it succeeds.
    ///
    /// # Safety
    ///
    /// Foreign bytes must stay readable and writable for as long as the segment or any of its keys lasts.
    pub(crate) unsafe fn make_segment(
        &mut self,
        bytes: Bytes,
        backing: &mut Backing,
        sharing: Sharing,
    ) -> Result<Segment> {
        let lock = self.records.allocate(RECORD_BYTES)?;
        let store =
            Store { bytes, backing: std::mem::take(backing), lock, sharing, quarantines: 0.into() };
        Ok(Segment::new(store, self.dropped.clone()))
    }

    pub(crate) fn check_own(&self, segment: &Segment) -> Result<()> {
        self.dropped.check_owner(&segment.drops, "made the segment")
    }

    pub(crate) fn grant(
        &mut self,
        conn: &mut Connections,
        range: &SegmentRange,
        rights: Rights,
        grantee: Option<Peer>,
    ) -> Result<Key> {
        let store = range.store.clone();
        if rights != Rights::READ {
            store.check_writable()?;
        }
        let id_of = |peer| {
            conn.peers().check(peer)?;
            conn.watch(peer)?;
            conn.peers()
                .id_of(peer)
                .ok_or_else(|| Error::invalid("a key cannot be granted to the null peer"))
        };
        let grantee_id = grantee.map(id_of).transpose()?;
        let sharing = store.sharing;
        let bytes = Bytes { ptr: range.as_ptr(), len: range.len() };
        let network = conn.mr_network().filter(|_| !sharing.node_only && bytes.len > 0);
        let has_nic_atomics = sharing.atomics == Atomics::AddAndCompare
            && network.is_some_and(|network| conn.has_atomics(network));
        let attributes = KeyAttributes {
            len: bytes.len,
            rights,
            sharing,
            base_low_bits: bytes.ptr.addr() as u8,
            has_nic_atomics,
            grantee: Grantee::of(grantee_id),
        };
        let key_id = u64::from_le_bytes(random()?) | 1;
        let record = self.records.allocate(RECORD_BYTES)?;
        let mut mr = None;
        if let Some(network) = network.filter(|_| !attributes.mr_access().is_empty()) {
            let access = attributes.mr_access();
            let is_of_arena = range.span().contiguous_in_arena().is_some();
            // SAFETY: the key, and then the quarantine, keeps the segment until the MR is deregistered.
            mr = match unsafe { conn.register_mr(network, bytes, access, is_of_arena) } {
                Ok(mr) => Some(mr),
                // Linux will not pin some mappings of files. Accesses through such a key are emulated.
                Err(_) if store.backing.owner.is_some() && !has_nic_atomics => None,
                Err(error) => return Err(error),
            };
            self.registrations += u64::from(mr.is_some());
        }
        let lock = store.lock.ptr().wrapping_add(LOCK_OFFSET);
        let target = LocalTarget::new(bytes.ptr, lock, sharing.atomics);
        self.segments.add_key(&store, key_id);
        let key =
            ExportedKey { attributes, target, record, mr, holders: HashSet::new(), grantee, store };
        if let Some(grantee) = grantee {
            self.granted_to.entry(grantee).or_default().insert(key_id);
        }
        let mapped_record = key.publish(conn, key_id, range);
        let registered_record = mr.and_then(|mr| conn.register_beside(mr, key.record.place()));
        self.valid.insert(key_id, key);
        let nic = mr
            .filter(|_| has_nic_atomics)
            .and_then(|mr| Some((conn.local_atomics(mr)?, mr.start())));
        self.served
            .lock()
            .insert(key_id, ServedKey { attributes, target, nic, grantee: grantee_id });
        Ok(Key {
            owner: conn.peers().id(),
            id: key_id,
            attributes,
            mapped_record,
            registered_record,
        })
    }

    /// Frees a segment's lock, if a peer has died in the middle of an accumulate on it.
    pub(crate) fn recover(&self, conn: &Connections, segment: &Segment) -> Result<()> {
        self.check_own(segment)?;
        // SAFETY: the segment's block has a lock there, which is only ever used atomically.
        let lock = unsafe { &*segment.store.lock.ptr().wrapping_add(LOCK_OFFSET).cast::<Lock>() };
        if lock.clear_poison(conn.own_signer()) {
            return Ok(());
        }
        let text =
            "a peer was cut off in the middle of an accumulate on the segment, and may yet go on";
        Err(Error::new(ErrorKind::Busy, text))
    }

    pub(super) fn valid(&self, key_id: u64) -> Option<&ExportedKey> {
        self.valid.get(&key_id)
    }

    /// The key with this name, if it is valid or may still be in use.
    fn find(&self, key_id: u64) -> Option<&ExportedKey> {
        self.valid(key_id).or_else(|| self.revocations.get(key_id))
    }

    fn all(&self) -> impl Iterator<Item = &ExportedKey> {
        self.valid.values().chain(self.revocations.iter())
    }

    pub(super) fn has_keys(&self) -> bool {
        !self.valid.is_empty() || !self.revocations.is_empty()
    }

    pub(super) fn registrations(&self) -> u64 {
        self.registrations
    }

    pub(super) fn served(&self) -> &ServedKeys {
        &self.served
    }
}

impl Drop for Exports {
    fn drop(&mut self) {
        self.served.lock().clear();
    }
}

/// Revoking.
impl Exports {
    /// Notes that a peer's NIC is about to use a key's MR, and tells the peer if it must not.
    pub(super) fn add_holder(
        &mut self,
        cx: &mut Context,
        frames: &mut KeyFrames,
        holder: Peer,
        key_id: u64,
    ) -> Result<(), Violation> {
        if self.find(key_id).is_some_and(|key| key.grantee.is_some_and(|grantee| grantee != holder))
        {
            return frames.refuse(cx, holder, key_id);
        } else if let Some(key) = self.valid.get_mut(&key_id) {
            key.holders.insert(holder);
        } else if let Some(revoked) = self.revocations.get_mut(key_id) {
            if revoked.key.holders.insert(holder) {
                frames.send(cx, holder, Kind::Revoke, key_id);
            }
        } else {
            return frames.refuse(cx, holder, key_id);
        }
        self.held_by.entry(holder).or_default().insert(key_id);
        Ok(())
    }

    /// Notes that a peer's NIC has finished with a key's MR, or that the peer is lost.
    pub(super) fn remove_holder(&mut self, cx: &mut Context, holder: Peer, key_id: u64) {
        if let Some(key_ids) = self.held_by.get_mut(&holder) {
            key_ids.remove(&key_id);
        }
        match self.valid.get_mut(&key_id) {
            Some(key) => _ = key.holders.remove(&holder),
            None => self.revocations.remove_holder(cx, holder, key_id),
        }
    }

    /// Refuses every access through a key that has not begun.
    fn revoke_one(&mut self, cx: &mut Context, frames: &mut KeyFrames, key_id: u64) {
        let Some(key) = self.valid.remove(&key_id) else { return };
        self.served.lock().remove(&key_id);
        key.record().revoke();
        if let Some(key_ids) = key.grantee.and_then(|grantee| self.granted_to.get_mut(&grantee)) {
            key_ids.remove(&key_id);
        }
        for &holder in &key.holders {
            frames.send(cx, holder, Kind::Revoke, key_id);
        }
        self.segments.revoke_key(&key.store, key_id);
        self.revocations.add(cx, key_id, key);
    }

    fn revoke(&mut self, cx: &mut Context, frames: &mut KeyFrames, keys: Keys) {
        match keys {
            Keys::Named(key_id) => self.revoke_one(cx, frames, key_id),
            Keys::OfSegment(segment) => {
                for key_id in self.segments.valid_keys(segment) {
                    self.revoke_one(cx, frames, key_id);
                }
            }
        }
    }

    pub(super) fn revoke_all(&mut self, cx: &mut Context, frames: &mut KeyFrames) {
        for key_id in Vec::from_iter(self.valid.keys().copied()) {
            self.revoke_one(cx, frames, key_id);
        }
    }

    /// Revokes the keys that were granted to a peer which is lost.
    pub(super) fn revoke_grants(
        &mut self,
        cx: &mut Context,
        frames: &mut KeyFrames,
        grantee: Peer,
    ) {
        for key_id in self.granted_to.remove(&grantee).unwrap_or_default() {
            self.revoke_one(cx, frames, key_id);
        }
    }

    /// Revokes some keys, and has a request end once no peer can be using them.
    pub(super) fn start_revoking(
        &mut self,
        cx: &mut Context,
        frames: &mut KeyFrames,
        index: RequestIndex,
        keys: Keys,
    ) {
        self.revoke(cx, frames, keys);
        let request = &mut cx.requests[index];
        request.state = State::Revoking;
        request.envelope = Envelope::NULL;
        let waiters = match keys {
            Keys::Named(key_id) => {
                self.revocations.get_mut(key_id).map(|revoked| &mut revoked.waiters)
            }
            Keys::OfSegment(segment) => self.segments.waiters(segment),
        };
        match waiters {
            Some(waiters) => waiters.push(&cx.requests, index),
            None => cx.requests.finish(index),
        }
    }

    /// Frees the revoked keys that nobody is using, and returns whether there were any.
    fn free_unused(&mut self, cx: &mut Context) -> bool {
        let mut moved = false;
        self.revocations.take_unused(cx, |cx, RevokedKey { key, mut waiters, .. }| {
            if let Some(mr) = key.mr {
                self.quarantine.deregister(&mut cx.conn, &mut self.segments, mr, &key.store);
            }
            waiters.finish(&mut cx.requests);
            self.segments.unpin(&mut cx.requests, key.store);
            moved = true;
        });
        moved
    }

    /// Goes on with revocations and quarantines, and returns whether any ended.
    pub(super) fn poll(&mut self, cx: &mut Context) -> bool {
        self.free_unused(cx) | self.quarantine.watch_cut_peers(cx, &mut self.segments)
    }

    /// Whether a peer has yet to leave a direct access.
    pub(super) fn is_waiting(&self) -> bool {
        self.revocations.awaits_hazards() || self.quarantine.has_cut_peers()
    }

    pub(super) fn wants_ticks(&self) -> bool {
        self.quarantine.has_stuck_mrs()
    }

    pub(super) fn tick(&mut self, cx: &mut Context) {
        self.quarantine.retry_stuck_mrs(cx, &mut self.segments);
    }

    pub(super) fn take_dropped(&mut self, cx: &mut Context, frames: &mut KeyFrames) {
        for store in self.dropped.take() {
            // The weak reference keeps any other segment from having the same id.
            self.revoke(cx, frames, Keys::OfSegment(store.as_ptr().addr()));
        }
        self.quarantine.take_passed(cx, &mut self.segments);
    }
}

/// Transfers that outlast their links.
impl Exports {
    /// Quarantines a segment that was the sink of a transfer which may go on until `fence`.
    pub(super) fn quarantine_sink(&mut self, store: Arc<Store>, fence: Fence) {
        self.quarantine.until_fence(&mut self.segments, vec![store], fence);
    }

    /// Quarantines the segments that the peer of an ended link may still touch, and counts its MRs as given
    /// up. Returns whether it may be in the middle of a direct access.
    pub(super) fn link_ended(
        &mut self,
        cx: &mut Context,
        holder: Option<Peer>,
        ended: &EndedLink,
    ) -> bool {
        let is_running = self.quarantine_direct_access(cx, ended);
        let key_ids = holder.and_then(|holder| self.held_by.remove(&holder)).unwrap_or_default();
        if let Some(fence) = &ended.unfenced.writes {
            if ended.unfenced.has_unread_frames {
                // An `MrAttach` may be among those frames, so the peer may hold any MR.
                let stores = stores_of(self.all().filter(|key| key.mr.is_some()));
                self.quarantine.until_fence(&mut self.segments, stores, fence.clone());
            }
            if !fence.has_passed() {
                let stores = stores_of(key_ids.iter().filter_map(|&key_id| self.find(key_id)));
                self.quarantine.until_fence(&mut self.segments, stores, fence.clone());
            }
        }
        if let Some(holder) = holder {
            for key_id in key_ids {
                self.remove_holder(cx, holder, key_id);
            }
        }
        is_running
    }

    fn quarantine_direct_access(&mut self, cx: &mut Context, ended: &EndedLink) -> bool {
        if !self.has_keys() {
            return false;
        }
        let Some(peer) = cx.conn.watch_cut_peer(ended) else { return false };
        let stores = match peer.active_key() {
            Some(key_id) => stores_of(self.find(key_id)),
            None => stores_of(self.all()),
        };
        if stores.is_empty() {
            return false;
        }
        let fence = ended.unfenced.writes.clone();
        self.quarantine.until_peer_leaves(cx, &mut self.segments, stores, fence, peer);
        true
    }

    pub(super) fn free_keys_at_close(&mut self, cx: &mut Context) -> bool {
        self.revocations.expect_no_more_holders();
        self.free_unused(cx);
        !self.revocations.awaits_hazards()
    }

    /// Leaves what could not be freed to its fences, or leaks it.
    pub(super) fn abandon(&mut self, cx: &mut Context) {
        for key in self.revocations.iter() {
            key.store.quarantine_forever();
        }
        self.quarantine.hand_over(cx, &mut self.segments);
    }
}

fn stores_of<'a>(keys: impl IntoIterator<Item = &'a ExportedKey>) -> Vec<Arc<Store>> {
    keys.into_iter().map(|key| key.store.clone()).collect()
}
