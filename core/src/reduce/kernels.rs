//! One loop for each type and operator, compiled for each width of vector.

use bytemuck::Pod;
use half::{bf16, f16};
use num_complex::Complex;

use super::{Complex32, Complex64, I32, Number, Operator, sealed::Coded};
use crate::strided::StridedBlocks;

/// Combines the blocks of a run at `old` with adjacent elements at `new`, given the scalar's bytes.
///
/// Both must be valid for the run, whose blocks hold whole elements. They need not be aligned. A
/// put may race with it, so no value that it reads decides an address or a bound.
pub(crate) type Kernel =
    unsafe fn(old: *mut u8, new: *const u8, run: &StridedBlocks, scalar: &[u64; 2]);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    Integer,
    Real,
    Complex,
}

pub(crate) struct Type {
    pub(crate) name: &'static str,
    pub(crate) size: usize,
    /// What the address of an element must be a multiple of.
    pub(crate) alignment: usize,
    pub(crate) family: Family,
    code: u8,
}

impl Type {
    /// Whether it has a kernel for an operator.
    #[inline(always)]
    pub(crate) fn has(&self, operator: Operator) -> bool {
        match operator {
            Operator::And | Operator::Or | Operator::Xor => self.family == Family::Integer,
            Operator::Min | Operator::Max | Operator::CompareSwap => self.family != Family::Complex,
            Operator::Average => false,
            _ => true,
        }
    }

    #[inline(always)]
    pub(super) fn kernel(&self, operator: Operator, wide: bool) -> Option<Kernel> {
        KERNELS[usize::from(self.code)](operator, wide)
    }
}

#[inline(always)]
pub(super) fn has_wide_vectors() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::is_x86_feature_detected!("avx2");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// The bytes that a kernel combines in one go.
const CACHE_LINE: usize = 64;

/// Where a kernel has got to, and what it does to each element.
struct Operands<T, F> {
    old: *mut T,
    new: *const T,
    operator: F,
}

impl<T: Pod, F: Fn(T, T) -> T> Operands<T, F> {
    /// Combines the next `N` elements, which the compiler turns into vectors.
    #[inline(always)]
    unsafe fn piece<const N: usize>(&mut self) {
        // SAFETY: the caller vouches for `N` more elements on each side.
        unsafe {
            let mut old = self.old.cast::<[T; N]>().read_unaligned();
            let new = self.new.cast::<[T; N]>().read_unaligned();
            for at in 0..N {
                old[at] = (self.operator)(old[at], new[at]);
            }
            self.old.cast::<[T; N]>().write_unaligned(old);
            self.old = self.old.add(N);
            self.new = self.new.add(N);
        }
    }

    /// Combines a run whose blocks are each one piece of `N` elements.
    #[inline(always)]
    unsafe fn short_blocks<const N: usize>(&mut self, run: StridedBlocks) {
        for _ in 0..run.count {
            let block = self.old;
            // SAFETY: the caller vouches for the run.
            unsafe { self.piece::<N>() };
            self.old = block.wrapping_byte_add(run.stride);
        }
    }

    /// Combines a run of any blocks: each as whole cache lines of `LINE` elements, and then one piece for
    /// each bit of the number that are left.
    #[inline(always)]
    unsafe fn any_blocks<const LINE: usize>(&mut self, run: StridedBlocks) {
        let elements = run.block_len / size_of::<T>();
        let rest = elements % LINE;
        for _ in 0..run.count {
            let block = self.old;
            for _ in 0..elements / LINE {
                // SAFETY: the caller vouches for the run, and the pieces add up to a block.
                unsafe { self.piece::<LINE>() };
            }
            macro_rules! pieces {
                ($($count:literal)*) => {$(
                    if const { $count < LINE } && rest & $count != 0 {
                        // SAFETY: as above.
                        unsafe { self.piece::<$count>() };
                    }
                )*};
            }
            if rest != 0 {
                pieces!(32 16 8 4 2 1);
            }
            self.old = block.wrapping_byte_add(run.stride);
        }
    }
}

