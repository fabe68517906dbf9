//! The data path: posts to the links, and turns their completions into events.

use std::{
    collections::VecDeque,
    ffi::CStr,
    sync::Arc,
    time::{Duration, Instant},
};

use hashbrown::HashMap;
use matchwire_core::{
    Result,
    provider::{Bytes, Event, LinkId, Region, Token, Work},
};

use crate::{
    device::Device,
    link::{self, Batch, Link, Outstanding, SEND, Tally},
    memory::{Buffer, FRAME, Slab},
    pair::Pair,
    sys::{self, fast, rdma},
};

const SEND_BUFFERS: usize = 128;
const POLL: usize = 32;
/// How long a stopped queue pair may take to flush before it is taken to have.
const FLUSHING: Duration = Duration::from_secs(2);
/// How long a queue pair is kept after that, since destroying it would erase the completion of a
/// shared receive that it was still filling.
const LINGERING: Duration = Duration::from_millis(20);

/// An event, and the buffer that holds its bytes.
enum Ready {
    Frame(LinkId, Buffer, usize),
    Done(LinkId, Token, Option<(Buffer, usize)>),
    Other(Option<LinkId>, Event),
}

impl Ready {
    fn link(&self) -> Option<LinkId> {
        match *self {
            Self::Frame(link, ..) | Self::Done(link, ..) => Some(link),
            Self::Other(link, _) => link,
        }
    }
}

pub(crate) struct Traffic {
    links: Vec<Option<Link>>,
    by_number: HashMap<u32, LinkId>,
    ready: VecDeque<Ready>,
    /// The event that the core was last given, whose buffer it may still be reading.
    lent: Option<Ready>,
    completions: [sys::ibv_wc; POLL],
    /// Links that have failed and are not yet stopped.
    failed: Vec<LinkId>,
    /// Queue pairs that have been removed, and when.
    lingering: VecDeque<(Instant, Arc<Pair>)>,
    batch: Batch,
    batched_for: Option<LinkId>,
    pub(crate) is_batching: bool,
    pub(crate) tally: Tally,
    free: Vec<Buffer>,
    _sends: Slab,
    device: Arc<Device>,
}

impl Traffic {
    pub(crate) fn new(device: Arc<Device>) -> Result<Self> {
        let sends = Slab::new(device.domain.ptr(), SEND_BUFFERS)?;
        let (links, by_number, ready, lent, completions, failed) = Default::default();
        let (lingering, batch, batched_for, is_batching, tally) = Default::default();
        let free = sends.buffers().collect();
        Ok(Self {
            links,
            by_number,
            ready,
            lent,
            completions,
            failed,
            lingering,
            batch,
            batched_for,
            is_batching,
            tally,
            free,
            _sends: sends,
            device,
        })
    }

    #[inline]
    pub(crate) fn link(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.get_mut(id.0 as usize)?.as_mut()
    }

    pub(crate) fn add(&mut self, id: LinkId, link: Link) {
        self.links.resize_with(self.links.len().max(id.0 as usize + 1), || None);
        self.by_number.insert(link.pair.queue.number, id);
        self.links[id.0 as usize] = Some(link);
    }

    pub(crate) fn report(&mut self, event: Event) {
        self.ready.push_back(Ready::Other(None, event));
    }

    /// Tells the core of a link, unless that has been done.
    #[inline]
    pub(crate) fn announce(&mut self, id: LinkId) {
        if let Some(connection) = self.link(id).and_then(|link| link.unannounced.take()) {
            self.report(Event::Connected(connection));
        }
    }

    pub(crate) fn fail(&mut self, id: LinkId, reason: String) {
        if let Some(link) = self.link(id).filter(|link| link.failure.is_none()) {
            link.failure = Some(reason);
            self.failed.push(id);
        }
    }

    /// The buffer that the next request will use, if the link has room for a request.
    #[inline]
    pub(crate) fn next_buffer(&mut self, id: LinkId) -> Option<Buffer> {
        self.link(id).filter(|link| link.has_room())?;
        self.free.last().copied()
    }

    /// Queues a request whose local side is the first `len` bytes of [`Self::next_buffer`].
    #[inline]
    pub(crate) fn submit_staged(
        &mut self,
        id: LinkId,
        request: sys::ibv_send_wr,
        len: usize,
        after: Outstanding,
    ) {
        let buffer = self.free.pop().expect("a buffer was found for it");
        // SAFETY: `_sends` keeps the buffer.
        let piece = unsafe { buffer.piece(len) };
        self.submit(
            id,
            request,
            &[piece][..usize::from(len > 0)],
            Outstanding { buffer: Some(buffer), ..after },
        );
    }

