//! Sends that write their data into their receivers' memory: by RDMA, or by stores where that is mapped.
//!
//! The receiver grants room a piece at a time, and is told as each piece is in place. If a piece cannot be written,
//! the send streams all that it has not reported.

use matchwire_transport::{RdmaOp, RemoteAddr};

use super::{Sender, answers::TOO_LONG, pump::Pump};
use crate::{
    OpId, Peer, Protocol,
    buffer::Cursor,
    conn::{Blocked, Frame, Header, Kind, LocalMemory, MapResult, Purpose, TypedWrId, Violation},
    context::Context,
    request::{Request, RequestTable, SendPhase, Sequel, Writing},
    tag::{MAX_OPEN_SENDS, wire::Grant},
};

/// Some bytes of a send that have been granted room.
pub(super) struct Piece {
    send: OpId,
    start: usize,
    end: usize,
    place: RemoteAddr,
    /// Its WRs that have not completed.
    wrs: usize,
}

pub(super) fn writing_of(request: &mut Request) -> Option<&mut Writing> {
    if let SendPhase::Writing(writing) = &mut request.state.send_mut()?.phase {
        Some(writing)
    } else {
        None
    }
}

/// The state of a send that is open, and writing.
fn find_writing(requests: &mut RequestTable, send: OpId) -> Option<&mut Writing> {
    let index = requests.find_open(send)?;
    writing_of(&mut requests[index])
}

impl Writing {
    fn has_stopped(&self) -> bool {
        self.sequel >= Sequel::StreamAgain
    }

    pub(super) fn then(&mut self, sequel: Sequel) {
        self.sequel = self.sequel.max(sequel);
    }
}

impl Sender {
    pub(crate) fn grant_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let peer = frame.peer;
        self.take_grant(cx, peer, Grant::decode(frame)?)?;
        self.progress_pending(cx, peer);
        Ok(())
    }

    pub(super) fn take_grant(
        &mut self,
        cx: &mut Context,
        peer: Peer,
        grant: Grant,
    ) -> Result<(), Violation> {
        if self.peers.entry(peer).pieces.len() > MAX_OPEN_SENDS
            || !cx.conn.live_tx(peer).has_sinks()
        {
            return Err(Violation("it granted room that cannot be used"));
        }
        self.pump(cx, peer, |pump| pump.take_grant(grant)).unwrap_or(Ok(()))
    }

    /// Notes that a write has completed or failed.
    pub(crate) fn write_ended(
        &mut self,
        cx: &mut Context,
        peer: Peer,
        work: TypedWrId,
        has_failed: bool,
    ) {
        let is_its = |piece: &&mut Piece| {
            piece.send.0 == work.id && (piece.start..piece.end).contains(&work.offset)
        };
        let Some(piece) = self.peers.entry(peer).pieces.iter_mut().find(is_its) else { return };
        piece.wrs -= 1;
        if let Some(writing) = find_writing(&mut cx.requests, piece.send).filter(|_| has_failed) {
            writing.then(Sequel::StreamAgain);
        }
        self.progress_pending(cx, peer);
    }

    /// Whether any WR of a send has yet to complete.
    pub(super) fn has_writes(&self, request: &Request) -> bool {
        let queues = self.peers.get(request.envelope.peer);
        queues.is_some_and(|queues| {
            queues.pieces.iter().any(|piece| piece.send == request.id() && piece.wrs > 0)
        })
    }
}

impl Pump<'_, '_> {
    /// Queues a piece. A grant is ignored if its send has gone on without it: by a claim, or by streaming.
    pub(super) fn take_grant(&mut self, grant: Grant) -> Result<(), Violation> {
        let peer = self.tx.peer();
        let Some(request) = self.requests.find_for_peer(peer, grant.send) else { return Ok(()) };
        let len = usize::try_from(grant.len)
            .ok()
            .filter(|&len| len <= request.span.len())
            .ok_or(TOO_LONG)?;
        let end = grant
            .offset
            .checked_add(grant.piece)
            .filter(|&end| grant.piece > 0 && end <= grant.len);
        let end = end.ok_or(TOO_LONG)? as usize;
        let send = request.id();
        if let Some(state) = request.state.send_mut()
            && let SendPhase::AwaitingCts { .. } = state.phase
        {
            self.tx.link().traffic.outgoing(Protocol::Written).add(1, len);
            state.phase = SendPhase::Writing(Writing {
                receive: grant.receive,
                len,
                granted: 0,
                posted: Cursor::default(),
                reported: 0,
                pieces: 0,
                sequel: Sequel::AwaitGrant,
            });
        }
        if let Some(writing) = writing_of(request)
            && (writing.granted as u64, writing.len, writing.sequel)
                == (grant.offset, len, Sequel::AwaitGrant)
        {
            let start = std::mem::replace(&mut writing.granted, end);
            writing.pieces += 1;
            self.queues.pieces.push_back(Piece { send, start, end, place: grant.place, wrs: 0 });
        }
        Ok(())
    }

