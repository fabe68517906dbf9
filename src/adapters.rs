//! Orders the network providers by the adapters that a machine has.

use std::path::{Path, PathBuf};

use matchwire_transport::line_rate;

use crate::providers::{SHM, TCP};

/// The bits a second of a Slingshot NIC, for which sysfs has no rate.
const SLINGSHOT_RATE: u64 = 200_000_000_000;

/// The provider that an adapter is made for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// InfiniBand, RoCE and iWARP.
    Verbs,
    /// Slingshot, EFA and Omni-Path. The last has verbs too, in software.
    Fabric,
}

/// An active port.
#[derive(Clone, Copy)]
struct Adapter {
    kind: Kind,
    rate: Option<u64>,
}

/// A machine's adapters, as plain data.
pub(crate) struct Adapters(Vec<Adapter>);

fn children(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl Adapters {
    pub(crate) fn of_this_machine() -> Self {
        let slingshot = Adapter { kind: Kind::Fabric, rate: Some(SLINGSHOT_RATE) };
        let mut adapters = Vec::from_iter(children("/sys/class/cxi").map(|_| slingshot));
        for device in children("/sys/class/infiniband") {
            let driver = name(&device.join("device/driver").read_link().unwrap_or_default());
            let kind = if matches!(&*driver, "efa" | "hfi1") { Kind::Fabric } else { Kind::Verbs };
            for port in children(device.join("ports")) {
                if std::fs::read_to_string(port.join("state"))
                    .is_ok_and(|state| state.contains("ACTIVE"))
                {
                    let rate =
                        name(&port).parse().ok().and_then(|port| line_rate(&name(&device), port));
                    adapters.push(Adapter { kind, rate });
                }
            }
        }
        Self(adapters)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn fastest(&self, kind: Kind) -> Option<Option<u64>> {
        self.0.iter().filter(|adapter| adapter.kind == kind).map(|adapter| adapter.rate).max()
    }

    /// Whether libfabric can offer something that matchwire's own verbs cannot.
    pub(crate) fn need_fabric(&self) -> bool {
        self.fastest(Kind::Fabric).is_some()
    }

    /// The providers, best first. Beside an adapter that is made for libfabric, a port for verbs that is no faster is
    /// there for management or storage.
    pub(crate) fn providers(&self) -> [&'static str; 4] {
        if self.need_fabric() && self.fastest(Kind::Fabric) >= self.fastest(Kind::Verbs) {
            [SHM, "fabric", "verbs", TCP]
        } else {
            [SHM, "verbs", "fabric", TCP]
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Kind::*, *};

    #[test]
    fn the_fastest_kind_of_adapter_has_its_provider_first() {
        for (node, ports, first, needs_fabric) in [
            (
                "Slingshot beside RoCE",
                &[(Verbs, 100), (Fabric, 200), (Fabric, 200)][..],
                "fabric",
                true,
            ),
            ("Omni-Path beside RoCE", &[(Verbs, 100), (Fabric, 100)], "fabric", true),
            ("EFA", &[(Fabric, 100); 32], "fabric", true),
            ("InfiniBand beside Omni-Path", &[(Verbs, 400), (Fabric, 100)], "verbs", true),
            ("InfiniBand beside RoCE", &[(Verbs, 200), (Verbs, 25)], "verbs", false),
            ("Ethernet", &[], "verbs", false),
        ] {
            let adapters = Adapters(
                ports.iter().map(|&(kind, rate)| Adapter { kind, rate: Some(rate) }).collect(),
            );
            assert_eq!(
                (adapters.providers()[1], adapters.need_fabric()),
                (first, needs_fabric),
                "{node}"
            );
        }
    }
}
