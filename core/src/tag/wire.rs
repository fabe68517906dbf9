//! The frames of the rendezvous protocol that have more than one value.

use matchwire_transport::RemoteAddr;

use crate::{
    Channel, Envelope, Level,
    conn::{Blocked, Control, Flags, Frame, Header, Kind, LinkTx, Violation},
    matching::Pattern,
};

/// The most `EarlyData` of one message. It is also the most that is sent in vain if the receive is not posted.
pub(super) const EARLY_BYTES: usize = 1 << 20;

/// RTS (ready to send): what a sender tells of a message whose data it keeps.
#[derive(Clone, Copy)]
pub(super) struct Rts {
    /// The sender's request.
    pub(super) send: u64,
    /// Where the data is, if the receiver may map or read it.
    pub(super) source: Option<RemoteAddr>,
    pub(super) level: Level,
    /// Whether the sender may take the message back even once it has matched.
    pub(super) is_withdrawable: bool,
}

impl Rts {
    /// Sends it, as an `Offer` if it answers a want.
    #[inline]
    pub(super) fn write(
        self,
        tx: &mut LinkTx<'_>,
        envelope: &Envelope,
        want: Option<Want>,
    ) -> Result<(), Blocked> {
        let header =
            Header::of_message(if want.is_some() { Kind::Offer } else { Kind::Rts }, envelope)
                .with_level(self.level)
                .with(Flags::RKEY, self.source.is_some())
                .with(Flags::WITHDRAWABLE, self.is_withdrawable)
                .with(Flags::POLLED, want.is_some_and(|want| want.is_polled));
        let (_, _, ignore) = want.map(|want| want.pattern.parts()).unwrap_or_default();
        let RemoteAddr { rkey, addr } = self.source.unwrap_or_default();
        let fields = [ignore, self.send, envelope.len as u64, rkey, addr];
        let end = if self.source.is_some() { 5 } else { 3 };
        tx.write_fields(header, &fields[usize::from(want.is_none())..end])
    }

    pub(super) fn decode(mut frame: Frame<'_>) -> Result<(Envelope, Self), Violation> {
        let [send, len] = frame.fields()?;
        let is_withdrawable = frame.header.has(Flags::WITHDRAWABLE);
        let mut source = None;
        if frame.header.has(Flags::RKEY) {
            let [rkey, addr] = frame.fields()?;
            // The data of a message that can be withdrawn leaves only in its sender's own frames.
            source = (!is_withdrawable).then_some(RemoteAddr { rkey, addr });
        }
        let rts = Self { send, source, level: frame.header.level(), is_withdrawable };
        Ok((frame.envelope(len)?, rts))
    }
}

/// CTS (clear to send): asks for the first `len` bytes of a message, in `Data` frames.
#[derive(Clone, Copy)]
pub(super) struct Cts {
    pub(super) send: u64,
    pub(super) receive: u64,
    pub(super) len: u64,
    /// Whether the receive was posted before the RTS came.
    pub(super) was_expected: bool,
    /// Whether it asks only for the bytes that no grant has covered.
    pub(super) follows_grants: bool,
}

impl Cts {
    pub(super) fn encode(self) -> Control {
        let header = Header::new(Kind::Cts, [self.send, self.receive]);
        Control::new(
            header.with(Flags::EXPECTED, self.was_expected).with(Flags::LAST, self.follows_grants),
            [self.len],
        )
    }

    pub(super) fn decode(mut frame: Frame<'_>) -> Result<Self, Violation> {
        let [send, receive] = frame.header.arguments();
        let [len] = frame.fields()?;
        Ok(Self {
            send,
            receive,
            len,
            was_expected: frame.header.has(Flags::EXPECTED),
            follows_grants: frame.header.has(Flags::LAST),
        })
    }
}

/// Offers to let a sender copy the second half of `len` bytes into the receiver's mapped sink.
#[derive(Clone, Copy)]
pub(super) struct CoopCopy {
    pub(super) send: u64,
    pub(super) receive: u64,
    pub(super) sink: RemoteAddr,
    pub(super) len: u64,
}

impl CoopCopy {
    /// Where the second half of `len` bytes starts: at a cache line.
    pub(super) fn middle(len: usize) -> usize {
        (len / 2) & !63
    }

    pub(super) fn encode(self) -> Control {
        let header = Header::new(Kind::CoopCopy, [self.send, self.receive]);
        Control::new(header, [self.sink.rkey, self.sink.addr, self.len])
    }

