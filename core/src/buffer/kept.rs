//! The registration that a prepared operation keeps from one run to the next.

use std::sync::{Arc, Mutex, PoisonError};

use matchwire_transport::{Pin, PinRight};

use super::{Held, Lend, Lent};
use crate::Result;

/// The pin of a whole buffer, once a run has made one. It is dropped before the buffer can be freed or moved.
#[derive(Default)]
pub(crate) struct KeptPin(Mutex<Option<((usize, PinRight), Pin)>>);

impl KeptPin {
    /// The pin that a provider, named by its position, has for a right. If there is none, `pin` makes it.
    pub(crate) fn get(
        &self,
        key: (usize, PinRight),
        pin: impl FnOnce() -> Option<Pin>,
    ) -> Option<Pin> {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if kept.as_ref().is_none_or(|(other, _)| *other != key) {
            *kept = None;
            *kept = Some((key, pin()?));
        }
        kept.as_ref().map(|(_, pin)| pin.clone())
    }
}

impl super::Held {
    /// Drops the pin that is kept, so that a lost peer can use it no more.
    pub(crate) fn drop_pin(&self) {
        if let Some(kept) = &self.pin {
            kept.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        }
    }
}

impl std::fmt::Debug for KeptPin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("KeptPin")
    }
}

/// A buffer that an operation owns, with the place for its pin.
pub(crate) struct Kept<B> {
    pub(crate) pin: Option<Arc<KeptPin>>,
    pub(crate) buffer: B,
}

impl<B: Lend> Lend for Kept<B> {
    type Back = B::Back;
    type Loan = B::Loan;

    const CHECK_ELEMENTS: fn(usize) -> Result<()> = B::CHECK_ELEMENTS;

    #[inline(always)]
    fn contiguous_len(&self) -> Option<usize> {
        self.buffer.contiguous_len()
    }

    #[inline(always)]
    fn byte_len(&self) -> usize {
        self.buffer.byte_len()
    }

    #[inline(always)]
    fn check(&self, written: bool) -> Result<()> {
        self.buffer.check(written)
    }

    #[inline(always)]
    fn lend(self) -> Lent<B::Loan> {
        let mut lent = self.buffer.lend();
        if let Some(held) = &mut lent.held {
            held.pin = self.pin;
        }
        lent
    }

    #[inline(always)]
    unsafe fn reclaim(loan: B::Loan, held: Option<Held>) -> B::Back {
        // SAFETY: these are the inner buffer's parts, with a pin added that it ignores.
        unsafe { B::reclaim(loan, held) }
    }
}
