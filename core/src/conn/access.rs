//! Who the peers are, which of them have been evicted, and what their boards say.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering;

use hashbrown::{HashMap, HashSet};
use matchwire_transport::{Board, Connection, Eviction, Identity};

use super::{Connections, Header, Kind, Link};
use crate::Peer;

#[derive(Default)]
pub(super) struct Acquaintances {
    /// Of each peer that has connected, for as long as it has its entry.
    identities: HashMap<Peer, Identity>,
    /// Of each peer that is connected.
    evictions: HashMap<Peer, Eviction>,
    /// The ranks that have been evicted. Each is told so again if it calls.
    evicted: HashSet<Peer>,
    /// Whether callers from outside the job are refused.
    is_draining: bool,
}

impl Acquaintances {
    pub(super) fn add(&mut self, peer: Peer, connection: &Connection) {
        self.identities.insert(peer, connection.identity.clone());
        self.evictions.insert(peer, connection.eviction.clone());
    }

    /// Notes a connection that is about to be refused.
    pub(super) fn refuse(&self, peer: Peer, connection: &Connection) {
        if self.evicted.contains(&peer) {
            connection.eviction.of_peer.store(true, Ordering::Release);
        }
    }

    /// Notes a peer's loss, and returns whether it has evicted this endpoint.
    pub(super) fn lose(&mut self, peer: Peer) -> bool {
        let eviction = self.evictions.remove(&peer);
        eviction.is_some_and(|eviction| eviction.by_peer.load(Ordering::Acquire))
    }

    pub(super) fn forget(&mut self, peer: Peer) {
        self.identities.remove(&peer);
    }
}

impl Connections {
    pub(crate) fn identity(&self, peer: Peer) -> Option<&Identity> {
        self.acquaintances.identities.get(&peer)
    }

    /// Whether a peer that maps memory has evicted this endpoint, which its provider may have yet to report.
    pub(crate) fn is_evicted_by(&self, peer: Peer) -> bool {
        self.link(peer).and_then(Link::channel).is_some_and(|channel| channel.is_evicted())
    }

    /// Has a peer told that it is evicted, when its link is ended.
    pub(crate) fn note_evicting(&mut self, peer: Peer) {
        if let Some(eviction) = self.acquaintances.evictions.get(&peer) {
            eviction.of_peer.store(true, Ordering::Release);
        }
        if let Some(channel) = self.link(peer).and_then(Link::channel) {
            channel.evict();
        }
        if !self.peers.is_external(peer) {
            self.acquaintances.evicted.insert(peer);
        }
    }

    /// Closes the port, and refuses every later call from outside the job.
    pub(crate) fn begin_draining(&mut self) {
        self.acquaintances.is_draining = true;
        self.connector.refuse_outsiders();
        self.connector.stop_listening();
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.acquaintances.is_draining
    }

    /// The numbers that peers can read while this endpoint's program computes.
    pub(crate) fn board(&self) -> &Board {
        &self.board
    }

    /// Asks a connected peer for a number on its board. Its control thread reads the link on some providers, and a
    /// connection of its own on the others, so it is asked in both ways.
    pub(crate) fn read_board(&mut self, peer: Peer, key: u64) {
        self.send_control(peer, Header::with_arg(Kind::ReadBoard, key));
        if let Some(id) = self.peers.id_of(peer) {
            self.connector.read_board(id, key);
        }
    }

    pub(crate) fn read_board_arrived(&mut self, peer: Peer, key: u64) {
        self.send_control(peer, Header::new(Kind::BoardValue, [key, self.board.read(key)]));
    }
}
