//! Accesses that the origin does itself, by loads and stores to its own memory or to an owner's that it has
//! mapped.
//!
//! There is one executor. The fast path inlines it for an access that takes one step and has no request. It must
//! inline whole, and never pass `&Access` to a call, so that the access stays in registers.

use std::ptr::NonNull;

use matchwire_transport::{Bytes, Payload, Room};

use super::running::Running;
use crate::{
    Envelope, Level, Protocol, Traffic,
    buffer::{Cursor, Span},
    conn::{Connections, KeyRefusal},
    context::Context,
    reduce::Update,
    rma::{
        Access, RmaOp,
        denial::Denial,
        local_target::{LocalTarget, MAX_BYTES_PER_LOCK},
        lock::{Locker, Obstacle, Waiter},
        record::KeyRecord,
        retry::LockRetry,
    },
};

/// A key's range in this process's address space. It is good until the key is detached or unmapped.
#[derive(Clone, Copy)]
pub struct MappedRange {
    target: LocalTarget,
    record: NonNull<KeyRecord>,
}

impl MappedRange {
    /// # Safety
    ///
    /// The record must stay mapped for as long as this is used, and so must the range while the record says
    /// that the key is valid.
    pub(super) unsafe fn new(target: LocalTarget, record: &KeyRecord) -> Self {
        Self { target, record: record.into() }
    }

    #[inline(always)]
    pub(super) fn is_valid(self, key_id: u64) -> bool {
        // SAFETY: the attachment keeps the record mapped.
        unsafe { self.record.as_ref() }.is_valid(key_id)
    }

    pub(super) fn base(self) -> *mut u8 {
        self.target.base()
    }

    pub(super) fn lock_id(self) -> Option<usize> {
        self.target.lock_id()
    }
}

/// Why an access has not been done in full.
pub(super) enum DirectError {
    /// The segment's lock is held.
    Busy(LockRetry),
    Denied(Denial),
    /// The owner has let go of the link.
    OwnerGone,
}

/// What an access that may take several steps keeps between them.
struct ResumeState<'a> {
    sent: &'a mut Cursor,
    fetched: &'a mut Cursor,
    waiter: &'a mut Waiter,
}

/// Whether an access takes the segment's lock once at most, and needs no bounce buffer.
#[inline(always)]
pub(super) fn is_one_step(access: &Access, local: &Span) -> bool {
    match access.op {
        RmaOp::Put | RmaOp::Get => true,
        RmaOp::Atomic(_) => access.location.layout.is_none(),
        RmaOp::Accumulate { fetches, .. } => {
            !fetches && local.len() <= MAX_BYTES_PER_LOCK && local.is_contiguous()
        }
    }
}

#[derive(Default)]
pub(super) struct DirectExecutor {
    /// Its capacity holds the packed operands of one step of an accumulate, and then its results.
    staging: Vec<u8>,
}

impl DirectExecutor {
    /// Does an access that has just been checked and [is one step](is_one_step), unless anything hinders it.
    #[inline(always)]
    pub(super) fn try_immediate(
        &mut self,
        conn: &mut Connections,
        access: &Access,
        direct: MappedRange,
        local: Span,
    ) -> Option<Envelope> {
        let len = access.len(local.len());
        let (data, traffic) = self.execute(conn, access, direct, local, None).ok()?;
        traffic.outgoing(Protocol::Direct).add(1, len);
        Some(Envelope { data, ..access.envelope(len) })
    }

    /// Does as much of a running access as its segment's lock allows.
    pub(super) fn advance(
        &mut self,
        cx: &mut Context,
        running: &mut Running,
        direct: MappedRange,
        waiter: &mut Waiter,
    ) -> Result<(), DirectError> {
        let Running { index, access, sent, fetched, .. } = running;
        let request = &mut cx.requests[*index];
        let mut has_retried = false;
        loop {
            let progress = ResumeState { sent, fetched, waiter };
            match self.execute(&mut cx.conn, access, direct, request.span, Some(progress)) {
                Ok((old, _)) if access.op.is_atomic() => request.envelope.data = old,
                Ok(_) => {}
                Err(DirectError::Busy(LockRetry::Now)) if !has_retried => {
                    has_retried = true;
                    continue;
                }
                Err(hindrance) => return Err(hindrance),
            }
            return Ok(());
        }
    }

