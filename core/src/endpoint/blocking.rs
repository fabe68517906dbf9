//! Operations that have ended when their call returns.

use bytemuck::Pod;

use super::{
    Endpoint, Op,
    action::{self, Single},
    op::{Accepted, Caller},
};
use crate::{
    BorrowedSink, Buffer, Deadline, Envelope, Error, ErrorKind, Fresh, Match, Peer, Result, Source,
    Tag,
    engine::{Engine, wait},
    memory::Held,
    protocol::{cancel, local},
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
    /// Fails with [`Truncated`](ErrorKind::Truncated) if there were too many, and with
    /// [`PeerLost`](ErrorKind::PeerLost) if the source that it names is lost.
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

    /// Receives the oldest message that matches into a vector of its length.
    pub fn recv_vec<T: Pod>(&mut self, selector: Match) -> Result<(Vec<T>, Envelope)> {
        let (result, vec) = self.run(Op::recv(selector, Fresh::new()));
        Ok((vec, result?))
    }

    /// Runs a send and a receive together, so that a ring of such calls cannot deadlock.
    pub fn send_recv(
        &mut self,
        send: Op<action::Send, impl Source>,
        recv: Op<action::Recv, impl BorrowedSink>,
    ) -> Result<Envelope> {
        self.scope(|scope| {
            let (recv, send) = (scope.post(recv)?, scope.post(send)?);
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
    /// [`ErrorKind::TimedOut`].
    ///
    /// One that had already matched still ends as it would have. If its peer stays silent for the
    /// `grace` setting, that peer is disconnected, since nothing else can free the buffer. A
    /// [posted](Self::post) operation can time out without that.
    #[inline(always)]
    pub fn run_timeout<A: Single, B: Buffer>(
        &mut self,
        op: Op<A, B>,
        deadline: impl Into<Deadline>,
    ) -> (Result<Envelope>, B::Returned) {
        // The conversion is the caller's code, and must not panic while the buffer is lent.
        let (e, deadline) = (self.engine(), deadline.into());
        let ((result, held), loan) = match op.accept(e, Caller::Blocking) {
            Ok((Accepted::Done(envelope), loan)) => {
                // SAFETY: this is the whole of a borrowed buffer, and its operation has ended.
                return (Ok(envelope), unsafe { B::reclaim(loan, None) });
            }
            Ok((Accepted::Started(id), loan)) => (see_through(e, id.index(), deadline), loan),
            Err(refused) => return (Err(refused.error), refused.op.buffer.give_back()),
        };
        // SAFETY: these are the buffer's parts, and its operation has ended.
        (result, unsafe { B::reclaim(loan, held) })
    }
}

#[inline(never)]
fn see_through(e: &mut Engine, index: u32, deadline: Deadline) -> (Result<Envelope>, Option<Held>) {
    /// Ends the borrow of the buffer if the wait unwinds.
    struct Guard<'a>(&'a mut Engine, u32);

    impl Drop for Guard<'_> {
        fn drop(&mut self) {
            cancel::sever(self.0, self.1);
            self.0.ops.discard(self.1);
        }
    }

    let guard = Guard(e, index);
    let in_time = wait_for(guard.0, index, deadline);
    if !in_time {
        cancel::force(guard.0, &[index]);
    }
    std::mem::forget(guard);
    match e.ops.collect(index) {
        (Err(error), held) if !in_time && error.kind() == ErrorKind::Cancelled => {
            (Err(Error::TIMED_OUT), held)
        }
        outcome => outcome,
    }
}

/// Makes progress until an operation has ended, or returns false at the deadline.
#[inline]
pub(super) fn wait_for(e: &mut Engine, index: u32, deadline: Deadline) -> bool {
    e.ops.is_finished(index) || wait_longer(e, index, deadline)
}

#[inline(never)]
fn wait_longer(e: &mut Engine, index: u32, deadline: Deadline) -> bool {
    if e.ops[index].envelope.peer == e.peers.me {
        local::before_waiting(e, &[index], 1, deadline == Deadline::NEVER);
    }
    wait::until(e, deadline, |e| e.ops.is_finished(index))
}

/// Waits until one of some operations has ended, and returns its position among them. `index_of`
/// gives `None` for one that has ended without a slot.
pub(super) fn wait_for_any<T>(
    e: &mut Engine,
    ids: &[T],
    deadline: Deadline,
    index_of: impl Fn(&Engine, &T) -> Result<Option<u32>>,
) -> Result<usize> {
    let mut locals = Vec::new();
    for (position, id) in ids.iter().enumerate() {
        match index_of(e, id)? {
            Some(index) if !e.ops.is_finished(index) => {
                locals.extend((e.ops[index].envelope.peer == e.peers.me).then_some(index));
            }
            _ => return Ok(position),
        }
    }
    ids.first().ok_or_else(|| Error::invalid("there is no operation to wait for"))?;
    let (mut seen, mut found) = (e.ops.endings, None);
    if !locals.is_empty() {
        local::before_waiting(e, &locals, ids.len(), deadline == Deadline::NEVER);
    }
    wait::until(e, deadline, |e| {
        if std::mem::replace(&mut seen, e.ops.endings) != seen {
            let ended = |id| matches!(index_of(e, id), Ok(Some(index)) if e.ops.is_finished(index));
            found = ids.iter().position(ended);
        }
        found.is_some()
    });
    found.ok_or(Error::TIMED_OUT)
}
