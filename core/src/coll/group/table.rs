//! An endpoint's groups, and what it remembers of those that it has freed.

use std::{
    collections::VecDeque,
    ops::{Index, IndexMut, Range},
    sync::Arc,
};

use hashbrown::HashMap;
use matchwire_transport::Board;

use super::{
    Cause, Group, GroupId, GroupState, Members, Record, Report, Revocation, Topology, Usage,
    farewell, id::WORLD, names::Names, revocation::Notifier,
};
use crate::{
    Channel, Error, Peer, Result,
    conn::Connections,
    drop_queue::{DropQueue, DropSignal},
};

/// The most groups that a rank is in at once, with the whole job as one.
pub const MAX_GROUPS: usize = 1 << 12;

pub(in crate::coll) struct GroupTable {
    states: slab::Slab<GroupState>,
    /// The place of each group in `states`, by its name.
    places: HashMap<u32, usize>,
    names: Names,
    notifier: Notifier,
    /// The records of the last `MAX_GROUPS` groups that were freed, and their names, oldest first.
    records: HashMap<u32, Record>,
    freed: VecDeque<u32>,
    dropped: Arc<DropQueue<GroupId>>,
    /// Under the name of each group that has a state or a record, how many of its collectives have started.
    board: Board,
}

/// The collectives that a revocation has newly condemned, and their error.
pub(crate) struct Condemned {
    pub(crate) numbers: Range<u64>,
    pub(crate) error: Error,
}

impl GroupTable {
    /// A table that has the group of the whole job.
    pub(crate) fn new(me: Peer, ranks: u32, drops: &Arc<DropSignal>, board: Board) -> Self {
        let mut table = Self {
            states: slab::Slab::new(),
            places: HashMap::new(),
            names: Names::default(),
            notifier: Notifier::default(),
            records: HashMap::new(),
            freed: VecDeque::new(),
            dropped: DropQueue::new(drops),
            board,
        };
        table.add(Members::of_job(me, ranks), None);
        table
    }

    /// The program's handle of the whole job.
    pub(crate) fn world(&self) -> Group {
        self.handle(self.world_id())
    }

    pub(crate) fn world_id(&self) -> GroupId {
        self.states[WORLD as usize].id()
    }

    /// The program's handle of a group, which must be made only once.
    pub(super) fn handle(&self, id: GroupId) -> Group {
        Group::new(self[id].members().clone(), self.dropped.clone())
    }

    /// The groups whose last handles have been dropped since this was last called.
    pub(crate) fn take_dropped(&self) -> Vec<GroupId> {
        self.dropped.take()
    }

    pub(super) fn names(&mut self) -> &mut Names {
        &mut self.names
    }

    /// Whether this rank may claim a name for one more group.
    pub(super) fn has_room(&self) -> bool {
        self.states.len() + self.names.claim_count() < MAX_GROUPS
    }

    /// The id of the group that is added next.
    pub(super) fn next_id(&self, name: u32) -> GroupId {
        self.world_id().sibling(name, self.states.vacant_key())
    }

    pub(super) fn add(&mut self, members: Members, topology: Option<Topology>) {
        self.places.insert(members.id().name(), members.id().place());
        let published = self.board.publish(members.id().name().into());
        self.states.insert(GroupState::new(members.into(), topology, published));
    }

    /// The group that the program names, unless it has been dropped or is another endpoint's.
    #[inline(always)]
    pub(crate) fn get(&self, id: GroupId) -> Result<&GroupState> {
        let unknown =
            || Error::invalid("the group has been dropped, or belongs to another endpoint");
        let state = self.states.get(id.place());
        state.filter(|state| state.id() == id && !state.is_dropped()).ok_or_else(unknown)
    }

    /// The group with this name, unless it has been freed or is still being made.
    #[inline]
    pub(crate) fn named(&self, name: u32) -> Option<&GroupState> {
        let place = if name == WORLD { WORLD as usize } else { *self.places.get(&name)? };
        self.states.get(place)
    }

    /// The error of a message on a channel that has been revoked. The world's is the default one, on which that
    /// spares peers from outside the job. The null peer stands for any source.
    #[inline]
    pub(crate) fn message_error(&self, channel: Channel, peer: Peer) -> Option<Error> {
        let state = match Usage::of(channel) {
            Some((Usage::Messages, name)) => self.named(name)?,
            None if channel == Channel::default() => &self.states[WORLD as usize],
            Some((Usage::Collectives, _)) | None => return None,
        };
        state
            .message_error()
            .filter(|_| peer == Peer::NULL || state.members().rank_of(peer).is_some())
    }

