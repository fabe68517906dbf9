//! What the agents of two endpoints on a node say to each other.

use serde::{Deserialize, Serialize};

/// An offer or its answer. Both come with the sender's control segment and eventfd, and the offer also with the
/// channel's memory.
#[derive(Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) ready_bit: u32,
    pub(crate) has_barrier: bool,
}

/// Sent once the link is open.
#[derive(Serialize, Deserialize)]
pub(crate) enum Packet {
    /// Asks for the extent with this id.
    Fetch(u64),
    /// Comes with the extent's file, if there is such an extent.
    Extent(u64),
    /// Comes with the file of an extent that was not asked for.
    Gift(u64),
    /// An extent that was sent has been dropped, and is to be unmapped.
    Retired(u64),
}
