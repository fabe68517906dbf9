//! Bounds the RTSs that are kept, and gets any message that is wanted from a sender that must hold its own.
//!
//! An RTS takes header credit, which is not renewed while too many are kept. A peer that has none left is a
//! *holder*. It is told the pattern of each receive and probe, and offers the first message that matches one. That
//! is taken only if the receive which it would match has the same pattern, since it might otherwise overtake.

use super::{
    Receiver,
    unexpected::{Body, Message, Origin},
};
use crate::{
    Envelope, Peer,
    conn::{Flags, Frame, Header, Kind, Violation},
    context::{Context, PendingWork},
    matching::Pattern,
    request::{ClaimId, ProbeKind},
    tag::wire::{Rts, Want},
};

/// The header credit that all peers share, beyond the first that each gets.
const SHARED_WINDOW: usize = 16 << 10;
/// A peer with fewer RTSs kept than this gets credit whatever the others have.
const LIGHT: usize = 16;
/// How many patterns of polled probes are remembered.
const POLLED: usize = 4096;
/// How many wants may be stale before all are sent anew.
const STALE_WANTS: usize = 1024;

/// An offer that is kept until the program probes again.
#[derive(Clone, Copy)]
struct Kept {
    want: Want,
    envelope: Envelope,
    rts: Rts,
    misses: usize,
}

#[derive(Default)]
pub(super) struct Holder {
    /// How many of the wants it has been told, or are not for it.
    told: usize,
    kept: Option<Kept>,
    /// How many `Want` frames it has been sent since the last `Headers`.
    sent: u64,
    /// For how many of those it has said that it has nothing, and never will.
    exhausted: u64,
}

#[derive(Default)]
pub(super) struct Solicitor {
    holders: Vec<Peer>,
    /// What has been wanted while there have been holders. Some of it no longer is.
    wants: Vec<Want>,
    /// The patterns of the latest probes that found nothing.
    polled: Vec<Pattern>,
    /// How many peers have been given more header credit.
    supplied: usize,
}

impl Solicitor {
    #[inline]
    pub(super) fn has_holders(&self) -> bool {
        !self.holders.is_empty()
    }

    /// Has the next pass see whether a holder can have credit again.
    #[inline]
    pub(super) fn note_change(&self, cx: &mut Context) {
        if self.has_holders() {
            cx.pending_work.insert(PendingWork::HOLDERS);
        }
    }
}

fn is_for(pattern: &Pattern, peer: Peer) -> bool {
    pattern.source().is_none_or(|source| source == peer.number())
}

fn send_verdict(cx: &mut Context, peer: Peer, send: u64, flags: Flags) {
    cx.conn.send_control(peer, Header::with_arg(Kind::Verdict, send).with(flags, true));
}

impl Receiver {
    /// Renews a peer's header credit if that is due and allowed, or makes it a holder if it has none.
    pub(super) fn supply_headers(&mut self, cx: &mut Context, peer: Peer) {
        let limit = cx.config.header_limit;
        let window = (SHARED_WINDOW / (self.solicitor.supplied + 1)).min(limit / 128).max(8) as u64;
        let left = cx.conn.live_link(peer).rx_credits.headers;
        if left > window / 2 {
            return;
        }
        let is_allowed = self.is_closing
            || self.peers.entry(peer).is_unlimited
            || self.unexpected.origin_count() < limit
            || self.unexpected.open_sends_of(peer) < LIGHT.min(limit);
        let inbound = self.peers.entry(peer);
        if is_allowed {
            self.solicitor.supplied +=
                usize::from(!std::mem::replace(&mut inbound.is_supplied, true));
            if inbound.holder.is_some() {
                self.return_offer(cx, peer, Flags::empty());
                self.peers.entry(peer).holder = None;
                self.drop_holder(cx, peer);
            }
            cx.conn.live_link(peer).rx_credits.headers = window;
            cx.conn.send_control(peer, Header::with_arg(Kind::Headers, window - left));
        } else if left == 0 && inbound.holder.is_none() {
            inbound.holder = Some(Holder::default());
            if !self.solicitor.has_holders() {
                self.list_wants();
                self.notable_from = 0;
            }
            self.solicitor.holders.push(peer);
            self.send_wants(cx, peer);
        }
    }

    /// Gives credit again to the holders that can have it.
    pub(crate) fn review_holders(&mut self, cx: &mut Context) {
        cx.pending_work.remove(PendingWork::HOLDERS);
        for position in (0..self.solicitor.holders.len()).rev() {
            let peer = self.solicitor.holders[position];
            self.supply_headers(cx, peer);
            let is_waiting =
                |id: &crate::OpId, cx: &Context| cx.requests[id.index()].state.is_unmatched();
            if self.is_exhausted(cx, peer)
                && cx.requests.with_peer(peer).iter().any(|id| is_waiting(id, cx))
            {
                self.lift_limit(cx, peer);
            }
        }
        if self.posted.len() + self.probes.len() > 0 {
            self.lift_limits_if_all_exhausted(cx);
        }
    }