    pub(super) fn decode(mut frame: Frame<'_>) -> Result<Self, Violation> {
        let [send, receive] = frame.header.arguments();
        let [rkey, addr, len] = frame.fields()?;
        Ok(Self { send, receive, sink: RemoteAddr { rkey, addr }, len })
    }
}

/// Room for the piece of a message that starts at `offset`.
#[derive(Clone, Copy)]
pub(super) struct Grant {
    pub(super) send: u64,
    pub(super) receive: u64,
    /// The bytes to move in all.
    pub(super) len: u64,
    pub(super) offset: u64,
    pub(super) piece: u64,
    pub(super) place: RemoteAddr,
}

impl Grant {
    pub(super) fn encode(self) -> Control {
        let header = Header::new(Kind::Grant, [self.send, self.receive]);
        Control::new(header, [self.len, self.offset, self.piece, self.place.rkey, self.place.addr])
    }

    pub(super) fn decode(mut frame: Frame<'_>) -> Result<Self, Violation> {
        let [send, receive] = frame.header.arguments();
        let [len, offset, piece, rkey, addr] = frame.fields()?;
        Ok(Self { send, receive, len, offset, piece, place: RemoteAddr { rkey, addr } })
    }
}

/// The header of a frame that carries a pattern, but for its source.
fn header_of(kind: Kind, pattern: &Pattern) -> Header {
    let (channel, bits, ignore) = pattern.parts();
    Header::new(kind, [bits, ignore]).on_channel(Channel::from_bits(channel))
}

fn pattern_in(header: Header) -> Pattern {
    let [bits, ignore] = header.arguments();
    Pattern::new(header.channel().bits(), None, bits, ignore)
}

/// A posted receive that is sent ahead. Of the sender's messages that its receiver had not seen, it takes the first
/// that matches it and no older advert.
#[derive(Clone, Copy)]
pub(super) struct Advert {
    pub(super) pattern: Pattern,
    pub(super) receive: u64,
    /// Its number among the peer's adverts.
    pub(super) slot: u8,
    /// A bit for the slot of each earlier advert whose receive is still posted.
    pub(super) live: u32,
    pub(super) eager_seen: u64,
    pub(super) rts_seen: u64,
    pub(super) sink: RemoteAddr,
    pub(super) room: u64,
    /// Where it is claimed.
    pub(super) words: RemoteAddr,
}

impl Advert {
    pub(super) fn write(&self, tx: &mut LinkTx<'_>) -> Result<(), Blocked> {
        let Self { receive, eager_seen, rts_seen, sink, room, words, .. } = *self;
        let slots = u64::from(self.live) << 32 | u64::from(self.slot);
        let fields = [
            receive, slots, eager_seen, rts_seen, sink.rkey, sink.addr, room, words.rkey,
            words.addr,
        ];
        tx.write_fields(header_of(Kind::Advert, &self.pattern), &fields)
    }

    pub(super) fn decode(mut frame: Frame<'_>) -> Result<Self, Violation> {
        let [receive, slots, eager_seen, rts_seen] = frame.fields()?;
        let [rkey, addr, room] = frame.fields()?;
        let sink = RemoteAddr { rkey, addr };
        let [rkey, addr] = frame.fields()?;
        Ok(Self {
            pattern: pattern_in(frame.header),
            receive,
            slot: (slots % crate::conn::ADVERTS as u64) as u8,
            live: (slots >> 32) as u32,
            eager_seen,
            rts_seen,
            sink,
            room,
            words: RemoteAddr { rkey, addr },
        })
    }
}

/// What a receive or a probe wants of a peer that holds its messages.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Want {
    pub(super) pattern: Pattern,
    /// Whether it is for a probe that the program may or may not repeat.
    pub(super) is_polled: bool,
}

impl Want {
    pub(super) fn header(self) -> Header {
        header_of(Kind::Want, &self.pattern).with(Flags::POLLED, self.is_polled)
    }

    pub(super) fn decode(header: Header) -> Self {
        Self { pattern: pattern_in(header), is_polled: header.has(Flags::POLLED) }
    }

    /// Takes the one that an `Offer` answers from its frame, which is then as an RTS's.
    pub(super) fn of_offer(frame: &mut Frame<'_>) -> Result<Self, Violation> {
        let [ignore] = frame.fields()?;
        let pattern = Pattern::new(frame.header.channel().bits(), None, frame.header.arg(), ignore);
        Ok(Self { pattern, is_polled: frame.header.has(Flags::POLLED) })
    }
}
