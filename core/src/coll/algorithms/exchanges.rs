//! Collectives in which every rank plays the same part, and nothing is combined.

use crate::{
    buffer::{Area, Extent},
    coll::plan::{Blocks, PlanBuilder},
};

pub(super) fn disseminate(plan: &mut PlanBuilder<'_>) {
    for distance in plan.doublings() {
        plan.exchange(
            (plan.after(distance), Extent::EMPTY),
            (plan.before(distance), Extent::EMPTY),
        );
    }
}

/// Each allgather starts with this rank's block in its place.
pub(super) fn allgather_by_ring(plan: &mut PlanBuilder<'_>, blocks: Blocks<'_>, all: Extent) {
    for round in 0..plan.size - 1 {
        let outgoing = all.part(blocks.one(plan.before(round)));
        let incoming = all.part(blocks.one(plan.before(round + 1)));
        plan.exchange((plan.after(1), outgoing), (plan.before(1), incoming));
    }
}

pub(super) fn allgather_at_once(plan: &mut PlanBuilder<'_>, blocks: Blocks<'_>, all: Extent) {
    for distance in 1..plan.size {
        plan.send(plan.after(distance), all.part(blocks.one(plan.me)));
    }
    for distance in 1..plan.size {
        plan.receive(plan.before(distance), all.part(blocks.one(plan.before(distance))));
    }
    plan.wait();
}

/// Bruck's: each rank has the blocks from its own on, and doubles them. A range that wraps is two messages.
pub(super) fn allgather_by_doubling(plan: &mut PlanBuilder<'_>, blocks: Blocks<'_>, all: Extent) {
    let size = plan.size;
    for distance in plan.doublings() {
        let extents = |first: usize| {
            let end = first + distance.min(size - distance);
            [first..end.min(size), 0..end.saturating_sub(size)]
                .into_iter()
                .filter(|ranks| !ranks.is_empty())
                .map(|ranks| all.part(blocks.of(ranks)))
        };
        for extent in extents(plan.me) {
            plan.send(plan.before(distance), extent);
        }
        for extent in extents(plan.after(distance)) {
            plan.receive(plan.after(distance), extent);
        }
        plan.wait();
    }
}

/// Exchanges with `width` ranks at a time, each at the next distance.
pub(super) fn alltoall(
    plan: &mut PlanBuilder<'_>,
    width: usize,
    (sent, mut input): (Blocks<'_>, Extent),
    (received, output): (Blocks<'_>, Extent),
) {
    plan.copy(input.part(sent.one(plan.me)), output.part(received.one(plan.me)));
    if input.area == Area::Sink && plan.size > 1 {
        let copy = plan.scratch(input.len);
        plan.copy(input, copy);
        input = copy;
    }
    for first in (1..plan.size).step_by(width) {
        let distances = first..plan.size.min(first + width);
        for distance in distances.clone() {
            plan.receive(plan.before(distance), output.part(received.one(plan.before(distance))));
        }
        for distance in distances {
            plan.send(plan.after(distance), input.part(sent.one(plan.after(distance))));
        }
        plan.wait();
    }
}

/// The least radix with which distances have as few digits as they have in base 64. A rank has a partner on each side
/// for every value of every digit, and a block is sent once for each digit.
pub(super) fn radix_for(ranks: usize) -> usize {
    const LARGEST: usize = 64;
    let digits = (ranks.max(2) - 1).ilog(LARGEST).max(1) + 1;
    (2..LARGEST).find(|radix| radix.pow(digits) >= ranks).unwrap_or(LARGEST)
}

/// Bruck's: a block that has a distance to go travels by each of that distance's digits in turn.
pub(super) fn alltoall_by_digits(
    plan: &mut PlanBuilder<'_>,
    radix: usize,
    input: Extent,
    output: Extent,
) {
    let size = plan.size;
    let block = output.len / size;
    let of =
        |all: Extent, first: usize, count: usize| all.part(first * block..(first + count) * block);
    let by_distance = plan.scratch(output.len);
    // The most distances that have a digit other than 0 in one place.
    let travelling = if radix == 2 { size / 2 } else { size - 1 };
    let outgoing = plan.scratch(travelling * block);
    let incoming = plan.scratch(travelling * block);
    plan.copy(of(input, plan.me, size - plan.me), of(by_distance, 0, size - plan.me));
    plan.copy(of(input, 0, plan.me), of(by_distance, size - plan.me, plan.me));
    for unit in
        std::iter::successors(Some(1), |unit| Some(unit * radix)).take_while(|&unit| unit < size)
    {
        // The distances that have one value of this digit come in ranges, which travel packed together.
        let steps = (unit..size.min(radix * unit)).step_by(unit);
        let ranges = |step: usize| {
            (step..size).step_by(radix * unit).map(move |first| first..size.min(first + unit))
        };
        let mut packed = 0;
        for step in steps.clone() {
            let first = packed;
            for range in ranges(step) {
                plan.copy(
                    of(by_distance, range.start, range.len()),
                    of(outgoing, packed, range.len()),
                );
                packed += range.len();
            }
            plan.send(plan.after(step), of(outgoing, first, packed - first));
            plan.receive(plan.before(step), of(incoming, first, packed - first));
        }
        plan.wait();
        let mut unpacked = 0;
        for range in steps.flat_map(ranges) {
            plan.copy(
                of(incoming, unpacked, range.len()),
                of(by_distance, range.start, range.len()),
            );
            unpacked += range.len();
        }
    }
    for distance in 0..size {
        plan.copy(of(by_distance, distance, 1), of(output, plan.before(distance), 1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_job_has_two_or_three_digits_and_the_least_radix_for_those() {
        assert_eq!([300, 4096, 4097, 12_800, 128_000].map(radix_for), [18, 64, 17, 24, 51]);
    }
}
