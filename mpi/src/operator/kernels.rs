//! The predefined operators, on packed elements of any alignment.

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Sub};

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use half::{bf16, f16};
use rustc_apfloat::{Float, ieee};

use crate::{
    abi::constants::*,
    datatype::{
        external::EXTENDED_BITS,
        predefined::{self, Element, Format},
    },
};

/// Replaces each element on the right with the combination of the one on the left and itself.
pub type Kernel = fn(&[u8], &mut [u8]);

pub fn keep(_: &[u8], _: &mut [u8]) {}

#[inline(always)]
fn each<T: Pod>(left: &[u8], right: &mut [u8], combine: impl Fn(T, T) -> T) {
    for (left, right) in
        left.chunks_exact(size_of::<T>()).zip(right.chunks_exact_mut(size_of::<T>()))
    {
        right.copy_from_slice(bytes_of(&combine(
            pod_read_unaligned(left),
            pod_read_unaligned(right),
        )));
    }
}

trait Real: Pod + PartialOrd {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn from_truth(truth: bool) -> Self;

    fn is_true(self) -> bool {
        self != Self::zeroed()
    }
}

macro_rules! reals {
    ($($type:ty)*, $sum:ident, $product:ident) => {$(
        impl Real for $type {
            fn sum(self, other: Self) -> Self {
                self.$sum(other)
            }

            fn product(self, other: Self) -> Self {
                self.$product(other)
            }

            fn from_truth(truth: bool) -> Self {
                Self::from(i8::from(truth))
            }
        }
    )*};
}

reals!(i8 i16 i32 i64 i128, wrapping_add, wrapping_mul);
reals!(f16 bf16 f32 f64 Extended Quad, add, mul);

/// Defines a float of 16 bytes that Rust has no type for, which is computed in software.
macro_rules! software_float {
    ($name:ident, $inner:ty, $mask:expr) => {
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(transparent)]
        struct $name(u128);

        impl $name {
            fn value(self) -> $inner {
                <$inner>::from_bits(self.0 & $mask)
            }
        }

        impl From<i8> for $name {
            fn from(number: i8) -> Self {
                Self(<$inner>::from_i128(number.into()).value.to_bits())
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.value() == other.value()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
                self.value().partial_cmp(&other.value())
            }
        }

        software_float!($name: Add add, Sub sub, Mul mul);
    };
    ($name:ident: $($trait:ident $method:ident),*) => {$(
        impl $trait for $name {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                Self(self.value().$method(other.value()).value.to_bits())
            }
        }
    )*};
}

software_float!(Extended, ieee::X87DoubleExtended, EXTENDED_BITS);
software_float!(Quad, ieee::Quad, u128::MAX);

fn ordered<T: Pod + PartialOrd>(operator: i32) -> Option<Kernel> {
    Some(match operator {
        MIN => |left, right| each(left, right, |a: T, b| if a < b { a } else { b }),
        MAX => |left, right| each(left, right, |a: T, b| if a > b { a } else { b }),
        _ => return None,
    })
}

fn logical<T: Real>(operator: i32) -> Option<Kernel> {
    Some(match operator {
        LAND => |left, right| each(left, right, |a: T, b| T::from_truth(a.is_true() & b.is_true())),
        LOR => |left, right| each(left, right, |a: T, b| T::from_truth(a.is_true() | b.is_true())),
        LXOR => |left, right| each(left, right, |a: T, b| T::from_truth(a.is_true() ^ b.is_true())),
        _ => return None,
    })
}

fn bitwise(operator: i32) -> Option<Kernel> {
    Some(match operator {
        BAND => |left, right| each(left, right, u8::bitand),
        BOR => |left, right| each(left, right, u8::bitor),
        BXOR => |left, right| each(left, right, u8::bitxor),
        _ => return None,
    })
}

/// MPICH allows the logical operators on floats too.
fn real<T: Real>(operator: i32) -> Option<Kernel> {
    match operator {
        SUM => Some(|left, right| each(left, right, T::sum)),
        PROD => Some(|left, right| each(left, right, T::product)),
        _ => ordered::<T>(operator).or_else(|| logical::<T>(operator)),
    }
}

