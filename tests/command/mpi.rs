//! C programs on the MPI library: what other people's suites, which ci/mpi/ runs, do not ask of it.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};

use super::*;
use crate::harness::devices::can_run;

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/command/mpi");
const CACHE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/mpi");

/// Runs a script in the environment that `matchwire mpi` gives.
fn shell(script: &str, directory: &Path) -> Ended {
    let mut command = Command::new("sh");
    command.args(["-ec", &format!("eval \"$(\"$0\" mpi)\"; {script}")]);
    command.arg(matchwire().get_program()).arg(SOURCES).current_dir(directory);
    command.env("XDG_CACHE_HOME", CACHE).env("MATCHWIRE_INTERFACE", "lo");
    Running::start(command.stdin(Stdio::null())).finish()
}

/// It has all the cases, and runs the one that it is given the name of.
static CASES: LazyLock<PathBuf> = LazyLock::new(|| {
    std::fs::create_dir_all(CACHE).unwrap();
    // Another process may be running the last build.
    let script = r#"mpicc -Wall -Werror -pthread "$1"/*.c -o $$; mv $$ cases"#;
    let ended = shell(script, Path::new(CACHE));
    assert!(ended.status.success(), "{ended:?}");
    Path::new(CACHE).join("cases")
});

fn job(case: &str, ranks: u32, nodes: u32, options: &[&str]) -> Ended {
    let mut command = matchwire();
    command.args(["run", "--mpi", "-n", &ranks.to_string()]).args(options);
    let script = format!(r#"MATCHWIRE_NODE=node$((PMI_RANK % {nodes})) exec "$@""#);
    command.args(["sh", "-c", &script, "sh"]).arg(&*CASES).arg(case);
    command.env("XDG_CACHE_HOME", CACHE).env("MATCHWIRE_INTERFACE", "lo");
    Running::start(command.stdin(Stdio::null())).finish()
}

fn passes(case: &str, ranks: u32, nodes: u32) {
    let ended = job(case, ranks, nodes, &[]);
    assert!(ended.status.success(), "{ended:?}");
    assert_eq!(ended.stdout.matches("passed").count(), ranks as usize, "{ended:?}");
}

macro_rules! cases {
    ($($case:ident: $ranks:literal,)*) => {$(
        mod $case {
            #[test]
            fn on_one_node() {
                super::passes(stringify!($case), $ranks, 1);
            }

            #[test]
            fn on_two_nodes() {
                super::passes(stringify!($case), $ranks, 2);
            }
        }
    )*};
}

cases! {
    a_cancelled_send_is_never_received: 2,
    requests_of_every_kind_are_completed_together: 2,
    blocking_and_nonblocking_collectives_keep_an_order_each: 3,
    bad_arguments_get_their_class_and_a_message: 2,
    a_wait_for_a_finalized_rank_is_an_error: 2,
    a_revocation_ends_a_first_nonblocking_collective: 3,
    a_message_to_itself_outlasts_another_wait: 2,
    interleaved_runs_are_written_and_read: 3,
    a_thread_that_waits_holds_no_other_back: 2,
    a_passive_target_is_served_while_it_computes: 2,
    an_access_reaches_into_several_attached_regions: 2,
    threads_read_one_region_while_others_come_and_go: 2,
    atomics_of_every_width_lose_no_update: 3,
}

#[test]
fn the_survivors_of_a_death_go_on() {
    for nodes in [1, 2] {
        let ended = job("a_rank_dies_and_the_others_shrink", 4, nodes, &["--keep-going"]);
        assert_eq!(ended.stdout.matches("passed").count(), 3, "{ended:?}");
    }
}

#[test]
fn a_death_ends_a_job_whose_errors_are_fatal() {
    let ended = job("a_rank_dies_and_the_others_wait", 3, 1, &["--keep-going"]);
    assert!(ended.status.code().is_some_and(|code| code != 0), "{ended:?}");
    assert!(ended.stderr.contains("MPI_Recv: ") && !ended.stdout.contains("passed"), "{ended:?}");
}

#[test]
fn a_failing_exit_after_the_last_session_waits_for_no_rank() {
    let directory = tempfile::tempdir().unwrap();
    let script = r#"mpicc "$1"/alone/session.c; exec "$0" run --mpi -n 2 ./a.out"#;
    let ended = shell(script, directory.path());
    assert_eq!(ended.status.code(), Some(3), "{ended:?}");
}

#[test]
fn a_program_runs_with_no_launcher_and_builds_with_pkg_config() {
    let directory = tempfile::tempdir().unwrap();
    if can_run(
        module_path!(),
        shell("pkg-config --version", directory.path()).status.success(),
        "pkg-config",
    ) {
        let script = r#"cc -pthread "$1"/*.c $(pkg-config --cflags --libs mpich) -o cases
            env -u LD_PRELOAD -u LD_LIBRARY_PATH ./cases bad_arguments_get_their_class_and_a_message"#;
        let ended = shell(script, directory.path());
        assert!(ended.status.success() && ended.stdout.contains("passed"), "{ended:?}");
    }
}

#[test]
fn a_program_for_mpich_runs_under_mpiexec() {
    let directory = tempfile::tempdir().unwrap();
    let built =
        shell(r#"mpicc -pthread -c "$1"/*.c; mpicc.mpich -pthread *.o -o cases"#, directory.path());
    if can_run(module_path!(), built.status.success(), "MPICH") {
        let script = "mpiexec.hydra -launcher fork -localhost 127.0.0.1 -n 2 ./cases a_cancelled_send_is_never_received";
        let ended = shell(script, directory.path());
        assert!(ended.status.success() && ended.stdout.matches("passed").count() == 2, "{ended:?}");
    }
}

#[test]
fn a_program_for_open_mpi_is_told_so() {
    let directory = tempfile::tempdir().unwrap();
    let script = r#"echo 'int MPI_Init(void *, void *); int main(void) { return MPI_Init(0, 0); }' | cc -x c - -l:libmpi.so.40"#;
    if can_run(module_path!(), shell(script, directory.path()).status.success(), "Open MPI") {
        // The launcher sees the first, and only the library the second.
        for program in ["./a.out", "env ./a.out"] {
            let ended = shell(&format!(r#""$0" run --mpi -n 1 {program}"#), directory.path());
            assert!(
                !ended.status.success() && ended.stderr.contains("built for Open MPI"),
                "{ended:?}"
            );
        }
    }
}

#[test]
fn a_prefix_is_quoted_or_refused() {
    let directory = tempfile::tempdir().unwrap();
    let script = r#"eval "$("$0" mpi --prefix "it's")"; mpicc -show"#;
    let ended = shell(script, directory.path());
    assert!(ended.stdout.contains("/it's/include"), "{ended:?}");
    let ended = shell(r#""$0" mpi --prefix "two words""#, directory.path());
    assert!(!ended.status.success() && ended.stderr.contains("a space"), "{ended:?}");
}
