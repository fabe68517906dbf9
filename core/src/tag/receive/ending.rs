//! Ends receives early: for a cancel, a deadline, the loss or shutdown of their source, or a close.

use std::sync::Arc;

use matchwire_transport::Fence;

use super::{
    Receiver, Refusal, loopback,
    unexpected::{Body, Origin, Place},
};
use crate::{
    Error, ErrorKind, Peer,
    buffer::{Held, Store},
    conn::{Loss, Shutdown},
    context::{Context, PendingWork},
    request::{Outcome, Receive, Rendezvous, RequestIndex, Send, SendPhase, State, Transfer},
};

/// A receive that fails once its lost peer can no longer write to its buffer.
pub(super) struct Fenced {
    index: RequestIndex,
    fence: Fence,
    error: Error,
}

impl Receiver {
    /// Fails a receive or a probe that can still match. One that its sender has claimed goes on instead, since that
    /// may be writing to its buffer, and its RTS is on its way.
    pub(crate) fn fail_unmatched(&mut self, cx: &mut Context, index: RequestIndex, error: Error) {
        let state = cx.requests[index].state;
        if let State::MultiRecv(_) = state {
            self.retire(cx, index, Some(error));
        } else if let State::Probing(kind) = state {
            self.probes.fail(&mut cx.requests, index, kind, error);
        } else if self.retract(cx, index) {
            self.posted.remove(index.number());
            cx.requests.fail(index, error);
        }
    }

    /// Cancels a receive or a probe if neither side has matched it, or later if its message is withdrawn.
    pub(in crate::tag) fn cancel(&mut self, cx: &mut Context, index: RequestIndex) {
        let state = &mut cx.requests[index].state;
        if state.is_unmatched() {
            self.fail_unmatched(cx, index, Error::CANCELLED);
        } else if let State::Matched(
            Receive::Parked { matched, .. } | Receive::Rendezvous(Rendezvous { matched, .. }),
        ) = state
        {
            matched.is_cancelling = true;
        }
    }

    /// Ends a receive or a probe for its caller, unless a peer or a NIC may be writing to its buffer, or
    /// memory is short. A message that it had matched goes to the next receive.
    pub(in crate::tag) fn release(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
    ) -> Option<Outcome> {
        let request = &cx.requests[index];
        if let Some(rendezvous) = request.state.rendezvous() {
            let is_exposed = match rendezvous.transfer {
                Transfer::CoopCopy => true,
                Transfer::SenderLost { sender_copies_half } => sender_copies_half,
                Transfer::Read { .. } => {
                    let link = cx.conn.link(request.envelope.peer);
                    request.span.arena().is_some()
                        || link.is_some_and(|link| link.has_pins_of(request.id()))
                }
                Transfer::Streamed
                | Transfer::Written { .. }
                | Transfer::AwaitingMapping { .. } => false,
            };
            return if is_exposed { None } else { self.requeue(cx, index, true) };
        }
        match request.state.parked_on() {
            Some(claim) => self.unpark(cx, index, claim),
            None => self.cancel(cx, index),
        }
        cx.requests.is_finished(index).then(|| cx.requests.collect(index))
    }

    /// Keeps the sender of a collective's step from its memory, and drops whatever else comes for it.
    pub(in crate::tag) fn discard_step(&mut self, cx: &mut Context, index: RequestIndex) {
        let request = &mut cx.requests[index];
        self.revoke_grants(request);
        drop(request.take_buffer());
    }

    /// Fails the receives and probes from a closing peer that none of its remaining messages can match.
    pub(crate) fn source_shut_down(
        &mut self,
        cx: &mut Context,
        peer: Peer,
        shutdown: Shutdown,
        error: &Error,
    ) {
        self.needs_slow_checks = true;
        self.solicitor.note_change(cx);
        for id in cx.requests.with_peer(peer) {
            let Some(index) = cx.requests.find_open(id) else { continue };
            let request = &cx.requests[index];
            let may_match = || {
                shutdown != Shutdown::Complete
                    && self.pattern_of(request).is_some_and(|pattern| shutdown.may_send(&pattern))
            };
            if request.state.is_unmatched() && !may_match() {
                self.fail_unmatched(cx, index, error.clone());
            }
        }
    }

    /// Takes back a lost peer's credit. What it has left unreceived moves to the allowance for such messages.
    pub(in crate::tag) fn link_ended(&mut self, cx: &mut Context, loss: &Loss) {
        let freed =
            loss.rx_credits.reserved() + self.leftovers.add(loss.rx_credits.unexpected_charge());
        self.budget.give_back(freed);
        self.exposed_at_loss.clear();
        self.solicitor.note_change(cx);
        let Some(mut inbound) = self.peers.remove(loss.peer) else { return };
        if let Some(assembly) = inbound.assembly {
            self.recycle(cx, assembly.bytes, &assembly.envelope);
        }
        self.stop_soliciting(cx, loss.peer, inbound.is_supplied);
        let fence = loss.ended.unfenced.sinks.as_ref();
        self.exposed_at_loss.extend(
            Self::end_grants_for_loss(inbound.grants, fence).chain(inbound.adverts.close_all()),
        );
        if let Some(fence) = fence {
            fence.quarantine(inbound.adverts.words);
        }
    }

