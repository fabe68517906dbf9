//! Tells the layers that a peer has connected, has begun to close, or is lost.

use std::{cmp::Reverse, fmt::Display, fmt::Write, time::Instant};

use hashbrown::HashMap;
use matchwire_transport::{ConnectorEvent, log};

use super::{PeerEvent, Worker, report};
use crate::{
    Address, Channel, Error, ErrorKind, Peer, Result,
    coll::Cut,
    conn::{Admitted, Frame, Loss, NewLink, Shutdown, Violation},
    context::PendingWork,
    request::{RequestIndex, State},
    unwind,
};

/// More drains than it takes to empty a full channel.
const LAST_DRAINS: usize = 2048;
/// The most tags that the report of a full allowance names.
const NEGLECTED_TAGS: usize = 8;

impl Worker {
    /// Makes this rank's address known to its job, and returns once every rank has done so.
    pub(crate) fn join_job(&mut self) -> Result<()> {
        self.cx.conn.join_job()
    }

    /// The handle of the endpoint at `address`, which is connected to unless it has been.
    pub(crate) fn reach(&mut self, address: &Address) -> Peer {
        let mut forgotten = None;
        let peer = self.cx.conn.reach(address, &mut forgotten);
        if let Some(forgotten) = forgotten {
            self.rma.forget(forgotten);
        }
        peer
    }

    /// Connects to a peer unless that has been done, and fails if it is lost or has shut down.
    pub(crate) fn watch(&mut self, peer: Peer) -> Result<()> {
        self.cx.conn.peers().check(peer)?;
        self.progress();
        self.cx.conn.watch_destination(peer)
    }

    /// As [`Connections::is_confirmed`](crate::conn::Connections::is_confirmed).
    pub(crate) fn is_confirmed(&mut self, peer: Peer, since: Instant) -> bool {
        self.cx.conn.is_confirmed(peer, since)
    }

    /// Cuts a valid peer off for the program, once what it has sent has been taken.
    pub(crate) fn disconnect(&mut self, peer: Peer) {
        self.progress();
        unwind::or_abort(|| self.evict(peer, "the program cut it off"));
    }

    fn evict(&mut self, peer: Peer, reason: &str) {
        self.take_last_frames(peer);
        self.cx.conn.note_evicting(peer);
        self.end_link(peer, reason);
    }

    /// Cuts off the peers that agreements have left out, and lets those go on.
    #[cold]
    pub(super) fn cut_for_agreements(&mut self) {
        self.cx.pending_work.remove(PendingWork::RECOVERY);
        for (peer, cut) in self.coll.take_cuts() {
            match cut {
                Cut::Evict => {
                    self.evict(peer, "the members of a group have agreed that it has failed")
                }
                Cut::Withdraw => {
                    self.end_link(peer, "this endpoint has been excluded from a group of theirs")
                }
            }
        }
        self.coll.resume_agreements(&mut self.tag, &mut self.cx);
    }

    /// Takes no more calls from outside the job.
    pub(crate) fn stop_listening(&mut self) {
        self.cx.conn.begin_draining();
        // The calls that were admitted just before may have yet to be reported.
        self.progress();
    }

    /// Frees the unexpected messages of a peer that is lost or has shut down, and returns how many there were.
    pub(crate) fn discard_messages(&mut self, peer: Peer) -> Result<usize> {
        self.cx.conn.peers().check(peer)?;
        self.progress();
        let is_shut_down = self.cx.conn.link(peer).is_some_and(|link| link.is_shut_down());
        if self.cx.conn.peers().lost(peer).is_none() && !is_shut_down {
            let text = "only a lost peer's messages can be discarded; disconnect it first";
            return Err(Error::invalid(text));
        }
        Ok(unwind::or_abort(|| self.tag.receiver.discard_messages(&mut self.cx, peer)))
    }

    pub(super) fn connected(&mut self, new: NewLink) {
        if let Some(old) = self.cx.conn.replaced_by(&new) {
            self.take_last_frames(old);
            self.end_link(old, "it has connected again");
        }
        let mut forgotten = None;
        let admitted = self.cx.conn.admit(new, self.cx.host.now(), &mut forgotten);
        if let Some(forgotten) = forgotten {
            self.rma.forget(forgotten);
        }
        match admitted {
            Admitted::Joined(peer) => {
                self.peer_events.announce(&PeerEvent::Joined(peer));
                self.coll.peer_connected(&mut self.cx, peer);
                self.send_shutdown(peer);
                self.progress_pending(peer);
            }
            Admitted::Refused(ended) => {
                let is_running = self.rma.link_ended(&mut self.cx, None, &ended);
                self.cx.conn.finish_cut(*ended, is_running);
            }
        }
    }

    pub(super) fn take_connector_events(&mut self) {
        while let Some(event) = self.cx.conn.poll_connector() {
            match event {
                ConnectorEvent::Unreachable(id, reason) => {
                    if let Some(peer) = self.cx.conn.still_connecting(id) {
                        self.lose(peer, format_args!("cannot be reached: {reason}"), true);
                    }
                }
                ConnectorEvent::Opened(network) => {
                    self.cx.conn.add_network(network, self.rma.has_keys())
                }
                ConnectorEvent::BoardValue { peer, key, value } => {
                    if let Some(peer) = self.cx.conn.peers().find(peer) {
                        self.coll.board_value_arrived(peer, key, value);
                    }
                }
            }
        }
    }

