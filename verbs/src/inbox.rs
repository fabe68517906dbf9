//! What the agent tells the application's thread, and how it gets that thread's attention.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
    mpsc,
};

use matchwire_transport::{Connection, LinkId, wireup::EventFd};

use crate::{data_path::DataPath, link::Link, rails::LaneEvent};

/// A step in the life of a link. `Prepared` comes first, and then either `Opened` or `Abandoned`.
pub(crate) enum CmEvent {
    /// A QP is connected, and frames may arrive on it.
    Prepared(LinkId, Box<Link>),
    Opened(Box<Connection>),
    Abandoned(LinkId),
    /// The control connection has failed, which leaves only the QP to show whether the peer is there.
    Doubted(LinkId),
    Lost(LinkId, String),
    Lane(LinkId, LaneEvent),
}

pub(crate) struct Signals {
    pub(crate) application: EventFd,
    pub(crate) has_cm_events: AtomicBool,
    /// Whether the data path should post keepalives, and look at its quarantined buffers.
    pub(crate) has_ticked: AtomicBool,
}

impl Signals {
    pub(crate) fn raise(&self) {
        self.has_cm_events.store(true, Ordering::SeqCst);
        self.application.raise();
    }

    pub(crate) fn tick(&self) {
        self.has_ticked.store(true, Ordering::Relaxed);
        self.raise();
    }
}

/// The application's end of the queue of CM events.
pub(crate) struct Inbox {
    pub(crate) cm_events: mpsc::Receiver<CmEvent>,
    pub(crate) signals: Arc<Signals>,
}

impl Inbox {
    /// Hands the data path any CM events that are waiting.
    #[inline]
    pub(crate) fn add_new_links(&self, data_path: &mut DataPath) {
        if self.signals.has_cm_events.load(Ordering::Acquire) {
            self.take_cm_events(data_path);
        }
    }

    #[cold]
    fn take_cm_events(&self, data_path: &mut DataPath) {
        self.signals.has_cm_events.swap(false, Ordering::SeqCst);
        for event in self.cm_events.try_iter() {
            match event {
                CmEvent::Prepared(id, link) => data_path.add(id, *link),
                CmEvent::Opened(connection) => data_path.open(connection),
                CmEvent::Abandoned(id) => data_path.abandon(id),
                CmEvent::Doubted(id) => data_path.post_keepalive(id),
                CmEvent::Lane(id, event) => data_path.take_lane_event(id, event),
                CmEvent::Lost(id, reason) => data_path.fail(id, reason),
            }
        }
    }
}
