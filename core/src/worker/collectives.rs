//! What the API asks of the worker for collectives, and for the locks of windows.

use std::time::Duration;

use super::Worker;
use crate::{
    Error, Group, Peer, Result,
    buffer::Span,
    coll::{Admission, Call, RecoveryCall},
    request::RequestIndex,
    setup::WaitMode,
};

impl Worker {
    /// Refuses a call that could not start, given the length of its buffer and its source, if it has one.
    #[inline(always)]
    pub(crate) fn check_collective(
        &self,
        call: &Call,
        sink: usize,
        source: Option<usize>,
    ) -> Result<Admission> {
        self.coll.check(call, sink, source)
    }

    pub(crate) fn note_collective_prepared(&mut self, call: &Call) {
        self.coll.note_prepared(call);
    }

    /// Tries to carry out a blocking call with no request, and returns whether that has ended it. If not,
    /// [`start_collective`](Self::start_collective) must come next, and it dispatches any upcalls.
    #[inline(always)]
    pub(crate) fn repeat_collective(
        &mut self,
        call: &Call,
        admission: &Admission,
        sink: &Span,
    ) -> bool {
        self.coll.repeat(&mut self.tag, &mut self.cx, call, admission, sink)
    }

    /// `may_spin` tells that the caller would wait for it anyway.
    #[inline(always)]
    pub(crate) fn start_collective(
        &mut self,
        index: RequestIndex,
        call: Call,
        admission: Admission,
        may_spin: bool,
    ) {
        self.coll.start(&mut self.tag, &mut self.cx, index, call, admission, may_spin);
        self.dispatch_upcalls();
    }

    pub(crate) fn check_recovery(&self, recovery_call: &RecoveryCall) -> Result<()> {
        self.coll.check_recovery(&self.cx.conn, recovery_call)
    }

    pub(crate) fn start_recovery(&mut self, index: RequestIndex, recovery_call: RecoveryCall) {
        self.coll.start_recovery(&mut self.tag, &mut self.cx, index, recovery_call);
        self.dispatch_upcalls();
        self.fire_triggers();
    }

    pub(crate) fn failed_members(&mut self, group: &Group) -> Result<Vec<usize>> {
        self.progress();
        self.coll.failed_members(&self.cx.conn, group)
    }

    /// Why a peer is lost, if that is known without connecting to it.
    pub(crate) fn known_loss(&self, peer: Peer) -> Option<Error> {
        self.cx.conn.peers().lost(peer)
    }

    /// Makes progress for a while, and sleeps without first spinning, unless the settings ask for that.
    pub(crate) fn idle_asleep(&mut self, time: Duration) {
        let mode = self.cx.config.wait;
        let spins = self.cx.spins;
        if mode == WaitMode::Auto {
            self.cx.config.wait = WaitMode::Sleep;
            self.cx.spins = 0;
        }
        self.wait_until(time.into(), |_| false);
        if mode == WaitMode::Auto {
            self.cx.config.wait = mode;
            self.cx.spins = spins;
        }
    }
}
