//! Posts WRs that move bytes between a span and a peer's registered memory.

use matchwire_transport::{
    Bytes, Capabilities, LinkId, LocalBuffer, Rdma, RdmaOp, RemoteAddr, Room, WrId,
};

use super::{Blocked, LinkTx, LocalMemory, link::Path, loans::Lent};
use crate::{buffer::Cursor, request::Lending};

/// For pieces that are shorter than this on average, a copy costs less than the NIC's fetching them.
const MIN_ZERO_COPY_SGE: usize = 512;
/// The most SGEs in one WR.
const MAX_SGE: usize = 4;
/// An allocation is registered whole, and for good, only for a transfer of at least this share of it.
const SHARE_OF_ALLOCATION: usize = 4;
/// Set in the purpose of a WR that uses a loan.
const USES_LOAN: u8 = 1 << 7;

/// Who has posted a WR, and so is told of its completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub(crate) enum Purpose {
    /// A rendezvous reads its data.
    Receive,
    /// A one-sided operation moves its data.
    Access,
    /// A one-sided operation waits for its earlier WRs to have taken effect.
    AccessFlush,
    /// A flush waits for the puts that completed early.
    Flush,
    /// An origin reads a key's record.
    Record,
    /// A rendezvous writes its data.
    Send,
    /// A sender reads whether its claim of an advert has succeeded.
    Claim,
    /// Only a loan waits for it.
    Loan,
}

/// The core's name for a WR.
#[derive(Clone, Copy)]
pub(crate) struct TypedWrId {
    pub(crate) purpose: Purpose,
    /// Its poster's name for what it belongs to, such as a request's id.
    pub(crate) id: u64,
    /// Where in that its bytes belong.
    pub(crate) offset: usize,
    pub(crate) uses_loan: bool,
}

impl TypedWrId {
    #[inline]
    pub(crate) fn new(purpose: Purpose, id: u64) -> Self {
        Self { purpose, id, offset: 0, uses_loan: false }
    }

    #[inline]
    fn encode(self) -> WrId {
        let purpose = self.purpose as u8 | if self.uses_loan { USES_LOAN } else { 0 };
        WrId { purpose, id: self.id, offset: self.offset }
    }

    #[inline]
    pub(super) fn decode(WrId { purpose, id, offset }: WrId) -> Option<Self> {
        let uses_loan = purpose & USES_LOAN != 0;
        Some(Self { purpose: Purpose::from_repr(purpose & !USES_LOAN)?, id, offset, uses_loan })
    }
}

/// How a WR's bytes get to or from the span.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CopyMode {
    /// The NIC touches the span itself, until the WR or a later one on the link has completed.
    ZeroCopy,
    /// The NIC touches the span itself through a pin, which ends with its WRs or its link.
    Pinned,
    /// They are copied through a staging block, and may take another rail.
    Staged,
    /// They are copied through the provider's own buffer.
    Bounced,
}

