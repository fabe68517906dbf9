//! The receiving side: where receives and messages meet, and how a matched message's data lands.
//!
//! | File | Job |
//! |---|---|
//! | `matching` | Posts a receive, and offers a message to the posted queue |
//! | `unexpected` | Keeps the messages that have yet to be received |
//! | `expected` | Lands whole eager messages straight from the link, the common case |
//! | `eager`, `rendezvous`, `streamed` | Any other arrival of either protocol |
//! | `landing` | Fills a matched receive, and ends it |
//! | `requeue` | Gives a message back when its receive is dropped |
//! | `withdrawal`, `tentative` | Undoes a match when its sender takes the message back |
//! | `persistent`, `probes`, `loopback` | Receives of many messages, probes, and sends to this endpoint |
//! | `ending`, `leftovers` | Cancels, deadlines, lost peers and closing |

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
mod streamed;
mod tentative;
mod unexpected;
mod withdrawal;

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
    /// The receives that have sent a CTS and await their data, by the peer's send.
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
            withdrawing: Vec::new(),
            dropped_claims: DropQueue::new(&cx.drops),
            needs_slow_checks: false,
            wanted_channel: None,
            is_closing: false,
        }
    }

    #[inline(always)]
    pub(crate) fn is_closing(&self) -> bool {
        self.is_closing
    }

    #[inline(always)]
    pub(crate) fn needs_slow_checks(&self) -> bool {
        self.needs_slow_checks
    }

    /// Notes that a receive has been prepared, and so may be dropped away from the endpoint.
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
