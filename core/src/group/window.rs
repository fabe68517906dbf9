//! A segment on each rank of a group, with fences.

use std::{cell::RefCell, fmt};

use hashbrown::{HashMap, HashSet};

use super::lock::HOLDERS;
use crate::{
    Atomics, Endpoint, Error, ErrorKind, Flush, Group, Key, Op, Remote, Result, Rights, Segment,
    Sharing,
};

/// A segment on every rank of a group, from [`Endpoint::alloc_window`].
///
/// ```
/// # use matchwire_core::*;
/// # fn count(ep: &mut Endpoint, world: &Group) -> Result<()> {
/// let window = ep.alloc_window(world, 8, Sharing::new())?;
/// let mut guard = window.lock(ep, 0, Lock::Exclusive)?;
/// let (first, mut count) = (guard.remote(), [0u64]);
/// guard.get(first.at(0), &mut count)?;
/// guard.put(first.at(0), &[count[0] + 1])?;
/// guard.unlock()?;
/// window.free(ep)
/// # }
/// ```
pub struct Window {
    pub(super) group: Group,
    /// The data, and the lock.
    segments: [Segment; 2],
    /// The keys to both, from each rank in turn.
    keys: Vec<u8>,
    attached: RefCell<HashMap<(usize, usize), Remote>>,
    pub(super) locked: RefCell<HashSet<usize>>,
}

impl Endpoint {
    /// Allocates a zeroed segment on each rank of a group, which all call this, each with a length of its
    /// own. If any of them cannot, all fail.
    pub fn alloc_window(&mut self, group: &Group, len: usize, sharing: Sharing) -> Result<Window> {
        let mut own = [0; 2 * Key::BYTES];
        let mut make = |at: usize, len, sharing| {
            let segment = self.alloc_segment(len, sharing)?;
            own[at * Key::BYTES..][..Key::BYTES]
                .copy_from_slice(&self.grant(&segment, .., Rights::ALL)?.to_bytes());
            Ok::<_, Error>(segment)
        };
        let lock = Sharing::new().atomics(Atomics::AddAndCompare);
        let segments = make(0, len, sharing)
            .and_then(|data| Ok([data, make(1, HOLDERS + group.size(), lock)?]));
        let mut keys = vec![0; group.size() * own.len()];
        self.run(Op::allgather(group, &mut keys).from(&own)).0?;
        let segments = segments?;
        if let Some(rank) = keys.chunks(own.len()).position(|keys| keys[Key::BYTES] == 0) {
            let text =
                format_args!("rank {rank} of the group could not allocate its part of the window");
            return Err(Error::new(ErrorKind::System, text).with_peer(group.peer(rank)));
        }
        Ok(Window {
            group: group.clone(),
            segments,
            keys,
            attached: RefCell::default(),
            locked: RefCell::default(),
        })
    }
}

impl Window {
    /// This rank's part.
    pub fn segment(&self) -> &Segment {
        &self.segments[0]
    }

    pub(super) fn attach(&self, ep: &mut Endpoint, rank: usize, part: usize) -> Result<Remote> {
        if let Some(&remote) = self.attached.borrow().get(&(rank, part)) {
            return Ok(remote);
        }
        let absent = || {
            Error::invalid(format_args!(
                "there is no rank {rank} among the window's {}",
                self.group.size()
            ))
        };
        let keys = self.keys.chunks(2 * Key::BYTES).nth(rank).ok_or_else(absent)?;
        let remote = ep.attach(&Key::from_bytes(&keys[part * Key::BYTES..][..Key::BYTES])?)?;
        self.attached.borrow_mut().insert((rank, part), remote);
        Ok(remote)
    }

    /// The part of `rank`, which is attached when it is first asked for.
    pub fn remote(&self, ep: &mut Endpoint, rank: usize) -> Result<Remote> {
        self.attach(ep, rank, 0)
    }

    /// A collective. Once it returns, every rank's earlier one-sided operations are visible.
    pub fn fence(&self, ep: &mut Endpoint) -> Result<()> {
        let flushed = ep.flush(Flush::All);
        flushed.and(ep.barrier(&self.group))
    }

    /// A collective, which ends with a fence and frees what was attached. Merely dropping a window revokes
    /// this rank's part at once.
    pub fn free(self, ep: &mut Endpoint) -> Result<()> {
        let fenced = self.fence(ep);
        self.attached.take().into_values().try_for_each(|remote| ep.detach(remote)).and(fenced)
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window({} bytes on {:?})", self.segment().len(), self.group)
    }
}
