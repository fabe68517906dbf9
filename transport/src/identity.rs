//! Who is at the other end of a connection, and who may connect.

use std::{
    fmt,
    net::SocketAddr,
    sync::{Arc, atomic::AtomicBool},
};

/// The most bytes that a credential has.
pub const MAX_CREDENTIAL: usize = 4 << 10;

/// What is known of a peer that has proved the secret.
#[derive(Clone, Default)]
pub struct Identity {
    pub(crate) address: Option<SocketAddr>,
    pub(crate) user: Option<u32>,
    pub(crate) process: Option<u32>,
    pub(crate) credential: Vec<u8>,
}

impl Identity {
    /// The IP address and port that its connection comes from. A peer that is reached within the node has none.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    /// Its effective user id, as the kernel tells it, if it is reached within the node.
    pub fn user(&self) -> Option<u32> {
        self.user
    }

    /// Its process id, if it is reached within the node and is visible in this PID namespace.
    pub fn process(&self) -> Option<u32> {
        self.process
    }

    /// What it presented when it called. It is empty if it has none, or if this endpoint made the call.
    pub fn credential(&self) -> &[u8] {
        &self.credential
    }
}

/// It leaves out the credential.
impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity")
            .field("address", &self.address)
            .field("user", &self.user)
            .field("process", &self.process)
            .finish_non_exhaustive()
    }
}

/// Admits a caller, or gives the reason for refusing it.
pub type Policy = Arc<dyn Fn(&Identity) -> Result<(), String> + Send + Sync>;

/// What an endpoint presents when it calls, and how it judges its own callers.
#[derive(Clone, Default)]
pub struct Access {
    /// At most [`MAX_CREDENTIAL`] bytes.
    pub credential: Vec<u8>,
    /// Without one, whoever knows the secret is admitted.
    pub policy: Option<Policy>,
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Access(..)")
    }
}

/// Whether either end of a link has evicted the other. Each flag is set before the link's end is acted on, so the
/// news does not depend on room for a frame.
#[derive(Clone, Default)]
pub struct Eviction {
    /// The core sets it before it disconnects.
    pub of_peer: Arc<AtomicBool>,
    /// Whoever reads the control connection sets it before the link is reported as lost.
    pub by_peer: Arc<AtomicBool>,
}
