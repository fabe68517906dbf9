//! What the API asks of the worker that belongs to no one layer: opening, memory, and waits for requests.

use std::{sync::Arc, time::Instant};

use matchwire_transport::{Block, Heap};

use super::{Chore, Worker, report};
use crate::{
    Buf, Counter, Deadline, Error, Group, OpId, Result,
    context::PendingWork,
    request::{Owner, RequestIndex, RequestTable, State},
};

/// The alignment of the largest pages.
const MAX_ALIGNMENT: usize = 1 << 30;

impl Worker {
    /// Makes a new worker known to its job, and returns the group of all the job's ranks.
    pub(crate) fn start(&mut self) -> Result<Group> {
        let chores = Arc::downgrade(&self.chores);
        self.cx.host.on_request(Box::new(move || {
            if let Some(chores) = chores.upgrade() {
                chores.push(Chore::PrintStallReport);
            }
        }))?;
        self.join_job()?;
        if self.cx.me().index() == 0 {
            report::print(&self.cx.config.collectives.listing());
        }
        Ok(self.coll.world())
    }

    #[inline]
    pub(crate) fn now(&self) -> Instant {
        self.cx.host.now()
    }

    /// Whether an access waits on memory that changes without a signal, so that any sleep must be light.
    pub(crate) fn polls_for_rma(&self) -> bool {
        self.cx.pending_work.contains(PendingWork::POLL_RMA)
    }

    /// Allocates `len` zeroed bytes of registered memory, by one of the heap's methods.
    pub(crate) fn alloc_by(
        &mut self,
        allocate: fn(&mut Heap, usize) -> matchwire_transport::Result<Block>,
        len: usize,
        alignment: usize,
    ) -> Result<Buf> {
        if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT {
            let text = format_args!(
                "an alignment must be a power of two up to 1 GiB, and {alignment} is not"
            );
            return Err(Error::invalid(text));
        }
        let is_enough = alignment <= if len >= 4096 { 4096 } else { 64 };
        let room = if is_enough { len } else { len.saturating_add(alignment) };
        let buf = Buf::new(allocate(&mut self.cx.heap, room)?, room);
        if is_enough { Ok(buf) } else { buf.aligned(len, alignment) }
    }

    /// Whether a request is with this endpoint itself, so that only the waiting thread could match it.
    fn is_loopback(&self, index: RequestIndex) -> bool {
        self.cx.requests[index].envelope.peer == self.cx.me()
    }

    /// Makes progress until a request has ended, or returns false at the deadline.
    #[inline]
    pub(crate) fn wait_for(&mut self, index: RequestIndex, deadline: Deadline) -> bool {
        self.cx.requests.is_finished(index) || self.wait_for_open(index, deadline)
    }

    #[inline(never)]
    fn wait_for_open(&mut self, index: RequestIndex, deadline: Deadline) -> bool {
        if self.is_loopback(index) {
            self.before_waiting(&[index], 1, deadline == Deadline::NEVER);
        }
        let is_finished = |worker: &mut Self| worker.cx.requests.is_finished(index);
        if self.cx.requests[index].may_await_any_source() {
            self.wait_while_senders(deadline, is_finished, |worker| worker.fail_wildcard(index))
        } else {
            self.wait_until(deadline, is_finished)
        }
    }

