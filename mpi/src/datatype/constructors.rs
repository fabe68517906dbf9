//! The constructors of datatypes. Each records its arguments, and the type map is built from that record.

use std::rc::Rc;

use super::{
    Datatype, TypeMap,
    contents::{
        Contents,
        Kind::{Address, Count, Int},
    },
};
use crate::{
    abi::{arguments::Numbers, constants::*},
    attribute,
    error::{Error, Result, ensure},
    handle::{Handle, Object},
};

type Type = Rc<Datatype>;

fn make(contents: Contents) -> Result<Type> {
    let maps = Vec::from_iter(contents.types.iter().map(|datatype| &datatype.map));
    let map = build(&contents, &maps)?;
    Ok(Rc::new(Datatype::new(Handle::new(), map, Some(contents))))
}

pub fn dup(old: Type) -> Result<Type> {
    let new = make(Contents::new(COMBINER_DUP, false, &[], vec![old.clone()]))?;
    new.is_committed.set(old.is_committed());
    attribute::copy_all(&*old, &new).map(|()| new)
}

pub fn contiguous(is_large: bool, count: i64, old: Type) -> Result<Type> {
    make(Contents::new(COMBINER_CONTIGUOUS, is_large, &[(Count, &[count])], vec![old]))
}

pub fn vector(
    combiner: i32,
    is_large: bool,
    count: i64,
    block: i64,
    stride: i64,
    old: Type,
) -> Result<Type> {
    let unit = if combiner == COMBINER_VECTOR { Count } else { Address };
    make(Contents::new(
        combiner,
        is_large,
        &[(Count, &[count, block]), (unit, &[stride])],
        vec![old],
    ))
}

pub fn indexed(
    combiner: i32,
    is_large: bool,
    count: i64,
    blocks: Numbers,
    starts: Numbers,
    old: Type,
) -> Result<Type> {
    let unit = if combiner == COMBINER_INDEXED { Count } else { Address };
    make(Contents::new(
        combiner,
        is_large,
        &[(Count, &[count]), (Count, &blocks.read(count)?), (unit, &starts.read(count)?)],
        vec![old],
    ))
}

pub fn indexed_block(
    combiner: i32,
    is_large: bool,
    count: i64,
    block: i64,
    starts: Numbers,
    old: Type,
) -> Result<Type> {
    let unit = if combiner == COMBINER_INDEXED_BLOCK { Count } else { Address };
    make(Contents::new(
        combiner,
        is_large,
        &[(Count, &[count, block]), (unit, &starts.read(count)?)],
        vec![old],
    ))
}

pub fn structure(
    is_large: bool,
    count: i64,
    blocks: Numbers,
    starts: Numbers,
    types: Numbers,
) -> Result<Type> {
    let types = types
        .places(count)?
        .map(|place| Datatype::from_handle(place.handle()))
        .collect::<Result<_>>()?;
    make(Contents::new(
        COMBINER_STRUCT,
        is_large,
        &[(Count, &[count]), (Count, &blocks.read(count)?), (Address, &starts.read(count)?)],
        types,
    ))
}

pub fn subarray(
    is_large: bool,
    dimensions: i32,
    sizes: Numbers,
    subsizes: Numbers,
    starts: Numbers,
    order: i32,
    old: Type,
) -> Result<Type> {
    ensure!(dimensions > 0, ERR_DIMS, "an array cannot have {dimensions} dimensions");
    let shape =
        [sizes.read(dimensions)?, subsizes.read(dimensions)?, starts.read(dimensions)?].concat();
    make(Contents::new(
        COMBINER_SUBARRAY,
        is_large,
        &[(Int, &[dimensions.into()]), (Count, &shape), (Int, &[order.into()])],
        vec![old],
    ))
}

#[expect(clippy::too_many_arguments, reason = "they are the standard's")]
pub fn darray(
    is_large: bool,
    ranks: i32,
    rank: i32,
    dimensions: i32,
    sizes: Numbers,
    distributions: Numbers,
    blocks: Numbers,
    grid: Numbers,
    order: i32,
    old: Type,
) -> Result<Type> {
    ensure!(dimensions > 0, ERR_DIMS, "an array cannot have {dimensions} dimensions");
    let rest = [
        distributions.read(dimensions)?,
        blocks.read(dimensions)?,
        grid.read(dimensions)?,
        vec![order.into()],
    ]
    .concat();
    let arguments = [
        (Int, &[ranks, rank, dimensions].map(i64::from)[..]),
        (Count, &sizes.read(dimensions)?),
        (Int, &rest),
    ];
    make(Contents::new(COMBINER_DARRAY, is_large, &arguments, vec![old]))
}

pub fn resized(is_large: bool, old: Type, lb: i64, extent: i64) -> Result<Type> {
    make(Contents::new(COMBINER_RESIZED, is_large, &[(Address, &[lb, extent])], vec![old]))
}

fn checked(count: i64) -> Result<i64> {
    ensure!(count >= 0, ERR_COUNT, "a count or a block's length is {count}");
    Ok(count)
}

fn times(count: i64, unit: i64) -> Result<i64> {
    count
        .checked_mul(unit)
        .ok_or_else(|| Error::new(ERR_COUNT, "the datatype reaches beyond any address"))
}

