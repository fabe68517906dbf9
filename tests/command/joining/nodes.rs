//! `matchwire run --nodes`, with every node on loopback.

use std::{io::Write, net::TcpStream};

use rustix::process::{Pid, Signal, kill_process};

use super::*;
use crate::harness::processes::matchwire;

const STAY: &str = r#"mkdir "$0/$PMI_RANK"; exec sleep 600"#;

/// The launcher of node `rank` of `nodes`. `options` has at least `-n`.
fn node(place: &str, rank: usize, nodes: usize, options: &str) -> Command {
    let mut command = matchwire();
    command.args(["run", "--no-bind", "--rendezvous", place]).args(options.split(' '));
    command.args(["--nodes", &nodes.to_string(), "--node-rank", &rank.to_string()]);
    command.env("MATCHWIRE_SECRET", "shared").env("MATCHWIRE_INTERFACE", "lo").stdin(Stdio::null());
    command
}

/// Starts nodes of one rank each, which runs a script whose `$0` is the directory of flags.
fn scripts<const N: usize>(options: &str, script: &str) -> ([Running; N], tempfile::TempDir) {
    let place = own_place();
    let directory = tempfile::tempdir().unwrap();
    let start = |rank| {
        Running::start(
            node(&place, rank, N, options).args(["bash", "-c", script]).arg(directory.path()),
        )
    };
    (std::array::from_fn(start), directory)
}

fn await_files(directory: &tempfile::TempDir, count: usize) {
    eventually(|| (directory.path().read_dir().unwrap().count() >= count).then_some(()));
}

fn signal(running: &Running, signal: Signal) {
    kill_process(Pid::from_child(&running.child), signal).unwrap();
}

#[test]
fn nodes_of_different_sizes_start_in_any_order_and_past_strangers() {
    let place = own_place();
    let start = |rank, options| {
        Running::start(node(&place, rank, 3, options).args(["bash", "-c", "echo $PMI_SIZE"]))
    };
    let last = start(2, "-l -n 3");
    let first = start(0, "-l -n 2");
    let _silent = eventually(|| TcpStream::connect(&place).ok());
    let _ = TcpStream::connect(&place).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n");
    for (running, ranks) in [(start(1, "-l -n 1"), 2..3), (first, 0..2), (last, 3..6)] {
        let ended = ends_with(running, 0, "");
        let mut lines = Vec::from_iter(ended.stdout.lines());
        lines.sort_unstable();
        assert_eq!(lines, Vec::from_iter(ranks.map(|rank| format!("[{rank}] 6"))));
    }
}

#[test]
fn one_job_follows_another_at_the_same_place_whatever_the_ranks_settings() {
    let place = own_place();
    std::thread::scope(|threads| {
        for rank in 0..2 {
            let mut command = node(&place, rank, 2, "-n 1");
            command.arg("true").env("MATCHWIRE_PROVIDER", "shm").env("MATCHWIRE_STATISTICS", "yes");
            threads.spawn(move || {
                for _ in 0..5 {
                    assert_eq!(ends_with(Running::start(&mut command), 0, "").stderr, "");
                }
            });
        }
    });
}

#[test]
fn a_missing_node_is_named_by_whichever_tires_first() {
    let place = own_place();
    let start = |rank, time| {
        Running::start(
            node(&place, rank, 4, "-n 1").arg("true").env("MATCHWIRE_JOIN_TIMEOUT", time),
        )
    };
    ends_with(start(1, "200ms"), 1, &format!("for want of node 0 at {place}"));
    let root = start(0, "1h");
    eventually(|| TcpStream::connect(&place).ok());
    for running in [start(2, "3s"), root] {
        ends_with(running, 1, "nodes 1, 3 did not join");
    }
}

#[test]
fn a_repeated_rank_or_an_unequal_count_is_named_on_every_node() {
    for (others, words) in [
        (&[(1, 3), (1, 3)][..], "node 1 is repeated"),
        (&[(0, 3)], "node 0 is repeated"),
        (&[(1, 2)], "--nodes differs: node 1"),
    ] {
        let place = own_place();
        let start = |&(rank, nodes): &(usize, usize)| {
            Running::start(node(&place, rank, nodes, "-n 1").arg("true"))
        };
        let root = start(&(0, 3));
        eventually(|| TcpStream::connect(&place).ok());
        for running in Vec::from_iter(others.iter().map(start).chain([root])) {
            ends_with(running, 1, words);
        }
    }
}

#[test]
fn a_wrong_secret_and_a_late_double_are_turned_away_and_the_job_goes_on() {
    let place = own_place();
    let directory = tempfile::tempdir().unwrap();
    let command = |rank| {
        let mut command = node(&place, rank, 2, "-n 1");
        let script = r#"mkdir "$0/$PMI_RANK"; until [ -e "$0/end" ]; do sleep 0.01; done"#;
        command.args(["bash", "-c", script]).arg(directory.path());
        command
    };
    let root = Running::start(&mut command(0));
    ends_with(
        Running::start(command(1).env("MATCHWIRE_SECRET", "other")),
        1,
        "MATCHWIRE_SECRET must be the same",
    );
    let second = Running::start(&mut command(1));
    await_files(&directory, 2);
    ends_with(Running::start(&mut command(1)), 1, "--node-rank 1 is repeated");
    Flags(directory.path().into()).raise("end");
    for running in [root, second] {
        ends_with(running, 0, "");
    }
}

