//! Checks and measures one provider after another, each on a fresh pair of endpoints.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Parser;
use matchwire::{Builder, Endpoint, Peer, insight::Protocol};
use serde_json::{Map, Value, json};

use super::{Partner, file::ReportFile, machine, messages};
use crate::{Arguments, Command, bench};

/// The step that is no benchmark.
const MESSAGES: &str = "messages";
/// The arguments of `matchwire bench` with which every byte is checked.
const CHECKS: [&str; 7] = [
    MESSAGES,
    "bandwidth 4k,256k --window 16 --verify",
    "put,get 8,3000,1M --verify",
    "put,get 1M --memory registered --verify",
    "put-latency 8 --verify",
    "fetch-add 4,8 --verify",
    "acc-strided 64k --verify",
];
const CHECK_DURATION: Duration = Duration::from_millis(10);
/// The arguments of `matchwire bench` for the steps that are timed.
const FIGURES: [&str; 6] = [
    "latency 8,4k,64k,1M",
    "rate 8",
    "bandwidth 4k,64k,1M --window 16",
    "bandwidth,put-bandwidth,get-bandwidth 1M --window 16 --memory registered",
    "put,get 8",
    "fetch-add 8",
];

/// Tries what the settings choose, and then each other network provider that both nodes have.
pub(super) fn run_all(
    partner: &mut Partner,
    nodes: &[Value],
    duration: Duration,
    file: &mut ReportFile,
) -> Result<()> {
    let chosen =
        Trial { partner, file, name: "the default", builder: Builder::new() }.run(duration)?;
    for name in ["verbs", "fabric", "tcp"] {
        let is_new = chosen.is_none_or(|chosen| !chosen.starts_with(name));
        if is_new && nodes.iter().all(|node| machine::has_provider(node, name)) {
            Trial { partner, file, name, builder: Builder::new().set("provider", name) }
                .run(duration)?;
        }
    }
    Ok(())
}

struct Trial<'a> {
    partner: &'a mut Partner,
    file: &'a mut ReportFile,
    name: &'static str,
    builder: Builder,
}

fn take_step(
    ep: &mut Endpoint,
    other: Peer,
    leads: bool,
    step: &str,
    duration: Duration,
) -> Result<Vec<Value>> {
    if step == MESSAGES {
        return messages::check(ep, other, leads).map(|()| Vec::new());
    }
    let line = format!("matchwire bench {step} --duration {}us", duration.as_micros());
    let Command::Bench(options) = Arguments::try_parse_from(line.split(' '))?.command else {
        bail!("{step} is no benchmark")
    };
    bench::between(&options, ep, other, leads)
}

/// What an endpoint has chosen, and how many operations it has sent and received by each protocol.
fn describe(ep: &mut Endpoint, other: Peer) -> Value {
    let info = ep.providers().into_iter().find(|info| Some(info.name()) == ep.provider(other));
    let statistics = ep.statistics();
    let count = |protocol| {
        statistics.total().sent(protocol).count + statistics.total().received(protocol).count
    };
    let protocols =
        Protocol::ALL.iter().map(|&protocol| (protocol.to_string(), count(protocol).into()));
    let properties = info
        .iter()
        .flat_map(|info| info.properties())
        .map(|(name, value)| (name.to_owned(), value.into()));
    json!({
        "name": info.as_ref().map(|info| info.name()), "device": info.as_ref().map(|info| info.device()),
        "line_rate": info.as_ref().and_then(|info| info.line_rate()), "properties": Map::from_iter(properties),
        "protocols": Map::from_iter(protocols),
        "counters": Map::from_iter(statistics.providers().map(|(name, count)| (name.to_owned(), count.into()))),
    })
}

impl Trial<'_> {
    /// Tells the other rank how a step has gone, notes the failures of both, and returns whether there were none.
    fn settle<T>(&mut self, step: &str, outcome: &Result<T>) -> Result<bool> {
        let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        let own = error.as_deref().unwrap_or("no error");
        let errors = self.partner.swap_json(&error.as_deref().into());
        let errors = errors.with_context(|| format!("{step} with {} had {own} here", self.name))?;
        for (side, error) in ["first", "second"].into_iter().zip(&errors) {
            if let Some(error) = error.as_str() {
                self.file.fail(format!("{step} with {}, on the {side} node: {error}", self.name));
            }
        }
        Ok(errors.iter().all(Value::is_null))
    }

    /// Opens an endpoint on each node and connects the two, unless either fails.
    fn connect(&mut self) -> Result<Option<(Endpoint, Peer)>> {
        self.file.begin(&format!("connecting with {}", self.name))?;
        let rank = usize::from(!self.partner.leads);
        let allgather = |own: &[u8]| self.partner.swap(own).map(|both| both.concat());
        let joined =
            self.builder.clone().init_with(rank, 2, allgather).and_then(|(mut ep, world)| {
                ep.barrier(&world)?;
                Ok((ep, world.peer(1 - rank)))
            });
        let joined = joined.map_err(anyhow::Error::from);
        let has_connected = self.settle("connecting", &joined)?;
        Ok(joined.ok().filter(|_| has_connected))
    }

    /// Returns the name of the provider, if it connected. A step that fails costs only itself.
    fn run(mut self, duration: Duration) -> Result<Option<&'static str>> {
        let Some((mut ep, mut other)) = self.connect()? else { return Ok(None) };
        let provider = ep.provider(other);
        let checks = CHECKS.map(|step| (step, true));
        for (step, is_check) in checks.into_iter().chain(FIGURES.map(|step| (step, false))) {
            self.file.begin(&format!("{step} with {}", self.name))?;
            let duration = if is_check { CHECK_DURATION } else { duration };
            let outcome = take_step(&mut ep, other, self.partner.leads, step, duration);
            if outcome.is_err() {
                // The other rank may be waiting for this one.
                let _ = ep.disconnect(other);
            }
            if !self.settle(step, &outcome)? {
                let _ = ep.disconnect(other);
                drop(ep);
                let Some(fresh) = self.connect()? else { return Ok(provider) };
                (ep, other) = fresh;
            } else if is_check {
                self.file.add("checks", json!({ "provider": provider, "check": step }));
            } else {
                outcome?.into_iter().for_each(|result| self.file.add("results", result));
            }
        }
        let ends = self.partner.swap_json(&describe(&mut ep, other))?;
        self.file.add("providers", json!({ "asked_for": self.name, "ends": ends }));
        Ok(provider)
    }
}
