//! The control threads of every simulated rank's shm provider, and the sockets between them.
//!
//! The scheduler delivers their packets whatever the ranks are doing. A link's id is the peer's rank.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{Arc, Weak},
    time::Duration,
};

use matchwire_shm::{
    ChannelMemory, ControlSegment, EVENTS_BIT, PeerMappings, ShmChannel, Side, Wiring, ready_bit,
};
use matchwire_transport::{
    Capabilities, Connection, EndpointId, Extent, Fence, InitialCredit, LinkId, Mapping,
    wireup::Admission,
};

use super::{network::Network, simulation::Seat};

/// What a control thread tells its provider.
pub enum CmEvent {
    Connected(Box<Connection>, Box<ShmChannel>),
    Unreachable(EndpointId),
    Lost(LinkId),
    Extent(LinkId, u64, Option<Mapping>),
}

enum Packet {
    Hello {
        granted: InitialCredit,
        fails: bool,
    },
    Welcome {
        memory: ChannelMemory,
        granted: InitialCredit,
        credit: u64,
    },
    Refusal,
    Fetch {
        rkey: u64,
        fails: bool,
    },
    Extent {
        rkey: u64,
        mapping: Option<Mapping>,
    },
    /// The end of the stream: the sender has closed its channel, or died.
    End,
}

struct InFlight {
    from: usize,
    to: usize,
    packet: Packet,
}

enum Stage {
    /// The peer has accepted this side's call.
    AwaitingWelcome,
    Open(Arc<PeerMappings>),
    /// Disconnected here, while the peer may be in the middle of an access.
    Disconnecting(Arc<PeerMappings>, Fence),
    /// The peer has closed its channel, or died.
    Ended,
}

/// One rank's control thread.
struct Control {
    admission: Admission,
    segment: ControlSegment,
    has_barrier: bool,
    /// Whether it has closed or died.
    is_gone: bool,
    conns: BTreeMap<usize, Stage>,
    events: VecDeque<CmEvent>,
    exported: HashMap<u64, Weak<Extent>>,
    /// When the last packet from each peer is due, since a socket keeps their order.
    last_due: HashMap<usize, Duration>,
}

/// It has no ranks if the job has no shm.
#[derive(Default)]
pub struct ShmControl {
    ranks: Vec<Control>,
    /// By when each is due, and then by the order in which they were sent.
    in_flight: BTreeMap<(Duration, u64), InFlight>,
    packets_sent: u64,
    /// Whether mappings and heavy barriers fail now and then. A fault that a test places is the only one.
    pub is_unreliable: bool,
}

impl ShmControl {
    pub fn new(network: &mut Network, admissions: &[Admission]) -> Self {
        let control = |admission: &Admission| Control {
            admission: admission.clone(),
            segment: ControlSegment::in_process(),
            has_barrier: network.rng.u8(..4) != 0,
            is_gone: false,
            conns: BTreeMap::new(),
            events: VecDeque::new(),
            exported: HashMap::new(),
            last_due: HashMap::new(),
        };
        let ranks = admissions.iter().map(control).collect();
        let is_unreliable = network.rng.bool() && network.fault.is_none();
        Self { ranks, is_unreliable, ..Self::default() }
    }

    pub fn is_in_use(&self) -> bool {
        !self.ranks.is_empty()
    }

    pub fn segment(&self, rank: usize) -> ControlSegment {
        self.ranks[rank].segment.clone()
    }

    pub fn has_barrier(&self, rank: usize) -> bool {
        self.ranks[rank].has_barrier
    }

    /// How many peers a rank has been connected with.
    pub fn connections(&self, rank: usize) -> usize {
        self.ranks.get(rank).map_or(0, |control| control.conns.len())
    }

    pub fn take_event(&mut self, rank: usize) -> Option<CmEvent> {
        self.ranks[rank].events.pop_front()
    }

    /// Lets peers ask for an extent, and returns false if they already could.
    pub fn export(&mut self, rank: usize, extent: &Arc<Extent>) -> bool {
        self.ranks[rank].exported.insert(extent.id(), Arc::downgrade(extent)).is_none()
    }

    pub fn connect(&mut self, network: &mut Network, rank: usize, peer: usize, fails: bool) {
        if !self.ranks[rank].conns.contains_key(&peer) {
            let granted = self.ranks[rank].admission.budget.initial_credit();
            self.send(network, rank, peer, Packet::Hello { granted, fails });
        }
    }

    pub fn fetch(
        &mut self,
        network: &mut Network,
        rank: usize,
        peer: usize,
        rkey: u64,
        fails: bool,
    ) {
        self.send(network, rank, peer, Packet::Fetch { rkey, fails });
    }

    /// Passes `fence` once the peer has closed its channel too, or died. A link that the provider has reported
    /// as lost has none.
    pub fn disconnect(
        &mut self,
        network: &mut Network,
        rank: usize,
        peer: usize,
        fence: Option<Fence>,
    ) {
        let stage = self.ranks[rank].conns.get_mut(&peer).unwrap();
        match stage {
            Stage::Open(mappings) => {
                *stage = Stage::Disconnecting(mappings.clone(), fence.expect("it is not lost"));
                self.bump_epoch(rank, peer);
            }
            Stage::Ended => {
                if let Some(fence) = fence {
                    fence.pass();
                    self.notify(network, rank);
                }
            }
            Stage::AwaitingWelcome | Stage::Disconnecting(..) => panic!("the link is not open"),
        }
        self.send(network, rank, peer, Packet::End);
    }

    /// Ends the sockets of a rank that has closed or died.
    pub fn remove(&mut self, network: &mut Network, rank: usize) {
        self.ranks[rank].is_gone = true;
        for peer in Vec::from_iter(self.ranks[rank].conns.keys().copied()) {
            self.send(network, rank, peer, Packet::End);
        }
    }

