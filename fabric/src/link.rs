//! The state of one link, from the peer's greeting until none of its operations is left in flight.
//!
//! Each side gives the other a *cookie* for the link: the link's id in the low 16 bits, then
//! [`ACCEPTS_CQ_DATA`], then random bits. Every message starts with its receiver's cookie, so a
//! late one from an earlier link with that id is dropped.

use std::{collections::VecDeque, time::Instant};

use matchwire_transport::{Fence, RdmaOp, RemoteAddr, WrId};

use crate::{endpoint::NAME, flow::Flow, pool::RequestId, segment_mrs::UnfencedPeerId, sys};

/// The most links at once. A write's remote CQ data has 16 bits for the link's id.
pub(crate) const MAX_LINKS: usize = 1 << 16;

/// Set in a cookie if the peer's writes may carry remote CQ data. That has no room for the cookie,
/// so the bit is clear while a late write from an earlier link with the same id could arrive.
pub(crate) const ACCEPTS_CQ_DATA: u64 = 1 << 16;

pub(crate) enum Phase {
    /// The wire-up has yet to open it, and nothing has come through libfabric.
    Unproven,
    /// The wire-up has yet to open it, and something has come. Frames are held until then.
    Proven,
    /// It has failed for this reason, before the wire-up opened it.
    Failed(Box<str>),
    Open,
    /// Its loss is about to be reported, once what was on its way has had time to arrive.
    Ending(Box<Ending>),
    /// Its loss has been reported.
    Lost,
    /// The core has finished with it, or the wire-up has abandoned it.
    Closed,
}

pub(crate) struct Ending {
    pub(crate) reason: String,
    pub(crate) since: Instant,
    pub(crate) last_heard: Instant,
}

/// A transfer whose end has not been reported.
pub(crate) struct Transfer {
    pub(crate) op: RdmaOp,
    /// Absent for a flush, and for a confirmation until it is posted.
    pub(crate) request: Option<RequestId>,
    pub(crate) token: Option<WrId>,
    /// The bytes that it fetches into the request's buffer.
    pub(crate) fetches: usize,
}

impl Transfer {
    /// Whether it is a confirmation whose read of the peer's seal has yet to be posted.
    pub(crate) fn awaits_seal_read(&self) -> bool {
        self.op == RdmaOp::ConfirmReads && self.request.is_none()
    }
}

pub(crate) struct Link {
    pub(crate) phase: Phase,
    /// Whether the peer is of this endpoint's job.
    pub(crate) is_rank: bool,
    pub(crate) flow: Flow,
    /// The peer's `fi_getname`, and its entry in the address vector (AV).
    pub(crate) name: Box<[u8; NAME]>,
    pub(crate) address: sys::fi_addr_t,
    /// The cookie that the peer's messages must start with.
    pub(crate) cookie: u64,
    /// The cookie that this side's messages start with.
    pub(crate) their_cookie: u64,
    /// The peer's seal for this link, which holds the upper half of its cookie until it closes the
    /// link.
    pub(crate) their_seal: RemoteAddr,
    /// A message of this length that the provider has yet to take.
    pub(crate) unsent: Option<(RequestId, usize)>,
    pub(crate) is_stalled: bool,
    /// The operations that have been posted and have not completed.
    pub(crate) posted: usize,
    pub(crate) transfers: VecDeque<Transfer>,
    /// How many transfers have been taken off `transfers`.
    pub(crate) transfers_ended: u64,
    /// Whether a transfer has failed, after which none counts as having succeeded.
    pub(crate) has_failed: bool,
    /// Whether the provider has refused a transfer since the last tick.
    pub(crate) was_refused: bool,
    /// Whether writes to the peer may carry remote CQ data.
    pub(crate) accepts_cq_data: bool,
    /// The frames that must have arrived before the next transfer starts.
    pub(crate) fenced_frames: Option<u16>,
    /// Whether anything has come from the peer, or completed, since the last tick.
    pub(crate) has_moved: bool,
    /// How many frames the peer had acknowledged at the last tick.
    pub(crate) last_acknowledged: u16,
    /// Whether the peer has ended the control connection, after which it starts no transfer.
    pub(crate) has_hung_up: bool,
    /// How many frames the peer sent in all, if it said so.
    pub(crate) final_frames: Option<u16>,
    /// Whether the peer has said that its transfers have ended.
    pub(crate) is_quiesced: bool,
    /// Whether the core closed it while it was open.
    pub(crate) was_cut: bool,
    /// Present from when the core closes the link until it is known when the peer's transfers end.
    pub(crate) unfenced_peer: Option<UnfencedPeerId>,
    /// The fence that the core was given for its reads, until they have ended.
    pub(crate) reads_fence: Option<Fence>,
    /// When the `Check` that is unanswered was asked for.
    pub(crate) check_asked: Option<Instant>,
    /// When the last `Check` that was answered was asked for.
    pub(crate) check_answered: Option<Instant>,
}

impl Phase {
    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        matches!(self, Self::Open)
    }
}

impl Link {
    /// Whether the peer has ended the link, and so wants no more frames.
    pub(crate) fn has_peer_left(&self) -> bool {
        self.has_hung_up || self.final_frames.is_some()
    }

    pub(crate) fn reports_transfers(&self) -> bool {
        !self.has_failed && matches!(self.phase, Phase::Open | Phase::Ending(_))
    }

    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        self.phase.is_open()
    }

    #[inline(always)]
    pub(crate) fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Unproven | Phase::Proven)
    }

    #[inline(always)]
    pub(crate) fn takes_frames(&self) -> bool {
        self.is_open() && !self.is_stalled && self.flow.credits() > 0
    }
}
