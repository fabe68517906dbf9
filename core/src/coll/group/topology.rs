//! Which of a group's ranks share a node.

use hashbrown::HashMap;

#[derive(Clone, Default)]
pub(crate) struct Topology {
    /// The node of each rank, numbered in the order of their first ranks. Empty if there is only one.
    nodes: Vec<u32>,
    /// The first rank on each node.
    leaders: Vec<u32>,
    /// The ranks on this one's node. Empty if there is only one node.
    neighbours: Vec<u32>,
    /// Whether each node has a range of adjacent ranks.
    is_blocked: bool,
    /// Whether every rank has the shm provider, with which those of a node can map each other's memory.
    has_shm: bool,
}

impl Topology {
    /// From a name for the node of each rank.
    pub(crate) fn new(names: impl Iterator<Item = u64>, rank: usize, has_shm: bool) -> Self {
        let mut numbers = HashMap::new();
        let mut leaders = Vec::new();
        let number = |(rank, name)| {
            *numbers.entry(name).or_insert_with(|| {
                leaders.push(rank);
                leaders.len() as u32 - 1
            })
        };
        let nodes: Vec<u32> = (0..).zip(names).map(number).collect();
        if leaders.len() == 1 {
            return Self { leaders, is_blocked: true, has_shm, ..Self::default() };
        }
        let neighbours = (0..)
            .zip(&nodes)
            .filter(|(_, node)| **node == nodes[rank])
            .map(|(rank, _)| rank)
            .collect();
        Self { is_blocked: nodes.is_sorted(), nodes, leaders, neighbours, has_shm }
    }

    /// The topology of a group of some of the ranks, in which this endpoint is number `rank`.
    pub(crate) fn of_some(&self, ranks: &[usize], rank: usize) -> Self {
        Self::new(ranks.iter().map(|&other| self.node_of(other) as u64), rank, self.has_shm)
    }

    pub(crate) fn leaders(&self) -> &[u32] {
        &self.leaders
    }

    pub(crate) fn neighbours(&self) -> &[u32] {
        &self.neighbours
    }

    pub(crate) fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    pub(crate) fn has_shm(&self) -> bool {
        self.has_shm
    }

    pub(crate) fn node_of(&self, rank: usize) -> usize {
        self.nodes.get(rank).map_or(0, |&node| node as usize)
    }

    pub(crate) fn leads(&self, rank: usize) -> bool {
        self.leaders[self.node_of(rank)] as usize == rank
    }
}
