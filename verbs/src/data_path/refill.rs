//! Gives buffers back to the SRQ a few at a time, which costs the driver less than one by one.

use std::ptr::null_mut;

use crate::{
    capacity::REFILL,
    memory::{Buffer, FRAME},
    sys::{self, fast},
};

/// The buffers that wait to be posted. The SRQ has that many more than the peers have credits for.
#[derive(Default)]
pub(super) struct Refill {
    wrs: [sys::ibv_recv_wr; REFILL],
    sges: [sys::ibv_sge; REFILL],
    len: usize,
}

impl Refill {
    /// Adds a buffer, and returns whether it is time to [`post`](Self::post).
    #[inline(always)]
    pub(super) fn add(&mut self, buffer: Buffer) -> bool {
        self.wrs[self.len % REFILL].wr_id = buffer.0;
        self.len += 1;
        self.len == REFILL
    }

    /// Posts a full chain, and returns the driver's status.
    ///
    /// # Safety
    ///
    /// The buffers must be unused, and belong to the queue.
    pub(super) unsafe fn post(&mut self, srq: *mut sys::ibv_srq) -> i32 {
        let (mut first, mut bad_wr) = (null_mut(), null_mut());
        self.len = 0;
        for (wr, sge) in self.wrs.iter_mut().zip(&mut self.sges) {
            // SAFETY: the queue's owner keeps the slab.
            *sge = unsafe { Buffer(wr.wr_id).sge(FRAME) };
            (wr.next, wr.sg_list, wr.num_sge) = (first, sge, 1);
            first = wr;
        }
        // SAFETY: the caller vouches for the buffers, and the requests are copied.
        unsafe { fast!(post_srq_recv(srq, first, &mut bad_wr)) }
    }
}
