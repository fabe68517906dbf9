//! Reads, writes and atomics, and the order in which their ends are reported.

use std::{
    any::Any,
    sync::Arc,
    time::{Duration, Instant},
};

use matchwire_transport::{
    Arena, Bytes, Error, ErrorKind, LinkId, LocalBuffer, RdmaOp, RemoteAddr, Result, Room, WrId,
};

use crate::{
    attributes::Copier,
    data_path::{DataPath, Ready, ReadyKind, Store},
    endpoint::{MAX_IOV, PostError},
    link::Transfer,
    memory::MemoryRegion,
    pin::FabricPin,
    pool::{RequestId, Role},
    sys,
};

/// The most transfers under way on a link.
const DEPTH: usize = 32;
const SEAL_BYTES: usize = 4;
/// Far longer than an endpoint takes to connect to itself.
const PATIENCE: Duration = Duration::from_secs(30);

impl DataPath {
    pub(crate) fn register(&mut self, arena: &Arc<Arena>) -> Option<&MemoryRegion> {
        let access =
            sys::FI_WRITE | if arena.is_private() { 0 } else { sys::FI_READ | sys::FI_REMOTE_READ };
        let has_transfers = self.endpoint.attrs.limits.max_transfer > 0;
        self.arenas.get(arena, || {
            has_transfers.then(|| MemoryRegion::of(&self.endpoint, arena.mapping(), access).ok())?
        })
    }

    /// Whether all that `order_next` asked the link to wait for has happened.
    fn has_settled(&mut self, id: LinkId) -> Option<bool> {
        let link = self.link(id).filter(|link| link.is_open())?;
        let Some(frames) = link.fenced_frames else { return Some(true) };
        let has_settled = link.flow.confirm(frames) && link.transfers.is_empty();
        self.push(id);
        Some(has_settled)
    }

    /// Returns `None` if it cannot start now.
    ///
    /// # Safety
    ///
    /// Registered iovecs must be in their arena.
    pub(crate) unsafe fn transfer(
        &mut self,
        id: LinkId,
        mut op: RdmaOp,
        remote: RemoteAddr,
        local: LocalBuffer<'_>,
        token: Option<WrId>,
    ) -> Option<()> {
        self.has_settled(id).filter(|&has_settled| has_settled)?;
        // An owner that cuts this side off blanks its alias mapping, where the rest of a write is
        // lost with no error. So a flush must read the owner's seal.
        if op == RdmaOp::Flush
            && matches!(self.endpoint.attrs.copier, Copier::Progress | Copier::Peer)
        {
            op = RdmaOp::ConfirmReads;
        }
        let link = self.link(id).filter(|link| link.transfers.len() < DEPTH)?;
        if matches!(op, RdmaOp::Flush | RdmaOp::ConfirmReads) {
            link.transfers.push_back(Transfer { op, request: None, token, fetches: 0 });
            self.report_transfers(id);
            return Some(());
        }
        if op == RdmaOp::WriteBeforeNotice
            && !(link.accepts_cq_data && link.flow.has_spare_credits())
        {
            op = RdmaOp::Write;
        }
        let cq_data = (op == RdmaOp::WriteBeforeNotice)
            .then_some(u32::from(link.flow.sent) << 16 | u32::from(link.their_cookie as u16));
        let to = link.address;
        let held = link.transfers.len();
        let request = self.pool.take(&self.endpoint, held);
        self.is_congested |= request.is_none();
        let request = request?;
        let mut iovs = [self.pool[request].buffer; MAX_IOV];
        let mut count = 1;
        let mut fetches = 0;
        match local {
            LocalBuffer::Registered(arena, given) => {
                let mr = self.register(arena).expect("the arena has been exposed");
                iovs.iter_mut().zip(given).for_each(|(iov, &bytes)| *iov = mr.iov(bytes));
                count = given.len();
                self.pool[request].arena = Some(arena.clone());
            }
            LocalBuffer::Pinned(pin, bytes) => {
                let pin: &FabricPin =
                    (&**pin as &dyn Any).downcast_ref().expect("the pin is this provider's");
                iovs[0] = pin.mr.iov(bytes);
            }
            LocalBuffer::Bounce(len, fill) if op.is_write() => {
                iovs[0].len = len;
                // SAFETY: the caller vouches that the length is within a buffer's.
                fill(unsafe { Room::from_raw(Bytes { ptr: iovs[0].ptr, len }) });
            }
            LocalBuffer::Bounce(len, _) => {
                iovs[0].len = len;
                fetches = len;
            }
        }
        // SAFETY: the request keeps its buffer, its arena and its context until its completion.
        if let Err(error) = unsafe {
            self.endpoint.access(
                to,
                remote,
                op,
                cq_data,
                &iovs[..count],
                self.pool[request].context(),
            )
        } {
            self.pool.give_back(request);
            self.is_congested = true;
            self.link(id)?.was_refused = true;
            match error {
                PostError::Again => {}
                PostError::Failed(_) if cq_data.is_some() => self.link(id)?.accepts_cq_data = false,
                PostError::Failed(number) => self.fail(id, number),
            }
            return None;
        }
        self.pool[request].role = Role::Transfer(id);
        let link = self.link(id)?;
        link.flow.sent = link.flow.sent.wrapping_add(cq_data.is_some().into());
        link.posted += 1;
        link.fenced_frames = None;
        link.transfers.push_back(Transfer { op, request: Some(request), token, fetches });
        Some(())
    }

