//! The memory that a call works on: some elements of a datatype, in the program's buffer or in the library's scratch.

mod buffers;
mod flat;

use std::{cell::UnsafeCell, rc::Rc};

pub use buffers::{Blocks, Buffer, Buffers, Plain};
pub use flat::Flat;
use matchwire::{
    RawBuf, Segment, Sharing,
    buffer::{self, Shaped},
};

use crate::{
    abi::{arguments::Address, constants::*},
    datatype::Datatype,
    engine,
    error::{Error, Result, ensure},
    handle::Object,
};

impl Address {
    fn from_own(pointer: *mut u8) -> Self {
        // SAFETY: this module derives it from memory that a call may use.
        unsafe { Self::new(pointer) }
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
        // SAFETY: the program leaves its buffer alone until the operation ends, and a transfer keeps scratch. Only the
        // bytes that the layout selects are used.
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

    /// Lets `change` write its data, through a copy if it has gaps. The standard forbids a buffer that is written to
    /// overlap another of the call's.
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
