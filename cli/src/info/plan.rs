//! What a job of several nodes would try here: providers and addresses in their order, and ports.

use anyhow::Result;
use matchwire::internal::Plan;
use serde_json::{Value, json};

use crate::table::align;

/// As JSON and as text. `working` names the providers that have carried a transfer.
pub(super) fn describe(plan: &Plan, working: &[String]) -> Result<(Value, String)> {
    let is_allowed = |name: &&str| plan.providers.iter().any(|allowed| name.starts_with(allowed));
    let providers = Vec::from_iter(working.iter().map(String::as_str).filter(is_allowed));
    let addresses = plan.addresses.as_deref().unwrap_or_default();

    // Unless it is asked for, libfabric is passed over where it has only TCP to offer.
    let has_choice = plan.providers.len() > 1;
    let word = |&name: &&str| match name {
        "shm" => "shm (on one node)".to_owned(),
        "fabric" if has_choice => "fabric (if it has a device)".to_owned(),
        _ => name.to_owned(),
    };
    let order = Vec::from_iter(providers.iter().map(word)).join(", ");
    let mut rows =
        vec![["providers".to_owned(), if order.is_empty() { "none".into() } else { order }]];
    for (place, found) in addresses.iter().enumerate() {
        let label = if place == 0 { "addresses" } else { "" };
        let note = if found.ip().is_loopback() { " (on one machine)" } else { "" };
        rows.push([label.to_owned(), format!("{} on {}{note}", found.net, found.name)]);
    }
    let ports = plan.ports.as_deref().unwrap_or("any");
    rows.push(["TCP ports".to_owned(), ports.to_owned()]);

    let addresses = addresses
        .iter()
        .map(|found| json!({ "address": found.net.to_string(), "interface": found.name }));
    let value =
        json!({ "providers": providers, "addresses": Vec::from_iter(addresses), "ports": ports });
    Ok((value, format!("What a job would try, in order\n{}", align("  ", rows)?)))
}