    /// Handles a provider's report that a link has ended. What the peer had sent still counts.
    pub(super) fn link_lost(&mut self, peer: Peer, reason: &str) {
        self.take_last_frames(peer);
        self.lose(peer, format_args!("is lost: {reason}"), true);
    }

    fn take_last_frames(&mut self, peer: Peer) {
        for _ in 0..LAST_DRAINS {
            if !self.cx.conn.has_frame(peer) {
                break;
            }
            self.drain_shm_channel(peer);
        }
    }

    #[cold]
    pub(super) fn disconnect_for_violation(&mut self, peer: Peer, Violation(reason): Violation) {
        let name = self.cx.conn.name(peer);
        log!(warn, at = self.cx.me().index(), "{name} broke the protocol: {reason}");
        self.end_link(peer, reason);
    }

    /// Ends the link with a peer that may still be running.
    pub(super) fn end_link(&mut self, peer: Peer, reason: &str) {
        self.lose(peer, format_args!("was disconnected: {reason}"), false);
    }

    /// `has_stopped` tells that the peer will write to no more of this endpoint's memory.
    #[cold]
    fn lose(&mut self, peer: Peer, fate: impl Display, has_stopped: bool) {
        self.dispatch_upcalls();
        self.tag.receiver.settle_withdrawals(&mut self.cx, peer);
        let now = self.cx.host.now();
        let Some(loss) = self.cx.conn.lose(peer, fate, has_stopped, now) else {
            return self.coll.peer_lost(&mut self.tag, &mut self.cx, peer);
        };
        if loss.was_present {
            self.peer_events.announce(&PeerEvent::Left(peer, loss.error.clone()));
        }
        let is_running = self.rma.link_ended(&mut self.cx, Some((peer, &loss.error)), &loss.ended);
        self.tag.link_ended(&mut self.cx, &loss);
        for id in self.cx.requests.with_peer(peer) {
            if let Some(index) = self.cx.requests.find_open(id) {
                self.fail_for_loss(index, &loss);
            }
        }
        self.cx.conn.finish_cut(loss.ended, is_running);
        self.cx.requests.forget_peer(peer);
        self.rma.requests_failed(&mut self.cx, peer);
        self.coll.peer_lost(&mut self.tag, &mut self.cx, peer);
        if !self.is_closing() {
            if self.tag.receiver.must_report_leftovers(&self.cx, peer) {
                self.report_leftovers();
            }
            self.tag.receiver.shed_headers(&self.cx, peer);
        }
        self.dispatch_upcalls();
    }

    fn fail_for_loss(&mut self, index: RequestIndex, loss: &Loss) {
        let Self { cx, tag, rma, .. } = self;
        if let Some(held) = cx.requests[index].held() {
            held.drop_pin();
        }
        match cx.requests[index].state {
            State::Posted
            | State::Matched(_)
            | State::Send(_)
            | State::MultiRecv(_)
            | State::Probing(_) => {
                if let Some((segment, fence)) = tag.fail_request(cx, index, loss) {
                    rma.quarantine_sink(segment, fence);
                }
            }
            State::Access(_) => rma.fail_access(cx, index, loss.error.clone(), &loss.ended),
            // These name no peer.
            State::Free
            | State::Starting
            | State::Finished
            | State::Revoking
            | State::Collective(_)
            | State::Agreeing(_)
            | State::Triggered => {}
        }
    }

    pub(super) fn shutdown_arrived(&mut self, frame: Frame<'_>) -> Result<(), Violation> {
        let peer = frame.peer;
        let shutdown = Shutdown::decode(frame)?;
        let Some(error) = self.cx.conn.note_shutdown(peer, shutdown) else { return Ok(()) };
        if shutdown == Shutdown::Complete {
            self.peer_events.announce(&PeerEvent::Left(peer, error.clone()));
        }
        self.tag.receiver.source_shut_down(&mut self.cx, peer, shutdown, &error);
        self.coll.peer_lost(&mut self.tag, &mut self.cx, peer);
        Ok(())
    }

    /// Tells the program which tags it neglects, now that lost peers' messages have filled their allowance.
    #[cold]
    fn report_leftovers(&mut self) {
        let conn = &self.cx.conn;
        let mut counts = HashMap::<_, usize>::new();
        for envelope in self.tag.receiver.unexpected().map(|message| message.envelope) {
            if envelope.peer != conn.me() && conn.link(envelope.peer).is_none() {
                *counts.entry((envelope.channel.bits(), envelope.tag)).or_default() += 1;
            }
        }
        let mut counts = Vec::from_iter(counts);
        counts.sort_unstable_by_key(|&(label, count)| (Reverse(count), label));
        let mut text =
            "the allowance for messages that lost peers left unreceived is full:".to_owned();
        for &((channel, tag), count) in counts.iter().take(NEGLECTED_TAGS) {
            let _ = write!(
                text,
                " {count} with tag {tag}{};",
                self.describe_channel(Channel::from_bits(channel))
            );
        }
        if counts.len() > NEGLECTED_TAGS {
            let _ = write!(text, " some with {} other tags;", counts.len() - NEGLECTED_TAGS);
        }
        text += " receive them, or call `discard_messages` for each peer that leaves";
        log!(warn, at = conn.me().index(), "{text}");
        if !self.peer_events.has_readers() {
            report::print(&format!("matchwire: {text}\n"));
        }
        self.peer_events.announce(&PeerEvent::Neglected(Error::new(ErrorKind::Limit, text)));
    }
}
