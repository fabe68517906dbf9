//! `matchwire report`.

use serde_json::{Value, json};

use super::*;
use crate::harness::devices::{can_run, is_guest};

const SECRET: &str = "a-text-that-must-not-leak";

/// Runs it on three ranks, each after a shell command. Returns how that ended, and the file.
fn report(prelude: &str) -> (Ended, Value) {
    let directory = tempfile::tempdir().unwrap();
    let script = format!(r#"{prelude}; exec "$0" report --duration 1ms"#);
    let mut command = matchwire();
    command.args(["run", "-n", "3", "sh", "-c", &script, env!("CARGO_BIN_EXE_matchwire")]);
    command.env("MATCHWIRE_SECRET", SECRET).env("FI_OPX_UUID", SECRET).env("FI_PROVIDER", "absent");
    let ended = Running::start(command.current_dir(&directory)).finish();
    let text = std::fs::read_to_string(directory.path().join("matchwire-report.json"));
    let text = text.unwrap_or_else(|cause| panic!("{cause}: {ended:?}"));
    assert!(!text.contains(SECRET) && !ended.stdout.contains(SECRET), "{text}");
    (ended, serde_json::from_str(&text).unwrap())
}

/// The protocols that the default provider has used.
fn protocols(file: &Value) -> Vec<&str> {
    let counts = file["providers"][0]["ends"][0]["protocols"].as_object().unwrap();
    counts.iter().filter(|(_, count)| **count != 0).map(|(name, _)| &**name).collect()
}

#[test]
fn the_first_ranks_of_two_nodes_are_checked_measured_and_described() {
    let (ended, file) = report("export MATCHWIRE_INTERFACE=lo MATCHWIRE_NODE=n$((PMI_RANK / 2))");
    assert!(ended.status.success() && ended.stdout.contains("7 checks passed"), "{ended:?}");
    assert_eq!(
        [&file["ranks"], &file["failures"], &file["unfinished"]],
        [&json!([0, 2]), &json!([]), &Value::Null]
    );
    assert_eq!(file["nodes"][1]["settings"]["MATCHWIRE_NODE"], "n1");
    let results = file["results"].as_array().unwrap();
    assert!(
        results.len() == 14 && results.iter().all(|result| result["provider"] == "tcp"),
        "{results:?}"
    );
    assert_eq!(protocols(&file), ["eager", "streamed", "emulated"]);
}

#[test]
fn a_provider_that_fails_on_one_node_is_a_failure_in_the_file_and_the_next_is_tried() {
    let (ended, file) = report(
        "export MATCHWIRE_INTERFACE=lo; [ $PMI_RANK = 0 ] || export MATCHWIRE_PROVIDER=fabric:absent",
    );
    assert_eq!(ended.status.code(), Some(3), "{ended:?}");
    let failures = file["failures"].to_string();
    assert!(
        failures.contains("connecting with the default, on the second node")
            && failures.contains("absent"),
        "{failures}"
    );
    assert_eq!(file["providers"][0]["asked_for"], "tcp");
}

#[test]
#[ignore = "it takes long under emulation, so ci/test-rdma runs it with the drivers"]
fn a_report_has_every_protocol_and_the_line_rate_of_verbs() {
    if can_run(
        "a_report_has_every_protocol_and_the_line_rate_of_verbs",
        is_guest(),
        "the soft-RoCE guest",
    ) {
        let (ended, file) =
            report("export MATCHWIRE_NODE=n$PMI_RANK MATCHWIRE_DEVICE=rxe$((PMI_RANK % 2))");
        assert!(ended.status.success(), "{ended:?}");
        assert_eq!(
            protocols(&file),
            ["eager", "streamed", "read", "written", "device", "emulated"]
        );
        assert!(
            file["results"]
                .as_array()
                .unwrap()
                .iter()
                .any(|result| result["share_of_line"].is_number())
        );
        assert_eq!(file["nodes"][0]["ports"][1]["device"], "rxe1");
    }
}
