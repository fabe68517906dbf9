//! Sends and receives.

pub mod buffered;
pub mod message;
pub mod partitioned;
pub mod partner;
pub mod probe;
pub mod silent;
pub mod unattended;

use std::{
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    task::{Poll, ready},
};

use matchwire::Level;
use message::Message;
use partner::{Partner, Purpose, Tags};

use crate::{
    abi::{constants::*, statuses::Statuses},
    comm::Comm,
    engine::{tasks::Latch, transfer::Transfer, waiting::block_on},
    error::{Result, ensure},
    memory::{Buffer, Memory},
    request::{self, Activity, Request, status::Outcome},
};

pub const MAX_TAG: i32 = (1 << 30) - 1;

/// A ready send is a standard one.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Standard,
    Synchronous,
    Buffered,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Send,
    Receive,
}

#[inline(always)]
pub fn check_tag(tag: i32) -> Result<i32> {
    ensure!(
        (0..=MAX_TAG).contains(&tag),
        ERR_TAG,
        "the tag is {tag}, and must be from 0 to {MAX_TAG}"
    );
    Ok(tag)
}

#[inline(always)]
pub fn program_tag(tag: i32) -> Result<u64> {
    Ok(Purpose::Program.tag(0, check_tag(tag)?))
}

/// The message of a send, unless the call has nothing to wait for.
#[inline(always)]
fn start_send(mode: Mode, memory: &Memory, partner: Partner, tag: u64) -> Result<Option<Message>> {
    Ok(match mode {
        Mode::Standard => match partner.start_send(tag, 0, memory, Level::Reusable)? {
            Transfer::Ended(Ok(_)) => None,
            transfer => Some(Message::sent(transfer, partner)),
        },
        Mode::Synchronous => Some(partner.send_with(tag, 0, memory, Level::Matched)?),
        Mode::Buffered => buffered::send(partner, tag, memory).map(|()| None)?,
    })
}

#[inline(never)]
fn wait(message: Message) -> Outcome {
    block_on(message)
}

#[inline]
pub fn send(mode: Mode, buffer: Buffer, rank: i32, tag: i32, comm: Rc<Comm>) -> Result<()> {
    let message =
        start_send(mode, &buffer.memory()?, Partner::destination(comm, rank)?, program_tag(tag)?)?;
    message.map_or(Ok(()), |message| wait(message).into_result().map(drop))
}

#[inline]
pub fn isend(mode: Mode, buffer: Buffer, rank: i32, tag: i32, comm: Rc<Comm>) -> Result<i32> {
    let message =
        start_send(mode, &buffer.memory()?, Partner::destination(comm, rank)?, program_tag(tag)?)?;
    Ok(message.map_or(request::COMPLETED, |message| {
        Request::from(Activity::Message(message)).into_handle()
    }))
}

pub fn send_init(
    mode: Mode,
    buffer: Buffer,
    rank: i32,
    tag: i32,
    comm: Rc<Comm>,
) -> Result<Request> {
    let memory = buffer.memory()?;
    let partner = Partner::destination(comm.clone(), rank)?;
    let tag = program_tag(tag)?;
    Ok(Request::persistent(comm, move || {
        Ok(start_send(mode, &memory, partner.clone(), tag)?
            .map_or(Activity::DONE, Activity::Message))
    }))
}

pub fn recv(buffer: Buffer, rank: i32, tag: i32, comm: Rc<Comm>, status: Statuses) -> Result<()> {
    status.check()?;
    let memory = buffer.memory()?;
    let partner = Partner::source(comm, rank)?;
    match partner.start_receive(Tags::of_program(tag)?, &memory, true)? {
        Transfer::Ended(Ok(envelope)) => {
            status.set(partner.status(&envelope));
            Ok(())
        }
        transfer => wait(Message::received(transfer, partner)).store(status),
    }
}

#[inline]
pub fn irecv(buffer: Buffer, rank: i32, tag: i32, comm: Rc<Comm>) -> Result<Request> {
    let partner = Partner::source(comm, rank)?;
    let transfer = partner.start_receive(Tags::of_program(tag)?, &buffer.memory()?, false)?;
    Ok(Activity::Message(Message::received(transfer, partner)).into())
}

pub fn recv_init(buffer: Buffer, rank: i32, tag: i32, comm: Rc<Comm>) -> Result<Request> {
    let memory = buffer.memory()?;
    let partner = Partner::source(comm.clone(), rank)?;
    let tags = Tags::of_program(tag)?;
    Ok(Request::persistent(comm, move || {
        partner.clone().receive(tags, &memory).map(Activity::Message)
    }))
}

