//! Registered memory: a heap hands out blocks of arenas, which are cut from extents that peers can map.

mod allocator;
mod drop_hooks;
mod extent;
mod extents;
mod forking;
mod free_list;
mod heap;
mod registrations;
mod run;
mod shared_file;
mod slabs;

pub use allocator::Allocator;
pub use extent::Extent;
pub use heap::{Block, Heap};
pub use registrations::Registrations;
pub use run::Arena;
pub use shared_file::{Mapping, SharedFile};
