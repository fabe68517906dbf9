//! Keys: their rights and attributes, and their form as bytes.

#![forbid(unsafe_code)]

use std::{
    fmt,
    hash::{Hash, Hasher},
    ops::BitOr,
};

use matchwire_transport::{EndpointId, RemoteAddr};

use super::{RmaOp, denial::Denial};
use crate::{
    Atomics, Error, Result, Sharing,
    reduce::{Family, Operator},
};

const VERSION: u8 = 1;
const WORDS: usize = 9;
const CHECKSUM: usize = 8;

bitflags::bitflags! {
    /// The numbers are part of a key's bytes.
    #[derive(Clone, Copy, PartialEq, Eq, Hash)]
    struct RightFlags: u8 {
        const READ = 1;
        const WRITE = 2;
        const ATOMIC = 4;
    }
}

/// What a key lets its holder do. Combine them with `|`.
#[doc(alias = "access flags")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rights(RightFlags);

impl Rights {
    pub(super) const NONE: Self = Self(RightFlags::empty());
    /// Get.
    pub const READ: Self = Self(RightFlags::READ);
    /// Put.
    pub const WRITE: Self = Self(RightFlags::WRITE);
    /// Atomics and accumulates, fetching ones included.
    pub const ATOMIC: Self = Self(RightFlags::ATOMIC);
    /// All three.
    pub const ALL: Self = Self(RightFlags::all());

    /// Whether these include all of `other`.
    #[inline(always)]
    pub fn contains(self, other: Self) -> bool {
        self.0.contains(other.0)
    }

    #[inline(always)]
    pub(super) fn bits(self) -> u8 {
        self.0.bits()
    }

    #[inline(always)]
    pub(super) fn from_bits(bits: u8) -> Self {
        Self(RightFlags::from_bits_retain(bits))
    }
}

impl BitOr for Rights {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Debug for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bitflags::parser::to_writer(&self.0, f)
    }
}

/// A hash of the one endpoint that may use a key, by which any other refuses to attach it. All zeros stand for anybody.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Grantee([u8; 3]);

impl Grantee {
    pub(super) fn of(endpoint: Option<EndpointId>) -> Self {
        let Some(EndpointId { job, rank }) = endpoint else { return Self::default() };
        // The ranks of one job all differ.
        let [low, middle, high, ..] =
            (job.wrapping_add(rank.into()) % ((1 << 24) - 1) + 1).to_le_bytes();
        Self([low, middle, high])
    }

    pub(super) fn admits(self, endpoint: EndpointId) -> bool {
        self == Self::default() || self == Self::of(Some(endpoint))
    }
}

/// All that decides whether a key admits an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct KeyAttributes {
    pub(super) len: usize,
    pub(super) rights: Rights,
    pub(super) sharing: Sharing,
    /// The low bits of the address of the first byte, which every mapping of it shares.
    pub(super) base_low_bits: u8,
    /// Whether the owner's NIC does all the atomics, its owner's included.
    pub(super) has_nic_atomics: bool,
    pub(super) grantee: Grantee,
}

impl KeyAttributes {
    pub(super) fn encode(&self) -> [u64; 2] {
        let Sharing { atomics, node_only } = self.sharing;
        let rights = self.rights.bits();
        let by_nic = self.has_nic_atomics.into();
        let Grantee([low, middle, high]) = self.grantee;
        let flags = [
            rights,
            atomics as u8,
            node_only.into(),
            self.base_low_bits,
            by_nic,
            low,
            middle,
            high,
        ];
        [self.len as u64, u64::from_le_bytes(flags)]
    }

    pub(super) fn decode([len, flags]: [u64; 2]) -> Option<Self> {
        let [rights @ 1..8, atomics, node_only @ 0..2, base_low_bits, by_nic @ 0..2, grantee @ ..] =
            flags.to_le_bytes()
        else {
            return None;
        };
        let atomics = *[Atomics::All, Atomics::Words, Atomics::None, Atomics::AddAndCompare]
            .get(usize::from(atomics))?;
        Some(Self {
            len: isize::try_from(len).ok()? as usize,
            rights: Rights::from_bits(rights),
            sharing: Sharing { atomics, node_only: node_only == 1 },
            base_low_bits,
            has_nic_atomics: by_nic == 1,
            grantee: Grantee(grantee),
        })
    }

    /// Whether the key and its segment allow this kind of access.
    #[inline(always)]
    pub(super) fn allow(&self, op: &RmaOp) -> Result<(), Denial> {
        let is_allowed = match op {
            RmaOp::Put | RmaOp::Get => true,
            RmaOp::Accumulate { .. } => self.sharing.atomics == Atomics::All,
            RmaOp::Atomic(update) if self.sharing.atomics == Atomics::AddAndCompare => {
                let is_wide = update.of().family == Family::Integer && update.of().size == 8;
                is_wide && matches!(update.operator, Operator::Sum | Operator::CompareSwap)
            }
            RmaOp::Atomic(_) => self.sharing.atomics != Atomics::None,
        };
        if !self.rights.contains(op.right()) {
            return Err(Denial::NoRight);
        }
        if is_allowed { Ok(()) } else { Err(Denial::NoSuchAtomics) }
    }

