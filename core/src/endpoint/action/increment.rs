//! The action that only moves a counter.

use super::{Action, Single, Triggered, sealed::Start};
use crate::{
    Counter, Result,
    engine::Engine,
    insight::trace::Role,
    memory::Lend,
    protocol::trigger::{self, Deferred},
};

/// Adds to a counter.
#[derive(Clone, Copy, Debug)]
pub struct Increment(pub(crate) Counter, pub(crate) u64);

impl Action for Increment {}
impl Single for Increment {}
impl Triggered for Increment {}

impl Start for Increment {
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
