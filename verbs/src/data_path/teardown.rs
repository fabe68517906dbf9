//! Ending a link: its QP is drained and flushed, or else the memory that it can reach is quarantined.

use std::{
    sync::atomic::{Ordering, fence},
    time::{Duration, Instant},
};

use matchwire_transport::{Event, Fence, LinkId};

use super::{DataPath, EventBuffer, Lingering, event_queue::NO_LINK};
use crate::{agent::Order, batch::WrKind, link::Link, retries::Retries};

/// The longest that a QP which is being disconnected may go without an acknowledgement, before its sends are given
/// up. Within that, it is allowed one lost packet.
const LONGEST_DRAIN: Duration = Duration::from_secs(5);
/// How long a QP is kept after its flush, since destroying it would erase the CQE of an SRQ receive
/// that it was still filling.
const QP_LINGER: Duration = Duration::from_millis(20);
/// How long a QP in the error state may take to flush, before its memory is quarantined.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

impl DataPath {
    /// Has the agent tell the peer of no further QP, and takes any that it has been told of.
    fn begin_ending(&mut self, id: LinkId, add_new_links: &mut impl FnMut(&mut Self)) {
        let parked = self.parking.parked.get(&id).map(|parked| parked.is_ending.clone());
        if let Some(is_ending) = parked.or_else(|| Some(self.link(id)?.is_ending.clone())) {
            is_ending.store(true, Ordering::SeqCst);
            fence(Ordering::SeqCst);
            add_new_links(self);
        }
    }

    /// Waits for a link's sends to be acknowledged, since stopping its QP would discard them. The
    /// peer's device does that without its process.
    fn drain(&mut self, id: LinkId, add_new_links: &mut impl FnMut(&mut Self)) {
        self.post();
        let timeout =
            LONGEST_DRAIN.min(Retries::lasting(self.device.options.keepalive).pause() * 3 / 2);
        let mut completed = None;
        let mut since = Instant::now();
        while self.has_wrs_in_flight(id) && since.elapsed() < timeout {
            self.take_completions(add_new_links);
            let now_completed = self.link(id).map(|link| link.completed);
            if std::mem::replace(&mut completed, now_completed) != now_completed {
                since = Instant::now();
            }
        }
    }

    /// Moves a link's QP to the error state and takes all its CQEs, after which it touches no
    /// memory.
    fn stop(&mut self, id: LinkId, add_new_links: &mut impl FnMut(&mut Self)) {
        self.post();
        let Some(link) = self.link(id).filter(|link| !link.is_stopped) else { return };
        link.is_stopped = true;
        link.failure.get_or_insert_default();
        link.lanes = None;
        link.resources.ends.close();
        if !link.resources.qp.stop() {
            return self.take_completions(add_new_links);
        }
        self.submit_empty(id, WrKind::Keepalive);
        self.post();
        let start = Instant::now();
        while self.link(id).is_some_and(|link| !link.is_idle()) && start.elapsed() < FLUSH_TIMEOUT {
            self.take_completions(add_new_links);
        }
        self.take_completions(add_new_links);
        if let Some(link) = self.link(id) {
            link.has_flushed = link.is_idle();
        }
    }

    /// Stops a link that has failed, and reports its loss. One that has not been opened waits for that, unless it
    /// has been abandoned.
    #[cold]
    pub(super) fn lose(&mut self, id: LinkId, add_new_links: &mut impl FnMut(&mut Self)) {
        if let Some(reason) =
            self.parking.parked.get_mut(&id).and_then(|parked| parked.failure.take())
        {
            self.take_all_completions(add_new_links);
            return self.report_on(id, Event::Lost(id, reason));
        }
        let Some(link) = self.link(id).filter(|link| !link.is_stopped) else { return };
        if let Some(unopened) = &link.unopened {
            if unopened.is_abandoned {
                self.remove(id, add_new_links);
            }
            return;
        }
        let Some(reason) = link.failure.clone() else { return };
        self.begin_ending(id, add_new_links);
        self.stop(id, add_new_links);
        self.report_on(id, Event::Lost(id, reason));
    }

    /// Ends a link, and drops the events of it that the core has not taken. If its QP has not
    /// flushed, returns a fence that passes when the QP is destroyed.
    pub(crate) fn remove(
        &mut self,
        id: LinkId,
        add_new_links: &mut impl FnMut(&mut Self),
    ) -> Option<Fence> {
        self.begin_ending(id, add_new_links);
        self.drain(id, add_new_links);
        self.stop(id, add_new_links);
        if let Some(lent) = self.lent.take_if(|lent| lent.link == id) {
            self.recycle(lent);
        }
        for former in &mut self.lingering {
            former.parked.take_if(|parked| *parked == id);
        }
        if self.parking.parked.remove(&id).is_some() {
            self.ready.discard(id, self.links.len());
            self.agent.order(Order::Removed(id));
        }
        let link = self.links.get_mut(id.0 as usize)?.take()?;
        self.ready.discard(id, self.links.len());
        self.qp_index.remove(link.resources.qp.number);
        for &(buffer, _) in link.unopened.iter().flat_map(|unopened| &unopened.frames) {
            self.recycle(EventBuffer { link: NO_LINK, buffer, is_receive: true });
        }
        let fence = self.retire(link);
        self.agent.order(Order::Removed(id));
        fence
    }

    /// Lets a flushed QP linger, or else quarantines its send buffers until it has been destroyed.
    fn retire(&mut self, link: Link) -> Option<Fence> {
        if link.has_flushed {
            let until = Instant::now() + QP_LINGER;
            self.lingering.push_back(Lingering { until, parked: None, resources: link.resources });
            return None;
        }
        let fence = link.resources.qp.destruction.clone();
        let buffers = link.outstanding.iter().filter_map(|wr| wr.buffer);
        self.quarantined.extend(buffers.map(|buffer| (fence.clone(), buffer)));
        Some(fence)
    }

    /// Frees the buffers of QPs that have been destroyed since they failed to flush.
    pub(crate) fn recover_buffers(&mut self) {
        let recovered = self.quarantined.extract_if(.., |(fence, _)| fence.has_passed());
        self.free.extend(recovered.map(|(_, buffer)| buffer));
    }
}
