//! What the control thread does for shared memory: it makes channels, passes extents, and notices deaths.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use hashbrown::HashSet;
use matchwire_transport::{
    Capabilities, Connection, Fence, LinkId, Mapping,
    wireup::{
        Agent, ConnId, ConnectError, Connections, Departure, End, Meeting, Message, Opening,
        Readiness,
    },
};
use slab::Slab;

use crate::{
    channel::{PeerMappings, ShmChannel},
    exchange::ExtentExchange,
    handshake::{self, Established},
    packet::Packet,
    shared::Shared,
};

/// How often to look for disconnected peers that nothing waits for any more.
const REVIEW: Duration = Duration::from_millis(100);

pub(crate) enum Order {
    /// With the fence to pass once the peer has closed its channel, unless it is known to have.
    Disconnect(LinkId, Option<Fence>),
    Fetch(LinkId, u64),
    /// Sends the extent with this id, and then drops the sender.
    Give(LinkId, u64, mpsc::Sender<()>),
    /// The exported extent with this id has been dropped.
    Retire(u64),
}

/// What the agent tells the application's thread.
pub(crate) enum CmEvent {
    Connected(Box<Connection>, Box<ShmChannel>),
    Lost(LinkId, String),
    Extent(LinkId, u64, Option<Mapping>),
    Retired(LinkId, u64),
}

struct Link {
    conn: ConnId,
    stage: Stage,
}

enum Stage {
    /// The memory of a channel that has been offered.
    Offered(Mapping),
    Established(Established),
    Open(Arc<PeerMappings>, ExtentExchange),
    /// It has ended, and its number is in use until the core disconnects it.
    Lost,
    /// Disconnected here, while the peer may be in the middle of an access. The peer ends its half of
    /// the stream only once its core has closed the channel, so the end of the stream passes the fence.
    Disconnecting(Arc<PeerMappings>, Fence),
}

pub(crate) struct ShmAgent {
    shared: Arc<Shared>,
    orders: mpsc::Receiver<Order>,
    events: mpsc::Sender<CmEvent>,
    links: Slab<Link>,
    /// The links that have ever been sent an extent.
    importers: HashSet<LinkId>,
    /// The links in `Stage::Disconnecting`.
    disconnecting: HashSet<LinkId>,
    last_review: Instant,
}

impl ShmAgent {
    pub(crate) fn new(
        shared: Arc<Shared>,
        orders: mpsc::Receiver<Order>,
        events: mpsc::Sender<CmEvent>,
    ) -> Self {
        Self {
            shared,
            orders,
            events,
            links: Slab::new(),
            importers: HashSet::new(),
            disconnecting: HashSet::new(),
            last_review: Instant::now(),
        }
    }

    fn report(&self, event: CmEvent) {
        let _ = self.events.send(event);
        self.shared.notify();
    }

    fn next_link(&self) -> LinkId {
        LinkId(self.links.vacant_key() as u32)
    }

    fn link(&mut self, link: LinkId) -> Option<&mut Link> {
        self.links.get_mut(link.0 as usize)
    }

    /// Takes a link's stage, and leaves it lost.
    fn take_stage(&mut self, link: LinkId) -> Stage {
        self.link(link).map_or(Stage::Lost, |link| std::mem::replace(&mut link.stage, Stage::Lost))
    }

    fn set_stage(&mut self, link: LinkId, stage: Stage) -> ConnId {
        let link = &mut self.links[link.0 as usize];
        link.stage = stage;
        link.conn
    }

    /// Closes a link's connection, and frees its number.
    fn remove(&mut self, conns: &mut Connections, link: LinkId) {
        let Some(Link { conn, .. }) = self.links.try_remove(link.0 as usize) else { return };
        conns.hang_up(conn);
        conns.disown(conn);
        self.shared.bump_epoch(link);
        self.importers.remove(&link);
        self.disconnecting.remove(&link);
    }

