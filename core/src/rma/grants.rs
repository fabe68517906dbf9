//! An owner's keys, from granting to the moment when no peer can be using one.
//!
//! A peer that maps a segment reads the key's record before each access, and names the key in its
//! lane for the length of that access. So revoking waits only for accesses that are under way.
//! A peer that goes through a device must acknowledge instead; `native` has its side of that.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use hashbrown::{HashMap, HashSet};

use super::{Key, Rights, key::Terms, site::Site};
use crate::{
    Atomics, Buf, Error, OpId, Peer, Result, Segment, SegmentRange,
    engine::{Engine, State},
    lane::{Lane, NEWS},
    memory::{Block, Bytes, Heap, Sharing, Store},
    protocol::{Header, Kind, transmit},
    provider::{Region, random},
};

/// A record is the key's name while that is valid, its terms, and the regions of its first byte, of
/// its segment's lock and of its window. A lock is the last word of a block whose first is never a name.
pub(super) const RECORD_WORDS: usize = 16;
pub(super) const WINDOW_WORD: usize = 7;
const LOCK_OFFSET: usize = 8 * (RECORD_WORDS - 1);

pub(super) struct Grant {
    pub(super) terms: Terms,
    pub(super) site: Site,
    pub(super) record: Block,
    /// With the provider that opened it.
    pub(super) window: Option<(usize, Region)>,
    /// The peers whose devices may be using the window.
    holders: HashSet<Peer>,
    /// The count of lulls when it was revoked. By the next, every holder has been heard of.
    revoked_at: u64,
    store: Arc<Store>,
}

impl Grant {
    pub(super) fn words(&self) -> &[AtomicU64; RECORD_WORDS] {
        // SAFETY: the block is that long, is aligned, and is only ever used atomically.
        unsafe { &*self.record.ptr().cast() }
    }
}

/// What a revoking operation waits for.
#[derive(Clone, Copy, Debug)]
pub enum Keys {
    Named(u64),
    /// All those of the segment with this id.
    Of(usize),
}

impl Keys {
    fn include(self, name: u64, grant: &Grant) -> bool {
        match self {
            Self::Named(wanted) => name == wanted,
            Self::Of(segment) => grant.store.id() == segment,
        }
    }
}

pub(crate) struct Grants {
    records: Heap,
    pub(super) valid: HashMap<u64, Grant>,
    /// Revoked, and perhaps still in use.
    revoked: HashMap<u64, Grant>,
    /// Whether a revocation has yet to be made visible by a heavy barrier.
    needs_barrier: bool,
    waiters: Vec<(OpId, Keys)>,
}

impl Grants {
    pub(crate) fn is_empty(&self) -> bool {
        self.valid.is_empty() && self.revoked.is_empty()
    }
}

impl Default for Grants {
    fn default() -> Self {
        let (valid, revoked, waiters) = Default::default();
        Self { records: Heap::for_records(), valid, revoked, needs_barrier: false, waiters }
    }
}

/// Makes a segment of `bytes`, which `buf` owns unless they are foreign.
pub(crate) fn segment(
    e: &mut Engine,
    bytes: Bytes,
    buf: &mut Buf,
    sharing: Sharing,
) -> Result<Segment> {
    let lock = e.rma.grants.records.allocate(8 * RECORD_WORDS)?;
    let store = Store { bytes, buf: std::mem::take(buf), lock, sharing, is_withheld: false.into() };
    Ok(Segment::new(store, e.orphans.clone()))
}

