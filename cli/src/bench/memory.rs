//! The buffers of a benchmark.

use std::ops::DerefMut;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use matchwire::{
    Buf, Endpoint,
    buffer::{BorrowedSink, Source},
};
use procfs::{Current, Meminfo};

const PAGE: usize = 4096;
/// Written to every byte, so that no page is the kernel's shared page of zeros.
const FILLER: u8 = 0x3f;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Memory {
    /// Ordinary memory
    Heap,
    /// Buffers that the endpoint allocated
    Registered,
    /// Ordinary memory, in a program that has matchwire's global allocator
    Allocator,
}

/// One message's buffer.
pub(super) trait Piece: DerefMut<Target = [u8]> {
    fn source(&self) -> impl Source;
    fn sink(&mut self) -> impl BorrowedSink;
}

impl Piece for &mut [u8] {
    fn source(&self) -> impl Source {
        &**self
    }

    fn sink(&mut self) -> impl BorrowedSink {
        &mut **self
    }
}

impl Piece for Buf {
    fn source(&self) -> impl Source {
        self
    }

    fn sink(&mut self) -> impl BorrowedSink {
        self
    }
}

/// Sets every byte to one that differs from the last step's. Eight of them make an ordinary double,
/// which is as fast to sum as any.
#[inline]
pub(super) fn rewrite(bytes: &mut [u8], step: u64) {
    bytes.fill(0x20 + (step % 0x20) as u8);
}

/// The bytes that can be had without swapping.
pub(super) fn available() -> u64 {
    Meminfo::current().ok().and_then(|memory| memory.mem_available).unwrap_or(u64::MAX)
}

/// Refuses what would get a process killed for want of memory.
pub(super) fn check(needed: u128, available: u64) -> Result<()> {
    let needed = needed >> 20;
    let available = u128::from(available) >> 20;
    ensure!(
        needed <= available,
        "this size needs {needed} MiB of memory, and {available} MiB is available"
    );
    Ok(())
}

/// `count` adjacent pieces of `len` bytes in `store`, the first at a page boundary.
pub(super) fn on_heap(
    memory: Memory,
    store: &mut Vec<u8>,
    count: usize,
    len: usize,
) -> Result<Vec<&mut [u8]>> {
    let total = count * len + PAGE;
    super::allocator::opted_in(memory == Memory::Allocator, || store.try_reserve_exact(total))
        .with_context(|| format!("cannot allocate {total} bytes"))?;
    store.resize(total, FILLER);
    let start = store.as_ptr().align_offset(PAGE);
    let mut rest = &mut store[start..];
    Ok((0..count).filter_map(|_| rest.split_off_mut(..len)).collect())
}

/// `count` adjacent pieces of `len` bytes in registered memory.
pub(super) fn registered(ep: &mut Endpoint, count: usize, len: usize) -> Result<Vec<Buf>> {
    let mut rest = ep.alloc(count * len)?;
    rest.fill(FILLER);
    let next = |_| rest.split_off(len).map(|tail| std::mem::replace(&mut rest, tail));
    Ok((0..count).map(next).collect::<Result<_, _>>()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rewrite_changes_every_byte_and_leaves_an_ordinary_double() {
        let mut bytes = [FILLER; 8];
        for step in 1..300 {
            let old = bytes;
            rewrite(&mut bytes, step);
            assert!(bytes.iter().zip(old).all(|(&new, old)| new != old));
            assert!(f64::from_ne_bytes(bytes).is_normal());
        }
    }
}
