//! What the application's thread and the control thread share, and how each calls on the other.

use std::sync::{
    Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, Ordering},
};

use matchwire_transport::{
    LinkId, LocalAtomics, RdmaOp, RemoteAddr, Result,
    wireup::{EventFd, Mailbox},
};

use crate::{data_path::DataPath, packet::Packet};

/// What the agent is told through its mailbox.
pub(crate) enum Order {
    /// Ask the peer whether it still has the link.
    Check(LinkId),
    /// The core has finished with the link.
    Close(LinkId),
    /// A link that is not yet open has heard from its peer, or has failed.
    Probed(LinkId),
    /// A packet has come through libfabric, for the link that had this cookie.
    Packet { link: LinkId, cookie: u64, packet: Packet },
}

pub(crate) struct State {
    pub(crate) data_path: DataPath,
    /// Whether the control thread makes the progress, since the application does not.
    pub(crate) is_standing_in: bool,
}

pub(crate) struct Shared {
    state: Mutex<State>,
    /// Whether the application has anything to poll, which it has not before the first connection.
    pub(crate) is_used: AtomicBool,
    /// Whether the application has polled since the thread last looked, and left nothing for it to do.
    pub(crate) is_looked_after: AtomicBool,
    /// Whether the application has slept lightly since the thread last looked.
    pub(crate) is_napping: AtomicBool,
    /// Whether the application has taken the progress back since the thread last looked.
    pub(crate) has_returned: AtomicBool,
    /// Whether the application has prepared to sleep since the last local atomic.
    pub(crate) is_armed: AtomicBool,
    /// Wakes the application's thread.
    pub(crate) event_fd: EventFd,
    pub(crate) agent: Mailbox<Order>,
}

impl Shared {
    pub(crate) fn new(data_path: DataPath, agent: Mailbox<Order>) -> Result<Self> {
        Ok(Self {
            state: State { data_path, is_standing_in: false }.into(),
            is_used: false.into(),
            is_looked_after: false.into(),
            is_napping: false.into(),
            has_returned: false.into(),
            is_armed: false.into(),
            event_fd: EventFd::new()?,
            agent,
        })
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks the data path for the application. If the control thread was making the progress, it
    /// is woken, since the completions that it sleeps on will now be taken here.
    #[inline(always)]
    pub(crate) fn enter(&self) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        if state.is_standing_in {
            state.is_standing_in = false;
            self.relieve_agent();
        }
        state
    }

    #[cold]
    fn relieve_agent(&self) {
        self.is_looked_after.store(true, Ordering::Relaxed);
        self.has_returned.store(true, Ordering::Release);
        self.agent.wake();
    }
}

impl LocalAtomics for Shared {
    fn update(&self, op: RdmaOp, word: RemoteAddr) -> Result<u64> {
        let mut state = self.enter();
        let old = state.data_path.update_own(op, word);
        // The control thread may just have taken the completions that the application sleeps on.
        if self.is_armed.load(Ordering::Relaxed) {
            self.is_armed.store(false, Ordering::Relaxed);
            self.event_fd.raise();
        }
        old
    }
}
