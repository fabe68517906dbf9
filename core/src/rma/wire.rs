//! The form of an emulated access in frames.
//!
//! An access is cut into requests that each stand alone: a verb, the end of the whole access, some
//! runs within the key's range, and the bytes for those. Each is answered by one or more replies.

use super::access::Verb;
use crate::{
    memory::Run,
    protocol::{Fault, Frame},
    reduce::Update,
};

/// The most requests that one origin has unanswered at one owner.
pub(super) const WINDOW: usize = 64;
/// The most bytes that one request sends or fetches.
pub(super) const REQUEST_BYTES: usize = 32 << 10;
/// A request's fixed fields: the verb and the count of runs, the end, and the scalar.
pub(super) const FIELDS: usize = 4;
pub(super) const RUN_BYTES: usize = 32;

pub(super) fn fields(verb: &Verb, runs: usize, end: usize) -> [u64; FIELDS] {
    let kind = match verb {
        Verb::Put => 0,
        Verb::Get => 1,
        Verb::Accumulate { fetches, .. } => 2 + u8::from(*fetches),
        Verb::Atomic(_) => 4,
    };
    let [code, operator] = verb.update().map_or([0; 2], Update::encode);
    let [low, high] = verb.update().map_or([0; 2], |update| update.scalar);
    let label = u32::from_le_bytes([kind, code, operator, 0]);
    [(runs as u64) << 32 | u64::from(label), end as u64, low, high]
}

pub(super) fn run_fields(run: &Run) -> [u64; 4] {
    [run.start, run.block, run.count, run.stride].map(|field| field as u64)
}

/// Takes a request's fields and runs from a frame. Returns its verb, its end and its length.
pub(super) fn parse(frame: &mut Frame, runs: &mut Vec<Run>) -> Result<(Verb, u64, usize), Fault> {
    const MALFORMED: Fault = Fault("it sent a malformed one-sided request");
    let [first, end, low, high] = frame.fields::<FIELDS>()?;
    let [kind, code, operator, ..] = first.to_le_bytes();
    let update = Update::decode([code, operator], [low, high]).filter(Update::applies);
    let verb = match (kind, update) {
        (0, _) => Verb::Put,
        (1, _) => Verb::Get,
        (2 | 3, Some(update)) => Verb::Accumulate { update, fetches: kind == 3 },
        (4, Some(update)) if matches!(update.of().size, 4 | 8) => Verb::Atomic(update),
        _ => return Err(MALFORMED),
    };
    runs.clear();
    let mut len = 0usize;
    for _ in 0..first >> 32 {
        let [start, block, count, stride] = frame.fields()?.map(|field| field as usize);
        let run = Run { start, block, count, stride };
        let bytes =
            block.checked_mul(count).filter(|bytes| (1..=REQUEST_BYTES - len).contains(bytes));
        len +=
            bytes.filter(|_| run.end().is_some_and(|last| last as u64 <= end)).ok_or(MALFORMED)?;
        runs.push(run);
    }
    let is_one_word = !matches!(verb, Verb::Atomic(_)) || len == verb.unit();
    let sent = if verb.sends() { len } else { 0 };
    if is_one_word && frame.payload.len == sent { Ok((verb, end, len)) } else { Err(MALFORMED) }
}
