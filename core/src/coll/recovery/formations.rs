//! The keys by which the members of a group that is being formed find each other.
//!
//! A key has a hash of who the members are and of their label, and below that how many groups of just those they have formed before.

use hashbrown::HashMap;
use matchwire_transport::EndpointId;

use crate::{
    Error, Peer, Result,
    coll::{
        digest::mix,
        group::{GroupId, Members},
    },
    conn::Connections,
};

/// Set in every such key, and in no other.
pub(super) const FORMING: u64 = 1 << 63;
const COUNT_MASK: u64 = (1 << 20) - 1;
/// The counts of at least this many sets of members are kept: those that were used last.
const REMEMBERED: usize = 1 << 14;

/// What the program's list of peers comes to, which is the same on every member.
pub(super) struct Listing {
    /// The upper part of the key.
    pub(super) set: u64,
    /// A hash of the order.
    pub(super) order: u32,
    pub(super) listed: Members,
    /// The members in the order of their ids, so that they find each other even if their lists differ in order.
    pub(super) sorted: Members,
}

impl Listing {
    pub(super) fn of(
        conn: &Connections,
        world: GroupId,
        peers: &[Peer],
        label: u64,
    ) -> Result<Self> {
        let id_of = |&peer: &Peer| {
            conn.peers().check(peer)?;
            let unknown = || {
                conn.peers()
                    .lost(peer)
                    .unwrap_or(Error::invalid("a group cannot have the null peer"))
            };
            conn.peers().id_of(peer).ok_or_else(unknown)
        };
        let mut ids = peers.iter().map(id_of).collect::<Result<Vec<_>>>()?;
        let rank = peers.iter().position(|&peer| peer == conn.me());
        let rank = rank.ok_or_else(|| {
            Error::invalid("the list of a group's members must have this endpoint")
        })?;
        let hash = |ids: &[EndpointId]| {
            ids.iter().fold(1, |hash, id| mix(mix(hash, id.job), id.rank.into()))
        };
        let order = hash(&ids) as u32;
        let mut ranks = Vec::from_iter(0..peers.len());
        ranks.sort_unstable_by_key(|&rank| ids[rank]);
        let place = ids.iter().filter(|&&id| id < ids[rank]).count();
        ids.sort_unstable();
        if ids.array_windows().any(|[a, b]| a == b) {
            return Err(Error::invalid("the list of a group's members has an endpoint twice"));
        }
        let sorted =
            Members::listed(world, place, ranks.into_iter().map(|rank| peers[rank]).collect());
        let listed = Members::listed(world, rank, peers.to_vec());
        Ok(Self { set: mix(hash(&ids), label) & !COUNT_MASK | FORMING, order, listed, sorted })
    }
}

struct Count {
    started: u64,
    used_at: u64,
}

#[derive(Default)]
pub(super) struct Formations {
    counts: HashMap<u64, Count>,
    clock: u64,
}

impl Formations {
    /// The key of the last formation that these members have started.
    pub(super) fn last_key(&self, set: u64) -> Option<u64> {
        Some(set | (self.counts.get(&set)?.started - 1) & COUNT_MASK)
    }

    pub(super) fn next_key(&mut self, set: u64) -> u64 {
        self.clock += 1;
        if self.counts.len() >= 2 * REMEMBERED {
            let mut times = Vec::from_iter(self.counts.values().map(|count| count.used_at));
            let oldest_kept = *times.select_nth_unstable(REMEMBERED).1;
            self.counts.retain(|_, count| count.used_at >= oldest_kept);
        }
        let count = self.counts.entry(set).or_insert(Count { started: 0, used_at: 0 });
        count.started += 1;
        count.used_at = self.clock;
        set | (count.started - 1) & COUNT_MASK
    }

    /// Whether this endpoint has started the formation with a key.
    pub(super) fn has_started(&self, key: u64) -> bool {
        let last = self.last_key(key & !COUNT_MASK);
        last.is_some_and(|last| last.wrapping_sub(key) & COUNT_MASK <= COUNT_MASK / 2)
    }
}
