//! Every test that needs a job: the providers' contract, the core's logic, faults, and the command.

#[macro_use]
mod harness;

mod auto_traits;
mod command;
mod conformance;
mod contract;
mod hosts;
mod processes;
mod promises;
mod recovery;
mod service;
mod simulated;
