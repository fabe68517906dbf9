//! How the worker comes to accept an operation, whichever way it is run.
//!
//! This is the fast path of every call. All of it is inlined, so that the tests of `Caller` and of the
//! options are decided at compile time.

use std::mem::ManuallyDrop;

use super::{Op, Refused, action::Action, op::Options};
use crate::{
    Buffer, Deadline, Envelope, Error, ErrorKind, OpId, Result,
    buffer::{Held, Lent},
    request::{Owner, Patience, ReceiveMode},
    unwind::AbortOnUnwind,
    worker::Worker,
};

/// The way in which an operation is run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Blocking,
    Scope,
    Prepared,
    /// It is posted, and ends in the completion queue.
    Queue,
    /// It ends in the completion queue unless it is done at once. Its caller may be about to wait for it.
    Issuer {
        will_wait: bool,
    },
    /// It is posted, and ends unannounced.
    Silent,
    /// It is posted, and reports only to a counter.
    Counter,
    /// A future of a handle.
    Task,
    /// A handle's stream of messages.
    Stream(ReceiveMode),
}

impl Caller {
    /// Whether the operation can be dropped in flight and its segment used again at once, so that no peer or NIC
    /// may access that. A prepared operation that only reads is left out: it is dropped away from its endpoint,
    /// which could not copy the source in time.
    #[inline(always)]
    fn can_be_dropped_in_flight(self, writes: bool) -> bool {
        self == Self::Task || self == Self::Prepared && writes
    }

    /// Whether it would wait for the operation anyway, and so may spin for it.
    #[inline(always)]
    fn will_wait(self) -> bool {
        matches!(self, Self::Blocking | Self::Issuer { will_wait: true })
    }

    #[inline(always)]
    fn owner(self, token: u64) -> Owner {
        match self {
            Self::Blocking
            | Self::Scope
            | Self::Prepared
            | Self::Silent
            | Self::Task
            | Self::Stream(_) => Owner::Caller,
            Self::Queue | Self::Issuer { .. } => Owner::Queue { token },
            Self::Counter => Owner::Abandoned,
        }
    }

    /// The mode of a receive into a `B`. It is returnable if the program can drop it with its data unseen.
    #[inline(always)]
    fn receive_mode<B: Buffer>(self, held: &Option<Held>) -> ReceiveMode {
        match self {
            Self::Stream(mode) => mode,
            Self::Task | Self::Prepared => ReceiveMode::Returnable,
            Self::Scope if B::IS_FRESH || !Held::is_reachable(held) => ReceiveMode::Returnable,
            Self::Scope
            | Self::Blocking
            | Self::Queue
            | Self::Issuer { .. }
            | Self::Silent
            | Self::Counter => ReceiveMode::Ordinary,
        }
    }
}

/// What became of an operation that was accepted.
pub(crate) enum Accepted {
    /// It is over, and took no request. Only a blocking call, a scope, a task or an issuer is told so.
    Done(Envelope),
    Started(OpId),
}

impl Accepted {
    pub(crate) fn id(self) -> OpId {
        match self {
            Self::Done(_) => OpId::NONE,
            Self::Started(id) => id,
        }
    }
}

impl<A: Action, B: Buffer> Op<A, B> {
    /// Refuses an operation that could never start.
    #[inline(always)]
    pub(super) fn check(&self, worker: &mut Worker) -> Result<A::Checked> {
        self.buffer.check(A::WRITES)?;
        if let Some(counter) = self.options.counter {
            worker.requests_mut().counters.count(counter)?;
        }
        if let Some((counter, _)) = self.options.trigger {
            worker.requests_mut().counters.count(counter)?;
        }
        if self.options.is_queued {
            let queue = |error: Error| {
                A::past_limit().filter(|_| error.kind() == ErrorKind::Limit).ok_or(error)
            };
            return self.action.check(worker, &self.buffer).or_else(queue);
        }
        self.action.check(worker, &self.buffer)
    }

    /// Holds a caller back while too many one-sided operations are pending. One that waits for each
    /// of its own needs no holding back.
    #[inline(always)]
    fn await_room(&self, worker: &mut Worker, caller: Caller) -> Result<()> {
        if A::IS_ACCESS
            && !matches!(caller, Caller::Blocking | Caller::Task)
            && self.options.trigger.is_none()
            && !self.options.is_queued
            && worker.is_full_of_accesses()
        {
            if caller == Caller::Scope {
                worker.wait_until(Deadline::NEVER, |worker| !worker.is_full_of_accesses());
            } else {
                worker.progress();
            }
            if worker.is_full_of_accesses() {
                return Err(worker.accesses_full_error());
            }
        }
        worker.requests().check_room()
    }

    #[inline(always)]
    fn await_room_and_check(&self, worker: &mut Worker, caller: Caller) -> Result<A::Checked> {
        self.await_room(worker, caller)?;
        self.check(worker)
    }

