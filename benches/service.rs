//! What a long-running service costs: async latency, threads on one handle, idle peers, the news of a death, and churn. The
//! other side of each is this same program again.

use std::{
    process::{Child, Command},
    sync::{Barrier, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use matchwire::{Builder, Endpoint, Handle, Match, Op, Peer, PeerEvent, Rights, Sharing};
use procfs::process::Process;
use rustix::{
    process::{Resource, getrlimit, setrlimit},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

const CROWD: usize = 200;
/// The two ways that a figure compares take turns this often, since a virtual machine's speed wanders.
const TURNS: usize = 101;
const BATCH: Duration = Duration::from_millis(5);
const PING: u64 = 1;

fn builder() -> Builder {
    Builder::new().secret("service")
}

/// A child that does not outlive this.
struct Client(Child);

impl Client {
    fn start(role: &str, servers: &[&Endpoint]) -> Result<Self> {
        let places =
            servers.iter().flat_map(|server| server.listening()).map(|place| place.to_string());
        Ok(Self(Command::new(std::env::current_exe()?).arg(role).args(places).spawn()?))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn listen(builder: Builder) -> Result<Endpoint> {
    let mut server = builder.listen("127.0.0.1:0").open()?;
    server.poll_peer_event();
    Ok(server)
}

fn joined(server: &mut Endpoint) -> Result<Peer> {
    loop {
        if let PeerEvent::Joined(peer) = server.wait_peer_event_timeout(Duration::from_secs(60))? {
            return Ok(peer);
        }
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, rustix::process::Rlimit { current: limit.maximum, ..limit })?;
    let arguments: Vec<_> =
        std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [] => [deaths, churn, idle, crowded, driven, threaded, threads]
            .iter()
            .try_for_each(|figure| figure()),
        ["deaths"] => deaths(),
        ["churn"] => churn(),
        ["idle"] => idle(),
        ["crowded"] => crowded(),
        ["driven"] => driven(),
        ["threaded"] => threaded(),
        ["threads"] => threads(),
        ["echo", place] => echo(place),
        ["wait", place] => stay(1, place),
        ["crowd", place] => stay(CROWD, place),
        ["churn", place] => (0..50_000).try_for_each(|_| {
            let mut client = builder().open()?;
            let server = client.dial(place)?;
            Ok(client.send(server, PING, &[0u64])?)
        }),
        [role, first, second] => {
            let mut sides = [Side::dial(first, "polled")?, Side::dial(second, role)?];
            compare(&mut sides, false).map(drop)
        }
        other => bail!("there is no figure named {other:?}"),
    }
}

fn stay(count: usize, place: &str) -> Result<()> {
    let dial = |_| {
        let mut client = builder().open()?;
        let server = client.dial(place)?;
        client.send(server, 0, &[0u8])?;
        Ok(client)
    };
    let _clients = (0..count).map(dial).collect::<Result<Vec<_>>>()?;
    std::thread::sleep(Duration::from_secs(600));
    Ok(())
}

fn deaths() -> Result<()> {
    let mut server = listen(builder())?;
    let mut time = |_| {
        let mut client = Client::start("wait", &[&server])?;
        joined(&mut server)?;
        let start = Instant::now();
        client.0.kill()?;
        ensure!(matches!(server.wait_peer_event()?, PeerEvent::Left(..)));
        Ok(start.elapsed().as_secs_f64())
    };
    let times = (0..TURNS).map(&mut time).collect::<Result<Vec<_>>>()?;
    let worst = times.iter().copied().fold(0.0, f64::max);
    println!(
        "a killed peer is reported after {:.2} ms (median), {:.2} ms at worst",
        1e3 * median(times),
        1e3 * worst
    );
    Ok(())
}

fn churn() -> Result<()> {
    let mut server = listen(builder())?;
    let (_client, me) = (Client::start("churn", &[&server])?, Process::myself()?);
    let mut cycles = |count| -> Result<_> {
        for _ in 0..count {
            server.recv(Match::tag(PING), &mut [0u64])?;
            while server.poll_peer_event().is_some() {}
        }
        Ok((
            me.fd_count()?,
            me.maps()?.len(),
            me.status()?.rssanon.context("the kernel gave no size")?,
        ))
    };
    let counts = [cycles(10_000)?, cycles(40_000)?];
    println!("descriptors, mappings and KiB of heap after 10,000 and 50,000 clients: {counts:?}");
    Ok(())
}

fn gather_crowd(server: &mut Endpoint) -> Result<Client> {
    let crowd = Client::start("crowd", &[server])?;
    (0..CROWD).try_for_each(|_| server.recv(Match::tag(0), &mut [0u8]).map(drop))?;
    Ok(crowd)
}

fn idle() -> Result<()> {
    let used = || -> Result<u64> {
        Process::myself()?.tasks()?.map(|task| Ok(task?.schedstat()?.sum_exec_runtime)).sum()
    };
    let mut server = listen(builder())?;
    let (_crowd, _handle) = (gather_crowd(&mut server)?, server.into_handle()?);
    let (before, start) = (used()?, Instant::now());
    std::thread::sleep(Duration::from_secs(5));
    let share = Duration::from_nanos(used()? - before).div_duration_f64(start.elapsed());
    println!("an idle service with {CROWD} peers uses {:.3}% of a core", 100.0 * share);
    Ok(())
}

/// One end of an 8-byte ping-pong.
enum Side {
    Polled(Endpoint, Peer),
    Async(Handle, Peer),
}

impl Side {
    fn builder(role: &str) -> Builder {
        builder().set("wait", if role == "threaded" { "sleep" } else { "auto" })
    }

    fn new(ep: Endpoint, peer: Peer, role: &str) -> Result<Self> {
        Ok(if role == "polled" {
            Self::Polled(ep, peer)
        } else {
            Self::Async(ep.into_handle()?, peer)
        })
    }

    fn dial(place: &str, role: &str) -> Result<Self> {
        let mut ep = Self::builder(role).open()?;
        let peer = ep.dial(place)?;
        Self::new(ep, peer, role)
    }

    /// Plays until the leader has had enough, which its last word says. Returns the time of one way.
    fn play(&mut self, leads: bool, runtime: &tokio::runtime::Runtime) -> Result<f64> {
        let (start, mut trips) = (Instant::now(), 0u32);
        let mut next = move || {
            trips += 1;
            if trips.is_multiple_of(64) && start.elapsed() > BATCH { trips.into() } else { 0u64 }
        };
        let trips = match self {
            Self::Polled(ep, peer) => {
                let mut word = [0u64];
                while word[0] == 0 {
                    if leads {
                        ep.send(*peer, PING, &[next()])?;
                    }
                    ep.recv(Match::tag(PING).from(*peer), &mut word)?;
                    if !leads {
                        ep.send(*peer, PING, &word)?;
                    }
                }
                word[0]
            }
            Self::Async(handle, peer) => {
                let (handle, peer, mut word) = (handle.clone(), *peer, vec![0u64]);
                runtime.block_on(runtime.spawn(async move {
                    let back =
                        |(result, word): (matchwire::Result<_>, Vec<u64>)| result.map(|_| word);
                    while word[0] == 0 {
                        if leads {
                            word[0] = next();
                            word = back(handle.run(Op::send(peer, PING, word)).await)?;
                        }
                        word = back(handle.run(Op::recv(Match::tag(PING).from(peer), word)).await)?;
                        if !leads {
                            word = back(handle.run(Op::send(peer, PING, word)).await)?;
                        }
                    }
                    anyhow::Ok(word[0])
                }))??
            }
        };
        Ok(start.elapsed().as_secs_f64() / (2 * trips) as f64)
    }
}

/// Keeps this thread and its new ones to some of its cores, chosen by their places. Returns those that it had.
fn keep_to_cores(is_chosen: impl Fn(usize) -> bool) -> Result<CpuSet> {
    let allowed = sched_getaffinity(None)?;
    ensure!(allowed.count() >= 2, "it needs two cores");
    let mut own = CpuSet::new();
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    cores.enumerate().filter(|&(place, _)| is_chosen(place)).for_each(|(_, core)| own.set(core));
    sched_setaffinity(None, &own)?;
    Ok(allowed)
}

/// The median time of each side in nanoseconds, and the median of their ratios.
fn compare(sides: &mut [Side; 2], leads: bool) -> Result<[f64; 3]> {
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let allowed = keep_to_cores(|place| place == usize::from(leads))?;
    let mut turn = |_| Ok([sides[0].play(leads, &runtime)?, sides[1].play(leads, &runtime)?]);
    let turns = (0..TURNS).map(&mut turn).collect::<Result<Vec<_>>>()?;
    sched_setaffinity(None, &allowed)?;
    let of = |pick: fn(&[f64; 2]) -> f64| median(turns.iter().map(pick).collect());
    Ok([1e9 * of(|turn| turn[0]), 1e9 * of(|turn| turn[1]), of(|turn| turn[1] / turn[0])])
}

/// Sets a plain endpoint beside `second`, whose partner plays `role`.
fn beside_polled(mut second: Endpoint, role: &str, what: &str) -> Result<()> {
    while second.poll_peer_event().is_some() {}
    let mut first = listen(builder())?;
    let _partner = Client::start(role, &[&first, &second])?;
    let peers = [joined(&mut first)?, joined(&mut second)?];
    let [polled, other, ratio] =
        compare(&mut [Side::Polled(first, peers[0]), Side::new(second, peers[1], role)?], true)?;
    println!(
        "8 bytes take {polled:.0} ns polled, and {other:.0} ns {what}: {ratio:.2} times as long"
    );
    Ok(())
}

fn crowded() -> Result<()> {
    let mut server = listen(builder())?;
    let _crowd = gather_crowd(&mut server)?;
    beside_polled(server, "polled", &format!("among {CROWD} idle peers"))
}

fn driven() -> Result<()> {
    beside_polled(
        listen(Side::builder("driven"))?,
        "driven",
        "between tokio tasks that make progress",
    )
}

fn threaded() -> Result<()> {
    beside_polled(
        listen(Side::builder("threaded"))?,
        "threaded",
        "between tasks that progress threads wake",
    )
}

/// Answers each message whose header data asks for that.
fn echo(place: &str) -> Result<()> {
    keep_to_cores(|place| place == 0)?;
    let mut ep = builder().open()?;
    let peer = ep.dial(place)?;
    while let Ok(envelope) = ep.recv(Match::any().from(peer), &mut [0u64]) {
        if envelope.data() != 0 {
            ep.send(peer, envelope.tag(), &[0u64])?;
        }
    }
    Ok(())
}

/// The operations a second that some threads do, each of which repeats `batch`. That is given the thread's number, and
/// returns how many it has done.
fn rate(threads: u64, batch: &(impl AsyncFn(u64) -> Result<u64> + Sync)) -> Result<f64> {
    let ready = Barrier::new(threads as usize);
    let start = OnceLock::new();
    let work = |number: u64| -> Result<(u64, Duration)> {
        tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
            ready.wait();
            let start = start.get_or_init(Instant::now);
            let mut done = 0;
            while start.elapsed() < 4 * BATCH {
                done += batch(number).await?;
            }
            Ok((done, start.elapsed()))
        })
    };
    let shares = std::thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads).map(|number| scope.spawn(move || work(number))));
        workers
            .into_iter()
            .map(|worker| worker.join().expect("no thread panics"))
            .collect::<Result<Vec<_>>>()
    })?;
    let time = shares.iter().map(|share| share.1).max().unwrap_or_default();
    Ok(shares.iter().map(|share| share.0).sum::<u64>() as f64 / time.as_secs_f64())
}

