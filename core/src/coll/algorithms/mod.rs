//! Writes one rank's plan for a built-in collective. Each algorithm ends with a wait for all its messages.

mod exchanges;
mod reductions;
mod trees;

use trees::Tree;

use super::{
    call::{Call, Counts, Geometry},
    group::{Pooling, Topology},
    plan::{Blocks, PlanBuilder},
};
use crate::{
    algorithm::{Algorithm, Kind},
    buffer::{Area, Extent},
};

/// Pools `count` words over a tree, which takes the fewest connections.
pub(super) fn pool(plan: &mut PlanBuilder<'_>, pooling: Pooling, count: usize) {
    let unit = size_of::<u64>();
    let words = Extent::whole(Area::Sink, count * unit);
    let tree = Tree::binomial(plan, 0);
    match pooling {
        Pooling::Gather => {
            let blocks = Blocks::Even { len: words.len, unit, ranks: plan.size };
            tree.gather(plan, blocks, words.part(blocks.one(plan.me)), words);
        }
        Pooling::Reduce(_) => tree.reduce(plan, words, Some(words)),
    }
    tree.broadcast(plan, words);
}

/// Writes the steps of a call by an algorithm that applies to it.
pub(super) fn write(
    plan: &mut PlanBuilder<'_>,
    call: &Call,
    &Geometry { total, input, output }: &Geometry,
    topology: &Topology,
    kind: Kind,
    algorithm: Algorithm,
) {
    use Algorithm::*;
    let &Call { root, unit, .. } = call;
    if call.options().has_root_counts && plan.me != root {
        if kind == Kind::Gather {
            plan.send(root, input);
        } else {
            plan.receive(root, output);
        }
        return plan.wait();
    }
    let blocks = call.blocks(total, plan.size, Counts::Buffer);
    let tree = if matches!(algorithm, Flat | Direct) {
        Tree::flat(plan, root)
    } else {
        Tree::binomial(plan, root)
    };
    if kind == Kind::Broadcast && plan.me == root {
        plan.copy(input, output);
    }
    match (kind, algorithm) {
        (Kind::Barrier, Dissemination) => exchanges::disseminate(plan),
        (Kind::Broadcast, ScatterAllgather) => {
            tree.scatter(plan, blocks, output, output.part(blocks.one(plan.me)));
            exchanges::allgather_by_ring(plan, blocks, output);
        }
        (Kind::Broadcast, TwoLevel) => broadcast_by_nodes(plan, topology, root, output),
        (Kind::Broadcast, Direct) => tree.broadcast_through_scratch(plan, output),
        (Kind::Broadcast, _) => tree.broadcast(plan, output),
        (Kind::Reduce, Pairwise) => {
            let own = blocks.one(plan.me);
            let own = if plan.me == root { output.part(own) } else { plan.scratch(own.len()) };
            reductions::reduce_scatter(plan, blocks, input, own);
            Tree::flat(plan, root).gather(plan, blocks, own, output);
        }
        (Kind::Reduce, Halving) => {
            let own = reductions::reduce_scatter_by_halving(plan, blocks, input);
            tree.gather(plan, blocks, own, output);
        }
        (Kind::Reduce, _) => tree.reduce(plan, input, (plan.me == root).then_some(output)),
        (Kind::Barrier | Kind::Allreduce, TwoLevel) => {
            allreduce_by_nodes(plan, topology, unit, input, output)
        }
        (Kind::Allreduce, RecursiveDoubling) => reductions::recursive_doubling(plan, input, output),
        (Kind::Allreduce, ReduceScatterAllgather) => {
            reductions::halve_and_double(plan, unit, input, output)
        }
        (Kind::Allreduce, Ring) => reductions::ring(plan, blocks, input, output),
        (Kind::Allreduce, Direct) => reductions::direct(plan, unit, input, output),
        (Kind::Barrier | Kind::Allreduce, _) => {
            tree.reduce(plan, input, Some(output));
            tree.broadcast(plan, output);
        }
        (Kind::ReduceScatter, Pairwise) => reductions::reduce_scatter(plan, blocks, input, output),
        (Kind::ReduceScatter, Halving) => {
            let own = reductions::reduce_scatter_by_halving(plan, blocks, input);
            plan.copy(own, output);
        }
        (Kind::ReduceScatter, _) => {
            let sum = (plan.me == root).then(|| plan.scratch(total));
            tree.reduce(plan, input, sum);
            tree.scatter(plan, blocks, sum.unwrap_or(Extent::EMPTY), output);
        }
        (Kind::Scan, _) if call.options().is_exclusive => {
            reductions::exclusive_scan(plan, algorithm == Chain, input, output)
        }
        (Kind::Scan, _) => reductions::scan(plan, algorithm == Chain, input, output),
        (Kind::Gather, _) => tree.gather(plan, blocks, input, output),
        (Kind::Scatter, _) => tree.scatter(plan, blocks, input, output),
        (Kind::Allgather, _) => {
            plan.copy(input, output.part(blocks.one(plan.me)));
            match algorithm {
                Ring => exchanges::allgather_by_ring(plan, blocks, output),
                Flat => exchanges::allgather_at_once(plan, blocks, output),
                _ => exchanges::allgather_by_doubling(plan, blocks, output),
            }
        }
        (Kind::Alltoall, Bruck) => exchanges::alltoall_by_digits(plan, 2, input, output),
        (Kind::Alltoall, Radix) => {
            exchanges::alltoall_by_digits(plan, exchanges::radix_for(plan.size), input, output)
        }
        (Kind::Alltoall, _) => {
            let sent = call.blocks(total, plan.size, Counts::Source);
            let width = if algorithm == Flat { plan.size } else { 8 };
            exchanges::alltoall(plan, width, (sent, input), (blocks, output));
        }
    }
}

fn broadcast_by_nodes(
    plan: &mut PlanBuilder<'_>,
    topology: &Topology,
    root: usize,
    values: Extent,
) {
    let mut leaders = topology.leaders().to_vec();
    // The root stands for its own node.
    leaders[topology.node_of(root)] = root as u32;
    let head = leaders[topology.node_of(plan.me)];
    leaders.sort_unstable();
    for (team, root) in [(&leaders[..], root as u32), (topology.neighbours(), head)] {
        if let (Some(plan), Ok(root)) = (&mut plan.among(team), team.binary_search(&root)) {
            Tree::binomial(plan, root).broadcast(plan, values);
        }
    }
}

fn allreduce_by_nodes(
    plan: &mut PlanBuilder<'_>,
    topology: &Topology,
    unit: usize,
    input: Extent,
    output: Extent,
) {
    if let Some(plan) = &mut plan.among(topology.neighbours()) {
        Tree::binomial(plan, 0).reduce(plan, input, Some(output));
    }
    match &mut plan.among(topology.leaders()) {
        Some(plan) if output.len <= 16 << 10 => {
            reductions::recursive_doubling(plan, output, output)
        }
        Some(plan) => reductions::halve_and_double(plan, unit, output, output),
        None => {}
    }
    if let Some(plan) = &mut plan.among(topology.neighbours()) {
        Tree::binomial(plan, 0).broadcast(plan, output);
    }
}
