//! The application thread's cache of its mappings of one peer's extents.

use std::{collections::VecDeque, sync::Arc};

use hashbrown::HashMap;
use matchwire_transport::Mapping;

use crate::shared_memory::Mapped;

/// The most extents of one peer that are mapped or asked for. The bytes of others are sent in frames.
const MOST: usize = 4096;
/// How many refusals are remembered, so that the next access does not ask again.
const REFUSALS: usize = 64;

#[derive(Default)]
pub(crate) struct ForeignExtents {
    /// `None` while the answer is awaited.
    by_key: HashMap<u64, Option<Arc<Mapping>>>,
    refused: VecDeque<u64>,
}

impl ForeignExtents {
    /// Finds an extent, and calls `ask` if it has to be asked for.
    #[inline]
    pub(crate) fn map(&mut self, key: u64, ask: impl FnOnce()) -> Mapped<'_> {
        if !self.by_key.contains_key(&key) {
            if self.refused.contains(&key) || self.by_key.len() >= MOST {
                return Mapped::No;
            }
            self.by_key.insert(key, None);
            ask();
        }
        self.by_key[&key].as_ref().map_or(Mapped::Pending, Mapped::Ready)
    }

    pub(crate) fn answer(&mut self, key: u64, mapping: Option<Mapping>) {
        if let Some(mapping) = mapping {
            if self.by_key.len() >= MOST && !self.by_key.contains_key(&key) {
                return;
            }
            self.by_key.insert(key, Some(Arc::new(mapping)));
            // Whatever shortage caused the refusals has passed.
            self.refused.clear();
        } else {
            self.by_key.remove(&key);
            self.refused.truncate(REFUSALS - 1);
            self.refused.push_front(key);
        }
    }

    /// Unmaps an extent that its owner has dropped.
    pub(crate) fn retire(&mut self, key: u64) {
        self.by_key.remove(&key);
    }
}
