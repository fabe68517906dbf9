//! Spreads calls and their retries over time, so that the ranks of a large job do not all call at once.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// The most calls to other machines that are under way at once.
pub(super) const WINDOW: usize = 32;
/// An older call no longer counts, so that peers which are stopped or silent do not hold up the calls to others.
const YOUTH: Duration = Duration::from_millis(250);

/// A random time from half of `pause` to one and a half times that.
pub fn jitter(pause: Duration) -> Duration {
    let noise = crate::random().map_or(u16::MAX / 2, u16::from_ne_bytes);
    pause.mul_f64(0.5 + f64::from(noise) / f64::from(u16::MAX))
}

/// The calls that have lately started and not ended, oldest first, each with its number.
#[derive(Default)]
pub(super) struct Window(VecDeque<(Instant, u64)>);

impl Window {
    /// When the next call may start, unless one ends earlier or it may start now.
    pub(super) fn shut_until(&self, now: Instant) -> Option<Instant> {
        let (oldest, _) = self.0.front().filter(|_| self.0.len() == WINDOW)?;
        Some(*oldest + YOUTH).filter(|&until| until > now)
    }

    pub(super) fn enter(&mut self, call: u64, now: Instant) {
        if self.0.len() == WINDOW {
            self.0.pop_front();
        }
        self.0.push_back((now, call));
    }

    pub(super) fn leave(&mut self, call: u64) {
        self.0.retain(|&(_, other)| other != call);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_window_opens_when_a_call_ends_or_grows_old() {
        let now = Instant::now();
        let mut window = Window::default();
        for call in 0..WINDOW as u64 {
            assert_eq!(window.shut_until(now), None);
            window.enter(call, now);
        }
        assert_eq!(window.shut_until(now), Some(now + YOUTH));
        assert_eq!(window.shut_until(now + YOUTH), None);
        window.leave(7);
        assert_eq!(window.shut_until(now), None);
    }

    #[test]
    fn jitter_covers_its_range_and_no_more() {
        let pauses = Vec::from_iter((0..1000).map(|_| jitter(Duration::from_secs(1)).as_millis()));
        assert!(pauses.iter().all(|pause| (500..=1500).contains(pause)));
        assert!(
            pauses.iter().any(|&pause| pause < 700) && pauses.iter().any(|&pause| pause > 1300)
        );
    }
}
