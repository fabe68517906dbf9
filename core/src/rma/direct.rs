//! Accesses that the origin does itself, on its own memory or on an owner's that it has mapped.

use std::sync::atomic::{Ordering, fence};

use super::{
    access::{self, Access, Running, Verb},
    key::Denial,
    site::{HOLD, Locker, Obstacle, Site},
};
use crate::{
    Envelope, Error, ErrorKind, Level,
    engine::{Engine, Net, Peers, State},
    memory::{Bytes, Cursor, Span, copy},
};

enum Hindrance {
    Obstacle(Obstacle),
    Revoked,
    Gone,
    Detached,
}

/// Runs `work` while the key is valid, and keeps its owner from finishing a revocation meanwhile.
#[inline(always)]
fn visit(
    (peers, net): (&mut Peers, &Net),
    attachments: &super::remote::Attachments,
    access: &Access,
    work: impl FnOnce(Site, Locker<'_>) -> Result<(), Obstacle>,
) -> Result<(), Hindrance> {
    let (remote, me) = (&access.target.remote, peers.me);
    let direct = attachments.direct(remote).ok_or(Hindrance::Detached)?;
    let lane = peers.link(remote.owner).and_then(|link| link.lane.as_ref());
    let (is_there, locker) = match lane {
        Some(lane) => (
            lane.enter(remote.name),
            Locker { signature: lane.signature, graves: Some(lane.peer_graves()) },
        ),
        None => (remote.owner == me, Locker::owner(net.hub.graves())),
    };
    let outcome = match is_there {
        true if direct.is_valid(remote.name) => {
            work(direct.site, locker).map_err(Hindrance::Obstacle)
        }
        true => Err(Hindrance::Revoked),
        false => Err(Hindrance::Gone),
    };
    // A put that has completed must be visible to whatever this thread goes on to read or cause.
    if matches!(access.verb, Verb::Put | Verb::Accumulate { .. }) && access.level > Level::Reusable
    {
        fence(Ordering::SeqCst);
    }
    lane.inspect(|lane| lane.leave());
    outcome
}

/// Does a checked access without a slot, if it is direct and takes one step that nothing hinders.
#[inline(always)]
pub(crate) fn at_once(e: &mut Engine, access: &Access, span: &Span) -> Option<Envelope> {
    let (verb, len) = (&access.verb, access.len(span.len));
    let in_one_step = match verb {
        Verb::Put | Verb::Get | Verb::Atomic(_) => true,
        Verb::Accumulate { fetches, .. } => !fetches && len <= HOLD && span.is_contiguous(),
    };
    if !in_one_step || access.notice.is_some() || access.ordered && !e.rma.stalled.is_empty() {
        return None;
    }
    let mut envelope = access.envelope(len);
    let work = |site: Site, locker: Locker<'_>| {
        let target = access.target.span(site.base, len);
        let local = match verb {
            Verb::Atomic(_) => {
                ((&raw const access.operand).cast(), (&raw mut envelope.data).cast())
            }
            _ => (span.ptr.cast_const(), span.ptr),
        };
        // SAFETY: the access has been checked against the site, and the span is of the same length.
        unsafe {
            match verb {
                Verb::Put => Ok(transfer(span, &target)),
                Verb::Get => Ok(transfer(&target, span)),
                _ => site.step(locker, verb, (&target, &mut Cursor::default()), local, len),
            }
        }
    };
    visit((&mut e.peers, &e.net), &e.rma.attachments, access, work).ok()?;
    Some(envelope)
}

/// # Safety
///
/// Both must be valid, and as long as each other.
#[inline(always)]
unsafe fn transfer(from: &Span, to: &Span) {
    // SAFETY: the caller vouches for both.
    unsafe {
        match from.is_contiguous() && to.is_contiguous() {
            true => copy(from.ptr, to.ptr, from.len),
            false => to.write_span(from, from.len),
        }
    }
}

pub(super) fn start(e: &mut Engine, index: u32) {
    e.ops[index].state = State::Stalled;
    let (id, access) = (e.ops[index].id, &e.rma.running[&index].access);
    if access.ordered && !e.rma.stalled.is_empty() || !advance(e, index) {
        e.rma.stalled.push(id);
        e.rma.polls = true;
    }
}