    /// When the next packet is due.
    pub fn next_due(&self) -> Option<Duration> {
        self.in_flight.first_key_value().map(|(&(due, _), _)| due)
    }

    /// Delivers the packets that are due.
    pub fn deliver(&mut self, network: &mut Network) {
        while self.next_due().is_some_and(|due| due <= network.now) {
            let (_, in_flight) = self.in_flight.pop_first().unwrap();
            self.receive(network, in_flight);
        }
    }

    fn send(&mut self, network: &mut Network, from: usize, to: usize, packet: Packet) {
        let due = self.ranks[to].last_due.entry(from).or_default();
        *due = network.later().max(*due);
        self.packets_sent += 1;
        self.in_flight.insert((*due, self.packets_sent), InFlight { from, to, packet });
    }

    fn receive(&mut self, network: &mut Network, in_flight: InFlight) {
        let InFlight { from: peer, to: rank, packet } = in_flight;
        let control = &self.ranks[rank];
        let stage = control.conns.get(&peer);
        let is_open = matches!(stage, Some(Stage::Open(_)));
        match packet {
            // Of two calls that cross, the first to arrive connects both sides.
            Packet::Hello { .. } | Packet::Refusal if stage.is_some() => {}
            Packet::Hello { fails, .. } if fails || control.is_gone => {
                self.send(network, rank, peer, Packet::Refusal);
            }
            Packet::Hello { granted, .. } => self.accept(network, rank, peer, granted),
            Packet::Welcome { memory, granted, credit } => {
                let handshake = Handshake { side: Side::Connector, memory, granted, credit };
                self.open(network, rank, peer, handshake);
            }
            Packet::Refusal => {
                self.report(network, rank, CmEvent::Unreachable(self.ranks[peer].admission.id));
            }
            Packet::Fetch { rkey, fails } if is_open && !control.is_gone => {
                let extent = control.exported.get(&rkey).and_then(Weak::upgrade).filter(|_| !fails);
                let mapping = extent.map(|extent| Mapping::open(extent.file(), 0).unwrap());
                self.send(network, rank, peer, Packet::Extent { rkey, mapping });
            }
            Packet::Extent { rkey, mapping } if is_open => {
                self.report(network, rank, CmEvent::Extent(link_to(peer), rkey, mapping));
            }
            Packet::Fetch { .. } | Packet::Extent { .. } => {}
            Packet::End => self.end(network, rank, peer),
        }
    }

    fn accept(&mut self, network: &mut Network, rank: usize, peer: usize, theirs: InitialCredit) {
        let memory = ChannelMemory::in_process();
        let ours = self.ranks[rank].admission.budget.initial_credit();
        let credit = theirs.bytes();
        let welcome =
            Packet::Welcome { memory: memory.clone(), granted: theirs, credit: ours.bytes() };
        self.ranks[peer].conns.insert(rank, Stage::AwaitingWelcome);
        self.send(network, rank, peer, welcome);
        let handshake = Handshake { side: Side::Acceptor, memory, granted: ours, credit };
        self.open(network, rank, peer, handshake);
        if self.ranks[peer].is_gone {
            self.send(network, peer, rank, Packet::End);
        }
    }

    fn open(&mut self, network: &mut Network, rank: usize, peer: usize, handshake: Handshake) {
        let Handshake { side, memory, granted, credit } = handshake;
        let wake = move || Seat::running().wake(peer);
        let mappings = PeerMappings::new(side, memory, self.segment(peer), wake);
        let wiring = Wiring {
            peer_ready_bit: ready_bit(link_to(rank)),
            is_fenced: !self.has_barrier(rank) || !self.has_barrier(peer),
        };
        let channel = ShmChannel::new(mappings.clone(), wiring);
        let connection = Connection {
            peer: self.ranks[peer].admission.id,
            link: link_to(peer),
            capabilities: Capabilities::default(),
            granted,
            credit,
            identity: Default::default(),
            eviction: network.eviction(rank, peer),
        };
        self.ranks[rank].conns.insert(peer, Stage::Open(mappings));
        self.report(network, rank, CmEvent::Connected(connection.into(), channel.into()));
    }

    fn end(&mut self, network: &mut Network, rank: usize, peer: usize) {
        match self.ranks[rank].conns.insert(peer, Stage::Ended) {
            Some(Stage::Open(mappings)) => {
                mappings.mark_dead();
                self.bump_epoch(rank, peer);
                self.report(network, rank, CmEvent::Lost(link_to(peer)));
            }
            Some(Stage::Disconnecting(mappings, fence)) => {
                mappings.mark_dead();
                fence.pass();
                self.notify(network, rank);
            }
            Some(Stage::Ended) => {}
            Some(Stage::AwaitingWelcome) | None => panic!("a stream ended before its welcome"),
        }
    }

    fn bump_epoch(&self, rank: usize, peer: usize) {
        self.ranks[rank].segment.epochs().bump(ready_bit(link_to(peer)));
    }

    fn report(&mut self, network: &mut Network, rank: usize, event: CmEvent) {
        self.ranks[rank].events.push_back(event);
        self.notify(network, rank);
    }

    /// Only a rank that has said that it is asleep is woken, so one that sleeps without saying so hangs.
    fn notify(&self, network: &mut Network, rank: usize) {
        if self.ranks[rank].segment.ready_set().set(EVENTS_BIT) {
            network.nudge(rank);
        }
    }
}

/// What one side has of a handshake.
struct Handshake {
    side: Side,
    memory: ChannelMemory,
    granted: InitialCredit,
    credit: u64,
}

fn link_to(peer: usize) -> LinkId {
    LinkId(peer as u32)
}
