//! Finds the best way to use a key: by mapping its segment, through its MR, or else by emulation.

use std::sync::Arc;

use matchwire_transport::{Arena, Mapping, RemoteAddr};

use super::{
    attachments::{Mappings, Reached},
    direct::MappedRange,
    remote_mrs::RemoteMrs,
};
use crate::{
    Peer,
    conn::{LinkTx, MapResult},
    context::Context,
    rma::{
        Key, Rights,
        denial::Denial,
        exports::Exports,
        key::KeyAttributes,
        key_frames::KeyFrames,
        local_target::LocalTarget,
        lock::Lock,
        record::{KeyRecord, RECORD_BYTES},
    },
};

/// A record starts a cache line.
const RECORD_ALIGNMENT: usize = 64;

/// Reaches a key that this endpoint has granted.
pub(super) fn reach_own(exports: &Exports, key: &Key) -> Result<Reached, Denial> {
    let exported = exports.valid(key.id).ok_or(Denial::Revoked)?;
    let records = vec![exported.record_block().arena().mapping()];
    // SAFETY: the mappings keep the record, and the exported key keeps the segment while it is valid.
    let direct = unsafe { MappedRange::new(exported.target(), exported.record()) };
    Ok(Reached {
        not_emulated: Rights::ALL,
        direct: Some(direct),
        mappings: Mappings { data: None, _records: records },
        ..Reached::emulated(*exported.attributes())
    })
}

/// Reaches the key of a peer that has a link, unless something has yet to arrive from there.
pub(super) fn reach_peer(
    cx: &mut Context,
    mrs: &mut RemoteMrs,
    frames: &KeyFrames,
    owner: Peer,
    key: &Key,
) -> Result<Option<Reached>, Denial> {
    let link = cx.conn.live_link(owner);
    if !link.is_connected() {
        return Ok(None);
    }
    if !link.can_map() && key.attributes.sharing.node_only {
        return Err(Denial::NodeOnly);
    }
    let capabilities = link.capabilities();
    let has_responder = capabilities.has_bulk;
    if cx.config.emulate_one_sided || has_responder {
        return Ok(Some(Reached { has_responder, ..Reached::emulated(key.attributes) }));
    }
    if let Some(record) = key.registered_record.filter(|_| capabilities.has_mrs) {
        let attached = mrs.attach(cx, frames, owner, key.id, record)?;
        return Ok(attached.map(|(attributes, mr)| Reached {
            not_emulated: not_emulated(attributes.has_nic_atomics && capabilities.has_atomics),
            mr: Some(mr),
            ..Reached::emulated(attributes)
        }));
    }
    let record = key.mapped_record.ok_or(Unmapped::Unavailable);
    match record.and_then(|record| map(&mut cx.conn.live_tx(owner), key.id, record)) {
        Ok(reached) => Ok(Some(reached)),
        Err(Unmapped::Pending) => Ok(None),
        Err(Unmapped::Revoked) => Err(Denial::Revoked),
        Err(Unmapped::Unavailable) => Ok(Some(Reached::emulated(key.attributes))),
    }
}

/// The kinds of access that are not emulated on a route that has puts and gets.
fn not_emulated(has_atomics: bool) -> Rights {
    if has_atomics { Rights::ALL } else { Rights::READ | Rights::WRITE }
}

enum Unmapped {
    Pending,
    Revoked,
    Unavailable,
}

/// Some bytes of a peer's, and what keeps them mapped.
struct Located {
    start: *mut u8,
    mapping: Arc<Mapping>,
}

fn locate(
    tx: &mut LinkTx<'_>,
    place: RemoteAddr,
    len: usize,
    alignment: usize,
) -> Result<Located, Unmapped> {
    let mapping = match tx.map(place.rkey) {
        MapResult::Mapped(memory) => memory.into_mapping(),
        MapResult::Pending => return Err(Unmapped::Pending),
        MapResult::Unavailable => return Err(Unmapped::Unavailable),
    };
    let bytes = mapping.bytes().range(place.addr, len);
    let aligned = bytes.filter(|bytes| bytes.ptr.addr().is_multiple_of(alignment));
    Ok(Located { start: aligned.ok_or(Unmapped::Revoked)?.ptr, mapping })
}

/// Maps a key's record, and then the range and the lock that the record names.
fn map(tx: &mut LinkTx<'_>, key_id: u64, record: RemoteAddr) -> Result<Reached, Unmapped> {
    let located = locate(tx, record, RECORD_BYTES, RECORD_ALIGNMENT)?;
    if !Arena::holds_records(&located.mapping, located.start) {
        return Err(Unmapped::Revoked);
    }
    // SAFETY: the record is mapped and aligned, and any bits are valid.
    let record = unsafe { &*located.start.cast::<KeyRecord>() };
    let contents = record.read(key_id).ok_or(Unmapped::Revoked)?;
    let data = locate(tx, contents.data, contents.attributes.len, 1)?;
    let lock = locate(tx, contents.lock, size_of::<Lock>(), align_of::<Lock>())?;
    let attributes =
        KeyAttributes { base_low_bits: data.start.addr() as u8, ..contents.attributes };
    let target = LocalTarget::new(data.start, lock.start, attributes.sharing.atomics);
    // SAFETY: the mappings keep the record, the range and the lock.
    let direct = unsafe { MappedRange::new(target, record) };
    Ok(Reached {
        // The processor's atomics would not be atomic with those of the owner's NIC.
        not_emulated: not_emulated(!attributes.has_nic_atomics),
        direct: Some(direct),
        mappings: Mappings {
            data: Some(data.mapping),
            _records: vec![located.mapping, lock.mapping],
        },
        ..Reached::emulated(attributes)
    })
}
