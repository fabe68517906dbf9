//! Finds out whether two of this machine's InfiniBand ports are on one fabric, by sending a packet between them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::lane::{Lane, LaneQp};
use crate::{
    Options,
    device::Device,
    path::{Path, PortAddress},
    port::Port,
    sys,
};

/// A switch takes microseconds. If the answer is wrongly no, the rank only shares a port with others.
const PATIENCE: Duration = Duration::from_millis(100);

pub(crate) fn are_joined(from: &Port, to: &Port, options: &Options) -> bool {
    probe(from, to, options) == Some(sys::IBV_WC_SUCCESS)
}

fn probe(from: &Port, to: &Port, options: &Options) -> Option<sys::ibv_wc_status> {
    let end = |port| LaneQp::new(&Arc::new(Device::open_for_lanes(port, options).ok()?), true).ok();
    let path = |from, to| Path::find(from, &PortAddress::of(to).ok()?, None).ok();
    let near = end(from)?;
    let far = end(to)?;
    near.connect(path(from, to)?, &far.parameters).ok()?;
    far.connect(path(to, from)?, &near.parameters).ok()?;
    let mut lane = Lane::new(near, 0, 1, far.device.seal()?).ok()?;
    lane.post(None).ok()?;
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        if let Some(status) = lane.poll() {
            return Some(status);
        }
        std::thread::sleep(matchwire_transport::NAP);
    }
    lane.poll()
}
