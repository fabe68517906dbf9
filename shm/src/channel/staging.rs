//! A sender's staging memory for payloads that are too long for a ring, shared among its channels.

use std::sync::Arc;

use matchwire_transport::{Bytes, SharedFile, prefetch_for_writing};

use super::{
    memory::{ControlSegment, PeerMappings, STAGING_BYTES},
    ring,
    sync::{AtomicU64, Ordering},
};

/// The size of a block, and so of the longest payload.
pub(super) const BLOCK: usize = 32 << 10;
const BLOCKS: usize = STAGING_BYTES / BLOCK;
/// The most that one channel holds, so that a peer that has stopped reading leaves some for others.
const PER_CHANNEL: usize = 8;
/// The blocks that are left for channels that hold none. Above that, a channel takes another only while more
/// than twice its own are available, so each peer that stops reading holds fewer than the one before.
const RESERVE: usize = 4;
/// The blocks that have their pages from the start.
const FIRST_BLOCKS: usize = 4;
/// How often pages are refused, after an allocation has failed, before the next is tried.
const REFUSALS: u16 = 1000;
const CACHE_LINE: usize = 64;
/// The longest payload after which room for the next is prefetched. Whether a longer one gains by that depends on the
/// processor, and [`Stores`](matchwire_transport::Stores) finds out.
const PREFETCHED: usize = 2 << 10;

/// A channel, as far as the pool needs to know it.
#[derive(Clone)]
pub(super) struct Reader {
    consumed: *const AtomicU64,
    /// Set once the peer will read nothing more.
    gone: *const AtomicU64,
    /// Keeps both words mapped, since a peer that was cut off may go on reading what it was sent.
    _peer: Arc<PeerMappings>,
}

impl Reader {
    pub(super) fn new(peer: Arc<PeerMappings>) -> Self {
        let consumed = ring::consumed_word(&peer.ours().outgoing);
        Self { consumed, gone: &peer.theirs().flags.gone, _peer: peer }
    }

    fn consumed(&self) -> u64 {
        // SAFETY: `_peer` keeps the word mapped.
        unsafe { (*self.consumed).load(Ordering::Acquire) }
    }

    fn is_gone(&self) -> bool {
        // SAFETY: as above.
        unsafe { (*self.gone).load(Ordering::Acquire) != 0 }
    }
}

struct BlockLease {
    reader: Reader,
    /// The block is free once the ring has been consumed up to here.
    until: u64,
}

impl BlockLease {
    fn has_expired(&self) -> bool {
        self.reader.consumed() >= self.until || self.reader.is_gone()
    }
}

/// How far a channel has filled its latest block.
#[derive(Clone, Copy, Default)]
pub(super) struct Fill {
    block: usize,
    used: usize,
    /// How far the channel's ring was last seen to have been consumed. Each look takes a line from the reader.
    consumed: u64,
    pub(super) draft: Option<Draft>,
}

impl Fill {
    /// Where in the staging memory the next payload goes.
    #[inline]
    pub(super) fn offset(&self) -> usize {
        self.block * BLOCK + self.used
    }
}

/// The first bytes of a send, which have been copied to where the next payload goes.
#[derive(Clone, Copy)]
pub(super) struct Draft {
    pub(super) send: u64,
    pub(super) len: usize,
}

/// Why there is no room.
pub(super) enum Shortage {
    /// Room will come when this channel's own peer reads on.
    Behind,
    /// Other channels hold every block, or there are no pages to be had.
    Crowded,
}

/// The blocks of staging memory. No frame returns one: it is free once the ring that last named it has
/// been consumed that far.
pub struct StagingPool {
    /// Empty if there is no segment.
    memory: Bytes,
    _segment: Option<ControlSegment>,
    leases: [Option<BlockLease>; BLOCKS],
    /// How many bytes of each block have their pages, and the file from which the others get theirs.
    allocated: [usize; BLOCKS],
    file: Option<Arc<SharedFile>>,
    /// How many more times pages are refused without a system call, since an allocation has failed.
    refusals: u16,
}

// SAFETY: every pointer is into memory that `_segment` or a lease's reader keeps alive.
unsafe impl Send for StagingPool {}

