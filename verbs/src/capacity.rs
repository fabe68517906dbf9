//! How many links a device's QPs, CQ and SRQ can serve at once, and what those have reserved. It is plain arithmetic.

use std::time::{Duration, Instant};

use crate::{Options, qp::INITIAL_RX_DEPTH, sys};

/// The SRQ grows by this many buffers.
pub(crate) const SLAB: usize = 32;
/// Its buffers are posted again this many at a time.
pub(crate) const REFILL: usize = 8;
/// Busy peers may be lent this many of the SRQ's buffers between them, and as many more as all peers start with.
const LENDABLE: usize = 384;
/// The queues are sized for as many links as the job has ranks, within these bounds. A service has no job.
const LINKS: std::ops::RangeInclusive<usize> = 2048..=8192;
/// The bounds on the number of links for a CQ that cannot grow, whose whole length is pinned from the start.
const LINKS_OF_FIXED_CQ: std::ops::RangeInclusive<usize> = 256..=8192;
/// For how long the endpoint does with fewer QPs, once the device has refused one.
const AFTERMATH: Duration = Duration::from_secs(10);
/// For how long after that even busy links give way.
const URGENCY: Duration = Duration::from_secs(1);

/// How many QPs the endpoint had when the device refused a link.
#[derive(Clone, Copy)]
struct Shortage {
    qps: usize,
    when: Instant,
}

/// The device's limits, and how much of each is in use.
pub(crate) struct Capacity {
    /// This rank's share of the device's QPs. The rest is left to the node's other ranks and programs.
    pub(crate) most_qps: usize,
    pub(crate) qps: usize,
    pub(crate) most_cqes: usize,
    /// The CQEs that could be outstanding at once.
    pub(crate) cqes: usize,
    /// The length of the SRQ, or 0 without one.
    pub(crate) most_buffers: usize,
    /// The SRQ's buffers that links have started with, and those that they have been lent since.
    pub(crate) granted: usize,
    pub(crate) lent: usize,
    cqes_of_link: usize,
    shortage: Option<Shortage>,
}

fn links_within(options: &Options, bounds: std::ops::RangeInclusive<usize>) -> usize {
    (options.ranks as usize).clamp(*bounds.start(), *bounds.end())
}

impl Capacity {
    /// The capacity of a device with a CQ that can grow, and with an SRQ if it offers one and the options allow it.
    pub(crate) fn new(limits: &sys::ibv_device_attr, options: &Options) -> Self {
        let links = links_within(options, LINKS);
        let share = limits.max_qp as usize * 3 / 4 / options.local_ranks.count as usize;
        // Drivers add an entry of their own. Some then round up to a power of two, and some refuse their maximum.
        let buffers =
            (2 * INITIAL_RX_DEPTH * links).next_power_of_two().min(limits.max_srq_wr as usize);
        let has_srq = options.uses_srq && limits.max_srq > 0 && buffers > 2 * SLAB;
        Self {
            most_qps: share.clamp(2, links),
            qps: 0,
            most_cqes: limits.max_cqe as usize,
            cqes: 0,
            most_buffers: if has_srq { buffers - 1 } else { 0 },
            granted: 0,
            lent: 0,
            cqes_of_link: 2 * options.depth,
            shortage: None,
        }
    }

    /// Notes that the CQ cannot grow, and returns the length to give it.
    pub(crate) fn fix_cq(&mut self, options: &Options) -> usize {
        let links = links_within(options, LINKS_OF_FIXED_CQ).min(2 * self.most_qps);
        self.most_cqes = self.most_cqes.min((links * self.cqes_of_link).next_power_of_two() - 1);
        self.most_cqes
    }

    /// The buffers that the SRQ must own, for each credit to stand for one that is posted.
    pub(crate) fn buffers_needed(&self) -> usize {
        if self.most_buffers == 0 { 0 } else { self.granted + self.lent + REFILL }
    }

    /// Whether a busy peer may have `count` more buffers of the SRQ.
    pub(crate) fn can_lend(&self, count: usize) -> bool {
        self.lent + count <= (LENDABLE + self.granted).min(self.most_buffers / 2)
    }

    /// Notes that a link has been refused for want of something that links hold.
    pub(crate) fn note_shortage(&mut self, now: Instant) {
        self.shortage = Some(Shortage { qps: self.qps, when: now });
    }

    /// Whether a link waits for what others hold.
    pub(crate) fn is_urgent(&self, now: Instant) -> bool {
        self.shortage.is_some_and(|shortage| now < shortage.when + URGENCY)
    }

    /// How many links should give way, so that the control thread has room for new ones while the program computes.
    pub(crate) fn excess(&self, now: Instant) -> usize {
        let shortage = self.shortage.filter(|shortage| now < shortage.when + AFTERMATH);
        let most_qps =
            shortage.map_or(self.most_qps, |shortage| self.most_qps.min(shortage.qps * 3 / 4));
        let beyond = |used: usize, most: usize| used.saturating_sub(most - most / 8);
        let for_cq = beyond(self.cqes, self.most_cqes).div_ceil(self.cqes_of_link);
        let whole_slabs = self.most_buffers / SLAB * SLAB;
        let for_srq = beyond(self.buffers_needed(), whole_slabs).div_ceil(INITIAL_RX_DEPTH);
        self.qps.saturating_sub(most_qps).max(for_cq).max(for_srq)
    }
}

#[cfg(test)]
mod tests {
    use matchwire_transport::LocalRanks;

    use super::*;

    fn job(ranks: u32, count: u32) -> Options {
        let local_ranks = LocalRanks { index: 0, count };
        Options { ranks, local_ranks, depth: 64, uses_srq: true, ..Options::default() }
    }

    fn connectx() -> sys::ibv_device_attr {
        sys::ibv_device_attr {
            max_qp: 131_072,
            max_cqe: 4_194_303,
            max_srq: 8_388_608,
            max_srq_wr: 32_767,
            ..Default::default()
        }
    }

    #[test]
    fn the_ranks_of_a_node_leave_a_quarter_of_the_qps_and_links_beyond_that_give_way() {
        let now = Instant::now();
        let mut capacity = Capacity::new(&connectx(), &job(128_000, 128));
        assert_eq!(capacity.most_qps, 768);
        capacity.qps = 770;
        assert_eq!((capacity.excess(now), capacity.is_urgent(now)), (2, false));
        capacity.qps = 100;
        capacity.note_shortage(now);
        assert_eq!((capacity.excess(now), capacity.is_urgent(now)), (25, true));
        assert_eq!(capacity.excess(now + AFTERMATH), 0);
    }

    #[test]
    fn a_cq_that_cannot_grow_is_sized_from_the_job() {
        let length = |ranks| Capacity::new(&connectx(), &job(ranks, 1)).fix_cq(&job(ranks, 1));
        assert_eq!([2, 2000, 128_000].map(length), [32_767, 262_143, 1_048_575]);
    }

    #[test]
    fn the_srq_is_shorter_than_the_devices_limit_and_lends_to_any_number_of_peers() {
        let mut capacity = Capacity::new(&connectx(), &job(2, 1));
        assert_eq!(capacity.most_buffers, 32_766);
        for peers in [1, 48, 1000] {
            capacity.granted = peers * INITIAL_RX_DEPTH;
            assert!(capacity.can_lend(LENDABLE));
        }
    }
}
