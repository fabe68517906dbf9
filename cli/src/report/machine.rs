//! What a report says of one node.

use procfs::{CpuInfo, Current};
use serde_json::{Value, json};

use crate::{bench, info};

pub(super) fn describe() -> Value {
    let mut node =
        info::for_report().unwrap_or_else(|error| json!({ "error": format!("{error:#}") }));
    let system = rustix::system::uname();
    let processors = CpuInfo::current().ok();
    let names = |folder: &str| {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        Vec::from_iter(entries.map(|entry| entry.file_name().to_string_lossy().into_owned()))
    };
    node["host"] = bench::host_name().into();
    node["kernel"] = system.release().to_string_lossy().into();
    node["architecture"] = system.machine().to_string_lossy().into();
    node["processor"] = processors.as_ref().and_then(|all| all.model_name(0)).into();
    node["cores"] = processors.as_ref().map(CpuInfo::num_cores).into();
    node["slingshot_nics"] = names("/sys/class/cxi").into();
    // Some of libfabric's variables hold a job's key, so only their names are given.
    let variables = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    node["libfabric_variables"] = variables.filter(|name| name.starts_with("FI_")).collect();
    node
}

/// What `info --check` has found that would break a job on a node.
pub(super) fn problems(node: &Value) -> impl Iterator<Item = String> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let findings = node["check"]["findings"].as_array().into_iter().flatten();
    let problems = findings.filter(|finding| finding["verdict"] == "problem");
    let problems = problems
        .map(move |finding| format!("{}: {}", text(&finding["subject"]), text(&finding["text"])));
    problems
        .chain(node.get("error").map(text))
        .map(move |problem| format!("on {}, {problem}", text(&node["host"])))
}

/// Whether a node can open a provider.
pub(super) fn has_provider(node: &Value, name: &str) -> bool {
    let mut providers = node["providers"].as_array().into_iter().flatten();
    providers.any(|provider| {
        provider["available"] == true
            && provider["name"].as_str().is_some_and(|other| other.starts_with(name))
    })
}
