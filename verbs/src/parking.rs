//! Lets an idle link give up its QP when the device runs short, and get another when it is next used. The link keeps
//! its control connection, over which this runs on the control thread. The core sees only a link with no room.
//!
//! To *park*, one side's data path stops posting and waits for its WRs to complete, which makes it *quiet*. It then
//! asks the other to do the same. That one declines if its program does not poll soon, so no link waits for a program.
//! Either side can *resume*, for which the other's control thread is enough.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use matchwire_transport::wireup::{ConnectError, jitter};
use serde::{Deserialize, Serialize};

use crate::{
    connecting::{Connected, Connecting, NewQp},
    link::Link,
    offer::{Answer, Offer},
    qp::QpResources,
};

/// How long the data path has to become quiet, while the peer's waits.
const QUIETING: Duration = Duration::from_millis(50);
/// The pause before a link that could not be resumed is tried again. It doubles up to the second.
const RETRY: Duration = Duration::from_millis(2);
const LONGEST_RETRY: Duration = Duration::from_millis(128);

/// What the data path asks for.
pub(crate) enum ParkingOrder {
    /// It is quiet, after this many `Unblock`s of this QP.
    Quiet(u32),
    Resume,
}

/// What it is told.
pub(crate) enum ParkingEvent {
    /// The peer is quiet, and asks the same of it.
    Quieten,
    /// It may post again.
    Unblock,
    /// Nothing more is sent on the QP, by either side.
    Parked,
    /// Frames may arrive on this QP. It must not post until `Unblock`.
    Resumed(Box<Link>),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ParkingPacket {
    /// The sender is quiet. Two that cross answer each other.
    Park,
    Parked,
    Declined,
    /// Of two that cross, that of the side which first called wins.
    Resume(Offer),
    Answer(Answer),
    /// In place of an answer.
    Later(ConnectError),
    /// Whether the QP that was answered is connected.
    Outcome(bool),
}

/// Where the effects of a step go.
pub(crate) trait Effects {
    fn send(&mut self, packet: ParkingPacket);
    fn report(&mut self, event: ParkingEvent);
    fn connecting(&mut self) -> &mut Connecting;
}

enum State {
    Active(Arc<QpResources>),
    /// This side is quiet, and has asked the peer.
    Asking(Arc<QpResources>),
    /// The peer is quiet, and is declined at this time.
    Asked(Arc<QpResources>, Instant),
    Parked,
    Offered(NewQp),
    Answered(Arc<QpResources>),
}

/// The data path's wish for a QP.
struct Need {
    /// Since when its tries have failed for a cause that waiting for other links would not cure.
    since: Instant,
    next_try: Instant,
    retry: Duration,
}

/// An open link's QP, if it has one. A step's error is the reason why the link is lost.
pub(crate) struct Parking {
    state: State,
    need: Option<Need>,
    unblocks: u32,
    is_caller: bool,
    keepalive: Duration,
    /// Set by the data path before it ends the link. It then takes every event that has been reported.
    is_ending: Arc<AtomicBool>,
}

impl Parking {
    pub(crate) fn new(link: &Link, is_caller: bool, keepalive: Duration) -> Self {
        let state = State::Active(link.resources.clone());
        Self {
            state,
            need: None,
            unblocks: 0,
            is_caller,
            keepalive,
            is_ending: link.is_ending.clone(),
        }
    }

    /// The QP, while the data path may be posting on it and the peer is sure to have its own.
    pub(crate) fn active(&self) -> Option<&Arc<QpResources>> {
        match &self.state {
            State::Active(resources) | State::Asked(resources, _) => Some(resources),
            State::Asking(_) | State::Parked | State::Offered(_) | State::Answered(_) => None,
        }
    }

    /// The QP that the data path has been given, if it has one.
    pub(crate) fn connected(&self) -> Option<&Arc<QpResources>> {
        match &self.state {
            State::Asking(resources) | State::Answered(resources) => Some(resources),
            State::Active(_) | State::Asked(..) | State::Parked | State::Offered(_) => {
                self.active()
            }
        }
    }

    /// When [`expire`](Self::expire) has something to do.
    pub(crate) fn due(&self) -> Option<Instant> {
        match &self.state {
            State::Asked(_, until) => Some(*until),
            State::Parked => self.need.as_ref().map(|need| need.next_try),
            State::Active(_) | State::Asking(_) | State::Offered(_) | State::Answered(_) => None,
        }
    }

    fn take(&mut self) -> State {
        std::mem::replace(&mut self.state, State::Parked)
    }

    fn unblock(&mut self, to: &mut impl Effects, resources: Arc<QpResources>) {
        self.state = State::Active(resources);
        self.need = None;
        self.unblocks += 1;
        to.report(ParkingEvent::Unblock);
    }

