//! The frames: three header words, then fixed fields of one word each, then data.
//!
//! The first word holds the kind, the flags and the channel, above 16 bits that belong to the shm ring.

#![forbid(unsafe_code)]

use matchwire_transport::Payload;

use crate::{Channel, Envelope, Level, Peer, Tag};

/// The kinds of frame. *Args* are the header's two words, and *fields* the words that start the payload. A send
/// id or a receive id is the id of that request at its own end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub(crate) enum Kind {
    /// A whole eager message that needs no FIN. Args: tag, header data.
    Eager = 0,
    /// The first fragment of any other eager message. Args: tag, header data. Fields: send id, length.
    EagerFirst = 1,
    /// The next fragment of the eager message that was last begun.
    EagerMiddle = 2,
    /// RTS (ready to send), which starts a rendezvous. Args: tag, header data. Fields: send id, length, and
    /// with [`Flags::RKEY`] an rkey and an address.
    Rts = 3,
    /// CTS (clear to send), which asks for the data in frames. Args: send id, receive id. Field: length.
    Cts = 4,
    /// The next bytes that a CTS asked for. Arg: receive id.
    Data = 5,
    /// FIN: the message has been delivered or matched, as its sender asked. Args: send id, and for a
    /// rendezvous the bytes taken.
    Fin = 6,
    /// Offers the sender the second half of a copy into the mapped sink. Args: send id, receive id. Fields:
    /// rkey, address, length.
    CoopCopy = 7,
    /// The sender has copied the half that `CoopCopy` offered. Arg: receive id.
    CoopCopyDone = 8,
    /// Asks that a message never be matched. Arg: send id.
    Cancel = 9,
    /// The message will never be matched, because it was cancelled or [`Flags::REFUSED`]. Arg: send id.
    Cancelled = 10,
    /// Gives credit for eager messages. Arg: bytes.
    Credit = 11,
    /// Asks for credit. Arg: the bytes that the next message needs.
    AskCredit = 12,
    /// Asks an idle peer to give up its credit.
    RecallCredit = 13,
    /// Answers `RecallCredit`. Arg: the bytes given up.
    ReturnCredit = 14,
    /// A fragment of an emulated one-sided operation, as `rma/wire.rs` lays it out. Args: key id, the
    /// origin's id for the access.
    RmaFragment = 15,
    /// The next bytes that an emulated operation has fetched. Args: the origin's id for the access, and a
    /// denial or zero.
    RmaReply = 16,
    /// The sender's NIC is about to use a key's MR. Arg: key id.
    MrAttach = 17,
    /// A key's MR is about to be deregistered. Arg: key id.
    Revoke = 18,
    /// The sender's NIC has finished with a key's MR. Arg: key id.
    RevokeAck = 19,
    /// News of a group, as the collective layer lays it out.
    Group = 20,
    /// Asks for a sign that the peer would deal with a request now. Arg: the [`Errand`](super::Errand).
    Ping = 21,
    /// Answers `Ping`. Arg: the ping's `Errand`.
    Pong = 22,
    /// The sender has taken a message back, and sends no more of it. A receive that it had matched is posted
    /// again. Arg: send id.
    Withdraw = 23,
    /// Acknowledges `Withdraw`: no later frame names that send. Arg: send id.
    Withdrawn = 24,
    /// The sender is closing. With [`Flags::LAST`] it has started all its messages. Otherwise the args and
    /// one field sum up the channels and tags of those that it has not.
    Shutdown = 25,
    /// The first bytes of the message whose RTS has just gone, on a byte stream. They land if the CTS says
    /// [`Flags::EXPECTED`] and asks for the whole message, and are otherwise dropped. Arg: send id.
    EarlyData = 26,
    /// Gives the sender room to write the next piece of a message to. Args: send id, receive id. Fields: the
    /// length to move, the piece's offset and length, an rkey and an address.
    Grant = 27,
    /// A message's bytes are in place up to the end of a piece. Args: receive id, that end.
    Written = 28,
    /// A receive that is sent ahead, for its sender to match, as `tag/wire.rs` lays it out.
    Advert = 29,
    /// Gives header credit, and voids every `Want`. Arg: a count, which may be zero.
    Headers = 30,
    /// Asks a peer that lacks header credit for the first message that it holds and that matches, whenever it has
    /// one. Args: tag, the bits to ignore.
    Want = 31,
    /// Answers `Want`. It is an RTS with one more field first: the bits that the `Want` ignored.
    Offer = 32,
    /// Takes the message that was offered, or leaves it in its place. Arg: send id.
    Verdict = 33,
    /// Asks for the verdict on an offer that is being kept for a probe.
    RecallOffer = 34,
    /// A closing sender holds no message for any `Want`. Arg: how many of those it has had since `Headers`.
    Exhausted = 35,
    /// Asks for a number on the receiver's board. Arg: its key.
    ReadBoard = 36,
    /// Answers `ReadBoard`. Args: the key, the number.
    BoardValue = 37,
}

