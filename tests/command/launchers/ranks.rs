//! What the ranks of the launchers' tests do.

use std::{collections::BTreeSet, os::fd::IntoRawFd, time::Duration};

use matchwire::{Builder, Endpoint, ErrorKind, Group, Match, Op};
use nix::libc;
use procfs::process::{MMapPath, Process};

use super::programs::MARK;
use crate::harness::{
    Backstage, LONG, PATIENCE, kind_of, pattern,
    processes::{Flags, eventually},
};

pub fn flags() -> Flags {
    Flags(std::env::var_os(MARK).unwrap().into())
}

pub fn join() -> (Endpoint, Group) {
    let (ep, world) = matchwire::init().unwrap();
    println!("It is in a world of {}.", world.size());
    (ep, world)
}

/// Each pair swaps long messages that only this world could have sent. Returns each peer's provider.
pub fn meet(ep: &mut Endpoint, world: &Group, mark: u64) -> Vec<&'static str> {
    let from = |rank: usize| pattern(LONG, 100 * mark + rank as u64);
    let peers: Vec<_> = (0..world.size()).map(|rank| world.peer(rank)).collect();
    let sends = peers.iter().map(|&peer| ep.post(Op::send(peer, 1, from(world.rank()))).unwrap());
    let sends: Vec<_> = sends.collect();
    for (rank, &peer) in peers.iter().enumerate() {
        assert!(ep.recv_vec::<u8>(Match::tag(1).from(peer)).unwrap().0 == from(rank));
    }
    sends.into_iter().for_each(|send| _ = ep.wait(send).unwrap());
    // No peer closes until it has heard that its provider has been noted.
    let providers = peers.iter().map(|&peer| ep.provider(peer).unwrap_or("-")).collect();
    peers.iter().for_each(|&peer| ep.send(peer, 2, &[0u8]).unwrap());
    peers.iter().for_each(|&peer| _ = ep.recv(Match::tag(2).from(peer), &mut [0u8]).unwrap());
    providers
}

/// The process's descriptors, threads and shared mappings.
fn holdings() -> (BTreeSet<String>, usize, Vec<MMapPath>) {
    let me = Process::myself().unwrap();
    let files = me.fd().unwrap().flatten().map(|file| format!("{:?}", file.target));
    let shared = me.maps().unwrap().into_iter().filter(|map| map.perms.as_str().ends_with('s'));
    // The launcher's store grows with each opening.
    let ours = shared.map(|map| map.pathname).filter(|path| !format!("{path:?}").contains("pmix"));
    (files.collect(), me.tasks().unwrap().count(), ours.collect())
}

pub fn meet_on_one_node() {
    let (mut ep, world) = join();
    let providers = meet(&mut ep, &world, 0);
    assert_eq!(providers.iter().filter(|&&name| name == "shm").count(), world.size() - 1);
    let address = String::from_utf8_lossy(&ep.address().to_bytes()).into_owned();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!address.contains("fabric") && !address.contains("verbs"), "{address:?}");
    assert!(!maps.contains("libfabric") && !maps.contains("libibverbs"), "{maps}");
}

pub fn name_providers() {
    let (mut ep, world) = join();
    let providers = meet(&mut ep, &world, 0).join(" ");
    println!("{}: {providers}", world.rank());
}

pub fn reopen() {
    // Failing over a setting joins the job, and opens nothing.
    assert_eq!(kind_of(Builder::new().set("wait", "?").init()), ErrorKind::InvalidSetting);
    let (before, mut addresses, mut maps) = (holdings(), Vec::new(), Vec::new());
    // `matchwire run` has no second node of its own.
    let node =
        std::env::var("PMI_RANK").map_or("auto", |rank| if rank == "2" { "far" } else { "near" });
    for round in 0..4 {
        let (mut ep, world) = Builder::new().set("node", node).init().unwrap();
        let buf = ep.alloc(1 << 20).unwrap();
        let providers = meet(&mut ep, &world, round);
        assert!(providers.contains(&"tcp") && providers.contains(&"shm") == (world.rank() < 2));
        assert!(holdings().1 > before.1 && !addresses.contains(&ep.address()));
        assert_eq!(kind_of(matchwire::init()), ErrorKind::InvalidInput);
        addresses.push(ep.address());
        drop(buf);
        ep.close(PATIENCE).unwrap();
        // A thread that has been joined can still be listed for a moment.
        eventually(|| (holdings().1 <= before.1).then_some(()));
        assert_eq!(holdings(), before);
        maps.push(Process::myself().unwrap().maps().unwrap().len());
    }
    // The first rounds load libraries, and make the allocator's heaps.
    assert!(maps[3] <= maps[1] + 4, "{maps:?}");
    drop(join());
}

