//! Prints results as they come: as a table, as lines of JSON, or as CSV.

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;

use super::{
    Case, Options,
    judge::Judge,
    outcome::Outcome,
    plot,
    timing::Spread,
    units::{self, Unit, digits},
};
use crate::print;

/// It shows only if standard error is a terminal.
pub(super) fn progress_bar(steps: usize) -> Result<ProgressBar> {
    let bar = ProgressBar::new(steps as u64)
        .with_style(ProgressStyle::with_template("{bar:40} {pos} of {len}, {eta} left")?);
    bar.tick();
    Ok(bar.with_finish(indicatif::ProgressFinish::AndClear))
}

/// A line of CSV for an object's plain fields, and before it their names if it is the first.
pub(super) fn csv(object: &Value, is_first: bool) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let fields = object.as_object().into_iter().flatten();
    let fields = Vec::from_iter(fields.filter(|(_, value)| !value.is_object()));
    if is_first {
        writer.write_record(fields.iter().map(|field| field.0))?;
    }
    writer.write_record(fields.iter().map(|(_, value)| match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }))?;
    Ok(writer.into_inner()?)
}

pub(super) fn title(case: Case) -> String {
    let arg =
        if case.test.takes_depth() { case.arg.to_string() } else { units::show_size(case.arg) };
    format!("{} {arg}", units::name(case.test))
}

pub(super) struct Report<'a> {
    options: &'a Options,
    ranks: usize,
    has_times: bool,
    has_bandwidths: bool,
    judge: Judge,
    plot: Option<plot::File>,
    bar: ProgressBar,
    outcomes: Vec<Outcome>,
}

impl<'a> Report<'a> {
    pub(super) fn new(options: &'a Options, cases: &[Case], ranks: usize) -> Result<Self> {
        let has = |unit| cases.iter().any(|case| case.test.unit() == unit);
        let judge = Judge::new(options, cases)?;
        let plot = plot::File::open(options)?;
        let bar = progress_bar(cases.len())?;
        let outcomes = Vec::new();
        Ok(Self {
            options,
            ranks,
            has_times: has(Unit::Time),
            has_bandwidths: has(Unit::Bandwidth),
            judge,
            plot,
            bar,
            outcomes,
        })
    }

    pub(super) fn add(&mut self, outcome: Outcome) -> Result<()> {
        let mut line = outcome.to_json(self.options, self.ranks);
        let ratio = self.judge.weigh(&title(outcome.case), outcome.unit(), &line);
        line["over_baseline"] = ratio.map(units::rounded).into();
        let text = match &self.options.output {
            output if output.json => format!("{line}\n").into_bytes(),
            output if output.csv => csv(&line, self.outcomes.is_empty())?,
            _ => (self.heading(&outcome) + &self.row(&outcome, ratio)).into_bytes(),
        };
        self.bar.suspend(|| print(text))?;
        self.bar.inc(1);
        self.outcomes.push(outcome);
        Ok(())
    }

    fn line(
        &self,
        [test, arg, memory, protocol, result]: [&str; 5],
        times: [&str; 4],
        speeds: [&str; 2],
        ratio: &str,
    ) -> String {
        let shown = |is_shown: bool, cells: &[&str]| -> String {
            cells.iter().filter(|_| is_shown).map(|cell| format!("{cell:>9}")).collect()
        };
        let rest = [
            shown(self.has_times, &times),
            shown(self.has_bandwidths, &speeds),
            shown(self.options.thresholds.baseline.is_some(), &[ratio]),
        ];
        format!("{test:<13}{arg:>8}  {memory:<11}{protocol:<9}{result:>12}{}", rest.concat())
    }

    /// It comes again when the provider changes.
    fn heading(&self, Outcome { provider, device, .. }: &Outcome) -> String {
        if self.outcomes.last().is_some_and(|last| last.provider == *provider) {
            return String::new();
        }
        let Options { verify, rewrite, both, pairs, threads, .. } = *self.options;
        let notes = [
            (pairs > 1, format!(", {pairs} pairs at once")),
            (threads > 1, format!(", {threads} threads each")),
            (both, ", both directions".to_owned()),
            (verify, ", with every payload verified".to_owned()),
            (rewrite, ", with send buffers rewritten".to_owned()),
        ];
        let notes = String::from_iter(
            notes.into_iter().filter_map(|(applies, note)| applies.then_some(note)),
        );
        let titles = self.line(
            ["test", "size", "memory", "protocol", "result"],
            ["p50", "p99", "p99.9", "max"],
            ["Gb/s", "of line"],
            "change",
        );
        format!("{} ranks over {provider} on {device}{notes}\n{titles}\n", self.ranks)
    }

    fn row(&self, outcome: &Outcome, ratio: Option<f64>) -> String {
        let title = title(outcome.case);
        let memory = units::name(outcome.case.memory);
        let (test, arg) = title.split_once(' ').unwrap_or_default();
        let protocol = outcome.protocol.map(|protocol| protocol.to_string()).unwrap_or_default();
        let times = outcome.spread.map(|Spread { p50, p99, p999, max, .. }| {
            [p50, p99, p999, max].map(|time| Unit::Time.show(time))
        });
        let times = times.unwrap_or_default();
        let share =
            outcome.share_of_line(self.options).map(|share| format!("{:.1}%", 100.0 * share));
        let speeds = [outcome.gigabits().map(digits), share].map(Option::unwrap_or_default);
        let change =
            ratio.map(|ratio| format!("{:+.0}%", 100.0 * (ratio - 1.0))).unwrap_or_default();
        let first = [test, arg, &memory, &protocol, &outcome.unit().show(outcome.value)];
        let line = self.line(
            first,
            times.each_ref().map(|time| &**time),
            speeds.each_ref().map(|speed| &**speed),
            &change,
        );
        format!(
            "{}{}\n",
            line.trim_end(),
            if outcome.is_oversubscribed { " (oversubscribed)" } else { "" }
        )
    }

    /// Returns the exit status.
    pub(super) fn finish(self) -> Result<u8> {
        self.bar.finish_and_clear();
        self.plot.map(|file| file.write(&plot::curves(&self.outcomes)?)).transpose()?;
        self.judge.finish()
    }
}
