//! Tag matching: the queue of posted receives, and the queue of unexpected messages.
//!
//! Each is a plain list while the match is near its front, and is indexed only once a search has to
//! go deeper: a few masks get a hash table each, and a trie serves the others. Where that turns out slower than a
//! lookup for each mask, they get tables too.

#![forbid(unsafe_code)]

mod chains;
mod heaps;
mod pattern;
mod posted;
mod queue;
#[cfg(test)]
mod tests;
mod trie;
mod unexpected;

pub use pattern::{MatchBits, Pattern};
pub use posted::{Entry, Posted};
pub use unexpected::Unexpected;

/// A search looks at this many of the oldest items before it resorts to an index.
const SHORT: usize = 8;

/// No item: the end of a list, or an absent child.
const NONE: u32 = u32::MAX;
