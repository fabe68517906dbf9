//! One libfabric endpoint (`fid_ep`) with its CQ and its address vector (AV), and the calls on
//! them.

use std::{
    ffi::c_void,
    mem::MaybeUninit,
    os::fd::RawFd,
    ptr::{null, null_mut},
};

use matchwire_transport::{RdmaOp, RemoteAddr, Result};

use crate::{
    attributes::{ProviderAttrs, provider_attrs},
    choice::Choice,
    sys::{self, Owned, call, check},
};

/// The longest name of an endpoint, with a terminating zero.
pub(crate) const NAME: usize = 256;
/// The most iovecs in one transfer.
pub(crate) const MAX_IOV: usize = 4;
/// The length of the CQ, but on `cxi`. That sizes its device's event queue by it, and has a far longer default.
const COMPLETIONS: usize = 4096;
const EVENTS: usize = 1024;

/// Why an operation was not posted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PostError {
    Again,
    Failed(i32),
}

pub(crate) type Posted = Result<(), PostError>;

#[inline(always)]
fn posted(status: isize) -> Posted {
    match -status as u32 {
        0 => Ok(()),
        sys::FI_EAGAIN => Err(PostError::Again),
        number => Err(PostError::Failed(number as i32)),
    }
}

/// An iovec in registered memory, with the descriptor of its MR.
#[derive(Clone, Copy)]
pub(crate) struct Iov {
    pub(crate) ptr: *mut u8,
    pub(crate) len: usize,
    pub(crate) descriptor: *mut c_void,
}

/// What is the provider's until an operation's completion. With the mode `FI_ASYNC_IOV`, that includes its lists.
#[repr(C)]
pub(crate) struct Context {
    own: sys::fi_context2,
    lists: Lists,
}

struct Lists {
    vectors: [sys::iovec; MAX_IOV],
    descriptors: [*mut c_void; MAX_IOV],
    remote: sys::fi_rma_iov,
}

pub(crate) struct FiEndpoint {
    pub(crate) fid_ep: Owned<sys::fid_ep>,
    cq: Owned<sys::fid_cq>,
    wait_set: Option<Owned<sys::fid_wait>>,
    av: Owned<sys::fid_av>,
    /// EFA ends the process over a peer's bad access, unless there is this to report it to.
    eq: Option<Owned<sys::fid_eq>>,
    pub(crate) domain: Owned<sys::fid_domain>,
    fabric: Owned<sys::fid_fabric>,
    /// Absent if the provider has no wait object.
    pub(crate) wait_file: Option<RawFd>,
    pub(crate) name: [u8; NAME],
    pub(crate) attrs: ProviderAttrs,
    pub(crate) choice: Choice,
}

/// Opens a wait set for a provider whose `fi_trywait` does nothing: `net`, and `tcp` before 1.19.
/// The CQ's own descriptor would stay readable for ever, whereas `fi_wait` resets a set's.
///
/// # Safety
///
/// The fabric must be the choice's, and outlast the set.
unsafe fn open_wait_set(
    choice: &Choice,
    fabric: *mut sys::fid_fabric,
) -> Option<Owned<sys::fid_wait>> {
    // SAFETY: the caller vouches for the fabric.
    unsafe {
        let is_needed = matches!(&*choice.provider, "net" | "tcp")
            && choice.version() < 119
            && (*(*fabric).ops).wait_open.is_some();
        let mut wanted = sys::fi_wait_attr { wait_obj: sys::FI_WAIT_FD, flags: 0 };
        let open = |to| call!(fabric, ops: wait_open(&mut wanted, to));
        is_needed.then(|| Owned::open("open a wait set", open).ok())?
    }
}

