//! The QPs at the two ends of a lane. Each has a CQ of its own, so that it can be destroyed at any moment.

use std::{
    collections::VecDeque,
    ptr::null_mut,
    sync::{Arc, Mutex},
};

use matchwire_transport::{Bytes, RdmaOp, RemoteAddr, Result, Room, WrId};

use super::{Shares, lock, mr::Mrs};
use crate::{
    batch::{MAX_SGE, fill_wr},
    device::Device,
    memory::{Buffer, Slab},
    offer::{MIN_RX_DEPTH, QpParameters},
    path::Path,
    qp::{CountedQp, QueuePair},
    retries::Retries,
    sys::{self, Owned, check, fast, ibverbs, own},
};

/// The most transfers under way on a lane. A write takes two WRs.
const DEPTH: usize = 32;

/// A QP and its CQ, dropped in that order.
pub(super) struct LaneQp {
    qp: QueuePair,
    cq: Owned<sys::ibv_cq>,
    pub(super) parameters: QpParameters,
    pub(super) device: Arc<Device>,
    _counted: CountedQp,
}

impl LaneQp {
    /// One for the end that posts, or else for the end that only answers.
    pub(super) fn new(device: &Arc<Device>, posts: bool) -> Result<Self> {
        let depth = if posts { 2 * DEPTH } else { 1 };
        // SAFETY: the context is open for as long as the device is kept.
        let cq = unsafe {
            ibverbs().ibv_create_cq(device.context.ptr(), depth as i32, null_mut(), null_mut(), 0)
        };
        let cq = own!(cq, ibv_destroy_cq, "create a completion queue")?;
        let qp = QueuePair::new(device, cq.ptr(), null_mut(), depth)?;
        let parameters = qp.parameters(device, MIN_RX_DEPTH as usize)?;
        Ok(Self { qp, cq, parameters, device: device.clone(), _counted: CountedQp::new(device) })
    }

    pub(super) fn connect(&self, path: Path, theirs: &QpParameters) -> Result<()> {
        self.qp.connect(&self.device, path, &self.parameters, theirs, Retries::brief(&self.device))
    }
}

/// The end of one of the peer's lanes.
pub(super) struct End {
    /// The peer's number for it.
    pub(super) lane: usize,
    pub(super) rail: usize,
    pub(super) speed: u64,
    /// Whether the peer has found that it works.
    pub(super) is_up: bool,
    pub(super) _qp: LaneQp,
}

/// The ends of a peer's lanes, which the control thread makes and either thread can destroy.
#[derive(Default)]
pub(crate) struct Ends(Mutex<EndsState>);

#[derive(Default)]
pub(super) struct EndsState {
    pub(super) ends: Vec<End>,
    shares: Shares,
    pub(super) is_closed: bool,
}

impl Ends {
    pub(super) fn lock(&self) -> std::sync::MutexGuard<'_, EndsState> {
        lock(&self.0)
    }

    /// Destroys them, after which the peer reaches no memory through them, and lets no more be made.
    pub(crate) fn close(&self) {
        *self.lock() = EndsState { is_closed: true, ..EndsState::default() };
    }

    /// Chooses how the peer is to write `len` bytes. Returns its lane and this side's rail, which are both 0 for
    /// the main rail, whose speed is given.
    pub(crate) fn choose(&self, len: usize, main_speed: u64) -> (usize, usize) {
        let EndsState { ends, shares, .. } = &mut *self.lock();
        let further = || ends.iter().filter(|end| end.is_up && end.lane > 0);
        let lanes = [(0, main_speed)].into_iter().chain(further().map(|end| (end.lane, end.speed)));
        let lane = shares.choose(len, lanes);
        further().find(|end| Some(end.lane) == lane).map_or((0, 0), |end| (end.lane, end.rail))
    }
}

/// An RDMA read or write, with what it takes to post it on any rail.
#[derive(Clone)]
pub(crate) struct Work {
    pub(crate) op: RdmaOp,
    pub(crate) remote: RemoteAddr,
    /// The MRs of its local memory. Without them it is a write from the lane's own buffer.
    pub(crate) mrs: Option<Arc<Mrs>>,
    /// Their lkeys have yet to be set.
    pub(crate) sges: [sys::ibv_sge; MAX_SGE],
    pub(crate) sge_count: usize,
    pub(crate) wr_id: Option<WrId>,
    /// Whether an MR of it may go, so that it must not be posted on the main QP, and may be reported as failed.
    pub(crate) is_fragile: bool,
}

