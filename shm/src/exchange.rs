//! The extents (the memfds behind arenas) that the two ends of a connection send each other to map.
//! Packets about them wait here for room in the socket, so a peer that has stopped reading delays
//! nobody else, and misses nothing.

use std::collections::VecDeque;

use hashbrown::HashSet;
use matchwire_transport::wireup::{ConnId, Connections, Message};

use crate::{handshake::copy_of, packet::Packet, shared::Shared};

#[derive(Default)]
pub(crate) struct ExtentExchange {
    /// The peer's extents that this side wants. It asks for one at a time, the first.
    wanted: VecDeque<u64>,
    has_asked: bool,
    /// The extent that the peer has asked for, until it has been answered.
    unanswered: Option<u64>,
    /// The extents that the peer is to be sent unasked.
    gifts: Vec<u64>,
    /// The extents that the peer has been sent, and not yet been told to unmap.
    sent: HashSet<u64>,
    /// The extents that have been dropped, which the peer has yet to be told to unmap.
    recalled: Vec<u64>,
}

impl ExtentExchange {
    pub(crate) fn want(&mut self, key: u64) {
        self.wanted.push_back(key);
    }

    /// Notes the peer's answer about an extent, and returns false if that was not the question.
    pub(crate) fn answered(&mut self, key: u64) -> bool {
        let was_asked = self.has_asked && self.wanted.front() == Some(&key);
        if was_asked {
            self.wanted.pop_front();
            self.has_asked = false;
        }
        was_asked
    }

    pub(crate) fn asked_for(&mut self, key: u64) {
        self.unanswered = Some(key);
    }

    pub(crate) fn give(&mut self, key: u64) {
        if !self.sent.contains(&key) && !self.gifts.contains(&key) {
            self.gifts.push(key);
        }
    }

    /// Notes that an extent has been dropped, and returns whether the peer must be told.
    pub(crate) fn recall(&mut self, key: u64) -> bool {
        self.gifts.retain(|&gift| gift != key);
        let was_sent = self.sent.remove(&key);
        if was_sent {
            self.recalled.push(key);
        }
        was_sent
    }

    /// Sends what is waiting, until the connection is congested.
    pub(crate) fn flush(&mut self, shared: &Shared, conns: &mut Connections, conn: ConnId) {
        while !conns.is_congested(conn)
            && let Some(message) = self.next(shared)
        {
            conns.send(conn, message);
        }
    }

    fn next(&mut self, shared: &Shared) -> Option<Message> {
        if let Some(&key) = self.wanted.front().filter(|_| !self.has_asked) {
            self.has_asked = true;
            return Some(Message::new(&Packet::Fetch(key)));
        }
        let asked = self.unanswered.take().map(|key| (key, Packet::Extent(key)));
        if let Some((key, packet)) =
            asked.or_else(|| self.gifts.pop().map(|key| (key, Packet::Gift(key))))
        {
            let mut answer = Message::new(&packet);
            // The peer does without the extent if its descriptor cannot be passed.
            if let Some(file) = shared.exported(key).and_then(|extent| copy_of(extent.file()).ok())
            {
                answer.files.push(file);
                self.sent.insert(key);
            }
            return Some(answer);
        }
        self.recalled.pop().map(|key| Message::new(&Packet::Retired(key)))
    }
}
