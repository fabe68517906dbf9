//! Storage for the bytes of unexpected messages, reused so that a steady flow allocates nothing.

use crate::memory::Bytes;

const INLINE: usize = 16;
/// The most that is kept for reuse.
const CACHE: usize = 8 << 20;

/// Room for one message. A vector's length stays zero, and its capacity is the room.
pub(crate) enum Payload {
    Inline([u8; INLINE]),
    Heap(Vec<u8>),
}

impl Payload {
    /// The first `len` bytes, for which it must have been made. They last until it is moved.
    pub(crate) fn bytes(&mut self, len: usize) -> Bytes {
        let (ptr, room) = match self {
            Self::Inline(bytes) => (bytes.as_mut_ptr(), INLINE),
            Self::Heap(vec) => (vec.as_mut_ptr(), vec.capacity()),
        };
        assert!(len <= room);
        Bytes { ptr, len }
    }
}

#[derive(Default)]
pub(crate) struct Payloads {
    classes: Vec<Vec<Vec<u8>>>,
    cached: usize,
}

/// The class of a length above `INLINE`, and its size: there are four to each power of two.
fn class_of(len: usize) -> (usize, usize) {
    let shift = (len - 1).ilog2() as usize - 2;
    let quarters = ((len - 1) >> shift) + 1;
    (4 * shift + quarters - 13, quarters << shift)
}

impl Payloads {
    /// Room for `len` bytes, unless memory is short.
    pub(crate) fn take(&mut self, len: usize) -> Option<Payload> {
        if len <= INLINE {
            return Some(Payload::Inline([0; INLINE]));
        }
        let (class, size) = class_of(len);
        if let Some(vec) = self.classes.get_mut(class).and_then(Vec::pop) {
            self.cached -= size;
            return Some(Payload::Heap(vec));
        }
        let mut vec = Vec::new();
        vec.try_reserve_exact(size).ok()?;
        Some(Payload::Heap(vec))
    }

    /// Takes back what was made for `len` bytes.
    pub(crate) fn give_back(&mut self, payload: Payload, len: usize) {
        let Payload::Heap(vec) = payload else { return };
        let (class, size) = class_of(len);
        if size > CACHE / 4 {
            return;
        }
        // Starting afresh lets the cache follow a change in the sizes that are in use.
        if self.cached + size > CACHE {
            *self = Self::default();
        }
        if self.classes.len() <= class {
            self.classes.resize_with(class + 1, Vec::new);
        }
        self.classes[class].push(vec);
        self.cached += size;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_has_one_size_and_wastes_at_most_a_quarter() {
        let mut last = class_of(INLINE + 1);
        assert_eq!(last.0, 0);
        for len in INLINE + 1..70_000 {
            let (class, size) = class_of(len);
            assert!(len <= size && size <= len + len / 4, "{len}");
            assert!((class, size) == last || (class == last.0 + 1 && size > last.1), "{len}");
            last = (class, size);
        }
    }
}
