//! What the protocol layers borrow for each call: the layers below them, the settings and the host.
//!
//! Nothing calls upwards. A layer that needs something of a sibling, or of one above, queues an
//! [`Upcall`] here, which the worker dispatches before the program has control again.

#![forbid(unsafe_code)]

use std::{collections::VecDeque, sync::Arc};

use matchwire_transport::Heap;

use crate::{
    Envelope, OpId, Peer,
    conn::Connections,
    drop_queue::DropSignal,
    request::{RequestIndex, RequestTable},
    setup::{Config, Host},
};

/// What one layer leaves for the worker to pass to another.
#[derive(Clone, Copy)]
pub(crate) enum Upcall {
    /// A message on a group's channel has joined the unexpected queue, and may be of no more use.
    GroupMessage(Envelope),
    /// A put is visible at its target. Its request is used again to send the notice, whose tag, data and
    /// channel are in its envelope.
    Notice(RequestIndex),
    /// The WRs of a put with this notice have been posted, and the notice may follow them at once. If it
    /// cannot go now, nothing is lost: `Notice` sends it when the put has ended.
    EarlyNotice { put: OpId, notice: Envelope },
}

bitflags::bitflags! {
    /// Work for the next pass that no link or provider would show.
    #[derive(Clone, Copy)]
    pub(crate) struct PendingWork: u8 {
        /// There are upcalls.
        const UPCALLS = 1;
        /// The one-sided layer waits on memory that another process changes without a signal.
        const POLL_RMA = 2;
        /// Some peer's withdrawals have been put off, to be handled together.
        const WITHDRAWALS = 4;
        /// Some send will claim an advertised receive, unless its receiver answers first.
        const CLAIMS = 8;
        /// An RTS has been freed, or a peer has begun to leave, while some peer holds its messages for want of header credit.
        const HOLDERS = 16;
        /// A failed receive waits until its lost peer can no longer write to its buffer.
        const POLL_FENCES = 32;
        /// An agreement has members to cut off, or a group has been revoked.
        const RECOVERY = 64;
    }
}

pub(crate) struct Context {
    pub(crate) requests: RequestTable,
    pub(crate) conn: Connections,
    /// Registered memory.
    pub(crate) heap: Heap,
    pub(crate) config: Config,
    pub(crate) host: Box<dyn Host>,
    pub(crate) drops: Arc<DropSignal>,
    pub(crate) pending_work: PendingWork,
    upcalls: VecDeque<Upcall>,
    /// Counts the calls that look for frames, so that slow housekeeping can be done once in so many.
    pub(crate) passes: u32,
    /// How many idle passes a wait spins for, before it gives up the core.
    pub(crate) spins: u32,
}

impl Context {
    pub(crate) fn new(
        requests: RequestTable,
        conn: Connections,
        config: Config,
        host: Box<dyn Host>,
        drops: Arc<DropSignal>,
    ) -> Self {
        Self {
            requests,
            conn,
            heap: Heap::default(),
            config,
            host,
            drops,
            pending_work: PendingWork::empty(),
            upcalls: VecDeque::new(),
            passes: 0,
            spins: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn me(&self) -> Peer {
        self.conn.me()
    }

    pub(crate) fn queue(&mut self, upcall: Upcall) {
        self.upcalls.push_back(upcall);
        self.pending_work.insert(PendingWork::UPCALLS);
    }

    #[inline(always)]
    pub(crate) fn has_upcalls(&self) -> bool {
        self.pending_work.contains(PendingWork::UPCALLS)
    }

    pub(crate) fn next_upcall(&mut self) -> Option<Upcall> {
        let upcall = self.upcalls.pop_front();
        self.pending_work.set(PendingWork::UPCALLS, !self.upcalls.is_empty());
        upcall
    }

    /// Whether there may be work that polling the channels and the networks would not show.
    #[inline(always)]
    pub(crate) fn has_pending_work(&self) -> bool {
        self.conn.has_ready_bits()
            | self.drops.is_raised()
            | !self.pending_work.is_empty()
            | self.requests.counters.has_ready_triggers()
            | !self.requests.wakeups.runs.is_empty()
    }
}
