//! The requests of an endpoint: one record for each operation from its acceptance until it is collected.
//!
//! This layer knows what states a request can be in, and who is told when it ends. The layers above move
//! it from one state to the next.

#![forbid(unsafe_code)]

mod by_peer;
mod completion_queue;
mod counters;
mod id;
mod invariants;
mod owner;
mod record;
mod scope;
mod state;
mod table;
mod trace;

pub(crate) use counters::Counters;
pub use counters::{Count, CountUnit, Counter};
pub use id::OpId;
pub(crate) use id::{ClaimId, RequestIndex};
pub(crate) use owner::{Owner, ReceiveMode, Step, StepId};
pub(crate) use record::{Lending, Outcome, Patience, Request};
pub(crate) use state::{
    AccessId, CollectiveId, Matched, MultiRecv, ProbeKind, Receive, Rendezvous, Send, SendPhase,
    Sequel, State, Transfer, Writing,
};
pub use table::MAX_OPERATIONS;
pub(crate) use table::RequestTable;
pub(crate) use trace::{Role, Trace};
