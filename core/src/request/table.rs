//! The table of requests, and the delivery of each one's end to its owner.

use std::{
    collections::VecDeque,
    mem::ManuallyDrop,
    ops::{Index, IndexMut},
};

use hashbrown::HashMap;

use super::{
    CollectiveId, Counters, OpId, Outcome, Owner, Patience, ReceiveMode, Request, RequestIndex,
    Role, State, Trace, by_peer::ByPeer, completion_queue::CompletionQueue, id::INDEX_BITS,
    record::NO_LINK,
};
use crate::{
    Envelope, Error, ErrorKind, Peer, Result,
    buffer::{Held, Span},
};

/// The most operations that an endpoint holds at once, uncollected completions included.
// An id can name far more, so that the steps and messages of accepted operations are never refused.
pub const MAX_OPERATIONS: usize = 1 << 23;

/// The owners whose requests have ended, for the worker and the async API to go on with.
#[derive(Default)]
pub(crate) struct Wakeups {
    /// The collectives that can go on, each with its step that has ended, if that is why.
    pub(crate) runs: VecDeque<(CollectiveId, Option<RequestIndex>)>,
    /// The keys of the futures to wake.
    pub(crate) tasks: Vec<usize>,
    /// For the key of each stream, the sources from which one of its receives has ended.
    pub(crate) streams: HashMap<usize, VecDeque<Peer>>,
}

pub(crate) struct RequestTable {
    pub(super) records: Vec<Request>,
    pub(super) first_free: u32,
    /// The serial number of the latest request, in the place that it has in an id.
    serial: u64,
    pub(super) completions: CompletionQueue,
    /// Changes whenever a request ends.
    finished_count: u64,
    /// The uncollected requests of the scope that is open.
    pub(super) scoped: Vec<RequestIndex>,
    pub(super) by_peer: ByPeer,
    /// The place of the latest message in the order of arrivals.
    last_arrival: u64,
    /// The open requests that have been told to end, each with the error that it is to have if it fails.
    interrupted: hashbrown::HashMap<OpId, Error>,
    trace: Option<Box<Trace>>,
    pub(crate) counters: Counters,
    pub(crate) wakeups: Wakeups,
}

impl RequestTable {
    /// Ids start from `stamp`, so that one from another endpoint is unlikely to be found here.
    pub(crate) fn new(stamp: u32, traces: bool) -> Self {
        Self {
            records: Vec::new(),
            first_free: NO_LINK,
            serial: u64::from(stamp) << INDEX_BITS,
            completions: CompletionQueue::EMPTY,
            finished_count: 0,
            scoped: Vec::new(),
            by_peer: ByPeer::default(),
            last_arrival: 0,
            interrupted: hashbrown::HashMap::new(),
            trace: traces.then(|| Trace::new().into()),
            counters: Counters::new(stamp),
            wakeups: Wakeups::default(),
        }
    }

    /// Refuses a new operation if the table holds [`MAX_OPERATIONS`].
    #[inline(always)]
    pub(crate) fn check_room(&self) -> Result<()> {
        if self.records.len() < MAX_OPERATIONS { Ok(()) } else { self.check_free_list() }
    }

    #[cold]
    #[inline(never)]
    fn check_free_list(&self) -> Result<()> {
        if self.first_free != NO_LINK {
            return Ok(());
        }
        let text = format_args!(
            "the endpoint holds {MAX_OPERATIONS} operations, which is the limit; collect some completions"
        );
        Err(Error::new(ErrorKind::Limit, text))
    }

    /// Adds a request, which the caller must start or end before it returns.
    #[inline(always)]
    pub(crate) fn open(&mut self, owner: Owner, span: Span, held: Option<Held>) -> RequestIndex {
        // A value that unwinding would have to drop must have an address, which costs every caller some stores.
        let held = ManuallyDrop::new(held);
        let index = self.next_free();
        self.occupy(index, owner, span, held, None);
        index
    }

