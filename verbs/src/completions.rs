//! Reading the CQ, which the control thread does too while it awaits a probe of its own.
//!
//! The control thread only watches: every CQE still reaches the application, in order. It takes no event from
//! the completion channel either, so an application that has armed the CQ is woken whoever reads the CQE.

use std::{
    collections::VecDeque,
    ptr::null_mut,
    sync::{Mutex, MutexGuard, PoisonError},
};

use hashbrown::HashMap;
use matchwire_transport::{RdmaOp, RemoteAddr, Result};

use crate::{
    batch::fill_wr,
    link::PROBE_WR_ID,
    qp::QueuePair,
    sys::{self, Owned, check, fast},
};

/// The most CQEs that one `ibv_poll_cq` takes.
pub(crate) const CQE_BATCH: usize = 32;

#[derive(Default)]
struct Watching {
    /// The CQEs that have been read, which the application is given first.
    unread: VecDeque<sys::ibv_wc>,
    /// By QP number: the status of each awaited probe, once it has completed.
    probes: HashMap<u32, Option<sys::ibv_wc_status>>,
}

/// The CQ, which both threads can poll without the application missing a CQE.
pub(crate) struct Completions {
    cq: Owned<sys::ibv_cq>,
    watching: Mutex<Option<Watching>>,
}

impl Completions {
    pub(crate) fn new(cq: Owned<sys::ibv_cq>) -> Self {
        Self { cq, watching: Mutex::default() }
    }

    #[inline(always)]
    pub(crate) fn cq(&self) -> *mut sys::ibv_cq {
        self.cq.ptr()
    }

    #[inline(always)]
    fn lock(&self) -> MutexGuard<'_, Option<Watching>> {
        self.watching.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline(always)]
    fn poll_cq(&self, room: &mut [sys::ibv_wc; CQE_BATCH]) -> i32 {
        // SAFETY: the CQ is alive, and the array has room.
        unsafe { fast!(poll_cq(self.cq(), CQE_BATCH as i32, room.as_mut_ptr())) }
    }

    /// As `ibv_poll_cq`, for the application's thread.
    #[inline(always)]
    pub(crate) fn poll(&self, room: &mut [sys::ibv_wc; CQE_BATCH]) -> i32 {
        let mut watching = self.lock();
        if watching.is_some() { self.poll_watched(&mut watching, room) } else { self.poll_cq(room) }
    }

    #[cold]
    fn poll_watched(
        &self,
        slot: &mut Option<Watching>,
        room: &mut [sys::ibv_wc; CQE_BATCH],
    ) -> i32 {
        let watching = slot.get_or_insert_default();
        if !self.read(watching) && watching.unread.is_empty() {
            return -1;
        }
        let count = watching.unread.len().min(CQE_BATCH);
        room.iter_mut().zip(watching.unread.drain(..count)).for_each(|(to, wc)| *to = wc);
        slot.take_if(|watching| watching.unread.is_empty() && watching.probes.is_empty());
        count as i32
    }

    /// Reads the CQ into `unread`, and returns false if that has failed.
    fn read(&self, watching: &mut Watching) -> bool {
        let mut room = [sys::ibv_wc::default(); CQE_BATCH];
        loop {
            let count = self.poll_cq(&mut room);
            for wc in &room[..count.max(0) as usize] {
                if wc.wr_id == PROBE_WR_ID
                    && let Some(status) = watching.probes.get_mut(&wc.qp_num)
                {
                    *status = Some(wc.status);
                }
                watching.unread.push_back(*wc);
            }
            if count < CQE_BATCH as i32 {
                return count >= 0;
            }
        }
    }

    /// Posts an empty RDMA write, which completes once it and all earlier WRs on the QP are at the peer. Each
    /// send queue keeps a WQE spare for it. It is awaited until [`forget_probe`](Self::forget_probe).
    pub(crate) fn post_probe(&self, qp: &QueuePair) -> Result<()> {
        let mut wr = sys::ibv_send_wr {
            wr_id: PROBE_WR_ID,
            send_flags: sys::IBV_SEND_SIGNALED,
            ..Default::default()
        };
        fill_wr(&mut wr, RdmaOp::Write, RemoteAddr::default());
        let mut watching = self.lock();
        let mut bad_wr = null_mut();
        // SAFETY: the QP is alive, any thread may post to it, and the WR is copied.
        check(unsafe { fast!(post_send(qp.ptr(), &mut wr, &mut bad_wr)) }, "post a probe")?;
        watching.get_or_insert_default().probes.insert(qp.number, None);
        Ok(())
    }

    /// Reads the CQ for the awaited probes, and returns whether it has taken any CQE.
    pub(crate) fn watch(&self) -> bool {
        self.lock().as_mut().is_some_and(|watching| {
            let before = watching.unread.len();
            self.read(watching);
            watching.unread.len() > before
        })
    }

    /// The status of a QP's probe, if either thread has read its CQE.
    pub(crate) fn probe_status(&self, qp: &QueuePair) -> Option<sys::ibv_wc_status> {
        *self.lock().as_ref()?.probes.get(&qp.number)?
    }

    pub(crate) fn forget_probe(&self, qp: &QueuePair) {
        if let Some(watching) = &mut *self.lock() {
            watching.probes.remove(&qp.number);
        }
    }
}