/// The body of every kernel. The loop is chosen once for the run, since an inner loop that turns once or
/// twice costs more than a short block's arithmetic, by an amount that depends on its alignment.
#[inline(always)]
unsafe fn combine<T: Pod, const LINE: usize>(
    old: *mut u8,
    new: *const u8,
    run: &StridedBlocks,
    scalar: &[u64; 2],
    operator: impl Fn(T, T, T) -> T,
) {
    let run = *run;
    // SAFETY: the scalar is as long as the longest type.
    let scalar = unsafe { scalar.as_ptr().cast::<T>().read_unaligned() };
    let mut operands = Operands {
        old: old.wrapping_add(run.start).cast::<T>(),
        new: new.cast::<T>(),
        operator: |old, new| operator(old, new, scalar),
    };
    macro_rules! short_blocks {
        ($($count:literal)*) => {$(
            if const { $count <= LINE } && run.block_len == $count * size_of::<T>() {
                // SAFETY: the caller vouches for the run.
                return unsafe { operands.short_blocks::<$count>(run) };
            }
        )*};
    }
    short_blocks!(1 2 4 8 16);
    // SAFETY: as above.
    unsafe { operands.any_blocks::<LINE>(run) }
}

/// A function from an operator to its kernel, given each operator's expression.
macro_rules! kernels {
    ($type:ty, |$old:ident, $new:ident, $scalar:ident| $($operator:ident => $value:expr,)*) => {
        |operator, wide| match operator {
            $(Operator::$operator => {
                #[inline(always)]
                #[allow(unused_variables)]
                unsafe fn narrow(old: *mut u8, new: *const u8, run: &StridedBlocks, scalar: &[u64; 2]) {
                    let operator = |$old: $type, $new: $type, $scalar: $type| $value;
                    // SAFETY: the caller vouches for the memory.
                    unsafe { combine::<$type, { CACHE_LINE / size_of::<$type>() }>(old, new, run, scalar, operator) }
                }
                #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2"))]
                unsafe fn widened(old: *mut u8, new: *const u8, run: &StridedBlocks, scalar: &[u64; 2]) {
                    // SAFETY: as above.
                    unsafe { narrow(old, new, run, scalar) }
                }
                Some(if wide { widened } else { narrow })
            })*
            // It must not store, or it could undo a put that races with a mere read.
            Operator::NoOp => Some(|_, _, _, _| {}),
            #[allow(unreachable_patterns)]
            _ => None,
        }
    };
}

macro_rules! operators {
    (Integer $type:ty) => {
        kernels!($type, |old, new, scalar|
            Sum => old.wrapping_add(new),
            ScaledSum => old.wrapping_add(scalar.wrapping_mul(new)),
            Product => old.wrapping_mul(new),
            Min => old.min(new),
            Max => old.max(new),
            And => old & new,
            Or => old | new,
            Xor => old ^ new,
            Replace => new,
            CompareSwap => if old == scalar { new } else { old },
        )
    };
    (Real $type:ty) => {
        kernels!($type, |old, new, scalar|
            Sum => old + new,
            ScaledSum => old + scalar * new,
            Product => old * new,
            Min => old.min(new),
            Max => old.max(new),
            Replace => new,
            CompareSwap => if old.to_bits() == scalar.to_bits() { new } else { old },
        )
    };
    (Complex $type:ident) => {{
        #[inline(always)]
        fn add(left: $type, right: $type) -> $type {
            $type { re: left.re + right.re, im: left.im + right.im }
        }
        #[inline(always)]
        fn multiply(left: $type, right: $type) -> $type {
            $type {
                re: left.re * right.re - left.im * right.im,
                im: left.re * right.im + left.im * right.re,
            }
        }
        kernels!($type, |old, new, scalar|
            Sum => add(old, new),
            ScaledSum => add(old, multiply(scalar, new)),
            Product => multiply(old, new),
            Replace => new,
        )
    }};
}

