//! The calls that go on whoever fails: agreeing on a value, shrinking a group, and forming one from a list.
//!
//! Each is a [`task`] of one or more instances of a [`consensus`]. That runs in control frames ([`wire`]), so that it
//! needs neither credit nor a channel that could be revoked. A group has one [`council`] for all its tasks, and a group
//! that is being formed has one for that alone ([`formations`]).

mod consensus;
mod council;
mod formations;
mod task;
#[cfg(test)]
mod tests;
mod wire;

use std::{sync::Arc, time::Instant};

use hashbrown::{HashMap, HashSet};

use self::{
    council::Council,
    formations::{FORMING, Formations, Listing},
    task::{Founding, Goal},
};
use super::{
    MAX_GROUPS,
    digest::mix,
    group::{GroupId, GroupTable, GroupUpdate, no_room},
    roll_call::Question,
    scheduler::Scheduler,
};
use crate::{
    Envelope, Error, Group, Peer, Result,
    conn::{Connections, Violation},
    request::{RequestIndex, RequestTable, State},
};

/// Set in the key of a group's council, above its name. The board has the group's collectives under the bare name.
const OF_A_GROUP: u64 = 1 << 32;

/// What every surviving member of a group gets from [`agree`](crate::Op::agree).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Agreement {
    value: u64,
    failed: Vec<usize>,
}

impl Agreement {
    /// The bitwise AND of the values of all the members but the [failed](Self::failed) ones.
    pub fn value(&self) -> u64 {
        self.value
    }

    /// The ranks that did not take part, in order: they are lost, have closed, or have dropped the group.
    pub fn failed(&self) -> &[usize] {
        &self.failed
    }
}

/// A call that revokes, shrinks or forms a group, or agrees on a value in one.
#[derive(Clone, Debug)]
pub(crate) enum RecoveryCall {
    Revoke(GroupId),
    Agree(GroupId, u64),
    Shrink(GroupId),
    Form { peers: Vec<Peer>, label: u64 },
}

impl RecoveryCall {
    pub(crate) fn revoke(group: &Group) -> Self {
        Self::Revoke(group.id())
    }

    pub(crate) fn agree(group: &Group, value: u64) -> Self {
        Self::Agree(group.id(), value)
    }

    pub(crate) fn shrink(group: &Group) -> Self {
        Self::Shrink(group.id())
    }

    /// What a trace calls it.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Revoke(_) => "revoke_group",
            Self::Agree(..) => "agree",
            Self::Shrink(_) => "shrink",
            Self::Form { .. } => "form_group",
        }
    }
}

/// Why a peer is to be cut off.
#[derive(Clone, Copy)]
pub(crate) enum Cut {
    /// The members have agreed without it.
    Evict,
    /// They have agreed without this endpoint.
    Withdraw,
}

#[derive(Default)]
pub(super) struct Recovery {
    councils: HashMap<u64, Council>,
    /// The keys of those that had tasks when they were last looked at.
    busy: HashSet<u64>,
    formations: Formations,
    /// How many of the councils are forming groups.
    forming: usize,
}

fn key_of(group: GroupId) -> u64 {
    OF_A_GROUP | u64::from(group.name())
}

/// Whether the program may yet call on the council with a key.
fn is_wanted(groups: &GroupTable, key: u64) -> bool {
    key >> 32 == 1 && groups.named(key as u32).is_some_and(|state| state.may_start_more())
}

impl Recovery {
    pub(super) fn check(
        &self,
        groups: &GroupTable,
        conn: &Connections,
        recovery_call: &RecoveryCall,
    ) -> Result<()> {
        match recovery_call {
            RecoveryCall::Revoke(group)
            | RecoveryCall::Agree(group, _)
            | RecoveryCall::Shrink(group) => groups.get(*group).map(drop),
            RecoveryCall::Form { .. } if self.forming >= MAX_GROUPS => Err(no_room()),
            RecoveryCall::Form { peers, label } => {
                Listing::of(conn, groups.world_id(), peers, *label).map(drop)
            }
        }
    }

