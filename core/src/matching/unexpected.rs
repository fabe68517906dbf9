//! The unexpected queue: messages that await a receive.

use std::collections::BTreeMap;

use super::{
    MatchBits, NONE, Pattern, SHORT,
    chains::{Chains, Circles},
    trie::Trie,
};

/// The most masks that have a hash table at once. Each takes about 16 bytes for each message.
const TABLES: usize = if cfg!(test) { 12 } else { 64 };

/// A table is given up once this many searches, and as many as there are messages, have passed it by.
const IDLE_SEARCHES: u64 = if cfg!(test) { 32 } else { 1 << 12 };

/// While fewer tables than this are in use, any mask gets one.
const FREE_TABLES: usize = 2;

/// A search of a trie that visits more nodes than this went down many paths, and is wasteful.
const WASTEFUL_VISITS: usize = if cfg!(test) { 4 } else { 64 };

/// Indexing a message again costs about as much as this many visits.
const REINDEX_VISITS: usize = if cfg!(test) { 1 } else { 16 };

/// In a node's `before`: the message is in `returned`, and not in the list.
const RETURNED: u32 = NONE - 1;

/// The messages in order of age, each known by a small number until it is removed.
///
/// They form a list. A search that has to go deep uses its mask's hash table, or else the trie. An
/// index catches up with new arrivals only when it is used, so an arrival itself indexes nothing.
pub struct Unexpected<T> {
    nodes: Vec<Node<T>>,
    /// Unused nodes, linked through `after`.
    free: u32,
    oldest: u32,
    newest: u32,
    /// One more than the highest age so far.
    next_age: u64,
    /// How many messages there are.
    pub(crate) len: usize,
    /// The most that there have been at once.
    pub(crate) high_water: usize,
    /// The first `active` tables are in use; the rest are empty, and kept for their memory.
    tables: Vec<Table>,
    active: usize,
    searches: u64,
    /// The count of searches at the last look for idle tables, and at the next.
    last_review: u64,
    next_review: u64,
    trie: Trie,
    /// The messages of the list that are older than this are in the trie.
    trie_horizon: u64,
    returned: Returned,
    waste: Waste,
}

struct Node<T> {
    key: MatchBits,
    age: u64,
    before: u32,
    after: u32,
    message: Option<T>,
}

#[derive(Default)]
struct Table {
    chains: Chains,
    circles: Circles,
    /// The messages of the list that are older than this are in the table.
    horizon: u64,
    last_search: u64,
}

/// Messages that were inserted out of order. They stay out of the list, since the list and the
/// tables can only grow at their ends.
#[derive(Default)]
struct Returned {
    by_age: BTreeMap<u64, u32>,
    trie: Trie,
}

/// The wasteful searches since the indexes were last reorganised.
#[derive(Default)]
struct Waste {
    visits: usize,
    /// The bits that any of them ignored.
    ignored: u128,
}

impl Waste {
    /// Searches `trie`, and keeps count if that was wasteful.
    fn find(&mut self, trie: &mut Trie, pattern: Pattern) -> Option<u32> {
        let (found, visits) = trie.find(pattern);
        if visits > WASTEFUL_VISITS {
            self.visits += visits;
            self.ignored |= pattern.ignored();
        }
        found
    }
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self {
            nodes: Vec::new(),
            free: NONE,
            oldest: NONE,
            newest: NONE,
            next_age: 0,
            len: 0,
            high_water: 0,
            tables: Vec::new(),
            active: 0,
            searches: 0,
            last_review: 0,
            next_review: IDLE_SEARCHES,
            trie: Trie::default(),
            trie_horizon: 0,
            returned: Returned::default(),
            waste: Waste::default(),
        }
    }
}

impl<T> Unexpected<T> {
    /// Adds a message in the place that `age` gives it. No two messages have the same age.
    pub fn insert(&mut self, age: u64, key: MatchBits, message: T) -> u32 {
        let node = Node { key, age, before: self.newest, after: NONE, message: Some(message) };
        let id = if self.free == NONE {
            self.nodes.push(node);
            self.nodes.len() as u32 - 1
        } else {
            let id = self.free;
            self.free = std::mem::replace(&mut self.nodes[id as usize], node).after;
            id
        };
        if age >= self.next_age {
            self.next_age = age + 1;
            self.append(id);
        } else {
            self.add_returned(id);
        }
        self.len += 1;
        self.high_water = self.high_water.max(self.len);
        id
    }

