//! Hands each frame, event and upcall to the layer that it is for.

use matchwire_transport::Payload;

use super::Worker;
use crate::{
    Peer,
    buffer::Span,
    conn::{Errand, Event, Frame, Kind, Purpose, TypedWrId, Violation},
    context::Upcall,
    tag::{self, MAX_OPEN_SENDS},
};

/// The most frames taken from one channel in one pass, beside the expected ones.
const BATCH: usize = 256;
/// Each control frame that waits for room belongs to an open send at one end or the other.
const MAX_CONTROL_FRAMES: usize = 3 * MAX_OPEN_SENDS;

impl Worker {
    /// Takes the frames that a peer's channel holds, and at least one.
    ///
    /// Once a request has ended, it stops short of a message that would be unexpected: the program is likely
    /// to post that one's receive next, which saves a copy.
    #[inline(never)]
    pub(super) fn drain_shm_channel(&mut self, peer: Peer) {
        let finished = self.cx.requests.finished_count();
        for _ in 0..BATCH {
            self.tag.receiver.land_expected(&mut self.cx, peer);
            // SAFETY: no handler consumes a frame or ends a link, and none can keep the payload.
            let Some(peeked) = (unsafe { self.cx.conn.peek(peer) }) else { return };
            if self.cx.requests.finished_count() != finished
                && let Ok(frame) = &peeked.frame
                && frame.header.is(Kind::Eager)
                && !self.tag.receiver.expects(frame)
            {
                return;
            }
            if let Err(fault) = peeked.frame.and_then(|frame| self.dispatch(frame)) {
                return self.disconnect_for_violation(peer, fault);
            }
            self.cx.conn.consume(peer, peeked);
        }
    }

    /// Handles an event of a provider. It ends a link only once it has finished with any payload.
    #[inline(never)]
    pub(super) fn handle_event(&mut self, event: Event<'_>) {
        match event {
            Event::Frame(frame) => {
                if !self.tag.receiver.land_expected_frame(&mut self.cx, frame)
                    && let Err(fault) = self.dispatch(frame)
                {
                    self.disconnect_for_violation(frame.peer, fault);
                }
            }
            Event::Bulk { peer, header, len } => {
                self.tag.receiver.data_offered(&mut self.cx, peer, header, len);
                self.dispatch_upcalls();
            }
            Event::Completed { peer, work, fetched } => self.work_completed(peer, work, fetched),
            Event::Failed { peer, work } => {
                if let Some((block, _)) = self.cx.conn.settle_loan(peer, work) {
                    self.cx.conn.free_staging(block);
                }
                self.tag.sender.write_ended(&mut self.cx, peer, work, true);
            }
            Event::Mapped(peer) => {
                self.tag.receiver.mapped(&mut self.cx, peer);
                self.progress_pending(peer);
            }
            Event::Connected(new) => self.connected(new),
            Event::Lost { peer, reason } => self.link_lost(peer, &reason),
            Event::Malformed { peer, fault } => self.disconnect_for_violation(peer, fault),
            Event::Stale => {}
        }
    }

