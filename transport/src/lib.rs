//! The interface between `matchwire`'s core and its providers, and the parts that providers share.
//!
//! A [`Connector`] makes links, whose [`Provider`] reports [`Event`]s. A [`Network`] also carries frames, and
//! may have an [`Rdma`] part. Bytes cross the interface as a [`Payload`] or a [`Room`], and registered
//! memory comes from a [`Heap`] of [`Arena`]s. [`wireup`] is how links are really made.
//!
//! None of this is covered by `matchwire`'s compatibility promise.

mod arena;
mod board;
mod budget;
mod connector;
mod error;
mod fence;
mod id;
mod identity;
mod info;
mod log;
mod memory;
mod pin;
mod provider;
mod rdma;
mod sleep;
mod stream;
mod sync;
mod system;
pub mod wireup;

pub use arena::{Allocator, Arena, Block, Extent, Heap, Mapping, Registrations, SharedFile};
pub use board::Board;
pub use budget::{Budget, InitialCredit};
pub use connector::{Connector, ConnectorEvent};
pub use error::{Error, ErrorKind, Result, unavailable};
pub use fence::{Fence, Unfenced};
pub use id::{EndpointId, LinkId, LocalRanks};
pub use identity::{Access, Eviction, Identity, MAX_CREDENTIAL, Policy};
pub use info::ProviderInfo;
pub use log::contain;
pub use memory::{
    Bytes, Payload, Room, Stores, copy, copy_past_cache, copy_short, copy_word, prefetch,
    prefetch_for_writing, read_shared, write_shared,
};
pub use pin::{Pin, PinCosts, PinRight, PinUse, Pinned};
pub use provider::{Capabilities, Connection, Event, MIN_FRAME, Network, Provider, send_in_room};
pub use rdma::{
    LocalAtomics, LocalBuffer, MemoryRegions, MrAccess, Rdma, RdmaOp, RemoteAddr, WrId,
};
pub use sleep::{LONGEST_NAP, NAP, Sleep, nap_after};
pub use stream::{Bulk, Replies, Responder, Responders};
pub use system::{
    ParentOnly, is_on_this_numa_node, line_rate, raise_descriptor_limit, random,
    registration_failed, set_variable_if_alone, with_descriptor, with_file_size,
};
