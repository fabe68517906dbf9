//! What every exported function does around its work: it takes the lock, stops a panic, and raises an error.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
};

use super::constants::{ERR_INTERN, SUCCESS};
use crate::{
    engine::lock,
    error::{
        Error, Result,
        handler::{self, Origin},
    },
};

#[inline(always)]
pub fn call(
    name: &'static str,
    origin: Origin,
    takes_lock: bool,
    work: impl FnOnce() -> Result<()>,
) -> i32 {
    if takes_lock {
        lock::acquire();
    }
    let outcome =
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| Err(from_panic(payload)));
    match outcome {
        Ok(()) if takes_lock => lock::release(),
        Ok(()) => {}
        Err(error) => return raise(name, origin, takes_lock, error),
    }
    SUCCESS
}

#[cold]
fn from_panic(_payload: Box<dyn Any + Send>) -> Error {
    Error::new(ERR_INTERN, "the library has a fault of its own, which it has printed")
}

/// The program's handler runs last, with nothing held, since it may throw or `longjmp`.
#[cold]
#[inline(never)]
fn raise(name: &str, origin: Origin, has_lock: bool, error: Error) -> i32 {
    if !has_lock {
        lock::acquire();
    }
    let (code, callback) = handler::raise(name, origin, error);
    lock::release();
    callback.map_or(code, |(callback, handle)| callback.call(handle, code))
}
