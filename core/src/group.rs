//! The ranks of a job.

use crate::Peer;

/// The endpoints of a job, numbered from 0.
#[derive(Clone, Debug)]
pub struct Group {
    me: Peer,
    size: u32,
}

impl Group {
    pub(crate) fn new(me: Peer, size: u32) -> Self {
        Self { me, size }
    }

    /// This endpoint's number.
    #[inline]
    pub fn rank(&self) -> usize {
        self.me.index() as usize
    }

    /// How many endpoints there are.
    #[inline]
    pub fn size(&self) -> usize {
        self.size as usize
    }

    /// The endpoint numbered `rank`. If there is none, operations that name the result are refused.
    #[inline]
    pub fn peer(&self, rank: usize) -> Peer {
        Peer::new(u32::try_from(rank).unwrap_or(u32::MAX), self.me.stamp())
    }

    /// The number of `peer`, if it is a member.
    pub fn rank_of(&self, peer: Peer) -> Option<usize> {
        let member = peer.stamp() == self.me.stamp() && peer.index() < self.size;
        member.then_some(peer.index() as usize)
    }
}
