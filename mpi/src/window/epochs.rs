//! The synchronization of a window: fences, post and start, locks, and flushes.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::atomic::{self, Ordering::SeqCst},
    task::Poll,
    time::Duration,
};

use matchwire::{ErrorKind, Flush};

use super::{EPOCH_LOCK, Part, Window, lock::Lock};
use crate::{
    abi::constants::*,
    collective::internal,
    engine::{
        self,
        waiting::{self, block_on},
    },
    error::{Error, Result, ensure},
    group::Group,
    memory::Memory,
    p2p::{
        message::Message,
        partner::{Partner, Purpose},
    },
};

/// The tags by which a target tells an origin that it has posted, and an origin tells a target that it has completed.
const POSTED: i32 = 0;
const COMPLETED: i32 = 1;
/// A direct access makes no progress, and a program may poll with those. So one flush in this many does.
const FLUSHES_PER_POLL: u8 = 64;
/// A flush waits in the endpoint for this long at a time, between which tasks and other threads get their turn.
const FLUSH_SLICE: Duration = Duration::from_micros(500);

/// What gives this rank access to a part, other than a fence.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Access {
    #[default]
    Nothing,
    Started,
    Shared,
    Exclusive,
    /// A lock that the program has asserted it need not take.
    Unchecked,
    /// `MPI_Win_lock_all`, which takes each lock when its part is first used.
    AmongAll,
}

#[derive(Default)]
pub struct Epochs {
    is_fenced: Cell<bool>,
    /// How many parts are locked one by one.
    locks: Cell<usize>,
    all: RefCell<Option<LockAll>>,
    /// The targets of `MPI_Win_start`.
    started: RefCell<Option<Vec<usize>>>,
    /// The receives by which the origins of `MPI_Win_post` will say that they have completed.
    posted: RefCell<Option<Vec<Message>>>,
    flushes: Cell<u8>,
}

struct LockAll {
    is_checked: bool,
    /// The parts that it has been used for.
    ranks: Vec<usize>,
}

impl Epochs {
    fn is_passive(&self) -> bool {
        self.locks.get() > 0 || self.all.borrow().is_some()
    }

    fn check_has_no_access(&self) -> Result<()> {
        ensure!(
            !self.is_passive() && self.started.borrow().is_none(),
            ERR_RMA_SYNC,
            "an access epoch on the window is still open"
        );
        Ok(())
    }

    pub fn check_are_closed(&self) -> Result<()> {
        ensure!(
            self.posted.borrow().is_none(),
            ERR_RMA_SYNC,
            "an exposure epoch on the window is still open"
        );
        self.check_has_no_access()
    }

    fn check_is_passive(&self) -> Result<()> {
        ensure!(self.is_passive(), ERR_RMA_SYNC, "the window is not locked");
        Ok(())
    }
}

fn check_assertions(given: i32, allowed: i32) -> Result<()> {
    ensure!(
        given & !allowed == 0,
        ERR_ASSERT,
        "this call does not take the assertions {:#x}",
        given & !allowed
    );
    Ok(())
}

