//! The memory of windows. What `MPI_Alloc_mem` gives is a segment already, so a window of it is as fast as an allocated one.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use matchwire::{Key, Rights, Segment, Sharing};

use crate::{
    abi::{arguments::Address, constants::*},
    engine::{self, lock::Global},
    error::{Error, Result, ensure},
    info::Info,
    memory::Memory,
};

/// By their addresses.
static ALLOCATIONS: Global<RefCell<BTreeMap<isize, Rc<Segment>>>> =
    Global::new(RefCell::new(BTreeMap::new()));

pub fn check_size(size: i64) -> Result<usize> {
    size.try_into().map_err(|_| Error::new(ERR_SIZE, format_args!("the size is {size}")))
}

pub fn alignment(info: &Info) -> Result<usize> {
    let Some(text) = info.get("mpi_minimum_memory_alignment") else { return Ok(1) };
    let alignment = text
        .parse()
        .ok()
        .filter(|&alignment: &usize| alignment == 0 || alignment.is_power_of_two());
    let refusal = || {
        Error::new(
            ERR_INFO_VALUE,
            format_args!("mpi_minimum_memory_alignment is {text:?}, and must be a power of two"),
        )
    };
    alignment.map(|alignment| alignment.max(1)).ok_or_else(refusal)
}

fn allocate(len: usize, alignment: usize) -> Result<Segment> {
    // Even an empty one needs an address of its own.
    let segment = engine::endpoint()?.alloc_segment_aligned(len.max(1), alignment, Sharing::new());
    segment.map_err(|error| Error::from(error).with_class(ERR_NO_MEM))
}

fn address_of(segment: &Segment) -> isize {
    segment.as_ptr().expose_provenance().cast_signed()
}

pub fn alloc_mem(size: i64, info: Info) -> Result<isize> {
    let segment = allocate(check_size(size)?, alignment(&info)?)?;
    let address = address_of(&segment);
    ALLOCATIONS.borrow_mut().insert(address, Rc::new(segment));
    Ok(address)
}

pub fn free_mem(base: Address) -> Result<()> {
    let freed = ALLOCATIONS.borrow_mut().remove(&base.bits());
    ensure!(
        freed.is_some() || base.is_null(),
        ERR_BASE,
        "MPI_Alloc_mem has not given {:#x}, or it has been freed",
        base.bits()
    );
    Ok(())
}

/// Some of this rank's memory, with the key by which the others reach it.
pub struct Exposed {
    segment: Rc<Segment>,
    pub key: Key,
    pub address: isize,
}

impl Exposed {
    fn new(segment: Rc<Segment>, start: usize, len: usize) -> Result<Self> {
        let key = engine::endpoint()?.grant(&segment, start..start + len, Rights::ALL)?;
        Ok(Self { address: address_of(&segment) + start as isize, segment, key })
    }

    pub fn allocated(len: usize, alignment: usize) -> Result<Self> {
        Self::new(Rc::new(allocate(len, alignment)?), 0, len)
    }

    /// For the program's own memory.
    pub fn lent(base: Address, size: i64) -> Result<Self> {
        let len = check_size(size)?;
        if len == 0 {
            return Self::allocated(0, 1);
        }
        let below = ALLOCATIONS
            .borrow()
            .range(..=base.bits())
            .next_back()
            .map(|(start, segment)| (base.bits().abs_diff(*start), segment.clone()));
        match below.filter(|(start, segment)| start.saturating_add(len) <= segment.len()) {
            Some((start, segment)) => Self::new(segment, start, len),
            None => Self::new(
                Rc::new(
                    Memory::bytes_at(base, size)
                        .map_err(|error| error.with_class(ERR_BASE))?
                        .share()?,
                ),
                0,
                len,
            ),
        }
    }

    /// Returns once no access to it is under way.
    pub fn withdraw(self) -> Result<()> {
        let mut endpoint = engine::endpoint()?;
        match Rc::try_unwrap(self.segment) {
            Ok(segment) => Ok(endpoint.reclaim(segment).map(drop)?),
            Err(_) => Ok(endpoint.revoke(&self.key)?),
        }
    }
}
