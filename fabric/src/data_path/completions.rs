//! Reads the CQ, and turns what it finds into events.

use std::ffi::c_void;

use matchwire_transport::{Bytes, Event, LinkId, Payload};

use super::{DataPath, Loan, Ready, ReadyKind, Store, lifecycle::NO_LINK};
use crate::{
    flow::{Header, Item},
    link::{ACCEPTS_CQ_DATA, Link, Phase},
    packet::Packet,
    pool::{Pool, RequestId, Role},
    shared::Order,
    sys,
};

/// The most completions in one read, and so the most receives that wait for the core.
const BATCH: usize = 8;
const SPARE_COPIES: usize = 64;

/// A frame that a polling core takes straight from its receive.
struct Arrival {
    link: LinkId,
    request: RequestId,
    len: usize,
}

impl DataPath {
    #[inline(always)]
    pub(super) fn repost(&mut self, id: RequestId) {
        let request = &mut self.pool[id];
        request.role = Role::Receive;
        // SAFETY: the request keeps its buffer and its context until its completion.
        if unsafe { self.endpoint.receive(request.buffer, request.context()) }.is_err() {
            self.unposted.push(id);
        }
    }

    /// The next event for the core.
    #[inline(always)]
    pub(crate) fn next(&mut self) -> Option<Event<'_>> {
        if !matches!(self.lent.store, Store::Nowhere) {
            let store = std::mem::replace(&mut self.lent.store, Store::Nowhere);
            self.recycle(self.lent.link, store);
        }
        if self.ready.is_empty() {
            let mut first = None;
            self.read_cq(Some(&mut first));
            if let Some(Arrival { link, request, len }) = first {
                self.lent = Loan { link, store: Store::Receive(request) };
                let ptr = self.pool[request].buffer.ptr.wrapping_add(Header::BYTES);
                // SAFETY: the buffer stays lent until the next call, or the closing of its link.
                return Some(Event::Frame(link, unsafe { Payload::from_raw(Bytes { ptr, len }) }));
            }
        }
        let Ready { link, kind, mut store, len } = self.take_ready()?;
        let ptr = match &mut store {
            Store::Nowhere => None,
            Store::Receive(request) => {
                Some(self.pool[*request].buffer.ptr.wrapping_add(Header::BYTES))
            }
            Store::Fetched(request) => Some(self.pool[*request].buffer.ptr),
            Store::Copy(bytes) => Some(bytes.as_mut_ptr()),
        };
        // SAFETY: as above.
        let bytes = ptr.map(|ptr| unsafe { Payload::from_raw(Bytes { ptr, len }) });
        self.lent = Loan { link, store };
        match kind {
            ReadyKind::Frame => bytes.map(|bytes| Event::Frame(link, bytes)),
            ReadyKind::Done(token) => Some(Event::Completed(link, token, bytes)),
            ReadyKind::Other(event) => Some(*event),
        }
    }

    /// The first entry that is not for a link which the core has closed.
    #[inline(always)]
    fn take_ready(&mut self) -> Option<Ready> {
        loop {
            let ready = self.ready.pop_front()?;
            self.given += 1;
            if self.closed_at.get(ready.link.0 as usize).is_none_or(|&count| count < self.given) {
                return Some(ready);
            }
            self.recycle(NO_LINK, ready.store);
        }
    }

    /// Discards the events of a link that are queued now.
    pub(super) fn discard_events(&mut self, id: LinkId) {
        self.closed_at.resize(self.links.len(), 0);
        self.closed_at[id.0 as usize] = self.given + self.ready.len() as u64;
        if self.lent.link == id {
            let store = std::mem::replace(&mut self.lent.store, Store::Nowhere);
            self.recycle(id, store);
        }
    }

    #[inline]
    pub(crate) fn recycle(&mut self, id: LinkId, store: Store) {
        match store {
            Store::Nowhere => return,
            Store::Fetched(request) => return self.pool.give_back(request),
            Store::Receive(request) => self.repost(request),
            Store::Copy(bytes) if self.spare_copies.len() < SPARE_COPIES => {
                self.spare_copies.push(bytes)
            }
            Store::Copy(_) => {}
        }
        let Some(link) = self.link(id) else { return };
        link.flow.consume();
        if link.flow.owes_ack() {
            self.push(id);
        }
    }

    /// Lets the provider work on behalf of a core that is away, and returns whether anything completed.
    /// Frames are copied, so that receives stay posted however long that lasts.
    pub(crate) fn progress(&mut self) -> bool {
        self.read_cq(None)
    }

    /// Reads the CQ until it is empty, at most `most` times, and returns how many reads found something.
    pub(crate) fn progress_up_to(&mut self, most: usize) -> usize {
        (0..most).take_while(|_| self.progress()).count()
    }

    /// Reads the CQ, and only then retries stalled sends. Inside a send that waits for its connection,
    /// libfabric's `rxm` handles the ends of all other connections, and crashes on one that has a
    /// message unread.
    #[inline(always)]
    fn read_cq(&mut self, first: Option<&mut Option<Arrival>>) -> bool {
        let has_read = self.read_batch(first);
        if self.is_stalled() {
            self.retry();
        }
        has_read
    }

    #[inline(always)]
    fn read_batch(&mut self, mut first: Option<&mut Option<Arrival>>) -> bool {
        let mut entries = [std::mem::MaybeUninit::uninit(); BATCH];
        match self.endpoint.read(&mut entries[..BATCH.min(self.endpoint.attrs.receives / 2).max(1)])
        {
            Ok([]) => return false,
            Ok(entries) => {
                for entry in entries {
                    self.complete(entry, first.as_deref_mut());
                }
            }
            Err(_) => {
                return self
                    .endpoint
                    .take_error()
                    .map(|(context, number)| self.complete_with_error(context, number))
                    .is_some();
            }
        }
        true
    }

    #[inline(always)]
    fn complete(&mut self, entry: &sys::fi_cq_data_entry, first: Option<&mut Option<Arrival>>) {
        const WRITE_WITH_CQ_DATA: u64 = (sys::FI_REMOTE_WRITE | sys::FI_REMOTE_CQ_DATA) as u64;
        if entry.flags & WRITE_WITH_CQ_DATA == WRITE_WITH_CQ_DATA {
            return self.write_landed(entry);
        }
        // SAFETY: every operation was posted with the context of a request.
        let Some(request) = (unsafe { Pool::find(entry.op_context) }) else { return };
        match self.pool[request].role {
            Role::Receive => self.received(request, entry.len, first),
            _ => self.ended(request, true),
        }
    }

    #[cold]
    fn complete_with_error(&mut self, context: *mut c_void, number: i32) {
        // SAFETY: as in `complete`.
        let Some(request) = (unsafe { Pool::find(context) }) else { return };
        match self.pool[request].role {
            Role::Receive => return self.repost(request),
            Role::Send(id) | Role::Transfer(id) => self.fail(id, number),
            _ => {}
        }
        self.ended(request, false);
    }

    fn ended(&mut self, request: RequestId, has_succeeded: bool) {
        let outcome = if has_succeeded { Role::Succeeded } else { Role::Failed };
        let role = std::mem::replace(&mut self.pool[request].role, outcome);
        let (Role::Send(id) | Role::Transfer(id)) = role else { return };
        if let Some(link) = self.link(id) {
            link.posted -= 1;
        }
        match role {
            Role::Send(_) => self.pool.give_back(request),
            _ => self.report_transfers(id),
        }
    }

    /// Notes that a link's peer has been heard, and returns the link unless it is over.
    #[inline(always)]
    fn heard(&mut self, id: LinkId) -> Option<&mut Link> {
        let link = self.link(id)?;
        link.has_moved = true;
        match link.phase {
            Phase::Open => self.link(id),
            _ => self.heard_unexpectedly(id),
        }
    }

    #[inline(always)]
    fn received(&mut self, request: RequestId, len: usize, first: Option<&mut Option<Arrival>>) {
        let buffer = self.pool[request].buffer;
        // SAFETY: the provider has finished with the buffer, which is aligned and has that many bytes.
        let header = unsafe { buffer.ptr.cast::<Header>().read() };
        let id = LinkId(u32::from(header.cookie as u16));
        let is_ours = self.link(id).is_some_and(|link| link.cookie == header.cookie)
            && (Header::BYTES..=buffer.len).contains(&len);
        if is_ours && header.kind >= Packet::FIRST_KIND {
            self.packet_arrived(id, header);
        } else if is_ours && let Some(link) = self.heard(id) {
            let len = len - Header::BYTES;
            link.flow.hear(&header);
            if let Some(first) = first.filter(|_| header.kind == Header::FRAME)
                && link.flow.take_in_turn(header.sequence)
            {
                let owes_ack = link.flow.owes_ack();
                if first.is_none() && self.ready.is_empty() {
                    *first = Some(Arrival { link: id, request, len });
                } else {
                    self.ready.push_back(Ready {
                        link: id,
                        kind: ReadyKind::Frame,
                        store: Store::Receive(request),
                        len,
                    });
                }
                if owes_ack {
                    self.push(id);
                }
                return;
            }
            if header.kind == Header::FRAME {
                let mut copy = self.spare_copies.pop().unwrap_or_default();
                copy.clear();
                // SAFETY: as above.
                copy.extend_from_slice(unsafe {
                    std::slice::from_raw_parts(buffer.ptr.add(Header::BYTES), len)
                });
                self.keep(id, header.sequence, Item::Frame(copy));
            }
            self.push(id);
        }
        self.repost(request);
    }

    #[cold]
    fn packet_arrived(&self, link: LinkId, header: Header) {
        if let Some(packet) = Packet::of_kind(header.kind, header.sequence) {
            self.agent.order(Order::Packet { link, cookie: header.cookie, packet });
        }
    }

    /// Handles the remote CQ data of a peer's write: its sequence number, above the link's id.
    #[cold]
    fn write_landed(&mut self, entry: &sys::fi_cq_data_entry) {
        let id = LinkId(u32::from(entry.data as u16));
        if self.link(id).is_some_and(|link| link.cookie & ACCEPTS_CQ_DATA != 0)
            && self.heard(id).is_some()
        {
            self.keep(id, (entry.data >> 16) as u16, Item::Write);
            self.push(id);
        }
        // SAFETY: it has a context only with `FI_RX_CQ_DATA`, when it has used up a receive.
        if let Some(request) = unsafe { Pool::find(entry.op_context) } {
            self.repost(request);
        }
    }

    #[inline(never)]
    fn keep(&mut self, id: LinkId, sequence: u16, item: Item) {
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return };
        if !link.flow.keep(sequence, item) {
            return self.end(id, "it sent a frame twice, or without credit".to_owned());
        }
        self.report_kept(id);
    }

    /// Queues the frames that were kept, as far as their turn has come.
    pub(super) fn report_kept(&mut self, id: LinkId) {
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return };
        while let Some(bytes) = link.flow.next() {
            self.ready.push_back(Ready {
                link: id,
                kind: ReadyKind::Frame,
                len: bytes.len(),
                store: Store::Copy(bytes),
            });
        }
    }
}