impl FiEndpoint {
    pub(crate) fn open(choice: Choice) -> Result<Self> {
        use sys::*;
        let info = choice.info.ptr();
        // SAFETY: each call is given live objects, which outlast what it creates.
        unsafe {
            // Only writes need delivery completion, and each asks for it itself.
            (*(*info).tx_attr).op_flags &= !u64::from(FI_DELIVERY_COMPLETE);
            let fabric = Owned::open("open a fabric", |to| {
                library().fi_fabric((*info).fabric_attr, to, null_mut())
            })?;
            let domain_info = choice.info_for_domain()?;
            let domain = Owned::open(
                "open a fabric's domain",
                |to| call!(fabric.ptr(), ops: domain(domain_info.ptr(), to, null_mut())),
            )?;
            let mut table =
                fi_av_attr { type_: (*(*info).domain_attr).av_type, ..Default::default() };
            let av = Owned::open(
                "open an address vector",
                |to| call!(domain.ptr(), ops: av_open(&mut table, to, null_mut())),
            )?;
            let wait_set = open_wait_set(&choice, fabric.ptr());
            let open_cq = |wait_obj| {
                let mut wanted = fi_cq_attr {
                    size: if choice.core() == "cxi" { 0 } else { COMPLETIONS },
                    format: FI_CQ_FORMAT_DATA,
                    wait_obj,
                    wait_set: wait_set.as_ref().map_or(null_mut(), Owned::ptr),
                    ..Default::default()
                };
                Owned::open(
                    "open a completion queue",
                    |to| call!(domain.ptr(), ops: cq_open(&mut wanted, to, null_mut())),
                )
            };
            let wait_obj = match wait_set {
                Some(_) => FI_WAIT_SET,
                // The descriptor of `net` under a layer stays readable, and is out of reach.
                None if choice.provider.starts_with("net;") => FI_WAIT_NONE,
                // Nothing that arrives raises the descriptors of these two.
                None if matches!(choice.core(), "psm2" | "psm3") => FI_WAIT_NONE,
                None => FI_WAIT_FD,
            };
            let can_wait = wait_obj != FI_WAIT_NONE;
            let cq = open_cq(wait_obj).or_else(|_| open_cq(FI_WAIT_NONE))?;
            let mut events =
                fi_eq_attr { size: EVENTS, wait_obj: FI_WAIT_NONE, ..Default::default() };
            let eq = Owned::open(
                "open an event queue",
                |to| call!(fabric.ptr(), ops: eq_open(&mut events, to, null_mut())),
            );
            let fid_ep = Owned::open(
                "open a fabric's endpoint",
                |to| call!(domain.ptr(), ops: endpoint(domain_info.ptr(), to, null_mut())),
            )?;
            let mut name = [0; NAME];
            let mut len = NAME - 1;
            let mut file = -1;
            check(call!(fid_ep.fid(), ops: bind(av.fid(), 0)), "bind an address vector")?;
            check(
                call!(fid_ep.fid(), ops: bind(cq.fid(), (FI_TRANSMIT | FI_RECV).into())),
                "bind a completion queue",
            )?;
            let eq = eq.ok().filter(|eq| call!(fid_ep.fid(), ops: bind(eq.fid(), 0)) == 0);
            check(
                call!(fid_ep.fid(), ops: control(FI_ENABLE as i32, null_mut())),
                "enable a fabric's endpoint",
            )?;
            check(
                call!(fid_ep.ptr(), cm: getname(name.as_mut_ptr().cast(), &mut len)),
                "name a fabric's endpoint",
            )?;
            let waits = can_wait
                && call!(cq.fid(), ops: control(FI_GETWAIT as i32, (&raw mut file).cast())) == 0
                && file >= 0;
            let wait_file = waits.then_some(file);
            let attrs = provider_attrs(&choice, domain.ptr(), fid_ep.ptr());
            Ok(Self {
                fid_ep,
                cq,
                wait_set,
                av,
                eq,
                domain,
                fabric,
                wait_file,
                name,
                attrs,
                choice,
            })
        }
    }

    /// Whether the provider crashes if its endpoint is closed halfway through a read, as `tcp` of
    /// libfabric 1.17 does. It does nothing outside its calls, so it can be left open instead.
    pub(crate) fn is_fragile(&self) -> bool {
        self.choice.provider == "tcp;ofi_rxm" && self.choice.version() < 118
    }

