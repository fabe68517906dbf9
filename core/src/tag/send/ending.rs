//! Ends a send early: by a cancel, which its receiver decides, or by a withdrawal, which needs nothing of it.
//!
//! A receiver that has heard of a message either drops it and says `Cancelled`, or has already matched it and
//! says nothing, so that the send ends as it would have.
//!
//! A send can be withdrawn if its data leaves only in this endpoint's own frames and writes. Its receive ends
//! only with the last frame, so until that has left, the sender alone decides whether the message is delivered.

use super::{Sender, writing::writing_of};
use crate::{
    Error, Level,
    conn::{Header, Kind},
    context::Context,
    request::{Lending, Outcome, Owner, RequestIndex, Send, SendPhase, Sequel},
};

/// How many cancelled sends a queue may hold beyond its open ones, before it is swept.
pub(super) const STALE_SENDS: usize = 64;

fn send_of(cx: &mut Context, index: RequestIndex) -> &mut Send {
    cx.requests[index].state.send_mut().expect("the request is a send")
}

impl Sender {
    /// Asks for a send to end as cancelled. It may still end in any other way.
    pub(in crate::tag) fn cancel(&mut self, cx: &mut Context, index: RequestIndex) {
        let id = cx.requests[index].id();
        let peer = cx.requests[index].envelope.peer;
        let send = send_of(cx, index);
        let may_be_unmatched = match send.phase {
            SendPhase::Queued => return self.cancel_queued(cx, index),
            // For a message in fragments, the `Cancel` follows the last of them.
            SendPhase::Eager { .. } => false,
            SendPhase::AwaitingCts { .. } => true,
            SendPhase::AwaitingFin => send.level == Level::Matched,
            SendPhase::Streaming { .. } | SendPhase::Writing(_) | SendPhase::Loopback => return,
        };
        if !std::mem::replace(&mut send.is_cancelling, true) && may_be_unmatched {
            cx.conn.send_control(peer, Header::with_arg(Kind::Cancel, id.0));
        }
    }

    fn cancel_queued(&mut self, cx: &mut Context, index: RequestIndex) {
        let peer = cx.requests[index].envelope.peer;
        self.end(cx, index, Some(Error::CANCELLED));
        let queues = self.peers.entry(peer);
        if queues.pending.len() > 2 * queues.open + STALE_SENDS {
            queues.pending.retain(|&id| cx.requests.find_open(id).is_some());
        }
        self.progress_pending(cx, peer);
    }

    /// Cancels a send that the peer has heard of, whose memory is not exposed and whose last byte has not left.
    fn withdraw(&mut self, cx: &mut Context, index: RequestIndex) {
        let id = cx.requests[index].id();
        let peer = cx.requests[index].envelope.peer;
        let queues = self.peers.entry(peer);
        queues.withdrawn += 1;
        if matches!(send_of(cx, index).phase, SendPhase::AwaitingCts { .. }) {
            queues.adverts.withdraw(id);
        }
        cx.conn.send_control(peer, Header::with_arg(Kind::Withdraw, id.0));
        self.end(cx, index, Some(Error::CANCELLED));
        self.progress_pending(cx, peer);
    }

    /// Takes a send's memory from the device, and has the message withdrawn once its writes have ended. The caller
    /// must take the buffer.
    fn withdraw_after_writes(&mut self, cx: &mut Context, index: RequestIndex) {
        let request = &mut cx.requests[index];
        let id = request.id();
        let peer = request.envelope.peer;
        if let Some(writing) = writing_of(request) {
            writing.then(Sequel::Withdraw);
        }
        cx.conn.live_link(peer).end_loans(id);
        self.pump(cx, peer, |pump| pump.follow_pieces(id));
        self.progress_pending(cx, peer);
    }

    /// Withdraws a send if that can be done, whatever its RTS said, and otherwise asks to cancel it.
    pub(in crate::tag) fn withdraw_or_cancel(&mut self, cx: &mut Context, index: RequestIndex) {
        match send_of(cx, index).phase {
            SendPhase::Eager { .. }
            | SendPhase::AwaitingCts { is_exposed: false, .. }
            | SendPhase::Streaming { .. } => self.withdraw(cx, index),
            SendPhase::Writing(_) => {
                drop(cx.requests[index].take_buffer());
                self.withdraw_after_writes(cx, index);
            }
            SendPhase::Queued
            | SendPhase::AwaitingCts { is_exposed: true, .. }
            | SendPhase::AwaitingFin
            | SendPhase::Loopback => self.cancel(cx, index),
        }
    }

    /// Ends a send for its caller, unless its buffer is exposed or memory is short.
    pub(in crate::tag) fn release(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
    ) -> Option<Outcome> {
        let Send { phase, is_withdrawable, .. } = *send_of(cx, index);
        match phase {
            SendPhase::Queued => self.cancel_queued(cx, index),
            SendPhase::Eager { .. } => self.withdraw(cx, index),
            SendPhase::AwaitingCts { .. } | SendPhase::Streaming { .. } if is_withdrawable => {
                self.withdraw(cx, index);
            }
            SendPhase::AwaitingCts { is_exposed: true, .. } | SendPhase::Loopback => return None,
            SendPhase::AwaitingCts { is_exposed: false, .. } => {
                return self.go_on_from_a_copy(cx, index, 0);
            }
            SendPhase::Streaming { sent, .. } => {
                return self.go_on_from_a_copy(cx, index, sent.done);
            }
            SendPhase::Writing(_) if is_withdrawable => {
                let outcome = leave_running(cx, index, Some(Error::CANCELLED));
                self.withdraw_after_writes(cx, index);
                return Some(outcome);
            }
            SendPhase::Writing(writing) => {
                let request = &cx.requests[index];
                let link = cx.conn.live_link(request.envelope.peer);
                let is_lent =
                    request.span.arena().is_some() || request.lending() >= Lending::ToOwnWrs;
                if is_lent && self.has_writes(request) {
                    return None;
                }
                link.end_loans(request.id());
                return self.go_on_from_a_copy(cx, index, writing.reported);
            }
            // One that could have been withdrawn has matched, and has all left.
            SendPhase::AwaitingFin if is_withdrawable => {
                return Some(leave_running(cx, index, None));
            }
            SendPhase::AwaitingFin => return Some(leave_unconfirmed(cx, index)),
        }
        Some(cx.requests.collect(index))
    }

    /// Copies the bytes from `sent` on, returns the caller's buffer, and asks the receiver to cancel.
    fn go_on_from_a_copy(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        sent: usize,
    ) -> Option<Outcome> {
        let request = &mut cx.requests[index];
        let len = request.span.len();
        let held = request.make_private(len, sent..len)?;
        self.cancel(cx, index);
        Some((cx.requests.conclude_early(index, Some(Error::CANCELLED), Owner::Abandoned), held))
    }
}

/// Returns the buffer, which the send needs no more, and an outcome. The request goes on with no owner.
fn leave_running(cx: &mut Context, index: RequestIndex, error: Option<Error>) -> Outcome {
    let held = cx.requests[index].take_buffer();
    (cx.requests.conclude_early(index, error, Owner::Abandoned), held)
}

/// Leaves running a send that will take effect and has not been confirmed, with an error that says so.
pub(in crate::tag) fn leave_unconfirmed(cx: &mut Context, index: RequestIndex) -> Outcome {
    let peer = cx.requests[index].envelope.peer;
    leave_running(cx, index, Some(Error::unconfirmed(peer, &cx.conn.name(peer))))
}
