//! The files that the first release wrote, in `tests/fixtures/release-1`, open whole and are used.

use std::{fs, path::Path};

use matchwire::{Address, Key, Rights};
use serde_json::Value;

use super::*;
use crate::harness::processes::{Ended, Running};

/// The tests of `results.json` and `results.csv`.
const SAVED: &str = "latency,rate,bandwidth,put,allreduce 8,4096 --duration 1ms";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/release-1").join(name)
}

fn bench(arguments: &str) -> Command {
    let mut command = matchwire();
    command.arg("bench").args(arguments.split(' ')).stdin(Stdio::null());
    command
}

#[track_caller]
fn succeeds(command: &mut Command) -> Ended {
    let ended = Running::start(command).finish();
    assert!(ended.status.success(), "{ended:?}");
    ended
}

#[test]
fn an_address_is_the_same_as_text_and_as_bytes() {
    let text = fs::read_to_string(fixture("address.txt")).unwrap();
    let bytes = fs::read(fixture("address.bin")).unwrap();
    let address: Address = text.trim().parse().unwrap();
    assert_eq!(Address::from_bytes(&bytes).unwrap(), address);
    assert_eq!((address.to_string(), address.to_bytes()), (text.trim().to_owned(), bytes));
}

#[test]
fn a_key_keeps_its_range_and_rights() {
    let bytes = fs::read(fixture("key.bin")).unwrap();
    let key = Key::from_bytes(&bytes).unwrap();
    assert_eq!((key.len(), key.rights()), (1536, Rights::READ | Rights::WRITE));
    assert_eq!(key.to_bytes(), bytes);
}

#[test]
fn the_choices_in_a_tuning_file_stand() {
    let stage = Stage::new();
    let saved = fs::read_to_string(fixture("matchwire.tuning")).unwrap();
    let tune = |text: &str| {
        fs::write(stage.path("matchwire.tuning"), text).unwrap();
        for tests in ["allreduce,alltoall 64,4096", "barrier"] {
            let mut command = bench(&format!("{tests} --warm-up 256 --duration 1ms"));
            succeeds(command.env("MATCHWIRE_TUNE", "yes").current_dir(&stage.0));
        }
        fs::read_to_string(stage.path("matchwire.tuning")).unwrap()
    };
    assert_eq!(tune(&saved), saved);
    // These runs would have added each of the saved file's classes, had they not found it there.
    let classes = |text: &str| -> Vec<String> {
        text.lines().filter_map(|line| Some(line.split_once(':')?.0.to_owned())).collect()
    };
    assert_eq!(classes(&tune("")), classes(&saved));
}

#[test]
fn every_saved_result_serves_as_a_baseline() {
    let mut command = bench(&format!("{SAVED} --json --tolerance 999999999% --baseline"));
    let output = succeeds(command.arg(fixture("results.json"))).stdout;
    let saved = fs::read_to_string(fixture("results.json")).unwrap();
    assert_eq!(output.lines().count(), saved.lines().count());
    for (new, old) in output.lines().zip(saved.lines()) {
        let [new, old] = [new, old].map(|line| serde_json::from_str::<Value>(line).unwrap());
        assert!(new["over_baseline"].is_number(), "{new}");
        assert!(old.as_object().unwrap().keys().all(|field| new.get(field).is_some()), "{new}");
    }
}

#[test]
fn a_table_still_has_every_saved_column() {
    let output = succeeds(&mut bench("latency 8 --duration 1ms --csv")).stdout;
    let new = csv::Reader::from_reader(output.as_bytes()).headers().unwrap().clone();
    let old = csv::Reader::from_path(fixture("results.csv")).unwrap().headers().unwrap().clone();
    assert!(old.iter().all(|column| new.iter().any(|name| name == column)), "{new:?}");
}