    /// Inserts a name, which ends in a zero, in the AV.
    pub(crate) fn insert(&self, name: &[u8; NAME]) -> Result<sys::fi_addr_t> {
        let mut address = 0;
        // SAFETY: a name of any format fits, and the call reads one.
        let count = unsafe {
            call!(self.av.ptr(), ops: insert(name.as_ptr().cast(), 1, &mut address, 0, null_mut()))
        };
        let status =
            if count == 0 { -rustix::io::Errno::ADDRNOTAVAIL.raw_os_error() } else { count.min(0) };
        check(status, "add its address").map(|()| address)
    }

    /// # Safety
    ///
    /// No operation with the address may have a buffer or a context.
    pub(crate) unsafe fn remove(&self, mut address: sys::fi_addr_t) {
        // SAFETY: the caller vouches for that.
        let _: i32 = unsafe { call!(self.av.ptr(), ops: remove(&mut address, 1, 0)) };
    }

    /// Empties the EQ of its errors, which concern no operation. A link that one has harmed is
    /// later found to be stuck.
    pub(crate) fn discard_events(&self) {
        let Some(eq) = &self.eq else { return };
        for _ in 0..EVENTS {
            let mut entries = [sys::fi_eq_err_entry::default(); 2];
            // SAFETY: as in `take_error`.
            if unsafe { call!(eq.ptr(), ops: readerr(entries.as_mut_ptr(), 0)) } <= 0 {
                break;
            }
        }
    }

    /// Whether the wait file will become readable when there is more to do.
    pub(crate) fn may_block(&self) -> bool {
        if let Some(set) = self.wait_set.as_ref().filter(|_| self.wait_file.is_some()) {
            // SAFETY: the set is open, and the call does not wait.
            return unsafe { call!(set.ptr(), ops: wait(0)) } == -(sys::FI_ETIMEDOUT as i32);
        }
        // SAFETY: the CQ is this fabric's.
        self.wait_file.is_some()
            && unsafe { call!(self.fabric.ptr(), ops: trywait(&mut self.cq.fid(), 1)) } == 0
    }

