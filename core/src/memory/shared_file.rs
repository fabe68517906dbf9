//! Memory that can be handed to another process: a sealed memfd, which has no name to leak.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::{
    fs::{self, FallocateFlags, MemfdFlags, SealFlags},
    io::{Errno, retry_on_intr},
};

use super::Bytes;
use crate::{Error, Result};

pub(super) const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pages {
    Small,
    /// Huge ones from the pool that the administrator has set aside, or none.
    Reserved,
    /// Huge ones if the kernel is set to give them for shared memory.
    Transparent,
}

/// A mapping of a [`SharedFile`], made here or by a peer.
#[derive(Debug)]
pub struct Mapping(MmapRaw);

impl Mapping {
    /// Maps a peer's file, which must be at least `min_len` bytes long and unable to shrink, since
    /// touching a page beyond its end would raise SIGBUS.
    pub fn open(file: BorrowedFd<'_>, min_len: usize) -> Result<Self> {
        let failed = |cause| Error::system("map a peer's shared memory", cause);
        if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(Error::invalid("the peer's shared memory is not sealed"));
        }
        let map = MmapOptions::new().map_raw(&file).map_err(failed)?;
        if map.len() < min_len {
            return Err(Error::invalid("the peer's shared memory is too short"));
        }
        Ok(Self(map))
    }

    /// The mapped bytes, which start on a page boundary.
    #[inline]
    pub fn bytes(&self) -> Bytes {
        Bytes { ptr: self.0.as_mut_ptr(), len: self.0.len() }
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

impl SharedFile {
    /// Makes `len` bytes. Every page is allocated now, so a shortage is an error and not a SIGBUS.
    pub fn create(name: &str, len: usize) -> Result<Self> {
        Self::with_pages(name, len, Pages::Small)
    }

    pub(super) fn with_pages(name: &str, len: usize, pages: Pages) -> Result<Self> {
        let create = || -> std::io::Result<Self> {
            // The kernel would try to satisfy such a request until the process was killed.
            let system = rustix::system::sysinfo();
            if len as u64 / u64::from(system.mem_unit) > system.totalram + system.totalswap {
                return Err(Errno::NOMEM.into());
            }
            let mut flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            flags.set(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB, pages == Pages::Reserved);
            let file = fs::memfd_create(name, flags)?;
            fs::ftruncate(&file, len as u64)?;
            let map = MmapOptions::new().len(len).map_raw(&file.as_fd())?;
            if pages == Pages::Transparent {
                // Only pages that are first touched through the mapping follow its advice.
                let _ =
                    map.advise(Advice::HugePage).and_then(|()| map.advise(Advice::PopulateWrite));
            }
            // An interrupted call undoes its work, so under frequent signals a long one never ends.
            const STEP: usize = 1 << 20;
            for start in (0..len).step_by(STEP) {
                let step = STEP.min(len - start) as u64;
                retry_on_intr(|| {
                    fs::fallocate(&file, FallocateFlags::empty(), start as u64, step)
                })?;
            }
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            Ok(Self { file, mapping: Mapping(map) })
        };
        create().map_err(|cause| {
            Error::system(format_args!("allocate {len} bytes of shared memory"), cause)
        })
    }
}
