//! What this rank keeps for one group.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use super::{
    Cause, Farewells, GroupId, Members, Report, Revocation, Topology, id::WORLD, roster::Roster,
};
use crate::{
    Error,
    coll::{digest::mix, tuning::Trials},
};

pub(in crate::coll) struct GroupState {
    /// A copy of the id in `members`, which every call compares with its own.
    id: GroupId,
    members: Arc<Members>,
    /// The number of the next collective.
    next: u64,
    /// A copy of `next`, on the board that the other members can read.
    published: Arc<AtomicU64>,
    /// A hash of all the calls so far, which is the same on members that have agreed on each.
    history: u64,
    /// Whether the members are agreeing on something that later collectives must wait for.
    is_held_up: bool,
    revocation: Option<Revocation>,
    /// Never true of the world, whose channel is the default one.
    is_dropped: bool,
    /// Whether the program still has a `Group` for it.
    is_held: bool,
    /// Whether a collective of it has been prepared. One of the world outlives the `Group`.
    is_prepared: bool,
    /// Absent until the job's first collective has found it out.
    pub(in crate::coll) topology: Option<Topology>,
    pub(in crate::coll) running: Roster,
    pub(in crate::coll) trials: Trials,
    pub(in crate::coll) farewells: Farewells,
}

/// How far this rank has got with a group's collectives, or had when it freed the group.
#[derive(Clone)]
pub(crate) struct Record {
    /// How many it has started.
    pub(crate) started: u64,
    pub(crate) failure: Option<Report>,
}

impl GroupState {
    pub(super) fn new(
        members: Arc<Members>,
        topology: Option<Topology>,
        published: Arc<AtomicU64>,
    ) -> Self {
        Self {
            id: members.id(),
            members,
            next: 0,
            published,
            history: 0,
            is_held_up: false,
            revocation: None,
            is_dropped: false,
            is_held: true,
            is_prepared: false,
            topology,
            running: Roster::default(),
            trials: Trials::default(),
            farewells: Farewells::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> GroupId {
        self.id
    }

    #[inline(always)]
    pub(crate) fn members(&self) -> &Arc<Members> {
        &self.members
    }

    /// How many collectives have started, which is the number of the next.
    #[inline(always)]
    pub(crate) fn started(&self) -> u64 {
        self.next
    }

    /// The hash of the digests of those.
    #[inline(always)]
    pub(crate) fn history(&self) -> u64 {
        self.history
    }

    /// Counts one more collective, and returns its number.
    #[inline(always)]
    pub(crate) fn enter(&mut self, digest: u64) -> u64 {
        self.history = mix(self.history, digest);
        self.next += 1;
        self.published.store(self.next, Ordering::Relaxed);
        self.next - 1
    }

    #[inline(always)]
    pub(crate) fn is_held_up(&self) -> bool {
        self.is_held_up
    }

    pub(crate) fn set_held_up(&mut self, is_held_up: bool) {
        self.is_held_up = is_held_up;
    }

    #[inline(always)]
    pub(crate) fn is_revoked(&self) -> bool {
        self.revocation.is_some()
    }

    /// The number of the first collective that fails, which none has unless the group is revoked.
    pub(crate) fn revoked_from(&self) -> u64 {
        self.revocation.as_ref().map_or(u64::MAX, |revocation| revocation.from)
    }

    /// The error of a collective that the group's revocation covers.
    pub(crate) fn error_of(&self, number: u64) -> Option<Error> {
        let revocation = self.revocation.as_ref()?;
        (revocation.from <= number).then(|| revocation.error.clone())
    }

    pub(crate) fn report(&self) -> Option<&Report> {
        self.revocation.as_ref()?.report.as_ref()
    }

    /// The error of the members' own messages, once the program has revoked the group on any of them.
    #[inline]
    pub(crate) fn message_error(&self) -> Option<Error> {
        self.report().filter(|report| report.cause == Cause::Revoked).and_then(|_| self.error_of(0))
    }

    pub(crate) fn set_revocation(&mut self, revocation: Revocation) {
        self.revocation = Some(revocation);
    }

    #[inline(always)]
    pub(crate) fn is_dropped(&self) -> bool {
        self.is_dropped
    }

    /// Notes that the program has dropped its last handle.
    pub(crate) fn note_handle_dropped(&mut self) {
        self.is_held = false;
        self.is_dropped = self.id.name() != WORLD;
    }

    pub(crate) fn note_prepared(&mut self) {
        self.is_prepared = true;
    }

    /// Whether the program still has the means to start a collective.
    pub(crate) fn may_start_more(&self) -> bool {
        self.is_held || self.is_prepared && !self.is_dropped
    }

    pub(super) fn record(&self) -> Record {
        Record { started: self.next, failure: self.report().cloned() }
    }
}
