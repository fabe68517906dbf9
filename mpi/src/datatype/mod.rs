//! Datatypes. A [`TypeMap`] says where the bytes of one are, as a layout that operations use without packing.

pub mod constructors;
pub mod contents;
pub mod external;
pub mod kinds;
mod map;
pub mod predefined;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use contents::Contents;
pub use map::{Signature, TypeMap};
use matchwire::Layout;

use crate::{
    abi::{
        arguments::{Address, Place, Text},
        constants::*,
    },
    attribute::{self, Attributes, HasAttributes},
    error::{Result, ensure},
    handle::{self, Handle, Object, object},
};

pub struct Datatype {
    handle: Handle<Self>,
    pub map: TypeMap,
    /// How it was made, unless it is predefined.
    contents: Option<Contents>,
    is_committed: Cell<bool>,
    name: RefCell<String>,
    attributes: Attributes,
    /// The layouts of the numbers of elements that were last used, the latest first.
    layouts: RefCell<Vec<(usize, Layout)>>,
}

object! {
    Datatype,
    "datatype",
    DATATYPE_NULL,
    ERR_TYPE,
    /// The handle of a predefined one has its size above its number, and those of the pairs are numbered apart.
    #[inline(always)]
    fn place_of(handle: i32) -> usize {
        let bits = handle.cast_unsigned();
        (if handle::is_predefined(handle) {
            bits & 0x7f | bits >> 31 << 7
        } else {
            bits & handle::INDEX_MASK
        }) as usize
    }

    fn predefined(handle: i32) -> Result<Option<Self>> {
        let Some(basic) = predefined::find(handle) else { return Ok(None) };
        let datatype = Self::new(Handle::predefined(handle), TypeMap::of(basic)?, None);
        datatype.is_committed.set(true);
        datatype.name.replace(basic.name());
        Ok(Some(datatype))
    }
}

impl HasAttributes for Datatype {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }
}

impl Datatype {
    const KEPT_LAYOUTS: usize = 4;

    fn new(handle: Handle<Self>, map: TypeMap, contents: Option<Contents>) -> Self {
        Self {
            handle,
            map,
            contents,
            is_committed: false.into(),
            name: RefCell::default(),
            attributes: Attributes::default(),
            layouts: RefCell::default(),
        }
    }

    /// One of the library's own, given the offset and the length of each block.
    pub fn of_bytes(blocks: &[(i64, i64)]) -> Result<Rc<Self>> {
        let byte = TypeMap::of(predefined::get(BYTE))?;
        let map = TypeMap::join(blocks.iter().map(|&(offset, len)| (offset, len, &byte)))?;
        let datatype = Self::new(Handle::new(), map, None);
        datatype.is_committed.set(true);
        Ok(Rc::new(datatype))
    }

    #[inline(always)]
    pub fn is_committed(&self) -> bool {
        self.is_committed.get()
    }

    /// The bytes of data in `count` elements, for a call that is to move them.
    #[inline(always)]
    pub fn len_of(&self, count: i64) -> Result<usize> {
        let (len, overflows) = count.overflowing_mul(self.map.size);
        ensure!(
            count >= 0 && !overflows,
            ERR_COUNT,
            "the count is {count}, which is negative or more than any buffer holds"
        );
        ensure!(self.is_committed(), ERR_TYPE, "the datatype has not been committed");
        Ok(len as usize)
    }

    /// The offset and the length of `count` elements, if they are adjacent and in order. Nothing, where looking the handle
    /// up or `len_of` would fail.
    #[inline(always)]
    pub fn plain_bytes(handle: i32, count: i64) -> Option<(i64, usize)> {
        let (offset, size) = match predefined::plain_size(handle) {
            Some(size) => (0, size),
            None => {
                std::hint::cold_path();
                Self::find(handle, |datatype| {
                    let map = &datatype.map;
                    let is_plain = map.is_contiguous || map.is_dense && count == 1;
                    (is_plain && datatype.is_committed()).then_some((map.true_lb, map.size))
                })?
            }
        };
        if count < 0 {
            return None;
        }
        Some((offset, count.checked_mul(size)? as usize))
    }

    /// The predefined type that all of one is made of, if there is one.
    #[inline(always)]
    pub fn basic_of(handle: i32) -> Option<&'static predefined::Basic> {
        predefined::find_plain(handle)
            .or_else(|| Self::find(handle, |datatype| datatype.map.signature.uniform))
    }

    /// Whether the standard counts it as predefined, as it does those for Fortran's kinds.
    pub fn is_named(&self) -> bool {
        self.contents.as_ref().is_none_or(|contents| {
            contents.types.is_empty() && contents.combiner != COMBINER_STRUCT
        })
    }

    /// The first byte of `count` elements and the one after their last, from the origin of the first.
    pub fn reach(&self, count: usize) -> Result<(i64, i64)> {
        self.map.reach(count as i64, self.map.extent())
    }

    /// The layout of `count` elements, from their first byte.
    pub fn layout(&self, count: usize) -> Result<Layout> {
        if count == 1 {
            return Ok(self.map.layout.clone());
        }
        let mut layouts = self.layouts.borrow_mut();
        if let Some((_, layout)) = layouts.iter().find(|(kept, _)| *kept == count) {
            return Ok(layout.clone());
        }
        let layout = self.map.repeated_layout(count as i64, self.map.extent())?;
        layouts.truncate(Self::KEPT_LAYOUTS - 1);
        layouts.insert(0, (count, layout.clone()));
        Ok(layout)
    }
}

pub fn commit(place: Place) -> Result<()> {
    Datatype::from_handle(place.handle()).map(|datatype| datatype.is_committed.set(true))
}

pub fn free(place: Place) -> Result<()> {
    let datatype = Datatype::to_free(place)?;
    ensure!(!datatype.is_named(), ERR_TYPE, "the datatype of a Fortran kind cannot be freed");
    if datatype.has_one_user() {
        attribute::delete_all(&*datatype)?;
    }
    datatype.free(place);
    Ok(())
}

pub fn size(datatype: Rc<Datatype>) -> Result<i64> {
    Ok(datatype.map.size)
}

pub fn get_extent(datatype: Rc<Datatype>) -> Result<(i64, i64)> {
    Ok((datatype.map.lb, datatype.map.extent()))
}

pub fn get_true_extent(datatype: Rc<Datatype>) -> Result<(i64, i64)> {
    Ok((datatype.map.true_lb, datatype.map.true_ub - datatype.map.true_lb))
}

pub fn extent(datatype: Rc<Datatype>) -> Result<i64> {
    Ok(datatype.map.extent())
}

pub fn lb(datatype: Rc<Datatype>) -> Result<i64> {
    Ok(datatype.map.lb)
}

pub fn ub(datatype: Rc<Datatype>) -> Result<i64> {
    Ok(datatype.map.ub)
}

pub fn set_name(datatype: Rc<Datatype>, name: String) -> Result<()> {
    datatype.name.replace(name);
    Ok(())
}

pub fn get_name(handle: i32, room: Text) -> Result<i32> {
    let name = if handle == DATATYPE_NULL {
        "MPI_DATATYPE_NULL".to_owned()
    } else {
        Datatype::from_handle(handle)?.name.borrow().clone()
    };
    room.write(&name, MAX_OBJECT_NAME)
}

pub fn get_address(location: Address) -> Result<i64> {
    Ok(location.bits() as i64)
}

pub fn aint_add(base: i64, displacement: i64) -> i64 {
    base.wrapping_add(displacement)
}

pub fn aint_diff(first: i64, second: i64) -> i64 {
    first.wrapping_sub(second)
}
