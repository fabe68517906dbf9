//! What the agent tells the application's thread, and how it gets that thread's attention.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
    mpsc,
};

use matchwire_transport::{Connection, LinkId, wireup::EventFd};

use crate::{data_path::DataPath, link::Link, parking::ParkingEvent, rails::LaneEvent};

/// A step in the life of a link. `Prepared` comes first, and then either `Opened` or `Abandoned`.
pub(crate) enum CmEvent {
    /// A QP is connected, and frames may arrive on it.
    Prepared(LinkId, Box<Link>),
    Opened(Box<Connection>),
    Abandoned(LinkId),
    /// The QP has had an error, or the control connection has failed. Only a WR can show whether the peer is there.
    Doubted(LinkId),
    Lost(LinkId, String),
    Lane(LinkId, LaneEvent),
    Parking(LinkId, ParkingEvent),
}

pub(crate) struct Signals {
    pub(crate) application: EventFd,
    pub(crate) has_cm_events: AtomicBool,
    /// Whether the data path should look at its quarantined buffers, its draining links, and the two below.
    pub(crate) has_chores: AtomicBool,
    /// Whether it should post keepalives.
    pub(crate) has_ticked: AtomicBool,
    /// Whether it should look for links that can give way.
    pub(crate) must_sweep: AtomicBool,
}

impl Signals {
    pub(crate) fn raise(&self) {
        self.has_cm_events.store(true, Ordering::SeqCst);
        self.application.raise();
    }

    pub(crate) fn ask_for_chores(&self) {
        self.has_chores.store(true, Ordering::Release);
        self.raise();
    }

    pub(crate) fn tick(&self) {
        self.has_ticked.store(true, Ordering::Relaxed);
        self.ask_for_chores();
    }

    pub(crate) fn sweep(&self) {
        self.must_sweep.store(true, Ordering::Relaxed);
        self.ask_for_chores();
    }
}

/// The agent's end of the queue of CM events.
pub(crate) struct Reporter {
    pub(crate) cm_events: mpsc::Sender<CmEvent>,
    pub(crate) signals: Arc<Signals>,
}

impl Reporter {
    pub(crate) fn report(&self, event: CmEvent) {
        let _ = self.cm_events.send(event);
        self.signals.raise();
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
                CmEvent::Doubted(id) => data_path.doubt(id),
                CmEvent::Parking(id, event) => {
                    data_path.take_parking_event(id, event);
                    // The core may be about to sleep, having just found that the link has no room.
                    self.signals.application.raise();
                }
                CmEvent::Lane(id, event) => data_path.take_lane_event(id, event),
                CmEvent::Lost(id, reason) => data_path.fail(id, reason),
            }
        }
        self.look_after_drains(data_path);
    }

    /// Has each poll do the chores, for as long as a link is on its way to being quiet.
    fn look_after_drains(&self, data_path: &DataPath) {
        if data_path.is_draining() {
            self.signals.has_chores.store(true, Ordering::Relaxed);
        }
    }

    #[cold]
    pub(crate) fn do_chores(&self, data_path: &mut DataPath) {
        self.signals.has_chores.swap(false, Ordering::Acquire);
        if self.signals.has_ticked.swap(false, Ordering::Relaxed) {
            data_path.tick(&mut |data_path| self.add_new_links(data_path));
        }
        if self.signals.must_sweep.swap(false, Ordering::Relaxed) {
            data_path.give_way();
        }
        data_path.advance_drains();
        data_path.recover_buffers();
        self.look_after_drains(data_path);
    }
}
