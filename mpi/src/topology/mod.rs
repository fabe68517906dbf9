//! Process topologies. Ranks are never reordered.

pub mod cartesian;
pub mod distributed;
pub mod graph;

use std::rc::Rc;

use crate::{
    abi::constants::*,
    comm::Comm,
    error::{Error, Result, ensure},
};

pub enum Topology {
    Cartesian(cartesian::Grid),
    Graph(graph::Graph),
    Distributed(distributed::Edges),
}

/// A neighbour's rank, and a number that tells apart several edges between the same two ranks.
#[derive(Clone, Copy)]
pub struct Link {
    pub rank: i32,
    pub label: i32,
}

pub struct Neighbours {
    pub sources: Vec<Link>,
    pub destinations: Vec<Link>,
}

fn of(comm: &Comm) -> Result<Rc<Topology>> {
    comm.topology
        .borrow()
        .clone()
        .ok_or_else(|| Error::new(ERR_TOPOLOGY, "the communicator has no topology"))
}

fn wrong_kind(wanted: &str) -> Error {
    Error::new(ERR_TOPOLOGY, format_args!("the communicator's topology is not {wanted}"))
}

/// This rank's number in a topology of `size`, if it is in it.
fn place_in(comm: &Comm, size: usize) -> Result<Option<usize>> {
    let members = comm.members()?;
    members.check_is_intra()?;
    ensure!(
        size <= members.size(),
        ERR_ARG,
        "the topology has {size} processes, and the communicator {}",
        members.size()
    );
    Ok(Some(members.rank).filter(|&rank| rank < size))
}

/// Makes a communicator of each colour, with a topology.
fn attach(comm: &Comm, colour: Option<u64>, topology: Topology) -> Result<Option<Rc<Comm>>> {
    let new = comm.split(colour, 0)?;
    if let Some(new) = &new {
        new.topology.replace(Some(Rc::new(topology)));
    }
    Ok(new)
}

pub fn neighbours(comm: &Comm) -> Result<Neighbours> {
    let rank = comm.members()?.rank;
    // Messages between two ranks are matched in order, which is the standard's rule for the edges of a graph.
    let links = |ranks: &[i32]| ranks.iter().map(|&rank| Link { rank, label: 0 }).collect();
    Ok(match &*of(comm)? {
        Topology::Cartesian(grid) => grid.neighbours(rank),
        Topology::Graph(graph) => Neighbours {
            sources: links(graph.edges_of(rank)),
            destinations: links(graph.edges_of(rank)),
        },
        Topology::Distributed(edges) => Neighbours {
            sources: links(&edges.incoming.ranks),
            destinations: links(&edges.outgoing.ranks),
        },
    })
}

pub fn topo_test(comm: Rc<Comm>) -> Result<i32> {
    Ok(match comm.topology.borrow().as_deref() {
        Some(Topology::Cartesian(_)) => CART,
        Some(Topology::Graph(_)) => GRAPH,
        Some(Topology::Distributed(_)) => DIST_GRAPH,
        None => UNDEFINED,
    })
}