    /// Queues a request on a link that has room.
    #[inline]
    pub(crate) fn submit(
        &mut self,
        id: LinkId,
        request: sys::ibv_send_wr,
        pieces: &[sys::ibv_sge],
        after: Outstanding,
    ) {
        if self.batched_for.is_some_and(|other| other != id) {
            self.post();
        }
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return };
        link.enqueue(&mut self.batch, &mut self.tally, request, pieces, after);
        self.batched_for = Some(id);
        if !self.is_batching || self.batch.is_full() {
            self.post();
        }
    }

    #[inline]
    pub(crate) fn post(&mut self) {
        if let Some(id) = self.batched_for.take()
            && let Some(Some(link)) = self.links.get_mut(id.0 as usize)
            && !link.post(&mut self.batch, &mut self.free)
        {
            self.failed.push(id);
        }
    }

    /// Asks the peer's device for an acknowledgement, which also reports every earlier request.
    fn probe(&mut self, id: LinkId) {
        let request = sys::ibv_send_wr {
            send_flags: sys::IBV_SEND_SIGNALED,
            ..link::request(Work::Write, Region::default())
        };
        self.submit(id, request, &[], Outstanding::default());
    }

    fn probe_where(&mut self, mut wanted: impl FnMut(&mut Link) -> bool) {
        for id in (0..self.links.len() as u32).map(LinkId) {
            if self.link(id).is_some_and(|link| wanted(link) && link.has_room()) {
                self.probe(id);
            }
        }
    }

    /// An idle queue pair would not notice that its peer's machine, or the path to it, has gone.
    pub(crate) fn probe_silent_links(&mut self) {
        self.probe_where(|link| {
            !std::mem::take(&mut link.has_answered) && link.outstanding.len() == link.unsignalled
        });
    }

    pub(crate) fn is_flushed(&mut self) -> bool {
        self.probe_where(|link| link.unsignalled > 0);
        self.links
            .iter()
            .flatten()
            .all(|link| link.outstanding.is_empty() || link.failure.is_some())
    }

    /// The next event. `catch_up` is called before completions are handled, to add new links.
    #[inline]
    pub(crate) fn next(&mut self, mut catch_up: impl FnMut(&mut Self)) -> Option<Event> {
        if let Some(lent) = self.lent.take() {
            self.recycle(&lent);
        }
        if self.ready.is_empty() {
            let is_due = self.lingering.front().is_some_and(|pair| pair.0.elapsed() > LINGERING);
            self.take_completions(&mut catch_up);
            if is_due && self.ready.is_empty() {
                self.lingering.pop_front();
            }
            while let Some(id) = self.failed.pop() {
                self.lose(id, &mut catch_up);
            }
        }
        let bytes = |buffer: Buffer, len| Bytes { ptr: buffer.ptr(), len };
        let ready = self.ready.pop_front()?;
        let event = match ready {
            Ready::Frame(link, buffer, len) => Event::Frame(link, bytes(buffer, len)),
            Ready::Done(link, token, staged) => {
                Event::Done(link, token, staged.map(|(buffer, len)| bytes(buffer, len)))
            }
            Ready::Other(_, event) => return Some(event),
        };
        self.lent = Some(ready);
        Some(event)
    }

    #[inline]
    fn recycle(&mut self, ready: &Ready) {
        match *ready {
            Ready::Frame(id, buffer, _) => self.repost(Some(id), buffer),
            Ready::Done(_, _, Some((buffer, _))) => self.free.push(buffer),
            Ready::Done(..) | Ready::Other(..) => {}
        }
    }

    #[inline]
    fn repost(&mut self, id: Option<LinkId>, buffer: Buffer) {
        let link = id
            .and_then(|id| self.links.get_mut(id.0 as usize)?.as_mut())
            .filter(|link| !link.is_stopped);
        let queue = link.as_ref().map_or(std::ptr::null_mut(), |link| link.pair.queue.ptr());
        if queue.is_null() && self.device.srq.is_none() {
            return;
        }
        // SAFETY: the buffer came from this queue, whose owner keeps its slab.
        let posted = unsafe { self.device.post_receive(queue, buffer) };
        let (Some(id), Some(link)) = (id, link) else { return };
        (link.owed, link.frames_received) = (link.owed + 1, link.frames_received + 1);
        if link.frames_received == 4 * link.pair.window() {
            (link.owed, link.frames_received) = (link.owed + link.pair.widen(), 0);
        }
        match posted {
            Ok(()) => self.return_credits(id),
            Err(cause) => self.fail(id, cause.to_string()),
        }
    }

    #[inline]
    fn return_credits(&mut self, id: LinkId) {
        if let Some(request) =
            self.link(id).filter(|link| link.must_return_credits()).map(Link::send_request)
        {
            self.submit(id, request, &[], Outstanding::default());
        }
    }

    /// Takes completions until one makes an event, or there are none.
    #[inline]
    fn take_completions(&mut self, catch_up: &mut impl FnMut(&mut Self)) {
        let before = self.ready.len();
        loop {
            // SAFETY: the queue is alive, and the array has room.
            let count = unsafe {
                fast!(poll_cq(self.device.cq.ptr(), POLL as i32, self.completions.as_mut_ptr()))
            };
            catch_up(self);
            for id in (0..self.links.len() as u32).take_while(|_| count < 0) {
                self.fail(LinkId(id), "the completion queue has failed".to_owned());
            }
            (0..count.max(0) as usize).for_each(|at| self.complete(self.completions[at]));
            if count < POLL as i32 || self.ready.len() > before {
                return;
            }
        }
    }

    /// Of a completion with an error, only the id, the status and the queue pair are valid.
    #[inline]
    fn complete(&mut self, done: sys::ibv_wc) {
        let (id, succeeded) =
            (self.by_number.get(&done.qp_num).copied(), done.status == sys::IBV_WC_SUCCESS);
        match id {
            Some(id) if succeeded && done.wr_id & SEND == 0 => return self.received(id, &done),
            Some(id) if done.wr_id & SEND != 0 => self.sent(id, done.wr_id & !SEND, succeeded),
            _ if done.wr_id & SEND == 0 => self.repost(None, Buffer(done.wr_id)),
            _ => {}
        }
        if let Some(id) = id.filter(|_| !succeeded) {
            // SAFETY: it returns a static string for any number.
            let status = unsafe { CStr::from_ptr(rdma().ibv_wc_status_str(done.status)) };
            self.fail(id, format!("its connection failed: {}", status.to_string_lossy()));
        }
    }

    #[inline]
    fn received(&mut self, id: LinkId, done: &sys::ibv_wc) {
        self.announce(id);
        let (buffer, Some(link)) = (Buffer(done.wr_id), self.link(id)) else { return };
        if done.wc_flags & sys::IBV_WC_WITH_IMM != 0 {
            // SAFETY: the flag says that this is the field which is set.
            link.credits = link
                .credits
                .saturating_add(u32::from_be(unsafe { done.__bindgen_anon_1.imm_data }) as usize);
        }
        link.has_answered = true;
        match done.byte_len as usize {
            0 => self.repost(Some(id), buffer),
            len => self.ready.push_back(Ready::Frame(id, buffer, len.min(FRAME))),
        }
    }

    /// A completion stands for every earlier request too.
    #[inline]
    fn sent(&mut self, id: LinkId, number: u64, succeeded: bool) {
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return };
        while link.completed <= number
            && let Some(Outstanding { buffer, token, fetches }) = link.outstanding.pop_front()
        {
            link.completed += 1;
            let (token, staged) = (token.filter(|_| succeeded), buffer.filter(|_| fetches > 0));
            self.ready.extend(
                token.map(|token| Ready::Done(id, token, staged.map(|buffer| (buffer, fetches)))),
            );
            self.free.extend(buffer.filter(|_| token.and(staged).is_none()));
        }
        link.has_answered = true;
        if succeeded {
            self.return_credits(id);
        }
    }

    /// Stops a link's queue pair and takes all its completions, after which it touches no memory.
    fn stop(&mut self, id: LinkId, catch_up: &mut impl FnMut(&mut Self)) {
        self.post();
        let Some(link) = self.link(id).filter(|link| !link.is_stopped) else { return };
        link.is_stopped = true;
        link.failure.get_or_insert_default();
        link.pair.queue.stop();
        self.probe(id);
        self.post();
        let start = Instant::now();
        while self.link(id).is_some_and(|link| !link.outstanding.is_empty())
            && start.elapsed() < FLUSHING
        {
            self.take_completions(catch_up);
        }
        self.take_completions(catch_up);
    }

    fn lose(&mut self, id: LinkId, catch_up: &mut impl FnMut(&mut Self)) {
        let Some(reason) =
            self.link(id).filter(|link| !link.is_stopped).and_then(|link| link.failure.clone())
        else {
            return;
        };
        self.announce(id);
        self.stop(id, catch_up);
        self.ready.push_back(Ready::Other(Some(id), Event::Lost(id, reason)));
    }

    /// Ends a link, and drops what the core has not yet heard of it.
    pub(crate) fn remove(&mut self, id: LinkId, mut catch_up: impl FnMut(&mut Self)) {
        self.stop(id, &mut catch_up);
        let mut ready = std::mem::take(&mut self.ready);
        ready.extend(self.lent.take_if(|lent| lent.link() == Some(id)));
        ready.iter().filter(|ready| ready.link() == Some(id)).for_each(|ready| self.recycle(ready));
        ready.retain(|ready| ready.link() != Some(id));
        self.ready = ready;
        if let Some(link) = self.links.get_mut(id.0 as usize).and_then(Option::take) {
            self.by_number.remove(&link.pair.queue.number);
            self.free.extend(link.outstanding.iter().filter_map(|request| request.buffer));
            self.lingering.push_back((Instant::now(), link.pair));
        }
    }
}
