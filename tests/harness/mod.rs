//! Runs a function as every rank of a job, in real processes or in a simulation.

pub mod allocations;
pub mod network;
pub mod processes;
pub mod simulation;

use std::time::Duration;

use matchwire::{Channel, Endpoint, Envelope, ErrorKind, Group, Match, Op, Peer, Result};

/// Longer than any step of a healthy test takes on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const NOTHING: [u8; 0] = [];
/// Sizes on both sides of each boundary between protocols.
pub const SIZES: [usize; 13] =
    [0, 1, 8, 9, 72, 73, 1064, 1065, 16384, 16385, 32769, 49152, 300_001];
/// A length that is announced, and one that is not.
pub const LONG: usize = 100_000;
pub const SHORT: usize = 100;

/// Makes each listed function a test on every provider.
macro_rules! on_every_provider {
    ($($body:ident: $job:expr,)*) => {$(
        mod $body {
            use super::*;

            #[test]
            fn shm() {
                crate::harness::processes::run(concat!(module_path!(), "::shm"), $job.set("provider", "shm"), $body);
            }

            #[test]
            fn simulated() {
                crate::harness::simulation::run_seeds(&$job, $body);
            }
        }
    )*};
}

/// Makes each listed function a test in real processes.
macro_rules! in_processes {
    ($($body:ident: $job:expr,)*) => {$(
        mod $body {
            use super::*;

            #[test]
            fn shm() {
                crate::harness::processes::run(concat!(module_path!(), "::shm"), $job, $body);
            }
        }
    )*};
}

#[derive(Clone)]
pub struct Job {
    pub ranks: usize,
    pub settings: Vec<(&'static str, &'static str)>,
    /// The rank that is meant to die.
    pub victim: Option<usize>,
    /// Runs in each real process before it joins.
    pub prelude: fn(usize),
    /// How many simulations to run.
    pub seeds: u64,
}

impl Job {
    pub fn of(ranks: usize) -> Self {
        Self { ranks, settings: vec![], victim: None, prelude: |_| {}, seeds: 24 }
    }

    pub fn set(mut self, name: &'static str, value: &'static str) -> Self {
        self.settings.push((name, value));
        self
    }

    pub fn losing(self, rank: usize) -> Self {
        Self { victim: Some(rank), ..self }
    }

    pub fn after(self, prelude: fn(usize)) -> Self {
        Self { prelude, ..self }
    }

    pub fn seeds(self, seeds: u64) -> Self {
        Self { seeds, ..self }
    }

    fn builder(&self) -> matchwire::Builder {
        self.settings
            .iter()
            .fold(matchwire::Builder::new(), |builder, (name, value)| builder.set(name, value))
    }
}

/// What ranks can do without the library.
pub trait Backstage {
    fn raise(&self, flag: &str);
    fn is_raised(&self, flag: &str) -> bool;
    fn pause(&self);
    fn die(&self) -> !;

    /// Waits while the endpoint makes no progress, as in a program that computes.
    fn await_flag(&self, flag: &str) {
        for _ in 0..PATIENCE.as_millis() {
            if self.is_raised(flag) {
                return;
            }
            self.pause();
        }
        panic!("{flag} was never raised");
    }
}

pub struct Rank {
    pub ep: Endpoint,
    pub world: Group,
    pub rank: usize,
    /// The next rank, round the ring.
    pub other: Peer,
    pub stage: Box<dyn Backstage>,
    /// The same on every rank.
    pub seed: u64,
}

impl Rank {
    fn new((ep, world): (Endpoint, Group), stage: Box<dyn Backstage>, seed: u64) -> Self {
        let (rank, other) = (world.rank(), world.peer((world.rank() + 1) % world.size()));
        Self { ep, world, rank, other, stage, seed }
    }

    /// When it returns, every message posted before it has arrived.
    pub fn barrier(&mut self) {
        let (channel, world) = (Channel::new(u16::MAX), &self.world);
        let peers = (0..world.size()).map(|rank| world.peer(rank));
        self.ep
            .scope(|scope| {
                for peer in peers {
                    scope.post(Op::recv(
                        Match::tag(0).from(peer).channel(channel),
                        Vec::<u8>::new(),
                    ))?;
                    scope.post(Op::send(peer, 0, &NOTHING).channel(channel))?;
                }
                Ok(())
            })
            .unwrap();
    }

    /// Makes progress, and receives nothing, until a flag is raised.
    pub fn progress_until(&mut self, flag: &str) {
        for _ in 0..1000 * PATIENCE.as_millis() {
            if !self.ep.progress() {
                if self.stage.is_raised(flag) {
                    return;
                }
                let _ = self.ep.probe_timeout(
                    Match::any().channel(Channel::new(9999)),
                    Duration::from_millis(1),
                );
            }
        }
        panic!("{flag} was never raised");
    }

    /// Selects `tag` from the next rank.
    pub fn from(&self, tag: u64) -> Match {
        Match::tag(tag).from(self.other)
    }

    /// Receives `pattern(len, mark)`, whatever its length.
    pub fn expect(&mut self, selector: Match, len: usize, mark: u64) -> Envelope {
        let (bytes, envelope) = self.ep.recv_vec::<u8>(selector).unwrap();
        assert!(bytes == pattern(len, mark), "{envelope:?} is not {len} bytes marked {mark}");
        envelope
    }

    pub fn registered(&mut self, bytes: &[u8]) -> matchwire::Buf {
        let mut buf = self.ep.alloc(bytes.len()).unwrap();
        buf.copy_from_slice(bytes);
        buf
    }
}

/// Bytes that depend on their position and on `mark`.
pub fn pattern(len: usize, mark: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(mark).fill(&mut bytes);
    bytes
}

#[track_caller]
pub fn kind_of<T: std::fmt::Debug>(result: Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}
