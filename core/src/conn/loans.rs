//! How a device gets at memory that is not registered: it is pinned in pieces, or staged in large blocks.
//!
//! A [`Loan`] serves this side's own WRs, and ends with the last of them. A [`Lease`] serves a peer's writes.

use std::ops::Range;

use matchwire_transport::{Fence, Pin, PinRight, PinUse, RdmaOp, RemoteAddr};

use super::{
    Blocked, Connections, Link, LinkTx, TypedWrId,
    link::Path,
    staging::{BLOCK, StagingBlock, StagingPool},
};
use crate::{
    OpId, Peer,
    buffer::{Cursor, PinKey, Span},
    request::{Lending, Request},
};

/// From this length on, a transfer takes writes and staging blocks, and not frames.
const LONG: usize = 64 << 10;
/// The most that is pinned in one call.
const LONGEST_PIECE: usize = 4 << 20;
/// The most pins, or the most staging blocks, that one link has for each purpose.
pub(crate) const WINDOW: usize = 8;

/// What all links share.
#[derive(Default)]
pub(super) struct Lender {
    /// The setting.
    register_from: Option<usize>,
    /// For this side's WRs.
    local: StagingPool,
    /// For peers to write to.
    sinks: StagingPool,
    /// The last request whose memory could not be pinned, which is not tried again.
    refused: Option<OpId>,
}

impl Lender {
    pub(super) fn new(register_from: Option<usize>) -> Self {
        Self { register_from, ..Self::default() }
    }

    #[inline(always)]
    pub(super) fn is_long(&self, len: usize) -> bool {
        len >= self.register_from.map_or(LONG, |from| from.clamp(1, LONG))
    }
}

/// The memory of a request, as a transfer sees it.
#[derive(Clone, Copy)]
pub(crate) struct LocalMemory<'a> {
    pub(super) request: &'a Request,
    pub(super) span: Span,
    /// The bytes of it that are moved.
    len: usize,
}

impl<'a> LocalMemory<'a> {
    #[inline]
    pub(crate) fn source(request: &'a Request, len: usize) -> Self {
        Self { request, span: request.span, len }
    }

    #[inline]
    pub(crate) fn sink(request: &'a Request, len: usize) -> Self {
        Self { request, span: request.span.for_rdma_read(request.held()), len }
    }
}

pub(super) enum Lent {
    Pinned(Pin),
    /// With where the span's cursor is after these bytes, if they have been packed.
    Staged(StagingBlock, Cursor),
}

/// What stands for some bytes of a request in this side's WRs.
pub(super) struct Loan {
    request: OpId,
    pub(super) bytes: Range<usize>,
    pub(super) memory: Lent,
    /// Its WRs that have not completed.
    pub(super) wrs: usize,
    /// Whether it will have no more.
    pub(super) is_spent: bool,
}

/// Some room that a peer has been given to write to.
pub(crate) enum Lease {
    /// The sink itself, which is registered for good, or mapped.
    Registered,
    /// A piece of the sink, until this is dropped.
    Pinned {
        _pin: Pin,
        is_revocable: bool,
    },
    /// A pin that has been taken back. What had been written through it stays in the sink.
    Revoked,
    Staged(StagingBlock),
}

impl Link {
    /// Whether a device may touch a request's own memory through a pin.
    pub(crate) fn has_pins_of(&self, request: OpId) -> bool {
        let is_pin = |loan: &Loan| matches!(loan.memory, Lent::Pinned(_)) && loan.wrs > 0;
        self.loans.iter().any(|loan| loan.request == request && is_pin(loan))
    }

    /// Drops all of a request's loans but the staging blocks that WRs use. A pin that has WRs must be revocable.
    #[inline]
    pub(crate) fn end_loans(&mut self, request: OpId) {
        if !self.loans.is_empty() {
            let is_busy = |loan: &Loan| matches!(loan.memory, Lent::Staged(..)) && loan.wrs > 0;
            self.loans.retain(|loan| loan.request != request || is_busy(loan));
        }
    }

