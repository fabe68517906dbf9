//! How a side that has stopped polling a lane, or has gone to sleep, is called back.
//!
//! The waiting side raises a [`Request`], runs a heavy barrier and looks once more. The other side
//! checks the request after each change that it makes. The heavy barrier acts as a fence in both
//! processes, so one of them sees the other, and the busy side pays for no fence of its own.

use super::sync::{AtomicU64, Ordering, fence, light_fence};
use crate::provider::LinkId;

const RAISED: u64 = 1;
/// Always set where there is no heavy barrier, which sends every check through a real fence.
const FENCED: u64 = 2;

/// One side's wish to be called when the other changes something.
#[repr(transparent)]
pub(super) struct Request(pub(super) AtomicU64);

impl Request {
    /// Called by the answering side, before its first change.
    pub(super) fn demand_fences(&self) {
        self.0.fetch_or(FENCED, Ordering::Relaxed);
    }

    pub(super) fn raise(&self) {
        self.0.fetch_or(RAISED, Ordering::Relaxed);
    }

    /// Whether `answer` must be called for the change that has just been made.
    #[inline(always)]
    pub(super) fn may_be_raised(&self) -> bool {
        light_fence();
        self.0.load(Ordering::Relaxed) != 0
    }

    /// Lowers the request, and tells whether it was raised.
    pub(super) fn answer(&self) -> bool {
        fence(Ordering::SeqCst);
        self.0.load(Ordering::Relaxed) & RAISED != 0
            && self.0.fetch_and(!RAISED, Ordering::Relaxed) & RAISED != 0
    }
}

const GROUPS: usize = if cfg!(loom) { 2 } else { 64 };

/// How many bells a doorbell has.
pub(super) const BELLS: u32 = GROUPS as u32 * 64;

/// The bell that a provider rings when it has news. Each of the others belongs to a lane.
pub const NEWS: u32 = 0;

/// The bell of the lane on a provider's link.
pub fn bell_of(link: LinkId) -> u32 {
    1 + link.0 % (BELLS - 1)
}

/// The numbers of the links that share a bell, in order and without end.
pub(crate) fn links_of(bell: u32) -> impl Iterator<Item = usize> {
    let first = bell.checked_sub(1).map(|first| first as usize);
    std::iter::successors(first, |link| Some(link + BELLS as usize - 1))
}

/// An endpoint's bitmap of lanes that want attention, written by all of its peers. Polling it costs
/// one load however many there are.
#[repr(C)]
pub struct Doorbell {
    /// Which groups have a bit set.
    summary: AtomicU64,
    asleep: AtomicU64,
    groups: [AtomicU64; GROUPS],
}

impl Default for Doorbell {
    fn default() -> Self {
        let zero = || AtomicU64::new(0);
        Self { summary: zero(), asleep: zero(), groups: std::array::from_fn(|_| zero()) }
    }
}

impl Doorbell {
    /// Rings a bell, and tells whether the owner must also be woken.
    ///
    /// No step is skipped because another ringer seems to have it in hand: that one may be stopped.
    #[must_use]
    pub fn ring(&self, bell: u32) -> bool {
        let group = bell as usize / 64 % GROUPS;
        self.groups[group].fetch_or(1 << (bell % 64), Ordering::Release);
        self.summary.fetch_or(1 << group, Ordering::Release);
        fence(Ordering::SeqCst);
        self.asleep.load(Ordering::Relaxed) != 0
    }

    #[inline(always)]
    pub(crate) fn is_rung(&self) -> bool {
        self.summary.load(Ordering::Relaxed) != 0
    }

    pub(crate) fn is_ringing(&self, bell: u32) -> bool {
        self.groups[bell as usize / 64 % GROUPS].load(Ordering::Relaxed) & 1 << (bell % 64) != 0
    }

    /// Silences the bells that were rung, and visits each.
    pub(crate) fn answer(&self, mut visit: impl FnMut(u32)) {
        for group in bits(self.summary.swap(0, Ordering::Acquire)) {
            let rung = self.groups[group as usize % GROUPS].swap(0, Ordering::Acquire);
            bits(rung).for_each(|bit| visit(group * 64 + bit));
        }
    }

    /// After saying that it is asleep, the owner must check `is_rung` once more.
    pub(crate) fn set_asleep(&self, asleep: bool) {
        self.asleep.store(asleep.into(), Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }
}

fn bits(mut word: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(bit)
    })
}