/// Tries the stalled accesses again, and returns whether any ended. Behind one that is still stalled,
/// those to the same owner wait their turn.
pub(super) fn retry(e: &mut Engine) -> bool {
    let (mut stalled, count) = (std::mem::take(&mut e.rma.stalled), e.rma.running.len());
    e.rma.blocked.clear();
    stalled.retain(|&id| {
        let Some(index) = e.ops.find(id).filter(|&index| e.ops[index].state == State::Stalled)
        else {
            return false;
        };
        let owner = e.ops[index].envelope.peer;
        e.rma.blocked.contains(&owner) || !advance(e, index) && e.rma.blocked.insert(owner)
    });
    let moved = e.rma.running.len() < count;
    stalled.append(&mut e.rma.stalled);
    e.rma.polls |= !stalled.is_empty();
    e.rma.stalled = stalled;
    moved
}

/// Does as much of an access as the segment's lock allows, and returns whether it has ended.
fn advance(e: &mut Engine, index: u32) -> bool {
    let (slot, staging) = (&mut e.ops[index], &mut e.rma.staging);
    let Running { access, fetched } = e.rma.running.get_mut(&index).expect("the access is running");
    let (verb, span, total) = (&access.verb, slot.span, slot.transfer.total);
    let work = |site: Site, locker: Locker<'_>| {
        let (target, cursor) = (access.target.span(site.base, total), &mut slot.transfer.cursor);
        // SAFETY: the access has been checked against the site, and the span is of the same length.
        unsafe {
            match verb {
                Verb::Put => Ok(transfer(&span, &target)),
                Verb::Get => Ok(transfer(&target, &span)),
                Verb::Atomic(_) => {
                    let local =
                        ((&raw const access.operand).cast(), (&raw mut slot.envelope.data).cast());
                    site.step(locker, verb, (&target, cursor), local, total)
                }
                Verb::Accumulate { .. } => {
                    accumulate(site, locker, verb, &target, &span, (cursor, fetched), staging)
                }
            }
        }
    };
    match visit((&mut e.peers, &e.net), &e.rma.attachments, access, work) {
        Ok(()) => access::end(e, index),
        Err(Hindrance::Obstacle(Obstacle::Busy)) => return false,
        Err(Hindrance::Obstacle(Obstacle::Poisoned)) => access::deny(e, index, Denial::Poisoned),
        Err(Hindrance::Revoked) => access::deny(e, index, Denial::Revoked),
        Err(Hindrance::Detached) => {
            access::fail(e, index, Error::invalid("the key has been detached"))
        }
        Err(Hindrance::Gone) => {
            let owner = e.ops[index].envelope.peer;
            let text =
                format!("{} is lost: it has closed, disconnected or ended", e.peers.name(owner));
            access::fail(e, index, Error::new(ErrorKind::PeerLost, text).with_peer(owner));
        }
    }
    true
}

/// Goes on with an accumulate, one hold of the lock after another.
///
/// # Safety
///
/// As for [`Site::step`], with `local` as long as `target`.
unsafe fn accumulate(
    site: Site,
    locker: Locker<'_>,
    verb: &Verb,
    target: &Span,
    local: &Span,
    (sent, fetched): (&mut Cursor, &mut Cursor),
    staging: &mut Vec<u8>,
) -> Result<(), Obstacle> {
    staging.reserve(2 * HOLD);
    while sent.done < target.len {
        let (len, mut next) = ((target.len - sent.done).min(HOLD), *sent);
        let [staged, results] =
            [0, HOLD].map(|at| Bytes { ptr: staging.as_mut_ptr().wrapping_add(at), len });
        // SAFETY: the staging memory has room for both, and the caller vouches for the rest.
        unsafe {
            let operands = if local.is_contiguous() {
                next.done += len;
                local.ptr.add(sent.done)
            } else {
                local.read(&mut next, staged);
                staged.ptr
            };
            site.step(
                locker,
                verb,
                (target, &mut Cursor::at(sent.done)),
                (operands, results.ptr),
                len,
            )?;
            if verb.fetches() {
                local.write(fetched, results);
            }
        }
        *sent = next;
    }
    Ok(())
}
