//! What all the channels of one endpoint share on its own side.

use std::{ptr::NonNull, sync::Arc};

use matchwire_transport::{Payload, Room, Stores};

use super::{
    epochs::ConnectionEpochs,
    memory::ControlSegment,
    ready_set::ReadySet,
    staging::StagingPool,
    sync::{Ordering, fence},
};

/// An endpoint's own ready set, connection epochs and staging memory.
pub struct ShmLocal {
    /// In `segment` or `_detached`. A pointer of its own spares each send a test for which.
    ready_set: NonNull<ReadySet>,
    segment: Option<ControlSegment>,
    _detached: Option<Arc<ReadySet>>,
    pool: StagingPool,
    stores: Stores,
    heavy_barrier: fn() -> bool,
}

// SAFETY: `ready_set` points to atomics that `segment` or `_detached` keeps alive.
unsafe impl Send for ShmLocal {}

impl ShmLocal {
    /// `heavy_barrier` acts as a full fence in every peer whose channel is not fenced, and returns
    /// false if it could not. A segment must have only one `ShmLocal`.
    pub fn new(segment: ControlSegment, heavy_barrier: fn() -> bool) -> Self {
        Self {
            ready_set: segment.ready_set().into(),
            pool: StagingPool::new(Some(segment.clone())),
            segment: Some(segment),
            _detached: None,
            stores: Stores::default(),
            heavy_barrier,
        }
    }

    /// The local state of an endpoint without shared memory. It has no epochs, and no staging memory.
    pub fn detached() -> Self {
        let ready_set = Arc::new(ReadySet::default());
        Self {
            ready_set: NonNull::from_ref(&*ready_set),
            segment: None,
            _detached: Some(ready_set),
            pool: StagingPool::new(None),
            stores: Stores::default(),
            heavy_barrier: || true,
        }
    }

    /// The armed channels that want attention.
    #[inline(always)]
    pub fn ready_set(&self) -> &ReadySet {
        // SAFETY: `segment` or `_detached` keeps it alive.
        unsafe { self.ready_set.as_ref() }
    }

    /// The epochs of this endpoint's connections, unless it is detached.
    #[inline(always)]
    pub fn epochs(&self) -> Option<&ConnectionEpochs> {
        self.segment.as_ref().map(ControlSegment::epochs)
    }

    /// Its control segment, which another thread can keep for the sake of those epochs.
    pub fn segment(&self) -> Option<ControlSegment> {
        self.segment.clone()
    }

    /// The staging memory.
    #[inline(always)]
    pub fn pool(&mut self) -> &mut StagingPool {
        &mut self.pool
    }

    /// Copies a payload to the start of memory that several peers will read, in the way that has lately
    /// been fastest. Panics if it does not fit.
    #[inline]
    pub fn stage(&mut self, payload: Payload<'_>, room: Room<'_>) {
        self.stores.copy(payload, room);
    }

    /// Says that the endpoint is awake, so that peers need no system call to notify it.
    pub fn wake_up(&self) {
        self.ready_set().set_asleep(false);
    }

    /// Makes this side's stores visible to peers, and theirs visible here. Returns false if it could not.
    #[must_use]
    pub(super) fn barrier(&self) -> bool {
        fence(Ordering::SeqCst);
        (self.heavy_barrier)()
    }
}