bitflags::bitflags! {
    /// The bits of a header's first word that qualify its kind.
    #[derive(Clone, Copy)]
    pub(crate) struct Flags: u64 {
        /// The send completes at [`Level::Delivered`].
        const DELIVERED = 1 << 24;
        /// The send completes at [`Level::Matched`].
        const MATCHED = 1 << 25;
        /// The RTS tells where its data is registered.
        const RKEY = 1 << 26;
        /// On `Credit`: there is less than was asked for. On `Cancelled`: the receiver has refused the message.
        const REFUSED = 1 << 27;
        /// This `Credit` answers `AskCredit`.
        const ANSWER = 1 << 28;
        /// On `Cts`, with the same bit: the receive was posted before the RTS came.
        const EXPECTED = 1 << 28;
        /// The last reply to an `RmaFragment`, the last `Shutdown`, or a CTS that follows grants.
        const LAST = 1 << 29;
        /// The message was refused because its group has been dropped, and not because of a close.
        const GROUP_DROPPED = 1 << 30;
        /// The sender of the RTS may take the message back until the last byte has left.
        const WITHDRAWABLE = 1 << 31;
        /// On `Want` and `Offer`: it is for a probe that the program may or may not repeat.
        const POLLED = 1 << 27;
        /// On `Want`: it goes before those that wait.
        const URGENT = 1 << 28;
        /// On `Verdict`: the message has been taken.
        const ACCEPTED = 1 << 28;
        /// On `Verdict`: the `Want` stands.
        const STILL_WANTED = 1 << 29;
    }
}

const KIND_SHIFT: u32 = 16;
const CHANNEL_SHIFT: u32 = 32;

#[derive(Clone, Copy)]
pub(crate) struct Header {
    /// The kind, the flags and the channel.
    descriptor: u64,
    arguments: [u64; 2],
}

impl Header {
    pub(crate) const BYTES: usize = 24;

    #[inline(always)]
    pub(crate) fn new(kind: Kind, arguments: [u64; 2]) -> Self {
        Self { descriptor: (kind as u64) << KIND_SHIFT, arguments }
    }

    /// The header of a kind that has one argument.
    #[inline(always)]
    pub(crate) fn with_arg(kind: Kind, subject: u64) -> Self {
        Self::new(kind, [subject, 0])
    }

    /// The header of a kind that has no argument.
    #[inline(always)]
    pub(crate) fn without_args(kind: Kind) -> Self {
        Self::new(kind, [0, 0])
    }

    /// The header of a frame that starts a message.
    #[inline(always)]
    pub(crate) fn of_message(kind: Kind, envelope: &Envelope) -> Self {
        Self::new(kind, [envelope.tag.bits(), envelope.data]).on_channel(envelope.channel)
    }

    #[inline(always)]
    pub(crate) fn on_channel(mut self, channel: Channel) -> Self {
        self.descriptor |= u64::from(channel.bits()) << CHANNEL_SHIFT;
        self
    }

    #[inline(always)]
    pub(crate) fn with(mut self, flag: Flags, is_set: bool) -> Self {
        self.descriptor |= if is_set { flag.bits() } else { 0 };
        self
    }

    pub(crate) fn with_level(self, level: Level) -> Self {
        self.with(Flags::DELIVERED, level == Level::Delivered)
            .with(Flags::MATCHED, level == Level::Matched)
    }

