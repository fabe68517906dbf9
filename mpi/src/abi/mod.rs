//! The boundary with C: the ABI's constants, the exported functions and data, and the program's pointers and callbacks.
//!
//! The types that wrap a pointer are made by `unsafe` functions, whose contract is the standard's: the pointer is good
//! for whatever the call that it was given to may do with it. Their methods are safe, and rest on that.

pub mod arguments;
pub mod callbacks;
mod entry;
pub mod fortran;
mod outputs;
pub mod process;
pub mod statuses;

#[allow(dead_code, reason = "some are only for the header")]
pub mod constants {
    include!(concat!(env!("OUT_DIR"), "/constants.rs"));
}

#[allow(
    non_snake_case,
    unsafe_op_in_unsafe_fn,
    unused_parens,
    unused_variables,
    clippy::all,
    reason = "it is generated"
)]
mod exports {
    use super::{
        arguments::{self, Address, Numbers, Place, Text},
        constants::*,
        entry,
        outputs::Output,
        statuses::Statuses,
    };
    use crate::{
        collective::reductions::Recipients,
        comm::Comm,
        datatype::Datatype,
        error::{
            Error,
            handler::{Errhandler, Origin, Subject},
        },
        file::File,
        file::access::{
            Direction::{Read, Write, WriteTogether},
            Pointer::{Individual, Ordered, Shared},
        },
        group::Group,
        handle::Object,
        info::Info,
        job::session::Session,
        memory::{Buffer, Buffers},
        operator::Operator,
        p2p::{Mode, buffered::Process},
        request::completion::Fate,
        window::{Window, access::Destination},
    };

    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}