    /// The record that the next request must [occupy](Self::occupy).
    #[inline(always)]
    pub(super) fn next_free(&mut self) -> RequestIndex {
        if self.first_free == NO_LINK {
            self.grow();
        }
        RequestIndex(self.first_free)
    }

    #[inline(always)]
    pub(super) fn occupy(
        &mut self,
        index: RequestIndex,
        owner: Owner,
        span: Span,
        held: ManuallyDrop<Option<Held>>,
        scope_position: Option<u32>,
    ) {
        let request = &mut self.records[index.0 as usize];
        self.first_free = request.next;
        self.serial = self.serial.wrapping_add(1 << INDEX_BITS);
        request.id = OpId(self.serial | u64::from(index.0));
        self.completions.expected += usize::from(owner.is_queue_bound());
        // The owner is in a cache line of its own. It is still the caller unless a notification was needed.
        let needs_notification = !matches!(owner, Owner::Caller);
        if needs_notification || request.needs_notification {
            request.owner = owner;
        }
        debug_assert!(needs_notification || matches!(request.owner, Owner::Caller));
        request.needs_notification = needs_notification;
        request.is_traced = false;
        request.mode = ReceiveMode::Ordinary;
        request.patience = Patience::Unknown;
        if let Some(position) = scope_position {
            request.scope_position = position;
        }
        request.span = span;
        request.state = State::Starting;
        if let Some(held) = ManuallyDrop::into_inner(held) {
            // A free record holds nothing, so there is nothing to drop.
            std::mem::forget(request.hold(held));
        }
        self.by_peer.note(request);
    }

    #[cold]
    fn grow(&mut self) {
        assert!(self.records.len() < (1 << INDEX_BITS) - 1, "the table of requests is full");
        self.first_free = self.records.len() as u32;
        self.records.push(Request::vacant());
    }

    /// Sets a request's envelope, and notes that its peer may have changed.
    #[inline]
    pub(crate) fn set_envelope(&mut self, index: RequestIndex, envelope: Envelope) {
        let request = &mut self.records[index.0 as usize];
        request.envelope = envelope;
        self.by_peer.note(request);
    }

    /// Gives a request that has not ended to another owner.
    pub(crate) fn set_owner(&mut self, index: RequestIndex, owner: Owner) {
        let request = &mut self.records[index.0 as usize];
        self.completions.expected += usize::from(owner.is_queue_bound());
        self.completions.expected -= usize::from(request.owner.is_queue_bound());
        request.owner = owner;
        request.needs_notification = true;
    }

    /// The place in the order of arrivals of a message that arrives now.
    #[inline]
    pub(crate) fn next_arrival(&mut self) -> u64 {
        self.last_arrival += 1;
        self.last_arrival
    }

    /// An id that is as old as the request that was accepted last.
    pub(crate) fn newest_id(&self) -> OpId {
        OpId(self.serial)
    }

    /// A number that changes whenever a request ends.
    #[inline(always)]
    pub(crate) fn finished_count(&self) -> u64 {
        self.finished_count
    }

    /// Ends a request, with the error that it holds, if any.
    #[inline(always)]
    pub(crate) fn finish(&mut self, index: RequestIndex) {
        let request = &mut self.records[index.0 as usize];
        request.state = State::Finished;
        self.finished_count += 1;
        if request.needs_notification {
            self.tell_owner(index);
        }
    }

    pub(crate) fn fail(&mut self, index: RequestIndex, error: Error) {
        self[index].error = Some(error);
        self.finish(index);
    }

    /// Has an open request report `error`, if it ends by being cancelled or refused.
    pub(crate) fn blame(&mut self, index: RequestIndex, error: Error) {
        self[index].needs_notification = true;
        self.interrupted.insert(self[index].id, error);
    }

