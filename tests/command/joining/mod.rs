//! Jobs that are joined without PMI. `launchers` runs its tests on such jobs too.

mod exchange;
mod hosts;
mod nodes;
mod torchrun;
mod variables;

use std::{
    net::Ipv4Addr,
    process::{Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
};

use matchwire::{Endpoint, Group, Match};

use crate::harness::{
    Backstage,
    processes::{Ended, Flags, Running, eventually},
};

/// Marks a process as a rank, and names the directory of its job's flags.
const STAGE: &str = "SUITE_JOINING";

/// A loopback address and port that no other test has, in this process or another.
pub fn own_place() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    let host = Ipv4Addr::from_bits(0x7f40_0000 + std::process::id());
    format!("{host}:{}", 12_000 + number)
}

/// A test whose ranks are this program again, with that test selected.
struct Cast {
    test: String,
    directory: tempfile::TempDir,
}

impl Cast {
    /// In a rank, it runs `rank` and returns nothing.
    fn new(rank: fn(&Flags)) -> Option<Self> {
        if let Some(directory) = std::env::var_os(STAGE) {
            rank(&Flags(directory.into()));
            return None;
        }
        let test = std::thread::current().name().unwrap().to_owned();
        Some(Self { test, directory: tempfile::tempdir().unwrap() })
    }

    fn flags(&self) -> Flags {
        Flags(self.directory.path().into())
    }

    /// Has a command whose last argument is this program run the test.
    fn select<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.args(["--exact", &self.test, "--nocapture"]);
        command
            .env(STAGE, self.directory.path())
            .env("MATCHWIRE_INTERFACE", "lo")
            .stdin(Stdio::null())
    }
}

#[track_caller]
fn await_flag(flags: &Flags, flag: &str) {
    eventually(|| flags.is_raised(flag).then_some(()));
}

/// Two ranks send each other their numbers.
fn greet(ep: &mut Endpoint, world: &Group, other: usize) {
    ep.send(world.peer(other), 1, &[world.rank()]).unwrap();
    assert_eq!(ep.recv_vec::<usize>(Match::tag(1).from(world.peer(other))).unwrap().0, [other]);
}

fn greet_all(ep: &mut Endpoint, world: &Group) {
    for other in 0..world.size() {
        greet(ep, world, other);
    }
}

#[track_caller]
fn ends_with(running: Running, status: i32, words: &str) -> Ended {
    let ended = running.finish();
    assert!(ended.status.code() == Some(status) && ended.stderr.contains(words), "{ended:?}");
    ended
}
