//! A file's view: which of its bytes a rank sees, in which units, and how the data is represented.

use std::{ops::Range, rc::Rc};

use super::{File, representation::Representation};
use crate::{
    abi::{arguments::Text, constants::*},
    collective::internal,
    datatype::{Datatype, TypeMap, constructors},
    error::{Error, Result, ensure},
    handle::Object,
    info::Info,
};

pub struct View {
    displacement: i64,
    etype: Rc<Datatype>,
    filetype: Rc<Datatype>,
    pub representation: Representation,
    /// The bytes of an etype in the file.
    pub unit: i64,
    /// The filetype as it lies in the file, which it tiles.
    tile: TypeMap,
}

/// The places in a file of some bytes of a view.
pub struct Runs<'a> {
    tile: &'a TypeMap,
    origin: i64,
    bytes: Range<i64>,
}

impl Runs<'_> {
    /// Visits them as offsets and lengths, with adjacent ones joined, until `visit` fails.
    pub fn try_for_each<E>(
        &self,
        mut visit: impl FnMut(u64, usize) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let &Self { tile, origin, bytes: Range { start: first, end } } = self;
        if first == end {
            return Ok(());
        }
        if tile.is_contiguous {
            return visit((origin + first) as u64, (end - first) as usize);
        }
        let mut run = 0..0;
        let mut outcome = Ok(());
        for number in first / tile.size..=(end - 1) / tile.size {
            let start = (origin + number * tile.extent()) as usize;
            let before = number * tile.size;
            tile.layout.for_each_block(
                (first - before).max(0) as usize..(end - before) as usize,
                |block| {
                    if start + block.start != run.end {
                        if !run.is_empty() && outcome.is_ok() {
                            outcome = visit(run.start as u64, run.len());
                        }
                        run.start = start + block.start;
                    }
                    run.end = start + block.end;
                },
            );
            if outcome.is_err() {
                break;
            }
        }
        outcome.and_then(|()| visit(run.start as u64, run.len()))
    }
}

fn too_far() -> Error {
    Error::new(ERR_ARG, "the offset is beyond the largest possible file")
}

impl View {
    fn new(
        displacement: i64,
        etype: Rc<Datatype>,
        filetype: Rc<Datatype>,
        representation: Representation,
    ) -> Result<Self> {
        ensure!(displacement >= 0, ERR_ARG, "the displacement is {displacement}");
        ensure!(
            etype.is_committed() && filetype.is_committed(),
            ERR_TYPE,
            "the etype and the filetype must be committed"
        );
        let unit = representation.map_of(&etype)?.size;
        let tile = representation.map_of(&filetype)?;
        ensure!(
            tile.size == 0 || unit > 0 && tile.size % unit == 0,
            ERR_TYPE,
            "the filetype is not made of whole etypes"
        );
        ensure!(
            tile.true_lb >= 0 && tile.extent() >= 0,
            ERR_IO,
            "the filetype has a negative displacement"
        );
        Ok(Self { displacement, etype, filetype, representation, unit, tile })
    }

    /// The blocks of a filetype must rise, and may overlap only in a file that is not written.
    fn check_order(&self, may_overlap: bool) -> Result<()> {
        let mut least = 0;
        let mut is_in_order = true;
        self.tile.layout.for_each_block(0..self.tile.size as usize, |block| {
            is_in_order &= block.start >= least;
            least = if may_overlap { block.start } else { block.end };
        });
        ensure!(is_in_order, ERR_IO, "the filetype's blocks overlap, or are not in rising order");
        Ok(())
    }

    pub fn of_bytes() -> Result<Self> {
        let byte = Datatype::from_handle(BYTE)?;
        Self::new(0, byte.clone(), byte, Representation::Native)
    }

    /// Where `len` bytes of the view are in the file, from an etype on.
    pub fn runs(&self, position: i64, len: usize) -> Result<Runs<'_>> {
        let tile = &self.tile;
        if len == 0 {
            return Ok(Runs { tile, origin: 0, bytes: 0..0 });
        }
        ensure!(tile.size > 0, ERR_ARG, "the view has no data");
        let first = position.checked_mul(self.unit).ok_or_else(too_far)?;
        let end = first.checked_add(len as i64).ok_or_else(too_far)?;
        let origin = self.displacement.checked_add(tile.true_lb).ok_or_else(too_far)?;
        let reach = ((end - 1) / tile.size)
            .checked_mul(tile.extent())
            .and_then(|last| last.checked_add(tile.true_ub));
        reach.and_then(|reach| reach.checked_add(self.displacement)).ok_or_else(too_far)?;
        Ok(Runs { tile, origin, bytes: first..end })
    }

    fn byte_offset(&self, position: i64) -> Result<i64> {
        let runs = self.runs(position, self.tile.size.min(1) as usize)?;
        Ok(runs.try_for_each(|offset, _| Err(offset as i64)).err().unwrap_or(self.displacement))
    }

    /// The first etype that starts at or after the end of a file.
    pub fn end(&self, size: i64) -> i64 {
        let mut candidates = 0..if self.tile.size == 0 { 0 } else { size };
        while !candidates.is_empty() {
            let middle = candidates.start.midpoint(candidates.end);
            if self.byte_offset(middle).is_ok_and(|offset| offset < size) {
                candidates.start = middle + 1;
            } else {
                candidates.end = middle;
            }
        }
        candidates.start
    }
}

impl File {
    pub(super) fn view(&self) -> Rc<View> {
        self.view.borrow().clone()
    }
}

pub fn set(
    file: Rc<File>,
    displacement: i64,
    etype: Rc<Datatype>,
    filetype: Rc<Datatype>,
    name: String,
    _hints: Info,
) -> Result<()> {
    // Accesses through the shared pointer end first.
    internal::barrier(&file.comm)?;
    let make = || {
        let is_current = displacement == DISPLACEMENT_CURRENT && file.mode & MODE_SEQUENTIAL != 0;
        let displacement = if is_current {
            file.view().byte_offset(file.shared_position()?)?
        } else {
            displacement
        };
        let view = View::new(displacement, etype, filetype, Representation::named(&name)?)?;
        view.check_order(file.mode & MODE_RDONLY != 0).map(|()| view)
    };
    file.view.replace(Rc::new(internal::all_succeed(&file.comm, make())?));
    file.position.set(0);
    file.on_first_rank(|| file.set_shared_position(0))
}

/// The program must free a derived datatype that it is given.
pub fn get(file: Rc<File>, room: Text) -> Result<(i64, Rc<Datatype>, Rc<Datatype>)> {
    let view = file.view();
    let copy = |datatype: &Rc<Datatype>| {
        if datatype.is_named() { Ok(datatype.clone()) } else { constructors::dup(datatype.clone()) }
    };
    room.write(view.representation.name(), MAX_DATAREP_STRING)?;
    Ok((view.displacement, copy(&view.etype)?, copy(&view.filetype)?))
}

pub fn get_byte_offset(file: Rc<File>, position: i64) -> Result<i64> {
    ensure!(position >= 0, ERR_ARG, "the offset is {position}");
    file.view().byte_offset(position)
}

pub fn get_type_extent(file: Rc<File>, datatype: Rc<Datatype>) -> Result<i64> {
    Ok(file.view().representation.map_of(&datatype)?.extent())
}
