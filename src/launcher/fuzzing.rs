//! Entry points for the targets in `fuzz/`.

use std::os::unix::net::UnixStream;

use super::{Launcher, mapping, pmi::Pmi};

/// Reads a node map.
pub fn place(map: &str, rank: u32, size: u32) {
    let _ = mapping::placement(map, rank, size);
}

/// Joins over PMI-1, and makes each request that has an answer.
pub fn converse(socket: UnixStream) {
    let Ok(pmi) = Pmi::join(socket, None) else { return };
    let _ = (pmi.placement(), pmi.get(0, "key"), pmi.put("key", &[0; 40]), pmi.barrier());
    pmi.note_closed(None);
    pmi.finalize();
}
