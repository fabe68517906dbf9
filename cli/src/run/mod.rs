//! `matchwire run`: a PMI-1 launcher, of which each node of a job runs one.
//!
//! It is two processes, so that whichever is killed, the other ends the job. The front one takes
//! signals. Its child, the supervisor, starts the ranks and serves them.

mod cluster;
mod connections;
mod ending;
mod family;
mod job;
mod limits;
mod nodes;
mod output;
mod pmi;
mod rank;
mod signals;
mod supervisor;
mod verdict;

use std::{
    ffi::OsString,
    io::Write,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use nix::{
    libc::SI_KERNEL,
    sys::{
        prctl,
        signal::{SigSet, Signal, raise},
        signalfd::{SfdFlags, SignalFd},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::{ForkResult, Pid, fork},
};
pub use nodes::NodeOptions;

use crate::{mpi, sys};

/// More than one machine can run, and few enough that a slip of the finger is refused.
pub const MAX_RANKS: i64 = 4096;

pub const EXAMPLES: &str = "\
Examples:
  matchwire run -n 4 ./program --size 100
  matchwire run -n 8 --label --keep-going ./program
  matchwire run --mpi -n 4 python3 program.py
  MATCHWIRE_STALL=10s matchwire run -n 4 ./program     Explain a hang

On two machines, each with the same MATCHWIRE_SECRET:
  a$ matchwire run -n 4 --nodes 2 --node-rank 0 --rendezvous a:7000 ./program
  b$ matchwire run -n 4 --nodes 2 --node-rank 1 --rendezvous a:7000 ./program";

const FORWARDED: [Signal; 6] = {
    use Signal::*;
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]
};
/// Marks a signal that came from the terminal, which has sent it to the whole process group.
const DELIVERED: u8 = 0x80;
/// An ending signal that comes again within this time is the same request: `timeout`, for one, sends
/// it to the launcher and then to its process group.
const ECHO: Duration = Duration::from_millis(50);

#[derive(Args, Default)]
pub struct Options {
    /// How many ranks to start on this machine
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
    /// Run an MPI program that was built for MPICH, on matchwire's MPI library
    #[arg(long)]
    pub mpi: bool,
    /// Variables to set for the ranks.
    #[arg(skip)]
    pub environment: Vec<(&'static str, OsString)>,
    /// An exit status that the ranks explain themselves.
    #[arg(skip)]
    pub explained: Option<u8>,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

pub fn main(mut options: Options, nodes: &NodeOptions) -> Result<u8> {
    if !options.mpi {
        return launch_node(&options, nodes);
    }
    mpi::check_is_not_for_open_mpi(&options.command[0])?;
    let installation = mpi::Installation::for_one_job()?;
    options.environment = mpi::environment(&installation);
    launch_node(&options, nodes)
}

/// Runs a job on this machine alone, as [`launch_node`] does.
pub fn launch(options: &Options) -> Result<u8> {
    launch_node(options, &NodeOptions::default())
}

/// Runs this node's ranks, and returns the job's exit status. The process must have no other thread.
fn launch_node(options: &Options, nodes: &NodeOptions) -> Result<u8> {
    // If SIGCHLD were ignored, no status could be collected.
    sys::restore_default(Signal::SIGCHLD)?;
    let has_room_to_listen = limits::raise_descriptors(options, nodes.count())?;
    let mut signals: SigSet = FORWARDED.into_iter().chain([Signal::SIGCHLD]).collect();
    // With SIGXFSZ blocked, output past the limit on a file's size is a write that fails.
    (signals | Signal::SIGXFSZ).thread_block()?;
    prctl::set_child_subreaper(true)?;
    let (orders, mut to_supervisor) = std::io::pipe()?;
    #[allow(unsafe_code)]
    // SAFETY: there is only one thread.
    let forked = unsafe { fork() };
    match forked.context("cannot start the supervisor")? {
        ForkResult::Child => {
            drop(to_supervisor);
            supervisor::supervise(options, nodes, has_room_to_listen, orders)
        }
        ForkResult::Parent { child } => {
            drop(orders);
            signals.add(Signal::SIGTSTP);
            signals.thread_block()?;
            let status = relay(&signals, child, &mut to_supervisor);
            family::end_descendants();
            status
        }
    }
}

fn relay(signals: &SigSet, supervisor: Pid, orders: &mut impl Write) -> Result<u8> {
    let signals = SignalFd::with_flags(signals, SfdFlags::SFD_CLOEXEC)?;
    let mut last: Option<(Signal, Instant)> = None;
    loop {
        let Ok(Some(info)) = signals.read_signal() else { continue };
        let signal = Signal::try_from(info.ssi_signo as i32)?;
        // A terminal that hangs up tells only the leader of its session.
        let from_terminal = info.ssi_code == SI_KERNEL && signal != Signal::SIGHUP;
        match signal {
            Signal::SIGCHLD => match waitpid(supervisor, Some(WaitPidFlag::WNOHANG))? {
                WaitStatus::Exited(_, code) => return Ok(code as u8),
                WaitStatus::Signaled(_, signal, _) => {
                    crate::complain(format_args!("the job's supervisor was killed by {signal}"));
                    return Ok(128 + signal as u8);
                }
                _ => {}
            },
            Signal::SIGTSTP => suspend(from_terminal)?,
            Signal::SIGINT | Signal::SIGTERM
                if last.is_some_and(|(last, time)| last == signal && time.elapsed() < ECHO) => {}
            _ => {
                last = Some((signal, Instant::now()));
                let mark = if from_terminal { DELIVERED } else { 0 };
                let _ = orders.write_all(&[signal as u8 | mark]);
            }
        }
    }
}

/// Stops the whole job with this process, and continues it when this process is continued.
fn suspend(from_terminal: bool) -> Result<()> {
    use rustix::process::Signal as Sent;
    for member in family::descendants() {
        match member.is_in_group {
            true if from_terminal => {}
            true => member.signal(Sent::TSTP),
            // The kernel discards SIGTSTP in a group that no shell controls.
            false => member.signal(Sent::STOP),
        }
    }
    let stop = SigSet::from(Signal::SIGTSTP);
    raise(Signal::SIGTSTP)?;
    stop.thread_unblock()?;
    stop.thread_block()?;
    for member in family::descendants() {
        member.signal(Sent::CONT);
    }
    Ok(())
}
