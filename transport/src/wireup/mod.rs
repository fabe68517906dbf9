//! The wire-up: how two endpoints find each other, prove the secret, and come to share a link.
//!
//! An endpoint has one control thread, and one control connection with each peer: a Unix socket on a node, and TCP
//! between nodes. A caller tries the addresses of the peer's [`Route`] until one proves to be that peer. It then
//! offers its providers, best first, until one connects. Each provider takes part through its [`Agent`], which the
//! control thread runs, so none of this waits for a program that is computing.

mod accepting;
mod admission;
mod agent;
mod callers;
mod calls;
mod candidates;
mod connections;
mod context;
mod control;
mod control_thread;
mod event_fd;
mod exit;
mod failed_tries;
#[cfg(fuzzing)]
pub mod fuzzing;
mod handshake;
mod interfaces;
mod keepalive;
mod listeners;
mod negotiation;
mod pacing;
mod packet;
mod route;
mod selection;
mod socket;
mod strangers;
#[cfg(test)]
mod tests;
mod tries;
mod wire_up;

pub use admission::{Admission, Secret, WIRE_VERSION};
pub use agent::{Agent, ConnectError, Departure, End, Meeting, Message, Opening, Readiness};
pub use connections::{ConnId, Connections};
pub use control::{Control, Mailbox, spawn};
pub use event_fd::EventFd;
pub use exit::Exit;
pub use interfaces::{Interface, interfaces};
pub use listeners::{Ports, Scope, listen_at, published};
pub use pacing::jitter;
pub use route::{Route, network_id, node_id};
pub use selection::{Filter, Selection};
pub use socket::Stream;
pub use wire_up::{LookUpError, OnOpen, Opener, Options, WireUp};
