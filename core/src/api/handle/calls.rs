//! The calls of an endpoint that are not operations, for a handle.

use std::{net::SocketAddr, ops::RangeBounds};

use matchwire_transport::{Identity, ProviderInfo};

use super::{Handle, waiter::closed};
use crate::{
    Address, Agreement, Buf, Buffer, Claim, Count, CountUnit, Counter, Deadline, Endpoint,
    Envelope, Flush, Group, Key, Match, Op, OpId, OwnedBuffer, Peer, Prepared, Refused, Remote,
    Result, Rights, Segment, Sharing, Statistics,
    action::{Action, Single},
    api::{
        dial::Dial,
        recovery::made,
        segments::{check_has_no_owner, check_owner_is, into_owner, take_backing},
    },
    buffer::{Backing, hand_over, readable, writable},
    worker::{Closing, Worker},
};

/// Defines methods that return at once, and do what the endpoint's of the same name does.
macro_rules! forward {
    ($($lock:ident fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        #[doc = concat!("See [`Endpoint::", stringify!($name), "`].")]
        pub fn $name(&self, $($argument: $type),*) $(-> $output)? {
            self.shared().$lock().endpoint.$name($($argument),*)
        }
    )*};
}

impl Handle {
    forward! {
        lock_passively fn me() -> Peer;
        lock_passively fn address() -> Address;
        lock_passively fn listening() -> Option<SocketAddr>;
        lock_passively fn provider(peer: Peer) -> Option<&'static str>;
        lock_passively fn providers() -> Vec<ProviderInfo>;
        lock_passively fn statistics() -> Statistics;
        lock_passively fn stall_report() -> String;
        lock fn connect(address: &Address) -> Peer;
        lock fn watch(peer: Peer) -> Result<()>;
        lock fn disconnect(peer: Peer) -> Result<()>;
        lock_passively fn alloc(len: usize) -> Result<Buf>;
        lock_passively fn alloc_segment(len: usize, sharing: Sharing) -> Result<Segment>;
        lock_passively fn share(buf: Buf, sharing: Sharing) -> Result<Segment, Refused<Buf>>;
        lock fn discard_messages(peer: Peer) -> Result<usize>;
        lock fn detach(remote: Remote) -> Result<()>;
        lock fn try_probe(selector: Match) -> Result<Option<Envelope>>;
        lock fn try_claim(selector: Match) -> Result<Option<Claim>>;
        lock_passively fn alloc_counter(unit: CountUnit) -> Counter;
        lock fn read_counter(counter: Counter) -> Result<Count>;
        lock fn reset_counter(counter: Counter) -> Result<Count>;
        lock fn free_counter(counter: Counter) -> Result<()>;
        lock fn cancel(id: OpId);
        lock fn discard_next(selector: Match) -> Result<OpId>;
        lock fn stop_listening();
        lock_passively fn identity(peer: Peer) -> Option<Identity>;
        lock_passively fn alloc_aligned(len: usize, alignment: usize) -> Result<Buf>;
        lock_passively fn alloc_segment_aligned(len: usize, alignment: usize, sharing: Sharing) -> Result<Segment>;
        lock fn recover_segment(segment: &Segment) -> Result<()>;
        lock fn revoke_group(group: &Group) -> Result<()>;
        lock fn failed_members(group: &Group) -> Result<Vec<usize>>;
    }

    /// Does something that starts work, unless the endpoint has begun to close.
    fn if_open<T>(&self, act: impl FnOnce(&mut Endpoint) -> Result<T>) -> Result<T> {
        let mut guard = self.state();
        if guard.worker().is_closing() { Err(closed()) } else { act(guard.endpoint()) }
    }

    /// See [`Endpoint::grant`].
    pub fn grant(
        &self,
        segment: &Segment,
        bytes: impl RangeBounds<usize>,
        rights: Rights,
    ) -> Result<Key> {
        // The bounds are the caller's code, which must not run under the lock.
        let bytes = (bytes.start_bound().cloned(), bytes.end_bound().cloned());
        self.if_open(|ep| ep.grant(segment, bytes, rights))
    }