pub fn open_in_threads() {
    let (mut ep, world) = join();
    let rank = world.rank() as u32;
    std::thread::scope(|threads| {
        // Each rank starts them in a different order.
        for index in (0..3).map(|n| 1 + (n + rank) % 3) {
            threads.spawn(move || {
                for round in 0..2 {
                    let (mut ep, world) = Builder::new().index(index).init().unwrap();
                    assert_eq!((world.rank(), world.size()), (rank as usize, 3));
                    meet(&mut ep, &world, (2 * index + round).into());
                }
            });
        }
        meet(&mut ep, &world, 0);
    });
}

pub fn send_during_an_opening() {
    let (mut ep, world) = join();
    let open = || drop(Builder::new().index(1).init().unwrap());
    if world.rank() == 1 {
        ep.recv(Match::tag(1), &mut [0u8]).unwrap();
        return open();
    }
    let opener = std::thread::Builder::new().name("opener".into()).spawn(open).unwrap();
    let mut naps = 0;
    eventually(|| {
        let tasks = Process::myself().unwrap().tasks().unwrap().flatten();
        let mut stats = tasks.filter_map(|task| task.stat().ok());
        let is_asleep = stats.any(|stat| stat.comm == "opener" && stat.state == 'S');
        naps = if is_asleep { naps + 1 } else { 0 };
        (naps == 20).then_some(())
    });
    ep.send(world.peer(1), 1, &[0u8]).unwrap();
    opener.join().unwrap();
}

/// Rank 1 does the deed, while the others compute for longer than the test waits.
fn upset(deed: fn(Endpoint)) {
    let (ep, world) = join();
    if world.rank() == 1 {
        deed(ep);
    }
    std::thread::sleep(2 * PATIENCE);
}

pub fn abort() {
    upset(|_ep| matchwire::abort(7));
}

pub fn panic() {
    upset(|_ep| panic!("the mesh is inside out"));
}

#[allow(unsafe_code)]
pub fn exit() {
    extern "C" fn save() {
        std::thread::sleep(Duration::from_secs(3));
        std::fs::write(flags().0.join(format!("saved-{}", std::process::id())), "").unwrap();
    }
    // SAFETY: the handler is an ordinary function.
    unsafe { libc::atexit(save) };
    upset(|ep| {
        drop(ep);
        let log = std::fs::File::create(flags().0.join("log")).unwrap().into_raw_fd();
        // SAFETY: the descriptor is open for writing, and the strings are terminated.
        unsafe { libc::fputs(c"buffered".as_ptr(), libc::fdopen(log, c"w".as_ptr())) };
        std::fs::write(flags().0.join("pid"), std::process::id().to_string()).unwrap();
        std::process::exit(3)
    });
}

/// A thread that reads a C stream holds its lock. A flush comes to the newest stream first.
#[allow(unsafe_code)]
pub fn exit_while_reading() {
    unsafe extern "C" {
        fn flockfile(stream: *mut libc::FILE);
    }
    upset(|_ep| {
        // SAFETY: the string is terminated.
        unsafe { libc::puts(c"buffered".as_ptr()) };
        std::thread::spawn(|| {
            // SAFETY: the strings are terminated, and the file exists.
            unsafe { flockfile(libc::fopen(c"/dev/null".as_ptr(), c"r".as_ptr())) };
            flags().raise("reading");
            std::thread::sleep(2 * PATIENCE);
        });
        eventually(|| flags().is_raised("reading").then_some(()));
        std::process::exit(3)
    });
}

pub fn join_at_the_second_attempt() {
    if std::env::var("PMIX_RANK").unwrap() == "1" {
        Builder::new().set("pmix_library", "/no/such/libpmix.so.2").init().unwrap_err();
    }
    meet_on_one_node();
}

