//! Where receives and messages meet: a new receive looks in the unexpected queue, and a new message in the
//! posted one.

use matchwire_transport::Payload;

use super::{
    Receiver,
    unexpected::{Body, Message, Origin, Place},
};
use crate::{
    Channel, Envelope, Match, Peer, Result,
    buffer::UnexpectedBytes,
    conn::{Flags, Header, Kind, Link, Violation, charge},
    context::{Context, Upcall},
    matching::{Entry, Pattern},
    request::{ClaimId, Matched, Owner, Receive, ReceiveMode, RequestIndex, State},
    tag::MAX_OPEN_SENDS,
};

/// What is known of the source that a receive names, until the endpoint next makes progress.
#[derive(Clone, Copy)]
pub enum SourceState {
    /// Any source, or a peer that is watched, and is neither lost nor closing.
    Live,
    /// [`Peer::NULL`], whose empty message is always there.
    Null,
    NeedsCheck,
}

/// Why a message will never be received.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refusal {
    Closed,
    GroupDropped,
}

impl Receiver {
    /// Refuses a selector whose source is no peer of this endpoint.
    #[inline(always)]
    pub(crate) fn check_source(&self, cx: &Context, selector: &Match) -> Result<SourceState> {
        let Some(source) = selector.source else { return Ok(SourceState::Live) };
        match cx.conn.link(source) {
            Some(link) if !(self.needs_slow_checks && Link::is_closing(link)) => {
                Ok(SourceState::Live)
            }
            _ => {
                std::hint::cold_path();
                if source == Peer::NULL {
                    return Ok(SourceState::Null);
                }
                cx.conn.peers().check(source)?;
                Ok(SourceState::NeedsCheck)
            }
        }
    }

    /// Starts a receive whose selector has been [checked](Self::check_source).
    #[inline(always)]
    pub(crate) fn start(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        selector: &Match,
        source: SourceState,
    ) {
        let request = &mut cx.requests[index];
        request.state = State::Posted;
        request.envelope.peer = selector.source.unwrap_or(Peer::NULL);
        let room = request.span.len();
        // The pattern is computed anew for each use, so that the one which is pushed never has its address
        // taken, and stays in registers.
        if let Some(place) = self.unexpected.find(&selector.pattern()) {
            return self.take_unexpected(cx, index, selector.pattern(), place);
        }
        if let (SourceState::NeedsCheck | SourceState::Null, Some(source)) =
            (source, selector.source)
            && !self.watch_source(cx, index, source, selector.pattern())
        {
            return;
        }
        if room >= self.notable_from {
            self.tell_peers(cx, index, selector.pattern());
        }
        self.posted.push(index.number(), selector.pattern(), false);
    }

    /// Tells the peers that should know of a receive that is about to be posted.
    #[cold]
    #[inline(never)]
    fn tell_peers(&mut self, cx: &mut Context, index: RequestIndex, pattern: Pattern) {
        if cx.requests[index].span.len() >= Self::shortest_advertised(cx) {
            self.advertise(cx, index, pattern);
        }
        self.solicit(cx, pattern);
    }

    #[inline(never)]
    fn take_unexpected(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        pattern: Pattern,
        place: Place,
    ) {
        let entry = self.posted.new_entry(index.number(), pattern);
        let message = self.unexpected.remove(place);
        self.on_match(cx, entry, message);
    }

    /// Starts to watch a receive's source, or ends the receive and returns false if nothing can come.
    #[cold]
    fn watch_source(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        source: Peer,
        pattern: Pattern,
    ) -> bool {
        if source == Peer::NULL {
            self.start_claimed(cx, index, None);
            return false;
        }
        if source == cx.me() {
            self.loopback.remember(&cx.requests, index);
        }
        let watched = cx.conn.watch_source(source, &pattern);
        watched.map_err(|error| cx.requests.fail(index, error)).is_ok()
    }

    /// Starts the receive of a claimed message, or with `None` of the null peer's.
    pub(crate) fn start_claimed(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        claim: Option<ClaimId>,
    ) {
        if let Some(claim) = claim {
            return self.receive_kept(cx, index, Place::Claimed(claim));
        }
        cx.requests[index].envelope = Envelope::NULL;
        cx.requests.finish(index);
    }

