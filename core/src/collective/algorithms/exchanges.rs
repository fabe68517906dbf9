//! Collectives in which every rank plays the same part, and nothing is combined.

use crate::collective::plan::{Area, Blocks, Draft, Stretch};

pub(super) fn disseminate(d: &mut Draft<'_>) {
    for distance in d.doublings() {
        d.exchange((d.after(distance), Stretch::EMPTY), (d.before(distance), Stretch::EMPTY));
    }
}

/// Each allgather starts with this rank's block in its place.
pub(super) fn allgather_by_ring(d: &mut Draft<'_>, blocks: Blocks<'_>, all: Stretch) {
    for round in 0..d.size - 1 {
        let [outgoing, incoming] =
            [round, round + 1].map(|back| all.part(blocks.one(d.before(back))));
        d.exchange((d.after(1), outgoing), (d.before(1), incoming));
    }
}

pub(super) fn allgather_at_once(d: &mut Draft<'_>, blocks: Blocks<'_>, all: Stretch) {
    (1..d.size).for_each(|distance| d.send(d.after(distance), all.part(blocks.one(d.me))));
    (1..d.size).for_each(|distance| {
        d.receive(d.before(distance), all.part(blocks.one(d.before(distance))))
    });
    d.wait();
}

/// Bruck's: each rank has the blocks from its own on, and doubles them. A run that wraps is two messages.
pub(super) fn allgather_by_doubling(d: &mut Draft<'_>, blocks: Blocks<'_>, all: Stretch) {
    let size = d.size;
    for distance in d.doublings() {
        let runs = |first: usize| {
            let end = first + distance.min(size - distance);
            [first..end.min(size), 0..end.saturating_sub(size)]
                .into_iter()
                .filter(|run| !run.is_empty())
                .map(|run| all.part(blocks.of(run)))
        };
        runs(d.me).for_each(|run| d.send(d.before(distance), run));
        runs(d.after(distance)).for_each(|run| d.receive(d.after(distance), run));
        d.wait();
    }
}

/// Exchanges with `window` ranks at a time, each at the next distance.
pub(super) fn alltoall(
    d: &mut Draft<'_>,
    window: usize,
    (sent, mut input): (Blocks<'_>, Stretch),
    (received, output): (Blocks<'_>, Stretch),
) {
    d.copy(input.part(sent.one(d.me)), output.part(received.one(d.me)));
    if input.area == Area::Sink && d.size > 1 {
        let copy = d.scratch(input.len);
        d.copy(std::mem::replace(&mut input, copy), copy);
    }
    for first in (1..d.size).step_by(window) {
        let distances = first..d.size.min(first + window);
        distances.clone().for_each(|distance| {
            d.receive(d.before(distance), output.part(received.one(d.before(distance))))
        });
        distances.for_each(|distance| {
            d.send(d.after(distance), input.part(sent.one(d.after(distance))))
        });
        d.wait();
    }
}

/// Bruck's: a block that has a distance to go travels by each of that distance's bits in turn.
pub(super) fn alltoall_by_doubling(d: &mut Draft<'_>, input: Stretch, output: Stretch) {
    let (size, block) = (d.size, output.len / d.size);
    let of =
        |all: Stretch, first: usize, count: usize| all.part(first * block..(first + count) * block);
    let (by_distance, [outgoing, incoming]) =
        (d.scratch(output.len), [(); 2].map(|()| d.scratch(size / 2 * block)));
    d.copy(of(input, d.me, size - d.me), of(by_distance, 0, size - d.me));
    d.copy(of(input, 0, d.me), of(by_distance, size - d.me, d.me));
    for bit in d.doublings() {
        let runs = (bit..size)
            .step_by(2 * bit)
            .enumerate()
            .map(|(n, first)| (first, n * bit, bit.min(size - first)));
        let count = runs.clone().map(|run| run.2).sum();
        runs.clone().for_each(|(first, packed, count)| {
            d.copy(of(by_distance, first, count), of(outgoing, packed, count))
        });
        d.exchange((d.after(bit), of(outgoing, 0, count)), (d.before(bit), of(incoming, 0, count)));
        runs.for_each(|(first, packed, count)| {
            d.copy(of(incoming, packed, count), of(by_distance, first, count))
        });
    }
    (0..size).for_each(|distance| {
        d.copy(of(by_distance, distance, 1), of(output, d.before(distance), 1))
    });
}
