//! How each launcher is made to start this test program, on nodes that are all this machine.

use std::{
    ffi::{OsStr, OsString},
    os::unix::fs::PermissionsExt,
    process::{Command, Stdio},
};

use crate::{
    command::joining::own_place,
    harness::{
        devices::can_run,
        processes::{Running, matchwire},
    },
};

/// Marks a process as a rank, and names a directory that its job shares.
pub const MARK: &str = "SUITE_TRIAL";

/// Stands in for `ssh`. Each node's daemon needs a directory of its own.
const AGENT: &str = r#"#!/bin/sh
export TMPDIR="$SUITE_TRIAL/$1"
mkdir -p "$TMPDIR"
shift
exec sh -c "$*"
"#;

/// Its arguments are `-n`, the number of ranks, and the program. Every part must end with the same status.
const NODES: &str = r#"shift 2; read -ra counts <<<"$COUNTS"
for node in "${!counts[@]}"; do
    "$0" run -n "${counts[node]}" --nodes ${#counts[@]} --node-rank "$node" --rendezvous "$PLACE" "$@" & parts+=($!)
done"#;
const VARIABLES: &str = r#"export WORLD_SIZE=$2 MASTER_ADDR=${PLACE%:*} MASTER_PORT=${PLACE#*:}; shift 2
for ((rank = 0; rank < WORLD_SIZE; rank++)); do RANK=$rank "$@" & parts+=($!); done"#;
const AGREEMENT: &str = r#"
for part in "${parts[@]}"; do wait "$part"; status=$?; ((status == ${first:=$status})) || first=99; done
exit "$first""#;

#[derive(Clone, Copy, PartialEq)]
pub enum Launcher {
    BuiltIn,
    /// A `matchwire run` for each node.
    Nodes,
    /// `RANK` and its kin, as torchrun sets them.
    Variables,
    Mpiexec,
    Mpirun,
    /// With this value of `--mpi`.
    Srun(&'static str),
}

impl Launcher {
    fn program(self) -> OsString {
        let chosen = |variable, debian: &str| std::env::var_os(variable).unwrap_or(debian.into());
        match self {
            Self::BuiltIn => matchwire().get_program().into(),
            Self::Nodes | Self::Variables => "bash".into(),
            Self::Mpiexec => chosen("SUITE_MPIEXEC", "mpiexec.hydra"),
            Self::Mpirun => chosen("SUITE_MPIRUN", "mpirun.openmpi"),
            Self::Srun(_) => "srun".into(),
        }
    }
}

pub fn is_installed(program: &OsStr) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|directory| directory.join(program).is_file())
}

/// One test under one launcher.
pub struct Trial {
    pub path: &'static str,
    pub launcher: Launcher,
    pub directory: tempfile::TempDir,
}

impl Trial {
    pub fn run(path: &'static str, launcher: Launcher, check: fn(&Self), rank: fn()) {
        if std::env::var_os(MARK).is_some() {
            rank();
            return println!("a rank has passed");
        }
        let program = launcher.program();
        // Any other cluster is somebody else's.
        let has_cluster =
            !matches!(launcher, Launcher::Srun(_)) || std::env::var_os("SUITE_SLURM").is_some();
        if can_run(path, has_cluster, "ci/test-slurm")
            && can_run(path, is_installed(&program), &program.to_string_lossy())
        {
            check(&Self { path, launcher, directory: tempfile::tempdir().unwrap() });
        }
    }

