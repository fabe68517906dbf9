//! Accumulates and atomics. The endpoint does those that it has a kernel for. The rest read, combine and write back
//! under a lock of the target's.

use std::{rc::Rc, slice::from_ref};

use matchwire::{ErrorKind, Level, Number, Op, Target, Word};

use super::{
    ACCUMULATE_LOCK, Window,
    access::{Destination, Located, start_get, start_put},
    dynamic::{self, Piece},
    lock::Lock,
};
use crate::{
    abi::{arguments::Address, constants::*},
    datatype::{
        Datatype,
        predefined::{Basic, Element, Format},
    },
    engine::{transfer::Transfer, waiting::block_on},
    error::{Error, Result, ensure},
    memory::{Buffer, Flat, Memory},
    operator::{Native, Operator, with_number},
    request::Request,
};

/// With `fetches`, the operand's elements are replaced with the target's old ones.
fn start<T: Number>(
    target: Target,
    operand: &Memory,
    native: Native,
    fetches: bool,
) -> Result<Transfer> {
    let values = operand.contiguous().expect("it has been packed").typed::<T>();
    let transfer = if fetches {
        Transfer::start(
            Op::get_accumulate(target, values, native.reduce()).ordered().queued(),
            false,
        )
    } else {
        Transfer::start(
            Op::accumulate(target, values, native.reduce())
                .until(Level::Reusable)
                .ordered()
                .queued(),
            false,
        )
    };
    Ok(transfer?.keeping(operand))
}

/// Nothing, if the endpoint refuses the target as misaligned.
fn start_native(
    target: Target,
    operand: &Memory,
    native: Native,
    fetches: bool,
) -> Result<Option<Transfer>> {
    let transfer = with_number!(native, start(target, operand, native, fetches))?;
    Ok(Some(transfer).filter(|transfer| !is_misaligned(transfer)))
}

fn is_misaligned(transfer: &Transfer) -> bool {
    matches!(transfer, Transfer::Ended(Err(error)) if error.kind() == ErrorKind::Misaligned)
}

/// How an accumulate combines its data.
#[derive(Clone, Copy)]
struct Combination<'a> {
    rank: i32,
    operator: &'a Rc<Operator>,
    datatype: &'a Rc<Datatype>,
    basic: &'static Basic,
}

impl Combination<'_> {
    fn native(self) -> Option<Native> {
        Native::of(self.operator.predefined_handle()?, self.basic)
    }

    /// Has the endpoint do it, unless that has no kernel for it or the target is misaligned.
    fn start(
        self,
        target: Target,
        origin: Option<&Memory>,
        result: Option<&Memory>,
    ) -> Result<Option<Transfer>> {
        let Some(native) = self.native() else { return Ok(None) };
        match (origin, result) {
            (Some(origin), None) if origin.contiguous().is_some() => {
                start_native(target, origin, native, false)
            }
            (Some(origin), None) => start_native(target, &origin.packed()?, native, false),
            (_, Some(result)) => fetch_into(result, origin, target, native),
            (None, None) => unreachable!("a call that does not fetch has an origin"),
        }
    }
}

impl Window {
    /// Reads `len` bytes under the lock, and writes back what `change` makes of them, if anything.
    fn update(
        &self,
        rank: i32,
        target: Target,
        basic: &Basic,
        len: usize,
        change: impl FnOnce(Memory) -> Result<Option<Memory>>,
    ) -> Result<()> {
        let part = self.part(rank)?;
        self.flush_part(part)?;
        let lock = Lock { window: self, rank: rank as usize, place: ACCUMULATE_LOCK };
        let work = || {
            let old = Memory::scratch(len)?;
            block_on(start_get(target.clone(), &old)?)?;
            let Some(new) = change(old)? else { return Ok(()) };
            // Where it can, it replaces each element atomically, for those that read them without this lock.
            let native = Native::of(REPLACE, basic);
            let replacing = native
                .map(|native| start_native(target.clone(), &new, native, false))
                .transpose()?
                .flatten();
            block_on(replacing.map_or_else(|| start_put(target, &new), Ok)?)?;
            self.flush_part(part)
        };
        lock.lock_exclusive()?;
        work().and(lock.unlock_exclusive())
    }

