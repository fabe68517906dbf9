//! The memory that a call works on: some elements of a datatype, in the program's buffer or in the library's scratch.

use std::{cell::UnsafeCell, rc::Rc};

use matchwire::{
    RawBuf, Segment, Sharing,
    buffer::{self, Shaped},
};

use crate::{
    abi::{
        arguments::{Address, Numbers},
        constants::*,
    },
    datatype::Datatype,
    engine,
    error::{Error, Result, ensure},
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
    start: *mut u8,
    len: usize,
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

    /// As a general path takes it.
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

impl Address {
    fn from_own(pointer: *mut u8) -> Self {
        // SAFETY: this module derives it from memory that a call may use.
        unsafe { Self::new(pointer) }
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

struct Scratch(Box<[UnsafeCell<u128>]>);

#[derive(Clone)]
pub struct Memory {
    /// The origin of the first element, from which its type map counts.
    base: *mut u8,
    count: usize,
    len: usize,
    datatype: Rc<Datatype>,
    scratch: Option<Rc<Scratch>>,
}

/// Memory in the form that an operation of the endpoint takes.
pub enum Exposed {
    Contiguous(RawBuf),
    Shaped(Shaped<RawBuf>),
}

/// Evaluates an expression with `$buffer` bound to either form of some memory.
macro_rules! with_exposed {
    ($memory:expr, |$buffer:ident| $work:expr) => {
        match $memory.exposed()? {
            $crate::memory::Exposed::Contiguous($buffer) => $work,
            $crate::memory::Exposed::Shaped($buffer) => $crate::memory::out_of_line(|| $work),
        }
    };
}

pub(crate) use with_exposed;

#[inline(never)]
pub fn out_of_line<T>(work: impl FnOnce() -> T) -> T {
    work()
}

impl Memory {
    #[inline(always)]
    pub fn new(address: Address, count: i64, datatype: Rc<Datatype>) -> Result<Self> {
        let len = datatype.len_of(count)?;
        if address.is_null_or_in_place() && len > 0 {
            ensure!(!address.is_in_place(), ERR_BUFFER, "this buffer cannot be MPI_IN_PLACE");
            ensure!(datatype.map.true_lb != 0, ERR_BUFFER, "the buffer is a null pointer");
        }
        Ok(Self { base: address.pointer(), count: count as usize, len, datatype, scratch: None })
    }

    pub fn bytes_at(address: Address, len: i64) -> Result<Self> {
        Buffer::new(address, len, BYTE).memory()
    }

    pub fn empty() -> Result<Self> {
        Self::bytes_at(Address::NULL, 0)
    }

    /// Zeroed bytes of the library's own.
    pub fn scratch(len: usize) -> Result<Self> {
        let words = bytemuck::allocation::try_zeroed_slice_box(len.div_ceil(size_of::<u128>()));
        let scratch = Scratch(words.map_err(|()| {
            Error::new(ERR_NO_MEM, format_args!("cannot allocate {len} bytes of scratch memory"))
        })?);
        let base = UnsafeCell::raw_get(scratch.0.as_ptr()).cast();
        Ok(Self {
            base,
            count: len,
            len,
            datatype: Datatype::from_handle(BYTE)?,
            scratch: Some(Rc::new(scratch)),
        })
    }

    pub fn scratch_with(bytes: &[u8]) -> Result<Self> {
        let scratch = Self::scratch(bytes.len())?;
        scratch.fill_from(bytes).map(|()| scratch)
    }

    /// Scratch with the same elements, laid out in the same way.
    pub fn scratch_like(&self) -> Result<Self> {
        let (mut first, mut end) = self.datatype.reach(self.count)?;
        // A function of the program's may copy whole structures, with their padding.
        let map = &self.datatype.map;
        first -= (map.true_lb - map.lb).max(0);
        end += (map.ub - map.true_ub).max(0);
        let first = first - first.rem_euclid(align_of::<u128>() as i64);
        let scratch = Self::scratch((end - first) as usize)?;
        Ok(Self {
            base: scratch.base.wrapping_offset(-first as isize),
            scratch: scratch.scratch,
            ..self.clone()
        })
    }

    /// A copy in scratch, as plain bytes.
    pub fn packed(&self) -> Result<Self> {
        let scratch = Self::scratch(self.len)?;
        self.copy_to(&scratch).map(|()| scratch)
    }

    /// Its data in bytes, without the gaps.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn count(&self) -> usize {
        self.count
    }

    #[inline(always)]
    pub fn datatype(&self) -> &Rc<Datatype> {
        &self.datatype
    }

    pub fn address(&self) -> Address {
        Address::from_own(self.base)
    }

    /// Whether the data of both starts at the same byte.
    pub fn starts_with(&self, other: &Self) -> bool {
        let first =
            |memory: &Self| memory.base.wrapping_offset(memory.datatype.map.true_lb as isize);
        self.len > 0 && other.len > 0 && first(self) == first(other)
    }

    #[inline(always)]
    pub fn is_scratch(&self) -> bool {
        self.scratch.is_some()
    }

    fn moved(self, offset: i64) -> Self {
        Self { base: self.base.wrapping_offset(offset as isize), ..self }
    }

    /// Some of its elements.
    pub fn part(&self, first: usize, count: usize) -> Self {
        assert!(first + count <= self.count);
        let map = &self.datatype.map;
        Self { count, len: count * map.size as usize, ..self.clone() }
            .moved((first as i64).wrapping_mul(map.extent()))
    }

    /// Its first `len` bytes of data, for a transfer that is shorter than its buffer.
    #[inline]
    pub fn prefix(self, len: usize) -> Result<Self> {
        if len == self.len {
            return Ok(self);
        }
        ensure!(len < self.len, ERR_TRUNCATE, "{len} bytes do not fit in a buffer of {}", self.len);
        let size = self.datatype.map.size as usize;
        if len.is_multiple_of(size) {
            return Ok(self.part(0, len / size));
        }
        let (first, _) = self.datatype.reach(self.count)?;
        let mut blocks = Vec::new();
        self.datatype.layout(self.count)?.for_each_block(0..len, |block| {
            blocks.push((first + block.start as i64, block.len() as i64))
        });
        Ok(Self { count: 1, len, datatype: Datatype::of_bytes(&blocks)?, ..self })
    }

    /// Its first byte, if they are all adjacent and in order.
    #[inline(always)]
    fn start(&self) -> Option<*mut u8> {
        let map = &self.datatype.map;
        (map.is_contiguous || self.len == 0 || map.is_dense && self.count == 1)
            .then(|| self.base.wrapping_offset(map.true_lb as isize))
    }

    /// Its bytes, if they are adjacent and in order. A transfer must [keep](crate::engine::transfer::Transfer::keeping) scratch.
    #[inline(always)]
    pub fn plain(&self) -> Option<Plain> {
        self.start().map(|start| Plain { start, len: self.len })
    }

    #[inline(always)]
    pub fn contiguous(&self) -> Option<RawBuf> {
        self.plain().map(Plain::raw)
    }

    #[inline(always)]
    pub fn exposed(&self) -> Result<Exposed> {
        self.contiguous().map_or_else(
            || self.shaped().map(Exposed::Shaped),
            |bytes| Ok(Exposed::Contiguous(bytes)),
        )
    }

    #[inline(never)]
    fn shaped(&self) -> Result<Shaped<RawBuf>> {
        let (first, end) = self.datatype.reach(self.count)?;
        // SAFETY: as for a contiguous one. Only the bytes that the layout selects are used.
        let all = unsafe {
            RawBuf::new(self.base.wrapping_offset(first as isize), (end - first) as usize)
        };
        Ok(self.datatype.layout(self.count)?.over(all))
    }

    /// All of `parts` as plain bytes, if they are adjacent and in order.
    pub fn joined(parts: &[Self]) -> Result<Option<Self>> {
        let mut parts = parts.iter().filter(|part| part.len > 0);
        let Some(first) = parts.next() else { return Self::empty().map(Some) };
        let Some(base) = first.start() else { return Ok(None) };
        let mut len = first.len;
        for part in parts {
            if part.start() != Some(base.wrapping_add(len)) || part.is_scratch() {
                return Ok(None);
            }
            len += part.len;
        }
        Ok(Some(Self {
            base,
            count: len,
            len,
            datatype: Datatype::from_handle(BYTE)?,
            scratch: first.scratch.clone(),
        }))
    }

    /// Copies its data into the start of `sink`.
    pub fn copy_to(&self, sink: &Self) -> Result<()> {
        let sink = sink.exposed()?;
        let copied = with_exposed!(self, |source| match sink {
            Exposed::Contiguous(sink) => buffer::copy(source, sink),
            Exposed::Shaped(sink) => buffer::copy(source, sink),
        });
        Ok(copied.map(drop)?)
    }

    /// Copies bytes into its start.
    pub fn fill_from(&self, bytes: &[u8]) -> Result<()> {
        Ok(with_exposed!(self, |sink| buffer::copy(bytes, sink)).map(drop)?)
    }

    /// Shows its data to `look`, through a copy if it has gaps.
    pub fn read<T>(&self, look: impl FnOnce(&[u8]) -> T) -> Result<T> {
        match self.start() {
            _ if self.len == 0 => Ok(look(&[])),
            // SAFETY: the bytes are readable, and no operation is writing them.
            Some(start) => Ok(look(unsafe { std::slice::from_raw_parts(start, self.len) })),
            None => self.packed()?.read(look),
        }
    }

    /// The same for a change. The standard forbids a buffer that is written to overlap another of the call's.
    pub fn write<T>(&self, change: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        match self.start() {
            _ if self.len == 0 => Ok(change(&mut [])),
            // SAFETY: the bytes are writable, and no operation is using them.
            Some(start) => Ok(change(unsafe { std::slice::from_raw_parts_mut(start, self.len) })),
            None => {
                let packed = self.packed()?;
                let result = packed.write(change)?;
                packed.copy_to(self).map(|()| result)
            }
        }
    }

    /// Makes a segment of plain bytes of the program's. It must be reclaimed before the call that gives them back returns.
    pub fn share(&self) -> Result<Segment> {
        let start = self
            .start()
            .filter(|_| self.len > 0)
            .unwrap_or(std::ptr::dangling_mut::<u128>().cast());
        // SAFETY: the program has lent the bytes to a window.
        Ok(unsafe { engine::endpoint()?.share_foreign(start, self.len, Sharing::new()) }?)
    }
}

/// Where another rank's memory is mapped in this process, if it is. It stays there until the window is freed.
pub fn mapping_of(remote: matchwire::Remote) -> Result<Option<isize>> {
    // SAFETY: it is only given to the program, for which the standard has the same rule.
    Ok(unsafe { engine::endpoint()?.remote_ptr(remote) }
        .map(|pointer| pointer.expose_provenance().cast_signed()))
}

/// Some memory as plain bytes: itself if it has no gaps, and otherwise scratch that stands in for it.
pub struct Flat {
    pub bytes: Memory,
    /// What the scratch stands for.
    originals: Vec<Memory>,
}

impl Flat {
    /// For memory that is only written, so that its contents need not be copied.
    pub fn sink(parts: &[Memory]) -> Result<Self> {
        Ok(match Memory::joined(parts)? {
            Some(bytes) => Self { bytes, originals: Vec::new() },
            None => Self {
                bytes: Memory::scratch(parts.iter().map(Memory::len).sum())?,
                originals: parts.to_vec(),
            },
        })
    }

    pub fn of(parts: &[Memory]) -> Result<Self> {
        let flat = Self::sink(parts)?;
        flat.pairs().try_for_each(|(bytes, original)| original.copy_to(&bytes))?;
        Ok(flat)
    }

    fn pairs(&self) -> impl Iterator<Item = (Memory, &Memory)> {
        self.originals.iter().scan(0, |start, original| {
            let bytes = self.bytes.part(*start, original.len);
            *start += original.len;
            Some((bytes, original))
        })
    }

    pub fn write_back(&self) -> Result<()> {
        self.pairs().try_for_each(|(bytes, original)| bytes.copy_to(original))
    }
}
