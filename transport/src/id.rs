//! The names of endpoints and of connections.

/// One incarnation of an endpoint. When two connect to each other at once, the lower one wins.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct EndpointId {
    /// Random, and shared by the ranks of a job.
    pub job: u64,
    /// The rank within that job.
    pub rank: u32,
}

/// A provider's name for a connection: a small number, which it may use again after `disconnect`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkId(pub u32);
