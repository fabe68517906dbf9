//! A persistent receive for a task.

use std::{
    collections::VecDeque,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use hashbrown::HashMap;

use super::{Handle, waiter::closed};
use crate::{
    Completion, Envelope, Error, ErrorKind, Op, OpId, OwnedBuffer, Refused, Result,
    action::RecvMany, buffer::Place, worker::Worker,
};

/// The completions of each persistent receive that a task has, oldest first. Nothing else of a handle's has any.
#[derive(Clone, Default)]
pub(super) struct Mailboxes(Arc<Mutex<HashMap<OpId, VecDeque<Completion>>>>);

impl Mailboxes {
    fn lock(&self) -> MutexGuard<'_, HashMap<OpId, VecDeque<Completion>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Empties the completion queue into them, and returns whether one has anything.
    fn sort(&self, worker: &mut Worker, id: OpId) -> bool {
        let mut mailboxes = self.lock();
        while let Some(completion) = Completion::next(worker.requests_mut()) {
            if let Some(mailbox) = mailboxes.get_mut(&completion.id()) {
                mailbox.push_back(completion);
            }
        }
        mailboxes.get(&id).is_some_and(|mailbox| !mailbox.is_empty())
    }
}

/// The messages of a [persistent receive](Op::recv_many), where they have landed. Dropping a [`recv`](Self::recv) loses
/// nothing. Dropping this cancels the receive, and drops the buffer with any messages that have not been read.
///
/// ```
/// # use matchwire::*;
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// # let (ep, _) = init()?;
/// let handle = ep.into_handle()?;
/// let mut packed = handle.recv_many(Op::recv_many(Match::any(), vec![0u8; 16], 8))?;
/// handle.send(handle.me(), 1, "one").await?;
/// handle.send(handle.me(), 1, "two").await?;
/// while let Some(message) = packed.recv().await {
///     assert_eq!(message?.0.len(), 3);
/// }
/// let _buffer: Vec<u8> = packed.take_buffer().expect("it has ended");
/// # Ok::<(), Error>(()) }).unwrap();
/// ```
#[must_use = "dropping it cancels the receive"]
pub struct PackedMessages {
    handle: Handle,
    id: OpId,
    bytes: Place,
    /// The final completion, which has the buffer. Until that is read, the endpoint or the mailbox has it.
    end: Option<Completion>,
}

impl Handle {
    /// Starts a persistent receive, whose buffer must be one that the program cannot reach meanwhile.
    pub fn recv_many<B: OwnedBuffer>(
        &self,
        op: Op<RecvMany, B>,
    ) -> Result<PackedMessages, Refused<Op<RecvMany, B>>> {
        let mut guard = self.state();
        if guard.worker().is_closing() {
            return Err(Refused { op, error: closed() });
        }
        if B::IS_REACHABLE {
            let error = Error::invalid(
                "a task's persistent receive needs a buffer that nothing else can reach",
            );
            return Err(Refused { op, error });
        }
        let id = guard.endpoint.post(op)?;
        self.0.mailboxes.lock().insert(id, VecDeque::new());
        let bytes = guard.worker().requests()[id.index()].span.place();
        Ok(PackedMessages { handle: self.clone(), id, bytes, end: None })
    }
}

impl PackedMessages {
    /// The next message, or nothing once the receive has ended. An error with an [envelope](Error::envelope) concerns one
    /// message, and any other is the last item.
    pub async fn recv(&mut self) -> Option<Result<(&[u8], Envelope)>> {
        if self.end.is_some() {
            return None;
        }
        let id = self.id;
        let mailboxes = &self.handle.0.mailboxes;
        if !mailboxes.sort(self.handle.state().worker(), id) {
            let mailboxes = mailboxes.clone();
            let has_mail = move |worker: &mut Worker| {
                if let Some(index) = worker.requests().find_open(id) {
                    worker.fail_if_unmatchable(index);
                }
                mailboxes.sort(worker, id).then_some(Ok(()))
            };
            // Closing ends the receive too.
            let _closed = self.handle.until(None, has_mail).await;
            self.handle.0.mailboxes.sort(self.handle.state().worker(), id);
        }
        let completion = mailboxes.lock().get_mut(&id)?.pop_front()?;
        let result = completion.result();
        let Some(range) = completion.packed_range() else {
            self.end = Some(completion);
            return result.err().filter(|error| error.kind() != ErrorKind::Cancelled).map(Err);
        };
        assert!(range.end <= self.bytes.count);
        // SAFETY: the message is in the buffer, which is kept for as long as this is borrowed, and is not written again.
        let bytes =
            unsafe { std::slice::from_raw_parts(self.bytes.ptr.add(range.start), range.len()) };
        Some(result.map(|envelope| (bytes, envelope)))
    }

    /// Asks for the receive to end. The messages that it has matched still come.
    pub fn cancel(&self) {
        self.handle.cancel(self.id);
    }

    /// Takes the buffer, once [`recv`](Self::recv) has given its last item, if it is a `B`.
    pub fn take_buffer<B: OwnedBuffer>(&mut self) -> Option<B> {
        self.end.as_mut()?.take()
    }
}

impl Drop for PackedMessages {
    fn drop(&mut self) {
        let id = self.id;
        let mailboxes = self.handle.0.mailboxes.clone();
        let unread = mailboxes.lock().remove(&id);
        drop(unread);
        self.cancel();
        self.handle.leave_to_driver(move |worker| {
            mailboxes.sort(worker, id);
            worker.requests().find(id).is_none()
        });
    }
}

impl fmt::Debug for PackedMessages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PackedMessages").field(&self.id).finish()
    }
}
