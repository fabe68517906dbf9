//! The shared-memory provider of `matchwire`.
//!
//! Frames go through a [`ShmChannel`], which the core drives inline. [`Shm`] sets the channels up: its
//! agent on the control thread passes descriptors and notices deaths, whatever the application is doing.

mod agent;
mod channel;
mod exchange;
mod foreign;
mod handshake;
mod packet;
mod shared;
mod shared_memory;
#[cfg(test)]
mod tests;

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, mpsc},
    time::Duration,
};

use agent::{CmEvent, Order, ShmAgent};
pub use channel::*;
use foreign::ForeignExtents;
use hashbrown::HashMap;
use matchwire_transport::{
    Arena, Event, Fence, LinkId, Provider, ProviderInfo, RemoteAddr, Result, Sleep, Unfenced,
    wireup::Control,
};
use shared::Shared;
pub use shared_memory::{Mapped, SharedMemory};

/// The longest wait for the control thread to send an extent. After that, the peer asks for it if it must.
const GIVING: Duration = Duration::from_millis(100);

/// How many of the extents that a peer has been given are remembered.
const GIVEN: usize = 16;

/// The application's side of a connection.
#[derive(Default)]
struct Link {
    /// Until the core takes it.
    channel: Option<Box<ShmChannel>>,
    extents: Option<Box<ForeignExtents>>,
    /// The ids of the extents that the peer was last given, newest first.
    given: Vec<u64>,
    /// Whether it has been reported as lost, so that its peer is known to have closed its channel.
    is_lost: bool,
}

/// One endpoint's shared-memory provider.
pub struct Shm {
    shared: Arc<Shared>,
    events: mpsc::Receiver<CmEvent>,
    /// The ids of extents that have been exported, each at a place that its id gives. Finding one here
    /// spares a long message the lock.
    lately_exported: [u64; 64],
    registered: u64,
    links: HashMap<LinkId, Link>,
}

impl Shm {
    /// Attaches the provider to a control thread, which had best not have started.
    ///
    /// An endpoint that `is_fenced` has its peers use a fence for
    /// each frame, which spares it a heavy barrier for each sleep.
    pub fn open(control: &Control, is_fenced: bool) -> Result<Self> {
        let (mailbox, orders) = control.mailbox();
        let shared = Arc::new(Shared::create(mailbox, is_fenced)?);
        let (outbox, events) = mpsc::channel();
        control.attach(ShmAgent::new(shared.clone(), orders, outbox));
        Ok(Self { shared, events, lately_exported: [0; _], registered: 0, links: HashMap::new() })
    }
}

impl Provider for Shm {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn describe(&self) -> ProviderInfo {
        ProviderInfo::new(self.name(), "memory", None, [("membarrier", &self.shared.has_barrier)])
    }

    fn statistics(&self) -> Vec<(&'static str, u64)> {
        vec![("registrations", self.registered)]
    }

    fn disconnect(&mut self, link: LinkId) -> Unfenced {
        let may_be_running = self.links.remove(&link).is_some_and(|link| !link.is_lost);
        let fence = may_be_running.then(Fence::default);
        self.shared.agent.order(Order::Disconnect(link, fence.clone()));
        Unfenced { writes: fence.clone(), sinks: fence, ..Unfenced::default() }
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        // An event of a link that has been disconnected comes before any of the next with its number.
        self.events.try_iter().find_map(|event| match event {
            CmEvent::Connected(connection, channel) => {
                self.links
                    .insert(connection.link, Link { channel: Some(channel), ..Link::default() });
                Some(Event::Connected(connection))
            }
            CmEvent::Lost(link, reason) => {
                self.links.get_mut(&link)?.is_lost = true;
                Some(Event::Lost(link, reason))
            }
            CmEvent::Extent(link, key, mapping) => {
                self.links.get_mut(&link)?.extents.get_or_insert_default().answer(key, mapping);
                Some(Event::Mapped(link))
            }
            CmEvent::Retired(link, key) => {
                self.links.get_mut(&link)?.extents.as_mut()?.retire(key);
                None
            }
        })
    }

    fn arm(&mut self) {
        self.shared.event_fd.clear();
    }

    fn waker(&self) -> Option<Box<dyn Fn() + Send + Sync>> {
        let shared = Arc::downgrade(&self.shared);
        Some(Box::new(move || {
            if let Some(shared) = shared.upgrade() {
                shared.notify();
            }
        }))
    }

    fn sleep_on<'a>(&'a self, watch: &mut dyn FnMut(BorrowedFd<'a>)) -> Sleep {
        watch(self.shared.event_fd.as_fd());
        Sleep::Soundly
    }
}

impl SharedMemory for Shm {
    fn local(&mut self) -> ShmLocal {
        self.shared.local()
    }

    fn take_channel(&mut self, link: LinkId) -> Option<ShmChannel> {
        self.links.get_mut(&link)?.channel.take().map(|channel| *channel)
    }

    fn map(&mut self, link: LinkId, rkey: u64) -> Mapped<'_> {
        let Some(Link { extents, .. }) = self.links.get_mut(&link) else { return Mapped::No };
        extents
            .get_or_insert_default()
            .map(rkey, || self.shared.agent.order(Order::Fetch(link, rkey)))
    }

    fn give(&mut self, link: LinkId, rkey: u64) {
        if let Some(Link { given, .. }) = self.links.get_mut(&link)
            && !given.contains(&rkey)
        {
            given.truncate(GIVEN - 1);
            given.insert(0, rkey);
            let (done, wait) = mpsc::channel();
            self.shared.agent.order(Order::Give(link, rkey, done));
            let _ = wait.recv_timeout(GIVING);
        }
    }

    fn export(&mut self, arena: &Arc<Arena>) -> Option<RemoteAddr> {
        let key = arena.extent().id();
        let place = key as usize % self.lately_exported.len();
        if self.lately_exported[place] != key {
            self.lately_exported[place] = key;
            self.registered += u64::from(self.shared.export(arena.extent()));
        }
        Some(RemoteAddr { rkey: key, addr: arena.start() })
    }
}
