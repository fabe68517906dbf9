//! The completion queue, which is linked through the records of requests and so cannot overflow.

use super::{Request, RequestIndex, record::NO_LINK};

pub(super) struct CompletionQueue {
    pub(super) oldest: u32,
    newest: u32,
    /// The requests that have reached it or will.
    pub(super) expected: usize,
}

impl CompletionQueue {
    pub(super) const EMPTY: Self = Self { oldest: NO_LINK, newest: NO_LINK, expected: 0 };

    #[inline]
    pub(super) fn push(&mut self, records: &mut [Request], RequestIndex(index): RequestIndex) {
        let previous = std::mem::replace(&mut self.newest, index);
        records[index as usize].previous = previous;
        records[index as usize].next = NO_LINK;
        match previous {
            NO_LINK => self.oldest = index,
            previous => records[previous as usize].next = index,
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, records: &mut [Request], RequestIndex(index): RequestIndex) {
        let Request { previous, next, .. } = records[index as usize];
        match previous {
            NO_LINK => self.oldest = next,
            previous => records[previous as usize].next = next,
        }
        match next {
            NO_LINK => self.newest = previous,
            next => records[next as usize].previous = previous,
        }
        self.expected -= 1;
    }
}
