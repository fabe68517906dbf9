//! `matchwire info`: what this machine has, what the settings are, and whether it all works.

mod check;
mod plan;
mod ports;

use anyhow::Result;
use clap::Args;
use matchwire::{Builder, insight::ProviderInfo, internal::Origin};
use serde_json::{Map, Value, json};

use crate::{print, table::align};

/// The version of the JSON. Fields are added without changing it.
const FORMAT: u32 = 1;

pub const EXAMPLES: &str = "\
Examples:
  matchwire info                      Providers, RDMA ports and limits
  matchwire info --check              Find what would break or slow a job, with the cure
  srun -N 8 matchwire info --check    The same on every node
  matchwire info --settings --json";

#[derive(Args)]
pub struct Options {
    /// Show every setting with its value, default, origin and meaning
    #[arg(long, group = "topic")]
    settings: bool,
    /// Show the collectives' algorithms, and when each applies
    #[arg(long, group = "topic")]
    algorithms: bool,
    /// Show what a job would try, look for problems, and try a transfer on each provider; the exit status is 1 if there is a problem
    #[arg(long, group = "topic")]
    check: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(options: &Options) -> Result<u8> {
    let (mut value, text, status) = match options {
        Options { settings: true, .. } => settings().map(|(value, text)| (value, text, 0))?,
        Options { algorithms: true, .. } => algorithms().map(|(value, text)| (value, text, 0))?,
        Options { check: true, .. } => check::run()?,
        _ => overview().map(|(value, text)| (value, text, 0))?,
    };
    value["format"] = FORMAT.into();
    print(if options.json { format!("{value:#}\n") } else { text }).map(|()| status)
}

/// What `info` and `info --check` say of this machine, and the settings that are not at their defaults.
pub fn for_report() -> Result<Value> {
    let mut value = overview()?.0;
    value["check"] = check::run()?.0;
    let changed =
        Builder::new().settings()?.into_iter().filter(|choice| choice.origin() != Origin::Default);
    let pairs = changed.map(|choice| (choice.setting().variable(), choice.value().into()));
    value["settings"] = Map::from_iter(pairs).into();
    Ok(value)
}

fn setting(name: &str) -> Result<String> {
    let found =
        Builder::new().settings()?.into_iter().find(|choice| choice.setting().name() == name);
    Ok(found.map(|choice| choice.value().to_lowercase()).unwrap_or_default())
}

/// The values of the `provider` setting that open each provider in turn.
fn provider_names() -> Result<[String; 4]> {
    let chosen = Some(setting("provider")?).filter(|name| name.starts_with("fabric"));
    Ok([
        "shm".to_owned(),
        "verbs".to_owned(),
        chosen.unwrap_or("fabric".to_owned()),
        "tcp".to_owned(),
    ])
}

/// A builder whose endpoints leave no trace file or statistics.
fn builder(provider: &str) -> Builder {
    Builder::new().set("provider", provider).set("trace", "none").set("statistics", "no")
}

fn describe(builder: Builder) -> matchwire::Result<ProviderInfo> {
    // It listens only on loopback, and at no port that a job may need.
    Ok(builder.secret("").set("tcp_ports", "any").open()?.providers().remove(0))
}

fn gigabits(rate: Option<u64>) -> String {
    rate.map_or("unknown".to_owned(), |rate| format!("{} Gb/s", rate as f64 / 1e9))
}

fn overview() -> Result<(Value, String)> {
    let mut providers = Vec::new();
    let mut text = "Providers\n".to_owned();
    for name in provider_names()? {
        match describe(builder(&name)) {
            Ok(info) => {
                let rate = info.line_rate().map(|rate| format!(", {}", gigabits(Some(rate))));
                text += &format!(
                    "  {} on {}{}\n",
                    info.name(),
                    info.device(),
                    rate.unwrap_or_default()
                );
                text += &align("    ", info.properties().map(<[&str; 2]>::from))?;
                let properties = Map::from_iter(
                    info.properties().map(|(name, value)| (name.to_owned(), value.into())),
                );
                providers.push(json!({
                    "name": info.name(), "available": true, "device": info.device(),
                    "line_rate": info.line_rate(), "properties": properties,
                }));
            }
            Err(reason) => {
                text += &format!("  {reason}\n");
                providers.push(
                    json!({ "name": name, "available": false, "reason": reason.to_string() }),
                );
            }
        }
    }
    let ports = ports::all();
    text += if ports.is_empty() { "\nRDMA ports: none\n" } else { "\nRDMA ports\n" };
    for port in &ports {
        text += &format!("  {}\n{}", port.name(), align("    ", port.rows())?);
    }
    let [memory, descriptors] = check::limits();
    let word = |limit: Option<u64>, unit, name| {
        limit.map_or("unlimited".to_owned(), |n| format!("{}{name}", n / unit))
    };
    let rows = [
        ["locked memory".to_owned(), word(memory, 1024, " KiB")],
        ["descriptors".to_owned(), word(descriptors, 1, "")],
    ];
    text += &format!("\nLimits\n{}", align("  ", rows)?);
    let value = json!({
        "version": env!("CARGO_PKG_VERSION"), "providers": providers,
        "ports": Vec::from_iter(ports.iter().map(ports::Port::to_json)),
        "limits": { "locked_memory": memory, "descriptors": descriptors },
    });
    Ok((value, text))
}

fn settings() -> Result<(Value, String)> {
    let mut rows = vec![["variable", "value", "origin", "default", "meaning"].map(str::to_owned)];
    let mut values = Vec::new();
    for choice in Builder::new().settings()? {
        let setting = choice.setting();
        let origin = if choice.origin() == Origin::Default { "default" } else { "environment" };
        rows.push(
            [
                &setting.variable(),
                choice.value(),
                origin,
                setting.default_value(),
                setting.meaning(),
            ]
            .map(str::to_owned),
        );
        values.push(json!({
            "name": setting.name(), "variable": setting.variable(), "value": choice.value(), "origin": origin,
            "default": setting.default_value(), "accepts": setting.accepts(), "meaning": setting.meaning(),
        }));
    }
    Ok((json!({ "settings": values }), align("", rows)?))
}

fn algorithms() -> Result<(Value, String)> {
    let values = matchwire::internal::algorithms().map(|(collective, name, when)| json!({ "collective": collective, "name": name, "applies": when }));
    let rows = [("collective", "algorithm", "applies")]
        .into_iter()
        .chain(matchwire::internal::algorithms())
        .map(<[&str; 3]>::from);
    let text = align("", rows)?
        + "\nMATCHWIRE_COLL_ALLREDUCE and its kin choose one, and MATCHWIRE_TUNE=yes finds the fastest.\n";
    Ok((json!({ "algorithms": Vec::from_iter(values) }), text))
}
