//! A send or a receive that a [direct path](crate::direct) has started. It becomes a [`Message`] once anything is wanted
//! of it but to learn that it has succeeded.

use std::{rc::Rc, time::Duration};

use matchwire::{Endpoint, Silent};

use super::{Role, message::Message, partner::Partner};
use crate::{
    abi::statuses::Statuses,
    comm::Comm,
    engine::{self, transfer::Transfer, waiting::block_on},
    error::Result,
    request::status::Status,
};

/// A wait that takes longer is left to the general path, which looks for reasons to give up.
const PATIENCE: Duration = Duration::from_millis(20);

pub struct SilentMessage {
    pub op: Silent,
    pub comm: Rc<Comm>,
    pub rank: i32,
    pub role: Role,
}

impl SilentMessage {
    /// Returns whether it has succeeded, and then stores its status. It waits only if nothing else needs progress.
    #[inline(always)]
    pub fn conclude(&self, endpoint: &mut Endpoint, status: Statuses, mut waits: bool) -> bool {
        let envelope = loop {
            if let Some(envelope) = endpoint.try_conclude(&self.op) {
                break envelope;
            }
            std::hint::cold_path();
            if !(waits && self.has_ended_meanwhile(endpoint)) {
                return false;
            }
            waits = false;
        };
        if self.role == Role::Send {
            status.set(Status::EMPTY);
        } else {
            status.set(Status::of_message(&self.comm, self.rank, &envelope));
        }
        true
    }

    #[inline(never)]
    fn has_ended_meanwhile(&self, endpoint: &mut Endpoint) -> bool {
        engine::is_exclusive() && endpoint.wait_for_silent(&self.op, PATIENCE)
    }

    #[inline(always)]
    pub fn wait(self, status: Statuses) -> Result<()> {
        if self.conclude(&mut *engine::endpoint()?, status, true) {
            Ok(())
        } else {
            self.wait_in_general(status)
        }
    }

    #[cold]
    fn wait_in_general(self, status: Statuses) -> Result<()> {
        block_on(self.into_message()?).store(status)
    }

    pub fn into_message(self) -> Result<Message> {
        Ok(Message::new(
            Transfer::adopt(self.op)?,
            Partner::source(self.comm, self.rank)?,
            self.role,
        ))
    }
}
