//! The messages that have arrived and have not been received: unexpected ones and claimed ones.

use std::sync::Arc;

use super::payload::{Payload, Payloads};
use crate::{
    Envelope, Error, Peer,
    matching::Unexpected,
    protocol::{Budget, Purse},
    provider::Region,
};

pub(crate) struct Message {
    pub(crate) envelope: Envelope,
    pub(crate) body: Body,
}

pub(crate) enum Body {
    /// The bytes are here. `waiting` is the send, if it stays open until they are received.
    Eager { payload: Payload, waiting: Option<u64> },
    /// The bytes are still with the peer.
    Announced(Offer),
    /// The bytes are still in the buffer of this endpoint's own send.
    Local(u32),
    /// The bytes can no longer be had.
    Failed(Error),
}

/// What a sender tells of a message that it keeps.
#[derive(Clone, Copy)]
pub(crate) struct Offer {
    pub(crate) send: u64,
    pub(crate) region: Option<Region>,
    pub(crate) acknowledge: bool,
}

impl Body {
    /// The peer's send that stays open until this message is received.
    pub(crate) fn open_send(&self) -> Option<u64> {
        match self {
            Self::Eager { waiting, .. } => *waiting,
            Self::Announced(offer) => Some(offer.send),
            Self::Local(_) | Self::Failed(_) => None,
        }
    }
}

/// Where a message is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Unexpected(u32),
    Claimed(u32),
}

pub(crate) struct Inbox {
    pub(crate) unexpected: Unexpected<Message>,
    claimed: slab::Slab<Message>,
    pub(crate) payloads: Payloads,
    pub(crate) purse: Purse,
    /// Where the message of each open send is, by the sender's number and the send's id.
    places: hashbrown::HashMap<(u32, u64), Place>,
}

impl Inbox {
    pub(super) fn new(budget: Arc<Budget>) -> Self {
        Self {
            unexpected: Unexpected::default(),
            claimed: slab::Slab::new(),
            payloads: Payloads::default(),
            purse: Purse::new(budget),
            places: hashbrown::HashMap::default(),
        }
    }

    fn sender_key(message: &Message) -> Option<(u32, u64)> {
        let send = match message.body {
            Body::Local(index) => index.into(),
            _ => message.body.open_send()?,
        };
        Some((message.envelope.peer.number(), send))
    }

    /// Adds an unexpected message. No other that is kept may belong to the same send.
    pub(crate) fn push(&mut self, message: Message) {
        let sender = Self::sender_key(&message);
        let id = self.unexpected.push(message.envelope.key(), message);
        if let Some(sender) = sender {
            self.places.insert(sender, Place::Unexpected(id));
        }
    }

    /// Where the message of a peer's open send is. This endpoint's own are named by their index.
    pub(crate) fn place_of(&self, peer: Peer, send: u64) -> Option<Place> {
        self.places.get(&(peer.number(), send)).copied()
    }

    /// Takes a message out of reach of matching and cancelling, and returns its new number.
    pub(crate) fn claim(&mut self, id: u32) -> u32 {
        let message = self.unexpected.remove(id);
        let number = self.claimed.vacant_key() as u32;
        if let Some(sender) = Self::sender_key(&message) {
            self.places.insert(sender, Place::Claimed(number));
        }
        self.claimed.insert(message);
        number
    }

    pub(crate) fn remove(&mut self, place: Place) -> Message {
        let message = match place {
            Place::Unexpected(id) => self.unexpected.remove(id),
            Place::Claimed(number) => self.claimed.remove(number as usize),
        };
        if let Some(sender) = Self::sender_key(&message) {
            self.places.remove(&sender);
        }
        message
    }

    /// Gives a message a body that no send waits on, without moving it in the queue.
    pub(crate) fn replace_body(&mut self, place: Place, body: Body) {
        let message = match place {
            Place::Unexpected(id) => self.unexpected.get_mut(id),
            Place::Claimed(number) => &mut self.claimed[number as usize],
        };
        if let Some(sender) = Self::sender_key(message) {
            self.places.remove(&sender);
        }
        message.body = body;
    }

    /// The places of all the messages that a send waits on.
    pub(crate) fn awaited(&self) -> Vec<Place> {
        self.places.values().copied().collect()
    }

    /// How many those are.
    pub(crate) fn headers(&self) -> usize {
        self.places.len()
    }

    /// The places of a peer's unclaimed messages of which only the header has come.
    pub(crate) fn announced_by(&self, peer: Peer) -> Vec<Place> {
        let own =
            self.places.iter().filter(|(send, _)| send.0 == peer.number()).map(|(_, &place)| place);
        own.filter(|place| matches!(*place, Place::Unexpected(id) if matches!(self.unexpected.get(id).body, Body::Announced(_)))).collect()
    }

    /// Frees the storage and the share of the budget of a message of `len` bytes.
    pub(crate) fn recycle(&mut self, payload: Payload, len: usize) {
        self.payloads.give_back(payload, len);
        self.purse.give_back(crate::protocol::charge(len));
    }
}
