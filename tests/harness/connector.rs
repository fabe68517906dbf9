//! The wire-up of a simulated job: ranks of one node get shm if they have it, and others the network.

use std::collections::VecDeque;

use matchwire_transport::{Connector, ConnectorEvent, EndpointId};

use super::simulation::Seat;

/// The calls of one rank that have failed, until its core takes them.
#[derive(Default)]
pub struct Failures {
    peers: VecDeque<EndpointId>,
    wake: Option<Box<dyn Fn() + Send + Sync>>,
}

impl Failures {
    pub fn add(&mut self, peer: EndpointId) {
        self.peers.push_back(peer);
        self.wake.as_ref().expect("the endpoint is open")();
    }
}

pub struct SimulatedConnector {
    pub seat: Seat,
    /// Absent if the rank has no shm.
    pub node: Option<u64>,
}

impl Connector for SimulatedConnector {
    fn route(&self) -> Vec<u8> {
        self.node.into_iter().flat_map(u64::to_le_bytes).collect()
    }

    fn set_waker(&mut self, wake: Box<dyn Fn() + Send + Sync>) {
        self.seat.network().failures[self.seat.rank].wake = Some(wake);
    }

    fn connect(&mut self, peer: EndpointId, route: &[u8]) -> Result<(), String> {
        let seat = &self.seat;
        if self.node.is_some() && route == self.route() {
            let fails = seat.shm_step_breaks();
            seat.shm().connect(&mut seat.network(), seat.rank, peer.rank as usize, fails);
        } else {
            seat.network().connect(seat.rank, peer.rank as usize, peer);
        }
        Ok(())
    }

    fn poll(&mut self) -> Option<ConnectorEvent> {
        let peer = self.seat.network().failures[self.seat.rank].peers.pop_front()?;
        Some(ConnectorEvent::Unreachable(peer, "it does not answer".to_owned()))
    }
}
