//! The TCP provider of `matchwire`, which needs nothing but the kernel.
//!
//! A link is one TCP connection: the one that the wire-up has authenticated. While the program uses the links, its
//! own thread reads and writes them. Once it has gone away, as `lease` tells, the control thread writes what it has
//! left, answers one-sided requests, and keeps other frames for it.

mod agent;
mod burst;
#[cfg(fuzzing)]
pub mod fuzzing;
mod inbox;
mod lease;
mod link;
mod links;
mod outbox;
mod record;
mod socket;
mod store;

use std::{
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, Instant},
};

use agent::TcpAgent;
use lease::Signals;
use links::{Counts, Links};
use matchwire_transport::{
    Capabilities, Error, Event, LinkId, Network, Payload, Provider, ProviderInfo, Responders,
    Result, Room, Sleep, Unfenced,
    wireup::{ConnId, Control, Mailbox, interfaces},
    with_descriptor,
};
use rustix::event::epoll;

const NAME: &str = "tcp";
const CAPABILITIES: Capabilities = Capabilities {
    max_frame: record::MAX_FRAME,
    max_transfer: 0,
    max_gather: 0,
    has_mrs: false,
    has_atomics: false,
    reads_outlast_link: false,
    has_sinks: false,
    has_revocable_pins: false,
    has_bulk: true,
};

/// The provider's settings. Their defaults and meanings are in `matchwire`'s table.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Options {
    pub keepalive: Duration,
    pub linger: Duration,
    /// The interface to name for a person, until a link has shown which is used.
    pub interface: String,
}

/// What the program's thread and the control thread share.
struct Shared {
    links: Mutex<Links>,
    signals: Arc<Signals>,
    /// Watches the sockets of the links.
    epoll: Arc<OwnedFd>,
    /// This machine's address on the first link that a peer was offered.
    near: OnceLock<IpAddr>,
}

impl Shared {
    #[inline]
    fn lock(&self) -> MutexGuard<'_, Links> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One endpoint's TCP provider.
pub struct Tcp {
    shared: Arc<Shared>,
    disconnects: Mailbox<ConnId>,
    /// The room that was last reserved. A link's own buffer would not do, since the control thread may move that.
    frame: Vec<u8>,
    /// Whether closing waits for acknowledgements, which wake nobody.
    is_flushing: bool,
    interface: String,
}

impl Tcp {
    /// Attaches the provider to a control thread.
    pub fn open(control: &Control, options: Options) -> Result<Self> {
        let epoll = with_descriptor(|| epoll::create(epoll::CreateFlags::CLOEXEC));
        let epoll = Arc::new(epoll.map_err(|cause| Error::system("create an epoll set", cause))?);
        let signals = Arc::new(Signals::new()?);
        let shared = Arc::new(Shared {
            links: Links::new(epoll.clone(), signals.clone()).into(),
            signals,
            epoll,
            near: OnceLock::new(),
        });
        let (disconnects, orders) = control.mailbox();
        control.attach(TcpAgent::new(
            shared.clone(),
            orders,
            control.admission().id.job,
            options.keepalive,
            options.linger,
        ));
        Ok(Self {
            shared,
            disconnects,
            frame: Vec::new(),
            is_flushing: false,
            interface: options.interface,
        })
    }
}

impl Provider for Tcp {
    fn name(&self) -> &'static str {
        NAME
    }

    fn describe(&self) -> ProviderInfo {
        let has_link =
            |near: &IpAddr| interfaces().ok()?.into_iter().find(|found| found.ip() == *near);
        let used = self.shared.near.get().and_then(has_link);
        let interface = used.as_ref().map_or(&self.interface, |used| &used.name);
        let line_rate = matchwire_transport::line_rate(interface, 1);
        ProviderInfo::new(NAME, interface, line_rate, [("longest frame", &record::MAX_FRAME)])
    }

