//! What the core is given when an endpoint opens: its settings, its job, and the outside world.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use matchwire_shm::SharedMemory;
use matchwire_transport::{Connector, Network, Provider, wireup::Admission};

pub use crate::algorithm::{Algorithm, Kind, Preferences};
use crate::{Address, Result};

/// The most ranks that a job can have.
pub const MAX_RANKS: u32 = 1 << 24;

/// The usual [`Config::header_limit`], which takes about 11 MiB.
pub const HEADER_LIMIT: usize = 1 << 16;

/// How an endpoint passes the time when there is nothing to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WaitMode {
    /// Spin, then yield, then sleep.
    #[default]
    Auto,
    /// Never give up the core.
    Spin,
    /// Sleep at once.
    Sleep,
}

/// The settings that the core acts on. Their defaults and meanings are in `matchwire`'s table.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Config {
    pub eager_limit: usize,
    pub unexpected_budget: usize,
    /// How many RTSs are kept beyond the budget, before senders are made to hold theirs.
    pub header_limit: usize,
    /// The shortest transfer whose ordinary memory is registered, unless measured costs decide.
    pub register_from: Option<usize>,
    pub wait: WaitMode,
    pub grace: Duration,
    pub linger: Duration,
    pub emulate_one_sided: bool,
    pub max_pending: usize,
    pub stall: Option<Duration>,
    pub prints_statistics: bool,
    pub traces: bool,
    /// Names the node: endpoints that can share memory have the same number.
    pub node: u64,
    pub collectives: Preferences,
}

/// A provider of either kind.
pub enum AnyProvider {
    /// Shared memory, whose channels the core drives itself.
    Shm(Box<dyn SharedMemory>),
    /// A network.
    Network(Box<dyn Network>),
}

impl AnyProvider {
    /// What both kinds do.
    #[inline]
    pub fn as_provider(&self) -> &dyn Provider {
        match self {
            Self::Shm(shm) => &**shm,
            Self::Network(network) => &**network,
        }
    }

    /// What both kinds of provider do, for the calls that change one.
    #[inline]
    pub fn as_provider_mut(&mut self) -> &mut dyn Provider {
        match self {
            Self::Shm(shm) => &mut **shm,
            Self::Network(network) => &mut **network,
        }
    }
}

/// Finds endpoints by host and port.
pub trait Dialer: Send + Sync {
    /// The address of the endpoint that listens at `place`. The call may block, and gets a thread of its own.
    fn look_up(&self, place: &str) -> Result<Address>;
}

/// Time, the scheduler, files and names, which a simulation replaces.
pub trait Host: Send {
    /// The present.
    fn now(&self) -> Instant;

    /// The algorithm that tuning has found to be the fastest for a class of collectives.
    fn recall(&self, _class: &str) -> Option<&str> {
        None
    }

    /// Keeps what tuning has found.
    fn remember(&mut self, _class: &str, _algorithm: &str) {}

    /// Keeps some lines of a trace.
    fn write_trace(&mut self, _events: &str) {}

    /// Has `report` called whenever someone outside the program asks for a stall report.
    fn on_request(&mut self, _report: Box<dyn Fn() + Send>) -> Result<()> {
        Ok(())
    }

    /// The means to dial.
    fn dialer(&self) -> Option<Arc<dyn Dialer>> {
        None
    }

    /// Lets something else use the core.
    fn yield_now(&mut self);

    /// Blocks until a provider may have an event or `timeout` has passed, and for at most `nap` if one
    /// of them could miss its event.
    fn sleep(&mut self, providers: &[AnyProvider], timeout: Option<Duration>, nap: Duration);
}

/// Knows the addresses of a job's ranks. Dropping it leaves the job.
pub trait Directory: Send {
    /// Makes this rank's address known, and returns once every rank has done so.
    fn publish(&mut self, address: &Address) -> Result<()>;

    /// The address that `rank` published.
    fn lookup(&mut self, rank: u32) -> Result<Address>;

    /// Hears that the endpoint is closing, before any peer can notice.
    fn note_closing(&mut self) {}

    /// Hears that `rank` has closed or been lost while this endpoint was open.
    fn note_lost(&mut self, _rank: u32) {}
}

/// Everything that an endpoint is made of.
pub struct Setup {
    /// Its settings.
    pub config: Config,
    /// Its identity and budget, as given to its providers.
    pub admission: Admission,
    /// How many ranks its job has.
    pub size: u32,
    /// Their addresses, unless it is alone.
    pub directory: Option<Box<dyn Directory>>,
    /// Its providers, best first.
    pub providers: Vec<AnyProvider>,
    /// What makes their links.
    pub connector: Box<dyn Connector>,
    /// The outside world.
    pub host: Box<dyn Host>,
}
