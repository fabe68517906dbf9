//! The operators of reductions and accumulates.

mod kernels;

use std::{cell::Cell, rc::Rc};

use matchwire::Reduce;

use crate::{
    abi::{
        arguments::{Address, Place},
        callbacks::{self, Convention, OwnedState, ReductionCallback},
        constants::*,
    },
    datatype::{
        Datatype,
        predefined::{Basic, Element, Format},
    },
    error::{Error, Result, ensure},
    handle::{Handle, Object, object},
    memory::{Buffer, Memory},
};

pub struct Operator {
    handle: Handle<Self>,
    /// Absent for a predefined one.
    callback: Cell<Option<ReductionCallback>>,
    commutes: bool,
    _state: Option<OwnedState>,
}

object!(
    Operator,
    "operator",
    OP_NULL,
    ERR_OP,
    fn predefined(handle: i32) -> Result<Option<Self>> {
        let commutes = handle != REPLACE && handle != NO_OP;
        let make = || Self {
            handle: Handle::predefined(handle),
            callback: None.into(),
            commutes,
            _state: None,
        };
        Ok((MAX..=NO_OP).contains(&handle).then(make))
    }
);

/// An operator and a type that the endpoint has a kernel for.
#[derive(Clone, Copy)]
pub struct Native {
    operator: i32,
    pub element: Element,
}

impl Native {
    #[inline(always)]
    pub fn of(operator: i32, basic: &Basic) -> Option<Self> {
        let element = if basic.element == Element::Byte {
            Element::Number(Format::Unsigned(1))
        } else {
            basic.element
        };
        let applies = match (operator, element) {
            (BAND | BOR | BXOR, Element::Number(Format::Signed(..=8) | Format::Unsigned(_))) => {
                true
            }
            (REPLACE | NO_OP, _) | (SUM | PROD | MIN | MAX, _)
                if basic.element != Element::Byte =>
            {
                match element {
                    Element::Number(format) => matches!(
                        format,
                        Format::Signed(..=8) | Format::Unsigned(_) | Format::Float(4 | 8)
                    ),
                    Element::Complex(format) => {
                        matches!(format, Format::Float(4 | 8)) && operator != MIN && operator != MAX
                    }
                    _ => false,
                }
            }
            (REPLACE | NO_OP, _) => true,
            _ => false,
        };
        applies.then_some(Self { operator, element })
    }

    #[inline(always)]
    pub fn reduce<T>(self) -> Reduce<T> {
        match self.operator {
            SUM => Reduce::Sum,
            PROD => Reduce::Product,
            MIN => Reduce::Min,
            MAX => Reduce::Max,
            BAND => Reduce::And,
            BOR => Reduce::Or,
            BXOR => Reduce::Xor,
            REPLACE => Reduce::Replace,
            _ => Reduce::NoOp,
        }
    }
}

/// Calls a function that is generic over numbers, with the type of a [`Native`].
macro_rules! with_number {
    ($native:expr, $function:ident($($argument:expr),*)) => {{
        use $crate::datatype::predefined::{Element::*, Format::*};
        match $native.element {
            Number(Float(8)) => $function::<f64>($($argument),*),
            Number(Float(_)) => $function::<f32>($($argument),*),
            Number(Signed(1)) => $function::<i8>($($argument),*),
            Number(Signed(2)) => $function::<i16>($($argument),*),
            Number(Signed(4)) => $function::<i32>($($argument),*),
            Number(Signed(_)) => $function::<i64>($($argument),*),
            Number(Unsigned(1)) => $function::<u8>($($argument),*),
            Number(Unsigned(2)) => $function::<u16>($($argument),*),
            Number(Unsigned(4)) => $function::<u32>($($argument),*),
            Number(_) => $function::<u64>($($argument),*),
            Complex(Float(4)) => $function::<matchwire::Complex32>($($argument),*),
            _ => $function::<matchwire::Complex64>($($argument),*),
        }
    }};
}

pub(crate) use with_number;

/// An operator that applies to a datatype, and the means to apply it.
#[derive(Clone)]
pub enum Combiner {
    /// It works on packed elements.
    Kernel(kernels::Kernel),
    /// It works on elements that are laid out as the datatype says.
    Program(Rc<Operator>),
}

impl Operator {
    pub fn predefined_handle(&self) -> Option<i32> {
        self.handle.is_predefined().then(|| self.handle.get())
    }

