//! A global allocator whose large allocations are arenas, which peers on the node can map.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering},
    },
};

use super::{
    extent::{Contents, Extent},
    extents::Extents,
    forking,
    run::Arena,
    shared_file::{PAGE, Pages},
};
use crate::{memory::Bytes, sync::lock};

/// The shortest allocation that is an arena.
const LARGE: usize = 32 << 10;
/// The most bytes that are kept after they are freed, so that a loop needs no new pages and no new MR.
const SPARE_BYTES: usize = 64 << 20;
/// The most arenas among those, since each allocation looks through them.
const SPARES: usize = 256;

/// A global allocator that takes allocations of 32 KiB or more from registered memory, and the others from the
/// system's allocator. A long `Vec` or slice is then copied once between the ranks of a node, as a `Buf` is.
///
/// It needs no endpoint. Peers on the node can read and write any of its large allocations.
///
/// `fork` copies those allocations for the child, just before it takes effect, so what other threads write to them
/// meanwhile may be missing there. `Command` normally does not fork.
#[derive(Clone, Copy, Debug, Default)]
pub struct Allocator;

pub(super) struct Allocations {
    extents: Extents,
    /// Every extent stays, with no pages once it is empty. So freeing runs no hook that might take a lock.
    pub(super) files: Vec<Arc<Extent>>,
    /// By their addresses.
    live: BTreeMap<usize, Arc<Arena>>,
    /// Oldest first.
    spares: VecDeque<Arc<Arena>>,
    spare_bytes: usize,
}

