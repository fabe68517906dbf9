//! An in-memory provider, which plays shared memory or a network, that leaves one link open to tampering.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard},
};

use matchwire_core::setup::AnyProvider;
use matchwire_shm::{
    ChannelMemory, ControlSegment, EVENTS_BIT, Mapped, PeerMappings, SharedMemory, ShmChannel,
    ShmLocal, Side, Wiring, ready_bit,
};
use matchwire_transport::{
    Arena, Bytes, Capabilities, Connection, Connector, ConnectorEvent, EndpointId, Event, LinkId,
    LocalBuffer, Mapping, MemoryRegions, MrAccess, Payload, Provider, Rdma, RdmaOp, RemoteAddr,
    Result, Room, SharedFile, Unfenced, WrId, wireup::Admission,
};

/// The rank under test. A link's id is the rank at its other end.
pub const VICTIM: usize = 0;
/// The rank whose link with the victim is tampered with.
pub const ROGUE: usize = 1;
/// The rank whose link with the victim must go on working.
pub const HONEST: usize = 2;

enum Item {
    Event(Event<'static>),
    Frame(usize, Vec<u8>),
    Done(LinkId, WrId, Option<Vec<u8>>),
}

/// An arena or an MR. Its key is its index.
struct Exposed {
    owner: usize,
    bytes: Bytes,
    arena: Option<Arc<Mapping>>,
}

#[derive(Default)]
pub struct Network {
    /// What the rogue has sent the victim, which arrives only through `deliver`.
    pub held: VecDeque<Vec<u8>>,
    /// Every frame that either of the two has sent the other.
    pub heard: Vec<Vec<u8>>,
    /// Whether the victim has no room to send to the rogue.
    pub is_blocked: bool,
    /// The memory of the channel between the two, and then the rogue's control segment.
    pub shared: Vec<Mapping>,
    limits: Capabilities,
    segments: Vec<ControlSegment>,
    /// By rank and peer, until the rank takes it.
    channels: [[Option<ShmChannel>; 3]; 3],
    inboxes: [VecDeque<Item>; 3],
    exposed: Vec<Exposed>,
}

// SAFETY: it never leaves its thread.
unsafe impl Send for Network {}

fn memory(len: usize) -> Mapping {
    SharedFile::create("matchwire-fuzz", len).unwrap().mapping
}

impl Network {
    /// Connects every pair of ranks.
    pub(crate) fn new(ranks: &[Admission; 3], limits: Capabilities, has_shm: bool) -> Self {
        let mappings: Vec<_> =
            ranks.iter().filter(|_| has_shm).map(|_| memory(ControlSegment::BYTES)).collect();
        let segments = mappings.iter().cloned().map(ControlSegment::mapped).collect();
        let mut network = Self { limits, segments, ..Self::default() };
        for (connector, acceptor) in [(VICTIM, ROGUE), (VICTIM, HONEST), (ROGUE, HONEST)] {
            let rings = has_shm.then(|| memory(ChannelMemory::BYTES));
            if let (Some(rings), ROGUE) = (&rings, acceptor) {
                network.shared = vec![rings.clone(), mappings[ROGUE].clone()];
            }
            let grants = [connector, acceptor].map(|rank| ranks[rank].budget.initial_credit());
            let sides = [
                (connector, acceptor, Side::Connector, grants[1].bytes()),
                (acceptor, connector, Side::Acceptor, grants[0].bytes()),
            ];
            for ((me, other, side, credit), granted) in sides.into_iter().zip(grants) {
                if let Some(rings) = rings.clone().map(ChannelMemory::mapped) {
                    let peer =
                        PeerMappings::new(side, rings, network.segments[other].clone(), || {});
                    let wiring =
                        Wiring { peer_ready_bit: ready_bit(LinkId(me as u32)), is_fenced: true };
                    network.channels[me][other] = Some(ShmChannel::new(peer, wiring));
                }
                let link = LinkId(other as u32);
                let made = Connection {
                    identity: Default::default(),
                    eviction: Default::default(),
                    peer: ranks[other].id,
                    link,
                    capabilities: limits,
                    granted,
                    credit,
                };
                network.tell(me, Item::Event(Event::Connected(made.into())));
            }
        }
        network
    }

    fn tell(&mut self, rank: usize, item: Item) {
        self.inboxes[rank].push_back(item);
        if let Some(segment) = self.segments.get(rank) {
            let _is_asleep = segment.ready_set().set(EVENTS_BIT);
        }
    }

    /// Gives the victim a frame as the rogue's.
    pub fn deliver(&mut self, frame: Vec<u8>) {
        self.tell(VICTIM, Item::Frame(ROGUE, frame));
    }

    pub(crate) fn lose(&mut self, rank: usize, peer: usize) {
        self.tell(rank, Item::Event(Event::Lost(LinkId(peer as u32), "it has gone".to_owned())));
    }
}

/// Every pair has its link from the start, so a call is only for one that has ended.
pub(crate) struct NoConnector;

impl Connector for NoConnector {
    fn route(&self) -> Vec<u8> {
        Vec::new()
    }

    fn set_waker(&mut self, _: Box<dyn Fn() + Send + Sync>) {}

    fn connect(&mut self, _: EndpointId, _: &[u8]) -> Result<(), String> {
        Err("the job makes no more links".to_owned())
    }

    fn poll(&mut self) -> Option<ConnectorEvent> {
        None
    }
}

pub(crate) struct Port {
    network: Arc<Mutex<Network>>,
    rank: usize,
    /// Each has the exact length of its frame, so that the sanitizer sees an overrun.
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    mapped: Vec<Arc<Mapping>>,
}

impl Port {
    pub(crate) fn open(network: Arc<Mutex<Network>>, rank: usize) -> AnyProvider {
        let port =
            Box::new(Self { network, rank, outgoing: vec![], incoming: vec![], mapped: vec![] });
        if port.network().segments.is_empty() {
            AnyProvider::Network(port)
        } else {
            AnyProvider::Shm(port)
        }
    }

