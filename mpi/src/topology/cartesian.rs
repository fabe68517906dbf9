//! Grids, whose ranks are in row-major order.

use std::rc::Rc;

use super::{Link, Neighbours, Topology};
use crate::{
    abi::{arguments::Numbers, constants::*},
    comm::Comm,
    error::{Error, Result, ensure},
};

#[derive(Clone, Copy)]
struct Axis {
    len: i32,
    is_periodic: bool,
}

pub struct Grid(Vec<Axis>);

impl Axis {
    /// The coordinate that a position stands for, unless it is off the edge.
    fn wrap(self, position: i64) -> Option<i32> {
        let wrapped = position.rem_euclid(self.len.into());
        (self.is_periodic || wrapped == position).then_some(wrapped as i32)
    }
}

impl Grid {
    fn read(dimensions: i32, lengths: Numbers, periods: Numbers) -> Result<Self> {
        ensure!(dimensions >= 0, ERR_DIMS, "a grid cannot have {dimensions} dimensions");
        let lengths = lengths.read_ints(dimensions)?;
        ensure!(
            lengths.iter().all(|&len| len > 0),
            ERR_DIMS,
            "a grid cannot have the dimensions {lengths:?}"
        );
        Ok(Self(
            lengths
                .into_iter()
                .zip(periods.read(dimensions)?)
                .map(|(len, period)| Axis { len, is_periodic: period != 0 })
                .collect(),
        ))
    }

    fn size(&self) -> usize {
        self.0.iter().fold(1, |size, axis| size.saturating_mul(axis.len as usize))
    }

    /// The distance in ranks between neighbours along an axis.
    fn stride(&self, axis: usize) -> i32 {
        self.0[axis + 1..].iter().map(|axis| axis.len).product()
    }

    fn coordinates(&self, rank: usize) -> Vec<i32> {
        (0..self.0.len()).map(|axis| rank as i32 / self.stride(axis) % self.0[axis].len).collect()
    }

    fn shifted(&self, rank: usize, axis: usize, distance: i64) -> i32 {
        let own = self.coordinates(rank)[axis];
        self.0[axis]
            .wrap(i64::from(own) + distance)
            .map_or(PROC_NULL, |other| rank as i32 + (other - own) * self.stride(axis))
    }

    /// What is sent downwards along an axis arrives from above.
    pub(super) fn neighbours(&self, rank: usize) -> Neighbours {
        let links = |flip: usize| {
            let link = |edge: usize| Link {
                rank: self.shifted(rank, edge / 2, [-1, 1][edge % 2]),
                label: (edge ^ flip) as i32,
            };
            (0..2 * self.0.len()).map(link).collect()
        };
        Neighbours { sources: links(1), destinations: links(0) }
    }
}

fn with_grid<T>(comm: &Comm, work: impl FnOnce(&Grid, usize) -> Result<T>) -> Result<T> {
    let Topology::Cartesian(grid) = &*super::of(comm)? else {
        return Err(super::wrong_kind("a grid"));
    };
    work(grid, comm.members()?.rank)
}

/// The search for the factors of a number that are closest to each other.
struct Factoring {
    divisors: Vec<i32>,
    /// From the largest.
    chosen: Vec<i32>,
    best: Option<Vec<i32>>,
}

fn spread(factors: &[i32]) -> i32 {
    factors.first().zip(factors.last()).map_or(0, |(largest, smallest)| largest - smallest)
}

impl Factoring {
    fn best(product: i32, count: usize) -> Option<Vec<i32>> {
        let small = (1..=product.isqrt()).filter(|divisor| product % divisor == 0);
        let mut divisors = Vec::from_iter(small.flat_map(|divisor| [divisor, product / divisor]));
        divisors.sort_unstable();
        divisors.dedup();
        let mut search = Self { divisors, chosen: Vec::new(), best: None };
        search.extend(product, count);
        search.best
    }

    /// Tries each way to go on with `count` more factors of `product`.
    fn extend(&mut self, product: i32, count: usize) {
        if product == 1 {
            let factors = [self.chosen.clone(), vec![1; count]].concat();
            // Of two that are as close, it takes the one whose smaller factors are larger, as MPICH does.
            let rank = |factors: &Vec<i32>| {
                (-spread(factors), Vec::from_iter(factors.iter().rev().copied()))
            };
            self.best = [self.best.take(), Some(factors)].into_iter().flatten().max_by_key(rank);
            return;
        }
        let most = self.chosen.last().copied().unwrap_or(product);
        for index in 0..self.divisors.partition_point(|&factor| factor <= most) {
            let factor = self.divisors[index];
            let is_too_small =
                factor.checked_pow(count as u32).is_some_and(|power| power < product);
            if is_too_small || product % factor != 0 {
                continue;
            }
            // The least of the others is at most their geometric mean, which falls as this one grows.
            let least = if count > 1 {
                f64::from(product / factor).powf(1.0 / (count - 1) as f64)
            } else {
                factor.into()
            };
            let largest = self.chosen.first().unwrap_or(&factor);
            if self
                .best
                .as_ref()
                .is_some_and(|best| f64::from(largest - spread(best)) > least + 0.5)
            {
                break;
            }
            self.chosen.push(factor);
            self.extend(product / factor, count - 1);
            self.chosen.pop();
        }
    }
}

