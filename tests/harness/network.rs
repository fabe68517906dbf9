//! An in-memory provider. Its seed chooses its limits, its delays and the order of its completions.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use fastrand::Rng;
use matchwire_transport::{
    Capabilities, Connection, EndpointId, Event, Eviction, LinkId, MIN_FRAME, Payload, Provider,
    Rdma, Room, Unfenced, wireup::Admission,
};

use super::{
    connector::Failures,
    network_rdma::{Registry, Transfer},
    simulation::Seat,
};

/// The kinds of frame that a message starts with: `Message`, `Opening` and `Announce`.
const FIRST_FRAMES: [u8; 3] = [0, 1, 3];

/// What happens to the step with a given number. On the network a step is a connection, a frame or a transfer.
/// On shm it is a connection, a mapping, a heavy barrier, a yield, a sleep, or the waking of a peer.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// It fails if it can. On the network it takes its link with it.
    Break(u64),
    /// If it is a frame, it is damaged.
    Damage(u64),
    /// If it is on shm, its rank dies there, and the flag `killed-RANK` is raised. A call cannot be unwound
    /// from the middle, so the rank runs on once all others have ended, when what it reads may be anything.
    Kill(u64),
}

enum Item {
    Event(Event<'static>),
    Frame(Vec<u8>),
    Unreachable(EndpointId),
}

/// One rank's view of its link with another. The link's id is the other's rank.
#[derive(Default)]
pub(super) struct End {
    inbox: VecDeque<(Duration, Item)>,
    has_connected: bool,
    pub(super) is_broken: bool,
    /// Whether its next transfer must wait for the earlier ones.
    pub(super) is_fenced: bool,
    is_disconnected: bool,
    /// Whether this rank has evicted the other.
    has_evicted: Arc<AtomicBool>,
}

pub struct Network {
    pub rng: Rng,
    pub now: Duration,
    pub steps: u64,
    pub fault: Option<Fault>,
    pub(super) limits: Capabilities,
    /// The most frames or reads under way on a link.
    pub(super) depth: usize,
    longest_delay: u64,
    /// Absent once a rank has closed or died.
    pub admissions: Vec<Option<Admission>>,
    /// The ranks that may have news earlier than the scheduler thinks.
    pub stirred: Vec<usize>,
    /// The ranks that have been woken, or had room made for their frames, since they last slept.
    pub nudged: Vec<bool>,
    /// How many messages each rank has sent.
    pub messages: Vec<u64>,
    pub failures: Vec<Failures>,
    ends: Vec<BTreeMap<usize, End>>,
    pub(super) transfers: Vec<Vec<Transfer>>,
    pub(super) registry: Registry,
}

impl Network {
    pub fn new(seed: u64, admissions: Vec<Admission>) -> Self {
        let (mut rng, ranks) = (Rng::with_seed(seed), admissions.len());
        let mut pick = |choices: &[usize]| choices[rng.usize(..choices.len())];
        let max_frame = pick(&[MIN_FRAME, 1000, 8192, 65536]);
        let max_transfer = pick(&[0, 500, 4096, 1 << 30]);
        let has_sinks = max_transfer > 0 && pick(&[0, 1, 1, 1]) == 1;
        let mut registry = Registry::default();
        registry.odds = pick(&[0, 0, 5, 50]) as u32;
        registry.pins_from = Some(pick(&[0, 4096, 4096, 1 << 20])).filter(|&from| from > 0);
        Self {
            limits: Capabilities {
                max_frame,
                max_transfer,
                has_sinks,
                has_revocable_pins: has_sinks && pick(&[0, 1, 1]) == 1,
                max_gather: 1,
                ..Capabilities::default()
            },
            depth: pick(&[1, 3, 16, 1024]),
            longest_delay: pick(&[0, 2_000, 20_000]) as u64,
            rng,
            now: Duration::ZERO,
            steps: 0,
            fault: None,
            admissions: admissions.into_iter().map(Some).collect(),
            stirred: Vec::new(),
            nudged: vec![false; ranks],
            messages: vec![0; ranks],
            failures: (0..ranks).map(|_| Failures::default()).collect(),
            ends: (0..ranks).map(|_| BTreeMap::new()).collect(),
            transfers: (0..ranks).map(|_| Vec::new()).collect(),
            registry,
        }
    }

    pub(super) fn end(&mut self, rank: usize, peer: usize) -> &mut End {
        self.ends[rank].entry(peer).or_default()
    }

    pub(super) fn eviction(&mut self, rank: usize, peer: usize) -> Eviction {
        Eviction {
            of_peer: self.end(rank, peer).has_evicted.clone(),
            by_peer: self.end(peer, rank).has_evicted.clone(),
        }
    }

    /// How many peers a rank has been connected with.
    pub fn connections(&self, rank: usize) -> usize {
        self.ends[rank].values().filter(|end| end.has_connected).count()
    }

    /// Ends a rank's sleep, or prevents its next.
    pub fn nudge(&mut self, rank: usize) {
        self.nudged[rank] = true;
        self.stirred.push(rank);
    }

    pub fn later(&mut self) -> Duration {
        self.now + Duration::from_nanos(self.rng.u64(..=self.longest_delay))
    }

    fn send(&mut self, to: usize, from: usize, item: Item) {
        self.stirred.push(to);
        let (due, end) = (self.later(), self.end(to, from));
        if !end.is_broken && !end.is_disconnected {
            end.inbox.push_back((due, item));
        }
    }