impl StagingPool {
    pub(super) fn new(segment: Option<ControlSegment>) -> Self {
        let memory = segment.as_ref().map_or(Bytes::of(&[]), ControlSegment::staging);
        let leases = [const { None }; BLOCKS];
        let allocated = [memory.len / BLOCKS; BLOCKS];
        Self { memory, _segment: segment, leases, allocated, file: None, refusals: 0 }
    }

    /// The bytes of a control segment that have their pages from the start. Most programs need no more.
    pub(crate) const ALLOCATED_AT_FIRST: usize =
        ControlSegment::STAGING_START + FIRST_BLOCKS * BLOCK;

    /// Says, before any block is used, that the segment's `file` has no further pages yet.
    pub(crate) fn allocate_on_demand(&mut self, file: Arc<SharedFile>) {
        self.allocated[FIRST_BLOCKS..].fill(0);
        self.file = Some(file);
    }

    /// Whether the first `len` bytes of a block have pages, or can get them.
    #[inline]
    fn has_pages(&mut self, block: usize, len: usize) -> bool {
        len <= self.allocated[block] || self.allocate(block, len)
    }

    /// A block's first payload gets only the pages that it needs: among many peers, most blocks never hold a second.
    #[cold]
    fn allocate(&mut self, block: usize, len: usize) -> bool {
        let Some(file) = &self.file else { return false };
        if self.refusals > 0 {
            self.refusals -= 1;
            return false;
        }
        let (start, had) = (ControlSegment::STAGING_START + block * BLOCK, self.allocated[block]);
        let wanted = if had == 0 { len.next_multiple_of(4 << 10) } else { BLOCK };
        let is_allocated = file.allocate(start + had..start + wanted).is_ok();
        if is_allocated {
            self.allocated[block] = wanted;
        } else {
            self.refusals = REFUSALS;
        }
        is_allocated
    }

    /// `len` bytes of room, at most a block, which `commit` must then claim.
    #[inline]
    pub(super) fn reserve(
        &mut self,
        reader: &Reader,
        fill: &mut Fill,
        len: usize,
    ) -> Result<Bytes, Shortage> {
        fill.draft = None;
        if fill.used + len > BLOCK || !self.is_held_by(fill.block, reader) {
            fill.block = self.lease(reader, &mut fill.consumed, len)?;
            fill.used = 0;
        }
        if !self.has_pages(fill.block, fill.used + len) {
            return Err(Shortage::Crowded);
        }
        Ok(Bytes { ptr: self.memory.ptr.wrapping_add(fill.offset()), len })
    }

    /// The length of the draft of `send`, unless other payloads have taken its room.
    pub(super) fn drafted(&self, reader: &Reader, fill: &Fill, send: u64) -> Option<usize> {
        let draft = fill.draft?;
        (draft.send == send && self.is_held_by(fill.block, reader)).then_some(draft.len)
    }

    #[inline]
    pub(super) fn commit(&mut self, fill: &mut Fill, len: usize, until: u64) {
        fill.used += len.next_multiple_of(CACHE_LINE);
        if let Some(lease) = &mut self.leases[fill.block] {
            lease.until = until;
        }
        // The next payload is likely to be as long. The reader's cache still has its lines from the
        // last time round, and taking them back now is off that payload's path.
        let next = self.memory.ptr.wrapping_add(fill.offset());
        let ahead = if len <= PREFETCHED { len.min(BLOCK - fill.used) } else { 0 };
        for offset in (0..ahead).step_by(CACHE_LINE) {
            prefetch_for_writing(next.wrapping_add(offset));
        }
    }

    #[inline]
    fn is_held_by(&self, block: usize, reader: &Reader) -> bool {
        self.leases[block].as_ref().is_some_and(|lease| lease.reader.consumed == reader.consumed)
    }

