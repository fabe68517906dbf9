//! The data of a rendezvous that its sender writes: the grants of room for it, and its landing.

use super::{Receiver, rendezvous::rendezvous_of};
use crate::{
    OpId, Peer, Protocol,
    conn::{Frame, Lease, Violation, WINDOW},
    context::Context,
    request::{Request, RequestIndex, Transfer},
    tag::wire::Grant,
};

/// The most grants that one peer has at once, with those of registered sinks, which take nothing scarce.
const GRANTS: usize = 64;

/// Room that a sender has been granted, for the bytes of a receive up to `end`.
pub(super) struct Granted {
    receive: OpId,
    end: usize,
    lease: Lease,
}

impl Receiver {
    /// Has the sender of a rendezvous write its data. A receive that it has claimed `is_promised`.
    pub(super) fn start_written(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        is_promised: bool,
    ) {
        let request = &mut cx.requests[index];
        let id = request.id();
        let peer = request.envelope.peer;
        let rendezvous = rendezvous_of(request);
        rendezvous.transfer = Transfer::Written { granted: 0 };
        cx.conn.live_link(peer).traffic.incoming(Protocol::Written).add(1, rendezvous.len);
        let inbound = self.peers.entry(peer);
        inbound.streamed.insert(rendezvous.send, index);
        // A sender whose claim crossed the closing of its advert takes that to have failed, and waits for a grant.
        if !(is_promised && self.grant_next(cx, index)) {
            self.peers.entry(peer).granting.push_back(id);
            self.grant(cx, peer);
        }
    }

    /// Grants a peer's messages room in their order, while its window allows.
    fn grant(&mut self, cx: &mut Context, peer: Peer) {
        loop {
            let inbound = self.peers.entry(peer);
            let Some(&id) = inbound.granting.front() else { return };
            let rendezvous =
                cx.requests.find_open(id).and_then(|index| cx.requests[index].state.rendezvous());
            let lacks_room = rendezvous.is_some_and(
                |it| matches!(it.transfer, Transfer::Written { granted } if granted < it.len),
            );
            let is_scarce = |granted: &&Granted| !matches!(granted.lease, Lease::Registered);
            let in_window = inbound.grants.iter().filter(is_scarce).count();
            if !lacks_room {
                inbound.granting.pop_front();
            } else if in_window >= WINDOW || inbound.grants.len() >= GRANTS {
                return;
            } else if !self.grant_next(cx, id.index()) {
                // What the peer has been granted will be free again. With nothing to wait for, frames will do.
                if in_window > 0 {
                    return;
                }
                self.peers.entry(peer).granting.pop_front();
                self.ask_for_frames(cx, id.index());
            }
        }
    }

    /// Grants room for a receive's next piece, or returns false if there is none to be had.
    fn grant_next(&mut self, cx: &mut Context, index: RequestIndex) -> bool {
        let request = &mut cx.requests[index];
        let receive = request.id();
        let peer = request.envelope.peer;
        let rendezvous = *rendezvous_of(request);
        let Transfer::Written { granted: offset } = rendezvous.transfer else { return false };
        let mut tx = cx.conn.live_tx(peer);
        let Some((lease, place, piece)) = tx.lease(request, offset, rendezvous.len) else {
            return false;
        };
        let end = offset + piece;
        rendezvous_of(request).transfer = Transfer::Written { granted: end };
        self.peers.entry(peer).grants.push_back(Granted { receive, end, lease });
        let [len, offset, piece] = [rendezvous.len, offset, piece].map(|bytes| bytes as u64);
        tx.send_control(
            Grant { send: rendezvous.send, receive: receive.0, len, offset, piece, place }.encode(),
        );
        true
    }

