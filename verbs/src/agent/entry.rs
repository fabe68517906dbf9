//! What the agent keeps for each link.

use std::sync::Arc;

use matchwire_transport::wireup::ConnId;

use crate::{
    connecting::NewQp,
    parking::Parking,
    qp::{QpResources, QueuePair},
    rails::Dialler,
};

pub(super) struct Entry {
    pub(super) conn: ConnId,
    /// Whether the peer is a rank of this endpoint's job.
    pub(super) is_rank: bool,
    pub(super) stage: Stage,
}

pub(super) enum Stage {
    /// The QP is not connected, and the data path does not know of it.
    Created(NewQp),
    Connected(Status, Box<Connection>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    /// The data path has it, and the core does not know of it.
    Prepared,
    Open,
    /// It was never opened, and the data path has yet to remove it.
    Abandoned,
    /// It was open, and the core has yet to disconnect it.
    Lost,
}

pub(super) struct Connection {
    pub(super) parking: Parking,
    pub(super) dialler: Dialler,
    pub(super) peer_has_atomics: bool,
    /// Whether the control connection still works.
    pub(super) has_control: bool,
    /// How many steps of parking in a row have found packets waiting for room in it.
    pub(super) congested_steps: u32,
}

impl Entry {
    pub(super) fn open(&mut self) -> Option<&mut Connection> {
        match &mut self.stage {
            Stage::Connected(Status::Open, connection) => Some(connection),
            Stage::Connected(..) | Stage::Created(_) => None,
        }
    }

    /// The QP that the data path has.
    pub(super) fn resources(&self) -> Option<&Arc<QpResources>> {
        match &self.stage {
            Stage::Connected(_, connection) => connection.parking.connected(),
            Stage::Created(_) => None,
        }
    }

    /// The QP of an open link on which WRs may be under way.
    pub(super) fn active_qp(&self) -> Option<&QueuePair> {
        let Stage::Connected(Status::Open, connection) = &self.stage else { return None };
        Some(&connection.parking.active()?.qp)
    }
}
