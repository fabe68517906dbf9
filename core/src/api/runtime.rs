//! What a runtime needs that keeps requests and threads of its own, as an MPI library does.

use std::task::Waker;

use super::{
    Endpoint, Op, Refused,
    accept::{Accepted, Caller},
    action::Single,
};
use crate::{Deadline, Envelope, OpId, OwnedBuffer};

/// What [`Endpoint::issue`] has made of an operation.
#[derive(Debug)]
#[must_use = "a posted operation has a completion to collect"]
pub enum Issued<B> {
    /// It has succeeded, and this is its buffer. It has no completion.
    Done(Envelope, B),
    /// It is as [`post`](Endpoint::post) leaves it.
    Posted(OpId),
}

impl Endpoint {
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

    /// The same for a caller that would wait for it next. It first spins for a few microseconds, as a blocking call does.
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
