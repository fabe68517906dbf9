//! Fails the waits for a message from any source when nobody is left who could send one.

use super::Worker;
use crate::{
    Deadline, Error, ErrorKind, Peer,
    request::{Owner, Request, RequestIndex},
};

impl Worker {
    /// Whether every other rank has gone, no other peer is connected, and none can dial. An endpoint that is alone in
    /// its job expects callers until it stops listening.
    #[inline(always)]
    pub(crate) fn has_no_senders(&mut self) -> bool {
        !self.cx.conn.peers().has_senders() && self.finds_no_sender()
    }

    #[cold]
    fn finds_no_sender(&mut self) -> bool {
        !self.is_closing()
            && self.cx.conn.listening().is_none()
            && (self.cx.conn.have_all_ranks_gone() || self.is_drained_service())
    }

    fn is_drained_service(&self) -> bool {
        self.cx.conn.is_draining() && self.cx.conn.peers().ranks() == 1
    }

    /// The error of such a wait, which names the rank after this one.
    pub(super) fn no_senders_error(&mut self) -> Error {
        if self.is_drained_service() {
            let text = "nobody is left who could send: this endpoint has stopped listening, and its last peer has gone";
            return Error::new(ErrorKind::PeerLost, text);
        }
        let next = self.cx.conn.peers().rank_after_me(1);
        let fate = self.cx.conn.watch_destination(next).err();
        let fate = fate.map(|error| format!("; {error}")).unwrap_or_default();
        let text = format_args!(
            "nobody is left who could send: every other rank of the job has closed or is lost{fate}"
        );
        Error::new(ErrorKind::PeerLost, text).with_peer(next)
    }

    /// Fails a request with `no_senders_error`, if it waits for a message from any source.
    pub(crate) fn fail_wildcard(&mut self, index: RequestIndex) {
        if self.cx.requests[index].awaits_any_source() {
            let error = self.no_senders_error();
            self.tag.receiver.fail_unmatched(&mut self.cx, index, error);
        }
    }

    /// Fails a wildcard request if nobody is left who could send.
    pub(crate) fn fail_if_unmatchable(&mut self, index: RequestIndex) {
        if self.cx.requests[index].awaits_any_source() && self.has_no_senders() {
            self.fail_wildcard(index);
        }
    }

    /// Fails every wildcard request that `is_awaited` accepts. The caller has found that nobody is left who could send.
    pub(crate) fn fail_wildcards(&mut self, is_awaited: impl Fn(&Request) -> bool) {
        for id in self.cx.requests.with_peer(Peer::NULL) {
            let requests = &self.cx.requests;
            if let Some(index) =
                requests.find_open(id).filter(|&index| is_awaited(&requests[index]))
            {
                self.fail_wildcard(index);
            }
        }
    }

    /// Like [`wait_until`](Self::wait_until), and calls `give_up` once if nobody is left who could send.
    #[inline]
    pub(crate) fn wait_while_senders(
        &mut self,
        deadline: Deadline,
        mut done: impl FnMut(&mut Self) -> bool,
        give_up: impl FnOnce(&mut Self),
    ) -> bool {
        let mut give_up = Some(give_up);
        self.wait_until(deadline, |worker| {
            if done(worker) {
                return true;
            }
            if give_up.is_none() || !worker.has_no_senders() {
                return false;
            }
            // A connection may have been made that has not been reported.
            let is_settled = !worker.progress() && !done(worker) && worker.has_no_senders();
            if let Some(give_up) = give_up.take_if(|_| is_settled) {
                give_up(worker);
            }
            done(worker)
        })
    }

    /// Notes that a future has gone to sleep on what may be, or depend on, a receive from any source.
    #[inline]
    pub(crate) fn note_sleeping_wildcard(&mut self) {
        self.has_sleeping_wildcards = true;
    }

    /// Fails the receives, probes and claims that futures are asleep in, if nobody is left who could send.
    #[inline]
    pub(crate) fn fail_sleeping_wildcards(&mut self) {
        if self.has_sleeping_wildcards && self.has_no_senders() {
            self.has_sleeping_wildcards = false;
            self.fail_wildcards(|request| {
                matches!(request.owner(), Owner::Task { .. }) || request.counter().is_some()
            });
        }
    }
}
