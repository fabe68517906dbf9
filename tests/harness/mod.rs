//! Runs a function as every rank of a job, in real processes or in a simulation.

pub mod allocations;
mod connector;
pub mod devices;
pub mod executor;
pub mod faults;
mod needs;
pub mod network;
mod network_rdma;
pub mod pids;
pub mod placement;
pub mod processes;
mod rank;
pub mod shm;
mod shm_control;
pub mod simulation;
mod symbols;

use std::time::Duration;

use matchwire::{ErrorKind, Key, Result, SegmentRange};
pub use needs::Need;
pub use rank::Rank;

/// Longer than any step of a healthy test takes on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const NOTHING: [u8; 0] = [];
/// Sizes on both sides of each boundary between protocols.
pub const SIZES: [usize; 13] =
    [0, 1, 8, 9, 72, 73, 1064, 1065, 16384, 16385, 32769, 49152, 300_001];
/// A length that is announced, and one that is not.
pub const LONG: usize = 100_000;
pub const SHORT: usize = 100;

/// Makes each listed function a test on each of some providers, which are named as their tests are.
macro_rules! on {
    (@shm $path:expr, $job:expr, $body:ident) => { crate::harness::processes::run($path, $job, $body) };
    (@tcp $path:expr, $job:expr, $body:ident) => { crate::harness::devices::on_tcp($path, $job, $body) };
    (@verbs $path:expr, $job:expr, $body:ident) => { crate::harness::devices::on_verbs($path, $job, $body) };
    (@fabric $path:expr, $job:expr, $body:ident) => { crate::harness::devices::on_fabric($path, $job, $body) };
    (@simulated $path:expr, $job:expr, $body:ident) => { crate::harness::simulation::run_seeds(&$job, $body) };
    (@one [$($provider:ident $(= $setting:expr)?),*] $body:ident, $job:expr) => {
        mod $body {
            use super::*;

            $(#[test]
            fn $provider() {
                on!(@$provider concat!(module_path!(), "::", stringify!($provider)), $job $(.set("provider", $setting))?, $body);
            })*
        }
    };
    ($providers:tt $($body:ident: $job:expr,)*) => { $(on!(@one $providers $body, $job);)* };
}

/// Makes a test for each provider, which runs `$body` in that many jobs. `$job` makes each from its seed.
macro_rules! rounds {
    ($job:ident, $body:ident; $($name:ident: $count:literal = $provider:expr,)*) => {$(
        #[test]
        fn $name() {
            for seed in seeds($count).take(if processes::is_rank() { 1 } else { usize::MAX }) {
                let job = $job(seed).set("provider", $provider);
                on!(@$name concat!(module_path!(), "::", stringify!($name)), job, $body);
            }
        }
    )*};
}

macro_rules! on_every_provider {
    ($($tests:tt)*) => {
        on! { [shm = "shm", tcp = "tcp", verbs = "verbs", fabric = crate::harness::devices::fabric(), simulated] $($tests)* }
    };
}

macro_rules! on_real_providers {
    ($($tests:tt)*) => {
        on! { [shm = "shm", tcp = "tcp", verbs = "verbs", fabric = crate::harness::devices::fabric()] $($tests)* }
    };
}

macro_rules! on_networks {
    ($($tests:tt)*) => { on! { [tcp = "tcp", verbs = "verbs", fabric = crate::harness::devices::fabric()] $($tests)* } };
}

/// On every provider, and also with one-sided operations emulated where they could be direct.
macro_rules! on_every_path {
    ($($body:ident: $job:expr,)*) => {
        on_every_provider! { $($body: $job,)* }

        mod emulated {
            use super::*;

            in_processes! { $($body: $job.set("provider", "shm").set("one_sided", "emulated"),)* }
        }
    };
}

/// In real processes, with whatever providers the job's own settings choose.
macro_rules! in_processes {
    ($($tests:tt)*) => { on! { [shm] $($tests)* } };
}

#[derive(Clone)]
pub struct Job {
    pub ranks: usize,
    /// Each with the one rank that it is for, if it is not for all.
    settings: Vec<(Option<usize>, &'static str, &'static str)>,
    /// The settings that apply only to a test over libfabric.
    fabric_settings: Vec<(Option<usize>, &'static str, &'static str)>,
    needs: Vec<Need>,
    /// The rank that is meant to die.
    pub victim: Option<usize>,
    /// Whether any rank may die that has first raised the flag `doomed-RANK`.
    pub has_doomed: bool,
    /// Runs in each real process before it joins.
    pub prelude: fn(usize),
    /// What real processes find in place of a provider's library, and their further variables.
    stand_in: Option<devices::StandIn>,
    variables: Vec<(&'static str, &'static str)>,
    /// How many simulations to run.
    pub seeds: u64,
    /// The seed of real processes.
    pub round: u64,
    /// How many RTSs a simulated rank keeps.
    pub header_limit: usize,
    /// The node of each simulated rank, unless the seed chooses.
    node_of: Option<fn(usize) -> u64>,
}

