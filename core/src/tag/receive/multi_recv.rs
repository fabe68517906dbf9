//! Persistent receives, which pack one message after another into their buffer.
//!
//! Each message gets a request of its own, whose span is a part of the persistent receive's.

use super::Receiver;
use crate::{
    Envelope, Error, Match, Peer,
    context::Context,
    request::{Matched, MultiRecv, Owner, Request, RequestIndex, RequestTable, Role, State},
};

/// Each message starts at a multiple of this.
const ALIGNMENT: usize = 8;

fn multi_recv_of(request: &mut Request) -> &mut MultiRecv {
    let State::MultiRecv(multi_recv) = &mut request.state else {
        unreachable!("a persistent receive ends after the last of its messages")
    };
    multi_recv
}

impl Receiver {
    pub(crate) fn start_persistent(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        selector: &Match,
        min_free: usize,
    ) {
        let pattern = selector.pattern();
        let request = &mut cx.requests[index];
        request.state =
            State::MultiRecv(MultiRecv { is_posted: true, min_free, used: 0, landing: 0 });
        // The program reads earlier messages meanwhile, so no peer or NIC is let at the buffer.
        request.span = request.span.aliased();
        request.envelope =
            Envelope { peer: selector.source.unwrap_or(Peer::NULL), ..Envelope::NULL };
        self.posted.push(index.number(), pattern, true);
        // One that nobody collects is freed as it ends, and its record may be used again.
        let id = request.id();
        let is_posted = |cx: &Context| {
            cx.requests.find(id).is_some() && cx.requests[index].state.is_unmatched()
        };
        while is_posted(cx)
            && let Some(place) = self.unexpected.find(&pattern)
        {
            self.receive_kept(cx, index, place);
        }
        if is_posted(cx) {
            self.solicit(cx, pattern);
        }
        let Some(source) = selector.source.filter(|_| is_posted(cx)) else { return };
        if source == Peer::NULL {
            self.retire(cx, index, None);
        } else if source == cx.me() {
            self.loopback.remember(&cx.requests, index);
        } else if let Err(error) = cx.conn.watch_source(source, &pattern) {
            self.retire(cx, index, Some(error));
        }
    }

    /// Makes the request for a message of `len` bytes in a persistent receive.
    pub(super) fn open_packed(
        &mut self,
        cx: &mut Context,
        parent: RequestIndex,
        len: usize,
    ) -> Matched {
        let request = &mut cx.requests[parent];
        let receive = request.id();
        let capacity = request.span.len();
        let multi_recv = multi_recv_of(request);
        let offset = multi_recv.used;
        let room = capacity - offset;
        let kept = len.min(room);
        let taken = kept.next_multiple_of(ALIGNMENT).min(room);
        multi_recv.used += taken;
        multi_recv.landing += 1;
        let is_full = room - taken < multi_recv.min_free || taken == room && room > 0;
        request.envelope.len = offset + kept;
        let owner = if let Owner::Queue { token } = *request.owner() {
            Owner::PackedMessage { token, receive, offset }
        } else {
            Owner::Abandoned
        };
        let counter = request.counter();
        let span = request.span.part(offset, kept);
        let index = cx.requests.open(owner, span, None);
        cx.requests[index].set_counter(counter);
        if cx.requests.is_tracing() {
            cx.requests.trace(index, "recv", Role::Receives);
        }
        // With no room for another request it ends as if it were full, and later messages are unexpected.
        if is_full || cx.requests.check_room().is_err() {
            self.retire(cx, parent, None);
        }
        Matched { index, parent: Some(receive), is_cancelling: false }
    }

    /// Stops a persistent receive from matching. It ends after the last of its messages.
    pub(super) fn retire(&mut self, cx: &mut Context, index: RequestIndex, error: Option<Error>) {
        self.posted.remove(index.number());
        let request = &mut cx.requests[index];
        if error.is_none() {
            // Its counter has counted its messages.
            request.set_counter(None);
        }
        request.error = error;
        let multi_recv = multi_recv_of(request);
        multi_recv.is_posted = false;
        if multi_recv.landing == 0 {
            cx.requests.finish(index);
        }
    }
}

/// Notes that a message of a persistent receive has landed or failed.
pub(super) fn message_ended(requests: &mut RequestTable, parent: RequestIndex) {
    let multi_recv = multi_recv_of(&mut requests[parent]);
    multi_recv.landing -= 1;
    if !multi_recv.is_posted && multi_recv.landing == 0 {
        requests.finish(parent);
    }
}
