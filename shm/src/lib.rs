//! The shared-memory provider of `matchwire`.
//!
//! Frames never pass through here: the core drives the lanes that this provider sets up. Its
//! control thread accepts connections, passes descriptors and notices deaths, whatever the
//! application is doing.

mod control;
mod handshake;
mod home;
mod packet;
mod socket;

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Weak, mpsc},
};

use control::{Command, News};
use hashbrown::HashMap;
use home::Home;
use matchwire_core::{
    Result,
    lane::Hub,
    provider::{
        Admission, Arena, ControlThread, EndpointId, Event, Limits, LinkId, Loose, Mapped, Mapping,
        Provider, ProviderInfo, Region, Sleep,
    },
};
use socket::Name;
pub use socket::node_id;

/// The most arenas of one peer that are mapped or asked for. Others are sent in frames.
const MAX_ARENAS: usize = 4096;

/// What is known of one of a peer's arenas.
enum Foreign {
    Asked,
    Mapped(Arc<Mapping>),
    Refused,
}

/// One endpoint's shared-memory provider.
pub struct Shm {
    control: ControlThread<Command>,
    home: Arc<Home>,
    name: Name,
    news: mpsc::Receiver<News>,
    /// The arenas that the control thread has been told of.
    exposed: HashMap<u64, Weak<Arena>>,
    registered: u64,
    /// Each link's view of its peer's arenas.
    links: HashMap<LinkId, HashMap<u64, Foreign>>,
}

impl Shm {
    /// Starts to accept connections from endpoints with the same `node` on this machine.
    ///
    /// An endpoint that `sleeps_often` has its peers use a fence for
    /// each frame, which spares it a heavy barrier for each sleep.
    pub fn open(admission: Admission, node: &str, sleeps_often: bool) -> Result<Self> {
        let (home, name) = (Arc::new(Home::create(admission, sleeps_often)?), Name::new(node)?);
        let (outbox, news) = mpsc::channel();
        let control = ControlThread::spawn("shm", |orders| {
            control::prepare(home.clone(), &name, orders, outbox)
        })?;
        let (exposed, links) = Default::default();
        Ok(Self { control, home, name, news, exposed, registered: 0, links })
    }
}

// SAFETY: it gives out only mappings, which it drops in `poll` and `disconnect` alone.
unsafe impl Provider for Shm {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn describe(&self) -> ProviderInfo {
        ProviderInfo::new(self.name(), "memory", None, [("membarrier", &self.home.has_barrier)])
    }

    fn statistics(&self) -> Vec<(&'static str, u64)> {
        vec![("registrations", self.registered)]
    }

    fn limits(&self) -> Limits {
        Limits::default()
    }

    fn address(&self) -> Vec<u8> {
        bytemuck::bytes_of(&self.name).to_vec()
    }

    fn reaches(&self, address: &[u8]) -> bool {
        bytemuck::try_from_bytes(address).is_ok_and(|name| self.name.is_neighbour(name))
    }

    fn connect(&mut self, peer: EndpointId, address: &[u8]) {
        self.control.order(Command::Connect(peer, *bytemuck::from_bytes(address)));
    }

    fn disconnect(&mut self, link: LinkId) -> Loose {
        self.links.remove(&link);
        self.control.order(Command::Disconnect(link));
        Loose::default()
    }

    fn poll(&mut self) -> Option<Event> {
        // News of a link that has been disconnected comes before any of the next with its number.
        self.news.try_iter().find_map(|news| match news {
            News::Connected(connection) => {
                self.links.insert(connection.link, HashMap::new());
                Some(Event::Connected(connection))
            }
            News::Unreachable(peer, reason) => Some(Event::Unreachable(peer, reason)),
            News::Lost(link, reason) => {
                self.links.contains_key(&link).then(|| Event::Lost(link, reason.to_owned()))
            }
            News::Arena(link, key, mapping) => {
                let arenas = self.links.get_mut(&link)?;
                arenas.retain(|_, arena| match arena {
                    Foreign::Asked => true,
                    Foreign::Mapped(mapping) => !Arena::is_retired(mapping),
                    Foreign::Refused => mapping.is_none(),
                });
                arenas.insert(key, mapping.map(Arc::new).map_or(Foreign::Refused, Foreign::Mapped));
                Some(Event::Mapped(link))
            }
        })
    }

    fn hub(&mut self) -> Option<Hub> {
        Some(self.home.hub())
    }

    fn expose(&mut self, arena: &Arc<Arena>) -> Option<Region> {
        if !self.exposed.contains_key(&arena.id()) {
            self.exposed.retain(|_, arena| arena.strong_count() > 0);
            self.exposed.insert(arena.id(), Arc::downgrade(arena));
            self.registered += 1;
            *self.home.exposed() = self.exposed.clone();
        }
        Some(Region { key: arena.id(), at: 0 })
    }

    fn map(&mut self, link: LinkId, key: u64) -> Mapped<'_> {
        let is_new =
            |arenas: &&mut HashMap<_, _>| !arenas.contains_key(&key) && arenas.len() < MAX_ARENAS;
        if let Some(arenas) = self.links.get_mut(&link).filter(is_new) {
            arenas.insert(key, Foreign::Asked);
            self.control.order(Command::Fetch(link, key));
        }
        match self.links.get(&link).and_then(|arenas| arenas.get(&key)) {
            Some(Foreign::Mapped(mapping)) => Mapped::Ready(mapping),
            Some(Foreign::Asked) => Mapped::Pending,
            Some(Foreign::Refused) | None => Mapped::No,
        }
    }

    fn arm(&mut self) {
        self.home.alarm.clear();
    }

    fn waker(&self) -> Option<Box<dyn Fn() + Send + Sync>> {
        let home = Arc::downgrade(&self.home);
        Some(Box::new(move || home.upgrade().iter().for_each(|home| home.ring())))
    }

    fn sleep_on<'a>(&'a self, watch: &mut dyn FnMut(BorrowedFd<'a>)) -> Sleep {
        watch(self.home.alarm.as_fd());
        Sleep::Soundly
    }
}
