//! Sends that the program does not wait for one by one: buffered ones, and those whose requests it has freed.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    future::poll_fn,
    rc::Rc,
};

use super::message::Message;
use crate::{
    comm::Comm,
    engine::{lock::Global, tasks::Latch, waiting::block_on},
    error::{Error, Result},
    handle::Object,
};

/// All the unattended sends, which must end before the process finalizes.
pub static UNATTENDED: Global<Sends> = Global::new(Sends::new());

/// Whether the program is blocked until some have ended.
pub static IS_AWAITED: Global<Cell<bool>> = Global::new(Cell::new(false));

#[derive(Default)]
pub struct Sends {
    started: Cell<u64>,
    /// By their number, with the handle of their communicator.
    open: RefCell<BTreeMap<u64, (i32, Rc<Latch>)>>,
    /// The first that no call has reported.
    failure: RefCell<Option<Error>>,
}

impl Sends {
    pub const fn new() -> Self {
        Self {
            started: Cell::new(0),
            open: RefCell::new(BTreeMap::new()),
            failure: RefCell::new(None),
        }
    }

    /// Counts a send among these until it has ended.
    pub async fn track<T>(&self, comm: i32, send: impl Future<Output = T>) -> T {
        let number = self.started.replace(self.started.get() + 1);
        let ended = Rc::new(Latch::default());
        self.open.borrow_mut().insert(number, (comm, ended.clone()));
        let outcome = send.await;
        self.open.borrow_mut().remove(&number);
        ended.open();
        outcome
    }

    /// Tracks a send until it has ended, and keeps its failure for the next flush, unless an earlier one is kept.
    pub async fn attend(&self, message: Message) {
        if let Some(error) = self.track(message.partner.comm.handle().get(), message).await.error {
            self.failure.borrow_mut().get_or_insert(error);
        }
    }

    async fn flush_some(&self, is_chosen: impl Fn(i32) -> bool) -> Result<()> {
        let chosen = Vec::from_iter(
            self.open
                .borrow()
                .values()
                .filter(|(comm, _)| is_chosen(*comm))
                .map(|(_, ended)| ended.clone()),
        );
        for ended in chosen {
            poll_fn(|cx| ended.poll(cx)).await;
        }
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Waits for the sends that have started.
    pub async fn flush(&self) -> Result<()> {
        self.flush_some(|_| true).await
    }

    /// Blocks until the sends that have started have ended. Meanwhile the program cannot receive those that it has sent
    /// to itself.
    pub fn wait(&self) -> Result<()> {
        IS_AWAITED.set(true);
        let flushed = block_on(self.flush());
        IS_AWAITED.set(false);
        flushed
    }

    pub async fn flush_those_on(&self, comm: &Comm) -> Result<()> {
        self.flush_some(|handle| handle == comm.handle().get()).await
    }
}
