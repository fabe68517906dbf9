//! The [direct paths](crate::direct) of accesses that are done at once, and of a flush.

use std::rc::Rc;

use matchwire::{I32, Level, Number, Op, Remote, Target, Word};

use super::{
    Window,
    access::{Destination, start_get, start_put},
    epochs,
};
use crate::{
    abi::{arguments::Address, constants::*},
    datatype::{
        Datatype,
        predefined::{self, Element, Format},
    },
    direct::Done,
    engine::{endpoint_if_open, transfer::Transfer},
    error::Result,
    handle::Object,
    memory::{Buffer, Memory, Plain},
    operator::{Native, with_number},
};

/// A segment and an offset in it, if the destination is `len` adjacent bytes that may be accessed now.
#[inline(always)]
fn locate(
    destination: Destination,
    origin: Buffer,
    len: usize,
    window: i32,
) -> Option<(Remote, usize)> {
    let Destination { rank, displacement, count, datatype } = destination;
    let mut offset = 0;
    if (datatype, count) != (origin.datatype, origin.count)
        || predefined::plain_size(datatype).is_none()
    {
        std::hint::cold_path();
        (offset, _) = Datatype::plain_bytes(datatype, count).filter(|&(_, room)| room == len)?;
    }
    if len == 0 {
        return None;
    }
    Window::find(window, |window| {
        let part = window.parts.get(rank as usize).filter(|part| window.is_open(part))?;
        let first = displacement.checked_mul(part.unit)?.checked_add(offset)?;
        if first < 0 || len as i64 > part.size - first {
            return None;
        }
        Some((part.remote.get()?, part.offset + first as usize))
    })
}

#[inline(always)]
pub fn put(origin: Buffer, destination: Destination, window: i32) -> Done {
    let source = origin.plain()?;
    let (remote, offset) = locate(destination, origin, source.len(), window)?;
    if let Some(mut endpoint) = endpoint_if_open()
        && endpoint
            .try_at_once(Op::put(remote.at(offset), source.raw()).until(Level::Reusable))
            .is_some()
    {
        return Some(Ok(()));
    }
    std::hint::cold_path();
    Some(leave(start_put, destination.rank, offset, source, window))
}

#[inline(always)]
pub fn get(origin: Buffer, destination: Destination, window: i32) -> Done {
    let sink = origin.plain()?;
    let (remote, offset) = locate(destination, origin, sink.len(), window)?;
    if let Some(mut endpoint) = endpoint_if_open()
        && endpoint.try_at_once(Op::get(remote.at(offset), sink.raw())).is_some()
    {
        return Some(Ok(()));
    }
    std::hint::cold_path();
    Some(leave(start_get, destination.rank, offset, sink, window))
}

/// Starts a put or a get that cannot be done at once. `offset` is in the segment that has the rank's part.
#[inline(never)]
fn leave(
    start: fn(Target, &Memory) -> Result<Transfer>,
    rank: i32,
    offset: usize,
    bytes: Plain,
    window: i32,
) -> Result<()> {
    let window = Window::from_handle(window)?;
    let target = window.data.remote(window.part(rank)?.owner)?.at(offset);
    window.leave(Some(start(target, &bytes.buffer().memory()?)?))
}

#[inline(always)]
pub fn accumulate(origin: Buffer, destination: Destination, operator: i32, window: i32) -> Done {
    let source = origin.plain().filter(|_| operator != NO_OP)?;
    let native = Native::of(operator, Datatype::basic_of(destination.datatype)?)?;
    let (remote, offset) = locate(destination, origin, source.len(), window)?;
    with_number!(native, combine(remote, offset, source, native))
}

#[inline(always)]
fn combine<T: Number>(remote: Remote, offset: usize, source: Plain, native: Native) -> Done {
    crate::memory::out_of_line(move || {
        let op = Op::accumulate(remote.at(offset), source.raw().typed::<T>(), native.reduce());
        endpoint_if_open()?.try_at_once(op.until(Level::Reusable).ordered()).map(|_| Ok(()))
    })
}

/// For the integers that are words.
#[inline(always)]
pub fn fetch_and_op(
    origin: Address,
    result: Address,
    datatype: i32,
    rank: i32,
    displacement: i64,
    operator: i32,
    window: i32,
) -> Done {
    let basic = predefined::find_plain(datatype)?;
    let native = Native::of(operator, basic)?;
    let buffer = Buffer::new(result, 1, datatype);
    let result = buffer.plain()?;
    // Without an operand, any bytes will do.
    let operand =
        if operator == NO_OP { result } else { Buffer::new(origin, 1, datatype).plain()? };
    let (remote, offset) =
        locate(Destination::new(rank, displacement, 1, datatype), buffer, result.len(), window)?;
    match basic.element {
        Element::Number(Format::Signed(4)) => {
            exchange::<I32>(remote, offset, operand, result, native)
        }
        Element::Number(Format::Unsigned(4)) => {
            exchange::<u32>(remote, offset, operand, result, native)
        }
        Element::Number(Format::Signed(8)) => {
            exchange::<i64>(remote, offset, operand, result, native)
        }
        Element::Number(Format::Unsigned(8)) => {
            exchange::<u64>(remote, offset, operand, result, native)
        }
        _ => None,
    }
}

#[inline(always)]
fn exchange<T: Word>(
    remote: Remote,
    offset: usize,
    operand: Plain,
    result: Plain,
    native: Native,
) -> Done {
    let op = Op::fetch_op(remote.at(offset), operand.load::<T>()?, native.reduce());
    result.store(endpoint_if_open()?.try_at_once(op.ordered())?.fetched::<T>());
    Some(Ok(()))
}

/// For a flush that has nothing to wait for or to report.
#[inline(always)]
pub fn win_flush(rank: i32, window: i32) -> Done {
    let has_flushed = |window: &Rc<Window>| {
        let part = window.parts.get(rank as usize)?;
        (epochs::is_locked(window, part) && window.flush_at_once()).then_some(Ok(()))
    };
    Window::find(window, has_flushed)
}
