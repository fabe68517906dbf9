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
    waiter::{Step, Waiter, closed},
};
use crate::{
    Deadline, Envelope, Error, ErrorKind, Fresh, Match, Op, OwnedBuffer, Peer, Result, Source, Tag,
    action::Single,
    endpoint::{Accepted, Caller},
    engine::{Engine, Owner},
    memory::Held,
    protocol::{cancel, trigger},
};

pub(super) type Outcome = (Result<Envelope>, Option<Held>);

pub(super) enum Stage {
    Running(u32),
    /// Empty once the outcome has been given.
    Ended(Option<Outcome>),
}

/// Starts an operation that no call is waiting for.
#[inline(always)]
pub(super) fn start<A: Single, B: OwnedBuffer>(e: &mut Engine, op: Op<A, B>) -> Stage {
    let (error, op) = match e.closing {
        true => (closed(), op),
        false => match op.accept(e, Caller::Task) {
            Ok((Accepted::Done(envelope), ())) => return Stage::Ended(Some((Ok(envelope), None))),
            Ok((Accepted::Started(id), ())) => return Stage::Running(id.index()),
            Err(refused) => (refused.error().clone(), refused.into_inner()),
        },
    };
    Stage::Ended(Some((Err(error), op.into_buffer().lend().held)))
}

/// An operation under way, from [`Handle::run`]. It gives the outcome and the buffer.
///
/// Dropping it cancels the operation, and the buffer is dropped once that has ended. A receive that had
/// matched then loses its message; [`cancel`](Self::cancel) and [`Handle::messages`] lose none.
#[must_use = "dropping it cancels the operation"]
pub struct Run<'a, B> {
    handle: &'a Handle,
    stage: Stage,
    waiter: Waiter,
    limit: Option<Instant>,
    /// Once the deadline has passed, how far the transfer had got when the grace period began.
    overdue: Option<usize>,
    buffer: PhantomData<fn() -> B>,
}

impl Handle {
    /// Starts any operation now, so operations start in the order of these calls.
    #[inline]
    pub fn run<A: Single, B: OwnedBuffer>(&self, op: Op<A, B>) -> Run<'_, B> {
        self.run_timeout(op, Deadline::NEVER)
    }

    /// Like [`run`](Self::run), with a deadline as in [`Endpoint::run_timeout`](crate::Endpoint::run_timeout).
    #[inline]
    pub fn run_timeout<A: Single, B: OwnedBuffer>(
        &self,
        op: Op<A, B>,
        deadline: impl Into<Deadline>,
    ) -> Run<'_, B> {
        let (deadline, mut guard) = (deadline.into(), self.lock());
        let e = guard.engine();
        let stage = match start(e, op) {
            Stage::Running(index) if e.ops.is_finished(index) => {
                Stage::Ended(Some(e.ops.collect(index)))
            }
            stage => stage,
        };
        let limit = deadline.moment(&*e.host);
        Run {
            handle: self,
            stage,
            waiter: Waiter::default(),
            limit,
            overdue: None,
            buffer: PhantomData,
        }
    }

    /// Runs [`Op::send`], and drops the buffer.
    pub fn send<T: Into<Tag>, B: Source + OwnedBuffer>(
        &self,
        peer: Peer,
        tag: T,
        source: B,
    ) -> impl Future<Output = Result<()>> + Send + use<'_, T, B> {
        let run = self.run(Op::send(peer, tag, source));
        async { run.await.0.map(drop) }
    }

    /// Receives the oldest message that matches into a vector of its length.
    pub fn recv_vec<T: Pod>(
        &self,
        selector: Match,
    ) -> impl Future<Output = Result<(Vec<T>, Envelope)>> + Send {
        let run = self.run(Op::recv(selector, Fresh::new()));
        async {
            let (result, vec) = run.await;
            Ok((vec, result?))
        }
    }
}

impl<B> Run<'_, B> {
    /// Asks for the operation to be cancelled, as [`Endpoint::cancel`](crate::Endpoint::cancel) does.
    /// Awaiting the result tells whether it was, and gives the buffer back.
    pub fn cancel(mut self) -> Self {
        if let Stage::Running(index) = self.stage {
            let mut guard = self.handle.lock();
            self.waiter.stop_spinning(&mut guard);
            cancel::request(guard.engine(), index);
            trigger::fire(guard.engine());
        }
        self
    }

    #[inline]
    fn poll_slot(&mut self, index: u32, cx: &Context<'_>) -> Poll<Outcome> {
        let mut guard = self.handle.lock();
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
        self.stage = Stage::Ended(None);
        Poll::Ready(match guard.engine().ops.collect(index) {
            (Err(error), held)
                if self.overdue.is_some() && error.kind() == ErrorKind::Cancelled =>
            {
                (Err(Error::TIMED_OUT), held)
            }
            outcome => outcome,
        })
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

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (result, held) = match &mut self.stage {
            &mut Stage::Running(index) => std::task::ready!(self.poll_slot(index, cx)),
            Stage::Ended(outcome) => outcome.take().unwrap_or_else(|| {
                (Err(Error::invalid("the future has already given its outcome")), None)
            }),
        };
        // SAFETY: these are the parts of an owned buffer, whose operation has ended.
        Poll::Ready((result, unsafe { B::reclaim((), held) }))
    }
}

impl<B> Drop for Run<'_, B> {
    #[inline]
    fn drop(&mut self) {
        if let Stage::Running(index) = self.stage {
            let mut guard = self.handle.lock();
            self.waiter.leave(&mut guard);
            cancel::abandon(guard.engine(), index);
        }
    }
}

impl<B> fmt::Debug for Run<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("running", &matches!(self.stage, Stage::Running(_))).finish()
    }
}
