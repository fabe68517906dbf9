//! The description of an operation, and the options that every kind has.

use super::{
    Claim,
    action::{Recv, RecvClaimed, RecvMany, Send},
};
use crate::{Channel, Counter, Envelope, Level, Match, Peer, Sink, Source, Tag};

/// An action, a buffer and options. It does nothing until an [`Endpoint`](crate::Endpoint) runs it.
///
/// Its constructors are the whole vocabulary: messages, one-sided operations and collectives. Options
/// are chained by name.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// # let peer = ep.me();
/// let private = Channel::new(3);
/// ep.run(Op::send(peer, 7, "hello").data(99).channel(private)).0?;
///
/// let (outcome, bytes) = ep.run(Op::recv(Match::tag(7).channel(private), Fresh::<u8>::new()));
/// assert_eq!((outcome?.data(), &bytes[..]), (99, &b"hello"[..]));
/// # Ok::<(), matchwire::Error>(())
/// ```
#[doc(alias = "work request", alias = "WR")]
#[derive(Clone, Debug)]
#[must_use = "an operation does nothing until it is run or posted"]
pub struct Op<A, B> {
    pub(super) action: A,
    pub(super) buffer: B,
    pub(super) options: Options,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Options {
    pub(super) token: u64,
    pub(super) counter: Option<Counter>,
    /// The counter that it waits for, and the threshold.
    pub(super) trigger: Option<(Counter, u64)>,
    pub(super) is_queued: bool,
}

impl<B: Source> Op<Send, B> {
    /// Sends `source` to `peer`.
    #[inline(always)]
    pub fn send(peer: Peer, tag: impl Into<Tag>, source: B) -> Self {
        let envelope = Envelope { peer, tag: tag.into(), ..Envelope::NULL };
        Self::new(Send { envelope, level: Level::Reusable }, source)
    }

    /// Completes at `level`, and not as soon as the buffer is reusable.
    #[doc(alias = "ssend")]
    #[inline(always)]
    pub fn until(mut self, level: Level) -> Self {
        self.action.level = level;
        self
    }

    /// Attaches 64 bits that the receiver finds in [`Envelope::data`].
    #[inline(always)]
    pub fn data(mut self, data: u64) -> Self {
        self.action.envelope.data = data;
        self
    }

    /// Sends on `channel` instead of the default one.
    #[inline(always)]
    pub fn channel(mut self, channel: Channel) -> Self {
        self.action.envelope.channel = channel;
        self
    }
}

impl<B: Sink> Op<Recv, B> {
    /// Receives the oldest message that `selector` matches into `sink`.
    #[inline(always)]
    pub fn recv(selector: Match, sink: B) -> Self {
        Self::new(Recv(selector), sink)
    }
}

impl<B: Sink> Op<RecvClaimed, B> {
    /// Receives a claimed message into `sink`.
    #[doc(alias = "mrecv")]
    pub fn recv_claimed(claim: Claim, sink: B) -> Self {
        Self::new(RecvClaimed(claim), sink)
    }
}

impl<B: Sink> Op<RecvMany, B> {
    /// A persistent receive, to be [posted](crate::Endpoint::post). It packs matching messages into
    /// `sink` until fewer than `min_free` bytes are left, or none. Each starts at a multiple of 8 bytes.
    /// One that is longer than the room left is truncated, so make `min_free` the longest that can come.
    /// An empty `sink` takes empty messages until it is cancelled.
    ///
    /// Each message has a [`Completion`](crate::Completion) of its own, and can be read at once
    /// through [`Endpoint::packed`](crate::Endpoint::packed). The final one returns the buffer.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// # let peer = ep.me();
    /// ep.post(Op::recv_many(Match::any(), vec![0u8; 4096], 256))?;
    /// for word in ["one", "two"] {
    ///     ep.send(peer, 1, word)?;
    ///     let event = ep.wait_next()?;
    ///     assert_eq!(ep.packed(&event)?, word.as_bytes());
    /// }
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    #[doc(alias = "FI_MULTI_RECV")]
    pub fn recv_many(selector: Match, sink: B, min_free: usize) -> Self {
        Self::new(RecvMany { selector, min_free }, sink)
    }
}

impl<A, B> Op<A, B> {
    #[inline(always)]
    pub(super) fn new(action: A, buffer: B) -> Self {
        Self { action, buffer, options: Options::default() }
    }

    /// Attaches a number that comes back in [`Completion::token`](crate::Completion::token).
    #[doc(alias = "wr_id", alias = "user data")]
    #[inline(always)]
    pub fn token(mut self, token: u64) -> Self {
        self.options.token = token;
        self
    }

    /// Has it wait in a queue, and not be refused, beyond the limit on the open sends to one peer or on the pending
    /// one-sided operations. It keeps its place in their order.
    ///
    /// ```
    /// # use matchwire::*;
    /// let (mut ep, _) = Builder::new().set("max_pending", 1).set("one_sided", "emulated").init()?;
    /// let segment = ep.alloc_segment(8, Sharing::new())?;
    /// let key = ep.grant(&segment, .., Rights::ALL)?;
    /// let word = ep.attach(&key)?.at(0);
    /// for _ in 0..100 {
    ///     ep.post(Op::fetch_op(word.clone(), 1u64, Reduce::Sum).queued())?;
    /// }
    /// ep.flush(Flush::All)?;
    /// assert_eq!(segment.load::<u64>(0)?, 100);
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    #[inline(always)]
    pub fn queued(mut self) -> Self {
        self.options.is_queued = true;
        self
    }

    /// Gives the buffer back.
    pub fn into_buffer(self) -> B {
        self.buffer
    }
}