    #[cold]
    fn apply_blame(&mut self, index: RequestIndex) {
        let request = &mut self.records[index.0 as usize];
        let is_effect =
            |own: &Error| matches!(own.kind(), ErrorKind::Cancelled | ErrorKind::Undelivered);
        if let Some(error) = self.interrupted.remove(&request.id)
            && request.error.as_ref().is_some_and(is_effect)
        {
            request.error = Some(error);
        }
    }

    /// All the records, for a loop that [ends those that need no notification](Request::finish_without_notification) without a call.
    #[inline(always)]
    pub(crate) fn records_mut(&mut self) -> &mut [Request] {
        &mut self.records
    }

    /// Notes how many such a loop has ended.
    #[inline(always)]
    pub(crate) fn add_finished(&mut self, count: usize) {
        self.finished_count += count as u64;
    }

    /// Gives a request's caller its outcome now, and leaves the rest of the work to `heir`.
    pub(crate) fn conclude_early(
        &mut self,
        index: RequestIndex,
        error: Option<Error>,
        heir: Owner,
    ) -> Result<Envelope> {
        let own_error = std::mem::replace(&mut self[index].error, error);
        self.report(index);
        self.set_owner(index, heir);
        let request = &mut self[index];
        request.mode = ReceiveMode::Ordinary;
        request.patience = Patience::Unknown;
        std::mem::replace(&mut request.error, own_error).map_or(Ok(request.envelope), Err)
    }

    /// Tells a request's counter and the trace of its outcome, once.
    fn report(&mut self, index: RequestIndex) {
        let request = &mut self.records[index.0 as usize];
        if std::mem::take(&mut request.is_traced)
            && let Some(trace) = &mut self.trace
        {
            trace.end(request);
        }
        if let Some(counter) = request.counter.take() {
            let outcome = request.error.as_ref().map_or(Ok(request.envelope.len), Err);
            self.counters.record(counter, outcome);
        }
    }

    #[inline(never)]
    fn tell_owner(&mut self, index: RequestIndex) {
        if !self.interrupted.is_empty() {
            self.apply_blame(index);
        }
        if self[index].is_traced || self[index].counter.is_some() {
            self.report(index);
        }
        if self[index].mode != ReceiveMode::Ordinary && self[index].arrival == 0 {
            self[index].arrival = self.next_arrival();
        }
        let request = &self.records[index.0 as usize];
        match request.owner {
            Owner::Caller | Owner::Unexpected => {}
            Owner::Queue { .. } | Owner::PackedMessage { .. } => {
                self.completions.push(&mut self.records, index)
            }
            Owner::Step(ref step) => self.wakeups.runs.push_back((step.id.run, Some(index))),
            Owner::Task { waker_slot } => self.wakeups.tasks.push(waker_slot),
            Owner::Stream { key } => {
                self.wakeups.streams.entry(key).or_default().push_back(request.envelope.peer);
                self.wakeups.tasks.push(key);
            }
            Owner::Abandoned => self.discard(index),
        }
    }

    /// Takes a finished request out of the completion queue.
    pub(crate) fn dequeue(&mut self, index: RequestIndex) {
        self.completions.remove(&mut self.records, index);
    }

    /// The oldest request in the completion queue.
    #[inline]
    pub(crate) fn next_completion(&self) -> Option<RequestIndex> {
        (self.completions.oldest != NO_LINK).then_some(RequestIndex(self.completions.oldest))
    }

    /// How many completions are queued, or will be for requests that are under way.
    pub(crate) fn expected_completions(&self) -> usize {
        self.completions.expected
    }

    /// Frees a finished request, and returns its outcome and buffer.
    #[inline(always)]
    pub(crate) fn collect(&mut self, index: RequestIndex) -> Outcome {
        let request = &mut self.records[index.0 as usize];
        assert!(request.state.is_finished(), "a request was collected before it had ended");
        request.state = State::Free;
        request.next = std::mem::replace(&mut self.first_free, index.0);
        (request.error.take().map_or(Ok(request.envelope), Err), request.take_held())
    }

