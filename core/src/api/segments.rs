//! Making segments, granting and revoking their keys, and attaching the keys of others.

use std::{
    ops::RangeBounds,
    sync::{Arc, atomic::Ordering},
};

use matchwire_transport::Bytes;

use super::{
    Endpoint, Op, Refused,
    action::{Revoke, Revoked},
};
use crate::{
    Buf, Deadline, Envelope, Error, ErrorKind, Key, Remote, Result, Rights, Segment, Sharing,
};

impl Op<Revoke, ()> {
    /// Revokes one of this endpoint's keys. Accesses that have not begun fail from its start, and it
    /// completes once none is under way, or its peer has been cut off. A holder whose device does
    /// its accesses must make progress, to acknowledge it. Cancelling it only ends the wait.
    pub fn revoke(key: &Key) -> Self {
        Self::new(Revoke(Revoked::Key(key.clone())), ())
    }

    pub(crate) fn revoke_all(segment: &Segment) -> Self {
        Self::new(Revoke(Revoked::Segment(segment.store.id())), ())
    }
}

/// Turns a segment into a buffer, given how the revocation of all its keys has ended.
pub(crate) fn take_buffer(
    mut segment: Segment,
    revoked: Result<Envelope>,
) -> Result<Buf, Refused<Segment>> {
    let is_quarantined = segment.store.quarantines.load(Ordering::Relaxed) > 0;
    let withheld =
        "the segment is withheld: a peer was cut off in the middle of an access, and may yet go on";
    let error = match (revoked, Arc::get_mut(&mut segment.all.store)) {
        (Ok(_), Some(store)) => return Ok(std::mem::take(&mut store.buf)),
        (Ok(_), None) if is_quarantined => Error::new(ErrorKind::PeerLost, withheld),
        (Ok(_), None) => Error::new(ErrorKind::Busy, "a range of the segment is still in use"),
        (Err(error), _) if is_quarantined && error.kind() == ErrorKind::TimedOut => {
            Error::new(ErrorKind::TimedOut, withheld)
        }
        (Err(error), _) => error,
    };
    Err(Refused { op: segment, error })
}

impl Endpoint {
    /// Allocates a segment of `len` zeroed bytes, in huge pages if it is large and there are any.
    pub fn alloc_segment(&mut self, len: usize, sharing: Sharing) -> Result<Segment> {
        self.worker().alloc_segment(len, sharing)
    }

    /// Turns a buffer into a segment, without copying. [`reclaim`](Self::reclaim) turns it back.
    pub fn share(&mut self, mut buf: Buf, sharing: Sharing) -> Result<Segment, Refused<Buf>> {
        // SAFETY: the buffer owns the bytes.
        let segment = unsafe { self.worker().make_segment(buf.bytes(), &mut buf, sharing) };
        segment.map_err(|error| Refused { op: buf, error })
    }

    /// Makes a segment of memory that this library did not allocate. Peers cannot map it, so unless
    /// a device or `tcp` does them, their accesses [need this endpoint's progress](Remote::needs_progress).
    ///
    /// # Safety
    ///
    /// The `len` bytes at `start` must be initialised, readable and writable, and no reference to them
    /// may be in use, until [`reclaim`](Self::reclaim) has succeeded; or else until the segment, its
    /// ranges and this endpoint have all been dropped.
    pub unsafe fn share_foreign(
        &mut self,
        start: *mut u8,
        len: usize,
        sharing: Sharing,
    ) -> Result<Segment> {
        let bytes = Bytes { ptr: start, len };
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.worker().make_segment(bytes, &mut Buf::default(), sharing) }
    }

    pub(crate) fn check_own(&self, segment: &Segment) -> Result<()> {
        self.view().check_own_segment(segment)
    }

    /// Makes a key to some bytes of a segment. It is valid until it is revoked.
    #[doc(alias("ibv_reg_mr", "ucp_rkey_pack"))]
    pub fn grant(
        &mut self,
        segment: &Segment,
        bytes: impl RangeBounds<usize>,
        rights: Rights,
    ) -> Result<Key> {
        self.check_own(segment)?;
        self.worker().grant(&segment.range(bytes)?, rights)
    }

    /// Runs [`Op::revoke`].
    pub fn revoke(&mut self, key: &Key) -> Result<()> {
        self.run(Op::revoke(key)).0.map(drop)
    }

    /// Revokes all of a segment's keys, and turns it into a buffer, which for foreign memory is empty.
    ///
    /// It is refused while a [range](crate::SegmentRange) of it exists. If a peer was cut off in the
    /// middle of an access to it, it waits until that access has ended or the peer has died.
    pub fn reclaim(&mut self, segment: Segment) -> Result<Buf, Refused<Segment>> {
        self.reclaim_timeout(segment, Deadline::NEVER)
    }

    /// Like [`reclaim`](Self::reclaim), with a deadline that leaves the keys revoked.
    pub fn reclaim_timeout(
        &mut self,
        segment: Segment,
        deadline: impl Into<Deadline>,
    ) -> Result<Buf, Refused<Segment>> {
        let revoke = Op::revoke_all(&segment);
        let revoked = self.check_own(&segment).and_then(|()| self.run_timeout(revoke, deadline).0);
        take_buffer(segment, revoked)
    }

    /// Makes a key usable: connects to its owner, and maps its segment if that is possible. It needs no
    /// progress from the owner, unless the connection is too full for one short message.
    ///
    /// If the key has been revoked it fails, or, where accesses are emulated,
    /// they do.
    #[doc(alias = "ucp_ep_rkey_unpack")]
    pub fn attach(&mut self, key: &Key) -> Result<Remote> {
        self.attach_timeout(key, Deadline::NEVER)
    }

    /// Like [`attach`](Self::attach), with a deadline.
    pub fn attach_timeout(&mut self, key: &Key, deadline: impl Into<Deadline>) -> Result<Remote> {
        self.worker().wait_for_outcome(deadline.into(), |worker| worker.attach(key).transpose())
    }

    /// Frees what attaching took. Operations on it that have not finished may fail.
    pub fn detach(&mut self, remote: Remote) -> Result<()> {
        self.worker().detach(remote)
    }

    /// The first byte of a key's range, if it is mapped in this process and has not been revoked.
    ///
    /// # Safety
    ///
    /// The caller must stop using the pointer before the key is revoked or detached: a revocation does
    /// not wait for such uses. It must never become a reference.
    #[doc(alias = "ucp_rkey_ptr")]
    pub unsafe fn remote_ptr(&self, remote: Remote) -> Option<*mut u8> {
        self.view().remote_ptr(remote)
    }
}
