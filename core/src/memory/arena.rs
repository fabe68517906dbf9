//! Large shareable allocations, registered once each, and the allocator that cuts them into blocks.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use rustix::fs::{FallocateFlags, fallocate};

use super::{Bytes, Mapping, SharedFile};
use crate::{Error, Result, provider::random};

const PAGE: usize = 4096;
const CACHE_LINE: usize = 64;
/// Arenas grow with the memory in use, between these sizes, so that there are few to register.
const SMALLEST: usize = 1 << 20;
const LARGEST_SHARED: usize = 256 << 20;

/// Memory that providers register as a whole. Its first page is a header, which tells the peers
/// that map it when it is no longer in use.
#[derive(Debug)]
pub struct Arena {
    id: u64,
    shared: SharedFile,
    creator: u32,
    free: Mutex<FreeList>,
}

impl Arena {
    fn create(usable: usize) -> Result<Self> {
        let shared = SharedFile::create("matchwire-arena", usable + PAGE)?;
        let mut free = FreeList { untouched: PAGE, ..FreeList::default() };
        free.insert(PAGE, usable);
        let id = u64::from_le_bytes(random()?);
        Ok(Self { id, shared, creator: std::process::id(), free: Mutex::new(free) })
    }

    /// An unguessable name for it.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The file that backs it.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.shared.file.as_fd()
    }

    /// All of its bytes.
    pub fn bytes(&self) -> Bytes {
        self.shared.mapping.bytes()
    }

    /// Whether the owner of the arena behind `mapping` has dropped it.
    pub fn is_retired(mapping: &Mapping) -> bool {
        Self::retired(mapping).is_none_or(|flag| flag.load(Ordering::Relaxed) != 0)
    }

    fn retired(mapping: &Mapping) -> Option<&AtomicU64> {
        let word = mapping.bytes().range(0, 8)?;
        // SAFETY: the word is mapped, is aligned to a page, and is only ever used atomically.
        Some(unsafe { AtomicU64::from_ptr(word.ptr.cast()) })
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
        if let Some(flag) = Self::retired(&self.shared.mapping) {
            flag.store(1, Ordering::Relaxed);
        }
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
}

impl Heap {
    /// A zeroed block, aligned to a cache line, and to a page if it is that long.
    pub(crate) fn allocate(&mut self, len: usize) -> Result<Block> {
        let refused =
            || Error::system(format_args!("allocate {len} bytes"), rustix::io::Errno::NOMEM);
        if len > isize::MAX as usize / 2 {
            return Err(refused());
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
        let usable = (total / 2).clamp(SMALLEST, LARGEST_SHARED).max(len).next_multiple_of(PAGE);
        let arena = Arc::new(Arena::create(usable)?);
        self.arenas.push(Arc::downgrade(&arena));
        if usable <= 16 * SMALLEST {
            self.spare = Some(arena.clone());
        }
        arena.carve(len, align).ok_or_else(refused)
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
