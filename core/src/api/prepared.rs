//! Operations that are described once and started again and again.

use std::{fmt, sync::Arc};

use super::{Endpoint, Op, Refused, accept::Caller, action::Single, op::Options};
use crate::{
    Buffer, Deadline, Envelope, Error, Layout, OpId, OwnedBuffer, Result, SegmentRange,
    buffer::{Held, Kept, KeptPin, Lent, Owned, Snapshot},
    drop_queue::DropQueue,
    request::RequestIndex,
    worker::{DroppedRequest, Worker},
};

/// An operation with its buffer, from [`Endpoint::prepare`]. Dropping it cancels a run that is
/// under way. A message that the run had matched goes to the next receive, and a segment that it was
/// writing to is written no more.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// # let peer = ep.me();
/// let mut recv = ep.prepare(Op::recv(Match::tag(1), vec![0u64]))?;
/// for step in 0..3u64 {
///     ep.start(&mut recv)?;
///     ep.send(peer, 1, &[step])?;
///     ep.finish(&mut recv)?;
///     assert_eq!(recv.buffer(), Some(&vec![step]));
/// }
/// # Ok::<(), matchwire::Error>(())
/// ```
#[doc(alias = "persistent request")]
#[must_use = "it does nothing until it is started"]
pub struct Prepared<A, B> {
    action: A,
    options: Options,
    layout: Option<Layout>,
    /// The check of the type that the buffer was prepared with, since the program may replace it.
    check_elements: fn(usize) -> Result<()>,
    /// Where a network may keep a long buffer registered. It is dropped before the buffer.
    pin: Option<Arc<KeptPin>>,
    /// Absent during a run.
    buffer: Option<B>,
    run: Option<OpId>,
    /// The part of a segment that the run receives into, which the program can write once this is dropped.
    sink: Option<SegmentRange>,
    drops: Arc<DropQueue<DroppedRequest>>,
}

impl<A, B> Prepared<A, B> {
    /// The buffer, except between [`Endpoint::start`] and [`Endpoint::finish`].
    pub fn buffer(&self) -> Option<&B> {
        self.buffer.as_ref()
    }

    /// The buffer, to change or replace, unless a run is under way. The next run registers a long `Vec` again, which
    /// [`contents_mut`](Self::contents_mut) avoids.
    pub fn buffer_mut(&mut self) -> Option<&mut B> {
        self.pin = None;
        self.buffer.as_mut()
    }

    /// Gives the buffer back, unless a run is under way.
    pub fn into_buffer(mut self) -> Result<B, Self> {
        self.buffer.take().ok_or(self)
    }

    /// The request of the run that is under way on an endpoint.
    pub(super) fn running(&self, worker: &Worker) -> Result<RequestIndex> {
        self.check_owner(worker)?;
        Ok(self
            .run
            .ok_or_else(|| Error::invalid("the prepared operation has not been started"))?
            .index())
    }

    fn check_owner(&self, worker: &Worker) -> Result<()> {
        worker.dropped_requests().check_owner(&self.drops, "prepared the operation")
    }
}

impl<A, T> Prepared<A, Vec<T>> {
    /// The elements of the vector, except during a run. It stays registered, since they cannot move.
    pub fn contents_mut(&mut self) -> Option<&mut [T]> {
        self.buffer.as_deref_mut()
    }
}

impl<A, B> Drop for Prepared<A, B> {
    fn drop(&mut self) {
        let Some(id) = self.run else { return };
        self.drops.push(DroppedRequest { id, snapshot: self.sink.take().map(Snapshot::of) });
    }
}

impl<A: fmt::Debug, B> fmt::Debug for Prepared<A, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Prepared");
        fields.field("action", &self.action).field("running", &self.run.is_some()).finish()
    }
}

/// Starts one run, or gives its buffer back.
fn begin<A: Single, B: OwnedBuffer>(worker: &mut Worker, op: Op<A, B>) -> Result<OpId, (Error, B)> {
    match op.accept(worker, Caller::Prepared, Deadline::NEVER) {
        Ok((accepted, _)) => Ok(accepted.id()),
        Err(Refused { op, error }) => Err((error, op.buffer)),
    }
}

