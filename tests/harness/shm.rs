//! A simulated shm provider: the real channels and mappings, with a seeded control side.
//!
//! The core moves frames without calling the provider. So ranks take turns wherever the core does call
//! out: to the provider, the clock, the heavy barrier, or a sleeping peer's wake-up.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    sync::Arc,
};

use matchwire_shm::{Mapped, SharedMemory, ShmChannel, ShmLocal};
use matchwire_transport::{Arena, Event, Fence, LinkId, Mapping, Provider, RemoteAddr, Unfenced};

use super::{shm_control::CmEvent, simulation::Seat};

/// Under an unreliable seed, one mapping or heavy barrier in this many fails.
const FAILURE_ODDS: u8 = 6;

#[derive(Default)]
struct Link {
    /// Until the core takes it.
    channel: Option<Box<ShmChannel>>,
    /// The peer's extents by rkey, each `None` while the answer is awaited.
    extents: HashMap<u64, Option<Arc<Mapping>>>,
    /// The rkeys that have been refused since a mapping last worked.
    refused: HashSet<u64>,
    is_lost: bool,
}

pub struct SimulatedShm {
    seat: Seat,
    links: HashMap<LinkId, Link>,
    registered: u64,
}

impl SimulatedShm {
    pub const NAME: &str = "simulated shm";

    pub fn new(seat: Seat) -> Self {
        Self { seat, links: HashMap::new(), registered: 0 }
    }
}

/// Takes a step that the core can do without, and returns whether it fails.
fn optional_step_fails(seat: &Seat) -> bool {
    seat.shm_step_breaks() || seat.shm().is_unreliable && seat.network().rng.u8(..FAILURE_ODDS) == 0
}

fn heavy_barrier() -> bool {
    !optional_step_fails(&Seat::running())
}

impl Provider for SimulatedShm {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn statistics(&self) -> Vec<(&'static str, u64)> {
        vec![("registrations", self.registered)]
    }

    fn disconnect(&mut self, link: LinkId) -> Unfenced {
        let seat = &self.seat;
        let may_be_running = !self.links.remove(&link).expect("it is connected").is_lost;
        let fence = may_be_running.then(Fence::default);
        seat.shm().disconnect(&mut seat.network(), seat.rank, link.0 as usize, fence.clone());
        Unfenced { writes: fence.clone(), sinks: fence, ..Unfenced::default() }
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        self.seat.maybe_switch();
        while let Some(event) = self.seat.shm().take_event(self.seat.rank) {
            match event {
                CmEvent::Connected(connection, channel) => {
                    let link = Link { channel: Some(channel), ..Link::default() };
                    self.links.insert(connection.link, link);
                    return Some(Event::Connected(connection));
                }
                CmEvent::Unreachable(peer) => {
                    self.seat.network().failures[self.seat.rank].add(peer)
                }
                CmEvent::Lost(id) => {
                    let Some(link) = self.links.get_mut(&id) else { continue };
                    link.is_lost = true;
                    return Some(Event::Lost(id, "it has gone".to_owned()));
                }
                CmEvent::Extent(id, rkey, mapping) => {
                    let Some(link) = self.links.get_mut(&id) else { continue };
                    link.answer(rkey, mapping);
                    return Some(Event::Mapped(id));
                }
            }
        }
        None
    }
}

impl Link {
    fn answer(&mut self, rkey: u64, mapping: Option<Mapping>) {
        self.extents.retain(|_, extent| !extent.as_deref().is_some_and(Arena::is_retired));
        if let Some(mapping) = mapping {
            self.extents.insert(rkey, Some(Arc::new(mapping)));
            self.refused.clear();
        } else {
            self.extents.remove(&rkey);
            self.refused.insert(rkey);
        }
    }
}

impl SharedMemory for SimulatedShm {
    fn local(&mut self) -> ShmLocal {
        let control = self.seat.shm();
        let barrier = if control.has_barrier(self.seat.rank) { heavy_barrier } else { || true };
        ShmLocal::new(control.segment(self.seat.rank), barrier)
    }

    fn take_channel(&mut self, link: LinkId) -> Option<ShmChannel> {
        self.links.get_mut(&link)?.channel.take().map(|channel| *channel)
    }

    fn export(&mut self, arena: &Arc<Arena>) -> Option<RemoteAddr> {
        self.registered += u64::from(self.seat.shm().export(self.seat.rank, arena.extent()));
        Some(RemoteAddr { rkey: arena.extent().id(), addr: arena.start() })
    }

    fn map(&mut self, id: LinkId, rkey: u64) -> Mapped<'_> {
        let seat = &self.seat;
        seat.maybe_switch();
        let Some(link) = self.links.get_mut(&id).filter(|link| !link.refused.contains(&rkey))
        else {
            return Mapped::No;
        };
        match link.extents.entry(rkey) {
            Entry::Occupied(known) => {
                known.into_mut().as_ref().map_or(Mapped::Pending, Mapped::Ready)
            }
            Entry::Vacant(unknown) => {
                unknown.insert(None);
                let fails = optional_step_fails(seat);
                seat.shm().fetch(&mut seat.network(), seat.rank, id.0 as usize, rkey, fails);
                Mapped::Pending
            }
        }
    }
}

impl Drop for SimulatedShm {
    fn drop(&mut self) {
        self.seat.shm().remove(&mut self.seat.network(), self.seat.rank);
    }
}
