//! A client of PMIx, through a libpmix that is opened at run time.

#![allow(unsafe_code)]

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod succession;

use std::{
    ffi::{CStr, CString, c_char, c_void},
    path::Path,
    ptr::{self, NonNull},
    sync::{
        PoisonError, RwLock,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, Sender},
    },
    time::Duration,
};

use bindings::*;
use nix::libc;
use succession::Succession;

use super::{Launcher, Placement, failure};
use crate::{Result, bootstrap::within};

/// The rank that stands for the whole job. bindgen cannot translate the header's macro.
const PMIX_RANK_WILDCARD: pmix_rank_t = u32::MAX - 1;

/// How often to look for a value that a rank has yet to put.
const GLANCE: Duration = Duration::from_millis(2);

pub(super) struct Pmix {
    /// The library is never unloaded, since it has a thread.
    library: &'static Libpmix,
    me: pmix_proc_t,
    size: u32,
    succession: Succession,
    join_timeout: Duration,
    /// How many barriers a later program of the rank has entered.
    barriers: AtomicU64,
    /// The library takes calls from several threads at once, but none once it is being finalized.
    is_finalized: RwLock<bool>,
}

/// What `PMIx_Get` has allocated.
struct Value(NonNull<pmix_value_t>);

impl Value {
    fn number(&self) -> Option<u32> {
        // SAFETY: the value is live, and its type says which field of the union is set.
        unsafe {
            let value = self.0.as_ref();
            match u32::from(value.type_) {
                PMIX_UINT32 => Some(value.data.uint32),
                PMIX_UINT16 => Some(value.data.uint16.into()),
                _ => None,
            }
        }
    }

    fn object(&self) -> Option<pmix_byte_object_t> {
        // SAFETY: as above.
        let object = unsafe {
            let value = self.0.as_ref();
            if u32::from(value.type_) == PMIX_BYTE_OBJECT { Some(value.data.bo) } else { None }
        };
        object.filter(|object| !object.bytes.is_null())
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        // SAFETY: both came from `malloc`, and are the caller's. This is what PMIX_VALUE_RELEASE
        // does to these types, for which older libraries have no function.
        unsafe {
            if let Some(object) = self.object() {
                libc::free(object.bytes.cast());
            }
            libc::free(self.0.as_ptr().cast());
        }
    }
}