    /// Posts the read of the peer's seal for each confirmation that lacks one, unless the read
    /// could overtake an earlier transfer.
    pub(crate) fn post_confirmation(&mut self, id: LinkId) -> Result<(), PostError> {
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return Ok(()) };
        if !link.is_open() {
            return Ok(());
        }
        let attrs = &self.endpoint.attrs;
        let could_be_overtaken = |transfer: &Transfer| match transfer.op {
            RdmaOp::Read | RdmaOp::ConfirmReads => !attrs.orders_reads,
            RdmaOp::Write | RdmaOp::WriteBeforeNotice => !attrs.orders_reads_after_writes,
            // An atomic is done in one step, or refused.
            RdmaOp::Flush | RdmaOp::Add(_) | RdmaOp::CompareSwap { .. } => false,
        };
        let ahead = link.transfers.iter().position(could_be_overtaken).map_or(DEPTH, |at| at + 1);
        let is_due = |transfer: &&mut Transfer| transfer.awaits_seal_read();
        for transfer in link.transfers.iter_mut().take(ahead).filter(is_due) {
            let request = self.pool.demand(&self.endpoint).map_err(|_| PostError::Again)?;
            let iov = self.pool[request].first(SEAL_BYTES);
            let context = self.pool[request].context();
            // SAFETY: the request keeps its buffer and its context until its completion.
            let posted = unsafe {
                self.endpoint.access(
                    link.address,
                    link.their_seal,
                    RdmaOp::Read,
                    None,
                    &[iov],
                    context,
                )
            };
            posted.inspect_err(|_| self.pool.give_back(request))?;
            transfer.request = Some(request);
            self.pool[request].role = Role::Transfer(id);
            link.posted += 1;
        }
        Ok(())
    }

    fn is_sealed(&self, request: RequestId, cookie: u64) -> bool {
        // SAFETY: the read has ended, and a buffer is aligned.
        unsafe { self.pool[request].buffer.ptr.cast::<u32>().read() == (cookie >> 32) as u32 }
    }

    /// Reports the transfers that have ended, up to the first that has not.
    pub(crate) fn report_transfers(&mut self, id: LinkId) {
        while let Some(Some(link)) = self.links.get_mut(id.0 as usize) {
            let may_succeed = link.reports_transfers();
            let cookie = link.their_cookie;
            let has_ended = |transfer: &mut Transfer| match transfer.request {
                Some(request) => matches!(self.pool[request].role, Role::Succeeded | Role::Failed),
                None => transfer.op == RdmaOp::Flush || !link.phase.is_open(),
            };
            let Some(Transfer { op, request, token, fetches }) =
                link.transfers.pop_front_if(has_ended)
            else {
                break;
            };
            link.has_moved |= request.is_some();
            link.transfers_ended += 1;
            let has_succeeded = match request {
                Some(request) if self.pool[request].role == Role::Failed => false,
                Some(request) if op == RdmaOp::ConfirmReads => self.is_sealed(request, cookie),
                Some(_) => true,
                None => op == RdmaOp::Flush,
            };
            if !has_succeeded {
                self.end(id, "it has closed, disconnected or ended".to_owned());
                if let Some(link) = self.link(id) {
                    link.has_failed = true;
                }
            }
            let token = token.filter(|_| may_succeed && has_succeeded);
            let store = match request {
                Some(request) if token.is_some() && fetches > 0 => Store::Fetched(request),
                _ => Store::Nowhere,
            };
            if let Some(request) = request
                && matches!(store, Store::Nowhere)
            {
                self.pool.give_back(request);
            }
            if let Some(token) = token {
                self.ready.push_back(Ready {
                    link: id,
                    kind: ReadyKind::Done(token),
                    store,
                    len: fetches,
                });
            }
        }
        self.push(id);
    }

    /// Whether a read into an arena is still with the provider.
    pub(crate) fn has_unfenced_reads(&self, id: LinkId) -> bool {
        let transfers = self.links[id.0 as usize].iter().flat_map(|link| &link.transfers);
        let mut reads = transfers
            .filter(|transfer| transfer.op == RdmaOp::Read)
            .filter_map(|transfer| transfer.request);
        reads.any(|request| {
            self.pool[request].arena.is_some() && self.pool[request].role == Role::Transfer(id)
        })
    }

    /// Does an atomic through the provider, which alone is atomic with those that it does for peers.
    pub(crate) fn update_own(&mut self, op: RdmaOp, word: RemoteAddr) -> Result<u64> {
        if self.is_shut {
            return Err(Error::new(ErrorKind::System, "libfabric's endpoint has been closed"));
        }
        let address =
            self.own_address.map_or_else(|| self.endpoint.insert(&self.endpoint.name), Ok)?;
        self.own_address = Some(address);
        let request = self.pool.demand(&self.endpoint)?;
        let start = Instant::now();
        let iov = self.pool[request].first(8);
        let context = self.pool[request].context();
        while matches!(self.pool[request].role, Role::Idle | Role::Own)
            && start.elapsed() < PATIENCE
        {
            if self.pool[request].role == Role::Idle {
                // SAFETY: the request is given back only once it has completed.
                self.pool[request].role =
                    match unsafe { self.endpoint.access(address, word, op, None, &[iov], context) }
                    {
                        Ok(()) => Role::Own,
                        Err(PostError::Again) => Role::Idle,
                        Err(PostError::Failed(_)) => Role::Failed,
                    };
            }
            self.progress();
        }
        let role = self.pool[request].role;
        // SAFETY: a buffer is aligned, and the provider has finished with this one.
        let old = (role == Role::Succeeded).then(|| unsafe { iov.ptr.cast::<u64>().read() });
        if role != Role::Own {
            self.pool.give_back(request);
        }
        old.ok_or_else(|| {
            Error::new(
                ErrorKind::System,
                "libfabric failed an atomic on this endpoint's own memory",
            )
        })
    }
}
