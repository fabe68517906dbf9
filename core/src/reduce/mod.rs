//! The numbers and the operators of accumulates, atomics and the reductions of collectives.

mod combiner;
mod half_float;
mod kernels;
mod reduction;

use bytemuck::{Pod, Zeroable};

pub(crate) use combiner::{Combiner, Fusion, Reducer};
pub(crate) use half_float::HalfFloat;
pub(crate) use kernels::{Family, Kernel, Type};
pub use reduction::Reduction;

use self::sealed::Coded;
use crate::strided::StridedBlocks;

/// A complex number, laid out as C's and Fortran's are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Complex32 {
    /// The real part.
    pub re: f32,
    /// The imaginary part.
    pub im: f32,
}

/// A complex number, laid out as C's and Fortran's are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Complex64 {
    /// The real part.
    pub re: f64,
    /// The imaginary part.
    pub im: f64,
}

/// A signed 32-bit integer as the operand of an atomic, which a plain `i32` [cannot be](Word).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct I32(pub i32);

/// What can be accumulated: an integer of any width, `f32`, `f64`, [`Complex32`], [`Complex64`], or
/// `num_complex`'s `Complex<f32>` or `Complex<f64>`. It is sealed.
///
/// With the feature `half`, so are that crate's `f16` and `bf16`. A collective combines all the ranks' values in `f32`,
/// and rounds once. An accumulate or a schedule computes each step in `f32`.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// use num_complex::Complex;
///
/// let mut values = [Complex::new(1.0f64, -2.0)];
/// ep.allreduce(&world, &mut values, Reduce::Sum)?;
/// assert_eq!(values, [Complex::new(1.0, -2.0) * world.size() as f64]);
/// # Ok::<(), matchwire::Error>(())
/// ```
pub trait Number: Pod + sealed::Coded {}

/// What an atomic works on: an integer or a float of 32 or 64 bits, with [`I32`] in the place of `i32`.
/// It is sealed.
///
/// A segment has no types, so the operand alone gives the width. A bare `1` is an `i32`, which would act
/// on half of a 64-bit counter, and so does not compile. Write `1u64`, `1u32` or `I32(1)`.
#[diagnostic::on_unimplemented(
    message = "an atomic cannot work on `{Self}`",
    note = "the operand gives the width of the word: write `1u64`, `1i64`, `1u32` or `I32(1)`"
)]
pub trait Word: Number {}

mod sealed {
    pub trait Coded {
        /// Its place in the table of types, which is also its name in a frame.
        const CODE: u8;
    }
}

impl Word for u32 {}
impl Word for I32 {}
impl Word for f32 {}
impl Word for u64 {}
impl Word for i64 {}
impl Word for f64 {}
impl Word for usize {}
impl Word for isize {}

/// How each element at the target, `old`, is combined with the one that is sent, `new`.
/// Integers wrap. A collective refuses `ScaledSum`, `Replace` and `NoOp`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Reduce<T> {
    /// `old + new`.
    Sum,
    /// `old + a * new`, with the product rounded before the sum.
    ScaledSum(T),
    /// `old * new`.
    Product,
    /// The lesser, or the one that is not NaN. Not for complex numbers.
    Min,
    /// The greater, or the one that is not NaN. Not for complex numbers.
    Max,
    /// `old & new`, for integers.
    And,
    /// `old | new`, for integers.
    Or,
    /// `old ^ new`, for integers.
    Xor,
    /// `new`.
    Replace,
    /// `old`, which makes a fetch an atomic read.
    NoOp,
    /// The sum over a group's ranks, divided by their number. It is for `reduce`, `allreduce` and `reduce_scatter`, and
    /// not for integers.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// let mut gradient = [0.5f32, world.rank() as f32];
    /// ep.allreduce(&world, &mut gradient, Reduce::Average)?;
    /// assert_eq!(gradient, [0.5, (world.size() - 1) as f32 / 2.0]);
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    #[doc(alias = "mean", alias = "ncclAvg")]
    Average,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub(crate) enum Operator {
    Sum,
    ScaledSum,
    Product,
    Min,
    Max,
    And,
    Or,
    Xor,
    Replace,
    NoOp,
    /// `new` if `old` has the same bits as the scalar.
    CompareSwap,
    /// It has no kernel: a collective sums, and then divides.
    Average,
}

