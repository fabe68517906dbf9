//! What an [`Op`](crate::Op) does. These types appear only as its first parameter.

use super::Claim;
use crate::{
    Counter, Envelope, Error, Key, Level, Match, Result,
    collective::{
        call::{Call, Geometry},
        run,
    },
    engine::{Engine, Place},
    insight::trace::Role,
    memory::{Lend, Span},
    protocol::{
        packed, receive, send, shortcut,
        trigger::{self, Deferred},
    },
    rma::{
        access::{self, Access},
        direct,
        grants::{self, Keys},
        remote::Direct,
    },
};

/// Any of the actions in this module.
pub trait Action: sealed::Start {}

/// An action with one completion, which any of the ways to run an operation can take.
pub trait Single: Action {}

/// An action that can wait for a counter.
pub trait Triggered: Single {}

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
impl Triggered for Send {}
impl Single for Send {}
impl Single for Recv {}
impl Single for RecvClaimed {}

pub(super) mod sealed {
    use super::{Deferred, Engine, Envelope, Lend, Result, Role, Span};

    pub trait Start: Sized {
        /// What `check` has found out, so that `start` need not look again.
        type Checked: Copy;

        /// Whether it writes to its buffer.
        const WRITES: bool = true;
        /// Whether it is one-sided.
        const IS_ACCESS: bool = false;

        /// Does the whole operation, if that is possible without a slot. `may_spin` tells that the
        /// caller would wait for it anyway.
        #[inline(always)]
        fn at_once(
            &self,
            _e: &mut Engine,
            _span: &Span,
            _checked: Self::Checked,
            _may_spin: bool,
        ) -> Option<Envelope> {
            None
        }

        /// What a trace calls it.
        fn label(&self) -> (&'static str, Role);

        /// Refuses what `start` could not take.
        fn check<B: Lend>(&self, e: &mut Engine, buffer: &B) -> Result<Self::Checked>;

        fn start(self, e: &mut Engine, index: u32, checked: Self::Checked);

        /// The same, for a caller that will now wait for it.
        #[inline(always)]
        fn start_awaited(self, e: &mut Engine, index: u32, checked: Self::Checked) {
            self.start(e, index, checked);
        }

        /// What it is to do later. Only a [`Triggered`](super::Triggered) action is asked.
        fn defer(self) -> Deferred {
            unreachable!("the action cannot be triggered")
        }
    }
}

impl sealed::Start for Send {
    type Checked = ();

    const WRITES: bool = false;

    #[inline(always)]
    fn at_once(&self, e: &mut Engine, span: &Span, (): (), _: bool) -> Option<Envelope> {
        let envelope = Envelope { len: span.len, ..self.envelope };
        (self.level == Level::Reusable && send::at_once(e, &envelope, span)).then_some(envelope)
    }

    #[inline(always)]
    fn check<B: Lend>(&self, e: &mut Engine, _: &B) -> Result<()> {
        send::check(e, self.envelope.peer)
    }

    #[inline(always)]
    fn start(self, e: &mut Engine, index: u32, (): ()) {
        let envelope = Envelope { len: e.ops[index].span.len, ..self.envelope };
        send::start(e, index, envelope, self.level);
    }

    fn defer(self) -> Deferred {
        Deferred::Send(self.envelope, self.level)
    }

    #[inline(always)]
    fn label(&self) -> (&'static str, Role) {
        ("send", Role::Sends)
    }
}

impl sealed::Start for Recv {
    type Checked = receive::Source;

    #[inline(always)]
    fn at_once(
        &self,
        e: &mut Engine,
        span: &Span,
        _: receive::Source,
        may_spin: bool,
    ) -> Option<Envelope> {
        may_spin.then(|| shortcut::receive_directly(e, &self.0, span)).flatten()
    }

    #[inline(always)]
    fn check<B: Lend>(&self, e: &mut Engine, _: &B) -> Result<receive::Source> {
        receive::check(e, &self.0)
    }

    #[inline(always)]
    fn start(self, e: &mut Engine, index: u32, source: receive::Source) {
        receive::start(e, index, &self.0, source);
    }

    #[inline(always)]
    fn label(&self) -> (&'static str, Role) {
        ("recv", Role::Receives)
    }
}

impl sealed::Start for RecvClaimed {
    type Checked = ();

    fn check<B: Lend>(&self, e: &mut Engine, _: &B) -> Result<()> {
        self.0.check(e)
    }

    fn start(self, e: &mut Engine, index: u32, (): ()) {
        match self.0.redeem() {
            Some(number) => receive::take(e, index, Place::Claimed(number)),
            None => receive::from_nobody(e, index),
        }
    }

    #[inline(always)]
    fn label(&self) -> (&'static str, Role) {
        ("recv", Role::Receives)
    }
}

impl sealed::Start for RecvMany {
    type Checked = ();