    /// Disconnects a peer that may be running, and passes `fence` once it has closed its socket too, or died.
    fn disconnect(&mut self, conns: &mut Connections, link: LinkId, fence: Fence) {
        let Stage::Open(mappings, _) = self.take_stage(link) else {
            return self.pass(conns, link, &fence);
        };
        let conn = self.set_stage(link, Stage::Disconnecting(mappings, fence));
        conns.stop_sending(conn);
        conns.disown(conn);
        self.disconnecting.insert(link);
        self.shared.bump_epoch(link);
    }

    fn pass(&mut self, conns: &mut Connections, link: LinkId, fence: &Fence) {
        self.remove(conns, link);
        fence.pass();
        self.shared.notify();
    }

    /// Removes the links that are `needless`, among some.
    fn prune(
        &mut self,
        conns: &mut Connections,
        links: Vec<LinkId>,
        is_needless: impl Fn(&Stage) -> bool,
    ) {
        for link in links {
            if is_needless(&self.links[link.0 as usize].stage) {
                self.remove(conns, link);
            }
        }
    }

    /// Sends what waits on an open link.
    fn flush(&mut self, conns: &mut Connections, link: LinkId) {
        if let Some(Link { conn, stage: Stage::Open(_, exchange) }) =
            self.links.get_mut(link.0 as usize)
        {
            exchange.flush(&self.shared, conns, *conn);
        }
    }

    /// Tells the peers that map the extents which have been dropped.
    fn recall(&mut self, conns: &mut Connections, retired: &[u64]) {
        for link in Vec::from_iter(self.importers.iter().copied()) {
            if let Stage::Open(_, exchange) = &mut self.links[link.0 as usize].stage
                && retired.iter().filter(|&&key| exchange.recall(key)).count() > 0
            {
                self.flush(conns, link);
            }
        }
    }
}

impl Agent for ShmAgent {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn suits(&self, is_unix: bool) -> bool {
        is_unix
    }

    fn offer(&mut self, meeting: &Meeting) -> Result<(LinkId, Message), ConnectError> {
        let link = self.next_link();
        let (memory, offer) =
            handshake::offer(&self.shared, meeting, link).map_err(|error| error.to_string())?;
        self.links.insert(Link { conn: meeting.conn, stage: Stage::Offered(memory) });
        Ok((link, offer))
    }

    fn answer(
        &mut self,
        meeting: &Meeting,
        offer: Message,
    ) -> Result<(LinkId, Message), ConnectError> {
        let link = self.next_link();
        let (made, answer) = handshake::answer(&self.shared, meeting, link, offer)
            .map_err(|error| error.to_string())?;
        self.links.insert(Link { conn: meeting.conn, stage: Stage::Established(made) });
        Ok((link, answer))
    }

    fn complete(&mut self, link: LinkId, answer: Message) -> Result<Readiness, ConnectError> {
        let Stage::Offered(memory) = self.take_stage(link) else {
            unreachable!("only an offer is answered")
        };
        let made =
            handshake::complete(&self.shared, memory, answer).map_err(|error| error.to_string())?;
        self.set_stage(link, Stage::Established(made));
        Ok(Readiness::Ready)
    }

    fn open(&mut self, _: &mut Connections, opening: Opening) {
        let Stage::Established(Established { channel, mappings }) = self.take_stage(opening.link)
        else {
            unreachable!("only a link that has its channel is opened")
        };
        self.set_stage(opening.link, Stage::Open(mappings, ExtentExchange::default()));
        self.report(CmEvent::Connected(opening.connection(Capabilities::default()), channel));
    }

    fn abandon(&mut self, link: LinkId) {
        // The peer may have opened its end, and must not take this process for dead.
        if let Stage::Established(made) = self.links.remove(link.0 as usize).stage {
            made.channel.close();
        }
        self.shared.bump_epoch(link);
    }

