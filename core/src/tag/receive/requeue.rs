//! Puts a message back when the receive that matched it is dropped, or reaches its deadline.
//!
//! The receive's request stays, since the sender knows it by its id. It belongs to the unexpected queue from
//! then on, and lands the message in memory that the program cannot reach. The message takes its old place in
//! that queue, and the next receive that matches it copies from that request.

use matchwire_transport::Room;

use super::{
    Receiver, landing,
    unexpected::{Body, Message, Origin, Place},
};
use crate::{
    Envelope, Error, ErrorKind, Peer, Result,
    buffer::{Held, Snapshot, Span},
    context::Context,
    request::{ClaimId, Matched, Outcome, Owner, ReceiveMode, Request, RequestIndex},
    tag::wire::Rts,
};

/// The share of the budget that a truncated message may take, in case its receive is dropped. It bounds the
/// memory that a peer can cost a receive that has asked for little.
const WHOLE_MESSAGE_SHARE: usize = 16;

/// Whether a receive has a message, whole or on its way, that is not merely parked.
fn has_message(request: &Request) -> bool {
    if !request.state.is_finished() {
        return request.state.rendezvous().is_some();
    }
    let concerns_message =
        |error: &Error| error.envelope().is_some() && error.kind() != ErrorKind::Cancelled;
    request.envelope.peer != Peer::NULL && request.error.as_ref().is_none_or(concerns_message)
}

impl Receiver {
    /// Moves a dropped receive out of its segment, and into the snapshot that was taken at the drop. Without
    /// that, the next receive is told that its message is lost.
    pub(crate) fn leave_segment(request: &mut Request, snapshot: &mut Snapshot) {
        let keeps_bytes = has_message(request);
        let (span, held) = request.memory_mut();
        if !snapshot.relocate(span, held, keeps_bytes) {
            request.take_buffer();
        }
    }

    /// Gives back the message of a receive that has been dropped, and returns false if it has none to give.
    pub(crate) fn requeue_dropped(&mut self, cx: &mut Context, index: RequestIndex) -> bool {
        let request = &cx.requests[index];
        if request.mode() == ReceiveMode::Ordinary || !has_message(request) {
            return false;
        }
        if request.span.is_discard() || self.requeue(cx, index, false).is_none() {
            let text = "the message is lost, since the receive that had matched it was dropped while memory was short, or while another thread was filling its segment";
            let request = &mut cx.requests[index];
            request.take_buffer();
            request.error =
                Some(Error::new(ErrorKind::System, text).with_envelope(request.envelope));
            let _cancelled = self.hand_to_queue(cx, index);
        }
        true
    }

    /// Gives back the message of a receive that has matched and is not parked. If its caller `wants_buffer`,
    /// or that is within the program's reach, it leaves that buffer. Fails if memory is short for that, or the
    /// sender cannot be kept from writing to it.
    pub(super) fn requeue(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        wants_buffer: bool,
    ) -> Option<Outcome> {
        let request = &mut cx.requests[index];
        let mut held = None;
        if wants_buffer || request.held().is_some() && Held::is_reachable(request.held()) {
            let len = request.envelope.len.min(request.span.len());
            let landed =
                if request.state.is_finished() { len } else { self.revoke_grants(request)? };
            if let Some(link) = cx.conn.link_mut(request.envelope.peer) {
                link.end_loans(request.id());
            }
            held = request.make_private(len, 0..landed)?;
        }
        Some((self.hand_to_queue(cx, index), held))
    }

    fn hand_to_queue(&mut self, cx: &mut Context, index: RequestIndex) -> Result<Envelope> {
        let result = cx.requests.conclude_early(index, Some(Error::CANCELLED), Owner::Unexpected);
        let Request { envelope, arrival, .. } = cx.requests[index];
        self.offer_again(cx, Message { envelope, body: Body::Requeued(index), arrival });
        result
    }

    /// Gives back the message of a parked receive, which ends as cancelled.
    pub(super) fn unpark(&mut self, cx: &mut Context, index: RequestIndex, claim: ClaimId) {
        let message = self.unexpected.remove(Place::Claimed(claim));
        cx.requests.fail(index, Error::CANCELLED);
        self.offer_again(cx, message);
    }

