//! What a rank that has begun to close may still send.
//!
//! A closing rank waits for its open sends for as long as their receivers are alive. One of those may itself
//! be waiting for a message that will now never be sent. So, like TCP's half-close, a `Shutdown` frame
//! follows the last message that the closing rank starts, and fails the receives that none has matched.

#![forbid(unsafe_code)]

use super::{Connections, Control, Flags, Frame, Header, Kind, Link, Violation};
use crate::{Envelope, Error, ErrorKind, Peer, Result, matching::Pattern};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shutdown {
    /// It starts no more messages.
    Complete,
    /// It starts only the messages of triggered sends, the notices of puts, and those that lack header credit.
    Except(Labels),
}

/// Sums up some messages by the channel and tag of one, and the bits in which the others differ.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Labels {
    channel: u32,
    channel_varies: u32,
    tag: u64,
    tag_varies: u64,
}

impl Labels {
    pub(crate) fn of(envelope: &Envelope) -> Self {
        let channel = envelope.channel.bits();
        Self { channel, channel_varies: 0, tag: envelope.tag.bits(), tag_varies: 0 }
    }

    pub(crate) fn include(&mut self, envelope: &Envelope) {
        self.channel_varies |= self.channel ^ envelope.channel.bits();
        self.tag_varies |= self.tag ^ envelope.tag.bits();
    }
}

impl Shutdown {
    /// This notice, widened to allow for one more message with this envelope.
    pub(crate) fn allowing(self, envelope: &Envelope) -> Self {
        let Self::Except(mut labels) = self else { return Self::Except(Labels::of(envelope)) };
        labels.include(envelope);
        Self::Except(labels)
    }

    /// Whether a message that matches `pattern` may yet be started.
    pub(crate) fn may_send(&self, pattern: &Pattern) -> bool {
        let Self::Except(labels) = self else { return false };
        let (channel, tag, ignore) = pattern.parts();
        (channel ^ labels.channel) & !labels.channel_varies == 0
            && (tag ^ labels.tag) & !(ignore | labels.tag_varies) == 0
    }

    pub(crate) fn encode(self) -> Control {
        match self {
            Self::Complete => Header::without_args(Kind::Shutdown).with(Flags::LAST, true).into(),
            Self::Except(labels) => {
                let header = Header::new(Kind::Shutdown, [labels.tag, labels.tag_varies]);
                let channels = u64::from(labels.channel_varies) << 32 | u64::from(labels.channel);
                Control::new(header, [channels])
            }
        }
    }

    pub(crate) fn decode(mut frame: Frame<'_>) -> Result<Self, Violation> {
        if frame.header.has(Flags::LAST) {
            return Ok(Self::Complete);
        }
        let [tag, tag_varies] = frame.header.arguments();
        let [channels] = frame.fields()?;
        let channel_varies = (channels >> 32) as u32;
        Ok(Self::Except(Labels { channel: channels as u32, channel_varies, tag, tag_varies }))
    }
}

impl Link {
    /// Whether the peer has begun to close.
    #[inline]
    pub(crate) fn is_closing(&self) -> bool {
        self.shutdown.is_some()
    }

    /// Whether it has, and has no more messages to start.
    #[inline]
    pub(crate) fn is_shut_down(&self) -> bool {
        self.shutdown == Some(Shutdown::Complete)
    }
}

impl Connections {
    /// Notes a peer's `Shutdown`, and returns the error of what it will not send. There is none if the peer
    /// had shut down completely before.
    pub(crate) fn note_shutdown(&mut self, peer: Peer, shutdown: Shutdown) -> Option<Error> {
        let link = self.link_mut(peer).filter(|link| !link.is_shut_down())?;
        link.shutdown = Some(shutdown);
        link.update_immediate_limit();
        if shutdown == Shutdown::Complete {
            self.peers.note_shut_down();
        }
        self.tell_launcher_of_loss(peer);
        Some(self.closing_error(peer))
    }

    fn closing_error(&self, peer: Peer) -> Error {
        let name = self.name(peer);
        let text =
            format_args!("{name} is lost: it is closing its endpoint, and sends nothing more");
        Error::new(ErrorKind::PeerLost, text).with_peer(peer)
    }

    /// [Watches](Self::watch) a peer, and also fails if it is closing and `matters` says so of that.
    #[inline]
    fn watch_closing(&mut self, peer: Peer, matters: impl FnOnce(Shutdown) -> bool) -> Result<()> {
        self.watch(peer)?;
        if self.link(peer).and_then(|link| link.shutdown).is_some_and(matters) {
            return Err(self.closing_error(peer));
        }
        Ok(())
    }

    /// Watches a peer, and also fails if it has shut down completely.
    pub(crate) fn watch_destination(&mut self, peer: Peer) -> Result<()> {
        self.watch_closing(peer, |shutdown| shutdown == Shutdown::Complete)
    }

    /// Watches a peer, and also fails if it will start no message that matches `pattern`.
    pub(crate) fn watch_source(&mut self, peer: Peer, pattern: &Pattern) -> Result<()> {
        self.watch_closing(peer, |shutdown| !shutdown.may_send(pattern))
    }

    /// Watches a peer, and also fails if it has begun to close, and so is about to revoke its keys.
    pub(crate) fn watch_owner(&mut self, peer: Peer) -> Result<()> {
        self.watch_closing(peer, |_| true)
    }

    /// Whether every other rank of the job is closing or lost. It connects to the first that may be neither.
    pub(crate) fn are_all_ranks_closing(&mut self) -> bool {
        (0..self.peers.ranks() as usize).all(|rank| {
            let peer = self.peers.handle(rank);
            peer == self.me() || self.watch_owner(peer).is_err()
        })
    }

    /// Whether the job has several ranks, and all the others have closed or are lost.
    ///
    /// One peer that may still send is proof enough that they have not. So a rank that has none connects to
    /// the next rank of its job, and moves on only when that one is lost.
    #[cold]
    pub(crate) fn have_all_ranks_gone(&mut self) -> bool {
        while let Some(next) = self.peers.first_rank_not_gone() {
            if self.watch_destination(next).is_ok() {
                return false;
            }
            self.peers.note_rank_gone();
        }
        self.peers.ranks() > 1
    }
}
