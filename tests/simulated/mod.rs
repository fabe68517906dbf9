//! What only the in-memory provider can show.

mod algorithms;
mod choice;
mod faults;
mod scale;
