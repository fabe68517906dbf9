//! One rank's steps in a collective, and the means of writing them down.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Area {
    /// The operation's buffer.
    Sink,
    /// What it was given to read.
    Source,
    Scratch,
}

/// Some bytes of an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stretch {
    pub(super) area: Area,
    pub(super) start: usize,
    pub(super) len: usize,
}

impl Stretch {
    pub(super) const EMPTY: Self = Self::whole(Area::Sink, 0);

    pub(super) const fn whole(area: Area, len: usize) -> Self {
        Self { area, start: 0, len }
    }

    pub(super) fn part(self, bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= self.len);
        Self { area: self.area, start: self.start + bytes.start, len: bytes.len() }
    }
}

/// Messages between two ranks match in the order of their steps.
#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Send(u32, Stretch),
    /// With whether nothing but receives comes between it and a wait.
    Receive(u32, Stretch, bool),
    /// Combines a message into the second stretch. It lands in the first if it must land somewhere.
    Absorb(u32, Stretch, Stretch),
    /// From, and to.
    Copy(Stretch, Stretch),
    /// The left side, which takes the result, and the right.
    Combine(Stretch, Stretch),
    AwaitReceives,
    AwaitAll,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Plan {
    pub(super) steps: Vec<Step>,
    pub(super) scratch: usize,
    /// Whether the scratch memory is to be registered, so that peers read it themselves.
    pub(super) shares_scratch: bool,
}

impl Plan {
    pub(super) fn clear(&mut self) {
        self.steps.clear();
        (self.scratch, self.shares_scratch) = (0, false);
    }

    #[inline(always)]
    pub(super) fn is_shared(&self, stretch: Stretch) -> bool {
        self.shares_scratch && stretch.area == Area::Scratch
    }

    pub(super) fn push(&mut self, step: Step) {
        if matches!(step, Step::AwaitAll | Step::AwaitReceives) {
            for earlier in self.steps.iter_mut().rev() {
                let Step::Receive(_, _, is_last) = earlier else { break };
                *is_last = true;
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
pub(super) struct Draft<'a> {
    pub(super) plan: &'a mut Plan,
    team: Option<&'a [u32]>,
    pub(super) me: usize,
    pub(super) size: usize,
    pub(super) commutes: bool,
}

impl<'a> Draft<'a> {
    pub(super) fn new(plan: &'a mut Plan, me: usize, size: usize, commutes: bool) -> Self {
        Self { plan, team: None, me, size, commutes }
    }

    /// The draft of some of the group's ranks, which are in order, if this rank is among them.
    pub(super) fn among<'b>(&'b mut self, team: &'b [u32]) -> Option<Draft<'b>> {
        let me = team.binary_search(&(self.me as u32)).ok()?;
        Some(Draft {
            plan: self.plan,
            team: Some(team),
            me,
            size: team.len(),
            commutes: self.commutes,
        })
    }

    fn rank(&self, member: usize) -> u32 {
        self.team.map_or(member as u32, |team| team[member])
    }

    /// The member that is `distance` further on round the ring.
    pub(super) fn after(&self, distance: usize) -> usize {
        (self.me + distance) % self.size
    }

    pub(super) fn before(&self, distance: usize) -> usize {
        (self.me + self.size - distance % self.size) % self.size
    }

    /// The powers of two that are less than the team's size.
    pub(super) fn doublings(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (0..self.size.next_power_of_two().ilog2()).map(|bit| 1 << bit)
    }

    pub(super) fn scratch(&mut self, len: usize) -> Stretch {
        let start = self.plan.scratch.next_multiple_of(64);
        self.plan.scratch = start + len;
        Stretch { area: Area::Scratch, start, len }
    }

    pub(super) fn send(&mut self, to: usize, bytes: Stretch) {
        self.plan.push(Step::Send(self.rank(to), bytes));
    }

    pub(super) fn receive(&mut self, from: usize, bytes: Stretch) {
        self.plan.push(Step::Receive(self.rank(from), bytes, false));
    }

    /// Combines a message into `sum`, and waits for that but for no send.
    pub(super) fn absorb(&mut self, from: usize, spare: Stretch, sum: Stretch) {
        self.plan.push(Step::Absorb(self.rank(from), spare.part(0..sum.len), sum));
        self.plan.push(Step::AwaitReceives);
    }

    pub(super) fn wait(&mut self) {
        self.plan.push(Step::AwaitAll);
    }

    /// Sends and receives, and waits for both.
    pub(super) fn exchange(
        &mut self,
        (to, outgoing): (usize, Stretch),
        (from, incoming): (usize, Stretch),
    ) {
        self.send(to, outgoing);
        self.receive(from, incoming);
        self.wait();
    }

    pub(super) fn copy(&mut self, from: Stretch, to: Stretch) {
        assert_eq!(from.len, to.len);
        if from != to && from.len > 0 {
            self.plan.push(Step::Copy(from, to));
        }
    }

    /// Combines `theirs` into `ours`, on the left if it `comes_first`. It may be overwritten.
    pub(super) fn merge(&mut self, ours: Stretch, theirs: Stretch, comes_first: bool) {
        assert_eq!(ours.len, theirs.len);
        if ours.len > 0 && comes_first {
            self.plan.push(Step::Combine(theirs, ours));
            self.copy(theirs, ours);
        } else if ours.len > 0 {
            self.plan.push(Step::Combine(ours, theirs));
        }
    }
}
