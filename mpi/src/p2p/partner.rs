//! The other end of a message: how it is addressed, and whether a wait for it can still end.

use std::rc::Rc;

use matchwire::{Channel, Level, Match, Op, Peer};

use super::{MAX_TAG, message::Message, unattended::IS_AWAITED};
use crate::{
    abi::constants::*,
    comm::Comm,
    engine::{tasks, transfer::Transfer},
    error::{Error, Result, ensure},
    job,
    memory::{Memory, with_exposed},
};

/// What a message on a communicator's channel is for. No receive takes one of another purpose.
#[derive(Clone, Copy)]
pub enum Purpose {
    Program,
    Collective,
    /// Between the leaders of two groups that are making an intercommunicator.
    Bridge,
    Partitioned,
}

impl Purpose {
    /// The match bits have the purpose, a sequence number of 32 bits, and a tag of 30.
    #[inline(always)]
    pub fn tag(self, sequence: u32, tag: i32) -> u64 {
        (self as u64) << 62 | u64::from(sequence) << 30 | tag as u64
    }
}

/// The tags that a receive takes.
#[derive(Clone, Copy)]
pub struct Tags {
    bits: u64,
    ignored: u64,
}

impl From<u64> for Tags {
    #[inline(always)]
    fn from(bits: u64) -> Self {
        Self { bits, ignored: 0 }
    }
}

impl Tags {
    /// Every tag of the program's.
    pub const ANY: Self = Self { bits: 0, ignored: MAX_TAG as u64 };

    /// Selects them on a channel, from one peer or from any.
    #[inline(always)]
    pub fn selector(self, channel: Channel, source: Option<Peer>) -> Match {
        let selector = Match::tag(self.bits).ignore(self.ignored).channel(channel);
        source.map_or(selector, |peer| selector.from(peer))
    }

    #[inline(always)]
    pub fn of_program(tag: i32) -> Result<Self> {
        if tag == ANY_TAG { Ok(Self::ANY) } else { super::program_tag(tag).map(Self::from) }
    }
}

#[derive(Clone)]
pub struct Partner {
    pub comm: Rc<Comm>,
    /// As the program names it, which may be `ANY_SOURCE` or `PROC_NULL`. The peer is then the null one.
    pub rank: i32,
    peer: Peer,
}

impl Partner {
    #[inline(always)]
    pub fn destination(comm: Rc<Comm>, rank: i32) -> Result<Self> {
        let peer = if rank == PROC_NULL { Peer::NULL } else { comm.members()?.peer(rank)? };
        Ok(Self { comm, rank, peer })
    }

    #[inline(always)]
    pub fn source(comm: Rc<Comm>, rank: i32) -> Result<Self> {
        if rank == ANY_SOURCE {
            Ok(Self { comm, rank, peer: Peer::NULL })
        } else {
            Self::destination(comm, rank)
        }
    }

    /// A rank of this process's own side.
    pub fn local(comm: Rc<Comm>, rank: usize) -> Result<Self> {
        let members = comm.members()?;
        Ok(Self {
            peer: members.group.peer(members.sides.local.start + rank),
            rank: rank as i32,
            comm,
        })
    }

    #[inline(always)]
    pub fn selector(&self, tags: Tags) -> Result<Match> {
        let source = (self.rank != ANY_SOURCE).then_some(self.peer);
        Ok(tags.selector(self.comm.members()?.channel, source))
    }

    /// `data` goes in the message's header.
    #[inline(always)]
    pub fn start_send(
        &self,
        tag: u64,
        data: u64,
        memory: &Memory,
        level: Level,
    ) -> Result<Transfer> {
        let channel = self.comm.members()?.channel;
        let started = with_exposed!(memory, |source| {
            Transfer::start(
                Op::send(self.peer, tag, source).channel(channel).data(data).until(level).queued(),
                false,
            )
        });
        Ok(started?.keeping(memory))
    }

    #[inline(always)]
    pub fn start_receive(&self, tags: Tags, memory: &Memory, will_wait: bool) -> Result<Transfer> {
        let selector = self.selector(tags)?;
        Ok(with_exposed!(memory, |sink| Transfer::start(Op::recv(selector, sink), will_wait))?
            .keeping(memory))
    }

    pub fn send(self, tag: u64, memory: &Memory) -> Result<Message> {
        self.send_with(tag, 0, memory, Level::Reusable)
    }

    #[inline(never)]
    pub fn send_with(self, tag: u64, data: u64, memory: &Memory, level: Level) -> Result<Message> {
        Ok(Message::sent(self.start_send(tag, data, memory, level)?, self))
    }

    #[inline(never)]
    pub fn receive(self, tags: Tags, memory: &Memory) -> Result<Message> {
        Ok(Message::received(self.start_receive(tags, memory, false)?, self))
    }

    /// Fails a wait for any source while a rank has failed that the program has not acknowledged, as ULFM asks.
    #[inline]
    pub fn check_sources(&self, has_stalled: bool) -> Result<()> {
        if self.rank != ANY_SOURCE {
            return Ok(());
        }
        if has_stalled {
            self.comm.look_for_failures()?;
        }
        let failed = self.comm.unacknowledged_failure();
        ensure!(
            failed.is_none(),
            ERR_PROC_FAILED,
            "rank {} has failed, and might have been the source",
            failed.unwrap_or(0)
        );
        Ok(())
    }

    /// Why it can do nothing more to end a wait, if that is so.
    pub fn reason_to_give_up(&self) -> Option<Error> {
        let members = self.comm.members().ok()?;
        let me = members.group.peer(members.group.rank());
        // The program may yet match what a task waits for.
        let is_blocked = !job::is_threaded() && (!tasks::is_polling() || IS_AWAITED.get());
        let is_gone = |peer| if peer == me { is_blocked } else { job::has_finalized(peer) };
        let all_are_gone =
            || {
                members.sides.remote.clone().all(|member| {
                    self.comm.has_failed(member) || is_gone(members.group.peer(member))
                })
            };
        let reason = match self.rank {
            PROC_NULL => return None,
            ANY_SOURCE => all_are_gone()
                .then(|| "every other rank has called MPI_Finalize or failed".to_owned())?,
            _ if !is_gone(self.peer) => return None,
            _ if self.peer == me => {
                "it is for this process itself, which has no matching call".to_owned()
            }
            rank => format!("rank {rank} has called MPI_Finalize with no matching call"),
        };
        Some(Error::new(ERR_OTHER, format_args!("this wait could never end: {reason}")))
    }
}
