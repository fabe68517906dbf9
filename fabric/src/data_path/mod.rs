//! The state of the data path, which both threads use under one lock.

mod completions;
mod delivery;
mod lifecycle;
mod seals;
mod sending;
mod transfers;

use std::collections::VecDeque;

pub(crate) use delivery::Undelivered;
use hashbrown::HashMap;
use matchwire_transport::{Event, Fence, LinkId, Registrations, Result, WrId, wireup::Mailbox};
use seals::Seals;

use crate::{
    attributes::Copier,
    endpoint::FiEndpoint,
    link::Link,
    memory::MemoryRegion,
    pool::{Pool, RequestId},
    segment_mrs::SegmentMrs,
    shared::Order,
    sys,
};

/// Where the bytes of an event are.
pub(crate) enum Store {
    Nowhere,
    Receive(RequestId),
    Fetched(RequestId),
    /// A frame that had to wait, and so gave up its receive.
    Copy(Vec<u8>),
}

pub(crate) enum ReadyKind {
    Frame,
    Done(WrId),
    Other(Box<Event<'static>>),
}

/// The bytes of the event that the core was last given.
struct Loan {
    link: LinkId,
    store: Store,
}

/// An event that waits for the core.
pub(crate) struct Ready {
    pub(crate) link: LinkId,
    pub(crate) kind: ReadyKind,
    pub(crate) store: Store,
    pub(crate) len: usize,
}

pub(crate) struct DataPath {
    pub(crate) links: Vec<Option<Link>>,
    pub(crate) ready: VecDeque<Ready>,
    /// How many entries have ever been popped from `ready`.
    given: u64,
    /// By link id: how many entries had ever been pushed to `ready` when a link with that id was
    /// last closed. The core is not given that link's entries up to there.
    closed_at: Vec<u64>,
    /// The links that were last found to have something on its way.
    unflushed: Vec<LinkId>,
    /// Whether the core must be woken, though there is no event for it.
    pub(crate) must_wake_core: bool,
    /// The bytes that the core may be reading.
    lent: Loan,
    /// Links with something that the provider has yet to take.
    stalled: Vec<LinkId>,
    /// The links in `Phase::Ending`.
    pub(crate) ending: Vec<LinkId>,
    /// The receives that the provider has refused.
    pub(crate) unposted: Vec<RequestId>,
    /// Whether the core has been refused for a shortage whose end no completion will announce.
    pub(crate) is_congested: bool,
    /// Where the next frame is put together.
    draft: RequestId,
    spare_copies: Vec<Vec<u8>>,
    pub(crate) own_address: Option<sys::fi_addr_t>,
    /// By name, each peer's entry in the AV, and how many links use it.
    pub(crate) names: HashMap<[u8; crate::endpoint::NAME], (sys::fi_addr_t, usize)>,
    /// Whether libfabric's endpoint must not be used any more.
    is_shut: bool,
    agent: Mailbox<Order>,
    pub(crate) seals: Seals,
    pub(crate) arenas: Registrations<MemoryRegion>,
    /// The MRs through which peers write to arenas.
    pub(crate) sinks: Registrations<MemoryRegion>,
    /// Present once a peer has been given a pin to write to: the fences of the links that have ended since. A driver
    /// may give a new pin the rkey of an old one, so there is none until those have passed.
    pub(crate) pin_fences: Option<Vec<Fence>>,
    pub(crate) segment_mrs: SegmentMrs,
    pub(crate) pool: Pool,
    pub(crate) endpoint: FiEndpoint,
}

// SAFETY: it owns all that it points to, and its domain lets one thread at a time in.
unsafe impl Send for DataPath {}

impl DataPath {
    pub(crate) fn new(endpoint: FiEndpoint, agent: Mailbox<Order>) -> Result<Self> {
        let seals = Seals::new(&endpoint)?;
        let mut pool = Pool::default();
        let unposted =
            (0..endpoint.attrs.receives).map(|_| pool.demand(&endpoint)).collect::<Result<_>>()?;
        let draft = pool.demand(&endpoint)?;
        let mut data_path = Self {
            links: Vec::new(),
            ready: VecDeque::new(),
            given: 0,
            closed_at: Vec::new(),
            unflushed: Vec::new(),
            must_wake_core: false,
            lent: Loan { link: LinkId(0), store: Store::Nowhere },
            stalled: Vec::new(),
            ending: Vec::new(),
            unposted,
            is_congested: false,
            draft,
            spare_copies: Vec::new(),
            own_address: None,
            names: HashMap::new(),
            is_shut: false,
            agent,
            seals,
            arenas: Registrations::default(),
            sinks: Registrations::default(),
            pin_fences: None,
            segment_mrs: SegmentMrs::default(),
            pool,
            endpoint,
        };
        data_path.retry();
        Ok(data_path)
    }

    #[inline(always)]
    pub(crate) fn link(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.get_mut(id.0 as usize)?.as_mut()
    }

    /// Whether something waits for the provider to have room, which nothing will announce.
    #[inline(always)]
    pub(crate) fn is_stalled(&self) -> bool {
        !self.stalled.is_empty() || !self.unposted.is_empty()
    }

    pub(crate) fn stall(&mut self, id: LinkId) {
        if self.link(id).is_some_and(|link| !std::mem::replace(&mut link.is_stalled, true)) {
            self.stalled.push(id);
        }
    }

    /// Does the chores of each second.
    pub(crate) fn tick(&mut self) {
        self.arenas.sweep();
        self.sinks.sweep();
        self.segment_mrs.unfenced_peers.tick();
        self.endpoint.discard_events();
    }

    #[cold]
    fn retry(&mut self) {
        for request in std::mem::take(&mut self.unposted) {
            self.repost(request);
        }
        for id in std::mem::take(&mut self.stalled) {
            if let Some(link) = self.link(id) {
                link.is_stalled = false;
            }
            self.push(id);
        }
    }
}

impl Drop for DataPath {
    /// Most providers want the endpoint closed before the memory that it uses, and the rest refuse.
    fn drop(&mut self) {
        self.endpoint.fid_ep.close();
        // Such a peer may answer a read by writing to its buffer, whenever it next runs.
        if self.endpoint.attrs.copier == Copier::Peer {
            self.pool.quarantine_transfers();
        }
    }
}
