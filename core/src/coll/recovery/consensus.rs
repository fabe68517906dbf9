//! One member's side of a series of agreements that survive any number of failures. It does no I/O.
//!
//! A member's *view* is the set of members that it suspects. That only grows, and travels with every message. The
//! members outside a view form a tree. Their votes are combined towards its root, which proposes the result. That goes
//! down the tree and is accepted back up, and the root has then decided. Whenever a view grows, all of this starts
//! again in the new tree.
//!
//! A value is decided only once every member outside some view has accepted it, and a root that has accepted a value
//! proposes no other. So two members decide differently only if no member is trusted by both, which is a complete
//! partition. It also follows that a decision need not be sent: any message of the next instance, from a member that
//! trusts this one, means that the value accepted here was decided.
//!
//! A group of two needs none of that, since any failure leaves one member alone, as a partition does. The two just swap
//! their votes.
//!
//! Suspicion need not be right. A live member that hears of its own from one that it trusts is excluded, and must
//! then act as if it had died.

use smallvec::SmallVec;

/// The most children of a member. Groups of a usual size are then flat, which takes the fewest turns on shared cores.
const RADIX: u32 = 16;

/// What each member gives. Combining one twice changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Vote {
    /// The bits that all have set.
    pub(super) all: u64,
    /// The bits that any has set.
    pub(super) any: u64,
    pub(super) highest: u64,
}

impl Vote {
    const NEUTRAL: Self = Self { all: u64::MAX, any: 0, highest: 0 };