static ALLOCATIONS: Mutex<Allocations> = Mutex::new(Allocations {
    extents: Extents::new(Pages::Small, Contents::Allocations),
    files: Vec::new(),
    live: BTreeMap::new(),
    spares: VecDeque::new(),
    spare_bytes: 0,
});
static IS_USED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Whether this thread has the lock. What it allocates meanwhile is the system's.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// The lock on the allocations.
pub(super) struct Inside(pub(super) MutexGuard<'static, Allocations>);

impl Inside {
    /// Fails if this thread has it already.
    pub(super) fn enter() -> Option<Self> {
        (!IS_INSIDE.replace(true)).then(|| Self(lock(&ALLOCATIONS)))
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        IS_INSIDE.set(false);
    }
}

impl Allocations {
    /// A spare arena that has `len` bytes and not many more.
    fn take_spare(&mut self, len: usize) -> Option<Arc<Arena>> {
        let suits = |arena: &Arc<Arena>| (len..=len + len / 4).contains(&arena.bytes().len);
        let arena = self.spares.remove(self.spares.iter().rposition(suits)?)?;
        self.spare_bytes -= arena.bytes().len;
        Some(arena)
    }

    fn carve(&mut self, len: usize) -> Option<Arc<Arena>> {
        let arena = self.extents.sparse_arena(len).ok()?;
        if !self.files.iter().any(|file| Arc::ptr_eq(file, arena.extent())) {
            self.files.push(arena.extent().clone());
        }
        Some(Arc::new(arena))
    }

    /// Keeps a freed arena as a spare if it can. Returns the arenas that are given up, which must be dropped
    /// without the lock: that frees memory, which may be an arena itself.
    #[must_use]
    fn free(&mut self, arena: Arc<Arena>) -> Vec<Arc<Arena>> {
        let Bytes { len, .. } = arena.bytes();
        if arena.extent().is_inherited() {
            // SAFETY: the program has freed the bytes, which the fork made private.
            unsafe { forking::discard(arena.bytes()) };
            return vec![arena];
        }
        if len > SPARE_BYTES / 2 {
            return vec![arena];
        }
        self.spare_bytes += len;
        self.spares.push_back(arena);
        let mut given_up = Vec::new();
        while (self.spare_bytes > SPARE_BYTES || self.spares.len() > SPARES)
            && let Some(oldest) = self.spares.pop_front()
        {
            self.spare_bytes -= oldest.bytes().len;
            given_up.push(oldest);
        }
        given_up
    }

    /// Has a forked child allocate from files of its own. What it has inherited stays mapped.
    pub(super) fn start_afresh(&mut self) {
        self.extents = Extents::new(Pages::Small, Contents::Allocations);
        std::mem::forget(std::mem::take(&mut self.files));
        while let Some(spare) = self.spares.pop_front() {
            std::mem::forget(self.free(spare));
        }
        self.spare_bytes = 0;
    }
}

impl Allocator {
    /// Whether it has made any arena.
    #[doc(hidden)]
    #[inline]
    pub fn is_used() -> bool {
        IS_USED.load(Ordering::Relaxed)
    }

    /// The allocation that some bytes lie in, if it is an arena that peers can map.
    #[doc(hidden)]
    #[inline]
    pub fn arena_of(bytes: Bytes) -> Option<Arc<Arena>> {
        if Self::is_used() { find(bytes) } else { None }
    }
}

fn find(bytes: Bytes) -> Option<Arc<Arena>> {
    let Inside(allocations) = &Inside::enter()?;
    let (start, arena) = allocations.live.range(..=bytes.ptr.addr()).next_back()?;
    arena.bytes().range((bytes.ptr.addr() - start) as u64, bytes.len)?;
    (!forking::has_forked() || !arena.extent().is_inherited()).then(|| arena.clone())
}

/// Returns nothing if the allocation must be the system's.
#[inline(never)]
fn allocate(layout: Layout, is_zeroed: bool) -> Option<*mut u8> {
    if layout.align() > PAGE || !forking::is_watched() {
        return None;
    }
    let len = layout.size().next_multiple_of(PAGE);
    let mut inside = Inside::enter()?;
    let spare = inside.0.take_spare(len);
    let is_dirty = spare.is_some();
    let arena = spare.or_else(|| inside.0.carve(len))?;
    let ptr = arena.bytes().ptr;
    inside.0.live.insert(ptr.addr(), arena);
    IS_USED.store(true, Ordering::Relaxed);
    drop(inside);
    if is_dirty && is_zeroed {
        // SAFETY: the arena is that long, and nobody else has it.
        unsafe { ptr.write_bytes(0, layout.size()) };
    }
    Some(ptr)
}

/// Returns false if the allocation is the system's.
#[inline(never)]
fn free(ptr: *mut u8) -> bool {
    let Some(mut inside) = Inside::enter() else {
        // Another library's fork handler is freeing it. The pages stay, since a child may not have its own yet.
        return forking::under_way(|allocations| allocations.live.contains_key(&ptr.addr()));
    };
    let given_up = inside.0.live.remove(&ptr.addr()).map(|arena| inside.0.free(arena));
    drop(inside);
    given_up.is_some()
}

/// Whether an allocation is an arena that can be `len` bytes long, with little to spare.
fn fits(ptr: *mut u8, len: usize) -> bool {
    let room = Inside::enter().and_then(|inside| Some(inside.0.live.get(&ptr.addr())?.bytes().len));
    room.is_some_and(|room| len <= room && room - len <= len / 4 + PAGE)
}

// SAFETY: an arena is aligned to a page, is apart from all others, and lives until it is freed. Any other
// allocation is passed to `System` as it is.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let large = if layout.size() >= LARGE { allocate(layout, false) } else { None };
        // SAFETY: the caller vouches for the layout.
        large.unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let large = if layout.size() >= LARGE { allocate(layout, true) } else { None };
        // SAFETY: the caller vouches for the layout.
        large.unwrap_or_else(|| unsafe { System.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        if layout.size() < LARGE || !free(ptr) {
            // SAFETY: it is no arena, so it came from `System` with this layout.
            unsafe { System.dealloc(ptr, layout) }
        }
    }

    #[inline]
    unsafe fn realloc(&self, ptr: *mut u8, layout: Layout, len: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the old allocation and the new length, and a new one is apart from it.
        unsafe {
            if layout.size().max(len) < LARGE {
                return System.realloc(ptr, layout, len);
            }
            if layout.size().min(len) >= LARGE && fits(ptr, len) {
                return ptr;
            }
            let new = self.alloc(Layout::from_size_align_unchecked(len, layout.align()));
            if !new.is_null() {
                new.copy_from_nonoverlapping(ptr, layout.size().min(len));
                self.dealloc(ptr, layout);
            }
            new
        }
    }
}
