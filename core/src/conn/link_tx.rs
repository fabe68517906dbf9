//! Puts frames on a link, whatever its path.

#![forbid(unsafe_code)]

use std::sync::Arc;

use matchwire_shm::Reservation;
use matchwire_transport::{Arena, RemoteAddr, Room};

use super::{
    Connections, Control, Header, Link,
    backlog::Backlog,
    link::{Path, ShmPath},
    providers::Providers,
};
use crate::{
    Peer,
    buffer::{Cursor, Span},
};

/// The link has no room now. Whoever is left with something to send [says so](LinkTx::note_blocked), and
/// the worker then has it try again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Blocked;

/// The sending side of one link.
pub(crate) struct LinkTx<'a> {
    pub(super) peer: Peer,
    pub(super) link: &'a mut Link,
    pub(super) providers: &'a mut Providers,
    backlog: &'a mut Backlog,
}

impl Connections {
    #[inline(always)]
    pub(crate) fn tx(&mut self, peer: Peer) -> Option<LinkTx<'_>> {
        let link = self.peers.link_mut(peer)?;
        Some(LinkTx { peer, link, providers: &mut self.providers, backlog: &mut self.backlog })
    }

    /// The sending side for a peer that is known to have a link, since its frame or its request is being handled.
    #[inline]
    #[track_caller]
    pub(crate) fn live_tx(&mut self, peer: Peer) -> LinkTx<'_> {
        self.tx(peer).expect("the peer has a link")
    }

    /// Sends a control frame ahead of all data, now or when there is room, unless the peer is lost.
    pub(crate) fn send_control(&mut self, peer: Peer, frame: impl Into<Control>) {
        if let Some(mut tx) = self.tx(peer) {
            tx.send_control(frame.into());
        }
    }
}

