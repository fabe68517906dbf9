//! Operations that own their buffers, and end in the completion queue.

use super::{Completion, Endpoint, Op, Refused, accept::Caller, action::Action};
use crate::{
    Deadline, Error, Match, OpId, OwnedBuffer, Result,
    buffer::Owned,
    request::{Owner, RequestIndex, RequestTable},
};

/// The request of an operation whose final completion has yet to be collected.
fn find_posted(requests: &RequestTable, id: OpId) -> Result<RequestIndex> {
    let is_posted = |&index: &RequestIndex| matches!(requests[index].owner(), Owner::Queue { .. });
    requests.find(id).filter(is_posted).ok_or_else(|| {
        Error::invalid("the operation was not posted on this endpoint, or has been collected")
    })
}

impl Endpoint {
    /// Starts an operation. It ends in exactly one final [`Completion`], which holds its buffer
    /// whether it succeeded, failed or was cancelled.
    #[inline]
    pub fn post<A: Action, B: OwnedBuffer>(
        &mut self,
        op: Op<A, B>,
    ) -> Result<OpId, Refused<Op<A, B>>> {
        let (accepted, _) = op.accept(self.worker(), Caller::Queue, Deadline::NEVER)?;
        Ok(accepted.id())
    }

    /// The oldest completion, if there is one now.
    #[must_use = "a completion holds its operation's outcome and buffer"]
    #[doc(alias = "poll_cq", alias = "CQ")]
    pub fn poll(&mut self) -> Option<Completion> {
        let worker = self.worker();
        if worker.requests().next_completion().is_none() {
            worker.poll();
        }
        Completion::next(worker.requests_mut())
    }

    /// The final completion of one operation, if it has ended.
    #[doc(alias = "test")]
    pub fn try_wait(&mut self, id: OpId) -> Result<Option<Completion>> {
        let worker = self.worker();
        let index = find_posted(worker.requests(), id)?;
        if !worker.requests().is_finished(index) {
            worker.poll();
        }
        Ok(worker
            .requests()
            .is_finished(index)
            .then(|| Completion::collect(worker.requests_mut(), index)))
    }

    /// Waits for the final completion of one operation. How that ended is in
    /// [`Completion::result`]; an error here means that `id` names no posted operation.
    pub fn wait(&mut self, id: OpId) -> Result<Completion> {
        self.wait_timeout(id, Deadline::NEVER)
    }

    /// Like [`wait`](Self::wait), with a deadline that leaves the operation running.
    pub fn wait_timeout(&mut self, id: OpId, deadline: impl Into<Deadline>) -> Result<Completion> {
        let worker = self.worker();
        let index = find_posted(worker.requests(), id)?;
        if !worker.wait_for(index, deadline.into()) {
            return Err(Error::TIMED_OUT);
        }
        Ok(Completion::collect(worker.requests_mut(), index))
    }

    /// Waits for the final completion of any of `ids`.
    pub fn wait_any(&mut self, ids: &[OpId]) -> Result<Completion> {
        self.wait_any_timeout(ids, Deadline::NEVER)
    }

    /// Like [`wait_any`](Self::wait_any), with a deadline that leaves the operations running.
    pub fn wait_any_timeout(
        &mut self,
        ids: &[OpId],
        deadline: impl Into<Deadline>,
    ) -> Result<Completion> {
        let worker = self.worker();
        let find = |requests: &RequestTable, id| find_posted(requests, id).map(Some);
        let position = worker.wait_for_any(ids, deadline.into(), find)?;
        Ok(Completion::collect(worker.requests_mut(), ids[position].index()))
    }

    /// Waits for the oldest completion. Fails at once if no operation is posted.
    pub fn wait_next(&mut self) -> Result<Completion> {
        self.wait_next_timeout(Deadline::NEVER)
    }

    /// Like [`wait_next`](Self::wait_next), with a deadline that leaves the operations running.
    pub fn wait_next_timeout(&mut self, deadline: impl Into<Deadline>) -> Result<Completion> {
        let worker = self.worker();
        if worker.requests().expected_completions() == 0 {
            return Err(Error::invalid("there is no operation to wait for"));
        }
        worker.wait_for_completion(deadline.into());
        Completion::next(worker.requests_mut()).ok_or(Error::TIMED_OUT)
    }

    /// Asks for a posted operation to be cancelled; its completion tells whether it was.
    ///
    /// A receive is cancelled if it has not matched, and leaves its buffer untouched. A send is
    /// cancelled if it has not completed and no receive or claim has taken it, which the receiving
    /// endpoint decides when it next makes progress. A one-sided operation is cancelled if none of it
    /// has been done or sent, and a put that notifies also while only its notice is left. Cancelling a
    /// collective that has not ended fails it, and its group, on every member.
    ///
    /// A short send completes at once. To be able to take one back, post it
    /// [until](Op::until) it is [`Matched`](crate::Level::Matched).
    pub fn cancel(&mut self, id: OpId) {
        let worker = self.worker();
        if let Some(index) = worker.requests().find(id)
            && matches!(worker.requests()[index].owner(), Owner::Queue { .. } | Owner::Abandoned)
        {
            worker.cancel(index);
        }
    }

    /// The ranks that have not joined a posted collective or agreement, which goes on. It asks every member, and waits
    /// for their answers up to the `grace` setting.
    pub fn absent_members(&mut self, id: OpId) -> Result<Vec<usize>> {
        let worker = self.worker();
        let index = find_posted(worker.requests(), id)?;
        Ok(worker.absent_members(index))
    }

    /// Drops the oldest message that matches, now or when it comes, such as the reply to a request that has been
    /// abandoned. Its data is not fetched. If it is not to come after all, [`cancel`](Self::cancel) takes the id.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// # let server = ep.me();
    /// ep.discard_next(Match::tag(41).from(server))?;
    /// # ep.send(server, 41, b"too late")?;
    /// assert!(ep.try_probe(Match::any())?.is_none());
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    pub fn discard_next(&mut self, selector: Match) -> Result<OpId> {
        self.worker().discard_next(&selector)
    }

    /// One message of a [persistent receive](Op::recv_many), while the endpoint holds the buffer.
    ///
    /// It fails once the final completion has been collected, which [`wait`](Self::wait) can do ahead of
    /// the messages' own, and for a segment, which gives no references. Then use
    /// [`Completion::packed_range`].
    pub fn packed(&self, event: &Completion) -> Result<&[u8]> {
        let range = event.packed_range().ok_or_else(|| {
            Error::invalid("the completion is not a message of a persistent receive")
        })?;
        let requests = self.view().requests();
        let request = &requests[find_posted(requests, event.id())?];
        // An event from another endpoint could name any operation here.
        let buffer = request.held().as_ref().map(|held| &held.buffer);
        let is_readable = matches!(buffer, Some(Owned::Vec(_) | Owned::Buf(_) | Owned::Other(_)))
            && request.span.is_aliased();
        let all = request.span.payload().filter(|_| is_readable);
        let Some(message) = all.and_then(|all| all.range(range.start as u64, range.len())) else {
            let text = "the message is not in a buffer that this endpoint alone holds";
            return Err(Error::invalid(text));
        };
        let bytes = message.bytes();
        // SAFETY: the bytes are in a buffer that the endpoint owns, and that only its own calls
        // write to. It is borrowed for as long as the slice is.
        Ok(unsafe { std::slice::from_raw_parts(bytes.ptr, bytes.len) })
    }
}
