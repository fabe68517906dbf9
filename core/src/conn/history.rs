//! A summary of the eager messages that have been sent to a peer, which costs each of them one store.
//!
//! It tells a sender whether one that crossed an advert might have taken its receive.

#![forbid(unsafe_code)]

use crate::{Channel, Envelope, matching::Pattern};

const BUCKETS: usize = 32;

/// For each bucket of tags, how many eager messages had been sent once the last with such a tag had.
#[derive(Default)]
pub(crate) struct History([u64; BUCKETS]);

/// Bit 30 of a channel is set for collectives, whose messages so stay apart from the program's.
#[inline(always)]
fn bucket(channel: Channel, tag: u64) -> usize {
    (tag as usize % (BUCKETS / 2)) * 2 + (channel.bits() >> 30 & 1) as usize
}

impl History {
    #[inline(always)]
    pub(crate) fn note(&mut self, envelope: &Envelope, count: u64) {
        self.0[bucket(envelope.channel, envelope.tag.bits())] = count;
    }

    /// Whether any message after the first `count` might match a pattern.
    pub(crate) fn may_match(&self, pattern: &Pattern, count: u64) -> bool {
        let (channel, bits, ignore) = pattern.parts();
        let last_of = |low: u64| self.0[bucket(Channel::from_bits(channel), low)];
        let lows = BUCKETS as u64 / 2;
        (0..lows).any(|low| (low ^ bits) & !ignore & (lows - 1) == 0 && last_of(low) > count)
    }
}
