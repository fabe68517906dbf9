//! `matchwire info --check`: what would break or slow a job here, each with its cure.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use matchwire::{Builder, ErrorKind, Level, Match, Op, Rights, Sharing, internal::Plan};
use rustix::{
    event::{EventfdFlags, eventfd},
    fs::{MemfdFlags, memfd_create},
    process::{PidfdFlags, Resource, getpid, getrlimit, pidfd_open},
    thread::{CapabilitySet, MembarrierCommand, capabilities, membarrier},
};
use serde_json::{Value, json};

use super::{
    plan,
    ports::{self, Port},
};
use crate::table::align;

/// Below the first, an endpoint cannot register its own buffers. Below the second, few of a program's.
const LOCKED_MEMORY: [u64; 2] = [4 << 20, 1 << 30];
/// Below the first, a job of a few ranks runs out. Below the second, one that has 128 ranks on a
/// node and thousands of peers for each.
const DESCRIPTORS: [u64; 2] = [128, 4096];
/// Shared memory counts as a file, and an endpoint needs just over 1 MiB of it.
const FILE_SIZE: [u64; 2] = [2 << 20, 1 << 30];
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Ok,
    /// Jobs run, but not as well as they might.
    Warning,
    Problem,
}

struct Finding {
    verdict: Verdict,
    subject: String,
    text: String,
    cure: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, verdict: Verdict, subject: &str, text: impl ToString, cure: &str) {
        let cure = if verdict == Verdict::Ok { "" } else { cure }.to_owned();
        self.0.push(Finding { verdict, subject: subject.to_owned(), text: text.to_string(), cure });
    }
}

fn severity(is_problem: bool) -> Verdict {
    if is_problem { Verdict::Problem } else { Verdict::Warning }
}

/// Of locked memory in bytes, and of descriptors. The library raises the latter to the hard limit.
pub(super) fn limits() -> [Option<u64>; 2] {
    [getrlimit(Resource::Memlock).current, getrlimit(Resource::Nofile).maximum]
}

fn check_limits(findings: &mut Findings, has_rdma: bool) {
    let grade = |limit: Option<u64>, [least, ample]: [u64; 2]| match limit {
        Some(limit) if limit < ample => severity(limit < least),
        _ => Verdict::Ok,
    };
    let [memory, descriptors] = limits();
    let is_exempt =
        capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK));
    let (verdict, note) = match () {
        _ if is_exempt => (Verdict::Ok, ", which does not bind this user"),
        _ if !has_rdma => (Verdict::Ok, ", which only RDMA needs"),
        _ => (grade(memory, LOCKED_MEMORY), ""),
    };
    let text = memory
        .map_or("unlimited".to_owned(), |bytes| format!("the limit is {} KiB{note}", bytes / 1024));
    let cure = "run `ulimit -l unlimited`; allow it with memlock in /etc/security/limits.conf, LimitMEMLOCK in slurmd's unit, or --ulimit memlock=-1 for a container";
    findings.add(verdict, "locked memory", text, cure);
    let text = descriptors.map_or("unlimited".to_owned(), |count| {
        format!("the limit is {count}, and each peer takes 1, or 3 if it is on the node")
    });
    findings.add(
        grade(descriptors, DESCRIPTORS),
        "descriptors",
        text,
        "raise it with `ulimit -n 65536`",
    );
    let file_size = getrlimit(Resource::Fsize).maximum;
    let text = file_size.map_or("unlimited".to_owned(), |bytes| {
        format!("the limit is {} KiB, and no buffer or segment can be larger", bytes / 1024)
    });
    findings.add(grade(file_size, FILE_SIZE), "file size", text, "raise it with `ulimit -f`");
}

fn check_calls(findings: &mut Findings) {
    let calls = [
        (
            "memfd_create",
            memfd_create("matchwire", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).map(drop),
            Verdict::Problem,
            "no memory can be shared",
        ),
        (
            "eventfd2",
            eventfd(0, EventfdFlags::CLOEXEC).map(drop),
            Verdict::Problem,
            "no endpoint can open",
        ),
        (
            "membarrier",
            membarrier(MembarrierCommand::RegisterGlobalExpedited),
            Verdict::Warning,
            "each message over shared memory costs a fence",
        ),
        (
            "pidfd_open",
            pidfd_open(getpid(), PidfdFlags::empty()).map(drop),
            Verdict::Warning,
            "a child that a peer has forked can hide its death",
        ),
    ];
    let denied =
        Vec::from_iter(calls.iter().filter_map(|(name, outcome, verdict, cost)| {
            Some((name, outcome.err()?, verdict, cost))
        }));
    if denied.is_empty() {
        findings.add(Verdict::Ok, "system calls", "all are allowed", "");
    }
    for (name, cause, &verdict, cost) in denied {
        let text = format!("{name} fails, so {cost}: {cause}");
        findings.add(
            verdict,
            "system calls",
            text,
            &format!("allow {name} in the seccomp profile, or use a newer kernel"),
        );
    }
}

/// An unused port is no problem beside one that works, unless the settings name it.
fn check_ports(findings: &mut Findings, ports: &[Port]) -> Result<()> {
    let wanted = super::setting("device")?;
    let works = |port: &Port| port.state == "active";
    for port in ports {
        let serious = severity(!ports.iter().any(works) || wanted == port.device.to_lowercase());
        let subject = format!("port {}", port.name());
        let interface = port.interface().unwrap_or("INTERFACE");
        if port.state != "active" {
            let cure = match &*port.link_layer {
                "Ethernet" => format!("check the cable, and run `ip link set {interface} up`"),
                _ => "check the cable, and that a subnet manager such as opensm is running"
                    .to_owned(),
            };
            findings.add(serious, &subject, format!("its state is {}", port.state), &cure);
        } else if !port.has_address() {
            let cure = format!("run `ip address add ADDRESS/PREFIX dev {interface}`");
            let text = "it has no routable IP address, so RoCE reaches only its own link";
            findings.add(Verdict::Warning, &subject, text, &cure);
        } else {
            findings.add(Verdict::Ok, &subject, "active", "");
        }
    }
    Ok(())
}

