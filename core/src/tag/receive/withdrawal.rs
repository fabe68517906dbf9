//! The receiving side of a sender's change of mind: a `Cancel`, which this side decides, and a `Withdraw`,
//! which it must obey.

use hashbrown::HashSet;

use super::{
    Receiver,
    unexpected::{Origin, Place},
};
use crate::{
    Error, ErrorKind, Peer,
    conn::{Frame, Header, Kind},
    context::{Context, PendingWork},
    request::{Owner, RequestIndex, State, Transfer},
    tag::MAX_OPEN_SENDS,
};

fn taken_back(cx: &Context, peer: Peer) -> Error {
    let name = cx.conn.name(peer);
    let text = format_args!("{name} took the message back, since its deadline had passed");
    Error::new(ErrorKind::Cancelled, text)
}

impl Receiver {
    /// Drops the message, unless it has been matched or claimed.
    pub(crate) fn cancel_arrived(&mut self, cx: &mut Context, frame: Frame<'_>) {
        let peer = frame.peer;
        let send = frame.header.arg();
        self.return_offer_of(cx, peer, send);
        if let Some(place @ Place::Unexpected(_)) =
            self.unexpected.place_of(Origin::Remote { peer, send })
        {
            let message = self.unexpected.remove(place);
            self.destroy(cx, message);
            cx.conn.send_control(peer, Header::with_arg(Kind::Cancelled, send));
        }
    }

    pub(crate) fn withdraw_arrived(&mut self, cx: &mut Context, frame: Frame<'_>) {
        let peer = frame.peer;
        let send = frame.header.arg();
        self.return_offer_of(cx, peer, send);
        let inbound = self.peers.entry(peer);
        inbound.withdrawn.push(send);
        let count = inbound.withdrawn.len();
        if let Some(assembly) = inbound.assembly.take_if(|assembly| assembly.send == send) {
            self.recycle(cx, assembly.bytes, &assembly.envelope);
            self.review_fast_path(cx, peer);
        }
        // Each withdrawal moves all the later matches up, so those of one pass do that together.
        if !self.tentative.is_long(peer) || count == MAX_OPEN_SENDS {
            self.settle_withdrawals(cx, peer);
        } else if count == 1 {
            self.withdrawing.push(peer);
            cx.pending_work.insert(PendingWork::WITHDRAWALS);
        }
    }

    /// Acts on all the withdrawals that have been put off.
    pub(crate) fn settle_all_withdrawals(&mut self, cx: &mut Context) {
        cx.pending_work.remove(PendingWork::WITHDRAWALS);
        while let Some(peer) = self.withdrawing.pop() {
            self.settle_withdrawals(cx, peer);
        }
    }

    /// Frees the messages that a peer has withdrawn, and the receives that they had matched.
    pub(crate) fn settle_withdrawals(&mut self, cx: &mut Context, peer: Peer) {
        let Some(inbound) = self.peers.get_mut(peer) else { return };
        let mut sends = std::mem::take(&mut inbound.withdrawn);
        let mut unmatched: HashSet<_> =
            sends.iter().filter_map(|&send| self.void(cx, peer, send)).collect();
        if !unmatched.is_empty() {
            self.peers.entry(peer).granting.retain(|id| !unmatched.contains(&id.index()));
            self.unmatch(cx, peer, &mut unmatched);
        }
        let mut failing: Vec<_> = unmatched.into_iter().collect();
        failing.sort_unstable_by_key(|&index| cx.requests[index].id().0);
        for index in failing {
            self.fail_unmatched_for_good(cx, index);
        }
        for send in sends.drain(..) {
            cx.conn.send_control(peer, Header::with_arg(Kind::Withdrawn, send));
        }
        self.peers.entry(peer).withdrawn = sends;
        self.resume_grants(cx, peer);
    }

    /// Frees what there is of a withdrawn message, and returns the receive that it had matched.
    fn void(&mut self, cx: &mut Context, peer: Peer, send: u64) -> Option<RequestIndex> {
        if let Some(place) = self.unexpected.place_of(Origin::Remote { peer, send }) {
            return self.void_kept(cx, place);
        }
        let inbound = self.peers.entry(peer);
        let index = inbound.streamed.remove(&send)?;
        let rendezvous = cx.requests[index].state.rendezvous()?;
        if let Transfer::Written { .. } = rendezvous.transfer {
            self.end_grants(cx, peer, cx.requests[index].id());
        } else {
            inbound.awaited_bytes -= (rendezvous.len - rendezvous.landed.done) as u128;
        }
        let Some(place) = self.unexpected.place_of(Origin::Own(index)) else { return Some(index) };
        cx.requests.fail(index, Error::CANCELLED);
        self.void_kept(cx, place)
    }

    /// Frees a withdrawn message that is in the unexpected queue, and returns the receive that was to take it. A claim
    /// that has no receive yet keeps an error for one.
    fn void_kept(&mut self, cx: &mut Context, place: Place) -> Option<RequestIndex> {
        let peer = self.unexpected.get(place).envelope.peer;
        let (message, taker) = self.unexpected.remove_or_fail_claim(place, || taken_back(cx, peer));
        self.destroy(cx, message);
        taker
    }

    /// Ends a receive that has lost its message, and cannot be posted again.
    fn fail_unmatched_for_good(&mut self, cx: &mut Context, index: RequestIndex) {
        let request = &cx.requests[index];
        let State::Matched(receive) = request.state else { return };
        let peer = request.envelope.peer;
        let error = if request.step().is_some() {
            let text = format_args!("{} gave up the collective", cx.conn.name(peer));
            Error::new(ErrorKind::GroupFailed, text)
        } else {
            taken_back(cx, peer)
        };
        if receive.matched().parent.is_some() {
            // A message of a persistent receive that never lands is neither counted nor reported.
            cx.requests.set_owner(index, Owner::Abandoned);
            cx.requests[index].set_counter(None);
        }
        self.fail(cx, receive.matched(), error);
    }
}
