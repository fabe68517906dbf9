//! The barriers of a rank's later programs, which cannot rely on a plain fence.
//!
//! A server that handles a client's finalizing on another thread, as `mpirun`'s does, may see the
//! connection close first and take it for a crash. It then miscounts its ranks, and each later fence
//! ends early or never.

use std::{
    ffi::c_void,
    ptr,
    sync::{
        atomic::Ordering,
        mpsc::{self, Sender},
    },
    time::{Duration, Instant},
};

use super::{GLANCE, Pmix, bindings::*, flag};
use crate::{
    Error, Result,
    bootstrap::within,
    launcher::{Launcher, failure},
};

/// The longest pause between two looks for a value.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

impl Pmix {
    /// For the ranks of one node, each of which can tell when another has ended.
    pub(super) fn meet_on_node(&self, number: u64) -> Result<()> {
        self.arrive(number)?;
        let others = (0..self.size).filter(|&rank| rank != self.me.rank);
        self.await_arrivals(others, number, Duration::MAX)
    }

    /// Rank 0 arrives last, so that the others need watch no rank but it. Nothing tells of the end of
    /// a program on another node, so the wait has a limit.
    pub(super) fn meet_in_datastore(&self, number: u64) -> Result<()> {
        if self.me.rank == 0 {
            self.await_arrivals(1..self.size, number, self.join_timeout)?;
            self.arrive(number)
        } else {
            self.arrive(number)?;
            self.await_arrivals([0], number, self.join_timeout)
        }
    }

    fn arrive(&self, number: u64) -> Result<()> {
        self.put(&arrival(number), &[0])
    }

    fn await_arrivals(
        &self,
        ranks: impl IntoIterator<Item = u32>,
        number: u64,
        limit: Duration,
    ) -> Result<()> {
        let key = arrival(number);
        let start = Instant::now();
        for rank in ranks {
            loop {
                let has_ended = self.succession.has_ended(rank);
                let waited = start.elapsed();
                match self.get(rank, &key) {
                    Ok(_) => break,
                    Err(error) if self.is_cut_off.load(Ordering::Relaxed) => return Err(error),
                    Err(_) if has_ended => {
                        return Err(failure(format_args!("rank {rank} has ended")));
                    }
                    Err(_) if waited >= limit => return Err(self.lateness(number)),
                    // One server may be answering the looks of the whole job.
                    Err(_) => std::thread::sleep((waited / 8).clamp(GLANCE, LONGEST_PAUSE)),
                }
            }
        }
        Ok(())
    }

    /// The first fence of a later program. No server says that a rank of another node has ended without one,
    /// and not all of them honour `PMIX_TIMEOUT`.
    pub(super) fn fence_in_time(&self) -> Result<()> {
        /// What the library may use until it has called back.
        struct Fence {
            collect: pmix_info_t,
            sender: Sender<pmix_status_t>,
        }
        extern "C" fn ended(status: pmix_status_t, fence: *mut c_void) {
            // SAFETY: it is the box below, and the library calls this once.
            let _ = unsafe { Box::from_raw(fence.cast::<Fence>()) }.sender.send(status);
        }
        let (sender, receiver) = mpsc::channel();
        let mut is_late = false;
        self.call("Fence", || {
            let fence = Box::into_raw(Box::new(Fence { collect: flag(PMIX_COLLECT_DATA), sender }));
            // SAFETY: no processes means the whole job, and the directive lasts until the callback.
            let started = unsafe {
                let collect = &raw const (*fence).collect;
                self.library.PMIx_Fence_nb(ptr::null(), 0, collect, 1, Some(ended), fence.cast())
            };
            let success = PMIX_SUCCESS as pmix_status_t;
            if started != success {
                // SAFETY: the library calls back only for a fence that it has started.
                drop(unsafe { Box::from_raw(fence) });
                return if started == PMIX_OPERATION_SUCCEEDED { success } else { started };
            }
            let outcome = receiver.recv_timeout(self.join_timeout);
            is_late = outcome.is_err();
            outcome.unwrap_or(success)
        })?;
        if is_late {
            return Err(self.lateness(0));
        }
        Ok(())
    }

    fn lateness(&self, barrier: u64) -> Error {
        let time = within(self.join_timeout);
        failure(match barrier {
            0 => format!(
                "a rank of another node has not started its next program {time}; every rank must run as many"
            ),
            _ => format!("another rank has not opened its endpoint {time}"),
        })
    }
}

/// The key with which a rank says that it has come to a barrier.
fn arrival(barrier: u64) -> String {
    format!("barrier-{barrier}")
}
