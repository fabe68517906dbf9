//! Jobs over verbs, on whatever RDMA devices the machine has.

use std::io::Write;

use super::{Job, Rank, processes};

/// The machine's devices, by name.
pub fn devices() -> Vec<String> {
    let entries = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort_unstable();
    names
}

/// Says so if a test cannot run. With `SUITE_NEEDS_RDMA` set, that is a failure.
pub fn can_run(path: &str, is_possible: bool, need: &str) -> bool {
    if !is_possible {
        assert!(std::env::var_os("SUITE_NEEDS_RDMA").is_none(), "{path} needs {need}");
        let _ = writeln!(std::io::stderr(), "NOT RUN, for want of {need}: {path}");
    }
    is_possible
}

/// In the soft-RoCE guest, neighbouring ranks are on different devices.
pub fn run(path: &str, mut job: Job, body: fn(Rank)) {
    if devices() == ["rxe0", "rxe1"] {
        job = (0..job.ranks)
            .fold(job, |job, rank| job.set_on(rank, "device", ["rxe0", "rxe1"][rank % 2]));
    }
    if can_run(path, !devices().is_empty(), "an RDMA device") {
        processes::run(path, job, body);
    }
}
