//! What only the in-memory provider can show.

mod algorithms;
mod faults;
mod scale;
