//! The data path, on the application's thread: the table of links, and the buffers that they share.
//!
//! `posting` fills the send queues, `polling` turns CQEs into the core's events, and `teardown` stops a
//! QP before its memory is used again. `striping` does the first two for the further QPs of rails. `keepalive`
//! finds silent peers, and `parking` frees the QPs of idle ones.

mod event_queue;
mod keepalive;
mod parking;
mod polling;
mod posting;
mod qp_index;
mod refill;
mod striping;
mod teardown;

use std::{collections::VecDeque, sync::Arc, time::Instant};

use event_queue::{EventQueue, NO_LINK, Ready, ReadyKind};
use matchwire_transport::{Connection, Event, Fence, LinkId, Result, wireup::Mailbox};
use qp_index::QpIndex;

use crate::{
    agent::Order,
    batch::Batch,
    completions::CQE_BATCH,
    device::Device,
    link::Link,
    memory::{Buffer, Slab},
    qp::QpResources,
    rails::{Outcome, Rails},
    sys,
};

const SEND_BUFFERS: usize = 128;

/// A buffer that the core may be reading.
#[derive(Clone, Copy)]
struct EventBuffer {
    link: LinkId,
    buffer: Buffer,
    is_receive: bool,
}

/// A QP that no link has any more, which is kept while CQEs may still come for it.
struct Lingering {
    until: Instant,
    /// The link that has given it up, and lives on.
    parked: Option<LinkId>,
    resources: Arc<QpResources>,
}

pub(crate) struct DataPath {
    links: Vec<Option<Link>>,
    qp_index: QpIndex,
    ready: EventQueue,
    /// The links that were last found to have WRs under way.
    links_in_flight: Vec<LinkId>,
    /// Send buffers that a QP which did not flush may touch until it has been destroyed.
    quarantined: Vec<(Fence, Buffer)>,
    /// The buffer of the event that the core was last given.
    lent: Option<EventBuffer>,
    refill: refill::Refill,
    completions: [sys::ibv_wc; CQE_BATCH],
    /// Links that have failed or been abandoned, and are not yet stopped.
    failed: Vec<LinkId>,
    lingering: VecDeque<Lingering>,
    pub(crate) parking: parking::ParkingState,
    rota: keepalive::Rota,
    /// The links whose lanes may have something under way.
    striping: Vec<LinkId>,
    lane_outcomes: Vec<Outcome>,
    pub(crate) lane_counts: striping::LaneCounts,
    rails: Arc<Rails>,
    batch: Batch,
    batched_for: Option<LinkId>,
    /// Whether WRs are held back, to be posted as one chain.
    pub(crate) is_batching: bool,
    /// The send buffers that no WR uses.
    free: Vec<Buffer>,
    _sends: Slab,
    agent: Mailbox<Order>,
    device: Arc<Device>,
}

impl DataPath {
    pub(crate) fn new(
        device: Arc<Device>,
        rails: Arc<Rails>,
        agent: Mailbox<Order>,
    ) -> Result<Self> {
        let sends = Slab::new(&device, SEND_BUFFERS)?;
        let free = sends.buffers().collect();
        Ok(Self {
            links: Vec::new(),
            qp_index: QpIndex::new(),
            ready: EventQueue::default(),
            links_in_flight: Vec::new(),
            quarantined: Vec::new(),
            lent: None,
            refill: refill::Refill::default(),
            completions: Default::default(),
            failed: Vec::new(),
            lingering: VecDeque::new(),
            parking: parking::ParkingState::default(),
            rota: keepalive::Rota::default(),
            striping: Vec::new(),
            lane_outcomes: Vec::new(),
            lane_counts: striping::LaneCounts::default(),
            rails,
            batch: Batch::default(),
            batched_for: None,
            is_batching: false,
            free,
            _sends: sends,
            agent,
            device,
        })
    }

    #[inline]
    pub(crate) fn link(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.get_mut(id.0 as usize)?.as_mut()
    }

    pub(crate) fn add(&mut self, id: LinkId, link: Link) {
        self.links.resize_with(self.links.len().max(id.0 as usize + 1), || None);
        self.qp_index.insert(link.resources.qp.number, id);
        self.links[id.0 as usize] = Some(link);
    }

    #[cold]
    fn report_on(&mut self, link: LinkId, event: Event<'static>) {
        self.ready.push(Ready { link, buffer: None, len: 0, kind: ReadyKind::Other(event.into()) });
    }

    /// Tells the core of a link, and then of what has already happened on it.
    pub(crate) fn open(&mut self, connection: Box<Connection>) {
        let id = connection.link;
        let Some(link) = self.link(id) else { return };
        let frames = link.unopened.take().map_or_else(Vec::new, |unopened| unopened.frames);
        if link.failure.is_some() {
            self.failed.push(id);
        }
        self.report_on(NO_LINK, Event::Connected(connection));
        for (buffer, len) in frames {
            self.ready.push(Ready { link: id, buffer: Some(buffer), len, kind: ReadyKind::Frame });
        }
    }

    /// Has the next poll remove a link that was never opened.
    pub(crate) fn abandon(&mut self, id: LinkId) {
        if let Some(unopened) = self.link(id).and_then(|link| link.unopened.as_mut()) {
            unopened.is_abandoned = true;
            self.failed.push(id);
        }
    }

    /// Records a link's first failure. The next poll stops its QP, and reports the loss.
    pub(crate) fn fail(&mut self, id: LinkId, reason: String) {
        if let Some(link) = self.link(id).filter(|link| link.failure.is_none()) {
            link.failure = Some(reason);
            self.failed.push(id);
        } else if let Some(parked) = self.parking.parked.get_mut(&id) {
            parked.failure = Some(reason);
            self.failed.push(id);
        }
    }
}
