//! The messages that have arrived and have not been received: the unexpected ones, which any receive may
//! match, and those that are set aside for a claim or a parked receive.

use hashbrown::HashMap;
use slab::Slab;

use crate::{
    Envelope, Error, Peer,
    buffer::UnexpectedBytes,
    matching::{Pattern, Unexpected},
    request::{ClaimId, RequestIndex},
    tag::wire::Rts,
};

pub(super) struct Message {
    pub(super) envelope: Envelope,
    pub(super) body: Body,
    /// Its place in the order of arrivals, which it keeps if a receive gives it back.
    pub(super) arrival: u64,
}

/// Where a message's bytes are.
pub(super) enum Body {
    /// Here. `awaits_fin` is the peer's send, if that stays open until they are received.
    Eager { bytes: UnexpectedBytes, awaits_fin: Option<u64> },
    /// Still with the peer.
    Rendezvous(Rts),
    /// In the buffer of this endpoint's own send.
    Loopback(RequestIndex),
    /// In the buffer of a receive that has given the message back, or on their way there.
    Requeued(RequestIndex),
    /// They can no longer be had.
    Failed(Error),
}

impl Body {
    /// The peer's send that stays open until this message is received.
    #[inline]
    pub(super) fn open_send(&self) -> Option<u64> {
        match self {
            Self::Eager { awaits_fin, .. } => *awaits_fin,
            Self::Rendezvous(rts) => Some(rts.send),
            Self::Loopback(_) | Self::Requeued(_) | Self::Failed(_) => None,
        }
    }
}

/// Where a message is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Unexpected(u32),
    Claimed(ClaimId),
}

/// The request that a message depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Origin {
    /// A peer's open send.
    Remote { peer: Peer, send: u64 },
    /// This endpoint's own send, or the receive that gave the message back.
    Own(RequestIndex),
}

impl Message {
    #[inline]
    fn origin(&self) -> Option<Origin> {
        if let Body::Loopback(index) | Body::Requeued(index) = self.body {
            return Some(Origin::Own(index));
        }
        Some(Origin::Remote { peer: self.envelope.peer, send: self.body.open_send()? })
    }
}

struct Claimed {
    message: Message,
    /// The parked receive that has matched it. Without one, the program holds its `Claim`.
    taker: Option<RequestIndex>,
}

#[derive(Default)]
pub(super) struct UnexpectedQueue {
    matchable: Unexpected<Message>,
    claimed: Slab<Claimed>,
    places: HashMap<Origin, Place>,
    /// How many of those origins are sends of each peer that has any.
    open_sends: HashMap<Peer, usize>,
}

impl UnexpectedQueue {
    /// The oldest unexpected message that matches.
    #[inline(always)]
    pub(super) fn find(&mut self, pattern: &Pattern) -> Option<Place> {
        self.matchable.find(pattern).map(Place::Unexpected)
    }

    /// Adds an unexpected message. No other that is kept may have its origin.
    #[inline]
    pub(super) fn insert(&mut self, message: Message) -> Place {
        let origin = message.origin();
        let id = self.matchable.insert(message.arrival, message.envelope.match_bits(), message);
        if let Some(origin) = origin {
            self.add_origin(origin, Place::Unexpected(id));
        }
        Place::Unexpected(id)
    }

    /// Adds a message that no receive can match, and that its sender cannot cancel.
    pub(super) fn set_aside(&mut self, message: Message, taker: Option<RequestIndex>) -> ClaimId {
        let claim = ClaimId(self.claimed.vacant_key() as u32);
        if let Some(origin) = message.origin() {
            self.add_origin(origin, Place::Claimed(claim));
        }
        self.claimed.insert(Claimed { message, taker });
        claim
    }

    /// Sets an unexpected message aside for the program.
    pub(super) fn claim(&mut self, place: Place) -> ClaimId {
        let message = self.remove(place);
        self.set_aside(message, None)
    }

    #[inline]
    pub(super) fn remove(&mut self, place: Place) -> Message {
        let message = match place {
            Place::Unexpected(id) => self.matchable.remove(id),
            Place::Claimed(ClaimId(number)) => self.claimed.remove(number as usize).message,
        };
        if let Some(origin) = message.origin() {
            self.remove_origin(origin);
        }
        message
    }

    /// Gives a message a body that depends on no request, without moving it. Returns what the message was.
    pub(super) fn replace_body(&mut self, place: Place, body: Body) -> Message {
        let message = match place {
            Place::Unexpected(id) => self.matchable.get_mut(id),
            Place::Claimed(ClaimId(number)) => &mut self.claimed[number as usize].message,
        };
        let old = Message { body: std::mem::replace(&mut message.body, body), ..*message };
        if let Some(origin) = old.origin() {
            self.remove_origin(origin);
        }
        old
    }

    /// Takes a message out, and returns it with the receive that was to take it. A claim that has no receive yet
    /// stays, and keeps `error` for one.
    pub(super) fn remove_or_fail_claim(
        &mut self,
        place: Place,
        error: impl FnOnce() -> crate::Error,
    ) -> (Message, Option<RequestIndex>) {
        match (place, self.taker(place)) {
            (Place::Claimed(_), None) => (self.replace_body(place, Body::Failed(error())), None),
            (_, taker) => (self.remove(place), taker),
        }
    }

    fn add_origin(&mut self, origin: Origin, place: Place) {
        self.places.insert(origin, place);
        if let Origin::Remote { peer, .. } = origin {
            *self.open_sends.entry(peer).or_default() += 1;
        }
    }

    fn remove_origin(&mut self, origin: Origin) {
        self.places.remove(&origin);
        if let Origin::Remote { peer, .. } = origin
            && let hashbrown::hash_map::Entry::Occupied(mut count) = self.open_sends.entry(peer)
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    pub(super) fn get(&self, place: Place) -> &Message {
        match place {
            Place::Unexpected(id) => self.matchable.get(id),
            Place::Claimed(ClaimId(number)) => &self.claimed[number as usize].message,
        }
    }

    pub(super) fn place_of(&self, origin: Origin) -> Option<Place> {
        self.places.get(&origin).copied()
    }

    /// The parked receive that has matched a message, if one has.
    pub(super) fn taker(&self, place: Place) -> Option<RequestIndex> {
        match place {
            Place::Unexpected(_) => None,
            Place::Claimed(ClaimId(number)) => self.claimed[number as usize].taker,
        }
    }

    pub(super) fn set_taker(&mut self, ClaimId(number): ClaimId, taker: RequestIndex) {
        self.claimed[number as usize].taker = Some(taker);
    }

    /// The requests that messages depend on.
    pub(super) fn origins(&self) -> Vec<Origin> {
        self.places.keys().copied().collect()
    }

    /// How many those are.
    pub(super) fn origin_count(&self) -> usize {
        self.places.len()
    }

    /// How many of a peer's sends wait on a message here.
    pub(super) fn open_sends_of(&self, peer: Peer) -> usize {
        self.open_sends.get(&peer).copied().unwrap_or(0)
    }

    /// The unexpected messages, oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = &Message> {
        self.matchable.iter()
    }

    /// How many those are.
    pub(super) fn len(&self) -> usize {
        self.matchable.len
    }

    /// The most that they have been.
    pub(super) fn high_water(&self) -> usize {
        self.matchable.high_water
    }
}
