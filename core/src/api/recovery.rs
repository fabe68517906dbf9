//! Going on after a failure, and making a group without a parent.

use super::{Endpoint, Op, action::Recovery};
use crate::{
    Agreement, Deadline, Envelope, Group, NewAgreement, NewGroup, Peer, Result, coll::RecoveryCall,
};

impl Op<Recovery, ()> {
    /// Fails every pending and later operation on a group, on every member, with
    /// [`GroupRevoked`](crate::ErrorKind::GroupRevoked): its collectives, and the messages on its
    /// [channel](Group::channel). Any one member calls it, and it ends at once. [`agree`](Op::agree) and
    /// [`shrink`](Op::shrink) still work.
    ///
    /// The world's channel is the default one. On that, only messages that name a peer from outside the job are spared.
    #[doc(alias = "MPIX_Comm_revoke")]
    pub fn revoke_group(group: &Group) -> Self {
        Self::new(Recovery(RecoveryCall::revoke(group)), ())
    }
}

impl Op<Recovery, NewAgreement> {
    /// Gives every surviving member the same [`Agreement`], whoever fails meanwhile, and though the group has failed or
    /// been revoked. The members make their calls of this and of [`shrink`](Op::shrink) in the same order.
    ///
    /// A live member that the others take for lost is cut off, and gets [`Excluded`](crate::ErrorKind::Excluded). If
    /// the call is cancelled or times out, its agreement goes on, and the next call takes that over with the first value.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// let outcome = ep.barrier(&world);
    /// let agreement = ep.agree(&world, outcome.is_ok().into())?;
    /// assert!(agreement.value() == 1 && agreement.failed().is_empty());
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    #[doc(alias = "MPIX_Comm_agree")]
    pub fn agree(group: &Group, value: u64) -> Self {
        Self::new(Recovery(RecoveryCall::agree(group, value)), NewAgreement(()))
    }
}

impl Op<Recovery, NewGroup> {
    /// Gives every surviving member the same new group, of the members that have not failed, in their order. It is an
    /// [agreement](Op::agree), and one that fails during it may be in the new group.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, mut group) = init()?;
    /// let mut count = [1usize];
    /// loop {
    ///     let outcome = ep.run(Op::allreduce(&group, &mut count, Reduce::Sum).source(&[1])).0;
    ///     if ep.agree(&group, outcome.is_ok().into())?.value() == 1 {
    ///         break;
    ///     }
    ///     group = ep.shrink(&group)?;
    /// }
    /// assert_eq!(count, [group.size()]);
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    #[doc(alias = "MPIX_Comm_shrink")]
    pub fn shrink(group: &Group) -> Self {
        Self::new(Recovery(RecoveryCall::shrink(group)), NewGroup(()))
    }

    /// Makes a group of `peers`, in that order. Just those call it, each with its own handles of the same endpoints, and
    /// they need not be of one job. If one of them is lost first, all fail with [`PeerLost`](crate::ErrorKind::PeerLost).
    ///
    /// If the call is cancelled or times out, the next with the same list takes it over.
    ///
    /// ```
    /// # use matchwire::*;
    /// let builder = Builder::new().secret("long and random");
    /// let endpoints = [builder.clone().open()?, builder.open()?];
    /// let addresses = endpoints.each_ref().map(Endpoint::address);
    /// std::thread::scope(|threads| {
    ///     for mut ep in endpoints {
    ///         let peers = addresses.each_ref().map(|address| ep.connect(address));
    ///         threads.spawn(move || {
    ///             let pair = ep.form_group(&peers).unwrap();
    ///             let mut count = [1u64];
    ///             ep.allreduce(&pair, &mut count, Reduce::Sum).unwrap();
    ///             assert_eq!(count, [2]);
    ///         });
    ///     }
    /// });
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    #[doc(alias = "MPI_Comm_create_from_group")]
    pub fn form_group(peers: &[Peer]) -> Self {
        Self::form_labelled_group(peers, 0)
    }

    /// Like [`form_group`](Op::form_group), and meets only the calls that have the same `label`. So threads can form several
    /// groups of the same members at once, in no common order.
    pub fn form_labelled_group(peers: &[Peer], label: u64) -> Self {
        Self::new(Recovery(RecoveryCall::Form { peers: peers.to_vec(), label }), NewGroup(()))
    }
}

/// What an operation has made, which it always has if it succeeded.
pub(super) fn made<T>((outcome, made): (Result<Envelope>, Option<T>)) -> Result<T> {
    outcome.map(|_| made.expect("every member gets one"))
}

impl Endpoint {
    /// Runs [`Op::revoke_group`].
    pub fn revoke_group(&mut self, group: &Group) -> Result<()> {
        self.run(Op::revoke_group(group)).0.map(drop)
    }

    /// Runs [`Op::agree`].
    pub fn agree(&mut self, group: &Group, value: u64) -> Result<Agreement> {
        self.agree_timeout(group, value, Deadline::NEVER)
    }

    /// Like [`agree`](Self::agree), with a deadline whose error names the [absent](crate::Error::absent) members.
    pub fn agree_timeout(
        &mut self,
        group: &Group,
        value: u64,
        deadline: impl Into<Deadline>,
    ) -> Result<Agreement> {
        made(self.run_timeout(Op::agree(group, value), deadline))
    }

    /// Runs [`Op::shrink`].
    pub fn shrink(&mut self, group: &Group) -> Result<Group> {
        self.shrink_timeout(group, Deadline::NEVER)
    }

    /// Like [`shrink`](Self::shrink), with a deadline whose error names the [absent](crate::Error::absent) members.
    pub fn shrink_timeout(
        &mut self,
        group: &Group,
        deadline: impl Into<Deadline>,
    ) -> Result<Group> {
        // The channels of groups that have been dropped are freed first.
        self.progress();
        made(self.run_timeout(Op::shrink(group), deadline))
    }

    /// Runs [`Op::form_group`].
    pub fn form_group(&mut self, peers: &[Peer]) -> Result<Group> {
        self.form_group_timeout(peers, Deadline::NEVER)
    }

    /// Like [`form_group`](Self::form_group), with a deadline whose error names the [absent](crate::Error::absent) ones.
    pub fn form_group_timeout(
        &mut self,
        peers: &[Peer],
        deadline: impl Into<Deadline>,
    ) -> Result<Group> {
        self.progress();
        made(self.run_timeout(Op::form_group(peers), deadline))
    }

    /// The ranks of a group that this member knows to have failed, in order. Other members may know of others, until they
    /// [agree](Self::agree).
    #[doc(alias = "MPIX_Comm_get_failed")]
    pub fn failed_members(&mut self, group: &Group) -> Result<Vec<usize>> {
        self.worker().failed_members(group)
    }
}
