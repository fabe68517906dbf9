//! The method: a result is the median of timed batches, each of about ten milliseconds. Percentiles come
//! from further steps that are timed one by one.

use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;

const BATCHES: usize = 15;
const BATCH_SECONDS: f64 = 0.01;
/// Slow steps get fewer batches, so that they take about this long in all.
const TOTAL_SECONDS: f64 = 5.0;
const FEWEST_BATCHES: usize = 3;
/// How long single steps are timed for, unless a duration is given.
const SAMPLING_SECONDS: f64 = 0.05;
/// About what it takes to time one.
const CLOCK_SECONDS: f64 = 50e-9;
/// How long pairs that run at once are timed for, so that their batches overlap.
const SHARED_SECONDS: f64 = 0.5;

#[derive(Clone, Copy)]
pub(super) struct Method {
    pub(super) warm_up: u32,
    pub(super) duration: Option<Duration>,
    pub(super) is_shared: bool,
}

/// The ranks that take the steps together.
pub(super) trait Party {
    fn method(&self) -> Method;
    /// Whether this is the rank that keeps the time.
    fn leads(&self) -> bool;
    /// A barrier, which has no payload.
    fn meet(&mut self) -> Result<()>;
    /// The payload bytes that this rank has copied so far.
    fn copied(&mut self) -> u64;
    fn sum(&mut self, ours: u64) -> Result<u64>;
    /// The leader's seconds.
    fn agree(&mut self, seconds: f64) -> Result<f64>;
}

pub(super) struct Timing {
    pub(super) seconds_per_step: f64,
    pub(super) batches: usize,
    /// All that were run, timed or not.
    pub(super) steps: u64,
    /// The payload bytes that all the ranks copy in one step.
    pub(super) copied: u64,
    /// For `overlap`, the share of the transfer that was hidden.
    pub(super) hidden: f64,
    /// The times of single steps, in seconds.
    pub(super) spread: Option<Spread>,
}

/// The percentiles of times that were taken one by one.
#[derive(Clone, Copy, Default)]
pub(super) struct Spread {
    pub(super) p50: f64,
    pub(super) p99: f64,
    pub(super) p999: f64,
    pub(super) max: f64,
    /// How many times were taken.
    pub(super) samples: u64,
}

impl Spread {
    pub(super) fn map_times(self, convert: impl Fn(f64) -> f64) -> Self {
        Self {
            p50: convert(self.p50),
            p99: convert(self.p99),
            p999: convert(self.p999),
            max: convert(self.max),
            samples: self.samples,
        }
    }
}

#[inline(never)]
fn repeat<P>(party: &mut P, step: &mut impl FnMut(&mut P) -> Result<()>, steps: u64) -> Result<()> {
    for _ in 0..steps {
        step(party)?;
    }
    Ok(())
}

fn batch<P: Party>(
    party: &mut P,
    step: &mut impl FnMut(&mut P) -> Result<()>,
    steps: u64,
) -> Result<f64> {
    party.meet()?;
    let start = Instant::now();
    repeat(party, step, steps)?;
    party.agree(start.elapsed().as_secs_f64())
}

/// The time that reading the clock takes is left out.
fn sample<P: Party>(
    party: &mut P,
    step: &mut impl FnMut(&mut P) -> Result<()>,
    steps: u64,
) -> Result<Spread> {
    let mut times = Histogram::<u64>::new_with_max(1 << 42, 3)?;
    let reading = (0..50).map(|_| Instant::now().elapsed()).min().unwrap_or_default();
    party.meet()?;
    for _ in (0..steps).take(if party.leads() { usize::MAX } else { 0 }) {
        let start = Instant::now();
        repeat(party, step, 1)?;
        times.saturating_record(start.elapsed().saturating_sub(reading).as_nanos() as u64);
    }
    repeat(party, step, if party.leads() { 0 } else { steps })?;
    party.meet()?;
    let quantile = |share| times.value_at_quantile(share) as f64 / 1e9;
    Ok(Spread {
        p50: quantile(0.5),
        p99: quantile(0.99),
        p999: quantile(0.999),
        max: quantile(1.0),
        samples: steps,
    })
}

/// The bytes that are copied in one more step. Barriers keep the payloads of other steps out of the count.
fn count_copies<P: Party>(
    party: &mut P,
    step: &mut impl FnMut(&mut P) -> Result<()>,
) -> Result<u64> {
    let before = party.copied();
    party.meet()?;
    repeat(party, step, 1)?;
    party.meet()?;
    let copied = party.copied() - before;
    party.meet()?;
    party.sum(copied)
}

pub(super) fn measure<P: Party>(
    party: &mut P,
    wants_spread: bool,
    mut step: impl FnMut(&mut P) -> Result<()>,
) -> Result<Timing> {
    let Method { warm_up, duration, is_shared } = party.method();
    let step = &mut step;
    batch(party, step, warm_up.into())?;
    let mut steps = 1;
    let mut seconds = batch(party, step, steps)?;
    while seconds < BATCH_SECONDS {
        steps *= 2;
        seconds = batch(party, step, steps)?;
    }
    let duration = duration.map(|duration| duration.as_secs_f64());
    let goal = duration.or(is_shared.then_some(SHARED_SECONDS));
    let mut spent = 0.0;
    let mut times = Vec::new();
    let usual = ((TOTAL_SECONDS / seconds) as usize).min(BATCHES);
    while times.len() < FEWEST_BATCHES || goal.map_or(times.len() < usual, |goal| spent < goal) {
        times.push(batch(party, step, steps)?);
        spent += times[times.len() - 1];
    }
    times.sort_by(f64::total_cmp);
    let batches = times.len();
    let seconds_per_step = times[times.len() / 2] / steps as f64;
    let samples =
        (duration.unwrap_or(SAMPLING_SECONDS) / (seconds_per_step + CLOCK_SECONDS)) as u64 + 1;
    let spread = wants_spread.then(|| sample(party, step, samples)).transpose()?;
    let copied = count_copies(party, step)?;
    // The doubling took one step less than two batches, and the count of copies one.
    let steps = u64::from(warm_up)
        + (2 + batches as u64) * steps
        + spread.map_or(0, |spread| spread.samples);
    Ok(Timing { seconds_per_step, batches, steps, copied, hidden: 0.0, spread })
}
