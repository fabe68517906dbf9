//! The files that arenas are cut from, each of which costs a descriptor, and a mapping in each peer.

use std::{
    io,
    ops::Range,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
};

use rustix::{
    fs::{FallocateFlags, fallocate},
    io::Errno,
};

use super::{
    drop_hooks::DropHooks,
    forking::Process,
    free_list::FreeList,
    shared_file::{HUGE_PAGE, Mapping, PAGE, Pages, SharedFile},
};
use crate::{
    sync::lock,
    system::{self, random},
};

/// What the arenas of an extent are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Contents {
    Buffers,
    /// The records of keys, which never become buffers.
    Records,
    /// The program's own large allocations.
    Allocations,
}

/// A sparse file, which peers map as a whole. Only its header and its arenas have pages.
pub struct Extent {
    id: u64,
    pub(super) memory: SharedFile,
    pub(super) pages: Pages,
    pub(super) contents: Contents,
    creator: Process,
    free: Mutex<FreeList>,
    /// The end of the furthest arena that it has had.
    high_water: AtomicUsize,
    drop_hooks: DropHooks,
}

/// What an extent tells the peers that map it, in its first page.
#[repr(C)]
pub(super) struct Header {
    pub(super) is_retired: AtomicU64,
    pub(super) holds_records: AtomicU64,
}

impl Header {
    #[inline]
    pub(super) fn of(mapping: &Mapping) -> Option<&Self> {
        // SAFETY: the header is mapped, is aligned to a page, and is only ever used atomically.
        Some(unsafe { &*mapping.bytes().range(0, size_of::<Self>())?.ptr.cast() })
    }
}

/// The unit of an extent's arenas, which is also the room that its header takes.
pub(super) fn granule(pages: Pages) -> usize {
    if pages == Pages::Transparent { HUGE_PAGE } else { PAGE }
}

impl Extent {
    pub(super) fn create(len: usize, pages: Pages, contents: Contents) -> io::Result<Arc<Self>> {
        let memory = SharedFile::sparse("matchwire-arena", len, pages)?;
        if pages == Pages::Reserved && !system::has_descriptors_to_spare(memory.file.as_fd()) {
            return Err(Errno::MFILE.into());
        }
        memory.populate(0..PAGE, if pages == Pages::Reserved { pages } else { Pages::Small })?;
        if let Some(header) = Header::of(&memory.mapping) {
            header.holds_records.store((contents == Contents::Records).into(), Ordering::Relaxed);
        }
        if pages == Pages::Transparent {
            memory.prefer_huge_pages();
        }
        let mut free = FreeList::default();
        free.insert(granule(pages)..len);
        Ok(Arc::new(Self {
            id: u64::from_le_bytes(random()?),
            memory,
            pages,
            contents,
            creator: Process::this(),
            free: Mutex::new(free),
            high_water: AtomicUsize::new(0),
            drop_hooks: DropHooks::default(),
        }))
    }

    /// An unguessable name for it.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// What peers are sent.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.memory.file.as_fd()
    }

    /// Has `hook` called when it is dropped, on whichever thread does that, unless `owner` has gone by then.
    pub fn on_drop<T: Send + Sync + 'static>(
        &self,
        owner: &Arc<T>,
        hook: impl FnOnce(&T) + Send + 'static,
    ) {
        self.drop_hooks.add(owner, hook);
    }

    /// Whether this is a forked child, where the memory is still the parent's, and where any lock may
    /// be held by a thread that does not exist.
    pub(super) fn is_inherited(&self) -> bool {
        self.creator != Process::this()
    }

    pub(super) fn high_water(&self) -> usize {
        self.high_water.load(Ordering::Relaxed)
    }

    pub(super) fn len(&self) -> usize {
        self.memory.mapping.bytes().len
    }

    /// Takes the room for an arena of `len` bytes, if there is any, and returns its offset.
    pub(super) fn take(&self, len: usize) -> Option<usize> {
        let room = len.next_multiple_of(granule(self.pages));
        let start = lock(&self.free).take(room, granule(self.pages))?;
        self.high_water.fetch_max(start + room, Ordering::Relaxed);
        Some(start)
    }

    /// Frees the pages and the room of an arena.
    ///
    /// # Safety
    ///
    /// As for [`SharedFile::punch`].
    pub(super) unsafe fn take_back(&self, arena: Range<usize>) {
        // An extent of reserved pages goes with its only arena.
        if self.pages == Pages::Reserved {
            return;
        }
        let room = arena.start..arena.end.next_multiple_of(granule(self.pages));
        // SAFETY: the caller vouches for the arena, and nothing uses the rest of its room.
        unsafe {
            if !self.memory.punch(room.clone()) {
                // Only zeros may be handed out again, and the arena may never have had its pages.
                if self.memory.populate(arena.clone(), Pages::Small).is_err() {
                    return;
                }
                self.memory.mapping.bytes().ptr.add(arena.start).write_bytes(0, arena.len());
            }
        }
        lock(&self.free).give_back(room, 0..self.len());
    }
}

impl Drop for Extent {
    /// Gives any pages back now, although peers may keep their mappings for a while.
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        if let Some(header) = Header::of(&self.memory.mapping) {
            header.is_retired.store(1, Ordering::Relaxed);
        }
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(self.file(), hole, PAGE as u64, (self.len() - PAGE) as u64);
        self.drop_hooks.run();
    }
}
