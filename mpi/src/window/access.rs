//! Puts and gets, and where in a window an access goes.

use std::{ops::Range, rc::Rc};

use matchwire::{Flush, Layout, Level, Op, Remote, Target};

use super::{
    Window,
    dynamic::{self, Dynamic, Piece},
};
use crate::{
    abi::constants::*,
    datatype::Datatype,
    engine::{
        tasks,
        transfer::{self, Transfer},
    },
    error::{Error, Result, ensure, handler::Subject},
    handle::Object,
    memory::{Buffer, Flat, Memory, with_exposed},
    request::{Activity, Request, status::Outcome},
};

/// A rank that has this many operations open flushes before it starts more.
const MOST_OPEN: usize = 1 << 16;

/// The target's side of an access, as a call gives it.
#[derive(Clone, Copy)]
pub struct Destination {
    pub rank: i32,
    pub displacement: i64,
    pub count: i64,
    pub datatype: i32,
}

/// The target's side of an access, once it has been checked.
pub struct Span {
    destination: Destination,
    pub datatype: Rc<Datatype>,
    /// Its data in bytes.
    pub len: usize,
}

impl Destination {
    #[inline(always)]
    pub fn new(rank: i32, displacement: i64, count: i64, datatype: i32) -> Self {
        Self { rank, displacement, count, datatype }
    }

    #[inline(always)]
    pub fn span(self) -> Result<Span> {
        let datatype =
            Datatype::from_handle(if self.count == 0 && self.datatype == DATATYPE_NULL {
                BYTE
            } else {
                self.datatype
            })?;
        Ok(Span { destination: self, len: datatype.len_of(self.count)?, datatype })
    }
}

impl Span {
    /// The bounds of its first `len` bytes of data, and their layout if they have gaps.
    #[inline(always)]
    fn shape(&self, len: usize) -> Result<(i64, i64, Option<Layout>)> {
        let map = &self.datatype.map;
        if map.is_contiguous {
            Ok((map.true_lb, map.true_lb.saturating_add(len as i64), None))
        } else {
            self.shape_with_gaps(len)
        }
    }

    #[inline(never)]
    fn shape_with_gaps(&self, len: usize) -> Result<(i64, i64, Option<Layout>)> {
        let count = len.div_ceil(self.datatype.map.size as usize);
        let (first, end) = self.datatype.reach(count)?;
        let mut layout = self.datatype.layout(count)?;
        if len < layout.len() {
            let mut blocks = Vec::new();
            layout.for_each_block(0..len, |block| blocks.push(block));
            layout = Layout::pieces::<u8>(blocks)?;
        }
        Ok((first, end, Some(layout)))
    }
}

pub enum Located {
    /// There is nothing to do.
    Nowhere,
    At(Target),
    /// It reaches into several regions of a dynamic window.
    InPieces(Vec<Piece>),
}

#[inline(always)]
fn target_of(remote: Remote, offset: usize, layout: Option<&Layout>) -> Target {
    match layout {
        Some(layout) => remote.at(offset).layout(layout),
        None => remote.at(offset),
    }
}

fn blocks_of(reach: Range<i64>, layout: Option<Layout>) -> Vec<Range<i64>> {
    let Some(layout) = layout else { return vec![reach] };
    let mut blocks = Vec::new();
    layout.for_each_block(0..layout.len(), |block| {
        blocks.push(reach.start + block.start as i64..reach.start + block.end as i64);
    });
    blocks
}

impl Window {
    /// What an access keeps from before it is located until it has started.
    #[inline(always)]
    pub(super) fn hold_regions(&self) -> Option<Rc<()>> {
        self.dynamic.as_ref().map(Dynamic::hold)
    }

    /// Where the first `len` bytes of a span are.
    #[inline(always)]
    pub(super) fn locate(&self, span: &Span, len: usize) -> Result<Located> {
        let Destination { rank, displacement, .. } = span.destination;
        if rank == PROC_NULL {
            return Ok(Located::Nowhere);
        }
        let part = self.open_part(rank)?;
        ensure!(
            len <= span.len,
            ERR_TRUNCATE,
            "{len} bytes do not fit in the {} of the target's datatype",
            span.len
        );
        if len == 0 {
            return Ok(Located::Nowhere);
        }
        let (first, end, layout) = span.shape(len)?;
        let origin = displacement.saturating_mul(part.unit);
        let first = origin.saturating_add(first);
        let end = origin.saturating_add(end);
        if let Some(dynamic) = &self.dynamic {
            return self.locate_among(dynamic, rank as usize, first..end, layout);
        }
        ensure!(
            first >= 0 && end <= part.size,
            if displacement < 0 { ERR_DISP } else { ERR_RMA_RANGE },
            "bytes {first} to {end} are outside the {} of rank {rank}",
            part.size
        );
        let remote = self.data.remote(part.owner)?;
        part.remote.set(Some(remote));
        Ok(Located::At(target_of(remote, part.offset + first as usize, layout.as_ref())))
    }

