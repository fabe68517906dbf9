//! Sends long receives ahead, so that their senders can write to them while this side computes.
//!
//! A receive is advertised only if every older one that could take the same message is too. It stays posted, and
//! its RTS is matched as any other. Whatever else would end it first closes its advert. If the sender has claimed it
//! by then it is *promised*: that RTS is on its way, and the receive waits for it.

use super::{
    Receiver,
    unexpected::{Body, Message},
};
use crate::{
    OpId, Peer, Protocol,
    conn::{ADVERTS, AdvertWords},
    context::Context,
    matching::{Entry, Pattern},
    request::{Lending, ReceiveMode, RequestIndex, RequestTable, State},
    tag::wire::Advert,
};

/// Once short messages have taken this many adverts in a row, there are no more until a long one comes.
const WASTED: u8 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unsent,
    Open,
    Promised,
}

#[derive(Clone, Copy)]
struct Advertised {
    receive: OpId,
    pattern: Pattern,
    slot: u8,
    stage: Stage,
}

/// The adverts of the receives from one peer.
#[derive(Default)]
pub(super) struct Adverts {
    /// Oldest first. Some may have been taken by eager messages.
    all: Vec<Advertised>,
    pub(super) words: Option<AdvertWords>,
    wasted: u8,
    /// How many RTSs and offers have come.
    rts_seen: u64,
}

pub(super) fn is_posted(requests: &RequestTable, receive: OpId) -> bool {
    requests.find(receive).is_some_and(|index| matches!(requests[index].state, State::Posted))
}

impl Adverts {
    pub(super) fn note_rts(&mut self) {
        self.rts_seen += 1;
        self.wasted = 0;
    }

