//! The program's sends, receives and probes, on their way down to the tag layer.

use std::{sync::Arc, time::Duration};

use super::Worker;
use crate::{
    Channel, Deadline, Envelope, Error, Level, Match, OpId, Peer, Result,
    buffer::Span,
    coll,
    drop_queue::DropQueue,
    request::{ClaimId, ProbeKind, RequestIndex},
    tag::{self, SourceState},
    unwind,
};

/// A sender that never waits still makes progress once in this many sends that miss the inline path.
const SENDS_PER_PASS: u32 = 64;

/// What the check of a send has found out about its peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Destination {
    /// It has a link, which spares [`Worker::try_send`] the test for one.
    Linked,
    /// It is [`Peer::NULL`], so there is nothing to do.
    Null,
    Unknown,
}

impl Worker {
    /// Refuses a send that could not be started.
    #[inline(always)]
    pub(crate) fn check_send(&mut self, peer: Peer, channel: Channel) -> Result<Destination> {
        if self.cx.conn.link(peer).is_some() && self.tag.sender.is_below_limit() {
            return Ok(Destination::Linked);
        }
        std::hint::cold_path();
        if peer == Peer::NULL {
            return Ok(Destination::Null);
        }
        self.check_send_slow(peer, channel)
    }

    #[inline(never)]
    fn check_send_slow(&mut self, peer: Peer, channel: Channel) -> Result<Destination> {
        self.cx.conn.peers().check(peer)?;
        // A receive that has been dropped must not take a message from this endpoint to itself.
        self.take_dropped();
        if self.tag.sender.check_limit(&self.cx, peer).is_err() {
            self.progress();
        }
        self.check_revoked(channel, Some(peer))?;
        self.tag.sender.check_limit(&self.cx, peer)?;
        Ok(self.cx.conn.link(peer).map_or(Destination::Unknown, |_| Destination::Linked))
    }

    /// Refuses a message with a peer, or from any source, on the channel of a group that has been revoked.
    #[inline]
    fn check_revoked(&self, channel: Channel, peer: Option<Peer>) -> Result<()> {
        if peer == Some(Peer::NULL) {
            Ok(())
        } else {
            self.coll.check_revoked(channel, peer.unwrap_or(Peer::NULL))
        }
    }

    /// Sends a whole eager message without a request, if nothing stands in its way.
    #[inline(always)]
    pub(crate) fn try_send(&mut self, envelope: &Envelope, span: &Span, is_linked: bool) -> bool {
        is_linked
            && !self.cx.conn.has_ready_bits()
            && tag::try_send_short(&mut self.cx, envelope, span)
            || span.len() <= self.cx.config.eager_limit
                && self.progress_and_try_send(*envelope, *span)
    }

    #[inline(never)]
    fn progress_and_try_send(&mut self, envelope: Envelope, span: Span) -> bool {
        let passes = self.cx.passes.wrapping_add(1);
        if self.cx.conn.has_ready_bits() || passes.is_multiple_of(SENDS_PER_PASS) {
            self.progress();
        } else {
            self.cx.passes = passes;
        }
        tag::try_send_whole(&mut self.cx, &envelope, &span)
    }

    /// Starts to send a request's span, as a message with the tag, data and channel of `envelope`.
    #[inline(always)]
    pub(crate) fn start_send(&mut self, index: RequestIndex, envelope: Envelope, level: Level) {
        // The news may have come since the send was checked.
        if !self.tag.sender.is_below_limit()
            && let Err(error) = self.check_revoked(envelope.channel, Some(envelope.peer))
        {
            return self.cx.requests.fail(index, error);
        }
        self.tag.start_send(&mut self.cx, index, envelope, level);
        self.dispatch_upcalls();
    }

    /// Refuses a selector with which no receive or probe could be started.
    #[inline(always)]
    pub(crate) fn check_receive(&mut self, selector: &Match) -> Result<SourceState> {
        let is_known = || selector.channel == self.checked_channel && !self.cx.drops.is_raised();
        if self.tag.receiver.needs_slow_checks()
            || coll::is_group_message_channel(selector.channel) && !is_known()
        {
            self.check_channel_after_drops(selector.channel, selector.source)?;
        }
        self.tag.receiver.check_source(&self.cx, selector)
    }

