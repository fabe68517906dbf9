//! The frames that the control thread has read while the program was away.

use std::ops::Range;

const LENGTH: usize = size_of::<usize>();

/// It has two buffers, so that the one which the core is reading never moves.
#[derive(Default)]
pub(crate) struct Store {
    filling: Vec<u8>,
    draining: Vec<u8>,
    drained: usize,
}

impl Store {
    pub(crate) fn len(&self) -> usize {
        self.filling.len() + self.draining.len() - self.drained
    }

    pub(crate) fn push(&mut self, frame: &[u8]) {
        self.filling.extend(frame.len().to_ne_bytes());
        self.filling.extend(frame);
    }

    /// The place of the next frame. That may overwrite the one before.
    pub(crate) fn pop(&mut self) -> Option<Range<usize>> {
        if self.drained == self.draining.len() {
            self.draining.clear();
            self.drained = 0;
            std::mem::swap(&mut self.filling, &mut self.draining);
        }
        let len = usize::from_ne_bytes(*self.draining[self.drained..].first_chunk()?);
        self.drained += LENGTH + len;
        Some(self.drained - len..self.drained)
    }

    pub(crate) fn bytes(&self, range: Range<usize>) -> &[u8] {
        &self.draining[range]
    }

    /// Frees the buffers if they are empty.
    pub(crate) fn shrink(&mut self) {
        if self.len() == 0 {
            *self = Self::default();
        }
    }
}
