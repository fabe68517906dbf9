//! Starts one rank.

use std::{
    io,
    os::{fd::AsRawFd, unix::net::UnixStream},
    process::{Child, Command, Stdio},
};

use matchwire::internal::{OWNER_VARIABLE, SOCKET_VARIABLE};
use rustix::{
    fs::fstat,
    thread::{CpuSet, sched_getaffinity},
};

use super::Options;
use crate::sys;

/// Left by an outer launcher, or by the program that started this one. Ranks would take them for
/// those of a launcher that is nested in this one.
const OUTER_VARIABLES: [&str; 4] = ["PMIX_NAMESPACE", "PMIX_RANK", OWNER_VARIABLE, SOCKET_VARIABLE];

/// An equal share of the allowed cores for each rank, or nothing if there are too few.
pub(super) fn share_cores(ranks: u32) -> Vec<CpuSet> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    let set_of = |share: &[usize]| {
        let mut set = CpuSet::new();
        share.iter().for_each(|&core| set.set(core));
        set
    };
    match cores.len() / ranks as usize {
        0 => Vec::new(),
        each => cores.chunks_exact(each).map(set_of).collect(),
    }
}

/// Returns the process, and the launcher's end of its PMI socket. `listener` is the abstract name
/// at which its programs can make connections of their own.
pub(super) fn start(
    options: &Options,
    rank: usize,
    size: usize,
    cores: Option<CpuSet>,
    listener: Option<&str>,
) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);
    command.envs(options.environment.iter().cloned());
    for variable in OUTER_VARIABLES {
        command.env_remove(variable);
    }
    if let Some(name) = listener {
        command.env(SOCKET_VARIABLE, format!("{name} {}", fstat(&theirs)?.st_ino));
    }
    command.env("PMI_FD", theirs.as_raw_fd().to_string());
    command.env("PMI_RANK", rank.to_string()).env("PMI_SIZE", size.to_string());
    if rank != 0 {
        command.stdin(Stdio::null());
    }
    if options.label {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
    }
    sys::prepare_rank(&mut command, theirs, cores);
    let child = command.spawn()?;
    Ok((child, ours))
}
