//! Compares an inbox, which reads a stream in pieces, with a reading of the whole.

use matchwire_transport::{Room, wireup::Stream};

use crate::{
    inbox::{Inbox, Item},
    record::{self, HEADER, Kind, PREFIX},
};

/// The records, each with its bytes, and `None` for one that is malformed.
#[derive(Default, PartialEq)]
struct Transcript(Vec<(Option<Kind>, Vec<u8>)>);

impl Transcript {
    /// Pieces with one header are joined, since they may be cut anywhere.
    fn add_piece(&mut self, header: &[u8], payload: &[u8]) {
        match self.0.last_mut() {
            Some((Some(Kind::Bulk), bytes)) if bytes.starts_with(header) => bytes.extend(payload),
            _ if payload.is_empty() => {}
            _ => self.0.push((Some(Kind::Bulk), [header, payload].concat())),
        }
    }

    fn of_whole(mut stream: &[u8]) -> Self {
        let mut transcript = Self::default();
        while let Some((&prefix, rest)) = stream.split_first_chunk::<PREFIX>() {
            let Some((kind, len)) = record::parse(prefix) else {
                transcript.0.push((None, Vec::new()));
                break;
            };
            let (body, rest) = rest.split_at(len.min(rest.len()));
            if kind == Kind::Bulk && body.len() >= HEADER {
                transcript.add_piece(&body[..HEADER], &body[HEADER..]);
            } else if body.len() == len {
                transcript.0.push((Some(kind), body.to_vec()));
            }
            stream = rest;
        }
        transcript
    }

    /// Takes what has been read, and returns false once that is malformed.
    fn drain(&mut self, inbox: &mut Inbox) -> bool {
        while let Some(item) = inbox.next() {
            match item {
                Item::Frame(range) => self.0.push((Some(Kind::Frame), inbox.bytes(range).to_vec())),
                Item::Piece(range) => {
                    let (header, payload) = inbox.bytes(range).split_at(HEADER);
                    self.add_piece(header, payload);
                }
                Item::Ping => self.0.push((Some(Kind::Ping), Vec::new())),
                Item::Pong => self.0.push((Some(Kind::Pong), Vec::new())),
                Item::Evicted => self.0.push((Some(Kind::Evicted), Vec::new())),
                Item::Goodbye => self.0.push((Some(Kind::Goodbye), Vec::new())),
                Item::Malformed => {
                    self.0.push((None, Vec::new()));
                    return false;
                }
            }
        }
        true
    }
}

/// Each cut tells how many bytes arrive next, and by its lowest bits what is done to the inbox meanwhile.
pub fn records(stream: &[u8], cuts: &[u16]) {
    let [writer, reader] = Stream::pair();
    let mut inbox = Inbox::new();
    let mut found = Transcript::default();
    let mut cuts = cuts.iter().map(|&cut| usize::from(cut));
    let mut rest = stream;
    'stream: while !rest.is_empty() {
        let cut = cuts.next().unwrap_or(usize::from(u16::MAX));
        let len = rest.len().min(cut / 4 + 1);
        rest = &rest[rustix::io::write(&writer, &rest[..len]).unwrap()..];
        loop {
            let read = match inbox.bulk().filter(|_| cut % 4 == 0) {
                Some(bulk) => {
                    let mut sink = vec![0; len];
                    let read = inbox.fill_sink(&reader, Room::from(&mut sink[..]));
                    read.map(|(landed, _)| found.add_piece(&bulk.header, &sink[..landed]))
                }
                None => inbox.fill(&reader).map(drop),
            };
            if cut % 4 == 1 {
                inbox.swap_buffer(&mut Vec::new());
            }
            if !found.drain(&mut inbox) {
                break 'stream;
            }
            if cut % 4 == 2 {
                inbox.shrink();
            }
            if read.is_err() {
                break;
            }
        }
    }
    assert!(found == Transcript::of_whole(stream));
}
