//! Blocking collectives on an intracommunicator, while nothing else of the library's needs progress.

use matchwire::{Group, Number, Op};

use super::Done;
use crate::{
    abi::{arguments::Address, constants::*},
    comm::Comm,
    datatype::Datatype,
    engine::{self, endpoint_if_open},
    error::Error,
    handle::Object,
    memory::{Buffer, Plain},
    operator::{Native, with_number},
};

#[inline(always)]
fn with_group(comm: i32, run: impl FnOnce(&Group) -> Done) -> Done {
    Comm::find(comm, |comm| {
        let members = comm
            .members_if_made()
            .filter(|members| !members.is_inter() && engine::is_exclusive())?;
        run(&members.group)
    })
}

#[inline(always)]
fn done<T>(result: matchwire::Result<T>) -> Done {
    Some(result.map(drop).map_err(Error::from))
}

#[inline(always)]
pub fn barrier(comm: i32) -> Done {
    with_group(comm, |group| done(endpoint_if_open()?.run(Op::barrier(group)).0))
}

#[inline(always)]
pub fn bcast(buffer: Buffer, root: i32, comm: i32) -> Done {
    let data = buffer.plain()?.raw().typed::<u8>();
    with_group(comm, |group| {
        let root = Some(root as usize).filter(|&root| root < group.size())?;
        done(endpoint_if_open()?.run(Op::broadcast(group, root, data)).0)
    })
}

#[inline(always)]
pub fn allreduce(input: Address, output: Buffer, operator: i32, comm: i32) -> Done {
    let sink = output
        .plain()
        .filter(|_| input != output.address && !matches!(operator, REPLACE | NO_OP))?;
    let source =
        if input.is_in_place() { None } else { Some(Buffer { address: input, ..output }.plain()?) };
    let native = Native::of(operator, Datatype::basic_of(output.datatype)?)?;
    with_number!(native, combine(comm, source, sink, native))
}

#[inline(always)]
fn combine<T: Number>(comm: i32, source: Option<Plain>, sink: Plain, native: Native) -> Done {
    crate::memory::out_of_line(move || {
        with_group(comm, |group| {
            let op = Op::allreduce(group, sink.raw().typed::<T>(), native.reduce());
            match &source {
                Some(source) => done(endpoint_if_open()?.run(op.source(source.as_slice()?)).0),
                None => done(endpoint_if_open()?.run(op).0),
            }
        })
    })
}
