//! Self-tuning: a group's first calls of each class try every algorithm, and all ranks keep the fastest.

use std::time::Duration;

use hashbrown::HashMap;

use crate::{
    algorithm::{Algorithm, Case},
    setup::Host,
};

/// The cost of a candidate that a rank does not remember as the best.
const UNKNOWN: u64 = 1;

/// The candidates take this many turns each, so that a slow spell of the machine does not count against one alone. The
/// first turn also pays for connections and for fresh pages.
const ROUNDS: usize = 4;

enum Trial {
    /// The ranks are comparing what they remember.
    Recalling,
    /// The calls so far, and each candidate's times in the order of its calls.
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

    /// How many calls in a row make one turn of a candidate.
    fn turn(&self) -> usize {
        if self.bytes <= 1 << 20 { 8 } else { 3 }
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

/// The nanoseconds of a candidate's median turn.
///
/// A turn's calls are added up: where ranks share a core, most calls are short and a few take all the waiting. The
/// first call is left out, since it waits for ranks that are still busy with the previous candidate.
fn typical_turn(times: &[Duration], turn: usize) -> u64 {
    let mut turns: Vec<Duration> =
        times.chunks(turn).map(|calls| calls[1..].iter().sum()).collect();
    turns.sort_unstable();
    let median = turns.get(turns.len().saturating_sub(1) / 2);
    // The sum over all ranks must not overflow.
    median.map_or(0, |time| time.as_nanos().min(1 << 39) as u64)
}

impl Trials {
    /// What the group's next call of this case is to do.
    pub(super) fn next(&mut self, case: &Case, host: &dyn Host) -> Verdict {
        let class = case.class();
        match self.0.entry(class).or_insert(Trial::Recalling) {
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
            Trial::Trying { calls, times } if *calls < ROUNDS * times.len() * class.turn() => {
                let candidate = *calls / class.turn() % times.len();
                *calls += 1;
                Verdict::Time(case.candidates()[candidate])
            }
            Trial::Trying { times, .. } => {
                Verdict::Pool(times.iter().map(|times| typical_turn(times, class.turn())).collect())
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

#[cfg(test)]
mod tests {
    use super::*;

    fn cost(turns: [[u64; 4]; ROUNDS]) -> u64 {
        let times = Vec::from_iter(turns.as_flattened().iter().copied().map(Duration::from_nanos));
        typical_turn(&times, 4)
    }

    #[test]
    fn a_few_long_calls_in_every_turn_count_in_full() {
        assert!(cost([[1, 1, 1, 90]; ROUNDS]) > cost([[20; 4]; ROUNDS]));
    }

    #[test]
    fn a_cold_start_a_slow_spell_and_the_previous_candidate_cost_nothing() {
        assert_eq!(cost([[900; 4], [500, 10, 10, 10], [70; 4], [500, 10, 10, 10]]), 30);
    }
}
