//! Messages from an endpoint to itself, which are copied from buffer to buffer.

use std::collections::VecDeque;

use super::{
    Receiver, Refusal,
    unexpected::{Body, Message, Origin, Place},
};
use crate::{
    Envelope, Error, ErrorKind, Level, OpId, Protocol,
    buffer::Cursor,
    conn::charge,
    context::Context,
    request::{Owner, Request, RequestIndex, RequestTable, Send, SendPhase, State},
};

/// The posted operations with this endpoint itself that did not end at once. Some may have ended since.
#[derive(Default)]
pub(super) struct Loopback {
    all: Vec<OpId>,
    /// The sends among them that could complete if their message were copied.
    sends: VecDeque<OpId>,
}

/// The level of a request that is a send to this endpoint itself.
fn level_of(request: &Request) -> Option<Level> {
    let send = request.state.send()?;
    matches!(send.phase, SendPhase::Loopback).then_some(send.level)
}

impl Loopback {
    /// Notes a request that only this endpoint's own later calls can match, if it is a posted one.
    pub(super) fn remember(&mut self, requests: &RequestTable, index: RequestIndex) {
        let request = &requests[index];
        if !matches!(request.owner(), Owner::Queue { .. }) {
            return;
        }
        if self.all.len() == self.all.capacity() {
            self.all.retain(|&id| requests.find_open(id).is_some());
            self.sends.retain(|&id| requests.find_open(id).is_some());
            self.all.reserve(self.all.len());
        }
        self.all.push(request.id());
        if level_of(request).is_some_and(|level| level != Level::Matched) {
            self.sends.push_back(request.id());
        }
    }
}

pub(super) fn unreceived(why: Refusal) -> Error {
    let text = match why {
        Refusal::Closed => "the endpoint closed without receiving its own message",
        Refusal::GroupDropped => "the endpoint dropped the group without receiving its own message",
    };
    Error::new(ErrorKind::Undelivered, text)
}

impl Receiver {
    pub(in crate::tag) fn send_to_self(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        send: Send,
    ) {
        let arrival = cx.requests.next_arrival();
        let request = &mut cx.requests[index];
        request.state = State::Send(Send { phase: SendPhase::Loopback, ..send });
        let id = request.id();
        let envelope = Envelope { len: request.span.len(), ..request.envelope };
        cx.conn.traffic_with(envelope.peer).outgoing(Protocol::Eager).add(1, envelope.len);
        let message = Message { envelope, body: Body::Loopback(index), arrival };
        if let Some(entry) = self.take_match(&envelope) {
            self.on_match(cx, entry, message);
        } else if envelope.len <= cx.config.eager_limit
            && !self.is_closing
            && let Some(body) = self.copy_out(&cx.requests[index])
        {
            cx.requests.finish(index);
            self.add_unexpected(cx, Message { body, ..message });
        } else {
            self.add_unexpected(cx, message);
        }
        if cx.requests.find_open(id).is_some() {
            self.loopback.remember(&cx.requests, index);
        }
    }

    /// A copy of a send's bytes, if its level and the budget let it complete with that.
    fn copy_out(&mut self, request: &Request) -> Option<Body> {
        let len = request.span.len();
        if level_of(request)? == Level::Matched || !self.budget.take_own(charge(len)) {
            return None;
        }
        let Some(mut bytes) = self.unexpected_pool.take(len) else {
            self.budget.give_back(charge(len));
            return None;
        };
        request.span.pack(&mut Cursor::default(), bytes.room(len));
        Some(Body::Eager { bytes, awaits_fin: None })
    }

    fn place_of_send(&self, index: RequestIndex) -> Place {
        let place = self.unexpected.place_of(Origin::Own(index));
        place.expect("a send to this endpoint that has not ended has a message in the queue")
    }

    /// Completes a request if it is a send to this endpoint whose message can be copied, since the thread
    /// that alone could receive it is about to wait for it. Returns whether the request has ended.
    pub(crate) fn complete_by_copying(&mut self, cx: &mut Context, index: RequestIndex) -> bool {
        if let Some(body) = self.copy_out(&cx.requests[index]) {
            self.unexpected.replace_body(self.place_of_send(index), body);
            cx.requests.finish(index);
            return true;
        }
        cx.requests.is_finished(index)
    }

    /// Fails a send to this endpoint or an unmatched receive, since a wait for it could never end.
    #[cold]
    pub(crate) fn fail_endless_wait(&mut self, cx: &mut Context, index: RequestIndex) {
        let endless = |why: &str| Error::invalid(format_args!("this wait could never end: {why}"));
        let request = &cx.requests[index];
        if level_of(request).is_some() {
            let why = "a send to this same endpoint needs its receive to be posted first";
            self.fail_send_to_self(cx, index, endless(why));
        } else if request.state.is_unmatched() {
            let why = "a receive from this same endpoint needs its send to come first";
            self.fail_unmatched(cx, index, endless(why));
        }
    }

    /// For an open request with this endpoint that has become a posted one.
    pub(crate) fn remember_posted_loopback(&mut self, cx: &Context, index: RequestIndex) {
        self.loopback.remember(&cx.requests, index);
    }

    /// Whether a posted operation may be waiting for this endpoint's own later calls.
    #[inline]
    pub(crate) fn has_posted_loopback(&self) -> bool {
        !self.loopback.all.is_empty()
    }

    /// Completes one of the posted sends to this endpoint by copying, and returns whether it could.
    pub(crate) fn complete_a_posted_send(&mut self, cx: &mut Context) -> bool {
        while let Some(id) = self.loopback.sends.pop_front() {
            let Some(index) = cx.requests.find_open(id) else { continue };
            let has_ended = self.complete_by_copying(cx, index);
            if !has_ended {
                self.loopback.sends.push_back(id);
            }
            return has_ended;
        }
        false
    }

    /// The posted operations with this endpoint itself, unless they are sure to be fewer than `count`.
    pub(crate) fn posted_loopback(
        &mut self,
        cx: &Context,
        count: usize,
    ) -> Option<Vec<RequestIndex>> {
        let all = Some(&mut self.loopback.all).filter(|all| all.len() >= count)?;
        all.retain(|&id| cx.requests.find_open(id).is_some());
        Some(all.iter().map(|id| id.index()).collect())
    }

    /// Fails a send that waits. If it has been claimed, its receive gets the same error.
    pub(super) fn fail_send_to_self(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        error: Error,
    ) {
        match self.place_of_send(index) {
            place @ Place::Unexpected(_) => self.unexpected.remove(place),
            place @ Place::Claimed(_) => {
                self.unexpected.replace_body(place, Body::Failed(error.clone()))
            }
        };
        cx.requests.fail(index, error);
    }

    pub(in crate::tag) fn cancel_send_to_self(&mut self, cx: &mut Context, index: RequestIndex) {
        if let Place::Unexpected(_) = self.place_of_send(index) {
            self.fail_send_to_self(cx, index, Error::CANCELLED);
        }
    }

    /// Ends a send whose buffer must be given back. One that has been claimed completes if it can.
    pub(in crate::tag) fn take_back_send_to_self(&mut self, cx: &mut Context, index: RequestIndex) {
        if let Place::Unexpected(_) = self.place_of_send(index) {
            self.fail_send_to_self(cx, index, Error::CANCELLED);
        } else if !self.complete_by_copying(cx, index) {
            let text = "the send was taken back after its message had been claimed";
            self.fail_send_to_self(cx, index, Error::new(ErrorKind::Cancelled, text));
        }
    }
}
