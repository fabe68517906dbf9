//! Moves the sends that are queued for a peer onto its link, as far as there is room and credit.

use super::{SendQueues, Sender, adverts::Announced, eager};
use crate::{
    Envelope, Level, Peer,
    buffer::Cursor,
    conn::{Blocked, Errand, Header, Kind, LinkTx, NoCreditAction, charge},
    context::Context,
    request::{Request, RequestIndex, RequestTable, Send, SendPhase, State},
    tag::{
        MAX_OPEN_SENDS,
        wire::{EARLY_BYTES, Rts, Want},
    },
};

/// The most `Data` frames sent in one pass, so that a long transfer leaves time for other work.
const DATA_FRAMES: usize = 16;

/// About the most `EarlyData` that is on its way to one peer, all of which may be in vain.
const EARLY_WINDOW: usize = 4 << 20;

/// The most of one message that goes early through shm. It is half of a channel's staging memory.
const EARLY_ON_SHM: usize = 128 << 10;

/// Why a queue has not been emptied.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stop {
    /// It must be tried again.
    NoRoom,
    /// A frame from the peer will let it go on: credit, or a `Pong`.
    AwaitingPeer,
    /// It lacks header credit, or awaits the verdict on an offer.
    Held,
}

impl From<Blocked> for Stop {
    fn from(Blocked: Blocked) -> Self {
        Self::NoRoom
    }
}

impl Sender {
    /// Returns whether anything went out.
    pub(crate) fn progress_pending(&mut self, cx: &mut Context, peer: Peer) -> bool {
        let run = |pump: &mut Pump<'_, '_>| {
            if pump.tx.link().is_connected() {
                pump.tx.batch(true);
                let outcome = pump.run();
                pump.tx.batch(false);
                if outcome.is_err() {
                    pump.tx.note_blocked(*pump.moved);
                }
            }
            pump.tx.link().set_has_queued_sends(!pump.queues.pending.is_empty());
            (*pump.moved, pump.queues.adverts.has_waiting_claims())
        };
        let (moved, has_waiting_claims) = self.pump(cx, peer, run).unwrap_or_default();
        if has_waiting_claims {
            self.time_claims(cx, peer);
        }
        moved
    }

    /// Lends `work` the sends to a peer and its link, if there are both.
    #[inline]
    pub(super) fn pump<T>(
        &mut self,
        cx: &mut Context,
        peer: Peer,
        work: impl FnOnce(&mut Pump<'_, '_>) -> T,
    ) -> Option<T> {
        let queues = self.peers.get_mut(peer)?;
        let open_before = queues.open;
        let outcome = work(&mut Pump {
            tx: &mut cx.conn.tx(peer)?,
            requests: &mut cx.requests,
            queues,
            eager_limit: cx.config.eager_limit,
            moved: &mut false,
        });
        self.open -= open_before - queues.open;
        Some(outcome)
    }
}

pub(super) struct Pump<'a, 'link> {
    pub(super) tx: &'a mut LinkTx<'link>,
    pub(super) requests: &'a mut RequestTable,
    pub(super) queues: &'a mut SendQueues,
    eager_limit: usize,
    pub(super) moved: &'a mut bool,
}

impl Pump<'_, '_> {
    fn run(&mut self) -> Result<(), Blocked> {
        self.tx.send_queued_control(self.moved)?;
        let started = match self.start_pending() {
            Ok(()) | Err(Stop::AwaitingPeer) => Ok(()),
            Err(Stop::NoRoom) => Err(Blocked),
            Err(Stop::Held) => self.offer(),
        };
        let written = self.claim().and(self.write_pieces());
        // The steps above may have queued `AskCredit`, `Cancel` or `Withdraw`.
        self.tx.send_queued_control(self.moved)?;
        self.stream().and(started).and(written)
    }

    fn start_pending(&mut self) -> Result<(), Stop> {
        if self.queues.offer.is_some() {
            return Err(Stop::Held);
        }
        while let Some(&id) = self.queues.pending.front() {
            if let Some(index) = self.requests.find_open(id) {
                if matches!(self.send_state(index).phase, SendPhase::Queued) {
                    self.send_first_frame(index)?;
                    self.queues.started += 1;
                    *self.moved = true;
                }
                self.send_fragments(index)?;
            }
            self.queues.pending.pop_front();
            self.tx.link().tx_credits.dequeued();
        }
        if let Some(shutdown) = self.queues.shutdown {
            self.tx.write_control(shutdown.encode())?;
            self.queues.shutdown = None;
        }
        Ok(())
    }

