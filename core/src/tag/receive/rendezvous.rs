//! The receiving side of a rendezvous: from an RTS to its match, and from there to the FIN.
//!
//! [`Receiver::start_rendezvous`] chooses the protocol, unless the sender has claimed the receive already:
//!
//! | The RTS | The link | The data is |
//! |---|---|---|
//! | Has an rkey | Maps memory | Copied from the source, half of it by the sender if the sink is registered |
//! | Has an rkey | Has RDMA | Read |
//! | Has none, and is long | Has a device that writes | Written by the sender, into the room that it is granted |
//! | Any other | | Streamed in frames, after a CTS |
//!
//! For each end of a read or a write, `conn/loans.rs` chooses between pinning and staging.

use matchwire_transport::{Payload, RdmaOp, RemoteAddr};

use super::{Receiver, landing, unexpected::Body};
use crate::{
    Level, Peer, Protocol,
    buffer::Cursor,
    conn::{
        Blocked, CopyMode, Frame, Header, Kind, LinkTx, LocalMemory, MapResult, Purpose, TypedWrId,
        Violation,
    },
    context::Context,
    request::{Matched, Receive, Rendezvous, Request, RequestIndex, State, Transfer},
    tag::wire::{CoopCopy, Rts},
};

/// Below this, the two extra frames of a cooperative copy take longer than half of the copy.
const COOP_COPY_MIN: usize = 48 << 10;
/// The most RDMA reads posted in one pass, so that a long transfer leaves time for other work.
const READS: usize = 16;

pub(super) fn rendezvous_of(request: &mut Request) -> &mut Rendezvous {
    request.state.rendezvous_mut().expect("the receive is in a rendezvous")
}