#[test]
fn options_that_cannot_make_a_job_are_refused() {
    let place = own_place();
    let refused =
        |command: &mut Command, words| ends_with(Running::start(command.arg("true")), 1, words);
    refused(node(&place, 0, 2, "-n 1").env_remove("MATCHWIRE_SECRET"), "set MATCHWIRE_SECRET");
    refused(&mut node(&place, 2, 2, "-n 1"), "counts from 0 to 1");
    refused(&mut node("localhost", 0, 2, "-n 1"), "not a host and a port");
    refused(matchwire().args(["run", "-n", "1", "--nodes", "2"]), "--node-rank");
    let _other = std::net::TcpListener::bind(&place).unwrap();
    refused(&mut node(&place, 0, 2, "-n 1"), "choose another port with --rendezvous");
}

#[test]
fn a_failure_ends_every_node_with_its_status_and_blame() {
    for (deed, status, words) in [
        ("exit 7", 7, "rank 1 exited with status 7 on node 1"),
        ("kill -KILL $$", 137, "rank 1 was killed by SIGKILL"),
        ("echo cmd=abort exitcode=9 >&$PMI_FD", 9, "rank 1 aborted the job with status 9"),
    ] {
        let script = format!("case $PMI_RANK in 0) exit;; 1) {deed};; esac; exec sleep 600");
        for running in scripts::<3>("-n 1", &script).0 {
            ends_with(running, status, words);
        }
    }
}

#[test]
fn a_program_that_one_node_lacks_is_named_on_all() {
    let place = own_place();
    let root = Running::start(node(&place, 0, 2, "-n 1").args(["sleep", "600"]));
    for running in [Running::start(node(&place, 1, 2, "-n 1").arg("/no/such/program")), root] {
        ends_with(running, 127, r#"cannot start "/no/such/program""#);
    }
}

#[test]
fn a_signal_to_one_launcher_reaches_every_rank() {
    let script = r#"trap 'mkdir "$0/usr1-$PMI_RANK"' USR1; mkdir "$0/$PMI_RANK"
        for _ in $(seq 12000); do sleep 0.01 & wait; done"#;
    let (nodes, directory) = scripts::<3>("-n 1", script);
    await_files(&directory, 3);
    signal(&nodes[1], Signal::USR1);
    await_files(&directory, 6);
    signal(&nodes[2], Signal::TERM);
    for running in nodes {
        ends_with(running, 143, "the job was ended by SIGTERM");
    }
}

#[test]
fn a_launcher_that_is_waiting_can_be_interrupted() {
    let place = own_place();
    let root = Running::start(node(&place, 0, 2, "-n 1").arg("true"));
    eventually(|| TcpStream::connect(&place).ok());
    signal(&root, Signal::TERM);
    ends_with(root, 143, "");
}

#[test]
fn a_killed_launcher_is_named_on_the_others() {
    for victim in [0, 2] {
        let (nodes, directory) = scripts::<3>("-n 1", STAY);
        await_files(&directory, 3);
        signal(&nodes[victim], Signal::KILL);
        for (_, running) in nodes.into_iter().enumerate().filter(|&(rank, _)| rank != victim) {
            let ended = ends_with(running, 1, "was lost");
            assert!(ended.stderr.contains(&format!("matchwire: node {victim} ")), "{ended:?}");
        }
    }
}

#[test]
fn with_keep_going_ranks_first_meet_after_node_0_has_died() {
    let Some(cast) = Cast::new(|flags| {
        let (mut ep, world) = matchwire::init().unwrap();
        flags.raise(&format!("joined-{}", world.rank()));
        await_flag(flags, "go");
        greet(&mut ep, &world, 3 - world.rank());
        flags.raise(&format!("met-{}", world.rank()));
    }) else {
        return;
    };
    let place = own_place();
    let program = std::env::current_exe().unwrap();
    let [root, others @ ..] = [0, 1, 2]
        .map(|rank| Running::start(cast.select(node(&place, rank, 3, "-k -n 1").arg(&program))));
    (0..3).for_each(|rank| await_flag(&cast.flags(), &format!("joined-{rank}")));
    drop(root);
    for running in &others {
        let errors = format!("/proc/{}/fd/2", running.child.id());
        eventually(|| std::fs::read_to_string(&errors).unwrap().contains("was lost").then_some(()));
    }
    cast.flags().raise("go");
    for running in others {
        ends_with(running, 1, "node 0 ");
    }
    assert!(cast.flags().is_raised("met-1") && cast.flags().is_raised("met-2"));
}

#[test]
fn with_keep_going_every_node_waits_for_the_last_rank_and_gives_the_first_failure() {
    let script =
        r#"[ $PMI_RANK = 0 ] && exit 5; echo cmd=barrier_in >&$PMI_FD; head -n 1 <&$PMI_FD"#;
    let [first, second] = scripts::<2>("-k -n 1", script)
        .0
        .map(|running| ends_with(running, 5, "rank 0 exited with status 5"));
    assert_eq!((&*first.stdout, &*second.stdout), ("", "cmd=barrier_out rc=0\n"));
}

#[test]
fn a_script_runs_one_program_after_another_on_several_nodes() {
    let bench = format!("{} bench barrier --duration 1ms", env!("CARGO_BIN_EXE_matchwire"));
    let [first, _] = scripts::<2>("-n 2", &format!("{bench} && {bench}"))
        .0
        .map(|running| ends_with(running, 0, ""));
    assert_eq!(first.stdout.matches("4 ranks").count(), 2, "{first:?}");
}
