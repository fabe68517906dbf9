//! How far a request has got. Each state holds the data that only it needs.

use matchwire_transport::RemoteAddr;

use super::{ClaimId, OpId, RequestIndex};
use crate::{Level, buffer::Cursor};

#[derive(Clone, Copy)]
pub(crate) enum State {
    /// The record is in the free list.
    Free,
    /// It has been accepted, and is being started or matched within the present call. Or it is a blocking receive
    /// that waits to fail until its lost peer can write no more.
    Starting,
    /// It has ended, and waits to be collected.
    Finished,
    /// A receive that no message has matched.
    Posted,
    /// A receive that has matched.
    Matched(Receive),
    Send(Send),
    MultiRecv(MultiRecv),
    /// A future's probe or claim that has found no message.
    Probing(ProbeKind),
    /// A put, get, accumulate or atomic.
    Access(AccessId),
    /// A revocation that waits for the accesses under way.
    Revoking,
    /// A collective, whose sends and receives are requests of their own.
    Collective(CollectiveId),
    /// An agreement, a shrink or the forming of a group, among the members that have this key.
    Agreeing(u64),
    /// It waits for a counter to reach its threshold.
    Triggered,
}

impl State {
    #[inline(always)]
    pub(crate) fn is_finished(&self) -> bool {
        matches!(self, Self::Finished)
    }

