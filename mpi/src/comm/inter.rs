//! Making an intercommunicator of two groups, and merging its sides.

use std::{cell::Cell, hash::Hash, rc::Rc};

use super::{Comm, Sides, creation};
use crate::{
    abi::constants::*,
    collective::internal,
    engine::{lock::Global, waiting::block_on},
    error::{Error, Result, ensure, handler::Errhandler},
    group::Group,
    handle::Object,
    info::Info,
    job,
    memory::Memory,
    p2p::{
        self,
        partner::{Partner, Purpose},
    },
};

/// How many intercommunicators this process has been a leader of.
static LED: Global<Cell<u32>> = Global::new(Cell::new(0));

impl Sides {
    pub(super) fn of(is_first: bool, local: usize, remote: usize) -> Self {
        let all = local + remote;
        if is_first {
            Self { local: 0..local, remote: local..all }
        } else {
            Self { local: remote..all, remote: 0..remote }
        }
    }

    /// Whether the local side comes first in the group.
    pub fn is_first(&self) -> bool {
        self.local.start == 0
    }
}

fn join(comm: Rc<Comm>, local: &Group, remote: &[u32], label: impl Hash) -> Result<Rc<Comm>> {
    let shared = remote.iter().find(|&&process| local.rank_of(process).is_some());
    ensure!(
        shared.is_none(),
        ERR_COMM,
        "rank {} of the job is in both groups",
        shared.unwrap_or(&0)
    );
    let local = &local.processes[..];
    let is_first = local < remote;
    let processes = if is_first { [local, remote] } else { [remote, local] }.concat();
    creation::form(comm, &processes, label, Some(Sides::of(is_first, local.len(), remote.len())))
}

/// Has two leaders swap their groups. Returns a label that no other such pair has, and then the remote processes.
fn swap_groups(local: &Group, bridge: i32, remote_leader: i32, tag: i32) -> Result<Vec<u32>> {
    let bridge = Comm::from_handle(bridge)?;
    bridge.members()?.peer(remote_leader)?;
    let partner = Partner::destination(bridge, remote_leader)?;
    let tag = Purpose::Bridge.tag(0, p2p::check_tag(tag)?);
    LED.update(|count| count.wrapping_add(1));
    let label = [job::own_process()?, LED.get()];
    let ours =
        Memory::scratch_with(bytemuck::cast_slice(&[&label[..], &local.processes].concat()))?;
    let theirs = Memory::scratch((label.len() + job::everyone()?.size()) * size_of::<u32>())?;
    let receive = partner.clone().receive(tag.into(), &theirs)?;
    let send = partner.send(tag, &ours)?;
    let (sent, received) =
        block_on(async { (send.await.into_result(), receive.await.into_result()) });
    let len = sent.and(received)?.bytes as usize;
    let mut words: Vec<u32> = theirs.part(0, len).read(bytemuck::pod_collect_to_vec)?;
    if label[..] < words[..label.len()] {
        words[..label.len()].copy_from_slice(&label);
    }
    Ok(words)
}

pub fn create(
    local: Rc<Comm>,
    leader: i32,
    bridge: i32,
    remote_leader: i32,
    tag: i32,
) -> Result<Rc<Comm>> {
    let members = local.members()?;
    members.check_is_intra()?;
    members.peer(leader)?;
    let group = members.local_group()?;
    let swapped = if members.rank == leader as usize {
        swap_groups(&group, bridge, remote_leader, tag)
    } else {
        Ok(Vec::new())
    };
    // A leader that has failed tells its group so, by an empty list.
    let words =
        internal::broadcast_list(&local, leader as usize, swapped.clone().unwrap_or_default())?;
    swapped?;
    let (label, remote) = words
        .split_first_chunk::<2>()
        .ok_or_else(|| Error::new(ERR_OTHER, "the leader could not reach the other group"))?;
    join(local.child(), &group, remote, label)
}

pub fn create_from_groups(
    local: Rc<Group>,
    leader: i32,
    remote: Rc<Group>,
    remote_leader: i32,
    tag: String,
    info: Info,
    errhandler: Rc<Errhandler>,
) -> Result<Option<Rc<Comm>>> {
    let comm = creation::orphan(&tag, &info, errhandler)?;
    if local.size() == 0 || remote.size() == 0 {
        return Ok(None);
    }
    local.check_rank(leader)?;
    remote.check_rank(remote_leader)?;
    ensure!(local.rank()?.is_some(), ERR_GROUP, "this process is not in the local group");
    join(comm, &local, &remote.processes, (&tag, "inter")).map(Some)
}

pub fn merge(comm: Rc<Comm>, is_high: bool) -> Result<Option<Rc<Comm>>> {
    let members = comm.members()?;
    members.check_is_inter()?;
    let are_high = internal::allgather(&comm, u8::from(is_high))?;
    let is_even = |side: &[u8]| side.iter().all(|&flag| flag == side[0]);
    let Sides { local, remote } = members.sides.clone();
    ensure!(
        is_even(&are_high[local]) && is_even(&are_high[remote]),
        ERR_NOT_SAME,
        "the ranks of one side differ in `high`"
    );
    comm.split(Some(0), is_high.into())
}
