//! One request: a header that every kind has, and its state.

use std::{ops::Range, sync::Arc};

use matchwire_transport::Fence;

use super::{Counter, OpId, Owner, ReceiveMode, State, Step};
use crate::{
    Envelope, Error, Result,
    buffer::{Held, Span, Store},
};

/// How an operation has ended for its caller, and the buffer that it held.
pub(crate) type Outcome = (Result<Envelope>, Option<Held>);

/// The end of the free list and of the completion queue.
pub(super) const NO_LINK: u32 = u32::MAX;

/// How soon a request's caller may want its buffer back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    /// Whenever it is dropped, or its scope is left.
    Unknown,
    Deadline,
    /// Only once it has ended, for which a blocking call waits.
    Endless,
}

/// How far ordinary memory can be lent, such that it can still be given back in time. Each allows the earlier ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lending {
    /// It is copied.
    Never,
    /// Through a pin that can be dropped at any moment.
    Revocably,
    /// To this side's WRs, whose end needs no peer's processor.
    ToOwnWrs,
    /// To a peer, for as long as that takes.
    ToPeer,
}

/// All that an eager message needs is in the first two cache lines, which end with the variant of the state.
#[repr(C, align(64))]
pub(crate) struct Request {
    pub(super) id: OpId,
    /// Whether anything must be told of its end: an owner other than its caller, a counter, the trace, or
    /// the order of arrivals.
    pub(super) needs_notification: bool,
    pub(super) is_traced: bool,
    pub(super) mode: ReceiveMode,
    pub(super) patience: Patience,
    /// Whether it is among those that have yet to be filed by their peer.
    pub(super) is_unfiled: bool,
    /// Whether `held` may be something. That is in another cache line, which most requests never touch.
    may_hold: bool,
    /// The next record in the free list or the completion queue.
    pub(super) next: u32,
    /// Where the list of the open scope has it, if it does.
    pub(super) scope_position: u32,
    /// Its memory.
    pub(crate) span: Span,
    /// Until a receive matches, only `peer` is set: the source that it names, or the null peer.
    pub(crate) envelope: Envelope,
    pub(crate) error: Option<Error>,
    pub(crate) state: State,
    /// What keeps its memory alive, unless that is borrowed.
    held: Option<Held>,
    /// The record before it in the completion queue.
    pub(super) previous: u32,
    pub(super) counter: Option<Counter>,
    pub(super) owner: Owner,
    /// For a receive that has matched, its message's place in the order of arrivals. A receive that can be
    /// given back has zero until then.
    pub(crate) arrival: u64,
}

const _: () = assert!(std::mem::offset_of!(Request, state) < 128);