impl Job {
    pub fn of(ranks: usize) -> Self {
        // An emulated machine can be slower than the default allows for.
        let settings = vec![(None, "linger", "100s")];
        Self {
            ranks,
            settings,
            fabric_settings: Vec::new(),
            needs: Vec::new(),
            victim: None,
            has_doomed: false,
            prelude: |_| {},
            stand_in: None,
            variables: Vec::new(),
            seeds: 24,
            round: 0,
            header_limit: matchwire_core::setup::HEADER_LIMIT,
            node_of: None,
        }
    }

    pub fn set(mut self, name: &'static str, value: &'static str) -> Self {
        self.settings.push((None, name, value));
        self
    }

    pub fn set_on(mut self, rank: usize, name: &'static str, value: &'static str) -> Self {
        self.settings.push((Some(rank), name, value));
        self
    }

    pub fn set_on_fabric(mut self, name: &'static str, value: &'static str) -> Self {
        self.fabric_settings.push((None, name, value));
        self
    }

    /// The test does not apply to a variant of a provider that lacks this, and passes there without running.
    pub fn needs(mut self, need: Need) -> Self {
        self.needs.push(need);
        self
    }

    /// Puts a stand-in with this profile, or with none, in front of its library. The first to be given counts.
    pub fn behind(self, stand_in: devices::StandIn, profile: &'static str) -> Self {
        if self.stand_in.is_some() {
            return self;
        }
        let job = Self { stand_in: Some(stand_in), ..self };
        if profile.is_empty() { job } else { job.with_variable("STAND_IN", profile) }
    }

    pub fn with_variable(mut self, name: &'static str, value: &'static str) -> Self {
        self.variables.push((name, value));
        self
    }

    pub fn losing(self, rank: usize) -> Self {
        Self { victim: Some(rank), ..self }
    }

    pub fn losing_the_doomed(self) -> Self {
        Self { has_doomed: true, ..self }
    }

    pub fn after(self, prelude: fn(usize)) -> Self {
        Self { prelude, ..self }
    }

    pub fn seeds(self, seeds: u64) -> Self {
        Self { seeds, ..self }
    }

    pub fn round(self, round: u64) -> Self {
        Self { round, ..self }
    }

    pub fn on_nodes(self, node_of: fn(usize) -> u64) -> Self {
        Self { node_of: Some(node_of), ..self }
    }

    fn builder(&self, rank: usize) -> matchwire::Builder {
        let settings =
            self.settings.iter().filter(|setting| setting.0.is_none_or(|only| only == rank));
        settings
            .fold(matchwire::Builder::new(), |builder, (_, name, value)| builder.set(name, value))
    }
}

/// What ranks can do without the library.
pub trait Backstage {
    fn raise(&self, flag: &str);
    fn is_raised(&self, flag: &str) -> bool;
    fn pause(&self);
    fn die(&self) -> !;

    /// A real process goes on meanwhile, and so dies in the middle of anything.
    fn die_after(&self, _delay: Duration) {
        self.die()
    }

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

/// The seeds of a test that runs `count` by default. `SUITE_SEED=N` runs that one alone, and
/// `SUITE_EFFORT=N` N times as many.
pub fn seeds(count: u64) -> std::ops::Range<u64> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    number("SUITE_SEED")
        .map_or(0..count * number("SUITE_EFFORT").unwrap_or(1), |seed| seed..seed + 1)
}

pub fn contents(range: &SegmentRange) -> Vec<u8> {
    let mut bytes = vec![0; range.len()];
    range.read(0, &mut bytes).unwrap();
    bytes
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

/// A key with one of its words changed, and a checksum to suit.
pub fn forge(key: &[u8], word: usize, change: impl Fn(u64) -> u64) -> Key {
    let (mut bytes, at) = (key[..key.len() - 8].to_vec(), 1 + 8 * word);
    let value = change(u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap()));
    bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
    bytes.extend_from_slice(&blake3::hash(&bytes).as_bytes()[..8]);
    Key::from_bytes(&bytes).unwrap()
}
