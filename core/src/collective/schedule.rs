//! Collectives that users write themselves.

use std::{fmt, marker::PhantomData, ops::Range, sync::Arc};

use bytemuck::Pod;

use super::{
    Combiner, Reduction,
    call::Details,
    plan::{Area, Plan, Step, Stretch},
};
use crate::{Error, Result};

/// Some elements that a step of a [`Schedule`] works on.
#[derive(Clone, Debug)]
pub struct Part(Area, Range<usize>);

impl Part {
    /// Of the operation's buffer.
    pub fn buffer(elements: Range<usize>) -> Self {
        Self(Area::Sink, elements)
    }

    /// Of what [`source`](crate::Op::source) gave, which is only read.
    pub fn source(elements: Range<usize>) -> Self {
        Self(Area::Source, elements)
    }

    /// Of memory that the endpoint provides, and whose contents are unspecified at first.
    pub fn scratch(elements: Range<usize>) -> Self {
        Self(Area::Scratch, elements)
    }
}

/// One rank's steps in a collective of the program's own, which [`Op::schedule`](crate::Op::schedule) runs.
///
/// Steps start in order. Sends and receives overlap until a [`wait`](Self::wait), or the end. Those
/// between two ranks match in order, and must have the same length. Cloning is cheap.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// let (rank, size) = (world.rank(), world.size());
/// let add_left = Schedule::with(Reduce::Sum)
///     .send((rank + 1) % size, Part::buffer(0..8))
///     .recv((rank + size - 1) % size, Part::scratch(0..8))
///     .wait()
///     .combine(Part::buffer(0..8), Part::scratch(0..8));
/// let mut values = [1.0f64; 8];
/// ep.run(Op::schedule(&world, &add_left, &mut values)).0?;
/// assert_eq!(values, [2.0; 8]);
/// # Ok::<(), matchwire::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Schedule<T> {
    pub(crate) details: Arc<Details>,
    pub(crate) combiner: Combiner,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Pod> Default for Schedule<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Pod> Schedule<T> {
    /// One with no steps, and no reduction.
    pub fn new() -> Self {
        Self { details: Arc::default(), combiner: Combiner::None, element: PhantomData }
    }

    /// One with no steps, whose [`combine`](Self::combine) uses `reduction`.
    pub fn with(reduction: impl Into<Reduction<T>>) -> Self {
        Self { combiner: reduction.into().0, ..Self::new() }
    }

    /// A part that runs backwards or overflows comes to reach beyond any buffer.
    fn stretch(Part(area, elements): Part) -> Stretch {
        let count = elements.end.checked_sub(elements.start).unwrap_or(usize::MAX);
        let [start, len] =
            [elements.start, count].map(|count| count.saturating_mul(size_of::<T>()));
        Stretch { area, start, len }
    }

    fn then(mut self, step: Step) -> Self {
        let plan = &mut Arc::make_mut(&mut self.details).plan;
        let scratch = step.stretches().into_iter().filter(|stretch| stretch.area == Area::Scratch);
        plan.scratch = scratch.fold(plan.scratch, |most, stretch| {
            most.max(stretch.start.saturating_add(stretch.len))
        });
        plan.push(step);
        self
    }

    /// Starts to send `part` to a rank of the group.
    pub fn send(self, to: usize, part: Part) -> Self {
        self.then(Step::Send(to.try_into().unwrap_or(u32::MAX), Self::stretch(part)))
    }

    /// Starts to receive into `part` from a rank of the group.
    pub fn recv(self, from: usize, part: Part) -> Self {
        self.then(Step::Receive(from.try_into().unwrap_or(u32::MAX), Self::stretch(part), false))
    }

    /// Waits for the sends and receives that have started.
    pub fn wait(self) -> Self {
        self.then(Step::AwaitAll)
    }

    /// Copies one part to another of the same length.
    pub fn copy(self, from: Part, to: Part) -> Self {
        self.then(Step::Copy(Self::stretch(from), Self::stretch(to)))
    }

    /// Replaces each element of `left` with its combination with that of `right`.
    pub fn combine(self, left: Part, right: Part) -> Self {
        self.then(Step::Combine(Self::stretch(left), Self::stretch(right)))
    }
}

impl<T> fmt::Debug for Schedule<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Schedule({} steps)", self.details.plan.steps.len())
    }
}

impl Step {
    /// What it reads, and what it writes.
    fn stretches(self) -> [Stretch; 2] {
        match self {
            Self::Send(_, from) => [from, Stretch::EMPTY],
            Self::Receive(_, to, _) => [Stretch::EMPTY, to],
            Self::Copy(from, to) | Self::Combine(to, from) | Self::Absorb(_, from, to) => {
                [from, to]
            }
            Self::AwaitReceives | Self::AwaitAll => [Stretch::EMPTY; 2],
        }
    }
}

/// Refuses a user's plan that does not suit its group, buffers and reduction.
pub(super) fn check(
    plan: &Plan,
    size: usize,
    [sink, source]: [usize; 2],
    combiner: &Combiner,
) -> Result<()> {
    let is_inside = |Stretch { area, start, len }| {
        start.saturating_add(len) <= [sink, source, isize::MAX as usize][area as usize]
    };
    for (number, &step) in plan.steps.iter().enumerate() {
        let [read, written] = step.stretches();
        let fault = match step {
            _ if !is_inside(read) || !is_inside(written) => "reaches outside its buffer",
            _ if written.area == Area::Source => "writes to the source",
            Step::Send(rank, _) | Step::Receive(rank, ..) if rank as usize >= size => {
                "names a rank that the group does not have"
            }
            Step::Copy(..) | Step::Combine(..) if read.len != written.len => {
                "has parts of different lengths"
            }
            Step::Combine(..) if matches!(combiner, Combiner::None) => {
                "combines, and the schedule has no reduction"
            }
            _ => continue,
        };
        return Err(Error::invalid(format_args!("step {number} of the schedule {fault}")));
    }
    Ok(())
}