struct RankAndTag {
    rank: i32,
    tag: i32,
}

/// A send and a receive that run together.
struct Exchange {
    source: Memory,
    destination: Partner,
    tag: u64,
    sink: Memory,
    origin: Partner,
    tags: Tags,
}

impl Exchange {
    fn new(
        source: Memory,
        sink: Memory,
        send: RankAndTag,
        receive: RankAndTag,
        comm: Rc<Comm>,
    ) -> Result<Self> {
        Ok(Self {
            source,
            destination: Partner::destination(comm.clone(), send.rank)?,
            tag: program_tag(send.tag)?,
            sink,
            origin: Partner::source(comm, receive.rank)?,
            tags: Tags::of_program(receive.tag)?,
        })
    }

    /// Both are cancelled once `cancel` opens.
    fn start(
        self,
        will_wait: bool,
        mut cancel: Option<Rc<Latch>>,
    ) -> Result<impl Future<Output = Outcome>> {
        let mut send = start_send(Mode::Standard, &self.source, self.destination, self.tag)?;
        let transfer =
            self.origin.start_receive(self.tags, &self.sink, will_wait && send.is_none())?;
        let mut receive = Message::received(transfer, self.origin);
        let mut sent = Outcome::from(Ok(()));
        Ok(poll_fn(move |cx| {
            if cancel.take_if(|cancel| cancel.poll(cx).is_ready()).is_some() {
                // It fails only without an endpoint.
                let _ = send.iter_mut().chain([&mut receive]).try_for_each(Message::cancel);
            }
            if let Some(message) = &mut send {
                sent = ready!(Pin::new(message).poll(cx));
                send = None;
                if let Some(error) = &sent.error {
                    receive.give_up(error.clone());
                }
            }
            let Outcome { mut status, error } = ready!(Pin::new(&mut receive).poll(cx));
            status.is_cancelled |= sent.status.is_cancelled;
            Poll::Ready(Outcome { status, error: sent.error.take().or(error) })
        }))
    }

    fn run(self, status: Statuses) -> Result<()> {
        status.check()?;
        block_on(self.start(true, None)?).store(status)
    }

    fn into_request(self) -> Result<Request> {
        let cancel = Rc::new(Latch::default());
        let activity =
            Activity::task(self.origin.comm.clone(), self.start(false, Some(cancel.clone()))?);
        Ok(Request::from(activity).cancelled_by(cancel))
    }
}

#[expect(clippy::too_many_arguments, reason = "they are the standard's")]
pub fn sendrecv(
    source: Buffer,
    to: i32,
    tag: i32,
    sink: Buffer,
    from: i32,
    tags: i32,
    comm: Rc<Comm>,
    status: Statuses,
) -> Result<()> {
    let send = RankAndTag { rank: to, tag };
    let receive = RankAndTag { rank: from, tag: tags };
    Exchange::new(source.memory()?, sink.memory()?, send, receive, comm)?.run(status)
}

pub fn isendrecv(
    source: Buffer,
    to: i32,
    tag: i32,
    sink: Buffer,
    from: i32,
    tags: i32,
    comm: Rc<Comm>,
) -> Result<Request> {
    let send = RankAndTag { rank: to, tag };
    let receive = RankAndTag { rank: from, tag: tags };
    Exchange::new(source.memory()?, sink.memory()?, send, receive, comm)?.into_request()
}

pub fn sendrecv_replace(
    buffer: Buffer,
    to: i32,
    tag: i32,
    from: i32,
    tags: i32,
    comm: Rc<Comm>,
    status: Statuses,
) -> Result<()> {
    let memory = buffer.memory()?;
    let send = RankAndTag { rank: to, tag };
    let receive = RankAndTag { rank: from, tag: tags };
    Exchange::new(memory.packed()?, memory, send, receive, comm)?.run(status)
}

pub fn isendrecv_replace(
    buffer: Buffer,
    to: i32,
    tag: i32,
    from: i32,
    tags: i32,
    comm: Rc<Comm>,
) -> Result<Request> {
    let memory = buffer.memory()?;
    let send = RankAndTag { rank: to, tag };
    let receive = RankAndTag { rank: from, tag: tags };
    Exchange::new(memory.packed()?, memory, send, receive, comm)?.into_request()
}