fn check_addresses(findings: &mut Findings, plan: &Plan) {
    match &plan.addresses {
        Ok(addresses) if addresses.iter().all(|found| found.ip().is_loopback()) => findings.add(
            Verdict::Warning,
            "addresses",
            "there is only loopback, so no other machine can call this one",
            "give an interface an address, and see that MATCHWIRE_INTERFACE and MATCHWIRE_ADDRESS allow it",
        ),
        Ok(_) => findings.add(Verdict::Ok, "addresses", "other machines can be given one", ""),
        Err(error) => findings.add(
            severity(plan.providers != ["shm"]),
            "addresses",
            error,
            "bring an interface up, or correct those settings",
        ),
    }
}

/// A long message and a put, between two endpoints of this process.
fn transfer(builder: Builder) -> Result<String> {
    let builder = builder.set("linger", "1s").secret(format!("{:x}", getrandom::u64()?));
    let mut a = builder.clone().open()?;
    let mut b = builder.open()?;
    let peer = a.connect(&b.address());
    let bytes = Vec::from_iter((0..100_000u32).map(|n| (n % 251) as u8));
    let mut source = a.alloc(bytes.len())?;
    let segment = b.alloc_segment(8, Sharing::new())?;
    source.copy_from_slice(&bytes);
    let key = b.grant(&segment, .., Rights::WRITE)?;
    let b = b.into_handle()?;
    let mut arrival = b.run(Op::recv(Match::any(), vec![0u8; bytes.len()]));
    a.run_timeout(Op::send(peer, 1, &source).until(Level::Matched), PATIENCE)
        .0
        .context("a message failed")?;
    let remote = a.attach_timeout(&key, PATIENCE)?;
    a.run_timeout(Op::put(remote.at(0), &[7u64]), PATIENCE).0.context("a put failed")?;
    let arrived = std::pin::Pin::new(&mut arrival)
        .poll(&mut std::task::Context::from_waker(std::task::Waker::noop()));
    ensure!(
        matches!(arrived, std::task::Poll::Ready((Ok(_), found)) if found == bytes),
        "a message arrived damaged"
    );
    ensure!(segment.load::<u64>(0)? == 7, "a put arrived damaged");
    let info = a.providers().remove(0);
    Ok(format!("a message and a put went through {} on {}", info.name(), info.device()))
}

/// Returns the names of those that work.
fn check_providers(findings: &mut Findings, has_rdma: bool) -> Result<Vec<String>> {
    let mut working = Vec::new();
    let wanted = super::setting("provider")?;
    for name in super::provider_names()? {
        let is_needed = wanted == name
            || wanted == "auto" && (name == "shm" || name == "tcp" || name == "verbs" && has_rdma);
        // A transfer takes two ports, and the range may have only one, or be in use by a job.
        match transfer(super::builder(&name).set("tcp_ports", "any")) {
            Ok(text) => {
                findings.add(Verdict::Ok, &name, text, "");
                working.push(name);
            }
            Err(_) if name == "verbs" && !has_rdma && !is_needed => {
                findings.add(Verdict::Ok, &name, "there is no RDMA device", "")
            }
            Err(error) => {
                let is_absent = error
                    .downcast_ref::<matchwire::Error>()
                    .is_some_and(|error| error.kind() == ErrorKind::Unavailable);
                let text = format!("{error:#}");
                // The library's errors end with their cure.
                let (text, cure) = text.rsplit_once("; ").unwrap_or((&text, ""));
                findings.add(
                    severity(is_needed || !is_absent && wanted == "auto"),
                    &name,
                    text,
                    cure,
                );
            }
        }
    }
    Ok(working)
}

/// The findings as JSON and as text, and the exit status.
pub(super) fn run() -> Result<(Value, String, u8)> {
    let plan = Plan::of(&Builder::new())?;
    let mut findings = Findings::default();
    let ports = ports::all();
    check_limits(&mut findings, !ports.is_empty());
    check_calls(&mut findings);
    check_ports(&mut findings, &ports)?;
    check_addresses(&mut findings, &plan);
    let working = check_providers(&mut findings, !ports.is_empty())?;
    let (tried, tried_text) = plan::describe(&plan, &working)?;
    let mut rows = Vec::new();
    let mut values = Vec::new();
    for Finding { verdict, subject, text, cure } in &findings.0 {
        let verdict = ["ok", "warning", "problem"][*verdict as usize];
        rows.push([verdict.to_owned(), subject.clone(), text.clone()]);
        rows.extend(
            (!cure.is_empty()).then(|| [String::new(), String::new(), format!("Cure: {cure}")]),
        );
        values.push(json!({ "verdict": verdict, "subject": subject, "text": text, "cure": (!cure.is_empty()).then_some(cure) }));
    }
    let problems = findings.0.iter().filter(|finding| finding.verdict == Verdict::Problem).count();
    let host = crate::bench::host_name();
    let summary = match problems {
        0 => "is ready".to_owned(),
        1 => "has a problem".to_owned(),
        count => format!("has {count} problems"),
    };
    let value = json!({ "host": host, "problems": problems, "findings": values, "tried": tried });
    Ok((
        value,
        format!("{tried_text}\n{}{host} {summary}\n", align("", rows)?),
        (problems > 0).into(),
    ))
}
