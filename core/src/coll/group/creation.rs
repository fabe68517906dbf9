//! Makes new groups out of one: finds their members, and agrees on a name that is new to all of those.
//!
//! Each member proposes a serial number, and all claim the highest. A claim fails if another creation on
//! some rank got there first, and they then try again. Each creation then skips a distance of its own, so
//! that two seldom meet twice.

use bytemuck::{Pod, Zeroable};

use super::{Group, GroupId, GroupTable, MAX_GROUPS, Members, Report, Topology, names};
use crate::{Error, ErrorKind, Peer, Reduce, Result, coll::digest::mix};

/// What a member says of its claim. The highest of all the members' counts.
const GRANTED: u64 = 0;
const CONTESTED: u64 = 1;
const NO_ROOM: u64 = 2;

/// Which ranks go together.
#[derive(Clone, Debug)]
pub(crate) enum Rule {
    All,
    Split { colour: Option<u64>, key: i64 },
    Listed(Vec<usize>),
    Node,
    Leaders,
}

impl Rule {
    /// What every rank's rule must have in common.
    pub(crate) fn signature(&self) -> u64 {
        match self {
            Self::All => 1,
            Self::Split { .. } => 2,
            Self::Node => 3,
            Self::Leaders => 4,
            Self::Listed(ranks) => ranks.iter().fold(5, |hash, &rank| mix(hash, rank as u64)),
        }
    }

    pub(crate) fn check(&self, size: usize) -> Result<()> {
        let Self::Listed(ranks) = self else { return Ok(()) };
        let mut seen = hashbrown::HashSet::new();
        match ranks.iter().find(|&&rank| rank >= size || !seen.insert(rank)) {
            Some(rank) => Err(Error::invalid(format_args!(
                "rank {rank} is listed twice, or is not among the group's {size}"
            ))),
            None => Ok(()),
        }
    }
}

/// How every member comes to have the same words.
#[derive(Clone, Copy)]
pub(crate) enum Agreement {
    /// Each has filled in its own share of them.
    Gather,
    Reduce(Reduce<u64>),
}

/// What each member tells the others in a split.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Choice {
    has_no_colour: u64,
    colour: u64,
    key: i64,
}

/// What the last agreement was on.
#[derive(Clone, Copy)]
enum Round {
    None,
    Colours,
    Proposals,
    Claims,
}

/// The making of new groups, as far as it has got on this rank.
pub(crate) struct GroupCreation {
    parent: GroupId,
    /// Is the same on every member, and differs between creations.
    seed: u64,
    round: Round,
    /// The ranks of this one's new group, in the parent's terms.
    ranks: Option<Vec<usize>>,
    proposal: Option<u64>,
    claimed: Option<u32>,
    attempts: u64,
}

/// What a creation needs next.
pub(crate) enum Next {
    /// An agreement, with this rank's words for it.
    Agree(Agreement, Vec<u64>),
    /// The name was contested. The caller must [release](GroupCreation::release) it, and then have another
    /// [proposed](GroupCreation::propose).
    Retry,
    /// It has ended in the same way on every member. After an error, the caller must release the name.
    Done(Result<Option<Made>>),
}

/// This rank's new group.
pub(crate) struct Made {
    pub(crate) group: Group,
    /// The news of its revocation, from a member that had finished making it sooner.
    pub(crate) failure: Option<(Peer, Report)>,
}

impl GroupCreation {
    /// The creation that is the parent's collective with this number.
    pub(crate) fn new(parent: GroupId, number: u64) -> Self {
        Self {
            parent,
            seed: mix(parent.name().into(), number),
            round: Round::None,
            ranks: None,
            proposal: None,
            claimed: None,
            attempts: 0,
        }
    }

    /// Goes on, given the outcome of the last agreement.
    pub(in crate::coll) fn advance(
        &mut self,
        groups: &mut GroupTable,
        rule: &Rule,
        words: &[u64],
    ) -> Next {
        match self.round {
            Round::None => self.begin(groups, rule),
            Round::Colours => {
                let choices: &[Choice] = bytemuck::cast_slice(words);
                let own = choices[groups[self.parent].members().rank()];
                let is_alike = |choice: Choice| {
                    choice.has_no_colour | own.has_no_colour == 0 && choice.colour == own.colour
                };
                let mut ranks: Vec<_> =
                    (0..choices.len()).filter(|&rank| is_alike(choices[rank])).collect();
                ranks.sort_by_key(|&rank| choices[rank].key);
                self.choose(groups, ranks)
            }
            Round::Proposals => self.claim(groups, words[0]),
            Round::Claims => match words[0] {
                GRANTED => Next::Done(Ok(self.found(groups))),
                CONTESTED => Next::Retry,
                _ => {
                    let text = format_args!(
                        "a member is already in {MAX_GROUPS} groups, which is the limit; drop some"
                    );
                    Next::Done(Err(Error::new(ErrorKind::Limit, text)))
                }
            },
        }
    }