    fn with(self, other: Self) -> Self {
        Self {
            all: self.all & other.all,
            any: self.any | other.any,
            highest: self.highest.max(other.highest),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Value {
    /// The votes of all the members but the failed ones.
    pub(super) vote: Vote,
    /// In order.
    pub(super) failed: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Suspect {
    pub(super) rank: u32,
    /// Whether it has said that it takes no part, and so need not be cut off.
    pub(super) has_left: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Body {
    /// Tells of the instance and the view, and asks for whatever the receiver has already sent in those.
    Ask,
    Contribute(Vote),
    Propose(Value),
    Accept,
    /// The sender takes no further part. The instance and the view mean nothing.
    Left,
}

/// A message that has arrived. Its view is in order.
#[derive(Clone, Debug)]
pub(super) struct Message {
    pub(super) instance: u64,
    pub(super) view: Vec<Suspect>,
    pub(super) body: Body,
}

/// How far a message is to go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// Connect if need be, and report the receiver's loss.
    Connect,
    IfConnected,
}

/// Where messages go. Those to one member arrive in order, unless either is lost.
pub(super) trait Outbox {
    fn send(&mut self, to: u32, reach: Reach, instance: u64, view: &[Suspect], body: &Body);
}

#[derive(Debug)]
pub(super) struct Decision {
    pub(super) value: Value,
    /// The members that must be cut off before the program hears of it, since they may decide otherwise.
    pub(super) to_cut: Vec<u32>,
}

/// How far a member has got in its present view.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Gathering,
    Contributed,
    /// It has the proposal, and has passed it down.
    Proposed,
    /// Its whole subtree has the proposal.
    Accepted,
}

struct Child {
    rank: u32,
    /// As far as is known here.
    phase: Phase,
}

pub(super) struct Consensus {
    me: u32,
    size: u32,
    view: Vec<Suspect>,
    parent: Option<u32>,
    children: SmallVec<[Child; RADIX as usize]>,
    /// Whether the neighbours in this tree have been told that this member is there.
    has_asked: bool,
    /// How many instances have been decided.
    instance: u64,
    /// Absent until this member joins the instance.
    vote: Option<Vote>,
    /// The children's votes.
    gathered: Vote,
    phase: Phase,
    /// The latest proposal of this instance that has come here.
    accepted: Option<Decision>,
    decided: Option<Decision>,
    /// The members that have sent anything in this instance, and so may wait to hear of its end.
    contacts: SmallVec<[u32; RADIX as usize + 1]>,
    is_excluded: bool,
}

impl Consensus {
    pub(super) fn new(me: u32, size: u32) -> Self {
        let mut consensus = Self {
            me,
            size,
            view: Vec::new(),
            parent: None,
            children: SmallVec::new(),
            has_asked: false,
            instance: 0,
            vote: None,
            gathered: Vote::NEUTRAL,
            phase: Phase::Gathering,
            accepted: None,
            decided: None,
            contacts: SmallVec::new(),
            is_excluded: false,
        };
        consensus.build_tree();
        consensus
    }

    pub(super) fn view(&self) -> &[Suspect] {
        &self.view
    }

    pub(super) fn suspects(&self, rank: u32) -> bool {
        names(&self.view, rank)
    }

    pub(super) fn instance(&self) -> u64 {
        self.instance
    }

    pub(super) fn is_excluded(&self) -> bool {
        self.is_excluded
    }

    /// Notes that a trusted member has cut this one off.
    pub(super) fn exclude(&mut self) {
        self.is_excluded = true;
    }

    /// Whether this member has joined an instance that has not been decided.
    pub(super) fn has_voted(&self) -> bool {
        self.vote.is_some()
    }

    /// The members that this one waits for, or that wait for it.
    pub(super) fn neighbours(&self) -> impl Iterator<Item = u32> {
        self.parent.into_iter().chain(self.children.iter().map(|child| child.rank))
    }

    /// The children that are known to have joined the instance.
    pub(super) fn contributors(&self) -> impl Iterator<Item = u32> {
        self.children.iter().filter(|child| child.phase > Phase::Gathering).map(|child| child.rank)
    }

    pub(super) fn take_decision(&mut self) -> Option<Decision> {
        self.decided.take()
    }

    /// Joins the next instance. The last decision must have been taken.
    pub(super) fn vote(&mut self, vote: Vote, out: &mut impl Outbox) {
        self.vote = Some(vote);
        self.advance(out);
    }

    /// Adds members that this one has found to be lost, or to have left.
    pub(super) fn suspect(&mut self, suspects: &[Suspect], out: &mut impl Outbox) {
        if !self.is_excluded {
            self.merge(suspects, out);
            self.advance(out);
        }
    }

    /// Tells those that may wait for this member that it takes no further part.
    pub(super) fn leave(&self, out: &mut impl Outbox) {
        for rank in self.neighbours().chain(self.contacts.iter().copied()) {
            out.send(rank, Reach::IfConnected, 0, &[], &Body::Left);
        }
    }

    /// Asks a neighbour again, in case it has forgotten the group, or had yet to hear of it.
    pub(super) fn ask_again(&self, rank: u32, out: &mut impl Outbox) {
        self.send(rank, &Body::Ask, out);
    }

    pub(super) fn receive(&mut self, from: u32, message: Message, out: &mut impl Outbox) {
        let Message { instance, view, body } = message;
        if self.is_excluded {
            return;
        }
        if matches!(body, Body::Left) || names(&view, from) {
            return self.suspect(&[Suspect { rank: from, has_left: true }], out);
        }
        match (self.suspects(from), names(&view, self.me)) {
            (false, false) => {}
            (false, true) => return self.exclude(),
            // It waits for this member in vain.
            (true, false) => return self.warn(from, out),
            (true, true) => return,
        }
        if instance == self.instance + 1 && self.accepted.is_some() {
            self.decide(Some(from), out);
        }
        self.merge(&view, out);
        if instance == self.instance && !self.contacts.contains(&from) {
            self.contacts.push(from);
        }
        if instance < self.instance || view.len() < self.view.len() {
            self.send(from, &Body::Ask, out);
        } else if instance == self.instance {
            self.take(from, body, out);
        }
        self.advance(out);
    }

    /// Takes a message of the present instance and view.
    fn take(&mut self, from: u32, body: Body, out: &mut impl Outbox) {
        let is_parent = self.parent == Some(from) || self.is_pair();
        let child = self.children.iter_mut().find(|child| child.rank == from);
        match (body, child) {
            (Body::Contribute(vote), Some(child)) => {
                child.phase = child.phase.max(Phase::Contributed);
                self.gathered = self.gathered.with(vote);
            }
            (Body::Accept, Some(child)) if self.phase == Phase::Proposed => {
                child.phase = Phase::Accepted
            }
            (Body::Propose(value), None) if is_parent && self.phase == Phase::Contributed => {
                self.accept(value, out);
            }
            // Only a contribution can have come before its receiver knew of the group.
            (Body::Ask, _)
                if is_parent && self.phase == Phase::Contributed && self.instance == 0 =>
            {
                self.contribute(out);
            }
            _ => {}
        }
    }

    fn merge(&mut self, suspects: &[Suspect], out: &mut impl Outbox) {
        let new = Vec::from_iter(suspects.iter().filter(|it| !self.suspects(it.rank)).copied());
        if new.is_empty() {
            return;
        }
        self.view.extend(&new);
        self.view.sort_unstable();
        self.view.dedup_by_key(|suspect| suspect.rank);
        self.build_tree();
        for suspect in new.iter().filter(|suspect| !suspect.has_left) {
            self.warn(suspect.rank, out);
        }
    }

    fn build_tree(&mut self) {
        let alive = self.size - self.view.len() as u32;
        let rank_at = |place: u32| {
            self.view.iter().fold(place, |rank, suspect| rank + u32::from(suspect.rank <= rank))
        };
        let place = self.me - self.view.partition_point(|suspect| suspect.rank < self.me) as u32;
        self.parent = place.checked_sub(1).map(|place| rank_at(place / RADIX));
        let mut children = place * RADIX + 1..alive.min((place + 1) * RADIX + 1);
        if self.is_pair() {
            (self.parent, children) = (None, 1 - place..2 - place);
        }
        self.children =
            children.map(|place| Child { rank: rank_at(place), phase: Phase::Gathering }).collect();
        self.gathered = Vote::NEUTRAL;
        self.phase = Phase::Gathering;
        self.has_asked = false;
    }

    fn advance(&mut self, out: &mut impl Outbox) {
        let Some(vote) = self.vote.filter(|_| !self.is_excluded) else { return };
        if !std::mem::replace(&mut self.has_asked, true) {
            for rank in self.neighbours() {
                self.send(rank, &Body::Ask, out);
            }
        }
        if self.is_pair() {
            return self.swap(vote, out);
        }
        if self.phase == Phase::Gathering && self.have_children_reached(Phase::Contributed) {
            self.gathered = self.gathered.with(vote);
            if self.parent.is_some() {
                self.contribute(out);
            } else {
                let failed = self.view.iter().map(|suspect| suspect.rank).collect();
                let earlier = self.accepted.take().map(|accepted| accepted.value);
                self.accept(earlier.unwrap_or(Value { vote: self.gathered, failed }), out);
            }
        }
        if self.phase == Phase::Proposed && self.have_children_reached(Phase::Accepted) {
            match self.parent {
                // The root's only partner knows that both have accepted.
                Some(parent) if self.size as usize > self.view.len() + 2 => {
                    self.phase = Phase::Accepted;
                    self.send(parent, &Body::Accept, out);
                }
                Some(_) | None => self.decide(None, out),
            }
        }
    }

    /// Whether the group has two members, each of which is then the other's child.
    fn is_pair(&self) -> bool {
        self.size == 2 && self.view.is_empty()
    }

    fn swap(&mut self, vote: Vote, out: &mut impl Outbox) {
        if self.phase == Phase::Gathering {
            self.gathered = self.gathered.with(vote);
            self.contribute(out);
        }
        if self.have_children_reached(Phase::Contributed) {
            let value = Value { vote: self.gathered, failed: Vec::new() };
            self.accepted = Some(Decision { value, to_cut: Vec::new() });
            self.decide(Some(1 - self.me), out);
        }
    }

    fn have_children_reached(&self, phase: Phase) -> bool {
        self.children.iter().all(|child| child.phase >= phase)
    }

    fn contribute(&mut self, out: &mut impl Outbox) {
        self.phase = Phase::Contributed;
        if let Some(parent) = self.parent.or(self.is_pair().then(|| 1 - self.me)) {
            self.send(parent, &Body::Contribute(self.gathered), out);
        }
    }

    fn accept(&mut self, value: Value, out: &mut impl Outbox) {
        let proposal = Body::Propose(value.clone());
        for child in &self.children {
            self.send(child.rank, &proposal, out);
        }
        let to_cut = self.view.iter().filter(|it| !it.has_left).map(|it| it.rank).collect();
        self.accepted = Some(Decision { value, to_cut });
        self.phase = Phase::Proposed;
    }

    /// Ends the instance, of which it has heard from `source`.
    fn decide(&mut self, source: Option<u32>, out: &mut impl Outbox) {
        self.decided = self.accepted.take();
        self.instance += 1;
        self.vote = None;
        self.gathered = Vote::NEUTRAL;
        self.phase = Phase::Gathering;
        for child in &mut self.children {
            child.phase = Phase::Gathering;
        }
        for &rank in &self.contacts {
            if Some(rank) != source && !self.suspects(rank) {
                self.send(rank, &Body::Ask, out);
            }
        }
        self.contacts.clear();
    }

    fn send(&self, to: u32, body: &Body, out: &mut impl Outbox) {
        out.send(to, Reach::Connect, self.instance, &self.view, body);
    }

    /// Tells a suspect that it is one.
    fn warn(&self, suspect: u32, out: &mut impl Outbox) {
        out.send(suspect, Reach::IfConnected, self.instance, &self.view, &Body::Ask);
    }
}

fn names(view: &[Suspect], rank: u32) -> bool {
    view.binary_search_by_key(&rank, |suspect| suspect.rank).is_ok()
}
