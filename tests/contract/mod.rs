//! What every provider must do. CI repeats these tests, and no others, on each variant of a provider.
//!
//! A test belongs here if its outcome depends on the provider, and it does not choose one itself. One that
//! cannot apply to some variant says so with `Job::needs`. A few share their helpers with tests elsewhere,
//! and are only listed here.

mod closing;
mod connecting;
mod cutting_off;
mod evicting;
mod exiting;
mod faults;
mod flow_control;
pub mod frames;
pub mod idling;
mod killing;
mod levels;
mod libfabric;
mod loss;
mod memory;
mod one_sided;
mod taking_back;
pub mod traffic;