/// An operator on a type, with the type erased.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Update {
    code: u8,
    pub(crate) operator: Operator,
    /// The bytes of the scale factor, or of the value to compare with.
    pub(crate) scalar: [u64; 2],
}

/// The bytes of a number, padded with zeros.
#[inline(always)]
pub(crate) fn bits_of<T: Number>(value: T) -> [u64; 2] {
    let mut words = [0; 2];
    bytemuck::bytes_of_mut(&mut words)[..size_of::<T>()]
        .copy_from_slice(bytemuck::bytes_of(&value));
    words
}

impl Update {
    /// The update that `reduce` describes.
    #[inline(always)]
    pub(crate) fn new<T: Number>(reduce: Reduce<T>) -> Self {
        let operator = match reduce {
            Reduce::ScaledSum(scale) => return Self::with(Operator::ScaledSum, scale),
            Reduce::Sum => Operator::Sum,
            Reduce::Product => Operator::Product,
            Reduce::Min => Operator::Min,
            Reduce::Max => Operator::Max,
            Reduce::And => Operator::And,
            Reduce::Or => Operator::Or,
            Reduce::Xor => Operator::Xor,
            Reduce::Replace => Operator::Replace,
            Reduce::NoOp => Operator::NoOp,
            Reduce::Average => Operator::Average,
        };
        Self::with(operator, T::zeroed())
    }

    #[inline(always)]
    pub(crate) fn with<T: Number>(operator: Operator, scalar: T) -> Self {
        Self { code: T::CODE, operator, scalar: bits_of(scalar) }
    }

    pub(crate) fn encode(&self) -> [u8; 2] {
        [self.code, self.operator as u8]
    }

    pub(crate) fn decode([code, operator]: [u8; 2], scalar: [u64; 2]) -> Option<Self> {
        kernels::TYPES.get(usize::from(code))?;
        Some(Self { code, operator: Operator::from_repr(operator)?, scalar })
    }

    #[inline(always)]
    pub(crate) fn of(&self) -> &'static Type {
        &kernels::TYPES[usize::from(self.code)]
    }

    #[inline(always)]
    pub(crate) fn applies(&self) -> bool {
        self.of().has(self.operator)
    }

    /// Which 16-bit float its type is, if any.
    #[inline(always)]
    pub(crate) fn half_float(&self) -> Option<HalfFloat> {
        match self.code {
            half::f16::CODE => Some(HalfFloat::F16),
            half::bf16::CODE => Some(HalfFloat::Bf16),
            _ => None,
        }
    }

    /// This update's operator, applied to `f32`.
    pub(crate) fn widened(self) -> Self {
        Self::with(self.operator, 0f32)
    }

    /// The fastest code for it on this processor. The operator must apply to the type.
    #[inline(always)]
    pub(crate) fn kernel(&self) -> Kernel {
        self.of().kernel(self.operator, kernels::has_wide_vectors()).expect("the operator applies")
    }

    /// Combines two numbers of at most 8 bytes, each at the start of a word that is otherwise zero.
    #[inline(always)]
    pub(crate) fn combine(self, old: u64, new: u64) -> u64 {
        match self.operator {
            Operator::Sum if self.of().family == Family::Integer && self.of().size == 8 => {
                old.wrapping_add(new)
            }
            Operator::Replace => new,
            Operator::CompareSwap if old == self.scalar[0] => new,
            Operator::CompareSwap | Operator::NoOp => old,
            _ => self.combine_by_kernel(old, new),
        }
    }

    #[inline(never)]
    fn combine_by_kernel(self, mut old: u64, new: u64) -> u64 {
        let run = StridedBlocks::single(0, self.of().size.min(8));
        // SAFETY: each word has room for the run.
        unsafe {
            self.kernel()((&raw mut old).cast(), (&raw const new).cast(), &run, &self.scalar)
        };
        old
    }
}
