//! `MPI_Pack` and its kin. Packed data is just the bytes of the elements, as a message carries them.

use std::rc::Rc;

use crate::{
    abi::{
        arguments::{Address, Place},
        constants::*,
    },
    comm::Comm,
    datatype::{
        Datatype,
        external::{self, Conversion},
    },
    error::{Error, Result, ensure},
    memory::{Buffer, Memory},
};

/// Has `work` use the `len` bytes at a position in packed data, and moves the position past them.
fn at_position(
    start: Address,
    size: i64,
    position: Place,
    len: usize,
    work: impl FnOnce(Memory) -> Result<()>,
) -> Result<()> {
    let at = position.get();
    ensure!((0..=size).contains(&at), ERR_ARG, "the position is {at}, in a buffer of {size} bytes");
    ensure!(
        len as i64 <= size - at,
        ERR_TRUNCATE,
        "{len} bytes do not fit after position {at} in a buffer of {size}"
    );
    work(
        Memory::bytes_at(start, if len == 0 { 0 } else { size })?
            .part(if len == 0 { 0 } else { at as usize }, len),
    )?;
    position.set(at + len as i64);
    Ok(())
}

pub fn pack(
    input: Buffer,
    output: Address,
    size: i64,
    position: Place,
    _comm: Rc<Comm>,
) -> Result<()> {
    let input = input.memory()?;
    at_position(output, size, position, input.len(), |packed| input.copy_to(&packed))
}

pub fn unpack(
    input: Address,
    size: i64,
    position: Place,
    output: Buffer,
    _comm: Rc<Comm>,
) -> Result<()> {
    let output = output.memory()?;
    at_position(input, size, position, output.len(), |packed| packed.copy_to(&output))
}

fn total(count: i64, each: i64) -> Result<i64> {
    count
        .checked_mul(each)
        .filter(|_| count >= 0)
        .ok_or_else(|| Error::new(ERR_COUNT, format_args!("the count is {count}")))
}

pub fn pack_size(count: i64, datatype: Rc<Datatype>, _comm: Rc<Comm>) -> Result<i64> {
    total(count, datatype.map.size)
}

pub fn pack_external_size(
    representation: String,
    count: i64,
    datatype: Rc<Datatype>,
) -> Result<i64> {
    ensure!(
        representation == "external32",
        ERR_UNSUPPORTED_DATAREP,
        "data can be packed as \"external32\", and not as {representation:?}"
    );
    total(count, external::size(&datatype.map.signature) as i64)
}

/// Converts between `elements` and `packed`, and returns how many bytes it has written.
pub fn convert(conversion: Conversion, elements: &Memory, packed: &Memory) -> Result<usize> {
    let (from, to) =
        if conversion == Conversion::Encode { (elements, packed) } else { (packed, elements) };
    let signature = &elements.datatype().map.signature;
    from.read(|from| {
        to.write(|to| external::convert(conversion, signature, elements.count(), from, to))
    })?
}

fn convert_at(
    conversion: Conversion,
    representation: String,
    elements: Buffer,
    start: Address,
    size: i64,
    position: Place,
) -> Result<()> {
    let memory = elements.memory()?;
    let len = pack_external_size(representation, elements.count, memory.datatype().clone())?;
    at_position(start, size, position, len as usize, |packed| {
        convert(conversion, &memory, &packed).map(drop)
    })
}

pub fn pack_external(
    representation: String,
    input: Buffer,
    output: Address,
    size: i64,
    position: Place,
) -> Result<()> {
    convert_at(Conversion::Encode, representation, input, output, size, position)
}

pub fn unpack_external(
    representation: String,
    input: Address,
    size: i64,
    position: Place,
    output: Buffer,
) -> Result<()> {
    convert_at(Conversion::Decode, representation, output, input, size, position)
}
