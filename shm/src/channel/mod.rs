//! Frames through shared memory, and the lock-free code that they need.
//!
//! The control side supplies the memory, and the core drives each [`ShmChannel`] inline, because a call
//! through a trait object would cost about as much as a small message does.

mod end;
mod epochs;
mod hazard;
mod local;
mod memory;
#[cfg(all(test, loom))]
mod models;
mod ready_set;
pub mod ring;
mod sleep;
mod staging;
mod sync;

pub use end::{Burst, Reservation, ShmChannel, Wiring};
pub use epochs::{ConnectionEpochs, Fate};
pub use hazard::{HazardWatch, KeyHazard, KeyRefusal, RevocationScan};
pub use local::ShmLocal;
pub use memory::{ChannelMemory, ControlSegment, PeerMappings, Side};
pub use ready_set::{EVENTS_BIT, ReadySet, links_of, ready_bit};
pub use ring::RingFrame;
pub use sleep::{Poller, arm_idle_channels, prepare_to_sleep};
pub use staging::StagingPool;
