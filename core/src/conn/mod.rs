//! The peers of an endpoint and the links to them. This is the only layer that tells shm from a network.
//!
//! A [`Link`] is what is kept for a peer that is in use: its credit, its control frames and its counters.
//! All three belong to the peer, and not to the [`Path`](link::Path) that carries them, which is an shm channel or a
//! provider's connection such as a QP. Frames leave through a [`LinkTx`], and come in through a [`LinkRx`] or as an
//! [`Event`].

mod access;
mod backlog;
mod bulk;
mod credit;
mod frame;
mod hazards;
mod history;
mod lifecycle;
mod link;
mod link_rx;
mod link_tx;
mod loans;
mod mapped;
mod mrs;
mod peer_map;
mod peers;
mod ping;
mod polling;
mod providers;
mod rdma;
mod shutdown;
mod sinks;
mod staging;
mod traffic;

use hashbrown::HashMap;
use matchwire_transport::{Board, Connector, EndpointId};

pub(crate) use backlog::BacklogRound;
pub(crate) use credit::{BudgetCache, NoCreditAction, RxCredits, TxCredits, charge};
pub(crate) use frame::{Control, Flags, Frame, Header, Kind, Violation};
pub(crate) use hazards::{CutPeer, LockHolderId, OwnerId};
pub(crate) use history::History;
pub(crate) use lifecycle::{Admitted, EndedLink, Loss, NewLink};
pub(crate) use link::Link;
pub(crate) use link_rx::{FrameConsumer, Frames, LinkRx};
pub(crate) use link_tx::{Blocked, LinkTx};
pub(crate) use loans::{Lease, LocalMemory, WINDOW};
pub(crate) use mapped::MapResult;
pub(crate) use matchwire_shm::{Fate, KeyRefusal, RevocationScan};
pub(crate) use mrs::Mr;
pub(crate) use peer_map::PeerMap;
pub(crate) use peers::PeerTable;
pub(crate) use ping::Errand;
pub(crate) use polling::{Event, NetworkId};
pub(crate) use rdma::{CopyMode, Purpose, TypedWrId};
pub(crate) use shutdown::{Labels, Shutdown};
pub(crate) use sinks::{ADVERTS, AdvertWords, Claimed};
pub use traffic::{Protocol, Tally, Traffic};

use crate::{
    Peer,
    setup::{AnyProvider, Config, Directory},
};

pub(crate) struct Connections {
    peers: PeerTable,
    /// It is dropped before the providers, whose agents may have work to finish.
    connector: Box<dyn Connector>,
    providers: providers::Providers,
    /// The peers whose shm channels are polled on every pass. Any other channel sets its ready bit.
    polled: Vec<Peer>,
    backlog: backlog::Backlog,
    /// Knows the addresses of the job's ranks, until the endpoint has left the job.
    directory: Option<Box<dyn Directory>>,
    /// External peers whose last connection attempt failed, with the time at which to forget that.
    failed_attempts: HashMap<EndpointId, std::time::Instant>,
    past_traffic: traffic::PastTraffic,
    acquaintances: access::Acquaintances,
    board: Board,
    eager_limit: usize,
    /// Whether every link has been ended, so that no other is taken.
    is_closed: bool,
}

impl Connections {
    pub(crate) fn new(
        peers: PeerTable,
        providers: Vec<AnyProvider>,
        connector: Box<dyn Connector>,
        directory: Option<Box<dyn Directory>>,
        config: &Config,
    ) -> Self {
        Self {
            acquaintances: access::Acquaintances::default(),
            board: connector.board(),
            connector,
            providers: providers::Providers::new(peers.id(), providers, config.register_from),
            peers,
            polled: Vec::new(),
            backlog: backlog::Backlog::default(),
            directory,
            failed_attempts: HashMap::new(),
            past_traffic: traffic::PastTraffic::default(),
            eager_limit: config.eager_limit,
            is_closed: false,
        }
    }

    #[inline(always)]
    pub(crate) fn peers(&self) -> &PeerTable {
        &self.peers
    }

    /// This endpoint's own handle.
    #[inline(always)]
    pub(crate) fn me(&self) -> Peer {
        self.peers.me()
    }

    /// What errors call a peer.
    pub(crate) fn name(&self, peer: Peer) -> String {
        self.peers.name(peer)
    }

    /// The link with a peer, if the handle is valid and the peer is in use and not lost.
    #[inline(always)]
    pub(crate) fn link(&self, peer: Peer) -> Option<&Link> {
        self.peers.link(peer)
    }

    #[inline(always)]
    pub(crate) fn link_mut(&mut self, peer: Peer) -> Option<&mut Link> {
        self.peers.link_mut(peer)
    }

    /// The link with a peer that is known to have one, since its frame or its request is being handled.
    #[inline]
    #[track_caller]
    pub(crate) fn live_link(&mut self, peer: Peer) -> &mut Link {
        self.peers.link_mut(peer).expect("the peer has a link")
    }

    /// Whether frames can be sent to a peer without making a connection, or waiting for one.
    pub(crate) fn is_connected(&self, peer: Peer) -> bool {
        self.link(peer).is_some_and(Link::is_connected)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed
    }
}
