//! The messages of one collective.
//!
//! After a failure a rank still takes all its steps, and its messages carry the error's class. So no rank waits for
//! one that has given up, and each that depends on the failure learns of it.

use std::{cell::RefCell, rc::Rc};

use matchwire::Level;

use crate::{
    comm::Comm,
    error::{Error, Result},
    memory::Memory,
    p2p::{
        Role,
        message::Message,
        partner::{Partner, Purpose},
    },
};

#[derive(Clone, Copy)]
pub enum Whom {
    /// A rank of this process's side.
    Local(usize),
    Remote(usize),
    /// A rank as the program names it, on the edge with this label.
    Neighbour(i32, i32),
}

pub struct Team {
    comm: Rc<Comm>,
    number: u32,
    pub rank: usize,
    pub size: usize,
    pub remote_size: usize,
    is_inter: bool,
    failure: RefCell<Option<Error>>,
}

impl Team {
    pub fn new(comm: Rc<Comm>, is_blocking: bool) -> Result<Self> {
        let members = comm.members()?;
        let count =
            if is_blocking { &comm.blocking_collectives } else { &comm.nonblocking_collectives };
        Ok(Self {
            number: count.replace(count.get().wrapping_add(1)) << 1 | u32::from(is_blocking),
            rank: members.rank,
            size: members.size(),
            remote_size: members.remote_size(),
            is_inter: members.is_inter(),
            failure: RefCell::default(),
            comm,
        })
    }

    pub fn is_inter(&self) -> bool {
        self.is_inter
    }

    pub fn has_failed(&self) -> bool {
        self.failure.borrow().is_some()
    }

    pub fn into_result(self) -> Result<()> {
        self.failure.into_inner().map_or(Ok(()), Err)
    }

    fn address(&self, whom: Whom) -> Result<(Partner, u64)> {
        let comm = self.comm.clone();
        let (partner, label) = match whom {
            Whom::Local(rank) => (Partner::local(comm, rank)?, 0),
            Whom::Remote(rank) => (Partner::destination(comm, rank as i32)?, 0),
            Whom::Neighbour(rank, label) => (Partner::destination(comm, rank)?, label),
        };
        Ok((partner, Purpose::Collective.tag(self.number, label)))
    }

    pub fn start_send(&self, whom: Whom, memory: &Memory) -> Result<Message> {
        let (partner, tag) = self.address(whom)?;
        let class = self.failure.borrow().as_ref().map_or(0, Error::class);
        partner.send_with(tag, class as u64, memory, Level::Reusable)
    }

    pub fn start_receive(&self, whom: Whom, memory: &Memory) -> Result<Message> {
        let (partner, tag) = self.address(whom)?;
        partner.receive(tag.into(), memory)
    }

    /// Starts all the messages, and then waits for them.
    pub async fn finish(&self, messages: impl IntoIterator<Item = Result<Message>>) {
        for message in Vec::from_iter(messages) {
            let error = match message {
                Err(error) => Some(error),
                Ok(mut message) => (&mut message).await.error.or_else(|| {
                    let class = Some(message.data() as i32)
                        .filter(|&class| class != 0 && message.role == Role::Receive)?;
                    Some(Error::new(class, "the collective has failed on another rank"))
                }),
            };
            let mut failure = self.failure.borrow_mut();
            *failure = failure.take().or(error);
        }
    }

    pub async fn send(&self, whom: Whom, memory: &Memory) {
        self.finish([self.start_send(whom, memory)]).await;
    }

    pub async fn receive(&self, whom: Whom, memory: &Memory) {
        self.finish([self.start_receive(whom, memory)]).await;
    }

    pub async fn swap(&self, whom: Whom, source: &Memory, sink: &Memory) {
        self.finish([self.start_receive(whom, sink), self.start_send(whom, source)]).await;
    }
}
