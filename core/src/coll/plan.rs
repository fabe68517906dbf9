//! One rank's steps in a collective, and the means of writing them down.

use std::ops::Range;

use super::group::Members;
use crate::{
    Peer,
    buffer::{Area, Extent},
};

/// Messages between two ranks match in the order of their steps. A plan that can run names each member by
/// its [`Peer`], so that no step looks one up. A user's schedule names it by its rank.
#[derive(Clone, Copy, Debug)]
pub(super) enum PlanStep<Member = Peer> {
    Send {
        to: Member,
        data: Extent,
    },
    Receive {
        from: Member,
        into: Extent,
        /// Whether only receives come between it and a wait, so that to spin for it delays nothing.
        is_awaited: bool,
    },
    /// Combines a message into `sum`. It lands in `spare` first, unless it can be read where it is.
    Absorb {
        from: Member,
        spare: Extent,
        sum: Extent,
    },
    Copy {
        from: Extent,
        to: Extent,
    },
    /// The left side takes the result.
    Combine {
        left: Extent,
        right: Extent,
    },
    AwaitReceives,
    AwaitAll,
}

impl PlanStep<u32> {
    /// This step with its ranks turned into the peers of a group.
    pub(super) fn among(self, members: &Members) -> PlanStep {
        let peer = |rank: u32| members.peer(rank as usize);
        match self {
            Self::Send { to, data } => PlanStep::Send { to: peer(to), data },
            Self::Receive { from, into, is_awaited } => {
                PlanStep::Receive { from: peer(from), into, is_awaited }
            }
            Self::Absorb { from, spare, sum } => PlanStep::Absorb { from: peer(from), spare, sum },
            Self::Copy { from, to } => PlanStep::Copy { from, to },
            Self::Combine { left, right } => PlanStep::Combine { left, right },
            Self::AwaitReceives => PlanStep::AwaitReceives,
            Self::AwaitAll => PlanStep::AwaitAll,
        }
    }
}

/// One rank's steps, and the scratch memory that they need.
#[derive(Clone, Debug)]
pub(super) struct StepPlan<Member = Peer> {
    pub(super) steps: Vec<PlanStep<Member>>,
    pub(super) scratch: usize,
    /// Whether the scratch memory is to be registered, so that peers read it themselves.
    pub(super) shares_scratch: bool,
}

impl<Member> Default for StepPlan<Member> {
    fn default() -> Self {
        Self { steps: Vec::new(), scratch: 0, shares_scratch: false }
    }
}

impl<Member> StepPlan<Member> {
    pub(super) fn clear(&mut self) {
        self.steps.clear();
        self.scratch = 0;
        self.shares_scratch = false;
    }

    pub(super) fn push(&mut self, step: PlanStep<Member>) {
        if matches!(step, PlanStep::AwaitAll | PlanStep::AwaitReceives) {
            for earlier in self.steps.iter_mut().rev() {
                let PlanStep::Receive { is_awaited, .. } = earlier else { break };
                *is_awaited = true;
            }
        }
        self.steps.push(step);
    }
}

/// How some bytes are divided among the ranks.
#[derive(Clone, Copy)]
pub(super) enum Blocks<'a> {
    /// As evenly as whole elements of `unit` bytes allow.
    Even { len: usize, unit: usize, ranks: usize },
    /// Where each block starts, and the last one ends.
    Listed(&'a [usize]),
}

impl Blocks<'_> {
    pub(super) fn start(self, rank: usize) -> usize {
        match self {
            Self::Even { len, unit, ranks } => {
                (len / unit / ranks * rank + rank.min(len / unit % ranks)) * unit
            }
            Self::Listed(starts) => starts[rank],
        }
    }

    pub(super) fn of(self, ranks: Range<usize>) -> Range<usize> {
        self.start(ranks.start)..self.start(ranks.end)
    }

    pub(super) fn one(self, rank: usize) -> Range<usize> {
        self.of(rank..rank + 1)
    }
}