    /// Three ranks, on two nodes if the launcher can have two.
    pub fn spread(&self) -> &'static [usize] {
        if self.launcher == Launcher::BuiltIn { &[3] } else { &[2, 1] }
    }

    /// Starts so many ranks on each node. No node has more than the one before.
    pub fn command(&self, nodes: &[usize]) -> Command {
        self.under(&mut self.launch(nodes))
    }

    /// Starts two ranks that are scripts, in which `"$@"` is this test.
    pub fn wrapped(&self, script: &str) -> Command {
        self.wrapped_on(&[2], script)
    }

    pub fn wrapped_on(&self, nodes: &[usize], script: &str) -> Command {
        self.under(self.launch(nodes).args(["bash", "-c", script, "wrapper"]))
    }

    fn launch(&self, nodes: &[usize]) -> Command {
        let mut command = Command::new(self.launcher.program());
        let hosts = nodes.iter().zip(2..).map(|(ranks, host)| format!("127.0.0.{host}:{ranks}"));
        let hosts = hosts.collect::<Vec<_>>().join(",");
        match self.launcher {
            Launcher::BuiltIn => command.arg("run"),
            Launcher::Nodes => {
                let counts = Vec::from_iter(nodes.iter().map(usize::to_string)).join(" ");
                command
                    .env("COUNTS", counts)
                    .env("PLACE", own_place())
                    .env("MATCHWIRE_SECRET", "shared");
                command.args(["-c", &[NODES, AGREEMENT].concat()]).arg(matchwire().get_program())
            }
            Launcher::Variables => command.env("PLACE", own_place()).args([
                "-c",
                &[VARIABLES, AGREEMENT].concat(),
                "ranks",
            ]),
            Launcher::Mpiexec => {
                command.args(["-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", &hosts])
            }
            Launcher::Mpirun => {
                self.confine_mpirun(&mut command);
                command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
                command.args((nodes.len() > 1).then_some(["--host", &hosts]).iter().flatten())
            }
            Launcher::Srun(mpi) => {
                command.args([format!("--mpi={mpi}"), format!("--nodes={}", nodes.len())]);
                command.arg(format!("--ntasks-per-node={}", nodes[0]))
            }
        };
        command.args(["-n", &nodes.iter().sum::<usize>().to_string()]);
        command
    }

    /// Open MPI 4 and 5 have different names for the same parameters.
    fn confine_mpirun(&self, command: &mut Command) {
        let agent = self.directory.path().join("agent");
        // Written by another process, so that no child of another test holds it open for writing.
        let mut writer = Command::new("sh");
        writer.args(["-c", r#"printf %s "$0" >"$1""#, AGENT]).arg(&agent);
        assert!(writer.status().unwrap().success());
        std::fs::set_permissions(&agent, PermissionsExt::from_mode(0o700)).unwrap();
        command
            .envs(["OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"].map(|name| (name, &agent)));
        let interface = std::env::var_os("SUITE_MPIRUN_INTERFACE").unwrap_or("lo".into());
        command.envs(
            ["OMPI_MCA_oob_tcp_if_include", "PRTE_MCA_prte_if_include"]
                .map(|name| (name, &interface)),
        );
        // The daemons would map the machine's topology at one address, from one file.
        command.env("OMPI_MCA_rtc", "^hwloc").env("TMPDIR", self.directory.path());
    }

    /// Has a launcher start this test.
    pub fn under(&self, launcher: &mut Command) -> Command {
        let mut command = std::mem::replace(launcher, Command::new(""));
        command.arg(std::env::current_exe().unwrap());
        self.select(command)
    }

    /// Starts this test with no launcher.
    pub fn directly(&self) -> Command {
        self.select(Command::new(std::env::current_exe().unwrap()))
    }

    fn select(&self, mut command: Command) -> Command {
        command.args(["--exact", self.path.split_once("::").unwrap().1]);
        command.args(["--include-ignored", "--nocapture", "--test-threads=1"]);
        command.env("MATCHWIRE_INTERFACE", "lo");
        command.env(MARK, self.directory.path()).stdin(Stdio::null());
        command
    }

    /// Returns what the ranks printed.
    #[track_caller]
    pub fn passes(&self, command: &mut Command, ranks: usize) -> String {
        let ended = Running::start(command).finish();
        let passed = ended.stdout.matches("a rank has passed").count();
        assert!(
            ended.status.success() && passed == ranks,
            "{}\n{}{}",
            ended.status,
            ended.stdout,
            ended.stderr
        );
        assert_eq!(
            ended.stdout.matches(&format!("a world of {ranks}.")).count(),
            ranks,
            "{ended:?}"
        );
        ended.stdout
    }

    /// The ranks that are still running.
    pub fn ranks(&self) -> Vec<procfs::process::Process> {
        let is_rank = |process: &procfs::process::Process| {
            let mark = process.environ().ok().and_then(|mut all| all.remove(OsStr::new(MARK)));
            mark.is_some_and(|mark| mark == self.directory.path())
                && process.exe().ok() == std::env::current_exe().ok()
        };
        procfs::process::all_processes().unwrap().flatten().filter(is_rank).collect()
    }
}
