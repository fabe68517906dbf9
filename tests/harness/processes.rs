//! Real jobs: the launcher starts this test program again, with one test selected.

use std::{
    fs::File,
    io::{Read, Seek},
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Signal, getpid, getuid, kill_process};

use super::{Backstage, Job, PATIENCE, Rank};

/// Names the directory of flags, and marks a process as a rank.
const STAGE: &str = "SUITE_STAGE";

pub struct Flags(pub PathBuf);

impl Backstage for Flags {
    fn raise(&self, flag: &str) {
        // A directory, since making one takes no descriptor.
        std::fs::create_dir_all(self.0.join(flag)).unwrap();
    }

    fn is_raised(&self, flag: &str) -> bool {
        self.0.join(flag).exists()
    }

    fn pause(&self) {
        std::thread::sleep(Duration::from_millis(1));
    }

    fn die(&self) -> ! {
        // libfabric's `shm` would leave this behind.
        let _ = std::fs::remove_file(format!(
            "/dev/shm/{}:{}:0",
            std::process::id(),
            getuid().as_raw()
        ));
        kill_process(getpid(), Signal::KILL).unwrap();
        unreachable!()
    }

    fn die_after(&self, delay: Duration) {
        let flags = Self(self.0.clone());
        std::thread::spawn(move || {
            std::thread::sleep(delay);
            flags.die()
        });
    }
}

pub fn matchwire() -> Command {
    Command::new(env!("CARGO_BIN_EXE_matchwire"))
}

/// Polls for something to come true.
#[track_caller]
pub fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        if let Some(found) = look() {
            return found;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    panic!("it never happened");
}

/// A command whose output goes to files. Dropping it kills it.
pub struct Running {
    pub child: Child,
    files: [File; 2],
}

#[derive(Debug)]
pub struct Ended {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let files = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let [stdout, stderr] = files.each_ref().map(|file| file.try_clone().unwrap());
        Self { child: command.stdout(stdout).stderr(stderr).spawn().unwrap(), files }
    }

    /// A command that overstays is killed, and so fails with whatever it has printed. It first has time to
    /// report a deadline of its own.
    pub fn finish(mut self) -> Ended {
        let deadline = Instant::now() + PATIENCE + PATIENCE / 4;
        while self.child.try_wait().unwrap().is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        let _ = self.child.kill();
        let status = self.child.wait().unwrap();
        let [stdout, stderr] = self.files.each_mut().map(|file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        });
        Ended { status, stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Whether this process is a rank of a test's job.
pub fn is_rank() -> bool {
    std::env::var_os(STAGE).is_some()
}

pub fn run(path: &str, job: Job, body: fn(Rank)) {
    if let Some(directory) = std::env::var_os(STAGE) {
        let rank: usize = std::env::var("PMI_RANK").unwrap().parse().unwrap();
        (job.prelude)(rank);
        let (builder, stage) = (job.builder(rank), Box::new(Flags(directory.clone().into())));
        body(Rank::new(builder.clone().init().unwrap(), builder, stage, super::seeds(0).start));
        return Flags(directory.into()).raise(&format!("passed-{rank}"));
    }
    let directory = tempfile::tempdir().unwrap();
    let mut command = matchwire();
    command.args(["run", "--label", "-n", &job.ranks.to_string()]);
    command
        .args((job.victim.is_some() || job.has_doomed).then_some("--keep-going"))
        .arg(std::env::current_exe().unwrap());
    command.args([
        "--include-ignored",
        "--exact",
        path.split_once("::").unwrap().1,
        "--nocapture",
        "--test-threads=1",
    ]);
    command.env("SUITE_SEED", job.round.to_string());
    command.envs(job.stand_in.map(|stand_in| ("LD_LIBRARY_PATH", stand_in.directory())));
    command.envs(job.variables.iter().copied());
    let ended = Running::start(command.env(STAGE, directory.path()).stdin(Stdio::null())).finish();
    let flags = Flags(directory.path().into());
    let is_victim = |rank| job.victim == Some(rank) || flags.is_raised(&format!("doomed-{rank}"));
    let as_meant = |rank| flags.is_raised(&format!("passed-{rank}")) != is_victim(rank);
    let status = if (0..job.ranks).any(is_victim) { 137 } else { 0 };
    let Ended { stdout, stderr, .. } = &ended;
    assert!(
        ended.status.code() == Some(status) && (0..job.ranks).all(as_meant),
        "{} with SUITE_SEED={}\n{stdout}{stderr}",
        ended.status,
        job.round
    );
}