    /// Does the operation if that takes no request, and otherwise nothing.
    #[inline(always)]
    pub(super) fn do_at_once(self, worker: &mut Worker) -> Option<Envelope> {
        let op = ManuallyDrop::new(self);
        let needs_request = A::MAY_STOP_HALFWAY
            || op.options.counter.is_some()
            || op.options.trigger.is_some()
            || worker.requests().is_tracing();
        let checked = if needs_request { None } else { op.action.check(worker, &op.buffer).ok() };
        let checked = checked.filter(|_| op.buffer.check(A::WRITES).is_ok());
        let Self { action, buffer, .. } = ManuallyDrop::into_inner(op);
        let checked = checked?;
        let action = ManuallyDrop::new(action);
        let lent = buffer.lend();
        let guard = AbortOnUnwind;
        let done = action.try_immediate(worker, &lent.span, checked, true);
        guard.disarm();
        drop(ManuallyDrop::into_inner(action));
        done
    }

    /// Starts the operation. Unless it is done, the caller must keep its buffer's borrow in force
    /// until it has ended.
    #[inline(always)]
    pub(crate) fn accept(
        self,
        worker: &mut Worker,
        caller: Caller,
        deadline: Deadline,
    ) -> Result<(Accepted, B::Loan), Refused<Self>> {
        self.accept_returning_buffer(worker, caller, deadline, None)
    }

    /// Starts the operation as [`accept`](Self::accept) does. If there is a `buffer_out`, an owned buffer that is done
    /// with at once goes there, and not through a request.
    #[inline(always)]
    pub(crate) fn accept_returning_buffer(
        self,
        worker: &mut Worker,
        caller: Caller,
        deadline: Deadline,
        buffer_out: Option<&mut Option<Held>>,
    ) -> Result<(Accepted, B::Loan), Refused<Self>> {
        // A value that unwinding would have to drop must have an address. `ManuallyDrop` spares the
        // operation and its parts that, so they stay in registers.
        let op = ManuallyDrop::new(self);
        let checked = match op.await_room_and_check(worker, caller) {
            Ok(checked) => checked,
            Err(error) => return Err(Refused { op: ManuallyDrop::into_inner(op), error }),
        };
        let Self { action, buffer, options } = ManuallyDrop::into_inner(op);
        let action = ManuallyDrop::new(action);
        let Options { token, counter, trigger, .. } = options;
        let Lent { mut span, mut held, loan } = buffer.lend();
        if !matches!(
            caller,
            Caller::Blocking | Caller::Scope | Caller::Issuer { .. } | Caller::Silent
        ) {
            B::park(&loan, &mut held);
        }
        let checked =
            B::lent_source(&loan, &held).map_or(checked, |source| A::with_source(checked, source));
        let held = ManuallyDrop::new(held);
        // From here until the caller has its own guard, unwinding would leave the buffer posted.
        let guard = AbortOnUnwind;
        let has_deadline = deadline != Deadline::NEVER;
        // At a deadline or such a drop, the buffer must be returnable without the peer, so it is not exposed.
        if has_deadline || caller.can_be_dropped_in_flight(A::WRITES) && Held::is_segment(&held) {
            span = span.unexposed();
        }

        let done = if trigger.is_some() {
            None
        } else if worker.requests().is_tracing() {
            // Only an operation that has a request is traced.
            std::hint::cold_path();
            None
        } else {
            action.try_immediate(worker, &span, checked, caller.will_wait())
        };
        if let Some(envelope) = done
            && counter.is_none()
            && matches!(
                caller,
                Caller::Blocking | Caller::Scope | Caller::Task | Caller::Issuer { .. }
            )
            && (buffer_out.is_some() || held.is_none())
        {
            drop(ManuallyDrop::into_inner(action));
            if let Some(keeper) = buffer_out {
                *keeper = ManuallyDrop::into_inner(held);
            }
            guard.disarm();
            return Ok((Accepted::Done(envelope), loan));
        }

        let mode =
            if A::IS_RECEIVE { caller.receive_mode::<B>(&held) } else { ReceiveMode::Ordinary };
        let requests = worker.requests_mut();
        let mut held = ManuallyDrop::into_inner(held);
        if matches!(caller, Caller::Issuer { .. }) {
            B::park(&loan, &mut held);
        }
        let index = if caller == Caller::Scope {
            requests.open_in_scope(span, held)
        } else {
            requests.open(caller.owner(token), span, held)
        };
        if requests.is_tracing() {
            let (name, role) = action.label();
            requests.trace(index, name, role);
        }
        let request = &mut requests[index];
        let id = request.id();
        if has_deadline {
            request.set_patience(Patience::Deadline);
        } else if caller == Caller::Blocking {
            request.set_patience(Patience::Endless);
        }
        if mode != ReceiveMode::Ordinary {
            request.set_mode(mode);
        }
        if counter.is_some() {
            request.set_counter(counter);
        }

        let action = ManuallyDrop::into_inner(action);
        if let Some(envelope) = done {
            request.envelope = envelope;
            requests.finish(index);
        } else if let Some((counter, threshold)) = trigger {
            worker.defer(index, action.defer(), counter, threshold);
        } else if caller.will_wait() {
            action.start_awaited(worker, index, checked);
        } else {
            action.start(worker, index, checked);
        }
        if counter.is_some() || trigger.is_some() {
            worker.fire_triggers();
        }
        guard.disarm();
        Ok((Accepted::Started(id), loan))
    }
}
