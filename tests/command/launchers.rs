//! Jobs under each real launcher, on loopback.
//!
//! `SUITE_MPIEXEC` and `SUITE_MPIRUN` name other builds of those programs, and `SUITE_MPIRUN_INTERFACE`
//! an interface for the daemons of one that refuses loopback. The tests of `srun` are ignored, except by
//! `ci/test-slurm`, which starts a cluster for them.

mod programs;
mod ranks;
mod wrappers;

use std::process::{Command, Stdio};

use programs::{Launcher::*, Trial};
use rustix::process::{Pid, Signal, kill_process};
use wrappers::*;

use super::*;
use crate::harness::{devices::can_run, processes::eventually};

/// Makes each check a test under each launcher. The ranks that it starts run the function beside it.
macro_rules! under {
    (@test $name:ident, $launcher:expr, $check:ident, $rank:expr $(, $ignore:meta)?) => {
        #[test]
        $(#[$ignore])?
        fn $name() {
            Trial::run(concat!(module_path!(), "::", stringify!($name)), $launcher, $check, $rank);
        }
    };
    (@one built_in $($rest:tt)*) => { under!(@test built_in, BuiltIn, $($rest)*); };
    (@one nodes $($rest:tt)*) => { under!(@test nodes, Nodes, $($rest)*); };
    (@one variables $($rest:tt)*) => { under!(@test variables, Variables, $($rest)*); };
    (@one mpiexec $($rest:tt)*) => { under!(@test mpiexec, Mpiexec, $($rest)*); };
    (@one mpirun $($rest:tt)*) => { under!(@test mpirun, Mpirun, $($rest)*); };
    (@one $name:ident $($rest:tt)*) => {
        under!(@test $name, Srun(&stringify!($name)["srun_".len()..]), $($rest)*, ignore = "ci/test-slurm runs it");
    };
    (@check [$($launcher:ident),*] $check:ident, $rank:expr) => {
        mod $check {
            use super::*;

            $(under!(@one $launcher $check, $rank);)*
        }
    };
    ($launchers:tt $($check:ident: $rank:expr,)*) => { $(under!(@check $launchers $check, $rank);)* };
}

under! {
    [built_in, nodes, variables, mpiexec, mpirun, srun_pmi2, srun_pmix]
    one_node_uses_shm_and_no_network: ranks::meet_on_one_node,
    threads_open_worlds_of_their_own_in_any_order: ranks::open_in_threads,
    an_open_endpoint_finds_peers_while_another_is_opening: ranks::send_during_an_opening,
    an_abort_ends_the_job: ranks::abort,
    an_abort_before_init_ends_the_job: ranks::abort_early,
    a_panic_ends_the_job: ranks::panic,
    a_failing_exit_ends_the_job: ranks::exit,
    a_rank_that_fails_for_want_of_a_peer_is_not_blamed: ranks::fail_before_the_cause,
    a_helper_neither_joins_nor_hangs: run_helpers,
}

under! {
    [built_in, mpiexec, mpirun, srun_pmi2, srun_pmix]
    a_closed_endpoint_leaves_nothing_and_opens_again: ranks::reopen,
    a_script_runs_one_program_after_another_or_is_told_why_not: end_at_different_times,
    a_second_program_beside_the_first_is_refused: stay_for_a_rival,
    a_wrapper_that_closes_descriptors_works_or_is_named: ranks::meet_on_one_node,
}

under! {
    [nodes, mpiexec, mpirun, srun_pmi2, srun_pmix]
    two_nodes_mix_shm_and_a_network: ranks::name_providers,
}

under! {
    [built_in]
    a_rank_that_cannot_open_tells_its_peers_why: ranks::fail_to_open,
    held_ranks_wait_for_a_signal_or_a_debugger: ranks::meet_on_one_node,
    a_forked_child_does_not_end_the_job: ranks::fork,
    a_program_that_ends_fails_its_peers_while_its_script_goes_on: ranks::leave_after_joining,
    a_crash_that_a_script_hides_is_named: ranks::crash,
    a_wrapped_program_is_waited_for_while_it_cleans_up: clean_up_slowly,
    a_rank_can_launch_a_job_of_its_own: launch_a_job,
}

under! { [built_in, nodes] the_rank_that_closed_first_is_blamed: ranks::fail_slowly, }

under! { [built_in, mpirun] a_program_that_another_rank_never_runs_fails: end_at_different_times, }

under! { [mpirun, srun_pmix] a_script_runs_many_programs_on_several_nodes: end_at_different_times, }

under! { [mpirun, srun_pmix] a_rank_of_another_node_that_has_ended_is_not_waited_for: ranks::outlive_a_stranger, }

under! { [mpirun] a_later_program_waits_for_another_node_only_so_long: end_at_different_times, }

under! { [variables, mpiexec, mpirun] a_locked_stream_holds_no_failing_exit_back: ranks::exit_while_reading, }

under! { [mpiexec, srun_pmi2] an_abort_needs_no_thread: ranks::abort_early, }

under! { [mpirun] an_abort_waits_for_a_rank_that_is_starting: ranks::abort_early, }

under! { [mpirun] a_failed_join_can_be_repeated: ranks::join_at_the_second_attempt, }

under! { [mpirun] a_missing_libpmix_is_explained: ranks::meet_on_one_node, }

under! { [srun_none] tasks_without_pmi_are_refused: ranks::meet_on_one_node, }

fn one_node_uses_shm_and_no_network(trial: &Trial) {
    for ranks in [1, 3] {
        trial.passes(&mut trial.command(&[ranks]), ranks);
    }
}

fn two_nodes_mix_shm_and_a_network(trial: &Trial) {
    let said = trial.passes(&mut trial.command(&[2, 2]), 4);
    let expected = ["0: - shm tcp tcp", "1: shm - tcp tcp", "2: tcp tcp - shm", "3: tcp tcp shm -"];
    assert!(expected.iter().all(|row| said.contains(row)), "{said}");

    // The launcher's node is only a default.
    let said = trial.passes(trial.command(&[1, 1]).env("MATCHWIRE_NODE", "same"), 2);
    assert!(said.contains("0: - shm") && said.contains("1: shm -"), "{said}");
}

fn a_rank_of_another_node_that_has_ended_is_not_waited_for(trial: &Trial) {
    trial.passes(&mut trial.command(&[2, 2]), 4);
}

fn a_closed_endpoint_leaves_nothing_and_opens_again(trial: &Trial) {
    trial.passes(&mut trial.command(trial.spread()), 3);
}

fn threads_open_worlds_of_their_own_in_any_order(trial: &Trial) {
    trial.passes(&mut trial.command(trial.spread()), 3);
}

fn an_open_endpoint_finds_peers_while_another_is_opening(trial: &Trial) {
    trial.passes(&mut trial.command(&[2]), 2);
}

/// The other ranks do nothing that would end them.
fn ends_with(trial: &Trial, status: i32, words: &str) {
    let ended = Running::start(&mut trial.command(trial.spread())).finish();
    // Slurm kills the step, and may report that instead.
    let is_killed = matches!(trial.launcher, Srun(_)) && ended.status.code() == Some(137);
    assert!(ended.status.code() == Some(status) || is_killed, "{ended:?}");
    assert!(ended.stderr.contains(words), "{ended:?}");
    eventually(|| trial.ranks().is_empty().then_some(()));
}

fn an_abort_ends_the_job(trial: &Trial) {
    ends_with(trial, 7, "rank 1 aborted the job with status 7");
}

fn an_abort_before_init_ends_the_job(trial: &Trial) {
    ends_with(trial, 8, "aborted the job with status 8");
}

fn an_abort_needs_no_thread(trial: &Trial) {
    // No such stack can be mapped, and the test itself then runs on the main thread.
    let script = r#"RUST_MIN_STACK=$((1 << 60)) RUST_TEST_THREADS=1 exec "$@""#;
    is_refused(&mut trial.wrapped(script), "aborted the job with status 8");
}

fn an_abort_waits_for_a_rank_that_is_starting(trial: &Trial) {
    let script = r#"if [ "$PMIX_RANK" = 0 ]; then
            until [ -e "$SUITE_TRIAL/first" ]; do sleep 0.01; done
            sleep 1; mkdir "$SUITE_TRIAL/started"
        fi; exec "$@""#;
    is_refused(&mut trial.wrapped_on(&[1, 1], script), "rank 1 aborted the job with status 8");
    assert!(trial.directory.path().join("started").exists());
}

fn a_failed_join_can_be_repeated(trial: &Trial) {
    trial.passes(&mut trial.command(&[2]), 2);
}

fn a_locked_stream_holds_no_failing_exit_back(trial: &Trial) {
    let ended = Running::start(&mut trial.command(&[2])).finish();
    assert_eq!(ended.status.code(), Some(3), "{ended:?}");
    // From glibc 2.38 on, `exit` itself waits for the lock before it comes to standard output.
    let version = Running::start(Command::new("getconf").arg("GNU_LIBC_VERSION")).finish().stdout;
    assert!(ended.stdout.contains("buffered") || version.trim() >= "glibc 2.38", "{ended:?}");
}

fn a_panic_ends_the_job(trial: &Trial) {
    ends_with(trial, 101, "the mesh is inside out");
}

fn a_failing_exit_ends_the_job(trial: &Trial) {
    ends_with(trial, 3, "rank 1 exited with status 3");
    assert_eq!(std::fs::read(trial.directory.path().join("log")).unwrap(), b"buffered");
    let pid = std::fs::read_to_string(trial.directory.path().join("pid")).unwrap();
    assert!(trial.directory.path().join(format!("saved-{pid}")).exists(), "no exit handler ran");
}

fn the_rank_that_closed_first_is_blamed(trial: &Trial) {
    ends_with(trial, 3, "rank 1 exited with status 3");
}

fn a_rank_that_fails_for_want_of_a_peer_is_not_blamed(trial: &Trial) {
    let nodes: &[usize] = if trial.launcher == Nodes { &[1, 1] } else { &[2] };
    let ended = Running::start(&mut trial.command(nodes)).finish();
    let is_killed = matches!(trial.launcher, Srun(_)) && ended.status.code() == Some(137);
    assert!(ended.status.code() == Some(3) || is_killed, "{ended:?}");
    let is_named = |words| ended.stderr.contains(words);
    assert!(is_named("rank 1 exited with status 3") && !is_named("rank 0 exited"), "{ended:?}");
}

fn a_rank_that_cannot_open_tells_its_peers_why(trial: &Trial) {
    trial.passes(&mut trial.command(&[2]), 2);
}

fn a_forked_child_does_not_end_the_job(trial: &Trial) {
    trial.passes(&mut trial.command(&[2]), 2);
}

fn held_ranks_wait_for_a_signal_or_a_debugger(trial: &Trial) {
    if !can_run(trial.path, programs::is_installed("gdb".as_ref()), "gdb") {
        return;
    }
    let running = Running::start(trial.command(&[3]).env("MATCHWIRE_HOLD", "0, 2"));
    let errors = || std::fs::read_to_string(format!("/proc/{}/fd/2", running.child.id())).unwrap();
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let [first, last] = [0, 2].map(|rank| {
        let notice = format!("rank {rank} is held on {host} as pid ");
        eventually(|| errors().split_once(&notice)?.1.split_once(';')?.0.parse::<i32>().ok())
    });
    kill_process(Pid::from_raw(first).unwrap(), Signal::CONT).unwrap();
    let mut gdb = Command::new("gdb");
    gdb.args(["-nx", "-batch", "-readnever", "-iex", "set debuginfod enabled off"]);
    gdb.args(["-p", &last.to_string(), "-ex", "continue"]).stdin(Stdio::null());
    let debugged = Running::start(&mut gdb).finish();
    assert!(debugged.stdout.contains("exited normally"), "{debugged:?}");
    let ended = running.finish();
    assert!(ended.status.success() && !ended.stderr.contains("rank 1 is held"), "{ended:?}");
}

fn is_refused(command: &mut Command, words: &str) {
    let ended = Running::start(command).finish();
    assert!(!ended.status.success() && ended.stderr.contains(words), "{ended:?}");
}

fn a_missing_libpmix_is_explained(trial: &Trial) {
    let (variable, path) = ("MATCHWIRE_PMIX_LIBRARY", "/no/such/libpmix.so.2");
    let words =
        format!("a PMIx launcher started this process, but libpmix cannot be loaded: {path}");
    is_refused(trial.command(&[2]).env(variable, path), &words);
    // Nothing else needs it.
    trial.passes(trial.directly().env(variable, path), 1);
}

fn tasks_without_pmi_are_refused(trial: &Trial) {
    is_refused(&mut trial.command(&[2]), "use `srun --mpi=pmix` or `srun --mpi=pmi2`");
    trial.passes(&mut trial.command(&[1]), 1);

    // A program that `srun` did not start is alone, however large the allocation.
    trial.passes(&mut trial.under(Command::new("salloc").args(["-n", "4"])), 1);
    let script = r#"sbatch --wait -n 4 -o "$0" <<<"#.to_owned()
        + r##""#!/bin/sh
        exec ${*@Q}" && cat "$0""##;
    let log = trial.directory.path().join("log");
    trial.passes(&mut trial.under(Command::new("bash").args(["-c", &script]).arg(log)), 1);
}

#[test]
fn a_launcher_that_cannot_be_joined_is_named() {
    for (variables, words) in [
        (&[("SLURM_STEP_ID", "0"), ("SLURM_STEP_NUM_TASKS", "4")][..], "srun started 4 tasks"),
        (&[("PMI_PORT", "127.0.0.1:1")], "without -pmi-port"),
        (&[("PMI_FD", "0")], "PMI_FD is 0, which is not a launcher's socket"),
        (&[("PMI_FD", "x")], r#"set PMI_FD to "x""#),
    ] {
        let mut command = matchwire();
        is_refused(
            command.arg("bench").envs(variables.iter().copied()).stdin(Stdio::null()),
            words,
        );
    }
}
