//! The requests that the program has handles of.

use std::{cell::RefCell, mem::ManuallyDrop};

use super::{Activity, COMPLETED, Request, status::Status};
use crate::{
    abi::{arguments::Place, constants::*, statuses::Statuses},
    engine::{self, lock::Global},
    error::{Error, Result},
    handle,
    p2p::silent::SilentMessage,
};

static TABLE: Global<RefCell<Table>> =
    Global::new(RefCell::new(Table { entries: Vec::new(), first_free: 0 }));

struct Table {
    entries: Vec<Entry>,
    /// The length of `entries`, if none is free.
    first_free: usize,
}

enum Entry {
    Free { next: usize },
    Silent(SilentMessage),
    General(Box<Request>),
}

impl Table {
    #[inline(always)]
    fn insert(&mut self, make: impl FnOnce() -> Entry) -> i32 {
        let index = self.first_free;
        if index == self.entries.len() {
            self.grow();
        }
        let entry = &mut self.entries[index];
        let Entry::Free { next } = *entry else { unreachable!("the list has only free entries") };
        self.first_free = next;
        // A free entry has nothing to drop.
        std::mem::forget(std::mem::replace(entry, make()));
        handle::compose(REQUEST_NULL, index)
    }

    #[cold]
    fn grow(&mut self) {
        self.entries.push(Entry::Free { next: self.entries.len() + 1 });
    }

    /// Makes a silent message a general request first.
    fn request(&mut self, handle: i32) -> Result<(usize, &mut Request)> {
        let index =
            handle::index_in(REQUEST_NULL, handle).filter(|&index| index < self.entries.len());
        let index = index.ok_or_else(|| invalid(handle))?;
        if let Entry::Silent(_) = self.entries[index]
            && let Entry::Silent(message) = self.take(index)
        {
            let request = Box::new(Activity::Message(message.into_message()?).into());
            // It gets the entry that has just been freed.
            self.insert(|| Entry::General(request));
        }
        match &mut self.entries[index] {
            Entry::General(request) => Ok((index, request)),
            Entry::Free { .. } | Entry::Silent(_) => Err(invalid(handle)),
        }
    }

    #[inline(always)]
    fn take(&mut self, index: usize) -> Entry {
        let next = std::mem::replace(&mut self.first_free, index);
        std::mem::replace(&mut self.entries[index], Entry::Free { next })
    }

    /// Dropping any `Entry` would take a call, and a copy of it.
    #[inline(always)]
    fn free_silent(&mut self, index: usize) {
        match self.take(index) {
            Entry::Silent(SilentMessage { comm, .. }) => drop(comm),
            other => {
                std::mem::forget(other);
                unreachable!("the entry was found to be silent");
            }
        }
    }

    #[inline(always)]
    fn find_silent(&self, handle: i32) -> Option<(usize, &SilentMessage)> {
        let index = handle::index_in(REQUEST_NULL, handle)?;
        if let Entry::Silent(message) = self.entries.get(index)? {
            Some((index, message))
        } else {
            None
        }
    }
}

#[cold]
fn invalid(handle: i32) -> Error {
    handle::invalid(ERR_REQUEST, "request", REQUEST_NULL, handle)
}

pub fn insert(request: Request) -> i32 {
    TABLE.borrow_mut().insert(|| Entry::General(Box::new(request)))
}

#[inline(always)]
pub fn insert_silent(message: SilentMessage) -> i32 {
    // If unwinding had to drop it, it would be put together on the stack, and copying it from there would stall.
    let message = ManuallyDrop::new(message);
    TABLE.borrow_mut().insert(|| Entry::Silent(ManuallyDrop::into_inner(message)))
}

/// `work` must neither use another request nor call one of the program's functions.
#[inline(always)]
pub(super) fn with<T>(handle: i32, work: impl FnOnce(&mut Request) -> T) -> Result<T> {
    Ok(work(TABLE.borrow_mut().request(handle)?.1))
}

pub(super) fn remove(handle: i32) -> Result<Box<Request>> {
    let mut table = TABLE.borrow_mut();
    let (index, _) = table.request(handle)?;
    let Entry::General(request) = table.take(index) else { unreachable!("it has just been found") };
    Ok(request)
}

/// Whether [`conclude_directly`] could be of use.
#[inline(always)]
pub fn is_direct(handle: i32) -> bool {
    handle == COMPLETED || TABLE.borrow().find_silent(handle).is_some()
}

/// Frees the requests of direct paths and stores their statuses, for as long as they have succeeded. Returns how many.
#[inline(always)]
pub fn conclude_directly(
    places: impl IntoIterator<Item = Place>,
    statuses: Statuses,
    waits: bool,
) -> usize {
    let Some(mut endpoint) = engine::endpoint_if_open() else { return 0 };
    let mut table = TABLE.borrow_mut();
    let mut count = 0;
    for place in places {
        let status = statuses.nth(count);
        if let Some((index, message)) = table.find_silent(place.handle()) {
            if !message.conclude(&mut endpoint, status, waits) {
                break;
            }
            table.free_silent(index);
        } else if place.handle() == COMPLETED {
            status.set(Status::EMPTY);
        } else if place.handle() == REQUEST_NULL {
            status.set(Status::EMPTY);
            status.set_field(F_ERROR, SUCCESS);
        } else {
            break;
        }
        place.set(REQUEST_NULL);
        count += 1;
    }
    count
}
