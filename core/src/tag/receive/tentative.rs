//! Keeps a source's order while one of its messages has matched, and may yet be withdrawn.
//!
//! A receive whose message is withdrawn must get the next one that it matches, and not be overtaken by a
//! younger receive. So a match that could be affected waits in line, parked, behind the tentative one. On a
//! withdrawal each of those messages moves up to the older receive, and the one left over is posted again.

use std::collections::VecDeque;

use hashbrown::{HashMap, HashSet};
use slab::Slab;

use super::{
    Receiver,
    unexpected::{Body, Message, UnexpectedQueue},
};
use crate::{
    Envelope, Error, OpId, Peer,
    buffer::FreshSink,
    context::Context,
    matching::{Entry, Posted},
    request::{Receive, Request, RequestIndex, RequestTable, State},
};

/// Behind more matches than this, a message waits without being compared with each.
const COMPARED: usize = 8;

/// A receive as it was before it matched.
#[derive(Clone, Copy)]
struct Unmatched {
    id: OpId,
    entry: Entry,
    source: Peer,
    /// Its sink, if that is made for each message anew.
    fresh: Option<FreshSink>,
}

/// A receive, and the arrival of the message that it has matched.
#[derive(Clone, Copy)]
struct Match {
    receive: Unmatched,
    arrival: u64,
}

impl Match {
    /// Its receive, unless that has ended or parted from the message.
    fn find(&self, requests: &RequestTable) -> Option<RequestIndex> {
        requests.find_open(self.receive.id).filter(|&index| {
            let request = &requests[index];
            !matches!(request.state, State::Posted)
                && !request.is_requeued()
                && request.arrival == self.arrival
        })
    }
}

/// For each source that has a tentative match, that one and those behind it. Some may have ended.
#[derive(Default)]
pub(super) struct TentativeMatches(HashMap<Peer, VecDeque<Match>>);

impl TentativeMatches {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn has_line(&self, peer: Peer) -> bool {
        self.0.contains_key(&peer)
    }

    /// Whether so many matches of a source wait that it pays to handle its withdrawals together.
    pub(super) fn is_long(&self, peer: Peer) -> bool {
        self.0.get(&peer).is_some_and(|line| line.len() > COMPARED)
    }
}

fn may_lose_message(request: &Request) -> bool {
    request.state.rendezvous().is_some_and(|rendezvous| rendezvous.is_withdrawable)
}

#[inline]
fn is_withdrawable(requests: &RequestTable, message: &Message) -> bool {
    match message.body {
        Body::Rendezvous(rts) => rts.is_withdrawable,
        Body::Requeued(index) => may_lose_message(&requests[index]),
        Body::Eager { .. } | Body::Loopback(_) | Body::Failed(_) => false,
    }
}

impl Receiver {
    /// Notes a match that is about to be made, if it is tentative or depends on one that is. Returns whether
    /// it must wait.
    #[inline]
    pub(super) fn queue_behind_tentative(
        &mut self,
        cx: &mut Context,
        entry: Entry,
        message: &Message,
    ) -> bool {
        (!self.tentative.0.is_empty() || is_withdrawable(&cx.requests, message))
            && self.consider_for_line(cx, entry, message)
    }

    #[cold]
    fn consider_for_line(&mut self, cx: &mut Context, entry: Entry, message: &Message) -> bool {
        let request = &cx.requests[RequestIndex::from_number(entry.id())];
        let peer = message.envelope.peer;
        // These never go back: they take the next message anyway, or fail with their collective.
        if entry.is_persistent() || request.mode().belongs_to_stream() || request.step().is_some() {
            return false;
        }
        let could_take = |earlier: &Match| {
            earlier.arrival < message.arrival
                && earlier.receive.entry.matches(message.envelope.match_bits())
        };
        let line = self.tentative.0.get(&peer);
        let must_wait =
            line.is_some_and(|line| line.len() > COMPARED || line.iter().any(could_take));
        if !(must_wait || is_withdrawable(&cx.requests, message)) || cx.conn.link(peer).is_none() {
            return false;
        }
        let source = request.envelope.peer;
        let receive = Unmatched { id: request.id(), entry, source, fresh: request.span.fresh() };
        let line = self.tentative.0.entry(peer).or_default();
        line.push_back(Match { receive, arrival: message.arrival });
        self.review_fast_path(cx, peer);
        must_wait
    }

    /// Resumes the matches of a source that are no longer behind a tentative one.
    #[inline]
    pub(super) fn resume_after_tentative(&mut self, cx: &mut Context, peer: Peer) {
        if !self.tentative.0.is_empty() {
            self.resume_front(cx, peer);
        }
    }

    #[cold]
    fn resume_front(&mut self, cx: &mut Context, peer: Peer) {
        // The line is out of the table meanwhile, so that the receives which end here do not recurse.
        let Some(mut line) = self.tentative.0.remove(&peer) else { return };
        while let Some(front) = line.front() {
            if let Some(index) = front.find(&cx.requests) {
                self.resume(cx, index);
            }
            let is_in_doubt = |index: RequestIndex| {
                let request = &cx.requests[index];
                request.state.parked_on().is_some() || may_lose_message(request)
            };
            if front.find(&cx.requests).is_some_and(is_in_doubt) {
                self.tentative.0.insert(peer, line);
                break;
            }
            line.pop_front();
        }
        self.review_fast_path(cx, peer);
    }

