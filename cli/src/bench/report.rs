//! Prints results, as a table or as lines of JSON.

use std::io::{self, Write};

use clap::ValueEnum;
use serde_json::{Map, json};

use super::{Case, Options, pair::Measured};

/// The version of the JSON lines. Fields are added without changing it.
const FORMAT: u32 = 1;

pub(super) struct Report {
    json: bool,
    verified: bool,
    ranks: usize,
    has_heading: bool,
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
    pub(super) fn new(options: &Options, ranks: usize) -> Self {
        Self { json: options.json, verified: options.verify, ranks, has_heading: false }
    }

    pub(super) fn print(
        &mut self,
        case: Case,
        provider: &str,
        measured: &Measured,
    ) -> io::Result<()> {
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
                "emulated": is_emulated, "window": window, "batches": batches, "per_operation": Map::from_iter(each), "format": FORMAT,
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
        let note = if is_emulated { " (emulated)" } else { "" };
        writeln!(out, "{test:<11}{arg:>14}  {memory:<11}{value:>14.decimals$} {unit}{note}")
    }
}
