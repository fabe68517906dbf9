//! Small blocks, which share arenas, and the return of the pages that they leave empty.

use std::{collections::BTreeMap, io, ops::Range, sync::Arc};

use super::{extent::Contents, free_list::FreeList, run::Arena, shared_file::PAGE};

/// The longest slab, whose pages each have a bit of a word.
pub(super) const LONGEST: usize = u64::BITS as usize * PAGE;
/// How many empty pages are kept for the next blocks, before all of them are given back.
const IDLE_PAGES: usize = 1024;

/// Some of a slab's pages, with the first as the lowest bit.
type PageSet = u64;

/// An arena of small blocks. A page is in use, idle or absent.
struct Slab {
    arena: Arc<Arena>,
    /// The pages that have become empty since the last trim.
    idle: PageSet,
    /// The pages that have been given back.
    absent: PageSet,
    /// Whether it is in `Slabs::listed`.
    is_listed: bool,
}

/// The pages that a range of a slab's bytes touches.
fn pages_touched(bytes: Range<usize>) -> PageSet {
    page_set(bytes.start / PAGE..bytes.end.div_ceil(PAGE))
}

/// The pages that a range of a slab's bytes covers whole.
fn pages_covered(bytes: Range<usize>) -> PageSet {
    page_set(bytes.start.div_ceil(PAGE)..bytes.end / PAGE)
}

fn page_set(range: Range<usize>) -> PageSet {
    let from = |page: usize| PageSet::MAX.unbounded_shl(page as u32);
    from(range.start) & !from(range.end)
}

/// A heap's slabs. Free runs are named by their addresses.
pub(super) struct Slabs {
    by_address: BTreeMap<usize, Slab>,
    free: FreeList,
    /// The addresses of the slabs that may have idle pages.
    listed: Vec<usize>,
    idle_pages: usize,
    contents: Contents,
}

impl Slabs {
    pub(super) fn new(contents: Contents) -> Self {
        Self {
            by_address: BTreeMap::new(),
            free: FreeList::default(),
            listed: Vec::new(),
            idle_pages: 0,
            contents,
        }
    }

    /// Adds an arena that has all of its pages, and at most [`LONGEST`] bytes.
    pub(super) fn add(&mut self, arena: Arc<Arena>) {
        let base = arena.bytes().ptr.addr();
        self.free.insert(base..base + arena.bytes().len);
        self.by_address.insert(base, Slab { arena, idle: 0, absent: 0, is_listed: false });
    }

    /// The arena and the offset of `len` bytes that have their pages, if any slab has room.
    pub(super) fn take(
        &mut self,
        len: usize,
        align: usize,
    ) -> io::Result<Option<(Arc<Arena>, usize)>> {
        let Some(address) = self.free.take(len, align) else { return Ok(None) };
        let found = self.by_address.range_mut(..=address).next_back();
        let (&base, slab) = found.expect("a free run is in a slab");
        let start = address - base;
        let pages = pages_touched(start..start + len);
        if slab.absent & pages != 0
            && let Err(cause) = slab.arena.populate(start..start + len)
        {
            self.free.give_back(address..address + len, base..base + slab.arena.bytes().len);
            return Err(cause);
        }
        self.idle_pages -= (slab.idle & pages).count_ones() as usize;
        slab.idle &= !pages;
        slab.absent &= !pages;
        Ok(Some((slab.arena.clone(), start)))
    }

    /// Frees what `take` gave.
    pub(super) fn give_back(&mut self, arena: &Arena, block: Range<usize>) {
        let base = arena.bytes().ptr.addr();
        let len = arena.bytes().len;
        let run = self.free.give_back(base + block.start..base + block.end, base..base + len);
        let slab = self.by_address.get_mut(&base).expect("a slab outlasts its blocks");
        let mut emptied = pages_covered(run.start - base..run.end - base);
        // A slab with an MR keeps its pages through a trim. Those are not counted as idle again until
        // the whole slab is empty, and can be dropped.
        if run.len() < len {
            emptied &= pages_touched(block);
        }
        emptied &= !(slab.idle | slab.absent);
        slab.idle |= emptied;
        self.idle_pages += emptied.count_ones() as usize;
        if emptied != 0 && !std::mem::replace(&mut slab.is_listed, true) {
            self.listed.push(base);
        }
        if self.idle_pages > IDLE_PAGES {
            self.trim();
        }
    }

    /// Drops the empty slabs, and gives back the idle pages of the others.
    #[cold]
    pub(super) fn trim(&mut self) {
        self.idle_pages = 0;
        for base in self.listed.drain(..) {
            let slab = self.by_address.get_mut(&base).expect("only a trim drops a slab");
            // A peer may read a record long after its key has been revoked, so its slab must stay.
            if self.contents == Contents::Buffers
                && self.free.len_at(base) == slab.arena.bytes().len
            {
                self.free.remove(base);
                self.by_address.remove(&base);
                continue;
            }
            slab.is_listed = false;
            while slab.idle != 0 {
                let first = slab.idle.trailing_zeros() as usize;
                let end = first + (slab.idle >> first).trailing_ones() as usize;
                slab.idle &= !page_set(first..end);
                // SAFETY: an idle page is inside a free run.
                if unsafe { slab.arena.punch(first * PAGE..end * PAGE) } {
                    slab.absent |= page_set(first..end);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_set_has_just_the_pages_of_its_range() {
        for (start, end) in (0..=64).flat_map(|start| (0..=64).map(move |end| (start, end))) {
            let expected: PageSet = (start..end).map(|page| 1 << page).sum();
            assert_eq!(page_set(start..end), expected, "{start}..{end}");
        }
    }
}
