//! Looks at unexpected messages without receiving them: probes, claims, and reports.
//!
//! A probe or a claim that a future waits in is a request with an entry in a queue of its own, so that an
//! arrival finds those which it concerns without looking at the others.

use std::sync::Arc;

use hashbrown::HashMap;

use super::{
    Receiver, Refusal, SourceState,
    unexpected::{Body, Message, Place, UnexpectedQueue},
};
use crate::{
    Envelope, Error, Match, OpId, Peer, Result,
    buffer::Span,
    context::Context,
    drop_queue::DropQueue,
    matching::{Entry, MatchBits, Pattern, Posted},
    request::{ClaimId, Owner, ProbeKind, Request, RequestIndex, RequestTable, State},
};

/// The probes and claims that wait for a message which no receive takes.
#[derive(Default)]
pub(super) struct Probes {
    peeks: Posted,
    claims: Posted,
    /// How many wait in those two.
    count: usize,
    /// The message of each claim that has found one, until its future has taken it.
    claimed: HashMap<RequestIndex, ClaimId>,
}

impl Probes {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub(super) fn len(&self) -> usize {
        self.count
    }

    fn queue(&mut self, kind: ProbeKind) -> &mut Posted {
        match kind {
            ProbeKind::Peek => &mut self.peeks,
            ProbeKind::Claim => &mut self.claims,
        }
    }

    pub(super) fn patterns(&self) -> impl Iterator<Item = Pattern> {
        self.peeks.patterns().chain(self.claims.patterns())
    }

    /// The oldest probe that matches, or else the oldest claim.
    pub(super) fn first_match(&mut self, bits: MatchBits) -> Option<(Entry, ProbeKind)> {
        [ProbeKind::Peek, ProbeKind::Claim]
            .into_iter()
            .find_map(|kind| Some((self.queue(kind).first_match(bits)?, kind)))
    }

    /// Tells only the oldest probe that matches of a message that is still with its sender.
    pub(super) fn answer_first_peek(&mut self, requests: &mut RequestTable, envelope: Envelope) {
        if let Some(index) = self.peeks.take(envelope.match_bits()).map(RequestIndex::from_number) {
            self.count -= 1;
            requests[index].envelope = envelope;
            requests.finish(index);
        }
    }

    /// Tells every probe that matches a new unexpected message, and gives it to the oldest claim that does.
    #[inline(never)]
    pub(super) fn notify(
        &mut self,
        requests: &mut RequestTable,
        unexpected: &mut UnexpectedQueue,
        place: Place,
    ) {
        let envelope = unexpected.get(place).envelope;
        let mut end = |index| {
            self.count -= 1;
            requests[index].envelope = envelope;
            requests.finish(index);
        };
        while let Some(number) = self.peeks.take(envelope.match_bits()) {
            end(RequestIndex::from_number(number));
        }
        if let Some(index) = self.claims.take(envelope.match_bits()).map(RequestIndex::from_number)
        {
            self.claimed.insert(index, unexpected.claim(place));
            end(index);
        }
    }

    /// Fails a probe or a claim that has found nothing.
    pub(super) fn fail(
        &mut self,
        requests: &mut RequestTable,
        index: RequestIndex,
        kind: ProbeKind,
        error: Error,
    ) {
        self.queue(kind).remove(index.number());
        self.count -= 1;
        requests.fail(index, error);
    }
}

/// An unexpected message, as others than the receiver see it.
#[derive(Clone, Copy)]
pub(crate) struct Glimpse {
    pub(crate) envelope: Envelope,
    /// Whether its send stays open until it is received.
    pub(crate) sender_waits: bool,
}

impl Glimpse {
    fn of(message: &Message) -> Self {
        let is_complete =
            matches!(message.body, Body::Eager { awaits_fin: None, .. } | Body::Requeued(_));
        Self { envelope: message.envelope, sender_waits: !is_complete }
    }
}

impl Receiver {
    /// The message that a receive with `selector` would take now.
    pub(crate) fn peek(&mut self, selector: &Match) -> Option<Glimpse> {
        let place = self.unexpected.find(&selector.pattern())?;
        Some(Glimpse::of(self.unexpected.get(place)))
    }

