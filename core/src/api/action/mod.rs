//! What an [`Op`](crate::Op) does. These types appear only as its first parameter.

mod collective;
mod increment;
mod messages;
mod one_sided;
mod recovery;

pub use collective::Collective;
pub use increment::Increment;
pub use messages::{Recv, RecvClaimed, RecvMany, Send};
pub(super) use one_sided::Revoked;
pub use one_sided::{Accumulate, Atomic, Get, GetAccumulate, Put, Revoke};
pub use recovery::Recovery;

/// Any of the actions in this module.
pub trait Action: sealed::Start {}

/// An action with one completion, which any of the ways to run an operation can take.
pub trait Single: Action {}

/// An action that can wait for a counter.
pub trait Triggered: Single {}

pub(super) mod sealed {
    use crate::{
        Envelope, Result,
        buffer::{Lend, Span},
        request::{RequestIndex, Role},
        worker::{Deferred, Worker},
    };

    /// The steps by which [`Op::accept`](crate::Op) runs an action: `check`, then `try_immediate`, and if that
    /// fails `start` or `defer`.
    pub trait Start: Sized {
        /// What `check` has found out, so that `start` need not look again.
        type Checked: Copy;

        /// Whether it writes to its buffer.
        const WRITES: bool = true;
        /// Whether it is one-sided.
        const IS_ACCESS: bool = false;
        /// Whether `try_immediate` may fail after some of its work, so that `start` must follow.
        const MAY_STOP_HALFWAY: bool = false;
        /// Whether it takes one message.
        const IS_RECEIVE: bool = false;

        /// Does the whole operation, if that is possible without a request. `may_spin` tells that the
        /// caller would wait for it anyway.
        #[inline(always)]
        fn try_immediate(
            &self,
            _worker: &mut Worker,
            _span: &Span,
            _checked: Self::Checked,
            _may_spin: bool,
        ) -> Option<Envelope> {
            None
        }

        /// Notes that it has been prepared, and so may start at any later time.
        fn prepared(&self, _worker: &mut Worker) {}

        /// What a trace calls it, and which end of a message it is.
        fn label(&self) -> (&'static str, Role);

        /// Refuses what `start` could not take.
        fn check<B: Lend>(&self, worker: &mut Worker, buffer: &B) -> Result<Self::Checked>;

        /// What stands for a `check` that has failed only at a limit, if the operation can wait in a queue beyond that.
        fn past_limit() -> Option<Self::Checked> {
            None
        }

        /// Adds what a collective reads, once that has been lent.
        #[inline(always)]
        fn with_source(checked: Self::Checked, _source: Span) -> Self::Checked {
            checked
        }

        /// Starts or ends the request that has been opened for it.
        fn start(self, worker: &mut Worker, index: RequestIndex, checked: Self::Checked);

        /// Starts or ends the action's request, for a caller that will now wait for it.
        #[inline(always)]
        fn start_awaited(self, worker: &mut Worker, index: RequestIndex, checked: Self::Checked) {
            self.start(worker, index, checked);
        }

        /// What it is to do later. Only a [`Triggered`](super::Triggered) action is asked.
        fn defer(self) -> Deferred {
            unreachable!("the action cannot be triggered")
        }
    }
}
