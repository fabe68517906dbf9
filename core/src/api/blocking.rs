//! Operations that have ended when their call returns.

use bytemuck::Pod;

use super::{
    Endpoint, Op,
    accept::{Accepted, Caller},
    action::{self, Single},
};
use crate::{
    BorrowedSink, Buffer, Deadline, Envelope, Fresh, Match, Peer, Result, Source, Tag,
    request::{Outcome, RequestIndex},
    unwind,
    worker::Worker,
};

impl Endpoint {
    /// Sends `source`, and returns once it can be used again. A long message waits for its receive.
    #[inline(always)]
    pub fn send(&mut self, peer: Peer, tag: impl Into<Tag>, source: impl Source) -> Result<()> {
        self.run(Op::send(peer, tag, source)).0.map(drop)
    }

    /// Like [`send`](Self::send), with a deadline as in [`run_timeout`](Self::run_timeout).
    pub fn send_timeout(
        &mut self,
        peer: Peer,
        tag: impl Into<Tag>,
        source: impl Source,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        self.run_timeout(Op::send(peer, tag, source), deadline).0.map(drop)
    }

    /// Receives the oldest message that matches into the start of `sink`, whose length does not change.
    /// A message has no type: its bytes are copied, and the envelope tells how many there were.
    ///
    /// Fails with [`Truncated`](crate::ErrorKind::Truncated) if there were too many, and with
    /// [`PeerLost`](crate::ErrorKind::PeerLost) if the source that it names is lost; or, if it names none,
    /// once every other rank of a job of several is, no other peer is connected, and the endpoint does not listen.
    #[inline(always)]
    pub fn recv(&mut self, selector: Match, sink: impl BorrowedSink) -> Result<Envelope> {
        self.run(Op::recv(selector, sink)).0
    }

    /// Like [`recv`](Self::recv), with a deadline as in [`run_timeout`](Self::run_timeout).
    pub fn recv_timeout(
        &mut self,
        selector: Match,
        sink: impl BorrowedSink,
        deadline: impl Into<Deadline>,
    ) -> Result<Envelope> {
        self.run_timeout(Op::recv(selector, sink), deadline).0
    }

    /// Receives the oldest message that matches into a vector of its length, as [`Fresh`] does.
    pub fn recv_vec<T: Pod>(&mut self, selector: Match) -> Result<(Vec<T>, Envelope)> {
        let (result, vec) = self.run(Op::recv(selector, Fresh::new()));
        Ok((vec, result?))
    }

    /// Runs a send and a receive together, so that a ring of such calls cannot deadlock.
    #[doc(alias = "sendrecv")]
    pub fn send_recv(
        &mut self,
        send: Op<action::Send, impl Source>,
        recv: Op<action::Recv, impl BorrowedSink>,
    ) -> Result<Envelope> {
        self.scope(|scope| {
            let recv = scope.post(recv)?;
            let send = scope.post(send)?;
            scope.wait(send).0?;
            scope.wait(recv).0
        })
    }

    /// Runs any operation to its end, and returns its outcome and its buffer.
    #[inline(always)]
    pub fn run<A: Single, B: Buffer>(&mut self, op: Op<A, B>) -> (Result<Envelope>, B::Returned) {
        self.run_timeout(op, Deadline::NEVER)
    }

    /// Like [`run`](Self::run), but at the deadline the operation is cancelled, and fails with
    /// [`TimedOut`](crate::ErrorKind::TimedOut).
    ///
    /// That needs nothing of its peer, and means that it had no effect there: a message that was being
    /// sent is never delivered, and one that was being received goes to the next receive. A transfer that is
    /// moving first gets the `grace` setting to end in. A one-sided operation that had left, or a short send
    /// that awaits [`Delivered`](crate::Level::Delivered), fails with [`Unconfirmed`](crate::ErrorKind::Unconfirmed) instead.
    ///
    /// To keep that promise, the buffer counts as ordinary memory even if it is registered, so on shared memory it
    /// is copied twice. A [posted](Self::post) operation can time out without that.
    #[inline(always)]
    pub fn run_timeout<A: Single, B: Buffer>(
        &mut self,
        op: Op<A, B>,
        deadline: impl Into<Deadline>,
    ) -> (Result<Envelope>, B::Returned) {
        // The conversion is the caller's code, and must not panic while the buffer is lent.
        let deadline = deadline.into();
        let worker = self.worker();
        let ((result, held), loan) = match op.accept(worker, Caller::Blocking, deadline) {
            Ok((Accepted::Done(envelope), loan)) => {
                // SAFETY: this is the whole of a borrowed buffer, and its operation has ended.
                return (Ok(envelope), unsafe { B::reclaim(loan, None) });
            }
            // A deadline that is passed on must be stored, even by a call that is done at once.
            Ok((Accepted::Started(id), loan)) if deadline == Deadline::NEVER => {
                (wait_endlessly_and_collect(worker, id.index()), loan)
            }
            Ok((Accepted::Started(id), loan)) => {
                (wait_and_collect(worker, id.index(), deadline), loan)
            }
            Err(refused) => return (Err(refused.error), refused.op.buffer.give_back()),
        };
        // SAFETY: these are the buffer's parts, and its operation has ended.
        (result, unsafe { B::reclaim(loan, held) })
    }
}

#[inline(never)]
fn wait_endlessly_and_collect(worker: &mut Worker, index: RequestIndex) -> Outcome {
    wait_and_collect(worker, index, Deadline::NEVER)
}

#[inline(never)]
fn wait_and_collect(worker: &mut Worker, index: RequestIndex, deadline: Deadline) -> Outcome {
    unwind::or_abort(|| {
        if worker.wait_for(index, deadline) {
            worker.requests_mut().collect(index)
        } else {
            worker.detach_at_deadline(index)
        }
    })
}