    #[inline(always)]
    pub(crate) fn from_words([descriptor, first, second]: [u64; 3]) -> Self {
        Self { descriptor, arguments: [first, second] }
    }

    #[inline(always)]
    pub(crate) fn to_words(self) -> [u64; 3] {
        let [first, second] = self.arguments;
        [self.descriptor, first, second]
    }

    #[inline(always)]
    pub(crate) fn is(self, kind: Kind) -> bool {
        (self.descriptor >> KIND_SHIFT) as u8 == kind as u8
    }

    pub(crate) fn kind(self) -> Option<Kind> {
        Kind::from_repr((self.descriptor >> KIND_SHIFT) as u8)
    }

    pub(crate) fn has(self, flag: Flags) -> bool {
        self.descriptor & flag.bits() != 0
    }

    #[inline(always)]
    pub(crate) fn arguments(self) -> [u64; 2] {
        self.arguments
    }

    /// The argument of a kind that has one.
    #[inline(always)]
    pub(crate) fn arg(self) -> u64 {
        let [subject, _] = self.arguments;
        subject
    }

    #[inline(always)]
    pub(crate) fn channel(self) -> Channel {
        Channel::from_bits((self.descriptor >> CHANNEL_SHIFT) as u32)
    }

    pub(crate) fn level(self) -> Level {
        if self.has(Flags::MATCHED) {
            Level::Matched
        } else if self.has(Flags::DELIVERED) {
            Level::Delivered
        } else {
            Level::Reusable
        }
    }

    /// The envelope of the message of `len` bytes that it starts.
    #[inline(always)]
    pub(crate) fn envelope(self, peer: Peer, len: usize) -> Envelope {
        let [tag, data] = self.arguments;
        Envelope { peer, tag: Tag::new(tag), data, len, channel: self.channel() }
    }
}

/// A frame that has arrived.
#[derive(Clone, Copy)]
pub(crate) struct Frame<'a> {
    pub(crate) peer: Peer,
    pub(crate) header: Header,
    pub(crate) payload: Payload<'a>,
}

impl Frame<'_> {
    /// Takes the next `N` fields from the payload.
    pub(crate) fn fields<const N: usize>(&mut self) -> Result<[u64; N], Violation> {
        let (fields, rest) = self.payload.words().ok_or(Violation::WRONG_LENGTH)?;
        self.payload = rest;
        Ok(fields)
    }

    /// The envelope of the message that it starts, whose length the peer has given as `len`.
    pub(crate) fn envelope(&self, len: u64) -> Result<Envelope, Violation> {
        let len = isize::try_from(len).map_err(|_| Violation("it gave an impossible length"))?;
        Ok(self.header.envelope(self.peer, len as usize))
    }
}

/// Why a frame costs its sender the connection.
#[derive(Clone, Copy)]
pub(crate) struct Violation(pub(crate) &'static str);

impl Violation {
    pub(crate) const WRONG_LENGTH: Self = Self("it sent a frame of the wrong length");
    pub(crate) const UNKNOWN_REQUEST: Self =
        Self("it named an operation that expects no such frame");
}

/// A control frame, such as a CTS or a FIN. It needs no eager credit, and goes ahead of data.
#[derive(Clone, Copy)]
pub(crate) struct Control {
    pub(super) header: Header,
    fields: [u64; Self::MAX_FIELDS],
    field_count: u8,
}

impl Control {
    pub(crate) const MAX_FIELDS: usize = 5;

    pub(crate) fn new<const N: usize>(header: Header, given: [u64; N]) -> Self {
        const { assert!(N <= Self::MAX_FIELDS) };
        Self::of_slice(header, &given)
    }

    /// Panics if there are more than [`MAX_FIELDS`](Self::MAX_FIELDS).
    #[inline]
    pub(crate) fn of_slice(header: Header, given: &[u64]) -> Self {
        let mut fields = [0; _];
        fields[..given.len()].copy_from_slice(given);
        Self { header, fields, field_count: given.len() as u8 }
    }

    pub(super) fn fields(&self) -> &[u64] {
        &self.fields[..self.field_count.into()]
    }
}

impl From<Header> for Control {
    fn from(header: Header) -> Self {
        Self::new(header, [])
    }
}
