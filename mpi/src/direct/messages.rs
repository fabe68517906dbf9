//! Standard sends, and receives.

use std::rc::Rc;

use matchwire::{Channel, Op, Peer, RawBuf, action};

use super::Done;
use crate::{
    abi::{arguments::Place, constants::*, statuses::Statuses},
    comm::Comm,
    engine::{endpoint_if_open, waiting},
    error::Result,
    handle::Object,
    memory::{Buffer, Plain},
    p2p::{
        self, MAX_TAG, Mode, Role,
        partner::{Purpose, Tags},
        silent::SilentMessage,
    },
    request::{self, status::Status, table},
};

/// Where a message goes to, or may come from.
#[derive(Clone, Copy)]
struct Route<'a> {
    comm: &'a Rc<Comm>,
    peer: Peer,
    channel: Channel,
    rank: i32,
    tag: i32,
}

/// Whether a call names one rank and one tag. Most do, and are compiled apart from the rest.
#[inline(always)]
fn is_exact(rank: i32, tag: i32) -> bool {
    rank >= 0 && (0..=MAX_TAG).contains(&tag)
}

impl<'a> Route<'a> {
    #[inline(always)]
    fn new(role: Role, rank: i32, tag: i32, comm: &'a Rc<Comm>) -> Option<Self> {
        let takes_any = role == Role::Receive;
        let members = comm.members_if_made()?;
        if !((0..=MAX_TAG).contains(&tag) || takes_any && tag == ANY_TAG) {
            return None;
        }
        let peer = if rank >= 0 {
            members.find_peer(rank)?
        } else if rank == PROC_NULL || takes_any && rank == ANY_SOURCE {
            Peer::NULL
        } else {
            return None;
        };
        Some(Self { comm, peer, channel: members.channel, rank, tag })
    }

    #[inline(always)]
    fn send(self, source: Plain) -> Op<action::Send, RawBuf> {
        Op::send(self.peer, Purpose::Program.tag(0, self.tag), source.raw()).channel(self.channel)
    }

    #[inline(always)]
    fn recv(self, sink: Plain) -> Op<action::Recv, RawBuf> {
        let tags =
            if self.tag == ANY_TAG { Tags::ANY } else { Purpose::Program.tag(0, self.tag).into() };
        let source = (self.rank != ANY_SOURCE).then_some(self.peer);
        Op::recv(tags.selector(self.channel, source), sink.raw())
    }

    #[inline(always)]
    fn start(self, role: Role, bytes: Plain) -> Option<SilentMessage> {
        let started = match role {
            Role::Send => endpoint_if_open()?.post_silently(self.send(bytes).queued()),
            Role::Receive => endpoint_if_open()?.post_silently(self.recv(bytes)),
        };
        Some(SilentMessage { op: started.ok()?, comm: self.comm.clone(), rank: self.rank, role })
    }
}

