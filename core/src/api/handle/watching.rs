//! The futures that wait for a message to probe or claim, or for a counter. Each is a request of the
//! worker's, so that any number of them can wait at no cost to the others.

use std::{
    future::poll_fn,
    task::{Poll, ready},
};

use super::{Handle, run::Pending, waiter::closed};
use crate::{
    Claim, Counter, Envelope, ErrorKind, Match, Result,
    api::probe,
    buffer::Span,
    request::{Owner, ProbeKind, RequestIndex},
    worker::{Deferred, Worker},
};

/// One of those requests, until it has been collected.
struct Watch<'a> {
    handle: &'a Handle,
    pending: Option<Pending>,
}

impl<'a> Watch<'a> {
    fn new(handle: &'a Handle, index: RequestIndex) -> Self {
        Self { handle, pending: Some(Pending::new(index, None)) }
    }

    /// Waits for its end. If that is a success, `finish` makes the output before the lock is released.
    async fn wait<T>(mut self, finish: impl Fn(&mut Worker, Envelope) -> T) -> Result<T> {
        poll_fn(|task| {
            let pending = self.pending.as_mut().expect("it is not polled after its end");
            let (mut guard, (result, _)) = ready!(pending.poll(self.handle, task));
            self.pending = None;
            let worker = guard.worker();
            Poll::Ready(match result {
                Ok(envelope) => Ok(finish(worker, envelope)),
                // Only closing cancels it.
                Err(error) if error.kind() == ErrorKind::Cancelled && worker.is_closed() => {
                    Err(closed())
                }
                Err(error) => Err(error),
            })
        })
        .await
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let Some(pending) = &mut self.pending else { return };
        let mut guard = pending.leave(self.handle);
        let worker = guard.worker();
        let claim = worker.take_claim(pending.index);
        worker.abandon(pending.index);
        if let Some(claim) = claim {
            worker.unclaim(claim);
        }
    }
}

/// Something that was there at once, or the request that waits for it.
enum Found<T> {
    Now(T),
    Later(RequestIndex),
}

impl Handle {
    fn look<T>(
        &self,
        selector: &Match,
        kind: ProbeKind,
        look_now: fn(&mut Worker, &Match) -> Result<Option<T>>,
    ) -> Result<Found<T>> {
        let mut guard = self.state();
        let worker = guard.worker();
        if worker.is_closed() {
            return Err(closed());
        }
        match look_now(worker, selector)? {
            Some(found) => Ok(Found::Now(found)),
            None => worker.start_probe(selector, kind).map(Found::Later),
        }
    }

    /// See [`Endpoint::probe`](crate::Endpoint::probe). Dropping it changes nothing.
    pub fn probe(&self, selector: Match) -> impl Future<Output = Result<Envelope>> + Send + use<> {
        let handle = self.clone();
        async move {
            match handle.look(&selector, ProbeKind::Peek, probe::try_probe)? {
                Found::Now(envelope) => Ok(envelope),
                Found::Later(index) => {
                    Watch::new(&handle, index).wait(|_, envelope| envelope).await
                }
            }
        }
    }

    /// See [`Endpoint::claim`](crate::Endpoint::claim). Dropping it loses no message.
    #[doc(alias = "mprobe")]
    pub fn claim(&self, selector: Match) -> impl Future<Output = Result<Claim>> + Send + use<> {
        let handle = self.clone();
        async move {
            let index = match handle.look(&selector, ProbeKind::Claim, probe::try_claim)? {
                Found::Now(claim) => return Ok(claim),
                Found::Later(index) => index,
            };
            let finish = |worker: &mut Worker, envelope| {
                let id = worker.take_claim(index);
                Claim::new(worker, envelope, id)
            };
            Watch::new(&handle, index).wait(finish).await
        }
    }

    /// See [`Endpoint::wait_count`](crate::Endpoint::wait_count). Dropping it changes nothing.
    pub fn wait_count(
        &self,
        counter: Counter,
        threshold: u64,
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        let handle = self.clone();
        async move { handle.watch_count(counter, threshold).await }
    }

    async fn watch_count(&self, counter: Counter, threshold: u64) -> Result<()> {
        let index = {
            let mut guard = self.state();
            let worker = guard.worker();
            if worker.is_closed() {
                return Err(closed());
            }
            let requests = worker.requests_mut();
            if let Some(outcome) = requests.counters.outcome(counter, threshold) {
                return outcome;
            }
            requests.check_room()?;
            let index = requests.open(Owner::Caller, Span::EMPTY, None);
            worker.defer(index, Deferred::Wake, counter, threshold);
            index
        };
        Watch::new(self, index).wait(|_, _| ()).await
    }
}