    fn lease(
        &mut self,
        reader: &Reader,
        consumed: &mut u64,
        len: usize,
    ) -> Result<usize, Shortage> {
        let mut held = 0;
        let mut oldest = None;
        for (block, lease) in self.leases.iter().enumerate() {
            if let Some(lease) =
                lease.as_ref().filter(|lease| lease.reader.consumed == reader.consumed)
            {
                held += 1;
                if oldest.is_none_or(|(_, until)| lease.until < until) {
                    oldest = Some((block, lease.until));
                }
            }
        }
        // A channel goes round all the blocks that it may have: lines that have just been read are the
        // slowest to take back.
        let may_grow = |pool: &Self| {
            held == 0 || held < PER_CHANNEL && pool.has_available(RESERVE + 2 * held + 1)
        };
        let unused = self.leases.iter().position(Option::is_none);
        let unused = unused.filter(|&block| may_grow(self) && self.has_pages(block, len));
        if let Some((block, until)) = oldest
            && unused.is_none()
        {
            if *consumed < until {
                *consumed = reader.consumed();
            }
            if *consumed >= until || reader.is_gone() {
                return Ok(block);
            }
        }
        if unused.is_none() && !may_grow(self) {
            return Err(Shortage::Behind);
        }
        let expired =
            |block: &usize| self.leases[*block].as_ref().is_some_and(BlockLease::has_expired);
        let Some(block) = unused.or_else(|| (0..BLOCKS).find(expired)) else {
            return Err(if held == 0 { Shortage::Crowded } else { Shortage::Behind });
        };
        self.leases[block] = Some(BlockLease { reader: reader.clone(), until: 0 });
        Ok(block)
    }

    /// Whether `count` blocks are unused, or have been read.
    fn has_available(&self, count: usize) -> bool {
        // Unused blocks can be counted without looking at other channels' rings.
        let unused = self.leases.iter().filter(|lease| lease.is_none()).count();
        let mut expired = self.leases.iter().flatten().filter(|lease| lease.has_expired());
        unused >= count || expired.nth(count - unused - 1).is_some()
    }

    /// Ends the leases that have expired, so that the memory of closed channels can be unmapped.
    pub fn sweep(&mut self) {
        for lease in &mut self.leases {
            lease.take_if(|lease| lease.has_expired());
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::{
        super::memory::{ChannelMemory, Side},
        *,
    };

    fn stalled_reader(segment: &ControlSegment) -> Reader {
        let memory = ChannelMemory::in_process();
        Reader::new(PeerMappings::new(Side::Connector, memory, segment.clone(), || {}))
    }

    #[test]
    fn ten_peers_that_read_nothing_leave_a_block_for_another() {
        let segment = ControlSegment::in_process();
        let mut pool = StagingPool::new(Some(segment.clone()));
        let taken = [(); 11].map(|()| {
            let reader = stalled_reader(&segment);
            let mut fill = Fill::default();
            let mut send = || {
                let has_room = pool.reserve(&reader, &mut fill, BLOCK).is_ok();
                has_room.then(|| pool.commit(&mut fill, BLOCK, 1))
            };
            (0..BLOCKS).map_while(|_| send()).count()
        });
        assert!(taken[0] == PER_CHANNEL && taken[10] > 0, "{taken:?}");
    }

    #[test]
    #[cfg_attr(miri, ignore = "it makes a memfd")]
    fn pages_are_allocated_as_blocks_come_into_use() {
        let first = ControlSegment::STAGING_START;
        let file = Arc::new(
            SharedFile::create_partly(
                "test",
                ControlSegment::BYTES,
                StagingPool::ALLOCATED_AT_FIRST,
            )
            .unwrap(),
        );
        let segment = ControlSegment::mapped(file.mapping.clone());
        let mut pool = StagingPool::new(Some(segment.clone()));
        pool.allocate_on_demand(file.clone());
        let allocated = || rustix::fs::fstat(&file.file).unwrap().st_blocks as usize * 512 - first;
        let mut send = |reader: &Reader, fill: &mut Fill, len| {
            assert!(pool.reserve(reader, fill, len).is_ok());
            pool.commit(fill, len, 1);
        };
        let (reader, mut fill) = (stalled_reader(&segment), Fill::default());
        for used in 1..=PER_CHANNEL {
            send(&reader, &mut fill, BLOCK);
            assert_eq!(allocated(), used.max(FIRST_BLOCKS) * BLOCK);
        }
        let (reader, mut fill) = (stalled_reader(&segment), Fill::default());
        for grown in [4 << 10, BLOCK, BLOCK] {
            send(&reader, &mut fill, 3000);
            let page = rustix::param::page_size();
            assert_eq!(allocated(), (PER_CHANNEL * BLOCK + grown).next_multiple_of(page));
        }
    }

    #[test]
    fn a_pool_without_memory_gives_no_room() {
        let reader = stalled_reader(&ControlSegment::in_process());
        let room = StagingPool::new(None).reserve(&reader, &mut Fill::default(), BLOCK);
        assert!(matches!(room, Err(Shortage::Crowded)));
    }
}
