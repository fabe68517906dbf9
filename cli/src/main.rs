//! The `matchwire` command.

#![deny(unsafe_code)]

mod bench;
mod info;
mod mpi;
mod payload;
mod report;
mod run;
mod stdio;
mod sys;
mod table;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};
use nix::sys::signal::{self, Signal};

use stdio::Standard;

const EXAMPLES: &str = "\
Examples:
  matchwire info --check              Is this machine ready?
  matchwire bench                     A summary of this machine's speed
  matchwire run -n 4 ./program        A job of four ranks
  matchwire run --mpi -n 4 ./program  The same, for a program that was built for MPICH
  srun -N 2 matchwire report          Test two nodes, and write a file to send us
  matchwire completions bash > /etc/bash_completion.d/matchwire";

/// Starts, measures and examines matchwire jobs
#[derive(Parser)]
#[command(name = "matchwire", version, after_help = EXAMPLES)]
struct Arguments {
    /// Print the library's log from this level up: warn, info or debug
    #[arg(long, global = true, value_name = "LEVEL")]
    log: Option<tracing_subscriber::filter::LevelFilter>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program as the ranks of a job on this machine, or on several
    #[command(after_help = run::EXAMPLES)]
    Run {
        #[command(flatten)]
        options: run::Options,
        #[command(flatten)]
        nodes: run::NodeOptions,
    },
    /// Print the shell commands that have other launchers and compilers use the MPI library
    #[command(after_help = mpi::EXAMPLES)]
    Mpi(mpi::Options),
    /// Measure latency, message rate and bandwidth
    #[command(after_help = bench::EXAMPLES)]
    Bench(Box<bench::Options>),
    /// Show providers, devices and settings, or check this machine
    #[command(after_help = info::EXAMPLES)]
    Info(info::Options),
    /// Check and measure every protocol between two nodes, and write one file about them
    #[command(after_help = report::EXAMPLES)]
    Report(report::Options),
    /// Print a shell's completions for this command
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

/// Writes a line to standard error in one piece, since ranks share it.
fn complain(text: impl std::fmt::Display) {
    let _ = Standard::Error.write_all(format!("matchwire: {text}\n").as_bytes());
}

/// Writes to standard output. If nobody reads that any more, the process ends as a filter would.
fn print(text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let written = Standard::Output.write_all(text.as_ref());
    if written.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe) {
        sys::restore_default(Signal::SIGPIPE)?;
        signal::raise(Signal::SIGPIPE)?;
    }
    anyhow::Context::context(written, "cannot print")
}

fn main() -> ExitCode {
    let Arguments { log, command } = Arguments::parse();
    if let Some(level) = log {
        tracing_subscriber::fmt().with_max_level(level).with_writer(io::stderr).init();
    }
    let status = match command {
        Command::Run { options, nodes } => run::main(options, &nodes),
        Command::Mpi(options) => mpi::main(&options),
        Command::Bench(options) => bench::main(&options),
        Command::Info(options) => info::main(&options),
        Command::Report(options) => report::main(&options),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "matchwire", &mut script);
            print(script).map(|()| 0)
        }
    };
    ExitCode::from(status.unwrap_or_else(|error| {
        complain(format_args!("{error:#}"));
        1
    }))
}
