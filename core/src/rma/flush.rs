//! What is under way to each owner, and waits for it to drain.

use std::sync::atomic::{Ordering, fence};

use hashbrown::HashMap;

use crate::{
    Deadline, Error, Peer, Result,
    engine::{Engine, wait},
};

/// Which one-sided operations a [flush](crate::Endpoint::flush) waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flush {
    /// All of them, until they have completed and their buffers are free.
    Local,
    /// Those to one owner, until they have completed and are visible there.
    Peer(Peer),
    /// All of them, until they have completed and are visible at their targets.
    All,
}

#[derive(Default)]
pub(super) struct Load {
    pub(super) operations: usize,
    /// Those that are unanswered. Their operations may have completed.
    pub(super) requests: usize,
}

#[derive(Default)]
pub(crate) struct Loads {
    /// Only owners with something under way are here.
    busy: HashMap<Peer, Load>,
    /// For each owner, the first failure of an operation that had already completed.
    failures: Vec<(Peer, Error)>,
}

impl Loads {
    pub(super) fn of(&mut self, owner: Peer) -> &mut Load {
        self.busy.entry(owner).or_default()
    }

    pub(super) fn tidy(&mut self, owner: Peer) {
        if self.busy.get(&owner).is_some_and(|load| load.operations + load.requests == 0) {
            self.busy.remove(&owner);
        }
    }

    pub(super) fn keep_failure(&mut self, owner: Peer, error: Error) {
        if self.failures.iter().all(|failure| failure.0 != owner) {
            self.failures.push((owner, error));
        }
    }
}

/// Notes that an owner will answer no more requests.
pub(crate) fn lost(e: &mut Engine, owner: Peer, error: &Error) {
    if std::mem::take(&mut e.rma.loads.of(owner).requests) > 0 {
        e.rma.loads.keep_failure(owner, error.clone());
    }
    e.rma.loads.tidy(owner);
}

pub(crate) fn flush(e: &mut Engine, which: Flush, deadline: Deadline) -> Result<()> {
    if let Flush::Peer(owner) = which {
        e.peers.check(owner)?;
    }
    let drained = wait::until(e, deadline, |e| match which {
        Flush::Local => e.rma.running.is_empty(),
        Flush::Peer(owner) => !e.rma.loads.busy.contains_key(&owner),
        Flush::All => e.rma.loads.busy.is_empty(),
    });
    if !drained || which == Flush::Local {
        return drained.then_some(()).ok_or(Error::TIMED_OUT);
    }
    fence(Ordering::SeqCst);
    let failures = &mut e.rma.loads.failures;
    let first =
        failures.iter().position(|failure| which == Flush::All || which == Flush::Peer(failure.0));
    first.map_or(Ok(()), |first| Err(failures.remove(first).1))
}
