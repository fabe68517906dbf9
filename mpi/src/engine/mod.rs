//! Owns the endpoint, and makes its progress.
//!
//! An operation on the endpoint is a [`transfer`], and one with several steps may be left to [`tasks`]. Both are futures,
//! for which a blocking call is [`waiting`]. The [`helper`] makes progress while the program computes.

pub mod helper;
pub mod lock;
pub mod tasks;
pub mod transfer;
pub mod waiting;

use std::cell::{RefCell, RefMut};

use lock::Global;
use matchwire::Endpoint;

use crate::{
    abi::constants::ERR_OTHER,
    error::{Error, Result},
};

static ENDPOINT: Global<RefCell<Option<Endpoint>>> = Global::new(RefCell::new(None));

#[cold]
pub fn not_initialized() -> Error {
    Error::new(ERR_OTHER, "MPI has not been initialized, or has been finalized")
}

#[inline(always)]
pub fn endpoint() -> Result<RefMut<'static, Endpoint>> {
    RefMut::filter_map(ENDPOINT.borrow_mut(), Option::as_mut).map_err(|_| not_initialized())
}

/// The endpoint, unless it is not open or is already borrowed.
#[inline(always)]
pub fn endpoint_if_open() -> Option<RefMut<'static, Endpoint>> {
    RefMut::filter_map(ENDPOINT.try_borrow_mut().ok()?, Option::as_mut).ok()
}

pub fn open(endpoint: Endpoint) {
    lock::set_interrupter(Some(endpoint.waker()));
    ENDPOINT.replace(Some(endpoint));
}

/// Gives the endpoint up. Whatever has not ended is forgotten once it has closed.
pub fn close() {
    lock::set_interrupter(None);
    drop(ENDPOINT.take());
    tasks::clear();
    transfer::clear();
}

/// Whether a call may block in the endpoint, since no task or other thread depends on it.
#[inline(always)]
pub fn is_exclusive() -> bool {
    !lock::is_shared() && tasks::are_none()
}
