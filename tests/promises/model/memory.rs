//! Buffers of every kind, and the guard pattern that shows a write to one that has come back.

use matchwire::{Buf, Completion, Layout, SegmentRange};

use crate::harness::contents;

pub const GUARD: u8 = 0xa5;
/// A strided buffer has blocks of this many bytes, with gaps as long between them.
pub const BLOCK: usize = 500;

pub enum Memory {
    Heap(Vec<u8>),
    Strided(Vec<u8>),
    Registered(Buf),
    Range(SegmentRange),
}

/// What the program still knows of memory that an operation owns.
pub struct Lent {
    pub len: usize,
    pub is_strided: bool,
    /// Another handle of the lent memory, if that is in a segment.
    pub alias: Option<Memory>,
}

/// Evaluates `$run` with the memory as an owned buffer, and `$wrap` as what makes a `Memory` of it again.
macro_rules! owned {
    ($memory:expr, |$buffer:ident, $wrap:pat_param| $run:expr) => {
        match $memory {
            Memory::Heap($buffer) => {
                let $wrap = Memory::Heap;
                $run
            }
            Memory::Strided(vec) => {
                let $buffer = Memory::layout(&vec).over(vec);
                let $wrap = Memory::Strided;
                $run
            }
            Memory::Registered($buffer) => {
                let $wrap = Memory::Registered;
                $run
            }
            Memory::Range($buffer) => {
                let $wrap = Memory::Range;
                $run
            }
        }
    };
}

/// Evaluates `$run` with the memory as a borrowed buffer: a sink with `mut`, or else a source.
macro_rules! borrowed {
    ($memory:expr, |$buffer:ident $(: $mutable:tt)?| $run:expr) => {
        match $memory {
            Memory::Heap(vec) => {
                let $buffer = &$($mutable)? vec[..];
                $run
            }
            Memory::Strided(vec) => {
                let $buffer = Memory::layout(vec).over(&$($mutable)? vec[..]);
                $run
            }
            Memory::Registered(buf) => {
                let $buffer = &$($mutable)? *buf;
                $run
            }
            Memory::Range(range) => {
                let $buffer = range.clone();
                $run
            }
        }
    };
}

impl Memory {
    /// `bytes` must be whole blocks.
    pub fn strided(bytes: &[u8]) -> Self {
        let mut vec = vec![GUARD; 2 * bytes.len()];
        for (place, block) in vec.chunks_mut(2 * BLOCK).zip(bytes.chunks(BLOCK)) {
            place[..BLOCK].copy_from_slice(block);
        }
        Self::Strided(vec)
    }

    pub fn layout(vec: &[u8]) -> Layout {
        Layout::strided::<u8>(0, BLOCK, &[(vec.len() / (2 * BLOCK), 2 * BLOCK)]).unwrap()
    }

    pub fn of(completion: &mut Completion, is_strided: bool) -> Self {
        let vec = completion.take_vec().map(if is_strided { Self::Strided } else { Self::Heap });
        vec.or_else(|| completion.take_buf().map(Self::Registered))
            .or_else(|| completion.take_range().map(Self::Range))
            .expect("the buffer did not come back")
    }

    pub fn lent(&self) -> Lent {
        let (len, alias) = match self {
            Self::Heap(vec) => (vec.len(), None),
            Self::Strided(vec) => (vec.len() / 2, None),
            Self::Registered(buf) => (buf.len(), None),
            Self::Range(range) => (range.len(), Some(Self::Range(range.clone()))),
        };
        Lent { len, is_strided: matches!(self, Self::Strided(_)), alias }
    }

    pub fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Heap(vec) => vec.clone(),
            Self::Strided(vec) => {
                let halves = vec.chunks(2 * BLOCK).map(|both| both.split_at(BLOCK));
                assert!(halves.clone().all(|(_, gap)| is_guard(gap)), "a layout's gap was written");
                halves.map(|(block, _)| block).collect::<Vec<_>>().concat()
            }
            Self::Registered(buf) => buf.to_vec(),
            Self::Range(range) => contents(range),
        }
    }
}

pub fn is_guard(bytes: &[u8]) -> bool {
    bytes.first().is_none_or(|&first| first == GUARD && bytes[1..] == bytes[..bytes.len() - 1])
}

/// Buffers that have come back. Each is overwritten, which also spoils a message that is still read from it.
#[derive(Default)]
pub struct Returned(Vec<Memory>);

impl Returned {
    pub fn keep(&mut self, mut memory: Memory) {
        match &mut memory {
            Memory::Heap(vec) | Memory::Strided(vec) => vec.fill(GUARD),
            Memory::Registered(buf) => buf.fill(GUARD),
            Memory::Range(range) => range.write(0, &vec![GUARD; range.len()]).unwrap(),
        }
        self.0.push(memory);
    }

    pub fn check(&self) {
        for memory in &self.0 {
            assert!(is_guard(&memory.bytes()), "a buffer was written after it had come back");
        }
    }
}
