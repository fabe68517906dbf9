//! `matchwire run`.

use std::{io::Write, process::Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::*;
use crate::harness::processes::eventually;

fn shell(options: &[&str], script: &str) -> Ended {
    output(&[&["run"], options, &["bash", "-c", script]].concat())
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// A job whose processes can be found by a mark in their environment.
struct Marked {
    running: Running,
    directory: tempfile::TempDir,
}

impl Marked {
    fn start(arguments: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let running = Running::start(matchwire().args(arguments).env("MARK", directory.path()));
        Self { running, directory }
    }

    fn await_files(&self, count: usize) {
        eventually(|| (self.directory.path().read_dir().unwrap().count() >= count).then_some(()));
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.running.child), signal).unwrap();
    }

    fn members(&self) -> Vec<procfs::process::Process> {
        let is_marked = |process: &procfs::process::Process| {
            process.environ().is_ok_and(|variables| {
                variables.values().any(|value| value == self.directory.path())
            })
        };
        procfs::process::all_processes().unwrap().flatten().filter(is_marked).collect()
    }

    fn await_extinction(&self) {
        eventually(|| self.members().is_empty().then_some(()));
    }
}

/// Each rank starts a grandchild in a session of its own, and both ignore polite signals.
const STUBBORN: &str =
    r#"trap '' TERM INT HUP; (setsid sleep 600 &); touch "$MARK/$PMI_RANK"; sleep 600"#;

#[test]
fn output_is_labelled_and_arguments_stay_text() {
    let script = r#"printf '%s of %s\n%s' $PMI_RANK $PMI_SIZE "$0"; echo oops >&2"#;
    let ended = output(&["run", "-n", "2", "--label", "bash", "-c", script, "--label $(x) 'y'"]);
    assert_eq!(
        sorted(&ended.stdout),
        ["[0] --label $(x) 'y'", "[0] 0 of 2", "[1] --label $(x) 'y'", "[1] 1 of 2"]
    );
    assert_eq!(
        (sorted(&ended.stderr), ended.status.code()),
        (vec!["[0] oops", "[1] oops"], Some(0))
    );
}

#[test]
fn only_rank_0_reads_standard_input() {
    let mut running =
        Running::start(matchwire().args(["run", "-n", "3", "-l", "cat"]).stdin(Stdio::piped()));
    running.child.stdin.take().unwrap().write_all(b"one\ntwo\n").unwrap();
    assert_eq!(running.finish().stdout, "[0] one\n[0] two\n");
}

#[test]
fn ranks_are_bound_only_when_there_are_enough_cores() {
    let cores = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
    let distinct = |options: &[&str]| {
        let ended = shell(options, "grep Cpus_allowed_list /proc/self/status");
        ended.stdout.lines().collect::<std::collections::HashSet<_>>().len()
    };
    assert_eq!(distinct(&["-n", &cores.to_string()]), cores);
    assert_eq!(distinct(&["-n", &cores.to_string(), "--no-bind"]), 1);
    assert_eq!(distinct(&["-n", &(cores + 1).to_string()]), 1);
}

#[test]
fn a_failed_rank_ends_the_job_and_is_named() {
    for (failure, status, complaint) in [
        ("exit 7", 7, "matchwire: rank 1 exited with status 7\n"),
        ("kill -KILL $$", 137, "matchwire: rank 1 was killed by SIGKILL\n"),
        (
            "echo cmd=abort exitcode=9 >&$PMI_FD",
            9,
            "matchwire: rank 1 aborted the job with status 9\n",
        ),
    ] {
        let ended = shell(
            &["-n", "3"],
            &format!("if [ $PMI_RANK = 1 ]; then {failure}; fi; exec sleep 600"),
        );
        assert_eq!((ended.status.code(), &*ended.stderr), (Some(status), complaint));
    }
}

