//! One fragment of an emulated access at its target: its checks, its effect and its replies.

use matchwire_transport::{EndpointId, Payload, Room};

use crate::{
    buffer::{Cursor, Shape, Span},
    conn::{Blocked, Flags, Frame, Header, Kind, LockHolderId, Violation},
    reduce::Update,
    rma::{
        RmaOp,
        denial::Denial,
        exports::{ServedKey, ServedKeys},
        local_target::LocalTarget,
        lock::{Locker, Obstacle, Waiter},
        retry::LockRetry,
        wire::FragmentFields,
    },
    strided::StridedBlocks,
};

/// What a fragment must wait for.
pub(super) enum Delay {
    /// Room on the link for its reply.
    Room,
    Lock(LockRetry),
}

impl From<Blocked> for Delay {
    fn from(Blocked: Blocked) -> Self {
        Self::Room
    }
}

/// The way back to a fragment's origin.
pub(super) trait ReplyPath {
    /// Gives `fill` room for `want` bytes of payload, or for as many as one frame can carry now, and the name under
    /// which to take a segment's lock. It returns the header and the bytes that it has used, or nothing to send no frame.
    fn reply(
        &mut self,
        want: usize,
        fill: impl FnOnce(Room<'_>, LockHolderId<'_>) -> Option<(Header, usize)>,
    ) -> Result<(), Blocked>;
}

/// Where a fragment that its key admits is done.
enum Admitted<'a> {
    InMemory(LocalTarget),
    /// It is an atomic that must be atomic with those of peers' NICs.
    ByNic(&'a ServedKey, Update),
}

enum StepError {
    Busy(LockRetry),
    Poisoned,
}

/// Who has sent a fragment.
#[derive(Clone, Copy)]
pub(super) struct Requester {
    pub(super) id: Option<EndpointId>,
    /// Whether it shares memory with this endpoint.
    pub(super) is_on_node: bool,
}

pub(super) struct RmaFragment {
    key: u64,
    /// The origin's name for the access, which the replies repeat.
    access: u64,
    fields: FragmentFields,
    runs: Vec<StridedBlocks>,
    /// How much of the runs has been done.
    cursor: Cursor,
    origin: Requester,
    waiter: Waiter,
}

/// The word of an atomic's operands, which may have 4 bytes or 8.
fn word_of(operands: Payload<'_>) -> u64 {
    let mut word = [0; 8];
    Room::from(&mut word[..]).copy_from(operands);
    u64::from_ne_bytes(word)
}

impl RmaFragment {
    /// Takes a fragment from its frame, whose payload is then the operands. `runs` is only for its memory.
    pub(super) fn parse(
        frame: &mut Frame<'_>,
        mut runs: Vec<StridedBlocks>,
        origin: Requester,
    ) -> Result<Self, Violation> {
        let [key, access] = frame.header.arguments();
        let fields = FragmentFields::parse(frame, &mut runs)?;
        let cursor = Cursor::default();
        Ok(Self { key, access, fields, runs, cursor, origin, waiter: Waiter::default() })
    }

    pub(super) fn into_runs(self) -> Vec<StridedBlocks> {
        self.runs
    }

    /// Whether it may change its segment.
    pub(super) fn has_effect(&self) -> bool {
        self.fields.op.sends()
    }

    /// Does what is left of it, and replies.
    pub(super) fn serve(
        &mut self,
        keys: &ServedKeys,
        path: &mut impl ReplyPath,
        operands: Payload<'_>,
    ) -> Result<(), Delay> {
        let keys = keys.lock();
        match self.admit(keys.get(&self.key)) {
            // SAFETY: the fragment has just been admitted, and the locked keys keep the range alive.
            Ok(Admitted::InMemory(target)) => unsafe {
                self.serve_in_memory(path, target, operands)
            },
            // The atomic cannot be undone, so it is done only once there is room for its reply.
            Ok(Admitted::ByNic(key, update)) => Ok(path.reply(size_of::<u64>(), |room, _| {
                Some(match key.update_by_nic(self.word_offset(), &update, word_of(operands)) {
                    Ok(old) => {
                        room.copy_from(old.to_ne_bytes()[..].into());
                        (self.reply(None, true), size_of::<u64>())
                    }
                    Err(denial) => (self.reply(Some(denial), true), 0),
                })
            })?),
            Err(denial) => Ok(path.reply(0, |_, _| Some((self.reply(Some(denial), true), 0)))?),
        }
    }

    /// Does what is left of it for an origin that has gone, or tells when to try its lock again.
    pub(super) fn serve_without_reply(
        &mut self,
        keys: &ServedKeys,
        signer: LockHolderId<'_>,
        operands: Payload<'_>,
    ) -> Result<(), LockRetry> {
        let keys = keys.lock();
        match self.admit(keys.get(&self.key)) {
            Ok(Admitted::InMemory(target)) => {
                // SAFETY: the fragment has just been admitted, and the locked keys keep the range alive.
                match unsafe { self.step(target, signer, operands, None) } {
                    Err(StepError::Busy(retry)) => return Err(retry),
                    Ok(()) | Err(StepError::Poisoned) => {}
                }
            }
            Ok(Admitted::ByNic(key, update)) => {
                _ = key.update_by_nic(self.word_offset(), &update, word_of(operands))
            }
            Err(_denial) => {}
        }
        Ok(())
    }