    fn check<B: Lend>(&self, e: &mut Engine, buffer: &B) -> Result<()> {
        let min_free = self.min_free;
        match buffer.contiguous_len() {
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

    #[inline(always)]
    fn label(&self) -> (&'static str, Role) {
        ("recv_many", Role::Neither)
    }
}

/// Defines a one-sided action, given whether it writes to its buffer.
macro_rules! one_sided {
    ($(#[$meaning:meta] $name:ident $label:literal: $writes:literal,)*) => {$(
        #[$meaning]
        #[derive(Clone, Debug)]
        pub struct $name(pub(super) Access);

        impl Action for $name {}
        impl Single for $name {}
        impl Triggered for $name {}

        impl sealed::Start for $name {
            type Checked = Option<Direct>;

            const WRITES: bool = $writes;
            const IS_ACCESS: bool = true;

            #[inline(always)]
            fn at_once(&self, e: &mut Engine, span: &Span, to: Option<Direct>, _: bool) -> Option<Envelope> {
                direct::at_once(e, &self.0, to?, *span)
            }

            #[inline(always)]
            fn check<B: Lend>(&self, e: &mut Engine, buffer: &B) -> Result<Option<Direct>> {
                if B::IS_FRESH {
                    return Err(Error::invalid("a one-sided operation needs a buffer of its own"));
                }
                self.0.check(e, buffer.byte_len())
            }

            #[inline(always)]
            fn start(self, e: &mut Engine, index: u32, _: Option<Direct>) {
                access::start(e, index, self.0);
            }

            #[inline(always)]
            fn label(&self) -> (&'static str, Role) {
                ($label, if self.0.notice.is_some() { Role::Sends } else { Role::Neither })
            }

            fn defer(self) -> Deferred {
                Deferred::Access(self.0)
            }
        }
    )*};
}

one_sided! {
    /// Writes to a segment.
    Put "put": false,
    /// Reads from a segment.
    Get "get": true,
    /// Combines elements into a segment.
    Accumulate "accumulate": false,
    /// Combines elements into a segment, and fetches the old ones.
    GetAccumulate "get_accumulate": true,
    /// Updates one word of a segment, and fetches its old value.
    Atomic "atomic": false,
}

/// Adds to a counter.
#[derive(Clone, Copy, Debug)]
pub struct Increment(pub(super) Counter, pub(super) u64);

impl Action for Increment {}
impl Single for Increment {}
impl Triggered for Increment {}

impl sealed::Start for Increment {
    type Checked = ();

    fn check<B: Lend>(&self, e: &mut Engine, _: &B) -> Result<()> {
        e.ops.counters.count(self.0).map(drop)
    }

    fn start(self, e: &mut Engine, index: u32, (): ()) {
        trigger::increment(e, index, self.0, self.1);
        trigger::fire(e);
    }

    fn defer(self) -> Deferred {
        Deferred::Increment(self.0, self.1)
    }

    #[inline(always)]
    fn label(&self) -> (&'static str, Role) {
        ("increment", Role::Neither)
    }
}

/// Revokes keys.
#[derive(Clone, Debug)]
pub struct Revoke(pub(super) Revoked);

#[derive(Clone, Debug)]
pub(super) enum Revoked {
    Key(Key),
    /// All the keys of the segment with this id.
    Segment(usize),
}

impl Action for Revoke {}
impl Single for Revoke {}

impl sealed::Start for Revoke {
    type Checked = Keys;

    fn check<B: Lend>(&self, e: &mut Engine, _: &B) -> Result<Keys> {
        match &self.0 {
            Revoked::Key(key) => grants::own(e, key),
            Revoked::Segment(id) => Ok(Keys::Of(*id)),
        }
    }

    fn start(self, e: &mut Engine, index: u32, keys: Keys) {
        grants::start_revoking(e, index, keys);
    }

    #[inline(always)]
    fn label(&self) -> (&'static str, Role) {
        ("revoke", Role::Neither)
    }
}

/// Is done by every member of a group.
#[derive(Clone, Debug)]
pub struct Collective(pub(super) Call);

impl Action for Collective {}
impl Single for Collective {}

impl sealed::Start for Collective {
    type Checked = Geometry;

    #[inline(always)]
    fn at_once(
        &self,
        e: &mut Engine,
        span: &Span,
        geometry: Geometry,
        may_spin: bool,
    ) -> Option<Envelope> {
        (may_spin && run::repeat(e, &self.0, &geometry, span.ptr))
            .then_some(Envelope { len: span.len, ..Envelope::NULL })
    }

    #[inline(always)]
    fn check<B: Lend>(&self, e: &mut Engine, buffer: &B) -> Result<Geometry> {
        self.0.check(e, buffer.byte_len(), buffer.source())
    }

    #[inline(always)]
    fn start(self, e: &mut Engine, index: u32, geometry: Geometry) {
        run::start(e, index, self.0, geometry, false);
    }

    #[inline(always)]
    fn start_awaited(self, e: &mut Engine, index: u32, geometry: Geometry) {
        run::start(e, index, self.0, geometry, true);
    }

    #[inline(always)]
    fn label(&self) -> (&'static str, Role) {
        (self.0.purpose.name(), Role::Neither)
    }
}
