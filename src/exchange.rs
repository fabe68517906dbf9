//! Makes a world through an allgather that the program provides.
//!
//! Every rank gives the same number of bytes to each call. The first has a header, and the other two
//! the length and then the bytes of an address. A rank that fails still takes part, so that all fail.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use bytemuck::{Pod, Zeroable};
use matchwire_core::setup::{Directory, MAX_RANKS};
use matchwire_transport::{LocalRanks, random, wireup::WIRE_VERSION};

use crate::{
    Address, Error, ErrorKind, Result,
    launcher::{Seed, failure},
    wire_up::{Locality, Reach},
};

const MAGIC: [u8; 4] = *b"mwir";
/// Far more than any address needs. The reason for a failure is cut to it.
const LONGEST_ENTRY: usize = 1 << 14;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    version: u32,
    rank: u32,
    size: u32,
    locality: Locality,
    /// Only rank 0's counts.
    seed: Seed,
}

/// Starts a rank's entry.
const OPENED: u8 = 1;
const FAILED: u8 = 0;

pub(crate) struct Exchange<'a> {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) allgather: &'a mut dyn FnMut(&[u8]) -> Result<Vec<u8>>,
}

/// The ranks' addresses, which are filled in before the program gets its endpoint.
#[derive(Clone, Default)]
pub(crate) struct Book(Arc<OnceLock<Vec<Address>>>);

fn invalid(text: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, text)
}

impl Exchange<'_> {
    /// Checks that the ranks agree, and returns the world's seed and how far apart they are.
    pub(crate) fn survey(&mut self, locality: Locality) -> Result<(Seed, Reach, LocalRanks)> {
        let narrow = |number: usize| u32::try_from(number).unwrap_or(u32::MAX);
        let own = Header {
            magic: MAGIC,
            version: WIRE_VERSION,
            rank: narrow(self.rank),
            size: narrow(self.size),
            locality,
            seed: if self.rank == 0 { random()? } else { Seed::zeroed() },
        };
        let bytes = (self.allgather)(bytemuck::bytes_of(&own))?;
        let pieces = bytes.chunks_exact(size_of::<Header>());
        let headers: Vec<Header> = pieces.map(bytemuck::pod_read_unaligned).collect();
        if bytes.len() % size_of::<Header>() != 0 || headers.is_empty() {
            return Err(self.wrong_length(size_of::<Header>(), bytes.len()));
        }
        for (place, header) in headers.iter().enumerate() {
            header.check(place, headers.len())?;
        }
        if headers.get(self.rank).map(bytemuck::bytes_of) != Some(bytemuck::bytes_of(&own)) {
            return Err(invalid(format_args!(
                "the allgather's result lacks the bytes of rank {}",
                self.rank
            )));
        }
        let reach = headers.iter().map(|header| locality.reach(header.locality)).max();
        let are_local =
            headers.iter().map(|header| locality.reach(header.locality) < Reach::Network);
        Ok((headers[0].seed, reach.unwrap_or(Reach::Node), LocalRanks::among(self.rank, are_local)))
    }

    /// Tells every rank this one's address, or why it has none, and fills the book with theirs.
    pub(crate) fn publish(&mut self, own: Result<Address>, book: &Book) -> Result<()> {
        let mut entry = match &own {
            Ok(address) => [&[OPENED], &address.to_bytes()[..]].concat(),
            Err(error) => [&[FAILED], error.to_string().as_bytes()].concat(),
        };
        entry.truncate(LONGEST_ENTRY);
        let lengths = self.gather(&(entry.len() as u16).to_le_bytes())?;
        let lengths =
            lengths.as_chunks().0.iter().map(|&bytes| usize::from(u16::from_le_bytes(bytes)));
        let longest = lengths.clone().fold(entry.len(), usize::max);
        entry.resize(longest, 0);
        let entries = self.gather(&entry)?;
        own?;
        let addresses = entries.chunks(longest).zip(lengths).enumerate().map(
            |(rank, (entry, len))| match &entry[..len] {
                [FAILED, why @ ..] => Err(failure(format_args!(
                    "rank {rank} could not open its endpoint: {}",
                    String::from_utf8_lossy(why)
                ))),
                entry => Address::from_bytes(entry.get(1..).unwrap_or_default()).map_err(|_| {
                    invalid(format_args!("the allgather damaged the address of rank {rank}"))
                }),
            },
        );
        let _ = book.0.set(addresses.collect::<Result<_>>()?);
        Ok(())
    }

    fn gather(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        let all = (self.allgather)(own)?;
        if all.len() == own.len() * self.size {
            Ok(all)
        } else {
            Err(self.wrong_length(own.len(), all.len()))
        }
    }

    fn wrong_length(&self, each: usize, len: usize) -> Error {
        invalid(format_args!(
            "the allgather returned {len} bytes, and must return the {each} bytes of each of {} ranks",
            self.size
        ))
    }
}

impl Header {
    /// `place` is where it was among the `count` that were gathered.
    fn check(&self, place: usize, count: usize) -> Result<()> {
        let Self { rank, size, version, .. } = *self;
        Err(if self.magic != MAGIC {
            invalid(format_args!(
                "the allgather's result has other bytes in place of those of rank {place}"
            ))
        } else if version != WIRE_VERSION {
            failure(format_args!(
                "rank {place} has wire version {version}, and this one has {WIRE_VERSION}"
            ))
        } else if size as usize != count || size > MAX_RANKS {
            invalid(format_args!(
                "rank {rank} gave a size of {size}, and the allgather returned the bytes of {count}; \
                 all must give the same size, from 1 to {MAX_RANKS}"
            ))
        } else if rank as usize != place {
            invalid(format_args!(
                "the allgather has rank {rank} at place {place}; each rank from 0 up must be given once, and be in its order"
            ))
        } else {
            return Ok(());
        })
    }
}

impl Directory for Book {
    /// The allgather borrows from the program, so it is called once the endpoint has opened.
    fn publish(&mut self, _: &Address) -> Result<()> {
        Ok(())
    }

    fn lookup(&mut self, rank: u32) -> Result<Address> {
        let address = self.0.get().and_then(|addresses| addresses.get(rank as usize));
        address.cloned().ok_or_else(|| failure("the world was never completed"))
    }
}
