//! Chooses how memory that another process will read is written: through the cache, or past it.
//!
//! Between cores that share no cache, as on different dies of an EPYC, taking lines back from the reader
//! takes up to three times as long as going by way of memory. Between cores that do share one, memory
//! is the slower. A Xeon takes lines back faster if they are prefetched, and an EPYC overwrites whole ones without
//! fetching them. Threads move, and a virtual machine hides where they are, so all the ways are timed.

use std::{
    sync::atomic::{Ordering, fence},
    time::Instant,
};

use super::{
    bytes::{copy, copy_past_cache},
    prefetch::prefetch_for_writing,
    views::{Payload, Room},
};

/// Below this, the fence that ends a copy past the cache costs more than the copy can save.
const SHORTEST: usize = 4 << 10;
/// Copies from one trial to the next.
const PERIOD: u16 = 256;
/// The trials in a row that change the way. One alone may have been interrupted.
const CONVINCING: u8 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Way {
    #[default]
    Through,
    Prefetched,
    Past,
}

impl Way {
    fn next(self) -> Self {
        match self {
            Self::Through => Self::Past,
            Self::Past => Self::Prefetched,
            Self::Prefetched => Self::Through,
        }
    }

    /// What its time is multiplied by. A copy past the cache also leaves the reader a slower one.
    fn handicap(self) -> f32 {
        match self {
            Self::Through => 1.0,
            Self::Prefetched => 1.1,
            Self::Past => 1.25,
        }
    }
}

/// Copies into memory that another process will read, in whichever way has lately been faster.
///
/// A trial times one copy in the usual way, and the next of a similar length in one of the others, which take turns.
#[derive(Default)]
pub struct Stores {
    usual: Way,
    /// The way that the next trial compares with it, unless that is the same.
    rival: Way,
    until_trial: u16,
    /// The trials in a row that the usual way has lost.
    losses: u8,
    /// The first copy of the trial that is under way.
    first: Option<Timing>,
}

#[derive(Clone, Copy)]
struct Timing {
    /// The logarithm of the copy's length.
    size_class: u32,
    seconds_per_byte: f32,
}

impl Stores {
    /// Copies a payload to the start of a room. Panics if it does not fit.
    pub fn copy(&mut self, payload: Payload<'_>, room: Room<'_>) {
        let from = payload.bytes().ptr;
        let to = room.range(0, payload.len()).expect("the payload fits its room").bytes();
        let (way, is_timed) = self.plan(to.len);
        let start = is_timed.then(settled_now);
        // SAFETY: the payload is readable, and the room is writable and as long.
        unsafe {
            match way {
                Way::Through => copy(from, to.ptr, to.len),
                Way::Prefetched => {
                    for offset in (0..to.len).step_by(64) {
                        prefetch_for_writing(to.ptr.wrapping_add(offset));
                    }
                    copy(from, to.ptr, to.len);
                }
                Way::Past => copy_past_cache(from, to.ptr, to.len),
            }
        }
        if let Some(start) = start {
            self.learn(way, to.len, (settled_now() - start).as_secs_f32());
        }
    }

    /// The way of the next copy, and whether `learn` must be told its time.
    fn plan(&mut self, len: usize) -> (Way, bool) {
        if len < SHORTEST {
            return (Way::Through, false);
        }
        if self.until_trial == 0 {
            self.until_trial = PERIOD;
            if self.rival == self.usual {
                self.rival = self.rival.next();
            }
            return (self.usual, true);
        }
        self.until_trial -= 1;
        let is_second = self.first.is_some_and(|first| first.size_class == len.ilog2());
        (if is_second { self.rival } else { self.usual }, is_second)
    }

    fn learn(&mut self, way: Way, len: usize, time: f32) {
        let each = time * way.handicap() / len as f32;
        let Some(Timing { seconds_per_byte: first, .. }) =
            self.first.take().filter(|_| way != self.usual)
        else {
            self.first = Some(Timing { size_class: len.ilog2(), seconds_per_byte: each });
            return;
        };
        self.losses = if each < first { self.losses + 1 } else { 0 };
        match self.losses {
            0 => self.rival = way.next(),
            CONVINCING => {
                self.usual = way;
                self.losses = 0;
            }
            _ => self.until_trial = 0,
        }
    }
}

/// The time, once every store so far has left this core.
fn settled_now() -> Instant {
    fence(Ordering::SeqCst);
    Instant::now()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ways of `count` copies, which each take what `cost` gives for their number and way.
    fn ways(stores: &mut Stores, count: usize, cost: impl Fn(usize, Way) -> f32) -> Vec<Way> {
        let copy = |n: usize| {
            let len = [SHORTEST, 8 * SHORTEST][n % 2];
            let (way, is_timed) = stores.plan(len);
            is_timed.then(|| stores.learn(way, len, cost(n, way) * len as f32));
            way
        };
        (0..count).map(copy).collect()
    }

    #[test]
    fn the_faster_way_is_followed_as_it_changes_and_the_others_are_seldom_tried() {
        let stores = &mut Stores::default();
        for faster in [Way::Past, Way::Through, Way::Prefetched, Way::Past] {
            let ways = ways(stores, 20_000, |_, way| if way == faster { 1.0 } else { 2.0 });
            let slow = ways.iter().filter(|&&way| way != faster).count();
            assert!((10..700).contains(&slow), "{slow} copies took the slower way");
        }
    }

    #[test]
    fn a_small_gain_or_an_interrupted_copy_changes_nothing() {
        let stores = &mut Stores::default();
        ways(stores, 20, |_, way| if way == Way::Past { 0.9 } else { 1.0 });
        assert_eq!((stores.usual, stores.losses), (Way::Through, 0));
        let stores = &mut Stores::default();
        ways(stores, 20, |n, _| if n == 0 { 1000.0 } else { 1.0 });
        assert_eq!((stores.usual, stores.losses), (Way::Through, 0));
    }
}
