//! One mask's hash table: for each masked key, the items that have it, oldest first.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable, hash_table::Entry};

use super::{MatchBits, Pattern};

/// Items are small numbers, whose keys the caller keeps; an item here costs about 20 bytes.
#[derive(Default)]
pub(super) struct Chains {
    pub(super) mask: MatchBits,
    /// Covers every item since the table was last empty. A key outside it needs no hashing.
    cover: Pattern,
    oldest: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

/// The order within chains. Each is a circle, so its newest item is the one before its oldest. Tables that have no
/// item in common can share one.
#[derive(Default)]
pub(super) struct Circles(Vec<Links>);

#[derive(Clone, Copy, Default)]
struct Links {
    before: u32,
    after: u32,
}

impl Chains {
    pub(super) fn new(mask: MatchBits) -> Self {
        Self { mask, ..Self::default() }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.oldest.is_empty()
    }

    /// The oldest item whose key equals `key` under the mask.
    #[inline]
    pub(super) fn first(&self, key: MatchBits, key_of: impl Fn(u32) -> MatchBits) -> Option<u32> {
        if !self.cover.matches(key) {
            return None;
        }
        let key = key.masked(self.mask);
        let same = |&item: &u32| key_of(item).masked(self.mask) == key;
        self.oldest.find(self.hasher.hash_one(key), same).copied()
    }

    /// Adds an item that is newer than all the others.
    pub(super) fn push(
        &mut self,
        Circles(links): &mut Circles,
        item: u32,
        key_of: impl Fn(u32) -> MatchBits,
    ) {
        if links.len() <= item as usize {
            links.resize(item as usize + 1, Links::default());
        }
        let masked = |&item: &u32| key_of(item).masked(self.mask);
        let hash = |item: &u32| self.hasher.hash_one(masked(item));
        let key = masked(&item);
        let pattern = Pattern { key, mask: self.mask };
        self.cover = if self.oldest.is_empty() { pattern } else { self.cover.cover(&pattern) };
        match self.oldest.entry(hash(&item), |other| masked(other) == key, hash) {
            Entry::Vacant(place) => {
                place.insert(item);
                links[item as usize] = Links { before: item, after: item };
            }
            Entry::Occupied(oldest) => {
                let after = *oldest.get();
                let before = std::mem::replace(&mut links[after as usize].before, item);
                links[before as usize].after = item;
                links[item as usize] = Links { before, after };
            }
        }
    }

    pub(super) fn remove(&mut self, Circles(links): &mut Circles, item: u32, key: MatchBits) {
        let Links { before, after } = links[item as usize];
        links[before as usize].after = after;
        links[after as usize].before = before;
        let hash = self.hasher.hash_one(key.masked(self.mask));
        if let Ok(mut oldest) = self.oldest.find_entry(hash, |&other| other == item) {
            if after == item {
                oldest.remove();
            } else {
                *oldest.get_mut() = after;
            }
        }
    }
}
