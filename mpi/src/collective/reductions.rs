//! The arguments of the collectives that combine data.

use std::rc::Rc;

use super::{Collective, Kind, Root};
use crate::{
    abi::{
        arguments::{Address, Numbers},
        constants::*,
    },
    comm::Comm,
    datatype::Datatype,
    error::{Result, ensure},
    memory::{Buffer, Memory},
    operator::{Native, Operator, check_apart},
};

/// Who gets what of the result.
#[derive(Clone)]
pub enum Recipients {
    All,
    Root(Root),
    /// Each rank gets the combination of the ranks up to itself.
    Inclusive,
    /// Each rank gets the combination of the ranks before it.
    Exclusive,
    /// Each gets a block of this many elements.
    Scattered(Rc<[usize]>),
}

#[derive(Clone)]
pub struct Reduction {
    pub recipients: Recipients,
    /// Absent if it is in place, or is not significant.
    pub input: Option<Memory>,
    /// Empty on a rank that gets nothing.
    pub output: Memory,
    pub operator: Rc<Operator>,
    pub native: Option<Native>,
}

impl Reduction {
    pub fn operand(&self) -> &Memory {
        self.input.as_ref().unwrap_or(&self.output)
    }
}

#[inline(always)]
fn collective(
    comm: Rc<Comm>,
    recipients: Recipients,
    input: Option<Memory>,
    output: Memory,
    operator: Rc<Operator>,
) -> Result<Collective> {
    operator.check_reduces()?;
    let native = output
        .datatype()
        .map
        .signature
        .uniform
        .and_then(|basic| Native::of(operator.predefined_handle()?, basic));
    if native.is_none() && !matches!(recipients, Recipients::Root(Root::Aside)) {
        operator.combiner(output.datatype())?;
    }
    Ok(Collective {
        comm,
        kind: Kind::Reduction(Reduction { recipients, input, output, operator, native }),
    })
}

/// The input of a rank that has an output of the same shape.
#[inline(always)]
fn input_for(comm: &Comm, address: Address, output: &Memory) -> Result<Option<Memory>> {
    if address.is_in_place() && !comm.members()?.is_inter() {
        return Ok(None);
    }
    let input = Memory::new(address, output.count() as i64, output.datatype().clone())?;
    check_apart(&input, output).map(|()| Some(input))
}

#[inline(always)]
pub fn allreduce(
    input: Address,
    output: Buffer,
    operator: Rc<Operator>,
    comm: Rc<Comm>,
) -> Result<Collective> {
    let output = output.memory()?;
    let input = input_for(&comm, input, &output)?;
    collective(comm, Recipients::All, input, output, operator)
}

pub fn reduce(
    input: Address,
    output: Buffer,
    operator: Rc<Operator>,
    root: i32,
    comm: Rc<Comm>,
) -> Result<Collective> {
    let members = comm.members()?;
    let root = Root::new(members, root)?;
    let nothing = || Buffer { count: 0, ..output }.memory();
    let (input, output) = match root {
        Root::Own(_) if members.is_inter() => (None, output.memory()?),
        Root::Own(_) => {
            output.memory().and_then(|output| Ok((input_for(&comm, input, &output)?, output)))?
        }
        Root::Other(_) => (Some(Buffer { address: input, ..output }.memory()?), nothing()?),
        Root::Aside => (None, Memory::empty()?),
    };
    collective(comm, Recipients::Root(root), input, output, operator)
}

pub fn scan(
    recipients: Recipients,
    input: Address,
    output: Buffer,
    operator: Rc<Operator>,
    comm: Rc<Comm>,
) -> Result<Collective> {
    let members = comm.members()?;
    members.check_is_intra()?;
    if matches!(recipients, Recipients::Exclusive) && members.rank == 0 {
        // It gets nothing, and need have no buffer for that.
        let is_aliased = input == output.address && !input.is_null() && output.count > 0;
        ensure!(!is_aliased, ERR_BUFFER, "the send and receive buffers are the same");
        let input =
            Buffer { address: if input.is_in_place() { output.address } else { input }, ..output }
                .memory()?;
        let nothing = input.part(0, 0);
        return collective(comm, recipients, Some(input), nothing, operator);
    }
    let output = output.memory()?;
    let input = input_for(&comm, input, &output)?;
    collective(comm, recipients, input, output, operator)
}

fn scattered(
    input: Address,
    output: Address,
    counts: Vec<i64>,
    datatype: Rc<Datatype>,
    operator: Rc<Operator>,
    comm: Rc<Comm>,
) -> Result<Collective> {
    let members = comm.members()?;
    ensure!(counts.iter().all(|&count| count >= 0), ERR_COUNT, "a count is negative");
    let total = counts.iter().fold(0i64, |total, &count| total.saturating_add(count));
    let is_in_place = input.is_in_place() && !members.is_inter();
    let input = Memory::new(if is_in_place { output } else { input }, total, datatype.clone())?;
    let output = Memory::new(output, counts[members.rank], datatype)?;
    if !is_in_place {
        check_apart(&input, &output)?;
    }
    collective(
        comm,
        Recipients::Scattered(counts.iter().map(|&count| count as usize).collect()),
        Some(input),
        output,
        operator,
    )
}

pub fn reduce_scatter(
    input: Address,
    output: Address,
    counts: Numbers,
    datatype: Rc<Datatype>,
    operator: Rc<Operator>,
    comm: Rc<Comm>,
) -> Result<Collective> {
    scattered(input, output, counts.read(comm.members()?.size() as i64)?, datatype, operator, comm)
}

pub fn reduce_scatter_block(
    input: Address,
    output: Address,
    count: i64,
    datatype: Rc<Datatype>,
    operator: Rc<Operator>,
    comm: Rc<Comm>,
) -> Result<Collective> {
    scattered(input, output, vec![count; comm.members()?.size()], datatype, operator, comm)
}
