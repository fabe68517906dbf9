//! All of an endpoint's links. The program's thread and the control thread take turns with them, under one lock.
//!
//! `sending` and `receiving` are the program's side, and `standing_in` is the control thread's.

mod favourite;
mod receiving;
mod sending;
mod standing_in;

use std::{collections::VecDeque, mem::MaybeUninit, os::fd::OwnedFd, sync::Arc, time::Instant};

use matchwire_transport::{
    Connection, LinkId, Responders,
    wireup::{ConnId, Stream},
};
use rustix::event::{
    Timespec,
    epoll::{self, EventFlags},
};
use slab::Slab;

use crate::{
    burst::Held,
    lease::{Signals, SocketLease},
    link::Link,
    record::Kind,
};

/// The most sockets that one look finds.
const EVENTS: usize = 64;

/// What the core has yet to be told, in this order.
enum Report {
    Connected(Box<Connection>),
    /// The frames in a link's store.
    Stored(LinkId),
    Lost(LinkId),
}

/// Running totals.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub(crate) writes: u64,
    /// The reads that have found something.
    pub(crate) reads: u64,
    /// The times that the program's thread has looked for something to read.
    pub(crate) looks: u64,
}

pub(crate) struct Links {
    /// A number is in use from its offer on, and has its link from the opening.
    links: Slab<Option<Link>>,
    epoll: Arc<OwnedFd>,
    signals: Arc<Signals>,
    lease: SocketLease,
    responders: Option<Arc<dyn Responders>>,
    reports: VecDeque<Report>,
    /// The links that may have bytes to read.
    readable: VecDeque<LinkId>,
    favourite: Option<favourite::Favourite>,
    /// The link whose inbox may have frames.
    current: Option<LinkId>,
    /// The link that the core's last frame came from, and may still be reading.
    lent: Option<LinkId>,
    /// The buffer that holds that frame, once the control thread has needed the link's inbox.
    parked: Vec<u8>,
    is_parked: bool,
    /// The link whose bulk data the core has been invited to read.
    offered: Option<LinkId>,
    /// The links that may hold frames.
    holding: Vec<LinkId>,
    batch: sending::Batch,
    /// The links whose responders have requests that wait.
    waiting: Vec<LinkId>,
    /// The links that have been used lately, or have bytes that are not acknowledged.
    under_review: Vec<LinkId>,
    /// The links that the core has ended.
    closed: Vec<LinkId>,
    polls: u64,
    /// Whether something that the core may wait for has come about with no event: room, or a pong.
    has_news: bool,
    pub(crate) counts: Counts,
}

impl Links {
    pub(crate) fn new(epoll: Arc<OwnedFd>, signals: Arc<Signals>) -> Self {
        Self {
            links: Slab::new(),
            epoll,
            signals,
            lease: SocketLease::default(),
            responders: None,
            reports: VecDeque::new(),
            readable: VecDeque::new(),
            favourite: None,
            current: None,
            lent: None,
            parked: Vec::new(),
            is_parked: false,
            offered: None,
            holding: Vec::new(),
            batch: sending::Batch::default(),
            waiting: Vec::new(),
            under_review: Vec::new(),
            closed: Vec::new(),
            polls: 0,
            has_news: false,
            counts: Counts::default(),
        }
    }

