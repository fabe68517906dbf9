//! Sender-side matching: the receives that a peer has sent ahead, and the long messages that will take them.
//!
//! The receiver still matches each RTS, whenever it gets to it. The sender only works out what it will decide. Where
//! that is certain, the sender claims the receive, which can then not be cancelled, and writes the data. An advert
//! that some other message may have taken is *in doubt*, and so is any that a message in doubt might go on to.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use matchwire_transport::Payload;

use super::{Sender, pump::Pump};
use crate::{
    OpId, Peer,
    conn::{ADVERTS, Blocked, Claimed, Frame, History, Purpose, TypedWrId, Violation},
    context::{Context, PendingWork},
    matching::MatchBits,
    request::{RequestTable, SendPhase},
    tag::wire::{Advert, Grant},
};

/// For this long, a receiver that could fetch the data itself is left to. On shm the two then share the copy.
const HEAD_START: Duration = Duration::from_micros(10);
/// How many RTSs are remembered, for an advert that crosses them.
const REMEMBERED: usize = 2 * ADVERTS;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Open,
    InDoubt,
    /// The RTS with this number will take it.
    Taken(u64),
}

/// An RTS that has been sent.
#[derive(Clone, Copy)]
pub(super) struct Announced {
    pub(super) send: OpId,
    pub(super) bits: MatchBits,
    /// The message's length, unless it must not claim a receive.
    pub(super) len: Option<usize>,
    /// Whether its receiver can fetch the data itself.
    pub(super) is_exposed: bool,
}

struct Claim {
    send: OpId,
    len: usize,
    advert: Advert,
    /// Whether its store has been posted.
    has_stored: bool,
}

#[derive(Default)]
pub(super) struct Adverts {
    /// Oldest first.
    held: Vec<(Advert, Fate)>,
    /// How many RTSs have been sent.
    count: u64,
    /// The latest RTSs.
    recent: VecDeque<Announced>,
    /// The claims that have yet to be made. They are made in order, which the receiver relies on.
    claims: VecDeque<Claim>,
    /// How many of `claims` are to be made now.
    due: usize,
    /// The claims whose reads have been posted.
    unanswered: VecDeque<Claim>,
    /// Since when the receiver has answered nothing, as far as that has been timed.
    silent_since: Option<Instant>,
}

impl Adverts {
    /// Notes an RTS, and queues its claim if it is certain to take an advert. Returns whether any claim is queued.
    pub(super) fn announce(&mut self, rts: Announced, history: &History) -> bool {
        if self.recent.len() == REMEMBERED {
            self.recent.pop_front();
        }
        self.recent.push_back(rts);
        self.count += 1;
        self.assign(self.count - 1, rts, history);
        !self.claims.is_empty()
    }

    /// Works out which advert the RTS with a number takes.
    fn assign(&mut self, number: u64, rts: Announced, history: &History) {
        let is_free = |fate: Fate| !matches!(fate, Fate::Taken(_));
        let mut matching = self.held.iter_mut().filter(|(advert, fate)| {
            is_free(*fate) && advert.rts_seen <= number && advert.pattern.matches(rts.bits)
        });
        let Some((advert, fate)) = matching.next() else { return };
        let is_certain =
            *fate == Fate::Open && !history.may_match(&advert.pattern, advert.eager_seen);
        let Some(len) = rts.len.filter(|&len| is_certain && len > 0 && len as u64 <= advert.room)
        else {
            *fate = Fate::InDoubt;
            return matching.for_each(|(_, fate)| *fate = Fate::InDoubt);
        };
        *fate = Fate::Taken(number);
        self.claims.push_back(Claim { send: rts.send, len, advert: *advert, has_stored: false });
        if !rts.is_exposed {
            self.due = self.claims.len();
        }
    }

    /// Adds an advert, and gives it to the first RTS that has crossed it and would take it.
    fn add(&mut self, advert: Advert, history: &History) {
        let is_live = |slot: u8| slot != advert.slot && advert.live >> slot & 1 != 0;
        self.held.retain(|(older, _)| is_live(older.slot));
        let first = self.count - self.recent.len() as u64;
        let is_known = (first..=self.count).contains(&advert.rts_seen);
        self.held.push((advert, if is_known { Fate::Open } else { Fate::InDoubt }));
        let has_taken = |number| self.held.iter().any(|&(_, fate)| fate == Fate::Taken(number));
        let crossed = (advert.rts_seen.max(first)..self.count)
            .map(|number| (number, self.recent[(number - first) as usize]));
        let mut crossed =
            crossed.filter(|&(number, rts)| advert.pattern.matches(rts.bits) && !has_taken(number));
        if let Some((number, rts)) = crossed.next() {
            self.assign(number, rts, history);
        }
    }

    /// Notes that a send has been withdrawn before its receiver has answered. If it has yet to claim its receive,
    /// that may be cancelled, and its RTS would then take the receive of a later one.
    pub(super) fn withdraw(&mut self, send: OpId) {
        self.recent.iter_mut().filter(|rts| rts.send == send).for_each(|rts| rts.len = None);
        self.give_up();
    }

    /// Leaves every advert that is held to the receiver.
    fn give_up(&mut self) {
        self.held.iter_mut().for_each(|(_, fate)| *fate = Fate::InDoubt);
        self.claims.clear();
        self.due = 0;
    }

    /// Whether a claim waits for its time.
    pub(super) fn has_waiting_claims(&self) -> bool {
        self.claims.len() > self.due
    }

    /// Notes that the receiver is at work on this side's messages.
    pub(super) fn heard(&mut self) {
        self.silent_since = None;
    }

