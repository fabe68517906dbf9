//! Memory that has an MR on each rail that has needed one.
//!
//! The low half of the rkey that a peer is given is an MR's own. The high half says on which rails that can be used.

use std::sync::{
    Arc, Mutex, Weak,
    atomic::{AtomicU64, Ordering},
};

use matchwire_transport::{Arena, Bytes, Pinned, RemoteAddr, Result};

use super::{MAX_RAILS, Rails, lock};
use crate::{memory::MemoryRegion, sys};

const ONE_LANE: u64 = 1 << 63;
const SERIALS: u32 = 1 << 31;

/// The QPs through which an rkey can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// The QPs of rail 0.
    MainRail,
    /// The QPs of rail 0. The owner's control thread tells the other rails' rkeys for this serial number.
    AllRails(u32),
    /// Only the peer's lane with this number. The MR may go at any time.
    Lane(usize),
}

impl Reach {
    #[inline]
    pub(crate) fn of(rkey: u64) -> Self {
        match (rkey >> 32) as u32 {
            0 => Self::MainRail,
            serial if rkey & ONE_LANE == 0 => Self::AllRails(serial),
            lane => Self::Lane(lane as usize % MAX_RAILS),
        }
    }

    fn high_half(self) -> u64 {
        match self {
            Self::MainRail => 0,
            Self::AllRails(serial) => u64::from(serial) << 32,
            Self::Lane(lane) => ONE_LANE | (lane as u64) << 32,
        }
    }
}

/// An address for an MR of some bytes that no other MR has had, or will.
///
/// A driver may give the key of an MR that has gone to the next one, as mlx5 does. With its own address, the same buffer
/// would then be open again to a WR that was meant to fail.
fn unique_iova(bytes: Bytes) -> u64 {
    /// The largest usual page, within which the address keeps its offset.
    const PAGE: u64 = 1 << 21;
    /// These lie above every process's own.
    const RANGE: std::ops::Range<u64> = 1 << 62..1 << 63;
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let start = NEXT.fetch_add((bytes.len as u64).next_multiple_of(PAGE) + PAGE, Ordering::Relaxed);
    RANGE.start + start % (RANGE.end - RANGE.start) + bytes.ptr.addr() as u64 % PAGE
}

/// The MRs of a [`MultiRailMr`], which others may refer to for longer than it lives.
pub(crate) struct Mrs {
    address: usize,
    /// What WRs name its first byte.
    iova: u64,
    /// The arena that the memory is, if it is one. That may be freed some time before the `MultiRailMr` is dropped.
    arena: Option<Weak<Arena>>,
    len: usize,
    access: u32,
    /// Whether a device may read the memory by on-demand paging, with no MR of its own.
    may_page: bool,
    /// Absent once the `MultiRailMr` has been dropped.
    by_rail: Mutex<Option<Vec<RailMr>>>,
}

/// A rail, and its MR unless it refused that.
type RailMr = (usize, Option<MemoryRegion>);

impl Mrs {
    fn new(bytes: Bytes, access: u32, is_revocable: bool) -> Self {
        let address = bytes.ptr.expose_provenance();
        Self {
            address,
            iova: if is_revocable { unique_iova(bytes) } else { address as u64 },
            arena: None,
            len: bytes.len,
            access,
            // Only deregistering stops a device, so paging is for memory that is only read, and waited for.
            may_page: access == 0 && !is_revocable,
            by_rail: Mutex::default(),
        }
    }

    fn register(&self, rails: &Rails, rail: usize) -> Result<MemoryRegion> {
        let device =
            rails.device(rail).ok_or_else(|| sys::unavailable("a rail cannot be opened"))?;
        let bytes =
            Bytes { ptr: std::ptr::with_exposed_provenance_mut(self.address), len: self.len };
        let freed = || sys::unavailable("the memory has been freed");
        let _alive =
            self.arena.as_ref().map(|arena| arena.upgrade().ok_or_else(freed)).transpose()?;
        let access = self.access & (device.relaxed | !sys::IBV_ACCESS_RELAXED_ORDERING);
        MemoryRegion::at(device.pd.ptr(), bytes, access, self.iova)
    }

    fn implicit_lkey(&self, rails: &Rails, rail: usize) -> Option<u32> {
        rails.device(rail).filter(|_| self.may_page)?.implicit_lkey()
    }

    /// The lkey and the rkey on a rail, where it is registered now if it has not been.
    pub(super) fn keys(&self, rails: &Rails, rail: usize) -> Option<[u32; 2]> {
        let mut by_rail = lock(&self.by_rail);
        let by_rail = by_rail.as_mut()?;
        if let Some(lkey) = self.implicit_lkey(rails, rail) {
            return Some([lkey, 0]);
        }
        let position = by_rail.iter().position(|(other, _)| *other == rail).unwrap_or_else(|| {
            by_rail.push((rail, self.register(rails, rail).ok()));
            by_rail.len() - 1
        });
        by_rail[position].1.as_ref().map(|mr| [mr.lkey(), mr.remote_addr().rkey as u32])
    }

