//! What a one-sided operation asks for, and the checks that its origin makes.
//!
//! The fast path keeps an [`Access`] in registers. So its address goes only to functions that are inlined,
//! and the others are given its fields.

#![forbid(unsafe_code)]

use super::{MappedRange, Rma, RmaOp, Target, denial::Denial};
use crate::{
    Envelope, Error, Level, Peer, Result,
    buffer::{ByteLayout, misaligned, out_of_range},
    conn::Connections,
    context::Context,
    reduce::{Operator, Type, Update},
};

/// A put, get, accumulate or atomic, without its buffer.
#[derive(Clone, Debug)]
pub struct Access {
    pub(crate) location: Target,
    pub(crate) op: RmaOp,
    /// An atomic's operand.
    pub(crate) operand: u64,
    pub(crate) level: Level,
    /// The tag, data and channel of the empty message that follows it to the owner.
    pub(crate) notice: Option<Envelope>,
    /// Whether it must take effect after this endpoint's earlier puts and, if it fetches, after all its earlier
    /// accesses.
    pub(crate) is_ordered: bool,
}

impl Access {
    #[inline(always)]
    pub(crate) fn new(target: Target, op: RmaOp) -> Self {
        Self {
            location: target,
            op,
            operand: 0,
            level: Level::Delivered,
            notice: None,
            is_ordered: false,
        }
    }

    /// The message that follows it, addressed to the owner.
    pub(crate) fn notice(&self) -> Option<Envelope> {
        self.notice.map(|notice| Envelope { peer: self.owner(), ..notice })
    }

    /// How many bytes it moves, given its buffer's length.
    #[inline(always)]
    pub(super) fn len(&self, buffer_len: usize) -> usize {
        if self.op.is_atomic() { self.op.element_size() } else { buffer_len }
    }

    /// The endpoint whose segment it acts on.
    #[inline(always)]
    pub(super) fn owner(&self) -> Peer {
        self.location.remote.owner
    }

    /// Whether it completes as soon as its buffer is reusable.
    #[inline(always)]
    pub(super) fn ends_when_sent(&self) -> bool {
        self.level == Level::Reusable && !self.op.fetches() && self.notice.is_none()
    }

    /// What its completion reports.
    #[inline(always)]
    pub(super) fn envelope(&self, len: usize) -> Envelope {
        Envelope { peer: self.owner(), len, ..self.notice.unwrap_or(Envelope::NULL) }
    }

    /// How far past its offset it reaches, if it moves `len` bytes.
    #[inline(always)]
    pub(super) fn reach(&self, len: usize) -> usize {
        match &self.location.layout {
            Some(layout) => layout.byte_layout().extent,
            None => len,
        }
    }

    /// Refuses an access that its key does not admit. Returns where it goes, if it is direct.
    #[inline(always)]
    pub(crate) fn check(
        &self,
        rma: &Rma,
        cx: &Context,
        buffer_len: usize,
    ) -> Result<Option<MappedRange>> {
        let Some(attachment) = rma.origin().attachment(&self.location.remote) else {
            return Err(self.location.remote.unknown(&cx.conn));
        };
        let key = attachment.attributes();
        let op = self.op;
        let len = self.len(buffer_len);
        let offset = self.location.offset;
        let extent = self.reach(len);
        let mut starts = offset.wrapping_add(key.base_low_bits.into());
        let mut lengths = len;
        if let Some(layout) = &self.location.layout {
            let plan = layout.byte_layout();
            // That may take time and memory in proportion to the extent. A larger one is refused below.
            if extent <= key.len {
                check_layout(plan, len, op.sends())?;
            }
            starts = starts.wrapping_add(plan.first) | plan.distances;
            lengths = plan.lengths;
        }
        let denial = match key.allow(&op) {
            Err(denial) => denial,
            Ok(()) if extent > key.len || offset > key.len - extent => {
                return Err(outside_key(self.owner(), offset, extent, key.len));
            }
            Ok(()) if !op.is_aligned(starts, lengths) => Denial::Misaligned,
            Ok(()) => match op.update() {
                Some(update) if !update.applies() => {
                    return Err(inapplicable(update.operator, update.of().name));
                }
                Some(_) if key.has_nic_atomics => return Ok(None),
                Some(_) | None => return Ok(attachment.direct()),
            },
        };
        Err(explain(&cx.conn, denial, self.owner(), op.update().map(Update::of), offset))
    }
}

#[inline(never)]
fn check_layout(plan: &ByteLayout, len: usize, is_written: bool) -> Result<()> {
    if plan.len != len {
        let text = format_args!(
            "the target's layout selects {} bytes, and the operation has {len}",
            plan.len
        );
        return Err(Error::invalid(text));
    }
    plan.check(usize::MAX, is_written)
}

#[cold]
fn inapplicable(operator: Operator, type_name: &str) -> Error {
    Error::invalid(format_args!("{operator:?} does not apply to {type_name}"))
}

#[cold]
fn outside_key(owner: Peer, offset: usize, extent: usize, key_len: usize) -> Error {
    out_of_range(offset, extent, "a key's range", key_len).with_peer(owner)
}

#[cold]
fn explain(
    conn: &Connections,
    denial: Denial,
    owner: Peer,
    element: Option<&Type>,
    offset: usize,
) -> Error {
    match element.filter(|_| denial == Denial::Misaligned) {
        Some(element) => misaligned(offset, element.name, element.alignment).with_peer(owner),
        None => denial.error(conn, owner),
    }
}
