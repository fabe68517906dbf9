//! What only the in-memory providers can show.

mod algorithms;
mod choice;
mod crossing;
mod faults;
mod incast;
mod scale;
mod shm;
