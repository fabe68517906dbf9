//! The sends that lack header credit, from among which their receiver asks for those that it wants.
//!
//! One message is offered at a time: the first that matches a want. Nothing else starts until the verdict, so a
//! message that is declined keeps its place.

use std::collections::VecDeque;

use hashbrown::HashMap;
use slab::Slab;

use super::{Sender, pump::Pump};
use crate::{
    Error, MAX_OPERATIONS, OpId,
    conn::{Blocked, Flags, Frame, Header, Kind, Violation},
    context::Context,
    matching::{MatchBits, Posted, Unexpected},
    request::{RequestTable, SendPhase},
    tag::wire::Want,
};

/// The message that awaits a verdict.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub(super) send: OpId,
    want: Want,
    is_recalled: bool,
}

/// A peer's wants, and the messages that are held for it.
#[derive(Default)]
pub(super) struct Holding {
    /// Some have since started or ended.
    messages: Unexpected<OpId>,
    next_age: u64,
    /// Whether each want is standing, because no message matches it. Any other is queued or has an offer.
    wants: HashMap<Want, bool>,
    /// The queued wants, indexed by `is_polled`. A want that is no longer queued is skipped.
    queues: [VecDeque<Want>; 2],
    /// The standing wants, by their keys in `standing`.
    entries: Posted,
    standing: Slab<Want>,
    /// How many wants have come, and how many had when the peer was last told that they all stand.
    counts: (u64, u64),
}

fn is_held(requests: &RequestTable, send: OpId) -> bool {
    let send = requests.find_open(send).and_then(|index| requests[index].state.send());
    send.is_some_and(|send| matches!(send.phase, SendPhase::Queued))
}

impl Holding {
    /// Indexes the messages anew.
    fn index(&mut self, requests: &RequestTable, pending: &VecDeque<OpId>, offered: Option<OpId>) {
        self.messages = Unexpected::default();
        for &send in
            pending.iter().filter(|&&send| is_held(requests, send) || offered == Some(send))
        {
            if let Some(index) = requests.find_open(send) {
                self.add(send, requests[index].envelope.match_bits());
            }
        }
    }

    /// Adds the newest message, and queues the standing wants that it matches.
    fn add(&mut self, send: OpId, bits: MatchBits) {
        self.next_age += 1;
        self.messages.insert(self.next_age, bits, send);
        while let Some(key) = self.entries.take(bits) {
            let want = self.standing.remove(key as usize);
            self.queue(want, false);
        }
    }

    fn queue(&mut self, want: Want, is_urgent: bool) {
        self.wants.insert(want, false);
        let queue = &mut self.queues[usize::from(want.is_polled)];
        if is_urgent { queue.push_front(want) } else { queue.push_back(want) }
    }

    /// The first queued want that has a message, and that message. Those before it are left standing.
    fn next(&mut self, is_polled: bool, is_held: impl Fn(OpId) -> bool) -> Option<(Want, OpId)> {
        let queue = &mut self.queues[usize::from(is_polled)];
        while let Some(&want) = queue.front() {
            if let Some(is_standing @ false) = self.wants.get_mut(&want) {
                while let Some(found) = self.messages.find(&want.pattern) {
                    let send = *self.messages.get(found);
                    if is_held(send) {
                        return Some((want, send));
                    }
                    self.messages.remove(found);
                }
                *is_standing = true;
                self.entries.push(self.standing.insert(want) as u32, want.pattern, false);
            }
            queue.pop_front();
        }
        None
    }
}

impl Sender {
    /// Notes a send that has just been queued for a peer that has wants.
    #[cold]
    pub(super) fn hold(&mut self, cx: &Context, send: OpId) {
        let envelope = cx.requests[send.index()].envelope;
        let queues = self.peers.entry(envelope.peer);
        let Some(holding) = &mut queues.holding else { return };
        if holding.messages.len.max(queues.pending.len())
            > 2 * queues.open + super::ending::STALE_SENDS
        {
            let offered = queues.offer.map(|offer| offer.send);
            let is_unstarted = |id| is_held(&cx.requests, id) || offered == Some(id);
            // The first may be in fragments.
            let first = queues.pending.front().copied();
            queues.pending.retain(|&id| is_unstarted(id) || first == Some(id));
            holding.index(&cx.requests, &queues.pending, offered);
        } else {
            holding.add(send, envelope.match_bits());
        }
    }