pub(crate) fn grant(e: &mut Engine, range: &SegmentRange, rights: Rights) -> Result<Key> {
    let (store, bytes) = (range.store.clone(), Bytes { ptr: range.as_ptr(), len: range.len() });
    let (sharing, skew) = (store.sharing, bytes.ptr.addr() as u8);
    let device = e.net.with_windows.filter(|_| !sharing.node_only && bytes.len > 0);
    let by_device = sharing.atomics == Atomics::AddAndCompare
        && device.is_some_and(|at| e.net.providers[at].limits().has_atomics);
    let terms = Terms { len: bytes.len, rights, sharing, skew, by_device };
    let lock = match sharing.atomics {
        Atomics::All => store.lock.ptr().wrapping_add(LOCK_OFFSET).cast_const().cast(),
        _ => std::ptr::null(),
    };
    let (name, record) =
        (u64::from_le_bytes(random()?) | 1, e.rma.grants.records.allocate(8 * RECORD_WORDS)?);
    let device_rights = if by_device { rights } else { rights.without(Rights::ATOMIC) };
    let window = device.filter(|_| device_rights != Rights::NONE).map(|at| {
        // SAFETY: the grant keeps the segment until it has closed the window.
        unsafe { e.net.providers[at].open_window(bytes, device_rights) }.map(|window| (at, window))
    });
    e.insight.windows_opened += u64::from(matches!(window, Some(Ok(_))));
    let (site, window) = (Site { base: bytes.ptr, lock }, window.transpose()?);
    let grant =
        Grant { terms, site, record, window, holders: HashSet::new(), revoked_at: 0, store };
    let (record, (arena, offset)) = (publish(e, name, &grant, range), grant.record.place());
    let record_for_devices =
        window.and_then(|(at, _)| Some(e.net.providers[at].expose(arena)?.offset(offset)));
    e.rma.grants.valid.insert(name, grant);
    Ok(Key { owner: e.peers.id, name, terms, record, record_for_devices })
}

/// Fills in a key's record, and returns where peers can map it if they can map the segment.
fn publish(e: &mut Engine, name: u64, grant: &Grant, range: &SegmentRange) -> Option<Region> {
    let (span, provider) = (range.span(), e.net.with_lanes.map(|at| &mut e.net.providers[at]));
    let regions = provider.zip(span.arena()).and_then(|(provider, data)| {
        let mut region = |(arena, offset): (_, u64)| Some(provider.expose(arena)?.offset(offset));
        let lock = region(grant.store.lock.place())?.offset(LOCK_OFFSET as u64);
        Some([region(data)?, lock, region(grant.record.place())?])
    });
    let ([data, lock, _], [len, flags]) = (regions.unwrap_or_default(), grant.terms.encode());
    let window = grant.window.unwrap_or_default().1;
    let values = [len, flags, data.key, data.at, lock.key, lock.at, window.key, window.at];
    grant.words()[1..]
        .iter()
        .zip(values)
        .for_each(|(word, value)| word.store(value, Ordering::Relaxed));
    grant.words()[0].store(name, Ordering::Release);
    regions.map(|[.., record]| record)
}

/// Handles `Attach`.
pub(crate) fn attached(e: &mut Engine, holder: Peer, name: u64) {
    let Grants { valid, revoked, .. } = &mut e.rma.grants;
    if let Some(grant) = valid.get_mut(&name) {
        grant.holders.insert(holder);
    } else if revoked.get_mut(&name).is_none_or(|grant| grant.holders.insert(holder)) {
        transmit::control(e, holder, Header::new(Kind::Revoke, name, 0));
    }
}

/// Handles `Revoked`.
pub(crate) fn acknowledged(e: &mut Engine, holder: Peer, name: u64) {
    let Grants { valid, revoked, .. } = &mut e.rma.grants;
    valid.get_mut(&name).or(revoked.get_mut(&name)).map(|grant| grant.holders.remove(&holder));
}

/// Notes that a peer's connection has ended. If its accesses may go on all the same, the segments
/// that it has attached are withheld.
pub(crate) fn forget_holder(e: &mut Engine, holder: Peer, is_loose: bool) {
    let Grants { valid, revoked, .. } = &mut e.rma.grants;
    for grant in valid.values_mut().chain(revoked.values_mut()) {
        if grant.holders.remove(&holder) && is_loose {
            grant.store.withhold();
        }
    }
}

/// The keys that a key stands for, if this endpoint granted it.
pub(crate) fn own(e: &Engine, key: &Key) -> Result<Keys> {
    let foreign = || Error::invalid("only the endpoint that granted a key can revoke it");
    (key.owner == e.peers.id).then_some(Keys::Named(key.name)).ok_or_else(foreign)
}