macro_rules! types {
    ($($(#[$only:meta])? $code:literal $family:ident $type:ident,)*) => {
        pub(super) const TYPES: &[Type] = &[$(Type {
            name: stringify!($type),
            size: size_of::<$type>(),
            alignment: align_of::<$type>(),
            family: Family::$family,
            code: $code,
        }),*];

        /// As part of the constant, they would be compiled again for each module that used it.
        static KERNELS: [fn(Operator, bool) -> Option<Kernel>; TYPES.len()] =
            [$(operators!($family $type)),*];

        $($(#[$only])? impl Number for $type {}

        impl Coded for $type {
            const CODE: u8 = $code;
        })*
    };
}

types! {
    0 Integer u8, 1 Integer i8, 2 Integer u16, 3 Integer i16, 4 Integer u32, 5 Integer i32,
    6 Integer u64, 7 Integer i64, 8 Integer u128, 9 Integer i128,
    10 Real f32, 11 Real f64, 12 Complex Complex32, 13 Complex Complex64,
    // A segment's owner serves these for its peers, whatever its own features.
    #[cfg(feature = "half")] 14 Real f16,
    #[cfg(feature = "half")] 15 Real bf16,
}

/// Types that have the layout and the arithmetic of one in the table.
macro_rules! like {
    ($($type:ty => $twin:ident,)*) => {$(
        const _: () = assert!(size_of::<$type>() == size_of::<$twin>());

        impl Number for $type {}

        impl Coded for $type {
            const CODE: u8 = $twin::CODE;
        }
    )*};
}

like! {
    usize => u64, isize => i64, I32 => i32, Complex<f32> => Complex32, Complex<f64> => Complex64,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Reduce, reduce::Update};

    const SCALAR: [u64; 2] = [0x0302_0302_0302_0302; 2];

    /// No float that is made of these bytes is a NaN.
    fn bytes(seed: usize) -> Vec<u8> {
        (0..4096).map(|at| (at * seed % 61) as u8).collect()
    }

    /// The conformance suite checks the arithmetic against a model.
    #[test]
    fn every_loop_and_width_agrees_with_one_element_at_a_time() {
        let operators = (0..=u8::MAX).filter_map(Operator::from_repr);
        let new = bytes(11);
        for (of, operator) in operators.flat_map(|op| TYPES.iter().map(move |of| (of, op))) {
            assert_eq!(of.kernel(operator, false).is_some(), of.has(operator));
            let Some(narrow) = of.kernel(operator, false) else { continue };
            let widest = of.kernel(operator, has_wide_vectors()).unwrap();
            for elements in (1..=17).chain([32, 63, 64, 77]) {
                let run = StridedBlocks {
                    start: 3,
                    block_len: elements * of.size,
                    count: 3,
                    stride: 1300,
                };
                let mut expected = bytes(7);
                for element in 0..run.count * elements {
                    let start = element / elements * run.stride + element % elements * of.size;
                    let one = StridedBlocks::single(run.start + start, of.size);
                    let new = new[element * of.size..].as_ptr();
                    // SAFETY: both vectors cover the run.
                    unsafe { narrow(expected.as_mut_ptr(), new, &one, &SCALAR) };
                }
                for kernel in [narrow, widest] {
                    let mut old = bytes(7);
                    // SAFETY: as above.
                    unsafe { kernel(old.as_mut_ptr(), new.as_ptr(), &run, &SCALAR) };
                    assert!(old == expected, "{operator:?} of {elements} {}", of.name);
                }
            }
        }
    }

    #[test]
    fn num_complex_values_are_multiplied_as_that_crate_does() {
        let factor = Complex::new(0.5f32, -3.0);
        let mut value = Complex::new(2.0f32, 4.0);
        let expected = value * factor;
        let update = Update::new(Reduce::<Complex<f32>>::Product);
        let run = StridedBlocks::single(0, size_of_val(&value));
        // SAFETY: each side is one element.
        unsafe {
            update.kernel()((&raw mut value).cast(), (&raw const factor).cast(), &run, &SCALAR)
        };
        assert_eq!(value, expected);
    }
}
