//! What all the lanes of one endpoint share: its home memory, which every peer maps.

use std::sync::Arc;

use super::{Doorbell, Graves, Pool, bulk};
use crate::{memory::Stores, provider::Mapping};

/// A home is a doorbell, graves, and staging memory.
const GRAVES_START: usize = 4096;
pub(super) const BULK_START: usize = (GRAVES_START + size_of::<Graves>()).next_multiple_of(4096);

/// The bytes of an endpoint's home.
pub const HOME_BYTES: usize = BULK_START + bulk::BYTES;

/// An endpoint's own doorbell and staging memory.
pub struct Hub {
    doorbell: *const Doorbell,
    graves: *const Graves,
    pub(crate) pool: Pool,
    /// For what collectives lay out for several peers at once.
    pub(crate) stores: Stores,
    barrier: fn() -> bool,
    _memory: Arc<dyn Send + Sync>,
}

// SAFETY: the pointers are into memory that `_memory` and the pool's ports keep alive.
unsafe impl Send for Hub {}

impl Hub {
    /// `barrier` acts as a full fence in every peer whose lane does not demand fences, and returns
    /// false if it could not.
    pub fn new(home: Arc<Mapping>, barrier: fn() -> bool) -> Self {
        let doorbell = std::ptr::from_ref(Doorbell::in_home(&home));
        let pool = Pool::new(home.bytes().ptr.wrapping_add(BULK_START));
        Self {
            doorbell,
            graves: Graves::in_home(&home),
            pool,
            stores: Stores::default(),
            barrier,
            _memory: home,
        }
    }

    /// The hub of an endpoint that has no lanes.
    pub(crate) fn unused() -> Self {
        let memory = Arc::new(Doorbell::default());
        let pool = Pool::new(std::ptr::null_mut());
        Self {
            doorbell: Arc::as_ptr(&memory),
            graves: std::ptr::null(),
            pool,
            stores: Stores::default(),
            barrier: || true,
            _memory: memory,
        }
    }

    #[inline(always)]
    pub(crate) fn doorbell(&self) -> &Doorbell {
        // SAFETY: `_memory` keeps it alive.
        unsafe { &*self.doorbell }
    }

    #[inline(always)]
    pub(crate) fn graves(&self) -> Option<&Graves> {
        // SAFETY: `_memory` keeps them alive.
        unsafe { self.graves.as_ref() }
    }

    /// Makes raised requests visible to peers, and their frames visible here.
    #[must_use]
    pub(crate) fn barrier(&self) -> bool {
        super::sync::fence(super::sync::Ordering::SeqCst);
        (self.barrier)()
    }
}

impl Doorbell {
    /// The doorbell of a home, which must have [`HOME_BYTES`].
    pub fn in_home(home: &Mapping) -> &Self {
        assert!(home.bytes().len >= HOME_BYTES);
        // SAFETY: the mapping is long enough and page-aligned, and any bits are a valid doorbell.
        unsafe { &*home.bytes().ptr.cast() }
    }
}

impl Graves {
    /// The graves of a home, which must have [`HOME_BYTES`].
    pub fn in_home(home: &Mapping) -> &Self {
        assert!(home.bytes().len >= HOME_BYTES);
        // SAFETY: the mapping is long enough and page-aligned, and any bits are valid counts.
        unsafe { &*home.bytes().ptr.add(GRAVES_START).cast() }
    }
}
