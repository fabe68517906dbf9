//! One connection's send queue and credits.
//!
//! A frame needs a credit, which stands for a posted receive at the peer. Credits go back in the
//! immediate data of frames, or of an empty send, for which the last credit is kept.

use std::{collections::VecDeque, ptr::null_mut, sync::Arc};

use matchwire_core::provider::{Connection, Region, Token, Work};

use crate::{
    memory::Buffer,
    pair::Pair,
    sys::{self, fast},
};

/// The most pieces in one work request.
pub(crate) const PIECES: usize = 4;
/// The most work requests in one post.
const BATCH: usize = 16;
/// Marks the id of a send, whose other bits count the link's requests. A receive's is an address.
pub(crate) const SEND: u64 = 1 << 63;

/// What must be done when a work request has completed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Outstanding {
    pub(crate) buffer: Option<Buffer>,
    pub(crate) token: Option<Token>,
    /// The bytes that it fetches into the buffer.
    pub(crate) fetches: usize,
}

pub(crate) struct Link {
    pub(crate) pair: Arc<Pair>,
    /// Present until the core has been told of the link.
    pub(crate) unannounced: Option<Box<Connection>>,
    pub(crate) outstanding: VecDeque<Outstanding>,
    /// How many requests have completed, and so the number of the first that is outstanding.
    pub(crate) completed: u64,
    /// The requests at the back of the queue whose completion nothing would report.
    pub(crate) unsignalled: usize,
    depth: usize,
    pub(crate) credits: usize,
    /// Receives that have been posted again since the peer was last told.
    pub(crate) owed: usize,
    pub(crate) frames_received: usize,
    /// Whether the peer has shown that it is there since the last tick.
    pub(crate) has_answered: bool,
    pub(crate) failure: Option<String>,
    pub(crate) is_stopped: bool,
    /// Whether the next transfer must wait for earlier reads and atomics.
    pub(crate) fences_next: bool,
}

/// Work requests for one link that have not been posted.
#[derive(Default)]
pub(crate) struct Batch {
    requests: Vec<(sys::ibv_send_wr, [sys::ibv_sge; PIECES])>,
    /// Buffers that are free once they have been posted, since the post copies them.
    inlined: Vec<Buffer>,
}

/// What the send queues have carried.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) requests: u64,
    pub(crate) signalled: u64,
}

/// The work request for a one-sided transfer, without its local side.
pub(crate) fn request(work: Work, Region { key, at }: Region) -> sys::ibv_send_wr {
    let mut request = sys::ibv_send_wr::default();
    let (opcode, operands) = match work {
        Work::Read => (sys::IBV_WR_RDMA_READ, None),
        Work::Write => (sys::IBV_WR_RDMA_WRITE, None),
        Work::Add(operand) => (sys::IBV_WR_ATOMIC_FETCH_AND_ADD, Some((operand, 0))),
        Work::CompareSwap(expected, new) => (sys::IBV_WR_ATOMIC_CMP_AND_SWP, Some((expected, new))),
    };
    request.opcode = opcode;
    match operands {
        None => (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (at, key as u32),
        Some((compare_add, swap)) => {
            (request.wr.atomic.remote_addr, request.wr.atomic.rkey) = (at, key as u32);
            (request.wr.atomic.compare_add, request.wr.atomic.swap) = (compare_add, swap);
        }
    }
    request
}

impl Link {
    pub(crate) fn new(
        pair: Arc<Pair>,
        connection: Connection,
        credits: usize,
        depth: usize,
    ) -> Self {
        Self {
            pair,
            unannounced: Some(Box::new(connection)),
            outstanding: VecDeque::with_capacity(depth + 1),
            completed: 0,
            unsignalled: 0,
            depth,
            credits,
            owed: 0,
            frames_received: 0,
            has_answered: true,
            failure: None,
            is_stopped: false,
            fences_next: false,
        }
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.outstanding.len() < self.depth && self.failure.is_none() && self.unannounced.is_none()
    }

    /// A send that takes a credit, and gives back all that are owed.
    #[inline]
    pub(crate) fn send_request(&mut self) -> sys::ibv_send_wr {
        let mut request =
            sys::ibv_send_wr { opcode: sys::IBV_WR_SEND_WITH_IMM, ..Default::default() };
        request.__bindgen_anon_1.imm_data = (std::mem::take(&mut self.owed) as u32).to_be();
        self.credits -= 1;
        request
    }

    /// Whether credits should go back without waiting for a frame. That takes at least three, so
    /// such sends never answer each other for ever, and no more than a blocked peer has spent.
    #[inline]
    pub(crate) fn must_return_credits(&self) -> bool {
        self.owed >= (self.pair.window() / 2).max(3) && self.credits > 0 && self.has_room()
    }

    /// Adds a request to a batch. It is signalled only if something waits for its completion, or to
    /// make room in the queue.
    #[inline]
    pub(crate) fn enqueue(
        &mut self,
        batch: &mut Batch,
        tally: &mut Tally,
        mut request: sys::ibv_send_wr,
        pieces: &[sys::ibv_sge],
        mut after: Outstanding,
    ) {
        let is_small = pieces.iter().map(|piece| piece.length as usize).sum::<usize>()
            <= self.pair.queue.inline;
        if is_small
            && after.fetches == 0
            && let Some(buffer) = after.buffer.take()
        {
            request.send_flags |= sys::IBV_SEND_INLINE;
            batch.inlined.push(buffer);
        }
        if after.token.is_some() && std::mem::take(&mut self.fences_next) {
            request.send_flags |= sys::IBV_SEND_FENCE;
        }
        self.unsignalled += 1;
        if after.token.is_some() || after.buffer.is_some() || 2 * self.unsignalled >= self.depth {
            request.send_flags |= sys::IBV_SEND_SIGNALED;
        }
        if request.send_flags & sys::IBV_SEND_SIGNALED != 0 {
            (self.unsignalled, tally.signalled) = (0, tally.signalled + 1);
        }
        tally.requests += 1;
        (request.wr_id, request.num_sge) =
            (SEND | (self.completed + self.outstanding.len() as u64), pieces.len() as i32);
        self.outstanding.push_back(after);
        let mut list = [sys::ibv_sge::default(); PIECES];
        list[..pieces.len()].copy_from_slice(pieces);
        batch.requests.push((request, list));
    }

    /// Posts a batch, and returns false if it was refused, which fails the link.
    #[inline]
    pub(crate) fn post(&mut self, batch: &mut Batch, free: &mut Vec<Buffer>) -> bool {
        let (mut first, mut refused) = (null_mut(), null_mut());
        for (request, pieces) in batch.requests.iter_mut().rev() {
            (request.next, request.sg_list) = (first, pieces.as_mut_ptr());
            first = request;
        }
        // SAFETY: the list is whole, and what it points to stays until its requests have completed.
        let status = unsafe { fast!(post_send(self.pair.queue.ptr(), first, &mut refused)) };
        batch.requests.clear();
        free.append(&mut batch.inlined);
        if let Err(cause) = sys::check(status, "post a send") {
            self.failure.get_or_insert(cause.to_string());
        }
        status == 0
    }
}

impl Batch {
    pub(crate) fn is_full(&self) -> bool {
        self.requests.len() >= BATCH
    }
}