    fn accumulating(
        &self,
        origin: Buffer,
        result: Option<Buffer>,
        destination: Destination,
        operator: &Rc<Operator>,
    ) -> Result<Option<Transfer>> {
        let code = operator.predefined_handle().ok_or_else(|| {
            Error::new(ERR_OP, "a one-sided call takes only a predefined operator")
        })?;
        ensure!(
            code != NO_OP || result.is_some(),
            ERR_OP,
            "MPI_NO_OP is only for a call that fetches"
        );
        let span = destination.span()?;
        let origin = (code != NO_OP).then(|| origin.memory()).transpose()?;
        let result = result.map(Buffer::memory).transpose()?;
        let len = origin.as_ref().map_or(span.len, Memory::len);
        let _regions = self.hold_regions();
        let located = self.locate(&span, len)?;
        if matches!(located, Located::Nowhere) {
            return Ok(None);
        }
        let result = result.map(|result| result.prefix(len)).transpose()?;
        let basic = span.datatype.map.signature.uniform;
        let basic = basic.ok_or_else(|| {
            Error::new(ERR_TYPE, "the target's datatype must be made of one predefined type")
        })?;
        let combination =
            Combination { rank: destination.rank, operator, datatype: &span.datatype, basic };
        match located {
            Located::Nowhere => Ok(None),
            Located::At(target) if combination.native().is_none() => {
                self.combine(combination, target, len, origin, result)
            }
            Located::At(target) => {
                match combination.start(target, origin.as_ref(), result.as_ref())? {
                    // The target's aligned blocks must still be atomic with the endpoint's other accumulates.
                    None => self
                        .combine_pieces(
                            combination,
                            &self.locate_blocks(&span, len)?,
                            origin,
                            result,
                        )
                        .map(|()| None),
                    started => Ok(started),
                }
            }
            Located::InPieces(pieces) => {
                self.combine_pieces(combination, &pieces, origin, result).map(|()| None)
            }
        }
    }

    #[inline(never)]
    fn combine_pieces(
        &self,
        combination: Combination<'_>,
        pieces: &[Piece],
        origin: Option<Memory>,
        result: Option<Memory>,
    ) -> Result<()> {
        ensure!(
            pieces.iter().all(|piece| piece.len.is_multiple_of(combination.basic.size())),
            ERR_RMA_RANGE,
            "an element lies partly in one attached region and partly in another"
        );
        let origin = origin.map(|origin| Flat::of(&[origin])).transpose()?;
        let result = result.map(|result| Flat::sink(&[result])).transpose()?;
        dynamic::run(pieces, |piece| {
            let [origin, result] =
                [&origin, &result].map(|flat| flat.as_ref().map(|flat| piece.of(&flat.bytes)));
            self.combine(combination, piece.target.clone(), piece.len, origin, result)
        })?;
        result.as_ref().map_or(Ok(()), Flat::write_back)
    }

    fn combine(
        &self,
        combination: Combination<'_>,
        target: Target,
        len: usize,
        origin: Option<Memory>,
        result: Option<Memory>,
    ) -> Result<Option<Transfer>> {
        if let Some(started) =
            combination.start(target.clone(), origin.as_ref(), result.as_ref())?
        {
            return Ok(Some(started));
        }
        let Combination { rank, operator, datatype, basic } = combination;
        let combiner = operator.combiner(datatype)?;
        self.update(rank, target, basic, len, |old| {
            let origin = origin.map(|origin| origin.packed()).transpose()?;
            result.map_or(Ok(()), |result| old.copy_to(&result))?;
            origin.map(|origin| combiner.apply(&origin, &old).map(|()| old)).transpose()
        })?;
        Ok(None)
    }
}

/// The result's memory carries the operand there, and the old values back.
fn fetch_into(
    result: &Memory,
    origin: Option<&Memory>,
    target: Target,
    native: Native,
) -> Result<Option<Transfer>> {
    if result.contiguous().is_some() {
        origin.map_or(Ok(()), |origin| origin.copy_to(result))?;
        return start_native(target, result, native, true);
    }
    let flat = Flat::sink(from_ref(result))?;
    let Some(mut transfer) = fetch_into(&flat.bytes, origin, target, native)? else {
        return Ok(None);
    };
    block_on(&mut transfer)?;
    flat.write_back().map(|()| Some(transfer))
}