#[test]
fn the_rank_that_left_first_is_blamed_although_it_exits_last() {
    let job = Marked::start(&[
        "run",
        "-n",
        "2",
        "bash",
        "-c",
        r#"
        if [ $PMI_RANK = 1 ]; then
            echo cmd=finalize >&$PMI_FD; read -r <&$PMI_FD; touch "$MARK/left"; sleep 0.3; exit 3
        fi
        until [ -e "$MARK/left" ]; do sleep 0.01; done; exit 1"#,
    ]);
    assert_eq!(job.running.finish().status.code(), Some(3));
}

#[test]
fn the_others_go_on_when_asked_to() {
    let script = r#"[ $PMI_RANK = 0 ] && exit 5; echo cmd=barrier_in >&$PMI_FD; head -n 1 <&$PMI_FD; sleep 0.3; echo on"#;
    let ended = shell(&["-n", "2", "--keep-going"], script);
    assert_eq!(ended.stdout, "cmd=barrier_out rc=0\non\n");
    assert_eq!(
        (ended.status.code(), &*ended.stderr),
        (Some(5), "matchwire: rank 0 exited with status 5\n")
    );
}

#[test]
fn a_rank_that_never_joins_fails_the_start_of_the_others() {
    let script = format!("[ $PMI_RANK = 1 ] || exec {} bench", env!("CARGO_BIN_EXE_matchwire"));
    let ended = shell(&["-n", "2"], &script);
    assert!(!ended.status.success() && ended.stderr.contains("rank 1 has ended"), "{ended:?}");
}

#[test]
fn a_program_that_cannot_start_is_named() {
    for (program, status) in [("/no/such/program", 127), ("/dev/null", 126)] {
        let ended = output(&["run", "-n", "2", program]);
        assert!(ended.status.code() == Some(status) && ended.stderr.contains(program), "{ended:?}");
    }
}

#[test]
fn signals_are_forwarded() {
    let script = r#"trap 'touch "$MARK/usr1-$PMI_RANK"' USR1; trap 'exit 0' TERM
        touch "$MARK/$PMI_RANK"; for _ in $(seq 12000); do sleep 0.01; done"#;
    let job = Marked::start(&["run", "-n", "2", "bash", "-c", script]);
    job.await_files(2);
    job.signal(Signal::USR1);
    job.await_files(4);
    job.signal(Signal::TERM);
    assert_eq!(job.running.finish().status.code(), Some(0));
}

#[test]
fn a_second_interrupt_ends_ranks_that_ignore_it() {
    let job = Marked::start(&["run", "-n", "2", "bash", "-c", STUBBORN]);
    job.await_files(2);
    job.signal(Signal::INT);
    job.signal(Signal::TERM);
    job.await_extinction();
    assert_eq!(job.running.finish().status.code(), Some(137));
}

#[test]
fn nothing_outlives_a_job_that_ends_well() {
    let job = Marked::start(&["run", "-n", "2", "--label", "bash", "-c", "(setsid sleep 600 &)"]);
    eventually(|| {
        (procfs::process::Process::new(job.running.child.id() as i32).ok()?.stat().ok()?.state
            == 'Z')
            .then_some(())
    });
    assert!(job.members().is_empty());
}

#[test]
fn nothing_outlives_either_half_of_a_killed_launcher() {
    for supervisor in [false, true] {
        let job = Marked::start(&["run", "-n", "2", "bash", "-c", STUBBORN]);
        job.await_files(2);
        let front = job.running.child.id() as i32;
        let child = job
            .members()
            .into_iter()
            .find(|member| member.stat().is_ok_and(|stat| stat.ppid == front));
        let victim = if supervisor { child.unwrap().pid } else { front };
        kill_process(Pid::from_raw(victim).unwrap(), Signal::KILL).unwrap();
        job.await_extinction();
    }
}

#[test]
fn a_job_killed_at_any_phase_leaves_nothing_and_the_next_one_starts() {
    for microseconds in (0..16).map(|n| 50 * n * n * n) {
        let job = Marked::start(&["bench", "--memory", "registered"]);
        std::thread::sleep(std::time::Duration::from_micros(microseconds));
        job.signal(Signal::KILL);
        job.await_extinction();
    }
    assert!(output(&["bench", "latency", "8"]).status.success());
}
