//! A collective's reduction with its type erased, and the calling of its kernel or function.

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr::NonNull,
    sync::Arc,
};

use matchwire_transport::{Bytes, Payload, contain};

use super::{Kernel, Operator, Update};
use crate::{Error, Result, strided::StridedBlocks};

/// Combines the values at a pointer with as many others.
type Function = dyn Fn(*mut u8, Bytes) + Send + Sync;

/// The reduction that a call names.
#[derive(Default)]
pub(crate) enum Combiner {
    #[default]
    None,
    BuiltIn(Update),
    Function {
        function: Arc<Function>,
        commutes: bool,
    },
}

/// This and the other methods that a call's fast path reaches are inlined. If any were given the address of a call, no
/// caller could keep that in registers.
impl Clone for Combiner {
    #[inline(always)]
    fn clone(&self) -> Self {
        match self {
            Self::None => Self::None,
            Self::BuiltIn(update) => Self::BuiltIn(*update),
            Self::Function { function, commutes } => {
                Self::Function { function: function.clone(), commutes: *commutes }
            }
        }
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
    /// Refuses an operator that does not apply to its type, or that is not associative.
    #[inline(always)]
    pub(crate) fn check(&self) -> Result<()> {
        if let Self::BuiltIn(update) = self
            && (!update.applies()
                || matches!(
                    update.operator,
                    Operator::ScaledSum | Operator::Replace | Operator::NoOp
                ))
        {
            if update.operator == Operator::Average {
                return Err(Error::invalid(
                    "an average needs floating-point elements, and cannot be taken by a scan",
                ));
            }
            let refused = Self::BuiltIn(*update);
            return Err(Error::invalid(format_args!(
                "a collective cannot reduce with {refused:?}"
            )));
        }
        Ok(())
    }

    /// Whether a collective must do more than apply a kernel.
    #[inline(always)]
    pub(crate) fn needs_stages(&self) -> bool {
        matches!(self, Self::BuiltIn(update) if update.operator == Operator::Average || update.half_float().is_some())
    }

    #[inline(always)]
    pub(crate) fn is_function(&self) -> bool {
        matches!(self, Self::Function { .. })
    }

    #[inline(always)]
    pub(crate) fn commutes(&self) -> bool {
        !matches!(self, Self::Function { commutes: false, .. })
    }

    /// What every rank's must have in common.
    #[inline(always)]
    pub(crate) fn signature(&self) -> u32 {
        match self {
            Self::None => 0,
            Self::Function { commutes, .. } => 1 + u32::from(*commutes),
            Self::BuiltIn(update) => 3 + u32::from(u16::from_le_bytes(update.encode())),
        }
    }

    /// The code for a combiner that has passed its check.
    #[inline(always)]
    pub(crate) fn reducer(&self) -> Reducer {
        match self {
            Self::None => Reducer::None,
            &Self::BuiltIn(update) => Reducer::Kernel(update.kernel()),
            Self::Function { function, .. } => Reducer::Function(function.clone()),
        }
    }
}

/// The code that carries out a [`Combiner`], which is looked up once for a plan.
#[derive(Default)]
pub(crate) enum Reducer {
    #[default]
    None,
    Kernel(Kernel),
    Function(Arc<Function>),
}

impl Reducer {
    /// Replaces each value at `left` with its combination with the one in `right`.
    ///
    /// # Safety
    ///
    /// `left` must be writable, and `right` readable, for the latter's length.
    #[inline(always)]
    pub(crate) unsafe fn apply(&self, left: *mut u8, right: Bytes) -> Result<()> {
        if let Self::Kernel(kernel) = self {
            // SAFETY: the caller vouches for both sides. No operator of a collective has a scalar.
            unsafe { kernel(left, right.ptr, &StridedBlocks::single(0, right.len), &[0; 2]) };
        } else if let Self::Function(function) = self {
            return call(&**function, left, right);
        }
        Ok(())
    }
}

/// The program's function runs in the middle of progress, which must not unwind.
#[inline(never)]
fn call(function: &Function, left: *mut u8, right: Bytes) -> Result<()> {
    catch_unwind(AssertUnwindSafe(|| function(left, right))).map_err(|payload| {
        contain(|| drop(payload));
        Error::invalid("the reduction's function panicked")
    })
}

/// A reduction that takes its right side straight from the sender's mapped memory, which saves a copy.
#[derive(Clone, Copy)]
pub(crate) struct Fusion {
    reducer: NonNull<Reducer>,
    sum: Bytes,
}

impl Fusion {
    /// # Safety
    ///
    /// `reducer` must stay where it is, and `sum` writable, for as long as a request holds the result.
    pub(crate) unsafe fn new(reducer: &Reducer, sum: Bytes) -> Self {
        Self { reducer: reducer.into(), sum }
    }

    /// Combines a message into the sum. Panics if it is the longer.
    pub(crate) fn apply(self, source: Payload<'_>) -> Result<()> {
        assert!(source.len() <= self.sum.len, "the message is longer than its sum");
        // SAFETY: a payload is readable, and the caller of `new` vouches for the rest.
        unsafe { self.reducer.as_ref().apply(self.sum.ptr, source.bytes()) }
    }
}
