//! Collectives. A call is checked and described once, and the description can then be run, started, or made persistent.
//!
//! The endpoint does those of an intracommunicator, on plain bytes or its own types of number: they are [`native`]. The
//! rest are made of messages among a [`team`]. That choice rests only on what every rank must give alike.

mod inter;
pub mod internal;
pub mod movement;
mod native;
pub mod neighbours;
pub mod reductions;
mod team;
mod trees;

use std::{pin::Pin, rc::Rc};

use movement::Movement;
use native::Running;
use neighbours::Exchange;
use reductions::Reduction;
use team::Team;

use crate::{
    abi::constants::*,
    comm::{Comm, Members},
    engine::waiting::block_on,
    error::Result,
    info::Info,
    request::{Activity, Request},
};

#[derive(Clone)]
pub struct Collective {
    comm: Rc<Comm>,
    kind: Kind,
}

#[derive(Clone)]
enum Kind {
    Barrier,
    Movement(Movement),
    Reduction(Reduction),
    Neighbours(Exchange),
}

/// This process's part in a collective that has a root.
#[derive(Clone, Copy, PartialEq)]
pub enum Root {
    /// It is the root, and has this rank.
    Own(usize),
    /// The root has this rank. In an intercommunicator, it is on the other side.
    Other(usize),
    /// Another process of its side of an intercommunicator is the root.
    Aside,
}

impl Root {
    #[inline(always)]
    fn new(members: &Members, root: i32) -> Result<Self> {
        match root {
            ROOT if members.is_inter() => Ok(Self::Own(members.rank)),
            PROC_NULL if members.is_inter() => Ok(Self::Aside),
            _ if !members.is_inter() && root as usize == members.rank => {
                Ok(Self::Own(members.rank))
            }
            _ => members
                .peer(root)
                .map(|_| Self::Other(root as usize))
                .map_err(|error| error.with_class(ERR_ROOT)),
        }
    }

    fn is_own(self) -> bool {
        matches!(self, Self::Own(_))
    }

    /// In an intracommunicator.
    fn rank(self) -> usize {
        if let Self::Own(rank) | Self::Other(rank) = self { rank } else { 0 }
    }
}

impl Collective {
    /// Has the endpoint start it, if it is one that the endpoint does.
    #[inline(always)]
    fn start_native(&self, will_wait: bool) -> Result<Option<Running>> {
        let members = self.comm.members()?;
        match &self.kind {
            Kind::Barrier => native::barrier(&members.group, will_wait).map(Some),
            Kind::Movement(movement) if !members.is_inter() => {
                native::movement(members, movement, will_wait).map(Some)
            }
            Kind::Reduction(reduction) if !members.is_inter() => {
                native::reduction(members, reduction, will_wait)
            }
            Kind::Movement(_) | Kind::Reduction(_) | Kind::Neighbours(_) => Ok(None),
        }
    }

    /// It takes its place in the order at once.
    fn run_by_messages(self, is_blocking: bool) -> Result<impl Future<Output = Result<()>>> {
        let team = Team::new(self.comm, is_blocking)?;
        Ok(async move {
            match &self.kind {
                Kind::Barrier => unreachable!("every barrier is native"),
                Kind::Movement(movement) => inter::movement(&team, movement).await,
                Kind::Reduction(reduction) if team.is_inter() => {
                    inter::reduction(&team, reduction).await?
                }
                Kind::Reduction(reduction) => trees::reduction(&team, reduction).await?,
                Kind::Neighbours(exchange) => exchange.run(&team).await,
            }
            team.into_result()
        })
    }

    #[inline(never)]
    fn wait_by_messages(self) -> Result<()> {
        block_on(self.run_by_messages(true)?)
    }

    #[inline(always)]
    pub fn run(self) -> Result<()> {
        match self.start_native(true)? {
            Some(running) => running.wait(),
            None => self.wait_by_messages(),
        }
    }

    /// Its errors go to the handler of `owner`.
    fn begin(self, owner: Rc<Comm>) -> Result<Activity> {
        Ok(Activity::task(owner, self.launch()?))
    }

    /// Starts it at once, and returns what waits for its end.
    #[inline(never)]
    fn launch(self) -> Result<Pin<Box<dyn Future<Output = Result<()>>>>> {
        Ok(match self.start_native(false)? {
            Some(running) => Box::pin(running.finish()),
            None => Box::pin(self.run_by_messages(false)?),
        })
    }

    #[inline(never)]
    pub fn start(self) -> Result<Request> {
        let Self { comm: owner, kind } = self;
        // Neighbours do not wait for other ranks, as they would to form the shadow.
        let needs_no_shadow =
            matches!(kind, Kind::Neighbours(_)) || owner.members()?.group.size() == 1;
        if let Some(comm) = if needs_no_shadow { Some(owner.clone()) } else { owner.ready_shadow() }
        {
            return Self { comm, kind }.begin(owner).map(Request::from);
        }
        let started = owner.clone().on_shadow(|comm| Self { comm, kind }.launch());
        Ok(Request::of_task(owner, async { started.await??.await }))
    }

    /// Ranks may start their persistent collectives in different orders, so each gets a communicator of its own.
    #[inline(never)]
    pub fn persist(self, _hints: Info) -> Result<Request> {
        let owner = self.comm;
        let own = Self { comm: owner.duplicate()?, kind: self.kind };
        let mut dependants = owner.dependants.borrow_mut();
        dependants.retain(|dependant| dependant.strong_count() > 0);
        dependants.push(Rc::downgrade(&own.comm));
        drop(dependants);
        Ok(Request::persistent(owner.clone(), move || own.clone().begin(owner.clone())))
    }
}
