//! One link: its socket, what has been read from that and is to be written to it, and how it ends.

use std::{ops::Range, os::fd::OwnedFd, sync::atomic::Ordering, time::Instant};

use matchwire_transport::{
    Connection, EndpointId, Eviction, LinkId, Payload, Responder, Room,
    wireup::{ConnId, Stream},
};
use rustix::{
    event::epoll::{self, EventData, EventFlags},
    io::{Errno, Result},
};

use crate::{
    burst::Burst,
    inbox::{Filled, Inbox, Item},
    outbox::Outbox,
    record::Kind,
    store::Store,
};

/// The most bytes that may wait to be written. Replies are never refused, but an honest peer's limit on its
/// unanswered requests keeps them far below this.
const MAX_UNWRITTEN: usize = 32 << 20;
/// What the control thread reads ahead of the program, beside bulk data that the core has asked for. The core's
/// credit keeps an honest peer's other frames below this.
const READ_AHEAD: usize = 16 << 20;

/// The questions whether the peer still has the link.
#[derive(Default)]
pub(crate) struct Pings {
    /// When the unanswered `Ping` was sent.
    asked: Option<Instant>,
    /// When the last `Ping` that has been answered was sent.
    pub(crate) answered: Option<Instant>,
    /// Whether that answer is news.
    pub(crate) is_fresh: bool,
}

pub(crate) struct Link {
    pub(crate) id: LinkId,
    pub(crate) conn: ConnId,
    pub(crate) peer: EndpointId,
    pub(crate) is_rank: bool,
    pub(crate) eviction: Eviction,
    pub(crate) stream: Stream,
    pub(crate) inbox: Inbox,
    pub(crate) store: Store,
    pub(crate) outbox: Outbox,
    pub(crate) burst: Burst,
    pub(crate) pings: Pings,
    pub(crate) responder: Option<Box<dyn Responder>>,
    /// The bytes that the core awaited from the peer, when it last asked for some.
    pub(crate) awaited: usize,
    /// About the most that the socket has lately taken at once.
    pub(crate) longest_bulk: usize,
    /// What the epoll set watches the socket for.
    interest: EventFlags,
    /// Whether the program looks at the socket itself, so that the set need not.
    pub(crate) is_unwatched: bool,
    /// Whether the socket has lately had no room.
    pub(crate) is_blocked: bool,
    /// Whether the core has been refused room since.
    pub(crate) was_refused: bool,
    /// Whether the control thread has read as far ahead as it may.
    pub(crate) is_paused: bool,
    /// Why writing has failed. What the peer had sent can still be read.
    write_failure: Option<Errno>,
    /// Why nothing more will be read.
    pub(crate) end: Option<String>,
    /// Whether that is among the reports for the core.
    pub(crate) is_reported: bool,
    /// When the core ended it. What arrives is then dropped, while what was sent goes on.
    pub(crate) closed: Option<Instant>,
    /// Whether it is in the queue of readable links.
    pub(crate) is_readable: bool,
    /// Whether it has been used since the control thread last reviewed it, if it is among those under review.
    pub(crate) was_used: Option<bool>,
    /// Whether the last review found its peer's machine silent.
    pub(crate) was_silent: bool,
    /// For how long reviews have found a retransmission or a probe awaiting its answer.
    pub(crate) unanswered: std::time::Duration,
}

impl Link {
    pub(crate) fn new(
        connection: &Connection,
        conn: ConnId,
        is_rank: bool,
        stream: Stream,
        responder: Option<Box<dyn Responder>>,
    ) -> Self {
        Self {
            id: connection.link,
            peer: connection.peer,
            eviction: connection.eviction.clone(),
            conn,
            is_rank,
            stream,
            inbox: Inbox::new(),
            store: Store::default(),
            outbox: Outbox::default(),
            burst: Burst::default(),
            pings: Pings::default(),
            responder,
            awaited: 0,
            longest_bulk: 0,
            interest: EventFlags::empty(),
            is_unwatched: false,
            is_blocked: false,
            was_refused: false,
            is_paused: false,
            write_failure: None,
            end: None,
            is_reported: false,
            closed: None,
            is_readable: false,
            was_used: None,
            was_silent: false,
            unanswered: std::time::Duration::ZERO,
        }
    }

    /// Has the epoll set watch for what the link now waits for.
    #[inline]
    pub(crate) fn watch(&mut self, epoll: &OwnedFd) {
        let mut interest = EventFlags::empty();
        let is_watched = self.end.is_none() && !self.is_unwatched;
        interest.set(EventFlags::IN, is_watched && !self.is_paused);
        interest.set(EventFlags::OUT, is_watched && self.is_blocked);
        if interest != self.interest {
            self.change_interest(epoll, interest);
        }
    }

    #[cold]
    fn change_interest(&mut self, epoll: &OwnedFd, interest: EventFlags) {
        let key = EventData::new_u64(self.id.0.into());
        let changed = if interest.is_empty() {
            epoll::delete(epoll, &self.stream)
        } else if self.interest.is_empty() {
            epoll::add(epoll, &self.stream, key, interest)
        } else {
            epoll::modify(epoll, &self.stream, key, interest)
        };
        match changed {
            Ok(()) => self.interest = interest,
            Err(cause) => {
                self.fail(matchwire_transport::Error::system("watch its socket", cause).to_string())
            }
        }
    }

