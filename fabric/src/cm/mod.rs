//! The connection manager (CM): the stage of each link, and the packets that go over the control
//! connection beside it.

mod disconnecting;
mod handshake;
mod liveness;

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use disconnecting::Disconnecting;
use hashbrown::HashSet;
pub(crate) use liveness::TICK;
use liveness::{Detour, Pings};
use matchwire_transport::{
    Capabilities, LinkId,
    wireup::{ConnId, Connections, Message},
};
use slab::Slab;

use crate::{data_path::DataPath, packet::Packet, shared::Order};

/// The two ways to a peer.
pub(crate) struct Paths<'a> {
    pub(crate) conns: &'a mut Connections,
    pub(crate) data_path: &'a mut DataPath,
}

/// What the CM keeps for the link with the same id.
struct CmLink {
    conn: ConnId,
    channel: Channel,
    /// The packets that the channel has had no room for. None is here twice.
    outbox: VecDeque<Packet>,
    cookie: u64,
    /// Whether the peer is of this endpoint's job.
    is_rank: bool,
    stage: Stage,
}

/// How a link's packets go.
enum Channel {
    Control,
    /// Through libfabric, since the control connection has been lost while the peer may be well.
    Fabric(Detour),
    Ended,
}

enum Stage {
    /// This side has made an offer, and the data path has no link yet.
    Offered,
    /// This side awaits the answer to its probe. The capabilities are what both ends can do.
    Probing(Capabilities, Pings),
    /// The wire-up will open or abandon it.
    Agreed(Capabilities),
    /// Its control connection is the wire-up's again, and libfabric may still have its probe.
    Abandoned,
    Open(Pings),
    /// It has been open, and has ended.
    Disconnecting(Disconnecting),
}

impl Stage {
    fn has_opened(&self) -> bool {
        matches!(self, Self::Open(_) | Self::Disconnecting(_))
    }
}

pub(crate) struct ConnectionManager {
    links: Slab<CmLink>,
    /// The ends of links that may be able to go on. The others wait for a packet, or for the core.
    pending_disconnects: HashSet<LinkId>,
    /// The peers that may not yet have heard that this endpoint is closing.
    awaited: HashSet<LinkId>,
    /// The ids of links whose peers never said that their writes had ended. Later links with these
    /// ids take no remote CQ data.
    unquiesced: HashSet<LinkId>,
    /// The links that are probing, or whose packets go through libfabric.
    beating: HashSet<LinkId>,
    last_tick: Instant,
    last_beat: Instant,
    job: u64,
    /// This machine's `network_id`.
    network: u64,
    limits: Capabilities,
    keepalive: Duration,
}

impl ConnectionManager {
    pub(crate) fn new(job: u64, limits: Capabilities, keepalive: Duration) -> Self {
        Self {
            links: Slab::new(),
            pending_disconnects: HashSet::new(),
            awaited: HashSet::new(),
            unquiesced: HashSet::new(),
            beating: HashSet::new(),
            last_tick: Instant::now(),
            last_beat: Instant::now(),
            job,
            network: matchwire_transport::wireup::network_id(),
            limits,
            keepalive,
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.links.is_empty()
    }

    fn link(&mut self, id: LinkId) -> Option<&mut CmLink> {
        self.links.get_mut(id.0 as usize)
    }

    fn select(&self, is_wanted: impl Fn(&CmLink) -> bool) -> Vec<LinkId> {
        let wanted = self.links.iter().filter(|(_, link)| is_wanted(link));
        wanted.map(|(number, _)| LinkId(number as u32)).collect()
    }

    fn send(&mut self, paths: &mut Paths<'_>, id: LinkId, packet: Packet) {
        if let Some(link) = self.link(id).filter(|link| !link.outbox.contains(&packet)) {
            link.outbox.push_back(packet);
        }
        self.flush(paths, id);
    }

    /// Sends the packets that wait, as far as there is room.
    fn flush(&mut self, paths: &mut Paths<'_>, id: LinkId) {
        let Some(CmLink { conn, channel, outbox, .. }) = self.link(id) else { return };
        let mut is_taken = |packet: &mut Packet| match channel {
            Channel::Control if paths.conns.is_congested(*conn) => false,
            Channel::Control => {
                paths.conns.send(*conn, Message::new(packet));
                true
            }
            Channel::Fabric(_) => paths.data_path.send_packet(id, *packet),
            Channel::Ended => true,
        };
        while outbox.pop_front_if(&mut is_taken).is_some() {}
    }

    /// Sends the packets that wait for room, and lets a disconnect that waits for them go on.
    pub(crate) fn resume(&mut self, paths: &mut Paths<'_>, id: LinkId) {
        self.flush(paths, id);
        self.pending_disconnects.insert(id);
    }

    /// Ends an open link's channel, and lets its peer connect again.
    fn hang_up(&mut self, conns: &mut Connections, id: LinkId) {
        self.awaited.remove(&id);
        self.beating.remove(&id);
        if let Some(link) = self.link(id) {
            link.channel = Channel::Ended;
            conns.hang_up(link.conn);
        }
    }

    pub(crate) fn obey(&mut self, paths: &mut Paths<'_>, order: Order) {
        match order {
            Order::Check(id) => self.send(paths, id, Packet::Check),
            Order::Close(id) => self.close(paths, id),
            Order::Probed(id) => self.settle_probe(paths, id),
            Order::Packet { link: id, cookie, packet } => {
                if self
                    .link(id)
                    .is_some_and(|link| link.cookie == cookie && link.stage.has_opened())
                {
                    self.heard_through_fabric(paths, id);
                    self.handle(paths, id, packet);
                }
            }
        }
    }

    /// Takes a packet from a link's control connection.
    pub(crate) fn receive(&mut self, paths: &mut Paths<'_>, id: LinkId, message: &Message) {
        let Some(link) = self.link(id) else { return };
        match message.decode() {
            Ok(packet @ (Packet::Ping | Packet::Pong)) => self.handle(paths, id, packet),
            _ if !link.stage.has_opened() => {}
            Ok(packet) => self.handle(paths, id, packet),
            Err(reason) => self.lose(paths, id, reason, false),
        }
    }

    fn handle(&mut self, paths: &mut Paths<'_>, id: LinkId, packet: Packet) {
        let Some(CmLink { conn, stage, .. }) = self.link(id) else { return };
        let Some(link) = paths.data_path.link(id) else { return };
        match packet {
            Packet::Ping => self.send(paths, id, Packet::Pong),
            Packet::Pong => {
                if let Stage::Probing(_, pings) | Stage::Open(pings) = stage {
                    pings.answered();
                }
            }
            Packet::Check if link.is_live() => self.send(paths, id, Packet::Checked),
            Packet::Check | Packet::Heartbeat => {}
            Packet::Checked => {
                link.check_answered = link.check_asked.take().or(link.check_answered);
                paths.data_path.must_wake_core = true;
            }
            Packet::Disconnect(frames) | Packet::Quiesced(frames) => {
                link.final_frames = Some(frames);
                link.is_quiesced |= matches!(packet, Packet::Quiesced(_));
                let reason = "it has closed its endpoint, or the connection";
                paths.data_path.end(id, reason.to_owned());
                paths.conns.release(*conn);
                self.pending_disconnects.insert(id);
            }
        }
    }
}
