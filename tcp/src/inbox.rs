//! Reads a link's stream, and cuts it into records.

use std::ops::Range;

use matchwire_transport::{Room, wireup::Stream};
use rustix::{
    io::Result,
    net::{self, RecvFlags},
};

use crate::{
    record::{self, HEADER, Kind, PREFIX},
    socket,
};

/// The bytes before the first that is read. A piece of a bulk frame has its header put back in front of it.
const HEADROOM: usize = 32;
/// What one read asks for. It is little after a bulk frame, so that most of the next goes straight to its sink, and
/// grows while reads are full, so that a burst of short frames takes few.
const SHORTEST_READ: usize = 5 << 10;
const LONGEST_READ: usize = 256 << 10;

pub(crate) enum Item {
    /// A whole frame's place in the buffer.
    Frame(Range<usize>),
    /// The place in the buffer of a bulk frame's header, followed by some of its payload.
    Piece(Range<usize>),
    Ping,
    Pong,
    Goodbye,
    Evicted,
    Malformed,
}

/// A bulk frame whose payload has not all been read.
#[derive(Clone, Copy)]
pub(crate) struct Bulk {
    pub(crate) header: [u8; HEADER],
    pub(crate) left: usize,
}

pub(crate) struct Inbox {
    buffer: Vec<u8>,
    /// What has been read and not yet given out.
    start: usize,
    end: usize,
    read_size: usize,
    /// The length of the record at `start`, if it is known to be incomplete.
    needed: usize,
    bulk: Option<Bulk>,
}

/// What came of a read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Filled {
    /// The stream has ended.
    Nothing,
    Partly,
    /// There may be more to read.
    Wholly,
}

fn filled(count: usize, asked: usize) -> Filled {
    match count {
        0 => Filled::Nothing,
        _ if count < asked => Filled::Partly,
        _ => Filled::Wholly,
    }
}

impl Inbox {
    pub(crate) fn new() -> Self {
        Self {
            buffer: Vec::new(),
            start: HEADROOM,
            end: HEADROOM,
            read_size: SHORTEST_READ,
            needed: 0,
            bulk: None,
        }
    }

    #[inline]
    pub(crate) fn bytes(&self, range: Range<usize>) -> &[u8] {
        &self.buffer[range]
    }

    /// The bulk frame that the stream is in the middle of, once [`next`](Self::next) has nothing more.
    #[inline]
    pub(crate) fn bulk(&self) -> Option<Bulk> {
        self.bulk
    }

    /// The next record among the bytes that have been read. That may overwrite the one before.
    #[inline]
    pub(crate) fn next(&mut self) -> Option<Item> {
        let unread = self.buffer.get(self.start..self.end).filter(|unread| !unread.is_empty())?;
        if self.bulk.is_some() {
            return self.next_piece();
        }
        let Some((kind, len)) = record::parse(*unread.first_chunk()?) else {
            return Some(Item::Malformed);
        };
        let body = self.start + PREFIX;
        let len_here = if kind == Kind::Bulk { HEADER } else { len };
        if unread.len() < PREFIX + len_here {
            self.needed = PREFIX + len_here;
            return None;
        }
        self.start = body + len_here;
        match kind {
            Kind::Frame => Some(Item::Frame(body..body + len)),
            Kind::Bulk => {
                self.bulk =
                    Some(Bulk { header: *self.buffer[body..].first_chunk()?, left: len - HEADER });
                self.read_size = SHORTEST_READ;
                self.next_piece()
            }
            Kind::Ping => Some(Item::Ping),
            Kind::Pong => Some(Item::Pong),
            Kind::Evicted => Some(Item::Evicted),
            Kind::Goodbye => Some(Item::Goodbye),
        }
    }

    fn next_piece(&mut self) -> Option<Item> {
        let Bulk { header, left } = self.bulk.filter(|_| self.start < self.end)?;
        let first = self.start - HEADER;
        let len = left.min(self.end - self.start);
        self.buffer[first..self.start].copy_from_slice(&header);
        self.start += len;
        self.advance_bulk(len);
        Some(Item::Piece(first..self.start))
    }

    fn advance_bulk(&mut self, len: usize) {
        self.bulk = self
            .bulk
            .map(|bulk| Bulk { left: bulk.left - len, ..bulk })
            .filter(|bulk| bulk.left > 0);
    }

    /// Moves what is unread to the front, and returns room for `len` more bytes.
    #[inline]
    fn room(&mut self, len: usize) -> &mut [u8] {
        if self.start > HEADROOM {
            self.buffer.copy_within(self.start..self.end, HEADROOM);
            self.end -= self.start - HEADROOM;
            self.start = HEADROOM;
        }
        if self.buffer.len() < self.end + len {
            self.buffer.resize(self.end + len, 0);
        }
        &mut self.buffer[self.end..self.end + len]
    }

    #[inline]
    pub(crate) fn fill(&mut self, stream: &Stream) -> Result<Filled> {
        let awaited = self.bulk.map_or(self.needed, |bulk| bulk.left.min(LONGEST_READ));
        let asked = self.read_size.max(awaited);
        let (count, _) = net::recv(stream, self.room(asked), RecvFlags::empty())?;
        self.end += count;
        self.needed = 0;
        if count == asked && self.bulk.is_none() {
            self.read_size = LONGEST_READ.min(4 * self.read_size);
        }
        Ok(filled(count, asked))
    }

    /// Reads the next bytes of a bulk frame into `sink`, and if they are its last, the start of what follows.
    /// Returns how many the sink has got. Nothing may be unread.
    pub(crate) fn fill_sink(&mut self, stream: &Stream, sink: Room<'_>) -> Result<(usize, Filled)> {
        let left = self.bulk.map_or(0, |bulk| bulk.left);
        let len = left.min(sink.len());
        let after = if len == left { self.read_size } else { 0 };
        let sink = sink.range(0, len).expect("the length is at most the sink's");
        let count = socket::scatter(stream, sink, self.room(after))?;
        let landed = count.min(len);
        self.end += count - landed;
        self.advance_bulk(landed);
        Ok((landed, filled(count, len + after)))
    }

    /// Leaves the buffer, with the frames that have been given out, in `other`, and goes on in what that was.
    pub(crate) fn swap_buffer(&mut self, other: &mut Vec<u8>) {
        std::mem::swap(&mut self.buffer, other);
        let unread = other.get(self.start..self.end).unwrap_or_default();
        self.start = HEADROOM;
        self.end = HEADROOM;
        self.room(unread.len()).copy_from_slice(unread);
        self.end += unread.len();
    }

    /// Frees the buffer if nothing in it is unread.
    pub(crate) fn shrink(&mut self) {
        if self.start == self.end {
            *self = Self { bulk: self.bulk, ..Self::new() };
        }
    }
}
