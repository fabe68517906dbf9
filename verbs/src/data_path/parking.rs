//! The data path's part in [parking](crate::parking): it chooses the links that give way, makes them quiet, and asks
//! for a QP when the core next wants one of them.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use hashbrown::HashMap;
use matchwire_transport::LinkId;

use super::{
    DataPath, Lingering,
    event_queue::{NO_LINK, Ready, ReadyKind},
};
use crate::{
    agent::Order,
    batch::WrKind,
    link::Link,
    memory::{Buffer, FRAME},
    parking::{ParkingEvent, ParkingOrder},
    qp::tx_depth,
    sys,
};

/// How long a parked link's QP is kept, since a device may acknowledge a frame just before it writes its CQE.
const LINGER: Duration = Duration::from_millis(2);

/// A link that has been blocked for longer has a peer that is stopped, and is not counted on to give way.
const STUCK: Duration = Duration::from_millis(200);

/// A link that has no QP.
pub(super) struct Parked {
    is_wanted: bool,
    pub(super) failure: Option<String>,
    pub(super) is_ending: Arc<AtomicBool>,
}

#[derive(Default)]
pub(crate) struct ParkingState {
    pub(super) parked: HashMap<LinkId, Parked>,
    /// The links that are blocked, and have WRs under way.
    draining: Vec<LinkId>,
    /// The last link that was considered.
    hand: u32,
    /// How many times a link has been parked.
    pub(crate) count: u64,
}

impl Link {
    fn can_park(&self) -> bool {
        self.depth > 0
            && self.failure.is_none()
            && self.unopened.is_none()
            && !self.is_doubted
            && !(self.is_awaited && self.posted == 1)
            && self.lanes.as_ref().is_none_or(|lanes| !lanes.is_active())
    }
}

impl DataPath {
    /// A link that the core wants to use. If it is parked there is none, and it is resumed.
    #[inline(always)]
    pub(crate) fn wanted_link(&mut self, id: LinkId) -> Option<&mut Link> {
        match self.links.get_mut(id.0 as usize) {
            Some(Some(link)) => Some(link),
            _ => {
                self.parking.resume(id, &self.agent);
                None
            }
        }
    }

    pub(crate) fn is_draining(&self) -> bool {
        !self.parking.draining.is_empty()
    }

    /// Whether a QP is on its way out, which takes further polls.
    pub(crate) fn is_parking(&self) -> bool {
        self.is_draining() || !self.lingering.is_empty()
    }

    /// Starts to park as many links as the device lacks room for. Like a clock's hand it goes round them, and takes
    /// those that have done nothing since it last passed. If another link is waiting, it takes busy ones too.
    pub(crate) fn give_way(&mut self) {
        let now = Instant::now();
        let (excess, is_urgent) = {
            let capacity = &self.device.reservations().capacity;
            (capacity.excess(now), capacity.is_urgent(now))
        };
        let mut round = Vec::from_iter(self.qp_index.links());
        round.sort_unstable_by_key(|id| (id.0 <= self.parking.hand, id.0));
        let links = round.iter().filter_map(|id| self.links[id.0 as usize].as_ref());
        let blocked = links.filter(|link| link.depth == 0 && now < link.blocked_at + STUCK).count();
        let mut wanted = excess.saturating_sub(blocked + self.lingering.len());
        let mut busy = None;
        for id in round {
            if wanted == 0 {
                return;
            }
            self.parking.hand = id.0;
            let Some(link) = self.link(id).filter(|link| link.can_park()) else { continue };
            let activity = link.activity();
            match link.mark.replace(activity) {
                Some(mark) if mark == activity => {
                    self.block(id);
                    wanted -= 1;
                }
                Some(_) => busy = busy.or(Some(id)),
                None => {}
            }
        }
        if let Some(id) = busy.filter(|_| is_urgent && wanted == excess) {
            self.parking.hand = id.0;
            self.block(id);
        }
    }

