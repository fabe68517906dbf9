//! What a link's stream is made of: records, each a prefix of one word and then its bytes.

/// A length of 32 bits, and then a kind of 32.
pub(crate) const PREFIX: usize = 8;
/// The three words that start every frame.
pub(crate) const HEADER: usize = 24;
pub(crate) const MAX_FRAME: usize = HEADER + (64 << 10);

#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub(crate) enum Kind {
    Frame = 1,
    /// A frame of any length, whose payload may be given to the core in pieces, or read straight into its sink.
    Bulk = 2,
    /// Asks whether the peer still has the link. Its answer also hastens TCP's acknowledgement.
    Ping = 3,
    Pong = 4,
    /// The sender has ended the link, and has not died.
    Goodbye = 5,
    /// The sender has ended the link, because its program has cut the receiver off.
    Evicted = 6,
}

#[inline]
pub(crate) fn prefix(kind: Kind, len: usize) -> u64 {
    (kind as u64) << 32 | len as u64
}

/// The kind and the length of the record that starts with these bytes.
#[inline]
pub(crate) fn parse(prefix: [u8; PREFIX]) -> Option<(Kind, usize)> {
    let word = u64::from_le_bytes(prefix);
    let kind = Kind::from_repr((word >> 32) as u32)?;
    let len = word as u32 as usize;
    let is_possible = match kind {
        Kind::Frame => len <= MAX_FRAME,
        Kind::Bulk => len > HEADER,
        Kind::Ping | Kind::Pong | Kind::Goodbye | Kind::Evicted => len == 0,
    };
    is_possible.then_some((kind, len))
}
