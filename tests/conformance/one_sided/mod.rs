//! One-sided operations, done directly and emulated.

mod atomics;
mod counters;
mod denial;
mod model;
mod revoking;
mod transfers;
