//! Operations of a whole group.
//!
//! A `call` is checked, and an algorithm is chosen for it (`choice`, `tuning`). That writes a `plan`
//! (`algorithms`), as a user's `schedule` does, and the progress engine carries the plan out (`run`,
//! `steps`).
//! `stages` has what the members must agree on first.

mod algorithms;
pub(crate) mod call;
pub(crate) mod choice;
mod plan;
mod reduction;
pub(crate) mod run;
mod schedule;
mod stages;
mod steps;
pub(crate) mod tuning;

pub use reduction::Reduction;
pub(crate) use reduction::{Combiner, Fusion};
pub use schedule::{Part, Schedule};
pub(crate) use stages::Parley;

/// Folds a word into a hash that is the same on every rank.
#[inline]
pub(crate) fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 29
}
