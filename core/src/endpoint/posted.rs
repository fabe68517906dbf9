//! Operations that own their buffers, and end in the completion queue.

use super::{
    Completion, Endpoint, Op, Refused,
    action::Action,
    blocking::{wait_for, wait_for_any},
    op::Caller,
};
use crate::{
    Deadline, Error, OpId, OwnedBuffer, Result,
    engine::{Engine, Owner, Slot, progress, wait},
    memory::{Owned, Shape},
    protocol::{cancel, local, trigger},
};

fn find(e: &Engine, id: OpId) -> Result<u32> {
    let index = e.ops.find(id).filter(|&index| e.ops[index].owner == Owner::Queue);
    index.ok_or_else(|| {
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
        Ok(op.accept(self.engine(), Caller::Queue)?.0.id())
    }

    /// The oldest completion, if there is one now.
    pub fn poll(&mut self) -> Option<Completion> {
        let e = self.engine();
        if e.ops.next_completion().is_none() {
            progress::advance(e);
        }
        Completion::next(&mut e.ops)
    }

    /// The final completion of one operation, if it has ended.
    pub fn test(&mut self, id: OpId) -> Result<Option<Completion>> {
        let e = self.engine();
        let index = find(e, id)?;
        if !e.ops.is_finished(index) {
            progress::advance(e);
        }
        Ok(e.ops.is_finished(index).then(|| Completion::collect(&mut e.ops, index)))
    }

    /// Waits for the final completion of one operation. How that ended is in
    /// [`Completion::result`]; an error here means that `id` names no posted operation.
    pub fn wait(&mut self, id: OpId) -> Result<Completion> {
        self.wait_timeout(id, Deadline::NEVER)
    }

    /// Like [`wait`](Self::wait), with a deadline that leaves the operation running.
    pub fn wait_timeout(&mut self, id: OpId, deadline: impl Into<Deadline>) -> Result<Completion> {
        let e = self.engine();
        let index = find(e, id)?;
        let ended = wait_for(e, index, deadline.into());
        ended.then(|| Completion::collect(&mut e.ops, index)).ok_or(Error::TIMED_OUT)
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
        let e = self.engine();
        let position = wait_for_any(e, ids, deadline.into(), |e, &id| find(e, id).map(Some))?;
        Ok(Completion::collect(&mut e.ops, ids[position].index()))
    }

    /// Waits for the oldest completion. Fails at once if no operation is posted.
    pub fn wait_next(&mut self) -> Result<Completion> {
        self.wait_next_timeout(Deadline::NEVER)
    }

    /// Like [`wait_next`](Self::wait_next), with a deadline that leaves the operations running.
    pub fn wait_next_timeout(&mut self, deadline: impl Into<Deadline>) -> Result<Completion> {
        let e = self.engine();
        let (awaited, deadline) = (e.ops.expected_completions(), deadline.into());
        if awaited == 0 {
            return Err(Error::invalid("there is no operation to wait for"));
        }
        if e.ops.next_completion().is_none() && !e.local_ops.is_empty() {
            e.local_ops.retain(|&id| e.ops.find_unfinished(id).is_some());
            let locals: Vec<_> = e.local_ops.iter().filter_map(|&id| find(e, id).ok()).collect();
            local::before_waiting(e, &locals, awaited, deadline == Deadline::NEVER);
        }
        wait::until(e, deadline, |e| e.ops.next_completion().is_some());
        Completion::next(&mut e.ops).ok_or(Error::TIMED_OUT)
    }

    /// Asks for a posted operation to be cancelled; its completion tells whether it was.
    ///
    /// A receive is cancelled if it has not matched, and leaves its buffer untouched. A send is
    /// cancelled if it has not completed and no receive or claim has taken it, which the receiving
    /// endpoint decides when it next makes progress. A one-sided operation is cancelled if none of it
    /// has been done or sent, and a put that notifies also while only its notice is left. Cancelling a
    /// collective that has not ended fails it, and its group, on every member.
    pub fn cancel(&mut self, id: OpId) {
        let e = self.engine();
        let is_posted = |slot: &Slot| slot.owner == Owner::Queue || slot.owner == Owner::Abandoned;
        if let Some(index) = e.ops.find(id).filter(|&index| is_posted(&e.ops[index])) {
            cancel::request(e, index);
            trigger::fire(e);
        }
    }

    /// One message of a [persistent receive](Op::recv_many), while the endpoint holds the buffer.
    /// After the final completion has been collected, and for a segment, which gives no
    /// references, use [`Completion::packed_range`].
    pub fn packed(&self, event: &Completion) -> Option<&[u8]> {
        let (e, range) = (&**self.engine, event.packed_range()?);
        let slot = &e.ops[find(e, event.id()).ok()?];
        // An event from another endpoint could name any operation here.
        let is_owned = matches!(slot.held.as_ref()?.buffer, Owned::Vec(_) | Owned::Buf(_));
        if !is_owned || !matches!(slot.span.shape, Shape::Aliased) {
            return None;
        }
        let bytes = slot.span.bytes()?.range(range.start as u64, range.len())?;
        // SAFETY: the bytes are in a buffer that the endpoint owns, and that only its own calls
        // write to. It is borrowed for as long as the slice is.
        Some(unsafe { std::slice::from_raw_parts(bytes.ptr, bytes.len) })
    }
}
