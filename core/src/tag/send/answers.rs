//! The frames with which a receiver answers a sender: CTS, FIN, the outcome of a cancel, and credit.

use super::Sender;
use crate::{
    Error, ErrorKind, OpId, Peer, Protocol,
    buffer::Cursor,
    conn::{Flags, Frame, Header, Kind, MapResult, Violation},
    context::Context,
    request::{Request, RequestIndex, Send, SendPhase, Sequel, State},
    tag::wire::{CoopCopy, Cts},
};

pub(super) const TOO_LONG: Violation =
    Violation("it asked for bytes that the message does not have");

impl Sender {
    /// What to make of a frame that names no send which expects it: it may have crossed a `Withdraw`.
    fn ignore_if_withdrawn(&self, peer: Peer) -> Result<(), Violation> {
        let has_withdrawn = self.peers.get(peer).is_some_and(|queues| queues.withdrawn > 0);
        if has_withdrawn { Ok(()) } else { Err(Violation::UNKNOWN_REQUEST) }
    }

    pub(crate) fn cts_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let peer = frame.peer;
        let cts = Cts::decode(frame)?;
        // After a failed write, a send streams unasked.
        let unexpected = if cts.follows_grants { Ok(()) } else { self.ignore_if_withdrawn(peer) };
        let Some(Request { span, state: State::Send(send), .. }) =
            cx.requests.find_for_peer(peer, cts.send)
        else {
            return unexpected;
        };
        if let SendPhase::Writing(writing) = &mut send.phase {
            writing.then(Sequel::Stream);
            self.pump(cx, peer, |pump| pump.follow_pieces(OpId(cts.send)));
            self.progress_pending(cx, peer);
            return Ok(());
        }
        let SendPhase::AwaitingCts { staged, is_early, .. } = send.phase else { return unexpected };
        let len = usize::try_from(cts.len).ok().filter(|&len| len <= span.len()).ok_or(TOO_LONG)?;
        let mut tx = cx.conn.live_tx(peer);
        let has_sent_prefilled =
            tx.send_prefilled(cts.send, Header::with_arg(Kind::Data, cts.receive), len);
        let has_landed_early = is_early && staged.done > 0 && cts.was_expected && len == span.len();
        let sent = if has_sent_prefilled || has_landed_early { staged } else { Cursor::default() };
        send.phase = SendPhase::Streaming { receive: cts.receive, len, sent };
        tx.link().traffic.outgoing(Protocol::Streamed).add(1, len);
        let queues = self.peers.entry(peer);
        queues.is_expected = cts.was_expected;
        if has_landed_early && sent.done == len {
            self.pump(cx, peer, |pump| pump.all_sent(OpId(cts.send).index()));
        } else {
            queues.streaming.push_back(OpId(cts.send));
        }
        self.progress_pending(cx, peer);
        Ok(())
    }

    /// Copies the second half of a message into its receiver's sink, unless the receiver has got there first.
    pub(crate) fn coop_copy_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let peer = frame.peer;
        let offer = CoopCopy::decode(frame)?;
        let Some(Request {
            span,
            state: State::Send(Send { phase: SendPhase::AwaitingCts { .. }, .. }),
            ..
        }) = cx.requests.find_for_peer(peer, offer.send)
        else {
            return Err(Violation::UNKNOWN_REQUEST);
        };
        self.peers.entry(peer).adverts.heard();
        let len = usize::try_from(offer.len).map_err(|_| TOO_LONG)?;
        let middle = CoopCopy::middle(len);
        let source = span.payload().and_then(|all| all.range(middle as u64, len - middle));
        let source = source.ok_or(TOO_LONG)?;
        let mut tx = cx.conn.live_tx(peer);
        if let MapResult::Mapped(memory) = tx.map(offer.sink.rkey)
            && let Some(sink) = memory.room(offer.sink, len)
            && let Some(second_half) = sink.range(middle as u64, source.len())
            && tx.accept_coop_copy(offer.receive)
        {
            second_half.copy_from(source);
            tx.send_control(Header::with_arg(Kind::CoopCopyDone, offer.receive).into());
        }
        Ok(())
    }

    /// The send that a FIN or a `Cancelled` names, if it awaits its receiver's last word.
    fn send_awaiting_fin(cx: &mut Context, frame: &Frame<'_>) -> Option<(RequestIndex, Send)> {
        let request = cx.requests.find_for_peer(frame.peer, frame.header.arg())?;
        let send = *request.state.send()?;
        let awaits = matches!(send.phase, SendPhase::AwaitingCts { .. } | SendPhase::AwaitingFin);
        awaits.then_some((request.id().index(), send))
    }

    pub(crate) fn fin_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let Some((index, send)) = Self::send_awaiting_fin(cx, &frame) else {
            return self.ignore_if_withdrawn(frame.peer);
        };
        let [_, taken] = frame.header.arguments();
        if taken > 0 && matches!(send.phase, SendPhase::AwaitingCts { is_exposed: true, .. }) {
            // The receiver has fetched the data itself.
            let link = cx.conn.live_link(frame.peer);
            let protocol = if link.can_map() { Protocol::Mapped } else { Protocol::Read };
            link.traffic
                .outgoing(protocol)
                .add(1, cx.requests[index].span.len().min(taken as usize));
        }
        self.end(cx, index, None);
        Ok(())
    }

    pub(crate) fn cancelled_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let Frame { peer, header, .. } = frame;
        let Some((index, send)) = Self::send_awaiting_fin(cx, &frame) else {
            return self.ignore_if_withdrawn(peer);
        };
        let refused = |kind, what| {
            let name = cx.conn.name(peer);
            let text = format_args!("{name} {what} without receiving the message");
            Error::new(kind, text).with_peer(peer)
        };
        let error = if header.has(Flags::GROUP_DROPPED) {
            refused(ErrorKind::Undelivered, "dropped the group")
        } else if header.has(Flags::REFUSED) {
            refused(ErrorKind::PeerLost, "closed its endpoint")
        } else if send.is_cancelling {
            Error::CANCELLED
        } else {
            return Err(Violation::UNKNOWN_REQUEST);
        };
        self.end(cx, index, Some(error));
        Ok(())
    }

    pub(crate) fn withdrawn_arrived(&mut self, frame: Frame<'_>) -> Result<(), Violation> {
        let queues = self.peers.entry(frame.peer);
        queues.withdrawn = queues.withdrawn.checked_sub(1).ok_or(Violation::UNKNOWN_REQUEST)?;
        Ok(())
    }

    pub(crate) fn credit_arrived(&mut self, cx: &mut Context, frame: Frame<'_>) {
        let credits = &mut cx.conn.live_link(frame.peer).tx_credits;
        credits.add(frame.header.arg());
        if frame.header.has(Flags::ANSWER) {
            credits.answered(frame.header.has(Flags::REFUSED));
        }
        self.progress_pending(cx, frame.peer);
    }

    pub(crate) fn recall_arrived(&self, cx: &mut Context, frame: Frame<'_>) {
        let bytes = cx.conn.live_link(frame.peer).tx_credits.give_up();
        cx.conn.send_control(frame.peer, Header::with_arg(Kind::ReturnCredit, bytes));
    }
}
