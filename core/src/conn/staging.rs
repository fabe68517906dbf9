//! Large registered blocks, through which a device moves the data of memory that it is not given.

use std::sync::Arc;

use matchwire_transport::{Arena, Block, Bytes, Heap, Payload, Room};

/// The bytes of a block.
pub(super) const BLOCK: usize = 256 << 10;
/// The most blocks of one pool.
const BLOCKS: usize = 32;
/// How many transfers go without a new block, once one could not be had or registered.
const PAUSE: u32 = 1024;

/// A block, which counts against its pool until it is dropped.
pub(crate) struct StagingBlock {
    block: Block,
    _share: Arc<()>,
}

impl StagingBlock {
    pub(super) fn arena(&self) -> &Arc<Arena> {
        self.block.arena()
    }

    pub(super) fn bytes(&self, len: usize) -> Bytes {
        self.arena().bytes().range(0, len).expect("a piece fits in a block")
    }

    /// Its first `len` bytes.
    pub(crate) fn payload(&self, len: usize) -> Payload<'_> {
        // SAFETY: the block keeps them.
        unsafe { Payload::from_raw(self.bytes(len)) }
    }

    pub(super) fn room(&mut self, len: usize) -> Room<'_> {
        // SAFETY: the block keeps them, and nothing refers to them.
        unsafe { Room::from_raw(self.bytes(len)) }
    }
}

#[derive(Default)]
pub(super) struct StagingPool {
    heap: Option<Heap>,
    free: Vec<StagingBlock>,
    /// Each block has a clone.
    shares: Arc<()>,
    pause: u32,
}

impl StagingPool {
    /// A block that `register` accepts, with what that returns.
    pub(super) fn take<T>(
        &mut self,
        register: impl FnOnce(&Arc<Arena>) -> Option<T>,
    ) -> Option<(StagingBlock, T)> {
        self.pause = self.pause.saturating_sub(1);
        let block = match self.free.pop() {
            Some(block) => Some(block),
            None if self.pause > 0 || Arc::strong_count(&self.shares) > BLOCKS => return None,
            None => {
                let block = self.heap.get_or_insert_default().allocate(BLOCK).ok();
                block.map(|block| StagingBlock { block, _share: self.shares.clone() })
            }
        };
        let taken = block.and_then(|block| register(block.arena()).map(|found| (block, found)));
        if taken.is_none() {
            // The heap would hand out the same arena again, whose failure the provider remembers.
            self.heap = None;
            self.pause = PAUSE;
        }
        taken
    }

    pub(super) fn give_back(&mut self, block: StagingBlock) {
        self.free.push(block);
    }
}
