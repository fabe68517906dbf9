//! Jobs over TCP, verbs and libfabric, on whatever the machine has.
//!
//! `SUITE_FABRIC` names libfabric's provider, which is otherwise `tcp`. With `strict` it is `tcp` behind
//! `tests/fabric/strict.c`. With `SUITE_MUST_RUN` set, a
//! test that cannot run is a failure.

use std::{io::Write, path::Path, process::Command, sync::LazyLock};

use super::{Job, Rank, needs::Variant, processes};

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

/// Whether this is the soft-RoCE guest.
pub fn is_guest() -> bool {
    rdma() == ["rxe0", "rxe1"]
}

/// In the soft-RoCE guest, neighbouring ranks are on different devices.
fn spread(job: Job) -> Job {
    let ranks = if is_guest() { job.ranks } else { 0 };
    (0..ranks).fold(job, |job, rank| job.set_on(rank, "device", ["rxe0", "rxe1"][rank % 2]))
}

/// It stays on loopback.
pub fn on_tcp(path: &str, mut job: Job, body: fn(Rank)) {
    job.settings.insert(0, (None, "interface", "lo"));
    if Variant::Tcp.suits(path, &job) {
        processes::run(path, job, body);
    }
}

pub fn on_verbs(path: &str, job: Job, body: fn(Rank)) {
    let depth = std::env::var("MATCHWIRE_VERBS_DEPTH").ok().and_then(|text| text.parse().ok());
    let variant = Variant::Verbs { has_short_queue: depth.is_some_and(|depth: u32| depth < 8) };
    if can_run(path, !rdma().is_empty(), "an RDMA device") && variant.suits(path, &job) {
        processes::run(path, spread(job), body);
    }
}

fn chosen_fabric() -> String {
    std::env::var("SUITE_FABRIC").unwrap_or("tcp".to_owned())
}

/// The value of the `provider` setting for tests of libfabric.
pub fn fabric() -> &'static str {
    static NAME: LazyLock<String> =
        LazyLock::new(|| format!("fabric:{}", chosen_fabric().replace("strict", "tcp")));
    &NAME
}

/// Builds the stand-in for libfabric, and returns its directory.
fn strict() -> &'static Path {
    static DIRECTORY: LazyLock<&Path> = LazyLock::new(|| {
        let real =
            Command::new("cc").arg("-print-file-name=libfabric.so.1").output().unwrap().stdout;
        let (mut cc, directory) = (Command::new("cc"), Path::new(env!("CARGO_TARGET_TMPDIR")));
        cc.args(["-shared", "-fPIC", "-O1", "-Wall", "-Wextra", "-Werror", "-o"])
            .arg(directory.join("libfabric.so.1"));
        cc.arg(format!("-DREAL_LIBFABRIC={:?}", String::from_utf8(real).unwrap().trim()));
        assert!(
            cc.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fabric/strict.c"))
                .status()
                .unwrap()
                .success()
        );
        directory
    });
    &DIRECTORY
}

pub fn has_fabric(path: &str) -> bool {
    static IS_INSTALLED: LazyLock<bool> = LazyLock::new(|| {
        let opened = matchwire::Builder::new().set("provider", "fabric:absent").open();
        !opened.unwrap_err().to_string().contains("install libfabric")
    });
    can_run(path, *IS_INSTALLED, "libfabric")
}

/// Unless the job says otherwise, it stays on loopback or on the guest's devices.
pub fn on_fabric(path: &str, mut job: Job, body: fn(Rank)) {
    let variant = Variant::Fabric { name: &chosen_fabric() };
    if !variant.suits(path, &job) {
        return;
    }
    let interface = if chosen_fabric() == "verbs" { "auto" } else { "lo" };
    job.settings.insert(0, (None, "interface", interface));
    job.settings.append(&mut job.fabric_settings);
    if processes::is_rank() || has_fabric(path) {
        job.libraries = (chosen_fabric() == "strict" && !processes::is_rank()).then(strict);
        processes::run(path, spread(job), body);
    }
}
