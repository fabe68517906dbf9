//! The description of an operation, and how the engine comes to accept one.

use std::{fmt, mem::ManuallyDrop};

use super::{
    Claim,
    action::{Action, Recv, RecvClaimed, RecvMany, Send},
};
use crate::{
    Buffer, Channel, Envelope, Error, Level, Match, OpId, Peer, Sink, Source, Tag,
    engine::{Engine, Owner},
    memory::Lent,
};

/// An action, a buffer and options. It does nothing until an [`Endpoint`](crate::Endpoint) runs it.
#[derive(Clone, Debug)]
#[must_use = "an operation does nothing until it is run or posted"]
pub struct Op<A, B> {
    pub(super) action: A,
    pub(super) buffer: B,
    pub(super) token: u64,
}

impl<B: Source> Op<Send, B> {
    /// Sends `source` to `peer`.
    #[inline(always)]
    pub fn send(peer: Peer, tag: impl Into<Tag>, source: B) -> Self {
        let envelope = Envelope { peer, tag: tag.into(), ..Envelope::NULL };
        Self { action: Send { envelope, level: Level::Reusable }, buffer: source, token: 0 }
    }

    /// Completes at `level`, and not as soon as the buffer is reusable.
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
        Self { action: Recv(selector), buffer: sink, token: 0 }
    }
}

impl<B: Sink> Op<RecvClaimed, B> {
    /// Receives a claimed message into `sink`.
    pub fn recv_claimed(claim: Claim, sink: B) -> Self {
        Self { action: RecvClaimed(claim), buffer: sink, token: 0 }
    }
}

impl<B: Sink> Op<RecvMany, B> {
    /// A persistent receive, to be [posted](crate::Endpoint::post). It packs matching messages into
    /// `sink` until fewer than `min_free` bytes are left. Each starts at a multiple of 8 bytes and
    /// takes at least 8; one that is longer than the room left is truncated.
    ///
    /// Each message has a [`Completion`](crate::Completion) of its own, and can be read at once
    /// through [`Endpoint::packed`](crate::Endpoint::packed). The final one returns the buffer.
    pub fn recv_many(selector: Match, sink: B, min_free: usize) -> Self {
        Self { action: RecvMany { selector, min_free }, buffer: sink, token: 0 }
    }
}

impl<A, B> Op<A, B> {
    /// Attaches a number that comes back in [`Completion::token`](crate::Completion::token).
    #[inline(always)]
    pub fn token(self, token: u64) -> Self {
        Self { token, ..self }
    }

    /// Gives the buffer back.
    pub fn into_buffer(self) -> B {
        self.buffer
    }
}

/// What became of an operation that was accepted.
pub(super) enum Accepted {
    /// It is over, and took no slot. Its buffer was only borrowed.
    Done(Envelope),
    Started(u32),
}

impl Accepted {
    /// The id of an operation that owns its buffer, and so always has a slot.
    pub(super) fn id(self, e: &Engine) -> OpId {
        match self {
            Self::Done(_) => unreachable!("an owned buffer is kept in a slot"),
            Self::Started(index) => e.ops[index].id,
        }
    }
}

impl<A: Action, B: Buffer> Op<A, B> {
    /// Starts the operation. Unless it is done, the caller must keep its buffer's borrow in force
    /// until it has ended.
    #[inline(always)]
    pub(super) fn accept(
        self,
        e: &mut Engine,
        owner: Owner,
        may_spin: bool,
    ) -> Result<(Accepted, B::Loan), Refused<Self>> {
        let refusal = self.buffer.check(A::WRITES).and_then(|()| e.ops.check_room());
        let refusal = refusal.and_then(|()| self.action.check(e, self.buffer.contiguous_len()));
        let checked = match refusal {
            Ok(checked) => checked,
            Err(error) => return Err(Refused { op: self, error }),
        };
        let Lent { span, held, loan } = self.buffer.lend();
        // Kept out of unwinding's sight, so that it vanishes when the buffer is only borrowed.
        let held = ManuallyDrop::new(held);
        let done = self.action.at_once(e, &span, may_spin);
        if let (Some(envelope), None, Owner::Private) = (done, &*held, owner) {
            return Ok((Accepted::Done(envelope), loan));
        }
        let index = e.ops.open(owner, span, ManuallyDrop::into_inner(held));
        if owner == Owner::Queue {
            e.ops[index].token = self.token;
        }
        match done {
            Some(envelope) => {
                e.ops[index].envelope = envelope;
                e.ops.finish(index);
            }
            None => self.action.start(e, index, checked),
        }
        Ok((Accepted::Started(index), loan))
    }
}

/// An operation that was not accepted, whole, with the reason. `?` turns it into its [`Error`].
pub struct Refused<O> {
    pub(super) op: O,
    pub(super) error: Error,
}

impl<O> Refused<O> {
    /// Why it was refused.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The operation, to try again or to take the buffer from.
    pub fn into_op(self) -> O {
        self.op
    }
}

impl<O> From<Refused<O>> for Error {
    fn from(refused: Refused<O>) -> Self {
        refused.error
    }
}

impl<O> fmt::Display for Refused<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<O> fmt::Debug for Refused<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<O> std::error::Error for Refused<O> {}