    pub(crate) fn is_being_made(&self, name: u32) -> bool {
        self.names.is_claimed(name)
    }

    /// The record of a group that this rank has, or has freed lately.
    pub(crate) fn record(&self, name: u32) -> Option<Record> {
        self.named(name).map(GroupState::record).or_else(|| self.records.get(&name).cloned())
    }

    /// What a stall report calls the group with this name.
    pub(crate) fn describe(&self, name: u32) -> String {
        match self.named(name) {
            _ if name == WORLD => "the world".to_owned(),
            Some(state) => format!("group {name} ({} ranks)", state.members().size()),
            None => format!("group {name} (which this rank does not have)"),
        }
    }

    /// Forgets a group that has been dropped and has no collective under way, all but its record.
    pub(crate) fn free(&mut self, id: GroupId) {
        let state = self.states.remove(id.place());
        self.places.remove(&id.name());
        if self.freed.len() == MAX_GROUPS
            && let Some(oldest) = self.freed.pop_front()
        {
            self.records.remove(&oldest);
            if self.named(oldest).is_none() {
                self.board.remove(oldest.into());
            }
        }
        self.records.insert(id.name(), state.record());
        self.freed.push_back(id.name());
    }

    /// Revokes a group, and tells the other members. Returns the collectives that the caller must fail, unless the
    /// report adds nothing to an earlier one.
    #[cold]
    pub(crate) fn revoke(
        &mut self,
        conn: &mut Connections,
        id: GroupId,
        report: Report,
    ) -> Option<Condemned> {
        let state = &mut self.states[id.place()];
        let numbers = report.from..state.revoked_from();
        let is_escalation = report.cause == Cause::Revoked && state.message_error().is_none();
        if numbers.is_empty() && !is_escalation {
            return None;
        }
        let error = report.explain(conn, state.members());
        matchwire_transport::log!(warn, at = conn.me().index(), "{error}");
        let from = report.from;
        state.set_revocation(Revocation {
            from,
            error: error.clone(),
            report: Some(report.clone()),
        });
        self.notifier.spread(conn, state.members(), report);
        Some(Condemned { numbers, error })
    }

    /// Takes a peer's report, and returns the group to revoke. The report of a group that is being made is kept until
    /// it has been. One that is not from a member, about members, is ignored.
    pub(crate) fn hear_report(
        &mut self,
        peer: Peer,
        name: u32,
        report: &Report,
    ) -> Option<GroupId> {
        let is_explicit = report.cause == Cause::Revoked;
        if let Some(state) = self.named(name) {
            let members = state.members();
            let is_sound =
                report.absent.iter().chain([&report.culprit]).all(|&rank| rank < members.size())
                    && (report.from == 0 || !is_explicit);
            return members.rank_of(peer).filter(|_| is_sound).map(|_| state.id());
        }
        let claim = self.names.claim_mut(name)?;
        if is_explicit || claim.failure.as_ref().is_none_or(|(_, known)| report.from < known.from) {
            claim.failure = Some((peer, report.clone()));
        }
        None
    }

    /// Finds another way for the news of any revocation that a lost peer was to pass on.
    pub(crate) fn peer_lost(&self, conn: &mut Connections, peer: Peer) {
        self.notifier.peer_lost(conn, peer);
    }

    /// Tells a peer that has just connected of the latest revocations of its groups.
    pub(crate) fn tell_newcomer(&self, conn: &mut Connections, peer: Peer) {
        self.notifier.tell_newcomer(conn, peer);
    }

    /// Notes that a peer is closing, having finished a group's collectives below `finished`.
    pub(crate) fn hear_farewell(&mut self, peer: Peer, name: u32, finished: u64) {
        if let Some(id) = self.named(name).map(GroupState::id) {
            self[id].farewells.note(peer, finished);
        } else if let Some(claim) = self.names.claim_mut(name) {
            claim.farewells.note(peer, finished);
        }
    }

    /// Tells the connected ranks how many collectives this one has finished.
    pub(crate) fn bid_farewell(&self, conn: &mut Connections) {
        let freed = self.freed.iter().rev().filter_map(|&name| Some((name, self.record(name)?)));
        farewell::bid(conn, self.states.iter().map(|(_, state)| state), freed);
    }
}

impl Index<GroupId> for GroupTable {
    type Output = GroupState;

    #[inline(always)]
    fn index(&self, id: GroupId) -> &GroupState {
        &self.states[id.place()]
    }
}

impl IndexMut<GroupId> for GroupTable {
    #[inline(always)]
    fn index_mut(&mut self, id: GroupId) -> &mut GroupState {
        &mut self.states[id.place()]
    }
}
