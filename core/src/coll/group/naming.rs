//! Finds a name for a group that is new to all its members, and adds the group under it.
//!
//! Each member proposes a serial number, and all claim the highest. A claim fails if another creation on
//! some rank got there first, and they then try again. Each creation then skips a distance of its own, so
//! that two seldom meet twice.

use super::{Group, GroupTable, MAX_GROUPS, Members, Report, Topology, names};
use crate::{Error, ErrorKind, Peer, coll::digest::mix};

/// What a member says of its claim. The highest of all the members' counts.
#[derive(Clone, Copy)]
pub(crate) enum Claim {
    Granted = 0,
    Contested = 1,
    NoRoom = 2,
}

impl Claim {
    pub(crate) fn from_word(word: u64) -> Self {
        match word {
            0 => Self::Granted,
            1 => Self::Contested,
            _ => Self::NoRoom,
        }
    }
}

pub(crate) fn no_room() -> Error {
    let text =
        format_args!("a member is already in {MAX_GROUPS} groups, which is the limit; drop some");
    Error::new(ErrorKind::Limit, text)
}

/// This rank's new group.
pub(crate) struct Made {
    pub(crate) group: Group,
    /// The news of its revocation, from a member that had finished making it sooner.
    pub(crate) failure: Option<(Peer, Report)>,
}

/// One rank's part in the naming of a group.
pub(in crate::coll) struct Naming {
    /// Is the same on every member, and differs between creations.
    seed: u64,
    proposal: Option<u64>,
    claimed: Option<u32>,
    attempts: u64,
}

impl Naming {
    pub(crate) fn new(seed: u64) -> Self {
        Self { seed, proposal: None, claimed: None, attempts: 0 }
    }

    pub(crate) fn propose(&mut self, groups: &mut GroupTable) -> u64 {
        *self.proposal.insert(groups.names().propose())
    }

    /// Claims a name, given the highest proposal. A rank that has made none has no objection.
    pub(crate) fn claim(&mut self, groups: &mut GroupTable, highest: u64) -> Claim {
        let skipped = mix(self.seed, self.attempts) % 4u64.pow(self.attempts.min(8) as u32);
        let serial = highest.wrapping_add(skipped);
        let name = names::name_of(serial);
        self.attempts += 1;
        let Some(proposal) = self.proposal.take() else { return Claim::Granted };
        let is_in_use = groups.named(name).is_some() || groups.is_being_made(name);
        let claim = if !groups.has_room() {
            Claim::NoRoom
        } else if !groups.names().take(serial) || is_in_use {
            Claim::Contested
        } else {
            groups.names().claim(name);
            self.claimed = Some(name);
            Claim::Granted
        };
        groups.names().withdraw(proposal);
        claim
    }

    /// Adds the group under the name that every member has granted.
    pub(crate) fn found(
        &mut self,
        groups: &mut GroupTable,
        rank: usize,
        peers: Vec<Peer>,
        topology: Option<Topology>,
    ) -> Option<Made> {
        let name = self.claimed.take()?;
        let claim = groups.names().take_claim(name)?;
        let id = groups.next_id(name);
        groups.add(Members::listed(id, rank, peers), topology);
        groups[id].farewells = claim.farewells;
        Some(Made { group: groups.handle(id), failure: claim.failure })
    }

    /// Gives up its proposal or its claim. Returns the name that it had claimed, on whose channels members
    /// that did make the group may have sent messages.
    pub(crate) fn release(&mut self, groups: &mut GroupTable) -> Option<u32> {
        if let Some(proposal) = self.proposal.take() {
            groups.names().withdraw(proposal);
        }
        let name = self.claimed.take()?;
        groups.names().take_claim(name);
        Some(name)
    }
}
