//! The data of a rendezvous that comes in frames: the CTS that asks for it, and its landing.

use super::{Receiver, rendezvous::rendezvous_of};
use crate::{
    Peer, Protocol,
    conn::{Frame, Header, Kind, Violation},
    context::Context,
    request::{Receive, Rendezvous, Request, RequestIndex, State, Transfer},
    tag::wire::{Cts, EARLY_BYTES},
};

/// About as much of the last-level cache as one core keeps. Data with more than this still to come behind it
/// would be evicted before the program could read it.
const CACHE_SHARE: u128 = 8 << 20;

impl Receiver {
    pub(super) fn send_cts(&mut self, cx: &mut Context, index: RequestIndex) {
        let request = &mut cx.requests[index];
        let receive = request.id();
        let envelope = request.envelope;
        let Rendezvous { send, len, transfer, .. } = rendezvous_of(request);
        *transfer = Transfer::Streamed;
        let inbound = self.peers.entry(envelope.peer);
        inbound.awaited_bytes += *len as u128;
        inbound.streamed.insert(*send, index);
        let was_expected = inbound.arriving == Some(*send);
        let takes_early_data = was_expected && *len == envelope.len;
        if takes_early_data {
            inbound.early = Some((*send, receive));
        }
        let mut tx = cx.conn.live_tx(envelope.peer);
        tx.link().traffic.incoming(Protocol::Streamed).add(1, *len);
        let awaited = inbound.awaited_bytes.try_into().unwrap_or(usize::MAX);
        tx.expect_bulk(awaited, takes_early_data && *len <= EARLY_BYTES);
        tx.send_control(
            Cts {
                send: *send,
                receive: receive.0,
                len: *len as u64,
                was_expected,
                follows_grants: false,
            }
            .encode(),
        );
    }

    /// Asks for the bytes that have been granted no room, in frames.
    pub(super) fn ask_for_frames(&mut self, cx: &mut Context, index: RequestIndex) {
        let request = &mut cx.requests[index];
        let receive = request.id().0;
        let peer = request.envelope.peer;
        let Rendezvous { send, len, transfer, .. } = *rendezvous_of(request);
        if let Transfer::Written { granted: 0 } = transfer {
            // It has been counted as written.
            cx.conn.live_link(peer).traffic.incoming(Protocol::Written).take_back(len);
            return self.send_cts(cx, index);
        }
        let cts = Cts { send, receive, len: len as u64, was_expected: false, follows_grants: true };
        cx.conn.send_control(peer, cts.encode());
    }

    /// The receive that `len` bytes of a `Data` or `EarlyData` frame are for, or nothing if they are to be dropped.
    #[inline]
    fn sink_of(
        &mut self,
        cx: &mut Context,
        peer: Peer,
        header: Header,
        len: usize,
    ) -> Result<Option<RequestIndex>, Violation> {
        let receive = match self.peers.entry(peer).early {
            _ if header.is(Kind::Data) => header.arg(),
            Some((send, receive)) if header.is(Kind::EarlyData) && send == header.arg() => {
                receive.0
            }
            Some(_) | None => return Ok(None),
        };
        if let Some(request) = cx.requests.find_for_peer(peer, receive)
            && let Some(&Rendezvous { transfer: Transfer::Written { .. }, matched, .. }) =
                request.state.rendezvous()
        {
            self.fall_back_to_frames(cx, matched.index);
        }
        let rendezvous =
            cx.requests.find_for_peer(peer, receive).and_then(|request| request.state.rendezvous());
        let rendezvous = rendezvous
            .filter(|it| matches!(it.transfer, Transfer::Streamed))
            .ok_or(Violation::UNKNOWN_REQUEST)?;
        if len > rendezvous.len - rendezvous.landed.done {
            return Err(Violation("it sent more data than was asked for"));
        }
        Ok(Some(rendezvous.matched.index))
    }

    pub(crate) fn data_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let Frame { peer, header, payload } = frame;
        let Some(index) = self.sink_of(cx, peer, header, payload.len())? else { return Ok(()) };
        if let Request { span, state: State::Matched(Receive::Rendezvous(rendezvous)), .. } =
            &mut cx.requests[index]
        {
            if self.peers.entry(peer).awaited_bytes > CACHE_SHARE + payload.len() as u128 {
                span.unpack_past_cache(&mut rendezvous.landed, payload);
            } else {
                span.unpack(&mut rendezvous.landed, payload);
            }
        }
        self.data_landed(cx, index, payload.len());
        Ok(())
    }

    /// Reads data from a byte stream straight into its sink, if that can be done. Otherwise it will come as a frame.
    pub(crate) fn data_offered(
        &mut self,
        cx: &mut Context,
        peer: Peer,
        header: Header,
        len: usize,
    ) {
        if let Ok(Some(index)) = self.sink_of(cx, peer, header, len)
            && let Request { span, state: State::Matched(Receive::Rendezvous(rendezvous)), .. } =
                &mut cx.requests[index]
        {
            let landed = cx.conn.live_tx(peer).read_bulk(span, &mut rendezvous.landed, len);
            self.data_landed(cx, index, landed);
        }
    }

    /// Accounts for `count` bytes, and completes their receive if they were its last.
    #[inline]
    fn data_landed(&mut self, cx: &mut Context, index: RequestIndex, count: usize) {
        let request = &mut cx.requests[index];
        let inbound = self.peers.entry(request.envelope.peer);
        let Rendezvous { matched, send, len, landed, wants_fin, .. } = *rendezvous_of(request);
        inbound.awaited_bytes -= count as u128;
        if landed.done == len {
            inbound.streamed.remove(&send);
            if wants_fin {
                self.send_fin(cx, index);
            } else {
                self.complete(cx, matched, len);
            }
        }
    }
}
