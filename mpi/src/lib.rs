//! An MPI library with MPICH's ABI, over the public API of `matchwire`. The `matchwire` command builds it as a shared
//! library, and carries that inside itself.
//!
//! - `abi` has the exported functions, which are generated from `interface.txt`, and all that touches C's pointers.
//!   `memory` does the same for the program's buffers.
//! - `engine` owns the endpoint. It makes progress, runs the tasks behind nonblocking calls, and has threads take turns.
//! - `direct` has short paths for the calls that programs make most.
//! - The other modules are MPI's chapters. An operation with several steps is an `async` function, which a blocking call
//!   waits for and a nonblocking one leaves to a task.

#![cfg(feature = "library")]
#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod abi;
mod attribute;
mod collective;
mod comm;
mod datatype;
mod direct;
mod engine;
mod error;
mod file;
mod group;
mod handle;
mod info;
mod job;
#[allow(unsafe_code)]
mod memory;
mod operator;
mod p2p;
mod packing;
mod request;
mod tools;
mod topology;
mod window;
