//! Ranks that are scripts, and ranks that start helpers: each check, and what its ranks do.

use std::{
    io::Read,
    os::{
        fd::{AsRawFd, RawFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::Command,
    time::Duration,
};

use matchwire::ErrorKind;
use nix::{
    libc,
    sys::signal::{SigHandler, Signal as Caught, signal},
};
use rustix::process::{Pid, Signal, kill_process};

use super::{
    programs::{Launcher::*, Trial},
    ranks::{self, flags, join, meet},
};
use crate::harness::{
    Backstage,
    processes::{Flags, Running, eventually, matchwire},
};

/// Tells a process of this test that it is not one of the ranks' own programs.
const ROLE: &str = "SUITE_ROLE";

fn this_test(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(std::env::args_os().skip(1)).env(ROLE, role);
    command
}

#[track_caller]
fn succeeds(command: &mut Command) {
    let ended = Running::start(command).finish();
    assert!(ended.status.success(), "{ended:?}");
}

pub fn a_helper_neither_joins_nor_hangs(trial: &Trial) {
    trial.passes(&mut trial.command(&[2]), 2);
}

pub fn run_helpers() {
    match std::env::var(ROLE).as_deref() {
        Ok("alone") => return assert!(!matchwire::is_launched() && join().1.size() == 1),
        Ok(_) => {
            let error = matchwire::init().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Launcher);
            return assert!(error.to_string().contains("a helper without PMI_FD"), "{error}");
        }
        Err(_) => {}
    }
    if std::fs::create_dir(flags().0.join("first")).is_ok() {
        succeeds(&mut this_test("refused"));
        succeeds(
            this_test("alone").env_remove("PMI_FD").env_remove("PMIX_RANK").env_remove("RANK"),
        );
    }
    let (mut ep, world) = join();
    succeeds(&mut this_test("alone"));
    if let Ok(number) = std::env::var("PMI_FD") {
        let number: RawFd = number.parse().unwrap();
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        let mut helper = this_test("alone");
        // SAFETY: `dup2` is safe to call between `fork` and `exec`.
        unsafe {
            helper.pre_exec(move || {
                libc::dup2(theirs.as_raw_fd(), number);
                Ok(())
            })
        };
        succeeds(&mut helper);
        drop(helper);
        assert_eq!(ours.read(&mut [0]).unwrap(), 0, "it wrote to a socket that is not PMI's");
    }
    meet(&mut ep, &world, 0);
}

pub fn a_script_runs_one_program_after_another_or_is_told_why_not(trial: &Trial) {
    let ended = Running::start(&mut trial.wrapped(r#""$@" && "$@" && "$@""#)).finish();
    let worlds = ended.stdout.matches("a world of 2.").count();
    if matches!(trial.launcher, Mpiexec | Srun("pmi2")) {
        assert!(
            !ended.status.success() && ended.stderr.contains("first program ends"),
            "{ended:?}"
        );
    } else {
        assert!(ended.status.success() && worlds == 6, "{ended:?}");
    }
}

pub fn a_program_that_another_rank_never_runs_fails(trial: &Trial) {
    let script = r#""$@" && if [ "${PMIX_RANK:-$PMI_RANK}" = 0 ]; then "$@"; fi"#;
    super::is_refused(&mut trial.wrapped(script), "rank 1");
}

/// `mpirun` miscounts its ranks after only some of the programs, so there are many.
pub fn a_script_runs_many_programs_on_several_nodes(trial: &Trial) {
    let script = r#"for _ in {1..20}; do "$@" >&2 || exit; done; "$@""#;
    trial.passes(&mut trial.wrapped_on(trial.spread(), script), 3);
}

pub fn a_later_program_waits_for_another_node_only_so_long(trial: &Trial) {
    let script = r#""$@" && if [ "$PMIX_RANK" = 0 ]; then MATCHWIRE_JOIN_TIMEOUT=1s "$@"; fi"#;
    super::is_refused(&mut trial.wrapped_on(&[1, 1], script), "has not started its next program");
}

/// Rank 1 is still running when rank 0 starts its next program.
pub fn end_at_different_times() {
    let (mut ep, world) = join();
    meet(&mut ep, &world, 0);
    if world.rank() == 1 {
        std::thread::sleep(Duration::from_millis(200));
    }
}

pub fn a_second_program_beside_the_first_is_refused(trial: &Trial) {
    let script = r#"export SCRIPT=$$; "$@" & first=$!
        while [ ! -e "$SUITE_TRIAL/joined-$$" ] && kill -0 $first; do sleep 0.01; done
        SUITE_ROLE=rival "$@" >&2; status=$?; mkdir "$SUITE_TRIAL/tried-$$"; wait $first && exit $status"#;
    trial.passes(&mut trial.wrapped(script), 2);
}

pub fn stay_for_a_rival() {
    if std::env::var_os(ROLE).is_some() {
        let error = matchwire::init().unwrap_err().to_string();
        return assert!(error.contains("is in the job as this rank already"), "{error}");
    }
    let script = std::env::var("SCRIPT").unwrap();
    let (mut ep, world) = join();
    flags().raise(&format!("joined-{script}"));
    eventually(|| flags().is_raised(&format!("tried-{script}")).then_some(()));
    meet(&mut ep, &world, 0);
}

pub fn a_wrapper_that_closes_descriptors_works_or_is_named(trial: &Trial) {
    for redirection in [">&-", ">/dev/null"] {
        let script = format!(r#"eval '"$@"' "${{PMI_FD:-9}}{redirection}"; exit"#);
        if matches!(trial.launcher, Mpiexec | Srun("pmi2")) {
            super::is_refused(&mut trial.wrapped(&script), "a wrapper must keep that descriptor");
        } else {
            trial.passes(&mut trial.wrapped(&script), 2);
        }
    }
}

pub fn a_program_that_ends_fails_its_peers_while_its_script_goes_on(trial: &Trial) {
    let script = r#"FIRST=1 "$@" >&2 || exit; mkdir -p "$SUITE_TRIAL/ended-$PMI_RANK"
        until [ -e "$SUITE_TRIAL/ended-0" ]; do sleep 0.01; done; "$@""#;
    trial.passes(&mut trial.wrapped(script), 2);
}

pub fn a_crash_that_a_script_hides_is_named(trial: &Trial) {
    let mut command = trial.wrapped(r#""$@" || [ $PMI_RANK = 1 ]"#);
    super::is_refused(&mut command, "the program of rank 1 failed or was killed, and then rank 0");
}

pub fn a_wrapped_program_is_waited_for_while_it_cleans_up(trial: &Trial) {
    let flags = Flags(trial.directory.path().into());
    let running = Running::start(&mut trial.wrapped(r#"timeout 600 sh -c '"$@"; :' - "$@"; :"#));
    eventually(|| (flags.is_raised("up-0") && flags.is_raised("up-1")).then_some(()));
    kill_process(Pid::from_child(&running.child), Signal::TERM).unwrap();
    let ended = running.finish();
    assert!(flags.is_raised("saved-0") && flags.is_raised("saved-1"), "{ended:?}");
    assert!(trial.ranks().is_empty());
}

pub fn clean_up_slowly() {
    use std::sync::atomic::{AtomicBool, Ordering};
    static IS_ASKED: AtomicBool = AtomicBool::new(false);
    extern "C" fn note(_: libc::c_int) {
        IS_ASKED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic.
    unsafe { signal(Caught::SIGTERM, SigHandler::Handler(note)) }.unwrap();
    let (mut ep, world) = join();
    flags().raise(&format!("up-{}", world.rank()));
    eventually(|| IS_ASKED.load(Ordering::Relaxed).then_some(()));
    // The work of saving, which is longer than the time that leftovers are given.
    std::thread::sleep(Duration::from_millis(2500));
    meet(&mut ep, &world, 0);
    flags().raise(&format!("saved-{}", world.rank()));
}

pub fn a_rank_can_launch_a_job_of_its_own(trial: &Trial) {
    trial.passes(&mut trial.command(&[2]), 2);
}

pub fn launch_a_job() {
    if std::env::var_os(ROLE).is_some() {
        return assert_eq!(join().1.size(), 3);
    }
    let mut launcher = matchwire();
    launcher.args(["run", "-n", "3"]).arg(std::env::current_exe().unwrap());
    succeeds(launcher.args(std::env::args_os().skip(1)).env(ROLE, "inner"));
    ranks::meet_on_one_node();
}
