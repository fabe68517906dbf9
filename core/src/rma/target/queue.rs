//! One origin's fragments that have had to wait, in order.

use std::collections::VecDeque;

use matchwire_transport::Room;

use super::fragment::{Delay, ReplyPath, Requester, RmaFragment};
use crate::{
    conn::{Frame, LockHolderId, Violation},
    rma::{exports::ServedKeys, retry::LockRetry, wire::MAX_UNANSWERED},
    strided::StridedBlocks,
};

/// A fragment that has outlived its frame.
struct Waiting {
    fragment: RmaFragment,
    operands: Vec<u8>,
}

/// The vectors of fragments that have been served, so that a steady flow allocates nothing.
#[derive(Default)]
pub(super) struct Spares {
    runs: Vec<Vec<StridedBlocks>>,
    operands: Vec<Vec<u8>>,
}

fn keep_spare<T>(spares: &mut Vec<T>, spare: T) {
    if spares.len() < MAX_UNANSWERED {
        spares.push(spare);
    }
}

#[derive(Default)]
pub(super) struct Queue(VecDeque<Waiting>);

impl Queue {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Serves a fragment from its frame, or leaves it waiting for [`resume`](Self::resume).
    pub(super) fn take(
        &mut self,
        keys: &ServedKeys,
        path: &mut impl ReplyPath,
        spares: &mut Spares,
        mut frame: Frame<'_>,
        origin: Requester,
    ) -> Result<(), Violation> {
        let mut fragment =
            RmaFragment::parse(&mut frame, spares.runs.pop().unwrap_or_default(), origin)?;
        if self.0.len() == MAX_UNANSWERED {
            return Err(Violation(
                "it sent more unanswered one-sided fragments than the limit allows",
            ));
        }
        if self.is_empty() && fragment.serve(keys, path, frame.payload).is_ok() {
            keep_spare(&mut spares.runs, fragment.into_runs());
            return Ok(());
        }
        let mut operands = spares.operands.pop().unwrap_or_default();
        operands.resize(frame.payload.len(), 0);
        Room::from(&mut operands[..]).copy_from(frame.payload);
        self.0.push_back(Waiting { fragment, operands });
        Ok(())
    }

    /// Serves the fragments, until one must wait. `moved` is set if any ends.
    pub(super) fn resume(
        &mut self,
        keys: &ServedKeys,
        path: &mut impl ReplyPath,
        spares: &mut Spares,
        moved: &mut bool,
    ) -> Result<(), Delay> {
        while let Some(mut first) = self.0.pop_front() {
            if let Err(delay) = first.fragment.serve(keys, path, first.operands[..].into()) {
                self.0.push_front(first);
                return Err(delay);
            }
            keep_spare(&mut spares.runs, first.fragment.into_runs());
            keep_spare(&mut spares.operands, first.operands);
            *moved = true;
        }
        Ok(())
    }

    /// Serves the fragments of an origin that has gone, and so gets no replies, until one must wait.
    pub(super) fn resume_unanswered(
        &mut self,
        keys: &ServedKeys,
        signer: LockHolderId<'_>,
        moved: &mut bool,
    ) -> Result<(), LockRetry> {
        while let Some(Waiting { fragment, operands }) = self.0.front_mut() {
            if fragment.has_effect() {
                fragment.serve_without_reply(keys, signer, operands[..].into())?;
            }
            self.0.pop_front();
            *moved = true;
        }
        Ok(())
    }
}