    pub(crate) fn fail(&mut self, reason: String) {
        self.end.get_or_insert(reason);
    }

    /// Whether frames can still reach the peer.
    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        self.end.is_none() && self.write_failure.is_none()
    }

    /// Writes what waits, and then a payload that ends the last frame.
    #[inline]
    pub(crate) fn write(&mut self, payload: Option<Payload<'_>>) {
        self.burst.release();
        if self.is_writable() {
            let written = match payload {
                Some(payload) => self.outbox.gather(&self.stream, payload),
                None => self.outbox.flush(&self.stream),
            };
            self.write_failure = written.err();
        }
        if !self.is_writable() {
            self.outbox.clear();
        }
        self.is_blocked = self.outbox.len() > 0;
    }

    pub(crate) fn ping(&mut self) {
        if self.pings.asked.is_none() {
            self.pings.asked = Some(Instant::now());
            self.outbox.signal(Kind::Ping);
            self.write(None);
        }
    }

    /// Whether the peer's machine has every frame, or never will. If not, the peer is pinged.
    pub(crate) fn is_delivered(&mut self) -> bool {
        self.write(None);
        let is_delivered = !self.is_writable() || self.outbox.is_delivered(&self.stream);
        if !is_delivered && self.closed.is_none() {
            self.ping();
        }
        is_delivered
    }

    /// Whether the control thread may read on. `is_urgent` tells that something waits for what lies behind bulk data.
    pub(crate) fn may_read_ahead(&self, is_urgent: bool) -> bool {
        let is_needed =
            || is_urgent || self.responder.as_ref().is_some_and(|responder| responder.is_in_use());
        // A piece is stored with its header, which is why the allowance is more than the data.
        self.store.len() < READ_AHEAD
            || (self.store.len() - READ_AHEAD) / 2 < self.awaited && is_needed()
    }

    /// Reads from the socket, unless nothing has come.
    #[inline]
    pub(crate) fn read(&mut self) -> Option<Filled> {
        let filled = self.inbox.fill(&self.stream);
        self.note_read(filled)
    }

    /// Reads from the socket into the sink of a bulk frame. Also returns how many bytes the sink has got.
    pub(crate) fn read_bulk(&mut self, sink: Room<'_>) -> (usize, Option<Filled>) {
        let read = self.inbox.fill_sink(&self.stream, sink);
        let landed = read.map_or(0, |(landed, _)| landed);
        (landed, self.note_read(read.map(|(_, filled)| filled)))
    }

    #[inline]
    fn note_read(&mut self, read: Result<Filled>) -> Option<Filled> {
        match read {
            Err(Errno::AGAIN) => return None,
            Ok(Filled::Nothing) => self.note_end(self.write_failure.unwrap_or(Errno::PIPE)),
            Err(cause) => self.note_end(cause),
            Ok(filled) => return Some(filled),
        }
        Some(Filled::Nothing)
    }

    #[cold]
    fn note_end(&mut self, cause: Errno) {
        self.fail(match cause {
            Errno::PIPE | Errno::CONNRESET => {
                "its process ended without closing its endpoint".to_owned()
            }
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH => {
                self.stream.note_silence();
                format!("its machine does not answer: {}", std::io::Error::from(cause))
            }
            _ => matchwire_transport::Error::system("use its socket", cause).to_string(),
        });
    }

    /// The place of the next frame for the core among those that have been read. Other records are dealt with, and
    /// may leave something to be written.
    #[inline]
    pub(crate) fn next_frame(&mut self) -> Option<Range<usize>> {
        while self.end.is_none() {
            match self.inbox.next()? {
                Item::Frame(_) | Item::Piece(_) | Item::Ping if self.closed.is_some() => continue,
                Item::Frame(range) => {
                    let Some(responder) = &mut self.responder else { return Some(range) };
                    match responder.take(self.inbox.bytes(range.clone()).into(), &mut self.outbox) {
                        Ok(true) => {}
                        Ok(false) => return Some(range),
                        Err(fault) => self.fail(fault.to_owned()),
                    }
                }
                Item::Piece(range) => return Some(range),
                Item::Ping => self.outbox.signal(Kind::Pong),
                Item::Pong => {
                    self.pings.answered = self.pings.asked.take().or(self.pings.answered);
                    self.pings.is_fresh = true;
                }
                Item::Goodbye => {
                    self.fail("it has closed its endpoint, or the connection".to_owned())
                }
                Item::Evicted => {
                    self.eviction.by_peer.store(true, Ordering::Release);
                    self.fail("it disconnected this one".to_owned());
                }
                Item::Malformed => self.fail("it sent a malformed record".to_owned()),
            }
            if self.outbox.len() > MAX_UNWRITTEN {
                self.fail("it keeps sending without reading the answers".to_owned());
            }
        }
        None
    }

    /// Whether requests of the peer's wait for a lock.
    pub(crate) fn has_waiting_requests(&self) -> bool {
        self.responder.as_ref().is_some_and(|responder| responder.is_waiting())
    }
}
