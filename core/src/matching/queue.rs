//! A queue whose items are always one slice, so that a run of arrivals can go through them in a plain loop.

use std::ops::Deref;

/// Items leave at or near the front. Their places are used again once they are half of all.
#[derive(Default)]
pub(super) struct Queue<T> {
    places: Vec<T>,
    /// The place of the oldest item.
    front: usize,
}

impl<T> Deref for Queue<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.places[self.front..]
    }
}

impl<T: Copy> Queue<T> {
    /// It is cheaper than the slice's, since an empty queue has no places.
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, item: T) {
        self.places.push(item);
    }

    /// Makes an item the oldest, unless more than `most_moved` others would have to make room for it.
    pub(super) fn try_push_front(&mut self, item: T, most_moved: usize) -> bool {
        if self.front > 0 {
            self.front -= 1;
            self.places[self.front] = item;
        } else if self.places.len() <= most_moved {
            self.places.insert(0, item);
        } else {
            return false;
        }
        true
    }

    /// Drops the `count` oldest items.
    #[inline(always)]
    pub(super) fn advance(&mut self, count: usize) {
        self.front += count;
        if self.front == self.places.len() {
            self.places.clear();
            self.front = 0;
        } else if self.front > self.places.len() / 2 + super::SHORT {
            self.close_gap();
        }
    }

    #[cold]
    fn close_gap(&mut self) {
        self.places.drain(..self.front);
        self.front = 0;
    }

    /// It takes a step for each older item.
    pub(super) fn remove(&mut self, position: usize) {
        self.places.copy_within(self.front..self.front + position, self.front + 1);
        self.advance(1);
    }
}
