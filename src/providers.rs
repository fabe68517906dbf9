//! Which providers an endpoint opens.

use std::net::IpAddr;

use matchwire_core::{
    provider::{Admission, Provider, unavailable},
    setup::WaitMode,
};
use matchwire_fabric::Fabric;
use matchwire_shm::Shm;
use matchwire_verbs::Verbs;

use crate::{Error, ErrorKind, Result, settings::Values};

/// The providers, best first. All but the first listen on a network.
const NAMES: [&str; 3] = ["shm", "verbs", "fabric"];
/// What any two machines with libfabric share.
const TCP: &str = "fabric:tcp";

type Providers = Vec<Box<dyn Provider>>;

/// Who an endpoint's peers may be.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    /// Those that share its memory.
    Node,
    /// The ranks of a job on several nodes.
    Job,
    /// Whoever can dial this address.
    Callers(IpAddr),
}

pub(crate) fn check(values: &Values) -> Result<()> {
    let Some(wanted) = values.provider.as_deref().filter(|wanted| !NAMES.contains(wanted)) else {
        return Ok(());
    };
    let names = NAMES.join(", ");
    let text = format_args!(
        "the provider {wanted:?} is unavailable: MATCHWIRE_PROVIDER accepts auto, {names} or fabric:NAME"
    );
    Err(Error::new(ErrorKind::Unavailable, text))
}

fn open(name: &str, admission: Admission, values: &Values) -> Result<Box<dyn Provider>> {
    let (name, inner) =
        name.split_once(':').map_or((name, None), |(name, inner)| (name, Some(inner)));
    Ok(match name {
        "shm" => {
            let node = values.node.as_deref().unwrap_or_default();
            Box::new(Shm::open(admission, node, values.config.wait == WaitMode::Sleep)?)
        }
        "verbs" => Box::new(Verbs::open(admission, values.verbs.clone())?),
        "fabric" => {
            let provider = inner.map(str::to_owned).or(values.fabric.provider.clone());
            Box::new(Fabric::open(
                admission,
                &matchwire_fabric::Options { provider, ..values.fabric.clone() },
            )?)
        }
        _ => return Err(unavailable(name, "this release does not have it")),
    })
}

fn settle_near(values: &mut Values, ip: IpAddr) {
    let near = Some(ip.to_canonical()).filter(|ip| !ip.is_unspecified());
    (values.verbs.near, values.fabric.near) = (near, near);
    values.fabric.is_local = near.is_some_and(|ip| ip.is_loopback());
}

/// The providers that an endpoint starts with, and why others could not be opened.
pub(crate) fn open_all(
    admission: &Admission,
    mut values: Values,
    reach: Reach,
) -> Result<(Providers, Vec<Error>)> {
    if let Reach::Callers(ip) = reach {
        settle_near(&mut values, ip);
    }
    let only = values.provider.clone();
    let names = match (only.as_deref(), reach) {
        (Some(only), _) => vec![only],
        (None, Reach::Node) => vec![NAMES[0]],
        (None, Reach::Job) => NAMES.to_vec(),
        (None, Reach::Callers(_)) if values.fabric.is_local => vec![NAMES[0], TCP],
        (None, Reach::Callers(_)) => [&NAMES[..], &[TCP]].concat(),
    };
    let (mut providers, mut failures) = (Providers::new(), Vec::new());
    for name in names {
        // A key has one window, which the best provider opens.
        values.fabric.opens_windows =
            providers.iter().all(|provider| !provider.limits().has_windows);
        if providers.iter().all(|provider| provider.name() != name) {
            match open(name, admission.clone(), &values) {
                Ok(provider) => {
                    matchwire_core::log!(
                        debug,
                        provider = provider.name(),
                        device = provider.describe().device(),
                        "opened"
                    );
                    providers.push(provider);
                }
                Err(error) if providers.is_empty() => return Err(error),
                // The peers that would have needed it get the reason in their error.
                Err(error) => {
                    matchwire_core::log!(info, "{error}");
                    failures.push(error);
                }
            }
        }
    }
    Ok((providers, failures))
}

/// Opens the provider that a listener's address names, if the settings allow it.
pub(crate) fn open_named(
    name: &str,
    admission: Admission,
    mut values: Values,
    near: IpAddr,
    with_windows: bool,
) -> Result<Box<dyn Provider>> {
    let (outer, inner) = name.split_once(':').unwrap_or((name, ""));
    let is_allowed = values.provider.as_ref().is_none_or(|only| only == outer)
        && values.fabric.provider.as_ref().is_none_or(|only| only.split(';').next() == Some(inner));
    if !is_allowed {
        return Err(Error::new(
            ErrorKind::Unavailable,
            "MATCHWIRE_PROVIDER names another provider",
        ));
    }
    if name == NAMES[0] {
        return Err(Error::new(ErrorKind::Unavailable, "the two endpoints are on different nodes"));
    }
    settle_near(&mut values, near);
    values.fabric.opens_windows = with_windows;
    open(name, admission, &values)
}