pub fn dims_create(processes: i32, dimensions: i32, lengths: Numbers) -> Result<()> {
    ensure!(
        processes > 0 && dimensions >= 0,
        ERR_DIMS,
        "no grid has {processes} processes in {dimensions} dimensions"
    );
    let mut given = lengths.read_ints(dimensions)?;
    let mut fixed = given.iter().filter(|&&len| len != 0);
    let left =
        fixed.try_fold(processes, |left, &len| (len > 0 && left % len == 0).then(|| left / len));
    let factors =
        left.and_then(|left| Factoring::best(left, given.iter().filter(|&&len| len == 0).count()));
    let factors = factors.ok_or_else(|| {
        Error::new(
            ERR_DIMS,
            format_args!("no grid of {processes} processes has the dimensions {given:?}"),
        )
    })?;
    given.iter_mut().filter(|len| **len == 0).zip(factors).for_each(|(len, factor)| *len = factor);
    lengths.write(&given)
}

pub fn create(
    comm: Rc<Comm>,
    dimensions: i32,
    lengths: Numbers,
    periods: Numbers,
    _reorders: bool,
) -> Result<Option<Rc<Comm>>> {
    let grid = Grid::read(dimensions, lengths, periods)?;
    super::attach(&comm, super::place_in(&comm, grid.size())?.map(|_| 0), Topology::Cartesian(grid))
}

pub fn map(comm: Rc<Comm>, dimensions: i32, lengths: Numbers, periods: Numbers) -> Result<i32> {
    Ok(super::place_in(&comm, Grid::read(dimensions, lengths, periods)?.size())?
        .map_or(UNDEFINED, |rank| rank as i32))
}

pub fn cartdim_get(comm: Rc<Comm>) -> Result<i32> {
    with_grid(&comm, |grid, _| Ok(grid.0.len() as i32))
}

pub fn get(
    comm: Rc<Comm>,
    room: i32,
    lengths: Numbers,
    periods: Numbers,
    coordinates: Numbers,
) -> Result<()> {
    with_grid(&comm, |grid, rank| {
        lengths.write_up_to(room, &Vec::from_iter(grid.0.iter().map(|axis| axis.len)))?;
        periods.write_up_to(
            room,
            &Vec::from_iter(grid.0.iter().map(|axis| axis.is_periodic.into())),
        )?;
        coordinates.write_up_to(room, &grid.coordinates(rank))
    })
}

pub fn rank(comm: Rc<Comm>, coordinates: Numbers) -> Result<i32> {
    with_grid(&comm, |grid, _| {
        let coordinates = coordinates.read(grid.0.len() as i64)?;
        let rank =
            grid.0.iter().zip(&coordinates).try_fold(0, |rank, (axis, &position)| {
                Some(rank * axis.len + axis.wrap(position)?)
            });
        rank.ok_or_else(|| Error::new(ERR_ARG, format_args!("{coordinates:?} is outside the grid")))
    })
}

pub fn coords(comm: Rc<Comm>, rank: i32, room: i32, coordinates: Numbers) -> Result<()> {
    comm.members()?.peer(rank)?;
    with_grid(&comm, |grid, _| coordinates.write_up_to(room, &grid.coordinates(rank as usize)))
}

pub fn shift(comm: Rc<Comm>, axis: i32, distance: i32) -> Result<(i32, i32)> {
    with_grid(&comm, |grid, rank| {
        ensure!(
            (axis as usize) < grid.0.len(),
            ERR_DIMS,
            "a grid of {} dimensions has no direction {axis}",
            grid.0.len()
        );
        Ok((
            grid.shifted(rank, axis as usize, -i64::from(distance)),
            grid.shifted(rank, axis as usize, distance.into()),
        ))
    })
}

pub fn sub(comm: Rc<Comm>, remaining: Numbers) -> Result<Option<Rc<Comm>>> {
    with_grid(&comm, |grid, rank| {
        let remaining = remaining.read(grid.0.len() as i64)?;
        let mut kept = Vec::new();
        let mut colour = 0;
        for ((&axis, coordinate), remains) in
            grid.0.iter().zip(grid.coordinates(rank)).zip(remaining)
        {
            if remains == 0 {
                colour = colour * axis.len + coordinate;
            } else {
                kept.push(axis);
            }
        }
        super::attach(&comm, Some(colour as u64), Topology::Cartesian(Grid(kept)))
    })
}