    pub(crate) fn written_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let peer = frame.peer;
        let [receive, end] = frame.header.arguments();
        let inbound = self.peers.entry(peer);
        let position = inbound.grants.iter().position(|granted| granted.receive.0 == receive);
        let position = position.filter(|&position| inbound.grants[position].end as u64 == end);
        let granted = position.and_then(|position| inbound.grants.remove(position));
        let Granted { receive, end, lease } = granted.ok_or(Violation::UNKNOWN_REQUEST)?;
        let request = &mut cx.requests[receive.index()];
        let span = request.span;
        let rendezvous = rendezvous_of(request);
        let offset = rendezvous.landed.done;
        if let Lease::Staged(block) = &lease {
            span.unpack(&mut rendezvous.landed, block.payload(end - offset));
            cx.conn.live_link(peer).traffic.note_copy(offset, end - offset);
        } else {
            span.skip(&mut rendezvous.landed, end - offset);
        }
        cx.conn.end_lease(lease);
        if end == rendezvous.len {
            inbound.streamed.remove(&rendezvous.send);
            let matched = rendezvous.matched;
            self.complete(cx, matched, end);
        }
        self.grant(cx, peer);
        Ok(())
    }

    /// Ends the leases of a receive whose sender writes no more.
    pub(super) fn end_grants(&mut self, cx: &mut Context, peer: Peer, receive: OpId) {
        let grants = &mut self.peers.entry(peer).grants;
        while let Some(position) = grants.iter().position(|granted| granted.receive == receive) {
            if let Some(granted) = grants.remove(position) {
                cx.conn.end_lease(granted.lease);
            }
        }
    }

    /// Goes on with a receive whose data comes in frames from here on, and with those that waited for its room.
    #[cold]
    pub(super) fn fall_back_to_frames(&mut self, cx: &mut Context, index: RequestIndex) {
        let request = &mut cx.requests[index];
        let id = request.id();
        let peer = request.envelope.peer;
        let rendezvous = rendezvous_of(request);
        rendezvous.transfer = Transfer::Streamed;
        let left = rendezvous.len - rendezvous.landed.done;
        self.peers.entry(peer).awaited_bytes += left as u128;
        cx.conn.live_link(peer).traffic.note_copy(rendezvous.landed.done, left);
        self.end_grants(cx, peer, id);
        self.grant(cx, peer);
    }

    /// Goes on with the receives that waited for the room of others, which have ended.
    pub(super) fn resume_grants(&mut self, cx: &mut Context, peer: Peer) {
        if cx.conn.link(peer).is_some() {
            self.grant(cx, peer);
        }
    }

    /// Takes a receive's own memory back from its sender. Returns how many of its bytes may be in place, or nothing
    /// if it cannot be taken back.
    pub(super) fn revoke_grants(&mut self, request: &Request) -> Option<usize> {
        let mut filled = request.state.rendezvous().map_or(0, |rendezvous| rendezvous.landed.done);
        let Some(inbound) = self.peers.get_mut(request.envelope.peer) else { return Some(filled) };
        for granted in inbound.grants.iter_mut().filter(|granted| granted.receive == request.id()) {
            match granted.lease {
                Lease::Registered | Lease::Pinned { is_revocable: false, .. } => return None,
                Lease::Pinned { is_revocable: true, .. } | Lease::Revoked => {
                    granted.lease = Lease::Revoked;
                    filled = granted.end;
                }
                Lease::Staged(_) => {}
            }
        }
        Some(filled)
    }

    /// Ends the leases of a lost peer, which may write until `fence`. Returns the receives whose own memory it may.
    pub(super) fn end_grants_for_loss(
        grants: impl IntoIterator<Item = Granted>,
        fence: Option<&matchwire_transport::Fence>,
    ) -> impl Iterator<Item = OpId> {
        grants.into_iter().filter_map(move |granted| {
            match (granted.lease, fence?) {
                (Lease::Registered, _) => return Some(granted.receive),
                (Lease::Staged(block), fence) => fence.quarantine(block),
                (Lease::Pinned { .. } | Lease::Revoked, _) => {}
            }
            None
        })
    }
}
