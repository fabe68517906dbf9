//! What a runtime needs that keeps requests and threads of its own, as an MPI library does.

use std::task::Waker;

use super::{
    Endpoint, Op, Refused,
    accept::{Accepted, Caller},
    action::Single,
};
use crate::{Buffer, Deadline, Envelope, OpId, OwnedBuffer, RawBuf, Result};

/// What [`Endpoint::issue`] has made of an operation.
#[derive(Debug)]
#[must_use = "a posted operation has a completion to collect"]
pub enum Issued<B> {
    /// It has succeeded, and this is its buffer. It has no completion.
    Done(Envelope, B),
    /// It is as [`post`](Endpoint::post) leaves it.
    Posted(OpId),
}

/// An operation from [`Endpoint::post_silently`]. Its record stays in use until it is concluded or announced.
#[derive(Debug)]
#[must_use = "it must be concluded or announced"]
pub struct Silent(OpId);

impl Endpoint {
    /// Does an operation that needs no waiting, such as a short send or a direct put, but never a collective. A receive
    /// spins for a few microseconds. Without an envelope it has had no effect, and any other way of running it tells
    /// whether it is refused.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// let send = || Op::send(world.peer(0), 1, b"hi");
    /// if ep.try_at_once(send()).is_none() {
    ///     ep.run(send()).0?;
    /// }
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    #[inline(always)]
    pub fn try_at_once<A: Single, B: Buffer + Copy>(&mut self, op: Op<A, B>) -> Option<Envelope> {
        op.do_at_once(self.worker())
    }

    /// Starts an operation whose end is not announced in the completion queue, which is the cheapest way to have many
    /// under way.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// let mut word = 0u64;
    /// // SAFETY: `word` is left alone until the receive has ended.
    /// let sink = unsafe { RawBuf::new((&raw mut word).cast(), 8) };
    /// let receive = ep.post_silently(Op::recv(Match::tag(1), sink))?;
    /// ep.send(ep.me(), 1, &[7u64])?;
    /// ep.wait_for_silent(&receive, Deadline::NEVER);
    /// if ep.try_conclude(&receive).is_none() {
    ///     let id = ep.announce(receive, 0);
    ///     ep.wait(id)?.result()?;
    /// }
    /// assert_eq!(word, 7);
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    #[inline(always)]
    pub fn post_silently<A: Single>(&mut self, op: Op<A, RawBuf>) -> Result<Silent> {
        match op.accept(self.worker(), Caller::Silent, Deadline::NEVER) {
            Ok((accepted, _)) => Ok(Silent(accepted.id())),
            Err(refused) => Err(refused.error),
        }
    }

    /// Makes progress until it has ended, or returns false at the deadline.
    #[inline]
    pub fn wait_for_silent(&mut self, op: &Silent, deadline: impl Into<Deadline>) -> bool {
        let worker = self.worker();
        worker.requests().find(op.0).is_some_and(|index| worker.wait_for(index, deadline.into()))
    }

    /// Frees it and gives its envelope, if it has succeeded. Nothing more can then be done with it. It makes no progress.
    #[inline(always)]
    pub fn try_conclude(&mut self, op: &Silent) -> Option<Envelope> {
        self.worker().requests_mut().take_success(op.0)
    }

    /// Makes it a posted operation, which has a completion with this token, and can be cancelled.
    pub fn announce(&mut self, op: Silent, token: u64) -> OpId {
        let worker = self.worker();
        if let Some(index) = worker.requests().find(op.0) {
            worker.announce(index, token);
        }
        op.0
    }

    /// Like [`post`](Self::post), but an operation that can be done at once, such as a short send, takes no completion.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// let buffer = match ep.issue(Op::send(ep.me(), 1, vec![7u8]))? {
    ///     Issued::Done(_, buffer) => Some(buffer),
    ///     Issued::Posted(id) => ep.wait(id)?.take_vec(),
    /// };
    /// assert_eq!(buffer, Some(vec![7]));
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    #[inline(always)]
    pub fn issue<A: Single, B: OwnedBuffer>(
        &mut self,
        op: Op<A, B>,
    ) -> Result<Issued<B::Returned>, Refused<Op<A, B>>> {
        self.issue_for(op, false)
    }

    /// Issues an operation as [`issue`](Self::issue) does, for a caller that would wait for it next. It first spins for
    /// a few microseconds, as a blocking call does.
    #[inline(always)]
    pub fn issue_awaited<A: Single, B: OwnedBuffer>(
        &mut self,
        op: Op<A, B>,
    ) -> Result<Issued<B::Returned>, Refused<Op<A, B>>> {
        self.issue_for(op, true)
    }

    #[inline(always)]
    fn issue_for<A: Single, B: OwnedBuffer>(
        &mut self,
        op: Op<A, B>,
        will_wait: bool,
    ) -> Result<Issued<B::Returned>, Refused<Op<A, B>>> {
        let mut held = None;
        let caller = Caller::Issuer { will_wait };
        match op.accept_returning_buffer(self.worker(), caller, Deadline::NEVER, Some(&mut held))? {
            (Accepted::Done(envelope), loan) => {
                // SAFETY: these are the buffer's parts, and its operation has ended.
                Ok(Issued::Done(envelope, unsafe { B::reclaim(loan, held) }))
            }
            (Accepted::Started(id), _) => Ok(Issued::Posted(id)),
        }
    }

    /// Makes progress until there is a completion for [`poll`](Self::poll), a message has arrived that a probe could find,
    /// or the [waker](Self::waker) has been woken. Returns false if the deadline comes first.
    pub fn wait_for_event(&mut self, deadline: impl Into<Deadline>) -> bool {
        self.worker().wait_for_event(deadline.into())
    }

    /// Whether no [flush](Self::flush) would have anything to wait for or to report. A sequentially consistent
    /// [fence](std::sync::atomic::fence) then does all that it would.
    #[inline(always)]
    pub fn is_flushed(&self) -> bool {
        self.view().is_flushed()
    }

    /// The oldest completion, like [`poll`](Self::poll) but without making progress.
    #[must_use = "a completion holds its operation's outcome and buffer"]
    #[inline]
    pub fn next_completion(&mut self) -> Option<super::Completion> {
        super::Completion::next(self.worker().requests_mut())
    }

    /// With this, any thread can end a [`wait_for_event`](Self::wait_for_event), or else the next.
    ///
    /// ```
    /// # let (mut ep, _) = matchwire::init()?;
    /// let waker = ep.waker();
    /// std::thread::spawn(move || waker.wake());
    /// assert!(ep.wait_for_event(matchwire::Deadline::NEVER));
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    pub fn waker(&self) -> Waker {
        self.view().waker()
    }
}
