//! The bytes that a link has accepted and its socket has not: frames that are held, and what found no room.

use matchwire_transport::{Payload, Replies, Room, wireup::Stream};
use rustix::{
    io::{Errno, Result},
    net::{self, SendFlags},
};

use crate::{
    record::{Kind, MAX_FRAME, PREFIX, prefix},
    socket,
};

#[derive(Default)]
pub(crate) struct Outbox {
    /// Its length only grows, so that no room need be cleared twice.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// How many bytes the socket has taken in all.
    written: u64,
    /// Where in the stream the last frame ends.
    frames_end: u64,
}

impl Outbox {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.end - self.start
    }

    /// Room for the next `len` bytes.
    #[inline]
    fn room(&mut self, len: usize) -> Room<'_> {
        if self.buffer.len() < self.end + len {
            self.make_room(len);
        }
        Room::from(&mut self.buffer[self.end..self.end + len])
    }

    #[cold]
    fn make_room(&mut self, len: usize) {
        if self.start >= self.len() {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= std::mem::take(&mut self.start);
        }
        self.buffer.resize(self.buffer.len().max((self.end + len).next_power_of_two()), 0);
    }

    #[inline]
    fn end_frame(&mut self) {
        self.frames_end = self.written + self.len() as u64;
    }

    /// Adds a record that has no bytes.
    pub(crate) fn signal(&mut self, kind: Kind) {
        self.room(PREFIX).put_words(&[prefix(kind, 0)]);
        self.end += PREFIX;
    }

    /// Adds all of a frame but its payload, which [`append`](Self::append) or [`gather`](Self::gather) must add.
    #[inline]
    pub(crate) fn begin(&mut self, kind: Kind, header: &[u64; 3], payload_len: usize) {
        let [first, second, third] = *header;
        let words = [prefix(kind, size_of_val(header) + payload_len), first, second, third];
        self.room(size_of_val(&words)).put_words(&words);
        self.end += size_of_val(&words);
    }

    #[inline]
    pub(crate) fn append(&mut self, payload: Payload<'_>) {
        self.room(payload.len()).copy_from(payload);
        self.end += payload.len();
        self.end_frame();
    }

    /// Writes what is here and then a payload from where that is, and copies what the socket does not take.
    pub(crate) fn gather(&mut self, stream: &Stream, payload: Payload<'_>) -> Result<()> {
        let count = or_none(socket::gather(stream, &self.buffer[self.start..self.end], payload))?;
        let of_payload = count.saturating_sub(self.len());
        self.consume(count - of_payload);
        self.written += of_payload as u64;
        self.append(
            payload
                .range(of_payload as u64, payload.len() - of_payload)
                .expect("it is the payload's end"),
        );
        Ok(())
    }

    /// Writes as much as the socket takes.
    #[inline]
    pub(crate) fn flush(&mut self, stream: &Stream) -> Result<()> {
        if self.len() > 0 {
            let count = or_none(net::send(
                stream,
                &self.buffer[self.start..self.end],
                SendFlags::NOSIGNAL,
            ))?;
            self.consume(count);
        }
        Ok(())
    }

    #[inline]
    fn consume(&mut self, count: usize) {
        self.written += count as u64;
        self.start += count;
        if self.start == self.end {
            self.clear();
        }
    }

    pub(crate) fn clear(&mut self) {
        self.start = 0;
        self.end = 0;
    }

    /// Whether the peer's machine has every frame.
    pub(crate) fn is_delivered(&mut self, stream: &Stream) -> bool {
        if self.frames_end > 0
            && self.written.saturating_sub(socket::unacknowledged(stream)) >= self.frames_end
        {
            self.frames_end = 0;
        }
        self.frames_end == 0
    }

    /// Frees the buffer if it is empty.
    pub(crate) fn shrink(&mut self) {
        if self.len() == 0 {
            self.buffer = Vec::new();
        }
    }
}

/// A socket that has no room has taken nothing.
#[inline]
fn or_none(written: Result<usize>) -> Result<usize> {
    match written {
        Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => Ok(0),
        other => other,
    }
}

impl Replies for Outbox {
    fn reply(&mut self, len: usize, fill: &mut dyn FnMut(Room<'_>) -> Option<usize>) {
        let room = self.room(PREFIX + len.min(MAX_FRAME)).put_words(&[0]);
        if let Some(used) = fill(room) {
            self.room(PREFIX + used).put_words(&[prefix(Kind::Frame, used)]);
            self.end += PREFIX + used;
            self.end_frame();
        }
    }
}
