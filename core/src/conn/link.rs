//! What is kept for each peer that is in use.

use std::collections::VecDeque;

use matchwire_shm::ShmChannel;
use matchwire_transport::{Capabilities, LinkId};

use super::{
    Control, Flags, Header, History, Kind, NetworkId, RxCredits, Shutdown, Traffic, TxCredits,
    backlog::Congestion, loans::Loan, ping::Pings,
};

#[derive(Default)]
pub(crate) struct Link {
    /// A message shorter than this may go out at once. It is zero while something must go first.
    immediate_below: usize,
    pub(crate) tx_credits: TxCredits,
    pub(crate) rx_credits: RxCredits,
    pub(super) path: Path,
    pub(crate) traffic: Traffic,
    /// The control frames that wait for room.
    pub(super) control: VecDeque<Control>,
    /// Whether the layer above has sends queued, which a new message must not overtake.
    has_queued_sends: bool,
    /// One more than the longest eager message.
    pub(super) eager_below: usize,
    /// For each errand.
    pub(super) pings: [Pings; 2],
    /// What may still come, once the peer has begun to close.
    pub(super) shutdown: Option<Shutdown>,
    pub(super) congestion: Congestion,
    pub(super) loans: Vec<Loan>,
    pub(crate) history: History,
}

/// What carries a link's frames, in order. A provider may have further rails for its WRs.
#[derive(Default)]
#[repr(u8)]
pub(super) enum Path {
    /// The connection is being made.
    #[default]
    Pending,
    Network(NetworkPath),
    Shm(ShmPath),
}

#[derive(Clone, Copy)]
pub(super) struct NetworkPath {
    pub(super) network: NetworkId,
    pub(super) id: LinkId,
    pub(super) capabilities: Capabilities,
}

pub(super) struct ShmPath {
    pub(super) channel: ShmChannel,
    pub(super) id: LinkId,
    /// Whether it is among the channels that are polled on every pass.
    pub(super) is_polled: bool,
}

impl Link {
    pub(crate) fn is_connected(&self) -> bool {
        !matches!(self.path, Path::Pending)
    }

    /// Whether an eager message of `len` bytes may go out now, as far as order and the eager limit go.
    #[inline(always)]
    pub(crate) fn can_send_now(&self, len: usize) -> bool {
        len < self.immediate_below
    }

    /// Notes whether sends are queued for the peer. While any is, the link is clear for no message.
    pub(crate) fn set_has_queued_sends(&mut self, has_queued_sends: bool) {
        self.has_queued_sends = has_queued_sends;
        self.update_immediate_limit();
    }

    pub(super) fn update_immediate_limit(&mut self) {
        let is_clear = !self.has_queued_sends && self.control.is_empty() && !self.is_shut_down();
        self.immediate_below = if is_clear { self.eager_below } else { 0 };
    }

    /// How many control frames wait for room.
    pub(crate) fn queued_control_frames(&self) -> usize {
        self.control.len()
    }

    /// Whether a control frame waits on which the peer's operations, or its groups, depend.
    pub(crate) fn owes_answers(&self) -> bool {
        let is_answer = |header: Header| {
            header.is(Kind::Fin) || header.is(Kind::CoopCopyDone) || header.is(Kind::Group)
            // It ends a send whose data has all come early.
            || header.is(Kind::Cts) && header.has(Flags::EXPECTED)
        };
        self.control.iter().any(|frame| is_answer(frame.header))
    }

    /// The most payload that a frame can have, when there is room.
    pub(crate) fn longest_payload(&self) -> usize {
        match &self.path {
            Path::Network(path) => path.capabilities.max_frame - Header::BYTES,
            Path::Shm(_) | Path::Pending => ShmChannel::LONGEST,
        }
    }

    /// What both ends can do by RDMA. That is nothing, unless the path is a network's.
    #[inline]
    pub(crate) fn capabilities(&self) -> Capabilities {
        match &self.path {
            Path::Network(path) => path.capabilities,
            Path::Shm(_) | Path::Pending => Capabilities::default(),
        }
    }

    /// Whether the two ends can map each other's registered memory.
    pub(crate) fn can_map(&self) -> bool {
        self.channel().is_some()
    }

    #[inline(always)]
    pub(super) fn channel(&self) -> Option<&ShmChannel> {
        if let Path::Shm(path) = &self.path { Some(&path.channel) } else { None }
    }

    #[inline(always)]
    pub(super) fn shm_path(&mut self) -> Option<&mut ShmPath> {
        if let Path::Shm(path) = &mut self.path { Some(path) } else { None }
    }

    /// Whether a peer that maps memory has let go of the link, which its provider may have yet to report.
    /// If it has not, all that was read from its memory before this call was read before it reused that.
    pub(crate) fn is_peer_gone(&self) -> bool {
        self.channel().is_some_and(ShmChannel::is_peer_gone)
    }
}