    /// Whether it has been accepted and has not ended.
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        !matches!(self, Self::Free | Self::Finished)
    }

    /// Whether it waits for a message to match.
    pub(crate) fn is_unmatched(&self) -> bool {
        match self {
            Self::Posted | Self::Probing(_) => true,
            Self::MultiRecv(multi_recv) => multi_recv.is_posted,
            Self::Free
            | Self::Starting
            | Self::Finished
            | Self::Matched(_)
            | Self::Send(_)
            | Self::Access(_)
            | Self::Revoking
            | Self::Collective(_)
            | Self::Agreeing(_)
            | Self::Triggered => false,
        }
    }

    #[inline]
    pub(crate) fn send(&self) -> Option<&Send> {
        if let Self::Send(send) = self { Some(send) } else { None }
    }

    #[inline]
    pub(crate) fn send_mut(&mut self) -> Option<&mut Send> {
        if let Self::Send(send) = self { Some(send) } else { None }
    }

    /// The transfer of a receive whose data is on its way.
    #[inline]
    pub(crate) fn rendezvous(&self) -> Option<&Rendezvous> {
        if let Self::Matched(Receive::Rendezvous(data)) = self { Some(data) } else { None }
    }

    #[inline]
    pub(crate) fn rendezvous_mut(&mut self) -> Option<&mut Rendezvous> {
        if let Self::Matched(Receive::Rendezvous(data)) = self { Some(data) } else { None }
    }

    /// The message of a receive that is parked.
    pub(crate) fn parked_on(&self) -> Option<ClaimId> {
        if let Self::Matched(Receive::Parked { claim, .. }) = self { Some(*claim) } else { None }
    }

    /// Whether it is a send that tells its peer of a put.
    pub(crate) fn is_notice(&self) -> bool {
        self.send().is_some_and(|send| send.is_notice)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Send {
    pub(crate) level: Level,
    pub(crate) phase: SendPhase,
    /// Whether it has been asked to end as cancelled, which its receiver decides.
    pub(crate) is_cancelling: bool,
    /// Whether it follows a put. Its message is then empty, and its completion reports the put's length.
    pub(crate) is_notice: bool,
    /// Whether its RTS said that it may be taken back until its last byte has left.
    pub(crate) is_withdrawable: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum SendPhase {
    /// The peer has not heard of it.
    Queued,
    /// The fragments of an eager message are going out.
    Eager {
        sent: Cursor,
    },
    /// Its RTS has gone. It awaits a CTS, or a FIN if the receiver fetches the data itself.
    AwaitingCts {
        /// Whether the RTS had the buffer's rkey, so that the peer may read it at any time.
        is_exposed: bool,
        /// The bytes that have been copied ahead of the CTS.
        staged: Cursor,
        /// Whether those have been sent too, as `EarlyData`.
        is_early: bool,
    },
    /// The `len` bytes that a CTS asked for are going out, to the peer's request `receive`.
    Streaming {
        receive: u64,
        len: usize,
        sent: Cursor,
    },
    Writing(Writing),
    /// All of it has gone out, and it needs a FIN to reach its level.
    AwaitingFin,
    /// It is to this endpoint itself, and waits in the unexpected queue.
    Loopback,
}

/// A send that writes its data into the pieces of memory which its receiver grants.
#[derive(Clone, Copy)]
pub(crate) struct Writing {
    /// The peer's request.
    pub(crate) receive: u64,
    /// The bytes to move.
    pub(crate) len: usize,
    pub(crate) granted: usize,
    pub(crate) posted: Cursor,
    /// The bytes that the receiver has been told are in place.
    pub(crate) reported: usize,
    /// The granted pieces that it has not finished with.
    pub(crate) pieces: u32,
    pub(crate) sequel: Sequel,
}

/// What a send that is writing does once it has finished with its pieces. A later one overrides an earlier.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Sequel {
    AwaitGrant,
    /// It streams the rest, as a CTS has asked.
    Stream,
    /// A write has failed. It writes no more, and streams all that it has not reported.
    StreamAgain,
    /// It writes no more, and withdraws the message.
    Withdraw,
}

/// A receive that has matched, and has not got all its data.
#[derive(Clone, Copy)]
pub(crate) enum Receive {
    /// Its message is set aside until its turn comes.
    Parked {
        claim: ClaimId,
        matched: Matched,
    },
    Rendezvous(Rendezvous),
}

impl Receive {
    pub(crate) fn matched(&self) -> Matched {
        match self {
            Self::Parked { matched, .. } | Self::Rendezvous(Rendezvous { matched, .. }) => *matched,
        }
    }
}

/// What every receive that has matched keeps until it ends.
#[derive(Clone, Copy)]
pub(crate) struct Matched {
    pub(crate) index: RequestIndex,
    /// The persistent receive in whose buffer the message lands.
    pub(crate) parent: Option<OpId>,
    /// Whether it has been asked to end as cancelled, which it can only if its sender withdraws the message.
    pub(crate) is_cancelling: bool,
}

/// The receiving side of a rendezvous.
#[derive(Clone, Copy)]
pub(crate) struct Rendezvous {
    pub(crate) matched: Matched,
    /// The peer's request.
    pub(crate) send: u64,
    /// The bytes to move, which are fewer than the message's if it is truncated.
    pub(crate) len: usize,
    pub(crate) landed: Cursor,
    /// Whether the sender needs a FIN even if it sends the data itself.
    pub(crate) wants_fin: bool,
    /// Whether the sender may take the message back until its last byte has left.
    pub(crate) is_withdrawable: bool,
    pub(crate) transfer: Transfer,
}

/// How the data of a rendezvous moves.
#[derive(Clone, Copy)]
pub(crate) enum Transfer {
    /// A CTS has asked the sender for it, in frames.
    Streamed,
    /// The sender writes it, and has been given room for this many bytes.
    Written { granted: usize },
    /// It will be copied from the sender's memory, once that has been mapped.
    AwaitingMapping { source: RemoteAddr },
    /// The sender is copying the second half into the sink.
    CoopCopy,
    /// The sender went during a copy from its memory. The news of its loss ends the receive.
    SenderLost {
        /// Whether it had accepted to copy the second half, and so may still be writing.
        sender_copies_half: bool,
    },
    /// RDMA reads are fetching it.
    Read {
        source: RemoteAddr,
        /// The reads that have been posted and have not completed.
        outstanding: usize,
        is_all_posted: bool,
        /// Whether a read goes straight into the sink, where it may land after its link has ended.
        is_zero_copy: bool,
    },
}

/// A receive that packs one message after another into its buffer. Each message is a request of its own.
#[derive(Clone, Copy)]
pub(crate) struct MultiRecv {
    /// Whether it can still match.
    pub(crate) is_posted: bool,
    /// The least room at which it stays posted.
    pub(crate) min_free: usize,
    /// Where the next message starts.
    pub(crate) used: usize,
    /// The messages that have matched and have not landed.
    pub(crate) landing: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ProbeKind {
    /// It leaves the message in the unexpected queue.
    Peek,
    Claim,
}

/// Where the one-sided layer keeps an access that has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AccessId(pub(crate) usize);

/// Where the collective layer keeps a collective that has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CollectiveId(pub(crate) usize);
