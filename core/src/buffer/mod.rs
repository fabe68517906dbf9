//! The memory that operations read and write: who owns it, how it is laid out, and the copies to and from it.
//!
//! A buffer of the program's is lent as a [`Span`], which the layers above use through safe methods, and a
//! [`Held`], which keeps the memory alive.

mod boxed;
mod buf;
mod callbacks;
mod containers;
mod copy;
mod elements;
mod fresh;
mod held;
mod kept;
mod layout;
mod lend;
mod owner;
mod pack;
mod raw;
mod segment;
mod snapshot;
mod span;
mod staging;
mod unexpected;
mod views;
mod workspace;

pub(crate) use boxed::Boxed;
pub use buf::{Buf, SharedBuf};
pub use callbacks::{Packable, Packed};
pub use copy::copy;
pub use elements::{Elements, Typed, Values, WithSource};
pub use fresh::Fresh;
pub(crate) use fresh::FreshSink;
pub(crate) use held::{Held, Owned, Place};
pub(crate) use kept::{Kept, KeptPin, PinKey};
pub(crate) use layout::ByteLayout;
pub use layout::Layout;
pub use lend::{BorrowedSink, Buffer, OwnedBuffer, Sink, Source};
pub(crate) use lend::{Lend, Lent, Portable};
pub use owner::{Owner, OwnerMut};
pub(crate) use owner::{hand_over, readable, writable};
pub(crate) use pack::Cursor;
pub use raw::RawBuf;
pub use segment::{Atomics, Segment, SegmentRange, Sharing};
pub(crate) use segment::{Backing, Store, misaligned, out_of_range};
pub(crate) use snapshot::Snapshot;
pub(crate) use span::{Shape, Span};
pub(crate) use staging::Presentation;
pub(crate) use unexpected::{UnexpectedBytes, UnexpectedPool};
pub use views::{Cells, Shaped, ShapedRef, Slices, SlicesMut};
pub(crate) use workspace::{Area, Extent, Workspace};