    /// Whether the memory has been deregistered.
    pub(super) fn is_gone(&self) -> bool {
        lock(&self.by_rail).is_none()
    }

    /// What WRs name one of its bytes.
    pub(crate) fn iova_of(&self, address: u64) -> u64 {
        self.iova + (address - self.address as u64)
    }

    pub(crate) fn lkey(&self, rails: &Rails, rail: usize) -> Option<u32> {
        self.keys(rails, rail).map(|[lkey, _]| lkey)
    }
}

/// Registered memory. Dropping it deregisters it on every rail.
pub(crate) struct MultiRailMr {
    pub(crate) mrs: Arc<Mrs>,
    /// The rail on which it was registered first.
    pub(crate) home: usize,
    /// Its lkey there.
    pub(crate) lkey: u32,
    remote: RemoteAddr,
    /// Whether it may be dropped under this side's WRs, which must then be on a lane.
    pub(crate) is_revocable: bool,
    is_lasting: bool,
    rails: Arc<Rails>,
}

impl MultiRailMr {
    /// Registers memory that lasts, on rail 0 for now. A peer that has any right to it can have it on any rail.
    pub(crate) fn lasting(
        rails: &Arc<Rails>,
        bytes: Bytes,
        access: u32,
        arena: Option<&Arc<Arena>>,
    ) -> Result<Self> {
        let is_exported = rails.count() > 1
            && access & !(sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_RELAXED_ORDERING) != 0;
        let serial =
            is_exported.then(|| rails.serial.fetch_add(1, Ordering::Relaxed) % (SERIALS - 1) + 1);
        let reach = serial.map_or(Reach::MainRail, Reach::AllRails);
        let mut region = Self::new(
            rails,
            Mrs { arena: arena.map(Arc::downgrade), ..Mrs::new(bytes, access, false) },
            (0, reach),
            false,
        )?;
        region.is_lasting = true;
        if let Some(serial) = serial {
            lock(&rails.exported).insert(serial, region.mrs.clone());
        }
        Ok(region)
    }

    /// The rail that its transfers had best take, unless it lasts long enough to be registered on all.
    pub(crate) fn is_at(&self) -> Option<usize> {
        (!self.is_lasting).then_some(self.home)
    }

    /// Registers memory on one rail for now.
    pub(crate) fn on_rail(
        rails: &Arc<Rails>,
        bytes: Bytes,
        access: u32,
        place: (usize, Reach),
        is_revocable: bool,
    ) -> Result<Self> {
        Self::new(rails, Mrs::new(bytes, access, is_revocable), place, is_revocable)
    }

    fn new(
        rails: &Arc<Rails>,
        mut mrs: Mrs,
        (home, reach): (usize, Reach),
        is_revocable: bool,
    ) -> Result<Self> {
        let mut by_rail = Vec::new();
        let (lkey, rkey) = if let Some(lkey) = mrs.implicit_lkey(rails, home) {
            (lkey, 0)
        } else {
            let mr = mrs.register(rails, home)?;
            let keys = (mr.lkey(), mr.remote_addr().rkey);
            by_rail.push((home, Some(mr)));
            keys
        };
        mrs.by_rail = Some(by_rail).into();
        let remote = RemoteAddr { rkey: rkey | reach.high_half(), addr: mrs.iova };
        Ok(Self {
            mrs: Arc::new(mrs),
            home,
            lkey,
            remote,
            is_revocable,
            is_lasting: false,
            rails: rails.clone(),
        })
    }

    /// Returns false if a device keeps an MR, and so its access.
    pub(crate) fn deregister(&mut self) -> bool {
        if let Reach::AllRails(serial) = Reach::of(self.remote.rkey) {
            lock(&self.rails.exported).remove(&serial);
        }
        let mut by_rail = lock(&self.mrs.by_rail);
        let mrs = by_rail.iter_mut().flatten().filter_map(|(_, mr)| mr.as_mut());
        let is_deregistered =
            mrs.map(MemoryRegion::deregister).filter(|is_done| !is_done).count() == 0;
        by_rail.take_if(|_| is_deregistered);
        is_deregistered
    }
}

impl Pinned for MultiRailMr {
    #[inline]
    fn remote(&self) -> RemoteAddr {
        self.remote
    }
}

impl Drop for MultiRailMr {
    fn drop(&mut self) {
        if !self.deregister() {
            lock(&self.mrs.by_rail).take();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_high_half_of_an_rkey_tells_its_reach() {
        for reach in [
            Reach::MainRail,
            Reach::AllRails(1),
            Reach::AllRails(SERIALS - 1),
            Reach::Lane(0),
            Reach::Lane(15),
        ] {
            assert_eq!(Reach::of(reach.high_half() | u64::from(u32::MAX)), reach);
        }
    }
}