    /// A new receive must come after those that the program has dropped, and after its dropped groups.
    #[inline(never)]
    fn check_channel_after_drops(&mut self, channel: Channel, source: Option<Peer>) -> Result<()> {
        self.take_dropped();
        self.coll.check_channel(channel)?;
        self.checked_channel = channel;
        self.check_revoked(channel, source)
    }

    /// Has the next message that matches dropped.
    pub(crate) fn discard_next(&mut self, selector: &Match) -> Result<OpId> {
        self.cx.requests.check_room()?;
        let source = self.check_receive(selector)?;
        Ok(unwind::or_abort(|| self.tag.receiver.discard_next(&mut self.cx, selector, source)))
    }

    /// Whether a network might register an operation's ordinary memory.
    #[inline(always)]
    pub(crate) fn may_pin(&self, len: usize) -> bool {
        self.cx.conn.has_networks() && self.cx.conn.is_long(len)
    }

    /// Notes that a receive has been prepared, and so may be dropped away from the endpoint.
    pub(crate) fn note_prepared_receive(&mut self) {
        self.tag.receiver.require_slow_checks();
    }

    /// Spins for a message and receives it without a request, unless there is anything else to do first.
    #[inline(always)]
    pub(crate) fn try_receive_without_request(
        &mut self,
        selector: &Match,
        sink: &Span,
    ) -> Option<Envelope> {
        self.tag.receiver.try_receive_without_request(&mut self.cx, selector, sink)
    }

    #[inline(always)]
    pub(crate) fn start_receive(
        &mut self,
        index: RequestIndex,
        selector: &Match,
        source: SourceState,
    ) {
        self.tag.receiver.start(&mut self.cx, index, selector, source);
    }

    /// Starts the receive of a claimed message, or with `None` of the null peer's.
    pub(crate) fn start_claimed(&mut self, index: RequestIndex, claim: Option<ClaimId>) {
        self.tag.receiver.start_claimed(&mut self.cx, index, claim);
    }

    pub(crate) fn start_multi_recv(
        &mut self,
        index: RequestIndex,
        selector: &Match,
        min_free: usize,
    ) {
        self.tag.receiver.start_persistent(&mut self.cx, index, selector, min_free);
    }

    /// Lets a stream's receive fetch its message, if it is parked.
    pub(crate) fn resume_receive(&mut self, index: RequestIndex) {
        self.tag.receiver.resume(&mut self.cx, index);
    }

    /// Whether a receive with `selector` would take a message now.
    pub(crate) fn has_unexpected(&mut self, selector: &Match) -> bool {
        self.tag.receiver.peek(selector).is_some()
    }

    pub(crate) fn unexpected_count(&self) -> usize {
        self.tag.receiver.unexpected_count()
    }

    /// Whether any message of a peer that has a link waits to be received.
    pub(crate) fn keeps_messages_of(&self, peer: Peer) -> bool {
        self.tag.receiver.keeps_messages_of(&self.cx, peer)
    }

    /// The message that a receive with `selector` would take now. A [`ProbeKind::Claim`] also sets it aside,
    /// unless it is the null peer's. Fails if there is none, and none can come from the source named.
    fn look(
        &mut self,
        selector: &Match,
        kind: ProbeKind,
    ) -> Result<Option<(Envelope, Option<ClaimId>)>> {
        self.check_revoked(selector.channel, selector.source)?;
        let receiver = &mut self.tag.receiver;
        let found = match kind {
            _ if selector.source == Some(Peer::NULL) => Some((Envelope::NULL, None)),
            ProbeKind::Peek => receiver.peek(selector).map(|message| (message.envelope, None)),
            ProbeKind::Claim => {
                receiver.claim(selector).map(|(envelope, claim)| (envelope, Some(claim)))
            }
        };
        let is_blocking = self.probing.is_some();
        let found = found.or_else(|| {
            receiver.look_among_holders(&mut self.cx, selector.pattern(), kind, is_blocking)
        });
        if let (None, Some(source)) = (found, selector.source) {
            self.cx.conn.watch_source(source, &selector.pattern())?;
        }
        Ok(found)
    }

