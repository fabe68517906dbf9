//! Jobs over TCP, verbs and libfabric, on whatever the machine has.
//!
//! `SUITE_FABRIC` names libfabric's provider, which is otherwise `tcp`. With `strict` it is `tcp` behind
//! `tests/fabric/strict.c`, and with `strict:NAME` that stands in for the provider NAME. `SUITE_VERBS=NAME` puts
//! `tests/verbs/strict.c` in front of soft-RoCE, standing in for the driver NAME. With `SUITE_MUST_RUN` set, a test
//! that cannot run is a failure.

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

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

/// In the soft-RoCE guest, neighbouring ranks are on different devices, unless the job leaves them the choice.
fn spread(job: Job) -> Job {
    let has_choice =
        job.settings.iter().any(|(_, name, value)| (*name, *value) == ("device", "auto"));
    let ranks = if is_guest() && !has_choice { job.ranks } else { 0 };
    (0..ranks).fold(job, |job, rank| job.set_on(rank, "device", ["rxe0", "rxe1"][rank % 2]))
}

/// It stays on loopback.
pub fn on_tcp(path: &str, mut job: Job, body: fn(Rank)) {
    job.settings.insert(0, (None, "interface", "lo"));
    if Variant::Tcp.suits(path, &job) {
        processes::run(path, job, body);
    }
}

pub fn on_verbs(path: &str, mut job: Job, body: fn(Rank)) {
    let depth = std::env::var("MATCHWIRE_VERBS_DEPTH").ok().and_then(|text| text.parse().ok());
    let variant = Variant::Verbs { has_short_queue: depth.is_some_and(|depth: u32| depth < 8) };
    if can_run(path, !rdma().is_empty(), "an RDMA device") && variant.suits(path, &job) {
        if let Ok(driver) = std::env::var("SUITE_VERBS") {
            job = job.behind(StandIn::Verbs, driver.leak());
        }
        processes::run(path, spread(job), body);
    }
}

fn chosen_fabric() -> &'static str {
    static NAME: LazyLock<String> =
        LazyLock::new(|| std::env::var("SUITE_FABRIC").unwrap_or("tcp".to_owned()));
    &NAME
}

/// The value of the `provider` setting for tests of libfabric.
pub fn fabric() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| {
        format!("fabric:{}", chosen_fabric().replace("strict:", "").replace("strict", "tcp"))
    });
    &NAME
}

/// Whether a rank's provider cannot be known to stop its device, so that what a stopped peer can reach stays in
/// quarantine until that runs again.
pub fn needs_peer_to_fence(r: &Rank) -> bool {
    ["fabric:cxi", "fabric:efa", "fabric:opx", "fabric:psm3"].contains(&r.ep.providers()[0].name())
}

/// A library that forwards to the real one, with a driver's limits and oddities.
#[derive(Clone, Copy)]
pub enum StandIn {
    Fabric,
    Verbs,
}

impl StandIn {
    /// Builds it, unless that has been done for this source, and returns its directory. An emulated compiler is slow.
    fn build(folder: &str, library: &str) -> PathBuf {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests").join(folder);
        let mut files =
            Vec::from_iter(source.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        files.sort_unstable();
        let text = Vec::from_iter(files.iter().flat_map(|file| std::fs::read(file).unwrap()));
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR"))
            .join(format!("{folder}-{:.16}", blake3::hash(&text).to_hex()));
        if !directory.join(library).exists() {
            std::fs::create_dir_all(&directory).unwrap();
            let real = Command::new("cc")
                .arg(format!("-print-file-name={library}"))
                .output()
                .unwrap()
                .stdout;
            let built = tempfile::NamedTempFile::new_in(&directory).unwrap().into_temp_path();
            let mut cc = Command::new("cc");
            cc.args(["-shared", "-fPIC", "-O1", "-Wall", "-Wextra", "-Werror", "-o"]).arg(&built);
            cc.arg(format!("-DREAL_LIBRARY={:?}", String::from_utf8(real).unwrap().trim()));
            assert!(cc.arg(source.join("strict.c")).status().unwrap().success());
            built.persist(directory.join(library)).unwrap();
        }
        directory
    }

    /// The value of `LD_LIBRARY_PATH` that selects it.
    pub fn directory(self) -> &'static Path {
        static FABRIC: LazyLock<PathBuf> =
            LazyLock::new(|| StandIn::build("fabric", "libfabric.so.1"));
        static VERBS: LazyLock<PathBuf> =
            LazyLock::new(|| StandIn::build("verbs", "libibverbs.so.1"));
        match self {
            Self::Fabric => &FABRIC,
            Self::Verbs => &VERBS,
        }
    }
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
    let variant = Variant::Fabric { name: chosen_fabric() };
    if !variant.suits(path, &job) {
        return;
    }
    let interface = if chosen_fabric() == "verbs" { "auto" } else { "lo" };
    job.settings.insert(0, (None, "interface", interface));
    job.settings.append(&mut job.fabric_settings);
    if processes::is_rank() || has_fabric(path) {
        if let Some(profile) = chosen_fabric().strip_prefix("strict") {
            job = job.behind(StandIn::Fabric, profile.trim_start_matches(':'));
        }
        processes::run(path, spread(job), body);
    }
}
