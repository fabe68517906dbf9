//! The other endpoints that this one knows of, and what has become of each.

use hashbrown::HashMap;

use super::Link;
use crate::{Error, Peer, Result, lane::Lane, provider::EndpointId};

struct Entry {
    handle: Peer,
    /// Present from the first use of a peer until its loss.
    link: Option<Box<Link>>,
    lost: Option<Error>,
}

/// The ranks of the job come first, by number, and endpoints outside it follow as they are met.
pub(crate) struct Peers {
    entries: Vec<Entry>,
    outsiders: HashMap<EndpointId, u32>,
    pub(crate) id: EndpointId,
    pub(crate) me: Peer,
    pub(crate) ranks: u32,
}

impl Peers {
    pub(super) fn new(id: EndpointId, ranks: u32, stamp: u32) -> Self {
        let entry = |rank| Entry { handle: Peer::new(rank, stamp), link: None, lost: None };
        let entries = (0..ranks).map(entry).collect();
        Self { entries, outsiders: HashMap::new(), id, me: Peer::new(id.rank, stamp), ranks }
    }

    /// The handle of an endpoint that is of the job or has been met.
    pub(crate) fn find(&self, id: EndpointId) -> Option<Peer> {
        let is_rank = id.job == self.id.job && id.rank < self.ranks;
        let index = if is_rank { id.rank } else { *self.outsiders.get(&id)? };
        Some(self.entries[index as usize].handle)
    }

    /// The handle of an endpoint, which is new if this is the first news of it.
    pub(crate) fn meet(&mut self, id: EndpointId) -> Peer {
        self.find(id).unwrap_or_else(|| {
            let handle = Peer::new(self.entries.len() as u32, self.me.stamp() + 1);
            self.entries.push(Entry { handle, link: None, lost: None });
            self.outsiders.insert(id, handle.index());
            handle
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn handle(&self, index: usize) -> Peer {
        self.entries[index].handle
    }

    pub(crate) fn lanes(&self) -> impl Iterator<Item = &Lane> {
        self.entries.iter().filter_map(|entry| entry.link.as_ref()?.lane.as_ref())
    }

    /// Refuses a handle that is neither the null peer nor one of this endpoint's.
    #[inline(always)]
    pub(crate) fn check(&self, peer: Peer) -> Result<()> {
        match self.entries.get(peer.index() as usize) {
            Some(entry) if entry.handle == peer => Ok(()),
            _ => self.check_unknown(peer),
        }
    }

    #[cold]
    fn check_unknown(&self, peer: Peer) -> Result<()> {
        let (rank, ranks) = (peer.index(), self.ranks);
        match peer {
            Peer::NULL => Ok(()),
            _ if rank == Peer::NO_RANK => Err(Error::invalid("the group has no such rank")),
            _ if peer.stamp() == self.me.stamp() => Err(Error::invalid(format_args!(
                "there is no rank {rank}: the job's ranks are 0 to {}",
                ranks - 1
            ))),
            _ => Err(Error::invalid("the peer handle belongs to another endpoint")),
        }
    }

    /// The link with a peer, if the handle is valid and the peer is in use and not lost.
    #[inline(always)]
    pub(crate) fn link(&mut self, peer: Peer) -> Option<&mut Link> {
        let entry = self.entries.get_mut(peer.index() as usize)?;
        entry.link.as_deref_mut().filter(|_| entry.handle == peer)
    }

    /// Gives a peer that is not lost a link, unless it has one.
    #[inline]
    pub(crate) fn open_link(&mut self, peer: Peer) -> &mut Link {
        #[cold]
        fn new() -> Box<Link> {
            Box::default()
        }
        self.entries[peer.index() as usize].link.get_or_insert_with(new)
    }

    /// Why a valid peer is lost, if it is.
    pub(crate) fn lost(&self, peer: Peer) -> Option<&Error> {
        self.entries.get(peer.index() as usize)?.lost.as_ref()
    }

    pub(crate) fn lose(&mut self, peer: Peer, error: Error) -> Option<Box<Link>> {
        let entry = &mut self.entries[peer.index() as usize];
        entry.lost = Some(error);
        entry.link.take()
    }

    /// The peers that have a link.
    pub(crate) fn linked(&self) -> Vec<Peer> {
        self.entries.iter().filter(|entry| entry.link.is_some()).map(|entry| entry.handle).collect()
    }

    /// What errors call a peer.
    pub(crate) fn name(&self, peer: Peer) -> String {
        format!("{} {}", if peer.index() < self.ranks { "rank" } else { "peer" }, peer.index())
    }
}
