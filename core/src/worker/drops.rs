//! Cleans up after the handles that have been dropped away from their endpoint.

use std::sync::Arc;

use super::{Worker, report};
use crate::{
    Channel, OpId, Remote,
    buffer::Snapshot,
    drop_queue::{DropQueue, DropSignal},
    tag::Receiver,
    unwind,
};

/// Any other work that another thread leaves for the endpoint.
pub(crate) enum Chore {
    /// Detach the parts of a window that has been dropped.
    Detach(Vec<Remote>),
    PrintStallReport,
}

/// Work that nobody waits for. It returns whether it is done.
pub(super) type Leftover = Box<dyn FnMut(&mut Worker) -> bool + Send>;

/// The run of a prepared operation that has been dropped.
pub(crate) struct DroppedRequest {
    pub(crate) id: OpId,
    /// For a receive into a segment, what that held at the drop.
    pub(crate) snapshot: Option<Snapshot>,
}

impl Worker {
    pub(crate) fn dropped_requests(&self) -> &Arc<DropQueue<DroppedRequest>> {
        &self.dropped_requests
    }

    pub(crate) fn chores(&self) -> &Arc<DropQueue<Chore>> {
        &self.chores
    }

    /// Tries something now, and then at each tick until it is done.
    pub(crate) fn leave_unfinished(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> bool + Send + 'static,
    ) {
        if !attempt(self) {
            self.leftovers.push(Box::new(attempt));
        }
    }

    pub(crate) fn has_leftovers(&self) -> bool {
        !self.leftovers.is_empty()
    }

    pub(super) fn retry_leftovers(&mut self) {
        for mut attempt in std::mem::take(&mut self.leftovers) {
            if !attempt(self) {
                self.leftovers.push(attempt);
            }
        }
    }

    /// What another thread can wake the endpoint with.
    pub(crate) fn drop_signal(&self) -> &Arc<DropSignal> {
        &self.cx.drops
    }

    /// Cleans up after dropped handles, and returns whether there were any. That can end any request, so it
    /// is never called in the middle of one's transition, which is why no layer below can call it.
    #[inline]
    pub(crate) fn take_dropped(&mut self) -> bool {
        let any = self.cx.drops.is_raised();
        if any {
            unwind::or_abort(|| self.empty_drop_queues());
        }
        any
    }

    #[cold]
    fn empty_drop_queues(&mut self) {
        self.cx.drops.lower();
        self.checked_channel = Channel::default();
        let mut dropped = self.dropped_requests.take();
        // What one receive gives back may land in a later one, so all leave their segments first.
        for DroppedRequest { id, snapshot } in &mut dropped {
            if let Some(snapshot) = snapshot {
                Receiver::leave_segment(&mut self.cx.requests[id.index()], snapshot);
            }
        }
        for request in dropped {
            self.abandon(request.id.index());
        }
        self.tag.receiver.take_dropped(&mut self.cx);
        for chore in self.chores.take() {
            match chore {
                Chore::Detach(parts) => self.detach_parts(parts),
                Chore::PrintStallReport => report::print(&self.stall_report(None)),
            }
        }
        self.take_connector_events();
        self.rma.take_dropped(&mut self.cx);
        self.coll.take_dropped(&mut self.tag, &mut self.cx);
        self.dispatch_upcalls();
    }
}
