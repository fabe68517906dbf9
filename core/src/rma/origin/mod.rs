//! The origin's side of one-sided operations: the life of an access, from its start to its end.
//!
//! Each of the three routes ([`direct`], [`nic`] and [`emulated`]) works on one running access at a time and
//! says whether that has ended. Only [`Origin`] starts, queues and ends them.

mod attach;
mod attachments;
mod direct;
mod emulated;
mod lock_waiters;
mod nic;
mod outstanding;
mod queues;
mod remote_mrs;
mod running;

use matchwire_transport::Payload;

use self::{
    attachments::Reached,
    attachments::{Attachment, Attachments},
    direct::DirectExecutor,
    emulated::{Emulated, EmulatedOrigin},
    lock_waiters::LockWaiters,
    nic::NicTransfer,
    outstanding::Outstanding,
    queues::Queues,
    remote_mrs::RemoteMrs,
    running::{Route, Running, RunningAccesses},
};
pub use self::{direct::MappedRange, outstanding::Flush};
use super::{Access, Key, Remote, RmaOp, denial::Denial, exports::Exports, key_frames::KeyFrames};
use crate::{
    Envelope, Error, ErrorKind, Peer, Protocol, Result,
    buffer::Span,
    conn::{Connections, Link, PeerMap, TypedWrId},
    context::{Context, Upcall},
    request::{AccessId, Outcome, Owner, RequestIndex, State},
};

#[derive(Default)]
pub(crate) struct Origin {
    attachments: Attachments,
    mrs: RemoteMrs,
    running: RunningAccesses,
    queues: PeerMap<Queues>,
    lock_waiters: LockWaiters,
    outstanding: Outstanding,
    direct: DirectExecutor,
    emulated: EmulatedOrigin,
}

/// Keys.
impl Origin {
    #[inline(always)]
    pub(super) fn attachment(&self, remote: &Remote) -> Option<&Attachment> {
        self.attachments.find(remote)
    }

    /// The first byte of a key's range, if it is mapped here. It then stays mapped until it is detached.
    pub(crate) fn pin(&self, remote: &Remote) -> Option<*mut u8> {
        self.attachments.pin(remote)
    }

    pub(super) fn attach(
        &mut self,
        cx: &mut Context,
        exports: &Exports,
        frames: &KeyFrames,
        key: &Key,
    ) -> Result<Option<Remote>> {
        let unknown = || Error::invalid("the key is of an endpoint that this one has not met");
        let owner = cx.conn.peers().find(key.owner).ok_or_else(unknown)?;
        cx.conn.watch(owner)?;
        let me = cx.conn.peers().id();
        let reached = if !key.attributes.grantee.admits(me) {
            Err(Denial::ForAnother)
        } else if owner == cx.me() {
            attach::reach_own(exports, key).map(Some)
        } else {
            attach::reach_peer(cx, &mut self.mrs, frames, owner, key)
        };
        // The owner's record says so too, whatever the key's bytes do.
        let is_for_another = |reached: &Reached| !reached.attributes.grantee.admits(me);
        let reached = reached.and_then(|it| {
            if it.as_ref().is_some_and(is_for_another) { Err(Denial::ForAnother) } else { Ok(it) }
        });
        let reached = reached.map_err(|denial| denial.error(&cx.conn, owner))?;
        Ok(reached.map(|reached| self.attachments.insert(owner, key.id, reached)))
    }

    pub(super) fn detach(
        &mut self,
        cx: &mut Context,
        frames: &mut KeyFrames,
        remote: Remote,
    ) -> Result<()> {
        let Some(attachment) = self.attachments.remove(&remote) else {
            let error = remote.unknown(&cx.conn);
            return if error.kind() == ErrorKind::PeerLost { Ok(()) } else { Err(error) };
        };
        if attachment.mr().is_some() && !self.attachments.has_key(remote.owner, remote.key_id) {
            self.give_up_mr(cx, frames, remote.owner, remote.key_id);
        }
        Ok(())
    }

    /// Stops using a key's MR, because its owner has said `Revoke` or its last attachment has gone.
    pub(super) fn give_up_mr(
        &mut self,
        cx: &mut Context,
        frames: &mut KeyFrames,
        owner: Peer,
        key_id: u64,
    ) {
        if cx.conn.link(owner).is_some() {
            self.attachments.mark_revoked(owner, key_id);
            self.mrs.give_up(cx, frames, &mut self.outstanding, owner, key_id);
        }
    }

    pub(super) fn key_record_read_completed(
        &mut self,
        owner: Peer,
        work: TypedWrId,
        fetched: Option<Payload<'_>>,
    ) {
        self.mrs.record_read(owner, work, fetched);
    }

    /// Acknowledges the revocations that can be, and returns whether there were any.
    pub(super) fn acknowledge_revocations(
        &mut self,
        cx: &mut Context,
        frames: &mut KeyFrames,
    ) -> bool {
        self.mrs.poll(cx, frames, &mut self.outstanding)
    }

