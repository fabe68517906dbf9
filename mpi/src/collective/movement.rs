//! The arguments of the collectives that only move data.

use std::rc::Rc;

use super::{Collective, Kind, Root};
use crate::{
    abi::constants::*,
    comm::{Comm, Members},
    error::{Result, ensure},
    memory::{Blocks, Buffer, Buffers, Memory},
    operator::check_apart,
};

#[derive(Clone)]
pub enum Movement {
    Broadcast {
        root: Root,
        data: Memory,
    },
    Gather(Rooted),
    Scatter(Rooted),
    /// Without `own`, it is in place.
    Allgather {
        own: Option<Memory>,
        all: Blocks,
        is_varied: bool,
    },
    /// Without `sent`, it is in place.
    Alltoall {
        sent: Option<Blocks>,
        received: Blocks,
    },
}

#[derive(Clone)]
pub struct Rooted {
    pub root: Root,
    /// This rank's block, unless it has none, or is the root and works in place.
    pub own: Option<Memory>,
    /// Only the root has them.
    pub all: Option<Blocks>,
    pub is_varied: bool,
}

fn collective(comm: Rc<Comm>, movement: Movement) -> Result<Collective> {
    Ok(Collective { comm, kind: Kind::Movement(movement) })
}

#[inline(always)]
pub fn barrier(comm: Rc<Comm>) -> Result<Collective> {
    Ok(Collective { comm, kind: Kind::Barrier })
}

#[inline]
pub fn bcast(buffer: Buffer, root: i32, comm: Rc<Comm>) -> Result<Collective> {
    let root = Root::new(comm.members()?, root)?;
    collective(
        comm,
        Movement::Broadcast {
            root,
            data: if root == Root::Aside { Memory::empty()? } else { buffer.memory()? },
        },
    )
}

/// A rank's own block, unless it is `MPI_IN_PLACE` where that is allowed.
fn own_block(members: &Members, buffer: Buffer, may_be_in_place: bool) -> Result<Option<Memory>> {
    let is_in_place = buffer.address.is_in_place() && may_be_in_place && !members.is_inter();
    (!is_in_place).then(|| buffer.memory()).transpose()
}

/// The blocks that a gather fills. As a receive may, they may have more room than each rank's `own` takes.
fn fitted(members: &Members, all: Blocks, own: Option<&Memory>) -> Result<Blocks> {
    let Some(own) = own.filter(|_| !members.is_inter()) else { return Ok(all) };
    let room = all.block(members.rank);
    check_apart(own, &room)?;
    match all {
        _ if room.len() == own.len() => Ok(all),
        Blocks::Even { .. } => (0..members.size())
            .map(|rank| all.block(rank).prefix(own.len()))
            .collect::<Result<_>>()
            .map(Blocks::Listed),
        Blocks::Listed(mut blocks) => {
            blocks[members.rank] = room.prefix(own.len())?;
            Ok(Blocks::Listed(blocks))
        }
    }
}

fn rooted(members: &Members, own: Buffer, all: Buffers, root: i32) -> Result<Rooted> {
    let root = Root::new(members, root)?;
    let has_own = !members.is_inter() || matches!(root, Root::Other(_));
    Ok(Rooted {
        root,
        own: if has_own { own_block(members, own, root.is_own())? } else { None },
        all: root.is_own().then(|| all.blocks(members.remote_size())).transpose()?,
        is_varied: !matches!(all, Buffers::Even(_)),
    })
}

pub fn gather(
    own: Buffer,
    all: impl Into<Buffers>,
    root: i32,
    comm: Rc<Comm>,
) -> Result<Collective> {
    let members = comm.members()?;
    let mut rooted = rooted(members, own, all.into(), root)?;
    rooted.all = rooted.all.map(|all| fitted(members, all, rooted.own.as_ref())).transpose()?;
    collective(comm, Movement::Gather(rooted))
}

pub fn scatter(
    all: impl Into<Buffers>,
    own: Buffer,
    root: i32,
    comm: Rc<Comm>,
) -> Result<Collective> {
    let members = comm.members()?;
    let mut rooted = rooted(members, own, all.into(), root)?;
    if let Some(all) = &rooted.all
        && let Some(own) = rooted.own.take()
    {
        let block = all.block(members.rank);
        check_apart(&block, &own)?;
        rooted.own = Some(own.prefix(block.len())?);
    }
    collective(comm, Movement::Scatter(rooted))
}

pub fn allgather(own: Buffer, all: impl Into<Buffers>, comm: Rc<Comm>) -> Result<Collective> {
    let members = comm.members()?;
    let all = all.into();
    let is_varied = !matches!(all, Buffers::Even(_));
    let own = own_block(members, own, true)?;
    let all = fitted(members, all.blocks(members.remote_size())?, own.as_ref())?;
    collective(comm, Movement::Allgather { own, all, is_varied })
}

pub fn alltoall(
    sent: impl Into<Buffers>,
    received: impl Into<Buffers>,
    comm: Rc<Comm>,
) -> Result<Collective> {
    let members = comm.members()?;
    let ranks = members.remote_size();
    let sent = sent.into();
    let received = received.into().blocks(ranks)?;
    let sent = (!sent.address().is_in_place() || members.is_inter())
        .then(|| sent.blocks(ranks))
        .transpose()?;
    if let Some(sent) = sent.as_ref().filter(|_| !members.is_inter()) {
        let [own, room] = [sent, &received].map(|blocks| blocks.block(members.rank));
        check_apart(&own, &room)?;
        let class = if own.len() > room.len() { ERR_TRUNCATE } else { ERR_COUNT };
        ensure!(
            own.len() == room.len(),
            class,
            "this rank sends itself {} bytes, and expects {}",
            own.len(),
            room.len()
        );
    }
    collective(comm, Movement::Alltoall { sent, received })
}
