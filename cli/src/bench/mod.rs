//! `matchwire bench`: what to measure, and the job that measures it. It uses only the public API.

mod collective;
mod memory;
mod one_sided;
mod pair;
mod report;
mod timing;
mod verify;

use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum, value_parser};
use matchwire::{Builder, Endpoint, Group, Match};

use crate::run;
use collective::Team;
use memory::Memory;
use pair::Pair;
use report::Report;

const FINISHED_TAG: u64 = 9;

#[derive(Args)]
pub struct Options {
    /// What to measure [default: a summary of all of them]
    #[arg(ignore_case = true)]
    test: Option<Test>,
    /// The message size, such as 8 or 64k, or the queue depth [default: a sweep]
    #[arg(value_parser = matchwire::parse_size)]
    arg: Option<usize>,
    /// How many ranks to start; all do the collectives, and the first two the other tests [default: 2]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(2..=run::MAX_RANKS))]
    ranks: Option<u32>,
    /// The only provider to use
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
    /// Where the buffers are
    #[arg(long, ignore_case = true)]
    memory: Option<Memory>,
    /// Change every payload, and check every byte that arrives
    #[arg(long)]
    verify: bool,
    /// How many steps to run before any is timed; 256 let a collective finish tuning itself
    #[arg(long, value_name = "STEPS", default_value_t = 1)]
    warm_up: u32,
    /// Print one line of JSON for each result
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Test {
    /// Half of a round trip
    Latency,
    /// Messages a second, 64 in flight
    Rate,
    /// Bytes a second, 64 messages in flight
    Bandwidth,
    /// Latency behind ARG receives that never match
    Posted,
    /// The same, with receives from any source
    PostedAny,
    /// Latency behind ARG messages that have not been received
    Unexpected,
    /// A put, until it is visible at its target
    Put,
    /// Half of a round trip of puts, with each rank watching its own segment
    PutLatency,
    /// A get
    Get,
    /// A fetch-and-add on a word of 4 or 8 bytes
    FetchAdd,
    /// A sum of doubles into every other run of 8 at the target
    AccStrided,
    /// A barrier of all the ranks
    Barrier,
    /// A sum of doubles over all the ranks, from one buffer into another
    Allreduce,
    /// An exchange of ARG bytes between every two ranks
    Alltoall,
}

impl Test {
    fn is_one_sided(self) -> bool {
        matches!(self, Self::Put | Self::PutLatency | Self::Get | Self::FetchAdd | Self::AccStrided)
    }

    fn is_collective(self) -> bool {
        matches!(self, Self::Barrier | Self::Allreduce | Self::Alltoall)
    }

    fn takes_depth(self) -> bool {
        matches!(self, Self::Posted | Self::PostedAny | Self::Unexpected)
    }
}

#[derive(Clone, Copy)]
struct Case {
    test: Test,
    arg: usize,
    memory: Memory,
}

impl Case {
    /// Refuses a size that the test cannot have.
    fn check(self) -> Result<()> {
        let (arg, run) = (self.arg, 8 * one_sided::BLOCK);
        match self.test {
            Test::FetchAdd => ensure!(arg == 4 || arg == 8, "fetch-add works on 4 or 8 bytes"),
            Test::PutLatency => ensure!(
                arg >= 8 && arg.is_multiple_of(8),
                "put-latency works on a multiple of 8 bytes"
            ),
            Test::AccStrided => {
                ensure!(arg.is_multiple_of(run), "acc-strided works on a multiple of {run} bytes")
            }
            Test::Barrier => ensure!(arg == 0, "a barrier has no size"),
            Test::Allreduce => {
                ensure!(arg.is_multiple_of(8), "allreduce works on a multiple of 8 bytes")
            }
            _ => {}
        }
        Ok(())
    }
}

impl Options {
    fn cases(&self) -> Vec<Case> {
        use {Memory::*, Test::*};
        let case = |test, arg| Case { test, arg, memory: self.memory.unwrap_or(Heap) };
        match (self.test, self.arg) {
            (Some(test), Some(arg)) => vec![case(test, arg)],
            (Some(test), None) if test.takes_depth() => {
                (0..6).map(|n| case(test, 10usize.pow(n))).collect()
            }
            (Some(FetchAdd), None) => vec![case(FetchAdd, 4), case(FetchAdd, 8)],
            (Some(Barrier), None) => vec![case(Barrier, 0)],
            (Some(Alltoall), None) => (0..=18).map(|n| case(Alltoall, 1 << n)).collect(),
            (Some(test @ (PutLatency | Allreduce)), None) => {
                (3..=22).map(|n| case(test, 1 << n)).collect()
            }
            (Some(AccStrided), None) => (6..=22).map(|n| case(AccStrided, 1 << n)).collect(),
            (Some(test), None) => (0..=22).map(|n| case(test, 1 << n)).collect(),
            (None, _) => {
                let mut cases = Vec::new();
                for (test, args) in [
                    (Latency, &[8, 256, 4 << 10, 64 << 10, 1 << 20][..]),
                    (Rate, &[8]),
                    (Bandwidth, &[4 << 10, 64 << 10, 1 << 20]),
                    (Posted, &[10_000]),
                    (PostedAny, &[10_000]),
                    (Unexpected, &[10_000]),
                    (Put, &[8, 1 << 20]),
                    (Get, &[8]),
                    (FetchAdd, &[8]),
                    (AccStrided, &[64 << 10]),
                    (Barrier, &[0]),
                    (Allreduce, &[8, 1 << 20]),
                    (Alltoall, &[4 << 10]),
                ] {
                    cases.extend(args.iter().map(|&arg| case(test, arg)));
                    if self.memory.is_none() && matches!(test, Latency | Bandwidth) {
                        cases.push(Case { test, arg: 1 << 20, memory: Registered });
                    }
                }
                cases
            }
        }
    }