impl LinkTx<'_> {
    #[inline]
    fn rdma(&mut self) -> Option<(&mut dyn Rdma, LinkId)> {
        let Path::Network(path) = &self.link.path else { return None };
        Some((self.providers.network(path.network).rdma()?, path.id))
    }

    /// Whether a transfer of `len` bytes goes whole through the provider's own buffer, whatever its memory.
    #[inline(always)]
    pub(crate) fn is_always_bounced(&self, len: usize) -> bool {
        let Capabilities { max_frame, max_transfer, .. } = self.link.capabilities();
        len < MIN_ZERO_COPY_SGE && len <= max_frame.min(max_transfer)
    }

    /// Posts an RDMA read or write of a request's next bytes, up to `max_len`, and moves the cursor past them. The
    /// completion gets the offset at which they start. The request must not end before that, or its link, has,
    /// unless its [loans have been ended](super::Link::end_loans).
    pub(crate) fn post_transfer(
        &mut self,
        op: RdmaOp,
        remote: RemoteAddr,
        local: &LocalMemory<'_>,
        cursor: &mut Cursor,
        max_len: usize,
        work: Option<TypedWrId>,
    ) -> Result<CopyMode, Blocked> {
        let capabilities = self.link.capabilities();
        let span = &local.span;
        let offset = cursor.done;
        let max_len = max_len.min(capabilities.max_transfer);
        let work = work.map(|work| TypedWrId { offset, ..work });
        let may_lend = max_len >= MIN_ZERO_COPY_SGE
            && capabilities.has_sinks
            && self.providers.lender.is_long(span.len());
        let allocation =
            (may_lend && op.is_write() && local.request.lending() >= Lending::ToOwnWrs)
                .then(|| span.in_allocation())
                .flatten()
                .filter(|(arena, _)| arena.bytes().len / SHARE_OF_ALLOCATION <= span.len());
        let (rdma, link) = self.rdma().ok_or(Blocked)?;
        let arena = span.arena().or(allocation.as_ref().map(|(arena, _)| arena));
        let arena = arena.filter(|_| max_len >= MIN_ZERO_COPY_SGE);
        let mut pieces = [Bytes::of(&[]); MAX_SGE];
        let mut count = 0;
        let mut len = 0;
        while arena.is_some() && count < capabilities.max_gather.min(MAX_SGE) && len < max_len {
            pieces[count] = span.block_at(offset + len, max_len - len);
            len += pieces[count].len;
            count += 1;
        }
        let is_worth_it = len >= MIN_ZERO_COPY_SGE * count.max(1);
        let arena = arena.filter(|arena| is_worth_it && rdma.register_arena(arena).is_some());
        if arena.is_none()
            && may_lend
            && let Some(loan) = self.loan_for(op, remote, local, *cursor, max_len)?
        {
            let work = work.unwrap_or(TypedWrId::new(Purpose::Loan, local.request.id().0));
            return self.post_on_loan((op, remote), (local, loan), cursor, max_len, work);
        }
        // The cursor moves only once the WR has been posted.
        let mut moved = *cursor;
        let mut fill = |room: Room<'_>| span.pack(&mut moved, room);
        let buffer = match arena {
            Some(arena) => LocalBuffer::Registered(arena, &pieces[..count]),
            None => {
                len = max_len.min(capabilities.max_frame);
                LocalBuffer::Bounce(len, &mut fill)
            }
        };
        let (rdma, _) = self.rdma().ok_or(Blocked)?;
        // SAFETY: a span stays valid until its request has ended.
        if !unsafe { rdma.post(link, op, remote, buffer, work.map(TypedWrId::encode)) } {
            return Err(Blocked);
        }
        moved.done = offset + len;
        *cursor = moved;
        if arena.is_some() {
            return Ok(CopyMode::ZeroCopy);
        }
        self.link.traffic.note_copy(offset, len);
        Ok(CopyMode::Bounced)
    }

    /// Posts an RDMA read or write of a request's next bytes, through the link's loan at `place`.
    fn post_on_loan(
        &mut self,
        (op, remote): (RdmaOp, RemoteAddr),
        (local, place): (&LocalMemory<'_>, usize),
        cursor: &mut Cursor,
        max_len: usize,
        work: TypedWrId,
    ) -> Result<CopyMode, Blocked> {
        let Path::Network(path) = self.link.path else { return Err(Blocked) };
        let rdma = self.providers.network(path.network).rdma().ok_or(Blocked)?;
        let loan = &mut self.link.loans[place];
        let offset = cursor.done;
        let len = max_len.min(loan.bytes.end - offset);
        let piece;
        let (buffer, after, copy_mode) = match &loan.memory {
            Lent::Pinned(pin) => (
                LocalBuffer::Pinned(pin, local.span.block_at(offset, len)),
                *cursor,
                CopyMode::Pinned,
            ),
            Lent::Staged(block, after) => {
                piece = [block.bytes(len)];
                (LocalBuffer::Registered(block.arena(), &piece), *after, CopyMode::Staged)
            }
        };
        let wr_id = TypedWrId { offset, uses_loan: true, ..work }.encode();
        // SAFETY: the loan keeps the bytes until the WR has completed, or else they are no longer registered.
        if !unsafe { rdma.post(path.id, op, remote, buffer, Some(wr_id)) } {
            return Err(Blocked);
        }
        *cursor = after;
        cursor.done = offset + len;
        loan.wrs += 1;
        loan.is_spent = cursor.done == loan.bytes.end;
        if copy_mode == CopyMode::Staged {
            self.link.traffic.note_copy(offset, len);
        }
        Ok(copy_mode)
    }

    /// Posts the write of one word, whose completion is not reported.
    pub(super) fn post_word(&mut self, remote: RemoteAddr, word: u64) -> Result<(), Blocked> {
        let (rdma, link) = self.rdma().ok_or(Blocked)?;
        let local =
            LocalBuffer::Bounce(size_of_val(&word), &mut |room| _ = room.put_words(&[word]));
        // SAFETY: it touches no memory but the provider's own.
        if unsafe { rdma.post(link, RdmaOp::Write, remote, local, None) } {
            Ok(())
        } else {
            Err(Blocked)
        }
    }

    /// Posts a WR that fetches `len` bytes which belong to no buffer. They come with its completion.
    #[inline]
    pub(crate) fn post_unbuffered(
        &mut self,
        op: RdmaOp,
        remote: RemoteAddr,
        len: usize,
        work: TypedWrId,
    ) -> Result<(), Blocked> {
        let (rdma, link) = self.rdma().ok_or(Blocked)?;
        let local = LocalBuffer::Bounce(len, &mut |_| {});
        // SAFETY: it touches no memory but the provider's own.
        let is_posted = unsafe { rdma.post(link, op, remote, local, Some(work.encode())) };
        if is_posted { Ok(()) } else { Err(Blocked) }
    }

    /// Orders the next WR behind earlier ones, as [`Rdma::order_next`] says.
    pub(crate) fn order_next(&mut self) {
        if let Some((rdma, link)) = self.rdma() {
            rdma.order_next(link);
        }
    }

    /// Whether a frame that is sent now would arrive only once the earlier RDMA writes are visible.
    pub(crate) fn frames_follow_writes(&mut self) -> bool {
        self.rdma().is_some_and(|(rdma, link)| rdma.frames_follow_writes(link))
    }
}
