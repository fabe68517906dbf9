//! One result, with the way that its bytes took.

use matchwire::{
    Endpoint, Peer,
    insight::{Protocol, Statistics, Traffic},
};
use serde_json::{Map, Value, json};

use super::{
    Case, Options,
    timing::{Spread, Timing},
    units::{self, Unit, rounded},
};

/// The version of the JSON lines. Fields are added without changing it.
pub(super) const FORMAT: u32 = 1;

#[derive(Clone)]
pub(super) struct Outcome {
    pub(super) case: Case,
    /// In the test's unit.
    pub(super) value: f64,
    /// The times of single operations, in nanoseconds.
    pub(super) spread: Option<Spread>,
    /// Operations in flight.
    pub(super) window: usize,
    batches: usize,
    /// The payload bytes that processors copy for one operation, at all of its ends.
    copied: u64,
    pub(super) provider: String,
    pub(super) device: String,
    line_rate: Option<u64>,
    pub(super) protocol: Option<Protocol>,
    /// Whether the ranks outnumber their cores.
    pub(super) is_oversubscribed: bool,
    /// The providers' totals, for each message or operation of this rank.
    per_operation: Vec<(&'static str, f64)>,
}

impl Outcome {
    /// `each` is how many times a step does what the result is the time of, or how many operations it has.
    pub(super) fn new(
        case: Case,
        timing: &Timing,
        (window, each): (usize, usize),
        before: &Statistics,
        ep: &mut Endpoint,
        peers: &[Peer],
    ) -> Self {
        let after = ep.statistics();
        let seconds = timing.seconds_per_step / each as f64;
        let value = match case.test.unit() {
            Unit::Time => seconds * 1e9,
            Unit::Bandwidth => case.arg as f64 / seconds / 1e9,
            Unit::Rate => 1.0 / seconds / 1e6,
            Unit::Share => 100.0 * timing.hidden,
        };
        let weight = |&protocol: &Protocol| {
            let tally =
                if case.test == super::Test::Overlap { Traffic::received } else { Traffic::sent };
            let [old, new] = [before, &after].map(|statistics| tally(statistics.total(), protocol));
            (new.bytes - old.bytes, new.count - old.count)
        };
        let is_one_sided = |protocol: &Protocol| {
            matches!(protocol, Protocol::Direct | Protocol::Device | Protocol::Emulated)
        };
        let protocols = Protocol::ALL
            .iter()
            .copied()
            .filter(|protocol| is_one_sided(protocol) == case.test.is_one_sided());
        let names = Vec::from_iter(peers.iter().filter_map(|&peer| ep.provider(peer)));
        let used =
            Vec::from_iter(ep.providers().into_iter().filter(|info| names.contains(&info.name())));
        let operations = (timing.steps * window as u64) as f64;
        let totals = after
            .providers()
            .zip(before.providers())
            .filter(|((name, _), _)| *name != "registrations");
        Self {
            case,
            value,
            spread: timing.spread.map(|spread| spread.map_times(|time| time * 1e9 / each as f64)),
            window,
            batches: timing.batches,
            copied: timing.copied.div_ceil(each as u64),
            provider: Vec::from_iter(used.iter().map(|info| info.name())).join("+"),
            device: Vec::from_iter(used.iter().map(|info| info.device())).join("+"),
            line_rate: used.iter().find_map(|info| info.line_rate()),
            protocol: protocols.filter(|protocol| weight(protocol).1 > 0).max_by_key(weight),
            is_oversubscribed: false,
            per_operation: totals
                .map(|((name, new), (_, old))| (name, (new - old) as f64 / operations))
                .collect(),
        }
    }

    pub(super) fn unit(&self) -> Unit {
        self.case.test.unit()
    }

    /// The value and the spread, to send to another rank.
    pub(super) fn figures(&self) -> [f64; 6] {
        let Spread { p50, p99, p999, max, samples } = self.spread.unwrap_or_default();
        [self.value, p50, p99, p999, max, samples as f64]
    }

    /// Makes it the result of pairs that ran at once: their total throughput, or their mean time with the
    /// worst of each percentile.
    pub(super) fn pool(&mut self, all: &[[f64; 6]]) {
        let column = |at: usize| all.iter().map(move |figures| figures[at]);
        self.value =
            column(0).sum::<f64>() / if self.case.test.streams() { 1.0 } else { all.len() as f64 };
        let [p50, p99, p999, max] = [1, 2, 3, 4].map(|at| column(at).fold(0.0, f64::max));
        let samples = column(5).sum::<f64>() as u64;
        self.spread = self.spread.map(|_| Spread { p50, p99, p999, max, samples });
    }

    pub(super) fn gigabits(&self) -> Option<f64> {
        (self.unit() == Unit::Bandwidth).then_some(8.0 * self.value)
    }

    /// Of the first pair's port, which carries as much again in the other direction.
    pub(super) fn share_of_line(&self, options: &Options) -> Option<f64> {
        Some(self.gigabits()? * 1e9 / self.line_rate? as f64 / if options.both { 2.0 } else { 1.0 })
    }

    pub(super) fn to_json(&self, options: &Options, ranks: usize) -> Value {
        let spread = self.spread.map(|spread| spread.map_times(rounded));
        let each = self
            .per_operation
            .iter()
            .map(|&(name, each)| (name.to_owned(), json!((each * 1e3).round() / 1e3)));
        json!({
            "test": units::name(self.case.test), "arg": self.case.arg, "ranks": ranks,
            "value": rounded(self.value), "unit": self.unit().symbol(),
            "p50": spread.map(|spread| spread.p50), "p99": spread.map(|spread| spread.p99),
            "p99.9": spread.map(|spread| spread.p999), "max": spread.map(|spread| spread.max),
            "samples": spread.map(|spread| spread.samples),
            "gigabits": self.gigabits().map(rounded), "share_of_line": self.share_of_line(options).map(rounded),
            "provider": self.provider, "device": self.device, "protocol": self.protocol.map(|protocol| protocol.to_string()),
            "memory": units::name(self.case.memory), "verified": options.verify,
            "rewritten": options.rewrite && self.case.test.has_source(),
            "emulated": self.protocol == Some(Protocol::Emulated), "oversubscribed": self.is_oversubscribed,
            "window": self.window, "both": options.both, "pairs": options.pairs, "threads": options.threads,
            "batches": self.batches, "per_operation": Map::from_iter(each), "format": FORMAT,
            "copied": self.copied,
        })
    }
}
