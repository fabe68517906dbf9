//! Finds the launcher that started this process, and says what is asked of one.

mod ending;
#[cfg(fuzzing)]
pub mod fuzzing;
mod hold;
mod mapping;
mod pmi;
mod pmix;
mod rounds;
mod session;

use std::{env::var_os, fmt, io::Write, path::Path};

pub use ending::abort;
pub(crate) use hold::hold;
pub(crate) use rounds::Seed;
pub(crate) use session::Session;

use crate::{Error, ErrorKind, Result};

/// Slurm numbers the steps that `srun` did not start, such as `salloc`'s shell, from here up.
const SPECIAL_STEPS: u32 = 0xffff_fff0;

/// Where the launcher has put this rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Placement {
    /// On the job's only node.
    Together,
    /// On this one of several.
    Node(u32),
    Unknown,
}

/// A connection with a launcher, which keeps values for the ranks of a job.
trait Launcher: Send + Sync {
    /// This process's rank, and how many there are.
    fn rank_and_size(&self) -> (u32, u32);

    fn placement(&self) -> Result<Placement>;

    /// Stores a value, which others can get after the next barrier. A rank uses a key once.
    fn put(&self, key: &str, bytes: &[u8]) -> Result<()>;

    fn get(&self, rank: u32, key: &str) -> Result<Vec<u8>>;

    fn barrier(&self) -> Result<()>;

    /// Whether `get` has to wait while another thread is in `barrier`.
    fn is_serial(&self) -> bool;

    /// Whether it is `matchwire run`, which decides by itself what a rank's failure means.
    fn is_built_in(&self) -> bool {
        false
    }

    /// Says that this rank has no endpoint left, before any peer can notice.
    fn note_closed(&self) {}

    /// Asks for the end of the whole job, whatever other threads are doing.
    fn abort(&self, code: u8);

    /// Says that this rank ends as it meant to.
    fn finalize(&self);
}

fn failure(text: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Launcher, text)
}

/// Writes a line to standard error in one piece, since ranks share it.
fn say(text: impl fmt::Display) {
    let _ = std::io::stderr().write_all(format!("matchwire: {text}\n").as_bytes());
}

/// Whether a launcher started this process, so that [`init`](crate::init) would join its job, or
/// say why it cannot.
pub fn is_launched() -> bool {
    pmi::is_offered() || pmix::is_offered() || obstacle().is_some()
}

/// Why a process that is offered neither protocol must not take itself for a whole job.
fn obstacle() -> Option<Error> {
    if var_os("PMI_PORT").is_some() {
        return Some(failure(
            "the launcher set PMI_PORT, and only PMI_FD is supported; run mpiexec without -pmi-port",
        ));
    }
    // Unlike SLURM_NTASKS, these describe what `srun` started, and not the allocation.
    let number = |name| var_os(name)?.to_str()?.trim().parse::<u32>().ok();
    let (step, tasks) = (number("SLURM_STEP_ID")?, number("SLURM_STEP_NUM_TASKS")?);
    (step < SPECIAL_STEPS && tasks > 1).then(|| {
        failure(format_args!(
            "srun started {tasks} tasks without PMI, so they cannot find each other; \
             use `srun --mpi=pmix` or `srun --mpi=pmi2`"
        ))
    })
}

/// Greets the launcher, if there is one.
fn connect(pmix_library: &Path) -> Result<Option<Box<dyn Launcher>>> {
    // When launchers are nested, both leave their variables, but only the inner leaves a socket.
    match pmi::is_offered().then(pmi::inherit) {
        Some(Ok(socket)) => Ok(Some(Box::new(pmi::Pmi::join(socket)?))),
        _ if pmix::is_offered() => Ok(Some(Box::new(pmix::Pmix::join(pmix_library)?))),
        Some(Err(error)) => Err(error),
        None => obstacle().map_or(Ok(None), Err),
    }
}
