//! Holds up `exit` until what was sent has arrived.

use std::time::Instant;

use matchwire_transport::{LinkId, wireup::Exit};
use slab::Slab;

use super::entry::Entry;
use crate::device::Device;

/// A call of `exit`, and the links whose probes it waits for.
pub(super) struct Exiting {
    exit: Exit,
    awaited: Vec<LinkId>,
    since: Instant,
}

impl Exiting {
    /// Probes every QP. Only the application knows which have sends under way, and another of its threads may be
    /// using them.
    pub(super) fn start(exit: Exit, links: &Slab<Entry>, device: &Device) -> Self {
        let post = |qp| device.completions.post_probe(qp).is_ok();
        let awaited = links.iter().filter(|(_, entry)| entry.active_qp().is_some_and(post));
        let awaited = awaited.map(|(number, _)| LinkId(number as u32)).collect();
        Self { exit, awaited, since: Instant::now() }
    }

    pub(super) fn forget(&mut self, link: LinkId) {
        self.awaited.retain(|&awaited| awaited != link);
    }

    /// Returns whether the process may now exit.
    pub(super) fn advance(&mut self, links: &Slab<Entry>, device: &Device) -> bool {
        self.exit.keep_waiting();
        // Not every device gives up on a silent peer by itself.
        let has_time = self.since.elapsed() < 2 * device.options.keepalive;
        self.awaited.retain(|link| {
            let entry = &links[link.0 as usize];
            let is_pending = |qp| device.completions.probe_status(qp).is_none();
            has_time
                && self.exit.waits_for(entry.is_rank)
                && entry.active_qp().is_some_and(is_pending)
        });
        self.awaited.is_empty()
    }
}