    /// Frees the receives whose messages `peer` has withdrawn, in one pass over its line. Those that have no
    /// entry to go back to stay in `unmatched`.
    pub(super) fn unmatch(
        &mut self,
        cx: &mut Context,
        peer: Peer,
        unmatched: &mut HashSet<RequestIndex>,
    ) {
        let Some(mut line) = self.tentative.0.remove(&peer) else { return };
        let is_unmatched =
            |it: &Match| it.find(&cx.requests).is_some_and(|index| unmatched.contains(&index));
        let first = line.iter().position(is_unmatched).unwrap_or(line.len());
        let mut later = Vec::from(line.split_off(first));
        let mut spares = Spares::default();
        later.retain(|it| {
            let is_freed = it.find(&cx.requests).is_some_and(|index| unmatched.remove(&index));
            if is_freed {
                spares.add(&mut cx.requests, it.receive);
            }
            !is_freed
        });
        // A message that was given back has joined the line behind younger ones.
        later.sort_by_key(|it| it.arrival);
        for waiting in &mut later {
            self.move_up(cx, waiting, &mut spares);
        }
        line.extend(later);
        self.tentative.0.insert(peer, line);
        let mut left_over: Vec<_> = spares.receives.drain().collect();
        left_over.sort_by_key(|spare| spare.receive.entry.age());
        for spare in left_over {
            self.repost(cx, spare);
        }
        self.resume_after_tentative(cx, peer);
    }

    /// Gives the message of a match that is parked to the oldest spare receive with a better right to it, if
    /// there is one. The receive that had it becomes a spare.
    fn move_up(&mut self, cx: &mut Context, waiting: &mut Match, spares: &mut Spares) {
        let Some(parked) = waiting.find(&cx.requests) else { return };
        let Some(claim) = cx.requests[parked].state.parked_on() else { return };
        let envelope = cx.requests[parked].envelope;
        let Some(older) = spares.take_for(&mut self.unexpected, waiting, &envelope) else { return };
        spares.add(&mut cx.requests, std::mem::replace(&mut waiting.receive, older));
        let matched = self.assign(cx, older.id.index(), &envelope, waiting.arrival);
        cx.requests[matched.index].state = State::Matched(Receive::Parked { claim, matched });
        self.unexpected.set_taker(claim, matched.index);
    }

    /// Matches a spare receive anew, or puts its entry back.
    fn repost(&mut self, cx: &mut Context, Spare { receive, is_cancelling }: Spare) {
        let index = receive.id.index();
        let pattern = receive.entry.pattern();
        if is_cancelling || self.is_closing {
            cx.requests.fail(index, Error::CANCELLED);
        } else if let Some(place) = self.unexpected.find(&pattern) {
            let message = self.unexpected.remove(place);
            self.on_match(cx, receive.entry, message);
        } else if let Err(error) = cx.conn.watch_source(receive.source, &pattern) {
            cx.requests.fail(index, error);
        } else {
            self.solicit(cx, pattern);
            self.posted.restore(receive.entry);
        }
    }
}

/// A receive that has lost its message, and is in no queue.
struct Spare {
    receive: Unmatched,
    is_cancelling: bool,
}

/// The receives that have no message, while messages move up the line.
#[derive(Default)]
struct Spares {
    receives: Slab<Spare>,
    /// The entries of those that could take a message from the line, by their keys in `receives`.
    entries: Posted,
}

impl Spares {
    /// Makes a receive's request as it was before it matched.
    fn add(&mut self, requests: &mut RequestTable, receive: Unmatched) {
        let index = receive.id.index();
        requests.set_envelope(index, Envelope { peer: receive.source, ..Envelope::NULL });
        let request = &mut requests[index];
        let is_cancelling =
            matches!(&request.state, State::Matched(state) if state.matched().is_cancelling);
        request.state = State::Posted;
        request.error = None;
        request.arrival = 0;
        if let Some(fresh) = receive.fresh {
            request.span = fresh.span();
            request.take_held();
        }
        let key = self.receives.insert(Spare { receive, is_cancelling });
        if !is_cancelling {
            self.entries.restore(receive.entry.renumbered(key as u32));
        }
    }

    /// The oldest that matches the message of `waiting`, if it is older than the receive that has it.
    fn take_for(
        &mut self,
        unexpected: &mut UnexpectedQueue,
        waiting: &Match,
        envelope: &Envelope,
    ) -> Option<Unmatched> {
        loop {
            let entry = self.entries.take_entry(envelope.match_bits())?;
            if entry.age() > waiting.receive.entry.age() {
                self.entries.restore(entry);
                return None;
            }
            // A message that was given back and found no receive comes first, when this one is reposted.
            let rival = unexpected.find(&entry.pattern());
            if rival.is_none_or(|place| unexpected.get(place).arrival >= waiting.arrival) {
                return Some(self.receives.remove(entry.id() as usize).receive);
            }
        }
    }
}
