//! The program's thread polls for frames.

use std::{ops::Range, time::Instant};

use matchwire_transport::{Event, LinkId, Payload, Room, Sleep};

use super::{Links, Report};
use crate::{burst::Held, inbox::Filled, link::Link};

/// The reads after which the epoll set is asked again, so that links which are never empty starve no other.
const READS_PER_LOOK: u64 = 16;

/// An event, before it borrows its bytes.
enum Found {
    Read(LinkId, Range<usize>),
    Stored(LinkId, Range<usize>),
    Other(Event<'static>),
}

/// How far one poll has looked for something to read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Looked {
    Nowhere,
    AtFavourite,
    Everywhere,
}

impl Links {
    #[inline]
    pub(crate) fn poll(&mut self) -> Option<Event<'_>> {
        self.polls += 1;
        self.lent = None;
        self.is_parked = false;
        let Some(found) = self.find() else {
            self.release(Held::Deferred);
            if !self.lease.is_held() {
                self.signals.set_wanted(!self.reports.is_empty());
            }
            return None;
        };
        Some(match found {
            Found::Read(id, range) => {
                self.lent = Some(id);
                Event::Frame(id, self.link(id)?.inbox.bytes(range).into())
            }
            Found::Stored(id, range) => {
                self.lent = Some(id);
                Event::Frame(id, self.link(id)?.store.bytes(range).into())
            }
            Found::Other(event) => event,
        })
    }

    #[inline]
    fn find(&mut self) -> Option<Found> {
        let mut looked = Looked::Nowhere;
        let mut reads = 0;
        loop {
            if let Some(id) = self.current {
                let frame = self.link(id).and_then(Link::next_frame);
                self.after_records(id);
                if let Some(range) = frame {
                    return Some(Found::Read(id, range));
                }
                self.current = None;
                self.settle(id);
            }
            if !self.reports.is_empty()
                && let Some(found) = self.next_report()
            {
                return Some(found);
            }
            if !self.waiting.is_empty() {
                self.resume_requests();
            }
            self.release(Held::Burst);
            while self.readable.is_empty() && looked != Looked::Everywhere {
                self.counts.looks += 1;
                looked = match looked {
                    Looked::Nowhere if self.look_at_favourite() => Looked::Everywhere,
                    Looked::Nowhere => Looked::AtFavourite,
                    Looked::AtFavourite | Looked::Everywhere => {
                        self.look();
                        Looked::Everywhere
                    }
                };
            }
            // A flood of requests, which make no event, must not keep the program here.
            if reads == READS_PER_LOOK {
                return None;
            }
            reads += 1;
            let id = *self.readable.front()?;
            if let Some(found) = self.read(id) {
                return Some(found);
            }
        }
    }

    /// Reads from the first of the readable links, or invites the core to.
    #[inline]
    fn read(&mut self, id: LinkId) -> Option<Found> {
        let was_offered = self.offered.take() == Some(id);
        let Some(link) = self.link(id).filter(|link| link.end.is_none()) else {
            self.note_read(id, None);
            return None;
        };
        if let Some(bulk) = link.inbox.bulk().filter(|_| !was_offered && link.closed.is_none()) {
            let (header, _) = Payload::from(&bulk.header[..]).words()?;
            self.offered = Some(id);
            return Some(Found::Other(Event::Bulk(id, header, bulk.left)));
        }
        let filled = link.read();
        self.note_read(id, filled);
        None
    }

    pub(crate) fn receive_bulk(&mut self, id: LinkId, sink: Room<'_>) -> usize {
        // The control thread may have read on since the offer.
        if sink.is_empty() || self.offered.take_if(|offered| *offered == id).is_none() {
            return 0;
        }
        let Some(link) = self.link(id) else { return 0 };
        let (landed, filled) = link.read_bulk(sink);
        self.note_read(id, filled);
        landed
    }

    /// Takes the first of the readable links out of their queue, or puts it last if it may have more.
    #[inline]
    fn note_read(&mut self, id: LinkId, filled: Option<Filled>) {
        self.readable.pop_front();
        if let Some(link) = self.link(id) {
            link.is_readable = false;
        }
        let Some(filled) = filled else { return };
        self.current = Some(id);
        self.counts.reads += 1;
        if self.counts.reads.is_multiple_of(READS_PER_LOOK) && self.links.len() > 1 {
            self.look();
        }
        if filled == Filled::Wholly {
            self.note_readable(id);
        }
        self.favour(id, 1);
        self.note_use(Instant::now());
    }

    #[cold]
    fn next_report(&mut self) -> Option<Found> {
        while let Some(report) = self.reports.pop_front() {
            match report {
                Report::Connected(connection) => {
                    return Some(Found::Other(Event::Connected(connection)));
                }
                Report::Stored(id) => {
                    let Some(link) = self.link(id) else { continue };
                    if let Some(range) = link.store.pop() {
                        self.reports.push_front(Report::Stored(id));
                        // The control thread must not go on storing what the program is here to read.
                        self.note_use(Instant::now());
                        return Some(Found::Stored(id, range));
                    }
                    link.is_paused = false;
                    self.settle(id);
                }
                Report::Lost(id) => {
                    let open = self.link(id).filter(|link| link.closed.is_none());
                    if let Some(reason) = open.and_then(|link| link.end.clone()) {
                        return Some(Found::Other(Event::Lost(id, reason)));
                    }
                }
            }
        }
        None
    }

    /// Comes before the last pass that precedes a sleep.
    pub(crate) fn arm(&mut self) {
        self.release(Held::Nothing);
        self.has_news = false;
    }

    pub(crate) fn sleep(&mut self) -> Sleep {
        self.watch_all();
        if self.has_news || !self.reports.is_empty() || self.current.is_some() {
            Sleep::No
        } else {
            Sleep::Soundly
        }
    }
}
