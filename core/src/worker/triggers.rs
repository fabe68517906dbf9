//! Operations that start when a counter reaches a threshold.

use hashbrown::HashMap;

use super::Worker;
use crate::{
    Counter, Envelope, Error, ErrorKind, Level, OpId, Result,
    request::{RequestIndex, State},
    rma::Access,
    unwind,
};

/// What a triggered operation does once it starts.
pub enum Deferred {
    Send {
        envelope: Envelope,
        level: Level,
    },
    Access(Access),
    Increment {
        counter: Counter,
        amount: u64,
    },
    /// Nothing: it stands for a future that waits for the counter.
    Wake,
}

/// The triggered operations that have not started.
#[derive(Default)]
pub(super) struct Triggers(HashMap<OpId, Deferred>);

impl Triggers {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The messages that they will send.
    pub(super) fn messages(&self) -> impl Iterator<Item = Envelope> {
        self.0.values().filter_map(|action| match action {
            Deferred::Send { envelope, .. } => Some(*envelope),
            Deferred::Access(access) => access.notice(),
            Deferred::Increment { .. } | Deferred::Wake => None,
        })
    }
}

fn never_started(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::NotTriggered, format_args!("the operation never started, because {why}"))
}

impl Worker {
    /// Has a request do `action` once `counter` has reached `threshold`.
    pub(crate) fn defer(
        &mut self,
        index: RequestIndex,
        action: Deferred,
        counter: Counter,
        threshold: u64,
    ) {
        let request = &mut self.cx.requests[index];
        request.state = State::Triggered;
        request.envelope = Envelope::NULL;
        let id = request.id();
        let Triggers(waiting) = &mut self.triggers;
        waiting.insert(id, action);
        let is_waiting = |id| waiting.contains_key(&id);
        self.cx.requests.counters.enqueue((counter, threshold), id, waiting.len(), is_waiting);
    }

    /// Starts or fails every operation whose wait is over, and those that they release in turn. Returns
    /// whether there were any.
    #[inline(always)]
    pub(crate) fn fire_triggers(&mut self) -> bool {
        self.cx.requests.counters.has_ready_triggers()
            && unwind::or_abort(|| self.fire_ripe_triggers())
    }

    #[inline(never)]
    fn fire_ripe_triggers(&mut self) -> bool {
        // One that has been dropped must not start.
        let mut any = self.take_dropped();
        while let Some((id, outcome)) = self.cx.requests.counters.next_ready() {
            let Some(action) = self.triggers.0.remove(&id) else { continue };
            let outcome = outcome.map_err(|cause| {
                // A chain keeps the first cause, so that its errors do not grow with its length.
                if cause.kind() == ErrorKind::NotTriggered || matches!(action, Deferred::Wake) {
                    return cause;
                }
                never_started(format_args!("an operation that it waited for failed: {cause}"))
            });
            if let Err(error) = outcome.and_then(|()| self.start_deferred(id.index(), action)) {
                self.cx.requests.fail(id.index(), error);
            }
            self.dispatch_upcalls();
            any = true;
        }
        any
    }

    fn start_deferred(&mut self, index: RequestIndex, action: Deferred) -> Result<()> {
        self.cx.requests[index].state = State::Starting;
        match action {
            Deferred::Send { envelope, level } => self.start_send(index, envelope, level),
            Deferred::Access(access) => {
                access.check(&self.rma, &self.cx, self.cx.requests[index].span.len())?;
                // It is about to name a peer, by which it must then be filed.
                self.cx.requests.set_envelope(index, Envelope::NULL);
                self.rma.start(&mut self.cx, index, access);
            }
            Deferred::Increment { counter, amount } => self.increment(index, counter, amount),
            Deferred::Wake => self.cx.requests.finish(index),
        }
        Ok(())
    }

    /// Adds to a counter, and ends the request that asked for that.
    pub(crate) fn increment(&mut self, index: RequestIndex, counter: Counter, amount: u64) {
        let requests = &mut self.cx.requests;
        requests[index].envelope = Envelope::NULL;
        requests[index].error = requests.counters.count(counter).err();
        requests.counters.add(counter, amount);
        requests.finish(index);
    }

    /// Fails the triggered sends whose channels have been revoked.
    pub(super) fn fail_revoked_triggers(&mut self) {
        let error_of = |(&id, action): (&OpId, &Deferred)| match action {
            Deferred::Send { envelope, .. } => {
                Some((id, self.coll.check_revoked(envelope.channel, envelope.peer).err()?))
            }
            Deferred::Access(_) | Deferred::Increment { .. } | Deferred::Wake => None,
        };
        let mut revoked = Vec::from_iter(self.triggers.0.iter().filter_map(error_of));
        revoked.sort_unstable_by_key(|(id, _)| id.0);
        for (id, error) in revoked {
            self.fail_triggered(id, error);
        }
    }

    /// Fails an operation if it is still waiting for its trigger.
    pub(super) fn fail_triggered(&mut self, id: OpId, error: Error) {
        if self.triggers.0.remove(&id).is_some() {
            self.cx.requests.fail(id.index(), error);
        }
    }

    pub(crate) fn free_counter(&mut self, counter: Counter) -> Result<()> {
        for id in self.cx.requests.counters.free(counter)? {
            let error = if let Some(Deferred::Wake) = self.triggers.0.get(&id) {
                Error::invalid("the counter has been freed")
            } else {
                never_started("its counter was freed")
            };
            self.fail_triggered(id, error);
        }
        self.fire_triggers();
        Ok(())
    }
}
