//! The accesses that have a request and have not ended.

#![forbid(unsafe_code)]

use std::ops::{Index, IndexMut};

use matchwire_transport::{Payload, Room};

use super::{emulated::Emulated, nic::NicTransfer};
use crate::{
    Envelope, OpId,
    buffer::Cursor,
    request::{AccessId, Request, RequestIndex, RequestTable, State},
    rma::Access,
};

/// The route that an access takes, and how far along it is.
#[derive(Clone, Copy)]
pub(in crate::rma) enum Route {
    /// By loads and stores. It outlasts its start only while it waits for its segment's lock.
    Direct,
    Emulated(Emulated),
    Nic(NicTransfer),
}

/// What a route has made of an access.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Running,
    /// It is over, with the error that its request holds, if any.
    Ended,
}

pub(in crate::rma) struct Running {
    pub(super) index: RequestIndex,
    pub(super) access: Access,
    /// The bytes that it moves.
    pub(super) len: usize,
    /// The bytes that have been sent, or for a get asked for.
    pub(super) sent: Cursor,
    /// The bytes that have come back.
    pub(super) fetched: Cursor,
    pub(super) route: Route,
}

impl Running {
    /// Whether it has no more fragments to send or WRs to post, and only awaits their ends.
    pub(super) fn is_all_issued(&self) -> bool {
        match &self.route {
            Route::Direct => false,
            Route::Emulated(emulated) => emulated.is_all_sent(),
            Route::Nic(transfer) => transfer.is_all_posted(),
        }
    }

    /// The bytes that it has sent or asked for, unless it has yet to begin and so can be cancelled.
    pub(in crate::rma) fn bytes_moved(&self) -> Option<usize> {
        (self.sent.done > 0 || self.is_all_issued()).then_some(self.sent.done)
    }

    /// Stores the next bytes that it has fetched: in its sink, or for an atomic in its envelope.
    #[inline]
    pub(super) fn land(&mut self, request: &mut Request, bytes: Payload<'_>) {
        if !self.access.op.is_atomic() {
            if let Some(room) = request.span.room().filter(|room| room.len() == bytes.len()) {
                self.fetched.done += bytes.len();
                return room.copy_from(bytes);
            }
            return request.span.unpack(&mut self.fetched, bytes);
        }
        let word = bytemuck::bytes_of_mut(&mut request.envelope.data);
        Room::from(&mut word[self.fetched.done..self.len]).copy_from(bytes);
        self.fetched.done += bytes.len();
    }

    pub(in crate::rma) fn describe(&self, peer_name: &str) -> String {
        match self.route {
            Route::Direct => format!("an accumulate on {peer_name}, whose segment is locked"),
            Route::Emulated(_) | Route::Nic(_) => {
                format!("a one-sided operation of {} bytes on {peer_name}", self.len)
            }
        }
    }
}

/// The access of a request, unless that has ended or has gone on as the send of its notice.
#[inline]
pub(super) fn find(requests: &RequestTable, request: OpId) -> Option<AccessId> {
    let State::Access(id) = requests[requests.find(request)?].state else { return None };
    Some(id)
}

/// A `Slab` would copy each entry on its way in and out, and an entry has several hundred bytes.
#[derive(Default)]
pub(in crate::rma) struct RunningAccesses {
    slots: Vec<Option<Running>>,
    free: Vec<usize>,
}

impl RunningAccesses {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Adds an access of `len` bytes, and has its request name it.
    #[inline(always)]
    pub(super) fn insert(
        &mut self,
        requests: &mut RequestTable,
        index: RequestIndex,
        access: Access,
        len: usize,
        route: Route,
    ) -> AccessId {
        let key = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        requests[index].state = State::Access(AccessId(key));
        let start = Cursor::default();
        // A free slot is always empty. With no old entry to drop, the new one is built in place.
        if let slot @ None = &mut self.slots[key] {
            *slot = Some(Running { index, access, len, sent: start, fetched: start, route });
        }
        AccessId(key)
    }

    /// The caller must give the request another state.
    #[inline(always)]
    pub(super) fn remove(&mut self, AccessId(key): AccessId) {
        self.slots[key] = None;
        self.free.push(key);
    }

    pub(in crate::rma) fn notices(&self) -> impl Iterator<Item = Envelope> {
        self.slots.iter().flatten().filter_map(|running| running.access.notice())
    }

    pub(in crate::rma) fn check_invariants(&self, requests: &RequestTable) {
        let accesses = requests.iter().filter(|request| matches!(request.state, State::Access(_)));
        assert_eq!(accesses.count(), self.len(), "the running accesses");
        for (key, running) in self.slots.iter().enumerate() {
            let Some(running) = running else { continue };
            let named = find(requests, requests[running.index].id());
            assert_eq!(named, Some(AccessId(key)), "a request names another's access");
        }
    }
}

impl Index<AccessId> for RunningAccesses {
    type Output = Running;

    #[inline]
    fn index(&self, AccessId(key): AccessId) -> &Running {
        self.slots[key].as_ref().expect("the access is running")
    }
}

impl IndexMut<AccessId> for RunningAccesses {
    #[inline]
    fn index_mut(&mut self, AccessId(key): AccessId) -> &mut Running {
        self.slots[key].as_mut().expect("the access is running")
    }
}
