//! What a job costs apart from its messages: time to start, memory, idle peers, an idle rank's share of a core,
//! a flood, and barriers on a crowded core. Each is a real job of this same program.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use matchwire::{Endpoint, ErrorKind, Group, Match, Op, Reduce};
use procfs::{Current, Meminfo, process::Process};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

const NOTHING: [u8; 0] = [];

fn main() -> Result<()> {
    if matchwire::is_launched() {
        let (mut ep, world) = matchwire::init()?;
        return match std::env::args().nth(1).as_deref() {
            Some("start") => Ok(ep.barrier(&world)?),
            Some("alltoall") => alltoall(&mut ep, &world),
            Some("idle") => idle(&mut ep, &world),
            Some("flood") => flood(&mut ep, &world),
            Some("crowd") => crowd(&mut ep, &world),
            other => bail!("there is no job named {other:?}"),
        };
    }
    for provider in ["shm", "tcp"] {
        for ranks in [2, 64, 256] {
            let times = (0..15).map(|_| job(provider, ranks, "start"));
            let mut times = times.collect::<Result<Vec<_>>>()?;
            times.sort_unstable();
            let time = times[times.len() / 2];
            println!("over {provider}, {ranks} ranks start, pass a barrier and end in {time:.1?}");
            job(provider, ranks, "alltoall")?;
        }
    }
    job("shm", 2, "idle")?;
    job("shm", 2, "flood")?;
    let mut one = CpuSet::new();
    one.set(sched_getcpu());
    sched_setaffinity(None, &one)?;
    job("shm", 8, "crowd").map(drop)
}

fn job(provider: &str, ranks: u32, name: &str) -> Result<Duration> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_matchwire"));
    command.args(["run", "-n", &ranks.to_string()]).arg(std::env::current_exe()?).arg(name);
    command.arg(shared_on_machine()?.to_string()).env("MATCHWIRE_PROVIDER", provider);
    let start = Instant::now();
    ensure!(command.status()?.success(), "the {name} job failed");
    Ok(start.elapsed())
}

fn shared_on_machine() -> Result<u64> {
    Meminfo::current()?.shmem.context("the kernel gave no size")
}

/// A rank's own memory, and its share of all the shared memory that the job has allocated, touched or not, in MiB.
fn memory(ep: &mut Endpoint, world: &Group) -> Result<f64> {
    ep.barrier(world)?;
    let rollup = Process::myself()?.smaps_rollup()?.memory_map_rollup.0.remove(0);
    let mut own = [*rollup.extension.map.get("Pss_Anon").context("the kernel gave no size")?];
    let before: u64 = std::env::args().nth(2).context("the job has no baseline")?.parse()?;
    let shared = shared_on_machine()?.saturating_sub(before);
    ep.allreduce(world, &mut own, Reduce::Sum)?;
    Ok((own[0] + shared) as f64 / (world.size() << 20) as f64)
}

/// The median latency of an empty message between ranks 0 and 1, while the others wait.
fn latency(ep: &mut Endpoint, world: &Group) -> Result<Duration> {
    const TRIPS: u32 = 2000;
    let mut times = [Duration::ZERO; 31];
    for time in times.iter_mut().filter(|_| world.rank() < 2) {
        let (other, start) = (world.peer(1 - world.rank()), Instant::now());
        for sends in (0..2 * TRIPS as usize).map(|turn| turn % 2 == world.rank()) {
            if sends {
                ep.send(other, 1, &NOTHING)?;
            } else {
                ep.recv(Match::tag(1).from(other), &mut [0u8; 0])?;
            }
        }
        *time = start.elapsed() / (2 * TRIPS);
    }
    ep.barrier(world)?;
    times.sort_unstable();
    Ok(times[times.len() / 2])
}

fn alltoall(ep: &mut Endpoint, world: &Group) -> Result<()> {
    let at_first = memory(ep, world)?;
    let mut blocks = vec![1u8; 4096 * world.size()];
    let source = blocks.clone();
    ep.run(Op::alltoall(world, &mut blocks).source(&source)).0?;
    drop((blocks, source));
    let connected = memory(ep, world)?;
    let latency = latency(ep, world)?;
    if world.rank() == 0 {
        println!(
            "  each holds {at_first:.2} MiB, and {connected:.2} after an alltoall of 4 KiB blocks"
        );
        println!("  a message between two of them then takes {latency:?}");
    }
    Ok(())
}

fn processor_time() -> Result<Duration> {
    let threads = Process::myself()?.tasks()?.map(|task| Ok(task?.schedstat()?.sum_exec_runtime));
    Ok(Duration::from_nanos(threads.sum::<Result<u64>>()?))
}

fn idle(ep: &mut Endpoint, world: &Group) -> Result<()> {
    ep.barrier(world)?;
    let (start, used) = (Instant::now(), processor_time()?);
    if world.rank() == 1 {
        std::thread::sleep(Duration::from_secs(2));
        return Ok(ep.send(world.peer(0), 1, &NOTHING)?);
    }
    ep.recv(Match::tag(1), &mut [0u8; 0])?;
    let share = (processor_time()? - used).div_duration_f64(start.elapsed());
    println!("a rank that is blocked for 2 s uses {:.3}% of a core", 100.0 * share);
    Ok(())
}

/// Rank 1 posts messages of 1 KiB until it is refused. Rank 0 then asks for the last one first.
fn flood(ep: &mut Endpoint, world: &Group) -> Result<()> {
    const COUNT: u64 = u64::MAX - 1;
    let other = world.peer(1 - world.rank());
    if world.rank() == 1 {
        let (payload, mut posted) = (ep.alloc(1024)?.freeze(), 0u64);
        loop {
            match ep.post(Op::send(other, posted, payload.clone())) {
                Ok(_) => posted += 1,
                Err(refused) if refused.error().kind() != ErrorKind::Limit => Err(refused)?,
                Err(_) if ep.wait_next_timeout(Duration::from_millis(500)).is_err() => break,
                Err(_) => {}
            }
        }
        ep.post(Op::send(other, COUNT, [posted]).queued())?;
        while let Ok(done) = ep.wait_next() {
            done.result()?;
        }
        return Ok(());
    }
    let peak = || Process::myself()?.status()?.vmhwm.context("the kernel gave no peak");
    let before = peak()?;
    let _ = ep.probe_timeout(Match::tag(u64::MAX), Duration::from_secs(3));
    let mut count = [0u64];
    ep.recv(Match::tag(COUNT).from(other), &mut count)?;
    let [held] = count;
    for tag in (0..held).rev() {
        ep.recv(Match::tag(tag).from(other), &mut [0u8; 1024])?;
    }
    let grown = (peak()? - before) as f64 / 1024.0;
    println!("a flood of {held} unreceived messages of 1 KiB grows the receiver by {grown:.1} MiB");
    Ok(())
}

fn crowd(ep: &mut Endpoint, world: &Group) -> Result<()> {
    const BARRIERS: u32 = 5000;
    ep.barrier(world)?;
    let start = Instant::now();
    (0..BARRIERS).try_for_each(|_| ep.barrier(world))?;
    if world.rank() == 0 {
        println!("8 ranks on one core pass a barrier in {:.1?}", start.elapsed() / BARRIERS);
    }
    Ok(())
}