    #[inline]
    fn link(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.get_mut(id.0 as usize)?.as_mut()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    /// A peer may have connected before the core has had the provider.
    pub(crate) fn set_responders(&mut self, responders: Arc<dyn Responders>) {
        for link in self.links.iter_mut().filter_map(|(_, link)| link.as_mut()) {
            link.responder = Some(responders.for_link(link.peer));
        }
        self.responders = Some(responders);
    }

    pub(crate) fn name_link(&mut self) -> LinkId {
        LinkId(self.links.insert(None) as u32)
    }

    pub(crate) fn abandon(&mut self, id: LinkId) {
        self.links.remove(id.0 as usize);
    }

    pub(crate) fn open(
        &mut self,
        connection: Box<Connection>,
        conn: ConnId,
        is_rank: bool,
        stream: Stream,
    ) {
        let id = connection.link;
        let responder =
            self.responders.as_ref().map(|responders| responders.for_link(connection.peer));
        self.links[id.0 as usize] = Some(Link::new(&connection, conn, is_rank, stream, responder));
        self.reports.push_back(Report::Connected(connection));
        self.settle(id);
        self.signals.wake_program();
    }

    /// Ends a link for the core, and returns its control connection.
    pub(crate) fn close(&mut self, id: LinkId) -> Option<ConnId> {
        let link = self.link(id).filter(|link| link.closed.is_none())?;
        link.closed = Some(Instant::now());
        link.is_paused = false;
        link.store = Default::default();
        let is_evicted = link.eviction.of_peer.load(std::sync::atomic::Ordering::Acquire);
        link.outbox.signal(if is_evicted { Kind::Evicted } else { Kind::Goodbye });
        let conn = link.conn;
        self.closed.push(id);
        self.watch_all();
        self.favourite = None;
        self.lent.take_if(|lent| *lent == id);
        self.offered.take_if(|offered| *offered == id);
        self.flush(id);
        Some(conn)
    }

    /// Writes what a link has waiting.
    #[inline]
    fn flush(&mut self, id: LinkId) {
        let Some(link) = self.link(id) else { return };
        let is_due = link.outbox.len() > 0;
        link.write(None);
        self.counts.writes += u64::from(is_due);
        self.settle(id);
    }

    /// Writes what the links hold, if it is at least this urgent. With `Held::Deferred`, a link is spared that is in
    /// the middle of a bulk frame, since the answer to that frame is likely to take its frames along.
    #[inline]
    fn release(&mut self, least: Held) {
        let mut place = 0;
        while let Some(&id) = self.holding.get(place) {
            let held = self.link(id).map(|link| (link.burst.held, link.inbox.bulk().is_some()));
            match held {
                Some((Held::Deferred, is_in_bulk))
                    if least == Held::Burst || least == Held::Deferred && is_in_bulk =>
                {
                    place += 1;
                    continue;
                }
                Some((Held::Deferred | Held::Burst, _)) => {
                    let polls = self.polls;
                    if let Some(link) = self.link(id) {
                        link.burst.note_pause(polls);
                    }
                    self.flush(id);
                }
                Some((Held::Nothing, _)) | None => {}
            }
            self.holding.swap_remove(place);
        }
    }

    /// Follows up whatever has been done to a link.
    #[inline]
    fn settle(&mut self, id: LinkId) {
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return };
        link.watch(&self.epoll);
        if link.was_refused && !link.is_blocked {
            link.was_refused = false;
            self.has_news = true;
        }
        if link.was_used.replace(true).is_none() {
            self.under_review.push(id);
        }
        if link.end.is_some() && !std::mem::replace(&mut link.is_reported, true) {
            self.reports.push_back(Report::Lost(id));
        }
    }

    /// Follows up the records that a link has dealt with itself.
    #[inline]
    fn after_records(&mut self, id: LinkId) {
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return };
        self.has_news |= std::mem::take(&mut link.pings.is_fresh);
        if link.has_waiting_requests() && !self.waiting.contains(&id) {
            self.waiting.push(id);
        }
        if link.outbox.len() > 0 && link.burst.held == Held::Nothing && !link.is_blocked {
            link.burst.hold(Held::Burst);
            self.holding.push(id);
        }
    }

    /// Goes on with the requests that have had to wait.
    fn resume_requests(&mut self) {
        for id in std::mem::take(&mut self.waiting) {
            if let Some(Link { responder: Some(responder), outbox, .. }) = self.link(id) {
                responder.resume(outbox);
                self.after_records(id);
            }
        }
    }

    fn note_readable(&mut self, id: LinkId) {
        if self.link(id).is_some_and(|link| !std::mem::replace(&mut link.is_readable, true)) {
            self.readable.push_back(id);
        }
    }

    /// Asks the epoll set which sockets can be read, and writes to those that have room again.
    fn look(&mut self) {
        let mut events = [MaybeUninit::uninit(); EVENTS];
        let Ok((events, _)) = epoll::wait(&*self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        for event in events {
            let id = LinkId(event.data.u64() as u32);
            let flags = event.flags;
            if flags != EventFlags::IN {
                self.flush(id);
            }
            if flags != EventFlags::OUT {
                self.note_readable(id);
            }
        }
    }
}