    fn block(&mut self, id: LinkId) {
        self.post();
        if let Some(link) = self.link(id).filter(|link| link.can_park()) {
            link.depth = 0;
            link.blocked_at = Instant::now();
            self.parking.draining.push(id);
        }
    }

    /// Tells the agent of the links that have become quiet.
    pub(crate) fn advance_drains(&mut self) {
        let depth = tx_depth(&self.device) as u64;
        for id in std::mem::take(&mut self.parking.draining) {
            let Some(link) = self.link(id).filter(|link| link.depth == 0 && link.failure.is_none())
            else {
                continue;
            };
            if link.is_idle() && link.lanes.as_ref().is_none_or(|lanes| !lanes.is_active()) {
                let order = ParkingOrder::Quiet(link.unblocks);
                self.agent.order(Order::Parking(id, order));
                continue;
            }
            if link.signalled < link.posted && link.posted - link.completed < depth {
                self.submit_empty(id, WrKind::Keepalive);
                self.post();
            }
            self.parking.draining.push(id);
        }
    }

    pub(crate) fn take_parking_event(&mut self, id: LinkId, event: ParkingEvent) {
        match event {
            ParkingEvent::Quieten => self.block(id),
            ParkingEvent::Unblock => {
                let depth = tx_depth(&self.device) as u64;
                self.parking.draining.retain(|&other| other != id);
                if let Some(link) = self.link(id) {
                    link.depth = depth;
                    link.unblocks += 1;
                    link.mark = None;
                }
                self.return_credits(id);
                if self.link(id).is_some_and(|link| link.is_doubted) {
                    self.post_keepalive(id);
                }
            }
            ParkingEvent::Parked => self.park(id),
            ParkingEvent::Resumed(mut link) => {
                let Some(parked) = self.parking.parked.remove(&id) else {
                    link.resources.qp.stop();
                    return;
                };
                link.is_awaited = parked.is_wanted;
                link.unopened = None;
                link.depth = 0;
                self.add(id, *link);
            }
        }
    }

    /// Lets a quiet link's QP go, unless the link has failed meanwhile. Its frames still reach the core, but earn no
    /// credit, since the next QP starts afresh.
    fn park(&mut self, id: LinkId) {
        let slot = self.links.get_mut(id.0 as usize);
        let Some(link) = slot.and_then(|slot| slot.take_if(|link| link.failure.is_none())) else {
            return;
        };
        self.qp_index.remove(link.resources.qp.number);
        self.ready.make_late(id);
        if let Some(lent) = self.lent.as_mut().filter(|lent| lent.link == id) {
            lent.link = NO_LINK;
        }
        link.resources.ends.close();
        let until = Instant::now() + LINGER;
        self.lingering.push_back(Lingering { until, parked: Some(id), resources: link.resources });
        self.parking
            .parked
            .insert(id, Parked { is_wanted: false, failure: None, is_ending: link.is_ending });
        self.parking.count += 1;
    }

    /// Handles a receive on a QP that no link has.
    #[cold]
    pub(super) fn late_recv_completed(&mut self, wc: &sys::ibv_wc) {
        let buffer = Buffer(wc.wr_id);
        let len = (wc.byte_len as usize).min(FRAME);
        let former = self.lingering.iter().find(|former| former.resources.qp.number == wc.qp_num);
        match former.and_then(|former| former.parked).filter(|_| len > 0) {
            Some(link) => self.ready.push(Ready {
                link,
                buffer: Some(buffer),
                len,
                kind: ReadyKind::LateFrame,
            }),
            None => self.repost(None, buffer),
        }
    }
}

impl ParkingState {
    #[cold]
    fn resume(&mut self, id: LinkId, agent: &matchwire_transport::wireup::Mailbox<Order>) {
        if self
            .parked
            .get_mut(&id)
            .is_some_and(|parked| !std::mem::replace(&mut parked.is_wanted, true))
        {
            agent.order(Order::Parking(id, ParkingOrder::Resume));
        }
    }
}
