//! The machine's RDMA ports, from sysfs, which tells of those that cannot be opened too.

use std::{
    net::Ipv6Addr,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

pub(super) struct Port {
    pub(super) device: String,
    pub(super) number: String,
    pub(super) state: String,
    pub(super) link_layer: String,
    rate: String,
    numa_node: Option<u32>,
    driver: String,
    firmware: String,
    /// The speed and width of its PCI Express link.
    pcie: String,
    /// Each with its kind and its interface.
    gids: Vec<[String; 3]>,
    /// Known only for a port that can be opened.
    mtu: Option<u32>,
}

fn read(path: PathBuf) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// The names in a directory, with numbers in their order.
fn names(directory: &Path) -> Vec<String> {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    let mut names =
        Vec::from_iter(entries.map(|entry| entry.file_name().to_string_lossy().into_owned()));
    names.sort_unstable_by_key(|name| (name.len(), name.clone()));
    names
}

pub(super) fn all() -> Vec<Port> {
    let root = Path::new("/sys/class/infiniband");
    let of = |device: String| {
        let path = root.join(&device);
        names(&path.join("ports"))
            .into_iter()
            .map(move |number| Port::read(&path, device.clone(), number))
    };
    names(root).into_iter().flat_map(of).collect()
}

impl Port {
    fn read(path: &Path, device: String, number: String) -> Self {
        let port = path.join("ports").join(&number);
        let gids = names(&port.join("gids")).into_iter().filter_map(|index| {
            let gid: Ipv6Addr = read(port.join("gids").join(&index)).parse().ok()?;
            let [kind, interface] =
                ["types", "ndevs"].map(|name| read(port.join("gid_attrs").join(name).join(&index)));
            // An unused entry has at most a prefix.
            (gid.to_bits() as u64 != 0).then(|| [gid.to_string(), kind, interface])
        });
        let opened =
            super::describe(super::builder("verbs").set("device", &device).set("port", &number))
                .ok();
        let driver = path.join("device/driver").read_link().unwrap_or_default();
        let [speed, width] =
            ["speed", "width"].map(|name| read(path.join(format!("device/current_link_{name}"))));
        Self {
            driver: driver.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            firmware: read(path.join("fw_ver")),
            pcie: if speed.is_empty() { speed } else { format!("{speed} x{width}") },
            state: read(port.join("state")).rsplit(' ').next().unwrap_or_default().to_lowercase(),
            link_layer: read(port.join("link_layer")),
            rate: read(port.join("rate")),
            numa_node: read(path.join("device/numa_node")).parse().ok(),
            gids: gids.collect(),
            mtu: opened.and_then(|info| {
                info.properties().find(|(name, _)| *name == "mtu")?.1.parse().ok()
            }),
            device,
            number,
        }
    }

    pub(super) fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }

    pub(super) fn interface(&self) -> Option<&str> {
        self.gids.iter().map(|gid| &*gid[2]).find(|name| !name.is_empty())
    }

    /// Whether it has an address that a router passes on. Under RoCE each IP address is a GID, and InfiniBand needs none.
    pub(super) fn has_address(&self) -> bool {
        let is_routable = |gid: &[String; 3]| {
            gid[0].parse::<Ipv6Addr>().is_ok_and(|gid| !gid.is_unicast_link_local())
        };
        self.link_layer != "Ethernet" || self.gids.iter().any(is_routable)
    }

    pub(super) fn rows(&self) -> Vec<[String; 2]> {
        let or_unknown =
            |number: Option<u32>| number.map_or("unknown".to_owned(), |number| number.to_string());
        let rows = [
            ("state", self.state.clone()),
            ("link layer", self.link_layer.clone()),
            ("rate", self.rate.clone()),
            ("MTU", or_unknown(self.mtu)),
            ("NUMA node", or_unknown(self.numa_node)),
        ];
        let gids = self.gids.iter().map(|gid| ("GID", gid.join("  ")));
        let hardware =
            [("driver", &self.driver), ("firmware", &self.firmware), ("PCIe", &self.pcie)];
        let hardware = hardware
            .into_iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(name, text)| (name, text.clone()));
        rows.into_iter()
            .chain(hardware)
            .chain(gids)
            .map(|(name, value)| [name.to_owned(), value])
            .collect()
    }

    pub(super) fn to_json(&self) -> Value {
        let gids = self.gids.iter().map(
            |[gid, kind, interface]| json!({ "gid": gid, "type": kind, "interface": interface }),
        );
        json!({
            "device": self.device, "port": self.number.parse::<u32>().ok(), "state": self.state,
            "link_layer": self.link_layer, "rate": self.rate, "mtu": self.mtu, "numa_node": self.numa_node,
            "driver": self.driver, "firmware": self.firmware, "pcie": self.pcie,
            "gids": Vec::from_iter(gids),
        })
    }
}
