//! Reads and writes. Each is done within its call, so a nonblocking or split one has completed when that returns.

use std::{fs, io, os::unix::fs::FileExt, rc::Rc, slice::from_ref};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
    libc,
};

use super::{File, view::View};
use crate::{
    abi::{arguments::Address, constants::*, statuses::Statuses},
    collective::internal,
    datatype::external::Conversion,
    engine::lock::unlocked,
    error::{Error, Result, ensure},
    memory::{Buffer, Flat, Memory},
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

/// Fills as much of `bytes` as the file has, and returns how much that is.
fn read_at(file: &fs::File, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
    let mut done = 0;
    while done < bytes.len() {
        match file.read_at(&mut bytes[done..], offset + done as u64) {
            Ok(0) => break,
            Ok(len) => done += len,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(done)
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
    /// Has `step` move each run of the view in turn, given its place in the file and among the bytes, until one is short.
    /// Returns how many bytes were moved.
    fn transfer(
        &self,
        view: &View,
        position: i64,
        len: usize,
        lock: i32,
        mut step: impl FnMut(u64, std::ops::Range<usize>) -> io::Result<usize>,
    ) -> Result<usize> {
        let is_atomic = self.is_atomic.get();
        let mut done = 0;
        let mut outcome = Ok(());
        unlocked(|| {
            if is_atomic {
                outcome = set_lock(&self.file, lock);
            }
            let mut wanted = 0;
            let walked = view.for_each_run(position, len, |offset, len| {
                if outcome.is_ok() && done == wanted {
                    wanted += len;
                    outcome = step(offset, done..wanted).map(|moved| done += moved);
                }
            });
            let unlocked = if is_atomic { set_lock(&self.file, libc::F_UNLCK) } else { Ok(()) };
            walked.map(|()| unlocked)
        })?
        .and(outcome)
        .map_err(|cause| {
            self.failure(if lock == libc::F_RDLCK { "read" } else { "write" }, cause)
        })?;
        Ok(done)
    }

    fn write(&self, view: &View, position: i64, memory: &Memory, len: usize) -> Result<usize> {
        let bytes = if view.representation.is_native() {
            memory.clone()
        } else {
            let bytes = Memory::scratch(len)?;
            view.representation.convert(Conversion::Encode, memory, &bytes).map(|()| bytes)?
        };
        bytes.read(|bytes| {
            self.transfer(view, position, len, libc::F_WRLCK, |offset, run| {
                self.file.write_all_at(&bytes[run.clone()], offset).map(|()| run.len())
            })
        })??;
        Ok(memory.len())
    }

    /// Returns how many bytes of `memory` it has filled.
    fn read(&self, view: &View, position: i64, memory: &Memory, len: usize) -> Result<usize> {
        let is_native = view.representation.is_native();
        let bytes =
            if is_native { Flat::sink(from_ref(memory))?.bytes } else { Memory::scratch(len)? };
        let read = bytes.write(|bytes| {
            self.transfer(view, position, len, libc::F_RDLCK, |offset, run| {
                read_at(&self.file, &mut bytes[run], offset)
            })
        })??;
        if is_native {
            return if bytes.is_scratch() {
                bytes.part(0, read).copy_to(memory).map(|()| read)
            } else {
                Ok(read)
            };
        }
        let Some(each) = len.checked_div(memory.count()).filter(|&each| each > 0) else {
            return Ok(0);
        };
        let whole = memory.part(0, read / each);
        view.representation
            .convert(Conversion::Decode, &whole, &bytes.part(0, read / each * each))
            .map(|()| whole.len())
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
        let moved = checked.and_then(|(memory, len)| match direction {
            Direction::Read => self.read(&view, position, &memory, len),
            Direction::Write | Direction::WriteTogether => {
                self.write(&view, position, &memory, len)
            }
        });
        let bytes = if direction == Direction::WriteTogether {
            internal::all_succeed(&self.comm, moved)
        } else {
            moved
        }?;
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
