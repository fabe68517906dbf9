//! The record of a constructor's arguments, from which a program can decode a datatype.

use std::rc::Rc;

use super::{Datatype, TypeMap, constructors, predefined::Basic};
use crate::{
    abi::{arguments::Numbers, constants::*},
    error::{Error, Result, ensure},
    handle::Object,
};

/// The type of some arguments. In a large-count constructor, counts and addresses are both large counts.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Int,
    Count,
    Address,
}

pub struct Contents {
    pub combiner: i32,
    is_large: bool,
    /// The numbers, in the order of the call.
    pub values: Vec<i64>,
    /// How many of those in turn are of each kind.
    runs: Vec<(Kind, usize)>,
    pub types: Vec<Rc<Datatype>>,
}

/// A datatype's numbers, as the decoding calls sort them.
#[derive(Default)]
struct Sorted {
    integers: Vec<i64>,
    addresses: Vec<i64>,
    large_counts: Vec<i64>,
}

impl Contents {
    pub fn new(
        combiner: i32,
        is_large: bool,
        numbers: &[(Kind, &[i64])],
        types: Vec<Rc<Datatype>>,
    ) -> Self {
        let values = numbers.iter().flat_map(|(_, values)| *values).copied().collect();
        Self {
            combiner,
            is_large,
            values,
            runs: numbers.iter().map(|(kind, values)| (*kind, values.len())).collect(),
            types,
        }
    }

    fn sorted(&self) -> Sorted {
        let mut sorted = Sorted::default();
        let mut values = self.values.iter();
        for &(kind, len) in &self.runs {
            let list = match kind {
                Kind::Count | Kind::Address if self.is_large => &mut sorted.large_counts,
                Kind::Int | Kind::Count => &mut sorted.integers,
                Kind::Address => &mut sorted.addresses,
            };
            list.extend(values.by_ref().take(len));
        }
        sorted
    }
}

impl Datatype {
    /// The type map that the same constructors would make if each basic type had another size, as it may in a file.
    pub fn map_with_sizes(
        &self,
        size_of: &dyn Fn(&'static Basic) -> Result<i64>,
    ) -> Result<TypeMap> {
        let Some(contents) = self.contents.as_ref().filter(|_| !self.is_named()) else {
            let Some(basic) = self.map.signature.uniform else { return Ok(self.map.clone()) };
            return Self::from_handle(BYTE)?.map.contiguous(size_of(basic)?);
        };
        let maps = contents
            .types
            .iter()
            .map(|inner| inner.map_with_sizes(size_of))
            .collect::<Result<Vec<_>>>()?;
        constructors::build(contents, &Vec::from_iter(&maps))
    }
}

pub fn get_large_envelope(datatype: Rc<Datatype>) -> Result<(i64, i64, i64, i64, i32)> {
    let Some(contents) = &datatype.contents else { return Ok((0, 0, 0, 0, COMBINER_NAMED)) };
    let Sorted { integers, addresses, large_counts } = contents.sorted();
    Ok((
        integers.len() as i64,
        addresses.len() as i64,
        large_counts.len() as i64,
        contents.types.len() as i64,
        contents.combiner,
    ))
}

fn check_is_small(datatype: &Datatype) -> Result<()> {
    let is_large = datatype.contents.as_ref().is_some_and(|contents| contents.is_large);
    ensure!(
        !is_large,
        ERR_TYPE,
        "a large-count constructor made the datatype, so this call's large-count form must decode it"
    );
    Ok(())
}

pub fn get_envelope(datatype: Rc<Datatype>) -> Result<(i64, i64, i64, i32)> {
    check_is_small(&datatype)?;
    let (integers, addresses, _, types, combiner) = get_large_envelope(datatype)?;
    Ok((integers, addresses, types, combiner))
}

#[expect(clippy::too_many_arguments, reason = "they are the standard's")]
pub fn get_large_contents(
    datatype: Rc<Datatype>,
    most_integers: i64,
    most_addresses: i64,
    most_counts: i64,
    most_types: i64,
    integers: Numbers,
    addresses: Numbers,
    counts: Numbers,
    types: Numbers,
) -> Result<()> {
    let contents = datatype
        .contents
        .as_ref()
        .ok_or_else(|| Error::new(ERR_TYPE, "a predefined datatype has no contents"))?;
    let sorted = contents.sorted();
    let has_room = |room: i64, len: usize| room >= len as i64;
    let lists = [
        (integers, most_integers, sorted.integers),
        (addresses, most_addresses, sorted.addresses),
        (counts, most_counts, sorted.large_counts),
    ];
    let fits = has_room(most_types, contents.types.len())
        && lists.iter().all(|(_, room, values)| has_room(*room, values.len()));
    ensure!(fits, ERR_ARG, "an array is shorter than MPI_Type_get_envelope says that it must be");
    lists.iter().try_for_each(|(array, _, values)| array.write(values))?;
    types
        .places(contents.types.len() as i64)?
        .zip(&contents.types)
        .for_each(|(place, inner)| place.set(inner.clone().into_handle()));
    Ok(())
}

pub fn get_contents(
    datatype: Rc<Datatype>,
    most_integers: i32,
    most_addresses: i32,
    most_types: i32,
    integers: Numbers,
    addresses: Numbers,
    types: Numbers,
) -> Result<()> {
    check_is_small(&datatype)?;
    // It has no large counts, so any array can stand for theirs.
    get_large_contents(
        datatype,
        most_integers.into(),
        most_addresses.into(),
        0,
        most_types.into(),
        integers,
        addresses,
        addresses,
        types,
    )
}