pub fn abort_early() {
    if std::fs::create_dir(flags().0.join("first")).is_ok() {
        matchwire::abort(8);
    }
    let _outcome = matchwire::init();
    std::thread::sleep(2 * PATIENCE);
}

/// Rank 1 closes first, and exits only once the others have failed for want of it.
pub fn fail_slowly() {
    let (mut ep, world) = join();
    meet(&mut ep, &world, 0);
    if world.rank() != 1 {
        ep.recv(Match::tag(3).from(world.peer(1)), &mut [0u8]).unwrap_err();
        std::process::exit(1);
    }
    drop(ep);
    let parent = Process::myself().unwrap().stat().unwrap().ppid;
    eventually(|| {
        let stats = procfs::process::all_processes().unwrap().flatten().flat_map(|one| one.stat());
        (stats.filter(|stat| stat.ppid == parent).count() == 1).then_some(())
    });
    std::process::exit(3);
}

/// Rank 1 closes first, and exits only once rank 0 has begun to.
pub fn fail_before_the_cause() {
    let (mut ep, world) = join();
    meet(&mut ep, &world, 0);
    if world.rank() == 0 {
        ep.recv(Match::tag(3).from(world.peer(1)), &mut [0u8]).unwrap_err();
        flags().raise("failing");
        std::process::exit(1);
    }
    drop(ep);
    eventually(|| flags().is_raised("failing").then_some(()));
    std::process::exit(3);
}

/// In the first program of each script, rank 1 joins and exits without opening an endpoint.
pub fn leave_after_joining() {
    match (std::env::var("FIRST"), std::env::var("PMI_RANK").unwrap().as_str()) {
        (Err(_), _) => meet_on_one_node(),
        (Ok(_), "1") => drop(Builder::new().set("wait", "?").init().unwrap_err()),
        (Ok(_), _) => {
            let error = matchwire::init().unwrap_err().to_string();
            assert!(error.contains("rank 1 has ended"), "{error}");
        }
    }
}

/// The last rank looks for the first two only once their processes have gone.
pub fn outlive_a_stranger() {
    let (mut ep, world) = join();
    let record = |rank: usize| flags().0.join(format!("pid-{rank}"));
    if world.rank() + 1 < world.size() {
        return std::fs::write(record(world.rank()), std::process::id().to_string()).unwrap();
    }
    for rank in [0, 1] {
        let pid = eventually(|| std::fs::read_to_string(record(rank)).ok()?.parse().ok());
        eventually(|| Process::new(pid).is_err().then_some(()));
        let outcome = ep.recv(Match::tag(3).from(world.peer(rank)), &mut [0u8]);
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::PeerLost);
    }
}

pub fn crash() {
    let (mut ep, world) = join();
    meet(&mut ep, &world, 0);
    if world.rank() == 1 {
        flags().die();
    }
    ep.recv(Match::tag(3).from(world.peer(1)), &mut [0u8]).unwrap_err();
    std::process::exit(1);
}

pub fn fail_to_open() {
    if std::env::var("PMI_RANK").unwrap() == "1" {
        let opened = Builder::new().set("provider", "fabric:absent").init();
        assert_eq!(kind_of(opened), ErrorKind::Unavailable);
    } else {
        let (mut ep, world) = matchwire::init().unwrap();
        let error = ep.watch(world.peer(1)).unwrap_err().to_string();
        assert!(
            error.contains("could not open its endpoint") && error.contains("fabric"),
            "{error}"
        );
    }
    // The ranks are still in step.
    let (mut ep, world) = join();
    meet(&mut ep, &world, 0);
}

pub fn fork() {
    drop(join());
    let mut status = 0;
    // SAFETY: no other thread is running, as the endpoint is closed and the test's main one waits.
    unsafe {
        match libc::fork() {
            0 => libc::exit((kind_of(matchwire::init()) != ErrorKind::Launcher).into()),
            child => libc::waitpid(child, &mut status, 0),
        }
    };
    assert_eq!(status, 0);
    // It would fail if the child had finalized.
    let (mut ep, world) = matchwire::init().unwrap();
    meet(&mut ep, &world, 0);
    ep.close(PATIENCE).unwrap();
}
