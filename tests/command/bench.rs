//! `matchwire bench`.

use serde_json::{Value, json};

use super::*;

pub(super) fn lines(ended: Ended) -> Vec<Value> {
    assert!(ended.status.success(), "{ended:?}");
    ended.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn every_test_verifies_and_prints_its_fields() {
    for (test, text, arg, unit, memory) in [
        ("latency", "0", 0, "ns", "heap"),
        ("latency", "64 KiB", 65536, "ns", "registered"),
        ("rate", "9", 9, "Mmsg/s", "registered"),
        ("bandwidth", "20k", 20480, "GB/s", "heap"),
        ("put", "9", 9, "ns", "heap"),
        ("get", "1M", 1 << 20, "ns", "registered"),
        ("put-bandwidth", "3k", 3072, "GB/s", "registered"),
        ("get-bandwidth", "9", 9, "GB/s", "heap"),
        ("fetch-add", "4", 4, "ns", "heap"),
        ("acc-strided", "64k", 65536, "ns", "registered"),
        ("barrier", "0", 0, "ns", "heap"),
        ("allreduce", "0", 0, "ns", "registered"),
        ("allreduce", "40k", 40960, "ns", "heap"),
        ("alltoall", "9", 9, "ns", "registered"),
        ("posted", "100", 100, "ns", "heap"),
        ("posted-any", "100", 100, "ns", "heap"),
        ("unexpected", "100", 100, "ns", "heap"),
    ] {
        let options = [
            "--duration",
            "1ms",
            "--ranks",
            "3",
            "--provider",
            "shm",
            "--memory",
            memory,
            "--verify",
            "--json",
        ];
        let line = lines(output(&[&["bench", test, text][..], &options].concat())).remove(0);
        let fields = ["test", "arg", "ranks", "unit", "provider", "memory", "format"]
            .map(|field| &line[field]);
        assert_eq!(json!(fields), json!([test, arg, 3, unit, "shm", memory, 1]));
        assert!(line["value"].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn the_tests_that_send_a_buffer_can_rewrite_it() {
    let run = |tests, more: &[&str]| {
        let common = ["bench", tests, "64", "--duration", "1ms", "--json"];
        let lines = lines(output(&[&common, more].concat()));
        json!(Vec::from_iter(lines.iter().map(|line| &line["rewritten"])))
    };
    let senders = "latency,rate,put,put-latency,put-bandwidth,acc-strided,allreduce,alltoall";
    assert_eq!(run(senders, &["--rewrite"]), json!(vec![true; 8]));
    assert_eq!(run("rate", &["--rewrite", "--both", "--memory", "registered"]), json!([true]));
    assert_eq!(run("get", &["--rewrite"]), json!([false]));
    assert_eq!(run("put", &[]), json!([false]));
}

#[test]
fn it_joins_the_job_of_a_launcher_and_sweeps() {
    let program = env!("CARGO_BIN_EXE_matchwire");
    let lines = lines(output(&["run", "-n", "2", program, "bench", "posted", "--json"]));
    assert!(
        lines
            .iter()
            .map(|line| line["arg"].as_u64().unwrap())
            .eq([1, 10, 100, 1000, 10_000, 100_000])
    );
    let ended = output(&["run", "-n", "2", program, "bench", "--ranks", "3"]);
    assert!(ended.stderr.contains("--ranks is 3, but the launcher started 2"), "{ended:?}");
}

#[test]
fn ranks_that_outnumber_their_cores_are_labelled() {
    let program = env!("CARGO_BIN_EXE_matchwire");
    let mut command = std::process::Command::new("taskset");
    command.args(["-c", &rustix::thread::sched_getcpu().to_string(), program, "bench", "barrier"]);
    let ended = Running::start(&mut command).finish();
    assert!(ended.stdout.contains("s (oversubscribed)"), "{ended:?}");
    let is_crowded = std::thread::available_parallelism().unwrap().get() < 2;
    assert_eq!(lines(output(&["bench", "barrier", "--json"]))[0]["oversubscribed"], is_crowded);
}

#[test]
fn what_cannot_be_measured_is_an_error() {
    for (arguments, complaint) in [
        (&["bench", "--provider", "carrier-pigeon"][..], "\"carrier-pigeon\" is unavailable"),
        (&["bench", "latency", "lots"], "is not a size"),
        (&["bench", "latency", "4000T"], "MiB of memory"),
        (&["bench", "posted", "1G"], "depth must be less"),
        (&["bench", "fetch-add", "3"], "4 or 8 bytes"),
        (&["bench", "allreduce", "12"], "multiple of 8 bytes"),
        (&["bench", "alltoall", "4000T"], "MiB of memory"),
        (&["bench", "latency", "--both"], "--both is for rate and bandwidth"),
        (&["bench", "--rewrite", "--verify"], "cannot be used with"),
        (&["bench", "barrier", "--threads", "2"], "takes all the ranks"),
        (&["bench", "rate", "--max-latency", "1us"], "applies to none"),
        (&["bench", "latency", "8", "--plot", "speed.png"], "ends in .svg"),
        (&["bench", "--baseline", "/dev/null"], "it is empty"),
        (&["bench", "--connect", "127.0.0.1:1"], "set MATCHWIRE_SECRET"),
        (&["bench", "--listen", "127.0.0.1:0"], "set MATCHWIRE_SECRET"),
        (&["bench", "--ranks", "1"], "--ranks"),
    ] {
        let ended = output(arguments);
        assert!(
            !ended.status.success() && ended.stdout.is_empty() && ended.stderr.contains(complaint),
            "{ended:?}"
        );
    }
}

#[test]
fn variables_are_checked() {
    let with = |name, value| {
        Running::start(matchwire().args(["bench", "latency", "8"]).env(name, value)).finish()
    };
    let ended = with("MATCHWIRE_EAGER_LIMIT", "plenty");
    assert!(
        !ended.status.success() && ended.stderr.contains("MATCHWIRE_EAGER_LIMIT is \"plenty\""),
        "{ended:?}"
    );
    let ended = with("MATCHWIRE_WIAT", "spin");
    assert!(
        ended.status.success() && ended.stderr.contains("did you mean MATCHWIRE_WAIT?"),
        "{ended:?}"
    );
}
