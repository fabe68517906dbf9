//! Many groups, windows and collectives, in whatever job the benchmark was started in.

use std::time::Duration;

use matchwire::{Endpoint, Group, Op, Reduce, Result, Sharing};

use crate::{Row, builder, shuffled, timed};

type Work = fn(&mut Endpoint, &Group, u64) -> Result<()>;

pub fn rows() -> Vec<Row> {
    let row = |name, size, work: Work| Row::growing(name, size, move |n| in_a_new_world(n, work));
    vec![
        row("groups/made-and-dropped", 300, groups),
        row("groups/windows/freed", 100, |ep, world, n| windows(ep, world, n, true)),
        row("groups/windows/dropped", 100, |ep, world, n| windows(ep, world, n, false)),
        row("groups/collectives/on-one-group", 10_000, collectives_on_one_group),
        row("groups/collectives/on-a-group-each", 300, collectives_on_a_group_each),
    ]
}

fn in_a_new_world(count: u64, work: Work) -> Result<Duration> {
    let (mut ep, world) = builder().init()?;
    ep.barrier(&world)?;
    timed(|| {
        work(&mut ep, &world, count)?;
        ep.barrier(&world)
    })
}

fn duplicates(ep: &mut Endpoint, world: &Group, count: u64) -> Result<Vec<Group>> {
    (0..count).map(|_| ep.duplicate(world)).collect()
}

fn groups(ep: &mut Endpoint, world: &Group, count: u64) -> Result<()> {
    for group in shuffled(duplicates(ep, world, count)?) {
        ep.barrier(&group)?;
    }
    Ok(())
}

fn windows(ep: &mut Endpoint, world: &Group, count: u64, are_freed: bool) -> Result<()> {
    let neighbour = (world.rank() + 1) % world.size();
    for window in shuffled((0..count).map(|_| ep.alloc_window(world, 4096, Sharing::new()))) {
        let window = window?;
        let part = ep.remote(&window, neighbour)?;
        ep.put(part.at(0), &[1u64])?;
        ep.fence(&window)?;
        if are_freed {
            ep.free_window(window)?;
        }
    }
    Ok(())
}

fn sum_on_each<'a>(ep: &mut Endpoint, groups: impl Iterator<Item = &'a Group>) -> Result<()> {
    let mut sums = Vec::new();
    for group in groups {
        sums.push(ep.post(Op::allreduce(group, vec![1u64], Reduce::Sum))?);
    }
    shuffled(sums).into_iter().try_for_each(|sum| ep.wait(sum)?.result().map(drop))
}

fn collectives_on_one_group(ep: &mut Endpoint, world: &Group, count: u64) -> Result<()> {
    sum_on_each(ep, (0..count).map(|_| world))
}

fn collectives_on_a_group_each(ep: &mut Endpoint, world: &Group, count: u64) -> Result<()> {
    let groups = duplicates(ep, world, count)?;
    sum_on_each(ep, groups.iter())
}
