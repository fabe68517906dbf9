//! Large shareable allocations, registered once each, and the allocator that cuts them into blocks.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use rustix::fs::{FallocateFlags, fallocate};

use super::{
    Bytes, Mapping, SharedFile,
    shared_file::{HUGE_PAGE, Pages},
};
use crate::{Error, Result, provider::random};

const PAGE: usize = 4096;
const CACHE_LINE: usize = 64;
/// Arenas grow with the memory in use, between these sizes, so that there are few to register.
const SMALLEST: usize = 1 << 20;
const LARGEST_SHARED: usize = 256 << 20;
const SMALLEST_FOR_RECORDS: usize = 60 << 10;
const LARGEST_BLOCK: usize = isize::MAX as usize / 2;

/// Memory that providers register as a whole. Its first page is a header.
#[derive(Debug)]
pub struct Arena {
    id: u64,
    file: OwnedFd,
    mapping: Arc<Mapping>,
    creator: u32,
    free: Mutex<FreeList>,
}

/// What an arena tells the peers that map it.
#[repr(C)]
struct Header {
    is_retired: AtomicU64,
    holds_records: AtomicU64,
}

impl Header {
    fn of(mapping: &Mapping) -> Option<&Self> {
        // SAFETY: the header is mapped, is aligned to a page, and is only ever used atomically.
        Some(unsafe { &*mapping.bytes().range(0, size_of::<Self>())?.ptr.cast() })
    }
}

impl Arena {
    fn create(usable: usize, pages: Pages) -> Result<Self> {
        let SharedFile { file, mapping } =
            SharedFile::with_pages("matchwire-arena", usable + PAGE, pages)?;
        let mut free = FreeList { untouched: PAGE, ..FreeList::default() };
        free.insert(PAGE, usable);
        let id = u64::from_le_bytes(random()?);
        Ok(Self {
            id,
            file,
            mapping: mapping.into(),
            creator: std::process::id(),
            free: Mutex::new(free),
        })
    }

    /// An unguessable name for it.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The file that backs it.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Keeps its addresses from being used again, though not its pages, once it has been freed.
    pub fn mapping(&self) -> Arc<Mapping> {
        self.mapping.clone()
    }

    /// All of its bytes.
    pub fn bytes(&self) -> Bytes {
        self.mapping.bytes()
    }

    #[inline]
    pub(super) fn offset_of(&self, byte: *const u8) -> u64 {
        (byte.addr() - self.bytes().ptr.addr()) as u64
    }

    /// Whether the owner of the arena behind `mapping` has dropped it.
    pub fn is_retired(mapping: &Mapping) -> bool {
        Header::of(mapping).is_none_or(|header| header.is_retired.load(Ordering::Relaxed) != 0)
    }

    /// Whether a byte of a mapping is among the records of keys, which no program can write to.
    pub(crate) fn holds_records(mapping: &Mapping, byte: *const u8) -> bool {
        let is_past_header = byte.addr() - mapping.bytes().ptr.addr() >= PAGE;
        is_past_header
            && Header::of(mapping)
                .is_some_and(|header| header.holds_records.load(Ordering::Relaxed) != 0)
    }

    fn free_list(&self) -> MutexGuard<'_, FreeList> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn carve(self: &Arc<Self>, len: usize, align: usize) -> Option<Block> {
        let (start, used_before) = self.free_list().take(len, align)?;
        let block = Block { arena: self.clone(), start, len };
        // SAFETY: the block is inside the mapping, and nobody else has it.
        unsafe { block.ptr().write_bytes(0, used_before) };
        Some(block)
    }
}

impl Drop for Arena {
    /// Gives the pages back now, although peers may keep their mappings for a while.
    fn drop(&mut self) {
        // In a forked child, the memory is still the parent's.
        if self.creator != std::process::id() {
            return;
        }
        Header::of(&self.mapping).inspect(|header| header.is_retired.store(1, Ordering::Relaxed));
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(self.file(), hole, PAGE as u64, (self.bytes().len - PAGE) as u64);
    }
}

/// Best fit, with neighbours joined.
#[derive(Debug, Default)]
struct FreeList {
    by_start: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
    /// Bytes from here on have never been handed out, and so are still zero.
    untouched: usize,
}

impl FreeList {
    fn insert(&mut self, start: usize, len: usize) {
        if len > 0 {
            self.by_start.insert(start, len);
            self.by_len.insert((len, start));
        }
    }

    fn remove(&mut self, start: usize) -> usize {
        let len = self.by_start.remove(&start).unwrap_or(0);
        self.by_len.remove(&(len, start));
        len
    }

    /// The start of a free run, and how many of its bytes need zeroing.
    fn take(&mut self, len: usize, align: usize) -> Option<(usize, usize)> {
        let fits =
            |&&(room, start): &&(usize, usize)| start.next_multiple_of(align) + len <= start + room;
        let tightest = self.by_len.range((len, 0)..).next().filter(fits);
        let &(room, start) = tightest.or_else(|| self.by_len.range((len + align, 0)..).next())?;
        let aligned = start.next_multiple_of(align);
        self.remove(start);
        self.insert(start, aligned - start);
        self.insert(aligned + len, start + room - aligned - len);
        let used_before = self.untouched.saturating_sub(aligned).min(len);
        self.untouched = self.untouched.max(aligned + len);
        Some((aligned, used_before))
    }