    fn offer_again(&mut self, cx: &mut Context, message: Message) {
        let peer = message.envelope.peer;
        self.match_again(cx, message);
        self.resume_after_tentative(cx, peer);
    }

    /// Fetches all of a rendezvous that its receive would truncate, in case that is dropped, and parks the
    /// receive meanwhile. Returns false if it cannot be dropped, or the message is too long for that.
    #[cold]
    pub(super) fn fetch_whole(&mut self, cx: &mut Context, matched: Matched, rts: Rts) -> bool {
        let request = &cx.requests[matched.index];
        let Request { envelope, arrival, .. } = *request;
        if request.mode() != ReceiveMode::Returnable
            || envelope.len > cx.config.unexpected_budget / WHOLE_MESSAGE_SHARE
        {
            return false;
        }
        let Some((span, held)) = Span::EMPTY.private_copy(envelope.len, 0..0) else { return false };
        let keeper = cx.requests.open(Owner::Unexpected, span, Some(held));
        let kept = self.assign(cx, keeper, &envelope, arrival);
        self.park(cx, matched, Message { envelope, body: Body::Requeued(keeper), arrival });
        self.start_rendezvous(cx, kept, rts);
        true
    }

    /// Resumes the receive that has matched a requeued message, if any has, now that its last byte has landed.
    pub(super) fn resume_taker_of(&mut self, cx: &mut Context, earlier: RequestIndex) {
        let place = self.unexpected.place_of(Origin::Own(earlier));
        if let Some(taker) = place.and_then(|place| self.unexpected.taker(place)) {
            self.resume(cx, taker);
        }
    }

    /// Completes a receive from the request of an earlier one, which has ended, and frees that.
    #[cold]
    pub(super) fn complete_from_requeued(
        &mut self,
        cx: &mut Context,
        earlier: RequestIndex,
        matched: Matched,
    ) {
        let source = cx.requests[earlier].span;
        // The buffer keeps the span alive until this returns.
        let (result, _buffer) = cx.requests.collect(earlier);
        let error = result.err();
        if let Some(whole) = error.as_ref().and_then(Error::whole_message) {
            return self.copy_in(cx, matched, whole.into());
        }
        // The earlier receive may itself have got only the start of the message.
        let had = error.as_ref().and_then(Error::lengths).map_or(source.len(), |(_, had)| had);
        // The earlier buffer's length and type do not concern this receive.
        let is_of_buffer = |kind| matches!(kind, ErrorKind::Truncated | ErrorKind::Misaligned);
        if let Some(error) = error.filter(|error| !is_of_buffer(error.kind())) {
            return self.fail(cx, matched, error);
        }
        let source = source.truncated(had.min(source.len()));
        let kept = landing::copy_from_span(cx, matched.index, &source);
        self.complete(cx, matched, kept);
    }
}

/// Keeps all of a message that its receive is about to truncate to `kept` bytes, in case that is dropped.
#[cold]
pub(super) fn keep_whole(
    cx: &mut Context,
    index: RequestIndex,
    kept: usize,
    copy_message: impl FnOnce(Room<'_>),
) {
    let request = &cx.requests[index];
    if request.mode() == ReceiveMode::Ordinary {
        return;
    }
    let Ok(mut whole) = bytemuck::allocation::try_zeroed_slice_box(request.envelope.len) else {
        return;
    };
    copy_message(Room::from(&mut *whole));
    let error = cx.requests[index].error.take();
    let error = error.unwrap_or_else(|| landing::truncation(cx, index, kept));
    cx.requests[index].error = Some(error.with_whole_message(whole));
}

/// Frees the request of a requeued message that will never be received, now or once its data has come.
pub(super) fn forget(cx: &mut Context, index: RequestIndex) {
    if cx.requests.is_finished(index) {
        return cx.requests.discard(index);
    }
    cx.requests.set_owner(index, Owner::Abandoned);
    // A line of tentative matches may still list the receive under this arrival, and must not post it again.
    cx.requests[index].arrival = 0;
}
