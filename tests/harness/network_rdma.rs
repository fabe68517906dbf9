//! The RDMA of the in-memory provider. A transfer moves its bytes at the last moment, when a buffer that had been
//! given back too soon would be caught.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use matchwire_transport::{
    Arena, Bytes, Event, LinkId, LocalBuffer, Payload, Pin, PinRight, PinUse, Pinned, Rdma, RdmaOp,
    RemoteAddr, Room, WrId,
};

use super::network::{Network, Port};

/// Set in the rkey through which an arena can be written.
const SINK: u64 = 1 << 62;
/// Set in that of a pin.
const PIN: u64 = 1 << 63;

struct SimulatedPin {
    rkey: u64,
    bytes: Bytes,
    usage: PinUse,
}

// SAFETY: a simulation has one thread.
unsafe impl Send for SimulatedPin {}
// SAFETY: as above.
unsafe impl Sync for SimulatedPin {}

impl Pinned for SimulatedPin {
    fn remote(&self) -> RemoteAddr {
        RemoteAddr { rkey: self.rkey, addr: 0 }
    }
}

enum Local {
    Registered(Bytes),
    /// With the pin's rkey, and whether it is revocable.
    Pinned(Bytes, u64, bool),
    Bounced(Vec<u8>),
}

pub(super) struct Transfer {
    pub(super) due: Duration,
    pub(super) peer: usize,
    is_write: bool,
    remote: RemoteAddr,
    local: Local,
    token: Option<WrId>,
}

#[derive(Default)]
pub(super) struct Registry {
    arenas: HashMap<u64, Weak<Arena>>,
    pins: HashMap<u64, Weak<SimulatedPin>>,
    /// One in this many registrations and writes into pins fails, unless it is 0.
    pub(super) odds: u32,
    pub(super) pins_from: Option<usize>,
}

impl Network {
    fn is_unlucky(&mut self) -> bool {
        self.registry.odds > 0 && self.rng.u32(..self.registry.odds) == 0
    }

    fn remote_bytes(
        &self,
        RemoteAddr { rkey, addr }: RemoteAddr,
        len: usize,
        is_write: bool,
    ) -> Option<Bytes> {
        if rkey & PIN != 0 {
            let pin = self.registry.pins.get(&rkey)?.upgrade()?;
            return pin
                .bytes
                .range(addr, len)
                .filter(|_| is_write && pin.usage.right == PinRight::RemoteWrite);
        }
        let arena = self.registry.arenas.get(&rkey)?.upgrade()?;
        arena.bytes().range(addr, len).filter(|_| !is_write || rkey & SINK != 0)
    }

    /// Does a transfer that is due, and returns its event if it has one. What a read has fetched is in `staging`.
    pub(super) fn finish_transfer<'a>(
        &mut self,
        me: usize,
        staging: &'a mut Vec<u8>,
    ) -> Option<Event<'a>> {
        let position = self.transfers[me].iter().position(|transfer| transfer.due <= self.now)?;
        let Transfer { peer, is_write, remote, local, token, .. } =
            self.transfers[me].swap_remove(position);
        let link = LinkId(peer as u32);
        // It has made room.
        self.nudge(me);
        let is_fetched = !is_write && matches!(local, Local::Bounced(_));
        let ours = match local {
            Local::Registered(bytes) => bytes,
            Local::Pinned(bytes, rkey, _) if self.registry.pins[&rkey].strong_count() > 0 => bytes,
            Local::Pinned(_, _, is_revocable) => {
                assert!(is_revocable, "a pin that is not revocable was dropped under a WR");
                return token.map(|token| Event::Failed(link, token));
            }
            Local::Bounced(bytes) => {
                *staging = bytes;
                Bytes { ptr: staging.as_mut_ptr(), len: staging.len() }
            }
        };
        let theirs = self.remote_bytes(remote, ours.len, is_write);
        if is_write && remote.rkey & PIN != 0 && (theirs.is_none() || self.is_unlucky()) {
            if let Some(theirs) = theirs {
                // SAFETY: both are inside memory that is still registered.
                unsafe { theirs.ptr.copy_from(ours.ptr, self.rng.usize(..=ours.len)) };
            }
            return token.map(|token| Event::Failed(link, token));
        }
        let Some(theirs) = theirs.filter(|_| !self.step_breaks()) else {
            self.break_link(me, peer, "a transfer failed");
            return None;
        };
        let (from, to) = if is_write { (ours, theirs) } else { (theirs, ours) };
        // SAFETY: the remote bytes are still registered, and the core vouched for the local ones.
        unsafe { to.ptr.copy_from(from.ptr, from.len) };
        Some(Event::Completed(link, token?, is_fetched.then(|| Payload::from(&staging[..]))))
    }
}