impl Window {
    fn epoch_lock(&self, rank: usize) -> Lock<'_> {
        Lock { window: self, rank, place: EPOCH_LOCK }
    }

    #[inline(always)]
    pub(super) fn is_open(&self, part: &Part) -> bool {
        part.access.get() != Access::Nothing || self.epochs.is_fenced.get()
    }

    /// A part that this rank may access now.
    #[inline(always)]
    pub(super) fn open_part(&self, rank: i32) -> Result<&Part> {
        let part = self.part(rank)?;
        if !self.is_open(part) {
            self.lock_among_all(rank as usize)?;
        }
        Ok(part)
    }

    #[cold]
    fn lock_among_all(&self, rank: usize) -> Result<()> {
        let is_checked = self.epochs.all.borrow().as_ref().map(|all| all.is_checked);
        if is_checked.ok_or_else(|| {
            Error::new(ERR_RMA_SYNC, format_args!("no epoch gives access to rank {rank}"))
        })? {
            self.epoch_lock(rank).lock_shared()?;
        }
        self.parts[rank].access.set(Access::AmongAll);
        self.epochs.all.borrow_mut().iter_mut().for_each(|all| all.ranks.push(rank));
        Ok(())
    }

    /// Returns false unless all accesses had ended well already.
    #[inline(always)]
    pub(super) fn flush_at_once(&self) -> bool {
        let flushes = self.epochs.flushes.get().wrapping_add(1);
        let is_done = !flushes.is_multiple_of(FLUSHES_PER_POLL)
            && !self.has_open_accesses.get()
            && engine::endpoint_if_open().is_some_and(|endpoint| endpoint.is_flushed());
        if is_done {
            self.epochs.flushes.set(flushes);
            // A store must be visible before whatever this rank loads next.
            atomic::fence(SeqCst);
        }
        is_done
    }

    pub(super) fn flush(&self, which: Flush) -> Result<()> {
        if self.flush_at_once() {
            return Ok(());
        }
        self.epochs.flushes.set(0);
        let flushed = loop {
            let flushed = engine::endpoint()?.flush_timeout(which, FLUSH_SLICE);
            waiting::poll();
            if !flushed.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
                break flushed;
            }
        };
        atomic::fence(SeqCst);
        self.has_open_accesses.set(Rc::strong_count(&self.failure) > 1);
        self.failure.take().map_or(Ok(flushed?), Err)
    }

    #[inline(always)]
    pub(super) fn flush_part(&self, part: &Part) -> Result<()> {
        self.flush(Flush::Peer(self.comm.members()?.group.peer(part.owner)))
    }

    fn ranks_of(&self, group: &Group) -> Result<Vec<usize>> {
        group.ranks_in(&*self.comm.members()?.local_group()?)
    }

    fn tell(&self, ranks: &[usize], tag: i32) -> Result<()> {
        let empty = Memory::empty()?;
        finish(
            ranks
                .iter()
                .map(|&rank| {
                    Partner::local(self.comm.clone(), rank)?
                        .send(Purpose::Program.tag(0, tag), &empty)
                })
                .collect::<Result<_>>()?,
        )
    }

    fn listen(&self, ranks: &[usize], tag: i32) -> Result<Vec<Message>> {
        let empty = Memory::empty()?;
        ranks
            .iter()
            .map(|&rank| {
                Partner::local(self.comm.clone(), rank)?
                    .receive(Purpose::Program.tag(0, tag).into(), &empty)
            })
            .collect()
    }
}

fn finish(messages: Vec<Message>) -> Result<()> {
    messages.into_iter().try_for_each(|message| block_on(message).into_result().map(drop))
}

pub fn fence(assertions: i32, window: Rc<Window>) -> Result<()> {
    check_assertions(assertions, MODE_NOSTORE | MODE_NOPUT | MODE_NOPRECEDE | MODE_NOSUCCEED)?;
    window.epochs.check_are_closed()?;
    let flushed = window.flush(Flush::All);
    window.epochs.is_fenced.set(assertions & MODE_NOSUCCEED == 0);
    flushed.and(internal::barrier(&window.comm))
}

pub fn post(group: Rc<Group>, assertions: i32, window: Rc<Window>) -> Result<()> {
    check_assertions(assertions, MODE_NOCHECK | MODE_NOSTORE | MODE_NOPUT)?;
    ensure!(
        window.epochs.posted.borrow().is_none(),
        ERR_RMA_SYNC,
        "an exposure epoch on the window is still open"
    );
    let origins = window.ranks_of(&group)?;
    window.epochs.posted.replace(Some(window.listen(&origins, COMPLETED)?));
    if assertions & MODE_NOCHECK == 0 { window.tell(&origins, POSTED) } else { Ok(()) }
}

pub fn start(group: Rc<Group>, assertions: i32, window: Rc<Window>) -> Result<()> {
    check_assertions(assertions, MODE_NOCHECK)?;
    window.epochs.check_has_no_access()?;
    let targets = window.ranks_of(&group)?;
    if assertions & MODE_NOCHECK == 0 {
        finish(window.listen(&targets, POSTED)?)?;
    }
    targets.iter().for_each(|&rank| window.parts[rank].access.set(Access::Started));
    window.epochs.is_fenced.set(false);
    window.epochs.started.replace(Some(targets));
    Ok(())
}

pub fn complete(window: Rc<Window>) -> Result<()> {
    let targets = window
        .epochs
        .started
        .take()
        .ok_or_else(|| Error::new(ERR_RMA_SYNC, "MPI_Win_start has not been called"))?;
    targets.iter().for_each(|&rank| window.parts[rank].access.set(Access::Nothing));
    window.flush(Flush::All).and(window.tell(&targets, COMPLETED))
}

fn take_posted(window: &Window) -> Result<Vec<Message>> {
    window
        .epochs
        .posted
        .take()
        .ok_or_else(|| Error::new(ERR_RMA_SYNC, "MPI_Win_post has not been called"))
}

pub fn wait(window: Rc<Window>) -> Result<()> {
    finish(take_posted(&window)?)
}

pub fn test(window: Rc<Window>) -> Result<bool> {
    waiting::poll();
    let mut receives = take_posted(&window)?;
    while let Some(Poll::Ready(outcome)) =
        receives.last_mut().map(|receive| receive.test(&waiting::idle_context()))
    {
        receives.pop();
        outcome.into_result()?;
    }
    let is_over = receives.is_empty();
    window.epochs.posted.replace((!is_over).then_some(receives));
    Ok(is_over)
}

