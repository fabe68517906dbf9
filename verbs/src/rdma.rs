//! The provider's RDMA: the registration of memory, and the posting of reads, writes and atomics.

use std::{any::Any, sync::Arc};

use matchwire_transport::{
    Arena, Bytes, LinkId, LocalAtomics, LocalBuffer, MemoryRegions, MrAccess, Pin, PinRight,
    PinUse, Pinned, Rdma, RdmaOp, RemoteAddr, Result, Room, WrId,
};

use crate::{
    Verbs,
    batch::{LocalData, MAX_SGE, WrKind},
    memory::Buffer,
    rails::{MultiRailMr, Reach, Work},
    sys,
};

/// A shorter transfer stays on the main rail, unless it must take a lane.
const SHORTEST_STRIPE: usize = 64 << 10;
/// A message's bytes may land in any order, since a CQE or a read always comes between them and their use. Those of a
/// segment may not, since its owner can watch it for a flag that follows data.
const FOR_MESSAGES: u32 = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_RELAXED_ORDERING;
const FOR_PEERS_TO_WRITE: u32 = FOR_MESSAGES | sys::IBV_ACCESS_REMOTE_WRITE;

#[inline]
fn sges(pieces: &[Bytes], lkey: u32) -> [sys::ibv_sge; MAX_SGE] {
    let mut list = [sys::ibv_sge::default(); MAX_SGE];
    for (entry, piece) in list.iter_mut().zip(pieces) {
        *entry = sys::ibv_sge {
            addr: piece.ptr.expose_provenance() as u64,
            length: piece.len as u32,
            lkey,
        };
    }
    list
}

impl Verbs {
    fn register(&mut self, arena: &Arc<Arena>) -> Option<&MultiRailMr> {
        let access =
            if arena.is_private() { 0 } else { FOR_MESSAGES | sys::IBV_ACCESS_REMOTE_READ };
        self.arenas.get(arena, || {
            MultiRailMr::lasting(&self.rails, arena.bytes(), access, Some(arena)).ok()
        })
    }

    /// Posts a WR for which its link has room, and which is a write if it is bounced through `buffer`.
    ///
    /// # Safety
    ///
    /// As for [`Rdma::post`].
    #[inline(never)]
    unsafe fn post_on_any_rail(
        &mut self,
        link: LinkId,
        (op, remote): (RdmaOp, RemoteAddr),
        local: LocalBuffer<'_>,
        buffer: Buffer,
        wr_id: Option<WrId>,
    ) -> bool {
        let needs_lane = matches!(Reach::of(remote.rkey), Reach::Lane(_));
        let has_rails = self.rails.count() > 1;
        let work = |mrs, pieces: &[Bytes], is_fragile| Work {
            op,
            remote,
            mrs,
            sges: sges(pieces, 0),
            sge_count: pieces.len(),
            wr_id,
            is_fragile,
        };
        let piece;
        let (region, pieces, is_at) = match local {
            LocalBuffer::Registered(arena, pieces) => {
                let Some(region) = self.register(arena) else { return false };
                (region, pieces, None)
            }
            LocalBuffer::Pinned(pin, bytes) => {
                let region: &MultiRailMr =
                    (&**pin as &dyn Any).downcast_ref().expect("the pin is this provider's");
                piece = [bytes];
                (region, &piece[..], region.is_at())
            }
            LocalBuffer::Bounce(len, fill) if needs_lane => {
                let work = work(None, &[Bytes { ptr: buffer.ptr(), len }], true);
                return self.data_path.stripe(link, work, None, Some(fill));
            }
            LocalBuffer::Bounce(len, fill) => {
                // SAFETY: the caller vouches that the length is within a buffer's.
                fill(unsafe { Room::from_raw(Bytes { ptr: buffer.ptr(), len }) });
                self.data_path.submit(
                    link,
                    WrKind::Transfer(op, remote),
                    LocalData::Bounced(len),
                    wr_id,
                );
                return true;
            }
        };
        let is_fragile = needs_lane || region.is_revocable;
        let len: usize = pieces.iter().map(|piece| piece.len).sum();
        if is_fragile || region.home != 0 || has_rails && len >= SHORTEST_STRIPE {
            let mut work = work(Some(region.mrs.clone()), pieces, is_fragile);
            for sge in &mut work.sges[..pieces.len()] {
                sge.addr = region.mrs.iova_of(sge.addr);
            }
            return self.data_path.stripe(link, work, is_at, None);
        }
        let list = sges(pieces, region.lkey);
        self.data_path.submit(
            link,
            WrKind::Transfer(op, remote),
            LocalData::Sges(&list[..pieces.len()]),
            wr_id,
        );
        true
    }
}

// SAFETY: a WR is reported only after its completion, or the destruction of its lane. `disconnect` destroys the
// link's lanes, and its QP too or else returns a fence.
unsafe impl Rdma for Verbs {
    fn frames_follow_writes(&mut self, link: LinkId) -> bool {
        self.data_path
            .link(link)
            .and_then(|link| link.lanes.as_ref())
            .is_none_or(|lanes| !lanes.is_busy())
    }

    fn order_next(&mut self, link: LinkId) {
        if let Some(link) = self.data_path.link(link) {
            link.fences_next = true;
            if let Some(lanes) = &mut link.lanes {
                lanes.must_drain = true;
                lanes.main_until = u64::MAX;
            }
        }
    }

