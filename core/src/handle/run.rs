//! The future of one operation.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
    time::Instant,
};

use bytemuck::Pod;

use super::{
    Handle,
    shared::Guard,
    waiter::{Step, Waiter, closed},
};
use crate::{
    Deadline, Envelope, Error, ErrorKind, Fresh, Match, Op, OwnedBuffer, Peer, Result, Source, Tag,
    action::Single,
    endpoint::{Accepted, Caller},
    engine::{Engine, Owner},
    protocol::{cancel, trigger},
};

/// An operation that has a slot.
pub(super) struct Pending {
    pub(super) index: u32,
    waiter: Waiter,
    limit: Option<Instant>,
    /// Once the deadline has passed, how far the transfer had got when the grace period began.
    overdue: Option<usize>,
}

pub(super) enum Stage<R> {
    Running(Pending),
    Ended(Result<Envelope>, R),
    /// The outcome has been given.
    Spent,
}

/// Starts an operation that no call is waiting for.
#[inline(always)]
pub(super) fn start<A: Single, B: OwnedBuffer>(
    e: &mut Engine,
    op: Op<A, B>,
    deadline: Deadline,
) -> Stage<B::Returned> {
    if e.closing {
        return Stage::Ended(Err(closed()), op.into_buffer().give_back());
    }
    let mut held = None;
    match op.accept_keeping(e, Caller::Task, Some(&mut held)) {
        Ok((Accepted::Done(envelope), ())) => {
            // SAFETY: these are the buffer's parts, and its operation has ended.
            Stage::Ended(Ok(envelope), unsafe { B::reclaim((), held) })
        }
        Ok((Accepted::Started(id), ())) => Stage::Running(Pending {
            index: id.index(),
            waiter: Waiter::default(),
            limit: deadline.moment(&*e.host),
            overdue: None,
        }),
        Err(refused) => Stage::Ended(
            Err(refused.error().clone()),
            refused.into_inner().into_buffer().give_back(),
        ),
    }
}

/// The outcome of a finished operation that was started with a `B`.
#[inline(always)]
pub(super) fn collect<B: OwnedBuffer>(
    e: &mut Engine,
    index: u32,
) -> (Result<Envelope>, B::Returned) {
    let (result, held) = e.ops.collect(index);
    // SAFETY: an owned buffer looks at the kind of what it is given, and the operation has ended.
    (result, unsafe { B::reclaim((), held) })
}

/// An operation under way, from [`Handle::run`]. It gives the outcome and the buffer.
///
/// Dropping it cancels the operation, and the buffer is dropped once that has ended. A receive that had
/// matched then loses its message; [`cancel`](Self::cancel) and [`Handle::messages`] lose none.
#[must_use = "dropping it cancels the operation"]
pub struct Run<'a, B: OwnedBuffer> {
    handle: &'a Handle,
    stage: Stage<B::Returned>,
}

impl Handle {
    /// Starts any operation now, so operations start in the order of these calls.
    #[inline(always)]
    pub fn run<A: Single, B: OwnedBuffer>(&self, op: Op<A, B>) -> Run<'_, B> {
        self.run_timeout(op, Deadline::NEVER)
    }

    /// Like [`run`](Self::run), with a deadline as in [`Endpoint::run_timeout`](crate::Endpoint::run_timeout).
    #[inline(always)]
    pub fn run_timeout<A: Single, B: OwnedBuffer>(
        &self,
        op: Op<A, B>,
        deadline: impl Into<Deadline>,
    ) -> Run<'_, B> {
        let deadline = deadline.into();
        Run { handle: self, stage: start(self.lock().engine(), op, deadline) }
    }

    /// Starts [`Op::send`] now, and drops the buffer when it ends.
    pub fn send<T: Into<Tag>, B: Source + OwnedBuffer>(
        &self,
        peer: Peer,
        tag: T,
        source: B,
    ) -> impl Future<Output = Result<()>> + use<'_, T, B> {
        let run = self.run(Op::send(peer, tag, source));
        async { run.await.0.map(drop) }
    }

    /// Starts to receive the oldest message that matches, into a vector of its length.
    pub fn recv_vec<T: Pod>(
        &self,
        selector: Match,
    ) -> impl Future<Output = Result<(Vec<T>, Envelope)>> {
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
        if let &mut Stage::Running(Pending { index, ref mut waiter, .. }) = &mut self.stage {
            let mut guard = self.handle.lock();
            waiter.stop_spinning(&mut guard);
            cancel::request(guard.engine(), index);
            trigger::fire(guard.engine());
        }
        self
    }
}

impl Pending {
    /// Gives the lock once the operation has ended.
    #[inline(always)]
    fn poll<'a>(&mut self, handle: &'a Handle, cx: &Context<'_>) -> Poll<Guard<'a>> {
        let (index, mut guard) = (self.index, handle.lock());
        loop {
            match self
                .waiter
                .step(&mut guard, cx, self.limit, |state| state.engine().ops.is_finished(index))
            {
                Step::Done => break,
                Step::Late => self.give_up(guard.engine(), index),
                step => {
                    if let Step::Sleep(key) = step {
                        guard.engine().ops.entrust(index, Owner::Task, key);
                    }
                    return step.pend(guard, cx);
                }
            }
        }
        self.waiter.leave(&mut guard);
        if self.overdue.is_some() {
            let error = guard.engine().ops[index].error.as_mut();
            error
                .filter(|error| error.kind() == ErrorKind::Cancelled)
                .into_iter()
                .for_each(|error| *error = Error::TIMED_OUT);
        }
        Poll::Ready(guard)
    }

    /// Cancels it, and cuts its peer off if that then moves nothing for the grace period.
    #[cold]
    fn give_up(&mut self, e: &mut Engine, index: u32) {
        let done = e.ops[index].transfer.cursor.done;
        let is_stuck = self.overdue.replace(done) == Some(done);
        if is_stuck {
            cancel::sever(e, index)
        } else {
            cancel::request(e, index)
        }
        trigger::fire(e);
        self.limit = e.host.now().checked_add(e.config.grace).filter(|_| !is_stuck);
    }
}

impl<B: OwnedBuffer> Future for Run<'_, B> {
    type Output = (Result<Envelope>, B::Returned);

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let handle = self.handle;
        if let Stage::Running(pending) = &mut self.stage {
            let (index, mut guard) = (pending.index, std::task::ready!(pending.poll(handle, cx)));
            self.stage = Stage::Spent;
            return Poll::Ready(collect::<B>(guard.engine(), index));
        }
        match std::mem::replace(&mut self.stage, Stage::Spent) {
            Stage::Ended(result, buffer) => Poll::Ready((result, buffer)),
            _ => panic!("an operation's future was polled after it had given its outcome"),
        }
    }
}

impl<B: OwnedBuffer> Unpin for Run<'_, B> {}

impl<B: OwnedBuffer> Drop for Run<'_, B> {
    #[inline]
    fn drop(&mut self) {
        if let &mut Stage::Running(Pending { index, ref mut waiter, .. }) = &mut self.stage {
            let mut guard = self.handle.lock();
            waiter.leave(&mut guard);
            cancel::abandon(guard.engine(), index);
        }
    }
}

impl<B: OwnedBuffer> fmt::Debug for Run<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("running", &matches!(self.stage, Stage::Running(_))).finish()
    }
}