    /// Prepares for an RTS, which most often takes the oldest advert.
    pub(super) fn prefetch(&self, link: &crate::conn::Link) {
        if let (Some(oldest), Some(words)) = (self.all.first(), &self.words) {
            words.prefetch(oldest.slot.into(), link);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    fn prune(&mut self, requests: &RequestTable) {
        let before = self.all.len();
        self.all.retain(|advert| is_posted(requests, advert.receive));
        self.wasted = self.wasted.saturating_add((before - self.all.len()) as u8);
    }

    /// The slots of the adverts that have been sent, or with `Unsent` of all.
    fn slots(&self, with_unsent: bool) -> u32 {
        let counted = self.all.iter().filter(|advert| with_unsent || advert.stage != Stage::Unsent);
        counted.fold(0, |slots, advert| slots | 1 << advert.slot)
    }

    /// Closes the advert at a position, which stays only if it turns out to be promised. Returns whether it is.
    fn close_at(&mut self, position: usize) -> bool {
        let Advertised { receive, slot, stage, .. } = self.all[position];
        let is_claimed =
            || self.words.as_ref().is_some_and(|words| words.close(slot.into(), receive.0));
        let is_promised = stage == Stage::Promised || stage == Stage::Open && is_claimed();
        if is_promised {
            self.all[position].stage = Stage::Promised;
        } else {
            self.all.remove(position);
        }
        is_promised
    }

    /// Closes the adverts that `is_hit` accepts, and the later ones that might then get other messages than their
    /// sender expects. The newest goes first: claims are made oldest first, so none is then missed.
    fn close_where(&mut self, is_hit: impl Fn(&Advertised) -> bool) {
        let mut hit = 0u32;
        for (position, advert) in self.all.iter().enumerate() {
            let follows = |earlier: usize| {
                hit >> earlier & 1 != 0 && self.all[earlier].pattern.overlaps(&advert.pattern)
            };
            hit |= u32::from(is_hit(advert) || (0..position).any(follows)) << position;
        }
        for position in (0..self.all.len()).rev().filter(|position| hit >> position & 1 != 0) {
            self.close_at(position);
        }
    }

    fn is_promised(&self, receive: OpId) -> bool {
        self.promised().any(|promised| promised == receive)
    }

    /// The receives that their sender has been seen to claim.
    pub(super) fn promised(&self) -> impl Iterator<Item = OpId> {
        let promised = self.all.iter().filter(|advert| advert.stage == Stage::Promised);
        promised.map(|advert| advert.receive)
    }

    /// Closes them all, and returns the receives that are promised.
    pub(super) fn close_all(&mut self) -> impl Iterator<Item = OpId> {
        self.close_where(|_| true);
        self.promised()
    }
}

impl Receiver {
    /// Sends a long receive ahead that is about to be posted, if that can be done.
    pub(super) fn advertise(&mut self, cx: &mut Context, index: RequestIndex, pattern: Pattern) {
        let request = &cx.requests[index];
        let peer = request.envelope.peer;
        let is_registered = request.span.contiguous_in_arena().is_some();
        if !(is_registered
            || request.lending() == Lending::ToPeer && matchwire_transport::Allocator::is_used())
            || !matches!(request.mode(), ReceiveMode::Ordinary | ReceiveMode::Returnable)
            || !self.tentative.is_empty()
            || cx.conn.tx(peer).is_none_or(|mut tx| tx.link().is_connected() && !tx.has_sinks())
        {
            return;
        }
        let adverts = &mut self.peers.entry(peer).adverts;
        adverts.prune(&cx.requests);
        let slot = adverts.slots(true).trailing_ones() as usize;
        let is_ahead = |older: &&Advertised| {
            older.stage != Stage::Promised && older.pattern.overlaps(&pattern)
        };
        if adverts.wasted < WASTED
            && slot < ADVERTS
            && self.posted.count_overlaps(&pattern)
                == Some(adverts.all.iter().filter(is_ahead).count())
        {
            adverts.all.push(Advertised {
                receive: request.id(),
                pattern,
                slot: slot as u8,
                stage: Stage::Unsent,
            });
            self.send_adverts(cx, peer);
        }
    }

    /// Sends the adverts that there is room for, and returns whether it sent any.
    pub(super) fn send_adverts(&mut self, cx: &mut Context, peer: Peer) -> bool {
        let has_unsent =
            |adverts: &Adverts| adverts.all.last().is_some_and(|last| last.stage == Stage::Unsent);
        let inbound = self.peers.get_mut(peer).filter(|inbound| has_unsent(&inbound.adverts));
        let (Some(inbound), Some(mut tx)) = (inbound, cx.conn.tx(peer)) else { return false };
        let adverts = &mut inbound.adverts;
        adverts.prune(&cx.requests);
        let mut has_sent = false;
        while tx.link().is_connected()
            && let Some(position) =
                adverts.all.iter().position(|advert| advert.stage == Stage::Unsent)
        {
            let Advertised { receive, pattern, slot, .. } = adverts.all[position];
            let request = &cx.requests[receive.index()];
            let live = adverts.slots(false);
            let sink = self.tentative.is_empty().then(|| tx.expose_sink(request)).flatten();
            if sink.is_some() && adverts.words.is_none() {
                adverts.words = AdvertWords::new(&mut cx.heap);
            }
            let place =
                adverts.words.as_ref().and_then(|words| tx.expose_words(words, slot.into()));
            let (Some(sink), Some(words), Some(place)) = (sink, &adverts.words, place) else {
                adverts.close_where(|advert| advert.receive == receive);
                continue;
            };
            tx.hand_over(sink);
            tx.hand_over(place);
            tx.expect_claims(adverts.all.len());
            words.open(slot.into(), receive.0);
            // A message in fragments is counted at its first, and matched at its last.
            let eager_seen = tx.link().traffic.received(Protocol::Eager).count
                - u64::from(inbound.assembly.is_some());
            let room = request.span.len() as u64;
            let advert = Advert {
                pattern,
                receive: receive.0,
                slot,
                live,
                eager_seen,
                rts_seen: adverts.rts_seen,
                sink,
                room,
                words: place,
            };
            if advert.write(&mut tx).is_err() {
                tx.note_blocked(has_sent);
                break;
            }
            adverts.all[position].stage = Stage::Open;
            has_sent = true;
        }
        has_sent
    }

    /// Closes the advert of a posted receive that is to end without a message. Returns false if it is promised.
    pub(super) fn retract(&mut self, cx: &Context, index: RequestIndex) -> bool {
        let request = &cx.requests[index];
        self.peers.get_mut(request.envelope.peer).is_none_or(|inbound| {
            inbound.adverts.close_where(|advert| advert.receive == request.id());
            !inbound.adverts.is_promised(request.id())
        })
    }

    /// Matches an RTS from a peer that has adverts, or keeps it.
    pub(super) fn match_beside_adverts(&mut self, cx: &mut Context, message: Message) {
        let Some(entry) = self.take_match(&message.envelope) else {
            return self.add_unexpected(cx, message);
        };
        let index = RequestIndex::from_number(entry.id());
        let request = &cx.requests[index];
        let receive = request.id();
        let adverts = &mut self.peers.entry(message.envelope.peer).adverts;
        let Body::Rendezvous(rts) = message.body else {
            unreachable!("only an RTS is claimed for")
        };
        if rts.is_withdrawable {
            // The receive may be posted again, with no advert.
            adverts.close_where(|advert| advert.receive == receive);
        }
        let position = adverts.all.iter().position(|advert| advert.receive == receive);
        let is_promised = position.is_some_and(|position| adverts.close_at(position));
        adverts.all.retain(|advert| !is_promised || advert.receive != receive);
        if !is_promised || !(1..=request.span.len()).contains(&message.envelope.len) {
            return self.on_match(cx, entry, message);
        }
        let was_dropped = request.is_abandoned();
        let matched = self.assign(cx, index, &message.envelope, message.arrival);
        self.open_rendezvous(cx, matched, rts);
        self.start_written(cx, index, true);
        if was_dropped {
            self.requeue_dropped(cx, index);
        }
    }

    /// Matches a message that has been given back, or keeps it. Its sender does not expect it to take a receive.
    pub(super) fn match_again(&mut self, cx: &mut Context, message: Message) {
        let bits = message.envelope.match_bits();
        let Some(inbound) = self.peers.get_mut(message.envelope.peer) else {
            return self.match_or_keep(cx, message);
        };
        inbound.adverts.prune(&cx.requests);
        inbound.adverts.close_where(|advert| advert.pattern.matches(bits));
        let is_promised = |entry: &Entry| {
            inbound.adverts.is_promised(cx.requests[RequestIndex::from_number(entry.id())].id())
        };
        let mut promised = Vec::new();
        let mut found = self.posted.take_entry(bits);
        while let Some(entry) = found.filter(is_promised) {
            promised.push(entry);
            found = self.posted.take_entry(bits);
        }
        promised.into_iter().rev().for_each(|entry| self.posted.restore(entry));
        match found {
            Some(entry) => self.on_match(cx, entry, message),
            None => self.add_unexpected(cx, message),
        }
    }
}
