//! Posting WRs to the links' send queues, and the keepalives that find out how far those have got.

use std::time::Instant;

use matchwire_transport::{Bytes, LinkId, Payload, Room, WrId};

use super::DataPath;
use crate::{
    batch::{LocalData, WrCounts, WrKind},
    link::LivenessProbe,
    memory::Buffer,
};

/// The last of the send buffers go only to links that have next to none, so that silent peers cannot
/// hold them all.
const RESERVED_BUFFERS: usize = 48;

impl DataPath {
    /// The buffer that the next WR will use, if the link has room for a WR.
    #[inline]
    pub(crate) fn next_buffer(&mut self, id: LinkId) -> Option<Buffer> {
        // Posting a chain frees its inline buffers, so another link's must go before one is chosen.
        if self.batched_for.is_some_and(|other| other != id) {
            self.post();
        }
        let is_scarce = self.free.len() <= RESERVED_BUFFERS;
        self.wanted_link(id)
            .filter(|link| link.has_room() && (!is_scarce || link.outstanding.len() < 2))?;
        self.free.last().copied()
    }

    /// Sends a frame that fits in a WQE, if the link has room and credit and WRs are not being chained.
    #[inline(always)]
    pub(crate) fn send_inline(
        &mut self,
        id: LinkId,
        header: &[u64; 3],
        payload: Payload<'_>,
    ) -> bool {
        let len = size_of_val(header) + payload.len();
        if let Some(Some(link)) = self.links.get_mut(id.0 as usize)
            && len <= link.inline
            && link.has_credit()
            && link.has_room()
            && !self.is_batching
            && let Some(&buffer) = self.free.last()
        {
            // SAFETY: the buffer is free, holds any frame, and is in a slab that this keeps.
            let (room, sge) =
                unsafe { (Room::from_raw(Bytes { ptr: buffer.ptr(), len }), buffer.sge(len)) };
            room.put_words(header).copy_from(payload);
            if !self.batch.post_inline(link, sge) {
                std::hint::cold_path();
                self.failed.push(id);
            }
            return true;
        }
        false
    }

    pub(crate) fn wr_counts(&self) -> WrCounts {
        self.batch.wr_counts
    }

    /// Queues a WR on a link that has room.
    #[inline(always)]
    pub(crate) fn submit(
        &mut self,
        id: LinkId,
        wr: WrKind,
        data: LocalData<'_>,
        wr_id: Option<WrId>,
    ) {
        if self.batched_for.is_some_and(|other| other != id) {
            self.post();
        }
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return };
        self.batch.add(link, &mut self.free, wr, data, wr_id);
        let is_held = self.is_batching && !self.batch.is_full();
        self.batched_for = is_held.then_some(id);
        if !is_held && !self.batch.post(link, &mut self.free) {
            self.failed.push(id);
        }
    }

    pub(crate) fn post(&mut self) {
        if let Some(id) = self.batched_for.take()
            && let Some(Some(link)) = self.links.get_mut(id.0 as usize)
            && !self.batch.post(link, &mut self.free)
        {
            self.failed.push(id);
        }
    }

    #[inline(never)]
    pub(super) fn submit_empty(&mut self, id: LinkId, wr: WrKind) {
        self.submit(id, wr, LocalData::Sges(&[]), None);
    }

    /// Finds out whether a link's peer is there. On a link that has no room, the WRs in flight do that.
    pub(crate) fn post_keepalive(&mut self, id: LinkId) {
        if self.link(id).is_some_and(|link| link.has_room()) {
            self.submit_empty(id, WrKind::Keepalive);
        }
    }

    /// Whether a link has WRs under way. If so, a completion will report the last of them.
    pub(super) fn has_wrs_in_flight(&mut self, id: LinkId) -> bool {
        if self.link(id).is_some_and(|link| link.signalled < link.posted && link.has_room()) {
            self.submit_empty(id, WrKind::Keepalive);
        }
        self.link(id).is_some_and(|link| !link.is_idle() && link.failure.is_none())
    }

    /// Whether every link's WRs have completed.
    pub(crate) fn is_flushed(&mut self) -> bool {
        while let Some(&id) = self.links_in_flight.last() {
            if self.has_wrs_in_flight(id) {
                return false;
            }
            self.links_in_flight.pop();
        }
        let ids = (0..self.links.len() as u32).map(LinkId);
        self.links_in_flight = ids.filter(|&id| self.has_wrs_in_flight(id)).collect();
        self.links_in_flight.is_empty()
    }

    /// Whether the peer's QP has acknowledged a keepalive that was posted after `since`.
    pub(crate) fn is_confirmed(&mut self, id: LinkId, since: Instant) -> bool {
        let Some(link) = self.wanted_link(id).filter(|link| link.failure.is_none()) else {
            return false;
        };
        if let Some(check) = link.probe.filter(|check| check.asked >= since) {
            return link.completed > check.number;
        }
        if link.has_room() && link.probe.is_none_or(|check| link.completed > check.number) {
            link.probe = Some(LivenessProbe { asked: Instant::now(), number: link.posted });
            self.submit_empty(id, WrKind::Keepalive);
        }
        false
    }
}