    pub(crate) fn headers_arrived(&mut self, cx: &mut Context, frame: Frame<'_>) {
        let headers = &mut cx.conn.live_link(frame.peer).tx_credits.headers;
        *headers = headers.saturating_add(frame.header.arg());
        self.peers.entry(frame.peer).holding = None;
        self.progress_pending(cx, frame.peer);
    }

    pub(crate) fn want_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let queues = self.peers.entry(frame.peer);
        let holding = queues.holding.get_or_insert_with(|| {
            let mut holding = Box::<Holding>::default();
            holding.index(&cx.requests, &queues.pending, queues.offer.map(|offer| offer.send));
            holding
        });
        if holding.wants.len() + holding.queues[0].len() + holding.queues[1].len()
            > 8 * MAX_OPERATIONS
        {
            return Err(Violation("it wants more messages than it can have receives for"));
        }
        holding.counts.0 += 1;
        let want = Want::decode(frame.header);
        let is_urgent = frame.header.has(Flags::URGENT);
        if holding.wants.get(&want).is_none_or(|&is_standing| is_urgent && !is_standing) {
            holding.queue(want, is_urgent);
        }
        self.progress_pending(cx, frame.peer);
        Ok(())
    }

    pub(crate) fn verdict_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let Frame { peer, header, .. } = frame;
        let queues = self.peers.entry(peer);
        let offer = queues.offer.take_if(|offer| offer.send.0 == header.arg());
        let Offer { send, want, .. } = offer.ok_or(Violation::UNKNOWN_REQUEST)?;
        if let Some(holding) =
            queues.holding.as_mut().filter(|holding| holding.wants.get(&want) == Some(&false))
        {
            if header.has(Flags::STILL_WANTED) {
                holding.queue(want, false);
            } else {
                holding.wants.remove(&want);
            }
        }
        if !header.has(Flags::ACCEPTED)
            && let Some(index) = cx.requests.find_open(send)
            && let Some(state) = cx.requests[index].state.send_mut()
            && let SendPhase::AwaitingCts { .. } = state.phase
        {
            state.phase = SendPhase::Queued;
            state.is_withdrawable = false;
            queues.started -= 1;
            if state.is_cancelling {
                self.end(cx, index, Some(Error::CANCELLED));
            }
        }
        self.progress_pending(cx, peer);
        Ok(())
    }
}

impl Pump<'_, '_> {
    /// Offers the next message that is wanted, or asks for the verdict on one that keeps a receive waiting.
    #[cold]
    pub(super) fn offer(&mut self) -> Result<(), Blocked> {
        self.warn_of_shutdown();
        let Some(holding) = &mut self.queues.holding else { return Ok(()) };
        let offered = self.queues.offer.map(|offer| offer.send);
        let is_held = |send| is_held(self.requests, send) || offered == Some(send);
        if let Some(offer) = &mut self.queues.offer {
            if offer.want.is_polled && !offer.is_recalled && holding.next(false, is_held).is_some()
            {
                offer.is_recalled = true;
                self.tx.send_control(Header::without_args(Kind::RecallOffer).into());
            }
            return Ok(());
        }
        let Some((want, send)) =
            holding.next(false, is_held).or_else(|| holding.next(true, is_held))
        else {
            let (received, told) = &mut holding.counts;
            if self.queues.shutdown.is_some() && std::mem::replace(told, *received) != *received {
                self.tx.send_control(Header::with_arg(Kind::Exhausted, *received).into());
            }
            return Ok(());
        };
        self.send_rts(send.index(), Some(want))?;
        if let Some(holding) = &mut self.queues.holding {
            holding.queues[usize::from(want.is_polled)].pop_front();
        }
        self.queues.offer = Some(Offer { send, want, is_recalled: false });
        self.queues.started += 1;
        *self.moved = true;
        Ok(())
    }

    /// Tells the peer of a close now, with a summary of the messages that the real `Shutdown` waits behind.
    fn warn_of_shutdown(&mut self) {
        if let Some(shutdown) = self.queues.shutdown
            && !std::mem::replace(&mut self.queues.has_warned, true)
        {
            let held = self.queues.pending.iter().filter_map(|&send| self.requests.find_open(send));
            let warning =
                held.fold(shutdown, |sum, index| sum.allowing(&self.requests[index].envelope));
            self.tx.send_control(warning.encode());
        }
    }
}
