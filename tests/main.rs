//! Every test that needs a job: the conformance suite, faults, and the command.

#[macro_use]
mod harness;

mod command;
mod conformance;
mod processes;
mod simulated;
