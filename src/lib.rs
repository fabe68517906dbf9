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
//! Start it with `matchwire run -n 4 PROGRAM`. [`Endpoint`] lists the ways to run an [`Op`], and
//! [`SETTINGS`] what can be tuned.

#![deny(unsafe_code)]

mod builder;
mod door;
mod host;
mod launcher;
#[cfg(doctest)]
mod misuse;
mod providers;
mod settings;

pub use builder::Builder;
#[cfg(fuzzing)]
#[doc(hidden)]
pub use launcher::fuzzing;
pub use launcher::{abort, is_launched};
pub use matchwire_core::{
    Address, Atomics, Buf, Buffer, Cells, Channel, Claim, Completion, Complex32, Complex64, Count,
    Counter, Deadline, Driver, Elements, Endpoint, Envelope, Error, ErrorKind, Flush, Fresh,
    Gather, Group, Handle, Key, Layout, Level, Lock, LockGuard, MAX_GROUPS, MAX_OPEN_SENDS,
    MAX_OPERATIONS, Match, Messages, NewGroup, Number, Op, OpId, OwnedBuffer, Part, Peer,
    PeerEvent, PeerEvents, Prepared, Protocol, ProviderInfo, Reduce, Reduction, Refused, Remote,
    Result, Rights, Run, Scatter, Schedule, Scope, Segment, SegmentRange, Shaped, SharedBuf,
    Sharing, Sink, Source, Statistics, Tag, Tally, Target, Ticket, Traffic, Undelivered, Unit,
    Window, WithSource, Word, action,
};
pub use settings::{Choice, Origin, SETTINGS, Setting, algorithms, parse_size};

/// Joins the job that a launcher started this process in, or else forms a job of one rank. Settings
/// come from the environment; [`Builder`] can override them.
pub fn init() -> Result<(Endpoint, Group)> {
    Builder::new().init()
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/one-sided.md")]
#[doc = include_str!("../docs/collectives.md")]
#[doc = include_str!("../docs/services.md")]
struct Manual;
