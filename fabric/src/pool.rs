//! The buffers of operations, each with the context by which its completion names it.

use std::{
    ffi::c_void,
    ops::{Index, IndexMut},
    sync::Arc,
};

use matchwire_transport::{Arena, Bytes, LinkId, Result};

use crate::{
    endpoint::{Context, FiEndpoint, Iov},
    memory::MemoryRegion,
    sys,
};

/// The pool grows by this many buffers.
const SLAB: usize = 16;
/// Beyond this many buffers besides the receives, the pool grows only for a link that has next to none.
const SOFT_LIMIT: usize = 225;

/// What comes before each buffer.
#[repr(C, align(64))]
struct Prefix {
    context: Context,
    id: RequestId,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RequestId(u32);

/// What a request's buffer is being used for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Idle,
    Receive,
    Send(LinkId),
    Transfer(LinkId),
    /// An atomic on this endpoint's own memory, or a receive that has been cancelled.
    Own,
    Succeeded,
    Failed,
}

/// A buffer and an `fi_context2`, for one operation at a time.
pub(crate) struct Request {
    pub(crate) buffer: Iov,
    pub(crate) role: Role,
    /// The memory that it uses in place of its buffer.
    pub(crate) arena: Option<Arc<Arena>>,
}

impl Request {
    #[inline(always)]
    pub(crate) fn context(&self) -> *mut c_void {
        self.buffer.ptr.wrapping_sub(size_of::<Prefix>()).cast()
    }

    #[inline(always)]
    pub(crate) fn first(&self, len: usize) -> Iov {
        Iov { len, ..self.buffer }
    }
}

#[derive(Default)]
pub(crate) struct Pool {
    requests: Vec<Request>,
    free: Vec<RequestId>,
    pub(crate) slabs: Vec<MemoryRegion>,
}

impl Pool {
    #[cold]
    fn grow(&mut self, endpoint: &FiEndpoint) -> Result<()> {
        let len = endpoint.attrs.limits.max_frame;
        let access = sys::FI_SEND | sys::FI_RECV | sys::FI_READ | sys::FI_WRITE;
        let stride = size_of::<Prefix>() + len.next_multiple_of(align_of::<Prefix>());
        let (slab, bytes) = MemoryRegion::allocate(endpoint, SLAB * stride, access)?;
        for prefix in (0..SLAB).map(|index| bytes.ptr.wrapping_add(index * stride).cast::<Prefix>())
        {
            let id = RequestId(self.requests.len() as u32);
            // SAFETY: the prefix is in the slab, and aligned.
            unsafe { (*prefix).id = id };
            let buffer = slab.iov(Bytes { ptr: prefix.wrapping_add(1).cast(), len });
            self.requests.push(Request { buffer, role: Role::Idle, arena: None });
            self.free.push(id);
        }
        self.slabs.push(slab);
        Ok(())
    }

    /// An idle request, for which the pool grows if need be.
    pub(crate) fn demand(&mut self, endpoint: &FiEndpoint) -> Result<RequestId> {
        if self.free.is_empty() {
            self.grow(endpoint)?;
        }
        Ok(self.free.pop().expect("the pool has grown"))
    }

    /// An idle request for a link that holds `held` already. The growth is limited, so that stopped
    /// peers cannot take all the memory.
    #[inline]
    pub(crate) fn take(&mut self, endpoint: &FiEndpoint, held: usize) -> Option<RequestId> {
        self.free.pop().or_else(|| {
            (self.requests.len() < endpoint.attrs.receives + SOFT_LIMIT || held < 4)
                .then(|| self.demand(endpoint).ok())?
        })
    }

    #[inline]
    pub(crate) fn give_back(&mut self, id: RequestId) {
        self[id].role = Role::Idle;
        self[id].arena = None;
        self.free.push(id);
    }

    /// Keeps the buffers of unfinished transfers mapped for good.
    pub(crate) fn quarantine_transfers(&mut self) {
        for (slab, requests) in self.slabs.iter_mut().zip(self.requests.chunks(SLAB)) {
            if requests.iter().any(|request| matches!(request.role, Role::Transfer(_))) {
                slab.quarantine();
            }
        }
    }

    /// Cancels the receives, so that they are not posted again.
    pub(crate) fn cancel_receives(&mut self, endpoint: &FiEndpoint) {
        for request in self.requests.iter_mut().filter(|request| request.role == Role::Receive) {
            request.role = Role::Own;
            endpoint.cancel(request.context());
        }
    }

    /// # Safety
    ///
    /// The context must be null, or that of one of its requests.
    #[inline(always)]
    pub(crate) unsafe fn find(context: *mut c_void) -> Option<RequestId> {
        // SAFETY: the caller vouches for it, and the provider leaves the id alone.
        (!context.is_null()).then(|| unsafe { (*context.cast::<Prefix>()).id })
    }
}

impl Index<RequestId> for Pool {
    type Output = Request;

    #[inline(always)]
    fn index(&self, id: RequestId) -> &Request {
        &self.requests[id.0 as usize]
    }
}

impl IndexMut<RequestId> for Pool {
    #[inline(always)]
    fn index_mut(&mut self, id: RequestId) -> &mut Request {
        &mut self.requests[id.0 as usize]
    }
}