    fn begin(&mut self, groups: &mut GroupTable, rule: &Rule) -> Next {
        let parent = &groups[self.parent];
        let rank = parent.members().rank();
        let size = parent.members().size();
        let topology = parent.topology.as_ref().expect("the parent has been surveyed");
        let ranks = match rule {
            &Rule::Split { colour, key } => {
                let mut words = vec![0; size * size_of::<Choice>() / size_of::<u64>()];
                let has_no_colour = colour.is_none().into();
                bytemuck::cast_slice_mut(&mut words)[rank] =
                    Choice { has_no_colour, colour: colour.unwrap_or(0), key };
                self.round = Round::Colours;
                return Next::Agree(Agreement::Gather, words);
            }
            Rule::All => (0..size).collect(),
            Rule::Listed(ranks) => ranks.clone(),
            Rule::Node => (0..size)
                .filter(|&other| topology.node_of(other) == topology.node_of(rank))
                .collect(),
            Rule::Leaders => topology.leaders().iter().map(|&leader| leader as usize).collect(),
        };
        self.choose(groups, ranks)
    }

    /// Takes the ranks of the new group, which this one may not be among.
    fn choose(&mut self, groups: &mut GroupTable, ranks: Vec<usize>) -> Next {
        self.ranks = ranks.contains(&groups[self.parent].members().rank()).then_some(ranks);
        self.propose(groups)
    }

    pub(in crate::coll) fn propose(&mut self, groups: &mut GroupTable) -> Next {
        self.proposal = self.ranks.is_some().then(|| groups.names().propose());
        self.round = Round::Proposals;
        Next::Agree(Agreement::Reduce(Reduce::Max), vec![self.proposal.unwrap_or(0)])
    }

    fn claim(&mut self, groups: &mut GroupTable, highest: u64) -> Next {
        let skipped = mix(self.seed, self.attempts) % 4u64.pow(self.attempts.min(8) as u32);
        let serial = highest.wrapping_add(skipped);
        let name = names::name_of(serial);
        self.attempts += 1;
        let mut verdict = GRANTED;
        if let Some(proposal) = self.proposal.take() {
            let is_in_use = groups.named(name).is_some() || groups.is_being_made(name);
            if !groups.has_room() {
                verdict = NO_ROOM;
            } else if !groups.names().take(serial) || is_in_use {
                verdict = CONTESTED;
            } else {
                groups.names().claim(name);
                self.claimed = Some(name);
            }
            groups.names().withdraw(proposal);
        }
        self.round = Round::Claims;
        Next::Agree(Agreement::Reduce(Reduce::Max), vec![verdict])
    }

    /// Adds the new group to the table, if this rank is in one.
    fn found(&mut self, groups: &mut GroupTable) -> Option<Made> {
        let ranks = self.ranks.take()?;
        let parent = &groups[self.parent];
        let rank = ranks.iter().position(|&other| other == parent.members().rank())?;
        let topology = parent.topology.as_ref().map(|topology| {
            let nodes = ranks.iter().map(|&other| topology.node_of(other) as u64);
            Topology::new(nodes, rank, topology.has_shm())
        });
        let in_job = ranks.iter().map(|&other| parent.members().peer(other).index()).collect();
        let name = self.claimed.take()?;
        let claim = groups.names().take_claim(name)?;
        let id = groups.next_id(self.parent, name);
        groups.add(Members::listed(id, rank, in_job), topology);
        groups[id].farewells = claim.farewells;
        Some(Made { group: groups.handle(id), failure: claim.failure })
    }

    /// Gives up its proposal or its claim. Returns the name that it had claimed, on whose channels members
    /// that did make the group may have sent messages.
    pub(in crate::coll) fn release(&mut self, groups: &mut GroupTable) -> Option<u32> {
        if let Some(proposal) = self.proposal.take() {
            groups.names().withdraw(proposal);
        }
        let name = self.claimed.take()?;
        groups.names().take_claim(name);
        Some(name)
    }
}
