//! Does an access to memory that this process can reach, whoever owns it.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::access::Verb;
use crate::{
    lane::{Graves, OWNER},
    memory::{Bytes, Cursor, Run, Span},
    reduce::{Kernel, Operator, Update},
};

/// The most bytes that are updated under one hold of a segment's lock.
pub(super) const HOLD: usize = 32 << 10;
/// About as long as one hold lasts.
const SPINS: u32 = 64;

/// The start of a key's range, and how atomics are done there.
#[derive(Clone, Copy)]
pub(super) struct Site {
    pub(super) base: *mut u8,
    /// Null if the segment's atomics are the processor's own.
    pub(super) lock: *const AtomicU64,
}

/// Who takes a lock, and where it learns of holders that have gone.
#[derive(Clone, Copy)]
pub(super) struct Locker<'a> {
    pub(super) signature: u64,
    pub(super) graves: Option<&'a Graves>,
}

impl<'a> Locker<'a> {
    #[inline(always)]
    pub(super) fn owner(graves: Option<&'a Graves>) -> Self {
        Self { signature: OWNER, graves }
    }

    #[inline(always)]
    fn lock(self, lock: &AtomicU64) -> Result<(), Obstacle> {
        if self.try_lock(lock) { Ok(()) } else { self.contend(lock) }
    }

    #[inline(always)]
    fn try_lock(self, lock: &AtomicU64) -> bool {
        lock.compare_exchange(0, self.signature, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    #[inline(never)]
    fn contend(self, lock: &AtomicU64) -> Result<(), Obstacle> {
        for _ in 0..SPINS {
            if lock.load(Ordering::Relaxed) == 0 && self.try_lock(lock) {
                return Ok(());
            }
            std::hint::spin_loop();
        }
        // The second look rules out a holder that let go and then left in good order.
        let holder = lock.load(Ordering::Relaxed);
        let has_gone = holder != 0 && self.graves.is_some_and(|graves| graves.holds(holder));
        Err(if has_gone && lock.load(Ordering::Relaxed) == holder {
            Obstacle::Poisoned
        } else {
            Obstacle::Busy
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Obstacle {
    Busy,
    Poisoned,
}

impl Site {
    /// Does the next `len` bytes of an access, or nothing at all. What it sends is at `operands`, and
    /// what it fetches goes to `results`.
    ///
    /// # Safety
    ///
    /// `target` must lie in the site, which must be alive, and be aligned for the verb. Those of
    /// `operands` and `results` that the verb uses must have `len` bytes, which are whole elements.
    #[inline(always)]
    pub(super) unsafe fn step(
        self,
        locker: Locker<'_>,
        verb: &Verb,
        (target, cursor): (&Span, &mut Cursor),
        (operands, results): (*const u8, *mut u8),
        len: usize,
    ) -> Result<(), Obstacle> {
        let results = Bytes { ptr: results, len };
        // SAFETY: the caller vouches for all of the memory.
        unsafe {
            let (update, mut new) = match verb {
                Verb::Put => {
                    return Ok(target.write(cursor, Bytes { ptr: operands.cast_mut(), len }));
                }
                Verb::Get => return Ok(target.read(cursor, results)),
                Verb::Accumulate { update, .. } | Verb::Atomic(update) => (update, operands),
            };
            let Some(lock) = self.lock.as_ref() else {
                target.walk(cursor, len, |base, run| {
                    update_word(base.add(run.start), update, new, results.ptr)
                });
                return Ok(());
            };
            let kernel = kernel_of(update);
            locker.lock(lock)?;
            if verb.fetches() {
                target.read(&mut { *cursor }, results);
            }
            target.walk(cursor, len, |base, run| {
                kernel(base, new, &run, &update.scalar);
                new = new.add(run.block * run.count);
            });
            lock.store(0, Ordering::Release);
        }
        Ok(())
    }
}

#[inline(always)]
fn kernel_of(update: &Update) -> Kernel {
    update.kernel().expect("an access is checked before it is done")
}

/// # Safety
///
/// `word` must be aligned for the update's type, of 4 or 8 bytes, and the others must hold one.
#[inline(always)]
unsafe fn update_word(word: *mut u8, update: &Update, new: *const u8, old: *mut u8) {
    macro_rules! with {
        ($atomic:ty, $bits:ty) => {{
            let (word, operand) =
                (<$atomic>::from_ptr(word.cast()), new.cast::<$bits>().read_unaligned());
            old.cast::<$bits>().write_unaligned(match update.operator {
                Operator::Sum if update.of().is_integer => {
                    word.fetch_add(operand, Ordering::SeqCst)
                }
                Operator::Replace => word.swap(operand, Ordering::SeqCst),
                Operator::NoOp => word.load(Ordering::SeqCst),
                _ => word.update(Ordering::SeqCst, Ordering::SeqCst, |mut value| {
                    let run = Run::single(0, size_of::<$bits>());
                    kernel_of(update)((&raw mut value).cast(), new, &run, &update.scalar);
                    value
                }),
            })
        }};
    }
    // SAFETY: the caller vouches for all three.
    unsafe { if update.of().size == 4 { with!(AtomicU32, u32) } else { with!(AtomicU64, u64) } }
}