fn beside_one_thread(what: &str, batch: impl AsyncFn(u64) -> Result<u64> + Sync) -> Result<()> {
    for threads in [2, 4, 16] {
        let turn = |_| Ok([rate(1, &batch)?, rate(threads, &batch)?]);
        let turns = (0..TURNS / 4).map(turn).collect::<Result<Vec<_>>>()?;
        let alone = median(turns.iter().map(|turn| turn[0] / 1e6).collect());
        let ratio = median(turns.iter().map(|turn| turn[1] / turn[0]).collect());
        println!(
            "one thread does {alone:.2} million {what} a second, and {threads} on one handle {ratio:.2} times as many"
        );
    }
    Ok(())
}

fn threads() -> Result<()> {
    let mut server = listen(builder())?;
    let _partner = Client::start("echo", &[&server])?;
    let peer = joined(&mut server)?;
    let segment = server.alloc_segment(8, Sharing::new())?;
    let key = server.grant(&segment, .., Rights::WRITE)?;
    let remote = server.attach(&key)?;
    let handle = server.into_handle()?;
    // These need no partner, so the threads have every core.
    beside_one_thread("puts", async |_| {
        for _ in 0..256 {
            handle.run(Op::put(remote.at(0), &[0u64])).await.0?;
        }
        Ok(256)
    })?;
    let allowed = keep_to_cores(|place| place != 0)?;
    for (window, what) in [(1, "round trips"), (64, "messages, 64 at a time,")] {
        beside_one_thread(what, async |tag| {
            let mut word = vec![0u64];
            for _ in 0..16 {
                for left in (0..window).rev() {
                    handle.run(Op::send(peer, tag, &[0u64]).data((left == 0).into())).await.0?;
                }
                let outcome;
                (outcome, word) = handle.run(Op::recv(Match::tag(tag).from(peer), word)).await;
                outcome?;
            }
            Ok(16 * window)
        })?;
    }
    Ok(sched_setaffinity(None, &allowed)?)
}
