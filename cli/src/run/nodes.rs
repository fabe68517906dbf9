//! The options that spread a job over several nodes, and which ranks each node then has.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use matchwire::internal::{Meeting, Mesh};
use serde::{Deserialize, Serialize};

/// Every launcher is connected to every other.
const MAX_NODES: i64 = 1024;

#[derive(Args, Default)]
#[command(next_help_heading = "Several nodes, with the same MATCHWIRE_SECRET")]
pub struct NodeOptions {
    /// How many nodes the job has
    #[arg(long, value_name = "N", alias = "nnodes", value_parser = value_parser!(u32).range(1..=MAX_NODES))]
    nodes: Option<u32>,
    /// Which of them this is, from 0
    #[arg(long, value_name = "K", requires = "nodes")]
    node_rank: Option<u32>,
    /// Where node 0 listens. The nodes wait for each other for MATCHWIRE_JOIN_TIMEOUT
    #[arg(long, value_name = "HOST:PORT", requires = "nodes")]
    rendezvous: Option<String>,
}

/// What a launcher tells the others before the job starts.
#[derive(Serialize, Deserialize)]
struct Note {
    ranks: u32,
    keep_going: bool,
}

/// Which ranks each node has. They are numbered node by node.
#[derive(Clone)]
pub(super) struct Layout {
    /// The number of this node.
    pub(super) here: usize,
    /// Each node's first rank, and then the size of the job.
    bounds: Vec<usize>,
}

/// A job that is ready to start.
pub(super) struct Gathered {
    pub(super) layout: Layout,
    /// Absent on one node.
    pub(super) mesh: Option<Mesh>,
    /// Whether any node was given `--keep-going`.
    pub(super) keep_going: bool,
}

impl NodeOptions {
    pub(super) fn count(&self) -> u32 {
        self.nodes.unwrap_or(1)
    }

    /// Waits for the other nodes' launchers, if there are any.
    pub(super) fn gather(
        &self,
        options: &super::Options,
        is_cancelled: &mut dyn FnMut() -> bool,
    ) -> Result<Gathered> {
        let nodes = self.count();
        let here = self.node_rank.or((nodes == 1).then_some(0));
        let here = here.context("--nodes needs --node-rank, which says which of them this is")?;
        ensure!(
            here < nodes,
            "--node-rank is {here}, but with --nodes {nodes} it counts from 0 to {}",
            nodes - 1
        );
        let super::Options { ranks, keep_going, .. } = *options;
        if nodes == 1 {
            return Ok(Gathered { layout: Layout::new(0, [ranks]), mesh: None, keep_going });
        }
        let place = self.rendezvous.as_deref();
        let place = place.context("--nodes needs --rendezvous HOST:PORT, where node 0 listens")?;
        let note = postcard::to_allocvec(&Note { ranks, keep_going })?;
        let mesh = Meeting::of_nodes(place, here, nodes, note)?.gather(is_cancelled)?;
        let notes = (0..nodes).map(|node| {
            postcard::from_bytes(mesh.note(node))
                .with_context(|| format!("node {node} runs another release of matchwire"))
        });
        let notes: Vec<Note> = notes.collect::<Result<_>>()?;
        Ok(Gathered {
            layout: Layout::new(here as usize, notes.iter().map(|note| note.ranks)),
            mesh: Some(mesh),
            keep_going: notes.iter().any(|note| note.keep_going),
        })
    }
}

impl Layout {
    pub(super) fn new(here: usize, counts: impl IntoIterator<Item = u32>) -> Self {
        let mut bounds = vec![0];
        for count in counts {
            bounds.push(bounds[bounds.len() - 1] + count as usize);
        }
        Self { here, bounds }
    }

    pub(super) fn nodes(&self) -> usize {
        self.bounds.len() - 1
    }

    pub(super) fn size(&self) -> usize {
        self.bounds[self.nodes()]
    }

    pub(super) fn ranks_of(&self, node: usize) -> Range<usize> {
        self.bounds[node]..self.bounds[node + 1]
    }

    pub(super) fn local_ranks(&self) -> Range<usize> {
        self.ranks_of(self.here)
    }

    pub(super) fn node_of(&self, rank: usize) -> usize {
        self.bounds.partition_point(|&first| first <= rank) - 1
    }

    /// The value of `PMI_process_mapping`.
    pub(super) fn mapping(&self) -> String {
        let nodes = Vec::from_iter(0..self.nodes());
        let count = |node: usize| self.ranks_of(node).len();
        let runs = nodes.chunk_by(|&first, &second| count(first) == count(second));
        let blocks = runs.map(|run| format!("({},{},{})", run[0], run.len(), count(run[0])));
        format!("(vector,{})", Vec::from_iter(blocks).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_numbered_node_by_node() {
        let layout = Layout::new(2, [2, 2, 1, 3]);
        assert_eq!(layout.mapping(), "(vector,(0,2,2),(2,1,1),(3,1,3))");
        assert_eq!(layout.local_ranks(), 4..5);
        assert_eq!(
            Vec::from_iter((0..layout.size()).map(|rank| layout.node_of(rank))),
            [0, 0, 1, 1, 2, 3, 3, 3]
        );
    }
}
