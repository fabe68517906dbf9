//! Sends and receives, which the worker passes to the tag layer.

use super::{Action, Single, Triggered, sealed::Start};
use crate::{
    Claim, Envelope, Error, Level, Match, Result,
    buffer::{Lend, Span},
    request::{RequestIndex, Role},
    tag::SourceState,
    worker::{Deferred, Destination, Worker},
};

/// Sends a message.
#[derive(Clone, Copy, Debug)]
pub struct Send {
    pub(crate) envelope: Envelope,
    pub(crate) level: Level,
}

/// Receives the oldest message that matches.
#[derive(Clone, Copy, Debug)]
pub struct Recv(pub(crate) Match);

/// Receives a claimed message.
#[derive(Debug)]
pub struct RecvClaimed(pub(crate) Claim);

/// Receives one matching message after another into one buffer.
#[derive(Clone, Copy, Debug)]
pub struct RecvMany {
    pub(crate) selector: Match,
    pub(crate) min_free: usize,
}

impl Action for Send {}
impl Action for Recv {}
impl Action for RecvClaimed {}
impl Action for RecvMany {}
impl Triggered for Send {}
impl Single for Send {}
impl Single for Recv {}
impl Single for RecvClaimed {}

impl Start for Send {
    type Checked = Destination;

    const WRITES: bool = false;

    #[inline(always)]
    fn try_immediate(
        &self,
        worker: &mut Worker,
        span: &Span,
        destination: Destination,
        _: bool,
    ) -> Option<Envelope> {
        let envelope = Envelope { len: span.len(), ..self.envelope };
        let is_linked = destination == Destination::Linked;
        (destination == Destination::Null
            || self.level == Level::Reusable && worker.try_send(&envelope, span, is_linked))
        .then_some(envelope)
    }

    #[inline(always)]
    fn check<B: Lend>(&self, worker: &mut Worker, _: &B) -> Result<Destination> {
        worker.check_send(self.envelope.peer, self.envelope.channel)
    }

    fn past_limit() -> Option<Destination> {
        Some(Destination::Unknown)
    }

    #[inline(always)]
    fn start(self, worker: &mut Worker, index: RequestIndex, _: Destination) {
        worker.start_send(index, self.envelope, self.level);
    }

    fn defer(self) -> Deferred {
        Deferred::Send { envelope: self.envelope, level: self.level }
    }

    #[inline(always)]
    fn label(&self) -> (&'static str, Role) {
        ("send", Role::Sends)
    }
}

impl Start for Recv {
    type Checked = SourceState;

    const IS_RECEIVE: bool = true;

    #[inline(always)]
    fn try_immediate(
        &self,
        worker: &mut Worker,
        span: &Span,
        source: SourceState,
        may_spin: bool,
    ) -> Option<Envelope> {
        match source {
            SourceState::Null => Some(Envelope::NULL),
            _ if may_spin => worker.try_receive_without_request(&self.0, span),
            SourceState::Live | SourceState::NeedsCheck => None,
        }
    }

    #[inline(always)]
    fn check<B: Lend>(&self, worker: &mut Worker, _: &B) -> Result<SourceState> {
        worker.check_receive(&self.0)
    }

    fn prepared(&self, worker: &mut Worker) {
        worker.note_prepared_receive();
    }

    #[inline(always)]
    fn start(self, worker: &mut Worker, index: RequestIndex, source: SourceState) {
        worker.start_receive(index, &self.0, source);
    }

    #[inline(always)]
    fn label(&self) -> (&'static str, Role) {
        ("recv", Role::Receives)
    }
}

impl Start for RecvClaimed {
    type Checked = ();

    const IS_RECEIVE: bool = true;

    fn check<B: Lend>(&self, worker: &mut Worker, _: &B) -> Result<()> {
        self.0.check(worker)
    }

    fn start(self, worker: &mut Worker, index: RequestIndex, (): ()) {
        worker.start_claimed(index, self.0.redeem());
    }

    #[inline(always)]
    fn label(&self) -> (&'static str, Role) {
        ("recv", Role::Receives)
    }
}

impl Start for RecvMany {
    type Checked = ();

    fn check<B: Lend>(&self, worker: &mut Worker, buffer: &B) -> Result<()> {
        worker.take_dropped();
        let min_free = self.min_free;
        match buffer.contiguous_len() {
            None => Err(Error::invalid("a persistent receive needs one contiguous buffer")),
            Some(len) if len < min_free => Err(Error::invalid(format_args!(
                "a persistent receive that keeps {min_free} bytes free cannot use a buffer of {len}"
            ))),
            Some(_) => worker.check_receive(&self.selector).map(drop),
        }
    }

    fn start(self, worker: &mut Worker, index: RequestIndex, (): ()) {
        worker.start_multi_recv(index, &self.selector, self.min_free);
    }

    #[inline(always)]
    fn label(&self) -> (&'static str, Role) {
        ("recv_many", Role::Neither)
    }
}
