//! The programs in `examples/`, as jobs on each provider. Each checks its own answer.

use std::{path::Path, process::Stdio};

use crate::harness::{
    devices,
    processes::{Ended, Running, matchwire},
};

/// Makes each listed function a test on each provider.
macro_rules! on_each_provider {
    ($($body:ident,)*) => {
        $(mod $body {
            use super::*;

            #[test]
            fn shm() {
                on(concat!(module_path!(), "::shm"), "shm", $body);
            }

            #[test]
            fn tcp() {
                on(concat!(module_path!(), "::tcp"), "tcp", $body);
            }

            #[test]
            fn fabric() {
                let path = concat!(module_path!(), "::fabric");
                if devices::has_fabric(path) {
                    on(path, "fabric:tcp", $body);
                }
            }

            #[test]
            fn verbs() {
                let path = concat!(module_path!(), "::verbs");
                if devices::can_run(path, !devices::rdma().is_empty(), "an RDMA device") {
                    on(path, "verbs", $body);
                }
            }
        })*
    };
}

on_each_provider! {
    jacobi_agrees_with_the_serial_solver,
    matmul_adds_every_tile_once,
    the_farm_outlives_a_worker,
    active_messages_refill_their_inbox_and_end,
    the_solver_recovers_from_two_deaths,
}

fn example(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_BIN_EXE_matchwire")).with_file_name("examples").join(name)
}

fn on(path: &str, provider: &str, body: fn(&str)) {
    let are_built =
        ["jacobi", "matmul", "farm", "active_messages", "recovery"].map(|n| example(n).exists());
    if devices::can_run(path, !are_built.contains(&false), "`cargo build --examples`") {
        body(provider);
    }
}

fn run(provider: &str, options: &[&str], name: &str, arguments: &[&str]) -> Ended {
    // A rank that aborts may leave a core file.
    let directory = tempfile::tempdir().unwrap();
    let mut command = matchwire();
    command.arg("run").args(options).current_dir(&directory).stdin(Stdio::null());
    command.env("MATCHWIRE_PROVIDER", provider);
    // An emulated machine can be slower than these settings' defaults allow for.
    command.env("MATCHWIRE_GRACE", "100s").env("MATCHWIRE_LINGER", "100s");
    if provider != "verbs" {
        command.env("MATCHWIRE_INTERFACE", "lo");
    } else if devices::rdma() == ["rxe0", "rxe1"] {
        command.args(["sh", "-c", r#"MATCHWIRE_DEVICE=rxe$((PMI_RANK % 2)) exec "$0" "$@""#]);
    }
    Running::start(command.arg(example(name)).args(arguments)).finish()
}

#[track_caller]
fn expect(ended: &Ended, status: i32, text: &str) {
    assert!(ended.status.code() == Some(status) && ended.stdout.contains(text), "{ended:?}");
}

fn jacobi_agrees_with_the_serial_solver(provider: &str) {
    expect(&run(provider, &["-n", "4"], "jacobi", &["13", "6"]), 0, "2x2 ranks, 6 steps");
}

fn matmul_adds_every_tile_once(provider: &str) {
    expect(&run(provider, &["-n", "3"], "matmul", &["4"]), 0, "64x64 elements are right");
}

fn the_farm_outlives_a_worker(provider: &str) {
    let ended = run(provider, &["-n", "4", "--keep-going"], "farm", &["8", "crash"]);
    // The status is that of the worker, which SIGABRT ended.
    expect(&ended, 134, "workers lost: 1,");
    expect(&ended, 134, "all 8 answers are right");
}

fn active_messages_refill_their_inbox_and_end(provider: &str) {
    let ended = run(provider, &["-n", "3"], "active_messages", &["6"]);
    expect(&ended, 0, "4 solutions");
    assert!(!ended.stdout.contains("with 0 refills"), "{ended:?}");
}

fn the_solver_recovers_from_two_deaths(provider: &str) {
    let ended = run(provider, &["-n", "6", "--keep-going"], "recovery", &[]);
    expect(&ended, 134, "on 4 of 6 ranks are equal to the serial result");
}

#[test]
fn each_works_as_a_job_of_one_rank() {
    on("each_works_as_a_job_of_one_rank", "shm", |provider| {
        expect(&run(provider, &["-n", "1"], "jacobi", &["5", "3"]), 0, "1x1 ranks");
        expect(&run(provider, &["-n", "1"], "matmul", &["2"]), 0, "elements are right");
        expect(&run(provider, &["-n", "1"], "farm", &["3"]), 0, "answers are right");
        expect(&run(provider, &["-n", "1"], "active_messages", &["6"]), 0, "4 solutions");
        expect(&run(provider, &["-n", "1"], "recovery", &[]), 0, "equal to the serial result");
    });
}

#[test]
fn the_farm_takes_a_task_back_from_its_slow_worker() {
    on("the_farm_takes_a_task_back_from_its_slow_worker", "shm", |provider| {
        // On a busy machine the other worker can be as slow.
        assert!((0..5).any(|_| {
            let ended = run(provider, &["-n", "3"], "farm", &["8"]);
            expect(&ended, 0, "all 8 answers are right");
            !ended.stdout.contains("taken back: 0")
        }));
    });
}