    fn register_arena(&mut self, arena: &Arc<Arena>) -> Option<RemoteAddr> {
        self.register(arena).map(MultiRailMr::remote)
    }

    fn register_sink(&mut self, arena: &Arc<Arena>) -> Option<RemoteAddr> {
        let access = FOR_PEERS_TO_WRITE | sys::IBV_ACCESS_REMOTE_READ;
        self.sinks
            .get(arena, || {
                MultiRailMr::lasting(&self.rails, arena.bytes(), access, Some(arena)).ok()
            })
            .map(MultiRailMr::remote)
    }

    fn pins_from(&mut self) -> Option<usize> {
        self.costs().map(|costs| costs.pins_from())
    }

    unsafe fn pin(
        &mut self,
        bytes: Bytes,
        PinUse { right, link, toward, is_revocable }: PinUse,
    ) -> Option<Pin> {
        let access = match right {
            PinRight::LocalRead => 0,
            PinRight::LocalWrite => FOR_MESSAGES,
            PinRight::RemoteWrite => FOR_PEERS_TO_WRITE,
        };
        let region = match (link, toward) {
            (None, _) => MultiRailMr::lasting(&self.rails, bytes, access, None),
            (Some(link), Some(toward)) => {
                let rail = match self.rails.count() {
                    1 => 0,
                    _ if self.data_path.wanted_link(link).is_none() => 0,
                    _ => self.data_path.lanes(link)?.choose_rail(toward.rkey, bytes.len, false)?,
                };
                MultiRailMr::on_rail(
                    &self.rails,
                    bytes,
                    access,
                    (rail, Reach::MainRail),
                    is_revocable,
                )
            }
            (Some(link), None) => {
                let speed = self.rails.speed(0);
                let link = self.data_path.wanted_link(link);
                let (lane, rail) =
                    link.map_or((0, 0), |link| link.resources.ends.choose(bytes.len, speed));
                let reach =
                    if lane == 0 && !is_revocable { Reach::MainRail } else { Reach::Lane(lane) };
                MultiRailMr::on_rail(&self.rails, bytes, access, (rail, reach), is_revocable)
            }
        };
        let region = region.ok()?;
        // A transfer that must not fail goes on on the main rail if its lane fails.
        if !is_revocable
            && toward.is_some_and(|toward| !matches!(Reach::of(toward.rkey), Reach::Lane(_)))
        {
            region.mrs.lkey(&self.rails, 0)?;
        }
        self.pins += 1;
        Some(Arc::new(region))
    }

    unsafe fn post(
        &mut self,
        link: LinkId,
        op: RdmaOp,
        remote: RemoteAddr,
        local: LocalBuffer<'_>,
        wr_id: Option<WrId>,
    ) -> bool {
        let Some(buffer) = self.data_path.next_buffer(link) else { return false };
        let Some(state) = self.data_path.link(link) else { return false };
        if !state.passes_lanes(op == RdmaOp::Flush) || wr_id.is_some() && !state.passes_fence() {
            return false;
        }
        // What follows an ordered WR may take a lane once the WRs before that have completed.
        if let Some(lanes) = state.lanes.as_mut().filter(|lanes| lanes.main_until == u64::MAX) {
            lanes.main_until = state.posted;
        }
        if let LocalBuffer::Bounce(len, _) = local
            && !op.is_write()
        {
            self.data_path.submit(
                link,
                WrKind::Transfer(op, remote),
                LocalData::Fetched(len),
                wr_id,
            );
            return true;
        }
        // SAFETY: the caller vouches for the memory.
        unsafe { self.post_on_any_rail(link, (op, remote), local, buffer, wr_id) }
    }

    fn regions(&mut self) -> Option<&mut dyn MemoryRegions> {
        Some(self)
    }

    fn local_atomics(&mut self) -> Option<Arc<dyn LocalAtomics>> {
        self.device.has_atomics().then(|| self.loopback.clone() as _)
    }
}

impl MemoryRegions for Verbs {
    /// Registers an MR with `ibv_reg_mr`.
    unsafe fn register_mr(
        &mut self,
        bytes: Bytes,
        rights: MrAccess,
        _: bool,
    ) -> Result<RemoteAddr> {
        let flag = |right, flags| if rights.contains(right) { flags } else { 0 };
        let access = flag(MrAccess::READ, sys::IBV_ACCESS_REMOTE_READ)
            | flag(MrAccess::WRITE, sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_LOCAL_WRITE)
            | flag(MrAccess::ATOMIC, sys::IBV_ACCESS_REMOTE_ATOMIC | sys::IBV_ACCESS_LOCAL_WRITE);
        if rights.contains(MrAccess::ATOMIC) {
            self.loopback.prepare()?;
        }
        self.arenas.sweep();
        let mr = MultiRailMr::lasting(&self.rails, bytes, access, None)?;
        let remote_addr = mr.remote();
        self.segment_mrs.insert(remote_addr.rkey, mr);
        Ok(remote_addr)
    }

    fn deregister_mr(&mut self, remote: RemoteAddr) -> bool {
        let is_deregistered =
            self.segment_mrs.get_mut(&remote.rkey).is_none_or(MultiRailMr::deregister);
        if is_deregistered {
            self.segment_mrs.remove(&remote.rkey);
        }
        is_deregistered
    }
}
