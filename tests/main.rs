//! Every test that needs a job: the providers' contract, the core's logic, faults, and the command.

// A borrowed buffer and an owned one take different paths.
#![allow(clippy::needless_borrows_for_generic_args)]

#[macro_use]
mod harness;

mod auto_traits;
mod command;
mod conformance;
mod contract;
mod hosts;
mod processes;
mod promises;
mod service;
mod simulated;
