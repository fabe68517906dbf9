//! Short paths for the calls that programs make most, when their buffers have no gaps.
//!
//! The general paths pass large values that own things, and a processor stalls on each copy of one that it has just
//! written. These keep to plain numbers. Each returns nothing if it has had no effect, for whatever reason, and the general
//! path then does the call or says what is wrong with it.

mod collectives;
mod messages;

pub use collectives::*;
pub use messages::*;

pub use crate::window::direct::*;

/// The outcome of a call, if it has been done.
pub type Done = Option<crate::error::Result<()>>;
