//! Judges whether a peer, and the path to it, are alive.
//!
//! The control connection's end tells of a death. Pings over it tell a path that is broken from a peer
//! that is stopped. If only that connection's network fails, the link's packets take a *detour* through
//! libfabric, and heartbeats there show that the peer lives.
//!
//! Time is counted in ticks and beats, so that a spell in which this process is stopped is only one.

use std::time::{Duration, Instant};

use matchwire_transport::{LinkId, wireup::End};

use super::{Channel, ConnectionManager, Paths, Stage};
use crate::packet::Packet;

/// How often every link is looked at.
pub(crate) const TICK: Duration = Duration::from_secs(1);
/// How often a probe or a detour is.
const BEAT: Duration = Duration::from_millis(250);
/// The fewest beats for which a peer is waited for.
const FEWEST_BEATS: u64 = 4;
const DIED: &str = "its process ended without closing its endpoint";

/// The pings that a peer has answered in a row, while nothing came through libfabric.
#[derive(Clone, Copy, Default)]
pub(super) struct Pings {
    pongs: u64,
    is_pinging: bool,
}

impl Pings {
    pub(super) fn answered(&mut self) {
        self.pongs += 1;
        self.is_pinging = false;
    }
}

pub(super) struct Detour {
    /// How the control connection ended, until a packet through libfabric shows that the peer outlived it.
    doubt: Option<End>,
    silent_beats: u64,
}

fn beats_in(time: Duration) -> u64 {
    (time.div_duration_f32(BEAT) as u64).max(FEWEST_BEATS)
}

impl ConnectionManager {
    pub(crate) fn next_timer(&self) -> Instant {
        let tick = self.last_tick + TICK;
        if self.beating.is_empty() { tick } else { tick.min(self.last_beat + BEAT) }
    }

    pub(crate) fn run_timers(&mut self, paths: &mut Paths<'_>) {
        let now = Instant::now();
        if now >= self.last_tick + TICK {
            self.last_tick = now;
            for id in self.select(|link| matches!(link.stage, Stage::Open(_))) {
                self.tick(paths, id);
            }
            paths.data_path.tick();
        }
        if !self.beating.is_empty() && now >= self.last_beat + BEAT {
            self.last_beat = now;
            for id in Vec::from_iter(self.beating.iter().copied()) {
                self.beat(paths, id);
            }
        }
    }

    pub(super) fn start_beating(&mut self, id: LinkId) {
        if self.beating.is_empty() {
            self.last_beat = Instant::now();
        }
        self.beating.insert(id);
    }

    fn tick(&mut self, paths: &mut Paths<'_>, id: LinkId) {
        if paths.data_path.is_stuck(id) {
            self.ping(paths, id, (3 * self.keepalive).as_secs());
        } else if let Stage::Open(pings) = &mut self.links[id.0 as usize].stage {
            pings.pongs = 0;
        }
    }

    /// Pings the peer of a link on which nothing moves, or ends the link if `enough` have been answered.
    fn ping(&mut self, paths: &mut Paths<'_>, id: LinkId, enough: u64) {
        let (Stage::Probing(_, pings) | Stage::Open(pings)) = &mut self.links[id.0 as usize].stage
        else {
            return;
        };
        if pings.pongs >= enough {
            let name = &paths.data_path.endpoint.choice.provider;
            let reason =
                format!("its process answers, but nothing comes through libfabric's {name}");
            paths.data_path.end(id, reason);
        } else if !std::mem::replace(&mut pings.is_pinging, true) {
            self.send(paths, id, Packet::Ping);
        }
    }

    fn beat(&mut self, paths: &mut Paths<'_>, id: LinkId) {
        let Channel::Fabric(detour) = &mut self.links[id.0 as usize].channel else {
            self.settle_probe(paths, id);
            self.flush(paths, id);
            return self.ping(paths, id, beats_in(self.keepalive) - 1);
        };
        // Heartbeats can be held up behind data.
        let has_moved =
            paths.data_path.link(id).is_some_and(|link| link.is_live() && link.has_moved);
        detour.silent_beats = if has_moved { 0 } else { detour.silent_beats + 1 };
        // A control connection that falls silent has used up `keepalive` already.
        let patience = if detour.doubt.is_some() { self.keepalive / 8 } else { self.keepalive };
        if detour.silent_beats <= beats_in(patience) {
            self.send(paths, id, Packet::Heartbeat);
            return self.resume(paths, id);
        }
        match detour.doubt.take() {
            Some(End::HungUp | End::Reset) => self.lose(paths, id, DIED.to_owned(), true),
            Some(End::Silent(why) | End::Broken(why)) => {
                self.lose(paths, id, format!("its machine does not answer: {why}"), false);
            }
            None => {
                let reason = "its machine does not answer, or its process has stopped or ended: \
                    the control connection had been lost, and nothing comes through libfabric any more";
                self.lose(paths, id, reason.to_owned(), false);
            }
        }
    }

    /// Hears that an open link's control connection has ended.
    pub(crate) fn ended(&mut self, paths: &mut Paths<'_>, id: LinkId, end: End) {
        if !self.link(id).is_some_and(|link| link.stage.has_opened()) {
            return;
        }
        match end {
            End::HungUp => self.lose(paths, id, DIED.to_owned(), true),
            End::Broken(why) => self.lose(paths, id, why, false),
            End::Reset | End::Silent(_) => self.start_detour(paths, id, Some(end)),
        }
    }

    /// Notes a packet that has come through libfabric, whose sender has lost the control connection.
    pub(super) fn heard_through_fabric(&mut self, paths: &mut Paths<'_>, id: LinkId) {
        match &mut self.links[id.0 as usize].channel {
            Channel::Control => self.start_detour(paths, id, None),
            Channel::Fabric(detour) => *detour = Detour { doubt: None, silent_beats: 0 },
            Channel::Ended => {}
        }
    }

    /// Sends a link's packets through libfabric from now on, and again those that may have been lost.
    fn start_detour(&mut self, paths: &mut Paths<'_>, id: LinkId, doubt: Option<End>) {
        let link = &mut self.links[id.0 as usize];
        if !matches!(link.channel, Channel::Control) {
            return;
        }
        paths.conns.hang_up(link.conn);
        link.channel = Channel::Fabric(Detour { doubt, silent_beats: 0 });
        match &mut link.stage {
            Stage::Open(pings) => pings.is_pinging = false,
            Stage::Disconnecting(progress) => progress.send_again(),
            Stage::Offered | Stage::Probing(..) | Stage::Agreed(_) | Stage::Abandoned => {}
        }
        self.start_beating(id);
        self.pending_disconnects.insert(id);
        self.send(paths, id, Packet::Heartbeat);
        if paths.data_path.link(id).is_some_and(|link| link.check_asked.is_some()) {
            self.send(paths, id, Packet::Check);
        }
    }

    /// Ends a link whose peer will send no more packets. Only one that `has_hung_up` is known to start no
    /// more transfers.
    pub(super) fn lose(
        &mut self,
        paths: &mut Paths<'_>,
        id: LinkId,
        reason: String,
        has_hung_up: bool,
    ) {
        if let Some(link) = paths.data_path.link(id) {
            link.has_hung_up |= has_hung_up;
        }
        paths.data_path.end(id, reason);
        self.pending_disconnects.insert(id);
        self.hang_up(paths.conns, id);
    }
}
