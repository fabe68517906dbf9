//! The one error type, and the kinds that a program can tell apart.

use std::{fmt, io, sync::Arc};

use crate::{Envelope, Peer};

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for a program to act on. The [`Error`] itself explains it to a person.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The operation was cancelled.
    Cancelled,
    /// A deadline passed. If that ended an operation, it had no effect on its peer: a message will not be
    /// delivered, and one that was coming goes to the next receive.
    TimedOut,
    /// A deadline passed after the operation had left and could no longer be taken back. It takes effect,
    /// whole, unless its peer is lost or refuses it.
    Unconfirmed,
    /// The message was longer than the buffer. It filled the buffer, and is consumed.
    /// [`Error::lengths`] has both lengths.
    Truncated,
    /// The peer died, closed, was disconnected or could not be connected to; or, for a receive from any
    /// source, nobody is left who could send.
    PeerLost,
    /// Nothing answered a [dial](crate::Endpoint::dial), or no provider connected. That may pass.
    Unreachable,
    /// What answered a [dial](crate::Endpoint::dial) has another secret or version, is no endpoint, or does not
    /// admit this one.
    Rejected,
    /// The endpoint has been closed, through another clone of its [`Handle`](crate::Handle).
    Closed,
    /// An access, a range or a layout reaches outside its key, segment or buffer.
    OutOfRange,
    /// Bytes that are to be taken as elements are not whole, aligned ones.
    Misaligned,
    /// The key or its segment does not allow the access.
    Forbidden,
    /// The key has been revoked.
    Revoked,
    /// A peer was lost while it held a segment's or a window's lock, so some elements may be half updated.
    Poisoned,
    /// Another member failed or gave up a collective, so its group can run no more.
    GroupFailed,
    /// The members called a collective with different lengths, roots or reductions, or called different
    /// ones. Their group can run no more.
    Mismatch,
    /// What a triggered operation waited for failed, so it never started.
    NotTriggered,
    /// Something is still in use. The call can succeed once it is not.
    Busy,
    /// The call cannot work with these arguments.
    InvalidInput,
    /// A setting has a value that it does not accept.
    InvalidSetting,
    /// A stated limit was reached. The call can succeed once earlier operations have ended.
    Limit,
    /// The system is out of memory or descriptors, or refused a call.
    System,
    /// The provider that was asked for cannot be used.
    Unavailable,
    /// The job could not be joined.
    Launcher,
    /// The endpoint closed with sends that had not reached their peer.
    Undelivered,
    /// A member has [revoked](crate::Op::revoke_group) the group.
    GroupRevoked,
    /// The other members of a group have gone on without this one, which is now cut off from them all.
    Excluded,
}

/// An error that names what failed, with which peer, and where possible the cure. Its wording may
/// change, so act on its [`kind`](Self::kind).
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// # let peer = ep.me();
/// ep.send(peer, 1, b"too long")?;
/// let error = ep.recv(Match::tag(1), &mut [0u8; 3]).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Truncated);
/// assert_eq!((error.peer(), error.lengths()), (Some(peer), Some((8, 3))));
/// # Ok::<(), matchwire::Error>(())
/// ```
#[derive(Clone)]
pub struct Error(Repr);

/// The outcomes that a healthy program meets all the time need no allocation.
#[derive(Clone)]
enum Repr {
    Cancelled,
    TimedOut,
    Detailed(Arc<Detail>),
}

#[derive(Clone)]
struct Detail {
    kind: ErrorKind,
    text: String,
    peer: Option<Peer>,
    envelope: Option<Envelope>,
    /// For a truncation, the bytes that the buffer took.
    kept: usize,
    /// For a truncation, the whole message, if the receive may yet be dropped and give it back.
    whole: Option<Box<[u8]>>,
    /// The ranks of a group that had not joined a collective by its deadline.
    absent: Vec<usize>,
    is_eviction: bool,
}

impl Detail {
    fn new(kind: ErrorKind, text: String) -> Self {
        Self {
            kind,
            text,
            peer: None,
            envelope: None,
            kept: 0,
            whole: None,
            absent: Vec::new(),
            is_eviction: false,
        }
    }

    fn into_error(self) -> Error {
        Error(Repr::Detailed(Arc::new(self)))
    }
}

impl Error {
    pub(crate) const CANCELLED: Self = Self(Repr::Cancelled);
    pub(crate) const TIMED_OUT: Self = Self(Repr::TimedOut);

    #[doc(hidden)]
    #[cold]
    pub fn new(kind: ErrorKind, text: impl fmt::Display) -> Self {
        Detail::new(kind, text.to_string()).into_error()
    }

    /// The loss of the peer with this name, which has cut this endpoint off.
    #[cold]
    pub(crate) fn evicted(name: &str) -> Self {
        let text = format!("{name} is lost: it disconnected this endpoint, which is evicted");
        Detail { is_eviction: true, ..Detail::new(ErrorKind::PeerLost, text) }.into_error()
    }

