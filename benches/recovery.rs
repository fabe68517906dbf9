//! What recovery costs: the time from a kill to the first allreduce of the survivors, and an agreement beside an
//! allreduce. Each is a real job of this same program. The words of a command that starts `recovery.c` with 8 ranks
//! may follow, and it then takes turns with this.

use std::{
    process::Command,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use matchwire::{Endpoint, Group, Reduce};
use rustix::process::{Signal, getpid, kill_process};

const RANKS: usize = 8;
/// Each rank is the victim as often.
const KILLS: usize = 5 * RANKS;
const WARM_UP: usize = 200;
const TURNS: usize = 101;
const BATCH: u32 = 500;

fn main() -> Result<()> {
    let arguments =
        Vec::from_iter(std::env::args().skip(1).filter(|argument| argument != "--bench"));
    if matchwire::is_launched() {
        let (mut ep, world) = matchwire::init()?;
        return match arguments.first() {
            Some(victim) => recover(&mut ep, &world, victim.parse()?),
            None => agree_beside_allreduce(&mut ep, &world),
        };
    }
    let mut times = [Vec::new(), Vec::new()];
    for victim in (0..KILLS).map(|kill| (kill % RANKS).to_string()) {
        times[0].extend(time_recovery(job(RANKS)?.arg(&victim))?);
        if let [program, words @ ..] = &arguments[..] {
            times[1].extend(time_recovery(Command::new(program).args(words).arg(&victim))?);
        }
    }
    ensure!(times[0].len() == KILLS, "some job did not recover");
    ensure!(arguments.is_empty() || !times[1].is_empty(), "the other library never recovered");
    for (name, times) in
        ["matchwire", "the other"].into_iter().zip(times).filter(|(_, times)| !times.is_empty())
    {
        let count = times.len();
        let worst = times.iter().copied().fold(0.0, f64::max);
        println!(
            "{name} recovers from {count} of {KILLS} kills, in {:.2} ms (median), {worst:.2} ms at worst",
            median(times)
        );
    }
    for ranks in [2, RANKS] {
        ensure!(job(ranks)?.status()?.success(), "the job failed");
    }
    Ok(())
}

fn job(ranks: usize) -> Result<Command> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_matchwire"));
    command.args(["run", "--keep-going", "-n", &ranks.to_string()]).arg(std::env::current_exe()?);
    Ok(command)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The milliseconds from the victim's line to that of the last survivor, if all have printed theirs.
fn time_recovery(command: &mut Command) -> Result<Option<f64>> {
    let output = String::from_utf8(command.output().context("cannot start a job")?.stdout)?;
    let moments = |what| {
        Vec::from_iter(
            output.lines().filter_map(move |line| line.strip_prefix(what)?.parse::<u64>().ok()),
        )
    };
    let recoveries = moments("recovered ");
    let times = moments("killed ").first().copied().zip(recoveries.iter().max());
    Ok(times.filter(|_| recoveries.len() == RANKS - 1).map(|(kill, end)| (end - kill) as f64 / 1e6))
}

fn now() -> Result<u128> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_nanos())
}

fn recover(ep: &mut Endpoint, world: &Group, victim: usize) -> Result<()> {
    for round in 0.. {
        if round == WARM_UP && world.rank() == victim {
            println!("killed {}", now()?);
            kill_process(getpid(), Signal::KILL)?;
        }
        if ep.allreduce(world, &mut [1u64], Reduce::Sum).is_err() {
            break;
        }
    }
    ep.revoke_group(world)?;
    let rest = ep.shrink(world)?;
    let mut count = [1];
    ep.allreduce(&rest, &mut count, Reduce::Sum)?;
    let recovered = now()?;
    ensure!(count == [RANKS - 1]);
    ep.barrier(&rest)?;
    println!("recovered {recovered}");
    Ok(())
}

fn agree_beside_allreduce(ep: &mut Endpoint, world: &Group) -> Result<()> {
    let mut time = |call: fn(&mut Endpoint, &Group) -> matchwire::Result<()>| -> Result<Duration> {
        ep.barrier(world)?;
        let start = Instant::now();
        (0..BATCH).try_for_each(|_| call(ep, world))?;
        Ok(start.elapsed() / BATCH)
    };
    let mut turns = Vec::new();
    for _ in 0..TURNS {
        let allreduce = time(|ep, world| ep.allreduce(world, &mut [1u64], Reduce::And))?;
        let agreement = time(|ep, world| ep.agree(world, 1).map(drop))?;
        turns.push([allreduce, agreement].map(|time| 1e6 * time.as_secs_f64()));
    }
    if world.rank() == 0 {
        let of = |pick: fn(&[f64; 2]) -> f64| median(turns.iter().map(pick).collect());
        println!(
            "{} ranks: an allreduce takes {:.2} µs, and an agreement {:.2} µs: {:.2} times as long",
            world.size(),
            of(|turn| turn[0]),
            of(|turn| turn[1]),
            of(|turn| turn[1] / turn[0])
        );
    }
    Ok(())
}
