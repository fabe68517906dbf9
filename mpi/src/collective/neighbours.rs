//! The collectives among the neighbours in a topology.

use std::rc::Rc;

use super::{
    Collective, Kind,
    team::{Team, Whom},
};
use crate::{
    comm::Comm,
    error::Result,
    memory::{Blocks, Buffer, Buffers, Memory},
    topology::{self, Link},
};

#[derive(Clone)]
pub struct Exchange {
    sent: Vec<(Whom, Memory)>,
    received: Vec<(Whom, Memory)>,
}

impl Exchange {
    pub async fn run(&self, team: &Team) {
        let receives = self.received.iter().map(|(whom, memory)| team.start_receive(*whom, memory));
        team.finish(
            receives.chain(self.sent.iter().map(|(whom, memory)| team.start_send(*whom, memory))),
        )
        .await;
    }
}

/// `sent` gives the blocks for a number of destinations.
fn exchange(
    comm: Rc<Comm>,
    sent: impl FnOnce(usize) -> Result<Blocks>,
    received: Buffers,
) -> Result<Collective> {
    let neighbours = topology::neighbours(&comm)?;
    let pair = |links: &[Link], blocks: Blocks| {
        Vec::from_iter(
            links
                .iter()
                .enumerate()
                .map(|(index, link)| (Whom::Neighbour(link.rank, link.label), blocks.block(index))),
        )
    };
    let sent = pair(&neighbours.destinations, sent(neighbours.destinations.len())?);
    let received = pair(&neighbours.sources, received.blocks(neighbours.sources.len())?);
    Ok(Collective { comm, kind: Kind::Neighbours(Exchange { sent, received }) })
}

pub fn allgather(own: Buffer, all: impl Into<Buffers>, comm: Rc<Comm>) -> Result<Collective> {
    exchange(
        comm,
        |count| (0..count).map(|_| own.memory()).collect::<Result<_>>().map(Blocks::Listed),
        all.into(),
    )
}

pub fn alltoall(
    sent: impl Into<Buffers>,
    received: impl Into<Buffers>,
    comm: Rc<Comm>,
) -> Result<Collective> {
    exchange(comm, |count| sent.into().blocks(count), received.into())
}