/// One of the header's keys, with the terminator that bindgen keeps.
fn standard(key: &'static [u8]) -> &'static CStr {
    CStr::from_bytes_with_nul(key).expect("it is a C string")
}

/// Turns on the directive `key`.
fn flag(key: &'static [u8]) -> pmix_info_t {
    let mut info = pmix_info_t::default();
    info.key.iter_mut().zip(key).for_each(|(to, &from)| *to = from as c_char);
    info.value.type_ = PMIX_BOOL as _;
    info.value.data.flag = true;
    info
}

impl Pmix {
    pub(super) fn join(path: &Path, join_timeout: Duration) -> Result<Self> {
        let succession = Succession::enter()?;
        // SAFETY: the library's initialisers set up only its own state.
        let library = unsafe { Libpmix::new(path) }.map_err(|cause| {
            failure(format_args!(
                "a PMIx launcher started this process, but libpmix cannot be loaded: {cause}; \
                 install it, or set MATCHWIRE_PMIX_LIBRARY to the launcher's own libpmix.so.2"
            ))
        })?;
        let library = &*Box::leak(Box::new(library));
        let mut me = pmix_proc_t::default();
        let mut pmix = Self {
            library,
            me,
            size: 0,
            succession,
            join_timeout,
            barriers: AtomicU64::new(0),
            is_finalized: RwLock::new(false),
        };
        // SAFETY: it fills in `me`, and is given no directives.
        let init = || unsafe { library.PMIx_Init(&mut me, ptr::null_mut(), 0) };
        pmix.call("Init", init).map_err(|error| {
            failure(format_args!(
                "{error}; a wrapper must pass on the PMIX_* variables, and the files that they name"
            ))
        })?;
        pmix.me = me;
        let size = pmix.fetch(PMIX_RANK_WILDCARD, standard(PMIX_JOB_SIZE))?.number();
        pmix.size = size.ok_or_else(|| failure("the launcher's PMIX_JOB_SIZE is not a number"))?;
        Ok(pmix)
    }

    /// The server may still have the values of the rank's earlier programs.
    fn own(&self, key: &str) -> CString {
        let program = self.succession.program;
        CString::new(format!("matchwire-{program}-{key}")).expect("a key has no zero")
    }

    fn call(&self, name: &str, function: impl FnOnce() -> pmix_status_t) -> Result<()> {
        let is_finalized = self.is_finalized.read().unwrap_or_else(PoisonError::into_inner);
        if *is_finalized {
            return Err(failure("the process is exiting"));
        }
        match function() {
            status if status == PMIX_SUCCESS as pmix_status_t => Ok(()),
            status => {
                // SAFETY: it returns a static string for any status.
                let why = unsafe { CStr::from_ptr(self.library.PMIx_Error_string(status)) };
                let advice = match self.succession.program {
                    0 => "",
                    _ => {
                        "; if it cannot serve a rank's later programs, give each a launcher of its own"
                    }
                };
                Err(failure(format_args!(
                    "the launcher failed PMIx_{name}: {}{advice}",
                    why.to_string_lossy()
                )))
            }
        }
    }

    /// A barrier for the ranks of one node. A busy server can take a client's finalizing for a
    /// crash, and from then on ends each fence one rank early.
    fn meet_without_fence(&self, number: u64) -> Result<()> {
        let key = format!("barrier-{number}");
        self.put(&key, &[0])?;
        for rank in (0..self.size).filter(|&rank| rank != self.me.rank) {
            loop {
                let has_ended = self.succession.has_ended(rank);
                match self.get(rank, &key) {
                    Ok(_) => break,
                    Err(_) if has_ended => {
                        return Err(failure(format_args!("rank {rank} has ended")));
                    }
                    Err(_) => std::thread::sleep(GLANCE),
                }
            }
        }
        Ok(())
    }

    /// The first fence of a later program. No server says that a rank of another node has ended without one,
    /// and not all of them honour `PMIX_TIMEOUT`.
    fn fence_in_time(&self) -> Result<()> {
        /// What the library may use until it has called back.
        struct Fence {
            collect: pmix_info_t,
            sender: Sender<pmix_status_t>,
        }
        extern "C" fn ended(status: pmix_status_t, fence: *mut c_void) {
            // SAFETY: it is the box below, and the library calls this once.
            let _ = unsafe { Box::from_raw(fence.cast::<Fence>()) }.sender.send(status);
        }
        let (sender, receiver) = mpsc::channel();
        let mut is_late = false;
        self.call("Fence", || {
            let fence = Box::into_raw(Box::new(Fence { collect: flag(PMIX_COLLECT_DATA), sender }));
            // SAFETY: no processes means the whole job, and the directive lasts until the callback.
            let started = unsafe {
                let collect = &raw const (*fence).collect;
                self.library.PMIx_Fence_nb(ptr::null(), 0, collect, 1, Some(ended), fence.cast())
            };
            let success = PMIX_SUCCESS as pmix_status_t;
            if started != success {
                // SAFETY: the library calls back only for a fence that it has started.
                drop(unsafe { Box::from_raw(fence) });
                return if started == PMIX_OPERATION_SUCCEEDED { success } else { started };
            }
            let outcome = receiver.recv_timeout(self.join_timeout);
            is_late = outcome.is_err();
            outcome.unwrap_or(success)
        })?;
        if is_late {
            return Err(failure(format_args!(
                "a rank of another node has not started its next program {}; every rank must run as many",
                within(self.join_timeout)
            )));
        }
        Ok(())
    }

    fn fetch(&self, rank: u32, key: &CStr) -> Result<Value> {
        let owner = pmix_proc_t { rank, ..self.me };
        let mut value = ptr::null_mut();
        // Everything asked for is with this node's server, which must not wait for what is not.
        let immediate = flag(PMIX_IMMEDIATE);
        let name = format!("Get of {}", key.to_string_lossy());
        // SAFETY: the arguments outlive the call, which blocks.
        self.call(&name, || unsafe {
            self.library.PMIx_Get(&owner, key.as_ptr(), &immediate, 1, &mut value)
        })?;
        NonNull::new(value).map(Value).ok_or_else(|| failure(format_args!("PMIx_{name} is empty")))
    }
}

impl Launcher for Pmix {
    fn rank_and_size(&self) -> (u32, u32) {
        (self.me.rank, self.size)
    }

    fn placement(&self) -> Result<Placement> {
        let number = |rank, key: &'static [u8]| self.fetch(rank, standard(key)).ok()?.number();
        let count = number(PMIX_RANK_WILDCARD, PMIX_LOCAL_SIZE);
        if count == Some(self.size) {
            return Ok(Placement::Together);
        }
        let index = number(self.me.rank, PMIX_LOCAL_RANK).unwrap_or(self.me.rank);
        let local = matchwire_transport::LocalRanks { index, count: count.unwrap_or(1).max(1) };
        let node = number(self.me.rank, PMIX_NODEID);
        Ok(node.map_or(Placement::Unknown, |node| Placement::Node(node, local)))
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let key = self.own(key);
        let mut value = pmix_value_t { type_: PMIX_BYTE_OBJECT as _, ..Default::default() };
        value.data.bo = pmix_byte_object_t { bytes: bytes.as_ptr() as _, size: bytes.len() };
        // SAFETY: the library copies the key and the value, and changes neither.
        self.call("Put", || unsafe {
            self.library.PMIx_Put(PMIX_GLOBAL as _, key.as_ptr(), &mut value)
        })?;
        // SAFETY: the library is initialised.
        self.call("Commit", || unsafe { self.library.PMIx_Commit() })
    }

    fn get(&self, rank: u32, key: &str) -> Result<Vec<u8>> {
        let value = self.fetch(rank, &self.own(key))?;
        let object = value
            .object()
            .ok_or_else(|| failure(format_args!("the launcher damaged the {key}")))?;
        // SAFETY: the bytes live as long as the value.
        Ok(unsafe { std::slice::from_raw_parts(object.bytes.cast(), object.size) }.to_vec())
    }

    fn barrier(&self) -> Result<()> {
        if self.succession.program > 0 {
            let number = self.barriers.fetch_add(1, Ordering::Relaxed);
            if self.placement()? == Placement::Together {
                return self.meet_without_fence(number);
            } else if number == 0 {
                return self.fence_in_time();
            }
        }
        // Each node's server then has every value, even once the node that it came from has ended.
        let collect = flag(PMIX_COLLECT_DATA);
        // SAFETY: no processes means the whole job, and the directive outlives the call.
        self.call("Fence", || unsafe { self.library.PMIx_Fence(ptr::null(), 0, &collect, 1) })
    }

    fn is_serial(&self) -> bool {
        false
    }

    fn abort(&self, code: u8) {
        // SAFETY: no processes means the whole job.
        let _ = self.call("Abort", || unsafe {
            self.library.PMIx_Abort(code.into(), c"matchwire".as_ptr(), ptr::null_mut(), 0)
        });
    }

    fn finalize(&self) {
        *self.is_finalized.write().unwrap_or_else(PoisonError::into_inner) = true;
        // SAFETY: no other call is under way, or will be made.
        unsafe { self.library.PMIx_Finalize(ptr::null(), 0) };
    }
}
