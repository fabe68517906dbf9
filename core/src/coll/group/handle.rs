//! The program's handle of a group.

use std::{fmt, sync::Arc};

use super::{GroupId, Members};
use crate::{Channel, Peer, buffer::Owned, drop_queue::DropQueue};

/// What the clones of a handle share. Its drop tells the endpoint that the group is no longer used.
struct SharedGroup {
    /// A copy of the id in `members`, since every call needs it.
    id: GroupId,
    members: Arc<Members>,
    dropped: Arc<DropQueue<GroupId>>,
}

impl Drop for SharedGroup {
    fn drop(&mut self) {
        self.dropped.push(self.id);
    }
}

/// Some endpoints, numbered from 0, with channels of their own.
///
/// Every member must start the group's collectives in the same order. It belongs to the endpoint that
/// made it. Cloning is cheap, and dropping the last clone discards its messages on this rank.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// let row = ep.split(&world, Some(world.rank() as u64 / 4), 0)?.expect("it gave a colour");
/// let mut total = [1usize];
/// ep.allreduce(&row, &mut total, Reduce::Sum)?;
/// assert_eq!(total, [row.size()]);
/// # Ok::<(), matchwire::Error>(())
/// ```
#[doc(alias = "communicator")]
#[derive(Clone)]
pub struct Group(Arc<SharedGroup>);

impl Group {
    pub(super) fn new(members: Arc<Members>, dropped: Arc<DropQueue<GroupId>>) -> Self {
        Self(Arc::new(SharedGroup { id: members.id(), members, dropped }))
    }

    #[inline]
    pub(crate) fn id(&self) -> GroupId {
        self.0.id
    }

    /// The form in which a request holds the group that it has made.
    pub(crate) fn into_made(self) -> Owned {
        Owned::Made(Box::new(self))
    }

    /// This endpoint's number.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.members.rank()
    }

    /// How many endpoints there are.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.members.size()
    }

    /// The endpoint numbered `rank`. If there is none, operations that name the result are refused.
    ///
    /// It is the same peer in every group. To keep a group's messages apart, use its [`channel`](Self::channel).
    #[inline]
    pub fn peer(&self, rank: usize) -> Peer {
        self.0.members.peer(rank)
    }

    /// The members, in the order of their ranks.
    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        self.0.members.peers()
    }

    /// The number of `peer`, if it is a member. With [`peer`](Self::peer), it translates the ranks of
    /// one group into those of another.
    pub fn rank_of(&self, peer: Peer) -> Option<usize> {
        self.0.members.rank_of(peer)
    }

    /// The channel for the members' own messages, which no other group of theirs has. That of the whole
    /// job is the default one.
    ///
    /// Once this rank has dropped the group, only receives that were already posted take its messages.
    pub fn channel(&self) -> Channel {
        self.id().messages()
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {})", self.rank(), self.size())
    }
}

/// Where an operation that makes a group puts it. That returns the group, if this rank is in one.
#[derive(Clone, Copy, Debug)]
pub struct NewGroup(pub(crate) ());

/// Where an [agreement](crate::Op::agree) puts its outcome. That returns the outcome, unless it fails.
#[derive(Clone, Copy, Debug)]
pub struct NewAgreement(pub(crate) ());