    #[inline(never)]
    fn locate_among(
        &self,
        regions: &Dynamic,
        rank: usize,
        reach: Range<i64>,
        layout: Option<Layout>,
    ) -> Result<Located> {
        regions.refresh(self, rank)?;
        let (remote, offset) = regions.locate(self, rank, reach.start)?;
        if reach.end.abs_diff(reach.start) <= (remote.len() - offset) as u64 {
            return Ok(Located::At(target_of(remote, offset, layout.as_ref())));
        }
        dynamic::pieces(blocks_of(reach, layout), |address| regions.locate(self, rank, address))
            .map(Located::InPieces)
    }

    /// Where the first `len` bytes of a span are, block by block. [`locate`](Self::locate) must have accepted them.
    pub(super) fn locate_blocks(&self, span: &Span, len: usize) -> Result<Vec<Piece>> {
        let Destination { rank, displacement, .. } = span.destination;
        let part = self.part(rank)?;
        let (first, end, layout) = span.shape(len)?;
        let origin = displacement * part.unit;
        dynamic::pieces(blocks_of(origin + first..origin + end, layout), |place| {
            match &self.dynamic {
                Some(regions) => regions.locate(self, rank as usize, place),
                None => Ok((self.data.remote(part.owner)?, part.offset + place as usize)),
            }
        })
    }

    /// Leaves an access to the next flush.
    #[inline(always)]
    pub(super) fn leave(&self, access: Option<Transfer>) -> Result<()> {
        match access {
            None | Some(Transfer::Ended(Ok(_))) => Ok(()),
            Some(transfer) => self.leave_open(transfer),
        }
    }

    #[inline(never)]
    fn leave_open(&self, transfer: Transfer) -> Result<()> {
        transfer.report_to(&self.failure)?;
        self.has_open_accesses.set(true);
        transfer::collect();
        if transfer::count().is_multiple_of(MOST_OPEN) && transfer::count() > 0 {
            self.flush(Flush::Local)
        } else {
            Ok(())
        }
    }

    pub(super) fn request(self: Rc<Self>, access: Option<Transfer>) -> Result<Request> {
        let activity = match access {
            None => Activity::DONE,
            Some(Transfer::Ended(result)) => result.map(|_| Activity::DONE)?,
            Some(transfer) => Activity::Task(tasks::spawn(async move {
                let claim = |error: Error| {
                    error.raised_by(self.errhandler.raiser(Subject::Window, self.handle.get()))
                };
                Outcome::from(transfer.await.map(drop).map_err(claim))
            })),
        };
        Ok(activity.into())
    }
}

#[inline(always)]
pub(super) fn start_put(target: Target, origin: &Memory) -> Result<Transfer> {
    Ok(with_exposed!(origin, |source| Transfer::start(
        Op::put(target, source).until(Level::Reusable).queued(),
        false
    ))?
    .keeping(origin))
}

#[inline(always)]
pub(super) fn start_get(target: Target, origin: &Memory) -> Result<Transfer> {
    Ok(with_exposed!(origin, |sink| Transfer::start(Op::get(target, sink).queued(), false))?
        .keeping(origin))
}

#[inline(always)]
fn putting(origin: Buffer, destination: Destination, window: &Window) -> Result<Option<Transfer>> {
    let origin = origin.memory()?;
    let _regions = window.hold_regions();
    match window.locate(&destination.span()?, origin.len())? {
        Located::Nowhere => Ok(None),
        Located::At(target) => start_put(target, &origin).map(Some),
        Located::InPieces(pieces) => put_pieces(&pieces, origin).map(|()| None),
    }
}

#[inline(never)]
fn put_pieces(pieces: &[Piece], origin: Memory) -> Result<()> {
    let flat = Flat::of(&[origin])?;
    dynamic::run(pieces, |piece| start_put(piece.target.clone(), &piece.of(&flat.bytes)).map(Some))
}

#[inline(always)]
fn getting(origin: Buffer, destination: Destination, window: &Window) -> Result<Option<Transfer>> {
    let origin = origin.memory()?;
    let span = destination.span()?;
    let _regions = window.hold_regions();
    match window.locate(&span, span.len)? {
        Located::Nowhere => Ok(None),
        Located::At(target) => start_get(target, &origin.prefix(span.len)?).map(Some),
        Located::InPieces(pieces) => get_pieces(&pieces, origin.prefix(span.len)?).map(|()| None),
    }
}

#[inline(never)]
fn get_pieces(pieces: &[Piece], origin: Memory) -> Result<()> {
    let flat = Flat::sink(&[origin])?;
    dynamic::run(pieces, |piece| {
        start_get(piece.target.clone(), &piece.of(&flat.bytes)).map(Some)
    })?;
    flat.write_back()
}

#[inline(always)]
pub fn put(origin: Buffer, destination: Destination, window: Rc<Window>) -> Result<()> {
    window.leave(putting(origin, destination, &window)?)
}

#[inline(always)]
pub fn get(origin: Buffer, destination: Destination, window: Rc<Window>) -> Result<()> {
    window.leave(getting(origin, destination, &window)?)
}

pub fn rput(origin: Buffer, destination: Destination, window: Rc<Window>) -> Result<Request> {
    let access = putting(origin, destination, &window)?;
    window.request(access)
}

pub fn rget(origin: Buffer, destination: Destination, window: Rc<Window>) -> Result<Request> {
    let access = getting(origin, destination, &window)?;
    window.request(access)
}
