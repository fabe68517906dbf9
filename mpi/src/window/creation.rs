//! Making windows of the four flavors, and freeing them.

use std::{cell::Cell, rc::Rc};

use matchwire::Flush;

use super::{
    DETACHMENTS, Part, Window,
    allocation::{self, Exposed},
    dynamic::Dynamic,
    exposure::{self, Exposure, Words},
};
use crate::{
    abi::{
        arguments::{Address, Place},
        constants::*,
    },
    attribute,
    collective::internal,
    comm::Comm,
    error::{
        Error, Result, ensure,
        handler::{self, Errhandler, Subject},
    },
    handle::{Handle, Object},
    info::Info,
    memory,
};

const HINTS: [(&str, &str); 9] = [
    ("no_locks", "false"),
    ("accumulate_ordering", "rar,raw,war,waw"),
    ("accumulate_ops", "same_op_no_op"),
    ("mpi_accumulate_granularity", "0"),
    ("same_size", "false"),
    ("same_disp_unit", "false"),
    ("alloc_shared_noncontig", "false"),
    ("mpi_memory_alloc_kinds", "mpi,system"),
    ("mpi_assert_memory_alloc_kinds", "mpi,system"),
];

/// Where a window's memory comes from.
#[derive(Clone, Copy)]
enum Source {
    Program(Address),
    Library,
    /// Rank 0 allocates all the parts, one after another.
    Shared,
    Dynamic,
}

fn make(source: Source, size: i64, unit: i64, info: &Info, parent: &Comm) -> Result<Rc<Window>> {
    parent.members()?.check_is_intra()?;
    allocation::check_size(size)?;
    ensure!(unit > 0, ERR_DISP, "the displacement unit is {unit}");
    let alignment = allocation::alignment(info)?;
    let comm = parent.duplicate()?;
    let rank = comm.members()?.rank;

    let mut parts = Vec::new();
    let mut total = 0usize;
    for [size, unit, alignment] in internal::allgather(
        &comm,
        [size, unit, if info.is_true("alloc_shared_noncontig") { alignment as i64 } else { 1 }],
    )? {
        let is_shared = matches!(source, Source::Shared);
        let offset = if is_shared { total.next_multiple_of(alignment as usize) } else { 0 };
        total = offset.saturating_add(size as usize).min(isize::MAX as usize);
        parts.push(Part {
            size,
            unit,
            owner: if is_shared { 0 } else { parts.len() },
            offset,
            access: Cell::default(),
            remote: Cell::default(),
        });
    }
    let (flavor, own) = match source {
        Source::Program(base) => (WIN_FLAVOR_CREATE, Exposed::lent(base, size)),
        Source::Library => (WIN_FLAVOR_ALLOCATE, Exposed::allocated(size as usize, alignment)),
        Source::Shared => {
            (WIN_FLAVOR_SHARED, Exposed::allocated(if rank == 0 { total } else { 0 }, alignment))
        }
        Source::Dynamic => (WIN_FLAVOR_DYNAMIC, Exposed::allocated(0, 1)),
    };
    let own = internal::all_succeed(&comm, own)?;
    let data = Exposure::exchange(&comm, &own.key)?;
    let base = match source {
        Source::Program(base) => base.bits(),
        Source::Library => own.address,
        Source::Shared => {
            let refusal =
                || Error::new(ERR_RMA_SHARED, "the communicator's ranks do not all share memory");
            let start = if rank == 0 { Ok(Some(own.address)) } else { start_of(&data, 0) };
            internal::all_succeed(&comm, start.and_then(|start| start.ok_or_else(refusal)))?
                + parts[rank].offset as isize
        }
        Source::Dynamic => BOTTOM,
    };

    let words = Words::new(&comm, DETACHMENTS + 1)?;
    let is_dynamic = flavor == WIN_FLAVOR_DYNAMIC;
    let needs_progress = || {
        Ok(is_dynamic
            || data.next_needs_progress(&comm)?
            || words.all.next_needs_progress(&comm)?)
    };
    let helper = exposure::helper_if(&comm, needs_progress())?;
    // So that a wait for a lock looks for the failure of any rank.
    comm.errhandler.set(Errhandler::from_handle(ERRORS_RETURN)?, Subject::Comm)?;
    Ok(Rc::new(Window {
        handle: Handle::new(),
        dynamic: is_dynamic.then(|| Dynamic::new(&comm)),
        comm,
        flavor,
        base,
        parts,
        own: Some(own).into(),
        data,
        words,
        epochs: Default::default(),
        failure: Rc::default(),
        has_open_accesses: false.into(),
        helper: helper.into(),
        errhandler: handler::HandlerSlot::default(),
        attributes: Default::default(),
        values: Default::default(),
        name: Default::default(),
        hints: Info::of(&HINTS).updated(info).into(),
    }))
}

