//! What every provider must do, written once.

mod budget;
mod buffers;
mod cancel;
mod closing;
pub mod collective;
mod forms;
mod insight;
mod levels;
mod loss;
mod matching;
mod one_sided;
mod persistent;
mod probe;
pub mod traffic;
