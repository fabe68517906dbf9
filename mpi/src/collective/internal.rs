//! The collectives by which the library makes its own objects. They are among all the members of a communicator, and so
//! both sides of an intercommunicator.

use bytemuck::Pod;
use matchwire::{Op, Reduce, action::Collective, buffer::OwnedBuffer};

use super::native;
use crate::{
    comm::Comm,
    engine::{transfer, waiting::block_on},
    error::{Error, Result, ensure},
};

fn run<T: Pod>(op: Op<Collective, Vec<T>>) -> Result<Vec<T>>
where
    Vec<T>: OwnedBuffer,
{
    Ok(block_on(transfer::making(op)?)?.take_vec().unwrap_or_default())
}

pub fn barrier(comm: &Comm) -> Result<()> {
    native::barrier(&comm.members()?.group, true)?.wait()
}

/// Every member's list, each of the same length, one after another.
pub fn allgather_lists<T: Pod + Send>(comm: &Comm, own: &[T]) -> Result<Vec<T>> {
    let group = &comm.members()?.group;
    run(Op::allgather(group, own.repeat(group.size())))
}

pub fn allgather<T: Pod + Send>(comm: &Comm, own: T) -> Result<Vec<T>> {
    allgather_lists(comm, &[own])
}

pub fn broadcast(comm: &Comm, root: usize, value: i64) -> Result<i64> {
    Ok(run(Op::broadcast(&comm.members()?.group, root, vec![value]))?[0])
}

/// Only the root's list is used.
pub fn broadcast_list(comm: &Comm, root: usize, mut list: Vec<u32>) -> Result<Vec<u32>> {
    list.resize(broadcast(comm, root, list.len() as i64)? as usize, 0);
    run(Op::broadcast(&comm.members()?.group, root, list))
}

pub fn greatest(comm: &Comm, value: i64) -> Result<i64> {
    Ok(run(Op::allreduce(&comm.members()?.group, vec![value], Reduce::Max))?[0])
}

/// Fails on every member unless all give the same value.
pub fn check_is_same(comm: &Comm, value: i64, what: &str) -> Result<()> {
    let extremes = run(Op::allreduce(&comm.members()?.group, vec![value, !value], Reduce::Max))?;
    ensure!(
        extremes[0] == !extremes[1],
        crate::abi::constants::ERR_NOT_SAME,
        "the ranks differ in {what}"
    );
    Ok(())
}

/// Fails on every member if a step has failed on any.
pub fn all_succeed<T>(comm: &Comm, own: Result<T>) -> Result<T> {
    let class = greatest(comm, own.as_ref().err().map_or(0, Error::class).into())?;
    let value = own?;
    ensure!(class == 0, class as i32, "the call has failed on another rank");
    Ok(value)
}

/// Gives each member the list that every member has for it, one after another.
pub fn deliver<T: Pod + Send>(comm: &Comm, lists: &[Vec<T>]) -> Result<Vec<T>> {
    let group = &comm.members()?.group;
    let sent = Vec::from_iter(lists.iter().map(Vec::len));
    let received = run(Op::alltoall(group, sent.clone()))?;
    let sink = vec![T::zeroed(); received.iter().sum()];
    let op = Op::alltoall(group, sink)
        .source_buffer(lists.concat())
        .counts(&received)
        .source_counts(&sent);
    let buffers = block_on(transfer::making(op)?)?.take::<(Vec<T>, Vec<T>)>();
    Ok(buffers.map(|(sink, _)| sink).unwrap_or_default())
}
