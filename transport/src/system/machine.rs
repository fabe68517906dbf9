//! What providers ask of the machine: random bytes, its ports' speeds, and why an MR failed.

use rustix::{
    io::Errno,
    process::{Resource, getrlimit},
};

use crate::error::{Error, ErrorKind, Result};

/// `N` unguessable bytes.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| Error::system("get random bytes", cause))?;
    Ok(bytes)
}

/// The bits a second of an RDMA device's port, or else of the network interface with that name.
pub fn line_rate(device: &str, port: u8) -> Option<u64> {
    let read = |path: String, unit: f64| {
        let number: f64 =
            std::fs::read_to_string(path).ok()?.split_whitespace().next()?.parse().ok()?;
        (number > 0.0).then_some((number * unit) as u64)
    };
    read(format!("/sys/class/infiniband/{device}/ports/{port}/rate"), 1e9)
        .or_else(|| read(format!("/sys/class/net/{device}/speed"), 1e6))
}

/// Whether the PCI device behind this folder of sysfs is on the NUMA node of the calling core.
pub fn is_on_this_numa_node(folder: &std::path::Path) -> bool {
    let node = std::fs::read_to_string(folder.join("device/numa_node")).unwrap_or_default();
    let core = rustix::thread::sched_getcpu();
    std::path::Path::new(&format!("/sys/devices/system/cpu/cpu{core}/node{}", node.trim())).exists()
}

/// The error for a registration of `len` bytes that failed, with the cure if it met the limit.
pub fn registration_failed(len: usize, cause: std::io::Error) -> Error {
    let is_short = matches!(Errno::from_io_error(&cause), Some(Errno::NOMEM | Errno::PERM));
    let Some(limit) = getrlimit(Resource::Memlock).current.filter(|_| is_short) else {
        return Error::system("register memory", cause);
    };
    let need = len.div_ceil(1024);
    let limit = limit / 1024;
    let text = format_args!(
        "cannot register another {need} KiB: the locked-memory limit is {limit} KiB; raise it with `ulimit -l`"
    );
    Error::new(ErrorKind::System, text)
}
