//! The action of every collective.

use super::{Action, Single, sealed::Start};
use crate::{
    Envelope, Result,
    buffer::{Lend, Span},
    coll::{Admission, Call},
    request::{RequestIndex, Role},
    worker::Worker,
};

/// Is done by every member of a group.
#[derive(Clone, Debug)]
pub struct Collective(pub(crate) Call);

impl Action for Collective {}
impl Single for Collective {}

impl Start for Collective {
    type Checked = Admission;

    const MAY_STOP_HALFWAY: bool = true;

    fn prepared(&self, worker: &mut Worker) {
        worker.note_collective_prepared(&self.0);
    }

    #[inline(always)]
    fn try_immediate(
        &self,
        worker: &mut Worker,
        span: &Span,
        admission: Admission,
        may_spin: bool,
    ) -> Option<Envelope> {
        (may_spin && worker.repeat_collective(&self.0, &admission, span))
            .then_some(Envelope { len: span.len(), ..Envelope::NULL })
    }

    #[inline(always)]
    fn check<B: Lend>(&self, worker: &mut Worker, buffer: &B) -> Result<Admission> {
        worker.check_collective(&self.0, buffer.byte_len(), buffer.source_len())
    }

    #[inline(always)]
    fn with_source(admission: Admission, source: Span) -> Admission {
        admission.with_source(source)
    }

    #[inline(always)]
    fn start(self, worker: &mut Worker, index: RequestIndex, admission: Admission) {
        worker.start_collective(index, self.0, admission, false);
    }

    #[inline(always)]
    fn start_awaited(self, worker: &mut Worker, index: RequestIndex, admission: Admission) {
        worker.start_collective(index, self.0, admission, true);
    }

    #[inline(always)]
    fn label(&self) -> (&'static str, Role) {
        (self.0.name(), Role::Neither)
    }
}
