//! The receiving side: where receives and messages meet, and how a matched message's data lands.
//!
//! | File | Job |
//! |---|---|
//! | `matching` | Posts a receive, and offers a message to the posted queue |
//! | `unexpected` | Keeps the messages that have yet to be received |
//! | `expected` | Lands whole eager messages straight from the link, the common case |
//! | `eager`, `rendezvous`, `streamed`, `written` | Any other arrival of either protocol |
//! | `adverts` | Sends long receives ahead, for their senders to match |
//! | `soliciting` | Header credit, and asks senders that lack it for their messages |
//! | `landing` | Fills a matched receive, and ends it |
//! | `requeue` | Gives a message back when its receive is dropped |
//! | `withdrawal`, `tentative` | Undoes a match when its sender takes the message back |
//! | `persistent`, `probes`, `loopback` | Receives of many messages, probes, and sends to this endpoint |
//! | `ending`, `leftovers` | Cancels, deadlines, lost peers and closing |

mod adverts;
mod eager;
mod ending;
mod expected;
mod invariants;
mod landing;
mod leftovers;
mod loopback;
mod matching;
mod multi_recv;
mod probes;
mod rendezvous;
mod requeue;
mod soliciting;
mod streamed;
mod tentative;
mod unexpected;
mod withdrawal;
mod written;

use std::{collections::VecDeque, sync::Arc};

use hashbrown::HashMap;
use matchwire_transport::Budget;

pub(crate) use matching::{Refusal, SourceState};

use crate::{
    Channel, OpId, Peer,
    buffer::UnexpectedPool,
    conn::{BudgetCache, PeerMap},
    context::Context,
    drop_queue::DropQueue,
    matching::Posted,
    request::{ClaimId, RequestIndex},
};

pub(crate) struct Receiver {
    posted: Posted,
    unexpected: unexpected::UnexpectedQueue,
    /// Memory for the bytes of unexpected eager messages.
    unexpected_pool: UnexpectedPool,
    budget: BudgetCache,
    peers: PeerMap<Inbound>,
    tentative: tentative::TentativeMatches,
    probes: probes::Probes,
    loopback: loopback::Loopback,
    leftovers: leftovers::Leftovers,
    solicitor: soliciting::Solicitor,
    /// A new receive with this much room may be advertised. It is zero while there are holders to tell of each.
    notable_from: usize,
    /// While a peer's loss is handled, the receives to whose own memory it may go on writing.
    exposed_at_loss: Vec<OpId>,
    /// The failed receives whose borrowed memory a lost peer may still write to.
    fenced: Vec<ending::Fenced>,
    /// The peers whose withdrawals have been put off.
    withdrawing: Vec<Peer>,
    dropped_claims: Arc<DropQueue<ClaimId>>,
    /// Set once a receive has been prepared or a peer has begun to close. Only then need a new receive wait
    /// for a message that a dropped one gives back, or look at whether its source is closing.
    needs_slow_checks: bool,
    /// The group's channel whose messages were last found to be wanted, unless a group has since ended.
    wanted_channel: Option<Channel>,
    /// Whether the endpoint has begun to close, so that no receive will be posted any more.
    is_closing: bool,
}

/// What is on its way from one peer.
#[derive(Default)]
struct Inbound {
    /// The eager message whose fragments are arriving.
    assembly: Option<eager::Assembly>,
    /// The receives that have sent a CTS or grants, and await their data, by the peer's send.
    streamed: HashMap<u64, RequestIndex>,
    /// The bytes that those have asked for and have not had.
    awaited_bytes: u128,
    /// The send whose RTS is being matched as it arrives.
    arriving: Option<u64>,
    /// The last send that was expected in full, and its receive, in which its `EarlyData` lands.
    early: Option<(u64, OpId)>,
    /// The receives that wait for the peer's memory to be mapped.
    awaiting_mapping: Vec<OpId>,
    /// The receives that have RDMA reads to post.
    reading: VecDeque<OpId>,
    /// The sends whose `Withdraw` has come and has yet to be acted on.
    withdrawn: Vec<u64>,
    /// The receives that have yet to grant room for all their bytes.
    granting: VecDeque<OpId>,
    /// Oldest first.
    grants: VecDeque<written::Granted>,
    adverts: adverts::Adverts,
    /// Present while it has no header credit.
    holder: Option<soliciting::Holder>,
    /// Whether it has been given any beyond its first.
    is_supplied: bool,
    /// Whether it gets all that it needs, so that its `Shutdown` can come.
    is_unlimited: bool,
}

impl Receiver {
    pub(super) fn new(cx: &Context, budget: Arc<Budget>) -> Self {
        Self {
            posted: Posted::default(),
            unexpected: unexpected::UnexpectedQueue::default(),
            unexpected_pool: UnexpectedPool::default(),
            leftovers: leftovers::Leftovers::new(budget.total()),
            budget: BudgetCache::new(budget),
            peers: PeerMap::default(),
            tentative: tentative::TentativeMatches::default(),
            probes: probes::Probes::default(),
            loopback: loopback::Loopback::default(),
            solicitor: soliciting::Solicitor::default(),
            notable_from: Self::shortest_advertised(cx),
            exposed_at_loss: Vec::new(),
            fenced: Vec::new(),
            withdrawing: Vec::new(),
            dropped_claims: DropQueue::new(&cx.drops),
            needs_slow_checks: false,
            wanted_channel: None,
            is_closing: false,
        }
    }

    fn shortest_advertised(cx: &Context) -> usize {
        cx.config.eager_limit.saturating_add(1)
    }

    /// Sends the adverts and wants that wait for room, and returns whether any went out.
    pub(super) fn send_ahead(&mut self, cx: &mut Context, peer: Peer) -> bool {
        self.send_adverts(cx, peer) | self.send_wants(cx, peer)
    }

    #[inline(always)]
    pub(crate) fn is_closing(&self) -> bool {
        self.is_closing
    }

    #[inline(always)]
    pub(crate) fn needs_slow_checks(&self) -> bool {
        self.needs_slow_checks
    }

    /// Notes that a channel has been revoked, or that a receive has been prepared, and so may be dropped away from
    /// the endpoint.
    pub(crate) fn require_slow_checks(&mut self) {
        self.needs_slow_checks = true;
    }

    /// Keeps a peer's eager messages off the fast path while one is in fragments, or a match is tentative.
    fn review_fast_path(&self, cx: &mut Context, peer: Peer) {
        let is_assembling = self.peers.get(peer).is_some_and(|inbound| inbound.assembly.is_some());
        if let Some(link) = cx.conn.link_mut(peer) {
            link.rx_credits.block_fast_path(is_assembling || self.tentative.has_line(peer));
        }
    }
}
