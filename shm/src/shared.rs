//! What the application's thread and the control thread share, some of which every peer is sent.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use hashbrown::HashMap;
use matchwire_transport::{
    Extent, LinkId, Result, SharedFile,
    wireup::{EventFd, Mailbox},
};
use rustix::thread::{MembarrierCommand, membarrier};

use crate::{
    agent::Order,
    channel::{ControlSegment, EVENTS_BIT, ShmLocal, StagingPool, ready_bit},
};

pub(crate) struct Shared {
    /// The memfd of `segment`.
    pub(crate) home: Arc<SharedFile>,
    segment: ControlSegment,
    /// Wakes the application's thread.
    pub(crate) event_fd: EventFd,
    /// Whether this process both issues heavy barriers and is subject to those of its peers.
    pub(crate) has_barrier: bool,
    pub(crate) agent: Mailbox<Order>,
    /// The extents that peers may ask for, by id.
    extents: Mutex<Extents>,
}

type Extents = HashMap<u64, Weak<Extent>>;

fn heavy_barrier() -> bool {
    membarrier(MembarrierCommand::GlobalExpedited).is_ok()
}

impl Shared {
    /// Registering for barriers is instant only while the process has one thread, so this comes
    /// before the control thread is started.
    pub(crate) fn create(agent: Mailbox<Order>, is_fenced: bool) -> Result<Self> {
        let home = SharedFile::create_partly(
            "matchwire-home",
            ControlSegment::BYTES,
            StagingPool::ALLOCATED_AT_FIRST,
        )?;
        Ok(Self {
            segment: ControlSegment::mapped(home.mapping.clone()),
            home: home.into(),
            event_fd: EventFd::new()?,
            has_barrier: !is_fenced
                && membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
                && heavy_barrier(),
            agent,
            extents: Mutex::default(),
        })
    }

    pub(crate) fn local(&self) -> ShmLocal {
        let heavy_barrier = if self.has_barrier { heavy_barrier } else { || true };
        let mut local = ShmLocal::new(self.segment.clone(), heavy_barrier);
        local.pool().allocate_on_demand(self.home.clone());
        local
    }

    fn extents(&self) -> MutexGuard<'_, Extents> {
        self.extents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets peers ask for an extent, and returns false if they already could.
    pub(crate) fn export(self: &Arc<Self>, extent: &Arc<Extent>) -> bool {
        let id = extent.id();
        if self.extents().insert(id, Arc::downgrade(extent)).is_some() {
            return false;
        }
        extent.on_drop(self, move |shared| {
            shared.extents().remove(&id);
            shared.agent.order(Order::Retire(id));
        });
        true
    }

    pub(crate) fn exported(&self, id: u64) -> Option<Arc<Extent>> {
        self.extents().get(&id)?.upgrade()
    }

    /// Tells every peer that the connection on this link has ended, so that they stop waiting for its locks.
    pub(crate) fn bump_epoch(&self, link: LinkId) {
        self.segment.epochs().bump(ready_bit(link));
    }

    /// Tells the application's thread that it has events to poll.
    pub(crate) fn notify(&self) {
        if self.segment.ready_set().set(EVENTS_BIT) {
            self.event_fd.raise();
        }
    }
}
