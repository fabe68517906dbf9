//! The posted queue: receives that await a message.

use hashbrown::HashMap;

use super::{
    MatchBits, Pattern, SHORT,
    chains::{Chains, Circles},
    queue::Queue,
    trie::Trie,
};

/// This many masks that ignore bits of the tag get a hash table at once. Every arrival looks in each table, so others
/// stay in the trie for as long as that is the faster.
const MASKED_TABLES: usize = 2;

/// Indexing an entry again costs about as much as this many visits to the trie's nodes.
const REINDEX_VISITS: usize = if cfg!(test) { 1 } else { 16 };

/// The most entries that are looked through to count overlaps.
const COUNTED: usize = 1024;

/// The entries, each known by a small number that the caller chooses.
///
/// New entries join `recent`. All of those move into the index when a search has to go deep, so
/// every indexed entry is older than every recent one.
#[derive(Default)]
pub struct Posted {
    recent: Queue<Entry>,
    indexed: usize,
    tables: Vec<Chains>,
    circles: Circles,
    /// Entries whose mask found no table, and those that were restored out of order.
    trie: Trie,
    effort: Effort,
    nodes: Vec<Node>,
    next_age: u64,
}

/// What the trie has cost since it was last compared with hash tables.
#[derive(Default)]
struct Effort {
    searches: usize,
    visits: usize,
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

    /// This entry, with its pattern and age, under another number.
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
    /// In the hash table for the entry's mask.
    Table,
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
        self.recent.push(entry);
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
        let is_oldest =
            self.indexed == 0 && self.recent.first().is_none_or(|oldest| entry.age < oldest.age);
        if !(is_oldest && self.recent.try_push_front(entry, SHORT)) {
            self.index_recent();
            self.index(entry, None);
        }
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
        if self.indexed == 0 {
            let oldest = *self.recent.first()?;
            if oldest.id_if_one_shot_match(key).is_some() {
                self.recent.advance(1);
                return Some(oldest);
            }
        }
        self.take_deeper(key)
    }

    /// The oldest entries in order, for a run of arrivals that may take one each.
    #[inline(always)]
    pub(crate) fn oldest(&self) -> &[Entry] {
        if self.indexed == 0 { &self.recent } else { &[] }
    }

    /// Uses the first `count` of the entries that `oldest` gave.
    #[inline(always)]
    pub(crate) fn pop_oldest(&mut self, count: usize) {
        self.recent.advance(count);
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
        indexed.map(|node| &node.entry).chain(self.recent.iter()).map(|entry| entry.pattern)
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
                Found::Recent(position) => self.recent.remove(position),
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
        let mut oldest = if self.trie.is_empty() { None } else { self.search_trie(key) };
        let node = |id: u32| &self.nodes[id as usize];
        for table in self.tables.iter().filter(|table| !table.is_empty()) {
            if let Some(id) = table.first(key, |id| node(id).entry.pattern.key)
                && oldest.is_none_or(|other| node(id).entry.age < node(other).entry.age)
            {
                oldest = Some(id);
            }
        }
        oldest
    }

    #[inline(never)]
    fn search_trie(&mut self, key: MatchBits) -> Option<u32> {
        let (found, visits) = self.trie.find(Pattern::exactly(key));
        self.effort.searches += 1;
        self.effort.visits += visits;
        if self.effort.visits > REINDEX_VISITS * self.nodes.len() {
            self.leave_trie_if_slower();
        }
        found
    }

    /// Gives every mask a table, if the trie's searches have made more visits than it has masks.
    #[cold]
    fn leave_trie_if_slower(&mut self) {
        let Effort { searches, visits } = std::mem::take(&mut self.effort);
        let in_trie = self.nodes.iter().filter(|node| node.place == Place::Trie);
        let masks = hashbrown::HashSet::<_>::from_iter(in_trie.map(|node| node.entry.pattern.mask));
        if visits <= searches * masks.len() {
            return;
        }
        let indexed = self.nodes.iter().filter(|node| node.place != Place::Unindexed);
        let mut entries = Vec::from_iter(indexed.map(|node| node.entry));
        entries.sort_unstable_by_key(|entry| entry.age);
        self.trie.clear();
        self.tables.clear();
        self.indexed = 0;
        let mut tables = HashMap::new();
        for entry in entries {
            let mask = entry.pattern.mask;
            let table = *tables.entry(mask).or_insert_with(|| self.add_table(mask));
            self.index(entry, Some(table));
        }
    }

    #[cold]
    fn index_recent(&mut self) {
        while let Some(&entry) = self.recent.first() {
            self.recent.advance(1);
            let table = self.table_for(entry.pattern.mask);
            self.index(entry, table);
        }
    }

    /// Puts an entry in a table, where it must be the newest, or else in the trie.
    #[inline]
    fn index(&mut self, entry: Entry, table: Option<usize>) {
        let id = entry.id;
        if self.nodes.len() <= id as usize {
            self.nodes.resize(id as usize + 1, Node::default());
        }
        self.nodes[id as usize] =
            Node { entry, place: table.map_or(Place::Trie, |_| Place::Table) };
        if let Some(table) = table {
            let key_of = |id: u32| self.nodes[id as usize].entry.pattern.key;
            self.tables[table].push(&mut self.circles, id, key_of);
        } else {
            self.trie.insert(id, entry.age, entry.pattern);
        }
        self.indexed += 1;
    }

    fn table_of(&self, mask: MatchBits) -> Option<usize> {
        self.tables.iter().position(|table| table.mask == mask)
    }

    /// The table for a new entry with this mask. The two masks that ignore no bit of the tag always get one.
    fn table_for(&mut self, mask: MatchBits) -> Option<usize> {
        if let Some(same) = self.table_of(mask) {
            return Some(same);
        }
        let masked = self.tables.iter().filter(|table| !table.mask.is_plain());
        if mask.is_plain() || masked.count() < MASKED_TABLES {
            return Some(self.add_table(mask));
        }
        let is_spare = |table: &Chains| !table.mask.is_plain() && table.is_empty();
        let spare = self.tables.iter().position(is_spare)?;
        self.tables[spare].mask = mask;
        Some(spare)
    }

    fn add_table(&mut self, mask: MatchBits) -> usize {
        self.tables.push(Chains::new(mask));
        self.tables.len() - 1
    }

    fn unindex(&mut self, id: u32) {
        let Node { entry: Entry { pattern, .. }, place } = self.nodes[id as usize];
        self.nodes[id as usize].place = Place::Unindexed;
        self.indexed -= 1;
        match place {
            Place::Table => {
                let table = self.table_of(pattern.mask).expect("the entry's mask has a table");
                self.tables[table].remove(&mut self.circles, id, pattern.key);
                // The usual few are kept for their memory.
                if self.tables[table].is_empty() && self.tables.len() > MASKED_TABLES + 2 {
                    self.tables.swap_remove(table);
                }
            }
            Place::Trie => self.trie.remove(id, pattern),
            Place::Unindexed => unreachable!("the entry is not posted"),
        }
    }

    #[cfg(test)]
    pub(super) fn uses_trie(&self) -> bool {
        !self.trie.is_empty()
    }
}
