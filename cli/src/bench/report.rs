//! Prints results, as a table or as lines of JSON.

use std::io::{self, Write};

use anyhow::{Context, Result};
use clap::ValueEnum;
use matchwire::Group;
use serde_json::{Map, json};

use super::{Case, Options, timing::Measured};

/// The version of the JSON lines. Fields are added without changing it.
const FORMAT: u32 = 1;

pub(super) struct Report {
    json: bool,
    verified: bool,
    ranks: usize,
    is_first_rank: bool,
    has_heading: bool,
    /// Whether the ranks that are being measured outnumber their cores.
    pub(super) is_oversubscribed: bool,
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// The largest unit that divides it.
fn size(bytes: usize) -> String {
    let unit = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(3) };
    format!("{} {}", bytes >> (10 * unit), ["B", "KiB", "MiB", "GiB"][unit])
}

impl Report {
    pub(super) fn new(options: &Options, world: &Group) -> Self {
        Self {
            json: options.json,
            verified: options.verify,
            ranks: world.size(),
            is_first_rank: world.rank() == 0,
            has_heading: false,
            is_oversubscribed: false,
        }
    }

    /// Only the first rank prints.
    pub(super) fn print(&mut self, case: Case, provider: &str, measured: &Measured) -> Result<()> {
        if self.is_first_rank {
            self.write(case, provider, measured).context("cannot print the result")?;
        }
        Ok(())
    }

    fn write(&mut self, case: Case, provider: &str, measured: &Measured) -> io::Result<()> {
        let Measured { value, unit, window, batches, is_emulated, .. } = *measured;
        let (test, memory, mut out) = (name(case.test), name(case.memory), io::stdout().lock());
        // Two decimals, or three significant digits if that is more.
        let decimals = (2.0 - value.log10().floor()).clamp(2.0, 9.0) as usize;
        if self.json {
            let scale = 10f64.powi(decimals as i32);
            let each = measured
                .statistics
                .iter()
                .map(|&(name, each)| (name.to_owned(), json!((each * 1e3).round() / 1e3)));
            let line = json!({
                "test": test, "arg": case.arg, "ranks": self.ranks,
                "value": (value * scale).round() / scale, "unit": unit,
                "provider": provider, "memory": memory, "verified": self.verified,
                "emulated": is_emulated, "oversubscribed": self.is_oversubscribed,
                "window": window, "batches": batches, "per_operation": Map::from_iter(each), "format": FORMAT,
            });
            return writeln!(out, "{line}");
        }
        if !std::mem::replace(&mut self.has_heading, true) {
            let verified = if self.verified { ", with every payload verified" } else { "" };
            writeln!(out, "{} ranks over {provider}{verified}", self.ranks)?;
            writeln!(
                out,
                "{:<11}{:>14}  {:<11}{:>14}",
                "test", "size or depth", "memory", "result"
            )?;
        }
        let arg = if case.test.takes_depth() { case.arg.to_string() } else { size(case.arg) };
        let notes = [(is_emulated, " (emulated)"), (self.is_oversubscribed, " (oversubscribed)")];
        let note: String = notes.iter().filter(|note| note.0).map(|note| note.1).collect();
        writeln!(out, "{test:<11}{arg:>14}  {memory:<11}{value:>14.decimals$} {unit}{note}")
    }
}
