//! How links begin and end, on endpoints that have no connections to break.
//!
//! Nothing stops a transfer once it is posted. So a link that has ended keeps its number, its buffers
//! and its arenas until its transfers have, and the core is told what might still be written.

use std::time::{Duration, Instant};

use matchwire_transport::{Connection, Event, Fence, LinkId, RdmaOp, RemoteAddr, Result, Unfenced};

use crate::{
    attributes::Copier,
    data_path::{DataPath, Ready, ReadyKind, Store},
    endpoint::NAME,
    flow::{Flow, has_reached},
    link::{ACCEPTS_CQ_DATA, Ending, Link, Phase},
    packet::Greeting,
    shared::Order,
    sys,
};

/// How long a link must have been silent before the loss of a peer that sent no `Disconnect` is
/// reported.
const SILENCE: Duration = Duration::from_millis(20);
/// How long the provider has to fail the reads that it has under way, or else their sinks are quarantined.
const FLUSHING: Duration = Duration::from_secs(1);
/// In how many ticks the last writes of a dead peer have landed, if they had no kernel to wait in.
const LANDING_TICKS: u64 = 2;
/// In how many ticks the last writes of a dead peer have landed, if its kernel may go on sending them. Linux gives up
/// on the socket of a dead process within about 100 s.
const ORPHAN_TICKS: u64 = 120;
const DRAINING_READS: usize = 4096;
/// What an event that concerns no link has in place of one.
pub(super) const NO_LINK: LinkId = LinkId(u32::MAX);

impl DataPath {
    /// Adds a link that the wire-up has yet to open. The peer's name must be shorter than `NAME`.
    pub(crate) fn add(
        &mut self,
        id: LinkId,
        cookie: u64,
        theirs: &Greeting,
        is_rank: bool,
    ) -> Result<()> {
        let mut name = [0; NAME];
        name[..theirs.name.len()].copy_from_slice(&theirs.name);
        // A peer that connects again has the name of a link that may not yet have been forgotten.
        let known = self.names.get(&name).copied();
        let (address, users) =
            known.map_or_else(|| self.endpoint.insert(&name).map(|new| (new, 0)), Ok)?;
        self.names.insert(name, (address, users + 1));
        self.seals.set(id, cookie);
        self.links.resize_with(self.links.len().max(id.0 as usize + 1), || None);
        self.links[id.0 as usize] = Some(Link {
            phase: Phase::Unproven,
            is_rank,
            flow: Flow::held(),
            name: name.into(),
            address,
            cookie,
            their_cookie: theirs.cookie,
            their_seal: RemoteAddr { rkey: theirs.seal_rkey, addr: theirs.seal_addr },
            unsent: None,
            is_stalled: false,
            posted: 0,
            transfers: Default::default(),
            transfers_ended: 0,
            has_failed: false,
            was_refused: false,
            accepts_cq_data: self.endpoint.attrs.has_completion_data
                && theirs.cookie & ACCEPTS_CQ_DATA != 0,
            last_acknowledged: 0,
            fenced_frames: None,
            has_moved: true,
            has_hung_up: false,
            final_frames: None,
            is_quiesced: false,
            was_cut: false,
            unfenced_peer: None,
            reads_fence: None,
            check_asked: None,
            check_answered: None,
        });
        Ok(())
    }

    /// Sends a new link's first message, an ACK request.
    pub(crate) fn probe(&mut self, id: LinkId) {
        if let Some(link) = self.link(id) {
            link.flow.ask();
        }
        self.push(id);
    }

    /// Reports a link to the core, then the frames that have been held, and its loss if it has failed.
    pub(crate) fn open(&mut self, connection: Box<Connection>) {
        let id = connection.link;
        let link = self.link(id).expect("the link has been added");
        let before = std::mem::replace(&mut link.phase, Phase::Open);
        link.flow.release();
        self.report(NO_LINK, Event::Connected(connection));
        self.report_kept(id);
        self.must_wake_core = true;
        if let Phase::Failed(reason) = before {
            self.end(id, reason.into());
        }
        self.push(id);
    }

    /// Closes a link that the core has never heard of, and none of whose frames it will.
    pub(crate) fn abandon(&mut self, id: LinkId) {
        self.seals.set(id, 0);
        if let Some(link) = self.link(id) {
            link.phase = Phase::Closed;
        }
    }

