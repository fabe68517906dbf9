//! What a collective is asked to do, and the checks of its arguments.

use std::sync::Arc;

use super::{
    Group, Schedule, digest,
    group::{GroupId, Members, Rule},
    options::Options,
    plan::{Blocks, StepPlan},
    schedule,
};
use crate::{
    Error, Result,
    algorithm::Kind,
    buffer::{Area, Extent},
    reduce::Combiner,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    BuiltIn(Kind),
    Schedule,
    NewGroup,
}

impl Purpose {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::BuiltIn(kind) => kind.name(),
            Self::Schedule => "schedule",
            Self::NewGroup => "new group",
        }
    }
}

/// The arguments of a collective, apart from its buffers.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub(super) group: GroupId,
    pub(super) purpose: Purpose,
    pub(super) root: usize,
    /// The size of an element, which is not zero.
    pub(super) unit: usize,
    /// [`digest::of_type`] for the elements' type.
    element: fn() -> u32,
    pub(super) combiner: Combiner,
    pub(super) details: Option<Arc<Details>>,
}

/// The arguments that few calls have.
#[derive(Clone, Debug, Default)]
pub(super) struct Details {
    /// Where each rank's block starts in the buffer, and the last one ends.
    buffer_starts: Option<Vec<usize>>,
    /// Where each rank's block starts in an alltoall's source, and the last one ends.
    source_starts: Option<Vec<usize>>,
    /// A user's steps, which name ranks of the group.
    pub(super) schedule: StepPlan<u32>,
    rule: Option<Rule>,
    pub(super) options: Options,
}

/// Which memory some counts divide into blocks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Counts {
    Buffer,
    Source,
}

/// Where a call's input and output are on this rank.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    /// The whole of the data, in bytes. But for an alltoall with counts, all ranks agree on it.
    pub(super) total: usize,
    pub(super) input: Extent,
    pub(super) output: Extent,
}

/// All that a call's plan and digest depend on.
#[derive(Clone, Copy)]
pub(super) struct PlanKey {
    signature: u64,
    /// The length, and below it whether the extent is in the sink.
    input: usize,
    output: usize,
    element: usize,
    group: u32,
    unit: usize,
}

/// The derived comparison calls `memcmp`, on a copy that has just been written field by field.
impl PartialEq for PlanKey {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let Self { signature, input, output, element, group, unit } = *self;
        let sizes = (input ^ other.input) | (output ^ other.output) | (unit ^ other.unit);
        let kinds = (signature ^ other.signature) | u64::from(group ^ other.group);
        kinds | (sizes | (element ^ other.element)) as u64 == 0
    }
}

impl PlanKey {
    /// The key of a plan that is not used again. No call has it.
    pub(super) const NONE: Self =
        Self { signature: u64::MAX, input: 0, output: 0, element: 0, group: 0, unit: 0 };
}

#[cold]
fn wrong_length(kind: Kind, what: &str, found: usize, expected: usize) -> Error {
    Error::invalid(format_args!(
        "the {what} of this rank's {} has {found} bytes, and should have {expected}",
        kind.name()
    ))
}

#[cold]
fn no_such_root(root: usize, ranks: usize) -> Error {
    Error::invalid(format_args!("the root is {root}, and the group's ranks are 0 to {}", ranks - 1))
}

impl Call {
    #[inline(always)]
    fn new<T>(group: &Group, purpose: Purpose, root: usize, combiner: Combiner) -> Self {
        Self {
            group: group.id(),
            purpose,
            root,
            unit: size_of::<T>().max(1),
            element: digest::of_type::<T>,
            combiner,
            details: None,
        }
    }

    #[inline(always)]
    pub(crate) fn built_in<T>(kind: Kind, group: &Group, root: usize, combiner: Combiner) -> Self {
        let call = Self::new::<T>(group, Purpose::BuiltIn(kind), root, combiner);
        if call.combiner.needs_stages() { call.with_stages(kind) } else { call }
    }

    pub(crate) fn of_schedule<T>(group: &Group, schedule: &Schedule<T>) -> Self {
        let call = Self::new::<T>(group, Purpose::Schedule, 0, schedule.combiner.clone());
        Self { details: Some(schedule.details.clone()), ..call }
    }

    pub(crate) fn new_group(parent: &Group, rule: Rule) -> Self {
        let call = Self::new::<u8>(parent, Purpose::NewGroup, 0, Combiner::None);
        Self { details: Some(Arc::new(Details { rule: Some(rule), ..Details::default() })), ..call }
    }

    pub(super) fn details_mut(&mut self) -> &mut Details {
        Arc::make_mut(self.details.get_or_insert_default())
    }

