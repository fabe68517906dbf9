//! Numbers that an endpoint publishes, and that its peers can read while its program computes.

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicU64, Ordering},
};

use hashbrown::HashMap;

/// The numbers, by their keys. Its clones share them.
#[derive(Clone, Default)]
pub struct Board(Arc<Mutex<HashMap<u64, Arc<AtomicU64>>>>);

impl Board {
    fn lock(&self) -> MutexGuard<'_, HashMap<u64, Arc<AtomicU64>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Puts a zero under a key, and returns it for the caller to keep up.
    pub fn publish(&self, key: u64) -> Arc<AtomicU64> {
        self.lock().entry(key).insert(Arc::default()).get().clone()
    }

    /// Forgets a key.
    pub fn remove(&self, key: u64) {
        self.lock().remove(&key);
    }

    /// The number under a key, or else zero.
    pub fn read(&self, key: u64) -> u64 {
        self.lock().get(&key).map_or(0, |number| number.load(Ordering::Relaxed))
    }
}
