//! Buffered sends. A message is copied to scratch, and the attached buffer's size only limits how much may be waiting.

use std::{
    cell::{Cell, OnceCell},
    rc::Rc,
};

use super::{
    partner::Partner,
    unattended::{Sends, UNATTENDED},
};
use crate::{
    abi::{arguments::Address, constants::*},
    comm::Comm,
    engine::{lock::Global, tasks, waiting},
    error::{Error, Result, ensure},
    handle::Object,
    job::session::Session,
    memory::Memory,
    request::{Activity, Request, status::Outcome},
};

#[derive(Clone, Copy)]
struct Attachment {
    address: isize,
    size: i64,
}

#[derive(Default)]
pub struct SendBuffer {
    attachment: Cell<Option<Attachment>>,
    used: Cell<usize>,
    pub sends: Sends,
}

/// What can have a buffer.
pub trait Owner {
    fn buffer(&self) -> Rc<SendBuffer>;
}

pub struct Process;

impl Owner for Process {
    fn buffer(&self) -> Rc<SendBuffer> {
        static BUFFER: Global<OnceCell<Rc<SendBuffer>>> = Global::new(OnceCell::new());
        BUFFER.get_or_init(Rc::default).clone()
    }
}

impl Owner for Rc<Comm> {
    fn buffer(&self) -> Rc<SendBuffer> {
        self.send_buffer.clone()
    }
}

impl Owner for Rc<Session> {
    fn buffer(&self) -> Rc<SendBuffer> {
        self.send_buffer.clone()
    }
}

impl SendBuffer {
    fn has_room_for(&self, len: usize) -> bool {
        let has_room = |attachment: Attachment| {
            attachment.address == BUFFER_AUTOMATIC
                || (self.used.get() + len) as i64 <= attachment.size
        };
        self.attachment.get().is_some_and(has_room)
    }
}

/// The communicator's own buffer, or else the process's, or else a session's.
fn buffer_for(comm: &Rc<Comm>) -> Result<Rc<SendBuffer>> {
    let of_sessions = std::iter::once_with(|| Session::table().objects())
        .flatten()
        .map(|session| session.buffer());
    let mut buffers = [comm.buffer(), Process.buffer()].into_iter().chain(of_sessions);
    buffers
        .find(|buffer| buffer.attachment.get().is_some())
        .ok_or_else(|| Error::new(ERR_BUFFER, "no buffer has been attached"))
}

#[inline(never)]
pub fn send(partner: Partner, tag: u64, memory: &Memory) -> Result<()> {
    if partner.rank == PROC_NULL {
        return Ok(());
    }
    let buffer = buffer_for(&partner.comm)?;
    let len = memory.len();
    waiting::poll();
    ensure!(
        buffer.has_room_for(len),
        ERR_BUFFER,
        "the attached buffer has no room for {len} bytes, with {} waiting to be sent",
        buffer.used.get()
    );
    let comm = partner.comm.handle().get();
    let message = partner.send(tag, &memory.packed()?)?;
    buffer.used.update(|used| used + len);
    tasks::spawn(async move {
        UNATTENDED.track(comm, buffer.sends.attend(message)).await;
        buffer.used.update(|used| used - len);
    });
    Ok(())
}

pub fn attach(owner: impl Owner, address: Address, size: i64) -> Result<()> {
    let buffer = owner.buffer();
    let size = if address.bits() == BUFFER_AUTOMATIC { 0 } else { size };
    ensure!(size >= 0, ERR_ARG, "a buffer cannot have {size} bytes");
    ensure!(buffer.attachment.get().is_none(), ERR_BUFFER, "a buffer is already attached");
    buffer.attachment.set(Some(Attachment { address: address.bits(), size }));
    Ok(())
}

pub fn detach(owner: impl Owner) -> Result<(isize, i64)> {
    let buffer = owner.buffer();
    flush(owner)?;
    Ok(buffer.attachment.take().map_or((0, 0), |Attachment { address, size }| (address, size)))
}

pub fn flush(owner: impl Owner) -> Result<()> {
    owner.buffer().sends.wait()
}

pub fn iflush(owner: impl Owner) -> Result<Request> {
    let buffer = owner.buffer();
    Ok(Activity::Task(tasks::spawn(async move { Outcome::from(buffer.sends.flush().await) }))
        .into())
}
