//! Memory that can be handed to another process: a sealed memfd, which has no name to leak.

use std::{
    io,
    ops::Range,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::{
    fs::{self, FallocateFlags, MemfdFlags, SealFlags},
    io::{Errno, retry_on_intr},
};

use crate::{
    error::{Error, Result},
    memory::Bytes,
    system::{self, MemoryLimits},
};

/// The unit of allocation. The system's own pages may be larger.
pub(super) const PAGE: usize = 4096;
pub(super) const HUGE_PAGE: usize = 2 << 20;
/// Memory is allocated this much at a time. An interrupted call undoes its work, so under frequent
/// signals a long one would never end; and other processes use up a cgroup's room meanwhile.
const STEP: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pages {
    Small,
    /// Huge ones from the pool that the administrator has set aside, or none.
    Reserved,
    /// Huge ones if the kernel is set to give them for shared memory.
    Transparent,
}

/// A mapping of a [`SharedFile`], made here or by a peer, or a part of one.
#[derive(Clone, Debug)]
pub struct Mapping {
    bytes: Bytes,
    whole: Arc<MmapRaw>,
}

// SAFETY: `bytes` points into `whole`, which is both, and is only handed out as a raw pointer.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(map: MmapRaw) -> Self {
        Self { bytes: Bytes { ptr: map.as_mut_ptr(), len: map.len() }, whole: Arc::new(map) }
    }

    /// Maps a peer's file, which must be at least `min_len` bytes long and unable to shrink, since
    /// touching a page beyond its end would raise SIGBUS. It is left out of this process's core dump.
    pub fn open(file: BorrowedFd<'_>, min_len: usize) -> Result<Self> {
        let failed = |cause| Error::system("map a peer's shared memory", cause);
        if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(Error::invalid("the peer's shared memory is not sealed"));
        }
        let map = MmapOptions::new().map_raw(&file).map_err(failed)?;
        if map.len() < min_len {
            return Err(Error::invalid("the peer's shared memory is too short"));
        }
        // A sandbox that forbids the advice only makes for larger dumps.
        let _ = map.advise(Advice::DontDump);
        Ok(Self::new(map))
    }

    /// The mapped bytes, which start on a page boundary.
    #[inline]
    pub fn bytes(&self) -> Bytes {
        self.bytes
    }

    /// Some of its pages, which keep all of it mapped.
    pub(super) fn part(&self, range: Range<usize>) -> Self {
        let bytes = self.bytes.range(range.start as u64, range.len());
        Self { bytes: bytes.expect("the part is inside the mapping"), whole: self.whole.clone() }
    }
}

/// Zeroed shared memory made by this process.
#[derive(Debug)]
pub struct SharedFile {
    /// What peers are sent.
    pub file: OwnedFd,
    /// This process's view of it.
    pub mapping: Mapping,
}

pub(super) fn allocation_failed(len: usize, cause: impl Into<io::Error>) -> Error {
    Error::system(format_args!("allocate {len} bytes of shared memory"), cause)
}

/// Fails for a length that the kernel would try to satisfy until the process was killed.
pub(super) fn check_machine_has(len: usize) -> io::Result<()> {
    let system = rustix::system::sysinfo();
    if len as u64 / u64::from(system.mem_unit) > system.totalram + system.totalswap {
        return Err(Errno::NOMEM.into());
    }
    Ok(())
}

impl SharedFile {
    /// Makes `len` bytes. Every page is allocated now, so a shortage is an error and not a SIGBUS.
    pub fn create(name: &str, len: usize) -> Result<Self> {
        Self::create_partly(name, len, len)
    }

    /// Makes `len` bytes, of which only the `first` are allocated. No other may be touched before
    /// [`allocate`](Self::allocate).
    pub fn create_partly(name: &str, len: usize, first: usize) -> Result<Self> {
        let create = || {
            check_machine_has(len)?;
            let memory = Self::sparse(name, len, Pages::Small)?;
            memory.populate(0..first, Pages::Small).map(|()| memory)
        };
        create().map_err(|cause| allocation_failed(len, cause))
    }

    /// Allocates more of its pages, if the cgroups have room for them.
    pub fn allocate(&self, range: Range<usize>) -> io::Result<()> {
        MemoryLimits::find().map_or(Ok(()), |limits| limits.check(range.len() as u64))?;
        self.populate(range, Pages::Small)
    }

    /// Makes `len` bytes with no pages yet. None may be touched before `populate`.
    pub(super) fn sparse(name: &str, len: usize, pages: Pages) -> io::Result<Self> {
        let mut flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        flags.set(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB, pages == Pages::Reserved);
        let file = system::with_descriptor(|| fs::memfd_create(name, flags))?;
        system::with_file_size(len as u64, || Ok(fs::ftruncate(&file, len as u64)?))?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let mapping = Mapping::new(MmapOptions::new().len(len).map_raw(&file.as_fd())?);
        Ok(Self { file, mapping })
    }

    /// Asks for transparent huge pages from now on.
    pub(super) fn prefer_huge_pages(&self) {
        let _ = self.mapping.whole.advise(Advice::HugePage);
    }

    /// Allocates the pages of a range that are missing. On failure, some of them may have been.
    pub(super) fn populate(&self, range: Range<usize>, pages: Pages) -> io::Result<()> {
        /// The bytes allocated since the cgroups were last looked at, which is too slow for each page.
        static UNCHECKED: AtomicUsize = AtomicUsize::new(0);
        // Reserved pages are set aside by `mmap`, and are not charged to a memory cgroup.
        let is_due = pages != Pages::Reserved
            && UNCHECKED.fetch_add(range.len(), Ordering::Relaxed) + range.len() >= STEP;
        let limits = is_due.then(MemoryLimits::find).flatten();
        for start in range.clone().step_by(STEP) {
            let left = range.end - start;
            if let Some(limits) = &limits {
                limits.check(left as u64)?;
            }
            let len = STEP.min(left);
            if pages == Pages::Transparent {
                // Only pages that are first touched through the mapping follow its advice.
                let _ = self.mapping.whole.advise_range(Advice::PopulateWrite, start, len);
            }
            retry_on_intr(|| {
                fs::fallocate(&self.file, FallocateFlags::empty(), start as u64, len as u64)
            })?;
        }
        if is_due {
            UNCHECKED.store(0, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Gives the pages of a range back to the system, in every process that maps them. It reads as zeros
    /// afterwards. Returns false, with nothing changed, if that is refused, as for locked memory.
    ///
    /// This goes through libc's `madvise` and not `fallocate`, because the former is what the
    /// registration cache in libfabric watches. It would otherwise hand out an MR of the old pages.
    ///
    /// # Safety
    ///
    /// Nothing may refer to the bytes, and no MR that covers them may be used again.
    pub(super) unsafe fn punch(&self, range: Range<usize>) -> bool {
        let page = rustix::param::page_size();
        let whole_pages = range.start.next_multiple_of(page)..range.end / page * page;
        let map = &self.mapping.whole;
        // SAFETY: the caller vouches for the range, and both parts of it are inside the mapping.
        unsafe {
            let is_punched = !whole_pages.is_empty()
                && map
                    .unchecked_advise_range(
                        UncheckedAdvice::Remove,
                        whole_pages.start,
                        whole_pages.len(),
                    )
                    .is_ok();
            if is_punched {
                for edge in [range.start..whole_pages.start, whole_pages.end..range.end] {
                    map.as_mut_ptr().add(edge.start).write_bytes(0, edge.len());
                }
            }
            is_punched
        }
    }
}
