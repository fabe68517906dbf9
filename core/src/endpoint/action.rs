//! What an [`Op`](crate::Op) does. These types appear only as its first parameter.

use super::Claim;
use crate::{
    Envelope, Error, Level, Match, Result,
    engine::{Engine, Place},
    memory::Span,
    protocol::{packed, receive, send, shortcut},
};

/// Any of the actions in this module.
pub trait Action: sealed::Start {}

/// An action with one completion, which any of the ways to run an operation can take.
pub trait Single: Action {}

/// Sends a message.
#[derive(Clone, Copy, Debug)]
pub struct Send {
    pub(super) envelope: Envelope,
    pub(super) level: Level,
}

/// Receives the oldest message that matches.
#[derive(Clone, Copy, Debug)]
pub struct Recv(pub(super) Match);

/// Receives a claimed message.
#[derive(Debug)]
pub struct RecvClaimed(pub(super) Claim);

/// Receives one matching message after another into one buffer.
#[derive(Clone, Copy, Debug)]
pub struct RecvMany {
    pub(super) selector: Match,
    pub(super) min_free: usize,
}

impl Action for Send {}
impl Action for Recv {}
impl Action for RecvClaimed {}
impl Action for RecvMany {}
impl Single for Send {}
impl Single for Recv {}
impl Single for RecvClaimed {}

pub(super) mod sealed {
    use super::{Engine, Envelope, Result, Span};

    pub trait Start {
        /// What `check` has found out, so that `start` need not look again.
        type Checked;

        /// Whether it writes to its buffer.
        const WRITES: bool = true;

        /// Does the whole operation, if that is possible without a slot. `may_spin` tells that the
        /// caller would wait for it anyway.
        #[inline(always)]
        fn at_once(&self, _e: &mut Engine, _span: &Span, _may_spin: bool) -> Option<Envelope> {
            None
        }

        /// Refuses what `start` could not take, given the buffer's length if it is contiguous.
        fn check(&self, e: &mut Engine, contiguous: Option<usize>) -> Result<Self::Checked>;

        fn start(self, e: &mut Engine, index: u32, checked: Self::Checked);
    }
}

impl sealed::Start for Send {
    type Checked = ();

    const WRITES: bool = false;

    #[inline(always)]
    fn at_once(&self, e: &mut Engine, span: &Span, _: bool) -> Option<Envelope> {
        let envelope = Envelope { len: span.len, ..self.envelope };
        (self.level == Level::Reusable && send::at_once(e, &envelope, span)).then_some(envelope)
    }

    #[inline(always)]
    fn check(&self, e: &mut Engine, _: Option<usize>) -> Result<()> {
        send::check(e, self.envelope.peer)
    }

    #[inline(always)]
    fn start(self, e: &mut Engine, index: u32, (): ()) {
        let envelope = Envelope { len: e.ops[index].span.len, ..self.envelope };
        send::start(e, index, envelope, self.level);
    }
}

impl sealed::Start for Recv {
    type Checked = receive::Source;

    #[inline(always)]
    fn at_once(&self, e: &mut Engine, span: &Span, may_spin: bool) -> Option<Envelope> {
        may_spin.then(|| shortcut::receive_directly(e, &self.0, span)).flatten()
    }

    #[inline(always)]
    fn check(&self, e: &mut Engine, _: Option<usize>) -> Result<receive::Source> {
        receive::check(e, &self.0)
    }

    #[inline(always)]
    fn start(self, e: &mut Engine, index: u32, source: receive::Source) {
        receive::start(e, index, &self.0, source);
    }
}

impl sealed::Start for RecvClaimed {
    type Checked = ();

    fn check(&self, e: &mut Engine, _: Option<usize>) -> Result<()> {
        self.0.check(e)
    }

    fn start(self, e: &mut Engine, index: u32, (): ()) {
        match self.0.redeem() {
            Some(number) => receive::take(e, index, Place::Claimed(number)),
            None => receive::from_nobody(e, index),
        }
    }
}

impl sealed::Start for RecvMany {
    type Checked = ();

    fn check(&self, e: &mut Engine, contiguous: Option<usize>) -> Result<()> {
        let min_free = self.min_free.max(1);
        match contiguous {
            None => Err(Error::invalid("a persistent receive needs one contiguous buffer")),
            Some(len) if len < min_free => Err(Error::invalid(format_args!(
                "a persistent receive that keeps {min_free} bytes free cannot use a buffer of {len}"
            ))),
            Some(_) => receive::check(e, &self.selector).map(drop),
        }
    }

    fn start(self, e: &mut Engine, index: u32, (): ()) {
        packed::start(e, index, &self.selector, self.min_free);
    }
}