    fn builder(&self) -> Builder {
        self.provider.iter().fold(Builder::new(), |builder, name| builder.set("provider", name))
    }
}

pub fn main(options: &Options) -> Result<u8> {
    options.cases().into_iter().try_for_each(Case::check)?;
    if matchwire::is_launched() {
        let (mut ep, world) = options.builder().init()?;
        return take_part(options, &mut ep, &world).map(|()| 0);
    }
    // A bad setting is reported once here, and not by every rank.
    options.builder().check()?;
    let program = std::env::current_exe().context("cannot find this program's own file")?;
    let command: Vec<OsString> =
        [program.into()].into_iter().chain(std::env::args_os().skip(1)).collect();
    let ranks = options.ranks.unwrap_or(2);
    run::launch(&run::Options { ranks, label: false, keep_going: false, no_bind: false, command })
}

fn take_part(options: &Options, ep: &mut Endpoint, world: &Group) -> Result<()> {
    let size = world.size();
    ensure!(size >= 2, "a benchmark needs 2 ranks, and the launcher started 1");
    if let Some(ranks) = options.ranks.filter(|&ranks| ranks as usize != size) {
        bail!("--ranks is {ranks}, but the launcher started {size}");
    }
    let (collectives, others): (Vec<_>, Vec<_>) =
        options.cases().into_iter().partition(|case| case.test.is_collective());
    let mut report = Report::new(options, world);
    if !others.is_empty() {
        measure_pair(&others, options, ep, world, &mut report)?;
    }
    let mut team = Team { ep, world, verify: options.verify, warm_up: options.warm_up };
    for case in collectives {
        report.is_oversubscribed = team.is_oversubscribed()?;
        let measured = team.measure(case)?;
        report.print(case, &team.providers(), &measured)?;
        // No rank leaves while the first is looking at its connections.
        team.ep.barrier(world)?;
    }
    Ok(())
}

/// The other ranks send nothing meanwhile, so the first two have only each other.
fn measure_pair(
    cases: &[Case],
    options: &Options,
    ep: &mut Endpoint,
    world: &Group,
    report: &mut Report,
) -> Result<()> {
    let rank = world.rank();
    if rank >= 2 {
        ep.recv(Match::tag(FINISHED_TAG).from(world.peer(0)), &mut [0u8; 0])?;
        return Ok(());
    }
    let mut pair = Pair::new(ep, world.peer(1 - rank), rank == 0, options)?;
    for &case in cases {
        let measured = pair.measure(case)?;
        report.print(case, pair.provider, &measured)?;
    }
    for other in (2..world.size()).filter(|_| rank == 0) {
        ep.send(world.peer(other), FINISHED_TAG, &[0u8; 0])?;
    }
    Ok(())
}