    /// Does an access that has been checked, or what `progress` says is left of it. Without that it must be
    /// one step. Returns an atomic's old value or zero, and the counters of the traffic with the owner.
    #[inline(always)]
    fn execute<'a>(
        &mut self,
        conn: &'a mut Connections,
        access: &Access,
        direct: MappedRange,
        local: Span,
        mut progress: Option<ResumeState<'_>>,
    ) -> Result<(u64, &'a mut Traffic), DirectError> {
        let remote = access.location.remote;
        let is_valid = move || direct.is_valid(remote.key_id);
        let entered = conn.enter_key(remote.owner, remote.key_id, progress.is_none(), is_valid);
        let (key, traffic) = match entered {
            Ok(entered) => entered,
            Err(KeyRefusal::Revoked) => return Err(DirectError::Denied(Denial::Revoked)),
            Err(KeyRefusal::Gone) => return Err(DirectError::OwnerGone),
        };
        let mut locker = Locker::new(key.signer());
        if let Some(progress) = &progress {
            locker = locker.waiting_as(progress.waiter);
        }
        let target = direct.target;
        let len = access.len(local.len());
        // SAFETY: the access has been checked against the key's range, which is alive while the key is used.
        let selected = unsafe { access.location.span(target.base(), len) };
        let outcome = match access.op {
            RmaOp::Put => copy(local, selected),
            RmaOp::Get => copy(selected, local),
            RmaOp::Atomic(update) => {
                let offset = match access.location.layout {
                    Some(_) if progress.is_some() => access.location.block_at(0, len).start,
                    Some(_) | None => access.location.offset,
                };
                let word = target.base().wrapping_add(offset);
                // SAFETY: the check found the word to be in the range and aligned.
                unsafe { target.update_word(locker, word, update, access.operand) }
            }
            RmaOp::Accumulate { update, fetches } => {
                let accumulate = Accumulate { target, locker, update, selected };
                // SAFETY: the check found that the key allows it, and that its elements are aligned.
                unsafe {
                    match &mut progress {
                        Some(progress) => {
                            accumulate.rest(local, fetches, progress, &mut self.staging)
                        }
                        None => accumulate.step(0, local.payload().unwrap_or(Payload::EMPTY), None),
                    }
                }
                .and(Ok(0))
            }
        };
        let outcome = match (outcome, progress) {
            (Ok(old), _) => Ok((old, traffic)),
            (Err(Obstacle::Poisoned), _) => Err(DirectError::Denied(Denial::Poisoned)),
            (Err(Obstacle::Busy), None) => Err(DirectError::Busy(LockRetry::Now)),
            (Err(Obstacle::Busy), Some(progress)) => {
                // SAFETY: only a target that has a lock is ever busy, and the key is still in use.
                Err(DirectError::Busy(unsafe { target.note_busy(progress.waiter) }))
            }
        };
        let writes = matches!(access.op, RmaOp::Put | RmaOp::Accumulate { .. });
        key.leave(writes && access.level != Level::Reusable);
        outcome
    }
}

/// Does a put or a get, which nothing can hinder and which has no old value.
#[inline(always)]
fn copy(from: Span, to: Span) -> Result<u64, Obstacle> {
    if let (Some(payload), Some(room)) = (from.payload(), to.room()) {
        room.copy_from(payload);
    } else {
        // The call gets the addresses of copies, so that the spans themselves can stay in registers.
        { to }.copy_from(&{ from }, from.len());
    }
    Ok(0)
}

/// An accumulate whose key is in use.
#[derive(Clone, Copy)]
struct Accumulate<'a> {
    target: LocalTarget,
    locker: Locker<'a>,
    update: Update,
    /// The elements that it combines into.
    selected: Span,
}

impl Accumulate<'_> {
    /// Combines `operands` into the elements from byte `from` on, under one hold of the lock.
    ///
    /// # Safety
    ///
    /// As for [`LocalTarget::accumulate`].
    #[inline(always)]
    unsafe fn step(
        self,
        from: usize,
        operands: Payload<'_>,
        results: Option<Room<'_>>,
    ) -> Result<(), Obstacle> {
        let Self { target, locker, update, selected } = self;
        let mut cursor = Cursor::at(from);
        // SAFETY: the caller vouches for all of it.
        unsafe { target.accumulate(locker, &update, &selected, &mut cursor, operands, results) }
    }

    /// Takes one step after another, until all of `local` has been combined or the lock is busy.
    ///
    /// # Safety
    ///
    /// As for [`step`](Self::step).
    unsafe fn rest(
        self,
        local: Span,
        fetches: bool,
        progress: &mut ResumeState<'_>,
        staging: &mut Vec<u8>,
    ) -> Result<(), Obstacle> {
        staging.reserve(2 * MAX_BYTES_PER_LOCK);
        while progress.sent.done < local.len() {
            let from = progress.sent.done;
            let len = (local.len() - from).min(MAX_BYTES_PER_LOCK);
            let packed = Bytes { ptr: staging.as_mut_ptr(), len };
            let results = Bytes { ptr: packed.ptr.wrapping_add(MAX_BYTES_PER_LOCK), len };
            // The cursor moves only once the step has been taken.
            let mut next = *progress.sent;
            // SAFETY: the staging memory has room for both parts, and each is written before it is read.
            // The caller vouches for the step.
            unsafe {
                let operands = match local.payload().and_then(|all| all.range(from as u64, len)) {
                    Some(operands) => {
                        next.done += len;
                        operands
                    }
                    None => {
                        local.pack(&mut next, Room::from_raw(packed));
                        Payload::from_raw(packed)
                    }
                };
                self.step(from, operands, fetches.then(|| Room::from_raw(results)))?;
                if fetches {
                    local.unpack(progress.fetched, Payload::from_raw(results));
                }
            }
            *progress.sent = next;
        }
        Ok(())
    }
}