    fn dispatch(&mut self, frame: Frame<'_>) -> Result<(), Violation> {
        let Self { cx, tag, rma, coll, .. } = self;
        let peer = frame.peer;
        match frame.header.kind().ok_or(Violation("it sent a frame of an unknown kind"))? {
            Kind::Eager => tag.receiver.eager_arrived(cx, frame)?,
            Kind::EagerFirst => tag.receiver.eager_first_arrived(cx, frame)?,
            Kind::EagerMiddle => tag.receiver.eager_middle_arrived(cx, frame)?,
            Kind::Rts => tag.receiver.rts_arrived(cx, frame)?,
            Kind::Cts => tag.sender.cts_arrived(cx, frame)?,
            Kind::Data | Kind::EarlyData => tag.receiver.data_arrived(cx, frame)?,
            Kind::Grant => tag.sender.grant_arrived(cx, frame)?,
            Kind::Written => tag.receiver.written_arrived(cx, frame)?,
            Kind::Advert => tag.sender.advert_arrived(cx, frame)?,
            Kind::Headers => tag.sender.headers_arrived(cx, frame),
            Kind::Want => tag.sender.want_arrived(cx, frame)?,
            Kind::Offer => tag.receiver.offer_arrived(cx, frame)?,
            Kind::Verdict => tag.sender.verdict_arrived(cx, frame)?,
            Kind::Exhausted => tag.receiver.exhausted_arrived(cx, frame),
            Kind::RecallOffer => tag.receiver.recall_offer_arrived(cx, frame),
            Kind::Fin => tag.sender.fin_arrived(cx, frame)?,
            Kind::CoopCopy => tag.sender.coop_copy_arrived(cx, frame)?,
            Kind::CoopCopyDone => tag.receiver.coop_copy_done_arrived(cx, frame)?,
            Kind::Cancel => tag.receiver.cancel_arrived(cx, frame),
            Kind::Cancelled => tag.sender.cancelled_arrived(cx, frame)?,
            Kind::Withdraw => tag.receiver.withdraw_arrived(cx, frame),
            Kind::Withdrawn => tag.sender.withdrawn_arrived(frame)?,
            Kind::Credit => tag.sender.credit_arrived(cx, frame),
            Kind::AskCredit => tag.receiver.ask_credit_arrived(cx, frame),
            Kind::RecallCredit => tag.sender.recall_arrived(cx, frame),
            Kind::ReturnCredit => tag.receiver.return_credit_arrived(cx, frame)?,
            Kind::RmaFragment => rma.fragment_arrived(cx, frame)?,
            Kind::RmaReply => rma.reply_arrived(cx, frame)?,
            Kind::MrAttach => rma.attach_arrived(cx, frame)?,
            Kind::Revoke => rma.revoke_arrived(cx, frame)?,
            Kind::RevokeAck => rma.revoke_ack_arrived(cx, frame)?,
            Kind::Group => coll.frame_arrived(tag, cx, frame)?,
            Kind::ReadBoard => cx.conn.read_board_arrived(peer, frame.header.arg()),
            Kind::BoardValue => {
                let [key, value] = frame.header.arguments();
                coll.board_value_arrived(peer, key, value);
            }
            Kind::Ping => cx.conn.ping_arrived(peer, Errand::of(frame.header)),
            Kind::Pong => {
                cx.conn.pong_arrived(peer, Errand::of(frame.header));
                self.progress_pending(peer);
            }
            Kind::Shutdown => self.shutdown_arrived(frame)?,
        }
        self.dispatch_upcalls();
        if self.cx.conn.live_link(peer).queued_control_frames() > MAX_CONTROL_FRAMES {
            return Err(Violation("it keeps sending without reading the answers"));
        }
        Ok(())
    }

    fn work_completed(&mut self, peer: Peer, work: TypedWrId, fetched: Option<Payload<'_>>) {
        let Self { cx, tag, rma, .. } = self;
        let staged = work.uses_loan.then(|| cx.conn.settle_loan(peer, work)).flatten();
        let fetched = staged.as_ref().map_or(fetched, |(block, len)| Some(block.payload(*len)));
        match work.purpose {
            Purpose::Send => tag.sender.write_ended(cx, peer, work, false),
            Purpose::Claim => tag.sender.claim_answered(cx, peer, work, fetched),
            Purpose::Loan => {}
            Purpose::Receive => tag.receiver.read_completed(cx, peer, work, fetched),
            Purpose::Access | Purpose::AccessFlush => rma.access_completed(cx, peer, work, fetched),
            Purpose::Flush => rma.flush_completed(cx, peer, work, fetched),
            Purpose::Record => rma.key_record_read_completed(cx, peer, work, fetched),
        }
        if let Some((block, _)) = staged {
            cx.conn.free_staging(block);
        }
        // What waited for the loan goes on now, since nothing else need wake the endpoint.
        if work.uses_loan {
            self.progress_pending(peer);
        }
        self.dispatch_upcalls();
    }

    /// Passes on what the layers have left for each other.
    #[inline(always)]
    pub(super) fn dispatch_upcalls(&mut self) {
        if self.cx.has_upcalls() {
            self.dispatch_each_upcall();
        }
    }

    #[inline(never)]
    fn dispatch_each_upcall(&mut self) {
        let Self { cx, tag, rma, coll, .. } = self;
        while let Some(upcall) = cx.next_upcall() {
            match upcall {
                Upcall::GroupMessage(envelope) => coll.review_unexpected(tag, cx, envelope),
                Upcall::Notice(index) => tag.start_notice(cx, index),
                Upcall::EarlyNotice { put, notice } => {
                    if rma.notice_may_follow(cx, put) && tag::try_send(cx, &notice, &Span::EMPTY) {
                        rma.notice_sent(cx, put);
                    }
                }
            }
        }
    }
}