/// Only their order tells unsigned numbers from signed ones.
fn integer<Ordered: Pod + PartialOrd, Signed: Real>(operator: i32) -> Option<Kernel> {
    ordered::<Ordered>(operator).or_else(|| real::<Signed>(operator)).or_else(|| bitwise(operator))
}

fn complex<T: Real + Sub<Output = T>>(operator: i32) -> Option<Kernel> {
    match operator {
        SUM => real::<T>(SUM),
        PROD => Some(|left, right| {
            each(left, right, |[a, b]: [T; 2], [c, d]| {
                [a.product(c) - b.product(d), a.product(d).sum(b.product(c))]
            });
        }),
        _ => None,
    }
}

/// Keeps the pair whose value is better, and of equal ones that with the lower index.
fn locate<V: Real, I: Real>(left: &[u8], right: &mut [u8], is_better: fn(&V, &V) -> bool) {
    let split = size_of::<V>();
    let size = split + size_of::<I>();
    let read = |pair: &[u8]| {
        (pod_read_unaligned::<V>(&pair[..split]), pod_read_unaligned::<I>(&pair[split..]))
    };
    for (left, right) in left.chunks_exact(size).zip(right.chunks_exact_mut(size)) {
        let (value, index) = read(left);
        let (old_value, old_index) = read(right);
        if is_better(&value, &old_value) || value == old_value && index < old_index {
            right.copy_from_slice(left);
        }
    }
}

fn pair<V: Real, I: Real>(operator: i32) -> Option<Kernel> {
    Some(match operator {
        MINLOC => |left, right| locate::<V, I>(left, right, V::lt),
        MAXLOC => |left, right| locate::<V, I>(left, right, V::gt),
        _ => return None,
    })
}

/// Nothing, if the operator does not apply.
pub fn find(operator: i32, element: Element) -> Option<Kernel> {
    use {
        Element::*,
        Format::{Bfloat16, Float, Signed, Unsigned},
    };
    let find = match element {
        _ if operator == NO_OP => return Some(keep),
        _ if operator == REPLACE => return Some(|left, right| right.copy_from_slice(left)),
        Number(Signed(1)) => integer::<i8, i8>,
        Number(Signed(2)) => integer::<i16, i16>,
        Number(Signed(4)) => integer::<i32, i32>,
        Number(Signed(8)) => integer::<i64, i64>,
        Number(Signed(_)) => integer::<i128, i128>,
        Number(Unsigned(1)) => integer::<u8, i8>,
        Number(Unsigned(2)) => integer::<u16, i16>,
        Number(Unsigned(4)) => integer::<u32, i32>,
        Number(Unsigned(_)) => integer::<u64, i64>,
        Number(Bfloat16) => real::<bf16>,
        Number(Float(2)) => real::<f16>,
        Number(Float(4)) => real::<f32>,
        Number(Float(8)) => real::<f64>,
        Number(Float(_)) => real::<Quad>,
        Number(Format::Extended) => real::<Extended>,
        Complex(Float(2)) => complex::<f16>,
        Complex(Float(4)) => complex::<f32>,
        Complex(Float(8)) => complex::<f64>,
        Complex(Format::Extended) => complex::<Extended>,
        Complex(_) => complex::<Quad>,
        Logical(1) => logical::<i8>,
        Logical(2) => logical::<i16>,
        Logical(4) => logical::<i32>,
        Logical(8) => logical::<i64>,
        Logical(_) => logical::<i128>,
        Byte => bitwise,
        Pair(REAL, _) => pair::<f32, f32>,
        Pair(DOUBLE_PRECISION, _) => pair::<f64, f64>,
        Pair(value, _) => match predefined::get(value).element {
            Number(Signed(2)) => pair::<i16, i32>,
            Number(Signed(4)) => pair::<i32, i32>,
            Number(Signed(_)) => pair::<i64, i32>,
            Number(Float(4)) => pair::<f32, i32>,
            Number(Float(8)) => pair::<f64, i32>,
            Number(Format::Extended) => pair::<Extended, i32>,
            _ => pair::<Quad, i32>,
        },
        Opaque(_) | Bound => return None,
    };
    find(operator)
}
