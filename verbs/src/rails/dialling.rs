//! Makes a link's lanes, and tells a peer the rkeys of further rails. This runs on the control thread.

use std::{cmp::Reverse, sync::Arc};

use matchwire_transport::{RemoteAddr, log};
use serde::{Deserialize, Serialize};

use super::{
    MAX_RAILS, Rails,
    lane::{End, Ends, Lane, LaneQp},
    lock,
};
use crate::{
    offer::{Answer, Offer},
    path::{Path, PortAddress},
};

/// What the data path asks for. A lane's number is that of its rail on the side that posts.
pub(crate) enum LaneOrder {
    Dial(usize),
    /// Tells the peer whether a lane works.
    Report(usize, bool),
    /// Asks for the rkeys of the peer's `MultiRailMr` with this serial number.
    AskKeys(u32),
}

/// What the data path is told.
pub(crate) enum LaneEvent {
    /// With the lane, unless it could not be made.
    Dialled(usize, Option<Box<Lane>>),
    /// The rkeys of a `MultiRailMr`, by the peer's rails.
    Keys(u32, Vec<(u8, u32)>),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum LanePacket {
    Dial {
        lane: u8,
        offer: Offer,
        speed: u64,
    },
    /// Answers the `Dial` whose QP has this PSN.
    Answer {
        psn: u32,
        accepted: Option<Accepted>,
    },
    Report {
        lane: u8,
        is_up: bool,
    },
    AskKeys(u32),
    Keys(u32, Vec<(u8, u32)>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Accepted {
    answer: Answer,
    rail: u8,
    /// The speed of the lane's slower end.
    speed: u64,
    /// The rkey and the address of a byte that may be read.
    seal: [u64; 2],
}

/// What comes of a step: a message for the peer, news for the data path, or neither.
type Step = (Option<LanePacket>, Option<LaneEvent>);

fn tell_peer(packet: LanePacket) -> Step {
    (Some(packet), None)
}

/// One link's lanes that await the peer's answer.
#[derive(Default)]
pub(crate) struct Dialler(Vec<(usize, LaneQp)>);

impl Dialler {
    pub(crate) fn obey(&mut self, rails: &Rails, order: LaneOrder) -> Step {
        match order {
            LaneOrder::Dial(lane) => {
                self.dial(rails, lane).unwrap_or((None, Some(LaneEvent::Dialled(lane, None))))
            }
            LaneOrder::Report(lane, is_up) => {
                tell_peer(LanePacket::Report { lane: lane as u8, is_up })
            }
            LaneOrder::AskKeys(serial) => tell_peer(LanePacket::AskKeys(serial)),
        }
    }

    fn dial(&mut self, rails: &Rails, lane: usize) -> Option<Step> {
        self.0.retain(|(other, _)| *other != lane);
        let device = rails.device(lane)?;
        if lane > 0 {
            device.refresh_port();
        }
        let address = PortAddress::of(&device.port()).ok()?;
        let qp = LaneQp::new(device, true).ok()?;
        let offer = Offer { qp: qp.parameters, address };
        self.0.push((lane, qp));
        Some(tell_peer(LanePacket::Dial { lane: lane as u8, offer, speed: rails.speed(lane) }))
    }

    /// Takes a message of the peer's. One that makes no sense is ignored, since the link does not depend on lanes.
    pub(crate) fn receive(&mut self, rails: &Rails, ends: &Ends, packet: LanePacket) -> Step {
        match packet {
            LanePacket::Dial { lane, offer, speed } => {
                let accepted = accept(rails, ends, lane.into(), &offer, speed);
                return tell_peer(LanePacket::Answer { psn: offer.qp.psn, accepted });
            }
            LanePacket::Answer { psn, accepted } => {
                if let Some(position) = self.0.iter().position(|(_, qp)| qp.parameters.psn == psn) {
                    let (lane, qp) = self.0.swap_remove(position);
                    return (
                        None,
                        Some(LaneEvent::Dialled(
                            lane,
                            accepted.and_then(|accepted| complete(qp, accepted)),
                        )),
                    );
                }
            }
            LanePacket::Report { lane, is_up } => {
                let ends = &mut ends.lock().ends;
                ends.retain(|end| is_up || end.lane != lane.into());
                ends.iter_mut()
                    .filter(|end| end.lane == lane.into())
                    .for_each(|end| end.is_up = true);
            }
            LanePacket::AskKeys(serial) => {
                let mrs = lock(&rails.exported).get(&serial).cloned();
                let used = Vec::from_iter(
                    ends.lock().ends.iter().map(|end| end.rail).filter(|&rail| rail > 0),
                );
                let key_on = |rail: usize| Some((rail as u8, mrs.as_ref()?.keys(rails, rail)?[1]));
                return tell_peer(LanePacket::Keys(
                    serial,
                    used.into_iter().filter_map(key_on).collect(),
                ));
            }
            LanePacket::Keys(serial, keys) if keys.len() <= MAX_RAILS => {
                return (None, Some(LaneEvent::Keys(serial, keys)));
            }
            LanePacket::Keys(..) => {}
        }
        (None, None)
    }
}

/// Makes this side's end of a peer's lane. Lane 0 joins the two main ports. Any other gets a further rail: in its
/// own subnet if there is one, and else one that no other lane has.
fn accept(
    rails: &Rails,
    ends: &Ends,
    lane: usize,
    offer: &Offer,
    their_speed: u64,
) -> Option<Accepted> {
    offer.qp.check().ok().filter(|()| lane < MAX_RAILS)?;
    let taken = {
        let ends = &mut ends.lock().ends;
        ends.retain(|end| end.lane != lane);
        Vec::from_iter(ends.iter().map(|end| end.rail))
    };
    let candidate = |rail: usize| {
        let device: &Arc<_> = rails.device(rail)?;
        if rail > 0 {
            device.refresh_port();
        }
        let port = device.port();
        let path = Path::find(&port, &offer.address, None).ok().filter(|_| port.is_active)?;
        let is_in_subnet = path.is_within_subnet(&port);
        let is_unused = !taken.contains(&rail);
        let merit = (is_in_subnet, is_unused, rail == lane, Reverse(rail));
        (is_in_subnet || is_unused).then_some((merit, rail, device, path))
    };
    let choices = if lane == 0 { 0..1 } else { 1..rails.count() };
    let (_, rail, device, path) = choices.filter_map(candidate).max_by_key(|(merit, ..)| *merit)?;
    let qp = LaneQp::new(device, false).and_then(|qp| qp.connect(path, &offer.qp).map(|()| qp));
    let qp = qp.inspect_err(|error| log!(info, "a rail cannot be used: {error}")).ok()?;
    let answer = Answer::new(qp.parameters, PortAddress::of(&device.port()).ok()?, path);
    let RemoteAddr { rkey, addr } = device.seal()?;
    let speed = rails.speed(rail).min(their_speed).max(1);
    let mut state = ends.lock();
    if state.is_closed {
        return None;
    }
    state.ends.push(End { lane, rail, speed, is_up: false, _qp: qp });
    Some(Accepted { answer, rail: rail as u8, speed, seal: [rkey, addr] })
}

fn complete(
    qp: LaneQp,
    Accepted { answer, rail, speed, seal: [rkey, addr] }: Accepted,
) -> Option<Box<Lane>> {
    answer.qp.check().ok()?;
    let path = Path::find(&qp.device.port(), &answer.address, answer.callers_gid).ok()?;
    let lane = qp
        .connect(path, &answer.qp)
        .and_then(|()| Lane::new(qp, rail.into(), speed.max(1), RemoteAddr { rkey, addr }));
    lane.inspect_err(|error| log!(info, "a rail cannot be used: {error}")).ok().map(Box::new)
}
