//! The owner's side of an emulated access.
//!
//! A request is done only when there is room for its reply, so that nothing is ever held but the
//! requests themselves, which the window bounds.

use super::{
    access::Verb,
    key::Denial,
    native,
    site::{Locker, Obstacle, Site},
    wire::{self, WINDOW},
};
use crate::{
    Peer,
    engine::Engine,
    memory::{Cursor, Run, Shape, Span, copy},
    protocol::{
        Fault, Frame, Header, Kind, LAST,
        transmit::{self, Blocked},
    },
};

pub(crate) struct Request {
    key: u64,
    operation: u64,
    verb: Verb,
    end: u64,
    len: usize,
    runs: Vec<Run>,
    cursor: Cursor,
    /// A copy of the frame's bytes, if it has had to wait.
    operands: Vec<u8>,
}

pub(crate) fn arrived(e: &mut Engine, mut frame: Frame) -> Result<(), Fault> {
    let (origin, [_, key, operation]) = (frame.peer, frame.header.0);
    let spare = e.rma.spare_requests.pop().map(|spare| (spare.runs, spare.operands));
    let (mut runs, operands) = spare.unwrap_or_default();
    let (verb, end, len) = wire::parse(&mut frame, &mut runs)?;
    let mut request =
        Request { key, operation, verb, end, len, runs, cursor: Cursor::default(), operands };
    let (waiting, bytes) = (e.peers.open_link(origin).outbox.requests.len(), frame.payload);
    if waiting == WINDOW {
        return Err(Fault("it sent more one-sided requests than the window allows"));
    }
    // SAFETY: a frame's payload is readable, and `parse` has checked its length.
    if waiting == 0 && unsafe { serve(e, origin, &mut request, bytes.ptr) }.is_ok() {
        recycle(e, request);
        return Ok(());
    }
    request.operands.resize(bytes.len, 0);
    // SAFETY: as above.
    unsafe { copy(bytes.ptr, request.operands.as_mut_ptr(), bytes.len) };
    e.peers.open_link(origin).outbox.requests.push_back(request);
    transmit::flush(e, origin);
    Ok(())
}

fn recycle(e: &mut Engine, request: Request) {
    if e.rma.spare_requests.len() < WINDOW {
        e.rma.spare_requests.push(request);
    }
}

/// Serves the requests that have had to wait. `moved` is set if any ends.
pub(crate) fn flush(e: &mut Engine, origin: Peer, moved: &mut bool) -> Result<(), Blocked> {
    while let Some(mut request) = e.peers.open_link(origin).outbox.requests.pop_front() {
        let operands = request.operands.as_ptr();
        // SAFETY: they are the request's own.
        if let Err(blocked) = unsafe { serve(e, origin, &mut request, operands) } {
            e.peers.open_link(origin).outbox.requests.push_front(request);
            return Err(blocked);
        }
        recycle(e, request);
        *moved = true;
    }
    Ok(())
}

fn admit(e: &mut Engine, origin: Peer, request: &Request) -> Result<Site, Denial> {
    let grant = e.rma.grants.valid.get(&request.key).ok_or(Denial::Revoked)?;
    let (terms, runs) = (&grant.terms, request.runs.iter());
    terms.allow(&request.verb)?;
    let (starts, lengths) = runs.fold((0, 0), |(starts, lengths), run| {
        (starts | run.start.wrapping_add(terms.skew.into()) | run.stride, lengths | run.block)
    });
    match () {
        _ if terms.sharing.node_only && e.peers.open_link(origin).lane.is_none() => {
            Err(Denial::NodeOnly)
        }
        _ if request.end > terms.len as u64 => Err(Denial::OutOfRange),
        _ if !request.verb.is_aligned(starts, lengths) => Err(Denial::Misaligned),
        _ => Ok(grant.site),
    }
}

/// Does what is left of a request, and replies.
///
/// # Safety
///
/// `operands` must hold all the bytes that the request sent.
unsafe fn serve(
    e: &mut Engine,
    origin: Peer,
    request: &mut Request,
    operands: *const u8,
) -> Result<(), Blocked> {
    let mut admitted = admit(e, origin, request);
    if let (Ok(_), Verb::Atomic(update)) = (admitted, request.verb)
        && e.rma.grants.valid[&request.key].terms.by_device
    {
        e.net.reserve(e.peers.open_link(origin), 8).ok_or(Blocked::Room)?;
        // SAFETY: an atomic that a device does has an operand of one word.
        let operand = unsafe { operands.cast::<u64>().read_unaligned() };
        match native::update_own(e, request.key, request.runs[0].start, &update, operand) {
            Ok(old) => {
                let header = Header::new(Kind::Reply, request.operation, 0).flag(LAST, true);
                return transmit::put_fields(
                    &mut e.net,
                    e.peers.open_link(origin),
                    header,
                    &[old.to_le()],
                );
            }
            Err(denial) => admitted = Err(denial),
        }
    }
    let (link, verb) = (e.peers.open_link(origin), &request.verb);
    loop {
        let (done, left) = (request.cursor.done, request.len - request.cursor.done);
        let fetches = verb.fetches() && admitted.is_ok();
        let mut room = e.net.reserve(link, if fetches { left } else { 0 }).ok_or(Blocked::Room)?;
        room.bytes.len -= room.bytes.len % verb.unit();
        if let Ok(site) = admitted {
            let shape = Shape::Runs(request.runs.as_ptr(), request.runs.len());
            let (target, locker) = (
                Span { ptr: site.base, len: request.len, shape },
                Locker::owner(e.net.hub.graves()),
            );
            let (local, len) = (
                (operands.wrapping_add(done), room.bytes.ptr),
                if fetches { room.bytes.len } else { left },
            );
            // SAFETY: the runs end within the key's range and are aligned, and the grant keeps the
            // site alive. The room takes whatever is fetched.
            match unsafe { site.step(locker, verb, (&target, &mut request.cursor), local, len) } {
                Ok(()) => {}
                Err(Obstacle::Poisoned) => (admitted, room.bytes.len) = (Err(Denial::Poisoned), 0),
                Err(Obstacle::Busy) => {
                    e.rma.polls = true;
                    return Err(Blocked::Room);
                }
            }
        }
        let is_last = admitted.is_err() || request.cursor.done == request.len;
        let status = admitted.err().map_or(0, |denial| denial as u64);
        e.net.commit(
            link,
            room,
            Header::new(Kind::Reply, request.operation, status).flag(LAST, is_last),
        );
        if is_last {
            return Ok(());
        }
    }
}
