//! The commonest arrival: a whole eager message, for a receive that is waiting and has room.
//!
//! One loop, [`Expected::land`], does that for every link and every way of receiving. A frame that it declines
//! is left where it is, for the worker's general dispatch. The steps, all inlined, are:
//!
//! 1. The `Receiver` passes an [`Expected`] to one of the connection layer's `offer_*` functions.
//! 2. That finds a link that has frames, and lends them to `land`, as one would to a closure.
//! 3. For each frame, `land` checks the credit and asks a [`Matcher`] for the receive: [`Oldest`] for posted
//!    receives, or [`BlockingReceive`] for one that has no request.

use std::{ops::ControlFlow, slice};

use matchwire_transport::{Payload, Room};

use super::Receiver;
use crate::{
    Envelope, Match, Peer, Protocol,
    buffer::{Cursor, Span},
    conn::{Frame, FrameConsumer, Frames, Kind, LinkRx, charge},
    context::Context,
    matching::{Entry, Pattern, Posted},
    request::{Request, RequestIndex, RequestTable},
};

/// A blocking receive leaves other work aside for at most this many calls in a row.
const MAX_CALLS_WITHOUT_PASS: u32 = 1024;

/// The receives that wait for messages.
trait Matcher {
    /// Completes the receive that takes a message, if that is known at once and its sink has room.
    fn take<F: Frames>(&mut self, envelope: Envelope, payload: Payload<'_>) -> bool;

    /// How many it has completed.
    fn taken(&self) -> usize;
}

struct Expected<R>(R);

impl<R: Matcher> FrameConsumer for Expected<R> {
    #[inline(always)]
    fn land<F: Frames>(
        &mut self,
        LinkRx { peer, credits, traffic, frames }: LinkRx<'_, F>,
    ) -> bool {
        // Stop before more credit is due to the peer: the general path sends that.
        let mut slack = credits.slack();
        let mut bytes = 0;
        frames.take_while(
            #[inline(always)]
            |header, payload| {
                let len = payload.len();
                let is_taken = header.is(Kind::Eager)
                    && slack >= charge(len)
                    && self.0.take::<F>(header.envelope(peer, len), payload);
                if is_taken {
                    slack -= charge(len);
                    bytes += len;
                }
                is_taken
            },
        );
        let count = self.0.taken();
        if count > 0 {
            credits.set_slack(slack);
            traffic.incoming(Protocol::Eager).add(count, bytes);
        }
        count > 0
    }
}

/// The memory of a sink that is contiguous and long enough for a message.
#[inline(always)]
fn room_for<'a>(sink: &'a Span, payload: Payload<'_>) -> Option<Room<'a>> {
    sink.room().filter(|room| payload.len() <= room.len())
}

#[inline(always)]
fn fill<F: Frames>(room: Room<'_>, payload: Payload<'_>) {
    if F::ARE_SHORT {
        room.copy_short_from(payload);
    } else {
        room.copy_from(payload);
    }
}

/// The oldest posted receives, for as long as each message matches the next of them.
struct Oldest<'a, T> {
    /// The receives that have not been taken.
    entries: slice::Iter<'a, Entry>,
    /// How many there were at first.
    offered: usize,
    table: T,
}

impl<'a, T> Oldest<'a, T> {
    #[inline(always)]
    fn new(entries: &'a [Entry], table: T) -> Self {
        Self { entries: entries.iter(), offered: entries.len(), table }
    }
}

/// How [`Oldest`] finds and ends its requests.
trait RequestAccess {
    fn get(&mut self, index: RequestIndex) -> Option<&mut Request>;
    fn finish(&mut self, index: RequestIndex);
}

impl RequestAccess for &mut RequestTable {
    #[inline(always)]
    fn get(&mut self, index: RequestIndex) -> Option<&mut Request> {
        Some(&mut self[index])
    }

    #[inline(always)]
    fn finish(&mut self, index: RequestIndex) {
        RequestTable::finish(self, index);
    }
}

/// Only the requests that have no completion entry, counter or trace. With those the loop makes no call, and so
/// stays in registers.
impl RequestAccess for &mut [Request] {
    #[inline(always)]
    fn get(&mut self, index: RequestIndex) -> Option<&mut Request> {
        self.get_mut(index.number() as usize).filter(|request| !request.needs_notification())
    }

    #[inline(always)]
    fn finish(&mut self, index: RequestIndex) {
        self[index.number() as usize].finish_without_notification();
    }
}

impl<T: RequestAccess> Matcher for Oldest<'_, T> {
    #[inline(always)]
    fn take<F: Frames>(&mut self, envelope: Envelope, payload: Payload<'_>) -> bool {
        let mut rest = self.entries.clone();
        if let Some(entry) = rest.next()
            && let Some(index) =
                entry.id_if_one_shot_match(envelope.match_bits()).map(RequestIndex::from_number)
            && let Some(request) = self.table.get(index)
        {
            if let Some(room) = room_for(&request.span, payload) {
                request.envelope = envelope;
                fill::<F>(room, payload);
            } else if !F::ARE_SHORT
                && request.span.is_layout()
                && payload.len() <= request.span.len()
            {
                request.envelope = envelope;
                request.span.unpack(&mut Cursor::default(), payload);
            } else {
                return false;
            }
            self.table.finish(index);
            self.entries = rest;
            return true;
        }
        false
    }

    #[inline(always)]
    fn taken(&self) -> usize {
        self.offered - self.entries.len()
    }
}