    /// Makes progress once, and then looks for a message.
    pub(crate) fn try_probe(
        &mut self,
        selector: &Match,
        kind: ProbeKind,
    ) -> Result<Option<(Envelope, Option<ClaimId>)>> {
        self.check_receive(selector)?;
        self.poll();
        self.look(selector, kind)
    }

    /// Makes progress until it finds one.
    pub(crate) fn probe(
        &mut self,
        selector: &Match,
        kind: ProbeKind,
        deadline: Deadline,
    ) -> Result<(Envelope, Option<ClaimId>)> {
        self.check_receive(selector)?;
        self.take_dropped();
        let is_endless = selector.source == Some(self.cx.me())
            && deadline == Deadline::NEVER
            && self.triggers.is_empty();
        let mut found = None;
        self.probing = Some(*selector);
        self.wait_until(if is_endless { Duration::ZERO.into() } else { deadline }, |worker| {
            found = worker.look(selector, kind).transpose();
            if found.is_none()
                && selector.source.is_none()
                && worker.has_no_senders()
                && !worker.progress()
            {
                found = Some(Err(worker.no_senders_error()));
            }
            found.is_some()
        });
        self.probing = None;
        found.unwrap_or_else(|| {
            let text = "this wait could never end: this endpoint has sent no such message";
            Err(if is_endless { Error::invalid(text) } else { Error::TIMED_OUT })
        })
    }

    /// Starts a request that ends when a probe or a claim has found a message, for a future to wait in.
    pub(crate) fn start_probe(
        &mut self,
        selector: &Match,
        kind: ProbeKind,
    ) -> Result<RequestIndex> {
        self.tag.receiver.start_probe(&mut self.cx, selector, kind)
    }

    /// The message that such a claim has found, if it has. This must be asked before the request's record is
    /// used again.
    pub(crate) fn take_claim(&mut self, index: RequestIndex) -> Option<ClaimId> {
        self.tag.receiver.take_claim(index)
    }

    /// Undoes a claim that the program has never seen.
    pub(crate) fn unclaim(&mut self, claim: ClaimId) {
        unwind::or_abort(|| {
            self.tag.receiver.unclaim(&mut self.cx, claim);
            self.dispatch_upcalls();
        });
    }

    /// Where a `Claim` that is dropped leaves its message.
    pub(crate) fn dropped_claims(&self) -> &Arc<DropQueue<ClaimId>> {
        self.tag.receiver.dropped_claims()
    }

    /// Prepares to wait for the next completion, of `awaited` operations that have not ended.
    #[inline]
    pub(crate) fn before_waiting_for_next(&mut self, awaited: usize, is_endless: bool) {
        if self.tag.receiver.has_posted_loopback()
            && !self.tag.receiver.complete_a_posted_send(&mut self.cx)
            // With fewer, some operation waits for a peer.
            && let Some(own) = self.tag.receiver.posted_loopback(&self.cx, awaited)
        {
            self.before_waiting(&own, awaited, is_endless);
        }
    }

    /// Prepares to wait for the first of `awaited` operations to end, of which `own` are all those with this
    /// endpoint itself. Only the thread that is about to wait could match those. So a send among them completes
    /// if its message can be kept, and one fails if the wait `is_endless` and nothing else could end it.
    #[cold]
    pub(crate) fn before_waiting(
        &mut self,
        own: &[RequestIndex],
        awaited: usize,
        is_endless: bool,
    ) {
        self.take_dropped();
        let Self { cx, tag, triggers, .. } = self;
        let has_ended = own.iter().any(|&index| tag.receiver.complete_by_copying(cx, index));
        // A triggered send may yet come.
        if let Some(&first) = own.first()
            && !has_ended
            && is_endless
            && own.len() == awaited
            && triggers.is_empty()
        {
            tag.receiver.fail_endless_wait(cx, first);
        }
    }
}
