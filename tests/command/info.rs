//! `matchwire info`.

use std::{os::unix::process::CommandExt, process::Command};

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde_json::{Value, json};

use super::*;
use crate::harness::devices::{self, can_run};

fn info(
    arguments: &[&str],
    prepare: impl FnOnce(&mut Command) -> &mut Command,
) -> (Option<i32>, Value) {
    let interface = if devices::rdma().is_empty() { "lo" } else { "auto" };
    let mut command = matchwire();
    let ended = Running::start(prepare(
        command.args(["info", "--json"]).args(arguments).env("MATCHWIRE_INTERFACE", interface),
    ))
    .finish();
    (
        ended.status.code(),
        serde_json::from_str(&ended.stdout).unwrap_or_else(|_| panic!("{ended:?}")),
    )
}

fn find<'a>(list: &'a Value, field: &str, value: &str) -> &'a Value {
    list.as_array()
        .unwrap()
        .iter()
        .find(|item| item[field] == value)
        .unwrap_or_else(|| panic!("{list:#}"))
}

#[test]
fn a_provider_is_described_or_its_absence_explained() {
    let (status, found) = info(&[], |command| command.env("MATCHWIRE_PROVIDER", "fabric:absent"));
    assert_eq!(
        (status, &find(&found["providers"], "name", "shm")["device"]),
        (Some(0), &json!("memory"))
    );
    let absent = find(&found["providers"], "name", "fabric:absent");
    assert!(
        absent["available"] == false && absent["reason"].as_str().unwrap().contains("libfabric")
    );
}

#[test]
fn settings_have_their_origins_and_the_secret_is_hidden() {
    let (_, found) = info(&["--settings"], |command| {
        command.env("MATCHWIRE_GRACE", " 2s").env("MATCHWIRE_SECRET", "hush")
    });
    let fields = |name| {
        json!(
            ["value", "default", "origin"]
                .map(|field| &find(&found["settings"], "name", name)[field])
        )
    };
    assert_eq!(
        [fields("grace"), fields("wait")],
        [json!(["2s", "100ms", "environment"]), json!(["auto", "auto", "default"])]
    );
    assert!(
        found["settings"].as_array().unwrap().len() == matchwire::internal::SETTINGS.len()
            && !found.to_string().contains("hush")
    );
    assert!(!format!("{:?}", matchwire::Builder::new().set("secret", "hush")).contains("hush"));
    assert!(
        output(&["info", "--algorithms"])
            .stdout
            .lines()
            .any(|line| line.starts_with("alltoall") && line.contains("bruck"))
    );
}

#[test]
fn a_check_tells_a_problem_from_a_warning_and_gives_the_cure() {
    let (status, found) = info(&["--check"], |command| command);
    assert!(
        status == Some(0) && find(&found["findings"], "subject", "shm")["verdict"] == "ok",
        "{found:#}"
    );
    for (call, name, verdict, code) in [
        (nix::libc::SYS_membarrier, "membarrier", "warning", 0),
        (nix::libc::SYS_memfd_create, "memfd_create", "problem", 1),
    ] {
        let denied = SeccompAction::Errno(nix::libc::EPERM as u32);
        let filter = SeccompFilter::new(
            [(call, vec![])].into(),
            SeccompAction::Allow,
            denied,
            std::env::consts::ARCH.try_into().unwrap(),
        );
        let filter: BpfProgram = filter.unwrap().try_into().unwrap();
        // SAFETY: it only makes system calls.
        let (status, found) = info(&["--check"], |command| unsafe {
            command.pre_exec(move || {
                seccompiler::apply_filter(&filter).map_err(|_| std::io::ErrorKind::Other.into())
            })
        });
        let finding = find(&found["findings"], "subject", "system calls");
        assert!(
            status == Some(code)
                && finding["verdict"] == verdict
                && finding["cure"].as_str().unwrap().contains(name),
            "{found:#}"
        );
    }
    let script = "ulimit -n 100; MATCHWIRE_INTERFACE=lo exec $0 info --check";
    let ended =
        Running::start(Command::new("sh").args(["-c", script, env!("CARGO_BIN_EXE_matchwire")]))
            .finish();
    assert!(
        ended.status.code() == Some(1) && ended.stdout.contains("Cure: raise it with `ulimit -n"),
        "{ended:?}"
    );
}

#[test]
fn a_check_shows_what_would_be_tried_and_tries_tcp() {
    let (status, found) = info(&["--check"], |command| {
        command.env("MATCHWIRE_ADDRESS", "127.0.0.1").env("MATCHWIRE_TCP_PORTS", "7000-7100")
    });
    let tried = &found["tried"];
    let providers = tried["providers"].as_array().unwrap();
    assert!(providers[0] == "shm" && providers.last().unwrap() == "tcp", "{found:#}");
    assert_eq!(tried["addresses"], json!([{ "address": "127.0.0.1/8", "interface": "lo" }]));
    assert_eq!(tried["ports"], "7000-7100");
    let tcp = find(&found["findings"], "subject", "tcp");
    assert!(
        tcp["text"].as_str().unwrap().contains("went through tcp on lo"),
        "{status:?} {found:#}"
    );
    let (_, found) = info(&[], |command| command);
    assert_eq!(find(&found["providers"], "name", "tcp")["available"], true);

    let (status, found) =
        info(&["--check"], |command| command.env("MATCHWIRE_INTERFACE", "absent"));
    let finding = find(&found["findings"], "subject", "addresses");
    assert!(status == Some(1) && finding["verdict"] == "problem", "{found:#}");
}

#[test]
fn ports_are_described_over_verbs() {
    if !can_run("ports_are_described_over_verbs", !devices::rdma().is_empty(), "an RDMA device") {
        return;
    }
    let (_, found) = info(&[], |command| command.env("MATCHWIRE_PROVIDER", "fabric:absent"));
    let port = find(&found["ports"], "state", "active");
    assert!(port["mtu"].as_u64() >= Some(256) && port["gids"][0]["gid"].is_string(), "{port:#}");
    assert!(find(&found["providers"], "name", "verbs")["line_rate"].is_u64());
}
