//! What keeps each segment from being reclaimed, and the requests that wait for that to end.

#![forbid(unsafe_code)]

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use crate::{
    OpId,
    buffer::Store,
    request::{RequestIndex, RequestTable},
};

/// The requests that wait for the revocation of one key, or of all of a segment's.
#[derive(Default)]
pub(super) struct Waiters(Vec<OpId>);

impl Waiters {
    pub(super) fn push(&mut self, requests: &RequestTable, index: RequestIndex) {
        // Cancelled requests are dropped whenever the list would grow.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|&id| requests.find_open(id).is_some());
            self.0.reserve(self.0.len());
        }
        self.0.push(requests[index].id());
    }

    pub(super) fn finish(&mut self, requests: &mut RequestTable) {
        for id in self.0.drain(..) {
            if let Some(index) = requests.find_open(id) {
                requests.finish(index);
            }
        }
    }
}

#[derive(Default)]
struct Entry {
    valid_keys: HashSet<u64>,
    /// One for each revoked key that may still be in use, and one for each quarantine.
    pins: usize,
    /// The requests that wait for the last pin to go.
    waiters: Waiters,
}

/// By the segment's id, for as long as it has a valid key or a pin.
#[derive(Default)]
pub(super) struct Segments(HashMap<usize, Entry>);

impl Segments {
    fn entry(&mut self, store: &Store) -> &mut Entry {
        self.0.entry(store.id()).or_default()
    }

    pub(super) fn add_key(&mut self, store: &Store, key_id: u64) {
        self.entry(store).valid_keys.insert(key_id);
    }

    pub(super) fn valid_keys(&self, segment: usize) -> Vec<u64> {
        self.0.get(&segment).iter().flat_map(|entry| &entry.valid_keys).copied().collect()
    }

    /// Turns a valid key into a pin.
    pub(super) fn revoke_key(&mut self, store: &Store, key_id: u64) {
        self.entry(store).valid_keys.remove(&key_id);
        self.pin(store);
    }

    pub(super) fn pin(&mut self, store: &Store) {
        self.entry(store).pins += 1;
    }

    /// Takes the pin's reference to the segment too, since reclaiming needs to find no other.
    pub(super) fn unpin(&mut self, requests: &mut RequestTable, store: Arc<Store>) {
        let Some(entry) = self.0.get_mut(&store.id()) else { return };
        entry.pins -= 1;
        if entry.pins == 0 {
            entry.waiters.finish(requests);
            if entry.valid_keys.is_empty() {
                self.0.remove(&store.id());
            }
        }
    }

    /// The requests that wait for a segment, unless there is nothing to wait for.
    pub(super) fn waiters(&mut self, segment: usize) -> Option<&mut Waiters> {
        self.0.get_mut(&segment).map(|entry| &mut entry.waiters)
    }
}
