//! The RDMA writes that show whether new QPs reach their peers, before their links are opened.

use std::time::{Duration, Instant};

use matchwire_transport::{LinkId, nap_after, wireup::Connections};
use slab::Slab;

use super::entry::Entry;
use crate::{connecting::Connecting, device::Device, path::Path, sys};

/// How long a new QP's probe may take, which allows for one lost packet.
const PROBE_TIMEOUT: Duration = Duration::from_millis(1500);

struct Probe {
    link: LinkId,
    path: Path,
    since: Instant,
}

/// The probes that are under way, oldest first.
#[derive(Default)]
pub(super) struct Probes(Vec<Probe>);

impl Probes {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Notes a probe that has just been posted.
    pub(super) fn add(&mut self, link: LinkId, path: Path) {
        self.0.push(Probe { link, path, since: Instant::now() });
    }

    pub(super) fn forget(&mut self, link: LinkId) {
        self.0.retain(|probe| probe.link != link);
    }

    /// How long until the CQ is next polled for them. The completion channel is the application's.
    pub(super) fn nap(&self) -> Option<Duration> {
        self.0.last().map(|newest| nap_after(newest.since.elapsed()))
    }

    /// Tells the wire-up of each probe that has completed or timed out.
    pub(super) fn settle(
        &mut self,
        links: &Slab<Entry>,
        device: &Device,
        connecting: &mut Connecting,
        conns: &mut Connections,
    ) {
        self.0.retain(|probe| {
            let entry = &links[probe.link.0 as usize];
            let qp = &entry.resources().expect("a link is parked only once it is open").qp;
            let failure = match device.completions.probe_status(qp) {
                Some(sys::IBV_WC_SUCCESS) => None,
                Some(status) => Some(sys::status_text(status)),
                None if probe.since.elapsed() < PROBE_TIMEOUT => return true,
                None => Some(format!("no acknowledgement in {PROBE_TIMEOUT:?}")),
            };
            device.completions.forget_probe(qp);
            let outcome = match failure {
                None => {
                    connecting.note_success(probe.path);
                    Ok(())
                }
                Some(failure) => {
                    let destination = probe.path.destination();
                    let reason = format!(
                        "an RDMA write from {} to {destination} failed: {failure}",
                        device.port()
                    );
                    Err(connecting.note_failure(probe.path, reason, None))
                }
            };
            conns.settle(entry.conn, outcome);
            false
        });
    }
}
