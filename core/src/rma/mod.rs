//! One-sided operations (RMA): puts, gets, accumulates and atomics on the segments of peers.
//!
//! The owner of a segment makes keys to it, and revokes them ([`exports`]). An [`origin`] attaches a key,
//! and then does each [`Access`] in one of three ways: directly, by loads and stores where the segment is
//! mapped; through its NIC, by WRs on the key's MR; or emulated, in frames that the [`target`] serves. A
//! direct or emulated access ends at a [`local_target`], where atomics take the segment's [`lock`].

mod access;
mod denial;
mod exports;
mod key;
mod key_frames;
mod local_target;
mod lock;
mod op;
mod origin;
mod record;
mod remote;
mod retry;
mod target;
mod wire;

use std::sync::Arc;

use matchwire_transport::{Fence, Payload};

pub(crate) use access::Access;
pub(crate) use exports::Keys;
pub use key::{Key, Rights};
pub(crate) use op::RmaOp;
pub use origin::Flush;
pub(crate) use origin::MappedRange;
pub use remote::{Remote, Target};

use self::{
    exports::Exports,
    key_frames::KeyFrames,
    origin::Origin,
    target::{EmulatedTarget, Owner},
};
use crate::{
    Envelope, Error, ErrorKind, OpId, Peer, Result,
    buffer::{Span, Store},
    conn::{EndedLink, Frame, TypedWrId, Violation},
    context::{Context, PendingWork},
    request::{AccessId, Outcome, RequestIndex, State},
};

/// The one-sided layer of an endpoint. It passes each call and event to the parts that it concerns.
pub(crate) struct Rma {
    exports: Exports,
    origin: Origin,
    target: EmulatedTarget,
    key_frames: KeyFrames,
}

/// What the program asks for.
impl Rma {
    pub(crate) fn new(cx: &mut Context) -> Self {
        let exports = Exports::new(&cx.drops);
        let owner =
            Owner::new(exports.served().clone(), cx.conn.owner_id(), cx.conn.board().clone());
        cx.conn.set_responders(Arc::new(owner));
        Self {
            target: EmulatedTarget::new(exports.served().clone()),
            exports,
            origin: Origin::default(),
            key_frames: KeyFrames::default(),
        }
    }

    pub(crate) fn exports(&self) -> &Exports {
        &self.exports
    }

    pub(crate) fn exports_mut(&mut self) -> &mut Exports {
        &mut self.exports
    }

    #[inline(always)]
    pub(crate) fn origin(&self) -> &Origin {
        &self.origin
    }

    pub(crate) fn start_revoking(&mut self, cx: &mut Context, index: RequestIndex, keys: Keys) {
        self.exports.start_revoking(cx, &mut self.key_frames, index, keys);
    }

    /// Attaches a key, unless the connection, a mapping or an RDMA read is still awaited.
    pub(crate) fn attach(&mut self, cx: &mut Context, key: &Key) -> Result<Option<Remote>> {
        self.origin.attach(cx, &self.exports, &self.key_frames, key)
    }

    pub(crate) fn detach(&mut self, cx: &mut Context, remote: Remote) -> Result<()> {
        self.origin.detach(cx, &mut self.key_frames, remote)
    }

    /// Does an access that has just been checked, if that is possible without a request.
    #[inline(always)]
    pub(crate) fn access_at_once(
        &mut self,
        cx: &mut Context,
        access: &Access,
        direct: MappedRange,
        span: Span,
    ) -> Option<Envelope> {
        self.origin.access_at_once(&mut cx.conn, access, direct, span)
    }

    /// Starts an access that has just been checked.
    pub(crate) fn start(&mut self, cx: &mut Context, index: RequestIndex, access: Access) {
        if let Some(queued_for) = self.origin.start(cx, &self.exports, index, access) {
            self.progress_link(cx, queued_for);
        }
    }

    /// Cancels a revocation's wait, or an access that has moved nothing yet.
    pub(crate) fn cancel(&mut self, cx: &mut Context, index: RequestIndex) {
        if let State::Access(id) = cx.requests[index].state {
            self.origin.cancel(cx, id);
        } else if let State::Revoking = cx.requests[index].state {
            cx.requests.fail(index, Error::CANCELLED);
        }
    }

    /// Ends an access for its caller, unless the NIC may touch its buffer or memory is short. One that has
    /// begun is carried through from a copy.
    pub(crate) fn detach_caller(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
    ) -> Option<Outcome> {
        self.cancel(cx, index);
        if let State::Access(id) = cx.requests[index].state {
            return self.origin.leave_running(cx, id);
        }
        Some(cx.requests.collect(index))
    }

    /// Whether a flush has no more to wait for. It posts the WRs that it needs to find out.
    pub(crate) fn has_drained(&mut self, cx: &mut Context, which: Flush) -> bool {
        self.origin.has_drained(cx, which)
    }

    /// Whether no flush would have anything to wait for or to report.
    #[inline(always)]
    pub(crate) fn is_flushed(&self) -> bool {
        self.origin.is_flushed()
    }

