//! Bytes that a peer or a device may change at any moment: views of them, and copies between them.

mod bytes;
mod prefetch;
mod stores;
mod views;

pub use bytes::{Bytes, copy, copy_past_cache, copy_short, copy_word, read_shared, write_shared};
pub use prefetch::{prefetch, prefetch_for_writing};
pub use stores::Stores;
pub use views::{Payload, Room};
