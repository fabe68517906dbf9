//! `--all-pairs`: one test between every two nodes, and which of them stand out.

use anyhow::Result;
use matchwire::{Endpoint, Group, Op, Reduce};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Case, Options, collective,
    judge::Judge,
    outcome::FORMAT,
    pair::Pair,
    plot, report,
    units::{self, Unit},
};
use crate::{print, table::align};

/// A host stands out when its links are this many times as bad as those between the others.
const OUTLYING: f64 = 1.5;
/// With more hosts than this, the matrix is left to the plot.
const MATRIX: usize = 10;
const NAME: usize = 64;

/// How one host's links compare with those of the others.
pub(super) struct Standing {
    /// An index into [`Matrix::hosts`].
    pub(super) host: usize,
    /// The median of the host's links.
    median: f64,
    /// How many times as bad `median` is as the median host's.
    ratio: f64,
}

/// The result between two hosts, which are indices into [`Matrix::hosts`].
#[derive(Serialize, Deserialize)]
struct PairResult {
    from: usize,
    to: usize,
    /// The result's line of JSON.
    line: Value,
}

/// The results between every two hosts.
pub(super) struct Matrix {
    pub(super) hosts: Vec<String>,
    pub(super) unit: Unit,
    values: Vec<f64>,
}

impl Matrix {
    pub(super) fn get(&self, a: usize, b: usize) -> Option<f64> {
        (a != b).then(|| self.values[a.min(b) * self.hosts.len() + a.max(b)])
    }

    /// Of two in the middle, the better.
    fn median(&self, values: impl Iterator<Item = f64>) -> Option<f64> {
        let mut values = Vec::from_iter(values);
        let middle = values.len().checked_sub(1)? / 2;
        let order = |a: &f64, b: &f64| {
            if self.unit == Unit::Time { a.total_cmp(b) } else { b.total_cmp(a) }
        };
        Some(*values.select_nth_unstable_by(middle, order).1)
    }

    /// Each host's standing, worst first.
    pub(super) fn standings(&self) -> Vec<Standing> {
        let all = 0..self.hosts.len();
        let own = Vec::from_iter(
            all.clone().filter_map(|a| self.median(all.clone().filter_map(|b| self.get(a, b)))),
        );
        let usual = self.median(own.iter().copied()).unwrap_or_default();
        let mut standings = Vec::from_iter(all.zip(own).map(|(host, median)| Standing {
            host,
            median,
            ratio: self.unit.badness(median, usual),
        }));
        standings.sort_by(|a, b| b.ratio.total_cmp(&a.ratio));
        standings
    }

    pub(super) fn outliers(&self) -> Vec<Standing> {
        self.standings().into_iter().filter(|standing| standing.ratio >= OUTLYING).collect()
    }

    fn to_text(&self) -> Result<String> {
        let count = self.hosts.len();
        let mut text = String::new();
        if count <= MATRIX {
            let cell = |a, b| self.get(a, b).map_or("-".to_owned(), |value| self.unit.show(value));
            let rows = (0..count).map(|a| {
                Vec::from_iter(
                    [self.hosts[a].clone()].into_iter().chain((0..count).map(|b| cell(a, b))),
                )
            });
            text =
                align("", [[&[String::new()], &self.hosts[..]].concat()].into_iter().chain(rows))?
                    + "\n";
        }
        let rows = self.standings().into_iter().map(|Standing { host, median, ratio }| {
            [self.hosts[host].clone(), self.unit.show(median), format!("{ratio:.2}")]
        });
        text += &align(
            "",
            [["host", "median", "times as slow as usual"].map(str::to_owned)]
                .into_iter()
                .chain(rows),
        )?;
        text += "\n";
        for Standing { host, ratio, .. } in self.outliers() {
            text += &format!(
                "{} stands out: its links are {} times as slow as usual\n",
                self.hosts[host],
                units::digits(ratio)
            );
        }
        if self.outliers().is_empty() {
            text += if count < 3 {
                "It takes three hosts for one to stand out\n"
            } else {
                "No host stands out\n"
            };
        }
        Ok(text)
    }
}

/// Rounds in which every two hosts meet once, and none has two partners.
fn rounds(hosts: usize) -> Vec<Vec<[usize; 2]>> {
    let ring = (hosts + hosts % 2) - 1;
    let round = |turn: usize| {
        let others =
            (1..=ring / 2).map(move |step| [(turn + step) % ring, (turn + ring - step) % ring]);
        let pairs = others.chain([[turn, ring]]).map(|[a, b]| [a.min(b), a.max(b)]);
        pairs.filter(|pair| pair[1] < hosts).collect()
    };
    (0..ring).map(round).collect()
}

/// Each member's host, with its rank where hosts repeat.
fn names(ep: &mut Endpoint, group: &Group, world: &Group) -> Result<Vec<String>> {
    let mut own = super::host_name().into_bytes();
    let mut all = vec![0u8; NAME * group.size()];
    own.resize(NAME, 0);
    ep.run(Op::allgather(group, &mut all).source(&own)).0?;
    let hosts = Vec::from_iter(
        all.chunks(NAME).map(|name| String::from_utf8_lossy(name).replace(char::is_control, "")),
    );
    let repeat = std::collections::HashSet::<&String>::from_iter(&hosts).len() < hosts.len();
    let rank = |member| world.rank_of(group.peer(member)).unwrap_or(member);
    Ok(hosts
        .iter()
        .enumerate()
        .map(
            |(member, host)| {
                if repeat { format!("{host} rank {}", rank(member)) } else { host.clone() }
            },
        )
        .collect())
}