    /// Gives the data path a new QP, and returns that unless the link is ending. The peer must then not hear of it.
    fn hand_over(
        &mut self,
        to: &mut impl Effects,
        mut connected: Connected,
    ) -> Option<Arc<QpResources>> {
        let resources = connected.link.resources.clone();
        connected.link.is_ending = self.is_ending.clone();
        self.need = None;
        self.unblocks = 0;
        to.report(ParkingEvent::Resumed(connected.link));
        (!self.is_ending.load(Ordering::SeqCst)).then_some(resources)
    }

    /// `has_control` tells that the control connection still works.
    pub(crate) fn obey(
        &mut self,
        to: &mut impl Effects,
        order: ParkingOrder,
        has_control: bool,
    ) -> Result<(), String> {
        match (order, self.take()) {
            (ParkingOrder::Quiet(count), state) if count != self.unblocks => self.state = state,
            (ParkingOrder::Quiet(_), State::Active(resources) | State::Asked(resources, _))
                if !has_control =>
            {
                self.unblock(to, resources)
            }
            (ParkingOrder::Quiet(_), State::Active(resources)) => {
                self.state = State::Asking(resources);
                to.send(ParkingPacket::Park);
            }
            (ParkingOrder::Quiet(_), State::Asked(..)) => {
                to.report(ParkingEvent::Parked);
                to.send(ParkingPacket::Parked);
            }
            (ParkingOrder::Resume, State::Parked) => {
                let now = Instant::now();
                self.need.get_or_insert(Need { since: now, next_try: now, retry: RETRY });
                return self.expire(to);
            }
            (_, state) => self.state = state,
        }
        Ok(())
    }

    pub(crate) fn expire(&mut self, to: &mut impl Effects) -> Result<(), String> {
        if self.due().is_none_or(|due| due > Instant::now()) {
            return Ok(());
        }
        if let State::Asked(resources, _) = self.take() {
            self.unblock(to, resources);
            to.send(ParkingPacket::Declined);
            return Ok(());
        }
        match to.connecting().offer() {
            Ok((qp, offer)) => {
                self.state = State::Offered(qp);
                to.send(ParkingPacket::Resume(offer));
                Ok(())
            }
            Err(connect_error) => self.try_later(&connect_error),
        }
    }

    /// A side that awaits room is only slow, for as long as its program or its other peers compute.
    fn try_later(&mut self, connect_error: &ConnectError) -> Result<(), String> {
        let Some(need) = &mut self.need else { return Ok(()) };
        let now = Instant::now();
        if connect_error.awaits_room {
            need.since = now;
        }
        if now > need.since + self.keepalive {
            return Err(format!(
                "its idle connection gave up its QP, and cannot get another: {}",
                connect_error.reason
            ));
        }
        need.next_try = now + jitter(need.retry);
        need.retry = LONGEST_RETRY.min(2 * need.retry);
        Ok(())
    }

    pub(crate) fn receive(
        &mut self,
        to: &mut impl Effects,
        packet: ParkingPacket,
    ) -> Result<(), String> {
        match (packet, self.take()) {
            (ParkingPacket::Park, State::Active(resources)) => {
                self.state = State::Asked(resources, Instant::now() + QUIETING);
                to.report(ParkingEvent::Quieten);
            }
            (ParkingPacket::Park | ParkingPacket::Parked, State::Asking(_))
            | (ParkingPacket::Outcome(false), State::Answered(_)) => {
                to.report(ParkingEvent::Parked)
            }
            (ParkingPacket::Declined, State::Asking(resources))
            | (ParkingPacket::Outcome(true), State::Answered(resources)) => {
                self.unblock(to, resources)
            }
            (ParkingPacket::Resume(_), offered @ State::Offered(_)) if self.is_caller => {
                self.state = offered
            }
            (ParkingPacket::Resume(offer), state @ (State::Parked | State::Offered(_))) => {
                drop(state);
                return self.answer(to, &offer);
            }
            (ParkingPacket::Answer(answer), State::Offered(qp)) => {
                match to.connecting().complete(&qp, &answer) {
                    Ok(connected) => {
                        if let Some(resources) = self.hand_over(to, connected) {
                            to.send(ParkingPacket::Outcome(true));
                            self.unblock(to, resources);
                        }
                    }
                    Err(connect_error) => {
                        to.send(ParkingPacket::Outcome(false));
                        return self.try_later(&connect_error);
                    }
                }
            }
            (ParkingPacket::Later(connect_error), State::Offered(_)) => {
                let reason = connect_error.reason.replace(char::is_control, " ");
                return self.try_later(&ConnectError { reason, ..connect_error });
            }
            (_, state) => {
                self.state = state;
                return Err("a packet about its QP came out of turn".to_owned());
            }
        }
        Ok(())
    }

    fn answer(&mut self, to: &mut impl Effects, offer: &Offer) -> Result<(), String> {
        match to.connecting().answer(offer) {
            Ok((connected, answer)) => {
                if let Some(resources) = self.hand_over(to, connected) {
                    self.state = State::Answered(resources);
                    to.send(ParkingPacket::Answer(answer));
                }
                Ok(())
            }
            Err(connect_error) => {
                to.send(ParkingPacket::Later(connect_error.clone()));
                self.try_later(&connect_error)
            }
        }
    }
}