    pub(crate) fn exhausted_arrived(&mut self, cx: &mut Context, frame: Frame<'_>) {
        if let Some(holder) = &mut self.peers.entry(frame.peer).holder {
            holder.exhausted = frame.header.arg();
            self.solicitor.note_change(cx);
        }
    }

    /// Whether a peer is a holder that is closing, and has nothing for any receive or probe that waits.
    fn is_exhausted(&mut self, cx: &mut Context, peer: Peer) -> bool {
        self.send_wants(cx, peer);
        let holder = self.peers.get(peer).and_then(|inbound| inbound.holder.as_ref());
        holder.is_some_and(|it| {
            it.told == self.solicitor.wants.len()
                && it.sent > 0
                && it.exhausted == it.sent
                && it.kept.is_none()
        })
    }

    /// Lets an exhausted holder send all its RTSs, and so its `Shutdown`, which fails what would otherwise wait for
    /// ever.
    fn lift_limit(&mut self, cx: &mut Context, peer: Peer) {
        self.peers.entry(peer).is_unlimited = true;
        self.supply_headers(cx, peer);
    }

    /// Lets every holder send all its RTSs, if a wait for any source could never end.
    fn lift_limits_if_all_exhausted(&mut self, cx: &mut Context) {
        let count = self.solicitor.holders.len();
        if count > 0
            && (0..count).all(|position| self.is_exhausted(cx, self.solicitor.holders[position]))
            && cx.conn.are_all_ranks_closing()
        {
            for position in (0..count).rev() {
                self.lift_limit(cx, self.solicitor.holders[position]);
            }
        }
    }

    fn drop_holder(&mut self, cx: &Context, peer: Peer) {
        self.solicitor.holders.retain(|&holder| holder != peer);
        if !self.solicitor.has_holders() {
            self.solicitor =
                Solicitor { supplied: self.solicitor.supplied, ..Solicitor::default() };
            self.notable_from = Self::shortest_advertised(cx);
        }
    }

    /// Forgets a lost peer, which `was_supplied` with header credit or not.
    pub(super) fn stop_soliciting(&mut self, cx: &Context, peer: Peer, was_supplied: bool) {
        self.solicitor.supplied -= usize::from(was_supplied);
        self.drop_holder(cx, peer);
    }

    fn list_wants(&mut self) {
        let waiting = self.posted.patterns().chain(self.probes.patterns());
        let polled = self.solicitor.polled.iter().map(|&pattern| Want { pattern, is_polled: true });
        self.solicitor.wants =
            waiting.map(|pattern| Want { pattern, is_polled: false }).chain(polled).collect();
    }

    /// Tells the holders of a receive or a probe that is about to wait.
    #[inline]
    pub(super) fn solicit(&mut self, cx: &mut Context, pattern: Pattern) {
        if self.solicitor.has_holders() {
            self.add_want(cx, Want { pattern, is_polled: false });
        }
    }

    #[cold]
    fn add_want(&mut self, cx: &mut Context, want: Want) {
        let is_stale = self.solicitor.wants.len()
            > 2 * (self.posted.len() + self.probes.len())
                + STALE_WANTS
                + self.unexpected.origin_count();
        if is_stale {
            self.list_wants();
        }
        self.solicitor.wants.push(want);
        for position in 0..self.solicitor.holders.len() {
            let peer = self.solicitor.holders[position];
            // One that has been told nothing since the last time has nothing to forget.
            if let Some(holder) = self.peers.entry(peer).holder.as_mut().filter(|_| is_stale)
                && std::mem::take(&mut holder.told) > 0
            {
                (holder.sent, holder.exhausted) = (0, 0);
                self.return_offer(cx, peer, Flags::empty());
                cx.conn.send_control(peer, Header::with_arg(Kind::Headers, 0));
            }
            if is_stale || is_for(&want.pattern, peer) {
                self.send_wants(cx, peer);
            }
        }
    }

    /// Tells a holder the wants that there is room for, and returns whether it told any.
    pub(super) fn send_wants(&mut self, cx: &mut Context, peer: Peer) -> bool {
        let holder = self.peers.get_mut(peer).and_then(|inbound| inbound.holder.as_mut());
        let (Some(holder), Some(mut tx)) = (holder, cx.conn.tx(peer)) else { return false };
        let mut has_sent = false;
        for want in &self.solicitor.wants[holder.told..] {
            if is_for(&want.pattern, peer) {
                // It must not overtake a verdict or a `Headers`, either of which could void it.
                if tx.link().queued_control_frames() > 0
                    || tx.write_control(want.header().into()).is_err()
                {
                    tx.note_blocked(has_sent);
                    break;
                }
                holder.sent += 1;
                has_sent = true;
            }
            holder.told += 1;
        }
        has_sent
    }

    /// Declines the offer that is kept of a peer's, if there is one.
    pub(super) fn return_offer(&mut self, cx: &mut Context, peer: Peer, flags: Flags) {
        if let Some(kept) =
            self.peers.entry(peer).holder.as_mut().and_then(|holder| holder.kept.take())
        {
            send_verdict(cx, peer, kept.rts.send, flags);
        }
    }

