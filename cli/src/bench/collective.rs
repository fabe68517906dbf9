//! The tests in which every rank takes part.

use std::time::Instant;

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use matchwire::{Endpoint, Group, Op, Reduce};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::{
    Case, Test,
    memory::{self, Memory},
    timing::{self, Measured, Timing},
    verify,
};

pub(super) struct Team<'a> {
    pub(super) ep: &'a mut Endpoint,
    pub(super) world: &'a Group,
    pub(super) verify: bool,
    pub(super) warm_up: u32,
}

/// A whole number, so that a sum is exact in any order.
fn term(step: u64, rank: usize, index: usize) -> f64 {
    ((step as usize + 7 * rank + index) % 1000 + rank) as f64
}

impl Team<'_> {
    /// Whether some node has more ranks than they have cores.
    pub(super) fn is_oversubscribed(&mut self) -> Result<bool> {
        let (node, allowed) = (self.ep.node_group(self.world)?, sched_getaffinity(None)?);
        let mut cores: Vec<u8> = (0..CpuSet::MAX_CPU).map(|n| allowed.is_set(n).into()).collect();
        self.ep.allreduce(&node, &mut cores, Reduce::Max)?;
        let mut crowded = [u8::from(cores.iter().filter(|&&core| core == 1).count() < node.size())];
        self.ep.allreduce(self.world, &mut crowded, Reduce::Max)?;
        Ok(crowded == [1])
    }

    /// The providers through which this rank has reached others, such as `shm+verbs`.
    pub(super) fn providers(&mut self) -> String {
        let peers = (0..self.world.size()).map(|rank| self.world.peer(rank));
        let mut names: Vec<_> = peers.filter_map(|peer| self.ep.provider(peer)).collect();
        names.sort_unstable();
        names.dedup();
        names.join("+")
    }

    pub(super) fn measure(&mut self, case: Case) -> Result<Measured> {
        let ranks = self.world.size();
        let blocks = if case.test == Test::Alltoall { ranks } else { 1 };
        let mut available = [memory::available()];
        self.ep.allreduce(self.world, &mut available, Reduce::Min)?;
        // Two buffers and as much scratch memory, for ranks that may all be on one node.
        memory::check((3 * ranks * blocks) as u128 * case.arg as u128, available[0])?;
        let (len, before) = (blocks * case.arg, self.ep.statistics());
        let timing = match case.memory {
            Memory::Heap => {
                let (mut first, mut second) = (Vec::new(), Vec::new());
                let input = memory::on_heap(&mut first, 1, len)?.remove(0);
                self.run(case, input, memory::on_heap(&mut second, 1, len)?.remove(0))?
            }
            Memory::Registered => {
                let mut input = memory::registered(self.ep, 1, len)?.remove(0);
                let mut output = memory::registered(self.ep, 1, len)?.remove(0);
                self.run(case, &mut input, &mut output)?
            }
        };
        let value = (timing.seconds_per_step * 1e9, "ns");
        Ok(Measured::new(value, 1, &timing, &before, &self.ep.statistics()))
    }

    fn run(&mut self, case: Case, input: &mut [u8], output: &mut [u8]) -> Result<Timing> {
        let (world, verify) = (self.world, self.verify);
        let (me, ranks) = (world.rank(), world.size());
        match case.test {
            Test::Allreduce if verify => self.time(|ep, step| {
                let (input, sums) = (cast_slice_mut::<_, f64>(input), cast_slice_mut(output));
                input.iter_mut().enumerate().for_each(|(at, value)| *value = term(step, me, at));
                ep.run(Op::allreduce(world, &mut *sums, Reduce::Sum).from(input)).0?;
                sums.iter().enumerate().try_for_each(|(at, &found)| {
                    let sum: f64 = (0..ranks).map(|rank| term(step, rank, at)).sum();
                    ensure!(
                        found == sum,
                        "sum {at} of step {step} is {found}, and should be {sum}"
                    );
                    Ok(())
                })
            }),
            Test::Allreduce => {
                let (input, sums) = (cast_slice::<_, f64>(input), cast_slice_mut(output));
                self.time(|ep, _| {
                    ep.run(Op::allreduce(world, &mut *sums, Reduce::Sum).from(input)).0?;
                    Ok(())
                })
            }
            Test::Alltoall => self.time(|ep, step| {
                let number = |from, to| step + (from * ranks + to) as u64;
                let block = |rank: usize| rank * case.arg..(rank + 1) * case.arg;
                if verify {
                    (0..ranks).for_each(|to| verify::fill(&mut input[block(to)], number(me, to)));
                }
                ep.run(Op::alltoall(world, &mut *output).from(input)).0?;
                let mut sources = (0..ranks).take_while(|_| verify);
                sources.try_for_each(|from| verify::check(&output[block(from)], number(from, me)))
            }),
            _ => self.time(|ep, _| Ok(ep.barrier(world)?)),
        }
    }

    /// `step` is also told how many steps there have been.
    fn time(&mut self, mut step: impl FnMut(&mut Endpoint, u64) -> Result<()>) -> Result<Timing> {
        let mut count = 0;
        timing::measure(self.warm_up, |steps| {
            self.ep.barrier(self.world)?;
            let start = Instant::now();
            for _ in 0..steps {
                count += 1;
                step(self.ep, count)?;
            }
            let mut seconds = [start.elapsed().as_secs_f64()];
            self.ep.broadcast(self.world, 0, &mut seconds)?;
            Ok(seconds[0])
        })
    }
}
