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
    Buf, Deadline, Envelope, Error, ErrorKind, Key, Peer, Remote, Result, Rights, Segment, Sharing,
    buffer::{Backing, Boxed, hand_over, readable, writable},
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

/// Refuses a segment that was not made of an `O`.
pub(crate) fn check_owner_is<O: 'static>(segment: &Segment) -> Result<()> {
    if segment.store.backing.owner.as_ref().is_some_and(Boxed::is::<O>) {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "the segment was not made of a {}",
        std::any::type_name::<O>()
    )))
}

/// Refuses a segment whose owner would be lost.
pub(crate) fn check_has_no_owner(segment: &Segment) -> Result<()> {
    if segment.store.backing.owner.is_some() {
        return Err(Error::invalid(
            "the segment was made of an owner of bytes; use `reclaim_owned`",
        ));
    }
    Ok(())
}

/// The owner of a segment that has passed [`check_owner_is`].
pub(crate) fn into_owner<O: 'static>(backing: Backing) -> O {
    *backing.owner.and_then(|owner| owner.downcast().ok()).expect("its type has been checked")
}

/// Takes a segment apart, given how the revocation of all its keys has ended.
pub(crate) fn take_backing(
    mut segment: Segment,
    revoked: Result<Envelope>,
) -> Result<Backing, Refused<Segment>> {
    let is_quarantined = segment.store.quarantines.load(Ordering::Relaxed) > 0;
    let withheld =
        "the segment is withheld: a peer was cut off in the middle of an access, and may yet go on";
    let error = match (revoked, Arc::get_mut(&mut segment.all.store)) {
        (Ok(_), Some(store)) => return Ok(std::mem::take(&mut store.backing)),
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
        self.alloc_segment_aligned(len, 1, sharing)
    }

    /// Allocates a segment of `len` zeroed bytes at a multiple of `alignment`, as for
    /// [`alloc_aligned`](Self::alloc_aligned).
    pub fn alloc_segment_aligned(
        &mut self,
        len: usize,
        alignment: usize,
        sharing: Sharing,
    ) -> Result<Segment> {
        self.worker().alloc_segment(len, alignment, sharing)
    }

    /// Turns a buffer into a segment, without copying. [`reclaim`](Self::reclaim) turns it back.
    pub fn share(&mut self, buf: Buf, sharing: Sharing) -> Result<Segment, Refused<Buf>> {
        let bytes = buf.bytes();
        let mut backing = Backing::from(buf);
        // SAFETY: the buffer owns the bytes.
        let segment = unsafe { self.worker().make_segment(bytes, &mut backing, sharing) };
        segment.map_err(|error| Refused { op: backing.buf, error })
    }

    /// Makes a segment of the bytes that `owner` has, without copying. [`reclaim_owned`](Self::reclaim_owned) gives it
    /// back. Peers reach it as they do [foreign memory](Self::share_foreign).
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// let segment = ep.share_owned(vec![0u8; 5], Sharing::new())?;
    /// let key = ep.grant(&segment, .., Rights::WRITE)?;
    /// let remote = ep.attach(&key)?;
    /// ep.put(remote.at(0), b"hello")?;
    /// assert_eq!(ep.reclaim_owned::<Vec<u8>>(segment)?, b"hello");
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    pub fn share_owned<O: AsMut<[u8]> + Send + 'static>(
        &mut self,
        owner: O,
        sharing: Sharing,
    ) -> Result<Segment, Refused<O>> {
        self.share_boxed(hand_over(owner, writable), false, sharing)
    }

    /// Makes a segment of an owner's bytes that cannot be written, such as a read-only mapping of a file. Its keys can
    /// only [read](Rights::READ), and its ranges are only sources.
    pub fn share_read_only<O: AsRef<[u8]> + Send + 'static>(
        &mut self,
        owner: O,
        sharing: Sharing,
    ) -> Result<Segment, Refused<O>> {
        self.share_boxed(hand_over(owner, readable), true, sharing)
    }

    /// Shares what [`hand_over`] has made of an `O`.
    pub(crate) fn share_boxed<O: 'static>(
        &mut self,
        (owner, bytes): (Boxed, *mut [u8]),
        is_read_only: bool,
        sharing: Sharing,
    ) -> Result<Segment, Refused<O>> {
        let bytes = Bytes { ptr: bytes.cast(), len: bytes.len() };
        let mut backing = Backing { buf: Buf::default(), owner: Some(owner), is_read_only };
        // SAFETY: the segment keeps the owner, which is borrowed for that long.
        let segment = unsafe { self.worker().make_segment(bytes, &mut backing, sharing) };
        segment.map_err(|error| Refused { op: into_owner(backing), error })
    }

    /// Lets atomics and accumulates on a segment go on, after they have been [poisoned](ErrorKind::Poisoned) by a peer that
    /// died in the middle of one. Some elements may have had that peer's update, and others not. It fails with
    /// [`Busy`](ErrorKind::Busy) while a peer that was cut off may still be running.
    pub fn recover_segment(&mut self, segment: &Segment) -> Result<()> {
        self.worker().recover_segment(segment)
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
        unsafe { self.worker().make_segment(bytes, &mut Backing::default(), sharing) }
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
        self.worker().grant(&segment.range(bytes)?, rights, None)
    }

    /// Like [`grant`](Self::grant), for a key that only `peer` can use, and that is revoked when that is lost. A client
    /// that connects again is a new peer.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let builder = Builder::new().secret("s");
    /// # let (mut server, client) = (builder.clone().open()?, builder.open()?);
    /// # let client_peer = server.connect(&client.address());
    /// let segment = server.alloc_segment(64, Sharing::new())?;
    /// let key = server.grant_to(client_peer, &segment, .., Rights::WRITE)?;
    /// assert_eq!(server.attach(&key).unwrap_err().kind(), ErrorKind::Forbidden);
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    pub fn grant_to(
        &mut self,
        peer: Peer,
        segment: &Segment,
        bytes: impl RangeBounds<usize>,
        rights: Rights,
    ) -> Result<Key> {
        self.check_own(segment)?;
        self.worker().grant(&segment.range(bytes)?, rights, Some(peer))
    }

    /// Runs [`Op::revoke`].
    pub fn revoke(&mut self, key: &Key) -> Result<()> {
        self.run(Op::revoke(key)).0.map(drop)
    }

    /// Revokes all of a segment's keys, and turns it into a buffer, which is empty unless it was made of one.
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
        let is_fit = self.check_own(&segment).and_then(|()| check_has_no_owner(&segment));
        let revoked = is_fit.and_then(|()| self.run_timeout(revoke, deadline).0);
        take_backing(segment, revoked).map(|backing| backing.buf)
    }

    /// Like [`reclaim`](Self::reclaim), for a segment that was made of an `O`. Call it before the endpoint closes.
    pub fn reclaim_owned<O: 'static>(&mut self, segment: Segment) -> Result<O, Refused<Segment>> {
        self.reclaim_owned_timeout(segment, Deadline::NEVER)
    }

    /// Like [`reclaim_owned`](Self::reclaim_owned), with a deadline that leaves the keys revoked.
    pub fn reclaim_owned_timeout<O: 'static>(
        &mut self,
        segment: Segment,
        deadline: impl Into<Deadline>,
    ) -> Result<O, Refused<Segment>> {
        let revoke = Op::revoke_all(&segment);
        let is_fit = self.check_own(&segment).and_then(|()| check_owner_is::<O>(&segment));
        let revoked = is_fit.and_then(|()| self.run_timeout(revoke, deadline).0);
        take_backing(segment, revoked).map(into_owner)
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
