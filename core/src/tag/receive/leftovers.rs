//! The messages that lost peers have left unreceived. They stay in the unexpected queue, and move from the
//! budget to an allowance of the same size, so that they take no credit from the peers that are connected.

use super::{
    Receiver, Refusal,
    unexpected::{Body, Message},
};
use crate::{Peer, context::Context, matching::Pattern};

pub(super) struct Leftovers {
    allowance: u64,
    /// The charges of all of them. What is beyond the allowance stays on the budget.
    charges: u64,
    /// Whether the program has been told that the allowance is full, and has not halved it since.
    is_reported: bool,
    /// The least that the charges have been since then.
    lowest: u64,
}

impl Leftovers {
    pub(super) fn new(allowance: u64) -> Self {
        Self { allowance, charges: 0, is_reported: false, lowest: 0 }
    }

    fn on_budget(&self) -> u64 {
        self.charges.saturating_sub(self.allowance)
    }

    /// Takes over the charges of a lost peer's messages, and returns how much of the budget that frees.
    pub(super) fn add(&mut self, charges: u64) -> u64 {
        let before = self.on_budget();
        self.charges += charges;
        charges - (self.on_budget() - before)
    }

    /// Notes that one has been freed, and returns how much of the budget that frees.
    pub(super) fn remove(&mut self, charge: u64) -> u64 {
        let before = self.on_budget();
        self.charges -= charge;
        self.lowest = self.lowest.min(self.charges);
        before - self.on_budget()
    }
}

impl Receiver {
    /// Whether half of the RTSs that may be kept are, after the loss of an external peer.
    fn has_too_many_headers(&self, cx: &Context, lost: Peer) -> bool {
        self.unexpected.origin_count() > cx.config.header_limit / 2
            && cx.conn.peers().is_external(lost)
    }

    /// Whether what a peer has just left has filled the allowance, of which the program is to be told.
    pub(crate) fn must_report_leftovers(&mut self, cx: &Context, lost: Peer) -> bool {
        let has_too_many_headers = self.has_too_many_headers(cx, lost);
        let has_few_headers = self.unexpected.origin_count() <= cx.config.header_limit / 4;
        let leftovers = &mut self.leftovers;
        if leftovers.lowest <= leftovers.allowance / 2 && has_few_headers {
            leftovers.is_reported = false;
        }
        let is_full = leftovers.on_budget() > 0 || has_too_many_headers;
        if !is_full || leftovers.is_reported {
            return false;
        }
        leftovers.is_reported = true;
        leftovers.lowest = leftovers.charges;
        true
    }

    /// Drops a lost peer's RTSs if too many are kept. Their sends never completed and their data has gone, so
    /// each could only fail a receive.
    pub(crate) fn shed_headers(&mut self, cx: &Context, lost: Peer) {
        if self.has_too_many_headers(cx, lost) {
            for message in self.take_all_of(lost) {
                if !matches!(message.body, Body::Rendezvous(_)) {
                    self.unexpected.insert(message);
                }
            }
        }
    }

    /// Frees a lost peer's unexpected messages, and returns how many there were.
    pub(crate) fn discard_messages(&mut self, cx: &mut Context, peer: Peer) -> usize {
        let messages = self.take_all_of(peer);
        let count = messages.len();
        for message in messages {
            self.refuse(cx, message, Refusal::Closed);
        }
        count
    }

    /// Takes all of a peer's messages out of the unexpected queue, oldest first.
    fn take_all_of(&mut self, peer: Peer) -> Vec<Message> {
        let pattern = Pattern::of_source(peer.number());
        let take_next =
            || self.unexpected.find(&pattern).map(|place| self.unexpected.remove(place));
        std::iter::from_fn(take_next).collect()
    }
}
