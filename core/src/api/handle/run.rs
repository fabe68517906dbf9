//! The future of one operation.

use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll},
    time::Instant,
};

use bytemuck::Pod;

use super::{
    Handle,
    shared::{Guard, State},
    waiter::{Verdict, Waiter, closed},
};
use crate::{
    Deadline, Envelope, Fresh, Match, Op, OwnedBuffer, Peer, Refused, Result, Source, Tag,
    api::{
        accept::{Accepted, Caller},
        action::Single,
    },
    request::{Outcome, RequestIndex},
    unwind,
    worker::{Overtime, Worker, as_timed_out},
};

/// A future's wait for a request.
pub(super) struct Pending {
    pub(super) index: RequestIndex,
    waiter: Waiter,
    /// When to stop waiting: the deadline, and after that the end of each extension.
    limit: Option<Instant>,
    /// Present once the deadline has passed.
    overtime: Option<Overtime>,
}

enum Stage<R> {
    /// Only an operation that has to wait pays for a clone of the handle.
    Running(Handle, Pending),
    Ended(Result<Envelope>, R),
    /// The outcome has been given.
    Spent,
}

/// Starts an operation that no call is waiting for.
#[inline(always)]
fn start<A: Single, B: OwnedBuffer>(
    handle: &Handle,
    op: Op<A, B>,
    deadline: Deadline,
) -> Stage<B::Returned> {
    let mut guard = handle.state();
    let worker = guard.worker();
    if worker.is_closing() {
        return Stage::Ended(Err(closed()), op.into_buffer().give_back());
    }
    let mut held = None;
    match op.accept_returning_buffer(worker, Caller::Task, deadline, Some(&mut held)) {
        Ok((Accepted::Done(envelope), loan)) => {
            // SAFETY: these are the buffer's parts, and its operation has ended.
            Stage::Ended(Ok(envelope), unsafe { B::reclaim(loan, held) })
        }
        Ok((Accepted::Started(id), _)) => {
            Stage::Running(handle.clone(), Pending::new(id.index(), deadline.moment(worker.host())))
        }
        Err(Refused { op, error }) => Stage::Ended(Err(error), op.into_buffer().give_back()),
    }
}

/// The outcome of an operation that was started with a `B`.
#[inline(always)]
pub(super) fn reclaim<B: OwnedBuffer>((result, held): Outcome) -> (Result<Envelope>, B::Returned) {
    // SAFETY: an owned buffer looks at the kind of what it is given, and the operation has let go of it.
    (result, unsafe { B::reclaim_parked(held) })
}

/// An operation under way, from [`Handle::run`]. It gives the outcome and the buffer, and may have any lifetime.
///
/// Dropping it cancels the operation, and drops the buffer. A message that a receive had matched goes to
/// the next receive, in order. A segment that was its buffer is not read or written again.
#[must_use = "dropping it cancels the operation"]
pub struct Run<'a, B: OwnedBuffer> {
    stage: Stage<B::Returned>,
    lifetime: PhantomData<&'a ()>,
}

impl Handle {
    /// Starts any operation now, so operations start in the order of these calls.
    #[inline(always)]
    pub fn run<A: Single, B: OwnedBuffer>(&self, op: Op<A, B>) -> Run<'static, B> {
        self.run_timeout(op, Deadline::NEVER)
    }

    /// Like [`run`](Self::run), with a deadline as in [`Endpoint::run_timeout`](crate::Endpoint::run_timeout).
    #[inline(always)]
    pub fn run_timeout<A: Single, B: OwnedBuffer>(
        &self,
        op: Op<A, B>,
        deadline: impl Into<Deadline>,
    ) -> Run<'static, B> {
        let deadline = deadline.into();
        Run { stage: start(self, op, deadline), lifetime: PhantomData }
    }

    /// Starts [`Op::send`] now, and drops the buffer when it ends.
    pub fn send<T: Into<Tag>, B: Source + OwnedBuffer>(
        &self,
        peer: Peer,
        tag: T,
        source: B,
    ) -> impl Future<Output = Result<()>> + use<T, B> {
        let run = self.run(Op::send(peer, tag, source));
        async { run.await.0.map(drop) }
    }

    /// Starts to receive the oldest message that matches, into a vector of its length. Dropping it
    /// loses no message.
    pub fn recv_vec<T: Pod>(
        &self,
        selector: Match,
    ) -> impl Future<Output = Result<(Vec<T>, Envelope)>> + use<T> {
        let run = self.run(Op::recv(selector, Fresh::new()));
        async {
            let (result, vec) = run.await;
            Ok((vec, result?))
        }
    }
}

