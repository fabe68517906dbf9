//! Matching, protocols, collectives and progress for `matchwire`, which re-exports what users need.
//!
//! The crate is made of layers. Each owns its state, and borrows only those below it. From the top:
//!
//! - `api` has `Endpoint`, `Scope`, `Handle` and `Window`.
//! - `worker` makes progress, and tells the layers of frames, lost peers, cancels and the close.
//! - `coll` has groups and collectives, which are made of tagged messages.
//! - `tag` has the eager and rendezvous protocols, and `rma` the one-sided operations.
//! - `context` is what those borrow: `conn`, `request`, the settings and the host.
//! - `conn` has the peers and their links. It alone tells shared memory from a network.
//! - `request` has the table of requests, their completions, and counters.
//! - `buffer` has the memory of operations, and the only pack and unpack.
//!
//! The other modules are leaves, which any layer may use.
//!
//! Only what `matchwire` re-exports is covered by its compatibility promise.

mod address;
mod algorithm;
mod api;
mod buffer;
mod coll;
mod conn;
mod context;
mod deadline;
mod drop_queue;
mod error;
mod foreign;
mod fork;
mod message;
mod reduce;
mod request;
mod rma;
mod strided;
mod tag;
mod unwind;
mod worker;

#[doc(hidden)]
pub mod matching;
#[doc(hidden)]
pub mod setup;

pub use address::Address;
pub use api::{
    Claim, Completion, Driver, Endpoint, Handle, Issued, LockGuard, LockMode, Messages, Op,
    PackedMessages, PeerEvents, Prepared, Refused, Run, Scope, Silent, Ticket, Undelivered, Window,
    WindowLock, action,
};
pub use buffer::{
    Atomics, BorrowedSink, Buf, Buffer, Cells, Elements, Fresh, Layout, OwnedBuffer, Owner,
    OwnerMut, Packable, Packed, RawBuf, Segment, SegmentRange, Shaped, ShapedRef, SharedBuf,
    Sharing, Sink, Slices, SlicesMut, Source, Typed, Values, WithSource, copy,
};
pub use coll::{Agreement, Group, MAX_GROUPS, NewAgreement, NewGroup, Part, Reduction, Schedule};
pub use conn::{Protocol, Tally, Traffic};
pub use deadline::Deadline;
pub use error::{Error, ErrorKind, Result};
pub use message::{Channel, Envelope, Level, Match, Peer, Tag};
pub use reduce::{Complex32, Complex64, I32, Number, Reduce, Word};
pub use request::{Count, CountUnit, Counter, MAX_OPERATIONS, OpId};
pub use rma::{Flush, Key, Remote, Rights, Target};
pub use tag::MAX_OPEN_SENDS;
pub use worker::{PeerEvent, Statistics};
