//! The two ways in which a window's calls wait, so that those are written once, as async functions.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use crate::{
    Deadline, Endpoint, Envelope, Error, Flush, Handle, Op, OpId, OwnedBuffer, Result,
    action::Single,
    api::accept::{Accepted, Caller},
    request::Owner,
    worker::Worker,
};

/// A pause that is this long is slept through from its start.
const LONG_PAUSE: Duration = Duration::from_micros(500);

pub(super) enum Runner<'a> {
    /// Every wait blocks, so its futures end when they are first polled.
    Blocking(&'a mut Endpoint),
    Async(&'a Handle),
}

/// Runs a future whose runner is blocking.
pub(super) fn block<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!("a blocking runner never leaves a future pending"),
    }
}

/// An access that goes on by itself if its caller stops waiting.
struct Unattended<'a, 'b> {
    runner: &'a mut Runner<'b>,
    id: OpId,
}

impl Drop for Unattended<'_, '_> {
    fn drop(&mut self) {
        self.runner.with(|ep| leave_running(ep.worker(), self.id));
    }
}

/// Has a request freed once it has ended, unless it has been collected.
pub(super) fn leave_running(worker: &mut Worker, id: OpId) {
    let requests = worker.requests_mut();
    match requests.find(id) {
        Some(index) if requests.is_finished(index) => requests.discard(index),
        Some(index) => requests.set_owner(index, Owner::Abandoned),
        None => {}
    }
}

impl Runner<'_> {
    pub(super) fn with<T>(&mut self, act: impl FnOnce(&mut Endpoint) -> T) -> T {
        match self {
            Self::Blocking(ep) => act(ep),
            Self::Async(handle) => act(handle.state().endpoint()),
        }
    }

    pub(super) fn now(&mut self) -> Instant {
        self.with(|ep| ep.view().now())
    }

    /// Makes progress until `look` gives an outcome, or times out.
    pub(super) async fn until<T: Send + 'static>(
        &mut self,
        deadline: Option<Instant>,
        look: impl FnMut(&mut Worker) -> Option<Result<T>> + Send + 'static,
    ) -> Result<T> {
        match self {
            Self::Blocking(ep) => ep.worker().wait_for_outcome(deadline.into(), look),
            Self::Async(handle) => handle.until(deadline, look).await,
        }
    }

    pub(super) async fn run<B: OwnedBuffer>(
        &mut self,
        op: Op<impl Single, B>,
        deadline: Option<Instant>,
    ) -> (Result<Envelope>, B::Returned) {
        match self {
            Self::Blocking(ep) => ep.run_timeout(op, deadline),
            Self::Async(handle) => handle.run_timeout(op, deadline).await,
        }
    }

    pub(super) async fn flush(&mut self, which: Flush, deadline: Option<Instant>) -> Result<()> {
        self.with(|ep| ep.view().check_flush(which))?;
        self.until(deadline, move |worker| worker.has_drained(which).then_some(Ok(()))).await?;
        self.with(|ep| ep.worker().flush_outcome(which))
    }

    /// Runs an access that is never cancelled: at the limit, it is left running.
    pub(super) async fn access<B: OwnedBuffer>(
        &mut self,
        op: Op<impl Single, B>,
        limit: Option<Instant>,
    ) -> Result<(Envelope, B::Returned)> {
        let mut held = None;
        let accepted = self.with(|ep| {
            let accepted = op.accept_returning_buffer(
                ep.worker(),
                Caller::Task,
                Deadline::NEVER,
                Some(&mut held),
            );
            accepted.map(|(accepted, _)| accepted).map_err(Error::from)
        });
        let (outcome, held) = match accepted? {
            Accepted::Done(envelope) => (Ok(envelope), held),
            Accepted::Started(id) => {
                let access = Unattended { runner: self, id };
                let has_ended = move |worker: &mut Worker| {
                    worker.requests().is_finished(id.index()).then_some(Ok(()))
                };
                access.runner.until(limit, has_ended).await?;
                access.runner.with(|ep| ep.worker().requests_mut().collect(id.index()))
            }
        };
        // SAFETY: these are the buffer's parts, and its operation has ended.
        Ok((outcome?, unsafe { B::reclaim_parked(held) }))
    }

    /// Makes progress for a while. A wait spins and yields before it sleeps, in the hope of news, and the end
    /// of a pause is no news: a waiter that did so in each of its long pauses would keep a core busy.
    pub(super) async fn rest(&mut self, pause: Duration) {
        match self {
            Self::Blocking(ep) if pause < LONG_PAUSE => ep.idle(pause),
            Self::Blocking(ep) => ep.worker().idle_asleep(pause),
            Self::Async(handle) => _ = handle.timeout(pause, std::future::pending::<()>()).await,
        }
    }
}