    /// Starts a call that has passed its check.
    pub(super) fn start(
        &mut self,
        scheduler: &mut Scheduler<'_>,
        index: RequestIndex,
        recovery_call: RecoveryCall,
    ) {
        scheduler.cx.requests[index].envelope = Envelope::NULL;
        let (key, goal) = match recovery_call {
            RecoveryCall::Revoke(group) => {
                scheduler.revoke_explicitly(group);
                return scheduler.cx.requests.finish(index);
            }
            RecoveryCall::Agree(group, value) => (key_of(group), Goal::Agree(value)),
            RecoveryCall::Shrink(group) => {
                let topology = scheduler.groups[group].topology.clone();
                (key_of(group), Goal::Shrink(Founding::new(mix(1, key_of(group)), topology)))
            }
            RecoveryCall::Form { peers, label } => match self.convene(scheduler, peers, label) {
                Ok(found) => found,
                Err(error) => return scheduler.cx.requests.fail(index, error),
            },
        };
        scheduler.cx.requests[index].state = State::Agreeing(key);
        if let Some(council) = self.council(scheduler, key) {
            council.start(scheduler, index, goal);
        }
        self.busy.insert(key);
        self.tidy(scheduler, key);
    }

    /// Makes the council that is to form a group, unless the last for these members has lost its caller.
    fn convene(
        &mut self,
        scheduler: &mut Scheduler<'_>,
        peers: Vec<Peer>,
        label: u64,
    ) -> Result<(u64, Goal)> {
        let conn = &mut scheduler.cx.conn;
        let Listing { set, order, listed, sorted } =
            Listing::of(conn, scheduler.groups.world_id(), &peers, label)?;
        let is_resumed = |key: &u64| {
            let council = self.councils.get(key);
            council
                .is_some_and(|it| !it.is_awaited() && it.listed().peers().eq(peers.iter().copied()))
        };
        let key = self.formations.last_key(set).filter(is_resumed).unwrap_or_else(|| {
            let key = self.formations.next_key(set);
            self.councils.insert(key, Council::new(conn, key, Arc::new(sorted), Arc::new(listed)));
            self.forming += 1;
            key
        });
        Ok((key, Goal::Form(Founding::new(key, None), order)))
    }

    /// The council with a key. That of a group is made when it is first needed.
    fn council(&mut self, scheduler: &mut Scheduler<'_>, key: u64) -> Option<&mut Council> {
        match self.councils.entry(key) {
            hashbrown::hash_map::Entry::Occupied(entry) => Some(entry.into_mut()),
            hashbrown::hash_map::Entry::Vacant(entry) => {
                let state = scheduler.groups.named(key as u32).filter(|_| key >> 32 == 1)?;
                let members = state.members();
                Some(entry.insert(Council::new(
                    &mut scheduler.cx.conn,
                    key,
                    members.clone(),
                    members.clone(),
                )))
            }
        }
    }

    /// Dissolves a council that nobody can want any more.
    fn tidy(&mut self, scheduler: &mut Scheduler<'_>, key: u64) {
        if is_wanted(scheduler.groups, key) {
            return;
        }
        let Some(council) = self.councils.get(&key) else { return };
        let may_be_resumed = key & FORMING != 0 && council.may_be_resumed(&scheduler.cx.conn);
        if !(council.is_awaited() || council.is_cutting() || may_be_resumed) {
            self.dissolve(scheduler, key);
        }
    }

    fn dissolve(&mut self, scheduler: &mut Scheduler<'_>, key: u64) {
        if let Some(council) = self.councils.remove(&key) {
            self.forming -= usize::from(key & FORMING != 0);
            council.dissolve(scheduler);
        }
    }

    /// The keys of the councils that `is_chosen` accepts, in an order that a simulation can repeat.
    fn select(&self, is_chosen: impl Fn(&Council) -> bool) -> Vec<u64> {
        let chosen = self.councils.iter().filter(|(_, council)| is_chosen(council));
        let mut keys = Vec::from_iter(chosen.map(|(&key, _)| key));
        keys.sort_unstable();
        keys
    }