    /// Ends the list with a node that already points back at the newest.
    #[inline(always)]
    fn append(&mut self, id: u32) {
        match std::mem::replace(&mut self.newest, id) {
            NONE => self.oldest = id,
            before => self.nodes[before as usize].after = id,
        }
    }

    #[cold]
    fn add_returned(&mut self, id: u32) {
        let node = &mut self.nodes[id as usize];
        node.before = RETURNED;
        self.returned.by_age.insert(node.age, id);
        self.returned.trie.insert(id, node.age, Pattern::exactly(node.key));
    }

    /// The oldest message that matches.
    #[inline(always)]
    pub fn find(&mut self, pattern: &Pattern) -> Option<u32> {
        if self.len == 0 { None } else { self.search(*pattern) }
    }

    fn search(&mut self, pattern: Pattern) -> Option<u32> {
        if self.returned.trie.is_empty() {
            self.search_list(pattern)
        } else {
            self.search_with_returned(pattern)
        }
    }

    #[cold]
    fn search_with_returned(&mut self, pattern: Pattern) -> Option<u32> {
        let returned = self.waste.find(&mut self.returned.trie, pattern);
        let listed = self.search_list(pattern);
        self.reorganise_if_due(pattern.mask);
        returned.into_iter().chain(listed).min_by_key(|&id| self.age(id))
    }

    #[inline(always)]
    fn search_list(&mut self, pattern: Pattern) -> Option<u32> {
        if self.searches >= self.next_review {
            self.drop_idle_tables();
        }
        let table = self.table_of(pattern.mask);
        let mut id = self.oldest;
        for _ in 0..if table.is_some() { 1 } else { SHORT } {
            let node = self.nodes.get(id as usize)?;
            if pattern.matches(node.key) {
                return Some(id);
            }
            id = node.after;
        }
        if id == NONE {
            return None;
        }
        // No index catches up with the newest message, since it is the likeliest to be taken soon.
        let newest = self.newest;
        let indexed = match table {
            Some(table) => self.search_table(table, pattern),
            None => self.search_without_table(pattern),
        };
        indexed.or_else(|| pattern.matches(self.nodes[newest as usize].key).then_some(newest))
    }

    #[inline(always)]
    fn table_of(&self, mask: MatchBits) -> Option<usize> {
        self.tables[..self.active].iter().position(|table| table.chains.mask == mask)
    }

    #[inline(always)]
    fn search_table(&mut self, table: usize, pattern: Pattern) -> Option<u32> {
        let Table { chains, circles, horizon, last_search } = &mut self.tables[table];
        let key_of = |id: u32| self.nodes[id as usize].key;
        self.searches += 1;
        *last_search = self.searches;
        catch_up(&self.nodes, self.newest, horizon, |id, _| chains.push(circles, id, key_of));
        chains.first(pattern.key, key_of)
    }

    #[inline(never)]
    fn search_without_table(&mut self, pattern: Pattern) -> Option<u32> {
        if pattern.mask.is_plain() || self.active < FREE_TABLES {
            let table = self.activate(pattern.mask);
            return self.search_table(table, pattern);
        }
        catch_up(&self.nodes, self.newest, &mut self.trie_horizon, |id, node| {
            self.trie.insert(id, node.age, Pattern::exactly(node.key));
        });
        let found = self.waste.find(&mut self.trie, pattern);
        self.reorganise_if_due(pattern.mask);
        found
    }

    /// Frees the tables that no search has used since the last call, since each removal costs a lookup in every one.
    #[cold]
    fn drop_idle_tables(&mut self) {
        self.tables.truncate(self.active);
        self.tables.retain(|table| table.last_search > self.last_review);
        self.active = self.tables.len();
        self.last_review = self.searches;
        self.next_review = self.searches + IDLE_SEARCHES.max(self.len as u64);
    }

    /// Gives `mask` an empty table, if need be in place of the one that was used longest ago.
    fn activate(&mut self, mask: MatchBits) -> usize {
        if self.active == TABLES {
            self.tables.sort_unstable_by_key(|table| std::cmp::Reverse(table.last_search));
            self.active -= 1;
            self.tables.truncate(self.active);
        }
        if self.active == self.tables.len() {
            self.tables.push(Table::default());
        }
        let table = &mut self.tables[self.active];
        table.chains.mask = mask;
        table.horizon = 0;
        table.last_search = self.searches;
        self.active += 1;
        self.active - 1
    }

