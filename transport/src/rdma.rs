//! The optional parts of a network: RDMA operations, MRs for remote access, and loopback atomics.

use std::sync::Arc;

use crate::{
    arena::Arena,
    error::Result,
    id::LinkId,
    memory::{Bytes, Room},
    pin::{Pin, PinUse},
};

/// A place in a peer's registered memory, in the provider's own terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RemoteAddr {
    /// Names the MR, or on shared memory the extent.
    pub rkey: u64,
    /// The offset or address within it.
    pub addr: u64,
}

impl RemoteAddr {
    /// The place that is `bytes` further on.
    #[inline]
    pub fn offset(self, bytes: u64) -> Self {
        Self { addr: self.addr.wrapping_add(bytes), ..self }
    }
}

/// What a WR does at the peer. An atomic is on an aligned 64-bit word, and fetches its old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RdmaOp {
    /// An RDMA read.
    Read,
    /// An RDMA write.
    Write,
    /// A write that a frame is about to announce, and that the frame had best not overtake.
    WriteBeforeNotice,
    /// Moves nothing, and completes once the link's earlier writes are visible to the peer's processor.
    /// It is given a readable byte of the peer's, and a bounce buffer of one byte.
    Flush,
    /// Moves nothing, and completes only if the peer still had the link when the earlier reads took
    /// its bytes. It is posted where [`reads_outlast_link`](crate::Capabilities::reads_outlast_link) is set.
    ConfirmReads,
    /// Fetch-and-add.
    Add(u64),
    /// Compare-and-swap.
    CompareSwap {
        /// The value that the word must have.
        expected: u64,
        /// The value that it then gets.
        new: u64,
    },
}

impl RdmaOp {
    /// Whether bytes of this side go to the peer.
    #[inline]
    pub fn is_write(self) -> bool {
        matches!(self, Self::Write | Self::WriteBeforeNotice)
    }
}

/// The local side of a WR.
pub enum LocalBuffer<'a> {
    /// Pieces (SGEs) of an arena that has been registered.
    Registered(&'a Arc<Arena>, &'a [Bytes]),
    /// Bytes within a pin of this provider's.
    Pinned(&'a Pin, Bytes),
    /// This many bytes of the provider's own, at most a frame's. A write has the function fill them.
    Bounce(usize, &'a mut dyn FnMut(Room<'_>)),
}

/// The caller's name for a WR, which comes back with its completion. Providers do not look inside.
#[derive(Clone, Copy, Debug)]
pub struct WrId {
    /// Which part of the caller posted the WR.
    pub purpose: u8,
    /// That part's name for the operation.
    pub id: u64,
    /// Where in the operation the WR's bytes belong.
    pub offset: usize,
}

bitflags::bitflags! {
    /// What peers may do through an MR.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct MrAccess: u8 {
        /// RDMA reads.
        const READ = 1;
        /// RDMA writes.
        const WRITE = 2;
        /// Atomics.
        const ATOMIC = 4;
    }
}

/// RDMA operations on a network's links.
///
/// # Safety
///
/// A WR must not touch its local buffer once it has completed. After `disconnect`, nothing on the link
/// may change local memory, except as [`Unfenced`](crate::Unfenced) says, or a peer's WR through an MR
/// that is still registered.
pub unsafe trait Rdma {
    /// Registers an arena, unless that has been done, for local use and, unless it [is private](Arena::is_private),
    /// for peers to read. Returns the rkey and address of its first byte.
    fn register_arena(&mut self, arena: &Arc<Arena>) -> Option<RemoteAddr>;

    /// Registers an arena for peers to write to as well as read, under another rkey than
    /// [`register_arena`](Self::register_arena) gives. Returns the rkey and address of its first byte.
    fn register_sink(&mut self, _arena: &Arc<Arena>) -> Option<RemoteAddr> {
        None
    }

    /// The shortest transfer for which [`pin`](Self::pin) costs less than a copy, if it can pin at all.
    fn pins_from(&mut self) -> Option<usize> {
        None
    }

    /// Registers ordinary memory, or returns nothing if that is refused.
    ///
    /// # Safety
    ///
    /// The bytes must stay valid, and be open to what `usage` allows, until the pin is dropped.
    unsafe fn pin(&mut self, _bytes: Bytes, _usage: PinUse) -> Option<Pin> {
        None
    }

    /// Posts a WR, or returns false if it cannot now. Its completion is reported if it has a `wr_id`.
    ///
    /// # Safety
    ///
    /// Registered pieces must stay valid until the WR has completed, or until `disconnect`. The local
    /// buffer must be within the link's capabilities.
    unsafe fn post(
        &mut self,
        link: LinkId,
        op: RdmaOp,
        remote: RemoteAddr,
        local: LocalBuffer<'_>,
        wr_id: Option<WrId>,
    ) -> bool;

    /// Has the link's next WR take effect after its earlier frames and writes and, if it is a read or an
    /// atomic, after its earlier reads and atomics too. It is not called again for a WR that is retried.
    fn order_next(&mut self, _link: LinkId) {}

    /// Whether a frame that is sent now would arrive only once the link's writes are visible.
    fn frames_follow_writes(&mut self, _link: LinkId) -> bool {
        false
    }

    /// Its MRs for one-sided access, if it has them.
    fn regions(&mut self) -> Option<&mut dyn MemoryRegions> {
        None
    }

    /// Its atomics on this endpoint's own MRs, if it has them.
    fn local_atomics(&mut self) -> Option<Arc<dyn LocalAtomics>> {
        None
    }
}

/// MRs that each give peers some rights to some bytes, and can be deregistered.
pub trait MemoryRegions {
    /// Registers an MR for remote access, and returns its rkey and address. Bytes that are not of an
    /// arena may span several mappings.
    ///
    /// # Safety
    ///
    /// The bytes must stay valid, and be open to change at any time, until `deregister_mr` succeeds.
    unsafe fn register_mr(
        &mut self,
        bytes: Bytes,
        access: MrAccess,
        is_of_arena: bool,
    ) -> Result<RemoteAddr>;

    /// Returns false if a device might still touch the MR's bytes. The MR is then still registered.
    fn deregister_mr(&mut self, mr: RemoteAddr) -> bool;
}

/// Atomics through the device on local memory, which are atomic with those of peers.
/// The control thread uses them too, outside any call of the provider's agent.
pub trait LocalAtomics: Send + Sync {
    /// Does an atomic on a word in one of this endpoint's own MRs, and waits for its old value.
    fn update(&self, op: RdmaOp, word: RemoteAddr) -> Result<u64>;
}
