//! Makes new groups out of one: finds their members, and pools what their [`Naming`] needs.

use bytemuck::{Pod, Zeroable};

use super::{Claim, GroupId, GroupTable, Made, Naming, no_room};
use crate::{Error, Reduce, Result, coll::digest::mix};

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
pub(crate) enum Pooling {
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

/// What the last pooling was on.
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
    naming: Naming,
    round: Round,
    /// The ranks of this one's new group, in the parent's terms.
    ranks: Option<Vec<usize>>,
}

/// What a creation needs next.
pub(crate) enum Next {
    /// A pooling, with this rank's words for it.
    Pool(Pooling, Vec<u64>),
    /// The name was contested. The caller must [release](GroupCreation::release) it, and then have another
    /// [proposed](GroupCreation::propose).
    Retry,
    /// It has ended in the same way on every member. After an error, the caller must release the name.
    Done(Result<Option<Made>>),
}

impl GroupCreation {
    /// The creation that is the parent's collective with this number.
    pub(crate) fn new(parent: GroupId, number: u64) -> Self {
        let naming = Naming::new(mix(parent.name().into(), number));
        Self { parent, naming, round: Round::None, ranks: None }
    }

    /// Goes on, given the outcome of the last pooling.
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
            Round::Proposals => {
                self.round = Round::Claims;
                let claim = self.naming.claim(groups, words[0]);
                Next::Pool(Pooling::Reduce(Reduce::Max), vec![claim as u64])
            }
            Round::Claims => match Claim::from_word(words[0]) {
                Claim::Granted => Next::Done(Ok(self.found(groups))),
                Claim::Contested => Next::Retry,
                Claim::NoRoom => Next::Done(Err(no_room())),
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
                return Next::Pool(Pooling::Gather, words);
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
        let proposal = if self.ranks.is_some() { self.naming.propose(groups) } else { 0 };
        self.round = Round::Proposals;
        Next::Pool(Pooling::Reduce(Reduce::Max), vec![proposal])
    }

    /// Adds the new group to the table, if this rank is in one.
    fn found(&mut self, groups: &mut GroupTable) -> Option<Made> {
        let ranks = self.ranks.take()?;
        let parent = &groups[self.parent];
        let rank = ranks.iter().position(|&other| other == parent.members().rank())?;
        let topology = parent.topology.as_ref().map(|topology| topology.of_some(&ranks, rank));
        let peers = ranks.iter().map(|&other| parent.members().peer(other)).collect();
        self.naming.found(groups, rank, peers, topology)
    }

    /// As [`Naming::release`].
    pub(in crate::coll) fn release(&mut self, groups: &mut GroupTable) -> Option<u32> {
        self.naming.release(groups)
    }
}
