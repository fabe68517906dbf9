//! Graphs that every rank knows whole.

use std::rc::Rc;

use super::Topology;
use crate::{
    abi::{arguments::Numbers, constants::*},
    comm::Comm,
    error::{Result, ensure},
};

pub struct Graph {
    /// Where each node's edges end.
    ends: Vec<i32>,
    edges: Vec<i32>,
}

impl Graph {
    fn read(nodes: i32, ends: Numbers, edges: Numbers) -> Result<Self> {
        ensure!(nodes >= 0, ERR_ARG, "a graph cannot have {nodes} nodes");
        let ends = ends.read_ints(nodes)?;
        ensure!(
            [0].iter().chain(&ends).is_sorted(),
            ERR_ARG,
            "the graph's index must not decrease, or be negative"
        );
        let edges = edges.read_ints(ends.last().copied().unwrap_or(0))?;
        ensure!(
            edges.iter().all(|node| (0..nodes).contains(node)),
            ERR_ARG,
            "an edge leads out of the graph's {nodes} nodes"
        );
        Ok(Self { ends, edges })
    }

    pub(super) fn edges_of(&self, node: usize) -> &[i32] {
        &self.edges[node.checked_sub(1).map_or(0, |before| self.ends[before]) as usize
            ..self.ends[node] as usize]
    }
}

fn with_graph<T>(comm: &Comm, work: impl FnOnce(&Graph) -> Result<T>) -> Result<T> {
    let Topology::Graph(graph) = &*super::of(comm)? else {
        return Err(super::wrong_kind("a graph"));
    };
    work(graph)
}

pub fn create(
    comm: Rc<Comm>,
    nodes: i32,
    ends: Numbers,
    edges: Numbers,
    _reorders: bool,
) -> Result<Option<Rc<Comm>>> {
    let graph = Graph::read(nodes, ends, edges)?;
    super::attach(
        &comm,
        super::place_in(&comm, graph.ends.len())?.map(|_| 0),
        Topology::Graph(graph),
    )
}

pub fn map(comm: Rc<Comm>, nodes: i32, ends: Numbers, edges: Numbers) -> Result<i32> {
    Ok(super::place_in(&comm, Graph::read(nodes, ends, edges)?.ends.len())?
        .map_or(UNDEFINED, |rank| rank as i32))
}

pub fn graphdims_get(comm: Rc<Comm>) -> Result<(i32, i32)> {
    with_graph(&comm, |graph| Ok((graph.ends.len() as i32, graph.edges.len() as i32)))
}

pub fn get(
    comm: Rc<Comm>,
    most_ends: i32,
    most_edges: i32,
    ends: Numbers,
    edges: Numbers,
) -> Result<()> {
    with_graph(&comm, |graph| {
        ends.write_up_to(most_ends, &graph.ends).and(edges.write_up_to(most_edges, &graph.edges))
    })
}

pub fn neighbors_count(comm: Rc<Comm>, rank: i32) -> Result<i32> {
    comm.members()?.peer(rank)?;
    with_graph(&comm, |graph| Ok(graph.edges_of(rank as usize).len() as i32))
}

pub fn neighbors(comm: Rc<Comm>, rank: i32, room: i32, neighbours: Numbers) -> Result<()> {
    comm.members()?.peer(rank)?;
    with_graph(&comm, |graph| neighbours.write_up_to(room, graph.edges_of(rank as usize)))
}
