//! What the settings make a program tell of itself: stalls, counters and traces.

use std::collections::BTreeSet;

use matchwire::{Match, Op};
use serde_json::Value;

use super::*;
use crate::harness::{LONG, pattern, processes::eventually};

const MARK: &str = "SUITE_OBSERVED";

/// Runs a test of this file as the ranks of a job, or returns `None` in one of those.
fn job(test: &str, ranks: &str, settings: &[(&str, &str)]) -> Option<Ended> {
    let mut command = matchwire();
    command.args(["run", "-n", ranks]).arg(std::env::current_exe().unwrap());
    command
        .args(["--exact", &format!("command::observing::{test}"), "--nocapture"])
        .env(MARK, "")
        .envs(settings.iter().copied());
    let ended = std::env::var_os(MARK).is_none().then(|| Running::start(&mut command).finish())?;
    assert!(ended.status.success(), "{ended:?}");
    Some(ended)
}

/// Waits until some rank has printed `text`.
fn await_report(text: &str) {
    eventually(|| std::fs::read_to_string("/proc/self/fd/2").unwrap().contains(text).then_some(()));
}

#[test]
fn a_rank_that_leaves_out_a_collective_is_named() {
    let Some(ended) =
        job("a_rank_that_leaves_out_a_collective_is_named", "2", &[("MATCHWIRE_STALL", "20ms")])
    else {
        let (mut ep, world) = matchwire::init().unwrap();
        ep.barrier(&world).unwrap();
        if world.rank() == 1 {
            await_report("collective 2 of the world (allreduce), which waits for rank 1");
        }
        return ep.allreduce(&world, &mut [1u64], matchwire::Reduce::Sum).unwrap();
    };
    assert!(ended.stderr.contains("rank 0 has been in one wait for 20ms"), "{ended:?}");
}

#[test]
fn a_signal_asks_a_blocked_rank_for_its_report() {
    let Some(ended) = job(
        "a_signal_asks_a_blocked_rank_for_its_report",
        "2",
        &[("MATCHWIRE_REPORT_SIGNAL", "sigusr1")],
    ) else {
        let (mut ep, world) = matchwire::init().unwrap();
        let mut process = [std::process::id() as i32];
        ep.broadcast(&world, 0, &mut process).unwrap();
        if world.rank() == 0 {
            return assert_eq!(ep.probe(Match::tag(17)).unwrap().len(), 1);
        }
        ep.send(world.peer(0), 71, "x").unwrap();
        eventually(|| {
            rustix::process::kill_process(
                rustix::process::Pid::from_raw(process[0])?,
                rustix::process::Signal::USR1,
            )
            .unwrap();
            std::fs::read_to_string("/proc/self/fd/2")
                .unwrap()
                .contains("tag 71, 1 bytes, from rank 1")
                .then_some(())
        });
        return ep.send(world.peer(0), 17, "x").unwrap();
    };
    assert!(ended.stderr.contains("It probes for tag 17 from any source"), "{ended:?}");
}

#[test]
fn a_trace_joins_each_send_to_its_receive_and_counters_are_printed() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("trace.json");
    std::fs::write(&path, "an earlier run").unwrap();
    let settings = [("MATCHWIRE_TRACE", path.to_str().unwrap()), ("MATCHWIRE_STATISTICS", "Yes")];
    let Some(ended) =
        job("a_trace_joins_each_send_to_its_receive_and_counters_are_printed", "3", &settings)
    else {
        let (mut ep, world) = matchwire::init().unwrap();
        let next = world.peer((world.rank() + 1) % 3);
        let cancelled = ep.post(Op::recv(Match::tag(9), vec![0u8])).unwrap();
        ep.cancel(cancelled);
        for len in [8, LONG, 8] {
            ep.send_recv(
                Op::send(next, 1, pattern(len, 1)),
                Op::recv(Match::any(), &mut vec![0u8; LONG]),
            )
            .unwrap();
        }
        return ep.barrier(&world).unwrap();
    };
    let text = std::fs::read_to_string(path).unwrap();
    let events: Vec<Value> =
        serde_json::from_str(&format!("{}]", text.trim_end().trim_end_matches(','))).unwrap();
    let of = |phase: &'static str| events.iter().filter(move |event| event["ph"] == phase);
    let named = |name| of("X").filter(|event| event["name"] == name).count();
    assert_eq!([named("send"), named("recv"), named("barrier")], [9, 12, 3]);
    assert_eq!(of("M").filter(|event| event["name"] == "process_name").count(), 3);
    assert!(
        BTreeSet::from_iter(of("s").map(|start| start["id"].as_str())).len() == 9
            && of("f").count() == 9
    );
    for start in of("s") {
        let end = of("f").find(|end| end["id"] == start["id"]).unwrap();
        assert!(end["pid"] != start["pid"] && end["ts"].as_f64() >= start["ts"].as_f64());
    }
    let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    assert!(
        ended.stderr.lines().any(|line| words(line) == "rank 2 streamed 1 100000 0 0"),
        "{ended:?}"
    );
}

#[test]
fn the_log_tells_of_connections() {
    let ended = output(&["bench", "barrier", "--duration", "1ms", "--log", "DEBUG"]);
    assert!(ended.stderr.contains("rank 1 is connected"), "{ended:?}");
}