    fn statistics(&self) -> Vec<(&'static str, u64)> {
        let Counts { writes, reads, looks } = self.shared.lock().counts;
        vec![("socket_writes", writes), ("socket_reads", reads), ("socket_polls", looks)]
    }

    fn disconnect(&mut self, link: LinkId) -> Unfenced {
        let conn = self.shared.lock().close(link);
        if let Some(conn) = conn {
            self.disconnects.order(conn);
        }
        Unfenced::default()
    }

    #[inline]
    fn poll(&mut self) -> Option<Event<'_>> {
        if !self.shared.signals.is_wanted() {
            return None;
        }
        let mut links = self.shared.lock();
        // SAFETY: the control thread leaves the bytes of a frame that is lent in place. Only `poll` and
        // `disconnect` take it back, and the event borrows `self` so that neither can be called.
        unsafe { std::mem::transmute::<Option<Event<'_>>, Option<Event<'_>>>(links.poll()) }
    }

    fn arm(&mut self) {
        self.shared.signals.event_fd.clear();
        self.shared.lock().arm();
    }

    fn waker(&self) -> Option<Box<dyn Fn() + Send + Sync>> {
        let signals = Arc::downgrade(&self.shared.signals);
        Some(Box::new(move || {
            if let Some(signals) = signals.upgrade() {
                signals.event_fd.raise();
            }
        }))
    }

    fn sleep_on<'a>(&'a self, watch: &mut dyn FnMut(BorrowedFd<'a>)) -> Sleep {
        watch(self.shared.signals.event_fd.as_fd());
        let mut links = self.shared.lock();
        if !links.is_empty() {
            // The program wakes as soon as the control thread does, and then reads for itself.
            watch(self.shared.epoll.as_fd());
            self.shared.signals.set_wanted(true);
        }
        links.sleep().min(if self.is_flushing { Sleep::Lightly } else { Sleep::Soundly })
    }
}

impl Network for Tcp {
    fn capabilities(&self) -> Capabilities {
        CAPABILITIES
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Option<Room<'_>> {
        self.frame.resize(self.frame.len().max(len), 0);
        self.shared.lock().has_room(link).then(|| Room::from(&mut self.frame[..len]))
    }

    fn commit(&mut self, link: LinkId, len: usize) {
        let (header, payload) =
            Payload::from(&self.frame[..len]).words().expect("a frame has its header");
        self.shared.lock().commit(link, &header, payload);
    }

    #[inline]
    fn send(&mut self, link: LinkId, header: &[u64; 3], payload: Payload<'_>) -> bool {
        let mut links = self.shared.lock();
        let has_room = links.has_room(link);
        if has_room {
            links.commit(link, header, payload);
        }
        has_room
    }

    fn batch(&mut self, on: bool) {
        self.shared.lock().batch(on);
    }

    fn is_flushed(&mut self) -> bool {
        self.is_flushing = !self.shared.lock().is_flushed();
        !self.is_flushing
    }

    fn is_confirmed(&mut self, link: LinkId, since: Instant) -> bool {
        self.shared.lock().is_confirmed(link, since)
    }

    fn bulk(&mut self) -> Option<&mut dyn matchwire_transport::Bulk> {
        Some(self)
    }

    fn set_responders(&mut self, responders: Arc<dyn Responders>) {
        self.shared.lock().set_responders(responders);
    }
}

impl matchwire_transport::Bulk for Tcp {
    fn send(&mut self, link: LinkId, header: &[u64; 3], payload: Payload<'_>) -> usize {
        self.shared.lock().send_bulk(link, header, payload)
    }

    fn receive(&mut self, link: LinkId, sink: Room<'_>) -> usize {
        self.shared.lock().receive_bulk(link, sink)
    }

    fn expect(&mut self, link: LinkId, len: usize) {
        self.shared.lock().expect_bulk(link, len);
    }

    fn defer_next(&mut self, link: LinkId) {
        self.shared.lock().defer_next(link);
    }
}