    /// Sets that message aside for the program.
    pub(crate) fn claim(&mut self, selector: &Match) -> Option<(Envelope, ClaimId)> {
        let place = self.unexpected.find(&selector.pattern())?;
        Some((self.unexpected.get(place).envelope, self.unexpected.claim(place)))
    }

    /// Frees that message, which will never be received, and tells a sender that waits.
    pub(crate) fn refuse_oldest(&mut self, cx: &mut Context, selector: &Match, why: Refusal) {
        if let Some(place) = self.unexpected.find(&selector.pattern()) {
            let message = self.unexpected.remove(place);
            self.refuse(cx, message, why);
        }
    }

    /// Starts to wait for a message that is not in the unexpected queue.
    pub(crate) fn start_probe(
        &mut self,
        cx: &mut Context,
        selector: &Match,
        kind: ProbeKind,
    ) -> Result<RequestIndex> {
        let source = selector.source.unwrap_or(Peer::NULL);
        cx.conn.watch_source(source, &selector.pattern())?;
        cx.requests.check_room()?;
        let index = cx.requests.open(Owner::Caller, Span::EMPTY, None);
        let request = &mut cx.requests[index];
        request.state = State::Probing(kind);
        request.envelope = Envelope { peer: source, ..Envelope::NULL };
        self.solicit(cx, selector.pattern());
        self.probes.queue(kind).push(index.number(), selector.pattern(), false);
        self.probes.count += 1;
        Ok(index)
    }

    /// The message that a waiting claim has found, if it has. This must be asked before the request's record
    /// is used again.
    pub(crate) fn take_claim(&mut self, index: RequestIndex) -> Option<ClaimId> {
        self.probes.claimed.remove(&index)
    }

    /// Undoes a claim that the program has never seen.
    pub(crate) fn unclaim(&mut self, cx: &mut Context, claim: ClaimId) {
        let message = self.unexpected.remove(Place::Claimed(claim));
        // One that its sender has taken back meanwhile is no message for anybody else.
        if !matches!(message.body, Body::Failed(_)) {
            self.match_again(cx, message);
        }
    }

    /// Where a `Claim` that is dropped leaves its message.
    pub(crate) fn dropped_claims(&self) -> &Arc<DropQueue<ClaimId>> {
        &self.dropped_claims
    }

    /// Discards the messages of the claims that have been dropped.
    pub(crate) fn take_dropped(&mut self, cx: &mut Context) {
        for claim in self.dropped_claims.take() {
            let index = cx.requests.open(Owner::Abandoned, Span::EMPTY, None);
            self.receive_kept(cx, index, Place::Claimed(claim));
        }
    }

    /// What a request that waits for a message matches, by a slow search.
    pub(crate) fn pattern_of(&self, request: &Request) -> Option<Pattern> {
        let queue = match request.state {
            State::Probing(ProbeKind::Peek) => &self.probes.peeks,
            State::Probing(ProbeKind::Claim) => &self.probes.claims,
            _ => &self.posted,
        };
        queue.pattern_of(request.id().index().number())
    }

    /// Has the next message that matches received into nothing, by a request that nobody collects.
    pub(crate) fn discard_next(
        &mut self,
        cx: &mut Context,
        selector: &Match,
        source: SourceState,
    ) -> OpId {
        let index = cx.requests.open(Owner::Abandoned, Span::EMPTY, None);
        let id = cx.requests[index].id();
        self.start(cx, index, selector, source);
        id
    }

    /// The unexpected messages, oldest first.
    pub(crate) fn unexpected(&self) -> impl Iterator<Item = Glimpse> {
        self.unexpected.iter().map(Glimpse::of)
    }

    pub(crate) fn unexpected_count(&self) -> usize {
        self.unexpected.len()
    }

    /// The most messages that have been unexpected at once.
    pub(crate) fn most_unexpected(&self) -> usize {
        self.unexpected.high_water()
    }

    /// Whether any message of a peer that has a link is kept, unexpected or set aside.
    pub(crate) fn keeps_messages_of(&self, cx: &Context, peer: Peer) -> bool {
        cx.conn.link(peer).is_some_and(|link| {
            link.rx_credits.unexpected_charge() > 0 || self.unexpected.open_sends_of(peer) > 0
        })
    }
}
