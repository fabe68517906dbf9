//! The reasons for which a key does not admit an access.

#![forbid(unsafe_code)]

use crate::{Error, ErrorKind, Peer, conn::Connections};

/// A reply carries its number, or 0 for none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u64)]
pub(super) enum Denial {
    Revoked = 1,
    OutOfRange = 2,
    Misaligned = 3,
    NoRight = 4,
    NoSuchAtomics = 5,
    NodeOnly = 6,
    Poisoned = 7,
    NicFailed = 8,
    ForAnother = 9,
}

impl Denial {
    /// The error of an access to a segment of `owner`.
    #[cold]
    pub(super) fn error(self, conn: &Connections, owner: Peer) -> Error {
        let (kind, why) = match self {
            Self::Revoked => (ErrorKind::Revoked, "the key has been revoked, or was never granted"),
            Self::OutOfRange => (ErrorKind::OutOfRange, "it is outside the key's range"),
            Self::Misaligned => (ErrorKind::Misaligned, "its elements are not whole and aligned"),
            Self::NoRight => (ErrorKind::Forbidden, "the key does not have the right to it"),
            Self::NoSuchAtomics => {
                (ErrorKind::Forbidden, "the segment does not allow such atomics")
            }
            Self::NodeOnly => {
                (ErrorKind::Forbidden, "the segment is reachable only within its node")
            }
            Self::ForAnother => (ErrorKind::Forbidden, "the key was granted to another peer"),
            Self::NicFailed => (ErrorKind::System, "its device failed the atomic"),
            Self::Poisoned => {
                (ErrorKind::Poisoned, "a peer was lost in the middle of an accumulate on it")
            }
        };
        let name = conn.name(owner);
        Error::new(kind, format_args!("an access to a segment of {name} failed: {why}"))
            .with_peer(owner)
    }
}
