//! One pass over everything that may have work: networks, pending work, shm channels and waiting frames.

use std::time::{Duration, Instant};

use super::Worker;
use crate::{
    Peer,
    conn::{BacklogRound, NetworkId},
    context::PendingWork,
    unwind,
};

/// The most events that one pass takes from a provider, so that a flood cannot starve the rest.
const EVENTS: usize = 256;
/// Idle channels are looked for once in this many passes, since arming them costs a heavy barrier.
const ARMING_PASSES: u32 = 1 << 13;
/// One idle poll in this many looks at the clock.
const CLOCK_POLLS: u32 = 8;
/// The time between ticks, for as long as any layer wants them and the endpoint makes progress.
const TICK: Duration = Duration::from_millis(100);

impl Worker {
    /// Makes one pass, and returns whether anything happened.
    #[inline]
    pub(crate) fn progress(&mut self) -> bool {
        unwind::or_abort(|| self.pass())
    }

    /// A pass for a program that polls, perhaps so seldom that counting passes would never reach a tick.
    #[inline]
    pub(crate) fn poll(&mut self) -> bool {
        self.progress() || self.cx.passes.is_multiple_of(CLOCK_POLLS) && self.tick_if_due()
    }

    #[inline(always)]
    fn pass(&mut self) -> bool {
        self.cx.passes = self.cx.passes.wrapping_add(1);
        let mut moved = self.cx.conn.has_networks() && self.poll_networks();
        if self.cx.has_pending_work() || self.cx.passes.is_multiple_of(ARMING_PASSES) {
            moved |= self.do_pending_work();
        }
        let mut position = 0;
        while let Some(peer) = self.cx.conn.polled_peer(position) {
            if self.cx.conn.has_frame(peer) {
                self.drain_shm_channel(peer);
                moved = true;
            }
            position += 1;
        }
        if self.cx.conn.has_backlog() {
            moved |= self.retry(self.cx.conn.retry_some());
        }
        moved | self.resume_collectives() | self.fire_triggers()
    }

    #[inline(never)]
    fn poll_networks(&mut self) -> bool {
        // No frame may land in a segment on behalf of an operation that has been dropped.
        let mut moved = self.take_dropped();
        // SAFETY: `handle_event` finishes with a payload before it ends a link or polls a network.
        if let Some(event) = unsafe { self.cx.conn.take_deferred_event() } {
            self.handle_event(event);
            return true;
        }
        let mut position = 0;
        while let Some((network, next)) = self.cx.conn.network_from(position) {
            moved |= self.poll_network(network);
            position = next;
        }
        moved
    }

    #[inline(always)]
    fn poll_network(&mut self, network: NetworkId) -> bool {
        let finished = self.cx.requests.finished_count();
        let mut count = 0;
        // Stop after a completion, so that the program can reply before more events are handled.
        while count < EVENTS
            && self.cx.requests.finished_count() == finished
            // SAFETY: no event is deferred, and `handle_event` finishes with a payload before it ends a link
            // or polls a network.
            && let Some(event) = unsafe { self.cx.conn.poll_network(network) }
        {
            self.handle_event(event);
            count += 1;
        }
        count > 0
    }

    #[inline(never)]
    fn do_pending_work(&mut self) -> bool {
        let has_events = self.cx.conn.has_ready_bits() && self.cx.conn.take_ready_bits();
        let mut moved = self.take_dropped() | has_events;
        if has_events {
            self.take_shm_events();
        }
        if self.cx.pending_work.contains(PendingWork::WITHDRAWALS) {
            self.tag.receiver.settle_all_withdrawals(&mut self.cx);
            moved = true;
        }
        if self.cx.pending_work.contains(PendingWork::CLAIMS) {
            self.tag.sender.make_waiting_claims(&mut self.cx);
            // They wait for less time than a sleep takes.
            moved = true;
        }
        if self.cx.pending_work.contains(PendingWork::HOLDERS) {
            self.tag.receiver.review_holders(&mut self.cx);
        }
        if self.cx.pending_work.contains(PendingWork::POLL_FENCES) {
            moved |= self.tag.receiver.poll_fences(&mut self.cx);
        }
        if self.cx.pending_work.contains(PendingWork::RECOVERY) {
            self.cut_for_agreements();
            self.fail_revoked_triggers();
            moved = true;
        }
        if self.cx.passes.is_multiple_of(ARMING_PASSES) {
            self.cx.conn.arm_idle_channels();
            moved |= self.tick_if_due();
        }
        moved |= self.rma.poll(&mut self.cx) | self.cx.has_upcalls();
        self.dispatch_upcalls();
        moved
    }

    pub(super) fn take_shm_events(&mut self) {
        for _ in 0..EVENTS {
            let Some(event) = self.cx.conn.poll_shm_event() else { return };
            self.handle_event(event);
        }
        self.cx.conn.set_events_bit();
    }

    /// Tries the links of a round of the backlog again, and returns whether anything went out.
    pub(super) fn retry(&mut self, mut round: BacklogRound) -> bool {
        let mut moved = false;
        while let Some(peer) = round.next(&mut self.cx.conn) {
            moved |= self.progress_pending(peer);
        }
        moved
    }

    /// Sends what every layer has waiting for a peer, most urgent first. Returns whether anything went out.
    pub(super) fn progress_pending(&mut self, peer: Peer) -> bool {
        let Some(mut tx) = self.cx.conn.tx(peer) else { return false };
        let mut moved = false;
        if tx.send_queued_control(&mut moved).is_err() {
            tx.note_blocked(moved);
        }
        moved |= self.tag.progress_pending(&mut self.cx, peer);
        moved |= self.rma.progress_pending(&mut self.cx, peer);
        self.dispatch_upcalls();
        moved
    }

    fn tick_if_due(&mut self) -> bool {
        self.tick().is_some_and(|sleep| sleep.is_zero())
    }

    /// Does the work that waits for time to pass, if it is due. Returns the longest that the endpoint may
    /// then sleep.
    #[inline(never)]
    pub(crate) fn tick(&mut self) -> Option<Duration> {
        self.tick_at(Self::now)
    }

    /// Does the timed work as `tick` does, for a caller that may know the time already.
    #[inline]
    pub(super) fn tick_at(&mut self, now: impl FnOnce(&Self) -> Instant) -> Option<Duration> {
        if !(self.coll.wants_ticks() || self.rma.wants_ticks(&self.cx) || self.has_leftovers()) {
            self.next_tick = None;
            return None;
        }
        let now = now(self);
        let due = *self.next_tick.get_or_insert(now + TICK);
        if now < due {
            return Some(due - now);
        }
        self.next_tick = Some(now + TICK);
        self.coll.tick(&mut self.tag, &mut self.cx, now);
        self.rma.tick(&mut self.cx);
        self.dispatch_upcalls();
        self.retry_leftovers();
        // That may have ended what the caller waits for.
        Some(Duration::ZERO)
    }

    /// Goes on with the collectives whose steps have ended, and returns whether there were any.
    #[inline(always)]
    pub(super) fn resume_collectives(&mut self) -> bool {
        let any = !self.cx.requests.wakeups.runs.is_empty();
        if any {
            self.coll.resume(&mut self.tag, &mut self.cx);
        }
        any
    }
}