    /// What peers' NICs may do through the key's MR. Its other atomics are emulated.
    pub(super) fn mr_access(&self) -> matchwire_transport::MrAccess {
        use matchwire_transport::MrAccess;
        let mut access = MrAccess::empty();
        access.set(MrAccess::READ, self.rights.contains(Rights::READ));
        access.set(MrAccess::WRITE, self.rights.contains(Rights::WRITE));
        access.set(MrAccess::ATOMIC, self.rights.contains(Rights::ATOMIC) && self.has_nic_atomics);
        access
    }
}

/// The right to use a range of a segment, from [`Endpoint::grant`](crate::Endpoint::grant). It
/// travels as bytes, and its holder [attaches](crate::Endpoint::attach) it.
#[doc(alias = "rkey")]
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    pub(super) owner: EndpointId,
    /// Unguessable, and never zero.
    pub(super) id: u64,
    pub(super) attributes: KeyAttributes,
    /// Where peers can map the owner's record of it, if they can map the segment.
    pub(super) mapped_record: Option<RemoteAddr>,
    /// Where peers' NICs can read that record, if the key has an MR.
    pub(super) registered_record: Option<RemoteAddr>,
}

impl Key {
    pub(crate) const BYTES: usize = 1 + 8 * WORDS + CHECKSUM;

    /// The length of its range in bytes.
    pub fn len(&self) -> usize {
        self.attributes.len
    }

    /// Whether its range has no bytes.
    pub fn is_empty(&self) -> bool {
        self.attributes.len == 0
    }

    /// What it allows.
    pub fn rights(&self) -> Rights {
        self.attributes.rights
    }

    /// The key as bytes, which begin with a version and end with a checksum. All the keys of a release
    /// have as many. Whoever has them, and a connection
    /// to the owner, can use the key, unless it is [for one peer](crate::Endpoint::grant_to).
    pub fn to_bytes(&self) -> Vec<u8> {
        let EndpointId { job, rank } = self.owner;
        let [len, flags] = self.attributes.encode();
        let mapped = self.mapped_record.unwrap_or_default();
        let registered = self.registered_record.unwrap_or_default();
        let words: [u64; WORDS] = [
            job,
            rank.into(),
            self.id,
            len,
            flags,
            mapped.rkey,
            mapped.addr,
            registered.rkey,
            registered.addr,
        ];
        let mut bytes: Vec<_> =
            [VERSION].into_iter().chain(words.into_iter().flat_map(u64::to_le_bytes)).collect();
        bytes.extend_from_slice(&blake3::hash(&bytes).as_bytes()[..CHECKSUM]);
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let malformed =
            |why: fmt::Arguments<'_>| Error::invalid(format_args!("the key is malformed: {why}"));
        const LEN: usize = Key::BYTES;
        if let Some(version) = bytes.first().filter(|&&version| version != VERSION) {
            return Err(malformed(format_args!(
                "it has format version {version}, and this build reads {VERSION}"
            )));
        }
        if bytes.len() != LEN {
            return Err(malformed(format_args!(
                "it has {} bytes, and should have {LEN}",
                bytes.len()
            )));
        }
        let (body, checksum) = bytes.split_at(LEN - CHECKSUM);
        if !blake3::hash(body).as_bytes().starts_with(checksum) {
            return Err(malformed(format_args!("its checksum is wrong")));
        }
        let words = bytemuck::pod_read_unaligned::<[u64; WORDS]>(&body[1..]);
        Self::decode(words.map(u64::from_le))
            .ok_or_else(|| malformed(format_args!("a field is impossible")))
    }

    fn decode([job, rank, key_id, len, flags, records @ ..]: [u64; WORDS]) -> Option<Self> {
        let [mapped_rkey, mapped_addr, registered_rkey, registered_addr] = records;
        // No record is at the start of an arena, or at address zero.
        let record = |rkey, addr| (addr != 0).then_some(RemoteAddr { rkey, addr });
        (key_id != 0).then_some(Self {
            owner: EndpointId { job, rank: rank.try_into().ok()? },
            id: key_id,
            attributes: KeyAttributes::decode([len, flags])?,
            mapped_record: record(mapped_rkey, mapped_addr),
            registered_record: record(registered_rkey, registered_addr),
        })
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.owner, self.id).hash(state);
    }
}

/// It leaves out the part that grants access.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({} bytes of rank {}, {:?})", self.len(), self.owner.rank, self.rights())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = "010100000000000000020000000000000003000000000000000010000000000000\
        05000000000000000400000000000000401000000000000006000000000000000020000000000000\
        473f7ebe55796906";

    #[test]
    fn version_1_opens_and_is_written_unchanged() {
        let key = Key::from_bytes(&hex::decode(VERSION_1).unwrap()).unwrap();
        assert_eq!(format!("{key:?}"), "Key(4096 bytes of rank 2, READ | ATOMIC)");
        assert_eq!((key.id, key.mapped_record), (3, Some(RemoteAddr { rkey: 4, addr: 4160 })));
        assert_eq!(hex::encode(key.to_bytes()), VERSION_1);
    }

    #[test]
    fn every_flipped_bit_and_every_wrong_length_is_refused() {
        let bytes = hex::decode(VERSION_1).unwrap();
        for bit in 0..8 * bytes.len() {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(
                Key::from_bytes(&damaged).is_err() && Key::from_bytes(&bytes[..bit / 8]).is_err()
            );
        }
        assert!(Key::from_bytes(&[&bytes[..], &[0]].concat()).is_err());
    }
}
