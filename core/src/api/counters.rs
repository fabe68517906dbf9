//! Counters, and the options by which operations report to them and wait for them.

use super::{
    Endpoint, Op, Refused,
    accept::Caller,
    action::{Action, Increment, Triggered},
};
use crate::{Count, CountUnit, Counter, Deadline, OpId, OwnedBuffer, Result};

impl Op<Increment, ()> {
    /// Adds `amount` to a counter's successes.
    pub fn increment(counter: Counter, amount: u64) -> Self {
        Self::new(Increment(counter, amount), ())
    }
}

impl<A, B> Op<A, B> {
    /// Also reports its end to `counter`. A persistent receive reports each of its messages, and its
    /// own end only if that is a failure.
    #[inline(always)]
    pub fn report_to(mut self, counter: Counter) -> Self {
        self.options.counter = Some(counter);
        self
    }
}

impl<A: Triggered, B> Op<A, B> {
    /// Starts, and only then reads its buffer, once `counter` has `threshold` successes. If the counter
    /// has a failure first, it fails with [`NotTriggered`](crate::ErrorKind::NotTriggered). Until it
    /// starts it can always be cancelled.
    ///
    /// Operations on one counter start in the order of their thresholds, and then of their posting.
    #[doc(alias = "triggered")]
    #[inline(always)]
    pub fn after(mut self, counter: Counter, threshold: u64) -> Self {
        self.options.trigger = Some((counter, threshold));
        self
    }
}

impl Endpoint {
    /// Makes a counter, at zero.
    pub fn alloc_counter(&mut self, unit: CountUnit) -> Counter {
        self.worker.requests_mut().counters.create(unit)
    }

    /// Posts an operation that reports to `counter` alone. It has no completion, and its buffer is
    /// dropped when it ends. The id serves to [cancel](Self::cancel) it.
    #[inline]
    pub fn post_to<A: Action, B: OwnedBuffer>(
        &mut self,
        counter: Counter,
        op: Op<A, B>,
    ) -> Result<OpId, Refused<Op<A, B>>> {
        let op = op.report_to(counter);
        let (accepted, _) = op.accept(self.worker(), Caller::Counter, Deadline::NEVER)?;
        Ok(accepted.id())
    }

    /// Makes progress, and reads a counter.
    pub fn read_counter(&mut self, counter: Counter) -> Result<Count> {
        self.worker().poll();
        self.worker.requests_mut().counters.count(counter).cloned()
    }

    /// Waits until a counter has `threshold` successes. If it has a failure first, returns that error.
    pub fn wait_count(&mut self, counter: Counter, threshold: u64) -> Result<()> {
        self.wait_count_timeout(counter, threshold, Deadline::NEVER)
    }

    /// Like [`wait_count`](Self::wait_count), with a deadline.
    pub fn wait_count_timeout(
        &mut self,
        counter: Counter,
        threshold: u64,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        self.worker().wait_count(counter, threshold, deadline.into())
    }

    /// Sets a counter back to zero, failures included, and returns what it was.
    pub fn reset_counter(&mut self, counter: Counter) -> Result<Count> {
        self.worker().fire_triggers();
        self.worker.requests_mut().counters.count(counter).map(std::mem::take)
    }

    /// Frees a counter. Operations that wait for it fail, and those that report to it go on.
    pub fn free_counter(&mut self, counter: Counter) -> Result<()> {
        self.worker().free_counter(counter)
    }
}