    /// Ends the loans of a link that has ended, whose reads may go on until `fence`.
    pub(super) fn end_all_loans(&mut self, fence: Option<&Fence>) {
        for loan in self.loans.drain(..) {
            if let (Lent::Staged(block, _), Some(fence)) = (loan.memory, fence) {
                fence.quarantine(block);
            }
        }
    }
}

impl Connections {
    /// Whether a transfer of this length is worth a registration or a staging block.
    #[inline(always)]
    pub(crate) fn is_long(&self, len: usize) -> bool {
        self.providers.lender.is_long(len)
    }

    /// Notes the end of a WR that [used a loan](TypedWrId::uses_loan). If that was a staging block, returns it and
    /// its length, and the caller [frees](Self::free_staging) it.
    pub(crate) fn settle_loan(
        &mut self,
        peer: Peer,
        work: TypedWrId,
    ) -> Option<(StagingBlock, usize)> {
        let loans = &mut self.link_mut(peer)?.loans;
        let is_its = |loan: &Loan| {
            loan.request.0 == work.id && loan.bytes.contains(&work.offset) && loan.wrs > 0
        };
        let position = loans.iter().position(is_its)?;
        loans[position].wrs -= 1;
        if loans[position].wrs > 0 || !loans[position].is_spent {
            return None;
        }
        let Loan { memory: Lent::Staged(block, _), bytes, .. } = loans.remove(position) else {
            return None;
        };
        Some((block, bytes.len()))
    }

    pub(crate) fn free_staging(&mut self, block: StagingBlock) {
        self.providers.lender.local.give_back(block);
    }

    /// Ends a lease through which the peer will write no more.
    pub(crate) fn end_lease(&mut self, lease: Lease) {
        if let Lease::Staged(block) = lease {
            self.providers.lender.sinks.give_back(block);
        }
    }
}

