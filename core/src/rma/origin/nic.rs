//! Accesses that the origin's NIC does, by WRs on the MR that the owner has registered for the key.
//!
//! RDMA reads and atomics complete one by one. RDMA writes report no completion, and one flush read after
//! them completes when they are visible, which also tells that the NIC has finished with the source.

#![forbid(unsafe_code)]

use matchwire_transport::{Payload, RdmaOp};

use super::{
    outstanding::Outstanding,
    remote_mrs::RemoteMr,
    running::{Route, Running, Status},
};
use crate::{
    buffer::Cursor,
    conn::{Blocked, CopyMode, LinkTx, LocalMemory, Purpose, TypedWrId},
    context::{Context, Upcall},
    request::{Request, RequestTable},
    rma::{Access, RmaOp, denial::Denial, op::nic_atomic},
};

/// How far an access through the NIC has got.
#[derive(Clone, Copy)]
pub(in crate::rma) struct NicTransfer {
    mr: RemoteMr,
    /// Its signalled WRs that have not completed.
    outstanding: usize,
    is_all_posted: bool,
    /// Whether any WR has the NIC touch the access's own buffer, which is in an arena.
    is_zero_copy: bool,
    /// Whether any WR has the NIC touch the access's own buffer through a pin.
    is_pinned: bool,
    /// Whether any WR may be on a further rail, which neither `exit` nor `disconnect` waits for.
    may_be_striped: bool,
}

impl NicTransfer {
    pub(super) fn new(mr: RemoteMr) -> Self {
        Self {
            mr,
            outstanding: 0,
            is_all_posted: false,
            is_zero_copy: false,
            is_pinned: false,
            may_be_striped: false,
        }
    }

    pub(super) fn is_all_posted(&self) -> bool {
        self.is_all_posted
    }

    pub(super) fn is_zero_copy(&self) -> bool {
        self.is_zero_copy
    }

    /// Whether the NIC has been let at the access's own buffer in either way.
    pub(super) fn touches_buffer(&self) -> bool {
        self.is_zero_copy || self.is_pinned
    }

    fn status(&self) -> Status {
        if self.is_all_posted && self.outstanding == 0 { Status::Ended } else { Status::Running }
    }

    /// Posts the WR for the next of the access's `len` bytes.
    #[inline(always)]
    fn post_next(
        &mut self,
        tx: &mut LinkTx<'_>,
        request: &Request,
        access: &Access,
        len: usize,
        sent: &mut Cursor,
    ) -> Result<(), Blocked> {
        let block = access.location.block_at(sent.done, len);
        let remote = self.mr.data.offset(block.start as u64);
        let work = TypedWrId::new(Purpose::Access, request.id().0);
        let copy_mode = if let RmaOp::Atomic(update) = &access.op {
            tx.post_unbuffered(nic_atomic(update, access.operand), remote, len, work)?;
            sent.done = len;
            tx.link().traffic.note_copy(0, len);
            CopyMode::Bounced
        } else if access.op.fetches() && tx.is_always_bounced(len) {
            let work = TypedWrId { offset: sent.done, ..work };
            tx.post_unbuffered(RdmaOp::Read, remote, block.block_len, work)?;
            tx.link().traffic.note_copy(sent.done, block.block_len);
            sent.done += block.block_len;
            CopyMode::Bounced
        } else if access.op.fetches() {
            let sink = LocalMemory::sink(request, len);
            tx.post_transfer(RdmaOp::Read, remote, &sink, sent, block.block_len, Some(work))?
        } else {
            let write =
                if access.notice.is_some() { RdmaOp::WriteBeforeNotice } else { RdmaOp::Write };
            tx.post_transfer(
                write,
                remote,
                &LocalMemory::source(request, len),
                sent,
                block.block_len,
                None,
            )?
        };
        self.is_zero_copy |= copy_mode == CopyMode::ZeroCopy;
        self.is_pinned |= copy_mode == CopyMode::Pinned;
        self.may_be_striped |= copy_mode != CopyMode::Bounced;
        self.outstanding += usize::from(access.op.fetches());
        Ok(())
    }
}

/// Posts what is left of an access's WRs, or fails it unless `is_key_valid`. `moved` is set if any is
/// posted.
pub(super) fn post_rest(
    cx: &mut Context,
    outstanding: &mut Outstanding,
    running: &mut Running,
    is_key_valid: bool,
    moved: &mut bool,
) -> Result<Status, Blocked> {
    let Running { index, access, len, sent, route: Route::Nic(transfer), .. } = running else {
        return Ok(Status::Running);
    };
    let len = *len;
    let owner = access.owner();
    let request = &mut cx.requests[*index];
    if !is_key_valid && (sent.done < len || len == 0) && request.error.is_none() {
        request.error = Some(Denial::Revoked.error(&cx.conn, owner));
    }
    let mut tx = cx.conn.live_tx(owner);
    while is_key_valid && sent.done < len {
        // This is asked once: the provider keeps the order even if the post must be retried.
        if std::mem::take(&mut access.is_ordered) {
            tx.order_next();
        }
        transfer.post_next(&mut tx, request, access, len, sent)?;
        *moved = true;
    }
    let has_failed = request.error.is_some();
    if !has_failed && access.ends_when_sent() && !transfer.may_be_striped {
        outstanding.add_unflushed_put(owner, transfer.mr.record);
        return Ok(Status::Ended);
    }
    let put = request.id();
    let last_wr = TypedWrId::new(Purpose::AccessFlush, put.0);
    if !access.op.fetches() || has_failed || len == 0 {
        tx.post_unbuffered(RdmaOp::Flush, transfer.mr.record, 1, last_wr)?;
        transfer.outstanding += 1;
        *moved = true;
        // The notice follows the flush read: the target may close when it sees it, which would fail the read.
        if let Some(notice) = access.notice().filter(|_| !has_failed && len > 0) {
            cx.queue(Upcall::EarlyNotice { put, notice });
        }
    } else if !access.op.sends() && tx.link().capabilities().reads_outlast_link {
        // Reads can outlast the link here. Confirm that the target was still connected, or the bytes may be
        // from a segment that it has used again.
        tx.post_unbuffered(RdmaOp::ConfirmReads, transfer.mr.record, 0, last_wr)?;
        transfer.outstanding += 1;
        *moved = true;
    }
    transfer.is_all_posted = true;
    Ok(transfer.status())
}

/// Notes that a WR of an access has completed, and lands what it fetched if that came through a bounce buffer.
pub(super) fn completed(
    requests: &mut RequestTable,
    running: &mut Running,
    work: TypedWrId,
    fetched: Option<Payload<'_>>,
) -> Status {
    let Route::Nic(transfer) = &mut running.route else { return Status::Running };
    transfer.outstanding -= 1;
    let status = transfer.status();
    if let Some(bytes) = fetched.filter(|_| work.purpose == Purpose::Access) {
        // Reads that went straight into the sink have not moved the cursor.
        if running.fetched.done != work.offset {
            running.fetched = Cursor::at(work.offset);
        }
        running.land(&mut requests[running.index], bytes);
    }
    status
}
