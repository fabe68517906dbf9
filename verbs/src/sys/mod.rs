//! libibverbs, opened at run time, and ownership of what it creates.

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;

use std::{ffi::CStr, io, ptr::NonNull, sync::OnceLock};

pub use bindings::*;
use matchwire_transport::{Error, Result};

static LIBRARY: OnceLock<Result<Libibverbs, String>> = OnceLock::new();

/// Opens the library, for good.
pub(crate) fn load() -> Result<()> {
    // SAFETY: its initialisers only set up its own state.
    let open = || unsafe { Libibverbs::new("libibverbs.so.1") }.map_err(|cause| cause.to_string());
    LIBRARY.get_or_init(open).as_ref().map(drop).map_err(|cause| {
        unavailable(format_args!("{cause}; install rdma-core (libibverbs1 and ibverbs-providers)"))
    })
}

pub(crate) fn unavailable(why: impl std::fmt::Display) -> Error {
    matchwire_transport::unavailable("verbs", why)
}

pub(crate) fn ibverbs() -> &'static Libibverbs {
    LIBRARY.get().and_then(|library| library.as_ref().ok()).expect("`load` has succeeded")
}

/// The library's words for a CQE's status.
pub(crate) fn status_text(status: ibv_wc_status) -> String {
    // SAFETY: it returns a static string for any number.
    unsafe { CStr::from_ptr(ibverbs().ibv_wc_status_str(status)) }.to_string_lossy().into_owned()
}

/// The outcome of a call that returns zero, or else an error number or -1 with `errno`.
#[inline]
pub(crate) fn check(status: i32, action: &str) -> Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(Error::system(action, io::Error::from_raw_os_error(status))),
        _ => Err(Error::system(action, io::Error::last_os_error())),
    }
}

/// An object of the library, which is destroyed when this is dropped. Whoever holds several
/// declares each before those that it depends on.
pub(crate) struct Owned<T>(*mut T, fn(*mut T) -> bool);

// SAFETY: the library locks its own objects.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes the result of a call that returns null, with `errno`, when it fails.
    pub(crate) fn new(object: *mut T, destroy: fn(*mut T) -> bool, action: &str) -> Result<Self> {
        let object =
            NonNull::new(object).ok_or_else(|| Error::system(action, io::Error::last_os_error()));
        Ok(Self(object?.as_ptr(), destroy))
    }

    #[inline(always)]
    pub(crate) fn ptr(&self) -> *mut T {
        self.0
    }

    /// Destroys it, after which its pointer is null. Returns false if the library refuses.
    pub(crate) fn destroy(&mut self) -> bool {
        if !self.0.is_null() && self.1(self.0) {
            self.0 = std::ptr::null_mut();
        }
        self.0.is_null()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        self.destroy();
    }
}

/// What a call that destroys an object returns.
pub(crate) trait Status {
    fn is_success(&self) -> bool;
}

impl Status for i32 {
    fn is_success(&self) -> bool {
        *self == 0
    }
}

impl Status for () {
    fn is_success(&self) -> bool {
        true
    }
}

/// Owns the result of a call, given the function that destroys it and what the call was to do.
macro_rules! own {
    ($object:expr, $destroy:ident, $action:expr) => {{
        fn destroy<T>(object: *mut T) -> bool {
            // SAFETY: it was created by the matching call, and its owner is the last to use it.
            let status = unsafe { $crate::sys::ibverbs().$destroy(object.cast()) };
            $crate::sys::Status::is_success(&status)
        }
        $crate::sys::Owned::new($object, destroy, $action)
    }};
}
pub(crate) use own;

/// Calls one of the functions that `verbs.h` defines inline, through its device's table.
macro_rules! fast {
    ($function:ident($object:expr $(, $argument:expr)*)) => {{
        let object = $object;
        (*(*object).context).ops.$function.expect("every driver has it")(object $(, $argument)*)
    }};
}
pub(crate) use fast;
