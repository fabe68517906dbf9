//! What a provider keeps for each arena that it has registered.

use std::sync::{Arc, Weak};

use hashbrown::HashMap;

use super::Arena;

/// Registrations by the arena's id. An arena that could not be registered is not tried again.
pub struct Arenas<R>(HashMap<u64, (Weak<Arena>, Option<R>)>);

impl<R> Default for Arenas<R> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<R> Arenas<R> {
    /// An arena's registration, which `register` makes the first time.
    #[inline]
    pub fn get(&mut self, arena: &Arc<Arena>, register: impl FnOnce() -> Option<R>) -> Option<&R> {
        if !self.0.contains_key(&arena.id()) {
            self.sweep();
            self.0.insert(arena.id(), (Arc::downgrade(arena), register()));
        }
        self.0[&arena.id()].1.as_ref()
    }

    /// Every registration.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut R> {
        self.0.values_mut().filter_map(|(_, registration)| registration.as_mut())
    }

    /// Drops the registrations of arenas that have been freed, which unpins their pages.
    pub fn sweep(&mut self) {
        self.0.retain(|_, (arena, _)| arena.strong_count() > 0);
    }
}
