//! A rank's own position in a file, and the one that all share.

use std::rc::Rc;

use super::{File, access::Pointer};
use crate::{
    abi::constants::*,
    collective::internal,
    error::{Error, Result},
};

impl File {
    fn advance_shared(&self, etypes: i64) -> Result<i64> {
        Ok(self.shared.add(0, 0, etypes.cast_unsigned())?.cast_signed())
    }

    pub(super) fn shared_position(&self) -> Result<i64> {
        self.advance_shared(0)
    }

    /// No other rank may be using it.
    pub(super) fn set_shared_position(&self, position: i64) -> Result<()> {
        self.advance_shared(position - self.shared_position()?).map(drop)
    }

    /// Moves a pointer past an access, and returns where that starts.
    pub(super) fn reserve(&self, pointer: Pointer, etypes: i64) -> Result<i64> {
        match pointer {
            Pointer::At(position) => Ok(position),
            Pointer::Individual => {
                Ok(self.position.replace(self.position.get().saturating_add(etypes)))
            }
            Pointer::Shared => self.advance_shared(etypes),
            Pointer::Ordered => {
                let rank = self.comm.members()?.rank;
                let lengths = internal::allgather(&self.comm, etypes)?;
                let start = if rank == 0 { self.advance_shared(lengths.iter().sum())? } else { 0 };
                Ok(internal::broadcast(&self.comm, 0, start)? + lengths[..rank].iter().sum::<i64>())
            }
        }
    }

    fn sought(&self, current: i64, offset: i64, whence: i32) -> Result<i64> {
        self.check_is_random()?;
        let from = match whence {
            SEEK_SET => 0,
            SEEK_CUR => current,
            SEEK_END => self.view().end(self.size()?),
            _ => {
                return Err(Error::new(ERR_ARG, format_args!("{whence} is no place to seek from")));
            }
        };
        let position = from.checked_add(offset).filter(|&position| position >= 0);
        position.ok_or_else(|| {
            Error::new(
                ERR_ARG,
                format_args!("{offset} etypes from number {from} is outside the view"),
            )
        })
    }
}

pub fn seek(file: Rc<File>, offset: i64, whence: i32) -> Result<()> {
    file.sought(file.position.get(), offset, whence).map(|position| file.position.set(position))
}

pub fn seek_shared(file: Rc<File>, offset: i64, whence: i32) -> Result<()> {
    file.on_first_rank(|| {
        file.set_shared_position(file.sought(file.shared_position()?, offset, whence)?)
    })
}

pub fn get_position(file: Rc<File>) -> Result<i64> {
    file.check_is_random().map(|()| file.position.get())
}

pub fn get_position_shared(file: Rc<File>) -> Result<i64> {
    file.shared_position()
}
