//! What an endpoint's two threads share, and what it hands to every peer.

use std::{
    os::fd::OwnedFd,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use hashbrown::HashMap;
use matchwire_core::{
    Result,
    lane::{Doorbell, Graves, HOME_BYTES, Hub, NEWS, bell_of},
    provider::{Admission, Alarm, Arena, LinkId, Mapping, SharedFile},
};
use rustix::thread::{MembarrierCommand, membarrier};

pub(crate) struct Home {
    pub(crate) admission: Admission,
    /// The doorbell and the staging memory.
    pub(crate) file: OwnedFd,
    mapping: Arc<Mapping>,
    /// Wakes the application's thread.
    pub(crate) alarm: Alarm,
    /// Whether this process both issues heavy barriers and is subject to those of its peers.
    pub(crate) has_barrier: bool,
    exposed: Mutex<HashMap<u64, Weak<Arena>>>,
}

fn heavy_barrier() -> bool {
    membarrier(MembarrierCommand::GlobalExpedited).is_ok()
}

impl Home {
    /// Registering for barriers is instant only while the process has one thread, so this comes
    /// before the control thread is started.
    pub(crate) fn create(admission: Admission, sleeps_often: bool) -> Result<Self> {
        let SharedFile { file, mapping } = SharedFile::create("matchwire-home", HOME_BYTES)?;
        Ok(Self {
            admission,
            file,
            mapping: Arc::new(mapping),
            alarm: Alarm::new()?,
            has_barrier: !sleeps_often
                && membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
                && heavy_barrier(),
            exposed: Mutex::default(),
        })
    }

    pub(crate) fn hub(&self) -> Hub {
        Hub::new(self.mapping.clone(), if self.has_barrier { heavy_barrier } else { || true })
    }

    /// The arenas that peers may ask for, by id.
    pub(crate) fn exposed(&self) -> MutexGuard<'_, HashMap<u64, Weak<Arena>>> {
        self.exposed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells every peer that the one on this link holds no lock any more, or never will let go.
    pub(crate) fn bury(&self, link: LinkId) {
        Graves::in_home(&self.mapping).dig(bell_of(link));
    }

    /// Tells the application's thread that there is news.
    pub(crate) fn ring(&self) {
        if Doorbell::in_home(&self.mapping).ring(NEWS) {
            self.alarm.raise();
        }
    }
}