    /// Gives a message that is kept to a receive that has no entry to go back to: that of a claim, or a
    /// persistent one.
    pub(super) fn receive_kept(&mut self, cx: &mut Context, receive: RequestIndex, place: Place) {
        let message = self.unexpected.remove(place);
        let matched = self.assign(cx, receive, &message.envelope, message.arrival);
        self.land_or_park(cx, matched, message);
    }

    /// Matches a message from a peer, or keeps it.
    #[inline]
    pub(super) fn message_arrived(
        &mut self,
        cx: &mut Context,
        envelope: Envelope,
        body: Body,
    ) -> Result<(), Violation> {
        let peer = envelope.peer;
        let message = Message { envelope, body, arrival: cx.requests.next_arrival() };
        if let Some(send) = message.body.open_send()
            && (self.unexpected.open_sends_of(peer) == MAX_OPEN_SENDS
                || self.unexpected.place_of(Origin::Remote { peer, send }).is_some()
                || self.peers.entry(peer).streamed.contains_key(&send))
        {
            self.destroy(cx, message);
            return Err(Violation("it passed the limit on open sends, or opened one twice"));
        }
        if matches!(message.body, Body::Rendezvous(_)) && !self.peers.entry(peer).adverts.is_empty()
        {
            self.match_beside_adverts(cx, message);
        } else {
            self.match_or_keep(cx, message);
        }
        Ok(())
    }

    /// Takes the entry of the oldest receive that matches a message. Every arrival is matched here, unless the
    /// fast path in `expected` has landed it.
    #[inline]
    pub(super) fn take_match(&mut self, envelope: &Envelope) -> Option<Entry> {
        self.posted.take_entry(envelope.match_bits())
    }

    /// Copies a whole eager message from its frame into the receive that it matches. Returns false, with nothing
    /// changed, if there is none, or if it is a stream's in which messages are parked.
    #[inline]
    pub(super) fn land_from_frame(
        &mut self,
        cx: &mut Context,
        envelope: &Envelope,
        payload: Payload<'_>,
    ) -> bool {
        let Some(entry) = self.take_match(envelope) else { return false };
        let receive = RequestIndex::from_number(entry.id());
        if cx.requests[receive].mode() == ReceiveMode::ParksAll {
            self.posted.restore(entry);
            return false;
        }
        let arrival = cx.requests.next_arrival();
        let matched = self.assign(cx, receive, envelope, arrival);
        self.copy_in(cx, matched, payload);
        true
    }

    /// Gives a message that is in no queue to the oldest receive that matches, or keeps it.
    #[inline]
    pub(super) fn match_or_keep(&mut self, cx: &mut Context, message: Message) {
        match self.take_match(&message.envelope) {
            Some(entry) => self.on_match(cx, entry, message),
            None => self.add_unexpected(cx, message),
        }
    }

    /// Names a group's channel on which every message is wanted, so that those need no
    /// [review](Upcall::GroupMessage).
    pub(crate) fn set_wanted_channel(&mut self, channel: Option<Channel>) {
        self.wanted_channel = channel;
    }

    /// Adds a message to the unexpected ones, unless it could never be received.
    #[inline]
    pub(super) fn add_unexpected(&mut self, cx: &mut Context, message: Message) {
        let envelope = message.envelope;
        // While closing, refuse only a message whose sender waits. A stream can still take any other.
        let sender_waits =
            message.body.open_send().is_some() || matches!(message.body, Body::Loopback(_));
        if self.is_closing && sender_waits {
            return self.refuse(cx, message, Refusal::Closed);
        }
        if envelope.channel.is_of_group() && self.wanted_channel != Some(envelope.channel) {
            cx.queue(Upcall::GroupMessage(envelope));
        }
        let place = self.unexpected.insert(message);
        if !self.probes.is_empty() {
            self.probes.notify(&mut cx.requests, &mut self.unexpected, place);
        }
    }

    /// Goes on with a message and the entry that it has matched.
    #[inline]
    pub(super) fn on_match(&mut self, cx: &mut Context, entry: Entry, message: Message) {
        let must_wait = self.queue_behind_tentative(cx, entry, &message);
        let receive = RequestIndex::from_number(entry.id());
        let matched = self.assign(cx, receive, &message.envelope, message.arrival);
        if must_wait {
            self.park(cx, matched, message);
        } else {
            self.land_or_park(cx, matched, message);
        }
    }

