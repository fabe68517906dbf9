//! ULFM: going on after a member of a communicator has failed.

use std::rc::Rc;

use matchwire::{ErrorKind, Match, Op};

use super::{Comm, Members, Sides, creation};
use crate::{
    abi::{arguments::Place, constants::*},
    engine::{self, transfer, waiting::block_on},
    error::{Error, Result, ensure},
    group::Group,
    request::Request,
};

/// How many members a stalled wait for any source connects to, from its own rank on, so as to hear of their failures.
const WATCHED: usize = 64;

impl Comm {
    fn note_failed(&self, members: &[usize]) {
        let mut failed = self.failed.borrow_mut();
        for member in members {
            if !failed.contains(member) {
                failed.push(*member);
            }
        }
    }

    fn update_failed(&self) -> Result<()> {
        let members = engine::endpoint()?.failed_members(&self.members()?.group)?;
        self.note_failed(&members);
        Ok(())
    }

    /// Looks for failures, for a wait that has stalled and names no one rank. It does so once in a tick.
    pub fn look_for_failures(&self) -> Result<()> {
        let mut review = self.review.get();
        if !review.is_due() {
            return Ok(());
        }
        self.review.set(review);
        let Members { group, sides, rank, .. } = self.members()?;
        // A failure is noticed only over a connection. Where it is fatal, it is enough that any rank does.
        let count = if self.errhandler.is_fatal() { 2 } else { WATCHED };
        for member in sides.remote.clone().cycle().skip(*rank).take(count.min(sides.remote.len())) {
            // One that is already lost is found below.
            let _ = engine::endpoint()?.watch(group.peer(member));
        }
        self.update_failed()
    }

    /// A rank that is known to have failed, and that the program has not acknowledged.
    #[inline]
    pub fn unacknowledged_failure(&self) -> Option<usize> {
        let senders = &self.members.get()?.sides.remote;
        let failed = self.failed.borrow();
        failed[self.acknowledged.get()..]
            .iter()
            .find(|member| senders.contains(member))
            .map(|member| member - senders.start)
    }

    pub fn has_failed(&self, member: usize) -> bool {
        self.failed.borrow().contains(&member)
    }

    fn failed_group(&self, count: usize) -> Result<Rc<Group>> {
        self.members()?.group_of(self.failed.borrow().iter().copied().take(count))
    }
}

pub fn revoke(comm: Rc<Comm>) -> Result<()> {
    engine::endpoint()?.revoke_group(&comm.members()?.group)?;
    comm.dependants.take().iter().filter_map(|dependant| dependant.upgrade()).try_for_each(revoke)
}

pub fn is_revoked(comm: Rc<Comm>) -> Result<bool> {
    let probed = engine::endpoint()?.try_probe(Match::any().channel(comm.members()?.channel));
    Ok(probed.is_err_and(|error| error.kind() == ErrorKind::GroupRevoked))
}

fn start_shrink(comm: Rc<Comm>, new: Rc<Comm>) -> Result<impl Future<Output = Result<Rc<Comm>>>> {
    let group = creation::make_group(Op::shrink(&comm.members()?.group))?;
    Ok(async move {
        let group = group.await?.expect("a survivor is a member");
        let old = comm.members()?;
        let local = old
            .sides
            .local
            .clone()
            .filter(|&member| group.rank_of(old.group.peer(member)).is_some())
            .count();
        ensure!(
            !old.is_inter() || local < group.size(),
            ERR_PROC_FAILED,
            "every process of the remote group has failed"
        );
        let sides =
            old.is_inter().then(|| Sides::of(old.sides.is_first(), local, group.size() - local));
        Ok(new.with_members(group, sides))
    })
}

pub fn shrink(comm: Rc<Comm>) -> Result<Rc<Comm>> {
    block_on(start_shrink(comm.clone(), comm.child())?)
}

pub fn ishrink(comm: Rc<Comm>) -> Result<(Rc<Comm>, Request)> {
    let new = comm.child();
    let shrunk = start_shrink(comm.clone(), new.clone())?;
    Ok((new, Request::of_task(comm, async { shrunk.await.map(drop) })))
}

/// Each side of an intercommunicator has half of the value for its flag, and reads the other's.
async fn agreement(comm: Rc<Comm>, flag: Place) -> Result<()> {
    let members = comm.members()?;
    let agree = async |value| {
        Ok::<_, Error>(
            transfer::making(Op::agree(&members.group, value))?
                .await?
                .take_agreement()
                .expect("it has one"),
        )
    };
    let shift_of = |side: &std::ops::Range<usize>| if side.start == 0 { 0 } else { 32 };
    let acknowledged = comm.failed.borrow()[..comm.acknowledged.get()].to_vec();
    let cleared = u64::from(!flag.handle().cast_unsigned()) << shift_of(&members.sides.local);
    let first = agree(!cleared).await?;
    flag.set((first.value() >> shift_of(&members.sides.remote)) as i32);
    if first.failed().is_empty() {
        return Ok(());
    }
    // All must return the same: an error, unless every survivor had acknowledged these failures.
    comm.note_failed(first.failed());
    let is_known = first.failed().iter().all(|member| acknowledged.contains(member));
    ensure!(
        agree(is_known.into()).await?.value() == 1,
        ERR_PROC_FAILED,
        "members {:?} have failed, and not all others have acknowledged that",
        first.failed()
    );
    Ok(())
}

pub fn agree(comm: Rc<Comm>, flag: Place) -> Result<()> {
    block_on(agreement(comm, flag))
}

pub fn iagree(comm: Rc<Comm>, flag: Place) -> Result<Request> {
    Ok(Request::of_task(comm.clone(), agreement(comm, flag)))
}

pub fn get_failed(comm: Rc<Comm>) -> Result<Rc<Group>> {
    engine::endpoint()?.progress();
    comm.update_failed()?;
    comm.failed_group(usize::MAX)
}

pub fn ack_failed(comm: Rc<Comm>, count: i32) -> Result<i32> {
    ensure!(count >= 0, ERR_ARG, "{count} failures cannot be acknowledged");
    comm.update_failed()?;
    comm.acknowledged.update(|before| before.max(comm.failed.borrow().len().min(count as usize)));
    Ok(comm.acknowledged.get() as i32)
}

pub fn failure_ack(comm: Rc<Comm>) -> Result<()> {
    ack_failed(comm, i32::MAX).map(drop)
}

pub fn failure_get_acked(comm: Rc<Comm>) -> Result<Rc<Group>> {
    comm.failed_group(comm.acknowledged.get())
}
