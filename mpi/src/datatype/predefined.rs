//! The predefined datatypes.

use std::ffi::c_char;

use crate::abi::constants::*;

/// How a number is stored.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Format {
    /// With this many bytes.
    Signed(u8),
    Unsigned(u8),
    /// IEEE 754's binary format of this many bytes.
    Float(u8),
    Bfloat16,
    /// The x87's 80 bits, in 16 bytes.
    Extended,
}

impl Format {
    pub const fn size(self) -> usize {
        match self {
            Self::Signed(size) | Self::Unsigned(size) | Self::Float(size) => size as usize,
            Self::Bfloat16 => 2,
            Self::Extended => 16,
        }
    }
}

/// What an element is made of, which decides the operators that apply to it.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Element {
    Number(Format),
    Complex(Format),
    Logical(u8),
    /// Bytes that only the bitwise operators apply to.
    Byte,
    /// A character or packed data.
    Opaque(u8),
    /// A value and an index, as their datatypes.
    Pair(i32, i32),
    /// `MPI_LB` or `MPI_UB`.
    Bound,
}

pub struct Basic {
    pub handle: i32,
    constant: &'static str,
    pub element: Element,
}

impl Basic {
    pub fn name(&self) -> String {
        format!(
            "MPI{}_{}",
            if self.constant.contains("FLOAT16") { "X" } else { "" },
            self.constant.replace("TWO_", "2")
        )
    }

    /// Without any padding.
    pub fn size(&self) -> usize {
        match self.element {
            Element::Number(format) => format.size(),
            Element::Complex(format) => 2 * format.size(),
            Element::Logical(size) | Element::Opaque(size) => size.into(),
            Element::Byte => 1,
            Element::Pair(value, index) => get(value).size() + get(index).size(),
            Element::Bound => 0,
        }
    }

    pub fn alignment(&self) -> usize {
        if let Element::Complex(format) = self.element { format.size() } else { self.size().max(1) }
    }
}

const C_CHAR: Format = if c_char::MIN == 0 { Format::Unsigned(1) } else { Format::Signed(1) };
const C_LONG_DOUBLE: Format =
    if cfg!(target_arch = "x86_64") { Format::Extended } else { Format::Float(16) };

macro_rules! basics {
    ($($($constant:ident)+ => $element:expr,)*) => {
        static BASICS: &[Basic] = {
            use {Element::*, Format::*};
            &[$($(Basic { handle: $constant, constant: stringify!($constant), element: $element },)+)*]
        };
    };
}

basics! {
    CHAR CHARACTER => Number(C_CHAR),
    SIGNED_CHAR INT8_T INTEGER1 => Number(Signed(1)),
    SHORT INT16_T INTEGER2 => Number(Signed(2)),
    INT INT32_T INTEGER INTEGER4 => Number(Signed(4)),
    LONG LONG_LONG_INT INT64_T INTEGER8 AINT OFFSET COUNT => Number(Signed(8)),
    INTEGER16 => Number(Signed(16)),
    UNSIGNED_CHAR UINT8_T => Number(Unsigned(1)),
    UNSIGNED_SHORT UINT16_T => Number(Unsigned(2)),
    UNSIGNED UINT32_T => Number(Unsigned(4)),
    UNSIGNED_LONG UNSIGNED_LONG_LONG UINT64_T => Number(Unsigned(8)),
    REAL2 C_FLOAT16 => Number(Float(2)),
    BFLOAT16 => Number(Bfloat16),
    FLOAT REAL REAL4 => Number(Float(4)),
    DOUBLE DOUBLE_PRECISION REAL8 => Number(Float(8)),
    REAL16 => Number(Float(16)),
    LONG_DOUBLE => Number(C_LONG_DOUBLE),
    COMPLEX4 => Complex(Float(2)),
    C_COMPLEX CXX_FLOAT_COMPLEX COMPLEX COMPLEX8 => Complex(Float(4)),
    C_DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX DOUBLE_COMPLEX COMPLEX16 => Complex(Float(8)),
    COMPLEX32 => Complex(Float(16)),
    C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX => Complex(C_LONG_DOUBLE),
    C_BOOL CXX_BOOL LOGICAL1 => Logical(1),
    LOGICAL2 => Logical(2),
    LOGICAL LOGICAL4 => Logical(4),
    LOGICAL8 => Logical(8),
    LOGICAL16 => Logical(16),
    BYTE => Byte,
    PACKED => Opaque(1),
    WCHAR => Opaque(4),
    FLOAT_INT => Pair(FLOAT, INT),
    DOUBLE_INT => Pair(DOUBLE, INT),
    LONG_INT => Pair(LONG, INT),
    SHORT_INT => Pair(SHORT, INT),
    LONG_DOUBLE_INT => Pair(LONG_DOUBLE, INT),
    TWO_INT => Pair(INT, INT),
    TWO_INTEGER => Pair(INTEGER, INTEGER),
    TWO_REAL => Pair(REAL, REAL),
    TWO_DOUBLE_PRECISION => Pair(DOUBLE_PRECISION, DOUBLE_PRECISION),
    LB UB => Bound,
}

/// The basic types that have no padding, by the low bits of their handles. Theirs are the handles that are positive.
static PLAIN: [(i32, Option<&Basic>); 128] = {
    let mut table = [(0, None); 128];
    let mut index = 0;
    // An unused place gets a number that cannot lead to it.
    while index < table.len() {
        table[index].0 = !(index as i32);
        index += 1;
    }
    index = 0;
    while index < BASICS.len() {
        let basic = &BASICS[index];
        if basic.handle > 0 {
            table[basic.handle as usize % 128] = (basic.handle, Some(basic));
        }
        index += 1;
    }
    table
};

/// The size of one that has no padding, which is in its handle.
#[inline(always)]
pub fn plain_size(handle: i32) -> Option<i64> {
    (PLAIN[handle as usize % 128].0 == handle).then_some((handle >> 8) as u8 as i64)
}

#[inline(always)]
pub fn find_plain(handle: i32) -> Option<&'static Basic> {
    let (own, basic) = PLAIN[handle as usize % 128];
    basic.filter(|_| own == handle)
}

pub fn find(handle: i32) -> Option<&'static Basic> {
    BASICS.iter().find(|basic| basic.handle == handle)
}

/// For a handle from this table.
pub fn get(handle: i32) -> &'static Basic {
    find(handle).expect("the datatype is predefined")
}

pub fn find_pair(value: i32, index: i32) -> Option<&'static Basic> {
    BASICS.iter().find(|basic| basic.element == Element::Pair(value, index))
}
