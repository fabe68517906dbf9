//! The posted queue: receives that await a message.

use std::collections::VecDeque;

use super::{MatchBits, Pattern, SHORT, chains::Chains, trie::Trie};

/// The most hash tables for masks that ignore bits of the tag. Every arrival looks in each table.
const MASKED_TABLES: usize = 2;

/// The most entries that are looked through to count overlaps.
const COUNTED: usize = 1024;

/// The entries, each known by a small number that the caller chooses.
///
/// New entries join `recent`. All of those move into the index when a search has to go deep, so
/// every indexed entry is older than every recent one.
#[derive(Default)]
pub struct Posted {
    recent: VecDeque<Entry>,
    indexed: usize,
    tables: Vec<Chains>,
    /// Entries whose mask found no table, and those that were restored out of order.
    trie: Trie,
    nodes: Vec<Node>,
    next_age: u64,
}

/// A posted receive, as matching sees it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    pattern: Pattern,
    /// Its place in the order of posting. The lowest age is the oldest.
    age: u64,
    id: u32,
    persistent: bool,
}

impl Entry {
    pub(crate) fn pattern(&self) -> Pattern {
        self.pattern
    }

    /// The number that the caller gave it.
    #[inline(always)]
    pub fn id(&self) -> u32 {
        self.id
    }

    pub(crate) fn age(&self) -> u64 {
        self.age
    }

    /// The same pattern and age, under another number.
    pub(crate) fn renumbered(self, id: u32) -> Self {
        Self { id, ..self }
    }

    /// Whether it stays posted when it matches.
    #[inline(always)]
    pub fn is_persistent(&self) -> bool {
        self.persistent
    }

    /// Whether a message with this key matches.
    #[inline(always)]
    pub fn matches(&self, key: MatchBits) -> bool {
        self.pattern.matches(key)
    }

    /// Its number, if it matches `key` and is used up by that.
    #[inline(always)]
    pub(crate) fn id_if_one_shot_match(&self, key: MatchBits) -> Option<u32> {
        (self.pattern.matches(key) && !self.persistent).then_some(self.id)
    }
}

#[derive(Clone, Copy, Default)]
struct Node {
    entry: Entry,
    place: Place,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Unindexed,
    Table(u8),
    Trie,
}

enum Found {
    Recent(usize),
    Indexed(u32),
}

impl Posted {
    /// Adds the newest entry. A persistent one stays when it matches, until it is removed.
    #[inline(always)]
    pub fn push(&mut self, id: u32, pattern: Pattern, persistent: bool) {
        let entry = Entry { persistent, ..self.new_entry(id, pattern) };
        // Where the push is not inlined, it would stall on copying an entry that had just been written field by field.
        *self.recent.push_back_mut(Entry::default()) = entry;
    }

    /// Gives the next age to an entry that matched before it was pushed, for `restore`.
    #[inline(always)]
    pub fn new_entry(&mut self, id: u32, pattern: Pattern) -> Entry {
        self.next_age += 1;
        Entry { pattern, age: self.next_age, id, persistent: false }
    }

    /// Puts a used entry back, in the place that its age gives it.
    #[cold]
    pub fn restore(&mut self, entry: Entry) {
        if self.indexed == 0 && self.recent.front().is_none_or(|oldest| entry.age < oldest.age) {
            return self.recent.push_front(entry);
        }
        self.index_recent();
        self.index(entry, Place::Trie);
    }

    /// Whether any entry matches `key`.
    #[inline(always)]
    pub fn has_match(&mut self, key: MatchBits) -> bool {
        (self.indexed != 0 || !self.recent.is_empty()) && self.find(key).is_some()
    }

    /// Uses the oldest entry that matches `key`.
    #[inline(always)]
    pub fn take(&mut self, key: MatchBits) -> Option<u32> {
        self.take_entry(key).map(|entry| entry.id)
    }

    /// As `take`, but gives the whole entry, which `restore` accepts unless it is persistent.
    #[inline(always)]
    pub fn take_entry(&mut self, key: MatchBits) -> Option<Entry> {
        if self.indexed == 0 && self.recent.front()?.id_if_one_shot_match(key).is_some() {
            return self.recent.pop_front();
        }
        self.take_deeper(key)
    }

    /// Some of the oldest entries in order, for a run of arrivals that may take one each.
    #[inline(always)]
    pub(crate) fn oldest(&self) -> &[Entry] {
        if self.indexed == 0 { self.recent.as_slices().0 } else { &[] }
    }

    /// Uses the first `count` of the entries that `oldest` gave.
    #[inline(always)]
    pub(crate) fn pop_oldest(&mut self, count: usize) {
        self.recent.drain(..count);
    }

