//! Ordinary memory that is registered for one transfer.
//!
//! That needs a device which loses its access when the MR is closed. A provider with a registration cache keeps it,
//! and one in software may finish a copy that it has begun.

use std::{mem::ManuallyDrop, sync::Arc};

use matchwire_transport::{Bytes, PinRight, Pinned, RemoteAddr};

use crate::{attributes::Copier, memory::MemoryRegion, shared::Shared, sys};

/// It must not be dropped by the holder of the provider's lock.
pub(crate) struct FabricPin {
    pub(crate) mr: ManuallyDrop<MemoryRegion>,
    shared: Arc<Shared>,
}

// SAFETY: the MR is only used under the provider's lock.
unsafe impl Send for FabricPin {}
// SAFETY: as above.
unsafe impl Sync for FabricPin {}

impl FabricPin {
    pub(crate) fn new(shared: &Arc<Shared>, bytes: Bytes, right: PinRight) -> Option<Self> {
        let access = match right {
            PinRight::LocalRead => sys::FI_WRITE,
            PinRight::LocalWrite => sys::FI_READ,
            PinRight::RemoteWrite => sys::FI_REMOTE_WRITE,
        };
        let endpoint = &shared.lock().data_path.endpoint;
        let mr = (endpoint.attrs.copier == Copier::UncachedDevice)
            .then(|| MemoryRegion::new(endpoint, bytes, access))?;
        Some(Self { mr: ManuallyDrop::new(mr.ok()?), shared: shared.clone() })
    }
}

impl Pinned for FabricPin {
    fn remote(&self) -> RemoteAddr {
        self.mr.remote_addr
    }
}

impl Drop for FabricPin {
    fn drop(&mut self) {
        let _domain = self.shared.lock();
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.mr) };
    }
}