    pub fn step_breaks(&mut self) -> bool {
        self.steps += 1;
        matches!(self.fault, Some(Fault::Break(step)) if step == self.steps)
    }

    pub(super) fn break_link(&mut self, a: usize, b: usize, reason: &str) {
        for (to, from) in [(a, b), (b, a)] {
            if self.end(to, from).has_connected {
                self.send(
                    to,
                    from,
                    Item::Event(Event::Lost(LinkId(from as u32), reason.to_owned())),
                );
                self.end(to, from).is_broken = true;
                self.transfers[to].retain(|transfer| transfer.peer != from);
            }
        }
    }

    pub fn remove(&mut self, rank: usize) {
        self.admissions[rank] = None;
        let peers: Vec<_> = self.ends[rank].keys().copied().collect();
        peers.into_iter().for_each(|peer| self.break_link(rank, peer, "it has gone"));
    }

    /// When a rank next has news.
    pub fn next_news(&self, rank: usize) -> Option<Duration> {
        let frames = self.ends[rank].values().filter_map(|end| Some(end.inbox.front()?.0));
        frames.chain(self.transfers[rank].iter().map(|transfer| transfer.due)).min()
    }

    pub fn connect(&mut self, me: usize, peer: usize, id: EndpointId) {
        if self.end(me, peer).has_connected {
            return;
        }
        let fails = self.step_breaks();
        let (Some(ours), Some(theirs), false) =
            (&self.admissions[me], &self.admissions[peer], fails)
        else {
            return self.send(me, peer, Item::Unreachable(id));
        };
        let grants = [ours.budget.initial_credit(), theirs.budget.initial_credit()];
        let sides =
            [(me, peer, theirs.id, grants[1].bytes()), (peer, me, ours.id, grants[0].bytes())];
        for ((to, from, peer, credit), granted) in sides.into_iter().zip(grants) {
            self.end(to, from).has_connected = true;
            let connection = Connection {
                peer,
                link: LinkId(from as u32),
                capabilities: self.limits,
                granted,
                credit,
                identity: Default::default(),
                eviction: self.eviction(to, from),
            };
            self.send(to, from, Item::Event(Event::Connected(Box::new(connection))));
        }
    }

    fn damage(&mut self, frame: &mut Vec<u8>) {
        let at = self.rng.usize(..frame.len().min(56));
        match self.rng.u8(..5) {
            0 => frame.truncate(at),
            1 => frame[2] = self.rng.u8(..38),
            2 => frame[at] ^= 1 << self.rng.u8(..8),
            3 => frame.iter_mut().skip(at & !7).take(8).for_each(|byte| *byte = 0xff),
            _ => frame.extend([0; 9]),
        }
    }
}

pub struct Port {
    pub seat: Seat,
    pub outgoing: Vec<u8>,
    pub incoming: Vec<u8>,
    pub fetched: Vec<u8>,
}

impl Provider for Port {
    fn name(&self) -> &'static str {
        "simulated"
    }

    fn disconnect(&mut self, link: LinkId) -> Unfenced {
        let (mut network, me, peer) = (self.seat.network(), self.seat.rank, link.0 as usize);
        assert!(!std::mem::replace(&mut network.end(me, peer).is_disconnected, true));
        network.end(me, peer).inbox.clear();
        network.break_link(me, peer, "it disconnected");
        Unfenced::default()
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        self.seat.maybe_switch();
        let (mut network, me) = (self.seat.network(), self.seat.rank);
        if let Some(event) = network.finish_transfer(me, &mut self.fetched) {
            return Some(event);
        }
        let (ranks, now) = (network.ends.len(), network.now);
        let first = network.rng.usize(..ranks);
        let ends = &mut network.ends[me];
        let (&peer, _) = (ends.range(first..).chain(ends.range(..first)))
            .find(|(_, end)| end.inbox.front().is_some_and(|(due, _)| *due <= now))?;
        Some(match network.end(me, peer).inbox.pop_front()?.1 {
            Item::Event(event) => event,
            Item::Unreachable(id) => {
                network.failures[me].add(id);
                network.nudge(me);
                return None;
            }
            Item::Frame(bytes) => {
                network.nudge(peer);
                self.incoming = bytes;
                Event::Frame(LinkId(peer as u32), Payload::from(&self.incoming[..]))
            }
        })
    }
}

impl matchwire_transport::Network for Port {
    fn capabilities(&self) -> Capabilities {
        self.seat.network().limits
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Option<Room<'_>> {
        let mut network = self.seat.network();
        assert!(len <= network.limits.max_frame);
        if network.end(link.0 as usize, self.seat.rank).inbox.len() > network.depth {
            return None;
        }
        self.outgoing = vec![0xee; len];
        Some(Room::from(&mut self.outgoing[..]))
    }

    fn commit(&mut self, link: LinkId, len: usize) {
        let (mut network, me, peer) = (self.seat.network(), self.seat.rank, link.0 as usize);
        let mut frame = std::mem::take(&mut self.outgoing);
        frame.truncate(len);
        network.messages[me] += u64::from(FIRST_FRAMES.contains(&frame[2]));
        if network.step_breaks() {
            return network.break_link(me, peer, "a frame failed");
        }
        if matches!(network.fault, Some(Fault::Damage(step)) if step == network.steps) {
            network.damage(&mut frame);
        }
        network.send(peer, me, Item::Frame(frame));
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(self)
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.seat.network().remove(self.seat.rank);
    }
}