/// A blocking receive that has no request, and no entry in the posted queue.
struct BlockingReceive<'a> {
    pattern: Pattern,
    sink: &'a Span,
    posted: &'a mut Posted,
    received: Option<Envelope>,
}

impl Matcher for BlockingReceive<'_> {
    #[inline(always)]
    fn take<F: Frames>(&mut self, envelope: Envelope, payload: Payload<'_>) -> bool {
        // For an exact selector, older receives have been ruled out before the message came.
        if self.pattern.matches(envelope.match_bits())
            && (self.pattern.exact_bits().is_some()
                || !self.posted.has_match(envelope.match_bits()))
            && let Some(room) = room_for(self.sink, payload)
        {
            fill::<F>(room, payload);
            self.received = Some(envelope);
            return true;
        }
        false
    }

    #[inline(always)]
    fn taken(&self) -> usize {
        self.received.is_some().into()
    }
}

impl Receiver {
    /// Completes receives from a peer's channel, for as long as each message matches the oldest one.
    #[inline(always)]
    pub(crate) fn land_expected(&mut self, cx: &mut Context, peer: Peer) {
        if !self.posted.oldest().is_empty() && !self.land_short_burst(cx, peer) {
            self.land_burst(cx, peer);
        }
    }

    #[inline(never)]
    fn land_short_burst(&mut self, cx: &mut Context, peer: Peer) -> bool {
        let table = cx.requests.records_mut();
        let mut consumer = Expected(Oldest::new(self.posted.oldest(), table));
        let has_taken = cx.conn.offer_burst::<true>(peer, consumer.0.offered, &mut consumer);
        if has_taken {
            let taken = consumer.0.taken();
            self.posted.pop_oldest(taken);
            cx.requests.add_finished(taken);
        }
        has_taken
    }

    #[inline(never)]
    fn land_burst(&mut self, cx: &mut Context, peer: Peer) {
        let table = &mut cx.requests;
        let mut consumer = Expected(Oldest::new(self.posted.oldest(), table));
        if cx.conn.offer_burst::<false>(peer, consumer.0.offered, &mut consumer) {
            let taken = consumer.0.taken();
            self.posted.pop_oldest(taken);
        }
    }

    /// Completes the oldest receive with a frame from a network, or returns false.
    #[inline(always)]
    pub(crate) fn land_expected_frame(&mut self, cx: &mut Context, frame: Frame<'_>) -> bool {
        let table = &mut cx.requests;
        let mut consumer = Expected(Oldest::new(self.posted.oldest(), table));
        let is_taken = cx.conn.offer_frame(frame, &mut consumer);
        if is_taken {
            self.posted.pop_oldest(1);
        }
        is_taken
    }

    /// Spins for a message and receives it straight from its link, without a request. Gives up at the first
    /// sign of anything else to do, having changed nothing.
    #[inline(always)]
    pub(crate) fn try_receive_without_request(
        &mut self,
        cx: &mut Context,
        selector: &Match,
        sink: &Span,
    ) -> Option<Envelope> {
        let pattern = selector.pattern();
        if cx.passes.wrapping_add(1).is_multiple_of(MAX_CALLS_WITHOUT_PASS)
            || cx.conn.has_active_backlog()
            || selector.source.is_some_and(|source| cx.conn.link(source).is_none())
            || self.unexpected.find(&pattern).is_some()
            || pattern.exact_bits().is_some_and(|key| self.posted.has_match(key))
        {
            return None;
        }
        cx.passes = cx.passes.wrapping_add(1);
        for _ in 0..cx.spins + 1 {
            let posted = &mut self.posted;
            let mut consumer = Expected(BlockingReceive { pattern, sink, posted, received: None });
            if cx.conn.offer_next_on_shm(&mut consumer).is_break() {
                return consumer.0.received;
            }
            if cx.has_pending_work() {
                break;
            }
            if cx.conn.has_networks()
                && let ControlFlow::Break(received) = self.poll_without_request(cx, pattern, *sink)
            {
                return received;
            }
            cx.conn.relax();
        }
        None
    }

    /// One look at the networks for such a receive. It is apart, so that the caller's state stays in registers.
    #[inline(never)]
    fn poll_without_request(
        &mut self,
        cx: &mut Context,
        pattern: Pattern,
        sink: Span,
    ) -> ControlFlow<Option<Envelope>> {
        let posted = &mut self.posted;
        let mut consumer =
            Expected(BlockingReceive { pattern, sink: &sink, posted, received: None });
        let flow = cx.conn.offer_next_on_networks(&mut consumer);
        flow.map_break(|_| consumer.0.received)
    }

    /// Whether a posted receive would take the message that a frame starts.
    #[inline]
    pub(crate) fn expects(&mut self, frame: &Frame<'_>) -> bool {
        self.posted.has_match(frame.header.envelope(frame.peer, 0).match_bits())
    }
}