    pub(super) fn send_state(&mut self, index: RequestIndex) -> &mut Send {
        self.requests[index].state.send_mut().expect("only sends are queued")
    }

    /// Chooses a send's protocol, and starts it.
    fn send_first_frame(&mut self, index: RequestIndex) -> Result<(), Stop> {
        if self.queues.started == MAX_OPEN_SENDS {
            return Err(Stop::NoRoom);
        }
        let level = self.send_state(index).level;
        let request = &self.requests[index];
        let len = request.span.len();
        // An eager message that has all left cannot be withdrawn, so `Matched` with a deadline uses an RTS.
        if len > self.eager_limit || request.has_deadline() && level == Level::Matched {
            return self.announce(index);
        }
        if self.tx.link().tx_credits.covers(len) {
            // For the same reason, one with a deadline that awaits delivery leaves only once its peer has
            // answered a `Ping`.
            if level == Level::Delivered
                && !self.tx.ensure_peer_responsive(self.requests, index, Errand::Message)
            {
                return Err(Stop::AwaitingPeer);
            }
            return self.send_eager(index, level);
        }
        match self.tx.link().tx_credits.action_without_credit(self.queues.pending.len()) {
            NoCreditAction::SendRts => return self.announce(index),
            NoCreditAction::Ask => {
                self.tx.link().traffic.credit_stalls += 1;
                self.tx.send_control(Header::with_arg(Kind::AskCredit, charge(len)).into());
            }
            NoCreditAction::Wait => {}
        }
        Err(Stop::AwaitingPeer)
    }

