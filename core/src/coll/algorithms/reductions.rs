//! Reductions in which every rank plays the same part.
//!
//! An allreduce gives the same bits everywhere: each element is either combined by one rank alone, or
//! by several with the lower ranks' values on the left.

use super::exchanges;
use crate::{
    buffer::Extent,
    coll::plan::{Blocks, PlanBuilder},
};

/// This rank's part in an exchange among a power of two of ranks.
struct Hypercube {
    /// Its partner in each round.
    partners: Vec<usize>,
    /// Where its values are.
    ours: Extent,
    /// Scratch memory for as many.
    spare: Extent,
}

/// Runs `body` on a power of two of ranks, of which the first few stand for their right neighbours too.
fn on_power_of_two(
    plan: &mut PlanBuilder<'_>,
    input: Extent,
    sum: Extent,
    body: impl FnOnce(&mut PlanBuilder<'_>, Hypercube),
) {
    let me = plan.me;
    let rounds = plan.size.ilog2();
    let pairs = plan.size - (1 << rounds);
    if me < 2 * pairs && me % 2 == 1 {
        plan.send(me - 1, input);
        plan.wait();
        plan.receive(me - 1, sum);
        return plan.wait();
    }
    let mut ours = input;
    let theirs = plan.scratch(sum.len);
    if me < 2 * pairs {
        plan.copy(ours, sum);
        ours = sum;
        plan.receive(me + 1, theirs);
        plan.wait();
        plan.merge(sum, theirs, false);
    }
    let corner = me - (me / 2).min(pairs);
    let rank_at = |corner: usize| corner + corner.min(pairs);
    let partners = (0..rounds).map(|bit| rank_at(corner ^ 1 << bit)).collect();
    body(plan, Hypercube { partners, ours, spare: theirs });
    if me < 2 * pairs {
        plan.send(me + 1, sum);
        plan.wait();
    }
}

pub(super) fn recursive_doubling(plan: &mut PlanBuilder<'_>, input: Extent, sum: Extent) {
    on_power_of_two(plan, input, sum, |plan, Hypercube { partners, mut ours, spare }| {
        for partner in partners {
            plan.send(partner, ours);
            // The left side takes the result, so the source cannot be that.
            if partner > plan.me && ours != spare {
                plan.copy(ours, sum);
                ours = sum;
            }
            let theirs = if ours == sum { spare } else { sum };
            plan.receive(partner, theirs);
            plan.wait();
            let (left, right) = if partner < plan.me { (theirs, ours) } else { (ours, theirs) };
            plan.merge(left, right, false);
            ours = left;
        }
        plan.copy(ours, sum);
    });
}

/// A reduce-scatter by halving the data, and an allgather back along the same pairs.
pub(super) fn halve_and_double(
    plan: &mut PlanBuilder<'_>,
    unit: usize,
    input: Extent,
    sum: Extent,
) {
    on_power_of_two(plan, input, sum, |plan, Hypercube { partners, ours, spare }| {
        // The first round can read a separate source where it is, if the order of the operands is free.
        let mut source =
            Some(ours).filter(|&ours| ours != sum && plan.commutes && !partners.is_empty());
        if source.is_none() {
            plan.copy(ours, sum);
        }
        let mut kept = sum;
        let mut halvings = Vec::new();
        for partner in partners {
            let middle = kept.len / unit / 2 * unit;
            let is_low = plan.me < partner;
            let halves = |whole: Extent| {
                let low = whole.part(0..middle);
                let high = whole.part(middle..whole.len);
                if is_low { (low, high) } else { (high, low) }
            };
            let given;
            (kept, given) = halves(kept);
            if let Some((own, outgoing)) = source.take().map(halves) {
                plan.exchange((partner, outgoing), (partner, kept));
                plan.merge(kept, own, false);
            } else {
                plan.exchange((partner, given), (partner, spare.part(0..kept.len)));
                plan.merge(kept, spare.part(0..kept.len), !is_low && !plan.commutes);
            }
            halvings.push((partner, kept, given));
        }
        for (partner, kept, given) in halvings.into_iter().rev() {
            plan.exchange((partner, kept), (partner, given));
        }
    });
}

pub(super) fn ring(plan: &mut PlanBuilder<'_>, blocks: Blocks<'_>, input: Extent, sum: Extent) {
    let spare = plan.scratch(blocks.one(0).len());
    plan.copy(input, sum);
    for round in 1..plan.size {
        let outgoing = sum.part(blocks.one(plan.before(round)));
        let ours = sum.part(blocks.one(plan.before(round + 1)));
        plan.exchange((plan.after(1), outgoing), (plan.before(1), spare.part(0..ours.len)));
        plan.merge(ours, spare.part(0..ours.len), false);
    }
    exchanges::allgather_by_ring(plan, blocks, sum);
}

/// Each rank sends every other its block, one distance after another.
pub(super) fn reduce_scatter(
    plan: &mut PlanBuilder<'_>,
    blocks: Blocks<'_>,
    input: Extent,
    own: Extent,
) {
    let theirs = plan.scratch(own.len);
    plan.copy(input.part(blocks.one(plan.me)), own);
    for distance in 1..plan.size {
        plan.exchange(
            (plan.after(distance), input.part(blocks.one(plan.after(distance)))),
            (plan.before(distance), theirs),
        );
        plan.merge(own, theirs, false);
    }
}

/// A reduce-scatter in a logarithmic number of steps, which moves as many bytes as `reduce_scatter`. Each rank answers
/// for the blocks from its own on, and hands the far half of them to the rank whose own they start with. Returns where
/// its block of the result is.
pub(super) fn reduce_scatter_by_halving(
    plan: &mut PlanBuilder<'_>,
    blocks: Blocks<'_>,
    input: Extent,
) -> Extent {
    let size = plan.size;
    let own_start = blocks.start(plan.me);
    let me = plan.me;
    // Where the block of the rank at some distance starts, once the blocks have been rotated.
    let start = |distance: usize| match (me + distance).checked_sub(size) {
        None => blocks.start(me + distance) - own_start,
        Some(wrapped) => input.len - own_start + blocks.start(wrapped),
    };
    let sums = plan.scratch(input.len);
    let theirs = plan.scratch(start(size / 2));
    plan.copy(input.part(own_start..input.len), sums.part(0..input.len - own_start));
    plan.copy(input.part(0..own_start), sums.part(input.len - own_start..input.len));
    for distance in plan.doublings().rev() {
        let count = distance.min(size - distance);
        let outgoing = sums.part(start(distance)..start(distance + count));
        let incoming = theirs.part(0..start(count));
        plan.exchange((plan.after(distance), outgoing), (plan.before(distance), incoming));
        plan.merge(sums.part(0..incoming.len), incoming, false);
    }
    sums.part(0..start(1))
}

/// Each rank lays its values out in shared memory, combines its own block straight from the others', and
/// lays the result out in turn. That goes a slice at a time, so that it stays in the caches.
pub(super) fn direct(plan: &mut PlanBuilder<'_>, unit: usize, input: Extent, sum: Extent) {
    const BLOCK: usize = 128 << 10;
    const LEAST_SLICE: usize = 512 << 10;
    let slice = (BLOCK.max(LEAST_SLICE / plan.size) / unit).max(1) * unit * plan.size;
    let size = plan.size;
    let staging = plan.scratch(sum.len.min(slice));
    let spare = plan.scratch(sum.len.min(slice / size));
    plan.share_scratch();
    for start in (0..sum.len.max(1)).step_by(slice) {
        let bytes = start..sum.len.min(start + slice);
        let input = input.part(bytes.clone());
        let sum = sum.part(bytes);
        let of = |all: Extent, rank| {
            all.part(Blocks::Even { len: sum.len, unit, ranks: size }.one(rank))
        };
        for distance in 1..size {
            let rank = plan.after(distance);
            plan.copy(of(input, rank), of(staging, rank));
            plan.send(rank, of(staging, rank));
        }
        let own = of(sum, plan.me);
        let result = of(staging, plan.me);
        plan.copy(of(input, plan.me), own);
        for distance in 1..size {
            plan.absorb(plan.before(distance), spare, own);
        }
        plan.copy(own, result);
        for distance in 1..size {
            plan.send(plan.after(distance), result);
        }
        for distance in 1..size {
            plan.receive(plan.before(distance), of(sum, plan.before(distance)));
        }
        plan.wait();
    }
}

/// Along a chain, or by doubling the distance that each rank's value reaches back.
pub(super) fn scan(plan: &mut PlanBuilder<'_>, is_chain: bool, input: Extent, sum: Extent) {
    let theirs = plan.scratch(sum.len);
    plan.copy(input, sum);
    for distance in plan.doublings().take(if is_chain { 1 } else { usize::MAX }) {
        let higher = plan.me + distance;
        if !is_chain && higher < plan.size {
            plan.send(higher, sum);
        }
        if let Some(lower) = plan.me.checked_sub(distance) {
            plan.receive(lower, theirs);
            plan.wait();
            plan.merge(sum, theirs, !plan.commutes);
        }
        if is_chain && higher < plan.size {
            plan.send(higher, sum);
        }
        plan.wait();
    }
}

/// Each rank hands its inclusive result to the next.
pub(super) fn exclusive_scan(
    plan: &mut PlanBuilder<'_>,
    is_chain: bool,
    input: Extent,
    output: Extent,
) {
    let inclusive = plan.scratch(input.len);
    scan(plan, is_chain, input, inclusive);
    if plan.me + 1 < plan.size {
        plan.send(plan.me + 1, inclusive);
    }
    if plan.me > 0 {
        plan.receive(plan.me - 1, output);
    }
    plan.wait();
}
