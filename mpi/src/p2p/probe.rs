//! Probes, and the messages that a matched probe has claimed.

use std::{cell::RefCell, rc::Rc, task::Poll};

use matchwire::{Claim, Endpoint, Match, Op};

use super::{
    message::Message,
    partner::{Partner, Tags},
};
use crate::{
    abi::{arguments::Place, constants::*, statuses::Statuses},
    comm::Comm,
    engine::{
        self,
        transfer::Transfer,
        waiting::{self, Stall, block_on},
    },
    error::{Error, Result},
    handle::{Handle, Object, object},
    memory::{Buffer, with_exposed},
    request::{Activity, Request, status::Status},
};

pub struct Claimed {
    handle: Handle<Self>,
    claim: RefCell<Option<Claim>>,
    partner: Partner,
}

// Its null handle is a request's, so it has a kind of its own.
object!(Claimed, "message", MESSAGE_NULL, ERR_REQUEST, const KIND: i32 = 0x2800_0000;);

type Look<T> = fn(&mut Endpoint, Match) -> matchwire::Result<Option<T>>;

/// Looks for a message once, or until there is one.
fn find<T>(partner: &Partner, tag: i32, waits: bool, look: Look<T>) -> Result<Option<T>> {
    let selector = partner.selector(Tags::of_program(tag)?)?;
    let look = || Ok::<_, Error>(look(&mut *engine::endpoint()?, selector)?);
    if !waits {
        waiting::poll();
        let found = look()?;
        return if found.is_some() {
            Ok(found)
        } else {
            partner.check_sources(false).map(|()| None)
        };
    }
    let mut stall = Stall::new();
    waiting::wait_for(|cx| {
        // These make progress, and so come before the look.
        let has_stalled = stall.is_due();
        let failure = partner
            .check_sources(has_stalled)
            .err()
            .or_else(|| has_stalled.then(|| partner.reason_to_give_up())?);
        match (look(), failure) {
            (Ok(None), None) => {
                waiting::watch(cx);
                Poll::Pending
            }
            (Ok(None), Some(error)) => Poll::Ready(Err(error)),
            (found, _) => Poll::Ready(found),
        }
    })
}

fn peek(rank: i32, tag: i32, comm: Rc<Comm>, status: Statuses, waits: bool) -> Result<bool> {
    status.check()?;
    let partner = Partner::source(comm, rank)?;
    let found = find(&partner, tag, waits, Endpoint::try_probe)?;
    if let Some(envelope) = &found {
        status.set(partner.status(envelope));
    }
    Ok(found.is_some())
}

pub fn probe(rank: i32, tag: i32, comm: Rc<Comm>, status: Statuses) -> Result<()> {
    peek(rank, tag, comm, status, true).map(drop)
}

pub fn iprobe(rank: i32, tag: i32, comm: Rc<Comm>, status: Statuses) -> Result<bool> {
    peek(rank, tag, comm, status, false)
}

fn claim(rank: i32, tag: i32, comm: Rc<Comm>, status: Statuses, waits: bool) -> Result<i32> {
    status.check()?;
    let partner = Partner::source(comm, rank)?;
    let Some(claim) = find(&partner, tag, waits, Endpoint::try_claim)? else {
        return Ok(MESSAGE_NULL);
    };
    status.set(partner.status(&claim.envelope()));
    if rank == PROC_NULL {
        return Ok(MESSAGE_NO_PROC);
    }
    let partner =
        Partner::destination(partner.comm.clone(), partner.status(&claim.envelope()).source)?;
    Ok(Rc::new(Claimed { handle: Handle::new(), claim: Some(claim).into(), partner }).into_handle())
}

pub fn mprobe(rank: i32, tag: i32, comm: Rc<Comm>, status: Statuses) -> Result<i32> {
    claim(rank, tag, comm, status, true)
}

pub fn improbe(rank: i32, tag: i32, comm: Rc<Comm>, status: Statuses) -> Result<(bool, i32)> {
    claim(rank, tag, comm, status, false).map(|message| (message != MESSAGE_NULL, message))
}

/// Nothing, for the message of `MPI_PROC_NULL`.
fn receive(buffer: Buffer, place: Place) -> Result<Option<Message>> {
    if place.handle() == MESSAGE_NO_PROC {
        place.set(MESSAGE_NULL);
        return Ok(None);
    }
    let claimed = Claimed::from_handle(place.handle())?;
    let memory = buffer.memory().map_err(|error| claimed.partner.comm.claim(error))?;
    let take = || claimed.claim.take().expect("its handle is freed when it is received");
    let transfer =
        with_exposed!(memory, |sink| Transfer::start(Op::recv_claimed(take(), sink), false))?;
    claimed.free(place);
    Ok(Some(Message::received(transfer, claimed.partner.clone())))
}

pub fn mrecv(buffer: Buffer, place: Place, status: Statuses) -> Result<()> {
    status.check()?;
    let Some(mut message) = receive(buffer, place)? else {
        status.set(Status::OF_NO_PROCESS);
        return Ok(());
    };
    block_on(&mut message).store(status).map_err(|error| message.partner.comm.claim(error))
}

pub fn imrecv(buffer: Buffer, place: Place) -> Result<Request> {
    Ok(receive(buffer, place)?
        .map_or(Activity::Done(Status::OF_NO_PROCESS.into()), Activity::Message)
        .into())
}
