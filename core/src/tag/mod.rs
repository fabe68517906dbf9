//! Tagged messages: matching, the eager and rendezvous protocols, and credit.
//!
//! A short message travels whole (eager), against credit from the receiver's budget. A long one, or one
//! without credit, sends an RTS, and its data moves once a receive has matched (rendezvous): copied from
//! mapped memory, fetched by RDMA reads, written by its sender, or sent in frames after a CTS.
//!
//! The [`Sender`] and the [`Receiver`] share no state. [`TagLayer`] has both, and the calls that concern a
//! request of either kind.

#![forbid(unsafe_code)]

mod receive;
mod send;
mod wire;

use std::sync::Arc;

use matchwire_transport::{Budget, Fence};

pub(crate) use receive::{Receiver, Refusal, SourceState};
pub(crate) use send::{Sender, try_send, try_send_short, try_send_whole};

use crate::{
    Channel, Envelope, Error, Level, Peer,
    buffer::Store,
    conn::Loss,
    context::Context,
    request::{Outcome, Receive, Request, RequestIndex, Send, SendPhase, State},
};

/// The most sends to one peer that can be open at once.
pub const MAX_OPEN_SENDS: usize = 1 << 17;

pub(crate) struct TagLayer {
    pub(crate) sender: Sender,
    pub(crate) receiver: Receiver,
}

/// Which half has a request.
enum Side {
    Sender,
    Receiver,
    /// A send to this endpoint itself, which waits in the receiver's unexpected queue.
    Loopback,
    Neither,
}

impl Side {
    fn of(request: &Request) -> Self {
        match request.state {
            State::Send(Send { phase: SendPhase::Loopback, .. }) => Self::Loopback,
            State::Send(_) => Self::Sender,
            State::Posted | State::Matched(_) | State::MultiRecv(_) | State::Probing(_) => {
                Self::Receiver
            }
            State::Free
            | State::Starting
            | State::Finished
            | State::Access(_)
            | State::Revoking
            | State::Collective(_)
            | State::Agreeing(_)
            | State::Triggered => Self::Neither,
        }
    }
}

impl TagLayer {
    pub(crate) fn new(cx: &Context, budget: Arc<Budget>) -> Self {
        Self { sender: Sender::default(), receiver: Receiver::new(cx, budget) }
    }

    /// Starts to send a request's span, as a message with the tag, data and channel of `envelope`.
    ///
    /// Only the program's own sends are first [checked](Sender::is_below_limit) against the limit on open ones.
    /// The library's own cannot be refused, so beyond the limit they wait in the queue.
    pub(crate) fn start_send(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        envelope: Envelope,
        level: Level,
    ) {
        let len = cx.requests[index].span.len();
        cx.requests.set_envelope(index, Envelope { len, ..envelope });
        self.start(cx, index, level, false);
    }

    /// Starts to send the notice of a put, whose request has the notice's envelope and the put's length.
    pub(crate) fn start_notice(&mut self, cx: &mut Context, index: RequestIndex) {
        self.start(cx, index, Level::Reusable, true);
    }

    fn start(&mut self, cx: &mut Context, index: RequestIndex, level: Level, is_notice: bool) {
        let peer = cx.requests[index].envelope.peer;
        let send = Send {
            level,
            phase: SendPhase::Queued,
            is_cancelling: false,
            is_notice,
            is_withdrawable: false,
        };
        if peer == Peer::NULL {
            cx.requests.finish(index);
        } else if peer == cx.me() {
            self.receiver.send_to_self(cx, index, send);
        } else {
            self.sender.start(cx, index, send);
        }
    }

    /// Sends what waits for a peer, and posts its reads, as far as there is room and credit. Returns whether
    /// anything went out.
    pub(crate) fn progress_pending(&mut self, cx: &mut Context, peer: Peer) -> bool {
        self.receiver.send_ahead(cx, peer)
            | self.sender.progress_pending(cx, peer)
            | self.receiver.post_reads(cx, peer)
    }

    /// Asks for a send, a receive or a probe to end as cancelled. It may still end in any other way.
    pub(crate) fn cancel(&mut self, cx: &mut Context, index: RequestIndex) {
        match Side::of(&cx.requests[index]) {
            Side::Sender => self.sender.cancel(cx, index),
            Side::Receiver => self.receiver.cancel(cx, index),
            Side::Loopback => self.receiver.cancel_send_to_self(cx, index),
            Side::Neither => {}
        }
    }