    fn report(&mut self, link: LinkId, event: Event<'static>) {
        let kind = ReadyKind::Other(event.into());
        self.ready.push_back(Ready { link, kind, store: Store::Nowhere, len: 0 });
    }

    /// Notes a message on a link that is not open, and returns the link unless it is over.
    #[cold]
    pub(crate) fn heard_unexpectedly(&mut self, id: LinkId) -> Option<&mut Link> {
        let link = self.links.get_mut(id.0 as usize)?.as_mut()?;
        match &mut link.phase {
            Phase::Unproven => {
                link.phase = Phase::Proven;
                self.agent.order(Order::Probed(id));
            }
            Phase::Ending(ending) => ending.last_heard = Instant::now(),
            Phase::Proven | Phase::Failed(_) | Phase::Open => {}
            Phase::Lost | Phase::Closed => return None,
        }
        Some(link)
    }

    #[cold]
    pub(crate) fn fail(&mut self, id: LinkId, number: i32) {
        self.end(id, format!("its connection failed: {}", sys::describe(number)));
    }

    /// Starts to end a link, unless that has been done.
    #[cold]
    pub(crate) fn end(&mut self, id: LinkId, reason: String) {
        let Some(link) = self.link(id).filter(|link| link.is_live()) else { return };
        if !link.is_open() {
            link.phase = Phase::Failed(reason.into());
            return self.agent.order(Order::Probed(id));
        }
        let now = Instant::now();
        link.phase = Phase::Ending(Ending { reason, since: now, last_heard: now }.into());
        self.ending.push(id);
    }

    /// Reports the losses whose time has come, and returns their links. The provider must just have had
    /// nothing to report.
    pub(crate) fn conclude(&mut self) -> Vec<LinkId> {
        let mut concluded = Vec::new();
        for id in std::mem::take(&mut self.ending) {
            let has_unfenced_reads = self.has_unfenced_reads(id);
            let Some(link) = self.link(id) else { continue };
            let Phase::Ending(ending) = &mut link.phase else { continue };
            let silence = ending.last_heard.elapsed();
            let is_early = ending.since.elapsed() < FLUSHING;
            let awaits_frames = match link.final_frames {
                Some(count) if has_reached(link.flow.arrived, count) => false,
                Some(_) if !link.has_hung_up => silence < FLUSHING,
                _ => silence < SILENCE && is_early,
            };
            if awaits_frames || has_unfenced_reads && is_early {
                self.ending.push(id);
                continue;
            }
            let reason = std::mem::take(&mut ending.reason);
            link.phase = Phase::Lost;
            self.report(id, Event::Lost(id, reason));
            concluded.push(id);
        }
        concluded
    }

    /// Closes a link for the core, and drops the events of it that the core has not taken. Returns
    /// fences for the transfers that may go on.
    pub(crate) fn close(&mut self, id: LinkId) -> Unfenced {
        self.seals.set(id, 0);
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else {
            return Unfenced::default();
        };
        if matches!(link.phase, Phase::Closed) {
            return Unfenced::default();
        }
        let has_drained = link.has_hung_up
            && matches!(link.phase, Phase::Lost)
            && (link.final_frames.is_some() || !self.endpoint.attrs.outlives_peers);
        let are_keys_revocable = self.segment_mrs.are_all_revocable();
        let is_fenced = link.is_quiesced
            || has_drained
            || are_keys_revocable && self.sinks.registered == 0 && self.pin_fences.is_none();
        let sinks = (!is_fenced).then(Fence::default);
        self.pin_fences.iter_mut().for_each(|fences| fences.extend(sinks.clone()));
        let writes = sinks.clone().filter(|_| !are_keys_revocable);
        link.unfenced_peer = Some(self.segment_mrs.unfenced_peers.add(sinks.clone()));
        link.was_cut = link.is_open();
        link.phase = Phase::Closed;
        let has_unread_frames = link.flow.has_unconsumed();
        self.discard_events(id);
        self.report_transfers(id);
        let reads = self.has_unfenced_reads(id).then(Fence::default);
        if let Some(link) = self.link(id) {
            link.reads_fence = reads.clone();
        }
        Unfenced { reads, writes, sinks, has_unread_frames }
    }