/// The type map that a constructor makes, if the types that it is given have these `maps`.
pub fn build(contents: &Contents, maps: &[&TypeMap]) -> Result<TypeMap> {
    let values = &contents.values[..];
    let combiner = contents.combiner;
    let unit = || {
        if matches!(combiner, COMBINER_VECTOR | COMBINER_INDEXED | COMBINER_INDEXED_BLOCK) {
            maps[0].extent()
        } else {
            1
        }
    };
    match (combiner, values) {
        (COMBINER_DUP, []) => Ok(maps[0].clone()),
        (COMBINER_CONTIGUOUS, &[count]) => maps[0].contiguous(checked(count)?),
        (COMBINER_VECTOR | COMBINER_HVECTOR, &[count, block, stride]) => {
            maps[0].contiguous(checked(block)?)?.repeat(checked(count)?, times(stride, unit())?)
        }
        (COMBINER_INDEXED | COMBINER_HINDEXED | COMBINER_STRUCT, [count, lists @ ..]) => {
            let (blocks, starts) = lists.split_at(*count as usize);
            let parts = blocks.iter().zip(starts).zip(maps.iter().cycle());
            let parts = parts
                .map(|((&block, &start), &map)| Ok((times(start, unit())?, checked(block)?, map)));
            let joined = TypeMap::join(parts.collect::<Result<Vec<_>>>()?.iter().copied())?;
            if combiner == COMBINER_STRUCT { joined.padded() } else { Ok(joined) }
        }
        (COMBINER_INDEXED_BLOCK | COMBINER_HINDEXED_BLOCK, [_, block, starts @ ..]) => {
            let block = maps[0].contiguous(checked(*block)?)?;
            let starts =
                starts.iter().map(|&start| times(start, unit())).collect::<Result<Vec<_>>>()?;
            TypeMap::join(starts.iter().map(|&start| (start, 1, &block)))
        }
        (COMBINER_RESIZED, &[lb, extent]) => maps[0].resized(lb, extent),
        (COMBINER_SUBARRAY, [dimensions, lists @ .., order]) => {
            let dimensions = *dimensions as usize;
            along_each_axis(maps[0], dimensions, *order, |inner, axis| {
                let [size, len, start] = [0, 1, 2].map(|list| lists[list * dimensions + axis]);
                let is_inside =
                    size > 0 && (0..=size).contains(&len) && (0..=size - len).contains(&start);
                ensure!(
                    is_inside,
                    ERR_ARG,
                    "dimension {axis} has {size} elements, and so not {len} from number {start}"
                );
                TypeMap::join([(times(start, inner.extent())?, len, inner)])?
                    .resized(0, times(size, inner.extent())?)
            })
        }
        (COMBINER_DARRAY, [ranks, rank, dimensions, lists @ .., order]) => {
            let dimensions = *dimensions as usize;
            let grid = &lists[3 * dimensions..];
            let size =
                grid.iter().try_fold(1i64, |size, &len| size.checked_mul(len).filter(|_| len > 0));
            ensure!(
                size == Some(*ranks),
                ERR_ARG,
                "the grid {grid:?} does not have {ranks} processes"
            );
            ensure!((0..*ranks).contains(rank), ERR_RANK, "there is no rank {rank} among {ranks}");
            along_each_axis(maps[0], dimensions, *order, |inner, axis| {
                let [size, distribution, block] =
                    [0, 1, 2].map(|list| lists[list * dimensions + axis]);
                // The grid is in row-major order, whatever the array's.
                let coordinate = rank / grid[axis + 1..].iter().product::<i64>() % grid[axis];
                distribute(
                    inner,
                    size,
                    block_length(size, distribution, block, grid[axis])?,
                    grid[axis],
                    coordinate,
                )
            })
        }
        _ => unreachable!("the contents are a constructor's"),
    }
}

/// Applies `step` for each axis of an array, from the one that varies fastest.
fn along_each_axis(
    element: &TypeMap,
    dimensions: usize,
    order: i64,
    step: impl Fn(&TypeMap, usize) -> Result<TypeMap>,
) -> Result<TypeMap> {
    ensure!(
        order == ORDER_C.into() || order == ORDER_FORTRAN.into(),
        ERR_ARG,
        "{order} is no order of an array"
    );
    let axes = (0..dimensions)
        .map(|axis| if order == ORDER_C.into() { dimensions - 1 - axis } else { axis });
    axes.into_iter().try_fold(element.clone(), |inner, axis| step(&inner, axis))
}

/// Every distribution is a cyclic one, with blocks of this length.
fn block_length(size: i64, distribution: i64, given: i64, ranks: i64) -> Result<i64> {
    ensure!(size >= 0, ERR_ARG, "a dimension cannot have {size} elements");
    let given = Some(given).filter(|&given| given != DISTRIBUTE_DFLT_DARG.into());
    let least = (size as u64).div_ceil(ranks as u64).max(1) as i64;
    let block = match distribution as i32 {
        DISTRIBUTE_NONE => Some(size.max(1)).filter(|_| ranks == 1),
        DISTRIBUTE_BLOCK => Some(given.unwrap_or(least)).filter(|&block| block >= least),
        DISTRIBUTE_CYCLIC => Some(given.unwrap_or(1)).filter(|&block| block > 0),
        _ => None,
    };
    block.ok_or_else(|| Error::new(ERR_ARG, format_args!("the distribution {distribution} cannot share {size} elements among {ranks} processes in that way")))
}

/// The elements of one axis that the process at `coordinate` gets, when blocks are dealt in turn.
fn distribute(
    inner: &TypeMap,
    size: i64,
    block: i64,
    ranks: i64,
    coordinate: i64,
) -> Result<TypeMap> {
    let extent = inner.extent();
    let first = times(coordinate, block)?.min(size);
    let period = times(ranks, block)?;
    let rounds = (size - first + period - block) / period;
    let whole = inner.contiguous(block.min(size))?.repeat(rounds, times(period, extent)?)?;
    let last = (first + rounds * period).min(size);
    TypeMap::join([
        (times(first, extent)?, rounds.min(1), &whole),
        (times(last, extent)?, size - last, inner),
    ])?
    .resized(0, times(size, extent)?)
}
