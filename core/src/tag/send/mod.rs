//! The sending side: the sends to each peer that have not ended, from their start to their last frame.

mod adverts;
mod answers;
mod eager;
mod ending;
mod holding;
mod pump;
mod writing;

use std::collections::VecDeque;

pub(crate) use eager::{try_send, try_send_short, try_send_whole};
pub(super) use ending::leave_unconfirmed;

use super::MAX_OPEN_SENDS;
use crate::{
    Error, ErrorKind, OpId, Peer, Result,
    conn::{PeerMap, Shutdown},
    context::Context,
    request::{Request, RequestIndex, Send, SendPhase, State},
};

/// It is added to the count of open sends, so that the one comparison on the fast path fails.
const SLOW_CHECKS: usize = 1 << (usize::BITS - 2);

#[derive(Default)]
pub(crate) struct Sender {
    peers: PeerMap<SendQueues>,
    /// The open sends to all peers together, plus any `SLOW_CHECKS`. While that is below the limit, so is each
    /// peer's count.
    open: usize,
    /// The peers for which a claim may be waiting for its time.
    claiming: Vec<Peer>,
}

/// The sends to one peer.
#[derive(Default)]
struct SendQueues {
    /// In the order posted, up to their last eager fragment or their RTS. One that has been cancelled is
    /// skipped when it reaches the front.
    pending: VecDeque<OpId>,
    /// The news that this endpoint is closing, which follows all of `pending`.
    shutdown: Option<Shutdown>,
    /// Whether the peer has had that news ahead of sends that lack header credit.
    has_warned: bool,
    /// The sends that have had their CTS, and have data to send.
    streaming: VecDeque<OpId>,
    /// How many have not ended.
    open: usize,
    /// How many of those the peer has heard of.
    started: usize,
    /// How many have been withdrawn, and may still be named by the peer.
    withdrawn: usize,
    /// Whether the peer had posted its receive before the last RTS that it has answered.
    is_expected: bool,
    /// The room that has been granted to write to, oldest first.
    pieces: VecDeque<writing::Piece>,
    adverts: adverts::Adverts,
    /// Present while the peer gives no header credit, and asks for the messages that it wants.
    holding: Option<Box<holding::Holding>>,
    offer: Option<holding::Offer>,
}

impl Sender {
    /// Whether a send to any peer would be within the limit on open ones.
    #[inline(always)]
    pub(crate) fn is_below_limit(&self) -> bool {
        self.open < MAX_OPEN_SENDS
    }

    /// Has every later send checked as if it might be beyond the limit, since some channel has been revoked.
    pub(crate) fn require_slow_checks(&mut self) {
        self.open |= SLOW_CHECKS;
    }

    /// Refuses a send to a peer that has as many open as the limit allows.
    pub(crate) fn check_limit(&self, cx: &Context, peer: Peer) -> Result<()> {
        if self.peers.get(peer).is_none_or(|queues| queues.open < MAX_OPEN_SENDS) {
            return Ok(());
        }
        let name = cx.conn.name(peer);
        let text = format_args!(
            "{MAX_OPEN_SENDS} sends to {name} are open, which is the limit; wait for one to end"
        );
        Err(Error::new(ErrorKind::Limit, text).with_peer(peer))
    }

    pub(super) fn start(&mut self, cx: &mut Context, index: RequestIndex, send: Send) {
        let peer = cx.requests[index].envelope.peer;
        if let Err(error) = cx.conn.watch_destination(peer) {
            return cx.requests.fail(index, error);
        }
        let request = &mut cx.requests[index];
        request.state = State::Send(send);
        let queues = self.peers.entry(peer);
        let id = request.id();
        queues.pending.push_back(id);
        queues.open += 1;
        self.open += 1;
        if queues.holding.is_some() {
            self.hold(cx, id);
        }
        self.progress_pending(cx, peer);
    }

    /// Tells a peer, after the sends that are queued for it, what this closing endpoint may still send.
    pub(crate) fn shut_down(&mut self, cx: &mut Context, peer: Peer, shutdown: Shutdown) {
        let queues = self.peers.entry(peer);
        queues.shutdown = Some(shutdown);
        queues.has_warned = false;
        self.progress_pending(cx, peer);
    }

    /// Ends a send to a peer that is not lost.
    fn end(&mut self, cx: &mut Context, index: RequestIndex, error: Option<Error>) {
        let request = &mut cx.requests[index];
        let queues = self.peers.entry(request.envelope.peer);
        queues.started -= usize::from(has_started(request));
        queues.open -= 1;
        self.open -= 1;
        request.error = error;
        cx.requests.finish(index);
    }

    /// Drops the queues of a lost peer.
    pub(super) fn forget(&mut self, peer: Peer) {
        self.open -= self.peers.remove(peer).map_or(0, |queues| queues.open);
    }

    pub(super) fn check_invariants(&self, cx: &Context) {
        let mut all = 0;
        for peer in cx.conn.peers().linked() {
            let is_to_peer = |request: &&Request| {
                request.state.send().is_some() && request.envelope.peer == peer
            };
            let sends = || cx.requests.iter().filter(is_to_peer);
            let counts =
                self.peers.get(peer).map_or((0, 0), |queues| (queues.open, queues.started));
            let started = sends().filter(|request| has_started(request)).count();
            assert_eq!((sends().count(), started), counts, "the open and the started sends");
            all += sends().count();
        }
        assert_eq!(all, self.open & !SLOW_CHECKS, "the open sends to all peers");
    }
}

/// Whether the peer has heard of a send.
fn has_started(request: &Request) -> bool {
    request.state.send().is_some_and(|send| !matches!(send.phase, SendPhase::Queued))
}
