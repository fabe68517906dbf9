//! The registration that a prepared operation, or an `Owner`, keeps from one transfer to the next.

use std::sync::{Arc, Mutex, PoisonError};

use matchwire_transport::{EndpointId, Pin, PinRight};

use super::{Held, Lend, Lent, Portable, Span};
use crate::Result;

/// Whose pin it is, and for what.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PinKey {
    pub(crate) endpoint: EndpointId,
    /// The provider's position.
    pub(crate) provider: usize,
    pub(crate) right: PinRight,
}

/// The pins of a whole buffer, once transfers have made them. They are dropped before the buffer can be freed or moved.
#[derive(Default)]
pub(crate) struct KeptPin(Mutex<Vec<(PinKey, Pin)>>);

impl KeptPin {
    /// The pin with a key. If there is none, `pin` makes it, and those of any other endpoint are dropped.
    pub(crate) fn get(&self, key: PinKey, pin: impl FnOnce() -> Option<Pin>) -> Option<Pin> {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        kept.retain(|(other, _)| other.endpoint == key.endpoint);
        if let Some((_, pin)) = kept.iter().find(|(other, _)| *other == key) {
            return Some(pin.clone());
        }
        let pin = pin()?;
        kept.push((key, pin.clone()));
        Some(pin)
    }

    pub(super) fn release(&self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clear();
    }
}

impl super::Held {
    /// Drops the pin that is kept, so that a lost peer can use it no more.
    pub(crate) fn drop_pin(&self) {
        if let Some(kept) = &self.pin {
            kept.release();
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
        if let Some(held) = lent.held.as_mut().filter(|held| !B::MOVES && held.pin.is_none()) {
            held.pin = self.pin;
        }
        lent
    }

    #[inline(always)]
    fn park(loan: &B::Loan, held: &mut Option<Held>) {
        B::park(loan, held);
    }

    #[inline(always)]
    fn source_len(&self) -> Option<usize> {
        self.buffer.source_len()
    }

    #[inline(always)]
    fn lent_source(loan: &B::Loan, held: &Option<Held>) -> Option<Span> {
        B::lent_source(loan, held)
    }

    #[inline(always)]
    unsafe fn reclaim(loan: B::Loan, held: Option<Held>) -> B::Back {
        // SAFETY: these are the inner buffer's parts, with a pin added that it ignores.
        unsafe { B::reclaim(loan, held) }
    }
}

impl<B: Portable> Portable for Kept<B> {
    #[inline(always)]
    fn unpark(held: &Option<Held>) -> B::Loan {
        B::unpark(held)
    }
}
