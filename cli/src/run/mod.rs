//! `matchwire run`: a PMI-1 launcher for one machine.
//!
//! It is two processes, so that whichever is killed, the other ends the job. The front one takes
//! signals. Its child, the supervisor, starts the ranks and serves them.

mod family;
mod label;
mod pmi;
mod rank;
mod supervisor;
mod verdict;

use std::{ffi::OsString, io::Write};

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use nix::{
    libc::SI_KERNEL,
    sys::{
        prctl,
        signal::{SigHandler, SigSet, Signal, signal},
        signalfd::{SfdFlags, SignalFd},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::{ForkResult, Pid, fork},
};

/// More than one machine can run, and few enough that a slip of the finger is refused.
pub const MAX_RANKS: i64 = 4096;

pub const EXAMPLES: &str = "\
Examples:
  matchwire run -n 4 ./program --size 100
  matchwire run -n 8 --label --keep-going ./program
  MATCHWIRE_STALL=10s matchwire run -n 4 ./program     Explain a hang";

const FORWARDED: [Signal; 6] = {
    use Signal::*;
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]
};
/// Marks a signal that came from the terminal, which has sent it to the ranks as well.
const DELIVERED: u8 = 0x80;

#[derive(Args)]
pub struct Options {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_RANKS))]
    pub ranks: u32,
    /// Start each line of output with its rank
    #[arg(short, long)]
    pub label: bool,
    /// Let the other ranks go on when one fails
    #[arg(short, long)]
    pub keep_going: bool,
    /// Do not bind ranks to cores
    #[arg(long)]
    pub no_bind: bool,
    /// An exit status that the ranks explain themselves.
    #[arg(skip)]
    pub explained: Option<u8>,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

/// Runs a job and returns its exit status. The process must have no other thread.
pub fn launch(options: &Options) -> Result<u8> {
    // SAFETY: the default action is no handler. If it were ignored, no status could be collected.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let signals: SigSet = FORWARDED.into_iter().chain([Signal::SIGCHLD]).collect();
    signals.thread_block()?;
    prctl::set_child_subreaper(true)?;
    let (orders, mut to_supervisor) = std::io::pipe()?;
    // SAFETY: there is only one thread.
    match unsafe { fork() }.context("cannot start the supervisor")? {
        ForkResult::Child => {
            drop(to_supervisor);
            supervisor::supervise(options, orders)
        }
        ForkResult::Parent { child } => {
            drop(orders);
            let status = relay(&signals, child, &mut to_supervisor);
            family::end_descendants();
            status
        }
    }
}

fn relay(signals: &SigSet, supervisor: Pid, orders: &mut impl Write) -> Result<u8> {
    let signals = SignalFd::with_flags(signals, SfdFlags::SFD_CLOEXEC)?;
    loop {
        let Ok(Some(info)) = signals.read_signal() else { continue };
        if info.ssi_signo != Signal::SIGCHLD as u32 {
            let from_terminal =
                info.ssi_code == SI_KERNEL && info.ssi_signo != Signal::SIGHUP as u32;
            let _ = orders
                .write_all(&[info.ssi_signo as u8 | if from_terminal { DELIVERED } else { 0 }]);
            continue;
        }
        match waitpid(supervisor, Some(WaitPidFlag::WNOHANG))? {
            WaitStatus::Exited(_, code) => return Ok(code as u8),
            WaitStatus::Signaled(_, signal, _) => {
                crate::complain(format_args!("the job's supervisor was killed by {signal}"));
                return Ok(128 + signal as u8);
            }
            _ => {}
        }
    }
}
