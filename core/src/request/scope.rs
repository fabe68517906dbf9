//! The list of the requests that the open scope has yet to collect.

use super::{Owner, RequestIndex, RequestTable, State};
use crate::{
    Error, ErrorKind,
    buffer::{Held, Span},
};

impl RequestTable {
    /// The scope's requests, in the order of their posting unless some have been collected.
    #[inline(always)]
    pub(crate) fn scoped(&self) -> &[RequestIndex] {
        &self.scoped
    }

    /// As [`open`](Self::open), for a request that joins the list.
    #[inline(always)]
    pub(crate) fn open_in_scope(&mut self, span: Span, held: Option<Held>) -> RequestIndex {
        let held = std::mem::ManuallyDrop::new(held);
        let index = self.next_free();
        let position = self.scoped.len() as u32;
        self.scoped.push(index);
        self.occupy(index, Owner::Caller, span, held, Some(position));
        index
    }

    pub(crate) fn is_in_scope(&self, index: RequestIndex) -> bool {
        self.scoped.get(self[index].scope_position as usize) == Some(&index)
    }

    pub(crate) fn remove_from_scope(&mut self, index: RequestIndex) {
        let position = self[index].scope_position;
        self.scoped.swap_remove(position as usize);
        if let Some(&moved) = self.scoped.get(position as usize) {
            self[moved].scope_position = position;
        }
    }

    /// Empties the list, for a caller that will see to each request itself.
    pub(crate) fn take_scope(&mut self) -> Vec<RequestIndex> {
        self.scoped.drain(..).collect()
    }

    /// The position in the list, from `start` on, of the first request that has not ended.
    #[inline]
    pub(crate) fn first_open_in_scope(&self, start: usize) -> Option<usize> {
        Some(start + self.scoped.get(start..)?.iter().position(|&index| !self.is_finished(index))?)
    }

    /// Frees requests from the end of the list, for as long as each has succeeded and holds no buffer. In that
    /// order, the next scope gets the same records as this one.
    #[inline]
    pub(crate) fn free_plain_in_scope(&mut self) {
        let records = &mut self.records[..];
        let mut first_free = self.first_free;
        let mut left = &self.scoped[..];
        while let [rest @ .., index] = left
            && let request = &mut records[index.0 as usize]
            && request.state.is_finished()
            && request.error.is_none()
            && !request.may_hold()
        {
            request.state = State::Free;
            request.next = std::mem::replace(&mut first_free, index.0);
            left = rest;
        }
        self.first_free = first_free;
        self.scoped.truncate(left.len());
    }

    /// Frees the scope's requests, all of which have ended, and returns the first failure that is not a
    /// cancellation.
    pub(crate) fn collect_scope(&mut self) -> Option<Error> {
        let mut failure = None;
        while let Some(index) = self.scoped.pop() {
            if let (Err(error), _) = self.collect(index)
                && error.kind() != ErrorKind::Cancelled
            {
                failure = Some(error);
            }
        }
        failure
    }
}
