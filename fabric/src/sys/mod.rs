//! libfabric, opened at run time, and ownership of what it creates.

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
pub(crate) mod signals;

use std::{ffi::CStr, ptr::NonNull, sync::OnceLock};

pub use bindings::*;
use matchwire_transport::{Error, ErrorKind, Result};

/// The version of the interface that the bindings describe. Later libraries still offer it.
pub(crate) const VERSION: u32 = 1 << 16 | 17;

static LIBRARY: OnceLock<Result<Libfabric, String>> = OnceLock::new();

// SAFETY: the section holds the functions that the loader calls, and this one takes no argument.
#[unsafe(link_section = ".init_array")]
#[used]
#[cfg(not(miri))]
static AT_LOAD: extern "C" fn() = let_slingshot_match_in_software;

/// Many senders at once can exhaust a Slingshot NIC's room for unexpected messages, which is fatal in its default
/// mode. Only a variable changes that, so it is set before the program has threads.
#[cfg_attr(miri, allow(dead_code))]
extern "C" fn let_slingshot_match_in_software() {
    const MODE: &str = "FI_CXI_RX_MATCH_MODE";
    if std::env::var_os(MODE).is_none() && std::path::Path::new("/sys/class/cxi").exists() {
        matchwire_transport::set_variable_if_alone(MODE, "hybrid");
    }
}

/// Opens the library, for good.
pub(crate) fn load() -> Result<()> {
    let open = || {
        // SAFETY: its initialisers set up their own state, and handlers that are put right here.
        let library = signals::keeping_all(|| unsafe { Libfabric::new("libfabric.so.1") });
        let library = library.map_err(|cause| format!("{cause}; install libfabric"))?;
        // SAFETY: the call takes nothing.
        match unsafe { library.fi_version() } {
            VERSION.. => Ok(library),
            old => Err(format!(
                "libfabric is {}.{}, and 1.17 or later is needed",
                old >> 16,
                old as u16
            )),
        }
    };
    LIBRARY.get_or_init(open).as_ref().map(drop).map_err(unavailable)
}

pub(crate) fn unavailable(why: impl std::fmt::Display) -> Error {
    matchwire_transport::unavailable("fabric", why)
}

pub(crate) fn library() -> &'static Libfabric {
    LIBRARY.get().and_then(|library| library.as_ref().ok()).expect("`load` has succeeded")
}

/// # Safety
///
/// It must be null or a C string.
pub(crate) unsafe fn text(string: *const std::ffi::c_char) -> String {
    // SAFETY: the caller vouches for it.
    let string = unsafe { string.as_ref().map(|first| CStr::from_ptr(first)) };
    string.unwrap_or_default().to_string_lossy().into_owned()
}

/// What one of libfabric's error numbers means.
pub(crate) fn describe(number: i32) -> String {
    // SAFETY: it returns a static string for any number.
    unsafe { text(library().fi_strerror(number.saturating_abs())) }
}

/// The outcome of a call that returns zero or a negated error number. The low ones are `errno`'s.
pub(crate) fn check(status: i32, action: &str) -> Result<()> {
    match status.unsigned_abs() {
        0 => Ok(()),
        number @ ..FI_EOTHER => {
            Err(Error::system(action, std::io::Error::from_raw_os_error(number as i32)))
        }
        _ => Err(Error::new(
            ErrorKind::System,
            format_args!("cannot {action}: {}", describe(status)),
        )),
    }
}

/// Calls an entry of one of an object's tables, as the headers' inline functions do. One that the provider has left
/// out gives `-FI_ENOSYS`.
macro_rules! call {
    ($object:expr, $($table:ident).+ : $function:ident($($argument:expr),*)) => {{
        let object = $object;
        match (*object).$($table).+.as_ref().and_then(|table| table.$function) {
            Some(function) => function(object.cast() $(, $argument)*),
            None => -($crate::sys::FI_ENOSYS as i32) as _,
        }
    }};
}
pub(crate) use call;

/// An object that starts with a `fid`, and is closed when this is dropped. Whoever holds several
/// declares each before those that it depends on.
pub(crate) struct Owned<T>(Option<NonNull<T>>);

impl<T> Owned<T> {
    /// Has `open` fill in the pointer that it is given.
    pub(crate) fn open(action: &str, open: impl FnOnce(*mut *mut T) -> i32) -> Result<Self> {
        let mut object = std::ptr::null_mut();
        check(open(&mut object), action).map(|()| Self(NonNull::new(object)))
    }

    #[inline(always)]
    pub(crate) fn ptr(&self) -> *mut T {
        self.0.map_or(std::ptr::null_mut(), NonNull::as_ptr)
    }

    pub(crate) fn fid(&self) -> *mut fid {
        self.ptr().cast()
    }

    /// Returns false, and stays open, if the provider refuses.
    pub(crate) fn close(&mut self) -> bool {
        // SAFETY: it is open, and its owner is the last to use it.
        self.0.take_if(|object| unsafe { call!(object.as_ptr().cast::<fid>(), ops: close()) } == 0);
        self.0.is_none()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        self.close();
    }
}
