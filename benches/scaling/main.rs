//! What ten times as many of each thing cost, and what idle things cost the busy ones.
//!
//! usage: scaling [--shrink DIVISOR] [--rounds COUNT] [FILTER...]
//!
//! Each row gives the processor time at two sizes, in the round (of 3) with the median ratio. It fails
//! if that is over three times what it should be. A filter is part of a row's name. `--shrink` divides
//! the sizes, and ratios are then not judged. In a job of several ranks only the rows of groups run.

mod clients;
mod groups;
mod keys;
mod matching;
mod memory;
mod operations;
mod tasks;

use std::{
    process::ExitCode,
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use matchwire::{Builder, Endpoint, Result};
use rustix::{
    thread::{CpuSet, sched_getcpu, sched_setaffinity},
    time::{ClockId, clock_gettime},
};

/// How far above its ideal a ratio may be.
const TOLERANCE: f64 = 3.0;
/// Shorter times than this are too noisy to judge.
const NOISE: Duration = Duration::from_millis(5);
/// The longest that one measurement may last.
const PATIENCE: Duration = Duration::from_secs(120);
/// How many messages make up the busy traffic beside idle things.
const BUSY: u64 = 50_000;

struct Row {
    name: String,
    sizes: [u64; 2],
    ideal_ratio: f64,
    cost: Box<dyn Fn(u64) -> Result<Duration>>,
}

impl Row {
    /// Work on `size` things, and on ten times as many.
    fn growing(name: &str, size: u64, cost: impl Fn(u64) -> Result<Duration> + 'static) -> Self {
        let sizes = [size, 10 * size];
        Self { name: name.to_owned(), sizes, ideal_ratio: 10.0, cost: Box::new(cost) }
    }

    /// A fixed amount of traffic, first beside no idle things, and then beside `idle` of them.
    fn beside(name: &str, idle: u64, cost: impl Fn(u64) -> Result<Duration> + 'static) -> Self {
        let name = format!("busy/{name}");
        Self { name, sizes: [0, idle], ideal_ratio: 1.0, cost: Box::new(cost) }
    }
}

/// The order in which things are dealt with, relative to that in which they were made.
#[derive(Clone, Copy)]
enum Order {
    Forward,
    Reverse,
    Random,
}

impl Order {
    const ALL: [(&str, Self); 3] =
        [("in-order", Self::Forward), ("reversed", Self::Reverse), ("at-random", Self::Random)];

    fn arrange<T>(self, things: impl IntoIterator<Item = T>) -> Vec<T> {
        let mut things = Vec::from_iter(things);
        match self {
            Self::Forward => {}
            Self::Reverse => things.reverse(),
            Self::Random => fastrand::Rng::with_seed(1).shuffle(&mut things),
        }
        things
    }
}

fn shuffled<T>(things: impl IntoIterator<Item = T>) -> Vec<T> {
    Order::Random.arrange(things)
}

fn builder() -> Builder {
    Builder::new().secret("scaling").set("provider", "shm")
}

fn open() -> Result<Endpoint> {
    builder().open()
}

/// The processor time that all the threads of the process take while `work` runs.
fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let now =
        || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).expect("it is positive");
    let start = now();
    work()?;
    Ok(now() - start)
}

struct Options {
    shrink: u64,
    rounds: u64,
    filters: Vec<String>,
}

impl Options {
    fn parse() -> Result<Self, String> {
        let mut options = Self { shrink: 1, rounds: 3, filters: Vec::new() };
        let mut arguments = std::env::args().skip(1);
        while let Some(argument) = arguments.next() {
            let mut number = || {
                let number = arguments.next().and_then(|text| text.parse().ok());
                number.filter(|&number| number > 0).ok_or(format!("{argument} needs a count"))
            };
            match argument.as_str() {
                "--shrink" => options.shrink = number()?,
                "--rounds" => options.rounds = number()?,
                // Cargo adds this.
                "--bench" => {}
                _ => options.filters.push(argument),
            }
        }
        Ok(options)
    }

