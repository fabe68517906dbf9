//! What a provider keeps for each arena that it has registered.

use std::sync::{Arc, Weak};

use hashbrown::HashMap;

use super::Arena;

/// Registrations by the arena's id. An arena that could not be registered is not tried again.
pub struct Arenas<R> {
    by_id: HashMap<u64, (Weak<Arena>, Option<R>)>,
    /// How many have been made.
    pub registered: u64,
}

impl<R> Default for Arenas<R> {
    fn default() -> Self {
        Self { by_id: HashMap::new(), registered: 0 }
    }
}

impl<R> Arenas<R> {
    /// An arena's registration, which `register` makes the first time.
    #[inline]
    pub fn get(&mut self, arena: &Arc<Arena>, register: impl FnOnce() -> Option<R>) -> Option<&R> {
        if !self.by_id.contains_key(&arena.id()) {
            self.sweep();
            let registration = register();
            if registration.is_none() {
                crate::log!(
                    warn,
                    bytes = arena.bytes().len,
                    "an arena cannot be registered, so its transfers are copied"
                );
            }
            self.registered += u64::from(registration.is_some());
            self.by_id.insert(arena.id(), (Arc::downgrade(arena), registration));
        }
        self.by_id[&arena.id()].1.as_ref()
    }

    /// Every registration.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut R> {
        self.by_id.values_mut().filter_map(|(_, registration)| registration.as_mut())
    }

    /// Drops the registrations of arenas that have been freed, which unpins their pages.
    pub fn sweep(&mut self) {
        self.by_id.retain(|_, (arena, _)| arena.strong_count() > 0);
    }
}
