//! The MRs of peers that this endpoint's NIC uses, from attaching a key to acknowledging its revocation.
//!
//! A NIC cannot check a key's record before each access, and a WR that is refused costs the connection. So an
//! origin sends `MrAttach` first, and the owner keeps the MR registered until every such origin has answered
//! its `Revoke` with `RevokeAck`.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use hashbrown::{HashMap, HashSet, hash_map::Entry};
use matchwire_transport::{Payload, RdmaOp, RemoteAddr};

use super::outstanding::Outstanding;
use crate::{
    Peer,
    conn::{Header, Kind, Purpose, TypedWrId},
    context::{Context, PendingWork},
    rma::{
        Remote,
        denial::Denial,
        key::KeyAttributes,
        key_frames::KeyFrames,
        record::{RECORD_BYTES, RECORD_WORDS, RecordContents},
    },
};

/// Where the NIC finds a key's range, and its record.
#[derive(Clone, Copy)]
pub(in crate::rma) struct RemoteMr {
    pub(super) data: RemoteAddr,
    /// It stays readable after a revocation, so flush reads are aimed at it.
    pub(super) record: RemoteAddr,
}

/// How far the attaching of a key has got.
enum Lookup {
    /// The owner has been sent `MrAttach`, and the RDMA read of the record has yet to be posted.
    Announced,
    /// The number tells this read from that of an earlier attempt.
    Reading { serial: usize },
    /// What the record said, unless the key was not valid.
    Read(Option<RecordContents>),
}

/// A key that no access uses any more, and whose `RevokeAck` has yet to be sent.
#[derive(Clone, Copy)]
struct Unused {
    key_id: u64,
    /// How many of the puts to the owner that completed early must be visible first.
    puts: usize,
}

/// The keys of one owner.
#[derive(Default)]
struct OwnerKeys {
    /// The keys for which the owner has been sent `MrAttach`, and which have not been given up.
    lookups: HashMap<u64, Lookup>,
    /// How many accesses are running through each key that has any, apart from those that [`Latest`] counts.
    uses: HashMap<u64, usize>,
    /// The keys that were revoked or detached, and whose `RevokeAck` has yet to be sent.
    given_up: HashSet<u64>,
    /// The keys in `given_up` whose accesses have ended, oldest first.
    unused: VecDeque<Unused>,
}

/// The key of the latest access, unless that has been given up. Its accesses are counted without hashing.
#[derive(Clone, Copy)]
struct Latest {
    owner: Peer,
    key_id: u64,
    uses: usize,
}

#[derive(Default)]
pub(super) struct RemoteMrs {
    owners: HashMap<Peer, OwnerKeys>,
    latest: Option<Latest>,
    /// The owners whose unused keys the next poll looks at.
    to_review: Vec<Peer>,
    /// How many reads of records have been tried.
    reads: usize,
}

impl RemoteMrs {
    pub(super) fn forget(&mut self, owner: Peer) {
        self.owners.remove(&owner);
        self.latest.take_if(|latest| latest.owner == owner);
    }