// SAFETY: a transfer is done just before it is reported, and `disconnect` drops those of its link.
unsafe impl Rdma for Port {
    fn register_arena(&mut self, arena: &Arc<Arena>) -> Option<RemoteAddr> {
        self.seat.network().registry.arenas.insert(arena.id(), Arc::downgrade(arena));
        Some(RemoteAddr { rkey: arena.id(), addr: 0 })
    }

    fn register_sink(&mut self, arena: &Arc<Arena>) -> Option<RemoteAddr> {
        let mut network = self.seat.network();
        let rkey = SINK | arena.id();
        if !network.registry.arenas.contains_key(&rkey) && network.is_unlucky() {
            return None;
        }
        network.registry.arenas.insert(rkey, Arc::downgrade(arena));
        Some(RemoteAddr { rkey, addr: 0 })
    }

    fn pins_from(&mut self) -> Option<usize> {
        self.seat.network().registry.pins_from
    }

    unsafe fn pin(&mut self, bytes: Bytes, usage: PinUse) -> Option<Pin> {
        let mut network = self.seat.network();
        assert!(!usage.is_revocable || network.limits.has_revocable_pins);
        let pin =
            Arc::new(SimulatedPin { rkey: PIN | network.registry.pins.len() as u64, bytes, usage });
        network.registry.pins.insert(pin.rkey, Arc::downgrade(&pin));
        (!network.is_unlucky()).then_some(pin)
    }

    fn order_next(&mut self, link: LinkId) {
        self.seat.network().end(self.seat.rank, link.0 as usize).is_fenced = true;
    }

    unsafe fn post(
        &mut self,
        link: LinkId,
        op: RdmaOp,
        remote: RemoteAddr,
        local: LocalBuffer<'_>,
        token: Option<WrId>,
    ) -> bool {
        let (mut network, me, peer) = (self.seat.network(), self.seat.rank, link.0 as usize);
        let is_write = op == RdmaOp::Write;
        assert!(op == RdmaOp::Read || is_write && network.limits.has_sinks);
        let is_busy = network.transfers[me].iter().any(|transfer| transfer.peer == peer);
        if network.transfers[me].len() >= network.depth
            || is_busy && network.end(me, peer).is_fenced
        {
            return false;
        }
        let (local, len) = match local {
            LocalBuffer::Registered(_, pieces) => {
                assert_eq!(pieces.len(), 1);
                (Local::Registered(pieces[0]), pieces[0].len)
            }
            LocalBuffer::Pinned(pin, bytes) => {
                let pin: &SimulatedPin = (&**pin as &dyn Any).downcast_ref().unwrap();
                assert_eq!(
                    pin.usage.right,
                    if is_write { PinRight::LocalRead } else { PinRight::LocalWrite }
                );
                assert!(
                    pin.bytes
                        .range((bytes.ptr.addr() - pin.bytes.ptr.addr()) as u64, bytes.len)
                        .is_some()
                );
                (Local::Pinned(bytes, pin.rkey, pin.usage.is_revocable), bytes.len)
            }
            LocalBuffer::Bounce(len, fill) => {
                let mut bytes = vec![0; len];
                if is_write {
                    fill(Room::from(&mut bytes[..]));
                }
                (Local::Bounced(bytes), len)
            }
        };
        assert!(len <= network.limits.max_transfer);
        let due = network.later();
        let end = network.end(me, peer);
        end.is_fenced = false;
        if !end.is_broken {
            network.transfers[me].push(Transfer { due, peer, is_write, remote, local, token });
        }
        true
    }
}
