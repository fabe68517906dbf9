//! Decides where an endpoint listens, from where its peers are, and starts its providers and its control thread.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io::Write,
    net::SocketAddr,
    sync::{Arc, Once},
};

use matchwire_core::setup::AnyProvider;
use matchwire_transport::{
    log,
    wireup::{Admission, Interface, OnOpen, Options, Scope, WireUp, network_id, published},
};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::{
    Builder, Result,
    adapters::Adapters,
    providers::{Catalogue, SHM, TCP},
    settings::Values,
};

/// How far away an endpoint's peers may be, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// They can all share memory.
    Node,
    /// Some cannot, but all have the same loopback interface.
    Machine,
    Network,
}

impl Reach {
    /// The reach of an endpoint in no job. With a secret, to name a network or a node is to expect peers from
    /// elsewhere. A service needs nothing but its own port.
    pub(crate) fn alone(values: &Values, is_service: bool) -> Self {
        let is_for_network =
            values.node.is_some() || values.provider.as_deref().is_some_and(|name| name != SHM);
        if is_for_network && values.secret.is_some() && !is_service {
            Self::Network
        } else {
            Self::Node
        }
    }
}

/// What two ranks compare in order to learn how they can reach each other.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Locality {
    network: u64,
    /// Sums up all else that sharing memory depends on. It is 0 for a rank that can make no shared memory.
    memory: u64,
}

impl Locality {
    pub(crate) fn of(values: &Values) -> Self {
        let users = rustix::fs::stat("/proc/self/ns/user").map_or(0, |namespace| namespace.st_ino);
        let has_memfd = memfd_create("matchwire", MemfdFlags::CLOEXEC).is_ok();
        let mut hasher = DefaultHasher::new();
        (&values.node, &values.provider, rustix::process::geteuid().as_raw(), users)
            .hash(&mut hasher);
        Self { network: network_id(), memory: if has_memfd { hasher.finish() } else { 0 } }
    }

    pub(crate) fn reach(self, other: Self) -> Reach {
        if self.network != other.network {
            Reach::Network
        } else if self.memory != other.memory || self.memory == 0 {
            Reach::Machine
        } else {
            Reach::Node
        }
    }
}

/// What an endpoint in a job of several nodes would try.
pub struct Plan {
    /// The providers that its settings allow, best first.
    pub providers: Vec<&'static str>,
    /// The addresses that it would publish, the likeliest first, or why there are none.
    pub addresses: Result<Vec<Interface>>,
    /// The TCP ports that it may listen at, unless any will do.
    pub ports: Option<String>,
}

impl Plan {
    /// Reads the settings and the machine's addresses, and opens nothing.
    pub fn of(builder: &Builder) -> Result<Self> {
        let Values { provider, network, .. } = builder.values()?;
        let is_allowed = |name: &&str| provider.as_deref().is_none_or(|only| only == *name);
        Ok(Self {
            providers: Adapters::of_this_machine()
                .providers()
                .into_iter()
                .filter(is_allowed)
                .collect(),
            addresses: published(&network.selection).map_err(Into::into),
            ports: (!network.tcp_ports.0.is_empty()).then(|| network.tcp_ports.to_string()),
        })
    }
}

const CURE: &str = "`matchwire info --check` on both machines gives the cure for a fault of either, and \
    `matchwire report` tests the path between them. MATCHWIRE_PROVIDER=tcp accepts TCP.";

/// Logs each link's provider. An endpoint that has an RDMA port and ends up on TCP says so, once.
fn on_open(expects_rdma: bool, unavailable: Vec<String>) -> OnOpen {
    let said = Once::new();
    Box::new(move |provider, passed_over| {
        if !passed_over.is_empty() {
            log!(info, provider, "a better provider was passed over: {passed_over}");
        }
        if provider == TCP && expects_rdma {
            said.call_once(|| {
                if !Adapters::of_this_machine().is_empty() {
                    let reasons = unavailable.iter().map(String::as_str).chain([passed_over]);
                    let why = Vec::from_iter(reasons.filter(|why| !why.is_empty())).join("; ");
                    let text = format!("matchwire: warning: this machine has an RDMA port, but a peer is reached by TCP: {why}. {CURE}\n");
                    let _ = std::io::stderr().write_all(text.as_bytes());
                }
            });
        }
    })
}

/// `service` has the addresses of the port that the program has asked for, if it has.
pub(crate) fn start(
    admission: Admission,
    mut values: Values,
    reach: Reach,
    service: Vec<SocketAddr>,
) -> Result<(WireUp, Vec<AnyProvider>)> {
    let only = values.provider.clone();
    let scope = match (only.as_deref(), reach) {
        (Some(SHM), _) => Scope::None,
        (_, Reach::Network) => Scope::Network,
        (Some(TCP), Reach::Node) | (_, Reach::Machine) => Scope::Loopback,
        (_, Reach::Node) => Scope::None,
    };
    let served = service.first().map(|place| place.ip().to_canonical());
    let is_local = reach != Reach::Network && served.is_none_or(|ip| ip.is_loopback());
    values.network.is_local = is_local;
    values.network.near =
        served.filter(|ip| !(ip.is_unspecified() || ip.is_loopback() && !is_local));
    let names = match only.as_deref() {
        Some(only) => vec![only],
        None if reach != Reach::Node || !is_local => {
            Adapters::of_this_machine().providers().to_vec()
        }
        None if served.is_some() => vec![SHM, TCP],
        None => vec![SHM],
    };
    let options = Options {
        node: values.node.clone().unwrap_or_default(),
        takes_unix: only.as_deref() != Some(TCP),
        scope,
        service,
        selection: values.network.selection.clone(),
        ports: values.network.tcp_ports.clone(),
        keepalive: values.network.keepalive,
        linger: values.config.linger,
        access: values.access.clone(),
    };
    let wire_up = WireUp::new(admission)?;
    let mut catalogue = Catalogue::new(values);
    let providers = catalogue.open_all(wire_up.control(), &names)?;
    let on_open = on_open(only.is_none() && names.contains(&"verbs"), catalogue.failures());
    Ok((wire_up.start(options, Arc::new(catalogue), on_open)?, providers))
}
