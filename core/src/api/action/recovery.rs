//! The action of the calls that survive failures.

use super::{Action, Single, sealed::Start};
use crate::{
    Result,
    buffer::Lend,
    coll::RecoveryCall,
    request::{RequestIndex, Role},
    worker::Worker,
};

/// Revokes a group, agrees in one, shrinks one, or forms one.
#[derive(Clone, Debug)]
pub struct Recovery(pub(crate) RecoveryCall);

impl Action for Recovery {}
impl Single for Recovery {}

impl Start for Recovery {
    type Checked = ();

    fn check<B: Lend>(&self, worker: &mut Worker, _: &B) -> Result<()> {
        worker.check_recovery(&self.0)
    }

    fn start(self, worker: &mut Worker, index: RequestIndex, (): ()) {
        worker.start_recovery(index, self.0);
    }

    fn label(&self) -> (&'static str, Role) {
        (self.0.name(), Role::Neither)
    }
}
