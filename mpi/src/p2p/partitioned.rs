//! Partitioned sends and receives. The partitions travel as one message, once all of them are ready.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    rc::Rc,
};

use super::{
    Role,
    partner::{Partner, Purpose},
};
use crate::{
    abi::{
        arguments::{Address, Numbers},
        constants::*,
    },
    comm::Comm,
    datatype::Datatype,
    engine::{tasks::Latch, waiting},
    error::{Error, Result, ensure},
    info::Info,
    memory::Memory,
    request::{self, Activity, Request},
};

pub struct Partitions {
    role: Role,
    /// For each, whether the program has marked it in this round. All are, while a send is inactive.
    are_ready: RefCell<Vec<bool>>,
    missing: Cell<usize>,
    all_ready: RefCell<Rc<Latch>>,
}

impl Partitions {
    fn check(&self, role: Role, partition: i32) -> Result<usize> {
        ensure!(
            self.role == role,
            ERR_REQUEST,
            "the request is for the other end of a partitioned message"
        );
        let count = self.are_ready.borrow().len();
        ensure!(
            (partition as usize) < count,
            ERR_ARG,
            "there is no partition {partition} among {count}"
        );
        Ok(partition as usize)
    }

    /// Returns what tells that all have been marked again.
    fn restart(&self) -> Rc<Latch> {
        self.are_ready.borrow_mut().fill(false);
        self.missing.set(self.are_ready.borrow().len());
        let all_ready = Rc::new(Latch::default());
        if self.missing.get() == 0 {
            all_ready.open();
        }
        self.all_ready.replace(all_ready.clone());
        all_ready
    }

    fn mark(&self, partition: i32) -> Result<()> {
        let index = self.check(Role::Send, partition)?;
        let was_ready = std::mem::replace(&mut self.are_ready.borrow_mut()[index], true);
        ensure!(
            !was_ready,
            ERR_REQUEST,
            "partition {partition} is already marked, or the request has not been started"
        );
        self.missing.update(|missing| missing - 1);
        if self.missing.get() == 0 {
            self.all_ready.borrow().open();
        }
        Ok(())
    }
}

/// A send and a receive belong together if each was the same in the order of those with that partner and tag.
fn init(
    role: Role,
    memory: Memory,
    partitions: i32,
    partner: Partner,
    tag: i32,
) -> Result<Request> {
    let comm = partner.comm.clone();
    let key = (role, partner.rank, super::check_tag(tag)?);
    let number = *comm
        .partitioned
        .borrow_mut()
        .entry(key)
        .and_modify(|count| *count = count.wrapping_add(1))
        .or_default();
    let tag = Purpose::Partitioned.tag(number, tag);
    let are_ready = vec![true; partitions as usize].into();
    let partitions = Rc::new(Partitions {
        role,
        are_ready,
        missing: Cell::new(0),
        all_ready: RefCell::default(),
    });
    let state = partitions.clone();
    let start = move || {
        let partner = partner.clone();
        if role == Role::Receive {
            return partner.receive(tag.into(), &memory).map(Activity::Message);
        }
        let all_ready = state.restart();
        let memory = memory.clone();
        Ok(Activity::task(partner.comm.clone(), async move {
            poll_fn(|cx| all_ready.poll(cx)).await;
            partner.send(tag, &memory)?.await.into_result().map(drop)
        }))
    };
    Ok(Request::persistent(comm, start).with_partitions(partitions))
}

fn whole(address: Address, partitions: i32, each: i64, datatype: Rc<Datatype>) -> Result<Memory> {
    ensure!(partitions >= 0, ERR_ARG, "there cannot be {partitions} partitions");
    Memory::new(
        address,
        if each < 0 { each } else { each.saturating_mul(partitions.into()) },
        datatype,
    )
}

#[expect(clippy::too_many_arguments, reason = "they are the standard's")]
pub fn psend_init(
    address: Address,
    partitions: i32,
    each: i64,
    datatype: Rc<Datatype>,
    rank: i32,
    tag: i32,
    comm: Rc<Comm>,
    _: Info,
) -> Result<Request> {
    init(
        Role::Send,
        whole(address, partitions, each, datatype)?,
        partitions,
        Partner::destination(comm, rank)?,
        tag,
    )
}

#[expect(clippy::too_many_arguments, reason = "they are the standard's")]
pub fn precv_init(
    address: Address,
    partitions: i32,
    each: i64,
    datatype: Rc<Datatype>,
    rank: i32,
    tag: i32,
    comm: Rc<Comm>,
    _: Info,
) -> Result<Request> {
    init(
        Role::Receive,
        whole(address, partitions, each, datatype)?,
        partitions,
        Partner::destination(comm, rank)?,
        tag,
    )
}

fn with_partitions(request: i32, work: impl FnOnce(&Partitions) -> Result<()>) -> Result<()> {
    let (partitions, comm) = request::partitions_of(request)?
        .ok_or_else(|| Error::new(ERR_REQUEST, "the request is not a partitioned one"))?;
    work(&partitions).map_err(|error| comm.claim(error))
}

fn mark(request: i32, chosen: impl IntoIterator<Item = i32>) -> Result<()> {
    with_partitions(request, |partitions| {
        chosen.into_iter().try_for_each(|partition| partitions.mark(partition))
    })?;
    waiting::poll();
    Ok(())
}

pub fn pready(partition: i32, request: i32) -> Result<()> {
    mark(request, [partition])
}

pub fn pready_range(low: i32, high: i32, request: i32) -> Result<()> {
    mark(request, low..=high)
}

pub fn pready_list(len: i32, partitions: Numbers, request: i32) -> Result<()> {
    mark(request, partitions.read_ints(len)?)
}

pub fn parrived(request: i32, partition: i32) -> Result<bool> {
    if request != REQUEST_NULL {
        with_partitions(request, |partitions| {
            partitions.check(Role::Receive, partition).map(drop)
        })?;
    }
    request::completion::has_ended(request)
}
