//! Requests for operations of the program's own.

use std::{cell::Cell, rc::Rc};

use super::{Activity, Request, status::Outcome};
use crate::{
    abi::{
        arguments::{Address, Place},
        callbacks::RequestCallbacks,
        constants::*,
    },
    engine::tasks::Latch,
    error::{Error, Result},
};

pub struct Generalized {
    callbacks: Cell<RequestCallbacks>,
    pub completed: Latch,
    /// Whether the program has freed it before it has completed. Its handle stays valid for that call.
    is_freed: Cell<bool>,
}

impl Generalized {
    pub fn cancel(&self) -> Result<()> {
        self.callbacks.get().cancel(self.completed.is_open())
    }

    pub fn query(&self) -> Outcome {
        let (status, result) = self.callbacks.get().query();
        Outcome { status, error: result.err() }
    }

    pub fn free(&self, place: Place) -> Result<()> {
        if self.completed.is_open() {
            super::remove(place.handle())?;
            place.set(REQUEST_NULL);
            return self.callbacks.get().free();
        }
        self.is_freed.set(true);
        place.set(REQUEST_NULL);
        Ok(())
    }
}

pub fn find(handle: i32) -> Result<Rc<Generalized>> {
    let found = super::with(handle, |request| {
        if let Activity::Generalized(it) = &request.activity { Some(it.clone()) } else { None }
    })?;
    found.ok_or_else(|| Error::new(ERR_REQUEST, "the request is not a generalized one"))
}

pub fn start(query: Address, free: Address, cancel: Address, state: Address) -> Result<Request> {
    let callbacks = RequestCallbacks { query, free, cancel, state, is_fortran: false };
    Ok(Activity::Generalized(Rc::new(Generalized {
        callbacks: callbacks.into(),
        completed: Latch::default(),
        is_freed: false.into(),
    }))
    .into())
}

pub fn set_fortran(handle: i32) -> Result<()> {
    find(handle).map(|request| {
        request.callbacks.update(|callbacks| RequestCallbacks { is_fortran: true, ..callbacks })
    })
}

pub fn complete(handle: i32) -> Result<()> {
    let request = find(handle)?;
    request.completed.open();
    if !request.is_freed.get() {
        return Ok(());
    }
    super::remove(handle)?;
    request.callbacks.get().free()
}
