//! What two agents say to each other: a greeting that makes a link, and then packets about it.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// One side's offer of a link, or the other's answer.
#[derive(Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub(crate) process: u32,
    /// The sender's `network_id`.
    pub(crate) network: u64,
    /// The IP address of its libfabric endpoint, if that has one.
    pub(crate) ip: Option<IpAddr>,
    /// Its `fi_getname`, without the zeros that end it.
    pub(crate) name: Vec<u8>,
    pub(crate) cookie: u64,
    /// Where its seal for the link is.
    pub(crate) seal_rkey: u64,
    pub(crate) seal_addr: u64,
    /// Its libfabric protocol.
    pub(crate) protocol: u32,
    pub(crate) max_frame: usize,
    pub(crate) max_transfer: usize,
    pub(crate) has_mrs: bool,
    pub(crate) has_atomics: bool,
}

/// These go over the control connection, and through libfabric, in any order, once that has been lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Packet {
    /// Asks whether the process is running.
    Ping,
    Pong,
    /// The sender has ended the link after this many frames, and its writes have ended.
    Disconnect(u16),
    /// The sender has ended the link after this many frames, and all of its transfers have ended.
    Quiesced(u16),
    /// Asks whether the peer still has the link. It answers `Checked` or `Disconnect`.
    Check,
    Checked,
    /// The sender has lost the control connection, and is running.
    Heartbeat,
}

impl Packet {
    /// The least `kind` of a message's header that stands for a packet.
    pub(crate) const FIRST_KIND: u16 = 16;

    /// Its `kind` in a message's header, whose `sequence` has the count of frames.
    pub(crate) fn kind(self) -> u16 {
        Self::FIRST_KIND
            + match self {
                Self::Ping => 0,
                Self::Pong => 1,
                Self::Disconnect(_) => 2,
                Self::Quiesced(_) => 3,
                Self::Check => 4,
                Self::Checked => 5,
                Self::Heartbeat => 6,
            }
    }

    pub(crate) fn of_kind(kind: u16, frames: u16) -> Option<Self> {
        use Packet::*;
        [Ping, Pong, Disconnect(frames), Quiesced(frames), Check, Checked, Heartbeat]
            .into_iter()
            .find(|packet| packet.kind() == kind)
    }
}
