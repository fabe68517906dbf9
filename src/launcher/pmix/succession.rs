//! Orders the programs that a rank's script runs one after another under a PMIx launcher.
//!
//! When a client disconnects, the server takes its rank out of any fence that is under way on the
//! node, which then ends without that rank's next program. So a program connects only once the last
//! programs of all the node's ranks have gone. The server's store cannot tell that, since some clear
//! it when their clients have finalized. Each program therefore locks a file of its own in the
//! server's directory, which the launcher removes. The file also names the rank's script, since the
//! server does not tell a waiting program that another rank's script has ended without one.

use std::{
    env::var_os,
    ffi::OsString,
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use rustix::{
    fs::{FlockOperation, fcntl_lock},
    io::{Errno, retry_on_intr},
    process::{FlockType, Pid, fcntl_getlk, geteuid, test_kill_process},
};

use super::GLANCE;
use crate::{
    Result,
    launcher::{failure, offer::pmix_job_id},
};

/// This program's place among those of its rank.
#[derive(Default)]
pub(super) struct Succession {
    /// How many came before it.
    pub(super) program: u32,
    /// Locked until this process ends. A forked child does not inherit the lock.
    _file: Option<File>,
    /// Holds that file, and those of the programs that run with this one.
    folder: PathBuf,
}

/// The process that the launcher started for a rank of this node.
struct Script {
    rank: OsString,
    pid: Pid,
}

impl Succession {
    /// Waits for the last programs to end, and for their ranks to start the next. Without a directory to
    /// use, this one counts as the first. A process is one program, however often it tries to join.
    pub(super) fn enter() -> Result<&'static Self> {
        static ENTERED: LazyLock<Result<Succession>> = LazyLock::new(Succession::take_place);
        ENTERED.as_ref().map_err(Clone::clone)
    }

    fn take_place() -> Result<Self> {
        let rank = std::env::var("PMIX_RANK").ok().and_then(|rank| rank.parse().ok());
        let entered = directory().zip(rank).and_then(|(path, rank)| enter(&path, rank).ok());
        let Some((succession, scripts)) = entered else { return Ok(Self::default()) };
        scripts.iter().try_for_each(|script| succession.await_program_of(script))?;
        Ok(succession)
    }

    fn await_program_of(&self, script: &Script) -> Result<()> {
        loop {
            let has_ended = test_kill_process(script.pid) == Err(Errno::SRCH);
            if self.folder.join(&script.rank).exists() {
                return Ok(());
            }
            if has_ended {
                return Err(failure(format_args!(
                    "rank {} has ended, and this rank's script has started one more program; every \
                     rank must run as many",
                    script.rank.display()
                )));
            }
            std::thread::sleep(GLANCE);
        }
    }

    /// Whether another rank of this node has started its program, and that has ended.
    pub(super) fn has_ended(&self, rank: u32) -> bool {
        let Ok(file) = File::open(self.folder.join(rank.to_string())) else { return false };
        file.metadata().is_ok_and(|metadata| metadata.len() > 0)
            && fcntl_getlk(&file, &FlockType::ReadLock.into()).is_ok_and(|lock| lock.is_none())
    }
}

/// A server that has been given all of `/tmp` would leave the files there, open to other users.
fn directory() -> Option<PathBuf> {
    let path = PathBuf::from(var_os("PMIX_SERVER_TMPDIR")?);
    let metadata = fs::metadata(&path).ok()?;
    let is_private = metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o002 == 0;
    is_private.then(|| path.join(format!("matchwire-{}", pmix_job_id())))
}

/// The id of this rank's script: the outermost of this process and its ancestors that was given a rank. There is
/// none if the launcher is out of sight, as from a container, whose ids mean nothing to the other ranks.
fn own_script() -> Option<u32> {
    // Slurm's daemon is root's, so its variables cannot be read, but it names the process.
    let task = std::env::var("SLURM_TASK_PID").ok().and_then(|pid| pid.parse().ok());
    let mut pid = std::process::id();
    while task != Some(pid) {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        let parent = parent.trim().parse().ok().filter(|&parent| parent > 1)?;
        let variables = fs::read(format!("/proc/{parent}/environ")).ok()?;
        if !variables.split(|&byte| byte == 0).any(|entry| entry.starts_with(b"PMIX_RANK=")) {
            break;
        }
        pid = parent;
    }
    Some(pid)
}

/// The file of a rank's program is `PROGRAM/RANK`. It is empty until it has been locked, and then has the id of
/// the rank's script, or 0. Also returns the scripts of the last programs.
fn enter(directory: &Path, rank: u32) -> io::Result<(Succession, Vec<Script>)> {
    let folder = |program: u32| directory.join(program.to_string());
    let mut program = 0;
    let mut file = loop {
        fs::create_dir_all(folder(program))?;
        match File::create_new(folder(program).join(rank.to_string())) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => program += 1,
            created => break created?,
        }
    };
    // Where there are no locks, the number still keeps the programs' keys apart.
    if fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive).is_ok() {
        file.write_all(own_script().unwrap_or(0).to_string().as_bytes())?;
    }
    let mut scripts = Vec::new();
    if let Some(last) = program.checked_sub(1) {
        for entry in fs::read_dir(folder(last))? {
            let entry = entry?;
            let earlier = File::open(entry.path())?;
            let _ = retry_on_intr(|| fcntl_lock(&earlier, FlockOperation::LockShared));
            let pid = io::read_to_string(&earlier)?.parse().ok().and_then(Pid::from_raw);
            scripts.extend(pid.map(|pid| Script { rank: entry.file_name(), pid }));
        }
    }
    Ok((Succession { program, _file: Some(file), folder: folder(program) }, scripts))
}
