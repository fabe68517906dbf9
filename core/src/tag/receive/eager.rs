//! The eager messages that `expected` has declined: those that are unexpected, in fragments, truncated, not
//! for the oldest receive, or due a FIN or more credit. And the supply of that credit.

use matchwire_transport::Payload;

use super::{Receiver, unexpected::Body};
use crate::{
    Envelope, Level, Peer, Protocol,
    buffer::UnexpectedBytes,
    conn::{Flags, Frame, Header, Kind, Violation, charge},
    context::Context,
};

/// An eager message whose fragments are still arriving.
pub(super) struct Assembly {
    pub(super) envelope: Envelope,
    /// The peer's request.
    pub(super) send: u64,
    level: Level,
    pub(super) bytes: UnexpectedBytes,
    filled: usize,
}

impl Receiver {
    pub(crate) fn eager_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let envelope = frame.header.envelope(frame.peer, frame.payload.len());
        self.first_fragment_arrived(cx, envelope, frame.payload, 0, Level::Reusable)
    }

    pub(crate) fn eager_first_arrived(
        &mut self,
        cx: &mut Context,
        mut frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let [send, len] = frame.fields()?;
        self.first_fragment_arrived(
            cx,
            frame.envelope(len)?,
            frame.payload,
            send,
            frame.header.level(),
        )
    }

    pub(crate) fn eager_middle_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let assembly = self.peers.entry(frame.peer).assembly.take();
        let assembly = assembly.ok_or(Violation("it sent a fragment of no message"))?;
        self.append_fragment(cx, assembly, frame.payload)?;
        self.review_fast_path(cx, frame.peer);
        Ok(())
    }

    /// Takes the first, and perhaps only, fragment of a message.
    #[inline]
    fn first_fragment_arrived(
        &mut self,
        cx: &mut Context,
        envelope: Envelope,
        fragment: Payload<'_>,
        send: u64,
        level: Level,
    ) -> Result<(), Violation> {
        let Envelope { peer, len, .. } = envelope;
        let link = cx.conn.live_link(peer);
        // That is so while a message of the peer's is in fragments, or one of its matches is tentative.
        let is_fast_path_blocked = link.rx_credits.is_fast_path_blocked();
        if is_fast_path_blocked && self.peers.entry(peer).assembly.is_some() {
            return Err(Violation("it started a message in the middle of another"));
        }
        if !link.rx_credits.spend(charge(len)) {
            return Err(Violation("it sent more than its credit"));
        }
        link.traffic.incoming(Protocol::Eager).add(1, len);
        if fragment.len() == len
            && !is_fast_path_blocked
            && self.land_from_frame(cx, &envelope, fragment)
        {
            if level != Level::Reusable {
                cx.conn.send_control(peer, Header::with_arg(Kind::Fin, send));
            }
        } else {
            let no_memory = Violation("there is no memory left here to hold its messages");
            let bytes = self.unexpected_pool.take(len).ok_or(no_memory)?;
            let link = cx.conn.live_link(peer);
            link.rx_credits.charge_unexpected(charge(len));
            link.traffic.note_copy(0, len);
            self.append_fragment(
                cx,
                Assembly { envelope, send, level, bytes, filled: 0 },
                fragment,
            )?;
        }
        self.supply_credit(cx, peer, None);
        Ok(())
    }

    /// Adds a fragment. A message is matched only when it is whole, so a sender that stalls or dies halfway
    /// holds up no receive.
    #[inline]
    fn append_fragment(
        &mut self,
        cx: &mut Context,
        mut assembly: Assembly,
        fragment: Payload<'_>,
    ) -> Result<(), Violation> {
        let Envelope { peer, len, .. } = assembly.envelope;
        let room = assembly.bytes.room(len).range(assembly.filled as u64, fragment.len());
        let Some(room) = room else {
            self.recycle(cx, assembly.bytes, &assembly.envelope);
            return Err(Violation::WRONG_LENGTH);
        };
        room.copy_from(fragment);
        assembly.filled += fragment.len();
        if assembly.filled < len {
            self.peers.entry(peer).assembly = Some(assembly);
            self.review_fast_path(cx, peer);
            return Ok(());
        }
        let Assembly { envelope, send, level, bytes, .. } = assembly;
        let awaits_fin = match level {
            Level::Reusable => None,
            Level::Delivered if !self.is_closing => {
                cx.conn.send_control(peer, Header::with_arg(Kind::Fin, send));
                None
            }
            // An endpoint that is closing refuses a message whose sender can still be told.
            Level::Delivered | Level::Matched => Some(send),
        };
        self.message_arrived(cx, envelope, Body::Eager { bytes, awaits_fin })
    }

    /// Sends more credit if the peer is running low, or has asked for `need`.
    fn supply_credit(&mut self, cx: &mut Context, peer: Peer, need: Option<u64>) {
        let credits = &mut cx.conn.live_link(peer).rx_credits;
        if need.is_none() && !credits.is_low() {
            return;
        }
        let bytes = credits.refill(&mut self.budget, need.unwrap_or(0));
        let is_refused = need.is_some_and(|need| credits.reserved() < need);
        if bytes > 0 || need.is_some() {
            let header = Header::with_arg(Kind::Credit, bytes)
                .with(Flags::ANSWER, need.is_some())
                .with(Flags::REFUSED, is_refused);
            cx.conn.send_control(peer, header);
        }
        if self.budget.should_recall(cx.conn.peers().len()) {
            self.recall_idle_credit(cx);
        }
    }

    #[cold]
    fn recall_idle_credit(&mut self, cx: &mut Context) {
        for place in 0..cx.conn.peers().len() {
            let peer = cx.conn.peers().handle(place);
            if let Some(link) = cx.conn.link_mut(peer)
                && link.rx_credits.recall_if_idle(&mut self.budget)
            {
                cx.conn.send_control(peer, Header::without_args(Kind::RecallCredit));
            }
        }
    }

    pub(crate) fn ask_credit_arrived(&mut self, cx: &mut Context, frame: Frame<'_>) {
        self.supply_credit(cx, frame.peer, Some(frame.header.arg()));
    }

    pub(crate) fn return_credit_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let credits = &mut cx.conn.live_link(frame.peer).rx_credits;
        if credits.take_back(&mut self.budget, frame.header.arg()) {
            return Ok(());
        }
        Err(Violation("it gave back more credit than it had"))
    }
}
