//! Safe wrappers of the unsafe calls that set up signals and child processes.

#![allow(unsafe_code)]

use std::{
    io,
    os::unix::{net::UnixStream, process::CommandExt},
    process::Command,
};

use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use rustix::{
    io::{FdFlags, fcntl_setfd},
    process::{self, getpid, getppid, set_parent_process_death_signal},
    thread::{CpuSet, sched_setaffinity},
};

/// Gives a signal its default action.
pub fn restore_default(signal: Signal) -> nix::Result<()> {
    // SAFETY: the default action is no handler, and the previous handler is discarded unused.
    unsafe { signal::signal(signal, SigHandler::SigDfl) }.map(drop)
}

/// Has the child of `command` die with the thread that spawns it, block no signal, run on `cores`,
/// and inherit `socket`.
pub fn prepare_rank(command: &mut Command, socket: UnixStream, cores: Option<CpuSet>) {
    let supervisor = getpid();
    let prepare = move || {
        set_parent_process_death_signal(Some(process::Signal::KILL))?;
        if getppid() != Some(supervisor) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        SigSet::empty().thread_set_mask()?;
        if let Some(cores) = &cores {
            sched_setaffinity(None, cores)?;
        }
        Ok(fcntl_setfd(&socket, FdFlags::empty())?)
    };
    // SAFETY: the closure makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(prepare) };
}
