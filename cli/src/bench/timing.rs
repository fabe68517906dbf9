//! The method: a result is the median of timed batches, each of about ten milliseconds.

use anyhow::Result;

const BATCHES: usize = 15;
const BATCH_SECONDS: f64 = 0.01;
/// Slow steps get fewer batches, so that they take about this long in all.
const TOTAL_SECONDS: f64 = 5.0;
const FEWEST_BATCHES: usize = 3;

pub(super) struct Timing {
    pub(super) seconds_per_step: f64,
    pub(super) batches: usize,
    /// All that were run, timed or not.
    pub(super) steps: u64,
    /// Whether the steps were one-sided operations that went by messages.
    pub(super) is_emulated: bool,
}

pub(super) struct Measured {
    pub(super) value: f64,
    pub(super) unit: &'static str,
    /// Messages in flight.
    pub(super) window: usize,
    pub(super) batches: usize,
    pub(super) is_emulated: bool,
    /// The providers' totals, for each message or operation of this rank.
    pub(super) statistics: Vec<(&'static str, f64)>,
}

impl Measured {
    pub(super) fn new(
        (value, unit): (f64, &'static str),
        window: usize,
        &Timing { batches, steps, is_emulated, .. }: &Timing,
        before: &[(&'static str, u64)],
        after: &[(&'static str, u64)],
    ) -> Self {
        let statistics = after.iter().zip(before).map(|(&(name, after), (_, before))| {
            (name, (after - before) as f64 / (steps * window as u64) as f64)
        });
        Self { value, unit, window, batches, is_emulated, statistics: statistics.collect() }
    }
}

/// `timed` runs a number of steps, and returns the same seconds on every rank.
pub(super) fn measure(warm_up: u32, mut timed: impl FnMut(u64) -> Result<f64>) -> Result<Timing> {
    timed(warm_up.into())?;
    let mut steps = 1;
    let mut seconds = timed(steps)?;
    while seconds < BATCH_SECONDS {
        steps *= 2;
        seconds = timed(steps)?;
    }
    let batches = ((TOTAL_SECONDS / seconds) as usize).clamp(FEWEST_BATCHES, BATCHES);
    let mut times = (0..batches).map(|_| timed(steps)).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(Timing {
        seconds_per_step: times[batches / 2] / steps as f64,
        batches,
        // The doubling took one step less than two batches.
        steps: u64::from(warm_up) + (2 + batches as u64) * steps - 1,
        is_emulated: false,
    })
}