    fn admit<'a>(&self, key: Option<&'a ServedKey>) -> Result<Admitted<'a>, Denial> {
        let key = key.ok_or(Denial::Revoked)?;
        let attributes = &key.attributes;
        let op = self.fields.op;
        attributes.allow(&op)?;
        if key.grantee.is_some() && key.grantee != self.origin.id {
            return Err(Denial::ForAnother);
        }
        if attributes.sharing.node_only && !self.origin.is_on_node {
            return Err(Denial::NodeOnly);
        }
        if self.fields.end > attributes.len as u64 {
            return Err(Denial::OutOfRange);
        }
        let mut starts = 0;
        let mut lengths = 0;
        for run in &self.runs {
            starts |= run.start.wrapping_add(attributes.base_low_bits.into()) | run.stride;
            lengths |= run.block_len;
        }
        if !op.is_aligned(starts, lengths) {
            return Err(Denial::Misaligned);
        }
        if let RmaOp::Atomic(update) = op
            && attributes.has_nic_atomics
        {
            return Ok(Admitted::ByNic(key, update));
        }
        Ok(Admitted::InMemory(key.target))
    }

    fn reply(&self, denial: Option<Denial>, is_last: bool) -> Header {
        let status = denial.map_or(0, |denial| denial as u64);
        Header::new(Kind::RmaReply, [self.access, status]).with(Flags::LAST, is_last)
    }

    /// Where the word of an atomic is. One that has been admitted has exactly one run.
    fn word_offset(&self) -> usize {
        self.runs[0].start
    }

    /// Executes one chunk for each reply, fetching straight into the reply's frame.
    ///
    /// # Safety
    ///
    /// As for [`step`](Self::step).
    unsafe fn serve_in_memory(
        &mut self,
        path: &mut impl ReplyPath,
        target: LocalTarget,
        operands: Payload<'_>,
    ) -> Result<(), Delay> {
        let op = self.fields.op;
        let mut is_last = false;
        while !is_last {
            let want = if op.fetches() { self.fields.len - self.cursor.done } else { 0 };
            let mut busy = None;
            path.reply(want, |room, signer| {
                let len = room.len() - room.len() % op.element_size();
                let results = room.range(0, len).filter(|_| op.fetches());
                // SAFETY: the caller vouches for the target.
                match unsafe { self.step(target, signer, operands, results) } {
                    Ok(()) => {
                        is_last = self.cursor.done == self.fields.len;
                        Some((self.reply(None, is_last), len))
                    }
                    Err(StepError::Poisoned) => {
                        is_last = true;
                        Some((self.reply(Some(Denial::Poisoned), true), 0))
                    }
                    Err(StepError::Busy(retry)) => {
                        busy = Some(retry);
                        None
                    }
                }
            })?;
            if let Some(retry) = busy {
                return Err(Delay::Lock(retry));
            }
        }
        Ok(())
    }

    /// Does as many more bytes as `results` has room for, or without that all the rest; or nothing at all.
    ///
    /// # Safety
    ///
    /// The fragment must have been admitted to `target`, which must be alive.
    unsafe fn step(
        &mut self,
        target: LocalTarget,
        signer: LockHolderId<'_>,
        operands: Payload<'_>,
        mut results: Option<Room<'_>>,
    ) -> Result<(), StepError> {
        let mut has_retried = false;
        loop {
            let locker = Locker::new(signer).waiting_as(&self.waiter);
            let results = results.as_mut().map(Room::reborrow);
            // SAFETY: the caller vouches for the target.
            match unsafe { self.try_step(target, locker, operands, results) } {
                Ok(()) => return Ok(()),
                Err(Obstacle::Poisoned) => return Err(StepError::Poisoned),
                // SAFETY: only a target that has a lock is ever busy.
                Err(Obstacle::Busy) => match unsafe { target.note_busy(&mut self.waiter) } {
                    LockRetry::Now if !has_retried => has_retried = true,
                    retry => return Err(StepError::Busy(retry)),
                },
            }
        }
    }

    /// # Safety
    ///
    /// As for [`step`](Self::step).
    unsafe fn try_step(
        &mut self,
        target: LocalTarget,
        locker: Locker<'_>,
        operands: Payload<'_>,
        results: Option<Room<'_>>,
    ) -> Result<(), Obstacle> {
        let done = self.cursor.done;
        let len = results.as_ref().map_or(self.fields.len - done, Room::len);
        let next_operands =
            || operands.range(done as u64, len).expect("parsing checked the operands' length");
        let shape = Shape::Runs(self.runs.as_ptr(), self.runs.len());
        // SAFETY: the runs of an admitted fragment lie in the range, and they outlive the span.
        let span = unsafe { Span::new(target.base(), self.fields.len, shape) };
        match self.fields.op {
            RmaOp::Put => span.unpack(&mut self.cursor, next_operands()),
            RmaOp::Get => {
                if let Some(results) = results {
                    span.pack(&mut self.cursor, results);
                }
            }
            RmaOp::Accumulate { update, .. } => {
                let cursor = &mut self.cursor;
                // SAFETY: the key allows it, and its runs are whole, aligned elements of the range.
                unsafe {
                    target.accumulate(locker, &update, &span, cursor, next_operands(), results)
                }?;
            }
            RmaOp::Atomic(update) => {
                let word = target.base().wrapping_add(self.word_offset());
                // SAFETY: the word is in the range and aligned, and parsing checked its size.
                let old = unsafe { target.update_word(locker, word, update, word_of(operands)) }?;
                if let Some(results) = results {
                    results.copy_from(old.to_ne_bytes()[..len].into());
                }
                self.cursor.done += len;
            }
        }
        Ok(())
    }
}
