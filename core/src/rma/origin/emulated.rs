//! The origin's side of an emulated access: it sends the fragments, and lands the replies.

#![forbid(unsafe_code)]

use matchwire_transport::Payload;

use super::{
    outstanding::Outstanding,
    running::{Route, Running, Status},
};
use crate::{
    Error,
    conn::{Blocked, Errand, Header, Kind, LinkTx, Violation},
    context::Context,
    request::{Request, RequestTable},
    rma::{
        RmaOp,
        wire::{FragmentFields, MAX_UNANSWERED},
    },
    strided::StridedBlocks,
};

/// How far an emulated access has got.
#[derive(Clone, Copy, Default)]
pub(in crate::rma) struct Emulated {
    /// Its fragments whose last reply has not come.
    unanswered: usize,
    /// Whether it will send no more: the last has gone, or one has been denied.
    is_all_sent: bool,
}

impl Emulated {
    pub(super) fn is_all_sent(&self) -> bool {
        self.is_all_sent
    }
}

#[derive(Default)]
pub(super) struct EmulatedOrigin {
    /// The runs of the fragment that is being written, kept for their memory.
    runs: Vec<StridedBlocks>,
}

impl EmulatedOrigin {
    /// Sends what is left of an access's fragments, unless it must first have replies or a `Pong`. `moved` is
    /// set if any goes out.
    pub(super) fn send_rest(
        &mut self,
        cx: &mut Context,
        outstanding: &mut Outstanding,
        running: &mut Running,
        moved: &mut bool,
    ) -> Result<Status, Blocked> {
        let Route::Emulated(mut emulated) = running.route else { return Ok(Status::Running) };
        let owner = running.access.owner();
        let mut tx = cx.conn.live_tx(owner);
        if running.sent.done == 0
            && !tx.ensure_peer_responsive(&cx.requests, running.index, Errand::Access)
        {
            return Ok(Status::Running);
        }
        while !emulated.is_all_sent && outstanding.unanswered(owner) < MAX_UNANSWERED {
            self.send_next(&mut tx, &cx.requests[running.index], running)?;
            outstanding.await_reply(owner);
            emulated.unanswered += 1;
            emulated.is_all_sent = running.sent.done == running.len;
            running.route = Route::Emulated(emulated);
            *moved = true;
        }
        let has_ended = emulated.is_all_sent && running.access.ends_when_sent();
        Ok(if has_ended { Status::Ended } else { Status::Running })
    }

    fn send_next(
        &mut self,
        tx: &mut LinkTx<'_>,
        request: &Request,
        Running { access, len, sent, .. }: &mut Running,
    ) -> Result<(), Blocked> {
        let max_len = FragmentFields::max_bytes(tx.link().longest_payload());
        let end = access.location.offset + access.reach(*len);
        let mut fields =
            FragmentFields { op: access.op, end: end as u64, len: (*len - sent.done).min(max_len) };
        self.runs.clear();
        access.location.append_runs(sent.done, fields.len, *len, &mut self.runs);
        tx.write_with(fields.payload_len(&self.runs), |room| {
            fields.trim(&mut self.runs, room.len());
            let operands = fields.write(&self.runs, room);
            match access.op {
                RmaOp::Put | RmaOp::Accumulate { .. } => request.span.pack(sent, operands),
                RmaOp::Get => sent.done += fields.len,
                RmaOp::Atomic(_) => {
                    operands.copy_from(access.operand.to_ne_bytes()[..fields.len].into());
                    sent.done += fields.len;
                }
            }
            let header =
                Header::new(Kind::RmaFragment, [access.location.remote.key_id, request.id().0]);
            Some((header, fields.payload_len(&self.runs)))
        })
    }
}

pub(super) struct Reply<'a> {
    /// The next bytes that the access has fetched.
    pub(super) fetched: Payload<'a>,
    pub(super) error: Option<Error>,
    /// Whether it is the last reply to its fragment.
    pub(super) is_last: bool,
}

pub(super) fn land_reply(
    requests: &mut RequestTable,
    running: &mut Running,
    reply: Reply<'_>,
) -> Result<Status, Violation> {
    let Route::Emulated(emulated) = &mut running.route else {
        return Err(Violation::UNKNOWN_REQUEST);
    };
    let request = &mut requests[running.index];
    let asked = if running.access.op.fetches() { running.sent.done } else { 0 };
    if reply.fetched.len() > asked - running.fetched.done {
        return Err(Violation::WRONG_LENGTH);
    }
    emulated.unanswered =
        emulated.unanswered.checked_sub(reply.is_last.into()).ok_or(Violation::WRONG_LENGTH)?;
    if let Some(error) = reply.error {
        emulated.is_all_sent = true;
        request.error.get_or_insert(error);
    }
    let is_answered = emulated.is_all_sent && emulated.unanswered == 0;
    if request.error.is_none() {
        if !reply.fetched.is_empty() {
            running.land(request, reply.fetched);
        }
        if is_answered && running.fetched.done < asked {
            return Err(Violation::WRONG_LENGTH);
        }
    }
    Ok(if is_answered { Status::Ended } else { Status::Running })
}
