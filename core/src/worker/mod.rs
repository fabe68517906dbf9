//! The worker: the one part of an endpoint that sees every layer.
//!
//! It makes progress, and it alone tells the layers of a frame, a completed WR, a lost peer, a cancel, a
//! dropped handle or a close. It also passes on their [upcalls](crate::context::Upcall).

mod cancel;
mod closing;
mod collectives;
mod dispatch;
mod drops;
mod facade;
mod messages;
mod no_senders;
mod one_sided;
mod peer_events;
mod peers;
mod progress;
pub(crate) mod report;
mod statistics;
mod triggers;
mod wait;

use std::sync::Arc;

pub(crate) use cancel::{Overtime, as_timed_out};
pub(crate) use closing::Closing;
pub(crate) use drops::{Chore, DroppedRequest};
use matchwire_transport::random;
pub use messages::Destination;
pub use peer_events::PeerEvent;
pub(crate) use peer_events::ReaderId;
pub use statistics::Statistics;
pub use triggers::Deferred;

use crate::{
    Channel, Match, Result,
    coll::Collectives,
    conn::{Connections, PeerTable},
    context::Context,
    drop_queue::{DropQueue, DropSignal},
    request::{RequestTable, State},
    rma::Rma,
    setup::{Config, Host, Setup},
    tag::TagLayer,
};

pub struct Worker {
    cx: Context,
    tag: TagLayer,
    rma: Rma,
    coll: Collectives,
    triggers: triggers::Triggers,
    peer_events: peer_events::PeerEvents,
    dropped_requests: Arc<DropQueue<DroppedRequest>>,
    /// The channel that a receive last found in use, unless anything has been dropped since.
    checked_channel: Channel,
    chores: Arc<DropQueue<Chore>>,
    /// What dropped handles have left unfinished, which is tried again at each tick.
    leftovers: Vec<drops::Leftover>,
    pace: wait::Pace,
    /// When the next tick is due, while any layer wants them.
    next_tick: Option<std::time::Instant>,
    /// What the other ranks have been told, once closing has had to wait.
    shutdown: Option<closing::Unstarted>,
    /// Whether closing last found that what had completed was still on its way.
    is_unflushed: bool,
    /// Whether a future may be asleep in a receive from any source.
    has_sleeping_wildcards: bool,
    /// What a blocking probe is looking for, for a stall report.
    probing: Option<Match>,
}

// SAFETY: a raw pointer that outlives a call points into memory that the worker keeps alive. All others
// belong to a call or a scope, and neither leaves its thread.
unsafe impl Send for Worker {}

impl Worker {
    pub(crate) fn new(setup: Setup) -> Result<Self> {
        let Setup { config, admission, size, directory, providers, mut connector, host } = setup;
        // Random, so that a handle from another endpoint is refused instead of being misread.
        let stamp = u32::from_le_bytes(random()?) >> 1 | 1;
        let waker = providers.iter().find_map(|provider| provider.as_provider().waker());
        let drops = DropSignal::new(waker);
        let signal = drops.clone();
        connector.set_waker(Box::new(move || signal.raise()));
        let peers = PeerTable::new(admission.id, size, stamp);
        let conn = Connections::new(peers, providers, connector, directory, &config);
        let requests = RequestTable::new(stamp, config.traces);
        let mut cx = Context::new(requests, conn, config, host, drops);
        Ok(Self {
            tag: TagLayer::new(&cx, admission.budget),
            rma: Rma::new(&mut cx),
            coll: Collectives::new(&cx),
            triggers: triggers::Triggers::default(),
            peer_events: peer_events::PeerEvents::default(),
            dropped_requests: DropQueue::new(&cx.drops),
            checked_channel: Channel::default(),
            chores: DropQueue::new(&cx.drops),
            leftovers: Vec::new(),
            pace: wait::Pace::new(&mut cx),
            next_tick: None,
            shutdown: None,
            is_unflushed: false,
            has_sleeping_wildcards: false,
            probing: None,
            cx,
        })
    }

    #[inline(always)]
    pub(crate) fn requests(&self) -> &RequestTable {
        &self.cx.requests
    }

    #[inline(always)]
    pub(crate) fn requests_mut(&mut self) -> &mut RequestTable {
        &mut self.cx.requests
    }

    #[inline(always)]
    pub(crate) fn conn(&self) -> &Connections {
        &self.cx.conn
    }

    #[inline(always)]
    pub(crate) fn config(&self) -> &Config {
        &self.cx.config
    }

    #[inline(always)]
    pub(crate) fn host(&self) -> &dyn Host {
        &*self.cx.host
    }

    /// Whether it has begun to close, so that no receive will be posted any more.
    #[inline(always)]
    pub(crate) fn is_closing(&self) -> bool {
        self.tag.receiver.is_closing()
    }

    /// Whether every link has been ended.
    pub(crate) fn is_closed(&self) -> bool {
        self.cx.conn.is_closed()
    }

    /// Panics if the layers' tables disagree. It takes time in proportion to the square of their sizes.
    pub(crate) fn check_invariants(&self) {
        let Self { cx, tag, rma, triggers, .. } = self;
        cx.requests.check_invariants();
        tag.check_invariants(cx);
        rma.check_invariants(cx);
        let triggered = cx.requests.iter().filter(|it| matches!(it.state, State::Triggered));
        assert_eq!(triggered.count(), triggers.len(), "the triggered operations");
        for request in cx.requests.iter() {
            let is_retired = matches!(request.state, State::MultiRecv(it) if !it.is_posted);
            let needs_peer = request.state.is_open() && !is_retired;
            let is_lost = cx.conn.peers().lost(request.envelope.peer).is_some();
            assert!(!(needs_peer && is_lost), "a request waits for a lost peer");
        }
    }
}

impl AsRef<Connections> for Worker {
    fn as_ref(&self) -> &Connections {
        &self.cx.conn
    }
}

impl AsMut<Connections> for Worker {
    fn as_mut(&mut self) -> &mut Connections {
        &mut self.cx.conn
    }
}
