//! A send or a receive that has started.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use matchwire::{Envelope, ErrorKind};

use super::{MAX_TAG, Role, partner::Partner};
use crate::{
    abi::constants::*,
    comm::Comm,
    engine::{transfer::Transfer, waiting::Stall},
    error::{Error, Result},
    request::status::{Outcome, Status},
};

/// As a future it is waited for, and so fails if it could never end.
#[must_use]
pub struct Message {
    transfer: Transfer,
    pub partner: Partner,
    pub role: Role,
    stall: Stall,
    is_cancel_asked: bool,
    /// Its error, if the cancel that the library has asked for succeeds.
    verdict: Option<Error>,
}

impl Status {
    /// The status of a message, for a receive that names `rank`.
    #[inline(always)]
    pub fn of_message(comm: &Comm, rank: i32, envelope: &Envelope) -> Self {
        let source = match rank {
            PROC_NULL => return Self::OF_NO_PROCESS,
            ANY_SOURCE => {
                comm.members_if_made().map_or(UNDEFINED, |members| members.rank_of(envelope.peer()))
            }
            rank => rank,
        };
        Self {
            source,
            tag: envelope.tag().bits() as i32 & MAX_TAG,
            bytes: envelope.len() as i64,
            is_cancelled: false,
        }
    }
}

impl Partner {
    /// The status of a message from this partner.
    #[inline(always)]
    pub fn status(&self, envelope: &Envelope) -> Status {
        Status::of_message(&self.comm, self.rank, envelope)
    }
}

impl Message {
    #[inline(always)]
    pub fn new(transfer: Transfer, partner: Partner, role: Role) -> Self {
        Self { transfer, partner, role, stall: Stall::new(), is_cancel_asked: false, verdict: None }
    }

    #[inline(always)]
    pub fn sent(transfer: Transfer, partner: Partner) -> Self {
        Self::new(transfer, partner, Role::Send)
    }

    #[inline(always)]
    pub fn received(transfer: Transfer, partner: Partner) -> Self {
        Self::new(transfer, partner, Role::Receive)
    }

    /// Its outcome if it has ended, which it gives again whenever it is asked.
    #[inline]
    pub fn test(&mut self, cx: &Context<'_>) -> Poll<Outcome> {
        Poll::Ready(match std::task::ready!(self.transfer.poll(cx)) {
            Ok(envelope) if self.role == Role::Receive => self.partner.status(envelope).into(),
            Ok(_) => Status::EMPTY.into(),
            Err(error) => {
                let error = error.clone();
                self.failure(error)
            }
        })
    }

    #[cold]
    fn failure(&self, error: matchwire::Error) -> Outcome {
        // A receiver that has freed the communicator has refused the message, which is as good as a cancel.
        if error.kind() == ErrorKind::Cancelled
            || self.is_cancel_asked && error.kind() == ErrorKind::Undelivered
        {
            return Outcome {
                status: Status { is_cancelled: self.verdict.is_none(), ..Status::EMPTY },
                error: self.verdict.clone(),
            };
        }
        let mut status = Status { source: self.partner.rank, ..Status::EMPTY };
        if let Some(envelope) = error.envelope() {
            status = Status {
                bytes: error.lengths().map_or(0, |(_, kept)| kept as i64),
                ..self.partner.status(&envelope)
            };
        }
        Outcome { status, error: Some(error.into()) }
    }

    /// What the header of a message that has been received carries.
    pub fn data(&self) -> u64 {
        if let Transfer::Ended(Ok(envelope)) = &self.transfer { envelope.data() } else { 0 }
    }

    pub fn cancel(&mut self) -> Result<()> {
        self.is_cancel_asked = true;
        self.transfer.cancel()
    }

    /// For one that has not ended. An error leaves it pending.
    #[inline]
    pub fn check_sources(&mut self) -> Result<()> {
        if self.is_cancel_asked { Ok(()) } else { self.partner.check_sources(self.stall.is_due()) }
    }

    /// Has it end with an error, unless it has been matched.
    pub fn give_up(&mut self, reason: Error) {
        if !self.is_cancel_asked {
            self.verdict = Some(reason);
            let _ = self.cancel();
        }
    }
}

impl Future for Message {
    type Output = Outcome;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome> {
        let outcome = self.test(cx);
        if outcome.is_pending() && !self.is_cancel_asked {
            let has_stalled = self.stall.is_due();
            let hopeless = || has_stalled.then(|| self.partner.reason_to_give_up())?;
            if let Some(reason) = self.partner.check_sources(has_stalled).err().or_else(hopeless) {
                self.give_up(reason);
            }
        }
        outcome
    }
}
