//! A segment on each rank of a group, with fences.

mod calls;
mod lock;
mod runner;

use std::{
    fmt,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use hashbrown::{HashMap, HashSet};
pub use lock::{LockGuard, LockMode, WindowLock};
use runner::Runner;

use crate::{
    Atomics, Endpoint, Error, ErrorKind, Flush, Group, Key, Op, Remote, Result, Rights, Segment,
    Sharing, drop_queue::DropQueue, worker::Chore,
};

/// A segment on every rank of a group, from [`Endpoint::alloc_window`].
///
/// Any part can be accessed at any time. Fences and locks only order accesses, for those who use them.
/// Dropping it revokes this rank's part, and detaches the parts that this rank has used.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// let window = ep.alloc_window(&world, 8, Sharing::new())?;
/// let mut guard = ep.lock(&window, 0, LockMode::Exclusive)?;
/// let (first, mut count) = (guard.part(), [0usize]);
/// guard.get(first.at(0), &mut count)?;
/// guard.put(first.at(0), &[count[0] + 1])?;
/// guard.unlock()?;
///
/// ep.fence(&window)?;
/// ep.get(first.at(0), &mut count)?;
/// assert_eq!(count, [world.size()]);
/// ep.free_window(window)?;
/// # Ok::<(), matchwire::Error>(())
/// ```
#[doc(alias = "MPI_Win")]
pub struct Window {
    parts: Arc<Parts>,
}

/// A window, which its futures and locks keep alive.
struct Parts {
    group: Group,
    data: Segment,
    /// The memory of the lock on this rank's part, which peers reach by its key.
    _lock: Segment,
    /// The keys of each rank in turn.
    keys: Vec<u8>,
    state: Mutex<State>,
    chores: Arc<DropQueue<Chore>>,
}

struct State {
    /// The segments that have been attached, by their rank.
    attached: HashMap<(usize, Content), Remote>,
    /// The ranks whose locks this one holds or has asked for.
    locked: HashSet<usize>,
    /// The ranks that take part in a fence.
    fencing: Group,
}

/// One of the two segments that each rank has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Content {
    Data,
    Lock,
}

/// The bytes of one rank's keys.
const KEYS_BYTES: usize = 2 * Key::BYTES;

impl Content {
    /// Where its key is among those of its rank.
    fn key_bytes(self) -> Range<usize> {
        match self {
            Self::Data => 0..Key::BYTES,
            Self::Lock => Key::BYTES..KEYS_BYTES,
        }
    }
}

impl Window {
    async fn allocate(
        runner: &mut Runner<'_>,
        group: &Group,
        len: usize,
        sharing: Sharing,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        // A rank that has failed still takes part, with zeros for its last key. No key starts with one.
        let mut keys = vec![0; group.size() * KEYS_BYTES];
        let own = &mut keys[group.rank() * KEYS_BYTES..];
        let segments = runner.with(|ep| {
            let mut make = |content: Content, len, sharing| {
                let segment = ep.alloc_segment(len, sharing)?;
                let key = ep.grant(&segment, .., Rights::ALL)?;
                own[content.key_bytes()].copy_from_slice(&key.to_bytes());
                Ok::<_, Error>(segment)
            };
            let of_lock = Sharing::new().atomics(Atomics::AddAndCompare);
            Ok::<_, Error>((
                make(Content::Data, len, sharing)?,
                make(Content::Lock, lock::bytes_for(group.size()), of_lock)?,
            ))
        });
        let (outcome, keys) = runner.run(Op::allgather(group, keys), deadline).await;
        outcome?;
        let (data, lock) = segments?;
        let has_failed = |keys: &[u8]| keys[Content::Lock.key_bytes().start] == 0;
        if let Some(rank) = keys.chunks(KEYS_BYTES).position(has_failed) {
            let text =
                format_args!("rank {rank} of the group could not allocate its part of the window");
            return Err(Error::new(ErrorKind::System, text).with_peer(group.peer(rank)));
        }
        let state =
            State { attached: HashMap::new(), locked: HashSet::new(), fencing: group.clone() };
        let chores = runner.with(|ep| ep.view().chores().clone());
        let parts =
            Parts { group: group.clone(), data, _lock: lock, keys, state: state.into(), chores };
        Ok(Self { parts: parts.into() })
    }

    /// The ranks that have it.
    pub fn group(&self) -> &Group {
        &self.parts.group
    }

    /// This rank's part.
    pub fn segment(&self) -> &Segment {
        &self.parts.data
    }

    /// Has its fences, and so its freeing, be collectives of `survivors` from now on, such as what
    /// [`shrink`](Endpoint::shrink) has made of its group. Each of those calls this. The parts keep their ranks,
    /// and no fence reports the failure of an access to a member that is left out.
    pub fn fence_among(&self, survivors: &Group) {
        self.parts.state().fencing = survivors.clone();
    }
}

impl Parts {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check_owner(&self, ep: &Endpoint) -> Result<()> {
        ep.view().chores().check_owner(&self.chores, "made the window")
    }

    async fn attach(
        &self,
        runner: &mut Runner<'_>,
        rank: usize,
        content: Content,
        deadline: Option<Instant>,
    ) -> Result<Remote> {
        runner.with(|ep| self.check_owner(ep))?;
        if let Some(&remote) = self.state().attached.get(&(rank, content)) {
            return Ok(remote);
        }
        let absent = || {
            Error::invalid(format_args!(
                "there is no rank {rank} among the window's {}",
                self.group.size()
            ))
        };
        let keys = self.keys.chunks(KEYS_BYTES).nth(rank).ok_or_else(absent)?;
        let key = Key::from_bytes(&keys[content.key_bytes()])?;
        let remote = runner
            .until(deadline, move |worker| worker.attach(&key).transpose())
            .await?
            .of_window();
        let first = *self.state().attached.entry((rank, content)).or_insert(remote);
        if first != remote {
            // Another task has attached it meanwhile.
            runner.with(|ep| ep.worker().detach_parts([remote]));
        }
        Ok(first)
    }

    async fn fence(&self, runner: &mut Runner<'_>, deadline: Option<Instant>) -> Result<()> {
        let mut flushed = runner.flush(Flush::All, deadline).await;
        let fencing = self.state().fencing.clone();
        let is_left_out =
            |peer| self.group.rank_of(peer).is_some() && fencing.rank_of(peer).is_none();
        while flushed.as_ref().is_err_and(|error| {
            error.kind() == ErrorKind::PeerLost && error.peer().is_some_and(is_left_out)
        }) {
            flushed = runner.with(|ep| ep.worker().flush_outcome(Flush::All));
        }
        let barrier = Op::barrier(&fencing);
        flushed.and(runner.run(barrier, deadline).await.0.map(drop))
    }

    async fn free(&self, runner: &mut Runner<'_>, deadline: Option<Instant>) -> Result<()> {
        runner.with(|ep| self.check_owner(ep))?;
        let fenced = self.fence(runner, deadline).await;
        let attached = std::mem::take(&mut self.state().attached);
        runner.with(|ep| ep.worker().detach_parts(attached.into_values()));
        // The window has ended all the same, and no fence with a lost member could ever succeed.
        fenced.or_else(|error| match error.kind() {
            ErrorKind::PeerLost | ErrorKind::GroupRevoked => Ok(()),
            _ => Err(error),
        })
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        let attached = std::mem::take(&mut self.state().attached);
        if !attached.is_empty() {
            self.chores.push(Chore::Detach(attached.into_values().collect()));
        }
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window({} bytes on {:?})", self.segment().len(), self.group())
    }
}