    /// Takes the next step of attaching: sends `MrAttach`, and then reads the key's record. If that still has
    /// the key's name, the owner will find the frame before it deregisters the MR.
    pub(super) fn attach(
        &mut self,
        cx: &mut Context,
        frames: &KeyFrames,
        owner: Peer,
        key_id: u64,
        record: RemoteAddr,
    ) -> Result<Option<(KeyAttributes, RemoteMr)>, Denial> {
        let keys = self.owners.entry(owner).or_default();
        let mut tx = cx.conn.live_tx(owner);
        // The `RevokeAck` of an earlier attachment of the same key must arrive before this `MrAttach`.
        if keys.given_up.contains(&key_id)
            || frames.are_waiting_for(owner)
            || tx.link().queued_control_frames() > 0
        {
            return Ok(None);
        }
        let lookup = match keys.lookups.entry(key_id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                if tx.write_fields(Header::with_arg(Kind::MrAttach, key_id), &[]).is_err() {
                    cx.pending_work.insert(PendingWork::POLL_RMA);
                    return Ok(None);
                }
                tx.order_next();
                entry.insert(Lookup::Announced)
            }
        };
        match lookup {
            Lookup::Announced => {
                self.reads += 1;
                let work =
                    TypedWrId { offset: self.reads, ..TypedWrId::new(Purpose::Record, key_id) };
                match tx.post_unbuffered(RdmaOp::Read, record, RECORD_BYTES, work) {
                    Ok(()) => *lookup = Lookup::Reading { serial: self.reads },
                    Err(_blocked) => cx.pending_work.insert(PendingWork::POLL_RMA),
                }
                Ok(None)
            }
            Lookup::Reading { .. } => Ok(None),
            Lookup::Read(Some(contents)) => {
                Ok(Some((contents.attributes, RemoteMr { data: contents.mr, record })))
            }
            Lookup::Read(None) => {
                keys.lookups.remove(&key_id);
                Err(Denial::Revoked)
            }
        }
    }

    pub(super) fn record_read(
        &mut self,
        owner: Peer,
        work: TypedWrId,
        fetched: Option<Payload<'_>>,
    ) {
        let key_id = work.id;
        if let Some(lookup) =
            self.owners.get_mut(&owner).and_then(|keys| keys.lookups.get_mut(&key_id))
            && matches!(*lookup, Lookup::Reading { serial } if serial == work.offset)
        {
            // `words` reads little-endian, and a record is in the processor's own order.
            let decode = |(words, _): ([u64; RECORD_WORDS], _)| {
                RecordContents::decode(words.map(u64::to_le), key_id)
            };
            *lookup = Lookup::Read(fetched.and_then(Payload::words).and_then(decode));
        }
    }

    /// Notes that an access through an MR has started. [`end_use`](Self::end_use) follows.
    #[inline(always)]
    pub(super) fn begin_use(&mut self, remote: &Remote) {
        match self.latest_uses(remote) {
            Some(uses) => *uses += 1,
            None => self.begin_use_of_another(remote),
        }
    }

    #[inline(always)]
    fn latest_uses(&mut self, remote: &Remote) -> Option<&mut usize> {
        let latest = self.latest.as_mut()?;
        (latest.owner == remote.owner && latest.key_id == remote.key_id).then_some(&mut latest.uses)
    }

    #[inline(never)]
    fn begin_use_of_another(&mut self, &Remote { owner, key_id, .. }: &Remote) {
        self.retire_latest();
        let keys = self.owners.entry(owner).or_default();
        if keys.given_up.contains(&key_id) {
            *keys.uses.entry(key_id).or_default() += 1;
        } else {
            self.latest = Some(Latest { owner, key_id, uses: 1 });
        }
    }

    /// Moves the count of the latest key to its owner's table.
    fn retire_latest(&mut self) {
        if let Some(Latest { owner, key_id, uses: uses @ 1.. }) = self.latest.take() {
            *self.owners.entry(owner).or_default().uses.entry(key_id).or_default() += uses;
        }
    }

    #[inline(always)]
    pub(super) fn end_use(
        &mut self,
        pending_work: &mut PendingWork,
        outstanding: &Outstanding,
        remote: &Remote,
    ) {
        match self.latest_uses(remote) {
            Some(uses @ 1..) => *uses -= 1,
            Some(_) | None => self.end_use_in_table(pending_work, outstanding, remote),
        }
    }

    #[inline(never)]
    fn end_use_in_table(
        &mut self,
        pending_work: &mut PendingWork,
        outstanding: &Outstanding,
        remote: &Remote,
    ) {
        let Remote { owner, key_id, .. } = *remote;
        let Some(keys) = self.owners.get_mut(&owner) else { return };
        let Entry::Occupied(mut uses) = keys.uses.entry(key_id) else { return };
        *uses.get_mut() -= 1;
        if *uses.get() == 0 {
            uses.remove();
            if keys.given_up.contains(&key_id) {
                keys.unused
                    .push_back(Unused { key_id, puts: outstanding.locally_completed_puts(owner) });
                self.review(pending_work, owner);
            }
        }
    }

    /// Stops using a key, and sends `RevokeAck` as soon as the NIC has finished with its MR.
    pub(super) fn give_up(
        &mut self,
        cx: &mut Context,
        frames: &mut KeyFrames,
        outstanding: &mut Outstanding,
        owner: Peer,
        key_id: u64,
    ) {
        self.retire_latest();
        let keys = self.owners.entry(owner).or_default();
        if let Some(lookup @ Lookup::Reading { .. }) = keys.lookups.get_mut(&key_id) {
            // The read may have found the key valid a moment before.
            *lookup = Lookup::Read(None);
        } else {
            keys.lookups.remove(&key_id);
        }
        if keys.given_up.insert(key_id) && !keys.uses.contains_key(&key_id) {
            keys.unused
                .push_back(Unused { key_id, puts: outstanding.locally_completed_puts(owner) });
        }
        self.acknowledge(cx, frames, outstanding, owner);
    }

    /// Has the next poll acknowledge what it can of an owner's revocations.
    pub(super) fn review(&mut self, pending_work: &mut PendingWork, owner: Peer) {
        if self.owners.get(&owner).is_some_and(|keys| !keys.unused.is_empty()) {
            self.to_review.push(owner);
            pending_work.insert(PendingWork::POLL_RMA);
        }
    }

    /// Acknowledges the revocations that can be, and returns whether there were any.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context,
        frames: &mut KeyFrames,
        outstanding: &mut Outstanding,
    ) -> bool {
        let mut owners = std::mem::take(&mut self.to_review);
        owners.sort_unstable();
        owners.dedup();
        let mut moved = false;
        for owner in owners {
            moved |= self.acknowledge(cx, frames, outstanding, owner);
        }
        moved
    }

    fn acknowledge(
        &mut self,
        cx: &mut Context,
        frames: &mut KeyFrames,
        outstanding: &mut Outstanding,
        owner: Peer,
    ) -> bool {
        let Some(keys) = self.owners.get_mut(&owner) else { return false };
        let mut moved = false;
        while let Some(&Unused { key_id, puts }) = keys.unused.front() {
            if !outstanding.are_visible(cx, owner, puts) {
                // A flush's completion has the owner reviewed. One that was not posted must be tried again.
                if !outstanding.is_flushing(owner, puts) {
                    self.review(&mut cx.pending_work, owner);
                }
                break;
            }
            keys.unused.pop_front();
            keys.given_up.remove(&key_id);
            frames.send(cx, owner, Kind::RevokeAck, key_id);
            moved = true;
        }
        moved
    }
}