    fn select(&self, mut rows: Vec<Row>) -> Result<Vec<Row>, String> {
        let is_unused = |filter: &&String| !rows.iter().any(|row| row.name.contains(*filter));
        if let Some(filter) = self.filters.iter().find(is_unused) {
            return Err(format!("no row's name contains {filter}"));
        }
        if !self.filters.is_empty() {
            rows.retain(|row| self.filters.iter().any(|filter| row.name.contains(filter)));
        }
        Ok(rows)
    }
}

/// Gives the heap's free pages back to the kernel, so that each size pays for the memory that it uses.
/// Otherwise the smaller finds its pages left by the round before, while the larger takes a fault for
/// each of its own, since glibc keeps no block of over 32 MiB.
fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    let _has_trimmed = unsafe { nix::libc::malloc_trim(0) };
}

/// A measurement that hangs ends the process.
fn measure(row: &Row, size: u64) -> Result<Duration> {
    let (_running, ended) = mpsc::channel::<()>();
    let name = row.name.clone();
    std::thread::spawn(move || {
        if ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            eprintln!("scaling: {name} at {size} did not end within {PATIENCE:?}");
            std::process::exit(1);
        }
    });
    trim_heap();
    (row.cost)(size)
}

fn ratio([small, large]: [Duration; 2]) -> f64 {
    large.div_duration_f64(small)
}

/// The costs at two sizes, in the round with the median ratio. The sizes take turns, since the speed of
/// a machine drifts.
fn compare(row: &Row, [few, many]: [u64; 2], rounds: u64) -> Result<[Duration; 2], String> {
    let round = |_| Ok([measure(row, few)?, measure(row, many)?]);
    let rounds: Result<Vec<_>> = (0..rounds).map(round).collect();
    let mut rounds = rounds.map_err(|error| format!("{} FAILED: {error}", row.name))?;
    rounds.sort_by(|&first, &second| ratio(first).total_cmp(&ratio(second)));
    Ok(rounds[rounds.len() / 2])
}

/// The row's line of the table, as an error if it failed or grew too fast.
fn run(row: &Row, options: &Options) -> Result<String, String> {
    let [few, many] = row.sizes.map(|size| size.div_ceil(options.shrink));
    let costs @ [_, large] = compare(row, [few, many], options.rounds)?;
    let growth = ratio(costs);
    let [small_ms, large_ms] = costs.map(|time| time.as_secs_f64() * 1e3);
    let Row { name, ideal_ratio, .. } = row;
    let line = format!(
        "{name:<48}{few:>7}{small_ms:>9.2}{many:>8}{large_ms:>10.2}{growth:>8.1}{ideal_ratio:>7}"
    );
    if options.shrink == 1 && large > NOISE && growth > TOLERANCE * ideal_ratio {
        return Err(line + "  TOO STEEP");
    }
    Ok(line)
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let options = Options::parse()?;
    let (_, world) = builder().init()?;
    let mut rows = groups::rows();
    if world.size() == 1 {
        // Threads take three times as long when the kernel happens to give them a core each.
        let mut core = CpuSet::new();
        core.set(sched_getcpu());
        sched_setaffinity(None, &core)?;
        let others = [
            matching::rows,
            operations::rows,
            memory::rows,
            keys::rows,
            clients::rows,
            tasks::rows,
        ];
        rows.extend(others.iter().flat_map(|rows| rows()));
    }
    let rows = options.select(rows)?;
    if world.rank() == 0 {
        println!("{:<48}   size       ms    size        ms   ratio  ideal", "row");
    }
    let mut status = ExitCode::SUCCESS;
    for row in &rows {
        match run(row, &options) {
            Ok(line) if world.rank() == 0 => println!("{line}"),
            Ok(_) => {}
            Err(line) => {
                println!("{line}");
                status = ExitCode::FAILURE;
            }
        }
    }
    Ok(status)
}
