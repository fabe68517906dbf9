//! Tagged messages and one-sided operations that are fast, safe, and do not hang when a peer dies.
//!
//! ```
//! use matchwire::Match;
//!
//! let (mut ep, world) = matchwire::init()?;
//! let next = world.peer((world.rank() + 1) % world.size());
//! ep.send(next, 7, &[1.0f64, 2.0])?;
//!
//! let mut values = [0.0f64; 2];
//! let envelope = ep.recv(Match::tag(7), &mut values)?;
//! assert_eq!((values, envelope.len()), ([1.0, 2.0], 16));
//! # Ok::<(), matchwire::Error>(())
//! ```
//!
//! Start it with `matchwire run -n 4 PROGRAM`. The manual, in `docs/`, has a guide and the settings.
//!
//! | For | Start at |
//! |---|---|
//! | Opening an endpoint | [`init`], [`Builder`] |
//! | Running operations | [`Endpoint`], [`Op`], [`Scope`], [`Completion`], [`Counter`] |
//! | Messages | [`Match`], [`Envelope`], [`Claim`], [`Level`] |
//! | Memory | [`Buf`], [`Owner`], [`Layout`], [`Cells`], [`buffer`] |
//! | One-sided operations | [`Segment`], [`Key`], [`Remote`], [`Window`] |
//! | Collectives | [`Group`], [`Reduce`], [`Reduction`], [`Schedule`] |
//! | Threads and async | [`Handle`], [`task`] |
//! | Failures | [`Error`], [`ErrorKind`], [`PeerEvent`], [`Op::agree`], [`Op::shrink`] |

#![deny(unsafe_code)]

mod adapters;
mod bootstrap;
mod builder;
mod dialer;
mod exchange;
mod host;
mod launcher;
#[cfg(doctest)]
mod misuse;
mod providers;
mod settings;
mod wire_up;

pub use builder::Builder;
/// Its `Pod` marks the plain data that can be sent.
pub use bytemuck;
#[cfg(fuzzing)]
#[doc(hidden)]
pub use launcher::fuzzing;
pub use launcher::{abort, is_launched};
pub use matchwire_core::{
    Address, Agreement, Atomics, Buf, Cells, Channel, Claim, Completion, Complex32, Complex64,
    Count, CountUnit, Counter, Deadline, Endpoint, Envelope, Error, ErrorKind, Flush, Fresh, Group,
    Handle, I32, Issued, Key, Layout, Level, LockGuard, LockMode, Match, Number, Op, OpId, Owner,
    OwnerMut, Part, Peer, PeerEvent, Prepared, RawBuf, Reduce, Reduction, Refused, Remote, Result,
    Rights, Schedule, Scope, Segment, SegmentRange, SharedBuf, Sharing, Silent, Slices, SlicesMut,
    Tag, Target, Ticket, Undelivered, Window, Word, action,
};

pub use matchwire_transport::Identity;

/// The traits that say which memory an operation can use, and the wrappers that options put on it.
pub mod buffer {
    pub use matchwire_core::{
        BorrowedSink, Buffer, Elements, NewAgreement, NewGroup, OwnedBuffer, Packable, Packed,
        Shaped, ShapedRef, Sink, Source, Typed, Values, WithSource, copy,
    };
}

/// What an endpoint tells about itself.
pub mod insight {
    pub use matchwire_core::{Protocol, Statistics, Tally, Traffic};
    pub use matchwire_transport::ProviderInfo;
}

/// The futures, streams and driver of a [`Handle`].
pub mod task {
    pub use matchwire_core::{Driver, Messages, PackedMessages, PeerEvents, Run, WindowLock};
}

/// ```
/// #[global_allocator]
/// static ALLOCATOR: matchwire::Allocator = matchwire::Allocator;
/// ```
pub use matchwire_transport::Allocator;

/// For the `matchwire` command and the tests, and outside the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use matchwire_core::{MAX_GROUPS, MAX_OPEN_SENDS, MAX_OPERATIONS};

    pub use crate::bootstrap::{Meeting, Mesh, MeshEvent};
    pub use crate::dialer::resolve;
    pub use crate::launcher::{JOB_KEY, OWNER_VARIABLE, SOCKET_VARIABLE};
    pub use crate::settings::{Choice, Origin, SETTINGS, Setting, algorithms, parse_size};
    pub use crate::wire_up::Plan;
}

/// Joins the job that a launcher started this process in, or else forms a job of one rank. Settings
/// come from the environment; [`Builder`] can override them.
pub fn init() -> Result<(Endpoint, Group)> {
    Builder::new().init()
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/long-messages.md")]
#[doc = include_str!("../docs/one-sided.md")]
#[doc = include_str!("../docs/collectives.md")]
#[doc = include_str!("../docs/recovery.md")]
#[doc = include_str!("../docs/services.md")]
struct Manual;
