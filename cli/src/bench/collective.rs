//! The tests in which every rank takes part.

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use matchwire::{Endpoint, Group, Op, Reduce};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::{
    Case, Test,
    memory::{self, Memory},
    outcome::Outcome,
    timing::{self, Method, Party, Timing},
};
use crate::payload;

pub(super) struct Team<'a> {
    pub(super) ep: &'a mut Endpoint,
    pub(super) world: &'a Group,
    pub(super) verify: bool,
    pub(super) rewrite: bool,
    pub(super) method: Method,
}

/// A whole number, so that a sum is exact in any order.
fn term(step: u64, rank: usize, index: usize) -> f64 {
    ((step as usize + 7 * rank + index) % 1000 + rank) as f64
}

/// Whether some node has more ranks than they have cores.
pub(super) fn is_oversubscribed(ep: &mut Endpoint, world: &Group) -> Result<bool> {
    let node = ep.node_group(world)?;
    let allowed = sched_getaffinity(None)?;
    let mut cores: Vec<u8> = (0..CpuSet::MAX_CPU).map(|n| allowed.is_set(n).into()).collect();
    ep.allreduce(&node, &mut cores, Reduce::Max)?;
    let mut crowded = [u8::from(cores.iter().filter(|&&core| core == 1).count() < node.size())];
    ep.allreduce(world, &mut crowded, Reduce::Max)?;
    Ok(crowded == [1])
}

impl Party for Team<'_> {
    fn method(&self) -> Method {
        self.method
    }

    fn leads(&self) -> bool {
        self.world.rank() == 0
    }

    fn meet(&mut self) -> Result<()> {
        Ok(self.ep.barrier(self.world)?)
    }

    fn copied(&mut self) -> u64 {
        self.ep.statistics().total().copied()
    }

    fn sum(&mut self, ours: u64) -> Result<u64> {
        let mut sum = [ours];
        self.ep.allreduce(self.world, &mut sum, Reduce::Sum)?;
        Ok(sum[0])
    }

    fn agree(&mut self, ours: f64) -> Result<f64> {
        let mut seconds = [ours];
        self.ep.broadcast(self.world, 0, &mut seconds)?;
        Ok(seconds[0])
    }
}

impl Team<'_> {
    pub(super) fn measure(&mut self, case: Case) -> Result<Outcome> {
        let ranks = self.world.size();
        let is_crowded = is_oversubscribed(self.ep, self.world)?;
        let blocks = if case.test == Test::Alltoall { ranks } else { 1 };
        let mut available = [memory::available()];
        self.ep.allreduce(self.world, &mut available, Reduce::Min)?;
        // Two buffers and as much scratch memory, for ranks that may all be on one node.
        memory::check((3 * ranks * blocks) as u128 * case.arg as u128, available[0])?;
        let len = blocks * case.arg;
        let before = self.ep.statistics();
        let timing = match case.memory {
            Memory::Heap | Memory::Allocator => {
                let mut first = Vec::new();
                let mut second = Vec::new();
                let input = memory::on_heap(case.memory, &mut first, 1, len)?.remove(0);
                self.run(case, input, memory::on_heap(case.memory, &mut second, 1, len)?.remove(0))?
            }
            Memory::Registered => {
                let mut input = memory::registered(self.ep, 1, len)?.remove(0);
                let mut output = memory::registered(self.ep, 1, len)?.remove(0);
                self.run(case, &mut input, &mut output)?
            }
        };
        let peers = Vec::from_iter((0..ranks).map(|rank| self.world.peer(rank)));
        let mut outcome = Outcome::new(case, &timing, (1, 1), &before, self.ep, &peers);
        outcome.is_oversubscribed = is_crowded;
        Ok(outcome)
    }

    fn run(&mut self, case: Case, input: &mut [u8], output: &mut [u8]) -> Result<Timing> {
        let world = self.world;
        let verify = self.verify;
        let me = world.rank();
        let ranks = world.size();
        match case.test {
            Test::Allreduce if verify => self.time(|ep, step| {
                let input = cast_slice_mut::<_, f64>(input);
                let sums = cast_slice_mut(output);
                input.iter_mut().enumerate().for_each(|(at, value)| *value = term(step, me, at));
                ep.run(Op::allreduce(world, &mut *sums, Reduce::Sum).source(input)).0?;
                sums.iter().enumerate().try_for_each(|(at, &found)| {
                    let sum: f64 = (0..ranks).map(|rank| term(step, rank, at)).sum();
                    ensure!(
                        found == sum,
                        "sum {at} of step {step} is {found}, and should be {sum}"
                    );
                    Ok(())
                })
            }),
            Test::Allreduce if self.rewrite => self.time(|ep, step| {
                memory::rewrite(input, step);
                let input = cast_slice::<_, f64>(input);
                let sums = cast_slice_mut(output);
                ep.run(Op::allreduce(world, &mut *sums, Reduce::Sum).source(input)).0?;
                Ok(())
            }),
            Test::Allreduce => {
                let input = cast_slice::<_, f64>(input);
                let sums = cast_slice_mut(output);
                self.time(|ep, _| {
                    ep.run(Op::allreduce(world, &mut *sums, Reduce::Sum).source(input)).0?;
                    Ok(())
                })
            }
            Test::Alltoall if self.rewrite => self.time(|ep, step| {
                memory::rewrite(input, step);
                ep.run(Op::alltoall(world, &mut *output).source(input)).0?;
                Ok(())
            }),
            Test::Alltoall => self.time(|ep, step| {
                let number = |from, to| step + (from * ranks + to) as u64;
                let block = |rank: usize| rank * case.arg..(rank + 1) * case.arg;
                if verify {
                    (0..ranks).for_each(|to| payload::fill(&mut input[block(to)], number(me, to)));
                }
                ep.run(Op::alltoall(world, &mut *output).source(input)).0?;
                let mut sources = (0..ranks).take_while(|_| verify);
                sources.try_for_each(|from| payload::check(&output[block(from)], number(from, me)))
            }),
            _ => self.time(|ep, _| Ok(ep.barrier(world)?)),
        }
    }

    /// `step` is also told how many steps there have been.
    fn time(&mut self, mut step: impl FnMut(&mut Endpoint, u64) -> Result<()>) -> Result<Timing> {
        let mut count = 0;
        timing::measure(self, true, |team| {
            count += 1;
            step(team.ep, count)
        })
    }
}