    #[inline]
    pub(super) fn mark_mappings_for_sweep(&mut self) {
        self.attachments.suspect_arenas();
    }

    pub(super) fn wants_ticks(&self) -> bool {
        self.attachments.needs_sweep()
    }

    pub(super) fn tick(&mut self) {
        if self.attachments.needs_sweep() {
            self.attachments.sweep();
        }
    }

    pub(super) fn release_attachments(&mut self, owner: Peer, is_external: bool) {
        self.attachments.release(owner, is_external);
    }
}

/// Starting and ending.
impl Origin {
    /// Does an access that has just been checked, if it needs only one step and nothing hinders that.
    #[inline(always)]
    pub(super) fn access_at_once(
        &mut self,
        conn: &mut Connections,
        access: &Access,
        direct: MappedRange,
        span: Span,
    ) -> Option<Envelope> {
        if !direct::is_one_step(access, &span)
            || access.notice.is_some()
            || access.is_ordered && !self.lock_waiters.is_empty()
        {
            return None;
        }
        self.direct.try_immediate(conn, access, direct, span)
    }

    /// Starts an access that has just been checked. If it is queued, returns the target peer, whose queues
    /// the caller must then progress.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        cx: &mut Context,
        exports: &Exports,
        index: RequestIndex,
        access: Access,
    ) -> Option<Peer> {
        let remote = access.location.remote;
        let len = access.len(cx.requests[index].span.len());
        cx.requests.set_envelope(index, access.envelope(len));
        let attachment = self.attachments.find(&remote).expect("the access has been checked");
        let route = match choose_route(&mut cx.conn, attachment, &access) {
            Ok(route) => route,
            Err(error) => {
                cx.requests.fail(index, error);
                return None;
            }
        };
        count_traffic(cx, index, route, len);
        if let (Route::Direct, RmaOp::Atomic(update)) = (route, access.op)
            && attachment.attributes().has_nic_atomics
        {
            // The segment is this endpoint's own, but the atomic must be atomic with those of peers' NICs.
            let offset = access.location.block_at(0, len).start;
            match exports.served().update_by_nic(remote.key_id, offset, &update, access.operand) {
                Ok(old) => {
                    cx.requests[index].envelope.data = old;
                    cx.requests.finish(index);
                }
                Err(denial) => cx.requests.fail(index, denial.error(&cx.conn, remote.owner)),
            }
            return None;
        }
        let lock = attachment
            .direct()
            .and_then(MappedRange::lock_id)
            .filter(|_| access.op.update().is_some());
        let is_one_fetch = access.op.fetches() && access.location.layout.is_none();
        self.outstanding.add_access(remote.owner);
        let id = self.running.insert(&mut cx.requests, index, access, len, route);
        let request = cx.requests[index].id();
        match route {
            Route::Direct => {
                self.start_direct(cx, id, lock);
                return None;
            }
            Route::Emulated(_) => self.queues.entry(remote.owner).emulated.push_back(request),
            Route::Nic(_) => {
                self.mrs.begin_use(&remote);
                let is_first = self.queues.get(remote.owner).is_none_or(|all| all.nic.is_empty());
                // A lone read or atomic gains nothing from a batch.
                if is_one_fetch && is_first && self.issue(cx, id, &mut false).is_ok() {
                    return None;
                }
                self.queues.entry(remote.owner).nic.push_back(request);
            }
        }
        Some(remote.owner)
    }

    /// Ends an access with the error that its request holds, if any. One with a notice goes on as a send.
    fn end(&mut self, cx: &mut Context, id: AccessId) {
        let Running { index, ref access, ref route, .. } = self.running[id];
        self.outstanding.remove_access(access.owner());
        if let Route::Nic(_) = route {
            self.mrs.end_use(&mut cx.pending_work, &self.outstanding, &access.location.remote);
            if let Some(link) = cx.conn.link_mut(access.owner()) {
                link.end_loans(cx.requests[index].id());
            }
        }
        let has_notice = access.notice.is_some();
        self.running.remove(id);
        let request = &mut cx.requests[index];
        if !has_notice || request.error.is_some() {
            return cx.requests.finish(index);
        }
        request.state = State::Starting;
        request.span = Span::EMPTY;
        cx.queue(Upcall::Notice(index));
    }

    pub(super) fn fail(&mut self, cx: &mut Context, id: AccessId, error: Error) {
        cx.requests[self.running[id].index].error = Some(error);
        self.end(cx, id);
    }

    /// Fails an access as cancelled, unless it has begun.
    pub(super) fn cancel(&mut self, cx: &mut Context, id: AccessId) {
        if self.running[id].bytes_moved().is_some() {
            return;
        }
        let owner = self.running[id].access.owner();
        self.fail(cx, id, Error::CANCELLED);
        // The ids of cancelled accesses must not pile up in a queue that is not moving.
        let Some(Queues { emulated, nic }) = self.queues.get_mut(owner) else { return };
        for queue in [emulated, nic] {
            if queue.len() > 2 * self.running.len() + 64 {
                queue.retain(|&request| cx.requests.find_open(request).is_some());
            }
        }
    }

    /// Gives the caller of an access that has begun its outcome and its buffer, and goes on without them.
    /// Fails if the NIC may touch the buffer, or memory for a copy is short.
    pub(super) fn leave_running(&mut self, cx: &mut Context, id: AccessId) -> Option<Outcome> {
        let Running { index, access, sent, route, .. } = &self.running[id];
        let request = &mut cx.requests[*index];
        if request.span.arena().is_some()
            || matches!(route, Route::Nic(transfer) if transfer.touches_buffer())
        {
            return None;
        }
        if let Some(link) = cx.conn.link_mut(access.owner()) {
            link.end_loans(request.id());
        }
        let (error, held) = if access.op.sends() {
            let len = request.span.len();
            let held = request.make_private(len, sent.done.min(len)..len)?;
            (Error::unconfirmed(access.owner(), &cx.conn.name(access.owner())), held)
        } else {
            (Error::CANCELLED, request.take_buffer())
        };
        Some((cx.requests.conclude_early(*index, Some(error), Owner::Abandoned), held))
    }

    pub(super) fn running(&self) -> &RunningAccesses {
        &self.running
    }

    #[inline(always)]
    pub(crate) fn running_count(&self) -> usize {
        self.running.len()
    }

    pub(crate) fn has_accesses_to(&self, owner: Peer) -> bool {
        self.outstanding.has_accesses(owner)
    }

    /// Notes that an owner is lost. Its accesses are failed next.
    pub(super) fn link_ended(&mut self, owner: Peer, error: &Error) {
        self.outstanding.owner_lost(owner, error);
        self.queues.remove(owner);
        self.mrs.forget(owner);
    }

    pub(super) fn forget(&mut self, owner: Peer) {
        self.outstanding.forget(owner);
    }
}