    /// As [`TagLayer::fail_request`](crate::tag::TagLayer::fail_request).
    pub(in crate::tag) fn fail_for_loss(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        loss: &Loss,
    ) -> Option<(Arc<Store>, Fence)> {
        let request = &mut cx.requests[index];
        let unfenced = &loss.ended.unfenced;
        let writes =
            unfenced.sinks.clone().filter(|_| self.exposed_at_loss.contains(&request.id()));
        if request.state.is_unmatched() {
            let Some(fence) = writes else {
                self.fail_unmatched(cx, index, loss.error.clone());
                return None;
            };
            self.posted.remove(index.number());
            return self.withhold(cx, index, fence, loss);
        }
        let Some(&Rendezvous { matched, transfer, landed, .. }) = request.state.rendezvous() else {
            // A parked message may be whole. A persistent receive ends with the last of its messages.
            self.resume(cx, index);
            return None;
        };
        let fence = match transfer {
            Transfer::CoopCopy | Transfer::SenderLost { sender_copies_half: true } => {
                (!loss.ended.has_stopped).then(|| unfenced.writes.clone().unwrap_or_default())
            }
            Transfer::Read { is_zero_copy, .. } => unfenced.reads.clone().filter(|_| is_zero_copy),
            Transfer::Written { .. } => writes,
            Transfer::Streamed
            | Transfer::AwaitingMapping { .. }
            | Transfer::SenderLost { sender_copies_half: false } => None,
        };
        let Some(fence) = fence else {
            if let Transfer::Read { .. } = transfer {
                // The reads may have fetched what the sender wrote after it took its buffer back.
                request.span.wipe(landed.done);
            }
            self.fail(cx, matched, loss.error.clone());
            return None;
        };
        self.withhold(cx, index, fence, loss)
    }

    /// Fails a receive whose sink may be written until `fence`. That is taken from its owner. A slice cannot be, so
    /// its blocking call waits.
    fn withhold(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        fence: Fence,
        loss: &Loss,
    ) -> Option<(Arc<Store>, Fence)> {
        let request = &mut cx.requests[index];
        if request.span.plain().is_some()
            && Held::is_reachable(request.held())
            && !Held::is_segment(request.held())
        {
            if request.state.is_unmatched() {
                request.state = State::Starting;
            }
            self.fenced.push(Fenced { index, fence, error: loss.error.clone() });
            cx.pending_work.insert(PendingWork::POLL_FENCES);
            return None;
        }
        let segment = request.quarantine(&fence);
        self.fail_exposed(cx, index, crate::tag::quarantined(loss));
        Some((segment?, fence))
    }

    /// Ends such a receive. One that was only promised has had no message, so its error has no envelope.
    fn fail_exposed(&mut self, cx: &mut Context, index: RequestIndex, error: Error) {
        match cx.requests[index].state.rendezvous() {
            Some(&Rendezvous { matched, .. }) => self.fail(cx, matched, error),
            None => cx.requests.fail(index, error),
        }
    }

    /// Fails the receives whose fences have passed, and returns whether there were any.
    pub(crate) fn poll_fences(&mut self, cx: &mut Context) -> bool {
        let passed = Vec::from_iter(self.fenced.extract_if(.., |fenced| fenced.fence.has_passed()));
        cx.pending_work.set(PendingWork::POLL_FENCES, !self.fenced.is_empty());
        let has_any = !passed.is_empty();
        for Fenced { index, error, .. } in passed {
            self.fail_exposed(cx, index, error);
        }
        has_any
    }

    /// Cancels the unmatched receives and the sends to this endpoint, and refuses the messages whose senders
    /// wait. Two endpoints that close with sends open to each other must not wait for each other.
    pub(crate) fn close(&mut self, cx: &mut Context) {
        self.is_closing = true;
        for id in cx.requests.select_open(|_| true) {
            let Some(index) = cx.requests.find_open(id) else { continue };
            let state = cx.requests[index].state;
            if let State::Send(Send { phase: SendPhase::Loopback, .. }) = state {
                self.fail_send_to_self(cx, index, loopback::unreceived(Refusal::Closed));
            } else if let State::Posted | State::MultiRecv(_) = state {
                self.cancel(cx, index);
            }
        }
        for origin in self.unexpected.origins() {
            if let Some(place) = self.unexpected.place_of(origin)
                && !self.will_be_whole(cx, origin, place)
            {
                self.refuse_for_close(cx, place);
            }
        }
        self.review_holders(cx);
    }

    /// Whether a kept message can be received from a closing endpoint.
    fn will_be_whole(&self, cx: &Context, origin: Origin, place: Place) -> bool {
        let taker = self.unexpected.taker(place);
        match origin {
            Origin::Own(index) => cx.requests.is_finished(index) || taker.is_some(),
            Origin::Remote { .. } => taker.is_some_and(|taker| {
                let is_rendezvous = matches!(self.unexpected.get(place).body, Body::Rendezvous(_));
                !(is_rendezvous && cx.requests[taker].mode().belongs_to_stream())
            }),
        }
    }

    fn refuse_for_close(&mut self, cx: &mut Context, place: Place) {
        let (message, taker) = self.unexpected.remove_or_fail_claim(place, || Error::CANCELLED);
        self.refuse(cx, message, Refusal::Closed);
        if let Some(State::Matched(receive)) = taker.map(|taker| cx.requests[taker].state) {
            let error = Error::new(ErrorKind::Cancelled, "the endpoint has been closed");
            self.fail(cx, receive.matched(), error);
        }
    }
}
