//! Stands plain bytes in for memory that has gaps.

use super::Memory;
use crate::error::Result;

/// Some memory as plain bytes: itself if it has no gaps, and otherwise scratch that stands in for it.
pub struct Flat {
    pub bytes: Memory,
    /// What the scratch stands for.
    originals: Vec<Memory>,
}

impl Flat {
    /// For memory that is only written, so that its contents need not be copied.
    pub fn sink(parts: &[Memory]) -> Result<Self> {
        Ok(match Memory::joined(parts)? {
            Some(bytes) => Self { bytes, originals: Vec::new() },
            None => Self {
                bytes: Memory::scratch(parts.iter().map(Memory::len).sum())?,
                originals: parts.to_vec(),
            },
        })
    }

    pub fn of(parts: &[Memory]) -> Result<Self> {
        let flat = Self::sink(parts)?;
        flat.pairs().try_for_each(|(bytes, original)| original.copy_to(&bytes))?;
        Ok(flat)
    }

    fn pairs(&self) -> impl Iterator<Item = (Memory, &Memory)> {
        self.originals.iter().scan(0, |start, original| {
            let bytes = self.bytes.part(*start, original.len);
            *start += original.len;
            Some((bytes, original))
        })
    }

    pub fn write_back(&self) -> Result<()> {
        self.pairs().try_for_each(|(bytes, original)| bytes.copy_to(original))
    }
}
