//! Graphs of which each rank knows only its own edges.

use std::rc::Rc;

use super::Topology;
use crate::{
    abi::{arguments::Numbers, constants::*},
    collective::internal,
    comm::Comm,
    error::{Result, ensure},
    info::Info,
};

#[derive(Default)]
pub struct Ends {
    pub ranks: Vec<i32>,
    weights: Vec<i32>,
}

#[derive(Default)]
pub struct Edges {
    pub incoming: Ends,
    pub outgoing: Ends,
    is_weighted: bool,
}

impl Ends {
    fn read(comm: &Comm, degree: i64, ranks: Numbers, weights: Numbers) -> Result<Self> {
        ensure!(degree >= 0, ERR_ARG, "a node cannot have {degree} edges");
        let ranks = ranks.read_ints(degree)?;
        let members = comm.members()?;
        members.check_is_intra()?;
        // MPICH takes a null neighbour, as a grid has at its edge.
        ranks
            .iter()
            .filter(|&&rank| rank != PROC_NULL)
            .try_for_each(|&rank| members.peer(rank).map(drop))?;
        let weights = if weights.is_unweighted() {
            vec![1; ranks.len()]
        } else {
            weights.read_ints(degree)?
        };
        ensure!(
            weights.iter().all(|&weight| weight >= 0),
            ERR_ARG,
            "an edge has a negative weight"
        );
        Ok(Self { ranks, weights })
    }
}

fn attach(comm: &Comm, edges: Edges, info: &Info) -> Result<Rc<Comm>> {
    let new = comm.duplicate()?;
    new.topology.replace(Some(Rc::new(Topology::Distributed(edges))));
    new.take_hints(info);
    Ok(new)
}

#[expect(clippy::too_many_arguments, reason = "they are the standard's")]
pub fn create_adjacent(
    comm: Rc<Comm>,
    in_degree: i32,
    sources: Numbers,
    source_weights: Numbers,
    out_degree: i32,
    destinations: Numbers,
    destination_weights: Numbers,
    info: Info,
    _reorders: bool,
) -> Result<Rc<Comm>> {
    let edges = Edges {
        incoming: Ends::read(&comm, in_degree.into(), sources, source_weights)?,
        outgoing: Ends::read(&comm, out_degree.into(), destinations, destination_weights)?,
        is_weighted: !source_weights.is_unweighted(),
    };
    attach(&comm, edges, &info)
}

#[expect(clippy::too_many_arguments, reason = "they are the standard's")]
pub fn create(
    comm: Rc<Comm>,
    count: i32,
    sources: Numbers,
    degrees: Numbers,
    destinations: Numbers,
    weights: Numbers,
    info: Info,
    _reorders: bool,
) -> Result<Rc<Comm>> {
    // A source's degree is checked as a weight is.
    let sources = Ends::read(&comm, count.into(), sources, degrees)?;
    let destinations = Ends::read(
        &comm,
        sources.weights.iter().map(|&degree| i64::from(degree)).sum(),
        destinations,
        weights,
    )?;
    ensure!(
        !sources.ranks.contains(&PROC_NULL) && !destinations.ranks.contains(&PROC_NULL),
        ERR_RANK,
        "an end of an edge is MPI_PROC_NULL"
    );
    let starts = sources
        .ranks
        .iter()
        .zip(&sources.weights)
        .flat_map(|(&rank, &degree)| std::iter::repeat_n(rank, degree as usize));

    // Each edge goes to both its ends, as whether it leaves there, its other end, and its weight.
    let mut lists = vec![Vec::new(); comm.members()?.size()];
    for (start, (&end, &weight)) in starts.zip(destinations.ranks.iter().zip(&destinations.weights))
    {
        lists[start as usize].push([1, end, weight]);
        lists[end as usize].push([0, start, weight]);
    }
    let mut edges = Edges { is_weighted: !weights.is_unweighted(), ..Edges::default() };
    for [leaves, rank, weight] in internal::deliver(&comm, &lists)? {
        let ends = if leaves == 1 { &mut edges.outgoing } else { &mut edges.incoming };
        ends.ranks.push(rank);
        ends.weights.push(weight);
    }
    attach(&comm, edges, &info)
}

fn with_edges<T>(comm: &Comm, work: impl FnOnce(&Edges) -> Result<T>) -> Result<T> {
    let Topology::Distributed(edges) = &*super::of(comm)? else {
        return Err(super::wrong_kind("a distributed graph"));
    };
    work(edges)
}

pub fn neighbors_count(comm: Rc<Comm>) -> Result<(i32, i32, bool)> {
    with_edges(&comm, |edges| {
        Ok((
            edges.incoming.ranks.len() as i32,
            edges.outgoing.ranks.len() as i32,
            edges.is_weighted,
        ))
    })
}

pub fn neighbors(
    comm: Rc<Comm>,
    most_sources: i32,
    sources: Numbers,
    source_weights: Numbers,
    most_destinations: i32,
    destinations: Numbers,
    destination_weights: Numbers,
) -> Result<()> {
    with_edges(&comm, |edges| {
        let write = |ends: &Ends, room, ranks: Numbers, weights: Numbers| {
            ranks.write_up_to(room, &ends.ranks)?;
            if edges.is_weighted && !weights.is_unweighted() {
                weights.write_up_to(room, &ends.weights)
            } else {
                Ok(())
            }
        };
        write(&edges.incoming, most_sources, sources, source_weights)?;
        write(&edges.outgoing, most_destinations, destinations, destination_weights)
    })
}
