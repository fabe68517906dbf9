//! Holds results to the user's thresholds, and to those of an earlier run.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{
    Case, Options,
    outcome::FORMAT,
    units::{self, Unit},
};
use crate::complain;

/// The exit status when a result falls short.
pub(super) const MISSED: u8 = 3;
/// What makes two results comparable. The provider is not among them, since a job that has fallen back
/// to a slower one is what a baseline should catch.
const LIKENESS: [&str; 10] = [
    "test",
    "arg",
    "memory",
    "ranks",
    "window",
    "both",
    "pairs",
    "threads",
    "verified",
    "rewritten",
];

pub(super) struct Judge {
    limits: Vec<(Unit, f64)>,
    baseline: Option<Vec<Value>>,
    tolerance: f64,
    comparisons: usize,
    misses: Vec<String>,
}

fn read(path: &std::path::Path) -> Result<Vec<Value>> {
    let text = std::fs::read_to_string(path)?;
    let lines =
        serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<Vec<Value>, _>>()?;
    ensure!(!lines.is_empty(), "it is empty");
    for line in &lines {
        ensure!(
            line["format"] == FORMAT && line["value"].is_number(),
            "it is not the output of `matchwire bench --json` in format {FORMAT}"
        );
    }
    Ok(lines)
}

impl Judge {
    /// Refuses a threshold that none of the cases could miss.
    pub(super) fn new(options: &Options, cases: &[Case]) -> Result<Self> {
        let given = &options.thresholds;
        let mut limits = Vec::new();
        for (flag, unit, limit) in [
            ("--max-latency", Unit::Time, given.max_latency.map(|time| time.as_nanos() as f64)),
            ("--min-bandwidth", Unit::Bandwidth, given.min_bandwidth),
            ("--min-rate", Unit::Rate, given.min_rate),
        ] {
            let applies = cases.iter().any(|case| case.test.unit() == unit);
            ensure!(applies || limit.is_none(), "{flag} applies to none of these tests");
            limits.extend(limit.map(|limit| (unit, limit)));
        }
        let baseline = given.baseline.as_ref().map(|path| {
            read(path).with_context(|| format!("cannot use the baseline {}", path.display()))
        });
        Ok(Self {
            limits,
            baseline: baseline.transpose()?,
            tolerance: given.tolerance,
            comparisons: 0,
            misses: Vec::new(),
        })
    }

    /// Returns the result over that of the baseline, if there is one.
    pub(super) fn weigh(&mut self, what: &str, unit: Unit, result: &Value) -> Option<f64> {
        let value = result["value"].as_f64()?;
        for &(_, limit) in
            self.limits.iter().filter(|limit| limit.0 == unit && unit.badness(value, limit.1) > 1.0)
        {
            self.misses.push(format!(
                "{what} is {}, and the threshold is {}",
                unit.show(value),
                unit.show(limit)
            ));
        }
        let is_alike = |old: &&Value| {
            LIKENESS.iter().all(|field| old.get(field).is_none_or(|old| *old == result[field]))
        };
        let old = self.baseline.as_ref()?.iter().rfind(is_alike)?["value"].as_f64()?;
        self.comparisons += 1;
        if unit.badness(value, old) > 1.0 + self.tolerance {
            let worse = units::digits(100.0 * (unit.badness(value, old) - 1.0));
            self.misses.push(format!(
                "{what} is {}, which is {worse}% worse than the baseline's {}",
                unit.show(value),
                unit.show(old)
            ));
        }
        Some(value / old)
    }

    /// Tells of the misses, and returns the exit status.
    pub(super) fn finish(self) -> Result<u8> {
        self.misses.iter().for_each(complain);
        ensure!(
            self.baseline.is_none() || self.comparisons > 0,
            "the baseline has none of these tests, with these sizes and options"
        );
        Ok(if self.misses.is_empty() { 0 } else { MISSED })
    }
}
