//! The data path of frames: sends them, and turns completions into events.
//!
//! Both threads use it, under one lock. `transfers` has its reads, writes and atomics, and `life`
//! the beginnings and ends of its links.

use std::{collections::VecDeque, ffi::c_void};

use hashbrown::HashMap;
use matchwire_core::{
    Result,
    provider::{Arenas, Bytes, Event, LinkId, Region, Token},
};

use crate::{
    flow::{Header, Item},
    life::Seals,
    link::{Link, Phase, TAKES_MARKS},
    memory::Registration,
    pool::{Pool, RequestId, Role},
    port::{Port, Refusal},
    sys,
};

/// The receives that all links share. A provider keeps whatever finds none posted.
const RECEIVES: usize = 31;
/// The most completions in one read, and so the most receives that wait for the core.
const BATCH: usize = 8;
const SPARE_COPIES: usize = 64;

/// Where the bytes of an event are.
pub(crate) enum Store {
    Nowhere,
    Receive(RequestId),
    Fetched(RequestId),
    /// A frame that had to wait, and so gave up its receive.
    Copy(Vec<u8>),
}

pub(crate) enum News {
    Frame,
    Done(Token),
    Other(Box<Event>),
}

pub(crate) struct Ready {
    pub(crate) link: LinkId,
    pub(crate) news: News,
    pub(crate) store: Store,
    pub(crate) len: usize,
}

/// A frame of this length that a waiting core takes straight from its receive.
type Arrival = (LinkId, RequestId, usize);

pub(crate) struct Traffic {
    pub(crate) links: Vec<Option<Link>>,
    pub(crate) ready: VecDeque<Ready>,
    /// The bytes that the core may be reading.
    pub(crate) lent: (LinkId, Store),
    /// Links with something that the provider has yet to take.
    stalled: Vec<LinkId>,
    pub(crate) ending: Vec<LinkId>,
    pub(crate) unposted: Vec<RequestId>,
    /// Whether the core has been refused for a reason that no completion will announce the end of.
    pub(crate) is_congested: bool,
    /// Where the next frame is put together.
    draft: RequestId,
    spare_copies: Vec<Vec<u8>>,
    pub(crate) own_address: Option<sys::fi_addr_t>,
    /// Each peer's place in the address vector, and how many links have it.
    pub(crate) names: HashMap<[u8; crate::port::NAME], (sys::fi_addr_t, usize)>,
    pub(crate) seals: Seals,
    pub(crate) arenas: Arenas<Registration>,
    /// A provider that caches registrations gives the same bytes the same key.
    pub(crate) windows: HashMap<Region, Vec<Registration>>,
    pub(crate) pool: Pool,
    pub(crate) port: Port,
}

// SAFETY: it owns all that it points to, and its domain lets one thread at a time in.
unsafe impl Send for Traffic {}

impl Traffic {
    pub(crate) fn new(port: Port) -> Result<Self> {
        let (seals, mut pool) = (Seals::new(&port)?, Pool::default());
        let unposted = (0..port.can.receives.clamp(2, RECEIVES))
            .map(|_| pool.demand(&port))
            .collect::<Result<_>>()?;
        let (draft, lent) = (pool.demand(&port)?, (LinkId(0), Store::Nowhere));
        let (links, ready, stalled, ending, is_congested) = Default::default();
        let (spare_copies, own_address, names, arenas, windows) = Default::default();
        let mut traffic = Self {
            links,
            ready,
            lent,
            stalled,
            ending,
            unposted,
            is_congested,
            draft,
            spare_copies,
            own_address,
            names,
            seals,
            arenas,
            windows,
            pool,
            port,
        };
        traffic.retry();
        Ok(traffic)
    }

    #[inline(always)]
    pub(crate) fn link(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.get_mut(id.0 as usize)?.as_mut()
    }

    /// Whether something waits for the provider to have room, which nothing will announce.
    #[inline(always)]
    pub(crate) fn is_stalled(&self) -> bool {
        !self.stalled.is_empty() || !self.unposted.is_empty()
    }

    pub(crate) fn stall(&mut self, id: LinkId) {
        if self.link(id).is_some_and(|link| !std::mem::replace(&mut link.is_stalled, true)) {
            self.stalled.push(id);
        }
    }

