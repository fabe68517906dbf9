//! The collectives that the endpoint does. Memory with gaps is packed for the length of one.

use std::slice::from_ref;

use bytemuck::Pod;
use matchwire::{Group, Number, Op, RawBuf, action, buffer::Typed};

use super::{
    movement::{Movement, Rooted},
    reductions::{Recipients, Reduction},
};
use crate::{
    comm::Members,
    engine::{self, transfer::Transfer, waiting::block_on},
    error::Result,
    memory::{Blocks, Flat, Memory, Plain},
    operator::{Native, with_number},
};

pub struct Running {
    transfer: Transfer,
    staging: Option<Box<Staging>>,
}

struct Staging {
    sink: Flat,
    is_written: bool,
    source: Option<Flat>,
}

impl Running {
    pub async fn finish(self) -> Result<()> {
        self.transfer.await?;
        self.staging
            .filter(|staging| staging.is_written)
            .map_or(Ok(()), |staging| staging.sink.write_back())
    }

    #[inline(always)]
    pub fn wait(self) -> Result<()> {
        match self {
            Self { transfer: Transfer::Ended(Ok(_)), staging: None } => Ok(()),
            running => running.wait_for_end(),
        }
    }

    #[inline(never)]
    fn wait_for_end(self) -> Result<()> {
        block_on(self.finish())
    }
}

/// The buffers of one collective. Without a source, the sink is read too.
struct Operands<'a> {
    sink: &'a [Memory],
    is_written: bool,
    source: Option<&'a [Memory]>,
    will_wait: bool,
}

type Start<T> = Op<action::Collective, Typed<T, RawBuf>>;

impl Operands<'_> {
    /// Starts the operation that `describe` makes of the sink.
    #[inline(always)]
    fn start<T: Pod>(self, describe: impl FnOnce(Typed<T, RawBuf>) -> Start<T>) -> Result<Running> {
        let plain = |parts: &[Memory]| {
            if let [only] = parts { only.contiguous().filter(|_| !only.is_scratch()) } else { None }
        };
        let staging = match (plain(self.sink), self.source.map(plain)) {
            (Some(_), None | Some(Some(_))) => None,
            _ => Some(self.stage()?),
        };
        let (sink, source) = match &staging {
            None => (&self.sink[0], self.source.map(|source| &source[0])),
            Some(staging) => {
                (&staging.sink.bytes, staging.source.as_ref().map(|source| &source.bytes))
            }
        };
        let op = describe(sink.contiguous().expect("it has no gaps").typed());
        Ok(Running { transfer: launch(op, source, self.will_wait)?, staging })
    }

    #[inline(never)]
    fn stage(&self) -> Result<Box<Staging>> {
        let sink =
            if self.source.is_some() { Flat::sink(self.sink)? } else { Flat::of(self.sink)? };
        Ok(Box::new(Staging {
            sink,
            is_written: self.is_written,
            source: self.source.map(Flat::of).transpose()?,
        }))
    }
}

#[inline(always)]
fn launch<T: Pod>(op: Start<T>, source: Option<&Memory>, will_wait: bool) -> Result<Transfer> {
    let source = source.and_then(Memory::plain);
    if will_wait && engine::is_exclusive() {
        match source.as_ref().map(Plain::as_slice) {
            None => return Ok(Transfer::Ended(engine::endpoint()?.run(op).0)),
            Some(Some(source)) => {
                return Ok(Transfer::Ended(engine::endpoint()?.run(op.source(source)).0));
            }
            Some(None) => {}
        }
    }
    post(op, source.map(Plain::raw), will_wait)
}

#[inline(never)]
fn post<T: Pod>(op: Start<T>, source: Option<RawBuf>, will_wait: bool) -> Result<Transfer> {
    match source {
        None => Transfer::start(op, will_wait),
        Some(source) => Transfer::start(op.source_buffer(source.typed()), will_wait),
    }
}

#[inline(always)]
pub fn barrier(group: &Group, will_wait: bool) -> Result<Running> {
    let transfer = if will_wait && engine::is_exclusive() {
        Transfer::Ended(engine::endpoint()?.run(Op::barrier(group)).0)
    } else {
        post_barrier(group, will_wait)?
    };
    Ok(Running { transfer, staging: None })
}

