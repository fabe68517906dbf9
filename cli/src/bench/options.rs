//! What the user asks to have measured, and how.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum, builder::PossibleValue, builder::TypedValueParser, value_parser};
use matchwire::Builder;

use super::{Case, Test, case, memory::Memory, timing::Method, units};
use crate::run;

pub const EXAMPLES: &str = "\
Examples:
  matchwire bench                                   A summary of this machine
  matchwire bench latency 8..4k --duration 1s       A range of sizes, with percentiles
  matchwire bench bandwidth 1M --both --threads 4   Both directions, on four endpoints each
  matchwire bench --plot link.svg                   Latency and bandwidth against size
  srun -N 32 matchwire bench --all-pairs            Which node is the slow one?
  matchwire bench latency 8 --max-latency 2us       For CI: the exit status is 3 if it is slower

Between two machines, with the same MATCHWIRE_SECRET on both:
  node1$ matchwire bench --listen 0.0.0.0:7000
  node2$ matchwire bench --connect node1:7000 bandwidth --memory registered";

/// Each pair of `--all-pairs` gets this long, unless it is given a duration.
const PAIR_DURATION: Duration = Duration::from_millis(50);

/// Reads tests with commas between them, and lets help and completions list them.
#[derive(Clone)]
struct TestList;

impl TypedValueParser for TestList {
    type Value = Vec<Test>;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        text: &std::ffi::OsStr,
    ) -> Result<Vec<Test>, clap::Error> {
        let one = |name: &str| {
            value_parser!(Test).parse_ref(command, argument, name.trim().replace('_', "-").as_ref())
        };
        text.to_string_lossy().split(',').map(one).collect()
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue>>> {
        Some(Box::new(Test::value_variants().iter().filter_map(Test::to_possible_value)))
    }
}

/// Clap would take a `Vec` for one argument each.
type List<T> = Vec<T>;

#[derive(Args)]
pub struct Options {
    /// What to measure, or several with commas [default: a summary]
    #[arg(ignore_case = true, value_parser = TestList, value_name = "TEST")]
    tests: Option<List<Test>>,
    /// The message sizes or queue depths, such as 8, 64k or 8..1M [default: a sweep]
    #[arg(value_parser = units::sizes, value_name = "ARG")]
    args: Option<List<usize>>,

    /// How many ranks to start [default: 2 for each pair]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(2..=run::MAX_RANKS), help_heading = "Where")]
    pub(super) ranks: Option<u32>,
    /// Wait at HOST:PORT for another machine, which chooses the tests
    #[arg(long, value_name = "ADDRESS", help_heading = "Where")]
    #[arg(conflicts_with_all = ["tests", "connect", "ranks", "pairs", "threads", "all_pairs", "Output", "Thresholds", "verify", "rewrite", "memory", "both", "window", "duration"])]
    pub(super) listen: Option<String>,
    /// Go on to the next machine after each
    #[arg(long, requires = "listen", help_heading = "Where")]
    pub(super) keep_listening: bool,
    /// Measure against the machine that listens at HOST:PORT
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["ranks", "pairs", "all_pairs"], help_heading = "Where")]
    pub(super) connect: Option<String>,
    /// Measure every pair of the job's nodes, or on one node of its ranks, and name the outliers
    #[arg(long, conflicts_with_all = ["pairs", "threads", "baseline"], help_heading = "Where")]
    pub(super) all_pairs: bool,
    /// The only provider to use
    #[arg(long, value_name = "NAME", help_heading = "Where")]
    provider: Option<String>,

    /// Where the buffers are
    #[arg(long, ignore_case = true, help_heading = "How")]
    memory: Option<Memory>,
    /// How many operations a throughput test has in flight [default: 64]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 16), help_heading = "How")]
    pub(super) window: Option<u32>,
    /// How long to time each result for, such as 2s [default: about 200ms]
    #[arg(long, value_name = "TIME", value_parser = units::time, help_heading = "How")]
    duration: Option<Duration>,
    /// Send in both directions at once, and report the sum
    #[arg(long, help_heading = "How")]
    pub(super) both: bool,
    /// How many pairs run at once: the first half of the ranks, with the second
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=run::MAX_RANKS / 2), help_heading = "How")]
    pub(super) pairs: u32,
    /// How many threads each side has, each with an endpoint
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=256), help_heading = "How")]
    pub(super) threads: u32,
    /// Change every payload, and check every byte that arrives
    #[arg(long, help_heading = "How")]
    pub(super) verify: bool,
    /// Overwrite the send buffer before each operation or window, as a program with new data does
    #[arg(long, conflicts_with = "verify", help_heading = "How")]
    pub(super) rewrite: bool,
    /// How many steps to run before any is timed; 256 let a collective finish tuning itself
    #[arg(long, value_name = "STEPS", default_value_t = 1, help_heading = "How")]
    warm_up: u32,

    #[command(flatten, next_help_heading = "Output")]
    pub(super) output: Output,
    #[command(flatten, next_help_heading = "Thresholds, which make the exit status 3")]
    pub(super) thresholds: Thresholds,
}

