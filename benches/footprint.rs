//! What a job costs apart from its messages: time to start, an idle rank's share of a core, memory
//! after an alltoall, under a flood and for each peer, and barriers on a crowded core. Each is a real job of this same program.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use matchwire::{Endpoint, ErrorKind, Group, Match, Op, Reduce};
use procfs::process::Process;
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
            Some("peers") => peers(&mut ep, &world),
            Some("crowd") => crowd(&mut ep, &world),
            other => bail!("there is no job named {other:?}"),
        };
    }
    for ranks in [2, 64, 256] {
        let mut times = (0..15).map(|_| job(ranks, "start")).collect::<Result<Vec<_>>>()?;
        times.sort_unstable();
        println!("{ranks} ranks start, pass a barrier and end in {:.1?} (median)", times[7]);
    }
    job(64, "alltoall")?;
    job(256, "alltoall")?;
    job(2, "idle")?;
    job(2, "flood")?;
    job(33, "peers")?;
    let mut one = CpuSet::new();
    one.set(sched_getcpu());
    sched_setaffinity(None, &one)?;
    job(8, "crowd").map(drop)
}

fn job(ranks: u32, name: &str) -> Result<Duration> {
    let (mut command, start) = (Command::new(env!("CARGO_BIN_EXE_matchwire")), Instant::now());
    command.args(["run", "-n", &ranks.to_string()]).arg(std::env::current_exe()?).arg(name);
    ensure!(command.status()?.success(), "the {name} job failed");
    Ok(start.elapsed())
}

/// A page that several ranks map counts in equal shares.
fn alltoall(ep: &mut Endpoint, world: &Group) -> Result<()> {
    let (ranks, mut blocks) = (world.size(), vec![1u8; 4096 * world.size()]);
    let source = blocks.clone();
    ep.run(Op::alltoall(world, &mut blocks).source(&source)).0?;
    ep.barrier(world)?;
    let rollup = Process::myself()?.smaps_rollup()?.memory_map_rollup.0.remove(0);
    let mut bytes = [*rollup.extension.map.get("Pss").context("the kernel gave no size")?];
    ep.allreduce(world, &mut bytes, Reduce::Sum)?;
    if world.rank() == 0 {
        let each = bytes[0] as f64 / (ranks << 20) as f64;
        println!("after an alltoall of 4 KiB blocks, each of {ranks} ranks holds {each:.2} MiB");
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

/// Rank 0 exchanges a message with each of the others. The first pays for what is done only once.
fn peers(ep: &mut Endpoint, world: &Group) -> Result<()> {
    let resident = || Process::myself()?.status()?.vmrss.context("the kernel gave no size");
    if world.rank() != 0 {
        let source = ep.recv(Match::tag(1), &mut [0u8; 0])?.peer();
        ep.send(source, 1, &NOTHING)?;
        return Ok(ep.recv(Match::tag(2), &mut [0u8; 0]).map(drop)?);
    }
    let mut sizes = Vec::new();
    for peer in (1..world.size()).map(|rank| world.peer(rank)) {
        ep.send_recv(Op::send(peer, 1, &NOTHING), Op::recv(Match::tag(1), &mut [0u8; 0]))?;
        sizes.push(resident()?);
    }
    let each = (sizes[sizes.len() - 1] - sizes[0]) as f64 / (sizes.len() - 1) as f64;
    println!(
        "a rank holds {} KiB with one peer, and {each:.0} KiB more for each further one",
        sizes[0]
    );
    Ok((1..world.size()).try_for_each(|rank| ep.send(world.peer(rank), 2, &NOTHING))?)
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