    pub fn check_reduces(&self) -> Result<()> {
        ensure!(
            !matches!(self.handle.get(), REPLACE | NO_OP),
            ERR_OP,
            "MPI_REPLACE and MPI_NO_OP are only for one-sided calls"
        );
        Ok(())
    }

    pub fn combiner(self: &Rc<Self>, datatype: &Datatype) -> Result<Combiner> {
        let Some(operator) = self.predefined_handle() else {
            return Ok(Combiner::Program(self.clone()));
        };
        let Some(basic) = datatype.map.signature.uniform else {
            ensure!(
                datatype.map.size == 0,
                ERR_OP,
                "a predefined operator needs a datatype that is made of one predefined type"
            );
            return Ok(Combiner::Kernel(kernels::keep));
        };
        let kernel = kernels::find(operator, basic.element);
        kernel.map(Combiner::Kernel).ok_or_else(|| {
            Error::new(ERR_OP, format_args!("the operator does not apply to {}", basic.name()))
        })
    }
}

impl Combiner {
    /// Scratch for as many elements, in the form that it works on.
    pub fn operand_like(&self, memory: &Memory) -> Result<Memory> {
        match self {
            Self::Kernel(_) => Memory::scratch(memory.len()),
            Self::Program(_) => memory.scratch_like(),
        }
    }

    pub fn copy_of(&self, memory: &Memory) -> Result<Memory> {
        let operand = self.operand_like(memory)?;
        memory.copy_to(&operand).map(|()| operand)
    }

    /// Replaces each element of `right` with the combination of that of `left` and itself.
    pub fn apply(&self, left: &Memory, right: &Memory) -> Result<()> {
        let callback = match self {
            Self::Kernel(kernel) => {
                return left.read(|left| right.write(|right| kernel(left, right)))?;
            }
            Self::Program(operator) => operator.callback.get().expect("the program has made it"),
        };
        right.datatype().lend_handle(|datatype| {
            for first in (0..right.count()).step_by(callback.most_elements()) {
                let count = callback.most_elements().min(right.count() - first);
                callback.call(
                    left.part(first, count).address(),
                    right.part(first, count).address(),
                    count,
                    datatype,
                );
            }
        });
        Ok(())
    }
}

fn new(
    function: Address,
    convention: Convention,
    commutes: bool,
    state: Option<OwnedState>,
) -> Result<Rc<Operator>> {
    let callback = ReductionCallback { function: callbacks::check(function)?, convention };
    Ok(Rc::new(Operator {
        handle: Handle::new(),
        callback: Some(callback).into(),
        commutes,
        _state: state,
    }))
}

pub fn create(is_large: bool, function: Address, commutes: bool) -> Result<Rc<Operator>> {
    new(function, if is_large { Convention::Large } else { Convention::C }, commutes, None)
}

pub fn create_with_state(
    function: Address,
    destructor: Address,
    commutes: bool,
    state: Address,
) -> Result<Rc<Operator>> {
    new(function, Convention::WithState(state), commutes, Some(OwnedState { state, destructor }))
}

pub fn set_cxx(operator: Rc<Operator>, caller: Address) -> Result<()> {
    let convention = Convention::Cxx(callbacks::check(caller)?);
    operator
        .callback
        .update(|callback| callback.map(|callback| ReductionCallback { convention, ..callback }));
    Ok(())
}

pub fn free(place: Place) -> Result<()> {
    Operator::to_free(place).map(|operator| operator.free(place))
}

pub fn commutative(operator: Rc<Operator>) -> Result<bool> {
    Ok(operator.commutes)
}

/// Refuses a call whose input is its output, for which there is `MPI_IN_PLACE`.
#[inline(always)]
pub fn check_apart(input: &Memory, output: &Memory) -> Result<()> {
    ensure!(!input.starts_with(output), ERR_BUFFER, "the send and receive buffers are the same");
    Ok(())
}

pub fn reduce_local(input: Address, inout: Buffer, operator: Rc<Operator>) -> Result<()> {
    operator.check_reduces()?;
    let input = Buffer { address: input, ..inout }.memory()?;
    let inout = inout.memory()?;
    check_apart(&input, &inout)?;
    operator.combiner(inout.datatype())?.apply(&input, &inout)
}
