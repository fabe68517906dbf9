//! The program's names for a key that it has attached, and for places within its range.

use std::ptr;

use super::Rights;
use crate::{
    Error, ErrorKind, Layout, Peer,
    buffer::{Cursor, Shape, Span},
    conn::Connections,
    strided::StridedBlocks,
};

/// A key that this endpoint has [attached](crate::Endpoint::attach).
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// let segment = ep.alloc_segment(64, Sharing::new())?;
/// let key = ep.grant(&segment, .., Rights::READ | Rights::ATOMIC)?;
/// let remote = ep.attach(&key)?;
/// assert_eq!(ep.fetch_add(remote.at(0), 5u64)?, 0);
/// assert_eq!(ep.put(remote.at(0), &[1u64]).unwrap_err().kind(), ErrorKind::Forbidden);
/// # Ok::<(), matchwire::Error>(())
/// ```
#[doc(alias("rkey", "unpacked rkey"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Remote {
    /// Its index among the attachments, and above that the kinds of access that are not emulated, and
    /// two flags. They share a word since every operation copies it.
    details: u64,
    pub(super) key_id: u64,
    pub(super) owner: Peer,
    len: usize,
}

/// Set if a [`Window`](crate::Window) attached it, and so detaches it when dropped.
const OF_A_WINDOW: u64 = 1 << 40;
/// Set if the owner's control thread serves emulated accesses while its program computes.
const HAS_RESPONDER: u64 = 1 << 41;

impl Remote {
    pub(super) fn new(
        index: u32,
        owner: Peer,
        key_id: u64,
        len: usize,
        not_emulated: Rights,
        has_responder: bool,
    ) -> Self {
        let flags = if has_responder { HAS_RESPONDER } else { 0 };
        Self {
            details: flags | u64::from(not_emulated.bits()) << 32 | u64::from(index),
            key_id,
            owner,
            len,
        }
    }

    /// Why it has no attachment. Only its fields are passed on, since a call that took its address would
    /// keep a whole operation out of registers.
    #[inline(always)]
    pub(super) fn unknown(&self, conn: &Connections) -> Error {
        explain_unknown(conn, self.owner, self.details & OF_A_WINDOW != 0)
    }

    #[inline(always)]
    pub(super) fn index(&self) -> u32 {
        self.details as u32
    }

    pub(crate) fn of_window(self) -> Self {
        Self { details: self.details | OF_A_WINDOW, ..self }
    }

    /// The place `offset` bytes into the key's range.
    #[inline(always)]
    pub fn at(self, offset: usize) -> Target {
        Target { remote: self, offset, layout: None }
    }

    /// The endpoint whose segment it is.
    pub fn owner(&self) -> Peer {
        self.owner
    }

    /// The length of the key's range in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the key's range has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether any of these kinds of operation on it completes only while its owner makes progress. That is so
    /// for those that are emulated with messages, except over `tcp`. The owner's program takes no part in the others.
    pub fn needs_progress(&self, kinds: Rights) -> bool {
        self.is_emulated(kinds) && self.details & HAS_RESPONDER == 0
    }

    #[inline]
    pub(super) fn is_emulated(&self, kinds: Rights) -> bool {
        !Rights::from_bits((self.details >> 32) as u8).contains(kinds)
    }
}

/// Where a one-sided operation acts: as many bytes as its buffer has, or those of a layout.
#[derive(Clone, Debug)]
#[must_use]
pub struct Target {
    pub(super) remote: Remote,
    pub(super) offset: usize,
    pub(super) layout: Option<Layout>,
}

impl Target {
    /// Selects the bytes of `layout`, counted from this place. They must be as many as the buffer's.
    #[inline(always)]
    pub fn layout(self, layout: &Layout) -> Self {
        Self { layout: Some(layout.clone()), ..self }
    }

    /// The `len` bytes that it selects, if the key's range starts at `base`.
    ///
    /// # Safety
    ///
    /// Any layout must select `len` bytes. Nothing may be copied through the span unless those are readable
    /// and writable, and it must not outlive the target.
    #[inline(always)]
    pub(super) unsafe fn span(&self, base: *mut u8, len: usize) -> Span {
        let shape = self.layout.as_ref().map_or(Shape::Plain, Layout::shape);
        // SAFETY: the caller vouches for its use.
        unsafe { Span::new(base.wrapping_add(self.offset), len, shape) }
    }

    /// Of the `len` bytes that it selects, the adjacent ones that start with the one numbered `from`. They
    /// are counted from the start of the key's range.
    #[inline(always)]
    pub(super) fn block_at(&self, from: usize, len: usize) -> StridedBlocks {
        if self.layout.is_none() {
            return StridedBlocks::single(self.offset + from, len - from);
        }
        // SAFETY: only offsets are taken from the span.
        let block = unsafe { self.span(ptr::null_mut(), len) }.block_at(from, len - from);
        StridedBlocks::single(block.ptr.addr(), block.len)
    }

    /// Of the `len` bytes that it selects, appends `count` to `runs`, starting with the one numbered `from`.
    /// They are counted from the start of the key's range.
    pub(super) fn append_runs(
        &self,
        from: usize,
        count: usize,
        len: usize,
        runs: &mut Vec<StridedBlocks>,
    ) {
        // SAFETY: only offsets are taken from the span.
        let span = unsafe { self.span(ptr::null_mut(), len) };
        span.walk(&mut Cursor::at(from), count, |base, run| {
            if run.block_len > 0 {
                runs.push(StridedBlocks { start: base.addr() + run.start, ..run });
            }
        });
    }
}

#[cold]
fn explain_unknown(conn: &Connections, owner: Peer, is_of_window: bool) -> Error {
    if let Some(lost) = conn.peers().lost(owner)
        && (is_of_window || conn.peers().is_external(owner))
    {
        lost
    } else if is_of_window {
        let text = "the window has been dropped, or belongs to another endpoint";
        Error::new(ErrorKind::Revoked, text).with_peer(owner)
    } else {
        Error::invalid("the key has been detached, or was attached by another endpoint")
    }
}
