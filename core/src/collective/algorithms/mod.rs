//! Writes one rank's plan for a built-in collective. Each algorithm ends with a wait for all its messages.

mod exchanges;
mod reductions;
mod trees;

use trees::Tree;

use super::{
    call::{Call, Geometry},
    choice::{Algorithm, Kind},
    plan::{Area, Blocks, Draft, Plan, Stretch},
};
use crate::group::{Members, Shape};

/// Pools `len` bytes over a tree, which takes the fewest connections.
pub(super) fn parley(plan: &mut Plan, members: &Members, kind: Kind, len: usize) {
    let (d, words) =
        (&mut Draft::new(plan, members.rank, members.size, true), Stretch::whole(Area::Sink, len));
    let (tree, blocks) = (Tree::binomial(d, 0), Blocks::Even { len, unit: 8, ranks: d.size });
    match kind {
        Kind::Allgather => tree.gather(d, blocks, words.part(blocks.one(d.me)), words),
        _ => tree.reduce(d, words, Some(words)),
    }
    tree.broadcast(d, words);
}

pub(super) fn write(
    plan: &mut Plan,
    call: &Call,
    &Geometry { total, input, output, .. }: &Geometry,
    (members, shape): (&Members, &Shape),
    kind: Kind,
    algorithm: Algorithm,
) {
    use Algorithm::*;
    let d = &mut Draft::new(plan, members.rank, members.size, call.combiner.commutes());
    let (root, unit, blocks) = (call.root, call.unit, call.blocks(total, d.size, false));
    let tree = if matches!(algorithm, Flat | Direct) {
        Tree::flat(d, root)
    } else {
        Tree::binomial(d, root)
    };
    if kind == Kind::Broadcast && d.me == root {
        d.copy(input, output);
    }
    match (kind, algorithm) {
        (Kind::Barrier, Dissemination) => exchanges::disseminate(d),
        (Kind::Broadcast, ScatterAllgather) => {
            tree.scatter(d, blocks, output, output.part(blocks.one(d.me)));
            exchanges::allgather_by_ring(d, blocks, output);
        }
        (Kind::Broadcast, TwoLevel) => broadcast_by_nodes(d, shape, root, output),
        (Kind::Broadcast, Direct) => tree.broadcast_through_scratch(d, output),
        (Kind::Broadcast, _) => tree.broadcast(d, output),
        (Kind::Reduce, Pairwise) => {
            let own = blocks.one(d.me);
            let own = if d.me == root { output.part(own) } else { d.scratch(own.len()) };
            reductions::reduce_scatter(d, blocks, input, own);
            Tree::flat(d, root).gather(d, blocks, own, output);
        }
        (Kind::Reduce, _) => tree.reduce(d, input, (d.me == root).then_some(output)),
        (Kind::Barrier | Kind::Allreduce, TwoLevel) => {
            allreduce_by_nodes(d, shape, unit, input, output)
        }
        (Kind::Allreduce, RecursiveDoubling) => reductions::recursive_doubling(d, input, output),
        (Kind::Allreduce, ReduceScatterAllgather) => {
            reductions::halve_and_double(d, unit, input, output)
        }
        (Kind::Allreduce, Ring) => reductions::ring(d, blocks, input, output),
        (Kind::Allreduce, Direct) => reductions::direct(d, unit, input, output),
        (Kind::Barrier | Kind::Allreduce, _) => {
            tree.reduce(d, input, Some(output));
            tree.broadcast(d, output);
        }
        (Kind::ReduceScatter, Pairwise) => reductions::reduce_scatter(d, blocks, input, output),
        (Kind::ReduceScatter, _) => {
            let sum = (d.me == root).then(|| d.scratch(total));
            tree.reduce(d, input, sum);
            tree.scatter(d, blocks, sum.unwrap_or(Stretch::EMPTY), output);
        }
        (Kind::Scan, _) => reductions::scan(d, algorithm == Chain, input, output),
        (Kind::Gather, _) => tree.gather(d, blocks, input, output),
        (Kind::Scatter, _) => tree.scatter(d, blocks, input, output),
        (Kind::Allgather, _) => {
            d.copy(input, output.part(blocks.one(d.me)));
            match algorithm {
                Ring => exchanges::allgather_by_ring(d, blocks, output),
                Flat => exchanges::allgather_at_once(d, blocks, output),
                _ => exchanges::allgather_by_doubling(d, blocks, output),
            }
        }
        (Kind::Alltoall, Bruck) => exchanges::alltoall_by_doubling(d, input, output),
        (Kind::Alltoall, _) => {
            let (sent, window) =
                (call.blocks(total, d.size, true), if algorithm == Flat { d.size } else { 8 });
            exchanges::alltoall(d, window, (sent, input), (blocks, output));
        }
    }
}

fn broadcast_by_nodes(d: &mut Draft<'_>, shape: &Shape, root: usize, values: Stretch) {
    let (home, mut leaders) = (shape.node_of(root), shape.leaders.clone());
    // The root stands for its own node.
    leaders[home] = root as u32;
    let head = leaders[shape.node_of(d.me)];
    leaders.sort_unstable();
    for (team, root) in [(&leaders, root as u32), (&shape.neighbours, head)] {
        if let (Some(d), Ok(root)) = (&mut d.among(team), team.binary_search(&root)) {
            Tree::binomial(d, root).broadcast(d, values);
        }
    }
}

fn allreduce_by_nodes(
    d: &mut Draft<'_>,
    shape: &Shape,
    unit: usize,
    input: Stretch,
    output: Stretch,
) {
    if let Some(d) = &mut d.among(&shape.neighbours) {
        Tree::binomial(d, 0).reduce(d, input, Some(output));
    }
    match &mut d.among(&shape.leaders) {
        Some(d) if output.len <= 16 << 10 => reductions::recursive_doubling(d, output, output),
        Some(d) => reductions::halve_and_double(d, unit, output, output),
        None => {}
    }
    if let Some(d) = &mut d.among(&shape.neighbours) {
        Tree::binomial(d, 0).broadcast(d, output);
    }
}
