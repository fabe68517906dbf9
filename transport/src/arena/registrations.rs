//! A provider's cache of the MRs of arenas.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use crossbeam_queue::SegQueue;
use hashbrown::HashMap;

use super::run::Arena;

/// Registrations by the arena's id. An arena that could not be registered is not tried again.
pub struct Registrations<R> {
    by_id: HashMap<u64, Option<R>>,
    dropped: Arc<Dropped>,
    /// How many arenas have been registered.
    pub registered: u64,
}

/// The ids of the arenas that have been dropped since the last sweep. It takes no lock, since freeing any large
/// allocation may drop an arena.
#[derive(Default)]
struct Dropped {
    any: AtomicBool,
    ids: SegQueue<u64>,
}

impl Dropped {
    fn push(&self, id: u64) {
        self.ids.push(id);
        self.any.store(true, Ordering::Release);
    }

    #[cold]
    fn take(&self) -> impl Iterator<Item = u64> {
        self.any.swap(false, Ordering::Acquire);
        std::iter::from_fn(|| self.ids.pop())
    }
}

impl<R> Default for Registrations<R> {
    fn default() -> Self {
        Self { by_id: HashMap::new(), dropped: Arc::default(), registered: 0 }
    }
}

impl<R> Registrations<R> {
    /// An arena's registration, which `register` makes the first time. This pins the arena's pages, so
    /// a provider must register whole arenas only through here.
    #[inline]
    pub fn get(&mut self, arena: &Arc<Arena>, register: impl FnOnce() -> Option<R>) -> Option<&R> {
        if !self.by_id.contains_key(&arena.id()) {
            self.sweep();
            self.insert(arena, arena.pin(register));
        }
        self.by_id[&arena.id()].as_ref()
    }

    #[cold]
    fn insert(&mut self, arena: &Arena, registration: Option<R>) {
        if registration.is_none() {
            crate::log!(
                warn,
                bytes = arena.bytes().len,
                "an arena cannot be registered, so its transfers are copied"
            );
        }
        self.registered += u64::from(registration.is_some());
        let id = arena.id();
        self.by_id.insert(id, registration);
        arena.on_drop(&self.dropped, move |dropped| dropped.push(id));
    }

    /// Every registration.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut R> {
        self.by_id.values_mut().flatten()
    }

    /// Drops the registrations of arenas that have been freed, which unpins their pages. If there are
    /// none, it costs one load.
    #[inline]
    pub fn sweep(&mut self) {
        if self.dropped.any.load(Ordering::Relaxed) {
            for id in self.dropped.take() {
                self.by_id.remove(&id);
            }
        }
    }
}
