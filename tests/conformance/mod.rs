//! The core's own logic, written once and run on each provider.

mod budget;
mod buffers;
mod cancel;
pub mod collective;
mod counters;
mod forms;
mod insight;
mod matching;
mod owners;
mod persistent;
mod probe;
mod runtime;