    /// Makes the fences of an ended link due, or gives them a time, as far as its peer's state
    /// allows.
    pub(crate) fn settle(&mut self, id: LinkId) {
        self.report_transfers(id);
        let has_unfenced_reads = self.has_unfenced_reads(id);
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return };
        let unfenced_peers = &mut self.segment_mrs.unfenced_peers;
        let attrs = &self.endpoint.attrs;
        unfenced_peers.due.extend(link.reads_fence.take_if(|_| !has_unfenced_reads));
        let Some(unfenced_peer) = link.unfenced_peer else { return };
        if link.is_quiesced {
            unfenced_peers.end(unfenced_peer);
        }
        if link.has_hung_up {
            let is_orphaned = attrs.outlives_peers && link.final_frames.is_none();
            let reads = link.reads_fence.take_if(|_| !attrs.fails_transfers);
            if !link.is_quiesced || reads.is_some() {
                let ticks = if is_orphaned { ORPHAN_TICKS } else { LANDING_TICKS };
                unfenced_peers.end_after(unfenced_peer, ticks, reads);
            }
            link.unfenced_peer = None;
        }
    }

    /// Whether closing the endpoint now could crash the provider.
    pub(crate) fn must_stay_open(&self) -> bool {
        let has_reads = |link: &Link| {
            link.posted > 0 && link.transfers.iter().any(|transfer| !transfer.op.is_write())
        };
        self.endpoint.is_fragile() && self.links.iter().flatten().any(has_reads)
    }

    /// Closes the endpoint, or returns false if all of this must be kept as it is.
    pub(crate) fn shut(&mut self) -> bool {
        self.is_shut = true;
        let is_shut = self.endpoint.fid_ep.close() || self.unbind();
        if is_shut && self.endpoint.attrs.copier != Copier::Peer {
            let reads = self.links.iter_mut().flatten().filter_map(|link| link.reads_fence.take());
            self.segment_mrs.unfenced_peers.due.extend(reads);
            self.segment_mrs.unfenced_peers.end_all();
        }
        is_shut
    }

    /// Closes an endpoint that wants the memory which is bound to it closed first. That stays mapped.
    fn unbind(&mut self) -> bool {
        self.unposted.clear();
        self.pool.cancel_receives(&self.endpoint);
        for _ in 0..DRAINING_READS {
            self.progress();
        }
        if self.links.iter().flatten().any(|link| link.posted > 0) {
            return false;
        }
        let own = self.pool.slabs.iter_mut().chain([&mut self.seals.mr]);
        for mr in self.arenas.iter_mut().chain(self.sinks.iter_mut()).chain(own) {
            mr.close();
        }
        self.endpoint.fid_ep.close()
    }

    /// Whether a link has transfers under way that change its peer's memory.
    pub(crate) fn is_writing(&mut self, id: LinkId) -> bool {
        let changes = |op| !matches!(op, RdmaOp::Read | RdmaOp::Flush | RdmaOp::ConfirmReads);
        self.link(id).is_some_and(|link| link.transfers.iter().any(|transfer| changes(transfer.op)))
    }

    /// Forgets a closed link, unless the provider still has operations of it.
    pub(crate) fn remove(&mut self, id: LinkId) {
        let slot = self.links.get_mut(id.0 as usize);
        let Some(link) = slot.and_then(|slot| slot.take_if(|link| link.posted == 0)) else {
            return;
        };
        if let Some((request, _)) = link.unsent {
            self.pool.give_back(request);
        }
        match self.names.remove(&*link.name) {
            // SAFETY: none is posted, and an injected message is a copy.
            Some((address, 1)) => unsafe { self.endpoint.remove(address) },
            Some((address, users)) => _ = self.names.insert(*link.name, (address, users - 1)),
            None => {}
        }
    }

    /// Asks a link's peer to acknowledge what it has not, and returns whether the link has awaited
    /// something since the last call without any of it coming.
    pub(crate) fn is_stuck(&mut self, id: LinkId) -> bool {
        let Some(link) = self.link(id).filter(|link| link.is_live()) else { return false };
        let before = std::mem::replace(&mut link.last_acknowledged, link.flow.acknowledged);
        let is_unheard = !link.flow.confirm(link.flow.sent) && before == link.flow.acknowledged;
        let awaits = !link.transfers.is_empty() | std::mem::take(&mut link.was_refused);
        let is_stuck = !std::mem::take(&mut link.has_moved) && awaits || is_unheard;
        self.push(id);
        is_stuck
    }
}
