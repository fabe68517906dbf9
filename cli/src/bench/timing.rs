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

/// `timed` runs a number of steps, and returns the same seconds on every rank.
pub(super) fn measure(mut timed: impl FnMut(u64) -> Result<f64>) -> Result<Timing> {
    let mut steps = 1;
    timed(steps)?;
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
        steps: (2 + batches as u64) * steps,
        is_emulated: false,
    })
}
