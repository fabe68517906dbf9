//! `matchwire bench` as an operator uses it: two machines, many pairs, pictures and thresholds.

use std::{
    io::{BufRead, BufReader, Read},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::json;

use super::{bench::lines, *};

fn bench(arguments: &str) -> Command {
    let mut command = matchwire();
    command
        .arg("bench")
        .args(arguments.split(' '))
        .env("MATCHWIRE_INTERFACE", "lo")
        .stdin(Stdio::null());
    command
}

fn run(command: &mut Command) -> Ended {
    Running::start(command).finish()
}

#[test]
fn two_machines_need_no_launcher() {
    let mut listener = bench("--listen 127.0.0.1:0");
    let mut listener = listener
        .env("MATCHWIRE_SECRET", "s")
        .env("MATCHWIRE_NODE", "far")
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut said = BufReader::new(listener.stderr.take().unwrap()).lines();
    let place = said.next().unwrap().unwrap().rsplit(' ').next().unwrap().to_owned();
    let call = |secret| {
        run(bench(&format!("--connect {place} rate 8,20k --both --threads 2 --window 3 --verify --duration 1ms --json")).env("MATCHWIRE_SECRET", secret))
    };
    let (refused, served) = (call("t"), call("s"));
    if !served.status.success() {
        listener.kill().unwrap();
    }
    let status = listener.wait().unwrap();
    assert!(refused.stderr.contains("different secrets"), "{refused:?}");
    let found = Vec::from_iter(lines(served).iter().map(|line| {
        json!(["provider", "device", "protocol", "threads", "window"].map(|field| &line[field]))
    }));
    assert_eq!(found, ["eager", "streamed"].map(|protocol| json!(["tcp", "lo", protocol, 2, 3])));
    assert!(status.success() && said.next().is_none());
}

#[test]
fn pairs_and_threads_pool_their_results() {
    let line =
        lines(run(&mut bench("latency 8 --pairs 2 --threads 2 --duration 1ms --verify --json")))
            .remove(0);
    assert_eq!(
        json!([line["ranks"], line["pairs"], line["threads"], line["protocol"]]),
        json!([4, 2, 2, "eager"])
    );
    assert!(
        ["p50", "p99", "p99.9", "max"].map(|field| line[field].as_f64().unwrap()).is_sorted()
            && line["samples"].as_u64() >= Some(4)
    );
}

#[test]
fn all_pairs_names_a_rank_that_has_been_slowed() {
    let directory = tempfile::tempdir().unwrap();
    let [library, picture] = ["slow.so", "map.svg"].map(|name| directory.path().join(name));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/command/slow.c");
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", source, "-o"])
            .arg(&library)
            .status()
            .unwrap()
            .success()
    );
    let script = r#"[ "$PMI_RANK" = 2 ] && export LD_PRELOAD="$1" MATCHWIRE_TRACE=/dev/null; exec "$0" bench --all-pairs --duration 1ms --json --plot "$2""#;
    let mut job = matchwire();
    job.args(["run", "-n", "4", "sh", "-c", script, env!("CARGO_BIN_EXE_matchwire")])
        .args([&library, &picture]);
    let (lines, host) =
        (lines(run(&mut job)), rustix::system::uname().nodename().to_string_lossy().into_owned());
    assert_eq!(lines.len(), 7);
    assert_eq!(lines[6]["outliers"][0]["host"], format!("{host} rank 2"));
    assert!(std::fs::read_to_string(picture).unwrap().contains(&format!("{host} rank 3")));
}

#[test]
fn results_come_as_a_table_csv_and_a_picture() {
    let directory = tempfile::tempdir().unwrap();
    let picture = directory.path().join("link.svg");
    let ended = run(bench("latency,bandwidth 0..2 --duration 1ms --plot").arg(&picture));
    let rows = Vec::from_iter(ended.stdout.lines());
    assert!(
        rows.len() == 8 && rows[0] == "2 ranks over shm on memory" && ended.stderr.is_empty(),
        "{ended:?}"
    );
    let column = |row: &str, word| row[..row.find(word).unwrap()].chars().count();
    assert!(rows[2..].iter().all(|row| column(row, "eager") == column(rows[1], "protocol")));
    let picture = std::fs::read_to_string(picture).unwrap();
    assert!(
        ["Latency over shm", "Bandwidth over shm", "2 B", "<polyline"]
            .iter()
            .all(|part| picture.contains(part))
    );

    let ended = run(&mut bench("bandwidth 1M --memory registered --window 2 --duration 1ms --csv"));
    let row: std::collections::HashMap<String, String> =
        csv::Reader::from_reader(ended.stdout.as_bytes()).deserialize().next().unwrap().unwrap();
    let [bytes, bits] = ["value", "gigabits"].map(|field| row[field].parse::<f64>().unwrap());
    // Which of the two it is depends on whether the receive is posted before its send.
    assert!(["mapped", "written"].contains(&&*row["protocol"]), "{row:?}");
    assert!((bits / bytes - 8.0).abs() < 0.1, "{row:?}");
}

#[test]
fn thresholds_and_baselines_set_the_exit_status() {
    let directory = tempfile::tempdir().unwrap();
    let (path, test) = (directory.path().join("old.json"), "latency 8 --duration 1ms");
    let mut line = lines(run(&mut bench(&format!("{test} --max-latency 100s --json")))).remove(0);
    let ended = run(&mut bench(&format!("{test} --max-latency 1ns")));
    assert!(
        ended.status.code() == Some(3)
            && ended.stderr.lines().count() == 1
            && ended.stderr.contains("the threshold is 1.00 ns"),
        "{ended:?}"
    );
    for (value, arg, status, complaint) in [
        (1e11, 8, 0, ""),
        (0.01, 8, 3, "worse than the baseline's"),
        (1e11, 9, 1, "has none of these tests"),
    ] {
        (line["value"], line["arg"]) = (value.into(), arg.into());
        std::fs::write(&path, line.to_string()).unwrap();
        let ended = run(bench(&format!("{test} --baseline")).arg(&path));
        assert!(
            ended.status.code() == Some(status) && ended.stderr.contains(complaint),
            "{ended:?}"
        );
    }
}

#[test]
fn a_closed_pipe_or_an_interrupt_ends_it_quietly() {
    // A shell starts a job in the background with interrupts ignored, which the command would inherit.
    // SAFETY: the default action is no handler.
    unsafe { nix::libc::signal(nix::libc::SIGINT, nix::libc::SIG_DFL) };
    for interrupts in [false, true] {
        let mut child = bench("latency")
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        let (mut output, mut said) = (child.stdout.take().unwrap(), String::new());
        output.read_exact(&mut [0]).unwrap();
        let _kept = interrupts
            .then_some(output)
            .inspect(|_| kill_process_group(Pid::from_child(&child), Signal::INT).unwrap());
        child.stderr.take().unwrap().read_to_string(&mut said).unwrap();
        assert_eq!(
            (child.wait().unwrap().code(), &*said),
            (Some(if interrupts { 130 } else { 141 }), "")
        );
    }
}

#[test]
fn help_has_examples_and_completions_know_the_tests() {
    for command in [&["--help"][..], &["run", "--help"], &["bench", "-h"], &["info", "--help"]] {
        assert!(output(command).stdout.contains("Examples:\n"));
    }
    assert!(
        ["bash", "zsh"]
            .iter()
            .all(|shell| output(&["completions", shell]).stdout.contains("put-bandwidth"))
    );
}