    /// Waits until one of some operations has ended, and returns its position among them. `find` refuses an
    /// id that is not the caller's, and gives `None` for an operation that has ended without a request.
    pub(crate) fn wait_for_any(
        &mut self,
        ids: &[OpId],
        deadline: Deadline,
        find: impl Fn(&RequestTable, OpId) -> Result<Option<RequestIndex>>,
    ) -> Result<usize> {
        if ids.is_empty() {
            return Err(Error::invalid("there is no operation to wait for"));
        }
        let mut loopback = Vec::new();
        for (position, &id) in ids.iter().enumerate() {
            let requests = &self.cx.requests;
            let open = find(requests, id)?.filter(|&index| !requests.is_finished(index));
            let Some(index) = open else { return Ok(position) };
            if self.is_loopback(index) {
                loopback.push(index);
            }
        }
        let mut finished = self.cx.requests.finished_count();
        if !loopback.is_empty() {
            self.before_waiting(&loopback, ids.len(), deadline == Deadline::NEVER);
        }
        let mut ended = None;
        let has_any_ended = |worker: &mut Self| {
            let requests = &worker.cx.requests;
            if std::mem::replace(&mut finished, requests.finished_count())
                != requests.finished_count()
            {
                ended = ids.iter().position(
                    |&id| matches!(find(requests, id), Ok(Some(index)) if requests.is_finished(index)),
                );
            }
            ended.is_some()
        };
        self.wait_while_senders(deadline, has_any_ended, |worker| {
            let requests = &worker.cx.requests;
            let mut indices = ids.iter().filter_map(|&id| find(requests, id).ok()?);
            if let Some(index) = indices.find(|&index| requests[index].awaits_any_source()) {
                worker.fail_wildcard(index);
            }
        });
        ended.ok_or(Error::TIMED_OUT)
    }

    /// Makes progress until the completion queue has an entry, or until the deadline.
    #[inline]
    pub(crate) fn wait_for_completion(&mut self, deadline: Deadline) {
        let has_completion = |worker: &mut Self| worker.cx.requests.next_completion().is_some();
        if !has_completion(self) {
            let awaited = self.cx.requests.expected_completions();
            self.before_waiting_for_next(awaited, deadline == Deadline::NEVER);
        }
        self.wait_while_senders(deadline, has_completion, |worker| {
            worker.fail_wildcards(|request| matches!(request.owner(), Owner::Queue { .. }));
        });
    }

    /// Waits for a completion, an unexpected message or the program's waker, and returns whether one has come.
    pub(crate) fn wait_for_event(&mut self, deadline: Deadline) -> bool {
        if self.cx.requests.next_completion().is_none() {
            self.before_waiting_for_next(self.cx.requests.expected_completions(), false);
        }
        let unexpected = self.unexpected_count();
        self.wait_until(deadline, |worker| {
            worker.cx.requests.next_completion().is_some()
                || worker.unexpected_count() != unexpected
                || worker.cx.drops.take_wakeup()
        })
    }

    /// Makes a caller's request a posted one.
    pub(crate) fn announce(&mut self, index: RequestIndex, token: u64) {
        self.cx.requests.send_to_queue(index, token);
        if !self.cx.requests.is_finished(index) && self.is_loopback(index) {
            self.tag.receiver.remember_posted_loopback(&self.cx, index);
        }
    }

    pub(crate) fn waker(&self) -> std::task::Waker {
        self.cx.drops.clone().into()
    }

    /// Waits until a counter has `threshold` successes, or a failure.
    pub(crate) fn wait_count(
        &mut self,
        counter: Counter,
        threshold: u64,
        deadline: Deadline,
    ) -> Result<()> {
        let outcome = |worker: &mut Self| worker.cx.requests.counters.outcome(counter, threshold);
        // Any receive that is counted may be what this waits for, through a chain of triggers.
        let give_up =
            |worker: &mut Self| worker.fail_wildcards(|request| request.counter().is_some());
        self.wait_while_senders(deadline, |worker| outcome(worker).is_some(), give_up);
        outcome(self).unwrap_or(Err(Error::TIMED_OUT))
    }

    /// Has the end of an open request wake the future that sleeps under `key`.
    pub(crate) fn wake_task_on_end(&mut self, index: RequestIndex, key: usize) {
        self.cx.requests.set_owner(index, Owner::Task { waker_slot: key });
        let request = &self.cx.requests[index];
        if request.may_await_any_source() || matches!(request.state, State::Triggered) {
            self.note_sleeping_wildcard();
        }
    }
}
