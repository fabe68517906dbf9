//! The standard's portable representation, `external32`: big-endian, with sizes that do not depend on the machine.

use rustc_apfloat::{
    Float, FloatConvert,
    ieee::{Quad, X87DoubleExtended},
};

use super::{
    Signature,
    predefined::{self, Basic, Element, Format},
};
use crate::abi::constants::{LONG, UNSIGNED_LONG, WCHAR};

/// The low 80 of an extended number's 128 bits.
pub const EXTENDED_BITS: u128 = (1 << 80) - 1;

pub fn size_of(basic: &Basic) -> usize {
    match (basic.handle, basic.element) {
        (LONG | UNSIGNED_LONG, _) => 4,
        (WCHAR, _) => 2,
        (_, Element::Pair(value, index)) => {
            size_of(predefined::get(value)) + size_of(predefined::get(index))
        }
        _ => basic.size(),
    }
}

/// The size in `external32` of one element of a datatype.
pub fn size(signature: &Signature) -> usize {
    let mut size = 0;
    signature.visit_runs(1, &mut |basic, count| {
        size += count * size_of(basic);
        true
    });
    size
}

#[derive(Clone, Copy, PartialEq)]
pub enum Conversion {
    Encode,
    Decode,
}

/// Converts the packed data of `count` elements, for as long as both sides have whole numbers left. Returns how many
/// bytes it has written.
pub fn convert(
    conversion: Conversion,
    signature: &Signature,
    count: usize,
    mut from: &[u8],
    mut to: &mut [u8],
) -> usize {
    let room = to.len();
    signature.visit_runs(count, &mut |basic, count| {
        let (format, parts) = match basic.element {
            Element::Number(format) => (format, 1),
            Element::Complex(format) => (format, 2),
            _ => (Format::Unsigned(basic.size() as u8), 1),
        };
        let native = format.size();
        let external = size_of(basic) / parts;
        let (read, written) =
            if conversion == Conversion::Encode { (native, external) } else { (external, native) };
        (0..count * parts).all(|_| {
            let Some(source) = from.split_off(..read) else { return false };
            let Some(sink) = to.split_off_mut(..written) else { return false };
            match conversion {
                Conversion::Encode => encode(format, source, sink),
                Conversion::Decode => decode(format, source, sink),
            }
            true
        })
    });
    room - to.len()
}

fn encode(format: Format, native: &[u8], external: &mut [u8]) {
    let mut bytes = [0; 16];
    bytes[..native.len()].copy_from_slice(native);
    let mut bits = u128::from_le_bytes(bytes);
    if format == Format::Extended {
        let quad: Quad =
            X87DoubleExtended::from_bits(bits & EXTENDED_BITS).convert(&mut false).value;
        bits = quad.to_bits();
    }
    let len = external.len();
    external.copy_from_slice(&bits.to_be_bytes()[16 - len..]);
}

fn decode(format: Format, external: &[u8], native: &mut [u8]) {
    let is_negative = matches!(format, Format::Signed(_)) && external[0] >= 0x80;
    let mut bytes = [if is_negative { 0xff } else { 0 }; 16];
    bytes[16 - external.len()..].copy_from_slice(external);
    let mut bits = u128::from_be_bytes(bytes);
    if format == Format::Extended {
        let extended: X87DoubleExtended = Quad::from_bits(bits).convert(&mut false).value;
        bits = extended.to_bits();
    }
    let len = native.len();
    native.copy_from_slice(&bits.to_le_bytes()[..len]);
}
