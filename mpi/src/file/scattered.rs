//! Accesses of many short runs, for which a system call each would cost far more than the data.

use std::{convert::Infallible, fs, io, os::unix::fs::FileExt};

use nix::libc;

use super::{
    File,
    view::{Runs, View},
};
use crate::{collective::internal, error::Result, memory::Memory};

/// Copying this much costs about as much as a system call.
const SHORT: usize = 4 << 10;
/// The most that one system call reads for several runs, and the width of the stripes that ranks write for each other.
const STRIPE: usize = 1 << 20;
/// The most that a rank gives the others to write at a time.
const ROUND: usize = 2 << 20;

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

/// Reads runs that lie close together with one call.
struct Sieve<'a> {
    file: &'a fs::File,
    sink: &'a mut [u8],
    done: usize,
    is_at_end: bool,
    /// The offsets and lengths of those that have not been read.
    runs: Vec<(u64, usize)>,
    stretch: Vec<u8>,
}

impl Sieve<'_> {
    fn add(&mut self, offset: u64, len: usize) -> io::Result<()> {
        if let (Some(&(first, _)), Some(&(last, last_len))) = (self.runs.first(), self.runs.last())
        {
            let is_near =
                offset.checked_sub(last + last_len as u64).is_some_and(|gap| gap < SHORT as u64);
            if !is_near || offset + len as u64 - first > STRIPE as u64 {
                self.flush()?;
            }
        }
        self.runs.push((offset, len));
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        match self.runs[..] {
            _ if self.is_at_end => {}
            [] => {}
            [(offset, len)] => {
                let read = read_at(self.file, &mut self.sink[self.done..][..len], offset)?;
                self.done += read;
                self.is_at_end = read < len;
            }
            [(first, _), .., (last, last_len)] => {
                self.stretch.resize((last - first) as usize + last_len, 0);
                let read = read_at(self.file, &mut self.stretch, first)?;
                for &(offset, len) in &self.runs {
                    let start = (offset - first) as usize;
                    let run = &self.stretch[start.min(read)..(start + len).min(read)];
                    self.sink[self.done..][..run.len()].copy_from_slice(run);
                    self.done += run.len();
                }
                self.is_at_end = read < self.stretch.len();
            }
        }
        self.runs.clear();
        Ok(())
    }
}

/// Fills `sink` up to the end of the file, and returns how much that is.
pub fn read(file: &fs::File, runs: &Runs<'_>, sink: &mut [u8]) -> io::Result<usize> {
    let mut sieve =
        Sieve { file, sink, done: 0, is_at_end: false, runs: Vec::new(), stretch: Vec::new() };
    runs.try_for_each(|offset, len| sieve.add(offset, len))?;
    sieve.flush().map(|()| sieve.done)
}

/// Writes runs that have come from several ranks, with adjacent ones joined. `data` has their bytes in turn.
fn write_joined(file: &fs::File, runs: &[[u64; 2]], mut data: &[u8]) -> io::Result<()> {
    let mut runs = Vec::from_iter(
        runs.iter()
            .map(|&[offset, len]| (offset, data.split_off(..len as usize).unwrap_or_default())),
    );
    runs.sort_by_key(|&(offset, _)| offset);
    let mut joined = Vec::new();
    for adjacent in runs.chunk_by(|(offset, bytes), (next, _)| offset + bytes.len() as u64 == *next)
    {
        joined.clear();
        adjacent.iter().for_each(|(_, bytes)| joined.extend_from_slice(bytes));
        file.write_all_at(&joined, adjacent[0].0)?;
    }
    Ok(())
}

impl File {
    /// Ranks whose runs are short send them to the rank that has their stripe, where they are likely to be adjacent to
    /// other ranks'. A rank with no `bytes` only takes that part.
    pub(super) fn write_together(
        &self,
        view: &View,
        position: i64,
        bytes: Option<&Memory>,
    ) -> Result<()> {
        let ranks = self.comm.members()?.size();
        let is_scattered = |bytes: &&Memory| {
            let mut left = 2 + bytes.len() / SHORT;
            let count = |_, _| left.checked_sub(1).map(|fewer| left = fewer).ok_or(());
            ranks > 1
                && !self.is_atomic.get()
                && view
                    .runs(position, bytes.len())
                    .is_ok_and(|runs| runs.try_for_each(count).is_err())
        };
        let shared = bytes.filter(is_scattered);
        let len = shared.map_or(0, Memory::len);
        let unit = view.unit.max(1) as usize;
        let step = ROUND.next_multiple_of(unit);

        let mut outcome = bytes
            .filter(|_| shared.is_none())
            .map_or(Ok(()), |own| self.write(view, position, own));
        for round in 0..internal::greatest(&self.comm, len.div_ceil(step) as i64)? as usize {
            let mut runs = vec![Vec::new(); ranks];
            let mut data = vec![Vec::new(); ranks];
            if let Some(bytes) = shared.filter(|_| round * step < len) {
                let part = bytes.part(round * step, step.min(len - round * step));
                let places = view.runs(position + (round * step / unit) as i64, part.len())?;
                let Ok(()) = part.read(|mut rest| {
                    places.try_for_each(|offset, len| {
                        let writer = offset as usize / STRIPE % ranks;
                        runs[writer].push([offset, len as u64]);
                        data[writer].extend_from_slice(rest.split_off(..len).unwrap_or_default());
                        Ok::<_, Infallible>(())
                    })
                })?;
            }
            let runs = internal::deliver(&self.comm, &runs)?;
            let data = internal::deliver(&self.comm, &data)?;
            outcome = outcome.and_then(|()| {
                self.transfer(libc::F_WRLCK, |file| write_joined(file, &runs, &data))
            });
        }
        outcome
    }
}
