//! How a peer tells an endpoint that an armed channel has changed: the endpoint's request, and the bitmap
//! in which the peer answers it.

use matchwire_transport::LinkId;

use super::sync::{AtomicU64, Ordering, fence, light_fence};

const RAISED: u64 = 1;
/// Always set where there is no heavy barrier, which sends every check through a real fence.
const FENCED: u64 = 2;

/// One side's request to be notified when the other next changes a ring.
#[repr(transparent)]
#[cfg_attr(loom, derive(Default))]
pub(super) struct WakeRequest(AtomicU64);

impl WakeRequest {
    /// Called by the notifying side, before its first change.
    pub(super) fn demand_fences(&self) {
        self.0.fetch_or(FENCED, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn raise(&self) {
        self.0.fetch_or(RAISED, Ordering::Relaxed);
    }

    /// Whether `take` must be called for the change that has just been made.
    #[inline(always)]
    pub(super) fn may_be_raised(&self) -> bool {
        light_fence();
        self.0.load(Ordering::Relaxed) != 0
    }

    /// Lowers the request, and tells whether it was raised.
    pub(super) fn take(&self) -> bool {
        fence(Ordering::SeqCst);
        self.0.load(Ordering::Relaxed) & RAISED != 0
            && self.0.fetch_and(!RAISED, Ordering::Relaxed) & RAISED != 0
    }
}

const GROUPS: usize = if cfg!(loom) { 2 } else { 64 };

/// How many bits a ready set has.
pub(super) const READY_BITS: u32 = GROUPS as u32 * 64;

/// The ready bit that says that the provider has events to be polled. Each other belongs to channels.
pub const EVENTS_BIT: u32 = 0;

/// The ready bit of the channel on a link.
#[inline]
pub fn ready_bit(link: LinkId) -> u32 {
    1 + link.0 % (READY_BITS - 1)
}

/// The numbers of the links that share a ready bit, in order and without end.
#[inline]
pub fn links_of(ready_bit: u32) -> impl Iterator<Item = usize> {
    let first = ready_bit.checked_sub(1).map(|first| first as usize);
    std::iter::successors(first, |link| Some(link + READY_BITS as usize - 1))
}

/// An endpoint's bitmap of channels that want attention, written by all of its peers. Polling it costs
/// one load however many there are.
#[repr(C)]
pub struct ReadySet {
    /// Which groups have a bit set.
    summary: AtomicU64,
    asleep: AtomicU64,
    groups: [AtomicU64; GROUPS],
}

impl Default for ReadySet {
    fn default() -> Self {
        let zero = || AtomicU64::new(0);
        Self { summary: zero(), asleep: zero(), groups: std::array::from_fn(|_| zero()) }
    }
}

impl ReadySet {
    /// Sets a bit, and tells whether the owner must also be woken.
    ///
    /// No step is skipped because another peer seems to have it in hand: that one may be stopped.
    #[must_use]
    pub fn set(&self, bit: u32) -> bool {
        let group = bit as usize / 64 % GROUPS;
        self.groups[group].fetch_or(1 << (bit % 64), Ordering::Release);
        self.summary.fetch_or(1 << group, Ordering::Release);
        fence(Ordering::SeqCst);
        self.asleep.load(Ordering::Relaxed) != 0
    }

    /// Whether any bit is set.
    #[inline(always)]
    pub fn any(&self) -> bool {
        self.summary.load(Ordering::Relaxed) != 0
    }

    /// Whether this bit is set.
    #[inline]
    pub fn is_set(&self, bit: u32) -> bool {
        self.groups[bit as usize / 64 % GROUPS].load(Ordering::Relaxed) & 1 << (bit % 64) != 0
    }

    /// Clears the bits that are set, and visits each.
    pub fn drain(&self, mut visit: impl FnMut(u32)) {
        for group in ones(self.summary.swap(0, Ordering::Acquire)) {
            for bit in ones(self.groups[group as usize % GROUPS].swap(0, Ordering::Acquire)) {
                visit(group * 64 + bit);
            }
        }
    }

    /// What a stray write of a peer can do.
    #[cfg(all(test, not(loom)))]
    pub(super) fn erase_summary(&self) {
        self.summary.store(0, Ordering::Relaxed);
    }

    /// After saying that it is asleep, the owner must check `any` once more.
    pub(super) fn set_asleep(&self, is_asleep: bool) {
        self.asleep.store(is_asleep.into(), Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }
}

/// The positions of a word's set bits.
#[inline]
fn ones(mut word: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(bit)
    })
}
