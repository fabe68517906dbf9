//! `matchwire bench`: the job that measures. It uses only the public API.

mod all_pairs;
mod allocator;
mod case;
mod collective;
mod crew;
mod judge;
mod memory;
mod one_sided;
mod options;
mod outcome;
mod overlap;
mod pair;
mod plot;
mod remote;
mod report;
mod timing;
mod units;

use std::{ffi::OsString, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use matchwire::{Endpoint, ErrorKind, Group, Match, Peer};

use crate::run;
use case::{Case, Test};
use collective::Team;
use crew::{Crew, Seat};
pub use options::{EXAMPLES, Options};
use report::Report;
pub use units::time;

const FINISHED_TAG: u64 = 9;
/// How long a rank gives the first to turn out to be the cause of an error.
const SETTLE: Duration = Duration::from_millis(50);

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn main(options: &Options) -> Result<u8> {
    if let Some(place) = &options.listen {
        return remote::serve(options, place);
    }
    let cases = options.cases()?;
    if let Some(place) = &options.connect {
        return remote::measure(options, place, &cases);
    }
    if matchwire::is_launched() {
        let (mut ep, world) = options.builder().init()?;
        return match take_part(options, &cases, &mut ep, &world) {
            Err(error) if follows_from_first(&error, &mut ep, &world) => Ok(1),
            outcome => outcome,
        };
    }
    // A bad setting or file is reported once here, and not by every rank.
    options.builder().check()?;
    judge::Judge::new(options, &cases)?;
    relaunch(options.ranks.unwrap_or(2 * options.pairs), judge::MISSED)
}

/// Runs this command again as a job. A rank that exits with the status `explained` has said why.
pub fn relaunch(ranks: u32, explained: u8) -> Result<u8> {
    let program = std::env::current_exe().context("cannot find this program's own file")?;
    let command: Vec<OsString> =
        [program.into()].into_iter().chain(std::env::args_os().skip(1)).collect();
    run::launch(&run::Options { ranks, explained: Some(explained), command, ..Default::default() })
}

/// Takes one side of the tests that `options` name, and returns each result's JSON.
pub fn between(
    options: &Options,
    ep: &mut Endpoint,
    other: Peer,
    leads: bool,
) -> Result<Vec<serde_json::Value>> {
    let mut pair = pair::Pair::new(ep, other, leads, options);
    options.cases()?.into_iter().map(|case| Ok(pair.measure(case)?.to_json(options, 2))).collect()
}

/// Whether the first rank has gone, in which case that or its launcher says why.
fn follows_from_first(error: &anyhow::Error, ep: &mut Endpoint, world: &Group) -> bool {
    let is_loss = |error: &matchwire::Error| {
        matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::GroupFailed)
    };
    world.rank() != 0
        && error.downcast_ref().is_some_and(is_loss)
        && ep
            .probe_timeout(Match::tag(u64::MAX).from(world.peer(0)), SETTLE)
            .is_err_and(|error| is_loss(&error))
}

fn take_part(options: &Options, cases: &[Case], ep: &mut Endpoint, world: &Group) -> Result<u8> {
    let rank = world.rank();
    let size = world.size();
    let pairs = options.pairs as usize;
    ensure!(size >= 2, "a benchmark needs 2 ranks, and the launcher started 1");
    ensure!(
        pairs == 1 || size == 2 * pairs,
        "{pairs} pairs need {} ranks, and there are {size}",
        2 * pairs
    );
    if let Some(ranks) = options.ranks.filter(|&ranks| ranks as usize != size) {
        bail!("--ranks is {ranks}, but the launcher started {size}");
    }
    if options.all_pairs {
        return all_pairs::run(options, cases[0], ep, world);
    }
    let (collectives, others): (Vec<_>, Vec<_>) =
        cases.iter().partition(|case| case.test.is_collective());
    let mut report = (rank == 0).then(|| Report::new(options, cases, size)).transpose()?;
    if !others.is_empty() {
        // The other ranks send nothing meanwhile, so those that are measured have only each other.
        let seat = |world: &Group| {
            let other = world.peer((rank + pairs) % (2 * pairs));
            (rank < 2 * pairs).then(|| Seat {
                other,
                leads: rank < pairs,
                pairs: (pairs > 1).then(|| world.clone()),
            })
        };
        let open = |thread| {
            Ok(options.builder().index(thread).init().map(|(ep, world)| (ep, seat(&world)))?)
        };
        Crew::run(options, &others, (ep, seat(world)), open, report.as_mut())?;
        if rank == 0 {
            (2 * pairs..size)
                .try_for_each(|idle| ep.send(world.peer(idle), FINISHED_TAG, &[0u8; 0]))?;
        } else if rank >= 2 * pairs {
            ep.recv(Match::tag(FINISHED_TAG).from(world.peer(0)), &mut [0u8; 0])?;
        }
    }
    let Options { verify, rewrite, .. } = *options;
    let mut team = Team { ep, world, verify, rewrite, method: options.method() };
    for case in collectives {
        let outcome = team.measure(case)?;
        report.iter_mut().try_for_each(|report| report.add(outcome.clone()))?;
        // No rank leaves while the first is looking at its connections.
        team.ep.barrier(world)?;
    }
    report.map_or(Ok(0), Report::finish)
}
