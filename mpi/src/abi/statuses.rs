//! The program's `MPI_Status`, or its array of them.

use super::constants::{ERR_ARG, F_ERROR, F_STATUS_SIZE, STATUS_IGNORE};
use crate::{
    error::{Result, ensure},
    request::status::Status,
};

pub type Fields = [i32; F_STATUS_SIZE as usize];

/// The length takes the first field and all but the lowest bit of the second, which tells of a cancel.
#[inline(always)]
pub fn encode(status: Status) -> [i32; F_ERROR as usize] {
    let high = ((status.bytes >> 32) as i32) << 1 | i32::from(status.is_cancelled);
    [status.bytes as i32, high, status.source, status.tag]
}

pub fn decode([low, high, source, tag, _]: Fields) -> Status {
    let bytes = i64::from(high.cast_unsigned() >> 1) << 32 | i64::from(low.cast_unsigned());
    Status { source, tag, bytes, is_cancelled: high & 1 == 1 }
}

#[derive(Clone, Copy)]
pub struct Statuses(*mut Fields);

impl Statuses {
    pub const IGNORED: Self = Self(std::ptr::without_provenance_mut(STATUS_IGNORE as usize));

    /// # Safety
    ///
    /// See [the module](super).
    #[inline(always)]
    pub unsafe fn new(pointer: *mut u8) -> Self {
        Self(pointer.cast())
    }

    #[inline(always)]
    pub fn is_ignored(self) -> bool {
        self.0.addr() <= STATUS_IGNORE as usize
    }

    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Refuses a null pointer, before a call that would have a status to store does anything.
    #[inline(always)]
    pub fn check(self) -> Result<()> {
        ensure!(!self.0.is_null(), ERR_ARG, "the status is a null pointer; give MPI_STATUS_IGNORE");
        Ok(())
    }

    #[inline(always)]
    pub fn nth(self, index: usize) -> Self {
        if self.is_ignored() { self } else { Self(self.0.wrapping_add(index)) }
    }

    /// Leaves the error field alone, as the standard asks.
    #[inline(always)]
    pub fn set(self, status: Status) {
        if !self.is_ignored() {
            // SAFETY: it is the program's status.
            unsafe { self.0.cast::<[i32; F_ERROR as usize]>().write_unaligned(encode(status)) }
        }
    }

    pub fn set_field(self, field: i32, value: i32) {
        assert!((0..F_STATUS_SIZE).contains(&field));
        if !self.is_ignored() {
            // SAFETY: it is the program's status.
            unsafe { self.0.cast::<i32>().add(field as usize).write_unaligned(value) }
        }
    }

    pub fn fields(self) -> Result<Fields> {
        ensure!(!self.is_ignored(), ERR_ARG, "this call needs a status, and has been given none");
        // SAFETY: it is the program's status.
        Ok(unsafe { self.0.read_unaligned() })
    }

    pub fn get(self) -> Result<Status> {
        self.fields().map(decode)
    }
}