    /// The oldest entry that matches `key`, which stays.
    pub(crate) fn first_match(&mut self, key: MatchBits) -> Option<Entry> {
        Some(match self.find(key)? {
            Found::Recent(position) => self.recent[position],
            Found::Indexed(id) => self.nodes[id as usize].entry,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.indexed + self.recent.len()
    }

    fn index_in_use(&self) -> &[Node] {
        if self.indexed == 0 { &[] } else { &self.nodes }
    }

    /// Every entry's pattern, in no order, by a slow search.
    pub(crate) fn patterns(&self) -> impl Iterator<Item = Pattern> {
        let indexed = self.index_in_use().iter().filter(|node| node.place != Place::Unindexed);
        indexed.map(|node| &node.entry).chain(&self.recent).map(|entry| entry.pattern)
    }

    /// How many entries share a key with `pattern`, unless that would take long to tell.
    pub(crate) fn count_overlaps(&mut self, pattern: &Pattern) -> Option<usize> {
        if pattern.exact_bits().is_some_and(|key| !self.has_match(key)) {
            return Some(0);
        }
        (self.index_in_use().len() + self.recent.len() <= COUNTED)
            .then(|| self.patterns().filter(|other| other.overlaps(pattern)).count())
    }

    fn take_deeper(&mut self, key: MatchBits) -> Option<Entry> {
        let found = self.find(key)?;
        let entry = match found {
            Found::Recent(position) => self.recent[position],
            Found::Indexed(id) => self.nodes[id as usize].entry,
        };
        if !entry.persistent {
            match found {
                Found::Recent(position) => drop(self.recent.remove(position)),
                Found::Indexed(id) => self.unindex(id),
            }
        }
        Some(entry)
    }

    /// The pattern of an entry, by a slow search.
    pub(crate) fn pattern_of(&self, id: u32) -> Option<Pattern> {
        let indexed = self.nodes.get(id as usize).filter(|node| node.place != Place::Unindexed);
        let entry = indexed
            .map(|node| &node.entry)
            .or_else(|| self.recent.iter().find(|entry| entry.id == id));
        entry.map(|entry| entry.pattern)
    }

    /// Removes an entry, which must be present.
    pub fn remove(&mut self, id: u32) {
        if self.nodes.get(id as usize).is_none_or(|node| node.place == Place::Unindexed) {
            if let Some(position) = self.recent.iter().take(SHORT).position(|entry| entry.id == id)
            {
                self.recent.remove(position);
                return;
            }
            self.index_recent();
        }
        self.unindex(id);
    }

    fn find(&mut self, key: MatchBits) -> Option<Found> {
        if self.indexed != 0
            && let Some(id) = self.find_indexed(key)
        {
            return Some(Found::Indexed(id));
        }
        let near = self.recent.iter().take(SHORT).position(|entry| entry.pattern.matches(key));
        if near.is_some() || self.recent.len() <= SHORT {
            return near.map(Found::Recent);
        }
        self.index_recent();
        self.find_indexed(key).map(Found::Indexed)
    }

    #[inline]
    fn find_indexed(&mut self, key: MatchBits) -> Option<u32> {
        let node = |id: u32| &self.nodes[id as usize];
        let mut oldest = None;
        if !self.trie.is_empty() {
            (oldest, _) = self.trie.find(Pattern::exactly(key));
        }
        for table in self.tables.iter().filter(|table| !table.is_empty()) {
            if let Some(id) = table.first(key, |id| node(id).entry.pattern.key)
                && oldest.is_none_or(|other| node(id).entry.age < node(other).entry.age)
            {
                oldest = Some(id);
            }
        }
        oldest
    }

    #[cold]
    fn index_recent(&mut self) {
        while let Some(entry) = self.recent.pop_front() {
            let place = self.place_for(&entry.pattern);
            self.index(entry, place);
        }
    }

    #[inline]
    fn index(&mut self, entry: Entry, place: Place) {
        let id = entry.id;
        if self.nodes.len() <= id as usize {
            self.nodes.resize(id as usize + 1, Node::default());
        }
        self.nodes[id as usize] = Node { entry, place };
        if let Place::Table(table) = place {
            self.tables[table as usize].push(id, |id| self.nodes[id as usize].entry.pattern.key);
        } else {
            self.trie.insert(id, entry.age, entry.pattern);
        }
        self.indexed += 1;
    }

    /// Where to index a pattern. The two masks that ignore no bit of the tag always get a table.
    fn place_for(&mut self, pattern: &Pattern) -> Place {
        if let Some(same) = self.tables.iter().position(|table| table.mask == pattern.mask) {
            return Place::Table(same as u8);
        }
        let masked = self.tables.iter().filter(|table| !table.mask.is_plain());
        if !pattern.mask.is_plain() && masked.count() >= MASKED_TABLES {
            let is_spare = |table: &Chains| !table.mask.is_plain() && table.is_empty();
            let Some(spare) = self.tables.iter().position(is_spare) else { return Place::Trie };
            self.tables[spare].mask = pattern.mask;
            return Place::Table(spare as u8);
        }
        self.tables.push(Chains::new(pattern.mask));
        Place::Table(self.tables.len() as u8 - 1)
    }

    fn unindex(&mut self, id: u32) {
        let node = &mut self.nodes[id as usize];
        match std::mem::take(&mut node.place) {
            Place::Table(table) => self.tables[table as usize].remove(id, node.entry.pattern.key),
            Place::Trie => self.trie.remove(id, node.entry.pattern),
            Place::Unindexed => unreachable!("the entry is not posted"),
        }
        self.indexed -= 1;
    }
}
