//! The tools interface, which has no variables, categories or events.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use crate::abi::{arguments::Address, constants::*};

static INITIALIZATIONS: AtomicI32 = AtomicI32::new(0);
static LAST_SESSION: AtomicI32 = AtomicI32::new(0);

/// The error of a call that names something, which cannot exist.
pub fn refuse(class: i32) -> i32 {
    if INITIALIZATIONS.load(Relaxed) > 0 { class } else { T_ERR_NOT_INITIALIZED }
}

fn answer<T>(place: Address, value: i32) -> i32 {
    let code = refuse(if place.is_null() { T_ERR_INVALID } else { SUCCESS });
    if let Some(place) = place.place::<T>().filter(|_| code == SUCCESS) {
        place.set(value);
    }
    code
}

pub fn init_thread(required: i32, provided: Address) -> i32 {
    INITIALIZATIONS.fetch_add(1, Relaxed);
    answer::<i32>(provided, required)
}

pub fn finalize() -> i32 {
    let counted =
        INITIALIZATIONS.fetch_update(Relaxed, Relaxed, |count| (count > 0).then(|| count - 1));
    counted.map_or(T_ERR_NOT_INITIALIZED, |_| SUCCESS)
}

pub fn count(number: Address) -> i32 {
    answer::<i32>(number, 0)
}

/// A session has no variables, and so no state.
pub fn create_session(session: Address) -> i32 {
    answer::<isize>(session, LAST_SESSION.fetch_add(1, Relaxed).saturating_add(1))
}

pub fn free_session(session: Address) -> i32 {
    let exists = session
        .place::<isize>()
        .is_some_and(|place| (1..=LAST_SESSION.load(Relaxed).into()).contains(&place.get()));
    if exists { answer::<isize>(session, 0) } else { refuse(T_ERR_INVALID_SESSION) }
}
