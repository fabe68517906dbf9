//! The table of the keys that an endpoint has attached, and of the peers' memory that they keep mapped.

#![forbid(unsafe_code)]

use std::{cell::Cell, collections::BTreeSet, ops::RangeInclusive, sync::Arc};

use hashbrown::{HashMap, HashSet};
use matchwire_transport::{Arena, Mapping};

use super::{direct::MappedRange, remote_mrs::RemoteMr};
use crate::{
    Peer,
    rma::{Remote, Rights, key::KeyAttributes},
};

/// Looking at this many arenas costs less than the event that prompts it.
const SHORT_SWEEP: usize = 16;

/// How a key can be used.
pub(super) struct Reached {
    pub(super) attributes: KeyAttributes,
    /// The kinds of access that need no progress from the owner. The others are emulated.
    pub(super) not_emulated: Rights,
    /// Whether the others are served while the owner computes.
    pub(super) has_responder: bool,
    pub(super) direct: Option<MappedRange>,
    pub(super) mr: Option<RemoteMr>,
    pub(super) mappings: Mappings,
}

impl Reached {
    pub(super) fn emulated(attributes: KeyAttributes) -> Self {
        let mappings = Mappings::default();
        Self {
            attributes,
            not_emulated: Rights::NONE,
            has_responder: false,
            direct: None,
            mr: None,
            mappings,
        }
    }
}

/// What keeps the pointers of a direct attachment mapped.
#[derive(Default)]
pub(super) struct Mappings {
    /// Absent for this endpoint's own segment, which the exported key keeps for as long as it is valid.
    pub(super) data: Option<Arc<Mapping>>,
    /// The mappings of the key's record and of the segment's lock.
    pub(super) _records: Vec<Arc<Mapping>>,
}

pub(in crate::rma) struct Attachment {
    remote: Remote,
    reached: Reached,
    /// Whether the key is known to be revoked, so that its MR has been given up or its memory unmapped.
    is_revoked: bool,
    /// Whether the program has had a pointer into it, which stays good until it is detached.
    is_pinned: Cell<bool>,
}

impl Attachment {
    #[inline(always)]
    pub(in crate::rma) fn attributes(&self) -> &KeyAttributes {
        &self.reached.attributes
    }

    #[inline(always)]
    pub(in crate::rma) fn direct(&self) -> Option<MappedRange> {
        self.reached.direct
    }

    pub(super) fn mr(&self) -> Option<RemoteMr> {
        self.reached.mr
    }

    pub(super) fn is_revoked(&self) -> bool {
        self.is_revoked
    }
}

/// Orders the attachments by their owner, and then by their key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Label {
    owner: Peer,
    key_id: u64,
    index: u32,
}

impl Label {
    fn of(remote: &Remote) -> Self {
        Self { owner: remote.owner, key_id: remote.key_id, index: remote.index() }
    }

    /// The labels of all the attachments of an owner's keys with these names.
    fn all(owner: Peer, key_ids: RangeInclusive<u64>) -> RangeInclusive<Self> {
        let first = Self { owner, key_id: *key_ids.start(), index: 0 };
        first..=Self { owner, key_id: *key_ids.end(), index: u32::MAX }
    }
}

/// An arena of a peer, and the attachments whose segments are in it.
struct MappedArena {
    mapping: Arc<Mapping>,
    users: HashSet<u32>,
}

#[derive(Default)]
pub(super) struct Attachments {
    entries: slab::Slab<Attachment>,
    labels: BTreeSet<Label>,
    /// By the address of the mapping.
    arenas: HashMap<usize, MappedArena>,
    /// How many arenas the last sweep left.
    swept: usize,
    /// Whether an arena may have been freed since.
    needs_sweep: bool,
}

impl Attachments {
    #[inline(always)]
    pub(super) fn find(&self, remote: &Remote) -> Option<&Attachment> {
        let entry = self.entries.get(remote.index() as usize)?;
        (entry.remote.key_id == remote.key_id && entry.remote.owner == remote.owner)
            .then_some(entry)
    }

    /// Whether it is attached, and not known to be revoked.
    #[inline]
    pub(super) fn is_open(&self, remote: &Remote) -> bool {
        self.find(remote).is_some_and(|attachment| !attachment.is_revoked)
    }

