//! The members of a job that has started, of which each can send to any other.

use std::{
    collections::{HashMap, VecDeque},
    os::fd::{AsFd, BorrowedFd},
};

use super::{Links, Meeting, Message, Roster, links::Event};
use crate::{Address, Peer};

/// What has come from another member.
pub enum MeshEvent {
    /// A member's messages come in order.
    Message {
        /// The member.
        from: u32,
        /// What it sent.
        bytes: Vec<u8>,
    },
    /// A member that was connected, or that this one tried to connect to, has gone. It comes once, last.
    Lost {
        /// The member.
        member: u32,
        /// The reason.
        why: String,
    },
}

#[derive(Clone, Copy)]
enum Link {
    Unused,
    Open(Peer),
    Lost,
}

/// A member's connections with the others. Its descriptor is readable when there may be an event, once
/// [`poll`](Self::poll) has returned none. Dropping it gives the last messages a moment to arrive.
pub struct Mesh {
    links: Links,
    rank: u32,
    roster: Roster,
    key: [u8; 32],
    by_rank: Vec<Link>,
    ranks: HashMap<Peer, u32>,
    /// The events that came before the start.
    early: VecDeque<Event>,
}

impl Mesh {
    pub(super) fn new(
        meeting: &Meeting,
        links: Links,
        roster: Roster,
        ranks: HashMap<Peer, u32>,
        early: Vec<Event>,
    ) -> Self {
        let mut by_rank = vec![Link::Unused; roster.members.len()];
        for (&peer, &rank) in &ranks {
            by_rank[rank as usize] = Link::Open(peer);
        }
        let key = meeting.secret.prove(&roster.nonce).into();
        // Events may have come since the meeting last looked.
        links.ring();
        Self { links, rank: meeting.rank, roster, key, by_rank, ranks, early: early.into() }
    }

    /// A secret of this job's members alone, which has not crossed the network.
    pub fn key(&self) -> [u8; 32] {
        self.key
    }

    /// The name of a member's machine.
    pub fn host(&self, member: u32) -> &str {
        &self.roster.members[member as usize].host
    }

    /// What a member gave its [`Meeting`].
    pub fn note(&self, member: u32) -> &[u8] {
        &self.roster.members[member as usize].note
    }

    /// Connects to a member unless that has been done, so that its loss will be noticed.
    pub fn connect(&mut self, member: u32) {
        if let Link::Unused = self.by_rank[member as usize]
            && member != self.rank
            && let Ok(address) = Address::from_bytes(&self.roster.members[member as usize].address)
        {
            let peer = self.links.connect(&address);
            self.ranks.insert(peer, member);
            self.by_rank[member as usize] = Link::Open(peer);
        }
    }

    /// Sends to another member without waiting, unless that is lost.
    pub fn send(&mut self, to: u32, bytes: &[u8]) {
        self.connect(to);
        if let Link::Open(peer) = self.by_rank[to as usize] {
            self.links.send(peer, &Message::Data { from: self.rank, bytes: bytes.to_vec() });
        }
    }

    /// Sends to every other member that is not lost, without waiting.
    pub fn broadcast(&mut self, bytes: &[u8]) {
        for member in 0..self.by_rank.len() as u32 {
            self.send(member, bytes);
        }
    }

    /// Takes a member to be lost, without an event. Returns false if it was already.
    pub fn cut_off(&mut self, member: u32) -> bool {
        match std::mem::replace(&mut self.by_rank[member as usize], Link::Lost) {
            Link::Open(peer) => drop(self.links.handle().disconnect(peer)),
            Link::Unused => {}
            Link::Lost => return false,
        }
        true
    }

    /// The next event, if there is one now.
    pub fn poll(&mut self) -> Option<MeshEvent> {
        loop {
            match self.early.pop_front().or_else(|| self.links.poll())? {
                Event::Message(peer, Message::Data { from, bytes }) => {
                    if let Some(link @ (Link::Unused | Link::Open(_))) =
                        self.by_rank.get_mut(from as usize)
                    {
                        *link = Link::Open(peer);
                        self.ranks.insert(peer, from);
                        return Some(MeshEvent::Message { from, bytes });
                    }
                }
                Event::Message(peer, Message::Join { .. }) => self.links.send(peer, &Message::Late),
                Event::Lost(peer, why) => {
                    if let Some(member) = self.ranks.remove(&peer)
                        && self.cut_off(member)
                    {
                        return Some(MeshEvent::Lost { member, why });
                    }
                }
                // These are left over from the meeting.
                Event::Message(..) | Event::Dialled(_) => {}
            }
        }
    }

    /// Whether every message will arrive even if this process exits now.
    pub(crate) fn is_flushed(&self) -> bool {
        self.links.is_flushed()
    }

    /// What dropping it does.
    pub(crate) fn close(&mut self) {
        self.links.close();
    }
}

impl AsFd for Mesh {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.links.file()
    }
}