    /// Declines the offer that is kept of a peer's if it is of this send, which its sender no longer wants received.
    pub(super) fn return_offer_of(&mut self, cx: &mut Context, peer: Peer, send: u64) {
        let kept = self.peers.entry(peer).holder.as_ref().and_then(|holder| holder.kept);
        if kept.is_some_and(|kept| kept.rts.send == send) {
            self.return_offer(cx, peer, Flags::STILL_WANTED);
        }
    }

    pub(crate) fn recall_offer_arrived(&mut self, cx: &mut Context, frame: Frame<'_>) {
        self.return_offer(cx, frame.peer, Flags::STILL_WANTED);
    }

    pub(crate) fn offer_arrived(
        &mut self,
        cx: &mut Context,
        mut frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let peer = frame.peer;
        let want = Want::of_offer(&mut frame)?;
        let (envelope, rts) = Rts::decode(frame)?;
        let inbound = self.peers.entry(peer);
        inbound.adverts.note_rts();
        let Some(holder) = &mut inbound.holder else {
            send_verdict(cx, peer, rts.send, Flags::empty());
            return Ok(());
        };
        if holder.kept.is_some()
            || self.unexpected.place_of(Origin::Remote { peer, send: rts.send }).is_some()
        {
            return Err(Violation("it offered a message out of turn"));
        }
        let bits = envelope.match_bits();
        let receive = self.posted.first_match(bits);
        let probe = self.probes.first_match(bits);
        let is_polled = |polled: &Pattern| {
            want.is_polled && is_for(polled, peer) && polled.without_source() == want.pattern
        };
        let Some(taker) = receive.or(probe.map(|(entry, _)| entry)) else {
            if self.solicitor.polled.iter().any(is_polled) {
                holder.kept = Some(Kept { want, envelope, rts, misses: 0 });
            } else {
                send_verdict(cx, peer, rts.send, Flags::empty());
            }
            return Ok(());
        };
        let pattern = taker.pattern().without_source();
        let mut flags = Flags::STILL_WANTED;
        if pattern != want.pattern {
            holder.sent += 1;
            cx.conn.send_control(
                peer,
                Want { pattern, is_polled: false }.header().with(Flags::URGENT, true),
            );
            send_verdict(cx, peer, rts.send, flags);
            return Ok(());
        }
        flags.set(
            Flags::ACCEPTED,
            receive.is_some() || matches!(probe, Some((_, ProbeKind::Claim))),
        );
        send_verdict(cx, peer, rts.send, flags);
        if flags.contains(Flags::ACCEPTED) {
            // With no receive and no probe to match, it goes to the claim.
            return self.message_arrived(cx, envelope, Body::Rendezvous(rts));
        }
        self.probes.answer_first_peek(&mut cx.requests, envelope);
        Ok(())
    }

    /// Looks among the holders for a message that is not in the unexpected queue, as a probe or a claim does. One
    /// that `is_blocking` looks again whenever anything has arrived.
    #[inline]
    pub(crate) fn look_among_holders(
        &mut self,
        cx: &mut Context,
        pattern: Pattern,
        kind: ProbeKind,
        is_blocking: bool,
    ) -> Option<(Envelope, Option<ClaimId>)> {
        if !self.solicitor.has_holders() {
            return None;
        }
        for position in 0..self.solicitor.holders.len() {
            let peer = self.solicitor.holders[position];
            let holder = self.peers.entry(peer).holder.as_mut().filter(|_| is_for(&pattern, peer));
            let Some(kept) = holder.and_then(|holder| holder.kept.as_mut()) else { continue };
            let Kept { want, envelope, rts, .. } = *kept;
            if want.pattern != pattern.without_source() {
                kept.misses += 1;
                if is_blocking || kept.misses > 2 * self.solicitor.polled.len() + LIGHT {
                    self.solicitor.polled.retain(|polled| polled.without_source() != want.pattern);
                    self.return_offer(cx, peer, Flags::empty());
                }
            } else if !self.posted.has_match(envelope.match_bits()) {
                kept.misses = 0;
                if kind == ProbeKind::Peek {
                    return Some((envelope, None));
                }
                self.return_offer(cx, peer, Flags::ACCEPTED | Flags::STILL_WANTED);
                let message = Message {
                    envelope,
                    body: Body::Rendezvous(rts),
                    arrival: cx.requests.next_arrival(),
                };
                return Some((envelope, Some(self.unexpected.set_aside(message, None))));
            }
        }
        let polled = &mut self.solicitor.polled;
        if !polled.contains(&pattern) {
            polled.truncate(POLLED - 1);
            polled.insert(0, pattern);
            self.add_want(cx, Want { pattern, is_polled: true });
        } else if pattern.source().is_none() {
            self.lift_limits_if_all_exhausted(cx);
        } else if let Some(&peer) =
            self.solicitor.holders.iter().find(|&&peer| is_for(&pattern, peer))
            && self.is_exhausted(cx, peer)
        {
            self.lift_limit(cx, peer);
        }
        None
    }
}
