//! What a program can ask about the library, the machine and the time.

use std::rc::Rc;

use rustix::time::{ClockId, Timespec, clock_getres, clock_gettime};

use crate::{
    abi::{arguments::Text, constants::*},
    comm::Comm,
    error::Result,
    info::Info,
};

pub fn get_version() -> Result<(i32, i32)> {
    Ok((VERSION, SUBVERSION))
}

pub fn get_library_version(room: Text) -> Result<i32> {
    let text = format!(
        "matchwire {}, MPI {VERSION}.{SUBVERSION}, with MPICH's ABI",
        env!("CARGO_PKG_VERSION")
    );
    room.write(&text, MAX_LIBRARY_VERSION_STRING)
}

fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn get_processor_name(room: Text) -> Result<i32> {
    room.write(&host(), MAX_PROCESSOR_NAME)
}

/// It knows of no resource within a node, and the standard then asks for no key.
pub fn get_hw_resource_info() -> Result<Info> {
    Ok(Info::default())
}

/// The contents of `MPI_INFO_ENV`.
pub fn environment() -> Info {
    let mut arguments = std::env::args_os().map(|argument| argument.to_string_lossy().into_owned());
    let command = arguments.next().unwrap_or_default();
    let arguments = Vec::from_iter(arguments).join(" ");
    let directory = std::env::current_dir().unwrap_or_default();
    let pairs = [
        ("command", &*command),
        ("argv", &arguments),
        ("host", &host()),
        ("wdir", &directory.to_string_lossy()),
    ];
    Info::of(&Vec::from_iter(
        pairs.into_iter().filter(|(_, value)| (1..=MAX_INFO_VAL as usize).contains(&value.len())),
    ))
}

fn seconds(time: Timespec) -> f64 {
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

pub fn wtime() -> f64 {
    seconds(clock_gettime(ClockId::Monotonic))
}

pub fn wtick() -> f64 {
    seconds(clock_getres(ClockId::Monotonic))
}

/// It is for a profiler to take over. The standard has the library ignore it.
pub fn pcontrol(_level: i32) -> Result<()> {
    Ok(())
}

/// No process is spawned.
pub fn comm_get_parent() -> Result<Option<Rc<Comm>>> {
    Ok(None)
}

/// The answer of a library that does not have MPI 5's standard ABI.
pub fn abi_get_version() -> Result<(i32, i32)> {
    Ok((-1, -1))
}

pub fn abi_get_info() -> Result<Info> {
    Ok(Info::of(&[("mpi_aint_size", "8"), ("mpi_count_size", "8"), ("mpi_offset_size", "8")]))
}

pub fn no_info() -> Result<Option<Info>> {
    Ok(None)
}

pub fn gpu_query_support(_kind: i32) -> Result<bool> {
    Ok(false)
}

pub fn supports_gpus() -> i32 {
    0
}
