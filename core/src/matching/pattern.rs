//! The rule by which a message and an entry match.

/// What `Pattern::digit` gives for a bit that is ignored.
pub(super) const IGNORED: usize = 2;

/// All that matching looks at in a message. The same shape serves as a mask.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct MatchBits {
    /// The channel in the upper 32 bits, and the source in the lower.
    origin: u64,
    bits: u64,
}

impl MatchBits {
    /// The match bits of a message, which are its key in the queues.
    #[inline(always)]
    pub fn new(channel: u32, source: u32, bits: u64) -> Self {
        Self { origin: u64::from(channel) << 32 | u64::from(source), bits }
    }

    #[inline(always)]
    pub(super) fn masked(self, mask: Self) -> Self {
        Self { origin: self.origin & mask.origin, bits: self.bits & mask.bits }
    }

    /// Whether this mask is one of the two that ignore no bit of the tag.
    #[inline(always)]
    pub(super) fn is_plain(self) -> bool {
        self.bits == u64::MAX
    }

    /// The bits in which two keys differ.
    #[inline(always)]
    fn xor(self, other: Self) -> Self {
        Self { origin: self.origin ^ other.origin, bits: self.bits ^ other.bits }
    }

    /// The key as one number, by which a trie counts its bits.
    #[inline(always)]
    fn wide(self) -> u128 {
        u128::from(self.origin) << 64 | u128::from(self.bits)
    }
}

/// A set of keys: those that equal `key` under `mask`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pattern {
    pub(super) key: MatchBits,
    pub(super) mask: MatchBits,
}

impl Pattern {
    /// The pattern of an entry. `None` is any source.
    #[inline(always)]
    pub fn new(channel: u32, source: Option<u32>, bits: u64, ignore: u64) -> Self {
        let mask = MatchBits::new(u32::MAX, source.map_or(0, |_| u32::MAX), !ignore);
        Self { key: MatchBits::new(channel, source.unwrap_or(0), bits).masked(mask), mask }
    }

    /// Every message of one source, on any channel.
    pub fn of_source(source: u32) -> Self {
        Self { key: MatchBits::new(0, source, 0), mask: MatchBits::new(0, u32::MAX, 0) }
    }

    /// Its channel, its bits, and those that it ignores.
    pub(crate) fn parts(&self) -> (u32, u64, u64) {
        ((self.key.origin >> 32) as u32, self.key.bits, !self.mask.bits)
    }

    /// The source that it names, if it names one.
    pub(crate) fn source(&self) -> Option<u32> {
        (self.mask.origin as u32 != 0).then_some(self.key.origin as u32)
    }

    /// This pattern's tags and channel, from any source.
    pub(crate) fn without_source(&self) -> Self {
        let (channel, bits, ignore) = self.parts();
        Self::new(channel, None, bits, ignore)
    }

    /// The one key that matches, if there is no wildcard.
    #[inline(always)]
    pub(crate) fn exact_bits(&self) -> Option<MatchBits> {
        (self.mask.origin & self.mask.bits == u64::MAX).then_some(self.key)
    }

    /// Whether a message with this key matches.
    #[inline(always)]
    pub fn matches(&self, key: MatchBits) -> bool {
        key.masked(self.mask) == self.key
    }

    /// The pattern that only `key` matches.
    #[inline(always)]
    pub(super) fn exactly(key: MatchBits) -> Self {
        Self { key, mask: MatchBits { origin: u64::MAX, bits: u64::MAX } }
    }

    /// The narrowest pattern that matches every key that either of the two does.
    #[inline(always)]
    pub(super) fn cover(&self, other: &Self) -> Self {
        let shared = self.mask.masked(other.mask);
        let mask = shared.xor(self.key.xor(other.key).masked(shared));
        Self { key: self.key.masked(mask), mask }
    }

    /// The wider pattern that cares only about these of its bits.
    pub(super) fn keeping(&self, bits: u128) -> Self {
        let kept = MatchBits { origin: (bits >> 64) as u64, bits: bits as u64 };
        Self { key: self.key.masked(kept), mask: self.mask.masked(kept) }
    }

    /// Whether some key matches both.
    #[inline(always)]
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.conflicts(other) == 0
    }

    /// The bits that one wants set and the other clear.
    #[inline(always)]
    pub(super) fn conflicts(&self, other: &Self) -> u128 {
        self.key.xor(other.key).masked(self.mask).masked(other.mask).wide()
    }

    /// The bits whose `digit` is not the same in both.
    pub(super) fn differences(&self, other: &Self) -> u128 {
        self.key.xor(other.key).wide() | self.mask.xor(other.mask).wide()
    }

    /// The bits whose `digit` is `IGNORED`.
    pub(super) fn ignored(&self) -> u128 {
        !self.mask.wide()
    }

    /// What it wants of one bit: 0, 1 or `IGNORED`.
    #[inline(always)]
    pub(super) fn digit(&self, bit: u8) -> usize {
        let is_set = |key: MatchBits| key.wide() >> bit & 1 != 0;
        if is_set(self.mask) { usize::from(is_set(self.key)) } else { IGNORED }
    }
}
