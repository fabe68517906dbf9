//! The shadow of a communicator: a second one with the same members, on which its nonblocking collectives run.
//!
//! The standard has all ranks start all of a communicator's collectives in one order. MPICH and Open MPI keep the blocking
//! and the nonblocking ones in an order each, and programs have come to rely on that. The first nonblocking one has the
//! ranks form the shadow, which is apart from both orders.

use std::{
    cell::{OnceCell, RefCell},
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    task::Poll,
};

use matchwire::Op;

use super::{Comm, creation, recovery};
use crate::{
    abi::constants::*,
    engine::{
        tasks::Latch,
        transfer::{self, Transfer},
        waiting::Stall,
    },
    error::{Error, Result},
    job,
};

#[derive(Default)]
pub struct Shadow {
    comm: OnceCell<Result<Rc<Comm>>>,
    /// Opens once the latest collective that had to wait for the shadow has started.
    last_turn: RefCell<Option<Rc<Latch>>>,
}

impl Comm {
    /// Its shadow, if a collective can start on that at once.
    pub fn ready_shadow(&self) -> Option<Rc<Self>> {
        let is_next = self.shadow.last_turn.borrow().as_ref().is_none_or(|turn| turn.is_open());
        self.shadow.comm.get()?.as_ref().ok().filter(|_| is_next).cloned()
    }

    /// Calls `start` with its shadow, once that has been formed and every earlier collective has started.
    pub fn on_shadow<T, F: FnOnce(Rc<Self>) -> T>(
        self: Rc<Self>,
        start: F,
    ) -> impl Future<Output = Result<T>> {
        let turn = Rc::new(Latch::default());
        let previous = self.shadow.last_turn.replace(Some(turn.clone()));
        async move {
            match previous {
                Some(previous) => poll_fn(|cx| previous.poll(cx)).await,
                None => drop(self.shadow.comm.set(self.form_shadow().await)),
            }
            let started =
                self.shadow.comm.get().expect("the first has formed it").clone().map(start);
            turn.open();
            started
        }
    }

    async fn form_shadow(self: &Rc<Self>) -> Result<Rc<Self>> {
        let members = self.members()?;
        let peers = Vec::from_iter(members.group.peers());
        let mut forming =
            transfer::making(Op::form_labelled_group(&peers, creation::hash(members.channel)))?;
        let mut stall = Stall::new();
        let mut verdict = None;
        let formed = poll_fn(|cx| {
            let polled = Pin::new(&mut forming).poll(cx);
            if polled.is_pending() && verdict.is_none() && stall.is_due() {
                verdict = self.reason_to_give_up();
                if verdict.is_some()
                    && let Err(error) = forming.cancel()
                {
                    return Poll::Ready(Err(error));
                }
            }
            polled
        });
        let group = formed
            .await
            .map_err(|error| verdict.unwrap_or(error))?
            .take_group()
            .expect("every caller is a member");
        let shadow = self.child().with_members(group, Some(members.sides.clone()));
        self.dependants.borrow_mut().push(Rc::downgrade(&shadow));
        if recovery::is_revoked(self.clone())? {
            recovery::revoke(shadow.clone())?;
        }
        // No rank may go on to finalize before every other has the shadow, or that one would give up.
        Transfer::start(Op::barrier(&shadow.members()?.group), false)?.await?;
        Ok(shadow)
    }

    /// Why some rank will never come to form the shadow. Each rank looks at the next, and one that gives up is seen in
    /// its turn.
    fn reason_to_give_up(self: &Rc<Self>) -> Option<Error> {
        if recovery::is_revoked(self.clone()).ok()? {
            return Some(Error::new(ERR_REVOKED, "the communicator has been revoked"));
        }
        let group = &self.members().ok()?.group;
        job::has_finalized(group.peer((group.rank() + 1) % group.size())).then(|| {
            Error::new(
                ERR_OTHER,
                "another rank has called MPI_Finalize without starting this collective",
            )
        })
    }
}