    fn give_back(&mut self, mut start: usize, mut len: usize) {
        len += self.remove(start + len);
        if let Some((&before, &room)) = self.by_start.range(..start).next_back()
            && before + room == start
        {
            len += self.remove(before);
            start = before;
        }
        self.insert(start, len);
    }
}

/// A part of an arena, which goes back to it when dropped.
#[derive(Debug)]
pub struct Block {
    pub(crate) arena: Arc<Arena>,
    start: usize,
    len: usize,
}

impl Block {
    /// Its arena, and its offset there.
    pub(crate) fn place(&self) -> (&Arc<Arena>, u64) {
        (&self.arena, self.start as u64)
    }

    pub(crate) fn ptr(&self) -> *mut u8 {
        self.arena.bytes().ptr.wrapping_add(self.start)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.arena.free_list().give_back(self.start, self.len);
    }
}

/// An endpoint's arenas. Each lives as long as a block of it does.
#[derive(Default)]
pub(crate) struct Heap {
    arenas: Vec<Weak<Arena>>,
    /// Kept, so that allocating and dropping one buffer in a loop does not make an arena each time.
    spare: Option<Arc<Arena>>,
    holds_records: bool,
    kept: Vec<Arc<Arena>>,
}

fn too_large(len: usize) -> Error {
    Error::system(format_args!("allocate {len} bytes"), rustix::io::Errno::NOMEM)
}

impl Heap {
    /// A heap for the records of keys, whose blocks never become buffers.
    pub(crate) fn for_records() -> Self {
        Self { holds_records: true, ..Self::default() }
    }

    /// Like `allocate`, in an arena of its own with huge pages if it is that long.
    pub(crate) fn allocate_huge(&mut self, len: usize) -> Result<Block> {
        if !(HUGE_PAGE..LARGEST_BLOCK).contains(&len) {
            return self.allocate(len);
        }
        let usable = (len + PAGE).next_multiple_of(HUGE_PAGE) - PAGE;
        let arena = Arena::create(usable, Pages::Reserved)
            .or_else(|_| Arena::create(len.next_multiple_of(PAGE), Pages::Transparent))?;
        Arc::new(arena).carve(len, PAGE).ok_or_else(|| too_large(len))
    }

    /// A zeroed block, aligned to a cache line, and to a page if it is that long.
    pub(crate) fn allocate(&mut self, len: usize) -> Result<Block> {
        if len > LARGEST_BLOCK {
            return Err(too_large(len));
        }
        let align = if len >= PAGE { PAGE } else { CACHE_LINE };
        let len = len.max(1).next_multiple_of(align);
        self.arenas.retain(|arena| arena.strong_count() > 0);
        let mut total = 0;
        for arena in self.arenas.iter().rev().filter_map(Weak::upgrade) {
            if let Some(block) = arena.carve(len, align) {
                return Ok(block);
            }
            total += arena.bytes().len;
        }
        let smallest = if self.holds_records { SMALLEST_FOR_RECORDS } else { SMALLEST };
        let usable = (total / 2).clamp(smallest, LARGEST_SHARED).max(len).next_multiple_of(PAGE);
        let arena = Arc::new(Arena::create(usable, Pages::Small)?);
        if let Some(header) = Header::of(&arena.mapping) {
            header.holds_records.store(self.holds_records.into(), Ordering::Relaxed);
        }
        self.arenas.push(Arc::downgrade(&arena));
        // A peer may read a record long after its key has been revoked.
        self.kept.extend(self.holds_records.then(|| arena.clone()));
        if usable <= 16 * SMALLEST {
            self.spare = Some(arena.clone());
        }
        arena.carve(len, align).ok_or_else(|| too_large(len))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn blocks_are_zeroed_aligned_and_apart(steps in prop::collection::vec((0..40_000usize, any::<prop::sample::Index>(), any::<bool>()), 1..80)) {
            let (mut heap, mut live) = (Heap::default(), Vec::<(Block, usize, u8)>::new());
            for (n, (len, victim, free)) in steps.into_iter().enumerate() {
                let block = heap.allocate(len).unwrap();
                prop_assert_eq!(block.ptr() as usize % if len >= PAGE { PAGE } else { CACHE_LINE }, 0);
                // SAFETY: the block has at least `len` bytes.
                let bytes = unsafe { std::slice::from_raw_parts_mut(block.ptr(), len) };
                prop_assert!(bytes.iter().all(|&byte| byte == 0));
                bytes.fill(n as u8 + 1);
                live.push((block, len, n as u8 + 1));
                if free {
                    let (block, len, mark) = live.swap_remove(victim.index(live.len()));
                    // SAFETY: as above.
                    let bytes = unsafe { std::slice::from_raw_parts(block.ptr(), len) };
                    prop_assert!(bytes.iter().all(|&byte| byte == mark));
                }
            }
            drop(live);
            prop_assert_eq!(heap.spare.unwrap().free_list().by_start.len(), 1);
        }
    }
}
