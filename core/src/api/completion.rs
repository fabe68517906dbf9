//! The end of a posted operation.

use std::ops::Range;

use bytemuck::Pod;

use crate::{
    Agreement, Buf, Envelope, Group, OpId, OwnedBuffer, Result, SegmentRange, SharedBuf,
    buffer::{Held, Owned},
    request::{Owner, RequestIndex, RequestTable},
};

/// How a posted operation ended, with its buffer; or one message of a persistent receive.
///
/// ```
/// # use matchwire::*;
/// # let (mut ep, world) = init()?;
/// # let peer = ep.me();
/// let id = ep.post(Op::recv(Match::tag(1), vec![0u32; 4]).token(42))?;
/// ep.send(peer, 1, &[7u32, 8])?;
///
/// let mut done = ep.wait(id)?;
/// let count = done.result()?.count::<u32>();
/// assert_eq!((done.token(), &done.take_vec::<u32>().unwrap()[..count]), (42, &[7, 8][..]));
/// # Ok::<(), matchwire::Error>(())
/// ```
#[doc(alias = "CQE", alias = "work completion", alias = "ibv_wc")]
#[derive(Debug)]
#[must_use = "the operation may have failed; look at `result`"]
pub struct Completion {
    id: OpId,
    token: u64,
    result: Result<Envelope>,
    buffer: Owned,
    packed: Option<Range<usize>>,
}

impl Completion {
    /// Takes a finished operation out of the completion queue.
    pub(super) fn collect(requests: &mut RequestTable, index: RequestIndex) -> Self {
        requests.dequeue(index);
        let request = &requests[index];
        let (id, token, packed) = match *request.owner() {
            Owner::Queue { token } => (request.id(), token, None),
            Owner::PackedMessage { token, receive, offset } => {
                (receive, token, Some(offset..offset + request.span.len()))
            }
            Owner::Caller
            | Owner::Step(_)
            | Owner::Task { .. }
            | Owner::Stream { .. }
            | Owner::Unexpected
            | Owner::Abandoned => unreachable!("the request is in the completion queue"),
        };
        let (result, held) = requests.collect(index);
        Self {
            id,
            token,
            result,
            buffer: held.map(|held| held.buffer.returnable()).unwrap_or_default(),
            packed,
        }
    }

    /// Takes the oldest operation out of the completion queue.
    pub(super) fn next(requests: &mut RequestTable) -> Option<Self> {
        requests.next_completion().map(|index| Self::collect(requests, index))
    }

    /// What [`Endpoint::post`](crate::Endpoint::post) returned for the operation.
    pub fn id(&self) -> OpId {
        self.id
    }

    /// The operation's [token](crate::Op::token).
    pub fn token(&self) -> u64 {
        self.token
    }

    /// The message, or why the operation failed. At the end of a persistent receive, the
    /// envelope's length is the bytes that were used.
    pub fn result(&self) -> Result<Envelope> {
        self.result.clone()
    }

    /// Whether the operation is over. It is not, for one message of a persistent receive.
    pub fn is_final(&self) -> bool {
        self.packed.is_none()
    }

    /// For one message of a persistent receive, the bytes of that buffer which hold it.
    pub fn packed_range(&self) -> Option<Range<usize>> {
        self.packed.clone()
    }

    /// Takes the buffer, if it is a `Vec<T>`. It has the length that it was posted with, whatever the
    /// message's; that of [`Fresh`](crate::Fresh) has the message's.
    pub fn take_vec<T: Pod>(&mut self) -> Option<Vec<T>> {
        self.buffer.take_vec()
    }

    /// Takes the buffer, if it is a [`Buf`].
    pub fn take_buf(&mut self) -> Option<Buf> {
        self.buffer.take_buf()
    }

    /// Takes the buffer, if it is a [`SegmentRange`].
    pub fn take_range(&mut self) -> Option<SegmentRange> {
        self.buffer.take_range()
    }

    /// Takes the group that the operation made, if this rank is in one.
    pub fn take_group(&mut self) -> Option<Group> {
        self.buffer.take_made()
    }

    /// Takes the outcome of an [agreement](crate::Op::agree).
    pub fn take_agreement(&mut self) -> Option<Agreement> {
        self.buffer.take_made()
    }

    /// Takes the buffer, if it is a `B`. For a collective with a [source of its own](crate::Op::source_buffer), that is
    /// a pair. A `&'static` slice and a [`RawBuf`](crate::RawBuf) are not given back, since they can be copied;
    /// the other part of a pair with one of those is taken alone.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// let id = ep.post(Op::recv(Match::tag(1), Box::<[u8]>::from([0; 2])))?;
    /// ep.post(Op::send(ep.me(), 1, b"hi"))?;
    /// assert_eq!(&ep.wait(id)?.take::<Box<[u8]>>().unwrap()[..], b"hi");
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    pub fn take<B: OwnedBuffer>(&mut self) -> Option<B> {
        let mut held = Held::from(std::mem::take(&mut self.buffer));
        let taken = B::take_from(&mut held);
        self.buffer = held.buffer;
        taken
    }

    /// Takes the buffer, if it is a [`SharedBuf`].
    pub fn take_shared(&mut self) -> Option<SharedBuf> {
        self.buffer.take_shared()
    }
}