#[derive(Args)]
pub(super) struct Output {
    /// Print one line of JSON for each result
    #[arg(long, conflicts_with = "csv")]
    pub(super) json: bool,
    /// Print CSV
    #[arg(long)]
    pub(super) csv: bool,
    /// Draw the results against size, or all pairs as a heat map
    #[arg(long, value_name = "FILE.svg")]
    pub(super) plot: Option<PathBuf>,
}

#[derive(Args)]
pub(super) struct Thresholds {
    /// The longest time, such as 2us
    #[arg(long, value_name = "TIME", value_parser = units::time)]
    pub(super) max_latency: Option<Duration>,
    /// The least bandwidth, such as 11GB/s or 90Gb/s
    #[arg(long, value_name = "SPEED", value_parser = units::bandwidth)]
    pub(super) min_bandwidth: Option<f64>,
    /// The fewest messages a second, such as 10M
    #[arg(long, value_name = "RATE", value_parser = units::rate)]
    pub(super) min_rate: Option<f64>,
    /// Compare with the output of an earlier --json
    #[arg(long, value_name = "FILE")]
    pub(super) baseline: Option<PathBuf>,
    /// How much worse than that a result may be
    #[arg(long, value_name = "PERCENT", default_value = "10%", value_parser = units::percentage, requires = "baseline")]
    pub(super) tolerance: f64,
}

impl Options {
    /// Whether only tests between two endpoints can be run.
    fn is_pairwise(&self) -> bool {
        self.connect.is_some() || self.all_pairs || self.pairs > 1 || self.threads > 1
    }

    pub(super) fn cases(&self) -> Result<Vec<Case>> {
        let tests = self.tests.clone().or(match () {
            _ if self.both => Some(vec![Test::Bandwidth]),
            _ if self.all_pairs => Some(vec![Test::Latency]),
            _ if self.output.plot.is_some() => Some(vec![Test::Latency, Test::Bandwidth]),
            _ => None,
        });
        let Some(tests) = tests else {
            let suits = |case: &Case| !(self.is_pairwise() && case.test.is_collective());
            return Ok(case::summary(self.memory).into_iter().filter(suits).collect());
        };
        let mut cases = Vec::new();
        for test in tests {
            let name = units::name(test);
            ensure!(
                !(self.is_pairwise() && test.is_collective()),
                "{name} takes all the ranks of a job, and not pairs of them"
            );
            ensure!(
                !self.both || matches!(test, Test::Rate | Test::Bandwidth),
                "--both is for rate and bandwidth, and not for {name}"
            );
            let usual = self
                .all_pairs
                .then(|| vec![if test.unit() == units::Unit::Bandwidth { 1 << 20 } else { 8 }]);
            let args = self.args.clone().or(usual).unwrap_or_else(|| test.sweep());
            cases.extend(args.into_iter().map(|arg| Case {
                test,
                arg,
                memory: self.memory.unwrap_or(if test == Test::Overlap {
                    Memory::Registered
                } else {
                    Memory::Heap
                }),
            }));
        }
        ensure!(
            self.window.is_none() || cases.iter().any(|case| case.test.streams()),
            "--window is for the tests of rate and bandwidth"
        );
        ensure!(!self.all_pairs || cases.len() == 1, "--all-pairs takes one test and one size");
        cases.iter().try_for_each(|case| case.check()).map(|()| cases)
    }

    pub(super) fn method(&self) -> Method {
        let duration = self.duration.or(self.all_pairs.then_some(PAIR_DURATION));
        Method { warm_up: self.warm_up, duration, is_shared: self.pairs * self.threads > 1 }
    }

    pub(super) fn builder(&self) -> Builder {
        self.provider.iter().fold(Builder::new(), |builder, name| builder.set("provider", name))
    }
}
