//! Reads and writes. Each is done within its call, so a nonblocking or split one has completed when that returns.

use std::{fs, io, os::unix::fs::FileExt, rc::Rc, slice::from_ref};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
    libc,
};

use super::{File, representation::Representation, scattered, view::View};
use crate::{
    abi::{arguments::Address, constants::*, statuses::Statuses},
    collective::internal,
    datatype::external::Conversion,
    engine::lock::unlocked,
    error::{Error, Result, ensure},
    memory::{Buffer, Flat, Memory},
    packing,
    request::{Activity, Request, status::Status},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Read,
    Write,
    /// A write that returns on no rank before all have written, and fails on all if it does on any.
    WriteTogether,
}

/// Where an access starts.
#[derive(Clone, Copy)]
pub enum Pointer {
    At(i64),
    Individual,
    Shared,
    /// At the shared position, in the order of the ranks.
    Ordered,
}

/// Takes or gives up a lock on the whole file, which excludes other ranks' locks.
fn set_lock(file: &fs::File, kind: i32) -> io::Result<()> {
    let lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    loop {
        match fcntl(file, FcntlArg::F_OFD_SETLKW(&lock)) {
            Err(Errno::EINTR) => {}
            outcome => return Ok(outcome.map(drop)?),
        }
    }
}

impl File {
    /// Does a read or a write outside the library, and in atomic mode under a lock of that kind.
    pub(super) fn transfer<T>(
        &self,
        lock: i32,
        work: impl FnOnce(&fs::File) -> io::Result<T>,
    ) -> Result<T> {
        let is_atomic = self.is_atomic.get();
        let outcome = unlocked(|| {
            if !is_atomic {
                return work(&self.file);
            }
            let _locker = self.locker.lock();
            set_lock(&self.file, lock)?;
            let outcome = work(&self.file);
            set_lock(&self.file, libc::F_UNLCK).and(outcome)
        });
        outcome.map_err(|cause| {
            self.failure(if lock == libc::F_RDLCK { "read" } else { "write" }, cause)
        })
    }

    /// The data of a write, as the file is to have it.
    fn encode(view: &View, memory: &Memory, len: usize) -> Result<Memory> {
        if view.representation.is_native() {
            return Flat::of(from_ref(memory)).map(|flat| flat.bytes);
        }
        let bytes = Memory::scratch(len)?;
        view.representation.convert(Conversion::Encode, memory, &bytes).map(|()| bytes)
    }

    pub(super) fn write(&self, view: &View, position: i64, bytes: &Memory) -> Result<()> {
        let runs = view.runs(position, bytes.len())?;
        bytes.read(|mut rest| {
            self.transfer(libc::F_WRLCK, |file| {
                runs.try_for_each(|offset, len| {
                    file.write_all_at(rest.split_off(..len).unwrap_or_default(), offset)
                })
            })
        })?
    }

    /// Returns how many bytes of `memory` it has filled.
    fn read(&self, view: &View, position: i64, memory: &Memory, len: usize) -> Result<usize> {
        let is_native = view.representation.is_native();
        let bytes =
            if is_native { Flat::sink(from_ref(memory))?.bytes } else { Memory::scratch(len)? };
        let runs = view.runs(position, len)?;
        let read = bytes.write(|bytes| {
            self.transfer(libc::F_RDLCK, |file| scattered::read(file, &runs, bytes))
        })??;
        match &view.representation {
            _ if is_native && !bytes.is_scratch() => Ok(read),
            _ if is_native => bytes.part(0, read).copy_to(memory).map(|()| read),
            Representation::External32 => {
                packing::convert(Conversion::Decode, memory, &bytes.part(0, read))
            }
            representation => {
                let Some(each) = len.checked_div(memory.count()).filter(|&each| each > 0) else {
                    return Ok(0);
                };
                let whole = memory.part(0, read / each);
                representation
                    .convert(Conversion::Decode, &whole, &bytes.part(0, read / each * each))
                    .map(|()| whole.len())
            }
        }
    }

