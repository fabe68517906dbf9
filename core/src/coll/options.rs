//! The options of a collective that change how its buffers are seen, or what is done before and after its steps.

use std::borrow::Cow;

use super::{
    call::{Call, Counts, Geometry, Purpose},
    group::Members,
};
use crate::{
    Error, Layout, Result,
    algorithm::Kind,
    buffer::{Area, Presentation, Span, Workspace},
    reduce::{Combiner, Family, HalfFloat, Operator},
};

/// Which elements of the buffer, or of the source, take part.
#[derive(Clone, Debug)]
pub(crate) enum Selection {
    Layout(Layout),
    /// Where each rank's block starts, in elements.
    Displacements(Vec<usize>),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Options {
    buffer: Option<Selection>,
    source: Option<Selection>,
    pub(super) half: Option<HalfFloat>,
    /// Whether the result is divided by the number of ranks.
    averages: bool,
    /// Whether a scan leaves out each rank's own values.
    pub(super) is_exclusive: bool,
    /// Whether only the root knows the lengths of the blocks.
    pub(super) has_root_counts: bool,
}

impl Options {
    const NONE: &Self = &Self {
        buffer: None,
        source: None,
        half: None,
        averages: false,
        is_exclusive: false,
        has_root_counts: false,
    };

    /// What every rank's must have in common.
    pub(super) fn signature(&self) -> u64 {
        u64::from(self.averages)
            | u64::from(self.is_exclusive) << 1
            | u64::from(self.has_root_counts) << 2
    }
}

impl Call {
    #[inline]
    pub(super) fn options(&self) -> &Options {
        self.details.as_ref().map_or(Options::NONE, |details| &details.options)
    }

    /// This call with a reduction that kernels can do, and the options that make up the difference.
    #[cold]
    pub(super) fn with_stages(mut self, kind: Kind) -> Self {
        let Combiner::BuiltIn(mut update) = self.combiner else { return self };
        if let Some(half) = update.half_float() {
            update = update.widened();
            self.unit = size_of::<f32>();
            self.details_mut().options.half = Some(half);
        }
        if update.operator == Operator::Average
            && update.of().family != Family::Integer
            && kind != Kind::Scan
        {
            update.operator = Operator::Sum;
            self.details_mut().options.averages = true;
        }
        self.combiner = Combiner::BuiltIn(update);
        self
    }

    pub(crate) fn select(&mut self, memory: Counts, selection: Selection) {
        let options = &mut self.details_mut().options;
        match memory {
            Counts::Buffer => options.buffer = Some(selection),
            Counts::Source => options.source = Some(selection),
        }
    }

    pub(crate) fn make_exclusive(&mut self) {
        self.details_mut().options.is_exclusive = true;
    }

    pub(crate) fn keep_counts_at_root(&mut self) {
        self.details_mut().options.has_root_counts = true;
    }

    /// The bytes of an element in the program's buffers.
    fn element_size(&self) -> usize {
        self.unit >> u32::from(self.options().half.is_some())
    }

    fn presentation(
        &self,
        members: &Members,
        memory: Counts,
        has_source: bool,
    ) -> Result<Presentation> {
        let options = self.options();
        let (selection, what) = match memory {
            Counts::Buffer => (&options.buffer, "buffer"),
            Counts::Source => (&options.source, "source"),
        };
        let layout = match selection {
            None => None,
            Some(_) if memory == Counts::Source && !has_source => {
                return Err(Error::invalid(format_args!(
                    "this {} has no source to lay out",
                    self.name()
                )));
            }
            Some(Selection::Layout(layout)) => Some(Cow::Borrowed(layout)),
            Some(Selection::Displacements(starts)) => {
                self.displaced(members, memory, has_source, starts)?.map(Cow::Owned)
            }
        };
        if layout.as_ref().is_some_and(|layout| !layout.len().is_multiple_of(self.element_size())) {
            return Err(Error::invalid(format_args!(
                "the layout of the {what} does not select whole elements"
            )));
        }
        Ok(Presentation { layout: layout.map(Cow::into_owned), half: options.half })
    }

    /// The layout of blocks that start at `displacements`, unless this rank has only its own.
    fn displaced(
        &self,
        members: &Members,
        memory: Counts,
        has_source: bool,
        displacements: &[usize],
    ) -> Result<Option<Layout>> {
        let has_blocks = match self.purpose {
            Purpose::BuiltIn(Kind::Gather | Kind::Scatter) if members.rank() != self.root => {
                return Ok(None);
            }
            Purpose::BuiltIn(Kind::Alltoall) => true,
            Purpose::BuiltIn(Kind::Gather | Kind::Allgather) => memory == Counts::Buffer,
            Purpose::BuiltIn(Kind::Scatter | Kind::ReduceScatter) => {
                (memory == Counts::Source) == has_source
            }
            Purpose::BuiltIn(_) | Purpose::Schedule | Purpose::NewGroup => false,
        };
        let name = self.name();
        if !has_blocks {
            return Err(Error::invalid(format_args!(
                "this {name} has displacements for memory that has no blocks"
            )));
        }
        let Some(starts) =
            self.starts(memory).filter(|starts| starts.len() == displacements.len() + 1)
        else {
            return Err(Error::invalid(format_args!(
                "the {name} needs a count for each of its displacements"
            )));
        };
        let size = self.element_size();
        let blocks =
            displacements.iter().zip(starts.array_windows()).map(|(displacement, [start, end])| {
                let first = displacement.saturating_mul(size);
                first..first.saturating_add((end - start) / self.unit * size)
            });
        Layout::pieces::<u8>(blocks).map(Some)
    }

    /// The lengths of the sink and the source as the steps see them.
    #[inline(never)]
    pub(super) fn presented_lengths(
        &self,
        members: &Members,
        sink: usize,
        source: Option<usize>,
    ) -> Result<(usize, Option<usize>)> {
        let of_sink = self.presentation(members, Counts::Buffer, source.is_some())?;
        let of_source = self.presentation(members, Counts::Source, source.is_some())?;
        Ok((of_sink.check(sink, true)?, source.map(|len| of_source.check(len, false)).transpose()?))
    }

    /// Has a workspace work on the buffers of a call that has details. Returns how it sees the sink.
    pub(super) fn present(
        &self,
        workspace: &mut Workspace,
        members: &Members,
        geometry: &Geometry,
        sink: &Span,
        source: Option<&Span>,
    ) -> Result<Presentation> {
        if let Some(source) = source {
            workspace.present(
                Area::Source,
                source,
                &self.presentation(members, Counts::Source, true)?,
                None,
            )?;
        }
        let presentation = self.presentation(members, Counts::Buffer, source.is_some())?;
        workspace.present(
            Area::Sink,
            sink,
            &presentation,
            Some(geometry.input.within(Area::Sink)),
        )?;
        Ok(presentation)
    }

    /// Does what is left of such a call once its steps have ended.
    pub(super) fn conclude(
        &self,
        workspace: &mut Workspace,
        members: &Members,
        geometry: &Geometry,
        sink: &Span,
        presentation: &Presentation,
    ) {
        if let (true, Combiner::BuiltIn(update)) = (self.options().averages, &self.combiner) {
            // A complex number is two floats, each as long as its alignment.
            workspace.divide(geometry.output, update.of().alignment, members.size());
        }
        workspace.write_back(sink, presentation, geometry.output.within(Area::Sink));
    }
}