    /// Ties a receive to its message. For a persistent one, a new request takes the bytes.
    #[inline]
    pub(super) fn assign(
        &mut self,
        cx: &mut Context,
        receive: RequestIndex,
        envelope: &Envelope,
        arrival: u64,
    ) -> Matched {
        let matched = if let State::MultiRecv(_) = cx.requests[receive].state {
            self.open_packed(cx, receive, envelope.len)
        } else {
            Matched { index: receive, parent: None, is_cancelling: false }
        };
        cx.requests.set_envelope(matched.index, *envelope);
        let request = &mut cx.requests[matched.index];
        request.state = State::Starting;
        request.arrival = arrival;
        matched
    }

    #[inline]
    fn land_or_park(&mut self, cx: &mut Context, matched: Matched, message: Message) {
        let must_wait = match cx.requests[matched.index].mode() {
            ReceiveMode::ParksAll => true,
            ReceiveMode::ParksRendezvous if matches!(message.body, Body::Rendezvous(_)) => true,
            ReceiveMode::Ordinary | ReceiveMode::Returnable | ReceiveMode::ParksRendezvous => {
                is_still_landing(cx, &message)
            }
        };
        if must_wait {
            self.park(cx, matched, message);
        } else {
            self.land(cx, matched, message);
        }
    }

    /// Sets a matched message aside, until its receive is [resumed](Self::resume).
    #[inline(never)]
    pub(super) fn park(&mut self, cx: &mut Context, matched: Matched, message: Message) {
        let claim = self.unexpected.set_aside(message, Some(matched.index));
        let request = &mut cx.requests[matched.index];
        request.state = State::Matched(Receive::Parked { claim, matched });
        if let Owner::Task { waker_slot: key } = *request.owner()
            && request.mode().belongs_to_stream()
        {
            cx.requests.wakeups.tasks.push(key);
        }
    }

    /// Goes on with a receive if it is parked, unless its message is still landing in an earlier one.
    pub(crate) fn resume(&mut self, cx: &mut Context, index: RequestIndex) {
        if let State::Matched(Receive::Parked { claim, matched }) = cx.requests[index].state
            && !is_still_landing(cx, self.unexpected.get(Place::Claimed(claim)))
        {
            let message = self.unexpected.remove(Place::Claimed(claim));
            cx.requests[index].state = State::Starting;
            self.land(cx, matched, message);
        }
    }

    /// Frees a message that has left the queue and will never be received, and tells a sender that waits.
    pub(super) fn refuse(&mut self, cx: &mut Context, message: Message, why: Refusal) {
        if let Some(send) = message.body.open_send() {
            let refusal = Header::with_arg(Kind::Cancelled, send)
                .with(Flags::REFUSED, true)
                .with(Flags::GROUP_DROPPED, why == Refusal::GroupDropped);
            cx.conn.send_control(message.envelope.peer, refusal);
        }
        if let Body::Loopback(send) = message.body {
            cx.requests.fail(send, super::loopback::unreceived(why));
        }
        self.destroy(cx, message);
    }

    /// Frees a message that has left the queue and will never be received, without telling its sender.
    pub(super) fn destroy(&mut self, cx: &mut Context, message: Message) {
        match message.body {
            Body::Eager { bytes, .. } => self.recycle(cx, bytes, &message.envelope),
            Body::Requeued(index) => super::requeue::forget(cx, index),
            Body::Rendezvous(_) => self.solicitor.note_change(cx),
            Body::Loopback(_) | Body::Failed(_) => {}
        }
    }

    /// Frees the memory of an eager message, and its share of the budget.
    #[inline]
    pub(super) fn recycle(
        &mut self,
        cx: &mut Context,
        bytes: UnexpectedBytes,
        envelope: &Envelope,
    ) {
        self.unexpected_pool.give_back(bytes, envelope.len);
        let mut freed = charge(envelope.len);
        if let Some(link) = cx.conn.link_mut(envelope.peer) {
            link.rx_credits.release_unexpected(freed);
        } else if envelope.peer != cx.me() {
            freed = self.leftovers.remove(freed);
        }
        self.budget.give_back(freed);
    }
}

/// Whether a message was given back by a receive in which its data has yet to finish landing.
#[inline]
fn is_still_landing(cx: &Context, message: &Message) -> bool {
    matches!(message.body, Body::Requeued(earlier) if !cx.requests.is_finished(earlier))
}
