//! What one call asks of a consensus: its votes, and what becomes of each decision.

use super::{
    Agreement,
    consensus::{Value, Vote},
};
use crate::{
    Error, ErrorKind, Peer, Result,
    buffer::Owned,
    coll::{
        group::{Claim, Members, Naming, Topology, no_room},
        scheduler::Scheduler,
    },
};

/// Each call sets the bit of its kind in [`Vote::any`].
const AGREES: u64 = 1;
const SHRINKS: u64 = 2;
const FORMS: u64 = 4;
const KINDS: u64 = AGREES | SHRINKS | FORMS;
/// Some member does not know which of the others share a node.
const LACKS_TOPOLOGY: u64 = 8;

/// The making of a group out of the members that are left.
pub(super) struct Founding {
    naming: Naming,
    /// Whether the last vote was a claim, and not a proposal.
    has_claimed: bool,
    /// The topology of the members that the new group starts from.
    topology: Option<Topology>,
}

pub(super) enum Goal {
    Agree(u64),
    Shrink(Box<Founding>),
    /// With a hash of the order of the members.
    Form(Box<Founding>, u32),
}

pub(super) enum Step {
    Vote(Vote),
    Done(Result<Owned>),
}

impl Founding {
    pub(super) fn new(seed: u64, topology: Option<Topology>) -> Box<Self> {
        Box::new(Self { naming: Naming::new(seed), has_claimed: false, topology })
    }
}

impl Goal {
    fn kind(&self) -> u64 {
        match self {
            Self::Agree(_) => AGREES,
            Self::Shrink(_) => SHRINKS,
            Self::Form(..) => FORMS,
        }
    }

    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.kind() == other.kind()
    }

    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Agree(_) => "an agreement",
            Self::Shrink(_) => "a shrink",
            Self::Form(..) => "the forming of a group",
        }
    }

    fn founding(&mut self) -> Option<&mut Founding> {
        match self {
            Self::Agree(_) => None,
            Self::Shrink(founding) | Self::Form(founding, _) => Some(founding),
        }
    }

    fn vote(&self, highest: u64) -> Vote {
        let (all, is_surveyed) = match self {
            Self::Agree(value) => (*value, true),
            Self::Shrink(founding) => (0, founding.topology.is_some()),
            // The two halves stay each other's complement only if every member has the same.
            Self::Form(_, order) => (u64::from(*order) << 32 | u64::from(!order), false),
        };
        Vote { all, any: self.kind() | if is_surveyed { 0 } else { LACKS_TOPOLOGY }, highest }
    }

    pub(super) fn first_vote(&mut self, scheduler: &mut Scheduler<'_>) -> Vote {
        let proposal = self.founding().map_or(0, |founding| {
            founding.has_claimed = false;
            founding.naming.propose(scheduler.groups)
        });
        self.vote(proposal)
    }

    /// Gives up any name that it has proposed or claimed.
    pub(super) fn release(&mut self, scheduler: &mut Scheduler<'_>) {
        if let Some(name) = self.founding().and_then(|it| it.naming.release(scheduler.groups)) {
            scheduler.discard_channels(name);
        }
    }

    /// Goes on after a decision, in the same way on every member.
    pub(super) fn advance(
        &mut self,
        scheduler: &mut Scheduler<'_>,
        members: &Members,
        value: Value,
    ) -> Step {
        if let Err(error) = self.check(scheduler, members, &value) {
            self.release(scheduler);
            return Step::Done(Err(error));
        }
        let Some(founding) = self.founding() else {
            let failed = value.failed.iter().map(|&rank| rank as usize).collect();
            return Step::Done(Ok(Owned::Made(Box::new(Agreement {
                value: value.vote.all,
                failed,
            }))));
        };
        if !std::mem::replace(&mut founding.has_claimed, true) {
            let claim = founding.naming.claim(scheduler.groups, value.vote.highest);
            return Step::Vote(self.vote(claim as u64));
        }
        match Claim::from_word(value.vote.highest) {
            Claim::Granted => Step::Done(found(founding, scheduler, members, &value)),
            Claim::Contested => {
                self.release(scheduler);
                Step::Vote(self.first_vote(scheduler))
            }
            Claim::NoRoom => {
                self.release(scheduler);
                Step::Done(Err(no_room()))
            }
        }
    }

    fn check(&self, scheduler: &Scheduler<'_>, members: &Members, value: &Value) -> Result<()> {
        if value.vote.any & KINDS != self.kind() {
            let text = "some members have called `agree` where others have called `shrink`";
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        let Self::Form(..) = self else { return Ok(()) };
        if (value.vote.all >> 32) as u32 != !(value.vote.all as u32) {
            let text = "the members of the new group have listed each other in different orders";
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        let Some(peer) = value.failed.first().map(|&rank| members.peer(rank as usize)) else {
            return Ok(());
        };
        let name = scheduler.cx.conn.name(peer);
        let text = format_args!("the group cannot be formed: {name} is lost, or has given up");
        Err(Error::new(ErrorKind::PeerLost, text).with_peer(peer))
    }
}

/// Makes the group of the members that have not failed.
fn found(
    founding: &mut Founding,
    scheduler: &mut Scheduler<'_>,
    members: &Members,
    value: &Value,
) -> Result<Owned> {
    let has_survived = |&rank: &usize| value.failed.binary_search(&(rank as u32)).is_err();
    let ranks = Vec::from_iter((0..members.size()).filter(has_survived));
    let made = ranks.binary_search(&members.rank()).ok().and_then(|rank| {
        let known = founding.topology.as_ref().filter(|_| value.vote.any & LACKS_TOPOLOGY == 0);
        let topology = known.map(|topology| topology.of_some(&ranks, rank));
        let peers: Vec<Peer> = ranks.iter().map(|&other| members.peer(other)).collect();
        founding.naming.found(scheduler.groups, rank, peers, topology)
    });
    let Some(made) = made else {
        founding.naming.release(scheduler.groups);
        return Err(Error::new(
            ErrorKind::GroupFailed,
            "a member has broken the agreement's protocol",
        ));
    };
    Ok(scheduler.adopt(made).into_made())
}
