//! The program's thread sends frames.

use std::{ops::RangeInclusive, time::Instant};

use matchwire_transport::{LinkId, Payload};

use super::Links;
use crate::{burst::Held, record::Kind};

/// Held frames are written once they are this many bytes, which one TCP segment can carry with offload.
const FULL_BURST: usize = 60 << 10;
/// A payload this long is gathered from where it is, unless it is held.
const GATHERED: usize = 8 << 10;
/// The most payload in one bulk frame. What the socket does not take of it is copied, and other frames wait behind it,
/// so it is the least of these while the socket is often full.
const BULK: RangeInclusive<usize> = 256 << 10..=2 << 20;

/// Frames that the core sends as one.
#[derive(Default)]
pub(super) struct Batch {
    is_on: bool,
    /// The links that have got frames in it, and did not hold any before.
    links: Vec<LinkId>,
    /// The link whose next frame may wait.
    deferred: Option<LinkId>,
}

impl Links {
    /// Whether a link takes a frame now. One that has failed takes any, and its loss will be reported.
    #[inline]
    fn accepts(&mut self, id: LinkId, most_waiting: usize) -> bool {
        let Some(link) = self.link(id) else { return false };
        link.was_refused |= link.is_blocked && link.outbox.len() > most_waiting;
        !link.is_blocked || link.outbox.len() <= most_waiting
    }

    /// Notes that the program is at work with the links, so that nothing stays held if it never stops.
    #[inline]
    pub(super) fn note_use(&mut self, now: Instant) {
        self.renew_lease(now, false);
    }

    #[inline]
    fn renew_lease(&mut self, now: Instant, holds: bool) {
        if self.lease.renew(&self.signals, now, self.polls, holds) {
            self.release(Held::Nothing);
        }
    }

    /// Writes or holds the frame that a link's outbox ends with, of which `payload` has yet to be added.
    #[inline]
    fn dispatch(&mut self, id: LinkId, payload: Payload<'_>) {
        let is_deferred = self.batch.deferred.take() == Some(id);
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return };
        let is_full = link.outbox.len() + payload.len() >= FULL_BURST;
        if link.is_blocked {
            return link.outbox.append(payload);
        }
        if !is_full && link.burst.held == Held::Burst {
            link.outbox.append(payload);
            return link.burst.hold(Held::Burst);
        }
        if !is_full && self.batch.is_on && payload.len() < GATHERED {
            link.outbox.append(payload);
            if self.batch.links.last() != Some(&id) {
                self.batch.links.push(id);
            }
            return;
        }
        let now = Instant::now();
        let held = if is_full {
            Held::Nothing
        } else if is_deferred && link.burst.may_hold() {
            Held::Deferred
        } else if link.burst.starts(now, self.polls) {
            Held::Burst
        } else {
            Held::Nothing
        };
        if held == Held::Nothing {
            return self.write(id, payload, now);
        }
        link.outbox.append(payload);
        if link.burst.held == Held::Nothing {
            self.holding.push(id);
        }
        link.burst.hold(held);
        self.renew_lease(now, true);
    }

    #[inline]
    fn write(&mut self, id: LinkId, payload: Payload<'_>, now: Instant) {
        let polls = self.polls;
        let Some(link) = self.link(id) else { return };
        if payload.len() < GATHERED {
            link.outbox.append(payload);
        }
        link.write(Some(payload).filter(|payload| payload.len() >= GATHERED));
        link.burst.note_write(now, polls);
        self.counts.writes += 1;
        self.settle(id);
        self.favour(id, 0);
        self.note_use(now);
    }

    #[inline]
    pub(crate) fn has_room(&mut self, id: LinkId) -> bool {
        self.accepts(id, FULL_BURST)
    }

    /// Sends a frame for which there has been room.
    #[inline]
    pub(crate) fn commit(&mut self, id: LinkId, header: &[u64; 3], payload: Payload<'_>) {
        if let Some(link) = self.link(id) {
            link.outbox.begin(Kind::Frame, header, payload.len());
            self.dispatch(id, payload);
        }
    }

    /// Returns how much of the payload it has sent.
    pub(crate) fn send_bulk(
        &mut self,
        id: LinkId,
        header: &[u64; 3],
        payload: Payload<'_>,
    ) -> usize {
        let is_accepted = self.accepts(id, 0);
        let Some(link) = self.link(id).filter(|_| is_accepted) else { return 0 };
        let most = link.longest_bulk.clamp(*BULK.start(), *BULK.end());
        let piece = payload.range(0, payload.len().min(most)).expect("it is the payload's start");
        link.outbox.begin(Kind::Bulk, header, piece.len());
        self.write(id, piece, Instant::now());
        if let Some(link) = self.link(id) {
            link.longest_bulk = if link.is_blocked { most / 2 } else { most + piece.len() / 16 };
        }
        piece.len()
    }

    pub(crate) fn batch(&mut self, is_on: bool) {
        self.batch.is_on = is_on;
        while let Some(id) = self.batch.links.pop_if(|_| !is_on) {
            if self.link(id).is_some_and(|link| link.outbox.len() > 0) {
                self.dispatch(id, Payload::EMPTY);
            }
        }
    }

    pub(crate) fn defer_next(&mut self, id: LinkId) {
        self.batch.deferred = Some(id);
    }

    pub(crate) fn expect_bulk(&mut self, id: LinkId, len: usize) {
        if let Some(link) = self.link(id) {
            link.awaited = len;
        }
    }

    /// Whether every peer's machine has all its frames.
    pub(crate) fn is_flushed(&mut self) -> bool {
        let mut is_flushed = self.waiting.is_empty();
        for place in 0..self.under_review.len() {
            let id = self.under_review[place];
            if let Some(link) = self.link(id).filter(|link| link.closed.is_none()) {
                is_flushed &= link.is_delivered();
                self.settle(id);
            }
        }
        is_flushed
    }

    pub(crate) fn is_confirmed(&mut self, id: LinkId, since: Instant) -> bool {
        let Some(link) = self.link(id) else { return false };
        let is_confirmed = link.pings.answered.is_some_and(|asked| asked >= since);
        if !is_confirmed {
            link.ping();
            self.settle(id);
        }
        is_confirmed
    }
}
