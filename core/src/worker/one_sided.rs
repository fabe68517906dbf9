//! What the API asks of the one-sided layer: segments and their keys, accesses, and flushes.

use matchwire_transport::{Bytes, Heap};

use super::Worker;
use crate::{
    Deadline, Envelope, Error, ErrorKind, Flush, Key, Peer, Remote, Result, Rights, Segment,
    SegmentRange, Sharing,
    buffer::{Backing, Span},
    request::RequestIndex,
    rma::{Access, Keys, MappedRange},
};

impl Worker {
    /// Makes a segment of `bytes`. It takes their `backing` if it succeeds.
    ///
    /// # Safety
    ///
    /// Foreign bytes must stay readable and writable for as long as the segment or any of its keys lasts.
    pub(crate) unsafe fn make_segment(
        &mut self,
        bytes: Bytes,
        backing: &mut Backing,
        sharing: Sharing,
    ) -> Result<Segment> {
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.rma.exports_mut().make_segment(bytes, backing, sharing) }
    }

    /// Makes a segment of `len` zeroed bytes.
    pub(crate) fn alloc_segment(
        &mut self,
        len: usize,
        alignment: usize,
        sharing: Sharing,
    ) -> Result<Segment> {
        let buf = self.alloc_by(Heap::allocate_huge, len, alignment)?;
        // SAFETY: the buffer owns the bytes.
        unsafe { self.make_segment(buf.bytes(), &mut buf.into(), sharing) }
    }

    pub(crate) fn recover_segment(&mut self, segment: &Segment) -> Result<()> {
        self.progress();
        self.rma.exports().recover(&self.cx.conn, segment)
    }

    /// Fails unless this endpoint made the segment.
    pub(crate) fn check_own_segment(&self, segment: &Segment) -> Result<()> {
        self.rma.exports().check_own(segment)
    }

    pub(crate) fn grant(
        &mut self,
        range: &SegmentRange,
        rights: Rights,
        grantee: Option<Peer>,
    ) -> Result<Key> {
        self.rma.exports_mut().grant(&mut self.cx.conn, range, rights, grantee)
    }

    /// Names a key for its revocation, if this endpoint granted it.
    pub(crate) fn own_key(&self, key: &Key) -> Result<Keys> {
        Keys::granted_by(self.cx.conn.peers().id(), key)
    }

    /// Starts a request that ends once no peer can be using the keys.
    pub(crate) fn start_revoking(&mut self, index: RequestIndex, keys: Keys) {
        self.rma.start_revoking(&mut self.cx, index, keys);
    }

    /// Attaches a key, unless the connection, a mapping or an RDMA read is still awaited.
    pub(crate) fn attach(&mut self, key: &Key) -> Result<Option<Remote>> {
        self.rma.attach(&mut self.cx, key)
    }

    pub(crate) fn detach(&mut self, remote: Remote) -> Result<()> {
        self.rma.detach(&mut self.cx, remote)
    }

    /// Detaches the parts of a window, but for any that the program has detached itself.
    pub(crate) fn detach_parts(&mut self, parts: impl IntoIterator<Item = Remote>) {
        for part in parts {
            let _is_detached_already = self.detach(part);
        }
    }

    /// The first byte of a key's range, if it is mapped here. It then stays mapped until it is detached.
    pub(crate) fn remote_ptr(&self, remote: Remote) -> Option<*mut u8> {
        self.rma.origin().pin(&remote)
    }

    /// Refuses an access with a buffer of `len` bytes that its key does not admit. Returns where it goes, if
    /// it can be done by loads and stores.
    #[inline(always)]
    pub(crate) fn check_access(&self, access: &Access, len: usize) -> Result<Option<MappedRange>> {
        access.check(&self.rma, &self.cx, len)
    }

    /// Does an access that has just been checked, if that is possible without a request.
    #[inline(always)]
    pub(crate) fn access_at_once(
        &mut self,
        access: &Access,
        direct: MappedRange,
        span: Span,
    ) -> Option<Envelope> {
        self.rma.access_at_once(&mut self.cx, access, direct, span)
    }

    /// Starts an access that has just been checked.
    pub(crate) fn start_access(&mut self, index: RequestIndex, access: Access) {
        self.rma.start(&mut self.cx, index, access);
        self.dispatch_upcalls();
    }

    /// Whether any access to a segment of `owner` is running.
    pub(crate) fn has_accesses_to(&self, owner: Peer) -> bool {
        self.rma.origin().has_accesses_to(owner)
    }

    /// Whether as many accesses are running as the `max_pending` setting allows.
    #[inline(always)]
    pub(crate) fn is_full_of_accesses(&self) -> bool {
        self.rma.origin().running_count() >= self.cx.config.max_pending
    }

    #[cold]
    pub(crate) fn accesses_full_error(&self) -> Error {
        let limit = self.cx.config.max_pending;
        let text = format_args!(
            "{limit} one-sided operations are pending, which is MATCHWIRE_MAX_PENDING; wait for one to end"
        );
        Error::new(ErrorKind::Limit, text)
    }

    /// Refuses a flush of a peer that is invalid, or has been forgotten.
    pub(crate) fn check_flush(&self, which: Flush) -> Result<()> {
        let peers = self.cx.conn.peers();
        if let Flush::Peer(owner) = which
            && !peers.has_entry(owner)
        {
            peers.check(owner)?;
            return peers.lost(owner).map_or(Ok(()), Err);
        }
        Ok(())
    }

    /// Whether a flush has no more to wait for. It posts the WRs that it needs to find out.
    pub(crate) fn has_drained(&mut self, which: Flush) -> bool {
        self.rma.has_drained(&mut self.cx, which)
    }

    /// What a flush that has drained reports.
    pub(crate) fn flush_outcome(&mut self, which: Flush) -> Result<()> {
        self.rma.flush_outcome(which)
    }

    #[inline(always)]
    pub(crate) fn is_flushed(&self) -> bool {
        self.rma.is_flushed()
    }

    pub(crate) fn flush(&mut self, which: Flush, deadline: Deadline) -> Result<()> {
        self.check_flush(which)?;
        if self.wait_until(deadline, |worker| worker.has_drained(which)) {
            self.flush_outcome(which)
        } else {
            Err(Error::TIMED_OUT)
        }
    }
}
