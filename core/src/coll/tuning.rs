//! Self-tuning: a group's first calls of each class try every algorithm, and all ranks keep the fastest.

use std::time::Duration;

use hashbrown::HashMap;

use crate::{
    algorithm::{Algorithm, Case},
    setup::Host,
};

/// The cost of a candidate that a rank does not remember as the best.
const UNKNOWN: u64 = 1;

enum Trial {
    /// The ranks are comparing what they remember.
    Recalling,
    /// The calls so far, and each candidate's times.
    Trying {
        calls: usize,
        times: Vec<Vec<Duration>>,
    },
    Chosen(Algorithm),
}

pub(super) enum Verdict {
    Use(Algorithm),
    /// Use it, and tell `record` how long that took.
    Time(Algorithm),
    /// Add up these costs of the candidates over all ranks, and give them to `settle`.
    Pool(Vec<u64>),
}

/// One group's trials, by class.
#[derive(Default)]
pub(super) struct Trials(HashMap<Case, Trial>);

impl Case {
    fn class(&self) -> Self {
        Self { bytes: self.bytes.checked_ilog2().map_or(0, |bits| 1 << bits), ..*self }
    }

    fn candidates(&self) -> Vec<Algorithm> {
        self.kind.algorithms().iter().copied().filter(|algorithm| algorithm.applies(self)).collect()
    }

    /// How many calls in a row try each candidate. The first ones also pay for its connections.
    fn tries(&self) -> usize {
        if self.bytes <= 16 << 10 { 32 } else { 8 }
    }

    /// Its name in a tuning file.
    fn label(&self) -> String {
        let Self { kind, bytes, ranks, nodes, commutes, has_counts, may_group } = self.class();
        let marks = [(!commutes, " ordered"), (has_counts, " counts"), (!may_group, " scattered")];
        let marks: String =
            marks.into_iter().filter_map(|(applies, mark)| applies.then_some(mark)).collect();
        format!("{} ranks={ranks} nodes={nodes} bytes={bytes}{marks}", kind.name())
    }
}

impl Trials {
    /// What the group's next call of this case is to do.
    pub(super) fn next(&mut self, case: &Case, host: &dyn Host) -> Verdict {
        match self.0.entry(case.class()).or_insert(Trial::Recalling) {
            Trial::Chosen(algorithm) => Verdict::Use(*algorithm),
            Trial::Recalling => {
                let known = host.recall(&case.label());
                Verdict::Pool(
                    case.candidates()
                        .iter()
                        .map(|algorithm| if known == Some(algorithm.name()) { 0 } else { UNKNOWN })
                        .collect(),
                )
            }
            Trial::Trying { calls, times } if *calls < times.len() * case.class().tries() => {
                *calls += 1;
                Verdict::Time(case.candidates()[(*calls - 1) / case.class().tries()])
            }
            Trial::Trying { times, .. } => {
                let median = |times: &mut Vec<Duration>| {
                    times.sort_unstable();
                    times.get(times.len() / 2).map_or(0, |time| time.as_nanos().min(1 << 39) as u64)
                };
                Verdict::Pool(times.iter_mut().map(median).collect())
            }
        }
    }

    pub(super) fn record(&mut self, case: &Case, algorithm: Algorithm, time: Duration) {
        let place = case.candidates().iter().position(|&candidate| candidate == algorithm);
        if let (Some(Trial::Trying { times, .. }), Some(place)) =
            (self.0.get_mut(&case.class()), place)
        {
            times[place].push(time);
        }
    }

    /// Takes the sums that every rank has. A new choice goes to `host`, on a rank that keeps the file.
    pub(super) fn settle(&mut self, case: &Case, costs: &[u64], host: Option<&mut dyn Host>) {
        let candidates = case.candidates();
        let (&least, &best) = costs
            .iter()
            .zip(&candidates)
            .min_by_key(|&(cost, _)| cost)
            .expect("one always applies");
        let was_recalling = matches!(self.0.get(&case.class()), Some(Trial::Recalling));
        let trial = if was_recalling && least > 0 {
            Trial::Trying { calls: 0, times: vec![vec![]; candidates.len()] }
        } else {
            Trial::Chosen(best)
        };
        self.0.insert(case.class(), trial);
        if let Some(host) = host.filter(|_| !was_recalling) {
            host.remember(&case.label(), best.name());
        }
    }
}
