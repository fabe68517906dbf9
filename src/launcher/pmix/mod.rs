//! A client of PMIx, through a libpmix that is opened at run time.

#![allow(unsafe_code)]

mod barriers;
#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod collection;
mod datastore;
mod succession;

use std::{
    ffi::{CStr, CString, c_char},
    path::Path,
    ptr,
    sync::{
        OnceLock, PoisonError, RwLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use bindings::*;
use collection::TRIAL;
use matchwire_transport::LocalRanks;
use nix::libc;
use succession::Succession;

use super::{Launcher, Placement, failure};
use crate::Result;

/// The rank that stands for the whole job. bindgen cannot translate the header's macro.
const PMIX_RANK_WILDCARD: pmix_rank_t = u32::MAX - 1;

/// How often to look for a value that a rank has yet to put.
const GLANCE: Duration = Duration::from_millis(2);

/// How long a launcher has to kill a rank that aborts. Open MPI 5's can hang if the rank exits first.
const LAST_WORDS: Duration = Duration::from_secs(5);

pub(super) struct Pmix {
    /// The library is never unloaded, since it has a thread.
    library: &'static Libpmix,
    me: pmix_proc_t,
    size: u32,
    succession: &'static Succession,
    join_timeout: Duration,
    /// Whether values go through the datastore, as those of a later program on several nodes do if they can.
    uses_datastore: bool,
    /// Whether a fence brings all the values that are needed from other nodes, once that is known.
    collects: OnceLock<bool>,
    /// What has come of the fence that shows every rank to have started.
    start: OnceLock<Result<()>>,
    /// Whether the connection with the server has broken.
    is_cut_off: AtomicBool,
    /// How many barriers a later program of the rank has entered.
    barriers: AtomicU64,
    /// The library takes calls from several threads at once, but none once it is being finalized.
    is_finalized: RwLock<bool>,
}

/// What this node's server does when it is asked for a value that it lacks.
#[derive(Clone, Copy, PartialEq)]
enum Wait {
    Never,
    ForOwner,
}

/// A value that the library has filled in.
struct Value(pmix_value_t);

impl Value {
    fn number(&self) -> Option<u32> {
        // SAFETY: its type says which field of the union is set.
        unsafe {
            match u32::from(self.0.type_) {
                PMIX_UINT32 => Some(self.0.data.uint32),
                PMIX_UINT16 => Some(self.0.data.uint16.into()),
                _ => None,
            }
        }
    }

    fn object(&self) -> Option<pmix_byte_object_t> {
        if u32::from(self.0.type_) != PMIX_BYTE_OBJECT {
            return None;
        }
        // SAFETY: as above.
        Some(unsafe { self.0.data.bo }).filter(|object| !object.bytes.is_null())
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        if let Some(object) = self.object() {
            // SAFETY: the bytes came from `malloc`, and are the caller's. This is what
            // PMIX_VALUE_DESTRUCT does to these types, for which older libraries have no function.
            unsafe { libc::free(object.bytes.cast()) };
        }
    }
}

/// A value that points to `bytes`, for the library to copy.
fn object(bytes: &[u8]) -> pmix_value_t {
    let mut value = pmix_value_t { type_: PMIX_BYTE_OBJECT as _, ..Default::default() };
    value.data.bo = pmix_byte_object_t { bytes: bytes.as_ptr() as _, size: bytes.len() };
    value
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
            uses_datastore: false,
            collects: OnceLock::new(),
            start: OnceLock::new(),
            is_cut_off: AtomicBool::new(false),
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
        let size = pmix.fetch(PMIX_RANK_WILDCARD, standard(PMIX_JOB_SIZE), Wait::Never)?.number();
        pmix.size = size.ok_or_else(|| failure("the launcher's PMIX_JOB_SIZE is not a number"))?;
        if pmix.placement()? == Placement::Together {
            pmix.collects = true.into();
        } else if pmix.succession.program == 0 {
            pmix.put(TRIAL, &[0])?;
        } else {
            pmix.uses_datastore = pmix.publish(TRIAL, &[0]).is_ok();
            // Only `mpirun` fails to collect, and it has a datastore.
            pmix.collects = true.into();
        }
        Ok(pmix)
    }

    /// A number that the launcher has given the server.
    fn number(&self, rank: u32, key: &'static [u8]) -> Option<u32> {
        self.fetch(rank, standard(key), Wait::Never).ok()?.number()
    }

    fn local_ranks(&self) -> LocalRanks {
        LocalRanks {
            index: self.number(self.me.rank, PMIX_LOCAL_RANK).unwrap_or(self.me.rank),
            count: self.number(PMIX_RANK_WILDCARD, PMIX_LOCAL_SIZE).unwrap_or(1).max(1),
        }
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
                if matches!(status, PMIX_ERR_UNREACH | PMIX_ERR_LOST_CONNECTION) {
                    self.is_cut_off.store(true, Ordering::Relaxed);
                }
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

    fn fence(&self) -> Result<()> {
        // Each node's server should then have every value, even once the node that it came from has ended.
        let collect = flag(PMIX_COLLECT_DATA);
        // SAFETY: no processes means the whole job, and the directive outlives the call.
        self.call("Fence", || unsafe { self.library.PMIx_Fence(ptr::null(), 0, &collect, 1) })
    }

    fn fetch(&self, rank: u32, key: &CStr, wait: Wait) -> Result<Value> {
        let owner = pmix_proc_t { rank, ..self.me };
        let mut value = ptr::null_mut();
        let mut immediate = flag(PMIX_IMMEDIATE);
        immediate.value.data.flag = wait == Wait::Never;
        let name = format!("Get of {}", key.to_string_lossy());
        // SAFETY: the arguments outlive the call, which blocks.
        self.call(&name, || unsafe {
            self.library.PMIx_Get(&owner, key.as_ptr(), &immediate, 1, &mut value)
        })?;
        if value.is_null() {
            return Err(failure(format_args!("PMIx_{name} is empty")));
        }
        // SAFETY: it came from `malloc`, and is the caller's.
        unsafe {
            let contents = Value(value.read());
            libc::free(value.cast());
            Ok(contents)
        }
    }
}

impl Launcher for Pmix {
    fn rank_and_size(&self) -> (u32, u32) {
        (self.me.rank, self.size)
    }

    fn placement(&self) -> Result<Placement> {
        let local = self.local_ranks();
        if local.count == self.size {
            return Ok(Placement::Together);
        }
        let node = self.number(self.me.rank, PMIX_NODEID);
        Ok(node.map_or(Placement::Unknown, |node| Placement::Node(node, local)))
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        if self.uses_datastore {
            return self.publish(key, bytes);
        }
        let key = self.own(key);
        let mut value = object(bytes);
        // SAFETY: the library copies the key and the value, and changes neither.
        self.call("Put", || unsafe {
            self.library.PMIx_Put(PMIX_GLOBAL as _, key.as_ptr(), &mut value)
        })?;
        // SAFETY: the library is initialised.
        self.call("Commit", || unsafe { self.library.PMIx_Commit() })
    }

    fn get(&self, rank: u32, key: &str) -> Result<Vec<u8>> {
        let value = if self.uses_datastore {
            self.look_up(rank, key)?
        } else {
            let wait = if self.fails_to_collect() { Wait::ForOwner } else { Wait::Never };
            self.fetch(rank, &self.own(key), wait)?
        };
        let object = value
            .object()
            .ok_or_else(|| failure(format_args!("the launcher damaged the {key}")))?;
        // SAFETY: the bytes live as long as the value.
        Ok(unsafe { std::slice::from_raw_parts(object.bytes.cast(), object.size) }.to_vec())
    }

    fn barrier(&self) -> Result<()> {
        if self.succession.program > 0 {
            let number = self.barriers.fetch_add(1, Ordering::Relaxed);
            if self.uses_datastore {
                return self.meet_in_datastore(number);
            } else if self.placement()? == Placement::Together {
                return self.meet_on_node(number);
            } else if number == 0 {
                return self.fence_in_time();
            }
        }
        self.await_start()?;
        self.fence()
    }

    fn share(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.put(key, bytes)?;
        self.barrier()?;
        if self.fails_to_collect() { self.collect(key) } else { Ok(()) }
    }

    fn is_serial(&self) -> bool {
        false
    }

    /// Open MPI 5 can hang if it is told to kill ranks that it is still starting. This is a fence of
    /// its own, since ranks that passed a barrier would miss the values of one that is ending the job.
    fn await_start(&self) -> Result<()> {
        if self.succession.program > 0 {
            return Ok(());
        }
        self.start.get_or_init(|| self.fence().and_then(|()| self.try_collection())).clone()
    }

    fn abort(&self, code: u8) {
        // SAFETY: no processes means the whole job.
        let outcome = self.call("Abort", || unsafe {
            self.library.PMIx_Abort(code.into(), c"matchwire".as_ptr(), ptr::null_mut(), 0)
        });
        if outcome.is_ok() {
            std::thread::sleep(LAST_WORDS);
        }
    }

    fn finalize(&self) {
        *self.is_finalized.write().unwrap_or_else(PoisonError::into_inner) = true;
        // SAFETY: no other call is under way, or will be made.
        unsafe { self.library.PMIx_Finalize(ptr::null(), 0) };
    }
}