/// Refuses every access through some keys that has not begun, or through all of them.
pub(crate) fn revoke(e: &mut Engine, keys: Option<Keys>) {
    let Grants { valid, revoked, needs_barrier, .. } = &mut e.rma.grants;
    let mut notices = Vec::new();
    let mut retire = |(name, grant): (u64, Grant)| {
        grant.words()[0].store(0, Ordering::SeqCst);
        notices.extend(
            grant.holders.iter().map(|&holder| (holder, Header::new(Kind::Revoke, name, 0))),
        );
        revoked.insert(name, Grant { revoked_at: e.net.lulls, ..grant });
        *needs_barrier = true;
    };
    match keys {
        Some(Keys::Named(name)) => valid.remove_entry(&name).into_iter().for_each(retire),
        _ => valid
            .extract_if(|&name, grant| keys.is_none_or(|keys| keys.include(name, grant)))
            .for_each(&mut retire),
    }
    notices.into_iter().for_each(|(holder, notice)| transmit::control(e, holder, notice));
    e.rma.polls = true;
}

/// Starts an operation that ends once no peer can be using some keys.
pub(crate) fn start_revoking(e: &mut Engine, index: u32, keys: Keys) {
    revoke(e, Some(keys));
    let slot = &mut e.ops[index];
    (slot.state, slot.envelope) = (State::Revoking, crate::Envelope::NULL);
    e.rma.grants.waiters.push((slot.id, keys));
}

/// Lets go of the revoked keys that nobody is using, and returns whether anything changed.
/// `is_last` tells that every connection has ended.
pub(super) fn settle(e: &mut Engine, is_last: bool) -> bool {
    let grants = &mut e.rma.grants;
    let before = (grants.revoked.len(), grants.waiters.len());
    if grants.needs_barrier && e.net.hub.barrier() {
        grants.needs_barrier = false;
    }
    // A peer can be using a key before the news of its connection has been taken.
    if before.0 > 0 && !grants.needs_barrier && !e.net.hub.doorbell().is_ringing(NEWS) {
        let in_use: Vec<_> = e.peers.lanes().map(Lane::visitor).filter(|&name| name != 0).collect();
        let is_held = |grant: &Grant| {
            grant.window.is_some()
                && !is_last
                && (grant.revoked_at == e.net.lulls || !grant.holders.is_empty())
        };
        for (_, grant) in
            grants.revoked.extract_if(|name, grant| !in_use.contains(name) && !is_held(grant))
        {
            if grant.window.is_some_and(|(at, window)| !e.net.providers[at].close_window(window)) {
                grant.store.withhold();
            }
        }
    }
    grants.waiters.retain(|&(id, keys)| {
        let Some(index) = e.ops.find_unfinished(id) else { return false };
        let waits = match keys {
            Keys::Named(name) => grants.revoked.contains_key(&name),
            Keys::Of(_) => grants.revoked.iter().any(|(&name, grant)| keys.include(name, grant)),
        };
        if !waits {
            e.ops.finish(index);
        }
        waits
    });
    e.rma.polls |= !grants.revoked.is_empty();
    before != (grants.revoked.len(), grants.waiters.len())
}

/// Withholds the segment that the peer on a lane which has just been closed is still using.
pub(crate) fn after_cut(e: &mut Engine, lane: &Lane) {
    let Grants { valid, revoked, .. } = &e.rma.grants;
    if valid.is_empty() && revoked.is_empty() {
        return;
    }
    if e.net.hub.barrier() {
        let name = lane.visitor();
        valid.get(&name).or(revoked.get(&name)).inspect(|grant| grant.store.withhold());
    } else {
        valid.values().chain(revoked.values()).for_each(|grant| grant.store.withhold());
    }
}

/// Withholds whatever a closing endpoint could not prove to be unused.
pub(crate) fn abandon(e: &mut Engine) {
    settle(e, true);
    e.rma.grants.revoked.values().for_each(|grant| grant.store.withhold());
}
