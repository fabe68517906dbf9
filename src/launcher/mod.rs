//! Finds the launcher that started this process, and says what is asked of one.

mod ending;
#[cfg(fuzzing)]
pub mod fuzzing;
mod hold;
mod mapping;
mod offer;
mod owner;
mod peers;
mod pmi;
mod pmix;
mod rounds;
mod session;
mod unreachable;
mod variables;

use std::{env::var_os, fmt, io::Write, time::Duration};

pub use ending::abort;
pub(crate) use hold::hold;
pub use offer::SOCKET_VARIABLE;
pub use owner::OWNER_VARIABLE;
pub use pmi::JOB_KEY;
pub(crate) use rounds::Seed;
pub(crate) use session::Session;
pub(crate) use variables::spare_store;

use matchwire_transport::LocalRanks;

use crate::{
    Error, ErrorKind, Result,
    settings::{PMIX_LIBRARY, Values},
};
use offer::Offer;
use owner::Claim;

/// Where the launcher has put this rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Placement {
    /// On the job's only node.
    Together,
    /// On this one of several.
    Node(u32, LocalRanks),
    Unknown,
}

impl Placement {
    /// The ranks of this machine. If nothing tells, there is taken to be one for each of its cores.
    pub(crate) fn local_ranks(self, rank: u32, size: u32) -> LocalRanks {
        let number = |name| std::env::var(name).ok()?.trim().parse().ok();
        match self {
            Self::Together => LocalRanks { index: rank, count: size },
            Self::Node(_, local) => local,
            Self::Unknown => {
                let cores = std::fs::read_dir("/sys/bus/cpu/devices").map_or(1, Iterator::count);
                let count = number("LOCAL_WORLD_SIZE").unwrap_or(size.min(cores as u32)).max(1);
                LocalRanks { index: number("LOCAL_RANK").unwrap_or(rank), count }
            }
        }
    }
}

/// A connection with a launcher, which keeps values for the ranks of a job.
trait Launcher: Send + Sync {
    /// This process's rank, and how many there are.
    fn rank_and_size(&self) -> (u32, u32);

    fn placement(&self) -> Result<Placement>;

    /// A secret that only this job's ranks have. It is present if the values cross a network of ours,
    /// on which others could read them.
    fn key(&self) -> Result<Option<[u8; 32]>> {
        Ok(None)
    }

    /// Stores a value, which others can get after the next barrier. A rank uses a key once.
    fn put(&self, key: &str, bytes: &[u8]) -> Result<()>;

    /// Unless the value was shared, its owner must have a barrier still to come.
    fn get(&self, rank: u32, key: &str) -> Result<Vec<u8>>;

    fn barrier(&self) -> Result<()>;

    /// Every rank puts a value under `key`, and can then get the others' at any time.
    fn share(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.put(key, bytes)?;
        self.barrier()
    }

    /// Whether `get` has to wait while another thread is in `barrier`.
    fn is_serial(&self) -> bool;

    /// Whether it is `matchwire run`, which decides by itself what a rank's failure means.
    fn is_built_in(&self) -> bool {
        false
    }

    /// Says that this rank has no endpoint left, before any peer can notice. `first_lost` is a
    /// rank that left before it.
    fn note_closed(&self, _first_lost: Option<u32>) {}

    /// Says that this rank is about to exit with a failure, whatever other threads are doing.
    fn note_failing(&self, _first_lost: Option<u32>) {}

    /// Waits until every rank has started, where the launcher cannot end the job before then.
    fn await_start(&self) -> Result<()> {
        Ok(())
    }

    /// Asks for the end of the whole job, whatever other threads are doing.
    fn abort(&self, code: u8);

    /// Says that this rank ends as it meant to.
    fn finalize(&self);
}

pub(crate) fn failure(text: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Launcher, text)
}

/// Writes a line to standard error in one piece, since ranks share it.
pub(crate) fn say(text: impl fmt::Display) {
    let _ = std::io::stderr().write_all(format!("matchwire: {text}\n").as_bytes());
}

/// Whether a launcher started this process, so that [`init`](crate::init) would join its job, or
/// say why it cannot. A helper that a rank has started is not launched.
pub fn is_launched() -> bool {
    !matches!(find(), Ok(None))
}

/// The launcher to join, or nothing if this process is a job of one.
fn find() -> Result<Option<Offer>> {
    if owner::is_helper()? {
        return Ok(None);
    }
    match owner::offers().into_iter().next() {
        Some(offer) => Ok(Some(offer)),
        None if var_os("PMI_FD").is_some() => Err(pmi::closed()),
        None => unreachable::obstacle().map_or(Ok(None), Err),
    }
}

/// Greets the launcher, if there is one. Bad settings matter only where there is no PMI.
fn connect(values: &Result<Values>) -> Result<Option<(Box<dyn Launcher>, Claim)>> {
    let Some(offer) = find()? else { return Ok(None) };
    let claim = Claim::take(&offer)?;
    let launcher: Box<dyn Launcher> = match offer {
        Offer::BuiltIn { name, socket } => Box::new(pmi::Pmi::attach(&name, socket)?),
        Offer::Pmi(socket) => Box::new(pmi::Pmi::inherit(socket)?),
        Offer::Pmix => {
            let library =
                values.as_ref().map_or(PMIX_LIBRARY.as_ref(), |values| &*values.pmix_library);
            let timeout = values.as_ref().map_or(Duration::MAX, |values| values.join_timeout);
            Box::new(pmix::Pmix::join(library, timeout)?)
        }
        Offer::Variables => Box::new(variables::join(values.clone()?)?),
    };
    Ok(Some((launcher, claim)))
}