pub fn lock(kind: i32, rank: i32, assertions: i32, window: Rc<Window>) -> Result<()> {
    ensure!(
        kind == LOCK_SHARED || kind == LOCK_EXCLUSIVE,
        ERR_LOCKTYPE,
        "{kind} is no type of lock"
    );
    check_assertions(assertions, MODE_NOCHECK)?;
    if rank == PROC_NULL {
        return Ok(());
    }
    let part = window.part(rank)?;
    let epochs = &window.epochs;
    let is_free = part.access.get() == Access::Nothing
        && epochs.all.borrow().is_none()
        && epochs.started.borrow().is_none();
    ensure!(is_free, ERR_RMA_SYNC, "an access epoch for rank {rank} is still open");
    let lock = window.epoch_lock(rank as usize);
    part.access.set(match kind {
        _ if assertions & MODE_NOCHECK != 0 => Access::Unchecked,
        LOCK_SHARED => lock.lock_shared().map(|()| Access::Shared)?,
        _ => lock.lock_exclusive().map(|()| Access::Exclusive)?,
    });
    epochs.is_fenced.set(false);
    epochs.locks.update(|locks| locks + 1);
    Ok(())
}

pub fn unlock(rank: i32, window: Rc<Window>) -> Result<()> {
    if rank == PROC_NULL {
        return Ok(());
    }
    let part = window.part(rank)?;
    let access = part.access.get();
    ensure!(
        matches!(access, Access::Shared | Access::Exclusive | Access::Unchecked),
        ERR_RMA_SYNC,
        "MPI_Win_lock has not locked rank {rank}"
    );
    let flushed = window.flush_part(part);
    part.access.set(Access::Nothing);
    window.epochs.locks.update(|locks| locks - 1);
    let lock = window.epoch_lock(rank as usize);
    flushed.and(match access {
        Access::Shared => lock.unlock_shared(),
        Access::Exclusive => lock.unlock_exclusive(),
        _ => Ok(()),
    })
}

pub fn lock_all(assertions: i32, window: Rc<Window>) -> Result<()> {
    check_assertions(assertions, MODE_NOCHECK)?;
    window.epochs.check_has_no_access()?;
    window.epochs.is_fenced.set(false);
    window
        .epochs
        .all
        .replace(Some(LockAll { is_checked: assertions & MODE_NOCHECK == 0, ranks: Vec::new() }));
    // The parts that the program can use without a call are locked at once.
    let rank = window.comm.members()?.rank;
    let mut mapped =
        if window.flavor == WIN_FLAVOR_SHARED { 0..window.parts.len() } else { rank..rank + 1 };
    mapped.try_for_each(|rank| window.lock_among_all(rank))
}

pub fn unlock_all(window: Rc<Window>) -> Result<()> {
    let all = window
        .epochs
        .all
        .take()
        .ok_or_else(|| Error::new(ERR_RMA_SYNC, "MPI_Win_lock_all has not been called"))?;
    let mut outcome = window.flush(Flush::All);
    for rank in all.ranks {
        window.parts[rank].access.set(Access::Nothing);
        if all.is_checked {
            outcome = outcome.and(window.epoch_lock(rank).unlock_shared());
        }
    }
    outcome
}

#[inline(always)]
pub(super) fn is_locked(window: &Window, part: &Part) -> bool {
    !matches!(part.access.get(), Access::Nothing | Access::Started)
        || window.epochs.all.borrow().is_some()
}

/// Nothing, for `MPI_PROC_NULL`.
#[inline(always)]
fn locked_part(window: &Window, rank: i32) -> Result<Option<&Part>> {
    if rank == PROC_NULL {
        return Ok(None);
    }
    let part = window.part(rank)?;
    ensure!(is_locked(window, part), ERR_RMA_SYNC, "rank {rank} is not locked");
    Ok(Some(part))
}

#[inline(always)]
pub fn flush(rank: i32, window: Rc<Window>) -> Result<()> {
    locked_part(&window, rank)?.map_or(Ok(()), |part| window.flush_part(part))
}

pub fn flush_local(rank: i32, window: Rc<Window>) -> Result<()> {
    locked_part(&window, rank)?.map_or(Ok(()), |_| window.flush(Flush::Local))
}

pub fn flush_all(window: Rc<Window>) -> Result<()> {
    window.epochs.check_is_passive()?;
    window.flush(Flush::All)
}

pub fn flush_local_all(window: Rc<Window>) -> Result<()> {
    window.epochs.check_is_passive()?;
    window.flush(Flush::Local)
}

pub fn sync(_window: Rc<Window>) -> Result<()> {
    atomic::fence(SeqCst);
    waiting::poll();
    Ok(())
}
