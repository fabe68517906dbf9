//! Ends requests early: by a cancel, which may take the peer's word, or by a release, which takes nothing of it.
//!
//! A request is released at its deadline, when its scope is left, and when it is dropped. What cannot then be
//! cancelled or withdrawn goes on in memory of the library's own. Only memory that a peer or a NIC has been let
//! at must be waited for, and an operation with a deadline exposes none.

use std::time::{Duration, Instant};

use super::Worker;
use crate::{
    Deadline, Error, ErrorKind,
    buffer::Held,
    request::{Outcome, Owner, ReceiveMode, RequestIndex, State},
    tag, unwind,
};

/// A transfer that moves nothing for this long has a peer that is doing something else.
const PAUSE: Duration = Duration::from_millis(10);
/// The least time between looks at the answers to a roll call.
const ROLL_CALL_PAUSE: Duration = Duration::from_micros(200);

/// The time past a deadline that transfers get while they keep moving, up to the `grace` setting.
#[derive(Default)]
pub(crate) struct Overtime {
    start: Option<Instant>,
    moved: Option<usize>,
}

impl Overtime {
    /// Until when to wait further, given the bytes moved so far.
    fn extend(&mut self, worker: &Worker, moved: usize) -> Option<Instant> {
        let now = worker.cx.host.now();
        let left = worker.cx.config.grace.saturating_sub(now - *self.start.get_or_insert(now));
        (self.moved.replace(moved) != Some(moved) && !left.is_zero()).then(|| now + left.min(PAUSE))
    }

    /// Until when to wait further for a request that is past its deadline. A collective waits for its roll call.
    pub(crate) fn extend_for(
        &mut self,
        worker: &mut Worker,
        index: RequestIndex,
    ) -> Option<Instant> {
        if !worker.coll.call_roll(&mut worker.cx, index) {
            return self.extend(worker, worker.bytes_moved(index)?);
        }
        let now = worker.cx.host.now();
        let spent = now - *self.start.get_or_insert(now);
        let left = worker.cx.config.grace.saturating_sub(spent);
        (!left.is_zero()).then(|| now + left.min(ROLL_CALL_PAUSE.max(spent / 4)))
    }
}

/// Reports a cancellation as the deadline that caused it, unless the message's sender caused it.
pub(crate) fn as_timed_out((result, held): Outcome) -> Outcome {
    let is_own = |error: &Error| error.kind() == ErrorKind::Cancelled && error.envelope().is_none();
    (result.map_err(|error| if is_own(&error) { Error::TIMED_OUT } else { error }), held)
}

impl Worker {
    /// Asks for a request to end as cancelled, for the program. It may still end in any other way.
    pub(crate) fn cancel(&mut self, index: RequestIndex) {
        unwind::or_abort(|| {
            self.request_cancel(index);
            self.fire_triggers();
        });
    }

    pub(super) fn request_cancel(&mut self, index: RequestIndex) {
        let Self { cx, tag, rma, coll, .. } = self;
        match cx.requests[index].state {
            State::Posted
            | State::Matched(_)
            | State::Send(_)
            | State::MultiRecv(_)
            | State::Probing(_) => tag.cancel(cx, index),
            State::Access(_) | State::Revoking => rma.cancel(cx, index),
            State::Collective(_) | State::Agreeing(_) => coll.cancel(tag, cx, index),
            State::Triggered => {
                let id = cx.requests[index].id();
                self.fail_triggered(id, Error::CANCELLED);
            }
            State::Free | State::Starting | State::Finished => {}
        }
        self.dispatch_upcalls();
    }

    /// The bytes that a request has moved, if a little more time may see it to its end.
    fn bytes_moved(&self, index: RequestIndex) -> Option<usize> {
        let request = &self.cx.requests[index];
        if let State::Access(access) = request.state {
            return self.rma.bytes_moved(access);
        }
        tag::bytes_moved(request)
    }

    /// Ends a request for its caller, unless its buffer is exposed or memory is short.
    pub(crate) fn detach_caller(&mut self, index: RequestIndex) -> Option<Outcome> {
        let Self { cx, tag, rma, .. } = self;
        let outcome = match cx.requests[index].state {
            State::Posted
            | State::Matched(_)
            | State::Send(_)
            | State::MultiRecv(_)
            | State::Probing(_) => tag.detach_caller(cx, index),
            State::Access(_) => rma.detach_caller(cx, index),
            State::Collective(_) | State::Agreeing(_) => Some(self.release_collective(index)),
            State::Revoking | State::Triggered | State::Finished => {
                self.request_cancel(index);
                Some(self.cx.requests.collect(index))
            }
            State::Free | State::Starting => unreachable!("no caller waits for such a request"),
        };
        self.dispatch_upcalls();
        outcome
    }

