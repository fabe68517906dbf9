//! Who collects a request once it has ended.

use super::{CollectiveId, OpId};
use crate::reduce::Fusion;

#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Owner {
    /// A blocking call, a scope, a prepared operation or a future that is awake. It looks for itself.
    Caller,
    /// The completion queue. The token is the program's.
    Queue { token: u64 },
    /// The completion queue, as the message that starts at `offset` in the buffer of a persistent receive.
    PackedMessage { token: u64, receive: OpId, offset: usize },
    /// A collective.
    Step(Step),
    /// A future that sleeps under this key.
    Task { waker_slot: usize },
    /// The stream with this key, which keeps the receive in line with the others from its source.
    Stream { key: usize },
    /// The unexpected queue, where the receive stands for a message that it has given back.
    Unexpected,
    /// Nobody but perhaps a counter, so the request is freed as it ends.
    Abandoned,
}

impl Owner {
    /// Whether the request's end goes through the completion queue.
    #[inline(always)]
    pub(crate) fn is_queue_bound(&self) -> bool {
        matches!(self, Self::Queue { .. } | Self::PackedMessage { .. })
    }
}

/// One send or receive in the plan of a collective.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct StepId {
    pub(crate) run: CollectiveId,
    /// Its position in the plan.
    pub(crate) position: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub(crate) id: StepId,
    /// For a receive, a reduction that may be applied to the sender's mapped memory, in place of the copy
    /// into the sink. Whoever applies it takes it.
    pub(crate) fusion: Option<Fusion>,
}

/// What a receive must allow for, beyond filling its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReceiveMode {
    Ordinary,
    /// It may be dropped before the program has seen its message, which then goes to the next receive.
    Returnable,
    /// Returnable, and for a stream, which decides when the data of a rendezvous is fetched.
    ParksRendezvous,
    /// Like `ParksRendezvous`, for a stream that holds so much that eager messages too must stay on the budget.
    ParksAll,
}

impl ReceiveMode {
    pub(crate) fn belongs_to_stream(self) -> bool {
        matches!(self, Self::ParksRendezvous | Self::ParksAll)
    }
}
