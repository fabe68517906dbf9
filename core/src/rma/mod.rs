//! One-sided operations.
//!
//! An owner makes keys to its segments (`grants`), and an origin attaches them (`remote`). An
//! operation (`access`) is done by the origin itself where the memory is mapped (`direct`), or by its
//! device (`native`). Otherwise it travels in frames (`request`), and the owner does it (`service`). Both end in `site`.

pub(crate) mod access;
pub(crate) mod direct;
pub(crate) mod flush;
pub(crate) mod grants;
mod key;
pub(crate) mod native;
pub(crate) mod remote;
pub(crate) mod request;
pub(crate) mod service;
mod site;
mod wire;

pub use key::{Key, Rights};
pub use remote::{Remote, Target};

use crate::{OpId, engine::Engine, memory::Run};

/// The one-sided state of an endpoint.
#[derive(Default)]
pub(crate) struct Rma {
    pub(crate) grants: grants::Grants,
    pub(crate) attachments: remote::Attachments,
    pub(crate) native: native::Native,
    /// The operations that have started and not ended.
    pub(crate) running: slab::Slab<access::Running>,
    pub(crate) loads: flush::Loads,
    /// Direct operations that found a segment locked, oldest first.
    stalled: Vec<OpId>,
    /// Whether something waits on memory that another process changes without ringing.
    pub(crate) polls: bool,
    /// Kept for their memory.
    blocked: hashbrown::HashSet<crate::Peer>,
    runs: Vec<Run>,
    staging: Vec<u8>,
    spare_requests: Vec<service::Request>,
}

/// Looks again at whatever needs polling, and returns whether anything moved.
pub(crate) fn poll(e: &mut Engine) -> bool {
    if !std::mem::take(&mut e.rma.polls) {
        return false;
    }
    grants::settle(e, false) | direct::retry(e) | native::poll(e)
}