    /// Frees a request that holds nothing, if it has succeeded.
    #[inline(always)]
    pub(crate) fn take_success(&mut self, id: OpId) -> Option<Envelope> {
        let request = self.records.get_mut(id.index().0 as usize)?;
        if request.id != id
            || !request.state.is_finished()
            || request.error.is_some()
            || request.held().is_some()
        {
            return None;
        }
        request.state = State::Free;
        request.next = std::mem::replace(&mut self.first_free, id.index().0);
        Some(request.envelope)
    }

    /// Has a caller's request end in the completion queue, though it may have ended already.
    pub(crate) fn send_to_queue(&mut self, index: RequestIndex, token: u64) {
        self.set_owner(index, Owner::Queue { token });
        if self.is_finished(index) {
            self.completions.push(&mut self.records, index);
        }
    }

    pub(crate) fn discard(&mut self, index: RequestIndex) {
        drop(self.collect(index));
    }

    #[inline(always)]
    pub(crate) fn is_finished(&self, index: RequestIndex) -> bool {
        self[index].state.is_finished()
    }

    /// The request with this id, unless it has been collected.
    #[inline]
    pub(crate) fn find(&self, id: OpId) -> Option<RequestIndex> {
        let request = self.records.get(id.index().0 as usize)?;
        (request.id == id && !matches!(request.state, State::Free)).then_some(id.index())
    }

    /// The request with this id, unless it has ended.
    #[inline]
    pub(crate) fn find_open(&self, id: OpId) -> Option<RequestIndex> {
        self.find(id).filter(|&index| !self.is_finished(index))
    }

    /// The open request that a frame from `peer` names, if it is with that peer.
    #[inline]
    pub(crate) fn find_for_peer(&mut self, peer: Peer, id: u64) -> Option<&mut Request> {
        let index = self.find_open(OpId(id))?;
        Some(&mut self[index]).filter(|request| request.envelope.peer == peer)
    }

    /// The requests that have been accepted and not collected.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Request> {
        self.records.iter().filter(|request| !matches!(request.state, State::Free))
    }

    /// The open requests that `wanted` accepts, oldest first.
    pub(crate) fn select_open(&self, wanted: impl Fn(&Request) -> bool) -> Vec<OpId> {
        let open = self.records.iter().filter(|request| request.state.is_open());
        let mut ids: Vec<_> = open.filter(|request| wanted(request)).map(Request::id).collect();
        ids.sort_unstable_by_key(|id| id.0);
        ids
    }

    /// The open requests with a peer, oldest first.
    pub(crate) fn with_peer(&mut self, peer: Peer) -> Vec<OpId> {
        self.by_peer.list(&mut self.records, peer)
    }

    /// Drops the list of a peer whose requests have all ended.
    pub(crate) fn forget_peer(&mut self, peer: Peer) {
        self.by_peer.forget(peer);
    }

    #[inline(always)]
    pub(crate) fn is_tracing(&self) -> bool {
        self.trace.is_some()
    }

    /// Adds a request that is about to start to the trace, if there is one.
    #[cold]
    pub(crate) fn trace(&mut self, index: RequestIndex, name: &'static str, role: Role) {
        let is_traced = self.trace.as_mut().is_some_and(|trace| trace.begin(index, name, role));
        self[index].is_traced = is_traced;
        self[index].needs_notification |= is_traced;
    }

    pub(crate) fn take_trace(&mut self) -> Option<Box<Trace>> {
        self.trace.take()
    }
}

impl Index<RequestIndex> for RequestTable {
    type Output = Request;

    #[inline(always)]
    fn index(&self, index: RequestIndex) -> &Request {
        &self.records[index.0 as usize]
    }
}

impl IndexMut<RequestIndex> for RequestTable {
    #[inline(always)]
    fn index_mut(&mut self, index: RequestIndex) -> &mut Request {
        &mut self.records[index.0 as usize]
    }
}