    /// See [`Endpoint::grant_to`].
    pub fn grant_to(
        &self,
        peer: Peer,
        segment: &Segment,
        bytes: impl RangeBounds<usize>,
        rights: Rights,
    ) -> Result<Key> {
        let bytes = (bytes.start_bound().cloned(), bytes.end_bound().cloned());
        self.if_open(|ep| ep.grant_to(peer, segment, bytes, rights))
    }

    /// See [`Endpoint::share_owned`].
    pub fn share_owned<O: AsMut<[u8]> + Send + 'static>(
        &self,
        owner: O,
        sharing: Sharing,
    ) -> Result<Segment, Refused<O>> {
        let boxed = hand_over(owner, writable);
        self.state().endpoint.share_boxed(boxed, false, sharing)
    }

    /// See [`Endpoint::share_read_only`].
    pub fn share_read_only<O: AsRef<[u8]> + Send + 'static>(
        &self,
        owner: O,
        sharing: Sharing,
    ) -> Result<Segment, Refused<O>> {
        let boxed = hand_over(owner, readable);
        self.state().endpoint.share_boxed(boxed, true, sharing)
    }

    /// See [`Endpoint::share_foreign`].
    ///
    /// # Safety
    ///
    /// As for that.
    pub unsafe fn share_foreign(
        &self,
        start: *mut u8,
        len: usize,
        sharing: Sharing,
    ) -> Result<Segment> {
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.state().endpoint.share_foreign(start, len, sharing) }
    }

    /// See [`Endpoint::remote_ptr`].
    ///
    /// # Safety
    ///
    /// As for that.
    pub unsafe fn remote_ptr(&self, remote: Remote) -> Option<*mut u8> {
        // SAFETY: the caller vouches for its use.
        unsafe { self.state().endpoint.remote_ptr(remote) }
    }

    /// See [`Endpoint::post_to`].
    pub fn post_to<A: Action, B: OwnedBuffer>(
        &self,
        counter: Counter,
        op: Op<A, B>,
    ) -> Result<OpId, Refused<Op<A, B>>> {
        let mut guard = self.state();
        if guard.worker().is_closing() {
            return Err(Refused { op, error: closed() });
        }
        guard.endpoint.post_to(counter, op)
    }

    /// See [`Endpoint::prepare`].
    #[allow(clippy::type_complexity)]
    pub fn prepare<A: Single + Clone, B: OwnedBuffer>(
        &self,
        op: Op<A, B>,
    ) -> Result<Prepared<A, B::Returned>, Refused<Op<A, B>>> {
        self.state().endpoint.prepare(op)
    }

    /// See [`Endpoint::start`].
    pub fn start<A: Single + Clone, B: OwnedBuffer>(
        &self,
        prepared: &mut Prepared<A, B>,
    ) -> Result<()> {
        self.if_open(|ep| ep.start(prepared))
    }

    /// See [`Endpoint::finish`]. Dropping it leaves the run under way.
    pub async fn finish<A, B>(&self, prepared: &mut Prepared<A, B>) -> Result<Envelope>
    where
        B: OwnedBuffer + Buffer<Returned = B>,
    {
        let index = prepared.running(self.state().worker())?;
        let has_ended = move |worker: &mut Worker| {
            worker.fail_if_unmatchable(index);
            worker.requests().is_finished(index).then_some(Ok(()))
        };
        // Closing ends the run too.
        let _closed = self.until(None, has_ended).await;
        self.state().endpoint.finish_timeout(prepared, std::time::Duration::ZERO)
    }

    /// See [`Endpoint::cancel_prepared`].
    pub fn cancel_prepared<A, B>(&self, prepared: &Prepared<A, B>) {
        self.state().endpoint.cancel_prepared(prepared);
    }

    /// Starts [`Op::agree`] now.
    pub fn agree(
        &self,
        group: &Group,
        value: u64,
    ) -> impl Future<Output = Result<Agreement>> + Send + use<> {
        let run = self.run(Op::agree(group, value));
        async { made(run.await) }
    }

    /// Starts [`Op::shrink`] now.
    pub fn shrink(&self, group: &Group) -> impl Future<Output = Result<Group>> + Send + use<> {
        let run = self.run(Op::shrink(group));
        async { made(run.await) }
    }

    /// Starts [`Op::form_group`] now.
    pub fn form_group(&self, peers: &[Peer]) -> impl Future<Output = Result<Group>> + Send + use<> {
        let run = self.run(Op::form_group(peers));
        async { made(run.await) }
    }

    /// See [`Endpoint::dial`]. If it is dropped, the connection may still be made.
    pub fn dial<P: std::fmt::Display>(
        &self,
        place: P,
    ) -> impl Future<Output = Result<Peer>> + Send + use<P> {
        let place = place.to_string();
        let handle = self.clone();
        async move {
            let mut dial = Dial::start(handle.state().worker(), &place)?;
            handle.until(None, move |worker| dial.advance(worker)).await
        }
    }

    /// See [`Endpoint::attach`]. If it is dropped, the key may stay attached for as long as its owner is connected.
    pub fn attach(&self, key: &Key) -> impl Future<Output = Result<Remote>> + Send + use<> {
        let key = key.clone();
        let handle = self.clone();
        async move { handle.until(None, move |worker| worker.attach(&key).transpose()).await }
    }

    /// See [`Endpoint::reclaim`]. Dropping it drops the segment.
    pub fn reclaim(
        &self,
        segment: Segment,
    ) -> impl Future<Output = Result<Buf, Refused<Segment>>> + Send + use<> {
        let handle = self.clone();
        let is_fit = check_has_no_owner(&segment);
        async move { handle.take_apart(segment, is_fit).await.map(|backing| backing.buf) }
    }

    /// See [`Endpoint::reclaim_owned`]. Dropping it drops the segment.
    pub fn reclaim_owned<O: 'static>(
        &self,
        segment: Segment,
    ) -> impl Future<Output = Result<O, Refused<Segment>>> + Send + use<O> {
        let handle = self.clone();
        let is_fit = check_owner_is::<O>(&segment);
        async move { handle.take_apart(segment, is_fit).await.map(into_owner) }
    }

    async fn take_apart(
        &self,
        segment: Segment,
        is_fit: Result<()>,
    ) -> Result<Backing, Refused<Segment>> {
        let is_own = self.state().endpoint.check_own(&segment);
        let revoked = match is_own.and(is_fit) {
            Ok(()) => self.run(Op::revoke_all(&segment)).await.0,
            Err(error) => Err(error),
        };
        take_backing(segment, revoked)
    }

    /// See [`Endpoint::flush`]. It also waits for the operations that other tasks
    /// start meanwhile. Dropping it leaves a failure for the next.
    pub fn flush(&self, which: Flush) -> impl Future<Output = Result<()>> + Send + use<> {
        let handle = self.clone();
        async move {
            handle.state().worker().check_flush(which)?;
            handle.until(None, move |worker| worker.has_drained(which).then_some(Ok(()))).await?;
            handle.state().worker().flush_outcome(which)
        }
    }

    /// Closes the endpoint for every clone, as [`Endpoint::close`] does. Streams
    /// give what had arrived and then end, and later operations fail with [`Closed`](crate::ErrorKind::Closed).
    ///
    /// If it is dropped, the connections stay until it is called again or the last clone is dropped.
    pub fn close<D: Into<Deadline>>(
        &self,
        deadline: D,
    ) -> impl Future<Output = Result<()>> + Send + use<D> {
        let deadline = self.moment(deadline.into());
        let handle = self.clone();
        async move {
            let (closing, mut drain) = Closing::begin(handle.state().worker());
            // If the deadline passes, `finish` reports what was left.
            let _ =
                handle.until(deadline, move |worker| drain.is_over(worker).then_some(Ok(()))).await;
            closing.finish(handle.state().worker()).map_or(Ok(()), Err)
        }
    }
}
