//! Makes new groups out of one: finds their members, and agrees on a number that all of those have free.
//!
//! The members pool their free numbers and claim one. A claim fails if another division on some rank
//! got there first, and they then try again. Each division picks in an order of its own, so that two
//! seldom meet twice.

use std::sync::Arc;

use super::{Group, GroupId, MAX_GROUPS, Members, Shape, poison, table::MASK_WORDS};
use crate::{
    Error, ErrorKind, Reduce, Result,
    collective::{Parley, mix},
    engine::Engine,
};

const ATTEMPTS: u64 = 256;
const NO_COLOUR: u64 = 1;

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

#[derive(Default)]
enum Stage {
    #[default]
    Start,
    Colours,
    Masks,
    Claim(usize),
}

/// A division under way.
#[derive(Default)]
pub(crate) struct Division {
    stage: Stage,
    /// The ranks of this one's new group, in the old one's terms.
    ranks: Option<Vec<usize>>,
    claimed: Option<usize>,
    attempts: u64,
}

pub(crate) enum Next {
    Parley(Parley),
    Done(Result<Option<Group>>),
}

fn exhausted() -> Next {
    let text = format_args!(
        "no channel is free on all the ranks: each can be in {MAX_GROUPS} groups at once; drop some"
    );
    Next::Done(Err(Error::new(ErrorKind::Limit, text)))
}

impl Division {
    /// Takes the outcome of the last parley from `words`, and leaves this rank's part in the next there.
    pub(crate) fn advance(
        &mut self,
        e: &mut Engine,
        parent: GroupId,
        rule: &Rule,
        seed: u64,
        words: &mut Vec<u64>,
    ) -> Next {
        let state = &e.groups[parent];
        let (Members { rank, size, .. }, shape) =
            (&*state.members, state.shape.as_ref().expect("it has been surveyed"));
        let ranks = match (std::mem::take(&mut self.stage), rule) {
            (Stage::Start, Rule::Split { colour, key }) => {
                *words = vec![0; 3 * size];
                words[3 * rank..][..3].copy_from_slice(&[
                    colour.map_or(NO_COLOUR, |_| 0),
                    colour.unwrap_or(0),
                    *key as u64,
                ]);
                self.stage = Stage::Colours;
                return Next::Parley(Parley::Gather);
            }
            (Stage::Colours, _) => {
                let (choices, _) = words.as_chunks::<3>();
                let mut ranks: Vec<_> = (0..*size)
                    .filter(|&other| {
                        choices[other][0] != NO_COLOUR && choices[other][..2] == choices[*rank][..2]
                    })
                    .collect();
                ranks.sort_by_key(|&other| choices[other][2] as i64);
                ranks
            }
            (Stage::Start, Rule::All) => (0..*size).collect(),
            (Stage::Start, Rule::Listed(ranks)) => ranks.clone(),
            (Stage::Start, Rule::Node) => {
                (0..*size).filter(|&other| shape.node_of(other) == shape.node_of(*rank)).collect()
            }
            (Stage::Start, Rule::Leaders) => {
                shape.leaders.iter().map(|&leader| leader as usize).collect()
            }
            (Stage::Masks, _) => return self.claim(e, seed, words),
            (Stage::Claim(number), _) if words[0] == 0 => {
                return Next::Done(Ok(self.found(e, parent, number, words[1])));
            }
            (Stage::Claim(_), _) => return self.offer(e, words),
        };
        self.ranks = ranks.contains(rank).then_some(ranks);
        self.offer(e, words)
    }

    fn offer(&mut self, e: &mut Engine, words: &mut Vec<u64>) -> Next {
        self.release(e);
        self.attempts += 1;
        *words = if self.ranks.is_some() { e.groups.free } else { [u64::MAX; MASK_WORDS] }.to_vec();
        words[0] &= !1;
        self.stage = Stage::Masks;
        if self.attempts > ATTEMPTS {
            exhausted()
        } else {
            Next::Parley(Parley::Reduce(Reduce::And))
        }
    }

    fn claim(&mut self, e: &mut Engine, seed: u64, words: &mut Vec<u64>) -> Next {
        // From the lowest few, so that the table of groups stays short.
        let free: Vec<_> = (0..MAX_GROUPS)
            .filter(|number| words[number / 64] >> (number % 64) & 1 == 1)
            .take(4 << self.attempts.min(10))
            .collect();
        let Some(at) = (mix(seed, self.attempts) as usize).checked_rem(free.len()) else {
            return exhausted();
        };
        let has_failed = self.ranks.is_some() && !e.groups.is_free(free[at]);
        if self.ranks.is_some() && !has_failed {
            e.groups.set_free(free[at], false);
            self.claimed = Some(free[at]);
        }
        (*words, self.stage) =
            (vec![has_failed.into(), e.groups.epoch.wrapping_add(1)], Stage::Claim(free[at]));
        Next::Parley(Parley::Reduce(Reduce::Max))
    }

    fn found(
        &mut self,
        e: &mut Engine,
        parent: GroupId,
        number: usize,
        epoch: u64,
    ) -> Option<Group> {
        let (ranks, state) = (self.ranks.take()?, &e.groups[parent]);
        let rank = ranks.iter().position(|&other| other == state.members.rank)?;
        let shape = state
            .shape
            .as_ref()
            .map(|shape| Shape::new(ranks.iter().map(|&other| shape.node_of(other) as u64), rank));
        let in_job = ranks.iter().map(|&other| state.members.peer(other).index()).collect();
        let members =
            Arc::new(Members::listed(GroupId::new(e.peers.me, number, epoch), rank, in_job));
        (self.claimed, e.groups.epoch) = (None, e.groups.epoch.max(epoch));
        e.groups.add(members.clone(), shape);
        std::mem::take(&mut e.groups.early)
            .into_iter()
            .for_each(|(peer, words)| poison::heard(e, peer, words));
        Some(Group::new(members, e.orphans.clone()))
    }

    /// Gives up the number that it has claimed, if any.
    pub(crate) fn release(&mut self, e: &mut Engine) {
        self.claimed.take().inspect(|&number| e.groups.set_free(number, true));
    }
}