impl Work {
    pub(crate) fn len(&self) -> usize {
        self.sges[..self.sge_count].iter().map(|sge| sge.length as usize).sum()
    }
}

/// The end of a lane that posts.
pub(crate) struct Lane {
    qp: LaneQp,
    /// Holds what a write has been copied to, and then what the reads behind writes fetch.
    slab: Slab,
    /// The peer's number for its rail.
    pub(super) their_rail: usize,
    pub(super) speed: u64,
    /// A byte of the peer's on that rail, which may be read.
    seal: RemoteAddr,
    /// Oldest first. A probe is `None`.
    pub(super) posted: VecDeque<Option<Work>>,
    /// It outlasts the slab.
    _device: Arc<Device>,
}

impl Lane {
    pub(super) fn new(qp: LaneQp, their_rail: usize, speed: u64, seal: RemoteAddr) -> Result<Self> {
        let slab = Slab::new(&qp.device, 2)?;
        Ok(Self {
            _device: qp.device.clone(),
            qp,
            slab,
            their_rail,
            speed,
            seal,
            posted: VecDeque::with_capacity(DEPTH),
        })
    }

    fn buffer(&self, number: usize) -> Buffer {
        self.slab.buffers().nth(number).expect("the slab has two buffers")
    }

    /// Whether a transfer can be posted now, which `is_copied` through the lane's one buffer or not.
    pub(super) fn has_room(&self, is_copied: bool) -> bool {
        self.posted.len() < DEPTH
            && !(is_copied && self.posted.iter().flatten().any(|work| work.mrs.is_none()))
    }

    /// Whether this side has deregistered the memory of a transfer that is under way.
    pub(super) fn has_revoked_work(&self) -> bool {
        let fragile = self.posted.iter().flatten().filter(|work| work.is_fragile);
        fragile.filter_map(|work| work.mrs.as_ref()).any(|mrs| mrs.is_gone())
    }

    /// Fills the lane's buffer with `len` bytes, at most a frame's, and returns the SGE of those.
    pub(super) fn copy_in(&mut self, len: usize, fill: &mut dyn FnMut(Room<'_>)) -> sys::ibv_sge {
        assert!(len <= crate::memory::FRAME);
        let buffer = self.buffer(0);
        // SAFETY: the slab has that many bytes there, which no WR uses.
        unsafe {
            fill(Room::from_raw(Bytes { ptr: buffer.ptr(), len }));
            buffer.sge(len)
        }
    }

    /// Posts a transfer whose keys are those of this rail, or with none a probe. One CQE follows.
    ///
    /// A write is followed by a read of the seal, since its acknowledgement does not prove that the peer's processor
    /// can see it, and no frame on another QP would wait for it.
    pub(super) fn post(&mut self, transfer: Option<(Work, u32)>) -> Result<()> {
        // SAFETY: the slab is alive.
        let mut byte = unsafe { self.buffer(1).sge(1) };
        let signalled =
            sys::ibv_send_wr { send_flags: sys::IBV_SEND_SIGNALED, ..Default::default() };
        let mut flush = sys::ibv_send_wr { sg_list: &mut byte, num_sge: 1, ..signalled };
        fill_wr(&mut flush, RdmaOp::Flush, self.seal);
        let mut wr = signalled;
        let mut sges = transfer.as_ref().map(|(work, _)| work.sges).unwrap_or_default();
        if let Some((work, rkey)) = &transfer {
            wr.sg_list = sges.as_mut_ptr();
            wr.num_sge = work.sge_count as i32;
            fill_wr(&mut wr, work.op, RemoteAddr { rkey: (*rkey).into(), ..work.remote });
            if work.op.is_write() {
                wr.send_flags = 0;
                wr.next = &mut flush;
            }
        } else {
            wr = flush;
        }
        self.posted.push_back(transfer.map(|(work, _)| work));
        let mut bad_wr = null_mut();
        // SAFETY: the list is whole, and its memory stays until the WRs have completed, or is deregistered.
        check(unsafe { fast!(post_send(self.qp.qp.ptr(), &mut wr, &mut bad_wr)) }, "post a send")
    }

    /// The status of the oldest transfer that has not been taken, once it has one.
    pub(super) fn poll(&mut self) -> Option<sys::ibv_wc_status> {
        let mut wc = sys::ibv_wc::default();
        // SAFETY: the CQ is alive, and there is room for one CQE.
        match unsafe { fast!(poll_cq(self.qp.cq.ptr(), 1, &mut wc)) } {
            0 => None,
            1 => Some(wc.status),
            _ => Some(sys::IBV_WC_GENERAL_ERR),
        }
    }
}
