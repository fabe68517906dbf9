//! The [direct paths](crate::direct) of accesses that are done at once, and of a flush.

use std::rc::Rc;

use matchwire::{I32, Level, Number, Op, Remote, Word};

use super::{Window, access::Destination, epochs};
use crate::{
    abi::{arguments::Address, constants::*},
    datatype::{
        Datatype,
        predefined::{self, Element, Format},
    },
    direct::Done,
    engine::endpoint_if_open,
    handle::Object,
    memory::{Buffer, Plain},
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
    let is_alike = datatype == origin.datatype
        && count == origin.count
        && predefined::plain_size(datatype).is_some();
    let (offset, room) = if is_alike { (0, len) } else { Datatype::plain_bytes(datatype, count)? };
    if room != len || len == 0 {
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
    let op = Op::put(remote.at(offset), source.raw()).until(Level::Reusable);
    endpoint_if_open()?.try_at_once(op).map(|_| Ok(()))
}

#[inline(always)]
pub fn get(origin: Buffer, destination: Destination, window: i32) -> Done {
    let sink = origin.plain()?;
    let (remote, offset) = locate(destination, origin, sink.len(), window)?;
    endpoint_if_open()?.try_at_once(Op::get(remote.at(offset), sink.raw())).map(|_| Ok(()))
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
