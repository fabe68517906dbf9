//! Builds the work requests (WRs) for one QP, and posts them as a chain. The driver turns each into
//! a WQE, and rings the doorbell once for the chain.

use std::ptr::null_mut;

use matchwire_transport::{RdmaOp, RemoteAddr, WrId};

use crate::{
    link::{Link, Outstanding, SQ_BIT},
    memory::Buffer,
    sys::{self, fast},
};

/// The most SGEs in one WR.
pub(crate) const MAX_SGE: usize = 4;
/// The most WRs in one post.
const MAX_CHAIN: usize = 16;

#[derive(Clone, Copy)]
pub(crate) enum WrKind {
    /// A SEND, which takes a credit, and returns all that are owed in its immediate data.
    Frame,
    /// An RDMA read, write or atomic.
    Transfer(RdmaOp, RemoteAddr),
    /// A signalled RDMA write of no bytes. Its completion shows that the peer's QP answers, and
    /// that every earlier WR has completed.
    Keepalive,
}

/// The local memory of a WR.
#[derive(Clone, Copy)]
pub(crate) enum LocalData<'a> {
    /// Registered memory, or none.
    Sges(&'a [sys::ibv_sge]),
    /// This many bytes are sent from the next free send buffer.
    Bounced(usize),
    /// This many bytes are read into the next free send buffer.
    Fetched(usize),
}

/// What the send queues have carried.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WrCounts {
    pub(crate) wrs: u64,
    pub(crate) signalled: u64,
}

/// A WR, and the list that its `sg_list` points to once it is posted.
#[derive(Default)]
struct Entry {
    wr: sys::ibv_send_wr,
    sges: [sys::ibv_sge; MAX_SGE],
}

/// The WRs that wait for the next `ibv_post_send`.
#[derive(Default)]
pub(crate) struct Batch {
    wrs: [Entry; MAX_CHAIN],
    len: usize,
    /// The buffers of inline WRs. They are free after the post, which copies them into the WQE.
    inlined: Vec<Buffer>,
    pub(crate) wr_counts: WrCounts,
}

/// Fills in the opcode, remote address, rkey and operands of a one-sided WR.
#[inline(always)]
pub(crate) fn fill_wr(
    wr: &mut sys::ibv_send_wr,
    op: RdmaOp,
    RemoteAddr { rkey, addr }: RemoteAddr,
) {
    let (opcode, operands) = match op {
        // The acknowledgement of a write does not prove that the peer's processor can see it. The
        // answer to a read behind it does.
        RdmaOp::Read | RdmaOp::Flush => (sys::IBV_WR_RDMA_READ, None),
        RdmaOp::Write | RdmaOp::WriteBeforeNotice => (sys::IBV_WR_RDMA_WRITE, None),
        RdmaOp::ConfirmReads => unreachable!("no read outlasts its QP, so none needs confirming"),
        RdmaOp::Add(operand) => (sys::IBV_WR_ATOMIC_FETCH_AND_ADD, Some((operand, 0))),
        RdmaOp::CompareSwap { expected, new } => {
            (sys::IBV_WR_ATOMIC_CMP_AND_SWP, Some((expected, new)))
        }
    };
    wr.opcode = opcode;
    match operands {
        None => {
            wr.wr.rdma.remote_addr = addr;
            wr.wr.rdma.rkey = rkey as u32;
        }
        Some((compare_add, swap)) => {
            wr.wr.atomic.remote_addr = addr;
            wr.wr.atomic.rkey = rkey as u32;
            wr.wr.atomic.compare_add = compare_add;
            wr.wr.atomic.swap = swap;
        }
    }
}

/// Makes a WR a [frame](WrKind::Frame).
#[inline(always)]
fn fill_send(wr: &mut sys::ibv_send_wr, link: &mut Link) {
    wr.opcode = sys::IBV_WR_SEND_WITH_IMM;
    wr.__bindgen_anon_1.imm_data = (std::mem::take(&mut link.owed) as u32).to_be();
    link.recv_credits -= 1;
}

/// Calls `ibv_post_send`. If the driver refuses, it fails the link and returns false.
///
/// # Safety
///
/// The chain must be whole, and what it points to must stay until the device has done with it.
#[inline(always)]
unsafe fn post_send(link: &mut Link, first: *mut sys::ibv_send_wr) -> bool {
    #[cold]
    fn fail(link: &mut Link, status: i32) {
        let cause = sys::check(status, "post a send").err();
        link.failure = link.failure.take().or(cause.map(|cause| cause.to_string()));
    }
    let mut bad_wr = null_mut();
    // SAFETY: the QP is alive, and the caller vouches for the chain.
    let status = unsafe { fast!(post_send(link.resources.qp.ptr(), first, &mut bad_wr)) };
    if status != 0 {
        fail(link, status);
    }
    status == 0
}

