//! Posts a link's long and fragile transfers on the QPs that its [`Lanes`] choose, and reports their ends.

use matchwire_transport::{Event, LinkId, Room};

use super::{
    DataPath,
    event_queue::{Ready, ReadyKind},
};
use crate::{
    agent::Order,
    batch::{LocalData, WrKind},
    rails::{LaneEvent, Lanes, Outcome, Route, Work},
};

/// What has gone over the lanes.
#[derive(Clone, Copy, Default)]
pub(crate) struct LaneCounts {
    /// The bytes on rails other than the main one.
    pub(crate) striped: u64,
    /// The transfers that were on a lane when it failed.
    pub(crate) broken: u64,
}

impl DataPath {
    /// A link's lanes, unless it has failed. They are polled from now on, until they are idle.
    pub(crate) fn lanes(&mut self, id: LinkId) -> Option<&mut Lanes> {
        let link =
            self.links.get_mut(id.0 as usize)?.as_mut().filter(|link| link.failure.is_none())?;
        if !self.striping.contains(&id) {
            self.striping.push(id);
        }
        Some(link.lanes.get_or_insert_with(|| Lanes::new(&self.rails, link.posted).into()))
    }

    pub(crate) fn take_lane_event(&mut self, id: LinkId, event: LaneEvent) {
        if let Some(lanes) = self.lanes(id) {
            lanes.take_event(event);
        }
    }

    /// Whether any lane must be polled, since no descriptor tells of its completions.
    pub(crate) fn has_active_lanes(&self) -> bool {
        !self.striping.is_empty()
    }

    /// Posts a transfer, or returns false if it cannot now. Its local memory `is_at` one rail if it is a pin, and
    /// `fill` gives its bytes if it has no MRs.
    pub(crate) fn stripe(
        &mut self,
        id: LinkId,
        mut work: Work,
        is_at: Option<usize>,
        fill: Option<&mut dyn FnMut(Room<'_>)>,
    ) -> bool {
        let Some(completed) = self.link(id).map(|link| link.completed) else { return false };
        let Some(mut route) = self.lanes(id).map(|lanes| lanes.route(&work, is_at, completed))
        else {
            return false;
        };
        self.pass_on_orders(id);
        if let (Route::Lane(rail, _), Some(mrs)) = (route, &work.mrs) {
            match mrs.lkey(&self.rails, rail) {
                Some(lkey) => work.sges.iter_mut().for_each(|sge| sge.lkey = lkey),
                None if work.is_fragile => route = Route::Fail,
                None => route = Route::Main,
            }
        }
        match route {
            Route::Main => return self.post_long_on_main(id, &work),
            Route::Wait => return false,
            Route::Lane(rail, rkey) => {
                self.lane_counts.striped += if rail == 0 { 0 } else { work.len() as u64 };
                if let Some(lanes) = self.lanes(id) {
                    lanes.post((rail, rkey), work, fill);
                }
            }
            Route::Fail => {
                if let Some(fill) = fill {
                    // Its poster takes the bytes to have been copied.
                    fill(Room::from(&mut vec![0; work.len()][..]));
                }
                self.report_lane_outcome(id, Outcome::Failed(work));
            }
        }
        true
    }

    fn post_long_on_main(&mut self, id: LinkId, work: &Work) -> bool {
        // One WR follows it, whose completion opens the window.
        let has_room = self
            .link(id)
            .is_some_and(|link| link.has_room() && link.posted - link.completed + 1 < link.depth);
        if !has_room {
            return false;
        }
        let Some(lkey) = work.mrs.as_ref().and_then(|mrs| mrs.lkey(&self.rails, 0)) else {
            self.fail(
                id,
                "a rail has failed, and its memory cannot be registered on another".to_owned(),
            );
            return false;
        };
        let sges = work.sges.map(|sge| crate::sys::ibv_sge { lkey, ..sge });
        self.submit(
            id,
            WrKind::Transfer(work.op, work.remote),
            LocalData::Sges(&sges[..work.sge_count]),
            work.wr_id,
        );
        if work.wr_id.is_none() {
            self.submit_empty(id, WrKind::Keepalive);
        }
        if let Some(link) = self.link(id)
            && let Some(lanes) = &mut link.lanes
        {
            lanes.on_main.push_back(link.posted - 1);
        }
        true
    }

    fn pass_on_orders(&mut self, id: LinkId) {
        if let Some(Some(link)) = self.links.get_mut(id.0 as usize)
            && let Some(lanes) = &mut link.lanes
        {
            lanes.orders.drain(..).for_each(|order| self.agent.order(Order::Lane(id, order)));
        }
    }

    fn report_lane_outcome(&mut self, id: LinkId, outcome: Outcome) {
        match outcome {
            Outcome::Completed(Work { wr_id: Some(wr_id), .. }) => {
                self.ready.push(Ready {
                    link: id,
                    buffer: None,
                    len: 0,
                    kind: ReadyKind::Done(wr_id),
                });
            }
            Outcome::Completed(_) => {}
            Outcome::Failed(Work { wr_id: Some(wr_id), op, .. }) if op.is_write() => {
                self.lane_counts.broken += 1;
                self.report_on(id, Event::Failed(id, wr_id));
            }
            Outcome::Failed(_) => {
                self.fail(id, "it named memory that only a message can use".to_owned())
            }
        }
    }

    #[inline(never)]
    pub(super) fn poll_lanes(&mut self) {
        for position in (0..self.striping.len()).rev() {
            let id = self.striping[position];
            let mut outcomes = std::mem::take(&mut self.lane_outcomes);
            if let Some(lanes) = self.lanes(id) {
                lanes.poll(|outcome| outcomes.push(outcome));
            }
            outcomes.drain(..).for_each(|outcome| self.report_lane_outcome(id, outcome));
            self.lane_outcomes = outcomes;
            while let Some(work) = self.lanes(id).and_then(|lanes| lanes.retries.front().cloned())
                && self.post_long_on_main(id, &work)
            {
                self.lanes(id).and_then(|lanes| lanes.retries.pop_front());
                self.lane_counts.broken += 1;
            }
            self.pass_on_orders(id);
            if !self.lanes(id).is_some_and(|lanes| lanes.is_active()) {
                self.striping.swap_remove(position);
            }
        }
    }
}