    /// Writes and reports the pieces, as far as there is room.
    pub(super) fn write_pieces(&mut self) -> Result<(), Blocked> {
        let mut posted = Ok(());
        for position in 0..self.queues.pieces.len() {
            posted = self.write_piece(position);
            if posted.is_err() {
                break;
            }
        }
        self.report_pieces().and(posted)
    }

    fn write_piece(&mut self, position: usize) -> Result<(), Blocked> {
        let piece = &mut self.queues.pieces[position];
        let Some(&mut mut writing) = find_writing(self.requests, piece.send) else { return Ok(()) };
        let request = &self.requests[piece.send.index()];
        let mut outcome = Ok(());
        while outcome.is_ok()
            && !writing.has_stopped()
            && (piece.start..piece.end).contains(&writing.posted.done)
        {
            let place = piece.place.offset((writing.posted.done - piece.start) as u64);
            let left = piece.end - writing.posted.done;
            if self.tx.link().can_map() {
                let memory = match self.tx.map(place.rkey) {
                    MapResult::Mapped(memory) => Some(memory),
                    MapResult::Pending => break,
                    MapResult::Unavailable => None,
                };
                let Some(room) = memory.as_ref().and_then(|memory| memory.room(place, left)) else {
                    writing.then(Sequel::StreamAgain);
                    break;
                };
                self.tx.link().traffic.note_copy(writing.posted.done, left);
                request.span.pack(&mut writing.posted, room);
            } else {
                let source = LocalMemory::source(request, writing.len);
                let work = Some(TypedWrId::new(Purpose::Send, piece.send.0));
                outcome = self
                    .tx
                    .post_transfer(RdmaOp::Write, place, &source, &mut writing.posted, left, work)
                    .map(drop);
                piece.wrs += usize::from(outcome.is_ok());
            }
            *self.moved |= outcome.is_ok();
        }
        if let Some(state) = find_writing(self.requests, piece.send) {
            *state = writing;
        }
        outcome
    }

    /// Tells the receiver of the oldest pieces that are in place, and goes on with the sends that have no more.
    fn report_pieces(&mut self) -> Result<(), Blocked> {
        while let Some(&Piece { send, end, wrs: 0, .. }) = self.queues.pieces.front() {
            if let Some(writing) = find_writing(self.requests, send) {
                if !writing.has_stopped() {
                    if writing.posted.done < end {
                        return Ok(());
                    }
                    self.tx.write_control(
                        Header::new(Kind::Written, [writing.receive, end as u64]).into(),
                    )?;
                    writing.reported = end;
                }
                writing.pieces -= 1;
                self.follow_pieces(send);
                *self.moved = true;
            }
            self.queues.pieces.pop_front();
        }
        Ok(())
    }

    /// Has a send that is writing go on as its sequel says, if it has no piece left.
    pub(super) fn follow_pieces(&mut self, send: OpId) {
        let Some(&mut Writing { receive, len, reported, pieces: 0, sequel, .. }) =
            find_writing(self.requests, send)
        else {
            return;
        };
        if reported < len && sequel == Sequel::AwaitGrant {
            return;
        }
        self.tx.link().end_loans(send);
        let request = &mut self.requests[send.index()];
        if sequel == Sequel::Withdraw {
            self.queues.withdrawn += 1;
            self.tx.send_control(Header::with_arg(Kind::Withdraw, send.0).into());
            request.error = Some(crate::Error::CANCELLED);
        } else if reported < len {
            let mut sent = Cursor::default();
            request.span.skip(&mut sent, reported);
            self.tx.link().traffic.note_copy(reported, len - reported);
            self.send_state(send.index()).phase = SendPhase::Streaming { receive, len, sent };
            return self.queues.streaming.push_back(send);
        }
        // Its receive has taken it and holds all of it, which is every level.
        self.finish(send.index());
    }
}