#[inline(never)]
fn post_barrier(group: &Group, will_wait: bool) -> Result<Transfer> {
    Transfer::start(Op::barrier(group), will_wait)
}

fn lengths(blocks: Option<&Blocks>) -> Vec<usize> {
    blocks.and_then(Blocks::lengths).unwrap_or_default()
}

#[inline(never)]
pub fn movement(members: &Members, movement: &Movement, will_wait: bool) -> Result<Running> {
    let group = &members.group;
    let start = |sink, is_written, source, describe: &dyn Fn(Typed<u8, RawBuf>) -> Start<u8>| {
        Operands { sink, is_written, source, will_wait }.start(describe)
    };
    match movement {
        Movement::Broadcast { root, data } => {
            start(from_ref(data), !root.is_own(), None, &|data| {
                Op::broadcast(group, root.rank(), data)
            })
        }
        Movement::Gather(Rooted { root, own, all, is_varied }) => {
            let describe = |sink| {
                let op = Op::gather(group, root.rank(), sink);
                if *is_varied { op.root_counts(&lengths(all.as_ref())) } else { op }
            };
            let own = own.as_ref().map(from_ref);
            match all {
                Some(all) => start(all.parts(), true, own, &describe),
                None => start(own.unwrap_or_default(), false, None, &describe),
            }
        }
        Movement::Scatter(Rooted { root, own, all, is_varied }) => {
            let describe = |sink| {
                let op = Op::scatter(group, root.rank(), sink);
                if *is_varied { op.root_counts(&lengths(all.as_ref())) } else { op }
            };
            let all = all.as_ref().map(Blocks::parts);
            match own {
                Some(own) => start(from_ref(own), true, all, &describe),
                None => start(all.unwrap_or_default(), false, None, &describe),
            }
        }
        Movement::Allgather { own, all, is_varied } => {
            start(all.parts(), true, own.as_ref().map(from_ref), &|sink| {
                let op = Op::allgather(group, sink);
                if *is_varied { op.counts(&lengths(Some(all))) } else { op }
            })
        }
        Movement::Alltoall { sent, received } => {
            start(received.parts(), true, sent.as_ref().map(Blocks::parts), &|sink| {
                let op = Op::alltoall(group, sink);
                let Some(counts) = received.lengths() else { return op };
                if sent.is_some() {
                    op.counts(&counts).source_counts(&lengths(sent.as_ref()))
                } else {
                    op.counts(&counts)
                }
            })
        }
    }
}

/// Nothing, if the endpoint has no kernel for it.
#[inline(always)]
pub fn reduction(
    members: &Members,
    reduction: &Reduction,
    will_wait: bool,
) -> Result<Option<Running>> {
    reduction
        .native
        .map(|native| with_number!(native, reduce(members, reduction, native, will_wait)))
        .transpose()
}

#[inline(never)]
fn reduce<T: Number>(
    members: &Members,
    reduction: &Reduction,
    native: Native,
    will_wait: bool,
) -> Result<Running> {
    let Reduction { recipients, input, output, .. } = reduction;
    let group = &members.group;
    let operator = native.reduce::<T>();
    let mut operands = Operands {
        sink: from_ref(output),
        is_written: true,
        source: input.as_ref().map(from_ref),
        will_wait,
    };
    let snapshot;
    match (recipients, input) {
        // The first rank of an exclusive scan gives only its input, which stays as it is.
        (Recipients::Exclusive, Some(input)) if members.rank == 0 => {
            operands =
                Operands { sink: from_ref(input), is_written: false, source: None, will_wait };
        }
        (Recipients::Scattered(_), Some(input)) if input.address() == output.address() => {
            snapshot = input.packed()?;
            operands.source = Some(from_ref(&snapshot));
        }
        _ => {}
    }
    operands.start(|sink| match recipients {
        Recipients::All => Op::allreduce(group, sink, operator),
        Recipients::Root(root) => Op::reduce(group, root.rank(), sink, operator),
        Recipients::Inclusive => Op::scan(group, sink, operator),
        Recipients::Exclusive => Op::exclusive_scan(group, sink, operator),
        Recipients::Scattered(counts) => {
            let numbers = output.datatype().map.size as usize / size_of::<T>();
            Op::reduce_scatter(group, sink, operator)
                .counts(&Vec::from_iter(counts.iter().map(|count| count * numbers)))
        }
    })
}