impl Endpoint {
    /// Checks an operation, and keeps it for [`start`](Self::start).
    #[allow(clippy::type_complexity)]
    pub fn prepare<A: Single + Clone, B: OwnedBuffer>(
        &mut self,
        op: Op<A, B>,
    ) -> Result<Prepared<A, B::Returned>, Refused<Op<A, B>>> {
        let worker = self.worker();
        let checked = if B::IS_FRESH {
            Err(Error::invalid("a prepared operation needs a buffer of its own"))
        } else {
            op.check(worker).map(drop)
        };
        if let Err(error) = checked {
            return Err(Refused { op, error });
        }
        op.action.prepared(worker);
        let Lent { mut held, loan, .. } = op.buffer.lend();
        let layout = held.as_mut().and_then(|held| held.layout.take());
        // SAFETY: these are the buffer's parts, and no operation has used them.
        let buffer = Some(unsafe { B::reclaim(loan, held) });
        Ok(Prepared {
            action: op.action,
            options: op.options,
            layout,
            check_elements: B::CHECK_ELEMENTS,
            pin: None,
            buffer,
            run: None,
            sink: None,
            drops: worker.dropped_requests().clone(),
        })
    }

    /// Starts a run of a prepared operation, whose last run has been [finished](Self::finish).
    pub fn start<A: Single + Clone, B: OwnedBuffer>(
        &mut self,
        prepared: &mut Prepared<A, B>,
    ) -> Result<()> {
        let worker = self.worker();
        let action = prepared.action.clone();
        let options = prepared.options;
        prepared.check_owner(worker)?;
        let running = || Error::invalid("the prepared operation is already running");
        if let Some(buffer) = &prepared.buffer {
            (prepared.check_elements)(buffer.byte_len())?;
        }
        let buffer = prepared.buffer.take().ok_or_else(running)?;
        let begun = match &prepared.layout {
            Some(layout) => begin(worker, Op { action, buffer: layout.over(buffer), options })
                .map_err(|(error, shaped)| (error, shaped.into_inner())),
            None => {
                let pin = worker
                    .may_pin(buffer.byte_len())
                    .then(|| prepared.pin.get_or_insert_default().clone());
                begin(worker, Op { action, buffer: Kept { pin, buffer }, options })
                    .map_err(|(error, kept)| (error, kept.buffer))
            }
        };
        match begun {
            Ok(run) => {
                prepared.run = Some(run);
                if A::IS_RECEIVE
                    && let Some(Held { buffer: Owned::Range(sink), .. }) =
                        worker.requests()[run.index()].held()
                {
                    prepared.sink = Some(sink.clone());
                }
            }
            Err((error, buffer)) => {
                prepared.buffer = Some(buffer);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Waits for a run to end, and puts the buffer back in `prepared`.
    pub fn finish<A, B>(&mut self, prepared: &mut Prepared<A, B>) -> Result<Envelope>
    where
        B: OwnedBuffer + Buffer<Returned = B>,
    {
        self.finish_timeout(prepared, Deadline::NEVER)
    }

    /// Like [`finish`](Self::finish), with a deadline that leaves the run under way.
    pub fn finish_timeout<A, B>(
        &mut self,
        prepared: &mut Prepared<A, B>,
        deadline: impl Into<Deadline>,
    ) -> Result<Envelope>
    where
        B: OwnedBuffer + Buffer<Returned = B>,
    {
        let worker = self.worker();
        let index = prepared.running(worker)?;
        if !worker.wait_for(index, deadline.into()) {
            return Err(Error::TIMED_OUT);
        }
        let (result, held) = worker.requests_mut().collect(index);
        prepared.run = None;
        prepared.sink = None;
        // SAFETY: these are the buffer's parts, and its operation has ended.
        prepared.buffer = Some(unsafe { B::reclaim_parked(held) });
        result
    }

    /// Asks for a run to be cancelled, as [`cancel`](Self::cancel) does. [`finish`](Self::finish)
    /// tells whether it was.
    pub fn cancel_prepared<A, B>(&mut self, prepared: &Prepared<A, B>) {
        let worker = self.worker();
        if prepared.check_owner(worker).is_ok()
            && let Some(id) = prepared.run
        {
            worker.cancel(id.index());
            worker.progress();
        }
    }
}
