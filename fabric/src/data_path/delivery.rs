//! Finding out when all that was sent is with its peers, for an endpoint that closes or exits.

use matchwire_transport::{LinkId, wireup::Exit};

use super::DataPath;
use crate::link::Phase;

/// What a link had been given when `exit` was called. Other threads may go on giving it more.
pub(crate) struct Undelivered {
    link: LinkId,
    cookie: u64,
    frames: u16,
    transfers: u64,
}

impl DataPath {
    fn link_ids(&self) -> impl Iterator<Item = LinkId> + use<> {
        (0..self.links.len() as u32).map(LinkId)
    }

    /// Whether an open link has something on its way. If so, its peer is asked to acknowledge it.
    fn is_unflushed(&mut self, id: LinkId) -> bool {
        let Some(link) = self.link(id).filter(|link| link.is_open()) else { return false };
        let is_flushed = link.flow.confirm(link.flow.sent) && link.transfers.is_empty();
        self.push(id);
        !is_flushed
    }

    /// Whether every frame is with its peer. Peers that have not said so are asked.
    pub(crate) fn is_flushed(&mut self) -> bool {
        while let Some(&id) = self.unflushed.last() {
            if self.is_unflushed(id) {
                return false;
            }
            self.unflushed.pop();
        }
        self.unflushed = self.link_ids().filter(|&id| self.is_unflushed(id)).collect();
        self.unflushed.is_empty()
    }

    /// Asks every peer to acknowledge what it has been sent.
    pub(crate) fn undelivered(&mut self) -> Vec<Undelivered> {
        let ids = self.link_ids();
        let describe = |id| {
            self.is_unflushed(id);
            let link = self.link(id)?;
            let transfers = link.transfers_ended + link.transfers.len() as u64;
            Some(Undelivered { link: id, cookie: link.cookie, frames: link.flow.sent, transfers })
        };
        ids.filter_map(describe).collect()
    }

    /// Whether `exit` must go on waiting for a link.
    pub(crate) fn delays_exit(&mut self, sent: &Undelivered, exit: &Exit) -> bool {
        let link = self.link(sent.link).filter(|link| link.cookie == sent.cookie);
        let Some(link) = link.filter(|link| !link.has_peer_left()) else { return false };
        let has_arrived = link.flow.confirm(sent.frames) && link.transfers_ended >= sent.transfers;
        match link.phase {
            Phase::Open => !has_arrived && exit.waits_for(link.is_rank),
            // A peer that has been cut off sends `Disconnect` once it has the frames.
            Phase::Closed => !has_arrived && link.was_cut && exit.waits_for(false),
            Phase::Unproven | Phase::Proven | Phase::Failed(_) | Phase::Ending(_) | Phase::Lost => {
                false
            }
        }
    }
}
