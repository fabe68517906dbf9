//! How a collective combines the ranks' values.

use std::{
    fmt,
    marker::PhantomData,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use bytemuck::Pod;

use crate::{
    Error, Number, Reduce, Result,
    handle::Foreign,
    memory::{Bytes, Run},
    reduce::{Operator, Update},
};

type Function = dyn Fn(*mut u8, Bytes) + Send + Sync;

/// An associative operation on values of `T`. A collective takes a [`Reduce`] wherever it takes this.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// // The greatest value, with the rank that has it.
/// let highest = Reduction::commutative(|a: [usize; 2], b: [usize; 2]| a.max(b));
/// let mut best = [[10 * world.rank(), world.rank()]];
/// ep.allreduce(&world, &mut best, highest)?;
/// assert_eq!(best[0][1], world.size() - 1);
/// # Ok::<(), matchwire::Error>(())
/// ```
pub struct Reduction<T>(pub(crate) Combiner, PhantomData<fn(T, T) -> T>);

/// The same with its type erased.
#[derive(Clone, Default)]
pub(crate) enum Combiner {
    #[default]
    None,
    BuiltIn(Update),
    Function {
        function: Arc<Function>,
        commutes: bool,
    },
}

/// Where a message is to be combined straight from its sender's memory, if it can be.
#[derive(Clone, Copy)]
pub(crate) struct Fusion {
    pub(crate) combiner: *const Combiner,
    pub(crate) into: *mut u8,
}

impl<T: Pod> Reduction<T> {
    fn new(combine: impl Fn(T, T) -> T + Send + Sync + 'static, commutes: bool) -> Self {
        let combine = Foreign::new(combine);
        let function = move |left: *mut u8, right: Bytes| {
            let (left, count) =
                (left.cast::<T>(), right.len.checked_div(size_of::<T>()).unwrap_or(0));
            for at in 0..count {
                // SAFETY: `Combiner::apply`'s caller vouches for both, and any bytes are a `T`.
                unsafe {
                    left.add(at).write_unaligned(combine.get()(
                        left.add(at).read_unaligned(),
                        right.ptr.cast::<T>().add(at).read_unaligned(),
                    ))
                };
            }
        };
        Self(Combiner::Function { function: Arc::new(function), commutes }, PhantomData)
    }

    /// One whose two arguments may be swapped, which allows the fastest algorithms.
    pub fn commutative(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::new(combine, true)
    }

    /// One whose first argument always stands for lower ranks than its second.
    pub fn ordered(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::new(combine, false)
    }
}

impl<T: Number> From<Reduce<T>> for Reduction<T> {
    #[inline]
    fn from(reduce: Reduce<T>) -> Self {
        Self(Combiner::BuiltIn(Update::new(reduce)), PhantomData)
    }
}

impl<T> From<&Self> for Reduction<T> {
    fn from(reduction: &Self) -> Self {
        reduction.clone()
    }
}

impl<T> Clone for Reduction<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T> fmt::Debug for Reduction<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Combiner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("no reduction"),
            Self::BuiltIn(update) => write!(f, "{:?} of {}", update.operator, update.of().name),
            Self::Function { .. } => f.write_str("a function"),
        }
    }
}

impl Combiner {
    #[inline(always)]
    pub(super) fn check(&self) -> Result<()> {
        match self {
            Self::BuiltIn(update)
                if !update.applies()
                    || matches!(
                        update.operator,
                        Operator::ScaledSum | Operator::Replace | Operator::NoOp
                    ) =>
            {
                Err(Error::invalid(format_args!("a collective cannot reduce with {self:?}")))
            }
            _ => Ok(()),
        }
    }

    #[inline(always)]
    pub(super) fn commutes(&self) -> bool {
        !matches!(self, Self::Function { commutes: false, .. })
    }

    /// What every rank's must have in common.
    #[inline(always)]
    pub(super) fn signature(&self) -> u32 {
        match self {
            Self::None => 0,
            Self::Function { commutes, .. } => 1 + u32::from(*commutes),
            Self::BuiltIn(update) => 3 + u32::from(u16::from_le_bytes(update.encode())),
        }
    }

    /// Replaces each value at `left` with its combination with the one in `right`.
    ///
    /// # Safety
    ///
    /// `left` must be writable, and `right` readable, for the latter's length in whole elements.
    #[inline]
    pub(crate) unsafe fn apply(&self, left: *mut u8, right: Bytes) -> Result<()> {
        match self {
            Self::None => {}
            // SAFETY: the caller vouches for both.
            Self::BuiltIn(update) => unsafe {
                update.kernel()(left, right.ptr, &Run::single(0, right.len), &update.scalar)
            },
            // It runs in the middle of the endpoint's progress, which must not unwind.
            Self::Function { function, .. } => {
                catch_unwind(AssertUnwindSafe(|| function(left, right))).map_err(|payload| {
                    crate::contain(|| drop(payload));
                    Error::invalid("the reduction's function panicked")
                })?
            }
        }
        Ok(())
    }
}
