//! Keeps memory from being reused while a transfer that has outlasted its link may still touch it.

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard},
};

/// What a fence keeps alive. It is leaked if the fence never passes.
#[derive(Default)]
struct Quarantine {
    has_passed: bool,
    owners: Vec<Box<dyn Send>>,
}

impl Drop for Quarantine {
    fn drop(&mut self) {
        for owner in self.owners.drain(..) {
            std::mem::forget(owner);
        }
    }
}

/// The moment after which the transfers of a link that has ended can touch no local memory. The
/// provider [passes](Self::pass) it, from any thread. Clones name the same moment.
#[derive(Clone, Default)]
pub struct Fence(Arc<Mutex<Quarantine>>);

impl Fence {
    fn state(&self) -> MutexGuard<'_, Quarantine> {
        crate::sync::lock(&self.0)
    }

    /// Says that the transfers have stopped, and drops what was quarantined.
    pub fn pass(&self) {
        let mut state = self.state();
        state.has_passed = true;
        let owners = std::mem::take(&mut state.owners);
        drop(state);
        drop(owners);
    }

    /// Whether the transfers have stopped.
    pub fn has_passed(&self) -> bool {
        self.state().has_passed
    }

    /// Whether anything is quarantined, or a clone could still quarantine something or ask. If not, the
    /// provider need not find out when the transfers stop.
    pub fn is_awaited(&self) -> bool {
        Arc::strong_count(&self.0) > 1 || !self.state().owners.is_empty()
    }

    /// Keeps the owner of some memory until the fence has passed.
    pub fn quarantine(&self, owner: impl Send + 'static) {
        let mut state = self.state();
        if !state.has_passed {
            state.owners.push(Box::new(owner));
        }
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fence").field("has_passed", &self.has_passed()).finish()
    }
}

/// What may go on after a link has ended, on a provider that cannot stop it at once, and until when.
#[derive(Clone, Debug, Default)]
pub struct Unfenced {
    /// This side's RDMA reads may still land in registered memory.
    pub reads: Option<Fence>,
    /// The peer may still write to, or read from, the memory that it has attached or mapped, even once
    /// the MRs of that have been deregistered.
    pub writes: Option<Fence>,
    /// The peer may still write to the sinks that it was given.
    pub sinks: Option<Fence>,
    /// Whether frames may have arrived that the core has not handled, and now never will.
    pub has_unread_frames: bool,
}