impl LinkTx<'_> {
    /// Pins the next piece of a request's memory from `offset`, or all of it for a prepared operation. Returns
    /// nothing if a copy costs less, or if that fails.
    fn pin(
        &mut self,
        local: &LocalMemory<'_>,
        offset: usize,
        usage: PinUse,
    ) -> Option<(Pin, Range<usize>)> {
        let Path::Network(path) = self.link.path else { return None };
        let Lender { register_from, refused, .. } = self.providers.lender;
        let endpoint = self.providers.endpoint;
        let id = local.request.id();
        let all = local.span.plain().filter(|_| refused != Some(id))?;
        let rdma = self.providers.network(path.network).rdma()?;
        let least = rdma.pins_from().map(|measured| register_from.unwrap_or(measured).max(1));
        let least = least.filter(|&least| least < usize::MAX)?;
        // SAFETY: the request keeps its memory until its loans and leases have ended, and a kept pin is dropped
        // before its buffer.
        let mut pin = |bytes, usage| unsafe { rdma.pin(bytes, usage) };
        let kept = local.request.held().as_ref().and_then(|held| held.pin.as_ref());
        // A pin that is kept cannot be taken from a transfer at its deadline.
        let pinned = if let Some(kept) = kept.filter(|_| !usage.is_revocable) {
            let lasting = PinUse { link: None, toward: None, is_revocable: false, ..usage };
            kept.get(PinKey { endpoint, provider: path.network.0, right: usage.right }, || {
                pin(all, lasting)
            })
            .map(|pin| (pin, 0..local.len))
        } else if local.len >= least {
            // Several pieces let the registration of one overlap with the transfer of another.
            let piece = (local.len / WINDOW).max(least.saturating_mul(4)).min(LONGEST_PIECE);
            let left = local.len - offset;
            let len = if left < piece + piece / 2 { left } else { piece };
            pin(all.range(offset as u64, len)?, PinUse { link: Some(path.id), ..usage })
                .map(|pin| (pin, offset..offset + len))
        } else {
            return None;
        };
        if pinned.is_none() {
            self.providers.lender.refused = Some(id);
        }
        pinned
    }

    /// Finds or makes the loan for a WR of up to `max_len` bytes from the cursor, and returns its place among the
    /// link's. There is none if the bytes must go through a frame's buffer.
    pub(super) fn loan_for(
        &mut self,
        op: RdmaOp,
        remote: RemoteAddr,
        local: &LocalMemory<'_>,
        cursor: Cursor,
        max_len: usize,
    ) -> Result<Option<usize>, Blocked> {
        let request = local.request.id();
        let offset = cursor.done;
        let loans = &self.link.loans;
        let covers =
            |loan: &Loan| loan.request == request && !loan.is_spent && loan.bytes.contains(&offset);
        if let Some(position) = loans.iter().position(covers) {
            return Ok(Some(position));
        }
        // Loans that have no WR yet belong to other queues, which may be waiting for this one.
        let is_busy = loans.iter().any(|loan| loan.wrs > 0);
        if loans.len() >= WINDOW && is_busy {
            return Err(Blocked);
        }
        let can_fail = matches!(local.request.state, crate::request::State::Send(_))
            && self.link.capabilities().has_revocable_pins;
        let lending = local.request.lending();
        let right = if op.is_write() { PinRight::LocalRead } else { PinRight::LocalWrite };
        let is_revocable = lending == Lending::Revocably;
        let usage = PinUse { right, link: None, toward: Some(remote), is_revocable };
        let may_pin = lending >= Lending::ToOwnWrs || is_revocable && can_fail;
        let (bytes, memory) =
            if let Some((pin, bytes)) = may_pin.then(|| self.pin(local, offset, usage)).flatten() {
                (bytes, Lent::Pinned(pin))
            } else if max_len <= self.link.capabilities().max_frame {
                return Ok(None);
            } else if let Some(mut block) = self.local_block() {
                let len = max_len.min(BLOCK);
                let mut after = cursor;
                if op.is_write() {
                    local.span.pack(&mut after, block.room(len));
                }
                (offset..offset + len, Lent::Staged(block, after))
            } else {
                return if is_busy { Err(Blocked) } else { Ok(None) };
            };
        self.link.loans.push(Loan { request, bytes, memory, wrs: 0, is_spent: false });
        Ok(Some(self.link.loans.len() - 1))
    }

    fn local_block(&mut self) -> Option<StagingBlock> {
        let Path::Network(path) = self.link.path else { return None };
        let (rdma, lender) = self.providers.rdma_and_lender(path.network)?;
        lender.local.take(|arena| rdma.register_arena(arena)).map(|(block, _)| block)
    }

    /// Gives the peer room for the bytes of a receive from `offset`, up to `len` in all. Returns where that is, and
    /// for how many.
    pub(crate) fn lease(
        &mut self,
        request: &Request,
        offset: usize,
        len: usize,
    ) -> Option<(Lease, RemoteAddr, usize)> {
        if let Some(place) = self.expose_sink(request) {
            return Some((Lease::Registered, place.offset(offset as u64), len - offset));
        }
        let Path::Network(path) = self.link.path else { return None };
        let lending = request.lending();
        let is_revocable = lending < Lending::ToPeer;
        let usage = PinUse { right: PinRight::RemoteWrite, link: None, toward: None, is_revocable };
        if lending > Lending::Never
            && (!is_revocable || path.capabilities.has_revocable_pins)
            && let Some((pin, bytes)) = self.pin(&LocalMemory::source(request, len), offset, usage)
        {
            let place = pin.remote().offset((offset - bytes.start) as u64);
            return Some((Lease::Pinned { _pin: pin, is_revocable }, place, bytes.end - offset));
        }
        let (rdma, lender) = self.providers.rdma_and_lender(path.network)?;
        let (block, place) = lender.sinks.take(|arena| rdma.register_sink(arena))?;
        Some((Lease::Staged(block), place, BLOCK.min(len - offset)))
    }
}