    /// The failure of a collective that these ranks of its group had not joined.
    #[cold]
    pub(crate) fn of_absent(kind: ErrorKind, text: String, absent: Vec<usize>) -> Self {
        Detail { absent, ..Detail::new(kind, text) }.into_error()
    }

    /// A failed system call, with the cure for the usual shortages.
    #[doc(hidden)]
    #[cold]
    pub fn system(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        matchwire_transport::Error::system(action, cause).into()
    }

    pub(crate) fn invalid(text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, text)
    }

    #[cold]
    pub(crate) fn truncated(envelope: Envelope, kept: usize, source: &str) -> Self {
        let Envelope { peer, tag, len, .. } = envelope;
        let text = format!(
            "the message from {source} with tag {tag} has {len} bytes, and the buffer took {kept}"
        );
        let detail = Detail::new(ErrorKind::Truncated, text);
        Detail { peer: Some(peer), envelope: Some(envelope), kept, ..detail }.into_error()
    }

    /// The error of an operation that had left when its deadline passed. `name` is the peer's.
    #[cold]
    pub(crate) fn unconfirmed(peer: Peer, name: &str) -> Self {
        let text = format_args!(
            "the deadline passed before {name} had confirmed the operation, which has left and will still take effect"
        );
        Self::new(ErrorKind::Unconfirmed, text).with_peer(peer)
    }

    pub(crate) fn with_whole_message(mut self, bytes: Box<[u8]>) -> Self {
        if let Repr::Detailed(detail) = &mut self.0 {
            Arc::make_mut(detail).whole = Some(bytes);
        }
        self
    }

    pub(crate) fn whole_message(&self) -> Option<&[u8]> {
        self.detail()?.whole.as_deref()
    }

    pub(crate) fn with_peer(mut self, peer: Peer) -> Self {
        if let Repr::Detailed(detail) = &mut self.0 {
            Arc::make_mut(detail).peer = Some(peer);
        }
        self
    }

    pub(crate) fn with_envelope(mut self, envelope: Envelope) -> Self {
        if let Repr::Detailed(detail) = &mut self.0 {
            Arc::make_mut(detail).envelope = Some(envelope);
        }
        self.with_peer(envelope.peer())
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        match &self.0 {
            Repr::Cancelled => ErrorKind::Cancelled,
            Repr::TimedOut => ErrorKind::TimedOut,
            Repr::Detailed(detail) => detail.kind,
        }
    }

    /// The peer that the error concerns, if it concerns one.
    pub fn peer(&self) -> Option<Peer> {
        self.detail()?.peer
    }

    /// The message that a failed receive had matched, and has consumed.
    pub fn envelope(&self) -> Option<Envelope> {
        self.detail()?.envelope
    }

    /// For a truncation, the bytes of the message and those of the buffer.
    pub fn lengths(&self) -> Option<(usize, usize)> {
        let detail = self.detail().filter(|detail| detail.kind == ErrorKind::Truncated)?;
        Some((detail.envelope?.len, detail.kept))
    }

    /// For a collective that has timed out, here or on another member, the ranks of its group that had not joined it.
    pub fn absent(&self) -> &[usize] {
        self.detail().map_or(&[], |detail| &detail.absent)
    }

    /// Whether the peer is lost because it has [disconnected](crate::Endpoint::disconnect) this endpoint, and not
    /// because it has closed or died.
    pub fn is_eviction(&self) -> bool {
        self.detail().is_some_and(|detail| detail.is_eviction)
    }

    fn detail(&self) -> Option<&Detail> {
        match &self.0 {
            Repr::Detailed(detail) => Some(detail),
            Repr::Cancelled | Repr::TimedOut => None,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match &self.0 {
            Repr::Cancelled => "the operation was cancelled",
            Repr::TimedOut => "the deadline passed",
            Repr::Detailed(detail) => &detail.text,
        })
    }
}

/// Readable, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind())
    }
}

impl std::error::Error for Error {}

#[doc(hidden)]
impl From<matchwire_transport::Error> for Error {
    #[cold]
    fn from(error: matchwire_transport::Error) -> Self {
        let kind = match error.kind() {
            matchwire_transport::ErrorKind::InvalidInput => ErrorKind::InvalidInput,
            matchwire_transport::ErrorKind::Limit => ErrorKind::Limit,
            matchwire_transport::ErrorKind::System => ErrorKind::System,
            matchwire_transport::ErrorKind::Unavailable => ErrorKind::Unavailable,
        };
        Self::new(kind, error)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::TimedOut | ErrorKind::Unconfirmed => io::ErrorKind::TimedOut,
            ErrorKind::PeerLost => io::ErrorKind::ConnectionAborted,
            ErrorKind::InvalidInput | ErrorKind::InvalidSetting => io::ErrorKind::InvalidInput,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
