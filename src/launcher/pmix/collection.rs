//! Brings the values of other nodes to this node's server, where a fence has failed to.
//!
//! Open MPI 5 drops what a fence collects. Its servers do fetch a value on request, but never answer
//! if the owner has ended. So each value is requested while its owner has a fence still to come.

use super::{Pmix, Wait, bindings::PMIX_NODEID};
use crate::Result;

/// What every rank of a job on several nodes puts as it joins.
pub(super) const TRIAL: &str = "trial";

impl Pmix {
    /// After the first fence, finds out whether it has brought a value from another node.
    pub(super) fn try_collection(&self) -> Result<()> {
        if self.collects.get().is_some() {
            return Ok(());
        }
        let node = |rank| self.number(rank, PMIX_NODEID);
        let here = node(self.me.rank);
        let remote = (0..self.size).find(|&rank| node(rank) != here);
        let collects =
            remote.is_none_or(|rank| self.fetch(rank, &self.own(TRIAL), Wait::Never).is_ok());
        let _ = self.collects.set(collects);
        // No rank may request values until all have looked, or its neighbours would find this one
        // and conclude otherwise.
        if collects { Ok(()) } else { self.fence() }
    }

    pub(super) fn fails_to_collect(&self) -> bool {
        self.collects.get() == Some(&false)
    }

    /// The ranks of a node share the requests for everyone's `key`. Its server keeps the answers.
    pub(super) fn collect(&self, key: &str) -> Result<()> {
        let key = self.own(key);
        let local = self.local_ranks();
        let mut share = (local.index % local.count..self.size).step_by(local.count as usize);
        let outcome = share.try_for_each(|rank| self.fetch(rank, &key, Wait::ForOwner).map(drop));
        self.fence().and(outcome)
    }
}
