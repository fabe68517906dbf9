//! How the core asks for a link with a peer. [`WireUp`](crate::wireup::WireUp) does that, but for simulations.

use std::net::SocketAddr;

use crate::{Board, EndpointId, Network};

/// What a connector reports.
pub enum ConnectorEvent {
    /// No link could be made with this peer, for this reason. No provider has one left to report.
    Unreachable(EndpointId, String),
    /// A provider has been opened, because a peer has it.
    Opened(Box<dyn Network>),
    /// What [`read_board`](Connector::read_board) has found.
    BoardValue {
        /// Whose board it is.
        peer: EndpointId,
        /// The key that was asked for.
        key: u64,
        /// The number under it.
        value: u64,
    },
}

/// Finds peers, and chooses the provider for each. No method waits for a peer.
pub trait Connector: Send {
    /// What others need in order to connect to this endpoint.
    fn route(&self) -> Vec<u8>;

    /// Gives it the function to call, from any thread, when it has an event.
    fn set_waker(&mut self, wake: Box<dyn Fn() + Send + Sync>);

    /// Starts to connect. [`Unreachable`](ConnectorEvent::Unreachable) or a provider's
    /// [`Connected`](crate::Event::Connected) follows, or is already on its way.
    fn connect(&mut self, peer: EndpointId, route: &[u8]) -> Result<(), String>;

    /// The next event.
    fn poll(&mut self) -> Option<ConnectorEvent>;

    /// Where others can dial the endpoint.
    fn listening(&self) -> Option<SocketAddr> {
        None
    }

    /// Frees that port.
    fn stop_listening(&mut self) {}

    /// Refuses every later call from outside the job, however it comes.
    fn refuse_outsiders(&mut self) {}

    /// The board that it answers peers from.
    fn board(&self) -> Board {
        Board::default()
    }

    /// Asks for a number on the board of a peer that has a link. No answer comes if the link's provider has taken
    /// over the control connection.
    fn read_board(&mut self, _peer: EndpointId, _key: u64) {}
}