impl<B: OwnedBuffer> Run<'_, B> {
    /// Asks for the operation to be cancelled, as [`Endpoint::cancel`](crate::Endpoint::cancel) does.
    /// Awaiting the result tells whether it was, and gives the buffer back.
    pub fn cancel(mut self) -> Self {
        if let Stage::Running(handle, pending) = &mut self.stage {
            let mut guard = handle.state();
            pending.waiter.stop_spinning(&mut guard);
            guard.worker().cancel(pending.index);
        }
        self
    }
}

impl Pending {
    #[inline(always)]
    pub(super) fn new(index: RequestIndex, limit: Option<Instant>) -> Self {
        Self { index, waiter: Waiter::default(), limit, overtime: None }
    }

    /// Gives the lock and the outcome once the operation has ended for its caller. The request is then no
    /// longer the caller's.
    #[inline(always)]
    pub(super) fn poll<'a>(
        &mut self,
        handle: &'a Handle,
        task: &Context<'_>,
    ) -> Poll<(Guard<'a>, Outcome)> {
        let index = self.index;
        let mut guard = handle.state();
        let is_finished = |state: &mut State| state.worker().requests().is_finished(index);
        let outcome = loop {
            match self.waiter.step(&mut guard, task, self.limit, is_finished) {
                Verdict::Done => break guard.worker().requests_mut().collect(index),
                Verdict::Late => {
                    if let Some(outcome) = self.give_up(guard.worker()) {
                        break outcome;
                    }
                }
                verdict @ (Verdict::Again { .. } | Verdict::Sleep { .. }) => {
                    if keeps_waiting(guard.worker(), index, verdict) {
                        return verdict.pend(guard, task);
                    }
                }
            }
        };
        self.waiter.leave(&mut guard);
        let outcome = if self.overtime.is_some() { as_timed_out(outcome) } else { outcome };
        Poll::Ready((guard, outcome))
    }

    /// Ends an operation that is past its deadline, unless it is moving and so gets a little longer.
    #[cold]
    fn give_up(&mut self, worker: &mut Worker) -> Option<Outcome> {
        self.limit = self.overtime.get_or_insert_default().extend_for(worker, self.index);
        if self.limit.is_some() {
            return None;
        }
        unwind::or_abort(|| {
            let outcome = worker.detach_caller(self.index);
            worker.fire_triggers();
            outcome
        })
    }

    /// Stops waiting for an operation that has not been collected, and gives the lock.
    pub(super) fn leave<'a>(&mut self, handle: &'a Handle) -> Guard<'a> {
        let mut guard = handle.state();
        self.waiter.leave(&mut guard);
        guard
    }
}

/// Has an operation's end wake a future that goes to sleep. If it waits for a message that nobody is left
/// to send, fails it instead and returns false.
#[inline(never)]
pub(super) fn keeps_waiting(worker: &mut Worker, index: RequestIndex, verdict: Verdict) -> bool {
    if worker.requests()[index].awaits_any_source() && worker.has_no_senders() {
        worker.fail_wildcard(index);
        return false;
    }
    if let Verdict::Sleep { key } = verdict {
        worker.wake_task_on_end(index, key);
    }
    true
}

impl<B: OwnedBuffer> Future for Run<'_, B> {
    type Output = (Result<Envelope>, B::Returned);

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        if let Stage::Running(handle, pending) = &mut self.stage {
            let (guard, outcome) = std::task::ready!(pending.poll(handle, task));
            drop(guard);
            self.stage = Stage::Spent;
            return Poll::Ready(reclaim::<B>(outcome));
        }
        match std::mem::replace(&mut self.stage, Stage::Spent) {
            Stage::Ended(result, buffer) => Poll::Ready((result, buffer)),
            Stage::Running(..) | Stage::Spent => {
                panic!("an operation's future was polled after it had given its outcome")
            }
        }
    }
}

impl<B: OwnedBuffer> Unpin for Run<'_, B> {}

impl<B: OwnedBuffer> Drop for Run<'_, B> {
    #[inline]
    fn drop(&mut self) {
        if let Stage::Running(handle, pending) = &mut self.stage {
            pending.leave(handle).worker().abandon(pending.index);
        }
    }
}

impl<B: OwnedBuffer> fmt::Debug for Run<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("running", &matches!(self.stage, Stage::Running(..))).finish()
    }
}
