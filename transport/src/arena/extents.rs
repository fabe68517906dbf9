//! Finds room for new arenas, and makes more extents as they are needed.

use std::{
    io,
    sync::{Arc, Weak},
};

use super::{
    extent::{Contents, Extent, granule},
    run::Arena,
    shared_file::{HUGE_PAGE, Pages, check_machine_has},
};
use crate::system;

/// Extents grow with those in use, between these sizes, so that there are few.
const SMALLEST: usize = 1 << 20;
const LARGEST_SHARED: usize = 1 << 30;

/// A heap's extents of one kind. Each lives as long as an arena of it does.
pub(super) struct Extents {
    all: Vec<Weak<Extent>>,
    pages: Pages,
    contents: Contents,
}

impl Extents {
    pub(super) const fn new(pages: Pages, contents: Contents) -> Self {
        Self { all: Vec::new(), pages, contents }
    }

    /// A zeroed arena of `len` bytes, a multiple of the page, with all of its pages.
    pub(super) fn arena(&mut self, len: usize) -> io::Result<Arc<Arena>> {
        let arena = self.sparse_arena(len)?;
        arena.populate(0..len)?;
        Ok(Arc::new(arena))
    }

    /// A zeroed arena of `len` bytes, a multiple of the page, with no page until it is touched.
    pub(super) fn sparse_arena(&mut self, len: usize) -> io::Result<Arena> {
        check_machine_has(len)?;
        match self.all.iter().rev().find_map(|extent| Arena::carve(extent.upgrade()?, len)) {
            Some(arena) => Ok(arena),
            None => Ok(Arena::carve(self.grow(len)?, len).expect("the new extent has room")),
        }
    }

    fn grow(&mut self, len: usize) -> io::Result<Arc<Extent>> {
        let granule = granule(self.pages);
        let least = granule + len.next_multiple_of(granule);
        // The pool of reserved pages is charged for all of a mapping, so these are never shared.
        if self.pages == Pages::Reserved {
            return Extent::create(least.next_multiple_of(HUGE_PAGE), self.pages, self.contents);
        }
        self.all.retain(|extent| extent.strong_count() > 0);
        let total: usize = self.all.iter().filter_map(|extent| Some(extent.upgrade()?.len())).sum();
        let ample = granule + (total / 2).clamp(SMALLEST, LARGEST_SHARED);
        let ample = (ample as u64).min(system::largest_file()) as usize / granule * granule;
        let create = |len| Extent::create(len, self.pages, self.contents);
        // The allocator keeps its extents for good, so a buffer that keeps growing must not need one for each size.
        let ample = if self.contents == Contents::Allocations {
            ample.max(
                least.next_power_of_two().min(system::largest_file() as usize / granule * granule),
            )
        } else {
            ample
        };
        // A limit on address space may refuse the ample size, and still allow the least.
        let extent = (ample > least).then(|| create(ample).ok()).flatten();
        let extent = extent.map_or_else(|| create(least), Ok)?;
        self.all.push(Arc::downgrade(&extent));
        Ok(extent)
    }
}