impl LinkTx<'_> {
    #[inline(always)]
    pub(crate) fn link(&mut self) -> &mut Link {
        self.link
    }

    pub(crate) fn peer(&self) -> Peer {
        self.peer
    }

    /// Has the worker try the link's queues again. `has_moved` tells that something went out just before.
    pub(crate) fn note_blocked(&mut self, has_moved: bool) {
        self.backlog.add(self.link, self.peer, has_moved);
    }

    /// Sends a control frame ahead of all data, now or when there is room.
    pub(crate) fn send_control(&mut self, frame: Control) {
        if !self.link.control.is_empty() || self.write_control(frame).is_err() {
            self.link.control.push_back(frame);
            self.link.update_immediate_limit();
            self.note_blocked(false);
        }
    }

    /// Sends the control frames that have had to wait. `moved` is set if any goes out.
    #[inline]
    pub(crate) fn send_queued_control(&mut self, moved: &mut bool) -> Result<(), Blocked> {
        while let Some(&frame) = self.link.control.front() {
            self.write_control(frame)?;
            self.link.control.pop_front();
            self.link.update_immediate_limit();
            *moved = true;
        }
        Ok(())
    }

    /// While this is on, a network may hold frames and WRs back, to post them together.
    #[inline]
    pub(crate) fn batch(&mut self, is_on: bool) {
        if let Path::Network(path) = &self.link.path {
            self.providers.network(path.network).batch(is_on);
        }
    }

    /// Writes a frame of fields now, or not at all.
    pub(crate) fn write_control(&mut self, frame: Control) -> Result<(), Blocked> {
        self.write_fields(frame.header, frame.fields())
    }

    pub(crate) fn write_fields(&mut self, header: Header, fields: &[u64]) -> Result<(), Blocked> {
        self.write_with(size_of_val(fields), |room| {
            room.put_words(fields);
            Some((header, size_of_val(fields)))
        })
    }

    /// Gives `fill` room for `want` bytes of payload, or for as many as one frame can carry now, which is
    /// enough for any frame's fields. It returns the header and the bytes that it has used, or nothing to
    /// send no frame.
    #[inline]
    pub(crate) fn write_with(
        &mut self,
        want: usize,
        fill: impl FnOnce(Room<'_>) -> Option<(Header, usize)>,
    ) -> Result<(), Blocked> {
        self.write_frame(want, |mut place| fill(place.room()))
    }

    /// Writes `fields` and then up to `max_len` more bytes of a span, as far as one frame can carry now.
    #[inline]
    pub(crate) fn write_fragment(
        &mut self,
        header: Header,
        fields: &[u64],
        span: &Span,
        cursor: &mut Cursor,
        max_len: usize,
    ) -> Result<(), Blocked> {
        let start = size_of_val(fields);
        self.write_frame(start + max_len, |mut place| {
            place.room().put_words(fields);
            Some((header, place.pack(start, span, cursor)))
        })
    }

    /// Writes all of a span as one frame, if the path is an shm channel and the ring itself has room for it.
    /// This makes no call.
    #[inline(always)]
    pub(crate) fn write_short(&mut self, header: Header, span: &Span) -> bool {
        if let Some(payload) = span.payload()
            && let Path::Shm(ShmPath { channel, .. }) = &mut self.link.path
            && let Some(room) = channel.reserve_inline(payload.len())
        {
            room.copy_from(payload);
            channel.commit_inline(header.to_words(), payload.len());
            return true;
        }
        false
    }

    /// Writes all of a span as one frame, if one frame can carry that now.
    #[inline(always)]
    pub(crate) fn write_whole(&mut self, header: Header, span: &Span) -> bool {
        if let (Path::Network(path), Some(payload)) = (&self.link.path, span.payload())
            && Header::BYTES + payload.len() <= path.capabilities.max_frame
        {
            return self.providers.network(path.network).send(path.id, &header.to_words(), payload);
        }
        let mut is_sent = false;
        let _no_room = self.write_frame(
            span.len(),
            #[inline(always)]
            |mut place| {
                is_sent = place.room().len() == span.len();
                if is_sent {
                    Some((header, place.pack(0, span, &mut Cursor::default())))
                } else {
                    None
                }
            },
        );
        is_sent
    }

    /// Reserves, fills and commits a frame of any kind, on any path.
    #[inline(always)]
    fn write_frame(
        &mut self,
        want: usize,
        fill: impl FnOnce(FrameBuffer<'_, '_>) -> Option<(Header, usize)>,
    ) -> Result<(), Blocked> {
        match &mut self.link.path {
            Path::Pending => return Err(Blocked),
            Path::Shm(ShmPath { channel, .. }) => {
                let pool = self.providers.local.pool();
                let mut reservation = channel.reserve(pool, want).ok_or(Blocked)?;
                if let Some((header, len)) = fill(FrameBuffer::Shm(&mut reservation)) {
                    reservation.commit(header.to_words(), len);
                }
            }
            Path::Network(path) => {
                let len = want.min(path.capabilities.max_frame - Header::BYTES);
                let network = self.providers.network(path.network);
                let mut frame = network.reserve(path.id, Header::BYTES + len).ok_or(Blocked)?;
                let payload = frame.reborrow().range(Header::BYTES as u64, len).ok_or(Blocked)?;
                if let Some((header, len)) = fill(FrameBuffer::Network(payload)) {
                    frame.put_words(&header.to_words());
                    network.commit(path.id, Header::BYTES + len);
                }
            }
        }
        Ok(())
    }

    /// The most data to put in one frame of a rendezvous of `len` bytes. Through shm, small pieces let the
    /// receiver copy one while the sender copies the next, and large ones cost less.
    pub(crate) fn fragment_size(&self, len: usize) -> usize {
        match self.link.path {
            Path::Shm(_) => (len / 4).clamp(16 << 10, 32 << 10).next_power_of_two(),
            Path::Network(_) | Path::Pending => usize::MAX,
        }
    }

    /// Copies the first piece of a send towards its peer while the CTS is on its way, where that can be done
    /// without sending it.
    pub(crate) fn prefill_first_fragment(&mut self, send: u64, span: &Span, cursor: &mut Cursor) {
        let piece = self.fragment_size(span.len());
        if piece < span.len()
            && let Path::Shm(ShmPath { channel, .. }) = &mut self.link.path
            && let Some(mut draft) = channel.start_draft(self.providers.local.pool(), send, piece)
        {
            FrameBuffer::Shm(&mut draft).pack(0, span, cursor);
        }
    }

    /// Sends what `prefill_first_fragment` has copied, if that is still there and is less than all `len` bytes.
    pub(crate) fn send_prefilled(&mut self, send: u64, header: Header, len: usize) -> bool {
        if let Path::Shm(ShmPath { channel, .. }) = &mut self.link.path
            && let Some(draft) = channel.take_draft(self.providers.local.pool(), send)
            && let staged = draft.len()
            && staged < len
        {
            draft.commit(header.to_words(), staged);
            return true;
        }
        false
    }

    /// Lets the peer map an arena, to read or write it, or read it by RDMA.
    /// Returns the rkey and address of its first byte.
    pub(super) fn expose(&mut self, arena: &Arc<Arena>) -> Option<RemoteAddr> {
        match &self.link.path {
            Path::Pending => None,
            Path::Shm(_) => self.providers.shared_memory()?.export(arena),
            Path::Network(path) => {
                self.providers.network(path.network).rdma()?.register_arena(arena)
            }
        }
    }
}

/// Where a frame's payload is written.
enum FrameBuffer<'a, 'channel> {
    Shm(&'a mut Reservation<'channel>),
    Network(Room<'a>),
}

impl FrameBuffer<'_, '_> {
    #[inline(always)]
    fn room(&mut self) -> Room<'_> {
        match self {
            Self::Shm(reservation) => reservation.room(),
            Self::Network(room) => room.reborrow(),
        }
    }

    /// Fills the payload from `start` on with the next bytes of a span, and returns its whole length.
    #[inline(always)]
    fn pack(&mut self, start: usize, span: &Span, cursor: &mut Cursor) -> usize {
        let end = self.room().len();
        let len = end - start;
        let next = span.payload().and_then(|all| all.range(cursor.done as u64, len));
        if let (Self::Shm(reservation), Some(next)) = (&mut *self, next) {
            reservation.stage(start, next);
            cursor.done += len;
        } else if let Some(room) = self.room().range(start as u64, len) {
            span.pack(cursor, room);
        }
        end
    }
}
