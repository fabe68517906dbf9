//! One connection's send queue and credits.
//!
//! A frame needs a credit, which stands for a posted receive at the peer. Credits go back in the
//! immediate data of frames, or of an empty send, for which the last credit is kept.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, atomic::AtomicBool},
    time::Instant,
};

use matchwire_transport::WrId;

use crate::{
    device::Device,
    memory::{Buffer, FRAME},
    qp::{QpResources, tx_depth},
    rails::Lanes,
};

/// Set in the `wr_id` of a WR on the send queue, whose other bits count the link's WRs. The `wr_id`
/// of a receive is its buffer's address.
pub(crate) const SQ_BIT: u64 = 1 << 63;

/// The `wr_id` of the control thread's probes. A link counts its WRs from 1, so the CQE of a probe stands for
/// none of them.
pub(crate) const PROBE_WR_ID: u64 = SQ_BIT;

/// What must be done when a WR has completed.
#[derive(Clone, Copy)]
pub(crate) struct Outstanding {
    /// Its place among the link's WRs.
    pub(crate) number: u64,
    pub(crate) buffer: Option<Buffer>,
    /// What the core knows it by, if the core waits for it.
    pub(crate) wr_id: Option<WrId>,
    /// The bytes that it fetches into the buffer.
    pub(crate) fetches: usize,
}

/// A keepalive that was posted for `is_confirmed`: when, and as which of the link's WRs.
#[derive(Clone, Copy)]
pub(crate) struct LivenessProbe {
    pub(crate) asked: Instant,
    pub(crate) number: u64,
}

/// What a link has until the core is told of it.
#[derive(Default)]
pub(crate) struct Unopened {
    /// The frames of a peer that has opened its end first, each with its length.
    pub(crate) frames: Vec<(Buffer, usize)>,
    pub(crate) is_abandoned: bool,
}

impl Unopened {
    #[cold]
    pub(crate) fn hold(&mut self, buffer: Buffer, len: usize) {
        self.frames.push((buffer, len));
    }
}

pub(crate) struct Link {
    pub(crate) resources: Arc<QpResources>,
    /// The QP's `max_inline_data`, or the longest frame if that is less.
    pub(crate) inline: usize,
    pub(crate) unopened: Option<Box<Unopened>>,
    /// The WRs in flight that hold a buffer, or that the core waits for.
    pub(crate) outstanding: VecDeque<Outstanding>,
    /// The number of the next WR.
    pub(crate) posted: u64,
    /// The value of `posted` just after the last signalled WR.
    pub(crate) signalled: u64,
    /// The number of the first WR that is not known to have completed.
    pub(crate) completed: u64,
    /// The most WRs in flight. It is 0 while the link is blocked, on its way to or from being parked.
    pub(crate) depth: u64,
    /// The receives that the peer is known to have posted for this side.
    pub(crate) recv_credits: usize,
    /// Receives that have been posted again since the peer was last told.
    pub(crate) owed: usize,
    /// Counted towards the next growth of the peer's credits.
    pub(crate) frames_received: usize,
    /// Whether the peer has shown that it is there since the last tick.
    pub(crate) has_answered: bool,
    /// For how many ticks in a row it has not, while a WR waited for that.
    pub(crate) silent_ticks: u32,
    /// The tick at which it last got a keepalive for being idle.
    pub(crate) probed_at: u64,
    /// Sums up the peer's LID or GID. Links that have the same are taken to fail together.
    pub(crate) destination: u64,
    /// Whether it must not be parked, since it may have no control connection.
    pub(crate) is_doubted: bool,
    /// Its [`activity`](Self::activity) when it was last considered for parking.
    pub(crate) mark: Option<u64>,
    /// Whether it has been resumed for the core, which may have yet to use it.
    pub(crate) is_awaited: bool,
    /// When it was last blocked.
    pub(crate) blocked_at: Instant,
    /// How many times it has been unblocked.
    pub(crate) unblocks: u32,
    /// Tells the agent to give the link no other QP.
    pub(crate) is_ending: Arc<AtomicBool>,
    pub(crate) failure: Option<String>,
    /// Whether the QP has been told to enter the error state.
    pub(crate) is_stopped: bool,
    /// Whether the device has shown that the stopped QP touches no more memory.
    pub(crate) has_flushed: bool,
    /// The keepalive that is to show that the peer still has the link.
    pub(crate) probe: Option<LivenessProbe>,
    /// Whether the next transfer must wait for earlier reads and atomics.
    pub(crate) fences_next: bool,
    /// Present once it has had a transfer that could use one.
    pub(crate) lanes: Option<Box<Lanes>>,
}

impl Link {
    pub(crate) fn new(
        resources: Arc<QpResources>,
        credits: usize,
        device: &Device,
        destination: &str,
    ) -> Self {
        let depth = tx_depth(device);
        let mut hasher = DefaultHasher::new();
        destination.hash(&mut hasher);
        Self {
            inline: resources.qp.inline.min(FRAME),
            resources,
            unopened: Some(Box::default()),
            outstanding: VecDeque::with_capacity(depth + 1),
            posted: 1,
            signalled: 1,
            completed: 1,
            depth: depth as u64,
            recv_credits: credits,
            owed: 0,
            frames_received: 0,
            has_answered: true,
            silent_ticks: 0,
            probed_at: 0,
            destination: hasher.finish(),
            is_doubted: false,
            mark: None,
            is_awaited: false,
            blocked_at: Instant::now(),
            unblocks: 0,
            is_ending: Arc::default(),
            failure: None,
            is_stopped: false,
            has_flushed: false,
            probe: None,
            fences_next: false,
            lanes: None,
        }
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.posted - self.completed < self.depth
            && self.failure.is_none()
            && self.unopened.is_none()
    }

    /// Whether it may send a frame. The last credit is kept for the send that returns credits.
    #[inline]
    pub(crate) fn has_credit(&self) -> bool {
        self.recv_credits > 1
    }

    /// Whether a read or an atomic may be posted: after `order_next`, only once the earlier ones have completed,
    /// which clears `fences_next`. `IBV_SEND_FENCE` would spare this wait, but soft-RoCE deadlocks when it
    /// retransmits a fenced read.
    #[inline]
    pub(crate) fn passes_fence(&mut self) -> bool {
        self.fences_next = self.fences_next && self.outstanding.iter().any(|wr| wr.wr_id.is_some());
        !self.fences_next
    }

    /// Whether an RDMA WR may be posted. A flush, or a WR after `order_next`, waits until the lanes are idle.
    #[inline]
    pub(crate) fn passes_lanes(&mut self, is_flush: bool) -> bool {
        self.lanes.as_mut().is_none_or(|lanes| {
            lanes.must_drain = (lanes.must_drain || is_flush) && lanes.is_busy();
            !lanes.must_drain
        })
    }

    /// A number that changes when it sends or receives.
    pub(crate) fn activity(&self) -> u64 {
        self.posted << 20 ^ self.frames_received as u64
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.posted == self.completed
    }

    /// Whether to return credits in an empty send, without waiting for a frame. At least three must
    /// be owed, so that two peers never trade such sends for ever. A peer that is out of credits is
    /// always owed enough.
    #[inline]
    pub(crate) fn must_return_credits(&self) -> bool {
        self.owed >= 3
            && self.owed >= self.resources.rx_depth() / 2
            && self.recv_credits > 0
            && self.has_room()
    }
}