    /// What a flush that has drained reports.
    pub(crate) fn flush_outcome(&mut self, which: Flush) -> Result<()> {
        self.origin.flush_outcome(which)
    }
}

/// Frames, completed WRs, and the passing of time.
impl Rma {
    pub(crate) fn fragment_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        self.target.fragment_arrived(cx, frame)?;
        if self.target.has_waiting(frame.peer) {
            self.progress_link(cx, frame.peer);
        }
        Ok(())
    }

    pub(crate) fn reply_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        self.origin.reply_arrived(cx, frame)?;
        if self.origin.has_queued(frame.peer) {
            self.progress_link(cx, frame.peer);
        }
        Ok(())
    }

    pub(crate) fn attach_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        self.exports.add_holder(cx, &mut self.key_frames, frame.peer, frame.header.arg())
    }

    pub(crate) fn revoke_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        self.origin.give_up_mr(cx, &mut self.key_frames, frame.peer, frame.header.arg());
        Ok(())
    }

    pub(crate) fn revoke_ack_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        self.exports.remove_holder(cx, frame.peer, frame.header.arg());
        // The peer is reading its frames, so there may be room for more.
        if self.key_frames.are_waiting_for(frame.peer) {
            cx.pending_work.insert(PendingWork::POLL_RMA);
        }
        Ok(())
    }

    /// A WR of an access has completed: one that moved data, or the flush read after those.
    pub(crate) fn access_completed(
        &mut self,
        cx: &mut Context,
        peer: Peer,
        work: TypedWrId,
        fetched: Option<Payload<'_>>,
    ) {
        self.origin.access_completed(cx, peer, work, fetched);
    }

    pub(crate) fn flush_completed(
        &mut self,
        cx: &mut Context,
        peer: Peer,
        work: TypedWrId,
        _fetched: Option<Payload<'_>>,
    ) {
        self.origin.flush_completed(cx, peer, work);
    }

    pub(crate) fn key_record_read_completed(
        &mut self,
        _cx: &mut Context,
        peer: Peer,
        work: TypedWrId,
        fetched: Option<Payload<'_>>,
    ) {
        self.origin.key_record_read_completed(peer, work, fetched);
    }

    /// Whether the notice of a put whose WRs have been posted could be sent now without overtaking them.
    pub(crate) fn notice_may_follow(&self, cx: &mut Context, put: OpId) -> bool {
        self.origin.notice_may_follow(cx, put)
    }

    /// Notes that the worker has sent it, so that the put ends without one.
    pub(crate) fn notice_sent(&mut self, cx: &Context, put: OpId) {
        self.origin.notice_sent(cx, put);
    }

    /// Sends the replies and fragments, and posts the WRs, that wait for room on a link. Returns whether any
    /// went out.
    #[inline]
    pub(crate) fn progress_pending(&mut self, cx: &mut Context, peer: Peer) -> bool {
        (self.target.has_waiting(peer) || self.origin.has_queued(peer))
            && self.progress_link(cx, peer)
    }

    fn progress_link(&mut self, cx: &mut Context, peer: Peer) -> bool {
        let Some(mut tx) = cx.conn.tx(peer) else { return false };
        tx.batch(true);
        let mut moved = false;
        let control = tx.send_queued_control(&mut moved);
        let replies = self.target.progress_pending(cx, peer, &mut moved);
        let accesses = self.origin.progress_pending(cx, peer, &mut moved);
        let mut tx = cx.conn.live_tx(peer);
        tx.batch(false);
        if control.and(replies).and(accesses).is_err() {
            tx.note_blocked(moved);
        }
        moved
    }

    /// Looks again at whatever no event would report, and returns whether anything moved. It must follow
    /// every event of the shm provider, which may have heard of a freed arena.
    pub(crate) fn poll(&mut self, cx: &mut Context) -> bool {
        self.origin.mark_mappings_for_sweep();
        if !cx.pending_work.contains(PendingWork::POLL_RMA) {
            return false;
        }
        cx.pending_work.remove(PendingWork::POLL_RMA);
        self.exports.poll(cx)
            | self.origin.retry_stalled(cx)
            | self.target.poll(cx)
            | self.origin.acknowledge_revocations(cx, &mut self.key_frames)
            | self.key_frames.send_queued(cx)
    }

    /// Whether any part waits for something that only polling finds, however seldom.
    fn is_waiting(&self) -> bool {
        self.exports.is_waiting()
            || self.origin.has_stalled()
            || self.target.is_waiting_for_lock()
            || !self.key_frames.is_empty()
    }

    pub(crate) fn wants_ticks(&self, cx: &Context) -> bool {
        // What is polled now may be put off to a tick on the way to sleep.
        cx.pending_work.contains(PendingWork::POLL_RMA)
            || self.is_waiting()
            || self.origin.wants_ticks()
            || self.exports.wants_ticks()
    }

    pub(crate) fn tick(&mut self, cx: &mut Context) {
        if self.is_waiting() {
            cx.pending_work.insert(PendingWork::POLL_RMA);
        }
        self.target.tick();
        self.exports.tick(cx);
        self.origin.tick();
    }

    /// Revokes the keys of dropped segments, and ends the quarantines whose fences have passed.
    pub(crate) fn take_dropped(&mut self, cx: &mut Context) {
        self.exports.take_dropped(cx, &mut self.key_frames);
    }
}

