//! The commonest arrival, done in the fewest steps: a whole message in a lane, for a receive that
//! is waiting and has room. Each function leaves any other frame where it is, for `arrival`.

use super::{Header, charge, frame::Kind};
use crate::{
    Envelope, Match, Peer,
    engine::{Engine, Link, progress},
    memory::{Span, copy},
};

/// A blocking receive leaves other work aside for at most this many calls in a row.
const SHORTCUT_TICKS: u32 = 1024;
/// Looks at a lone lane between looks at anything else. They take as long as one full pass.
const LOOKS: u32 = 8;

#[inline(always)]
fn fits(span: &Span, len: usize) -> bool {
    span.is_contiguous() && len <= span.len
}

/// Completes receives for as long as each message meets the oldest entry.
#[inline(always)]
pub(super) fn take_expected(e: &mut Engine, peer: Peer) {
    let Some(Link { lane: Some(lane), window, .. }) = e.peers.link(peer) else { return };
    let (mut burst, mut slack, mut taken) = (lane.burst(), window.slack(), 0);
    for entry in e.posted.oldest() {
        let Some(frame) = burst.peek() else { break };
        let header = Header(frame.words);
        let Some(bytes) = burst.payload(&frame).filter(|_| header.is(Kind::Message)) else { break };
        let envelope = header.envelope(peer, bytes.len);
        let Some(index) = entry.takes_once(envelope.key()) else { break };
        let slot = &mut e.ops[index];
        if !fits(&slot.span, bytes.len) || slack < charge(bytes.len) {
            break;
        }
        slack -= charge(bytes.len);
        slot.envelope = envelope;
        // SAFETY: the payload is readable until it is passed, and the sink has room for it.
        unsafe { copy(bytes.ptr, slot.span.ptr, bytes.len) };
        burst.pass(&frame);
        e.ops.finish(index);
        taken += 1;
    }
    if taken > 0 {
        burst.end();
        window.spend(window.slack() - slack);
        e.posted.use_oldest(taken);
    }
}

/// Spins for a message and receives it straight from its lane, without posting an entry. Gives up
/// at the first sign of anything else to do, having changed nothing.
#[inline(always)]
pub(crate) fn receive_directly(e: &mut Engine, selector: &Match, span: &Span) -> Option<Envelope> {
    let pattern = selector.pattern();
    if e.ticks.wrapping_add(1).is_multiple_of(SHORTCUT_TICKS)
        || !e.net.backlog.is_empty()
        || selector.source.is_some_and(|source| e.peers.link(source).is_none())
        || e.inbox.unexpected.find(&pattern).is_some()
        // This is known before the message comes, and so is off its path, if the selector is exact.
        || pattern.only_key().is_some_and(|key| e.posted.wants(key))
    {
        return None;
    }
    e.ticks = e.ticks.wrapping_add(1);
    let looks = if e.net.hot.len() == 1 { LOOKS } else { 1 };
    for _ in 0..=e.pace.spins {
        for &peer in &e.net.hot {
            let Some(Link { lane: Some(lane), window, .. }) = e.peers.link(peer) else {
                return None;
            };
            let Some(frame) = (0..looks).find_map(|_| lane.peek()) else { continue };
            let (header, bytes) = (Header(frame.words), lane.payload(&frame)?);
            let envelope = header.envelope(peer, bytes.len);
            if !header.is(Kind::Message)
                || !pattern.matches(envelope.key())
                || !fits(span, bytes.len)
                || window.slack() < charge(bytes.len)
                || pattern.only_key().is_none() && e.posted.wants(envelope.key())
            {
                return None;
            }
            window.spend(charge(bytes.len));
            // SAFETY: the payload is readable until it is consumed, and the sink has room for it.
            unsafe { copy(bytes.ptr, span.ptr, bytes.len) };
            lane.consume(&frame);
            return Some(envelope);
        }
        if progress::has_chores(e) {
            break;
        }
    }
    None
}