/// Writes the steps of one rank of a team, which is the group or some of its ranks.
pub(super) struct PlanBuilder<'a> {
    plan: &'a mut StepPlan,
    members: &'a Members,
    /// The team's ranks in the group, unless it is all of them.
    team: Option<&'a [u32]>,
    /// This rank's number in the team.
    pub(super) me: usize,
    pub(super) size: usize,
    pub(super) commutes: bool,
}

impl<'a> PlanBuilder<'a> {
    pub(super) fn new(plan: &'a mut StepPlan, members: &'a Members, commutes: bool) -> Self {
        Self { plan, members, team: None, me: members.rank(), size: members.size(), commutes }
    }

    /// The builder for some of the group's ranks, which are in order, if this rank is among them.
    pub(super) fn among<'b>(&'b mut self, team: &'b [u32]) -> Option<PlanBuilder<'b>> {
        let me = team.binary_search(&(self.me as u32)).ok()?;
        Some(PlanBuilder {
            plan: self.plan,
            members: self.members,
            team: Some(team),
            me,
            size: team.len(),
            commutes: self.commutes,
        })
    }

    fn peer(&self, member: usize) -> Peer {
        self.members.peer(self.team.map_or(member, |team| team[member] as usize))
    }

    /// The member that is `distance` further on round the ring.
    pub(super) fn after(&self, distance: usize) -> usize {
        (self.me + distance) % self.size
    }

    /// The member that is `distance` further back.
    pub(super) fn before(&self, distance: usize) -> usize {
        (self.me + self.size - distance % self.size) % self.size
    }

    /// The powers of two that are less than the team's size.
    pub(super) fn doublings(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (0..self.size.next_power_of_two().ilog2()).map(|bit| 1 << bit)
    }

    /// Sets aside `len` bytes of scratch memory, from the start of a cache line.
    pub(super) fn scratch(&mut self, len: usize) -> Extent {
        let start = self.plan.scratch.next_multiple_of(64);
        self.plan.scratch = start + len;
        Extent { area: Area::Scratch, start, len }
    }

    /// Has the scratch memory registered, so that peers read it themselves.
    pub(super) fn share_scratch(&mut self) {
        self.plan.shares_scratch = true;
    }

    pub(super) fn send(&mut self, to: usize, data: Extent) {
        self.plan.push(PlanStep::Send { to: self.peer(to), data });
    }

    pub(super) fn receive(&mut self, from: usize, into: Extent) {
        self.plan.push(PlanStep::Receive { from: self.peer(from), into, is_awaited: false });
    }

    /// Combines a message into `sum`, and waits for that but for no send.
    pub(super) fn absorb(&mut self, from: usize, spare: Extent, sum: Extent) {
        let spare = spare.part(0..sum.len);
        self.plan.push(PlanStep::Absorb { from: self.peer(from), spare, sum });
        self.plan.push(PlanStep::AwaitReceives);
    }

    pub(super) fn wait(&mut self) {
        self.plan.push(PlanStep::AwaitAll);
    }

    /// Sends and receives, and waits for both.
    pub(super) fn exchange(
        &mut self,
        (to, outgoing): (usize, Extent),
        (from, incoming): (usize, Extent),
    ) {
        self.send(to, outgoing);
        self.receive(from, incoming);
        self.wait();
    }

    pub(super) fn copy(&mut self, from: Extent, to: Extent) {
        assert_eq!(from.len, to.len);
        if from != to && from.len > 0 {
            self.plan.push(PlanStep::Copy { from, to });
        }
    }

    /// Combines `theirs` into `ours`, on the left if it `comes_first`. It may be overwritten.
    pub(super) fn merge(&mut self, ours: Extent, theirs: Extent, comes_first: bool) {
        assert_eq!(ours.len, theirs.len);
        if ours.len > 0 && comes_first {
            self.plan.push(PlanStep::Combine { left: theirs, right: ours });
            self.copy(theirs, ours);
        } else if ours.len > 0 {
            self.plan.push(PlanStep::Combine { left: ours, right: theirs });
        }
    }
}