    /// Once searches have wasted as much as new indexes cost, fits the indexes to those searches:
    /// the latest mask gets a table, and the trie starts again, avoiding the bits that they ignored.
    fn reorganise_if_due(&mut self, mask: MatchBits) {
        if self.waste.visits <= REINDEX_VISITS * self.len {
            return;
        }
        if !self.returned.trie.is_empty() {
            self.merge_returned();
        }
        self.trie.clear();
        self.trie.avoided = std::mem::take(&mut self.waste).ignored;
        self.trie_horizon = 0;
        if self.table_of(mask).is_none() {
            self.activate(mask);
        }
    }

    /// Moves the returned messages into the list, and empties the tables, which lack them.
    fn merge_returned(&mut self) {
        let ids: Vec<u32> = self.ids().collect();
        self.newest = NONE;
        for id in ids {
            let node = &mut self.nodes[id as usize];
            node.before = self.newest;
            node.after = NONE;
            self.append(id);
        }
        self.returned = Returned::default();
        for table in &mut self.tables[..self.active] {
            table.chains = Chains::new(table.chains.mask);
            table.horizon = 0;
        }
    }

    /// The message numbered `id`, which must be present.
    pub fn get(&self, id: u32) -> &T {
        self.nodes[id as usize].message.as_ref().expect("the message is in the queue")
    }

    /// The age of the message numbered `id`, which must be present.
    pub fn age(&self, id: u32) -> u64 {
        self.nodes[id as usize].age
    }

    pub(crate) fn get_mut(&mut self, id: u32) -> &mut T {
        self.nodes[id as usize].message.as_mut().expect("the message is in the queue")
    }

    /// Removes the message numbered `id`, which must be present.
    pub fn remove(&mut self, id: u32) -> T {
        let node = &mut self.nodes[id as usize];
        let message = node.message.take().expect("the message is in the queue");
        let Node { key, age, before, after, .. } = *node;
        node.after = std::mem::replace(&mut self.free, id);
        self.len -= 1;
        if before == RETURNED {
            self.remove_returned(id);
            return message;
        }
        for table in self.tables[..self.active].iter_mut().filter(|table| age < table.horizon) {
            table.chains.remove(&mut table.circles, id, key);
        }
        if age < self.trie_horizon {
            self.trie.remove(id, Pattern::exactly(key));
        }
        match before {
            NONE => self.oldest = after,
            _ => self.nodes[before as usize].after = after,
        }
        match after {
            NONE => self.newest = before,
            _ => self.nodes[after as usize].before = before,
        }
        if self.oldest == NONE {
            self.active = 0;
        }
        message
    }

    #[cold]
    fn remove_returned(&mut self, id: u32) {
        let node = &self.nodes[id as usize];
        self.returned.by_age.remove(&node.age);
        self.returned.trie.remove(id, Pattern::exactly(node.key));
    }

    /// The messages, oldest first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.ids().map(|id| self.get(id))
    }

    #[cfg(test)]
    pub(super) fn table_count(&self) -> usize {
        self.active
    }

    /// The oldest message.
    pub fn oldest(&self) -> Option<u32> {
        self.ids().next()
    }

    /// The list and the returned messages, merged by age.
    fn ids(&self) -> impl Iterator<Item = u32> {
        let mut listed = self.oldest;
        let mut returned = self.returned.by_age.iter().peekable();
        std::iter::from_fn(move || {
            let node = self.nodes.get(listed as usize);
            match returned.next_if(|&(&age, _)| node.is_none_or(|node| age < node.age)) {
                Some((_, &id)) => Some(id),
                None => Some(std::mem::replace(&mut listed, node?.after)),
            }
        })
    }
}

/// Calls `add` on the messages from `horizon` up to `newest`, which is left out, and moves `horizon`.
#[inline(always)]
fn catch_up<T>(
    nodes: &[Node<T>],
    newest: u32,
    horizon: &mut u64,
    mut add: impl FnMut(u32, &Node<T>),
) {
    let mut id = newest;
    while nodes.get(nodes[id as usize].before as usize).is_some_and(|node| node.age >= *horizon) {
        id = nodes[id as usize].before;
    }
    while id != newest {
        let node = &nodes[id as usize];
        add(id, node);
        *horizon = node.age + 1;
        id = node.after;
    }
}
