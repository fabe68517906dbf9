//! Buffers as calls give them: one, or a block for each of some ranks.

use matchwire::RawBuf;

use super::Memory;
use crate::{
    abi::{
        arguments::{Address, Numbers},
        constants::*,
    },
    datatype::Datatype,
    error::{Result, ensure},
    handle::Object,
};

/// A buffer as a call gives it. It is checked only where the standard says that it is significant.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub address: Address,
    pub count: i64,
    pub datatype: i32,
}

impl Buffer {
    #[inline(always)]
    pub fn new(address: Address, count: i64, datatype: i32) -> Self {
        Self { address, count, datatype }
    }

    #[inline(always)]
    pub fn memory(self) -> Result<Memory> {
        // An empty message needs no type.
        let datatype =
            if self.count == 0 && self.datatype == DATATYPE_NULL { BYTE } else { self.datatype };
        Memory::new(self.address, self.count, Datatype::from_handle(datatype)?)
    }

    /// Its bytes, if it is valid and they are adjacent and in order.
    #[inline(always)]
    pub fn plain(self) -> Option<Plain> {
        let (offset, len) = Datatype::plain_bytes(self.datatype, self.count)?;
        let start = self.address.pointer().wrapping_offset(offset as isize);
        if self.address.is_null_or_in_place() {
            std::hint::cold_path();
            return (len == 0)
                .then_some(Plain { start: std::ptr::dangling_mut::<u128>().cast(), len });
        }
        Some(Plain { start, len })
    }
}

/// Adjacent bytes of the program's, or of scratch that outlives their use.
#[derive(Clone, Copy)]
pub struct Plain {
    pub(super) start: *mut u8,
    pub(super) len: usize,
}

impl Plain {
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn raw(self) -> RawBuf {
        // SAFETY: the program leaves its buffer alone until the operation has ended, and a transfer keeps scratch.
        unsafe { RawBuf::new(self.start, self.len) }
    }

    /// Its elements, if they are aligned. It is for a source that is not written meanwhile.
    #[inline(always)]
    pub fn as_slice<T: bytemuck::Pod>(&self) -> Option<&[T]> {
        let start =
            Some(self.start.cast::<T>()).filter(|start| start.is_aligned() && !start.is_null())?;
        // SAFETY: the bytes are readable for as long as the call lasts.
        Some(unsafe { std::slice::from_raw_parts(start, self.len / size_of::<T>()) })
    }

    /// These bytes as a `Buffer` of `MPI_BYTE`, for the general path.
    pub fn buffer(self) -> Buffer {
        Buffer::new(Address::from_own(self.start), self.len as i64, BYTE)
    }

    /// Its one number, if it has that size.
    #[inline(always)]
    pub fn load<T: bytemuck::Pod>(self) -> Option<T> {
        // SAFETY: the bytes are readable, and any are a `T`.
        (self.len == size_of::<T>()).then(|| unsafe { self.start.cast::<T>().read_unaligned() })
    }

    #[inline(always)]
    pub fn store<T: bytemuck::Pod>(self, number: T) {
        assert!(self.len == size_of::<T>());
        // SAFETY: the bytes are the call's to write.
        unsafe { self.start.cast::<T>().write_unaligned(number) }
    }
}

/// A block for each of some ranks, as a collective gives them.
#[derive(Clone, Copy)]
pub enum Buffers {
    Even(Buffer),
    Varied { address: Address, counts: Numbers, displacements: Numbers, datatype: i32 },
    Typed { address: Address, counts: Numbers, offsets: Numbers, datatypes: Numbers },
}

impl From<Buffer> for Buffers {
    fn from(each: Buffer) -> Self {
        Self::Even(each)
    }
}

impl Buffers {
    pub fn varied(
        address: Address,
        counts: Numbers,
        displacements: Numbers,
        datatype: i32,
    ) -> Self {
        Self::Varied { address, counts, displacements, datatype }
    }

    pub fn typed(address: Address, counts: Numbers, offsets: Numbers, datatypes: Numbers) -> Self {
        Self::Typed { address, counts, offsets, datatypes }
    }

    pub fn address(self) -> Address {
        let (Self::Even(Buffer { address, .. })
        | Self::Varied { address, .. }
        | Self::Typed { address, .. }) = self;
        address
    }

    pub fn blocks(self, ranks: usize) -> Result<Blocks> {
        let len = ranks as i64;
        let blocks: Result<_> = match self {
            Self::Even(each) => {
                let count = each.count.saturating_mul(len);
                ensure!(each.count >= 0, ERR_COUNT, "the count is {}", each.count);
                return Ok(Blocks::Even {
                    whole: Buffer { count, ..each }.memory()?,
                    each: each.count as usize,
                });
            }
            Self::Varied { address, counts, displacements, datatype } => {
                let blocks = counts.places(len)?.zip(displacements.places(len)?).map(
                    |(count, displacement)| {
                        let block = Buffer::new(address, count.get(), datatype).memory()?;
                        let offset = displacement.get().wrapping_mul(block.datatype.map.extent());
                        Ok(block.moved(offset))
                    },
                );
                blocks.collect()
            }
            Self::Typed { address, counts, offsets, datatypes } => {
                let blocks =
                    counts.places(len)?.zip(offsets.places(len)?).zip(datatypes.places(len)?);
                let blocks = blocks.map(|((count, offset), datatype)| {
                    let start =
                        Address::from_own(address.pointer().wrapping_offset(offset.get() as isize));
                    Buffer::new(
                        start,
                        count.get(),
                        if count.get() == 0 { BYTE } else { datatype.handle() },
                    )
                    .memory()
                });
                blocks.collect()
            }
        };
        blocks.map(Blocks::Listed)
    }
}

/// The memory of a block for each of some ranks.
#[derive(Clone)]
pub enum Blocks {
    Even { whole: Memory, each: usize },
    Listed(Vec<Memory>),
}

impl Blocks {
    pub fn block(&self, rank: usize) -> Memory {
        match self {
            Self::Even { whole, each } => whole.part(rank * each, *each),
            Self::Listed(blocks) => blocks[rank].clone(),
        }
    }

    /// All of it, in order.
    pub fn parts(&self) -> &[Memory] {
        match self {
            Self::Even { whole, .. } => std::slice::from_ref(whole),
            Self::Listed(blocks) => blocks,
        }
    }

    /// The bytes of each, unless they are even.
    pub fn lengths(&self) -> Option<Vec<usize>> {
        matches!(self, Self::Listed(_)).then(|| self.parts().iter().map(Memory::len).collect())
    }
}