    fn network(&self) -> MutexGuard<'_, Network> {
        self.network.lock().unwrap()
    }

    fn keep(&mut self, bytes: Vec<u8>) -> Payload<'_> {
        self.incoming = bytes.into_boxed_slice().into();
        Payload::from(&self.incoming[..])
    }

    fn register(&self, bytes: Bytes, arena: Option<Arc<Mapping>>) -> RemoteAddr {
        let exposed = &mut self.network().exposed;
        let known =
            exposed.iter().position(|old| old.arena.is_some() && old.bytes.ptr == bytes.ptr);
        let key = known.filter(|_| arena.is_some()).unwrap_or_else(|| {
            exposed.push(Exposed { owner: self.rank, bytes, arena });
            exposed.len() - 1
        });
        RemoteAddr { rkey: key as u64, addr: 0 }
    }

    fn find(&self, link: LinkId, key: u64) -> Option<(Bytes, Option<Arc<Mapping>>)> {
        let network = self.network();
        let found = network.exposed.get(key as usize).filter(|it| it.owner == link.0 as usize)?;
        Some((found.bytes, found.arena.clone()))
    }
}

impl Provider for Port {
    fn name(&self) -> &'static str {
        "fuzz"
    }

    /// The other side is not told, so that the victim reads on after the rogue has given up.
    fn disconnect(&mut self, _: LinkId) -> Unfenced {
        Unfenced::default()
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        let item = self.network().inboxes[self.rank].pop_front()?;
        Some(match item {
            Item::Event(event) => event,
            Item::Frame(from, bytes) => Event::Frame(LinkId(from as u32), self.keep(bytes)),
            Item::Done(link, token, bytes) => {
                Event::Completed(link, token, bytes.map(|bytes| self.keep(bytes)))
            }
        })
    }
}

impl SharedMemory for Port {
    fn local(&mut self) -> ShmLocal {
        ShmLocal::new(self.network().segments[self.rank].clone(), || true)
    }

    fn map(&mut self, link: LinkId, key: u64) -> Mapped<'_> {
        let Some((_, Some(arena))) = self.find(link, key) else {
            return Mapped::No;
        };
        Mapped::Ready(self.mapped.push_mut(arena))
    }

    fn take_channel(&mut self, link: LinkId) -> Option<ShmChannel> {
        self.network().channels[self.rank][link.0 as usize].take()
    }

    fn export(&mut self, arena: &Arc<Arena>) -> Option<RemoteAddr> {
        self.register_arena(arena)
    }
}

impl matchwire_transport::Network for Port {
    fn capabilities(&self) -> Capabilities {
        self.network().limits
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Option<Room<'_>> {
        assert!(len <= self.network().limits.max_frame);
        self.outgoing = vec![0; len];
        let is_blocked =
            (self.rank, link.0 as usize) == (VICTIM, ROGUE) && self.network().is_blocked;
        (!is_blocked).then(|| Room::from(&mut self.outgoing[..]))
    }

    fn commit(&mut self, link: LinkId, len: usize) {
        let (frame, mut network) = (self.outgoing[..len].to_vec(), self.network());
        let (from, to) = (self.rank, link.0 as usize);
        if from != HONEST && to != HONEST {
            network.heard.push(frame.clone());
        }
        match (from, to) {
            (ROGUE, VICTIM) => network.held.push_back(frame),
            _ => network.tell(to, Item::Frame(from, frame)),
        }
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(self)
    }
}

// SAFETY: each WR is carried out in `post`.
unsafe impl Rdma for Port {
    fn register_arena(&mut self, arena: &Arc<Arena>) -> Option<RemoteAddr> {
        Some(self.register(arena.bytes(), Some(arena.mapping())))
    }

    unsafe fn post(
        &mut self,
        link: LinkId,
        work: RdmaOp,
        remote: RemoteAddr,
        local: LocalBuffer<'_>,
        token: Option<WrId>,
    ) -> bool {
        let mut staged = None;
        let near = match local {
            LocalBuffer::Registered(_, pieces) => pieces[0],
            LocalBuffer::Pinned(_, bytes) => bytes,
            LocalBuffer::Bounce(len, fill) => {
                let mut room = Room::from(&mut staged.insert(vec![0; len])[..]);
                if work.is_write() {
                    fill(room.reborrow());
                }
                room.bytes()
            }
        };
        assert!(near.len <= self.network().limits.max_transfer);
        let far =
            self.find(link, remote.rkey).and_then(|(all, _)| all.range(remote.addr, near.len));
        let Some(far) = far else {
            self.network().lose(self.rank, link.0 as usize);
            return true;
        };
        let (from, to) = if work.is_write() { (near, far) } else { (far, near) };
        // SAFETY: the core vouched for one side, and the other is in an arena or an MR.
        unsafe { to.ptr.copy_from(from.ptr, near.len) };
        if let Some(token) = token {
            let fetched = staged.filter(|_| !work.is_write());
            self.network().tell(self.rank, Item::Done(link, token, fetched));
        }
        true
    }

    fn regions(&mut self) -> Option<&mut dyn MemoryRegions> {
        Some(self)
    }
}

impl MemoryRegions for Port {
    unsafe fn register_mr(&mut self, bytes: Bytes, _: MrAccess, _: bool) -> Result<RemoteAddr> {
        Ok(self.register(bytes, None))
    }

    fn deregister_mr(&mut self, mr: RemoteAddr) -> bool {
        self.network().exposed[mr.rkey as usize].bytes.len = 0;
        true
    }
}
