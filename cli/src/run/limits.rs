//! The system's limits that can keep a job from starting.

use std::io;

use anyhow::{Result, ensure};
use rustix::{
    io::Errno,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

use super::Options;

/// The descriptors that the launcher needs whatever the number of ranks.
const OVERHEAD: u64 = 24;
/// The descriptors of the launcher's endpoint in a job on several nodes. Each node takes two more,
/// since it and this launcher may connect to each other at once.
const ENDPOINT: u64 = 24;

/// Raises the soft limit to the hard one, for the ranks too, which need a few for each peer.
/// Returns whether that leaves room for a second connection with each rank.
pub(super) fn raise_descriptors(options: &Options, nodes: u32) -> Result<bool> {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let inherited = std::fs::read_dir("/proc/self/fd").map_or(3, Iterator::count) as u64;
    let ranks = u64::from(options.ranks);
    let for_nodes = if nodes > 1 { ENDPOINT + 2 * u64::from(nodes) } else { 0 };
    let needed = inherited + OVERHEAD + for_nodes + ranks * if options.label { 3 } else { 1 };
    ensure!(
        needed <= allowed,
        "the launcher needs {needed} descriptors for this job, and the hard limit is {allowed}; \
         raise it with `ulimit -n`"
    );
    Ok(needed + ranks <= allowed)
}

/// What to add to the message of an error that a limit may have caused.
pub(super) fn advice(cause: &io::Error) -> &'static str {
    match Errno::from_io_error(cause) {
        Some(Errno::MFILE) => "; raise the limit on descriptors with `ulimit -n`",
        Some(Errno::AGAIN) => {
            "; raise the limit on processes, `ulimit -u` or the cgroup's pids.max"
        }
        Some(Errno::FBIG) => "; raise the limit on a file's size with `ulimit -f`",
        _ => "",
    }
}
