//! The tuning file. One that opens must still open, and know more, after a run has added to it.

#![no_main]

#[path = "../../src/host/tuning.rs"]
mod tuning;

use std::{fs::File, io::Write, os::fd::AsRawFd, path::PathBuf};

use matchwire::{Error, ErrorKind, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use tuning::Tuning;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = File::from(memfd_create("tuning", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    let path = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
    if let Ok(mut tuning) = Tuning::open(&path) {
        tuning.remember("barrier", "flat");
        assert_eq!(Tuning::open(&path).unwrap().recall("barrier"), Some("flat"));
    }
});