    /// Gives the number of elements in each rank's block.
    pub(crate) fn set_counts(&mut self, counts: Counts, elements: &[usize]) {
        let ends = elements.iter().scan(0usize, |end, count| {
            *end = end.saturating_add(count.saturating_mul(self.unit));
            Some(*end)
        });
        let starts = Some([0].into_iter().chain(ends).collect());
        let details = self.details_mut();
        match counts {
            Counts::Buffer => details.buffer_starts = starts,
            Counts::Source => details.source_starts = starts,
        }
    }

    /// What reports and traces call it.
    #[inline(always)]
    pub(crate) fn name(&self) -> &'static str {
        self.purpose.name()
    }

    pub(super) fn element_hash(&self) -> u32 {
        (self.element)()
    }

    /// Its kind, reduction and root.
    #[inline(always)]
    pub(super) fn signature(&self, kind: Kind) -> u64 {
        (kind as u64) << 56 | u64::from(self.combiner.signature()) << 24 | self.root as u64
    }

    /// Only a built-in collective without counts has a plan that another call can use.
    #[inline(always)]
    pub(super) fn plan_key(&self, geometry: &Geometry) -> Option<PlanKey> {
        let (Purpose::BuiltIn(kind), None) = (self.purpose, &self.details) else { return None };
        let place = |extent: Extent| extent.len << 1 | usize::from(extent.area == Area::Sink);
        Some(PlanKey {
            signature: self.signature(kind),
            input: place(geometry.input),
            output: place(geometry.output),
            element: self.element as usize,
            group: self.group.name(),
            unit: self.unit,
        })
    }

    /// The rule of a call that makes groups.
    pub(super) fn rule(&self) -> &Rule {
        let rule = self.details.as_ref().and_then(|details| details.rule.as_ref());
        rule.expect("a call that makes groups has a rule")
    }

    /// Where the blocks start. The source is divided as the buffer is, unless it has counts of its own.
    #[inline]
    pub(super) fn starts(&self, counts: Counts) -> Option<&[usize]> {
        let details = self.details.as_ref()?;
        let of_source = details.source_starts.as_deref().filter(|_| counts == Counts::Source);
        of_source.or(details.buffer_starts.as_deref())
    }

    pub(super) fn blocks(&self, len: usize, ranks: usize, counts: Counts) -> Blocks<'_> {
        self.starts(counts).map_or(Blocks::Even { len, unit: self.unit, ranks }, Blocks::Listed)
    }

    /// The length of all the blocks, given a guess at it for when there are no counts.
    fn all_blocks(&self, kind: Kind, guess: usize, ranks: usize, counts: Counts) -> Result<usize> {
        match self.starts(counts) {
            Some(starts) if starts.len() != ranks + 1 => Err(Error::invalid(format_args!(
                "the {} has {} counts, and the group {ranks} ranks",
                kind.name(),
                starts.len() - 1
            ))),
            Some(starts) if starts[ranks] <= isize::MAX as usize / 4 => Ok(starts[ranks]),
            None if guess.is_multiple_of(self.unit * ranks) && guess <= isize::MAX as usize / 4 => {
                Ok(guess)
            }
            Some(_) => Err(Error::invalid("the counts add up to more than any buffer holds")),
            None => Err(Error::invalid(format_args!(
                "the {} cannot divide {} elements evenly among {ranks} ranks; give it `counts`",
                kind.name(),
                guess / self.unit
            ))),
        }
    }

    /// Refuses a call that does not suit its group, or the lengths of its sink and source.
    #[inline(always)]
    pub(super) fn check(
        &self,
        members: &Members,
        sink: usize,
        source: Option<usize>,
    ) -> Result<Geometry> {
        self.combiner.check()?;
        // No group is empty, and the first test is usually made at compile time.
        if self.root != 0 && self.root >= members.size() {
            return Err(no_such_root(self.root, members.size()));
        }
        if let (Purpose::BuiltIn(kind), None) = (self.purpose, &self.details)
            && !kind.has_blocks()
            && source.is_none_or(|len| len == sink)
        {
            let buffer = Extent::whole(Area::Sink, sink);
            let input = source.map_or(buffer, |len| Extent::whole(Area::Source, len));
            return Ok(Geometry { total: sink, input, output: buffer });
        }
        // If this call's own address were passed on, no caller could keep it in registers.
        let copy = Self { combiner: self.combiner.clone(), details: self.details.clone(), ..*self };
        copy.check_in_full(members, sink, source)
    }

    fn check_in_full(
        &self,
        members: &Members,
        sink: usize,
        source: Option<usize>,
    ) -> Result<Geometry> {
        let (sink, source) = match self.details {
            None => (sink, source),
            Some(_) => self.presented_lengths(members, sink, source)?,
        };
        let buffer = Extent::whole(Area::Sink, sink);
        let given = source.map(|len| Extent::whole(Area::Source, len));
        match self.purpose {
            Purpose::BuiltIn(kind) => self.arrange(kind, members, buffer, given),
            Purpose::NewGroup => {
                self.rule().check(members.size())?;
                Ok(Geometry { total: 0, input: buffer, output: buffer })
            }
            Purpose::Schedule => {
                let source = source.unwrap_or(0);
                schedule::check(self.schedule(), members.size(), sink, source, &self.combiner)?;
                Ok(Geometry { total: 0, input: buffer, output: buffer })
            }
        }
    }

    /// The steps of a call that runs a schedule.
    pub(super) fn schedule(&self) -> &StepPlan<u32> {
        &self.details.as_ref().expect("a schedule has steps").schedule
    }

    /// The geometry of a built-in collective, given its buffer and its source.
    fn arrange(
        &self,
        kind: Kind,
        members: &Members,
        buffer: Extent,
        given: Option<Extent>,
    ) -> Result<Geometry> {
        let rank = members.rank();
        let size = members.size();
        let input = given.unwrap_or(buffer);
        let is_root = rank == self.root;
        // The steps of a reduction of 16-bit floats have twice the bytes that the program has.
        let widened = || u32::from(self.options().half.is_some());
        let exactly = |extent: Extent, len: usize| {
            let what = if extent.area == Area::Sink { "buffer" } else { "source" };
            if extent.len == len {
                Ok(extent)
            } else {
                Err(wrong_length(kind, what, extent.len >> widened(), len >> widened()))
            }
        };
        let has_source_counts =
            self.details.as_ref().is_some_and(|details| details.source_starts.is_some());
        let options = self.options();
        if !kind.has_blocks() && self.starts(Counts::Source).is_some()
            || options.has_root_counts && !matches!(kind, Kind::Gather | Kind::Scatter)
            || has_source_counts && (kind != Kind::Alltoall || given.is_none())
        {
            return Err(Error::invalid(format_args!("this {} takes no such counts", kind.name())));
        }
        let into_buffer = |input| Geometry { total: buffer.len, input, output: buffer };
        // The extent with every block, and that with only this rank's.
        let (all, own) = match kind {
            Kind::Reduce if !is_root => {
                return Ok(Geometry { total: input.len, input, output: Extent::EMPTY });
            }
            Kind::Broadcast if !is_root => return Ok(into_buffer(buffer)),
            Kind::Gather if !is_root && options.has_root_counts => {
                return Ok(Geometry { total: 0, input, output: Extent::EMPTY });
            }
            Kind::Scatter if !is_root && options.has_root_counts => {
                return Ok(Geometry { total: 0, input: Extent::EMPTY, output: buffer });
            }
            Kind::Scan if rank == 0 && options.is_exclusive => {
                return Ok(Geometry {
                    output: Extent::EMPTY,
                    ..into_buffer(exactly(input, buffer.len)?)
                });
            }
            Kind::Barrier | Kind::Broadcast | Kind::Reduce | Kind::Allreduce | Kind::Scan => {
                return exactly(input, buffer.len).map(into_buffer);
            }
            Kind::Alltoall => {
                exactly(buffer, self.all_blocks(kind, buffer.len, size, Counts::Buffer)?)?;
                exactly(input, self.all_blocks(kind, buffer.len, size, Counts::Source)?)?;
                let received = self.blocks(buffer.len, size, Counts::Buffer).one(rank).len();
                let sent = self.blocks(buffer.len, size, Counts::Source).one(rank).len();
                if received != sent {
                    return Err(wrong_length(kind, "own block", sent, received));
                }
                return Ok(into_buffer(input));
            }
            Kind::Gather if !is_root => (None, Some(input)),
            Kind::Scatter if !is_root => (None, Some(buffer)),
            Kind::Gather | Kind::Allgather => (Some(buffer), given),
            Kind::Scatter | Kind::ReduceScatter => (Some(input), given.map(|_| buffer)),
        };
        let guess = all.map(|all| all.len).or(own.map(|own| own.len.saturating_mul(size)));
        let total = self.all_blocks(kind, guess.unwrap_or(0), size, Counts::Buffer)?;
        let block = self.blocks(total, size, Counts::Buffer).one(rank);
        let all = all.map_or(Ok(Extent::EMPTY), |all| exactly(all, total))?;
        let own = match own {
            Some(own) => exactly(own, block.len())?,
            None => all.part(block),
        };
        if matches!(kind, Kind::Gather | Kind::Allgather) {
            Ok(Geometry { total, input: own, output: all })
        } else {
            Ok(Geometry { total, input: all, output: own })
        }
    }
}