    /// The memory of an access, and its bytes in the file.
    fn check(
        &self,
        view: &View,
        direction: Direction,
        pointer: Pointer,
        buffer: Buffer,
    ) -> Result<(Memory, usize)> {
        if direction == Direction::Read {
            ensure!(
                self.mode & MODE_WRONLY == 0,
                ERR_ACCESS,
                "{} was opened with MPI_MODE_WRONLY",
                self.path.display()
            );
        } else {
            self.check_is_writable()?;
        }
        if let Pointer::At(_) | Pointer::Individual = pointer {
            self.check_is_random()?;
        }
        ensure!(!matches!(pointer, Pointer::At(..0)), ERR_ARG, "the offset is negative");
        let memory = buffer.memory()?;
        let len = view.representation.len_of(&memory)?;
        ensure!(
            len.is_multiple_of(view.unit as usize),
            ERR_TYPE,
            "{len} bytes are not whole etypes of {}",
            view.unit
        );
        Ok((memory, len))
    }

    fn access(&self, direction: Direction, pointer: Pointer, buffer: Buffer) -> Result<Status> {
        let view = self.view();
        let checked = self.check(&view, direction, pointer, buffer);
        // A rank whose call is refused still takes its part in the order, with nothing.
        let position = self.reserve(
            pointer,
            checked.as_ref().map_or(0, |(_, len)| *len as i64 / view.unit.max(1)),
        )?;
        let encode =
            |(memory, len): (Memory, usize)| Ok((Self::encode(&view, &memory, len)?, memory.len()));
        let bytes = match direction {
            Direction::Read => {
                checked.and_then(|(memory, len)| self.read(&view, position, &memory, len))?
            }
            Direction::Write => {
                let (bytes, len) = encode(checked?)?;
                self.write(&view, position, &bytes).map(|()| len)?
            }
            Direction::WriteTogether => {
                let encoded = checked.and_then(encode);
                let written = self.write_together(
                    &view,
                    position,
                    encoded.as_ref().ok().map(|(bytes, _)| bytes),
                );
                internal::all_succeed(
                    &self.comm,
                    encoded.and_then(|(_, len)| written.map(|()| len)),
                )?
            }
        };
        Ok(Status { bytes: bytes as i64, ..Status::EMPTY })
    }
}

pub fn run(
    direction: Direction,
    pointer: Pointer,
    file: Rc<File>,
    buffer: Buffer,
    status: Statuses,
) -> Result<()> {
    file.access(direction, pointer, buffer).map(|done| status.set(done))
}

pub fn run_at(
    direction: Direction,
    file: Rc<File>,
    offset: i64,
    buffer: Buffer,
    status: Statuses,
) -> Result<()> {
    run(direction, Pointer::At(offset), file, buffer, status)
}

pub fn start(
    direction: Direction,
    pointer: Pointer,
    file: Rc<File>,
    buffer: Buffer,
) -> Result<Request> {
    Ok(Activity::Done(file.access(direction, pointer, buffer)?.into()).into())
}

pub fn start_at(
    direction: Direction,
    file: Rc<File>,
    offset: i64,
    buffer: Buffer,
) -> Result<Request> {
    start(direction, Pointer::At(offset), file, buffer)
}

pub fn begin(direction: Direction, pointer: Pointer, file: Rc<File>, buffer: Buffer) -> Result<()> {
    ensure!(
        file.split.get().is_none(),
        ERR_IO,
        "another split collective on the file has not ended"
    );
    file.access(direction, pointer, buffer).map(|done| file.split.set(Some(done)))
}

pub fn begin_at(direction: Direction, file: Rc<File>, offset: i64, buffer: Buffer) -> Result<()> {
    begin(direction, Pointer::At(offset), file, buffer)
}

pub fn end(file: Rc<File>, _buffer: Address, status: Statuses) -> Result<()> {
    file.split
        .take()
        .map(|done| status.set(done))
        .ok_or_else(|| Error::new(ERR_IO, "no split collective on the file has begun"))
}