/// Flushes.
impl Origin {
    pub(super) fn has_drained(&mut self, cx: &mut Context, which: Flush) -> bool {
        match which {
            Flush::Local => self.running.len() == 0,
            Flush::Peer(owner) => {
                !cx.conn.peers().has_entry(owner) || self.outstanding.has_drained(cx, owner)
            }
            Flush::All => self.running.len() == 0 && self.outstanding.have_all_drained(cx),
        }
    }

    pub(super) fn flush_completed(&mut self, cx: &mut Context, owner: Peer, work: TypedWrId) {
        self.outstanding.flush_completed(owner, work);
        self.mrs.review(&mut cx.pending_work, owner);
    }

    #[inline(always)]
    pub(super) fn is_flushed(&self) -> bool {
        self.running.len() == 0 && self.outstanding.is_empty()
    }

    pub(super) fn flush_outcome(&mut self, which: Flush) -> Result<()> {
        self.outstanding.outcome(which)
    }
}

/// Chooses the route of an access, or fails if its owner or its key is known to have gone.
#[inline(always)]
fn choose_route(conn: &mut Connections, attachment: &Attachment, access: &Access) -> Result<Route> {
    let owner = access.owner();
    if conn.link(owner).is_none_or(Link::is_closing) {
        conn.watch_owner(owner)?;
    }
    if access.location.remote.is_emulated(access.op.right()) {
        return Ok(Route::Emulated(Emulated::default()));
    }
    if attachment.is_revoked() {
        if conn.link(owner).is_some_and(|link| link.is_peer_gone()) {
            return Err(owner_gone(conn, owner));
        }
        return Err(Denial::Revoked.error(conn, owner));
    }
    Ok(match attachment.mr() {
        Some(mr) => Route::Nic(NicTransfer::new(mr)),
        None if attachment.direct().is_some() => Route::Direct,
        None => Route::Emulated(Emulated::default()),
    })
}

fn count_traffic(cx: &mut Context, index: RequestIndex, route: Route, len: usize) {
    let request = &cx.requests[index];
    let protocol = match route {
        Route::Direct => Protocol::Direct,
        Route::Emulated(_) => Protocol::Emulated,
        Route::Nic(_) => Protocol::Device,
    };
    cx.conn.traffic_with(request.envelope.peer).outgoing(protocol).add(1, len);
}

/// The error of an access whose owner has let go of its link, which the provider has yet to report.
#[cold]
fn owner_gone(conn: &Connections, owner: Peer) -> Error {
    let name = conn.name(owner);
    if conn.is_evicted_by(owner) {
        return Error::evicted(&name).with_peer(owner);
    }
    let text = format_args!("{name} is lost: it has closed or ended");
    Error::new(ErrorKind::PeerLost, text).with_peer(owner)
}
