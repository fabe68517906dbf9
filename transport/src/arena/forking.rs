//! Gives a forked child a copy of the allocator's memory, which it would otherwise share with its parent.
//!
//! The parent makes the copy just before the fork, so that what it writes afterwards is not in it. The child moves
//! that over its view of the files. `posix_spawn`, which `Command` normally uses, runs none of this.

use std::{
    cell::RefCell,
    mem::ManuallyDrop,
    sync::atomic::{AtomicU8, AtomicU32, Ordering},
};

use memmap2::{MmapMut, MmapOptions};
use nix::libc;
use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
    mm::{Advice, MremapFlags, madvise, mremap_fixed},
};

use super::{
    allocator::{Allocations, Inside},
    extent::Extent,
};
use crate::memory::Bytes;

/// A fork that is under way, which holds the allocator's lock.
struct Fork {
    /// For each of its files, unless memory was short.
    copies: Vec<Option<MmapMut>>,
    inside: Inside,
}

thread_local! {
    /// It has no destructor, so that a thread can fork until its very end.
    static FORK: RefCell<ManuallyDrop<Option<Fork>>> = const { RefCell::new(ManuallyDrop::new(None)) };
}
/// How many forks that ran the handlers lie between the program's start and this process.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Whether this process is a forked child.
pub(super) fn has_forked() -> bool {
    GENERATION.load(Ordering::Relaxed) > 0
}

/// Tells a process from its ancestors. In a new PID namespace, a child may have its parent's id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Process {
    id: u32,
    generation: u32,
}

impl Process {
    pub(super) fn this() -> Self {
        Self { id: std::process::id(), generation: GENERATION.load(Ordering::Relaxed) }
    }
}

/// Whether this thread is in the middle of a fork, and `test` holds for the allocations that it has locked.
pub(super) fn under_way(test: impl FnOnce(&Allocations) -> bool) -> bool {
    FORK.with(|fork| {
        fork.try_borrow().is_ok_and(|fork| fork.as_ref().is_some_and(|fork| test(&fork.inside.0)))
    })
}

/// Installs the handlers, and returns whether that has been done. Nobody waits for another thread to do it, since a
/// child might then wait for ever.
pub(super) fn is_watched() -> bool {
    const UNTRIED: u8 = 0;
    const TRIED: u8 = 1;
    const INSTALLED: u8 = 2;
    static STATE: AtomicU8 = AtomicU8::new(UNTRIED);
    if STATE.compare_exchange(UNTRIED, TRIED, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        // SAFETY: the handlers are functions that last as long as the process.
        && unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) } == 0
    {
        STATE.store(INSTALLED, Ordering::Release);
    }
    STATE.load(Ordering::Acquire) == INSTALLED
}

/// Private memory with the bytes of an extent, and with its holes.
fn copy_of(extent: &Extent) -> Option<MmapMut> {
    let mut copy = MmapOptions::new().len(extent.len()).no_reserve_swap().map_anon().ok()?;
    let mut at = 0;
    loop {
        let start = match seek(extent.file(), SeekFrom::Data(at)) {
            Ok(start) => start,
            Err(Errno::NXIO) => return Some(copy),
            Err(_) => return None,
        };
        let end = seek(extent.file(), SeekFrom::Hole(start)).ok()?;
        // The kernel does the reading, since other threads may be writing.
        let room = &mut copy[start as usize..end as usize];
        at = start + rustix::io::pread(extent.file(), room, start).ok()? as u64;
    }
}

extern "C" fn prepare() {
    let fork = Inside::enter().map(|inside| Fork {
        copies: inside.0.files.iter().map(|extent| copy_of(extent)).collect(),
        inside,
    });
    FORK.set(ManuallyDrop::new(fork));
}

extern "C" fn in_parent() {
    FORK.with_borrow_mut(|fork| fork.take());
}

extern "C" fn in_child() {
    let Some(Fork { copies, mut inside }) = FORK.with_borrow_mut(|fork| fork.take()) else {
        return give_up();
    };
    for (extent, copy) in inside.0.files.iter().zip(copies) {
        let Bytes { ptr, len } = extent.memory.mapping.bytes();
        let Some(mut copy) = copy.map(ManuallyDrop::new) else { return give_up() };
        // SAFETY: the child has one thread, and the bytes at each address stay as they were.
        let moved = unsafe {
            mremap_fixed(copy.as_mut_ptr().cast(), len, len, MremapFlags::MAYMOVE, ptr.cast())
        };
        if moved.is_err() {
            give_up();
        }
    }
    GENERATION.fetch_add(1, Ordering::Relaxed);
    inside.0.start_afresh();
}

/// Ends a child that would write to its parent's memory.
fn give_up() {
    let text = b"matchwire: there is no memory for a forked child's copy of the heap\n";
    let _ = rustix::io::write(rustix::stdio::stderr(), text);
    std::process::abort();
}

/// Gives private pages back to the system.
///
/// # Safety
///
/// Nothing may refer to the bytes.
pub(super) unsafe fn discard(Bytes { ptr, len }: Bytes) {
    let page = rustix::param::page_size();
    let skipped = ptr.align_offset(page);
    let len = len.saturating_sub(skipped) / page * page;
    // SAFETY: the caller vouches for the bytes, and these pages lie within them.
    let _ = unsafe { madvise(ptr.wrapping_add(skipped).cast(), len, Advice::LinuxDontNeed) };
}