impl Request {
    pub(super) fn vacant() -> Self {
        Self {
            id: OpId::NONE,
            needs_notification: false,
            is_traced: false,
            mode: ReceiveMode::Ordinary,
            patience: Patience::Unknown,
            is_unfiled: false,
            may_hold: false,
            next: NO_LINK,
            span: Span::EMPTY,
            envelope: Envelope::NULL,
            error: None,
            held: None,
            scope_position: NO_LINK,
            previous: NO_LINK,
            counter: None,
            state: State::Free,
            owner: Owner::Caller,
            arrival: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> OpId {
        self.id
    }

    #[inline(always)]
    pub(crate) fn held(&self) -> &Option<Held> {
        &self.held
    }

    /// The span, and what keeps its memory alive, for a caller that changes either.
    #[inline(always)]
    pub(crate) fn memory_mut(&mut self) -> (&mut Span, &mut Option<Held>) {
        self.may_hold = true;
        (&mut self.span, &mut self.held)
    }

    /// Has it keep `held` alive, and returns what it kept before.
    #[inline(always)]
    pub(crate) fn hold(&mut self, held: Held) -> Option<Held> {
        self.may_hold = true;
        self.held.replace(held)
    }

    #[inline(always)]
    pub(super) fn may_hold(&self) -> bool {
        self.may_hold
    }

    #[inline(always)]
    pub(crate) fn take_held(&mut self) -> Option<Held> {
        if !self.may_hold {
            return None;
        }
        self.may_hold = false;
        self.held.take()
    }

    #[inline(always)]
    pub(crate) fn owner(&self) -> &Owner {
        &self.owner
    }

    /// The step of a collective that it is.
    #[inline]
    pub(crate) fn step(&self) -> Option<&Step> {
        if let Owner::Step(step) = &self.owner { Some(step) } else { None }
    }

    #[inline]
    pub(crate) fn step_mut(&mut self) -> Option<&mut Step> {
        if let Owner::Step(step) = &mut self.owner { Some(step) } else { None }
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        matches!(self.owner, Owner::Abandoned)
    }

    /// Whether it is a receive that has given its message back, and stands for it in the unexpected queue.
    pub(crate) fn is_requeued(&self) -> bool {
        matches!(self.owner, Owner::Unexpected)
    }

    #[inline(always)]
    pub(crate) fn mode(&self) -> ReceiveMode {
        self.mode
    }

    /// Makes it a receive that may be dropped with a message that the program has not seen.
    #[inline(always)]
    pub(crate) fn set_mode(&mut self, mode: ReceiveMode) {
        self.mode = mode;
        self.arrival = 0;
        self.needs_notification = true;
    }

    #[inline(always)]
    pub(crate) fn has_deadline(&self) -> bool {
        self.patience == Patience::Deadline
    }

    #[inline(always)]
    pub(crate) fn set_patience(&mut self, patience: Patience) {
        self.patience = patience;
    }

    /// Who may be let at its memory, if that is ordinary.
    pub(crate) fn lending(&self) -> Lending {
        if self.span.plain().is_none() || Held::is_segment(&self.held) {
            Lending::Never
        } else if self.has_deadline() || self.step().is_some() {
            Lending::Revocably
        } else if self.patience == Patience::Endless || !Held::is_reachable(&self.held) {
            Lending::ToPeer
        } else {
            Lending::ToOwnWrs
        }
    }

    /// The counter that is to hear of its end.
    pub(crate) fn counter(&self) -> Option<Counter> {
        self.counter
    }

    #[inline(always)]
    pub(crate) fn set_counter(&mut self, counter: Option<Counter>) {
        self.counter = counter;
        self.needs_notification = true;
    }

    /// Ends a request that needs no notification. The caller must then call the table's `add_finished`.
    #[inline(always)]
    pub(crate) fn finish_without_notification(&mut self) {
        debug_assert!(!self.needs_notification);
        self.state = State::Finished;
    }

    #[inline(always)]
    pub(crate) fn needs_notification(&self) -> bool {
        self.needs_notification
    }

    /// Whether it waits for a message from any source.
    pub(crate) fn awaits_any_source(&self) -> bool {
        self.state.is_unmatched() && self.envelope.peer == crate::Peer::NULL
    }

    /// Whether it does, or might again if its message were withdrawn.
    pub(crate) fn may_await_any_source(&self) -> bool {
        self.awaits_any_source() || matches!(self.state, State::Matched(_))
    }

    /// Goes on in `len` bytes of the library's own, into which it copies the bytes in `needed`, and returns
    /// the buffer that it had. Fails, and changes nothing, if memory is short.
    pub(crate) fn make_private(
        &mut self,
        len: usize,
        needed: Range<usize>,
    ) -> Option<Option<Held>> {
        let (span, private) = self.span.private_copy(len, needed)?;
        self.span = span;
        Some(self.hold(private))
    }

    /// Returns its buffer, of which it will read no more. Whatever else comes for it is dropped.
    pub(crate) fn take_buffer(&mut self) -> Option<Held> {
        self.span = Span::discard(self.span.len());
        self.take_held()
    }

    /// Keeps a sink from being reused until `fence`, since a lost peer or the provider may still write to
    /// it. If it is in a segment, returns that for the caller to quarantine.
    pub(crate) fn quarantine(&mut self, fence: &Fence) -> Option<Arc<Store>> {
        let (span, held) = self.memory_mut();
        std::mem::replace(span, Span::EMPTY).quarantine(held, fence)
    }
}