pub(super) fn run(options: &Options, case: Case, ep: &mut Endpoint, world: &Group) -> Result<u8> {
    let is_crowded = collective::is_oversubscribed(ep, world)?;
    let is_one_node = ep.node_group(world)?.size() == world.size();
    let group = if is_one_node { Some(world.clone()) } else { ep.leader_group(world)? };
    let status = group.map_or(Ok(0), |group| {
        let hosts = names(ep, &group, world)?;
        // Pairs that share a machine would disturb each other.
        let is_serial =
            is_crowded || is_one_node || hosts.iter().any(|host| host.contains(" rank "));
        survey(options, case, ep, &group, hosts, is_serial)
    })?;
    ep.barrier(world)?;
    Ok(status)
}

fn survey(
    options: &Options,
    case: Case,
    ep: &mut Endpoint,
    group: &Group,
    hosts: Vec<String>,
    is_serial: bool,
) -> Result<u8> {
    let me = group.rank();
    let count = group.size();
    let rounds = if is_serial {
        rounds(count).concat().into_iter().map(|pair| vec![pair]).collect()
    } else {
        rounds(count)
    };
    let mut judge = Judge::new(options, &[case])?;
    let mut file = None;
    let mut bar = indicatif::ProgressBar::hidden();
    if me == 0 {
        (file, bar) = (plot::File::open(options)?, report::progress_bar(rounds.len())?);
    }
    let mut lines = String::new();
    for round in rounds {
        ep.barrier(group)?;
        if let Some(&[a, b]) = round.iter().find(|pair| pair.contains(&me)) {
            let outcome = Pair::new(ep, group.peer(a + b - me), me == a, options).measure(case)?;
            let mut line = outcome.to_json(options, count);
            (line["from"], line["to"]) = (hosts[a].clone().into(), hosts[b].clone().into());
            lines.extend(
                (me == a).then(|| format!("{}\n", json!(PairResult { from: a, to: b, line }))),
            );
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    let mut lengths = vec![0u64; count];
    lengths[me] = lines.len() as u64;
    ep.allreduce(group, &mut lengths, Reduce::Sum)?;
    let lengths = Vec::from_iter(lengths.into_iter().map(|len| len as usize));
    let mut all = vec![0u8; if me == 0 { lengths.iter().sum() } else { 0 }];
    ep.run(Op::gather(group, 0, &mut all).counts(&lengths).source(lines.as_bytes())).0?;
    if me != 0 {
        return Ok(0);
    }

    let mut results = serde_json::Deserializer::from_slice(&all)
        .into_iter()
        .collect::<Result<Vec<PairResult>, _>>()?;
    results.sort_by_key(|result| (result.from, result.to));
    let mut matrix = Matrix { hosts, unit: case.test.unit(), values: vec![0.0; count * count] };
    for PairResult { from, to, line } in &results {
        matrix.values[from * count + to] = line["value"].as_f64().unwrap_or_default();
        judge.weigh(
            &format!(
                "{} between {} and {}",
                report::title(case),
                matrix.hosts[*from],
                matrix.hosts[*to]
            ),
            matrix.unit,
            line,
        );
    }
    let way = |line: &Value| {
        ["provider", "device", "protocol"]
            .map(|field| line[field].as_str().unwrap_or_default().to_owned())
    };
    let ways =
        std::collections::BTreeSet::from_iter(results.iter().map(|result| way(&result.line)));
    let ways = Vec::from_iter(
        ways.iter()
            .map(|[provider, device, protocol]| format!("{provider} on {device} ({protocol})")),
    );
    let title = format!("{} over {}", report::title(case), ways.join(", "));
    match &options.output {
        output if output.json => {
            let outliers = matrix.outliers().into_iter().map(|Standing { host, median, ratio }| json!({ "host": matrix.hosts[host], "value": median, "ratio": units::rounded(ratio) }));
            let last = json!({ "outliers": Vec::from_iter(outliers), "format": FORMAT });
            results
                .iter()
                .map(|result| &result.line)
                .chain([&last])
                .try_for_each(|line| print(format!("{line}\n")))?;
        }
        output if output.csv => results
            .iter()
            .enumerate()
            .try_for_each(|(at, result)| print(report::csv(&result.line, at == 0)?))?,
        _ => print(format!("{title}\n\n{}", matrix.to_text()?))?,
    }
    file.map(|file| file.write(&plot::heat_map(&matrix, &title)?)).transpose()?;
    judge.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_two_hosts_meet_once_and_none_twice_in_a_round() {
        for hosts in 2..20 {
            let rounds = rounds(hosts);
            let mut met = Vec::new();
            for round in &rounds {
                assert_eq!(
                    std::collections::HashSet::<&usize>::from_iter(round.as_flattened()).len(),
                    2 * round.len()
                );
                met.extend(round.iter().copied());
            }
            met.sort_unstable();
            assert!(
                rounds.len() <= hosts
                    && met
                        .into_iter()
                        .eq((0..hosts).flat_map(|a| (a + 1..hosts).map(move |b| [a, b])))
            );
        }
    }

    #[test]
    fn only_a_host_whose_links_are_all_slow_stands_out() {
        for (unit, bad) in [(Unit::Time, 30.0), (Unit::Bandwidth, 3.0)] {
            for count in 3..8 {
                let outliers = |is_slow: fn(usize, usize) -> bool| {
                    let values = (0..count * count)
                        .map(|at| if is_slow(at / count, at % count) { bad } else { 10.0 })
                        .collect();
                    let matrix = Matrix { hosts: vec![String::new(); count], unit, values };
                    Vec::from_iter(matrix.outliers().into_iter().map(|outlier| outlier.host))
                };
                assert_eq!(outliers(|a, b| a == 1 || b == 1), [1]);
                assert_eq!(outliers(|a, b| (a, b) == (0, 2)), [0; 0]);
            }
        }
    }
}