    /// Makes one more claim due, if the receiver has had its head start.
    fn review(&mut self, requests: &RequestTable, now: Instant) {
        while self.due == 0
            && self.claims.pop_front_if(|claim| !awaits_answer(requests, claim.send)).is_some()
        {
            self.heard();
        }
        if !self.has_waiting_claims() {
            self.silent_since = None;
        } else if now - *self.silent_since.get_or_insert(now) >= HEAD_START {
            self.due += 1;
        }
    }
}

fn awaits_answer(requests: &RequestTable, send: OpId) -> bool {
    let send = requests.find_open(send).and_then(|index| requests[index].state.send());
    send.is_some_and(|send| matches!(send.phase, SendPhase::AwaitingCts { .. }))
}

impl Claim {
    fn grant(&self) -> Grant {
        let len = self.len as u64;
        Grant {
            send: self.send.0,
            receive: self.advert.receive,
            len,
            offset: 0,
            piece: len,
            place: self.advert.sink,
        }
    }
}

impl Sender {
    pub(crate) fn advert_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let peer = frame.peer;
        let adverts = &mut self.peers.entry(peer).adverts;
        if adverts.claims.len() > crate::tag::MAX_OPEN_SENDS {
            return Err(Violation("it advertised more receives than it can have"));
        }
        adverts.add(Advert::decode(frame)?, &cx.conn.live_link(peer).history);
        if !adverts.claims.is_empty() {
            self.progress_pending(cx, peer);
        }
        Ok(())
    }

    /// Has the next passes look at a peer's waiting claims.
    pub(super) fn time_claims(&mut self, cx: &mut Context, peer: Peer) {
        if !self.claiming.contains(&peer) {
            self.claiming.push(peer);
        }
        cx.pending_work.insert(PendingWork::CLAIMS);
    }

    /// Makes the claims whose time has come.
    pub(crate) fn make_waiting_claims(&mut self, cx: &mut Context) {
        let now = cx.host.now();
        let mut position = 0;
        while let Some(&peer) = self.claiming.get(position) {
            let adverts = self.peers.get_mut(peer).map(|queues| &mut queues.adverts);
            let Some(adverts) = adverts.filter(|adverts| adverts.has_waiting_claims()) else {
                self.claiming.swap_remove(position);
                continue;
            };
            adverts.review(&cx.requests, now);
            if adverts.due > 0 {
                self.progress_pending(cx, peer);
            }
            position += 1;
        }
        cx.pending_work.set(PendingWork::CLAIMS, !self.claiming.is_empty());
    }

    /// Takes the word that the read of a claim has fetched.
    pub(crate) fn claim_answered(
        &mut self,
        cx: &mut Context,
        peer: Peer,
        work: TypedWrId,
        word: Option<Payload<'_>>,
    ) {
        let unanswered = &mut self.peers.entry(peer).adverts.unanswered;
        let position = unanswered.iter().position(|claim| claim.advert.receive == work.id);
        if let Some(claim) = position.and_then(|position| unanswered.remove(position))
            && word.and_then(Payload::words).is_some_and(|([open], _)| open == work.id)
        {
            let _valid = self.take_grant(cx, peer, claim.grant());
            self.progress_pending(cx, peer);
        }
    }
}

impl Pump<'_, '_> {
    /// Makes the claims that are due, as far as there is room.
    pub(super) fn claim(&mut self) -> Result<(), Blocked> {
        while self.queues.adverts.due > 0 {
            let adverts = &mut self.queues.adverts;
            let Claim { send, advert, has_stored, .. } = &mut adverts.claims[0];
            let work = TypedWrId::new(Purpose::Claim, advert.receive);
            // A send that has been answered has been matched, so later claims do not depend on this one.
            let outcome = if awaits_answer(self.requests, *send) {
                self.tx.claim(advert.receive, [advert.words, advert.sink], has_stored, work)?
            } else {
                Claimed::Lost
            };
            if let Claimed::AwaitsMapping = outcome {
                return Ok(());
            }
            let claim = adverts.claims.pop_front().expect("it has just been made");
            adverts.due -= 1;
            *self.moved = true;
            match outcome {
                Claimed::Won => drop(self.take_grant(claim.grant())),
                Claimed::Posted => adverts.unanswered.push_back(claim),
                Claimed::Lost | Claimed::AwaitsMapping => {}
                Claimed::Impossible => adverts.give_up(),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use matchwire_transport::RemoteAddr;

    use super::*;
    use crate::matching::Pattern;

    fn advert(slot: u8) -> Advert {
        Advert {
            pattern: Pattern::default(),
            receive: slot.into(),
            slot,
            live: (1 << slot) - 1,
            eager_seen: 0,
            rts_seen: 0,
            sink: RemoteAddr::default(),
            room: 100,
            words: RemoteAddr::default(),
        }
    }

    #[test]
    fn nothing_is_claimed_behind_a_send_that_was_withdrawn_before_its_claim() {
        let history = History::default();
        for early_adverts in 0..=2 {
            let mut adverts = Adverts::default();
            (0..early_adverts).for_each(|slot| adverts.add(advert(slot), &history));
            for send in [OpId(1), OpId(2)] {
                let bits = MatchBits::default();
                adverts
                    .announce(Announced { send, bits, len: Some(100), is_exposed: true }, &history);
            }
            assert_eq!(adverts.claims.len(), early_adverts.into());
            adverts.withdraw(OpId(1));
            (early_adverts..2).for_each(|slot| adverts.add(advert(slot), &history));
            assert!(adverts.claims.is_empty(), "with {early_adverts} early adverts");
        }
    }
}
