//! The `matchwire` command.

mod bench;
mod run;

use std::{io::Write, process::ExitCode};

use clap::{Parser, Subcommand};

/// Starts and measures matchwire jobs
#[derive(Parser)]
#[command(name = "matchwire", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program as the ranks of a job on this machine
    Run(run::Options),
    /// Measure latency, message rate and bandwidth
    Bench(bench::Options),
}

/// Writes a line to standard error in one piece, since ranks share it.
fn complain(text: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("matchwire: {text}\n").as_bytes());
}

fn main() -> ExitCode {
    let status = match Arguments::parse().command {
        Command::Run(options) => run::launch(&options),
        Command::Bench(options) => bench::main(&options),
    };
    ExitCode::from(status.unwrap_or_else(|error| {
        complain(format_args!("{error:#}"));
        1
    }))
}
