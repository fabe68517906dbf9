//! `matchwire report`: two ranks try every provider between their nodes, and the first writes what they find.
//!
//! The two talk over `tcp`, so that a provider which fails cannot keep its failure from being written.

mod file;
mod machine;
mod messages;
mod trial;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use clap::Args;
use matchwire::{Builder, Endpoint, Group, Match, Op, Peer};
use serde_json::{Value, json};

use crate::{bench, print};
use file::ReportFile;

pub const EXAMPLES: &str = "\
Examples:
  srun -N 2 matchwire report                  Under Slurm
  mpirun -n 2 --map-by node matchwire report  Under Open MPI's launcher
  matchwire report --output one.json          On this machine alone

The exit status is 3 if anything failed. The file has host names and addresses, and no secret.";

/// The exit status of a report that lists a failure.
const FAILED: u8 = 3;
const TAG: u64 = 1;

#[derive(Args)]
pub struct Options {
    /// The file to write, on the first rank's node
    #[arg(short, long, value_name = "FILE", default_value = "matchwire-report.json")]
    output: PathBuf,
    /// How long to time each result for
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = bench::time)]
    duration: std::time::Duration,
}

/// One of the two ranks' end of their talk.
struct Partner {
    ep: Endpoint,
    other: Peer,
    leads: bool,
}

impl Partner {
    /// Returns the first rank's bytes and then the second's.
    fn swap(&mut self, ours: &[u8]) -> matchwire::Result<[Vec<u8>; 2]> {
        let from = Match::tag(TAG).from(self.other);
        if self.leads {
            self.ep.send(self.other, TAG, ours)?;
            return Ok([ours.to_vec(), self.ep.recv_vec(from)?.0]);
        }
        let theirs = self.ep.recv_vec(from)?.0;
        self.ep.send(self.other, TAG, ours)?;
        Ok([theirs, ours.to_vec()])
    }

    fn swap_json(&mut self, ours: &Value) -> Result<[Value; 2]> {
        let [first, second] = self.swap(ours.to_string().as_bytes())?;
        Ok([serde_json::from_slice(&first)?, serde_json::from_slice(&second)?])
    }
}

pub fn main(options: &Options) -> Result<u8> {
    if !matchwire::is_launched() {
        Builder::new().check()?;
        return bench::relaunch(2, FAILED);
    }
    let mut file = ReportFile::new(options.output.clone());
    let (ep, world) = match Builder::new().set("provider", "tcp").set("wait", "sleep").init() {
        Ok(joined) => joined,
        Err(error) => {
            file.add("nodes", machine::describe());
            return finish(file, Err(error.into()));
        }
    };
    let is_first = world.rank() == 0;
    match take_part(options, ep, &world, &mut file) {
        outcome if is_first => finish(file, outcome),
        outcome => outcome.map(|()| 0),
    }
}

fn finish(mut file: ReportFile, outcome: Result<()>) -> Result<u8> {
    if let Err(error) = &outcome {
        file.fail(format!("{error:#}"));
    }
    print(file.finish(outcome.is_ok())?)?;
    Ok(if file.has_failures() { FAILED } else { 0 })
}

/// The first rank on another node than the first rank's, or else the last rank.
fn second_rank(ep: &mut Endpoint, world: &Group) -> Result<usize> {
    let mut hasher = DefaultHasher::new();
    (bench::host_name(), std::env::var_os("MATCHWIRE_NODE")).hash(&mut hasher);
    let mut nodes = vec![hasher.finish(); world.size()];
    ep.run(Op::allgather(world, &mut nodes)).0?;
    Ok(nodes.iter().position(|&node| node != nodes[0]).unwrap_or(world.size() - 1))
}

fn take_part(
    options: &Options,
    mut ep: Endpoint,
    world: &Group,
    file: &mut ReportFile,
) -> Result<()> {
    if world.rank() == 0 {
        file.keep()?;
    }
    ensure!(world.size() >= 2, "a report needs 2 ranks, and the launcher started 1");
    file.begin("joining the job")?;
    let second = second_rank(&mut ep, world)?;
    if ![0, second].contains(&world.rank()) {
        return Ok(());
    }
    let leads = world.rank() == 0;
    let mut partner = Partner { ep, other: world.peer(if leads { second } else { 0 }), leads };
    file.set("ranks", json!([0, second]));
    file.begin("describing the nodes")?;
    let nodes = partner.swap_json(&machine::describe())?;
    for node in &nodes {
        machine::problems(node).for_each(|problem| file.fail(problem));
        file.add("nodes", node.clone());
    }
    trial::run_all(&mut partner, &nodes, options.duration, file)
}
