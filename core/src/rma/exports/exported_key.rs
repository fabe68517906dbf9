//! What an owner keeps of one key, and the record by which peers check it.

use std::sync::Arc;

use hashbrown::HashSet;
use matchwire_transport::{Block, RemoteAddr};

use crate::{
    Peer, SegmentRange,
    buffer::Store,
    conn::{Connections, Mr},
    rma::{
        key::KeyAttributes,
        local_target::LocalTarget,
        lock::Lock,
        record::{KeyRecord, RECORD_BYTES, RecordContents},
    },
};

/// A segment's lock is at the end of a block of the records' heap. Each cache line of that block then starts
/// with zero, so no forged key can pass it off as a record.
pub(super) const LOCK_OFFSET: usize = RECORD_BYTES - size_of::<Lock>();

/// A key that this endpoint has granted. It keeps its segment alive.
pub(in crate::rma) struct ExportedKey {
    pub(super) attributes: KeyAttributes,
    pub(super) target: LocalTarget,
    pub(super) record: Block,
    pub(super) mr: Option<Mr>,
    /// The peers whose NICs may be using the MR.
    pub(super) holders: HashSet<Peer>,
    /// The only peer that may use it, if it is not for all.
    pub(super) grantee: Option<Peer>,
    pub(super) store: Arc<Store>,
}

impl ExportedKey {
    pub(in crate::rma) fn attributes(&self) -> &KeyAttributes {
        &self.attributes
    }

    pub(in crate::rma) fn target(&self) -> LocalTarget {
        self.target
    }

    pub(in crate::rma) fn record(&self) -> &KeyRecord {
        // SAFETY: the block is that long and aligned, and is only ever used atomically.
        unsafe { &*self.record.ptr().cast() }
    }

    pub(in crate::rma) fn record_block(&self) -> &Block {
        &self.record
    }

    /// Makes it valid. Returns where peers can map its record, if they can map `range`.
    pub(super) fn publish(
        &self,
        conn: &mut Connections,
        key_id: u64,
        range: &SegmentRange,
    ) -> Option<RemoteAddr> {
        let mut export = || {
            let span = range.span();
            let data = span.contiguous_in_arena()?;
            let lock = conn.export_for_mapping(self.store.lock.place())?.offset(LOCK_OFFSET as u64);
            let data = conn.export_for_mapping(data)?;
            Some([data, lock, conn.export_for_mapping(self.record.place())?])
        };
        let places = export();
        let [data, lock, record] = places.unwrap_or_default();
        let mr = self.mr.map(|mr| mr.start()).unwrap_or_default();
        self.record()
            .publish(key_id, &RecordContents { attributes: self.attributes, data, lock, mr });
        places.is_some().then_some(record)
    }
}
