//! Rails: the ports over which a link's long RDMA reads and writes are striped.
//!
//! Rail 0 is the endpoint's own port. Its *main* QP for each peer carries the frames, in order. A *lane* is a further
//! RC QP on one rail, on which only the side that asked for it posts. A lane can fail, or be broken on purpose by
//! deregistering memory that it uses, at no cost to its link.
//!
//! | File | Job |
//! |---|---|
//! | `mr` | Memory with an MR on each rail that has needed one, and its 64-bit rkey |
//! | `lane` | The QPs at a lane's two ends |
//! | `dialling` | Makes lanes and answers for rkeys, on the control thread |
//! | `joining` | Tries a lane between two of this machine's own ports |
//! | `lanes` | What a link's own lanes are doing, on the application's thread |

mod dialling;
mod joining;
mod lane;
mod lanes;
mod mr;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, atomic::AtomicU32};

pub(crate) use dialling::{Dialler, LaneEvent, LaneOrder, LanePacket};
use hashbrown::HashMap;
pub(crate) use joining::are_joined;
pub(crate) use lane::{Ends, Work};
pub(crate) use lanes::{Lanes, Outcome, Route};
pub(crate) use mr::{MultiRailMr, Reach};

use crate::{device::Device, port::Port};

/// The most rails of one endpoint.
pub(crate) const MAX_RAILS: usize = 16;

struct Further {
    port: Port,
    /// It is opened when a lane first needs it.
    device: OnceLock<Option<Arc<Device>>>,
}

/// An endpoint's rails, which both threads use.
pub(crate) struct Rails {
    /// The MRs of each `MultiRailMr` whose further rkeys a peer may ask for, by its serial number.
    exported: Mutex<HashMap<u32, Arc<mr::Mrs>>>,
    serial: AtomicU32,
    further: Vec<Further>,
    main: Arc<Device>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Rails {
    pub(crate) fn new(main: Arc<Device>, further: Vec<Port>) -> Self {
        let further = further
            .into_iter()
            .take(MAX_RAILS - 1)
            .map(|port| Further { port, device: OnceLock::new() });
        Self { exported: Mutex::default(), serial: 0.into(), further: further.collect(), main }
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        1 + self.further.len()
    }

    /// The device of a rail, unless there is no such rail or it cannot be opened.
    fn device(&self, rail: usize) -> Option<&Arc<Device>> {
        let Some(position) = rail.checked_sub(1) else { return Some(&self.main) };
        let Further { port, device } = self.further.get(position)?;
        let open = || Device::open_for_lanes(port, &self.main.options).ok().map(Arc::new);
        device.get_or_init(open).as_ref()
    }

    /// A rail's bits a second, or 1 if they are unknown, as they then are for all.
    pub(crate) fn speed(&self, rail: usize) -> u64 {
        let further = rail.checked_sub(1).and_then(|position| self.further.get(position));
        further
            .map_or_else(|| self.main.port().line_rate, |further| further.port.line_rate)
            .unwrap_or(1)
            .max(1)
    }

    /// The further rails, for a person.
    pub(crate) fn describe(&self) -> String {
        let names = self
            .further
            .iter()
            .map(|Further { port, .. }| format!("{}:{}", port.device, port.number));
        if self.further.is_empty() { "none".to_owned() } else { Vec::from_iter(names).join(", ") }
    }
}

/// Shares bytes out among rails in proportion to their speeds.
#[derive(Default)]
pub(crate) struct Shares {
    /// For each rail, when it would have moved all that it has been given. Only the differences matter.
    busy_until: [f64; MAX_RAILS],
}

impl Shares {
    /// Gives `len` bytes to whichever of some rails, each with its speed, would be done with them first.
    pub(crate) fn choose(
        &mut self,
        len: usize,
        rails: impl Iterator<Item = (usize, u64)>,
    ) -> Option<usize> {
        let mut longest = 0f64;
        let ends = rails.map(|(rail, speed)| {
            let time = len as f64 / speed as f64;
            longest = longest.max(time);
            (rail, self.busy_until[rail], time)
        });
        let end = |&(_, start, time): &(usize, f64, f64)| start + time;
        let (rail, start, time) = ends.min_by(|a, b| end(a).total_cmp(&end(b)))?;
        // A rail that has been left out for a while may catch up only by what the slowest needs to get its turn.
        self.busy_until.iter_mut().for_each(|until| *until = (*until - start).max(-longest));
        self.busy_until[rail] = time;
        Some(rail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rails_get_bytes_in_proportion_to_their_speeds_and_a_new_one_gets_no_more() {
        let mut shares = Shares::default();
        let mut count = |rails: &[(usize, u64)]| {
            let mut counts = [0i32; 3];
            (0..700)
                .for_each(|_| counts[shares.choose(1 << 20, rails.iter().copied()).unwrap()] += 1);
            counts
        };
        assert_eq!(count(&[(0, 400)]), [700, 0, 0]);
        let counts = count(&[(0, 400), (1, 200), (2, 100)]);
        assert!(
            counts.iter().zip([400, 200, 100]).all(|(count, share)| (count - share).abs() <= 3),
            "{counts:?}"
        );
    }
}