    fn for_each(
        &mut self,
        scheduler: &mut Scheduler<'_>,
        keys: Vec<u64>,
        mut act: impl FnMut(&mut Council, &mut Scheduler<'_>),
    ) {
        for key in keys {
            if let Some(council) = self.councils.get_mut(&key) {
                act(council, scheduler);
            }
            self.tidy(scheduler, key);
        }
    }

    /// The most words in a message of the consensus with a key, which are none if this endpoint has no part in it.
    pub(super) fn most_words(&self, groups: &GroupTable, key: u64) -> usize {
        let of_group = || Some(groups.named(key as u32).filter(|_| key >> 32 == 1)?.members());
        self.councils
            .get(&key)
            .map(Council::members)
            .or_else(of_group)
            .map_or(0, |members| 2 * members.size() + 4)
    }

    /// Handles a message of a consensus.
    pub(super) fn hear(
        &mut self,
        scheduler: &mut Scheduler<'_>,
        peer: Peer,
        update: &GroupUpdate,
    ) -> Result<(), Violation> {
        let key = update.key;
        let is_closing = scheduler.tag.receiver.is_closing();
        let is_wanted = is_wanted(scheduler.groups, key);
        let council = match is_wanted && !is_closing {
            true => self.council(scheduler, key),
            false => self.councils.get_mut(&key),
        };
        let Some(council) = council else {
            // The sender asks again, once this endpoint has joined.
            let may_join = match key & FORMING {
                0 => scheduler.groups.is_being_made(key as u32),
                _ => !self.formations.has_started(key),
            };
            if is_closing || !may_join {
                wire::decline(&mut scheduler.cx.conn, peer, update);
            }
            return Ok(());
        };
        let Some(rank) = council.members().rank_of(peer) else {
            wire::decline(&mut scheduler.cx.conn, peer, update);
            return Ok(());
        };
        if !update.is_whole {
            // Its first frames came before this endpoint had joined.
            return Ok(());
        }
        let message =
            wire::decode(update, council.members().size()).ok_or(GroupUpdate::NONSENSE)?;
        council.receive(scheduler, rank, message);
        if !is_wanted {
            self.tidy(scheduler, key);
        }
        Ok(())
    }

    /// Notes that a peer is lost, or has begun to close.
    pub(super) fn peer_gone(&mut self, scheduler: &mut Scheduler<'_>, peer: Peer) {
        let keys = self.select(|council| council.members().rank_of(peer).is_some());
        self.for_each(scheduler, keys, |council, scheduler| {
            let ranks =
                council.members().rank_of(peer).into_iter().map(|rank| rank as u32).collect();
            council.note_gone(&mut scheduler.cx.conn, ranks);
            council.drive(scheduler);
        });
    }

    /// The peers that the worker is to cut off, before it calls [`resume`](Self::resume).
    pub(super) fn take_cuts(&mut self) -> Vec<(Peer, Cut)> {
        let mut cuts = Vec::new();
        for key in self.select(Council::is_cutting) {
            self.councils.entry(key).and_modify(|council| council.list_cuts(&mut cuts));
        }
        cuts
    }

    pub(super) fn resume(&mut self, scheduler: &mut Scheduler<'_>) {
        self.for_each(scheduler, self.select(|_| true), Council::resume);
    }

    /// Fails a call whose caller stops waiting.
    pub(super) fn detach(
        &mut self,
        scheduler: &mut Scheduler<'_>,
        key: u64,
        index: RequestIndex,
        error: Error,
    ) {
        if let Some(council) = self.councils.get_mut(&key) {
            council.detach(&mut scheduler.cx.requests, index, error);
        }
        self.tidy(scheduler, key);
    }

    pub(super) fn group_dropped(&mut self, scheduler: &mut Scheduler<'_>, group: GroupId) {
        self.tidy(scheduler, key_of(group));
    }

    /// Leaves every council, for an endpoint that is closing.
    pub(super) fn close(&mut self, scheduler: &mut Scheduler<'_>) {
        for key in self.select(|_| true) {
            self.dissolve(scheduler, key);
        }
    }

    pub(super) fn wants_ticks(&self) -> bool {
        !self.busy.is_empty()
    }

    pub(super) fn tick(&mut self, scheduler: &mut Scheduler<'_>, now: Instant) {
        self.busy.retain(|key| self.councils.get(key).is_some_and(Council::is_busy));
        let mut keys = Vec::from_iter(self.busy.iter().copied());
        keys.sort_unstable();
        self.for_each(scheduler, keys, |council, scheduler| council.tick(scheduler, now));
    }

    /// The ranks that a group's agreements have found to have failed.
    pub(super) fn suspects(&self, group: GroupId) -> impl Iterator<Item = usize> {
        self.councils.get(&key_of(group)).into_iter().flat_map(Council::suspects)
    }

    fn council_of(&self, requests: &RequestTable, index: RequestIndex) -> Option<&Council> {
        let State::Agreeing(key) = requests[index].state else { return None };
        self.councils.get(&key)
    }

    /// What a roll call for a request asks.
    pub(super) fn question(
        &self,
        requests: &RequestTable,
        index: RequestIndex,
    ) -> Option<Question> {
        self.council_of(requests, index)?.question(index)
    }

    /// The members that such a roll call must not name.
    pub(super) fn excused(&self, requests: &RequestTable, index: RequestIndex) -> HashSet<Peer> {
        self.council_of(requests, index).map(Council::excused).unwrap_or_default()
    }

    pub(super) fn describe(
        &self,
        conn: &Connections,
        requests: &RequestTable,
        index: RequestIndex,
    ) -> String {
        self.council_of(requests, index)
            .map(|council| council.describe(conn, index))
            .unwrap_or_default()
    }
}