#[inline(always)]
fn with_route<T>(
    role: Role,
    rank: i32,
    tag: i32,
    comm: i32,
    work: impl FnOnce(Route<'_>) -> Option<T>,
) -> Option<T> {
    Comm::find(
        comm,
        #[inline(always)]
        |comm| work(Route::new(role, rank, tag, comm)?),
    )
}

#[inline(always)]
fn send_at_once(source: Plain, rank: i32, tag: i32, comm: i32) -> Option<()> {
    with_route(
        Role::Send,
        rank,
        tag,
        comm,
        #[inline(always)]
        |route| endpoint_if_open()?.try_at_once(route.send(source)).map(drop),
    )
}

/// `start` and `start_and_wait` fall back to the general path themselves, so callers need not keep the `Buffer`.
#[inline(never)]
fn start(role: Role, bytes: Plain, rank: i32, tag: i32, comm: i32, request: Place) -> Result<()> {
    let buffer = bytes.buffer();
    request.set(REQUEST_NULL);
    request.set(match with_route(role, rank, tag, comm, |route| route.start(role, bytes)) {
        Some(message) => table::insert_silent(message),
        None if role == Role::Send => {
            p2p::isend(Mode::Standard, buffer, rank, tag, Comm::from_handle(comm)?)?
        }
        None => p2p::irecv(buffer, rank, tag, Comm::from_handle(comm)?)?.into_handle(),
    });
    Ok(())
}

#[inline(never)]
fn start_and_wait(
    role: Role,
    bytes: Plain,
    rank: i32,
    tag: i32,
    comm: i32,
    status: Statuses,
) -> Result<()> {
    let buffer = bytes.buffer();
    match with_route(role, rank, tag, comm, |route| route.start(role, bytes)) {
        Some(message) => message.wait(status),
        None if role == Role::Send => {
            p2p::send(Mode::Standard, buffer, rank, tag, Comm::from_handle(comm)?)
        }
        None => p2p::recv(buffer, rank, tag, Comm::from_handle(comm)?, status),
    }
}

#[inline(always)]
pub fn send(buffer: Buffer, rank: i32, tag: i32, comm: i32) -> Done {
    let source = buffer.plain()?;
    if send_at_once(source, rank, tag, comm).is_some() {
        return Some(Ok(()));
    }
    std::hint::cold_path();
    Some(start_and_wait(Role::Send, source, rank, tag, comm, Statuses::IGNORED))
}

#[inline(always)]
pub fn isend(buffer: Buffer, rank: i32, tag: i32, comm: i32, request: Place) -> Done {
    let source = buffer.plain()?;
    if send_at_once(source, rank, tag, comm).is_some() {
        request.set(request::COMPLETED);
        return Some(Ok(()));
    }
    std::hint::cold_path();
    Some(start(Role::Send, source, rank, tag, comm, request))
}

#[inline(always)]
fn receive_at_once(sink: Plain, rank: i32, tag: i32, comm: i32, status: Statuses) -> Option<()> {
    with_route(
        Role::Receive,
        rank,
        tag,
        comm,
        #[inline(always)]
        |route| {
            let envelope = endpoint_if_open()?.try_at_once(route.recv(sink))?;
            if !status.is_ignored() {
                status.set(Status::of_message(route.comm, rank, &envelope));
            }
            Some(())
        },
    )
}

#[inline(never)]
fn receive_any_at_once(
    sink: Plain,
    rank: i32,
    tag: i32,
    comm: i32,
    status: Statuses,
) -> Option<()> {
    receive_at_once(sink, rank, tag, comm, status)
}

#[inline(always)]
fn receive(sink: Plain, rank: i32, tag: i32, comm: i32, status: Statuses) -> Result<()> {
    let received = if is_exact(rank, tag) {
        receive_at_once(sink, rank, tag, comm, status)
    } else {
        std::hint::cold_path();
        receive_any_at_once(sink, rank, tag, comm, status)
    };
    if received.is_some() {
        return Ok(());
    }
    std::hint::cold_path();
    start_and_wait(Role::Receive, sink, rank, tag, comm, status)
}

#[inline(always)]
pub fn recv(buffer: Buffer, rank: i32, tag: i32, comm: i32, status: Statuses) -> Done {
    Some(receive(buffer.plain().filter(|_| !status.is_null())?, rank, tag, comm, status))
}

#[inline(always)]
pub fn irecv(buffer: Buffer, rank: i32, tag: i32, comm: i32, request: Place) -> Done {
    let sink = buffer.plain()?;
    if is_exact(rank, tag)
        && let Some(message) = with_route(
            Role::Receive,
            rank,
            tag,
            comm,
            #[inline(always)]
            |route| route.start(Role::Receive, sink),
        )
    {
        request.set(table::insert_silent(message));
        return Some(Ok(()));
    }
    std::hint::cold_path();
    Some(start(Role::Receive, sink, rank, tag, comm, request))
}

/// For a send that is done at once.
#[inline(always)]
#[expect(clippy::too_many_arguments, reason = "they are the standard's")]
pub fn sendrecv(
    source: Buffer,
    to: i32,
    tag: i32,
    sink: Buffer,
    from: i32,
    tags: i32,
    comm: i32,
    status: Statuses,
) -> Done {
    let bytes = sink.plain().filter(|_| !status.is_null())?;
    with_route(Role::Receive, from, tags, comm, |_| Some(()))?;
    send_at_once(source.plain()?, to, tag, comm)?;
    Some(receive(bytes, from, tags, comm, status))
}

#[inline(always)]
pub fn wait(request: Place, status: Statuses) -> Done {
    (!status.is_null() && table::conclude_directly([request], status, true) == 1).then_some(Ok(()))
}

/// For the request of a direct path that has succeeded by the time of one poll.
#[inline(always)]
pub fn test(request: Place, flag: Place, status: Statuses) -> Done {
    if status.is_null() || !table::is_direct(request.handle()) {
        return None;
    }
    let conclude = || table::conclude_directly([request], status, false) == 1;
    if !conclude() {
        waiting::poll();
        conclude().then_some(())?;
    }
    flag.set(true);
    Some(Ok(()))
}