impl Receiver {
    pub(crate) fn rts_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let inbound = self.peers.entry(frame.peer);
        let link = cx.conn.live_link(frame.peer);
        inbound.adverts.prefetch(link);
        let (envelope, rts) = Rts::decode(frame)?;
        let headers = &mut link.rx_credits.headers;
        *headers = headers.checked_sub(1).ok_or(Violation("it sent more than its credit"))?;
        inbound.adverts.note_rts();
        inbound.arriving = Some(rts.send);
        let arrived = self.message_arrived(cx, envelope, Body::Rendezvous(rts));
        self.peers.entry(frame.peer).arriving = None;
        self.supply_headers(cx, frame.peer);
        arrived
    }

    /// Starts to move a message from a peer that is not lost, into the receive that it has matched.
    pub(super) fn start_rendezvous(&mut self, cx: &mut Context, matched: Matched, rts: Rts) {
        let len = self.open_rendezvous(cx, matched, rts);
        let peer = cx.requests[matched.index].envelope.peer;
        match rts.source {
            _ if len == 0 && !rts.is_withdrawable => self.send_fin(cx, matched.index),
            Some(source) => self.fetch(cx, matched.index, source),
            None if cx.conn.is_long(len) && cx.conn.live_link(peer).capabilities().has_sinks => {
                self.start_written(cx, matched.index, false);
            }
            None => self.send_cts(cx, matched.index),
        }
    }

    /// Gives a receive the state of a rendezvous, and returns the bytes that it takes.
    pub(super) fn open_rendezvous(
        &mut self,
        cx: &mut Context,
        matched: Matched,
        rts: Rts,
    ) -> usize {
        let request = &mut cx.requests[matched.index];
        let len = landing::prepare_sink(request);
        request.state = State::Matched(Receive::Rendezvous(Rendezvous {
            matched,
            send: rts.send,
            len,
            landed: Cursor::default(),
            wants_fin: rts.level != Level::Reusable,
            is_withdrawable: rts.is_withdrawable,
            transfer: Transfer::Streamed,
        }));
        len
    }

    /// Completes a receive, and the send with it.
    pub(super) fn send_fin(&mut self, cx: &mut Context, index: RequestIndex) {
        let request = &mut cx.requests[index];
        let Rendezvous { matched, send, len, .. } = *rendezvous_of(request);
        cx.conn.send_control(request.envelope.peer, Header::new(Kind::Fin, [send, len as u64]));
        self.complete(cx, matched, len);
    }

    /// Takes the data from the sender's registered memory, in the cheapest way that the link allows.
    fn fetch(&mut self, cx: &mut Context, index: RequestIndex, source: RemoteAddr) {
        let request = &mut cx.requests[index];
        let id = request.id();
        let peer = request.envelope.peer;
        let len = rendezvous_of(request).len;
        let mut tx = cx.conn.live_tx(peer);
        let can_read = tx.link().capabilities().max_transfer > 0 && !request.span.is_sequential();
        match tx.map(source.rkey) {
            MapResult::Mapped(memory) => match memory.payload(source, len) {
                Some(data) => self.copy_from_mapping(cx, index, data),
                None => self.send_cts(cx, index),
            },
            MapResult::Pending => {
                rendezvous_of(request).transfer = Transfer::AwaitingMapping { source };
                self.peers.entry(peer).awaiting_mapping.push(id);
            }
            MapResult::Unavailable if can_read => {
                tx.link().traffic.incoming(Protocol::Read).add(1, len);
                rendezvous_of(request).transfer = Transfer::Read {
                    source,
                    outstanding: 0,
                    is_all_posted: false,
                    is_zero_copy: false,
                };
                self.peers.entry(peer).reading.push_back(id);
                self.post_reads(cx, peer);
            }
            MapResult::Unavailable => self.send_cts(cx, index),
        }
    }

    /// Resumes the receives that waited for a mapping of a peer's memory.
    pub(crate) fn mapped(&mut self, cx: &mut Context, peer: Peer) {
        for id in std::mem::take(&mut self.peers.entry(peer).awaiting_mapping) {
            let rendezvous = rendezvous_of(&mut cx.requests[id.index()]);
            if let Transfer::AwaitingMapping { source } = rendezvous.transfer {
                self.fetch(cx, id.index(), source);
            }
        }
    }

    /// Completes a receive with one copy from the sender's own memory.
    ///
    /// If the sink is registered too, the two sides share the copy. The receiver offers the second half, and
    /// copies the first. Whichever side then takes the offer copies the rest, so a sender that is busy
    /// elsewhere delays nothing.
    fn copy_from_mapping(&mut self, cx: &mut Context, index: RequestIndex, data: Payload<'_>) {
        let request = &mut cx.requests[index];
        let receive_id = request.id().0;
        let mut tx = cx.conn.live_tx(request.envelope.peer);
        if tx.link().is_peer_gone() {
            rendezvous_of(request).transfer = Transfer::SenderLost { sender_copies_half: false };
            return;
        }
        tx.link().traffic.incoming(Protocol::Mapped).add(1, data.len());
        let is_offered = data.len() >= COOP_COPY_MIN && offer_half(&mut tx, request).is_some();
        let middle = if is_offered { CoopCopy::middle(data.len()) } else { data.len() };
        let part =
            |start: usize, end: usize| data.range(start as u64, end - start).expect("inside");
        let mut landed = Cursor::default();
        // A collective's step that reduces as it copies has an unregistered sink, so its copy is never
        // cooperative.
        let is_whole = middle == request.span.len();
        match request.step_mut().and_then(|step| step.fusion.take_if(|_| is_whole)) {
            Some(fusion) => request.error = fusion.apply(data).err(),
            None => request.span.unpack(&mut landed, part(0, middle)),
        }
        let sender_copies_half = is_offered && !tx.retract_coop_copy(receive_id);
        if is_offered && !sender_copies_half {
            request.span.unpack(&mut landed, part(middle, data.len()));
        }
        rendezvous_of(request).landed = landed;
        if tx.link().is_peer_gone() {
            // The copy may hold what the sender wrote after it took its buffer back.
            request.span.wipe(landed.done);
            rendezvous_of(request).transfer = Transfer::SenderLost { sender_copies_half };
        } else if sender_copies_half {
            rendezvous_of(request).transfer = Transfer::CoopCopy;
        } else {
            self.send_fin(cx, index);
        }
    }

    pub(crate) fn coop_copy_done_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let request = cx.requests.find_for_peer(frame.peer, frame.header.arg());
        let rendezvous = request.and_then(|request| request.state.rendezvous().copied());
        let rendezvous = rendezvous.ok_or(Violation::UNKNOWN_REQUEST)?;
        match rendezvous.transfer {
            Transfer::CoopCopy => self.send_fin(cx, rendezvous.matched.index),
            Transfer::SenderLost { sender_copies_half: true } => {}
            Transfer::Streamed
            | Transfer::Written { .. }
            | Transfer::AwaitingMapping { .. }
            | Transfer::SenderLost { sender_copies_half: false }
            | Transfer::Read { .. } => return Err(Violation::UNKNOWN_REQUEST),
        }
        Ok(())
    }

    /// Posts the RDMA reads from a peer that there is room for, and returns whether it posted any.
    pub(in crate::tag) fn post_reads(&mut self, cx: &mut Context, peer: Peer) -> bool {
        let inbound = self.peers.get_mut(peer).filter(|inbound| !inbound.reading.is_empty());
        let (Some(inbound), Some(mut tx)) = (inbound, cx.conn.tx(peer)) else {
            return false;
        };
        tx.batch(true);
        let mut posted = 0;
        while posted < READS
            && let Some(id) = inbound.reading.front()
            && let Ok(is_all_posted) = post_read(&mut tx, &mut cx.requests[id.index()])
        {
            posted += 1;
            if is_all_posted {
                inbound.reading.pop_front();
            }
        }
        tx.batch(false);
        if !inbound.reading.is_empty() {
            tx.note_blocked(posted > 0);
        }
        posted > 0
    }

    /// Handles the completion of an RDMA read, with its bytes if they came through a bounce buffer.
    pub(crate) fn read_completed(
        &mut self,
        cx: &mut Context,
        peer: Peer,
        work: TypedWrId,
        fetched: Option<Payload<'_>>,
    ) {
        let Some(Request { span, state, .. }) = cx.requests.find_for_peer(peer, work.id) else {
            return;
        };
        let Some(Rendezvous {
            matched,
            transfer: Transfer::Read { outstanding, is_all_posted, .. },
            ..
        }) = state.rendezvous_mut()
        else {
            return;
        };
        if let Some(bytes) = fetched {
            span.unpack(&mut Cursor::at(work.offset), bytes);
        }
        *outstanding -= 1;
        if *outstanding == 0 && *is_all_posted {
            let index = matched.index;
            // A short tail is copied, which leaves its pin waiting for one more WR.
            cx.conn.live_link(peer).end_loans(crate::OpId(work.id));
            self.send_fin(cx, index);
        }
    }
}