pub fn accumulate(
    origin: Buffer,
    destination: Destination,
    operator: Rc<Operator>,
    window: Rc<Window>,
) -> Result<()> {
    window.leave(window.accumulating(origin, None, destination, &operator)?)
}

pub fn raccumulate(
    origin: Buffer,
    destination: Destination,
    operator: Rc<Operator>,
    window: Rc<Window>,
) -> Result<Request> {
    let access = window.accumulating(origin, None, destination, &operator)?;
    window.request(access)
}

pub fn get_accumulate(
    origin: Buffer,
    result: Buffer,
    destination: Destination,
    operator: Rc<Operator>,
    window: Rc<Window>,
) -> Result<()> {
    window.leave(window.accumulating(origin, Some(result), destination, &operator)?)
}

pub fn rget_accumulate(
    origin: Buffer,
    result: Buffer,
    destination: Destination,
    operator: Rc<Operator>,
    window: Rc<Window>,
) -> Result<Request> {
    let access = window.accumulating(origin, Some(result), destination, &operator)?;
    window.request(access)
}

pub fn fetch_and_op(
    origin: Address,
    result: Address,
    datatype: i32,
    rank: i32,
    displacement: i64,
    operator: Rc<Operator>,
    window: Rc<Window>,
) -> Result<()> {
    let [origin, result] = [origin, result].map(|address| Buffer::new(address, 1, datatype));
    get_accumulate(
        origin,
        result,
        Destination::new(rank, displacement, 1, datatype),
        operator,
        window,
    )
}

/// Returns false if the endpoint refuses the target as misaligned.
fn swap_word<T: Word>(
    target: Target,
    expected: &Memory,
    new: &Memory,
    result: &Memory,
) -> Result<bool> {
    let op = Op::compare_swap::<T>(
        target,
        expected.read(bytemuck::pod_read_unaligned)?,
        new.read(bytemuck::pod_read_unaligned)?,
    );
    let old = match Transfer::start(op.ordered().queued(), false)? {
        transfer if is_misaligned(&transfer) => return Ok(false),
        Transfer::Ended(Ok(envelope)) => envelope,
        transfer => block_on(transfer)?,
    };
    result.fill_from(bytemuck::bytes_of(&old.fetched::<T>())).map(|()| true)
}

pub fn compare_and_swap(
    new: Address,
    expected: Address,
    result: Address,
    datatype: i32,
    rank: i32,
    displacement: i64,
    window: Rc<Window>,
) -> Result<()> {
    let span = Destination::new(rank, displacement, 1, datatype).span()?;
    let is_comparable = |basic: &&Basic| {
        matches!(
            basic.element,
            Element::Number(Format::Signed(_) | Format::Unsigned(_))
                | Element::Logical(_)
                | Element::Byte
                | Element::Opaque(_)
        )
    };
    let basic = span
        .datatype
        .map
        .signature
        .uniform
        .filter(|basic| span.datatype.is_named() && is_comparable(basic));
    let basic = basic.ok_or_else(|| {
        Error::new(ERR_TYPE, "only a predefined integer, logical or byte can be compared")
    })?;
    let [new, expected, result] =
        [new, expected, result].map(|address| Buffer::new(address, 1, datatype).memory());
    let (new, expected, result) = (new?, expected?, result?);
    let _regions = window.hold_regions();
    let target = match window.locate(&span, span.len)? {
        Located::Nowhere => return Ok(()),
        Located::At(target) => target,
        Located::InPieces(_) => {
            return Err(Error::new(ERR_RMA_RANGE, "the element is not within one attached region"));
        }
    };
    // A type that the endpoint accumulates is swapped by it too, so that the two are atomic with each other.
    let is_done = match basic.element {
        Element::Number(format) if format.size() == 4 => {
            swap_word::<u32>(target.clone(), &expected, &new, &result)?
        }
        Element::Number(format) if format.size() == 8 => {
            swap_word::<u64>(target.clone(), &expected, &new, &result)?
        }
        _ => false,
    };
    if is_done {
        return Ok(());
    }
    window.update(rank, target, basic, span.len, |old| {
        let is_expected = old.read(|old| expected.read(|expected| old == expected))??;
        let new = is_expected.then(|| new.packed()).transpose()?;
        old.copy_to(&result).map(|()| new)
    })
}
