//! What the targets `frames` and `ring` share: a job of three real endpoints in one thread.

mod job;
mod network;

pub use job::{Act, Job, Options};
pub use network::{HONEST, Network, ROGUE, VICTIM};