/// Offers the sender the second half of the copy into a receive's sink, if it can map that.
fn offer_half(tx: &mut LinkTx<'_>, request: &Request) -> Option<()> {
    let Rendezvous { send, len, .. } = *request.state.rendezvous()?;
    let sink = tx.expose_sink(request)?;
    // The offer must come before the FIN that may follow it, so it cannot be queued.
    if tx.link().queued_control_frames() > 0 {
        return None;
    }
    let receive = request.id().0;
    tx.offer_coop_copy(receive);
    // If there is no room for the frame, the offer is merely retracted unseen.
    let _no_room = tx.write_control(CoopCopy { send, receive, sink, len: len as u64 }.encode());
    Some(())
}

/// Posts a receive's next WR, and returns whether that was its last.
fn post_read(tx: &mut LinkTx<'_>, request: &mut Request) -> Result<bool, Blocked> {
    let work = TypedWrId::new(Purpose::Receive, request.id().0);
    let mut rendezvous = *rendezvous_of(request);
    let Rendezvous {
        len,
        landed,
        transfer: Transfer::Read { source, outstanding, is_all_posted, is_zero_copy },
        ..
    } = &mut rendezvous
    else {
        unreachable!("a receive reads until its last WR has completed")
    };
    let from = source.offset(landed.done as u64);
    let left = *len - landed.done;
    if left > 0 {
        let sink = LocalMemory::sink(request, *len);
        let copy_mode = tx.post_transfer(RdmaOp::Read, from, &sink, landed, left, Some(work))?;
        *is_zero_copy |= copy_mode == CopyMode::ZeroCopy;
    } else {
        // Reads can outlast the link here. Confirm that the sender was still connected, or the bytes may be
        // from a buffer that it has used again.
        tx.post_unbuffered(RdmaOp::ConfirmReads, from, 0, work)?;
    }
    *outstanding += 1;
    let needs_confirming = left > 0 && tx.link().capabilities().reads_outlast_link;
    *is_all_posted = landed.done == *len && !needs_confirming;
    let was_last = *is_all_posted;
    *rendezvous_of(request) = rendezvous;
    Ok(was_last)
}
