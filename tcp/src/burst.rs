//! Decides which frames are held, so that a burst of them takes few system calls.
//!
//! A lone frame goes at once. One that closely follows another, with no progress between them, is held until the
//! program makes progress, enough has gathered, or the control thread finds that the program has gone away.

use std::time::{Duration, Instant};

/// A frame that comes later than this after a write starts no burst.
const GAP: Duration = Duration::from_micros(50);
/// Holding fewer frames than this has saved less time than they lose if they wait for the control thread.
const WORTHWHILE: u32 = 16;
/// How many frames then go at once that would have been held.
const WARY_FRAMES: u32 = 256;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Held {
    #[default]
    Nothing,
    /// Frames that may wait for as long as there is other work.
    Deferred,
    /// Frames that go before the next read.
    Burst,
}

#[derive(Default)]
pub(crate) struct Burst {
    pub(crate) held: Held,
    frames: u32,
    /// When the link was last written to, and how many polls there had been by then.
    last_write: Option<(Instant, u64)>,
    wary_frames: u32,
}

impl Burst {
    /// Whether a frame that is sent now, with nothing held before it, starts a burst.
    pub(crate) fn starts(&mut self, now: Instant, polls: u64) -> bool {
        self.last_write.is_some_and(|(when, polls_then)| polls_then == polls && now - when < GAP)
            && self.may_hold()
    }

    pub(crate) fn may_hold(&mut self) -> bool {
        let is_wary = self.wary_frames > 0;
        self.wary_frames -= u32::from(is_wary);
        !is_wary
    }

    #[inline]
    pub(crate) fn hold(&mut self, how: Held) {
        self.held = self.held.max(how);
        self.frames += 1;
    }

    pub(crate) fn note_write(&mut self, now: Instant, polls: u64) {
        self.last_write = Some((now, polls));
    }

    /// Notes that what is held is about to be written. A burst goes on after that if its sender does.
    pub(crate) fn note_pause(&mut self, polls: u64) {
        if self.frames > 1 {
            self.note_write(Instant::now(), polls);
        }
    }

    pub(crate) fn release(&mut self) {
        self.held = Held::Nothing;
        self.frames = 0;
    }

    /// Notes that the program has gone away from whatever is held.
    pub(crate) fn note_left_behind(&mut self) {
        if (1..WORTHWHILE).contains(&self.frames) {
            self.wary_frames = WARY_FRAMES;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_frame_close_behind_another_with_no_poll_between_is_held() {
        let start = Instant::now();
        let mut burst = Burst::default();
        assert!(!burst.starts(start, 0));
        burst.note_write(start, 0);
        assert!(burst.starts(start + GAP / 2, 0));
        assert!(!burst.starts(start + GAP, 0) && !burst.starts(start, 1));
    }

    #[test]
    fn a_program_that_leaves_a_few_frames_behind_has_none_held_for_a_while() {
        let mut burst = Burst::default();
        (0..WORTHWHILE).for_each(|_| burst.hold(Held::Burst));
        burst.note_left_behind();
        assert!(burst.may_hold());
        burst.release();
        burst.hold(Held::Burst);
        burst.note_left_behind();
        assert_eq!(
            (0..2 * WARY_FRAMES).filter(|_| !burst.may_hold()).count(),
            WARY_FRAMES as usize
        );
    }
}
