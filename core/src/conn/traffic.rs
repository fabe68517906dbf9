//! Counters of the messages and one-sided operations with each peer.

#![forbid(unsafe_code)]

use std::{collections::BTreeMap, fmt};

use hashbrown::HashMap;

use super::Connections;
use crate::Peer;

/// The way in which a message's or a one-sided operation's bytes travel. Which one a transfer takes
/// may change between releases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// A short message, with its header. Any from an endpoint to itself counts as one, sent.
    Eager,
    /// A long message, in frames that the receiver asks for.
    #[doc(alias("rendezvous", "RTS", "CTS"))]
    Streamed,
    /// A long message, copied by its receiver from the sender's mapped memory.
    Mapped,
    /// A long message, read by the receiver's device.
    #[doc(alias = "RDMA read")]
    Read,
    /// A one-sided operation, by loads and stores.
    Direct,
    /// A one-sided operation, by the device.
    Device,
    /// A one-sided operation, in frames that its owner acts on.
    Emulated,
    /// A long message, written by its sender into memory that the receiver has named.
    #[doc(alias = "RDMA write")]
    Written,
}

const PROTOCOLS: usize = 8;

impl Protocol {
    /// Every one.
    pub const ALL: &[Self] = &[
        Self::Eager,
        Self::Streamed,
        Self::Mapped,
        Self::Read,
        Self::Written,
        Self::Direct,
        Self::Device,
        Self::Emulated,
    ];
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A number of messages or operations, and their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
// Both fields are updated by one vector store for each operation, which is slow across a cache line.
#[repr(align(16))]
pub struct Tally {
    /// How many.
    pub count: u64,
    /// Their bytes.
    pub bytes: u64,
}

impl Tally {
    /// Undoes the count of one of `bytes`.
    pub(crate) fn take_back(&mut self, bytes: usize) {
        self.add(1usize.wrapping_neg(), bytes.wrapping_neg());
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, count: usize, bytes: usize) {
        self.count = self.count.wrapping_add(count as u64);
        self.bytes = self.bytes.wrapping_add(bytes as u64);
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Directions {
    sent: Tally,
    received: Tally,
}

/// What has gone to and come from one peer, or all of them. Collectives count as their messages.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    tallies: [Directions; PROTOCOLS],
    pub(crate) credit_stalls: u64,
    /// The copies beyond those that each protocol always makes.
    extra_copies: Tally,
    pub(crate) unexpected: usize,
}

impl Traffic {
    #[inline(always)]
    pub(crate) fn outgoing(&mut self, protocol: Protocol) -> &mut Tally {
        &mut self.tallies[protocol as usize].sent
    }

    #[inline(always)]
    pub(crate) fn incoming(&mut self, protocol: Protocol) -> &mut Tally {
        &mut self.tallies[protocol as usize].received
    }

    /// Counts a copy beyond those, of `len` bytes from `offset` in a payload.
    #[inline]
    pub(crate) fn note_copy(&mut self, offset: usize, len: usize) {
        self.extra_copies.add((offset == 0).into(), len);
    }

    pub(crate) fn add(&mut self, other: &Self) {
        for (ours, Directions { sent, received }) in self.tallies.iter_mut().zip(&other.tallies) {
            ours.sent.add(sent.count as usize, sent.bytes as usize);
            ours.received.add(received.count as usize, received.bytes as usize);
        }
        self.credit_stalls += other.credit_stalls;
        self.extra_copies.add(other.extra_copies.count as usize, other.extra_copies.bytes as usize);
        self.unexpected += other.unexpected;
    }

    /// The messages sent, or the one-sided operations started, gets included. A long message counts
    /// once it has matched.
    pub fn sent(&self, protocol: Protocol) -> Tally {
        self.tallies[protocol as usize].sent
    }

    /// The messages that have come. One-sided operations count only at their origin.
    pub fn received(&self, protocol: Protocol) -> Tally {
        self.tallies[protocol as usize].received
    }

    /// How many messages wait for a receive now.
    pub fn unexpected(&self) -> usize {
        self.unexpected
    }

    /// How often a send had to stop and ask for credit.
    pub fn credit_stalls(&self) -> u64 {
        self.credit_stalls
    }

    /// How often this processor has copied a payload. An unexpected message is copied once more than
    /// another, and a device needs a copy only for memory that is staged.
    pub fn copies(&self) -> u64 {
        self.all_copies().map(|tally| tally.count).sum()
    }

    /// The bytes of those copies.
    pub fn copied(&self) -> u64 {
        self.all_copies().map(|tally| tally.bytes).sum()
    }

    fn all_copies(&self) -> impl Iterator<Item = Tally> {
        use Protocol::*;
        let sent = [Eager, Streamed, Direct, Emulated].map(|protocol| self.sent(protocol));
        let received = [Eager, Streamed, Mapped].map(|protocol| self.received(protocol));
        sent.into_iter().chain(received).chain([self.extra_copies])
    }
}

/// The traffic that no link holds.
#[derive(Default)]
pub(super) struct PastTraffic {
    /// That with this endpoint itself.
    pub(super) own: Traffic,
    pub(super) departed: HashMap<Peer, Traffic>,
    /// That with the lost peers that have also lost their entries.
    forgotten: Traffic,
}

impl PastTraffic {
    pub(super) fn forget(&mut self, peer: Peer) {
        if let Some(traffic) = self.departed.remove(&peer) {
            self.forgotten.add(&traffic);
        }
    }
}

impl Connections {
    /// The counters of a peer, which is this endpoint unless it has a link.
    #[inline(always)]
    pub(crate) fn traffic_with(&mut self, peer: Peer) -> &mut Traffic {
        self.peers.link_mut(peer).map_or(&mut self.past_traffic.own, |link| &mut link.traffic)
    }

    /// The traffic with each peer that still has an entry, this endpoint included.
    pub(crate) fn traffic_by_peer(&self) -> BTreeMap<Peer, Traffic> {
        let linked = self.peers.linked().into_iter();
        let linked = linked.filter_map(|peer| Some((peer, self.link(peer)?.traffic.clone())));
        let own = (self.me(), self.past_traffic.own.clone());
        linked.chain(self.past_traffic.departed.clone()).chain([own]).collect()
    }

    /// The traffic with all the others.
    pub(crate) fn forgotten_traffic(&self) -> Traffic {
        self.past_traffic.forgotten.clone()
    }
}