    /// Ends a send, a receive or a probe for its caller without needing anything of its peer, unless its
    /// buffer is exposed or memory is short.
    pub(crate) fn detach_caller(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
    ) -> Option<Outcome> {
        let request = &mut cx.requests[index];
        if request.state.is_notice() {
            return Some(send::leave_unconfirmed(cx, index));
        }
        match Side::of(request) {
            Side::Sender => self.sender.release(cx, index),
            Side::Receiver => self.receiver.release(cx, index),
            Side::Loopback => {
                self.receiver.take_back_send_to_self(cx, index);
                Some(cx.requests.collect(index))
            }
            Side::Neither => None,
        }
    }

    /// Stops a step of a collective from touching the program's memory, and cancels it if it can. Only a
    /// collective's own scratch memory is ever exposed.
    pub(crate) fn stop_step(&mut self, cx: &mut Context, index: RequestIndex) {
        let request = &mut cx.requests[index];
        match Side::of(request) {
            Side::Sender => self.sender.withdraw_or_cancel(cx, index),
            Side::Receiver if request.state.rendezvous().is_some() => {
                self.receiver.discard_step(cx, index)
            }
            Side::Receiver => self.receiver.cancel(cx, index),
            Side::Loopback => self.receiver.take_back_send_to_self(cx, index),
            Side::Neither => {}
        }
    }

    /// Ends the sends, receives and probes on a channel with `error`, unless they succeed first. `concerns` chooses
    /// among their peers, where the null peer stands for any source.
    #[cold]
    pub(crate) fn interrupt_channel(
        &mut self,
        cx: &mut Context,
        channel: Channel,
        concerns: impl Fn(Peer) -> bool,
        error: &Error,
    ) {
        let is_concerned = |request: &Request| {
            let own = match Side::of(request) {
                Side::Receiver if request.state.is_unmatched() => {
                    self.receiver.pattern_of(request).map(|pattern| pattern.parts().0)
                }
                Side::Sender | Side::Loopback | Side::Receiver => {
                    Some(request.envelope.channel.bits())
                }
                Side::Neither => None,
            };
            own == Some(channel.bits()) && concerns(request.envelope.peer) && !request.is_requeued()
        };
        for id in cx.requests.select_open(is_concerned) {
            let Some(index) = cx.requests.find_open(id) else { continue };
            cx.requests.blame(index, error.clone());
            let is_writing = |send: &Send| matches!(send.phase, SendPhase::Writing(_));
            match (Side::of(&cx.requests[index]), cx.requests[index].state.send()) {
                (Side::Sender, Some(send)) if !is_writing(send) && !send.is_notice => {
                    self.sender.withdraw_or_cancel(cx, index);
                }
                _ => self.cancel(cx, index),
            }
        }
    }

    /// Drops what is kept for a peer whose link has ended. [`fail_request`](Self::fail_request) follows for
    /// each of its requests.
    pub(crate) fn link_ended(&mut self, cx: &mut Context, loss: &Loss) {
        self.sender.forget(loss.peer);
        self.receiver.link_ended(cx, loss);
    }

    /// Fails a request with a lost peer, unless it is a receive whose message had all arrived. If its sink
    /// is in a segment and may still be written, returns that segment and until when.
    pub(crate) fn fail_request(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        loss: &Loss,
    ) -> Option<(Arc<Store>, Fence)> {
        match Side::of(&cx.requests[index]) {
            Side::Sender => cx.requests.fail(index, loss.error.clone()),
            Side::Receiver => return self.receiver.fail_for_loss(cx, index, loss),
            Side::Loopback | Side::Neither => {}
        }
        None
    }

    /// Panics if the layer's tables disagree with the requests.
    pub(crate) fn check_invariants(&self, cx: &Context) {
        self.sender.check_invariants(cx);
        self.receiver.check_invariants(cx);
    }
}

/// The bytes that a send or a receive has moved, if it is under way: that is, if it waits for no match, so
/// that a little more time may see it to its end.
pub(crate) fn bytes_moved(request: &Request) -> Option<usize> {
    if let State::Matched(Receive::Rendezvous(rendezvous)) = &request.state {
        return Some(rendezvous.landed.done);
    }
    let send = request.state.send()?;
    match send.phase {
        SendPhase::Eager { sent } | SendPhase::Streaming { sent, .. } => Some(sent.done),
        SendPhase::Writing(writing) => Some(writing.posted.done + writing.reported),
        SendPhase::AwaitingFin if send.level != Level::Matched || send.is_withdrawable => {
            Some(request.span.len())
        }
        SendPhase::Queued
        | SendPhase::AwaitingCts { .. }
        | SendPhase::AwaitingFin
        | SendPhase::Loopback => send.is_notice.then_some(0),
    }
}

/// The error of a request whose sink has been quarantined, since it may still be written.
fn quarantined(loss: &Loss) -> Error {
    let text = format_args!("{}; the buffer is withheld, as it may still be written", loss.error);
    Error::new(crate::ErrorKind::PeerLost, text).with_peer(loss.peer)
}
