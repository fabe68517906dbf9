//! The unit of registration: a run of an extent, which holds one large block or many small ones.
//!
//! A device keeps the pages that it registered, whatever the processor maps there later. So an arena
//! that has an MR gives its pages back only as a whole, when it is dropped and its MR is used no more.

use std::{
    fmt, io,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use super::{
    drop_hooks::DropHooks,
    extent::{Contents, Extent, Header},
    shared_file::{Mapping, PAGE},
};
use crate::{memory::Bytes, sync::lock};

/// Memory that providers register as a whole.
pub struct Arena {
    id: u64,
    extent: Arc<Extent>,
    /// Its offset in the extent.
    start: usize,
    mapping: Arc<Mapping>,
    /// Whether it has had an MR, so that a device may hold its pages. Locked while a hole is punched.
    is_pinned: Mutex<bool>,
    drop_hooks: DropHooks,
}

impl Arena {
    /// An arena of `len` bytes that has no pages yet, if the extent has room.
    pub(super) fn carve(extent: Arc<Extent>, len: usize) -> Option<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let start = extent.take(len)?;
        Some(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            mapping: Arc::new(extent.memory.mapping.part(start..start + len)),
            extent,
            start,
            is_pinned: Mutex::new(false),
            drop_hooks: DropHooks::default(),
        })
    }

    /// A number that no other arena of this process ever has.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The extent that it is part of.
    #[inline]
    pub fn extent(&self) -> &Arc<Extent> {
        &self.extent
    }

    /// Whether it is an allocation of the program's, of which no peer's device may read more than it is sent.
    pub fn is_private(&self) -> bool {
        self.extent.contents == Contents::Allocations
    }

    /// Where it starts in its extent.
    #[inline]
    pub fn start(&self) -> u64 {
        self.start as u64
    }

    /// Keeps its addresses mapped, though not its contents, once it has been freed.
    pub fn mapping(&self) -> Arc<Mapping> {
        self.mapping.clone()
    }

    /// All of its bytes.
    #[inline]
    pub fn bytes(&self) -> Bytes {
        self.mapping.bytes()
    }

    /// The offset of one of its bytes.
    #[inline]
    pub fn offset_of(&self, byte: *const u8) -> u64 {
        (byte.addr() - self.bytes().ptr.addr()) as u64
    }

    /// Whether the owner of the extent behind a peer's `mapping` has dropped it.
    #[inline]
    pub fn is_retired(mapping: &Mapping) -> bool {
        Header::of(mapping).is_none_or(|header| header.is_retired.load(Ordering::Relaxed) != 0)
    }

    /// Whether a byte of a peer's extent is among the records of keys, which no program can write to.
    pub fn holds_records(mapping: &Mapping, byte: *const u8) -> bool {
        let is_past_header = byte.addr() - mapping.bytes().ptr.addr() >= PAGE;
        is_past_header
            && Header::of(mapping)
                .is_some_and(|header| header.holds_records.load(Ordering::Relaxed) != 0)
    }

    /// Has `register` make an MR of it. If that succeeds, its pages stay until it is dropped.
    pub(crate) fn pin<R>(&self, register: impl FnOnce() -> Option<R>) -> Option<R> {
        let mut is_pinned = lock(&self.is_pinned);
        let registration = register();
        *is_pinned |= registration.is_some();
        registration
    }

    /// Has `hook` called when it is dropped, on whichever thread does that, unless `owner` has gone by then.
    pub(crate) fn on_drop<T: Send + Sync + 'static>(
        &self,
        owner: &Arc<T>,
        hook: impl FnOnce(&T) + Send + 'static,
    ) {
        self.drop_hooks.add(owner, hook);
    }

    fn in_extent(&self, range: Range<usize>) -> Range<usize> {
        self.start + range.start..self.start + range.end
    }

    /// Allocates the pages of a range that are missing.
    pub(super) fn populate(&self, range: Range<usize>) -> io::Result<()> {
        self.extent.memory.populate(self.in_extent(range), self.extent.pages)
    }

    /// Gives some pages back to the system, unless a device has them. Returns whether it did, in which
    /// case they must be populated before they are used again.
    ///
    /// # Safety
    ///
    /// Nothing may refer to the bytes.
    pub(super) unsafe fn punch(&self, pages: Range<usize>) -> bool {
        let is_pinned = lock(&self.is_pinned);
        // SAFETY: the arena has no MR, and a key's MR is deregistered before its segment is freed.
        !*is_pinned && unsafe { self.extent.memory.punch(self.in_extent(pages)) }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if self.extent.is_inherited() {
            return;
        }
        // SAFETY: its blocks have gone, and its MRs are found only by its id.
        unsafe { self.extent.take_back(self.in_extent(0..self.bytes().len)) };
        self.drop_hooks.run();
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arena({} bytes)", self.bytes().len)
    }
}