    fn release_collective(&mut self, index: RequestIndex) -> Outcome {
        let error = self.coll.stop(&mut self.tag, &mut self.cx, index);
        self.resume_collectives();
        let requests = &mut self.cx.requests;
        if requests.is_finished(index) {
            return requests.collect(index);
        }
        let held = requests[index].take_buffer();
        (requests.conclude_early(index, Some(error), Owner::Abandoned), held)
    }

    fn release_when_possible(&mut self, index: RequestIndex) -> Outcome {
        let mut outcome = None;
        self.wait_until(Deadline::NEVER, |worker| {
            outcome = worker.detach_caller(index);
            outcome.is_some()
        });
        outcome.expect("a wait without a deadline ends only when it is done")
    }

    /// Ends a blocking operation whose deadline has passed.
    #[cold]
    pub(crate) fn detach_at_deadline(&mut self, index: RequestIndex) -> Outcome {
        let mut overtime = Overtime::default();
        while let Some(limit) = overtime.extend_for(self, index) {
            self.wait_until(limit.into(), |worker| worker.cx.requests.is_finished(index));
        }
        as_timed_out(self.release_when_possible(index))
    }

    /// The ranks that have not joined a collective or an agreement, which goes on.
    pub(crate) fn absent_members(&mut self, index: RequestIndex) -> Vec<usize> {
        let mut overtime = Overtime::default();
        while let Some(limit) = overtime.extend_for(self, index) {
            self.wait_until(limit.into(), |worker| worker.cx.requests.is_finished(index));
        }
        let absent = self.coll.take_absent(&self.tag, &self.cx, index);
        if self.cx.requests.is_finished(index) {
            return self.cx.requests[index]
                .error
                .as_ref()
                .map_or(Vec::new(), |error| error.absent().to_vec());
        }
        absent
    }

    /// Ends the requests of a scope that has failed, and drops their outcomes.
    #[cold]
    pub(crate) fn release_scope(&mut self) {
        unwind::or_abort(|| {
            let indices = self.cx.requests.take_scope();
            // No receive may be left to take what another gives back.
            for &index in &indices {
                if !self.cx.requests[index].state.is_notice() {
                    self.request_cancel(index);
                }
                if !self.tag.receiver.complete_by_copying(&mut self.cx, index) {
                    self.tag.receiver.fail_endless_wait(&mut self.cx, index);
                }
            }
            self.wait_while_moving(&indices);
            for index in indices {
                let request = &self.cx.requests[index];
                let can_go_on_alone = !Held::is_reachable(request.held())
                    && !matches!(request.state, State::Collective(_));
                if request.mode() != ReceiveMode::Ordinary || can_go_on_alone {
                    self.abandon(index);
                } else {
                    drop(self.release_when_possible(index));
                }
            }
        });
    }

    /// Gives some requests overtime, for as long as any of them moves or ends.
    fn wait_while_moving(&mut self, indices: &[RequestIndex]) {
        let mut overtime = Overtime::default();
        let mut open = indices.to_vec();
        loop {
            open.retain(|&index| !self.cx.requests.is_finished(index));
            let bytes = open.iter().filter_map(|&index| self.bytes_moved(index));
            let moved = bytes.fold(open.len(), usize::wrapping_add);
            let Some(limit) = overtime.extend(self, moved).filter(|_| !open.is_empty()) else {
                return;
            };
            let mut ended = 0;
            self.wait_until(limit.into(), |worker| {
                let has_ended = |&&index: &&RequestIndex| worker.cx.requests.is_finished(index);
                ended += open[ended..].iter().take_while(has_ended).count();
                ended == open.len()
            });
        }
    }

    /// Cancels a request that owns its buffer, and that nobody will collect. A message that it had matched
    /// goes to the next receive, and it touches no segment of the program's again.
    pub(crate) fn abandon(&mut self, index: RequestIndex) {
        unwind::or_abort(|| {
            if self.tag.receiver.requeue_dropped(&mut self.cx, index) {
                return self.dispatch_upcalls();
            }
            let request = &self.cx.requests[index];
            let must_release = request.state.is_finished()
                || request.state.parked_on().is_some()
                || matches!(request.state, State::Collective(_))
                || Held::is_segment(request.held());
            if !must_release || self.detach_caller(index).is_none() {
                self.cx.requests.set_owner(index, Owner::Abandoned);
                if !self.cx.requests[index].state.is_notice() {
                    self.request_cancel(index);
                }
            }
        });
    }
}
