//! Holds back a request that has a deadline, and could not be recalled once it had left, until its peer
//! has shown that it is making progress. If the peer is computing, the deadline then finds the request still
//! here, where it can be cancelled.

#![forbid(unsafe_code)]

use super::{Connections, Header, Kind, LinkTx};
use crate::{
    OpId, Peer,
    request::{RequestIndex, RequestTable},
};

/// What a ping is for.
#[derive(Clone, Copy)]
pub(crate) enum Errand {
    /// A message, which only the peer's program can take.
    Message = 0,
    /// A one-sided operation, which the peer's control thread may serve, and so answer for.
    Access = 1,
}

impl Errand {
    pub(crate) fn of(header: Header) -> Self {
        if header.arg() == Self::Access as u64 { Self::Access } else { Self::Message }
    }
}

#[derive(Default)]
pub(super) struct Pings {
    /// While a `Ping` is unanswered, the newest request when it was sent.
    asked: Option<OpId>,
    /// The newest request when the last `Ping` that has been answered was sent.
    answered: Option<OpId>,
}

impl LinkTx<'_> {
    /// Whether a request may start to leave. If not, a `Ping` has been sent, and its `Pong` has the worker
    /// try the peer's queues again.
    #[inline]
    pub(crate) fn ensure_peer_responsive(
        &mut self,
        requests: &RequestTable,
        index: RequestIndex,
        errand: Errand,
    ) -> bool {
        let request = &requests[index];
        let pings = &mut self.link().pings[errand as usize];
        let is_covered = |newest: OpId| !newest.is_older_than(request.id());
        if !request.has_deadline() || pings.answered.is_some_and(is_covered) {
            return true;
        }
        if pings.asked.is_none() {
            pings.asked = Some(requests.newest_id());
            self.send_control(Header::with_arg(Kind::Ping, errand as u64).into());
        }
        false
    }
}

impl Connections {
    pub(crate) fn ping_arrived(&mut self, peer: Peer, errand: Errand) {
        self.send_control(peer, Header::with_arg(Kind::Pong, errand as u64));
    }

    pub(crate) fn pong_arrived(&mut self, peer: Peer, errand: Errand) {
        let pings = &mut self.live_link(peer).pings[errand as usize];
        pings.answered = pings.asked.take().or(pings.answered);
    }
}
