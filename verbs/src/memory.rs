//! Memory regions (MRs), and registered slabs of buffers for frames.

use matchwire_transport::{Bytes, Mapping, RemoteAddr, Result, SharedFile, registration_failed};

use crate::{
    device::Device,
    sys::{self, Owned, ibverbs, own},
};

/// The longest frame.
pub(crate) const FRAME: usize = 8 << 10;
/// Before each buffer is its slab's lkey, on a cache line of its own.
const PREFIX: usize = 64;

/// An MR, which is deregistered when dropped.
pub(crate) struct MemoryRegion(Owned<sys::ibv_mr>);

impl MemoryRegion {
    pub(crate) fn new(pd: *mut sys::ibv_pd, bytes: Bytes, access: u32) -> Result<Self> {
        Self::at(pd, bytes, access, bytes.ptr.addr() as u64)
    }

    /// One whose first byte WRs name as `iova`, which has the same offset in a page.
    pub(crate) fn at(pd: *mut sys::ibv_pd, bytes: Bytes, access: u32, iova: u64) -> Result<Self> {
        // SAFETY: registering only pins the pages. Whoever hands out its keys vouches for their use.
        let mr = unsafe {
            ibverbs().ibv_reg_mr_iova(pd, bytes.ptr.cast(), bytes.len as _, iova, access as i32)
        };
        if mr.is_null() {
            return Err(registration_failed(bytes.len, std::io::Error::last_os_error()));
        }
        own!(mr, ibv_dereg_mr, "register memory").map(Self)
    }

    /// Returns false if the device keeps the MR, and so its access.
    pub(crate) fn deregister(&mut self) -> bool {
        self.0.destroy()
    }

    pub(crate) fn lkey(&self) -> u32 {
        // SAFETY: the MR is alive.
        unsafe { (*self.0.ptr()).lkey }
    }

    /// The MR's rkey, and the address of its first byte.
    pub(crate) fn remote_addr(&self) -> RemoteAddr {
        // SAFETY: the MR is alive.
        unsafe {
            RemoteAddr {
                rkey: (*self.0.ptr()).rkey.into(),
                addr: (*self.0.ptr()).addr.addr() as u64,
            }
        }
    }
}

/// Buffers in shared pages, which a fork does not copy from under the device.
pub(crate) struct Slab {
    _mr: MemoryRegion,
    mapping: Mapping,
}

impl Slab {
    /// They are read only after a CQE, which relaxed ordering keeps behind their bytes.
    pub(crate) fn new(device: &Device, buffers: usize) -> Result<Self> {
        let mapping = SharedFile::create("matchwire-frames", buffers * (PREFIX + FRAME))?.mapping;
        let access = sys::IBV_ACCESS_LOCAL_WRITE | device.relaxed;
        let mr = MemoryRegion::new(device.pd.ptr(), mapping.bytes(), access)?;
        let key = mr.lkey();
        let slab = Self { _mr: mr, mapping };
        // SAFETY: each buffer has its prefix, which is aligned.
        slab.buffers()
            .for_each(|buffer| unsafe { buffer.ptr().sub(PREFIX).cast::<u32>().write(key) });
        Ok(slab)
    }

    pub(crate) fn buffers(&self) -> impl Iterator<Item = Buffer> + use<> {
        let Bytes { ptr, len } = self.mapping.bytes();
        (PREFIX..len)
            .step_by(PREFIX + FRAME)
            .map(move |at| Buffer((ptr.expose_provenance() + at) as u64))
    }
}

/// The address of [`FRAME`] bytes in a slab, which is also the `wr_id` of their receive.
#[derive(Clone, Copy)]
pub(crate) struct Buffer(pub(crate) u64);

impl Buffer {
    #[inline]
    pub(crate) fn ptr(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.0 as usize)
    }

    /// An SGE for its first `len` bytes.
    ///
    /// # Safety
    ///
    /// Its slab must be alive.
    #[inline]
    pub(crate) unsafe fn sge(self, len: usize) -> sys::ibv_sge {
        sys::ibv_sge {
            addr: self.0,
            length: len as u32,
            // SAFETY: the caller vouches for the slab, which wrote the key.
            lkey: unsafe { self.ptr().sub(PREFIX).cast::<u32>().read() },
        }
    }
}