/// The loss of a peer, and closing.
impl Rma {
    /// Cleans up after the link of a lost peer, or after a connection that was refused. Returns whether the
    /// peer may be in the middle of a direct access.
    pub(crate) fn link_ended(
        &mut self,
        cx: &mut Context,
        lost: Option<(Peer, &Error)>,
        ended: &EndedLink,
    ) -> bool {
        let is_running = self.exports.link_ended(cx, lost.map(|(peer, _)| peer), ended);
        if let Some((peer, error)) = lost {
            self.origin.link_ended(peer, error);
            self.target.link_ended(cx, peer);
            self.key_frames.forget(peer);
            self.exports.revoke_grants(cx, &mut self.key_frames, peer);
        }
        is_running
    }

    /// Fails an access whose link has ended. A sink that an RDMA read may still write to is quarantined.
    pub(crate) fn fail_access(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        mut error: Error,
        ended: &EndedLink,
    ) {
        let State::Access(id) = cx.requests[index].state else { return };
        if let Some(fence) = &ended.unfenced.reads
            && self.origin.is_read_into_sink(id)
        {
            if let Some(store) = cx.requests[index].quarantine(fence) {
                self.exports.quarantine_sink(store, fence.clone());
            }
            let text = format_args!("{error}; the buffer is withheld, as it may still be written");
            let peer = cx.requests[index].envelope.peer;
            error = Error::new(ErrorKind::PeerLost, text).with_peer(peer);
        }
        self.origin.fail(cx, id, error);
    }

    /// Keeps a segment from being reclaimed until `fence`, since a transfer into it may go on until then.
    pub(crate) fn quarantine_sink(&mut self, store: Arc<Store>, fence: Fence) {
        self.exports.quarantine_sink(store, fence);
    }

    /// Unmaps the memory of a lost peer, all of whose requests have been failed.
    pub(crate) fn requests_failed(&mut self, cx: &mut Context, peer: Peer) {
        self.origin.release_attachments(peer, cx.conn.peers().is_external(peer));
    }

    /// Drops what is kept of a lost peer whose entry another has taken.
    pub(crate) fn forget(&mut self, peer: Peer) {
        self.origin.forget(peer);
    }

    /// Ends a revocation's wait or a stalled access, which ending the links would not. Any other access is
    /// left as it is.
    pub(crate) fn give_up(&mut self, cx: &mut Context, index: RequestIndex) {
        if let State::Access(id) = cx.requests[index].state {
            self.origin.give_up_if_stalled(cx, id);
        } else {
            self.cancel(cx, index);
        }
    }

    pub(crate) fn revoke_all(&mut self, cx: &mut Context) {
        self.exports.revoke_all(cx, &mut self.key_frames);
    }

    /// Frees the unused keys of an endpoint whose links have ended. Returns false if it cannot yet tell which.
    pub(crate) fn free_keys_at_close(&mut self, cx: &mut Context) -> bool {
        self.exports.free_keys_at_close(cx)
    }

    /// Quarantines the segments that a closed endpoint has not proved to be unused.
    pub(crate) fn abandon(&mut self, cx: &mut Context) {
        self.exports.abandon(cx);
    }
}

/// What the worker needs to know.
impl Rma {
    /// The bytes that an access has sent or asked for, unless it has yet to begin.
    pub(crate) fn bytes_moved(&self, id: AccessId) -> Option<usize> {
        self.origin.running()[id].bytes_moved()
    }

    /// Whether emulated fragments of a peer wait for their replies.
    pub(crate) fn owes_answers(&self, peer: Peer) -> bool {
        self.target.has_waiting(peer)
    }

    /// Whether no access is running.
    pub(crate) fn is_idle(&self) -> bool {
        self.origin.running_count() == 0
    }

    pub(crate) fn has_keys(&self) -> bool {
        self.exports.has_keys()
    }

    /// The notices that running puts have yet to send.
    pub(crate) fn pending_notices(&self) -> impl Iterator<Item = Envelope> {
        self.origin.running().notices()
    }

    /// What a stall report says of an access.
    pub(crate) fn describe(&self, id: AccessId, peer_name: &str) -> String {
        self.origin.running()[id].describe(peer_name)
    }

    /// How many MRs have been registered for keys.
    pub(crate) fn registrations(&self) -> u64 {
        self.exports.registrations()
    }

    /// Panics unless the running accesses and their requests name each other.
    pub(crate) fn check_invariants(&self, cx: &Context) {
        self.origin.running().check_invariants(&cx.requests);
    }
}