    fn receive(&mut self, conns: &mut Connections, link: LinkId, message: Message) {
        let Some(Link { stage: Stage::Open(_, exchange), .. }) = self.link(link) else { return };
        match message.decode() {
            Ok(Packet::Fetch(key)) => {
                exchange.asked_for(key);
                self.importers.insert(link);
            }
            Ok(Packet::Extent(key)) if exchange.answered(key) => {
                let mapping =
                    message.files.first().and_then(|file| Mapping::open(file.as_fd(), 0).ok());
                self.report(CmEvent::Extent(link, key, mapping));
            }
            Ok(Packet::Gift(key)) => {
                if let Some(Ok(mapping)) =
                    message.files.first().map(|file| Mapping::open(file.as_fd(), 0))
                {
                    self.report(CmEvent::Extent(link, key, Some(mapping)));
                }
            }
            Ok(Packet::Retired(key)) => self.report(CmEvent::Retired(link, key)),
            // To report the link lost would promise that its peer has stopped.
            Ok(Packet::Extent(_)) | Err(_) => {}
        }
        self.flush(conns, link);
    }

    fn has_room(&mut self, conns: &mut Connections, link: LinkId) {
        self.flush(conns, link);
    }

    fn ended(&mut self, conns: &mut Connections, link: LinkId, _: End) {
        match self.take_stage(link) {
            Stage::Open(mappings, _) => {
                let fate = if mappings.mark_dead() {
                    "it has closed its endpoint, or the connection"
                } else {
                    "its process ended without closing its endpoint"
                };
                self.shared.bump_epoch(link);
                self.report(CmEvent::Lost(link, fate.to_owned()));
            }
            Stage::Disconnecting(mappings, fence) => {
                mappings.mark_dead();
                self.pass(conns, link, &fence);
            }
            Stage::Offered(_) | Stage::Established(_) | Stage::Lost => {}
        }
    }

    fn wait_on<'a>(&'a self, _: &mut dyn FnMut(BorrowedFd<'a>)) -> Option<Duration> {
        (!self.disconnecting.is_empty()).then(|| REVIEW.saturating_sub(self.last_review.elapsed()))
    }

    fn work(&mut self, conns: &mut Connections, _: bool) {
        let mut retired = Vec::new();
        while let Ok(order) = self.orders.try_recv() {
            match order {
                Order::Disconnect(link, None) => self.remove(conns, link),
                Order::Disconnect(link, Some(fence)) => self.disconnect(conns, link, fence),
                Order::Fetch(link, key) => {
                    if let Some(Link { stage: Stage::Open(_, exchange), .. }) = self.link(link) {
                        exchange.want(key);
                        self.flush(conns, link);
                    }
                }
                Order::Give(link, key, _done) => {
                    if let Some(Link { stage: Stage::Open(_, exchange), .. }) = self.link(link) {
                        exchange.give(key);
                        self.importers.insert(link);
                        self.flush(conns, link);
                    }
                }
                Order::Retire(key) => retired.push(key),
            }
        }
        if !retired.is_empty() {
            self.recall(conns, &retired);
        }
        // A silent peer that can touch neither quarantined memory nor a staging block need cost no descriptor.
        if !self.disconnecting.is_empty() && self.last_review.elapsed() >= REVIEW {
            self.last_review = Instant::now();
            self.prune(conns, self.disconnecting.iter().copied().collect(), |stage| {
                matches!(stage, Stage::Disconnecting(mappings, fence) if Arc::strong_count(mappings) == 1 && !fence.is_awaited())
            });
        }
    }

    /// Only the peers from which memory is quarantined are still watched.
    fn leave(&mut self, conns: &mut Connections) {
        self.work(conns, false);
        let all = self.links.iter().map(|(number, _)| LinkId(number as u32)).collect();
        self.prune(
            conns,
            all,
            |stage| !matches!(stage, Stage::Disconnecting(_, fence) if fence.is_awaited()),
        );
    }

    fn departure(&self) -> Departure {
        if self.links.is_empty() { Departure::Gone } else { Departure::Lingering }
    }
}
