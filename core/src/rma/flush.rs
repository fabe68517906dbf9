//! What is under way to each owner, and waits for it to drain.

use std::sync::atomic::{Ordering, fence};

use crate::{
    Deadline, Error, Peer, Result,
    engine::{Engine, wait},
    protocol::device,
    provider::{Purpose, Region, Token, Work},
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

#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub(super) operations: usize,
    /// Those that are unanswered. Their operations may have completed.
    pub(super) requests: usize,
    /// Counts the puts that completed while a device still had their writes.
    pub(super) written: usize,
    /// How many of those the latest flush stands for, and how many are known to be visible.
    flushing: usize,
    visible: usize,
    /// A byte of the owner's that stays readable.
    readable: Region,
}

#[derive(Default)]
pub(crate) struct Loads {
    /// By the owner's index, as far as the highest that has been used.
    by_owner: Vec<Load>,
    requests: usize,
    /// The owners whose `written` is ahead of their `visible`.
    unflushed: hashbrown::HashSet<Peer>,
    /// For each owner, the first failure of an operation that had already completed.
    failures: Vec<(Peer, Error)>,
}

impl Loads {
    #[inline]
    pub(super) fn of(&mut self, owner: Peer) -> &mut Load {
        let index = owner.index() as usize;
        if self.by_owner.len() <= index {
            self.by_owner.resize(index + 1, Load::default());
        }
        &mut self.by_owner[index]
    }

    pub(super) fn await_reply(&mut self, owner: Peer) {
        self.of(owner).requests += 1;
        self.requests += 1;
    }

    /// Returns false if none was awaited.
    pub(super) fn take_reply(&mut self, owner: Peer) -> bool {
        let count = self.of(owner).requests.min(1);
        self.of(owner).requests -= count;
        self.requests -= count;
        count == 1
    }

    pub(super) fn leave_unflushed(&mut self, owner: Peer, readable: Region) {
        let load = self.of(owner);
        (load.written, load.readable) = (load.written + 1, readable);
        if load.written == load.visible + 1 {
            self.unflushed.insert(owner);
        }
    }

    /// Drops the failure of an owner that has lost its entry, unless a flush of all would miss it.
    pub(crate) fn forget(&mut self, owner: Peer) {
        let first = self.failures.first().map(|failure| failure.0);
        self.failures.retain(|failure| failure.0 != owner || first == Some(owner));
    }

    pub(super) fn keep_failure(&mut self, owner: Peer, error: Error) {
        if self.failures.iter().all(|failure| failure.0 != owner) {
            self.failures.push((owner, error));
        }
    }
}

/// Whether an owner can see the first `written` puts that completed early. If not, a flush of them
/// is started unless one is under way.
pub(super) fn is_visible(e: &mut Engine, owner: Peer, written: usize) -> bool {
    let load = *e.rma.loads.of(owner);
    if load.flushing < written
        && let Some(route) = e.peers.link(owner).and_then(|link| link.route)
    {
        let token = Token { purpose: Purpose::Flush, id: 0, offset: load.written };
        match device::fetch(&mut e.net, &route, (Work::Flush, load.readable), 1, token) {
            Ok(()) => e.rma.loads.of(owner).flushing = load.written,
            Err(_) => e.rma.polls = true,
        }
    }
    load.visible >= written
}

pub(crate) fn flushed(e: &mut Engine, owner: Peer, token: Token) {
    let load = e.rma.loads.of(owner);
    load.visible = token.offset;
    if load.visible == load.written {
        e.rma.loads.unflushed.remove(&owner);
    }
}

/// Notes that an owner will answer no more requests.
pub(crate) fn lost(e: &mut Engine, owner: Peer, error: &Error) {
    let loads = &mut e.rma.loads;
    let Some(load) = loads.by_owner.get_mut(owner.index() as usize) else { return };
    let unanswered = std::mem::take(&mut load.requests);
    (load.flushing, load.visible) = (load.written, load.written);
    loads.requests -= unanswered;
    if loads.unflushed.remove(&owner) || unanswered > 0 {
        loads.keep_failure(owner, error.clone());
    }
}

pub(crate) fn has_drained(e: &mut Engine, which: Flush) -> bool {
    let is_flushed = |e: &mut Engine, owner| {
        let written = e.rma.loads.of(owner).written;
        is_visible(e, owner, written)
    };
    match which {
        Flush::Local => e.rma.running.is_empty(),
        Flush::Peer(owner) if !e.peers.has_entry(owner) => true,
        Flush::Peer(owner) => {
            let load = e.rma.loads.of(owner);
            load.operations + load.requests == 0 && is_flushed(e, owner)
        }
        Flush::All if !e.rma.running.is_empty() || e.rma.loads.requests > 0 => false,
        Flush::All => {
            let owners = std::mem::take(&mut e.rma.loads.unflushed);
            owners.iter().for_each(|&owner| _ = is_flushed(e, owner));
            e.rma.loads.unflushed = owners;
            e.rma.loads.unflushed.is_empty()
        }
    }
}

pub(crate) fn check(e: &Engine, which: Flush) -> Result<()> {
    match which {
        Flush::Peer(owner) if !e.peers.has_entry(owner) => {
            e.peers.check(owner).and(e.peers.lost(owner).map_or(Ok(()), Err))
        }
        _ => Ok(()),
    }
}

pub(crate) fn flush(e: &mut Engine, which: Flush, deadline: Deadline) -> Result<()> {
    check(e, which)?;
    match wait::until(e, deadline, |e| has_drained(e, which)) {
        true => outcome(e, which),
        false => Err(Error::TIMED_OUT),
    }
}

/// What a flush that has drained reports.
pub(crate) fn outcome(e: &mut Engine, which: Flush) -> Result<()> {
    if which == Flush::Local {
        return Ok(());
    }
    fence(Ordering::SeqCst);
    let failures = &mut e.rma.loads.failures;
    let first =
        failures.iter().position(|failure| which == Flush::All || which == Flush::Peer(failure.0));
    first.map_or(Ok(()), |first| Err(failures.remove(first).1))
}
