//! Hashes of what all the members' calls must have in common.
//!
//! A group's history folds in the digest of each call, and is the header data of that call's messages. So
//! a member takes no data from one that has disagreed with it, in this collective or an earlier one. Members
//! with the same history also choose the same algorithms.

use std::any::type_name;

use super::call::{Call, Counts, Geometry, Purpose};
use crate::algorithm::Kind;

/// Folds a word into a hash that is the same on every rank.
#[inline]
pub(super) fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 29
}

/// A hash of a type's size and name. It leaves out the paths of modules, so that the ranks may be
/// different programs that each define the type.
///
/// A call carries only this function's address, which is a constant and tells its type from others. So
/// a repeated call hashes no name. It is never inlined, so that a crate has one copy of it for a type.
#[inline(never)]
pub(super) fn of_type<T>() -> u32 {
    let name = match type_name::<T>() {
        "usize" if size_of::<T>() == 8 => "u64",
        "isize" if size_of::<T>() == 8 => "i64",
        name => name,
    };
    let mut hash = size_of::<T>() as u64;
    let mut before_path = hash;
    for byte in name.bytes() {
        hash = if byte == b':' { before_path } else { mix(hash, byte.into()) };
        if matches!(byte, b'<' | b'[' | b'(' | b' ') {
            before_path = hash;
        }
    }
    hash as u32
}

impl Call {
    #[inline]
    pub(super) fn digest(&self, geometry: &Geometry) -> u64 {
        const SCHEDULE: u64 = u64::MAX;
        const CREATION: u64 = u64::MAX - 1;
        let kind = match self.purpose {
            Purpose::BuiltIn(kind) => kind,
            // Each member has steps, and perhaps a reduction, of its own.
            Purpose::Schedule => return SCHEDULE,
            Purpose::NewGroup => return mix(CREATION, self.rule().signature()),
        };
        let hash = mix(mix(1, self.signature(kind)), self.element_hash().into());
        let options = self.options();
        let hash = hash ^ options.signature();
        match self.uneven_starts(kind) {
            // The length of each message checks the counts.
            _ if options.has_root_counts => hash,
            None => mix(hash, geometry.total as u64),
            // Its counts are between pairs, and the length of each message checks them.
            Some(_) if kind == Kind::Alltoall => hash,
            Some(starts) => starts.iter().fold(hash, |hash, &start| mix(hash, start as u64)),
        }
    }

    /// Where the blocks start, unless the call is as good as one without counts.
    #[inline]
    pub(super) fn uneven_starts(&self, kind: Kind) -> Option<&[usize]> {
        if kind == Kind::Alltoall {
            return self.starts(Counts::Source);
        }
        self.starts(Counts::Buffer)
            .filter(|starts| starts.windows(2).any(|block| block[1] - block[0] != starts[1]))
    }
}