    /// Where to put a frame of `len` bytes for `commit`, if the link can take one.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, id: LinkId, len: usize) -> Option<*mut u8> {
        let link = self.links.get(id.0 as usize)?.as_ref().filter(|link| link.takes_frames())?;
        // `commit` will want another buffer if this one stays with the provider.
        if Header::BYTES + len > self.port.can.inject {
            let next = self.pool.take(&self.port, link.posted);
            self.is_congested |= next.is_none();
            self.pool.give_back(next?);
        }
        Some(self.pool[self.draft].buffer.ptr.wrapping_add(Header::BYTES))
    }

    #[inline(always)]
    pub(crate) fn commit(&mut self, id: LinkId, len: usize) {
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return };
        if !link.is_open() {
            return;
        }
        let message = self.pool[self.draft].first(Header::BYTES + len);
        // SAFETY: a buffer is aligned, and has room for the header before the frame.
        unsafe {
            message.ptr.cast::<Header>().write(link.flow.frame(link.their_ticket));
            if message.len <= self.port.can.inject
                && self.port.inject(link.address, message).is_ok()
            {
                return;
            }
        }
        self.send_draft(id, message.len);
    }

    #[inline(never)]
    fn send_draft(&mut self, id: LinkId, len: usize) {
        match self.pool.demand(&self.port) {
            Ok(next) => {
                let unsent = Some((std::mem::replace(&mut self.draft, next), len));
                self.link(id).into_iter().for_each(|link| link.unsent = unsent);
                self.push(id);
            }
            Err(cause) => self.end(id, cause.to_string()),
        }
    }

    /// Offers the provider what a link has waiting: a frame, a note, and confirmations.
    #[inline(never)]
    pub(crate) fn push(&mut self, id: LinkId) {
        let pushed = self
            .push_unsent(id)
            .and_then(|()| self.push_note(id))
            .and_then(|()| self.post_confirmation(id));
        match pushed {
            Ok(()) => {}
            Err(Refusal::Again) => self.stall(id),
            Err(Refusal::Failed(number)) => self.fail(id, number),
        }
    }

    fn push_unsent(&mut self, id: LinkId) -> Result<(), Refusal> {
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return Ok(()) };
        let Some((request, len)) = link.unsent.filter(|_| link.is_live()) else { return Ok(()) };
        let message = self.pool[request].first(len);
        // SAFETY: the request keeps its buffer and its context until its completion.
        unsafe {
            if len <= self.port.can.inject {
                self.port.inject(link.address, message)?;
                self.pool.give_back(request);
            } else {
                self.port.send(link.address, message, self.pool[request].context())?;
                (self.pool[request].role, link.posted) = (Role::Send(id), link.posted + 1);
            }
        }
        link.unsent = None;
        Ok(())
    }

    fn push_note(&mut self, id: LinkId) -> Result<(), Refusal> {
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return Ok(()) };
        if !link.is_live() || !link.flow.owes_note() {
            return Ok(());
        }
        let request = self.pool.demand(&self.port).map_err(|_| Refusal::Again)?;
        // SAFETY: a buffer is aligned, and is longer than a header.
        unsafe {
            self.pool[request].buffer.ptr.cast::<Header>().write(link.flow.note(link.their_ticket))
        };
        link.unsent = Some((request, Header::BYTES));
        let pushed = self.push_unsent(id);
        // A note that was refused is made afresh, since a frame may need its place meanwhile.
        if let Some(Some(link)) = self.links.get_mut(id.0 as usize) {
            match link.unsent.take() {
                Some((request, _)) => self.pool.give_back(request),
                None => link.flow.noted(),
            }
        }
        pushed
    }

    #[cold]
    fn retry(&mut self) {
        std::mem::take(&mut self.unposted).into_iter().for_each(|request| self.repost(request));
        for _ in 0..self.stalled.len() {
            let id = self.stalled.remove(0);
            self.link(id).into_iter().for_each(|link| link.is_stalled = false);
            self.push(id);
        }
    }

    #[inline(always)]
    fn repost(&mut self, id: RequestId) {
        let request = &mut self.pool[id];
        request.role = Role::Receive;
        // SAFETY: the request keeps its buffer and its context until its completion.
        if unsafe { self.port.receive(request.buffer, request.context()) }.is_err() {
            self.unposted.push(id);
        }
    }

    /// The next event for the core.
    #[inline(always)]
    pub(crate) fn next(&mut self) -> Option<Event> {
        if !matches!(self.lent.1, Store::Nowhere) {
            let store = std::mem::replace(&mut self.lent.1, Store::Nowhere);
            self.recycle(self.lent.0, store);
        }
        if self.ready.is_empty() {
            let mut first = None;
            self.read_queue(Some(&mut first));
            if let Some((link, request, len)) = first {
                self.lent = (link, Store::Receive(request));
                let ptr = self.pool[request].buffer.ptr.wrapping_add(Header::BYTES);
                return Some(Event::Frame(link, Bytes { ptr, len }));
            }
        }
        let Ready { link, news, mut store, len } = self.ready.pop_front()?;
        let ptr = match &mut store {
            Store::Nowhere => None,
            Store::Receive(request) => {
                Some(self.pool[*request].buffer.ptr.wrapping_add(Header::BYTES))
            }
            Store::Fetched(request) => Some(self.pool[*request].buffer.ptr),
            Store::Copy(bytes) => Some(bytes.as_mut_ptr()),
        };
        let bytes = ptr.map(|ptr| Bytes { ptr, len });
        self.lent = (link, store);
        match news {
            News::Frame => bytes.map(|bytes| Event::Frame(link, bytes)),
            News::Done(token) => Some(Event::Done(link, token, bytes)),
            News::Other(event) => Some(*event),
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
        if link.flow.owes_note() {
            self.push(id);
        }
    }

    /// Lets the provider work on behalf of a core that is away, and returns whether anything completed.
    /// Frames are copied, so that receives stay posted however long that lasts.
    pub(crate) fn progress(&mut self) -> bool {
        self.read_queue(None)
    }

    #[inline(always)]
    fn read_queue(&mut self, mut first: Option<&mut Option<Arrival>>) -> bool {
        if self.is_stalled() {
            self.retry();
        }
        let mut entries = [std::mem::MaybeUninit::uninit(); BATCH];
        match self.port.read(&mut entries[..BATCH.min(self.port.can.receives / 2).max(1)]) {
            Ok([]) => return false,
            Ok(entries) => {
                for entry in entries {
                    self.complete(entry, first.as_deref_mut());
                }
            }
            Err(_) => {
                return self
                    .port
                    .take_error()
                    .map(|(context, number)| self.complete_badly(context, number))
                    .is_some();
            }
        }
        true
    }

    #[inline(always)]
    fn complete(&mut self, entry: &sys::fi_cq_data_entry, first: Option<&mut Option<Arrival>>) {
        const MARK: u64 = (sys::FI_REMOTE_WRITE | sys::FI_REMOTE_CQ_DATA) as u64;
        if entry.flags & MARK == MARK {
            return self.marked(entry);
        }
        // SAFETY: every operation was posted with the context of a request.
        let Some(request) = (unsafe { Pool::find(entry.op_context) }) else { return };
        match self.pool[request].role {
            Role::Receive => self.received(request, entry.len, first),
            _ => self.ended(request, true),
        }
    }

    #[cold]
    fn complete_badly(&mut self, context: *mut c_void, number: i32) {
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
        self.link(id).into_iter().for_each(|link| link.posted -= 1);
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
        let id = LinkId(u32::from(header.ticket as u16));
        let is_ours = self.link(id).is_some_and(|link| link.ticket == header.ticket);
        if is_ours
            && (Header::BYTES..=buffer.len).contains(&len)
            && let Some(link) = self.heard(id)
        {
            let len = len - Header::BYTES;
            link.flow.hear(&header);
            if let Some(first) = first.filter(|_| header.kind == Header::FRAME)
                && link.flow.take_in_turn(header.sequence)
            {
                let owes_note = link.flow.owes_note();
                if first.is_none() && self.ready.is_empty() {
                    *first = Some((id, request, len));
                } else {
                    self.ready.push_back(Ready {
                        link: id,
                        news: News::Frame,
                        store: Store::Receive(request),
                        len,
                    });
                }
                return if owes_note {
                    self.push(id)
                };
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

    /// A peer's write has landed.
    #[cold]
    fn marked(&mut self, entry: &sys::fi_cq_data_entry) {
        let id = LinkId(u32::from(entry.data as u16));
        if self.link(id).is_some_and(|link| link.ticket & TAKES_MARKS != 0)
            && self.heard(id).is_some()
        {
            self.keep(id, (entry.data >> 16) as u16, Item::Mark);
            self.push(id);
        }
        // SAFETY: it has a context only with `FI_RX_CQ_DATA`, when it has used up a receive.
        unsafe { Pool::find(entry.op_context) }.inspect(|&request| self.repost(request));
    }

    #[inline(never)]
    fn keep(&mut self, id: LinkId, sequence: u16, item: Item) {
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return };
        if !link.flow.keep(sequence, item) {
            return self.end(id, "it sent a frame twice, or without credit".to_owned());
        }
        while let Some(bytes) = link.flow.next() {
            self.ready.push_back(Ready {
                link: id,
                news: News::Frame,
                len: bytes.len(),
                store: Store::Copy(bytes),
            });
        }
    }

    /// Whether every frame is with its peer. Peers that have not said so are asked.
    pub(crate) fn is_flushed(&mut self) -> bool {
        let mut is_flushed = true;
        for id in (0..self.links.len() as u32).map(LinkId) {
            if let Some(link) = self.link(id).filter(|link| link.is_open()) {
                is_flushed &= link.flow.confirm(link.flow.sent) && link.transfers.is_empty();
                self.push(id);
            }
        }
        is_flushed
    }
}

impl Drop for Traffic {
    /// Most providers want the endpoint closed before the memory that it uses, and the rest refuse.
    fn drop(&mut self) {
        self.port.endpoint.close();
    }
}
