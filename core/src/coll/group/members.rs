//! Who is in a group.

use super::GroupId;
use crate::Peer;

/// The ranks of a group, as peers of this endpoint.
pub(crate) struct Members {
    id: GroupId,
    rank: usize,
    size: usize,
    /// By rank. Both lists are empty for the whole job.
    peers: Vec<Peer>,
    /// The members' ranks, in the order of their peers.
    sorted: Vec<u32>,
}

impl Members {
    pub(super) fn of_job(me: Peer, size: u32) -> Self {
        Self {
            id: GroupId::of_job(me),
            rank: me.index() as usize,
            size: size as usize,
            peers: vec![],
            sorted: vec![],
        }
    }

    pub(in crate::coll) fn listed(id: GroupId, rank: usize, peers: Vec<Peer>) -> Self {
        let mut sorted: Vec<_> = (0..peers.len() as u32).collect();
        sorted.sort_unstable_by_key(|&rank| peers[rank as usize]);
        Self { id, rank, size: peers.len(), peers, sorted }
    }

    #[inline]
    pub(crate) fn id(&self) -> GroupId {
        self.id
    }

    /// This endpoint's number.
    #[inline]
    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn peers(&self) -> impl Iterator<Item = Peer> {
        (0..self.size).map(|rank| self.peer(rank))
    }

    #[inline]
    pub(crate) fn peer(&self, rank: usize) -> Peer {
        let index = match (self.peers.get(rank), u32::try_from(rank)) {
            (Some(&peer), _) => return peer,
            (None, Ok(rank)) if self.peers.is_empty() => rank,
            (None, _) => {
                std::hint::cold_path();
                Peer::NO_RANK
            }
        };
        Peer::new(index, self.id.stamp())
    }

    pub(crate) fn rank_of(&self, peer: Peer) -> Option<usize> {
        if self.peers.is_empty() {
            let is_of_job = |&rank: &usize| rank < self.size && peer.stamp() == self.id.stamp();
            return Some(peer.index() as usize).filter(is_of_job);
        }
        let at = self.sorted.binary_search_by_key(&peer, |&rank| self.peers[rank as usize]);
        Some(self.sorted[at.ok()?] as usize)
    }
}
