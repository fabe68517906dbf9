//! Jobs over verbs and libfabric, on whatever the machine has.
//!
//! `SUITE_FABRIC` names libfabric's provider, which is otherwise `tcp`. With `SUITE_MUST_RUN` set, a
//! test that cannot run is a failure.

use std::{io::Write, sync::LazyLock};

use super::{Job, Rank, processes};

/// The machine's RDMA devices, by name.
pub fn rdma() -> Vec<String> {
    let entries = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort_unstable();
    names
}

/// Says so if a test cannot run.
pub fn can_run(path: &str, is_possible: bool, need: &str) -> bool {
    if !is_possible {
        assert!(std::env::var_os("SUITE_MUST_RUN").is_none(), "{path} needs {need}");
        let _ = writeln!(std::io::stderr(), "NOT RUN, for want of {need}: {path}");
    }
    is_possible
}

/// In the soft-RoCE guest, neighbouring ranks are on different devices.
fn spread(job: Job) -> Job {
    let ranks = if rdma() == ["rxe0", "rxe1"] { job.ranks } else { 0 };
    (0..ranks).fold(job, |job, rank| job.set_on(rank, "device", ["rxe0", "rxe1"][rank % 2]))
}

pub fn on_verbs(path: &str, job: Job, body: fn(Rank)) {
    if can_run(path, !rdma().is_empty(), "an RDMA device") {
        processes::run(path, spread(job), body);
    }
}

/// The value of the `provider` setting for tests of libfabric.
pub fn fabric() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| {
        format!("fabric:{}", std::env::var("SUITE_FABRIC").unwrap_or("tcp".to_owned()))
    });
    &NAME
}

/// Where to bind libfabric, so that no test leaves the machine.
pub fn interface() -> &'static str {
    if fabric() == "fabric:verbs" { "auto" } else { "lo" }
}

pub fn has_fabric(path: &str) -> bool {
    static IS_INSTALLED: LazyLock<bool> = LazyLock::new(|| {
        let opened = matchwire::Builder::new().set("provider", "fabric:absent").open();
        !opened.unwrap_err().to_string().contains("install libfabric")
    });
    can_run(path, *IS_INSTALLED, "libfabric")
}

pub fn on_fabric(path: &str, job: Job, body: fn(Rank)) {
    if processes::is_rank() || has_fabric(path) {
        processes::run(path, spread(job.set("interface", interface())), body);
    }
}