    /// Sends an eager message whole if it needs no FIN and one frame can carry it, or else its first fragment.
    fn send_eager(&mut self, index: RequestIndex, level: Level) -> Result<(), Stop> {
        let request = &self.requests[index];
        let Request { span, envelope, .. } = request;
        let len = span.len();
        let mut sent = Cursor::default();
        let write = |tx: &mut LinkTx<'_>| {
            let whole = Header::of_message(Kind::Eager, envelope);
            if level == Level::Reusable && tx.write_whole(whole, span) {
                sent.done = len;
                return true;
            }
            let first = Header::of_message(Kind::EagerFirst, envelope).with_level(level);
            tx.write_fragment(first, &[request.id().0, len as u64], span, &mut sent, len).is_ok()
        };
        if !eager::send(self.tx, envelope, len, write) {
            return Err(Stop::NoRoom);
        }
        self.send_state(index).phase = SendPhase::Eager { sent };
        Ok(())
    }

    /// Sends the rest of an eager message. A send that goes by rendezvous has none.
    fn send_fragments(&mut self, index: RequestIndex) -> Result<(), Blocked> {
        let request = &mut self.requests[index];
        let id = request.id();
        let Request { span, state: State::Send(send), .. } = request else { return Ok(()) };
        let SendPhase::Eager { sent } = &mut send.phase else { return Ok(()) };
        while let left @ 1.. = span.len() - sent.done {
            self.tx.write_fragment(
                Header::without_args(Kind::EagerMiddle),
                &[],
                span,
                sent,
                left,
            )?;
            *self.moved = true;
        }
        if send.is_cancelling && send.level == Level::Matched {
            self.tx.send_control(Header::with_arg(Kind::Cancel, id.0).into());
        }
        self.all_sent(index);
        Ok(())
    }

    /// Starts a rendezvous in its turn, if there is header credit.
    fn announce(&mut self, index: RequestIndex) -> Result<(), Stop> {
        let left = self.tx.link().tx_credits.headers.checked_sub(1).ok_or(Stop::Held)?;
        self.send_rts(index, None)?;
        self.tx.link().tx_credits.headers = left;
        Ok(())
    }

    /// Sends an RTS, which has an rkey if the receiver may map or read the data. With a want, it is an offer.
    pub(super) fn send_rts(
        &mut self,
        index: RequestIndex,
        want: Option<Want>,
    ) -> Result<(), Blocked> {
        let Send { level, is_notice, .. } = *self.send_state(index);
        let request = &self.requests[index];
        let span = &request.span;
        let source =
            (span.len() > self.eager_limit).then(|| self.tx.expose_source(request)).flatten();
        let is_withdrawable = request.has_deadline() && !is_notice;
        let rts = Rts { send: request.id().0, source, level, is_withdrawable };
        rts.write(self.tx, &Envelope { len: span.len(), ..request.envelope }, want)?;
        let is_in_turn = want.is_none();
        let may_claim = is_in_turn && !is_withdrawable && request.step().is_none();
        let announced = Announced {
            send: request.id(),
            bits: request.envelope.match_bits(),
            len: may_claim.then_some(span.len()),
            is_exposed: source.is_some(),
        };
        let is_claiming = self.queues.adverts.announce(announced, &self.tx.link().history);
        let mut staged = Cursor::default();
        // A peer that posts its receives first is likely to go on doing so, and then the CTS need not be waited for.
        let is_early = self.queues.is_expected && is_in_turn && !is_withdrawable;
        let header = Header::with_arg(Kind::EarlyData, rts.send);
        if !self.tx.link().can_map() {
            let early = span.len().min(EARLY_BYTES);
            if is_early && self.queues.started * early < EARLY_WINDOW {
                let _no_room = self.tx.write_bulk(header, span, &mut staged, early);
            }
        } else if source.is_none() && self.queues.open == 1 && is_in_turn && !is_claiming {
            // Beside other sends, the channel's room has a better use.
            let piece = self.tx.fragment_size(span.len());
            if !is_early {
                self.tx.prefill_first_fragment(rts.send, span, &mut staged);
            } else {
                let early = span.len().min(EARLY_ON_SHM);
                while let len @ 1.. = piece.min(early - staged.done)
                    && self.tx.write_fragment(header, &[], span, &mut staged, len).is_ok()
                {
                }
            }
        }
        let send = self.send_state(index);
        send.is_withdrawable = is_withdrawable;
        send.phase = SendPhase::AwaitingCts { is_exposed: source.is_some(), staged, is_early };
        Ok(())
    }

    /// Sends the data of each send that has had its CTS.
    fn stream(&mut self) -> Result<(), Blocked> {
        for _ in 0..DATA_FRAMES {
            let Some(&id) = self.queues.streaming.front() else { return Ok(()) };
            // One that is no longer open has been withdrawn.
            let has_more = match self.requests.find_open(id) {
                Some(index) => self.send_data(index)?,
                None => false,
            };
            *self.moved = true;
            if !has_more {
                self.queues.streaming.pop_front();
            }
        }
        if self.queues.streaming.is_empty() { Ok(()) } else { Err(Blocked) }
    }

    /// Sends one `Data` frame, and returns whether more are needed. Even a message of which no bytes were
    /// asked for ends with a frame.
    fn send_data(&mut self, index: RequestIndex) -> Result<bool, Blocked> {
        let Request { span, state, .. } = &mut self.requests[index];
        let State::Send(Send { phase: SendPhase::Streaming { receive, len, sent }, .. }) = state
        else {
            unreachable!("a send streams until its last frame")
        };
        // With others behind it, its last piece overlaps with their first.
        let run = len.saturating_mul(self.queues.streaming.len());
        let max_len = (*len - sent.done).min(self.tx.fragment_size(run));
        let header = Header::with_arg(Kind::Data, *receive);
        // All of it may have gone early.
        if max_len > 0 || *len == 0 {
            let written = self.tx.write_bulk(header, span, sent, max_len);
            written.unwrap_or_else(|| self.tx.write_fragment(header, &[], span, sent, max_len))?;
        }
        let has_more = sent.done < *len;
        if !has_more {
            self.all_sent(index);
        }
        Ok(has_more)
    }

    pub(super) fn all_sent(&mut self, index: RequestIndex) {
        let send = self.send_state(index);
        if send.level == Level::Reusable {
            self.finish(index);
        } else {
            send.phase = SendPhase::AwaitingFin;
        }
    }

    /// Ends a send that has started.
    pub(super) fn finish(&mut self, index: RequestIndex) {
        self.queues.started -= 1;
        self.queues.open -= 1;
        self.requests.finish(index);
    }
}
