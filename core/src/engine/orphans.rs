//! Handles that were dropped away from their endpoint, which cleans up at its next call.

use std::sync::{
    Mutex, PoisonError, Weak,
    atomic::{AtomicBool, Ordering},
};

use super::OpId;
use crate::memory::Store;

pub(crate) enum Orphan {
    Claim(u32),
    Operation(OpId),
    Segment(Weak<Store>),
}

#[derive(Default)]
pub(crate) struct Orphans {
    any: AtomicBool,
    list: Mutex<Vec<Orphan>>,
}

impl Orphans {
    pub(crate) fn push(&self, orphan: Orphan) {
        let mut list = self.list.lock().unwrap_or_else(PoisonError::into_inner);
        list.push(orphan);
        self.any.store(true, Ordering::Relaxed);
    }

    #[inline(always)]
    pub(crate) fn any(&self) -> bool {
        self.any.load(Ordering::Relaxed)
    }

    pub(crate) fn take(&self) -> Vec<Orphan> {
        let mut list = self.list.lock().unwrap_or_else(PoisonError::into_inner);
        self.any.store(false, Ordering::Relaxed);
        std::mem::take(&mut list)
    }
}
