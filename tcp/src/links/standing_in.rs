//! What the control thread does with the links: it stands in for a program that is away, looks for silent
//! machines, and sees closed links out.

use std::time::{Duration, Instant};

use matchwire_transport::{
    LinkId,
    wireup::{ConnId, Exit},
};

use super::{Links, Report};
use crate::{burst::Held, link::Link, socket};

/// How long an endpoint that closes, or a process that exits, waits for a peer that the program has cut off.
const LAST_WORDS: Duration = Duration::from_millis(250);

impl Links {
    /// Whether the control thread is to watch the sockets.
    pub(crate) fn is_unattended(&self) -> bool {
        !self.lease.is_held()
    }

    /// Whether something waits that no descriptor tells of.
    pub(crate) fn needs_polling(&self) -> bool {
        !self.waiting.is_empty() || !self.closed.is_empty()
    }

    pub(crate) fn needs_review(&self) -> bool {
        !self.under_review.is_empty()
    }

    /// Takes over if the program's lease has run out, and then writes, reads and answers for it. Returns the
    /// control connections of the links that it finds ended.
    pub(crate) fn stand_in(&mut self, now: Instant, is_exiting: bool) -> Vec<ConnId> {
        if self.lease.expire(&self.signals, now) {
            for place in 0..self.holding.len() {
                if let Some(link) = self.link(self.holding[place]) {
                    link.burst.note_left_behind();
                }
            }
        }
        let mut ended = Vec::new();
        self.resume_requests();
        if self.is_unattended() {
            self.offered = None;
            self.watch_all();
            if let Some(id) = self.current.take() {
                ended.extend(self.store_frames(id));
            }
            self.look();
            while let Some(id) = self.readable.pop_front() {
                ended.extend(self.read_ahead(id, is_exiting));
            }
            self.release(Held::Nothing);
            self.signals.set_wanted(!self.reports.is_empty());
        }
        ended
    }

    /// Wakes the program if it has something to take.
    pub(crate) fn tell_program(&self) {
        if self.has_news || !self.reports.is_empty() {
            self.signals.wake_program();
        }
    }

    /// Keeps the frame that the core may be reading from being overwritten.
    fn park(&mut self, id: LinkId) {
        if self.lent == Some(id)
            && !std::mem::replace(&mut self.is_parked, true)
            && let Some(Some(link)) = self.links.get_mut(id.0 as usize)
        {
            link.inbox.swap_buffer(&mut self.parked);
        }
    }

    fn read_ahead(&mut self, id: LinkId, is_exiting: bool) -> Option<ConnId> {
        self.park(id);
        let link = self.link(id)?;
        link.is_readable = false;
        link.is_paused = !link.may_read_ahead(is_exiting);
        if !link.is_paused && link.end.is_none() {
            link.read();
            self.counts.reads += 1;
        }
        self.store_frames(id)
    }

    /// Moves the frames that have been read to a link's store. Returns its control connection if it has ended.
    fn store_frames(&mut self, id: LinkId) -> Option<ConnId> {
        self.park(id);
        let link = self.link(id)?;
        let was_empty = link.store.len() == 0;
        while let Some(range) = link.next_frame() {
            link.store.push(link.inbox.bytes(range));
        }
        let ended = link.end.is_some().then_some(link.conn);
        if was_empty && link.store.len() > 0 {
            self.reports.push_back(Report::Stored(id));
        }
        self.after_records(id);
        self.settle(id);
        ended
    }

    /// Ends the links whose machines have been silent for `keepalive`, and frees the buffers of those that are idle.
    /// The kernel's own keepalive watches a link only while nothing waits to be acknowledged.
    pub(crate) fn review(&mut self, keepalive: Duration, period: Duration) {
        for id in std::mem::take(&mut self.under_review) {
            let is_lent = self.lent == Some(id);
            let is_current = self.current == Some(id);
            let Some(link) = self.link(id).filter(|link| link.was_used.is_some()) else { continue };
            let is_delivered = !link.is_writable()
                || link.outbox.len() == 0 && socket::unacknowledged(&link.stream) == 0;
            let silence = (!is_delivered).then(|| socket::silence(&link.stream)).flatten();
            link.unanswered =
                if silence.is_some() { link.unanswered + period } else { Duration::ZERO };
            let is_silent = silence.is_some_and(|silence| {
                // The last acknowledgement may be older than the wait, on a link that was idle.
                let length = silence.length.min(link.unanswered + period);
                // Retransmissions grow rare, and only one that came late shows that the fault has lasted.
                length >= keepalive && length.saturating_sub(silence.last_try) >= keepalive * 3 / 4
            });
            // One look may have come between a probe, after a long pause, and its answer.
            if std::mem::replace(&mut link.was_silent, is_silent) && is_silent && !is_current {
                link.stream.note_silence();
                link.fail(format!(
                    "its machine does not answer: it has acknowledged nothing for {keepalive:?}"
                ));
            }
            if link.was_used == Some(true) || !is_delivered {
                self.under_review.push(id);
                self.settle(id);
                if let Some(link) = self.link(id) {
                    link.was_used = Some(false);
                }
                continue;
            }
            link.was_used = None;
            link.outbox.shrink();
            if !is_lent {
                link.inbox.shrink();
                link.store.shrink();
            }
        }
    }

    /// Drops the closed links that have nothing more to deliver, or have had `linger` for that.
    pub(crate) fn remove_closed(&mut self, now: Instant, linger: Duration) {
        let before = self.closed.len();
        for id in std::mem::take(&mut self.closed) {
            let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { continue };
            let is_late = link.closed.is_some_and(|closed| now - closed >= linger);
            if !(is_late || link.is_delivered() && !link.has_waiting_requests()) {
                self.closed.push(id);
                self.settle(id);
                continue;
            }
            link.fail(String::new());
            link.watch(&self.epoll);
            self.links.remove(id.0 as usize);
        }
        if self.closed.len() < before {
            self.forget_removed();
        }
    }

    /// Leaves nothing that would be taken for news of the next link with the same number.
    fn forget_removed(&mut self) {
        let links = &self.links;
        let remains = |id: &LinkId| links.contains(id.0 as usize);
        self.reports.retain(|report| match report {
            Report::Connected(connection) => remains(&connection.link),
            Report::Stored(id) | Report::Lost(id) => remains(id),
        });
        self.readable.retain(remains);
        self.under_review.retain(remains);
        self.current.take_if(|id| !remains(id));
    }

    pub(crate) fn close_all(&mut self) -> Vec<ConnId> {
        let ids = Vec::from_iter(self.links.iter().map(|(number, _)| LinkId(number as u32)));
        ids.into_iter().filter_map(|id| self.close(id)).collect()
    }

    /// Whether a link that has been closed only lately has frames to deliver.
    pub(crate) fn has_last_words(&self, now: Instant) -> bool {
        let closed =
            self.closed.iter().filter_map(|id| self.links.get(id.0 as usize)?.as_ref()?.closed);
        closed.into_iter().any(|closed| now - closed < LAST_WORDS)
    }

    /// Whether a process that exits must wait for some peer to get its frames.
    pub(crate) fn delays_exit(&mut self, exit: &Exit, now: Instant) -> bool {
        let mut must_wait = self.has_last_words(now);
        for place in 0..self.under_review.len() {
            let id = self.under_review[place];
            let is_awaited =
                |link: &&mut Link| link.closed.is_none() && exit.waits_for(link.is_rank);
            if let Some(link) = self.link(id).filter(is_awaited) {
                must_wait |= !link.is_delivered();
                self.settle(id);
            }
        }
        must_wait
    }
}
