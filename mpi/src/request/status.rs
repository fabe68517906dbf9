//! What a completed operation tells the program.

use std::rc::Rc;

use crate::{
    abi::{constants::*, statuses::Statuses},
    datatype::Datatype,
    error::{Error, Result, ensure},
};

#[derive(Clone, Copy)]
pub struct Status {
    pub source: i32,
    pub tag: i32,
    pub bytes: i64,
    pub is_cancelled: bool,
}

impl Status {
    pub const EMPTY: Self =
        Self { source: ANY_SOURCE, tag: ANY_TAG, bytes: 0, is_cancelled: false };
    pub const OF_NO_PROCESS: Self = Self { source: PROC_NULL, ..Self::EMPTY };
}

/// An operation that has failed has a status too.
#[derive(Clone)]
pub struct Outcome {
    pub status: Status,
    pub error: Option<Error>,
}

impl From<Status> for Outcome {
    #[inline(always)]
    fn from(status: Status) -> Self {
        Self { status, error: None }
    }
}

impl From<Result<()>> for Outcome {
    fn from(result: Result<()>) -> Self {
        Self { status: Status::EMPTY, error: result.err() }
    }
}

impl Outcome {
    #[inline(always)]
    pub fn into_result(self) -> Result<Status> {
        self.error.map_or(Ok(self.status), Err)
    }

    #[inline(always)]
    pub fn store(self, status: Statuses) -> Result<()> {
        status.set(self.status);
        self.into_result().map(drop)
    }
}

pub fn get_count(status: Statuses, datatype: Rc<Datatype>) -> Result<i64> {
    let bytes = status.get()?.bytes;
    let size = datatype.map.size;
    Ok(if bytes == 0 {
        0
    } else if size > 0 && bytes % size == 0 {
        bytes / size
    } else {
        UNDEFINED.into()
    })
}

pub fn get_elements(status: Statuses, datatype: Rc<Datatype>) -> Result<i64> {
    Ok(datatype.map.signature.elements_in(status.get()?.bytes).unwrap_or(UNDEFINED.into()))
}

pub fn set_elements(status: Statuses, datatype: Rc<Datatype>, count: i64) -> Result<()> {
    ensure!(count >= 0, ERR_COUNT, "the count is {count}");
    status.set(Status { bytes: datatype.map.signature.bytes_of(count), ..status.get()? });
    Ok(())
}

pub fn test_cancelled(status: Statuses) -> Result<bool> {
    Ok(status.get()?.is_cancelled)
}

pub fn set_cancelled(status: Statuses, is_cancelled: bool) -> Result<()> {
    status.set(Status { is_cancelled, ..status.get()? });
    Ok(())
}

pub fn get_field(field: i32, status: Statuses) -> Result<i32> {
    Ok(status.fields()?[field as usize])
}

pub fn set_field(field: i32, status: Statuses, value: i32) -> Result<()> {
    status.fields().map(|_| status.set_field(field, value))
}