/// Where a rank's segment is mapped, if it is. An empty one needs no mapping.
fn start_of(data: &Exposure, rank: usize) -> Result<Option<isize>> {
    let remote = data.remote(rank)?;
    Ok(memory::mapping_of(remote)?.or(remote.is_empty().then_some(0)))
}

pub fn create(
    base: Address,
    size: i64,
    unit: i64,
    info: Info,
    comm: Rc<Comm>,
) -> Result<Rc<Window>> {
    make(Source::Program(base), size, unit, &info, &comm)
}

pub fn allocate(size: i64, unit: i64, info: Info, comm: Rc<Comm>) -> Result<(isize, Rc<Window>)> {
    make(Source::Library, size, unit, &info, &comm).map(|window| (window.base, window))
}

pub fn allocate_shared(
    size: i64,
    unit: i64,
    info: Info,
    comm: Rc<Comm>,
) -> Result<(isize, Rc<Window>)> {
    make(Source::Shared, size, unit, &info, &comm).map(|window| (window.base, window))
}

pub fn create_dynamic(info: Info, comm: Rc<Comm>) -> Result<Rc<Window>> {
    make(Source::Dynamic, 0, 1, &info, &comm)
}

/// A part that this process cannot map has the size 0, and such a part has a null address.
pub fn shared_query(window: Rc<Window>, rank: i32) -> Result<(i64, i64, isize)> {
    ensure!(window.dynamic.is_none(), ERR_RMA_FLAVOR, "a dynamic window has no memory to share");
    let rank = if rank == PROC_NULL {
        window.parts.iter().position(|part| part.size > 0).unwrap_or(0) as i32
    } else {
        rank
    };
    let part = window.part(rank)?;
    let own = &window.parts[window.comm.members()?.rank];
    let start = if part.owner == own.owner {
        Some(window.base - own.offset as isize)
    } else {
        start_of(&window.data, part.owner)?
    };
    Ok(start
        .filter(|_| part.size > 0)
        .map_or((0, part.unit, 0), |start| (part.size, part.unit, start + part.offset as isize)))
}

pub fn free(place: Place) -> Result<()> {
    let window = Window::to_free(place)?;
    window.epochs.check_are_closed()?;
    attribute::delete_all(&*window)?;
    // It is freed even if a rank has failed, as ULFM asks.
    let flushed = window.flush(Flush::All);
    let mut outcomes = vec![flushed, window.data.detach_all(), window.words.all.detach_all()];
    outcomes.extend(window.dynamic.as_ref().map(Dynamic::detach_all));
    outcomes.push(internal::barrier(&window.comm));
    outcomes.extend(window.dynamic.as_ref().map(|dynamic| dynamic.close(&window.comm)));
    outcomes.extend(window.own.take().map(Exposed::withdraw));
    window.helper.take();
    window.free(place);
    outcomes.into_iter().filter(|outcome| !matches!(outcome, Err(error) if matches!(error.class(), ERR_PROC_FAILED | ERR_REVOKED))).collect()
}