    /// Makes progress, and takes completions. An error means that `take_error` has one.
    #[inline(always)]
    pub(crate) fn read<'a>(
        &self,
        room: &'a mut [MaybeUninit<sys::fi_cq_data_entry>],
    ) -> Result<&'a [sys::fi_cq_data_entry], PostError> {
        // SAFETY: the CQ has this format, and says how many it has filled in.
        unsafe {
            let count = call!(self.cq.ptr(), ops: read(room.as_mut_ptr().cast(), room.len()));
            match posted(count.min(0)) {
                Ok(()) | Err(PostError::Again) => {
                    Ok(room[..count.max(0) as usize].assume_init_ref())
                }
                Err(error) => Err(error),
            }
        }
    }

    /// The context of an operation that has failed, and its error number.
    pub(crate) fn take_error(&self) -> Option<(*mut c_void, i32)> {
        // Later versions of the entry are longer.
        let mut entries = [sys::fi_cq_err_entry::default(); 2];
        // SAFETY: with no buffer for the provider's own data, it fills in only the entry.
        let count = unsafe { call!(self.cq.ptr(), ops: readerr(entries.as_mut_ptr(), 0)) };
        (count > 0).then_some((entries[0].op_context, entries[0].err))
    }

    /// # Safety
    ///
    /// As for [`Self::send`].
    #[inline(always)]
    pub(crate) unsafe fn receive(
        &self,
        Iov { ptr, len, descriptor }: Iov,
        context: *mut c_void,
    ) -> Posted {
        // SAFETY: the caller vouches for both. The address stands for any.
        posted(unsafe {
            call!(self.fid_ep.ptr(), msg: recv(ptr.cast(), len, descriptor, u64::MAX, context))
        })
    }

    /// Asks for the receive with this context, if it is posted, to end with an error.
    pub(crate) fn cancel(&self, context: *mut c_void) {
        // SAFETY: the context is only compared.
        unsafe { call!(self.fid_ep.ptr(), ops: cancel(context)) };
    }

    /// Sends a message that has no completion.
    ///
    /// # Safety
    ///
    /// It must be readable, and within the limit on injecting.
    #[inline(always)]
    pub(crate) unsafe fn inject(&self, to: sys::fi_addr_t, message: Iov) -> Posted {
        // SAFETY: the caller vouches for it.
        posted(unsafe {
            call!(self.fid_ep.ptr(), msg: inject(message.ptr.cast(), message.len, to))
        })
    }

    /// # Safety
    ///
    /// The bytes, and the [`Context`], are the provider's until the completion.
    #[inline]
    pub(crate) unsafe fn send(
        &self,
        to: sys::fi_addr_t,
        Iov { ptr, len, descriptor }: Iov,
        context: *mut c_void,
    ) -> Posted {
        // SAFETY: the caller vouches for both.
        posted(unsafe {
            call!(self.fid_ep.ptr(), msg: send(ptr.cast(), len, descriptor, to, context))
        })
    }

    /// Posts a read, a write or an atomic. An atomic's iovec must have room for three words: the
    /// result, and then the operands. A write with `cq_data` has a completion at the peer too.
    ///
    /// # Safety
    ///
    /// As for [`Self::send`].
    pub(crate) unsafe fn access(
        &self,
        to: sys::fi_addr_t,
        RemoteAddr { rkey: key, addr }: RemoteAddr,
        op: RdmaOp,
        cq_data: Option<u32>,
        iovs: &[Iov],
        context: *mut c_void,
    ) -> Posted {
        use sys::*;
        let fid_ep = self.fid_ep.ptr();
        let Iov { ptr, descriptor, .. } = iovs[0];
        let mut vectors = [iovec::default(); MAX_IOV];
        let mut descriptors = [null_mut(); MAX_IOV];
        for (index, iov) in iovs.iter().enumerate() {
            vectors[index] = iovec { iov_base: iov.ptr.cast(), iov_len: iov.len };
            descriptors[index] = iov.descriptor;
        }
        let remote = fi_rma_iov { addr, len: iovs.iter().map(|iov| iov.len).sum(), key };
        // SAFETY: the caller vouches for the context, which no other operation has.
        let lists = unsafe {
            let lists = &raw mut (*context.cast::<Context>()).lists;
            lists.write(Lists { vectors, descriptors, remote });
            &mut *lists
        };
        let message = fi_msg_rma {
            msg_iov: lists.vectors.as_ptr(),
            desc: lists.descriptors.as_mut_ptr(),
            iov_count: iovs.len(),
            addr: to,
            rma_iov: &lists.remote,
            rma_iov_count: 1,
            context,
            data: cq_data.unwrap_or(0).into(),
        };
        // SAFETY: the caller vouches for the iovecs, and the description is copied.
        let status = unsafe {
            let word = |index: usize, value: u64| -> *const c_void {
                ptr.cast::<u64>().add(index).write(value);
                ptr.cast::<u64>().add(index).cast()
            };
            let (operand, expected) = match op {
                RdmaOp::Add(operand) => (word(1, operand), null()),
                RdmaOp::CompareSwap { expected, new } => (word(1, new), word(2, expected)),
                _ => (null(), null()),
            };
            let result = ptr.cast();
            match op {
                RdmaOp::Add(_) => {
                    call!(fid_ep, atomic: readwrite(operand, 1, descriptor, result, descriptor, to, addr, key, FI_UINT64, FI_SUM, context))
                }
                RdmaOp::CompareSwap { .. } => {
                    call!(fid_ep, atomic: compwrite(operand, 1, descriptor, expected, descriptor, result, descriptor, to, addr, key, FI_UINT64, FI_CSWAP, context))
                }
                RdmaOp::Write | RdmaOp::WriteBeforeNotice => {
                    let flags = FI_COMPLETION
                        | FI_DELIVERY_COMPLETE
                        | cq_data.map_or(0, |_| FI_REMOTE_CQ_DATA);
                    call!(fid_ep, rma: writemsg(&message, flags.into()))
                }
                RdmaOp::Read | RdmaOp::Flush | RdmaOp::ConfirmReads => {
                    call!(fid_ep, rma: readmsg(&message, FI_COMPLETION.into()))
                }
            }
        };
        posted(status)
    }
}
