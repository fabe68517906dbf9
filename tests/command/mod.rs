//! The `matchwire` command, as a user runs it.

mod bench;
mod examples;
mod info;
mod joining;
mod launchers;
mod mpi;
mod observing;
mod operating;
mod report;
mod run;
mod tuning;

use crate::harness::processes::{Ended, Running, matchwire};

fn output(arguments: &[&str]) -> Ended {
    Running::start(matchwire().args(arguments).stdin(std::process::Stdio::null())).finish()
}
