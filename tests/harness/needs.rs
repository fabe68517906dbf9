//! What a test of the contract may need, and some variant of a provider lacks by its nature.

use std::io::Write;

use super::{Job, devices};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Credits for three frames to a receiver that makes no progress. A short send queue leaves verbs fewer.
    SpareCredits,
    /// A process that is stopped or killed inside a call holds up no other. In libfabric's `shm` it can
    /// hold a lock of its peers', or cut them off from each other.
    NoSharedLocks,
    /// libfabric answers within a `keepalive` of a second or two. On an emulated device it cannot.
    PromptFabric,
    /// The provider has MRs, or makes its system calls through a C library. `tcp` does neither.
    Device,
    /// An endpoint can be closed halfway through a read. A stand-in for a device cannot close the `tcp` beneath it then.
    ClosingMidRead,
    /// Every seed of a simulation runs on the network. The test says why beside it.
    NoSimulatedShm,
}

/// A provider, as the environment has set it up.
#[derive(Clone, Copy)]
pub(super) enum Variant<'a> {
    Tcp,
    Verbs { has_short_queue: bool },
    Fabric { name: &'a str },
}

impl Variant<'_> {
    fn lacks(self, need: Need) -> bool {
        match need {
            Need::SpareCredits => matches!(self, Self::Verbs { has_short_queue: true }),
            Need::NoSharedLocks => matches!(self, Self::Fabric { name: "shm" }),
            Need::PromptFabric => {
                matches!(self, Self::Fabric { name: "verbs" }) && devices::is_guest()
            }
            Need::Device => matches!(self, Self::Tcp),
            Need::ClosingMidRead => {
                matches!(self, Self::Fabric { name } if name.starts_with("strict:"))
            }
            Need::NoSimulatedShm => false,
        }
    }

    /// Whether a test applies to this variant. It says so if not, which is no failure under `SUITE_MUST_RUN`.
    pub(super) fn suits(self, path: &str, job: &Job) -> bool {
        let Some(need) = job.needs.iter().find(|&&need| self.lacks(need)) else { return true };
        let _ = writeln!(std::io::stderr(), "does not apply, since it needs {need:?}: {path}");
        false
    }
}