impl WrCounts {
    /// Gives a WR its place among the link's, and its flags. It is signalled if half of the send queue has not been.
    #[inline(always)]
    fn number(&mut self, wr: &mut sys::ibv_send_wr, link: &mut Link, mut flags: u32) {
        wr.wr_id = SQ_BIT | link.posted;
        link.posted += 1;
        if flags & sys::IBV_SEND_SIGNALED != 0 || 2 * (link.posted - link.signalled) >= link.depth {
            flags |= sys::IBV_SEND_SIGNALED;
            link.signalled = link.posted;
            self.signalled += 1;
        }
        wr.send_flags = flags;
        self.wrs += 1;
    }
}

impl Batch {
    pub(crate) fn is_full(&self) -> bool {
        self.len == MAX_CHAIN
    }

    /// Adds a WR, which is signalled if something waits for its completion.
    #[inline(always)]
    pub(crate) fn add(
        &mut self,
        link: &mut Link,
        free: &mut Vec<Buffer>,
        kind: WrKind,
        data: LocalData<'_>,
        wr_id: Option<WrId>,
    ) {
        let Entry { wr, sges } = &mut self.wrs[self.len];
        let mut flags = 0;
        match kind {
            WrKind::Frame => fill_send(wr, link),
            WrKind::Transfer(op, remote) => fill_wr(wr, op, remote),
            WrKind::Keepalive => {
                fill_wr(wr, RdmaOp::Write, RemoteAddr::default());
                flags = sys::IBV_SEND_SIGNALED;
            }
        }
        let mut outstanding = Outstanding { number: link.posted, buffer: None, wr_id, fetches: 0 };
        match data {
            LocalData::Sges(list) => {
                sges.iter_mut().zip(list).for_each(|(sge, given)| *sge = *given);
                wr.num_sge = list.len() as i32;
            }
            LocalData::Bounced(len) | LocalData::Fetched(len) => {
                let buffer = free.pop().expect("a buffer was found for it");
                // SAFETY: the free list's slab outlasts it.
                sges[0] = unsafe { buffer.sge(len) };
                wr.num_sge = (len > 0).into();
                match data {
                    LocalData::Bounced(_) if len <= link.inline => {
                        flags = sys::IBV_SEND_INLINE;
                        self.inlined.push(buffer);
                    }
                    LocalData::Bounced(_) => outstanding.buffer = Some(buffer),
                    LocalData::Fetched(_) | LocalData::Sges(_) => {
                        outstanding.buffer = Some(buffer);
                        outstanding.fetches = len;
                    }
                }
            }
        }
        if wr_id.is_some() || outstanding.buffer.is_some() {
            link.outstanding.push_back(outstanding);
            flags |= sys::IBV_SEND_SIGNALED;
        }
        self.wr_counts.number(wr, link, flags);
        self.len += 1;
    }

    /// Posts a frame that the driver copies into its WQE, so that its buffer stays free. There must be no chain.
    #[inline(always)]
    pub(crate) fn post_inline(&mut self, link: &mut Link, sge: sys::ibv_sge) -> bool {
        let Entry { wr, sges } = &mut self.wrs[0];
        sges[0] = sge;
        (wr.next, wr.sg_list, wr.num_sge) = (null_mut(), sges.as_mut_ptr(), 1);
        fill_send(wr, link);
        self.wr_counts.number(wr, link, sys::IBV_SEND_INLINE);
        // SAFETY: the WR is whole, and its bytes are copied during the call.
        unsafe { post_send(link, wr) }
    }

    /// Posts the chain with `ibv_post_send`. Returns false if the driver refuses, which fails the link.
    #[inline(always)]
    pub(crate) fn post(&mut self, link: &mut Link, free: &mut Vec<Buffer>) -> bool {
        let mut first = null_mut();
        for Entry { wr, sges } in self.wrs[..std::mem::take(&mut self.len)].iter_mut().rev() {
            wr.next = first;
            wr.sg_list = sges.as_mut_ptr();
            first = wr;
        }
        // SAFETY: the list is whole, and what it points to stays until its WRs have completed.
        let is_posted = unsafe { post_send(link, first) };
        while let Some(buffer) = self.inlined.pop() {
            free.push(buffer);
        }
        is_posted
    }
}