    /// The first byte of a key's range, if it is mapped here. It then stays mapped until it is detached.
    pub(super) fn pin(&self, remote: &Remote) -> Option<*mut u8> {
        let attachment = self.find(remote)?;
        let direct = attachment.direct().filter(|direct| direct.is_valid(remote.key_id))?;
        attachment.is_pinned.set(true);
        Some(direct.base())
    }

    pub(super) fn insert(&mut self, owner: Peer, key_id: u64, reached: Reached) -> Remote {
        let index = self.entries.vacant_key() as u32;
        let remote = Remote::new(
            index,
            owner,
            key_id,
            reached.attributes.len,
            reached.not_emulated,
            reached.has_responder,
        );
        if let Some(mapping) = &reached.mappings.data {
            let mapped = || MappedArena { mapping: mapping.clone(), users: HashSet::new() };
            let arena = self.arenas.entry(Arc::as_ptr(mapping).addr()).or_insert_with(mapped);
            arena.users.insert(index);
        }
        self.labels.insert(Label::of(&remote));
        let is_pinned = Cell::new(false);
        self.entries.insert(Attachment { remote, reached, is_revoked: false, is_pinned });
        if self.arenas.len() > 2 * self.swept {
            self.sweep();
        }
        remote
    }

    pub(super) fn remove(&mut self, remote: &Remote) -> Option<Attachment> {
        self.find(remote)?;
        self.unmap(remote.index());
        self.labels.remove(&Label::of(remote));
        Some(self.entries.remove(remote.index() as usize))
    }

    /// Lets go of an entry's memory, after which it has no direct accesses.
    fn unmap(&mut self, index: u32) {
        let reached = &mut self.entries[index as usize].reached;
        reached.direct = None;
        let Some(mapping) = std::mem::take(&mut reached.mappings).data else { return };
        let address = Arc::as_ptr(&mapping).addr();
        if let Some(arena) = self.arenas.get_mut(&address) {
            arena.users.remove(&index);
            if arena.users.is_empty() {
                self.arenas.remove(&address);
                self.swept = self.swept.min(self.arenas.len());
            }
        }
    }

    pub(super) fn has_key(&self, owner: Peer, key_id: u64) -> bool {
        self.labels.range(Label::all(owner, key_id..=key_id)).next().is_some()
    }

    /// Notes that a key's MR may no longer be used.
    pub(super) fn mark_revoked(&mut self, owner: Peer, key_id: u64) {
        for label in self.labels.range(Label::all(owner, key_id..=key_id)) {
            self.entries[label.index as usize].is_revoked = true;
        }
    }

    /// Lets go of the memory of an owner that is lost, and has no access under way. The entries of an
    /// external peer go too, since there may be any number of those.
    pub(super) fn release(&mut self, owner: Peer, is_external: bool) {
        let labels = self.labels.range(Label::all(owner, 0..=u64::MAX));
        let entries = labels.map(|label| &self.entries[label.index as usize]);
        let unpinned = entries.filter(|entry| !entry.is_pinned.get());
        for remote in Vec::from_iter(unpinned.map(|entry| entry.remote)) {
            if is_external {
                self.remove(&remote);
            } else {
                self.unmap(remote.index());
            }
        }
    }

    /// Notes that the provider may have heard of a freed arena. A long sweep is left for the next tick.
    #[inline]
    pub(super) fn suspect_arenas(&mut self) {
        match self.arenas.len() {
            0 => {}
            1..=SHORT_SWEEP => self.sweep(),
            _ => self.needs_sweep = true,
        }
    }

    pub(super) fn needs_sweep(&self) -> bool {
        self.needs_sweep
    }

    /// Lets go of the arenas that their owners have freed, which they do only once every key to them
    /// has been revoked.
    pub(super) fn sweep(&mut self) {
        let freed = self.arenas.extract_if(|_, arena| Arena::is_retired(&arena.mapping));
        for index in Vec::from_iter(freed.flat_map(|(_, arena)| arena.users)) {
            let entry = &mut self.entries[index as usize];
            if !entry.is_pinned.get() {
                entry.is_revoked = true;
                self.unmap(index);
            }
        }
        self.arenas.shrink_to(2 * self.arenas.len());
        self.swept = self.arenas.len();
        self.needs_sweep = false;
    }
}
